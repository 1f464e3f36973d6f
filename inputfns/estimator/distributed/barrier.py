"""`Barrier`: lets the trainers of a TensorFlow cluster wait for each other."""

from __future__ import annotations

import time
from types import TracebackType

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.estimator.distributed.membership import DONE, FAILED, WORKING, Membership, pauses
from inputfns.estimator.run_config import RunConfig
from inputfns.support.arguments import not_negative


class Barrier:
    """A meeting point of the chief and the workers, which they can use any number of times.

    Each trainer calls `wait` inside `with Barrier() as barrier:`. The barrier lives on the
    parameter servers, each of which starts a `tf.distribute.Server` and may then call `join`.
    With no cluster, `wait` returns at once.

    Args:
        config: The `RunConfig` that names the cluster. By default, that of TF_CONFIG.
        name: Tells one barrier from another in the same cluster.
        timeout_secs: How long to wait. By default, the config's `cluster_timeout_secs`.
    """

    def __init__(
        self,
        config: RunConfig | None = None,
        name: str = "barrier",
        timeout_secs: float | None = None,
    ) -> None:
        config = RunConfig() if config is None else config
        if not isinstance(config, RunConfig):
            raise ArgumentTypeError(f"config must be an inputfns.RunConfig, not {type(config)}.")
        if not isinstance(name, str):
            raise ArgumentTypeError(f"name must be a str, not {name!r}.")
        if config.num_worker_replicas > 1 and not config.num_ps_replicas:
            raise InputError('A Barrier lives on a parameter server. Add a "ps" to TF_CONFIG.')
        timeout = config.cluster_timeout_secs if timeout_secs is None else timeout_secs
        self._config, self._name = config, name
        self._timeout = not_negative("timeout_secs", timeout)
        self._roll: Membership | None = None
        self._state = "new"

    def __enter__(self) -> Barrier:
        if self._config.task_type in ("ps", "evaluator"):
            raise InputError(
                f"Only the chief and the workers meet at a Barrier, and this process is "
                f"{self._config.task_type} {self._config.task_id}. A ps calls join()."
            )
        if self._config.num_ps_replicas:
            self._roll = self._open()
            if self._roll.own.beat:  # Its count of waits would be out of step with the others'.
                self._roll.close()
                raise InputError(
                    f"{self._roll.me} has entered the barrier {self._name!r} before.",
                    "Keep one `with` block open, use another name, or restart the whole cluster.",
                )
            self._roll.say(phase=WORKING)
        self._state = "open"
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self._state = "closed"
        if self._roll is not None:
            self._roll.close(phase=DONE if kind is None else FAILED)

    def wait(self) -> None:
        """Return once every trainer has called this as often as this one.

        Raises:
            TimeoutError: Some have not come in time. It names them.
            RuntimeError: Some have left their `with` block, and never will.
        """
        if self._state != "open":
            raise InputError("Call wait() inside `with Barrier() as barrier:`.")
        if (roll := self._roll) is None:
            return
        turn, deadline = roll.own.turn + 1, time.monotonic() + self._timeout
        roll.say(turn=turn)
        place = f"wait {turn} of the barrier {self._name!r}"
        for _ in pauses():
            missing = {name: each for name, each in roll.read().items() if each.turn < turn}
            if not missing:
                return
            if gone := [name for name, each in missing.items() if each.phase >= DONE]:
                raise RuntimeError(
                    f"{', '.join(gone)} failed or finished before {place}. See their output, and "
                    "check that all trainers wait equally often."
                )
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"{', '.join(missing)} did not reach {place} within {self._timeout:g} s. "
                    "Check that they run, or raise timeout_secs."
                )

    def join(self) -> None:
        """On a parameter server, return once every trainer has left its `with` block.

        It raises if one of them failed, or has shown no life for the time-out.
        """
        if self._config.task_type != "ps":
            raise InputError("join() is for parameter servers. A trainer calls wait().")
        roll = self._open()
        try:
            for _ in pauses():
                present = [name for name, each in roll.read().items() if each.phase < DONE]
                if roll.silent(present) == present:
                    break
        finally:
            roll.close()
        if present:
            raise TimeoutError(f"{', '.join(present)} showed no life for {self._timeout:g} s.")
        if failed := [name for name, each in roll.statuses.items() if each.phase == FAILED]:
            raise RuntimeError(f"{', '.join(failed)} failed. See their output.")

    def _open(self) -> Membership:
        return Membership(self._config, f"barrier-{self._name}", self._timeout)
