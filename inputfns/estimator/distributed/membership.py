"""How the processes of a cluster learn of each other: numbers in a table on each parameter server.

The table is TensorFlow's own, and needs no initializer, so whoever comes first may write to it.
Each trainer writes only its own status. No clocks are compared: a trainer has timed out once its
status has stayed the same for too long by the reader's clock.

Each trainer has a heartbeat thread, which counts up a number in its status and reads the others'. A
trainer writes to every parameter server, so that each server can learn from its own table when to
end. Trainers read from the first server only.
"""

from __future__ import annotations

import contextlib
import enum
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from inputfns.estimator.distributed.tf_config import task_names
from inputfns.estimator.run_config import RunConfig
from inputfns.support.threads import Heartbeat

RESTART = "Restart every process of the cluster."

# In seconds: the heartbeat's period, the limit on one request to a parameter server, and how long a
# server stays up after it has seen the end.
_HEARTBEAT_SECONDS, _RPC_TIMEOUT, _LINGER_SECONDS = 0.25, 5, 1.0
# In seconds: the pauses of `backoff`.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1


class Phase(enum.IntEnum):
    """How far a trainer is in one call. The values are ordered, so `>= DONE` includes FAILED."""

    STARTING, WORKING, STOPPING, DONE, FAILED = range(5)


class Status(NamedTuple):
    """What a trainer publishes about itself. It is all zeros until its first write."""

    call: int = 0  # Which call of `train`, or of a barrier's `wait`, from 1.
    phase: int = Phase.STARTING
    last_step: int = 0  # The chief's limit on the global step, or 0 for none.
    heartbeats: int = 0

    def has_reached(self, call: int, phase: Phase) -> bool:
        """Return whether the trainer is at least at this phase of this call, or in a later call."""
        return (self.call, self.phase) >= (call, phase)


def backoff() -> Iterator[None]:
    """Yield at once, and then for ever with growing pauses between. It paces a polling loop."""
    pause = _FIRST_PAUSE
    while True:
        yield
        time.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_PAUSE)


class SharedTable:
    """The ops of the table from text to int64 that all sessions share on the current device."""

    def __init__(self, name: str) -> None:
        self._table = tf.raw_ops.MutableHashTableV2(
            key_dtype=tf.string, value_dtype=tf.int64, container="inputfns", shared_name=name
        )

    def look_up(self, keys: tf.Tensor | list[str]) -> tf.Tensor:
        """Return the keys' numbers, which are 0 until they are written."""
        zero = tf.zeros([], tf.int64)
        return tf.raw_ops.LookupTableFindV2(table_handle=self._table, keys=keys, default_value=zero)

    def insert(self, keys: tf.Tensor | list[str], values: tf.Tensor) -> tf.Operation:
        return tf.raw_ops.LookupTableInsertV2(table_handle=self._table, keys=keys, values=values)


