"""`Barrier`: lets the trainers of a TensorFlow cluster wait for each other.

It rests on `Membership`, with a table of its own for each barrier's name. A trainer publishes how
often it has called `wait`, and polls until every trainer's count is at least as high. The counts
only grow, so nothing needs resetting between one wait and the next.
"""

from __future__ import annotations

import contextlib
import time

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.estimator.distributed.membership import Membership, Phase, backoff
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
            raise InputError("A Barrier lives on a parameter server.", 'Add a "ps" to TF_CONFIG.')
        timeout = config.cluster_timeout_secs if timeout_secs is None else timeout_secs
        self._config, self._name = config, name
        self._timeout = not_negative("timeout_secs", timeout)
        # The connection to the barrier's table. It stays None if there is no parameter server.
        self._members: Membership | None = None
        self._is_open = False

    def __enter__(self) -> Barrier:
        if self._config.task_type in ("ps", "evaluator"):
            raise InputError(
                f"Only the chief and the workers meet at a Barrier, and this process is "
                f"{self._config.task_type} {self._config.task_id}.",
                "A ps calls join().",
            )
        if self._config.num_ps_replicas:
            self._members = members = self._open()
            # Heartbeats in the table mean that this task has entered before. Its count of waits
            # could then be out of step with the others'.
            if members.own.heartbeats:
                members.close()
                raise InputError(
                    f"{members.name} has entered the barrier {self._name!r} before.",
                    "Keep one `with` block open, use another name, or restart the whole cluster.",
                )
            members.publish(phase=Phase.WORKING)
        self._is_open = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_open = False
        if self._members is not None:
            self._members.close(Phase.DONE if kind is None else Phase.FAILED)

    def wait(self) -> None:
        """Return once every trainer has called this as often as this one.

        Raises:
            TimeoutError: Some have not come in time. It names them.
            RuntimeError: Some have left their `with` block, and so will never come.
            InputError: This is called outside the `with` block.
        """
        if not self._is_open:
            raise InputError("Call wait() inside `with Barrier() as barrier:`.")
        if (members := self._members) is None:
            return
        # In a barrier's table, a status's `call` is how often that trainer has called `wait`.
        call, deadline = members.own.call + 1, time.monotonic() + self._timeout
        members.publish(call=call)
        meeting = f"wait {call} of the barrier {self._name!r}"
        for _ in backoff():
            missing = {name: each for name, each in members.read().items() if each.call < call}
            if not missing:
                return
            if gone := [name for name, each in missing.items() if each.phase >= Phase.DONE]:
                raise RuntimeError(
                    f"{', '.join(gone)} failed or finished before {meeting}. See their output, and "
                    "check that all trainers wait equally often."
                )
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"{', '.join(missing)} did not reach {meeting} within {self._timeout:g} s. "
                    "Check that they run, or raise timeout_secs."
                )

    def join(self) -> None:
        """On a parameter server, return once every trainer has left its `with` block.

        This keeps the server's process alive while the trainers need it. It also waits for those
        that have not yet entered their block.

        Raises:
            TimeoutError: All the trainers that remain have shown no life for the time-out.
            RuntimeError: A trainer left its `with` block through an exception.
            InputError: This process is not a parameter server.
        """
        if self._config.task_type != "ps":
            raise InputError("join() is for parameter servers.", "A trainer calls wait().")
        with contextlib.closing(self._open()) as members:
            for _ in backoff():
                statuses = members.read()
                remaining = [name for name, each in statuses.items() if each.phase < Phase.DONE]
                # This also holds once no trainer remains.
                if members.timed_out(remaining) == remaining:
                    break
        if remaining:
            raise TimeoutError(
                f"{', '.join(remaining)} showed no life for {self._timeout:g} s. "
                "Check that they run, or raise timeout_secs."
            )
        if failed := [name for name, each in statuses.items() if each.phase == Phase.FAILED]:
            raise RuntimeError(f"{', '.join(failed)} failed. See their output.")

    def _open(self) -> Membership:
        return Membership(self._config, f"barrier-{self._name}", self._timeout)
