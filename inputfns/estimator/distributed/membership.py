"""How the processes of a cluster learn of each other: numbers in a table on each parameter server.

The table is TensorFlow's own, and needs no initializer, so whoever comes first may write to it.
Each trainer writes only its own status. No clocks are compared: a trainer is silent once its beat
has stayed the same for too long by the reader's clock.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from inputfns.estimator.distributed.tf_config import task_names
from inputfns.estimator.run_config import RunConfig

STARTING, WORKING, STOPPING, DONE, FAILED = range(5)
RESTART = "Restart every process of the cluster."

_BEAT_SECONDS, _CALL_SECONDS, _LINGER_SECONDS = 0.25, 5, 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1


class Status(NamedTuple):
    """What a trainer says of itself. It is all zeros until it has spoken."""

    turn: int = 0  # Which call of `train`, or of a barrier's `wait`, from 1.
    phase: int = STARTING
    last_step: int = 0  # The chief's limit on the global step, if any.
    beat: int = 0

    def has_reached(self, turn: int, phase: int) -> bool:
        return (self.turn, self.phase) >= (turn, phase)


def pauses() -> Iterator[None]:
    """Yield at once, then for ever after pauses that grow."""
    pause = _FIRST_PAUSE
    while True:
        yield
        time.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_PAUSE)


class Heartbeat(threading.Thread):
    """Calls a function again and again in the background, until it fails or is stopped."""

    def __init__(self, function: Callable[[], object], seconds: float) -> None:
        super().__init__(name="inputfns-pulse", daemon=True)
        self._function, self._seconds = function, seconds
        self.stopping = threading.Event()
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            while not self.stopping.wait(self._seconds):
                self._function()
        except Exception as error:
            self.error = error

    def stop(self) -> None:
        self.stopping.set()
        if self.is_alive():
            self.join()


def shared_table(name: str) -> tf.Tensor:
    """Return the table from text to int64 that all sessions share on the current device."""
    return tf.raw_ops.MutableHashTableV2(
        key_dtype=tf.string, value_dtype=tf.int64, container="inputfns", shared_name=name
    )


def look_up(table: tf.Tensor, keys: Any) -> tf.Tensor:
    """Return the keys' numbers, which are 0 until they are written."""
    zero = tf.zeros([], tf.int64)
    return tf.raw_ops.LookupTableFindV2(table_handle=table, keys=keys, default_value=zero)


class Board:
    """One parameter server's table, reached through a session of its own."""

    def __init__(self, ps: int, address: str, name: str, timeout: float, stop: Any) -> None:
        self._server, self._timeout, self._stop = f"ps {ps} at {address}", timeout, stop
        task = f"/job:ps/task:{ps}"
        with tf.Graph().as_default() as graph, tf.device(f"{task}/cpu:0"):
            table = shared_table(name)
            self._keys = tf.compat.v1.placeholder(tf.string, [None])
            self._values = tf.compat.v1.placeholder(tf.int64, [None])
            self._read = look_up(table, self._keys)
            self._write = tf.raw_ops.LookupTableInsertV2(
                table_handle=table, keys=self._keys, values=self._values
            )
        settings = tf.compat.v1.ConfigProto(
            device_filters=[task], operation_timeout_in_ms=1000 * _CALL_SECONDS
        )
        settings.graph_options.rewrite_options.disable_meta_optimizer = True
        self._session = tf.compat.v1.Session(f"grpc://{address}", graph, settings)

    def read(self, keys: list[str]) -> list[int]:
        return self._run(self._read, {self._keys: keys}).tolist()

    def write(self, numbers: Mapping[str, int]) -> None:
        self._run(self._write, {self._keys: list(numbers), self._values: list(numbers.values())})

    def close(self) -> None:
        with contextlib.suppress(tf.errors.OpError):
            self._session.close()

    def _run(self, fetch: Any, feeds: dict[Any, Any]) -> Any:
        deadline = time.monotonic() + self._timeout
        for _ in pauses():
            try:
                return self._session.run(fetch, feeds)
            except tf.errors.AbortedError:
                raise ConnectionError(f"{self._server} was restarted. {RESTART}") from None
            except (tf.errors.UnavailableError, tf.errors.DeadlineExceededError):
                if time.monotonic() >= deadline or self._stop.is_set():
                    raise TimeoutError(
                        f"{self._server} has not answered for {self._timeout:g} s. "
                        "Check that it runs, with the same TF_CONFIG cluster."
                    ) from None


class Membership:
    """The trainers' statuses. On a trainer, it also keeps that trainer's own up to date.

    Attributes:
        statuses: Each trainer's, the chief's first, as last read.
        board: The table that they are read from.
    """

    def __init__(self, config: RunConfig, name: str, timeout: float) -> None:
        jobs = config.cluster_spec.as_dict()
        self.me, self.timeout = f"{config.task_type} {config.task_id}", timeout
        self.statuses = dict.fromkeys(task_names(jobs), Status())
        self._asked = time.monotonic()  # When the latest read to succeed began.
        self._heard = dict.fromkeys(self.statuses, self._asked)
        self._pulse, self._lock = Heartbeat(self._beat, _BEAT_SECONDS), threading.RLock()
        servers = [config.task_id] if config.task_type == "ps" else range(len(jobs["ps"]))
        self._boards = [
            Board(ps, jobs["ps"][ps], name, timeout, self._pulse.stopping) for ps in servers
        ]
        self.board = self._boards[0]
        self.own = self.read().get(self.me, Status())  # A restarted trainer finds its old status.
        if self.me in self.statuses:
            self._pulse.start()

    def read(self) -> dict[str, Status]:
        """Renew and return the statuses."""
        with self._lock:
            self.check()
            keys = [f"{name}/{field}" for name in self.statuses for field in Status._fields]
            asked = time.monotonic()
            numbers = iter(self.board.read(keys))
            for name, old in self.statuses.items():
                self.statuses[name] = Status(*(next(numbers) for _ in Status._fields))
                if self.statuses[name] != old:
                    self._heard[name] = time.monotonic()
            self._asked = asked
            return self.statuses

    def say(self, **changes: int) -> None:
        """Change this trainer's status."""
        with self._lock:
            self.own = self.own._replace(beat=self.own.beat + 1, **changes)
            for board in reversed(self._boards):  # The one that trainers read comes last.
                board.write(self._own_numbers())

    def check(self) -> None:
        """Raise if a parameter server was lost in the background."""
        if self._pulse.error is not None:
            raise self._pulse.error

    def silent(self, names: Iterable[str]) -> list[str]:
        """Return those of the trainers that have shown no life for the whole time-out.

        It goes by the latest read, since this process may itself have stood still since then.
        """
        return [name for name in names if self._asked - self._heard[name] > self.timeout]

    def close(self, **last_words: int) -> None:
        """Leave a last status with the servers that are left, or as a server, let trainers go."""
        self._pulse.stop()
        self.own = self.own._replace(**last_words)
        for board in reversed(self._boards):
            if last_words:
                with contextlib.suppress(ConnectionError, TimeoutError):
                    board.write(self._own_numbers())
            board.close()
        if self.me not in self.statuses:
            time.sleep(_LINGER_SECONDS)  # The last to speak has yet to close its session.

    def _own_numbers(self) -> dict[str, int]:
        return {f"{self.me}/{field}": value for field, value in self.own._asdict().items()}

    def _beat(self) -> None:
        self.say()
        self.read()