class RemoteTable:
    """One parameter server's table, reached through a session of its own."""

    def __init__(
        self, ps: int, address: str, name: str, timeout: float, stop: threading.Event
    ) -> None:
        """Connect to the table `name` on the parameter server with the index `ps`.

        A request is retried for `timeout` seconds, or until the event `stop` is set.
        """
        self._server, self._timeout, self._stop = f"ps {ps} at {address}", timeout, stop
        task = f"/job:ps/task:{ps}"
        with tf.Graph().as_default() as graph, tf.device(f"{task}/cpu:0"):
            table = SharedTable(name)
            self._keys = tf.compat.v1.placeholder(tf.string, [None])
            self._values = tf.compat.v1.placeholder(tf.int64, [None])
            self._read = table.look_up(self._keys)
            self._write = table.insert(self._keys, self._values)
        settings = tf.compat.v1.ConfigProto(
            device_filters=[task], operation_timeout_in_ms=1000 * _RPC_TIMEOUT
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

    def _run(self, fetch: tf.Tensor | tf.Operation, feeds: dict[tf.Tensor, object]) -> Any:
        """Return the fetch's value, and keep trying while the server does not answer.

        The server may not have started yet. This gives up after the time-out, or at the first
        failure once the `stop` event is set. A restarted server has lost its table and its
        variables, so that raises at once.
        """
        deadline = time.monotonic() + self._timeout
        for _ in backoff():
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
        name: This process's task, such as "worker 0".
        statuses: Each trainer's, the chief's first, as last read.
        table: The table that they are read from.
        own: This process's own status, as last published.
    """

    def __init__(self, config: RunConfig, name: str, timeout: float) -> None:
        """Connect to the table `name`, and start the heartbeat if this process is a trainer.

        `timeout` is how many seconds a trainer or a parameter server may be silent.
        """
        jobs = config.cluster_spec.as_dict()
        self.name, self.timeout = f"{config.task_type} {config.task_id}", timeout
        self.statuses = dict.fromkeys(task_names(jobs), Status())
        self._read_at = time.monotonic()  # When the latest read to succeed began.
        # When this process last saw each trainer's status change.
        self._changed_at = dict.fromkeys(self.statuses, self._read_at)
        self._heartbeat, self._lock = Heartbeat(self._beat, _HEARTBEAT_SECONDS), threading.RLock()
        # A parameter server connects to its own table alone, and a trainer to those of all.
        servers = [config.task_id] if config.task_type == "ps" else range(len(jobs["ps"]))
        self._tables = [
            RemoteTable(ps, jobs["ps"][ps], name, timeout, self._heartbeat.stopping)
            for ps in servers
        ]
        self.table = self._tables[0]
        self.own = self.read().get(self.name, Status())  # A restarted trainer finds its old status.
        if self.name in self.statuses:
            self._heartbeat.start()

    def read(self) -> dict[str, Status]:
        """Read the statuses from the table, note which have changed, and return them."""
        with self._lock:
            self.check()
            keys = [f"{name}/{field}" for name in self.statuses for field in Status._fields]
            read_at = time.monotonic()
            numbers = iter(self.table.read(keys))
            for name, old in self.statuses.items():
                self.statuses[name] = Status(*(next(numbers) for _ in Status._fields))
                if self.statuses[name] != old:
                    self._changed_at[name] = time.monotonic()
            self._read_at = read_at
            return self.statuses

    def publish(self, **changes: int) -> None:
        """Change these fields of this trainer's status, and count one more heartbeat."""
        with self._lock:
            self.own = self.own._replace(heartbeats=self.own.heartbeats + 1, **changes)
            for table in reversed(self._tables):  # The one that trainers read comes last.
                self._write(table, self.own)

    def check(self) -> None:
        """Raise the heartbeat thread's error, if it has lost a parameter server."""
        if self._heartbeat.error is not None:
            raise self._heartbeat.error

    def timed_out(self, names: Iterable[str]) -> list[str]:
        """Return those of the trainers that have shown no life for the whole time-out.

        It goes by the latest read, since this process may itself have been paused since then.
        """
        return [name for name in names if self._read_at - self._changed_at[name] > self.timeout]

    def chief(self, call: int) -> Status:
        """Return the chief's status as last read.

        It raises if the chief failed in the call of `train` with the number `call`, or timed out
        before it was done with that call.
        """
        name, status = next(iter(self.statuses.items()))
        if (status.call, status.phase) == (call, Phase.FAILED):
            raise RuntimeError(f"{name} failed, so training has ended. See its output. {RESTART}")
        if not status.has_reached(call, Phase.DONE) and self.timed_out([name]):
            raise TimeoutError(
                f"{name} has shown no life for {self.timeout:g} s. Check that it runs, or raise "
                "the RunConfig's cluster_timeout_secs."
            )
        return status

    def close(self, phase: Phase | None = None) -> None:
        """Disconnect, after publishing any final phase on the servers that still answer."""
        self._heartbeat.stop()
        for table in reversed(self._tables):
            if phase is not None:
                with contextlib.suppress(ConnectionError, TimeoutError):
                    self._write(table, self.own._replace(phase=phase))
            table.close()
        if self.name not in self.statuses:
            # This is a parameter server. The pause lets the last trainer close its session first.
            time.sleep(_LINGER_SECONDS)

    def _write(self, table: RemoteTable, status: Status) -> None:
        table.write({f"{self.name}/{field}": value for field, value in status._asdict().items()})

    def _beat(self) -> None:
        self.publish()
        self.read()
