"""Follows a cluster's training from its model_dir, as an evaluator does."""

from __future__ import annotations

import time
from collections.abc import Iterator

import tensorflow as tf

from inputfns.errors import InputError
from inputfns.estimator.checkpoints import latest_checkpoint
from inputfns.estimator.distributed.record import read_record
from inputfns.estimator.run_config import RunConfig

_POLL_SECONDS = 0.5


def checkpoints_to_evaluate(
    config: RunConfig, max_steps: int | None, delay: float, throttle: float
) -> Iterator[tuple[str, bool]]:
    """Yield new checkpoints at the pace given, and the last without delay, flagged as final.

    An end that is on record from the start may be an earlier run's, whose successor is about to
    begin. It counts once `max_steps` is reached, or no chief has shown up for the time-out.
    """
    if config.task_id:
        raise InputError(f"A cluster has one evaluator, with index 0, not {config.task_id}.")
    folder, timeout = config.model_dir, config.cluster_timeout_secs
    first = known = read_record(folder)
    heard, due, evaluated = time.monotonic(), time.monotonic() + delay, None
    while True:
        record, checkpoint = read_record(folder), latest_checkpoint(folder)  # In this order.
        if record != known:
            known, heard = record, time.monotonic()
        is_silent = time.monotonic() - heard > timeout
        is_current = is_silent or record != first
        if record["state"] == "failed" and is_current:
            raise RuntimeError("The chief failed, so training has ended. See its output.")
        has_ended = record["state"] == "ended"
        if checkpoint and has_ended and (is_current or _has_reached(checkpoint, max_steps)):
            yield checkpoint, True
            return
        if is_silent:
            raise TimeoutError(
                f"The chief has shown no life in {folder} for {timeout:g} s. Check that it runs "
                "and shares that folder, or raise the RunConfig's cluster_timeout_secs."
            )
        if checkpoint and checkpoint != evaluated and time.monotonic() >= due:
            evaluated, due = checkpoint, time.monotonic() + throttle
            yield checkpoint, False
        else:
            time.sleep(_POLL_SECONDS)


def _has_reached(checkpoint: str, max_steps: int | None) -> bool:
    return bool(max_steps and tf.train.load_variable(checkpoint, "global_step") >= max_steps)
