"""The file in which a chief tells the evaluator, and later runs, how training stands.

It holds {"format": 1, "state": "running" | "ended" | "failed", "written": a time that only has to
change, "checkpoint": a checkpoint's name, "steps": [each trainer's steps in that checkpoint]}.

The chief rewrites the file regularly, so a change in it is a sign of life. The evaluator needs
nothing else, and so connects to no server. A later run uses "steps" to resume each trainer's input
where that trainer stopped.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator

import tensorflow as tf

from inputfns.errors import InputError
from inputfns.estimator.checkpoints import latest_checkpoint
from inputfns.estimator.run_config import RunConfig
from inputfns.support.threads import Heartbeat
from inputfns.support.versioned_json import JsonObject, damaged, parse_record
from inputfns.tensors.resume import store_json

_FILE, _FORMAT = "inputfns-cluster.json", 1
_FIELDS = {"state": str, "checkpoint": str, "steps": list}
_REMEDY = "Put it back, or delete it to resume each trainer at the mean step."
# How often the chief rewrites the record within `cluster_timeout_secs`.
_WRITES_IN_A_TIMEOUT = 10
_POLL_SECONDS = 0.5


def read_record(model_dir: str) -> JsonObject:
    """Return the record, which is blank if no cluster has trained here."""
    path = os.path.join(model_dir, _FILE)
    if not tf.io.gfile.exists(path):
        return {"format": _FORMAT, "state": "", "checkpoint": "", "steps": []}
    with tf.io.gfile.GFile(path, "rb") as file:
        record = parse_record(
            file.read(), path, newest=_FORMAT, remedy=_REMEDY, version_key="format", fields=_FIELDS
        )
    if not all(isinstance(each, int) for each in record["steps"]):
        raise damaged(path, _REMEDY)
    return record


def steps_to_skip(model_dir: str, checkpoint: str | None) -> int | None:
    """Return how many steps of its input a lone trainer skips, to go on from a cluster's training.

    The global step would not do, since it counts the steps of all that cluster's trainers. The
    result is None if the record has no counts, as when no cluster has trained here. If it has some
    but there is no checkpoint, this clears them and returns 0.
    """
    record = read_record(model_dir)
    if not record["steps"]:
        return None
    if checkpoint is None:  # Training starts over, and the counts must not outlive their model.
        store_json(os.path.join(model_dir, _FILE), record | {"checkpoint": "", "steps": []})
    return steps_in(record, checkpoint, 1)[0]


def steps_in(record: JsonObject, checkpoint: str | None, trainers: int) -> list[int]:
    """Return how many steps of its input each trainer skips, to resume from the checkpoint.

    Say that the record has the steps `[60, 40]` for the checkpoint of global step 100.

    - From that checkpoint, two trainers get `[60, 40]`. Three get `[40, 40, 40]`: they go on from
      the slowest one's step, so rows may repeat but none is lost.
    - From a later checkpoint, the steps since the record are split evenly, and added to the slowest
      one's count. At global step 120, two trainers get `[50, 50]`.
    - From an earlier one, or with no counts on record, the whole global step is split evenly. At
      global step 80, two trainers get `[40, 40]`.
    """
    if checkpoint is None:
        return [0] * trainers
    steps, recorded = record["steps"], record["checkpoint"]
    if steps and recorded == os.path.basename(checkpoint):
        return steps if len(steps) == trainers else [min(steps)] * trainers
    global_step = int(tf.train.load_variable(checkpoint, "global_step"))
    recorded_step = recorded.rpartition("-")[2]  # A checkpoint's name ends in its global step.
    if steps and recorded_step.isdecimal() and int(recorded_step) <= global_step:
        return [min(steps) + (global_step - int(recorded_step)) // trainers] * trainers
    return [global_step // trainers] * trainers


class RecordWriter:
    """Keeps the record fresh, from a thread of its own, while the chief is in its `with` block."""

    def __init__(self, config: RunConfig) -> None:
        self._folder, self._lock = config.model_dir, threading.Lock()
        self.record = read_record(config.model_dir)
        self._heartbeat = Heartbeat(self._write, config.cluster_timeout_secs / _WRITES_IN_A_TIMEOUT)

    def __enter__(self) -> RecordWriter:
        self._write(state="running")
        self._heartbeat.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._heartbeat.stop()
        self._write(state="ended" if kind is None else "failed")

    def record_steps(self, checkpoint: str, steps: list[int]) -> None:
        self._write(checkpoint=os.path.basename(checkpoint), steps=steps)

    def _write(self, **changes: object) -> None:
        """Change these fields of the record, stamp it with the time, and write it."""
        with self._lock:
            self.record |= {**changes, "written": time.time()}
            store_json(os.path.join(self._folder, _FILE), self.record)


def checkpoints_to_evaluate(
    config: RunConfig, max_steps: int | None, delay: float, throttle: float
) -> Iterator[tuple[str, bool]]:
    """Yield `(checkpoint, is_final)` for the evaluator, until the chief has ended training.

    New checkpoints come after `delay` seconds at the earliest, and at least `throttle` seconds
    apart. The final one comes at once, even if it has been yielded before.

    A record that says "ended" from the start may be left from an earlier run, while the new chief
    is about to begin. So it is believed only if `max_steps` is reached, or if no chief has shown up
    for the time-out.

    It raises if the chief has failed, or has left an unfinished record unchanged for the time-out.
    """
    if config.task_id:
        raise InputError(f"A cluster has one evaluator, with index 0, not {config.task_id}.")
    folder, timeout = config.model_dir, config.cluster_timeout_secs
    first_record = last_seen = read_record(folder)
    changed_at, due, evaluated = time.monotonic(), time.monotonic() + delay, None
    while True:
        # The record is read first, so that an end on record comes with the last checkpoint.
        record, checkpoint = read_record(folder), latest_checkpoint(folder)
        if record != last_seen:
            last_seen, changed_at = record, time.monotonic()
        has_timed_out = time.monotonic() - changed_at > timeout
        # This says whether the record can be taken for this run's, and not an earlier one's.
        is_current = has_timed_out or record != first_record
        if record["state"] == "failed" and is_current:
            raise RuntimeError("The chief failed, so training has ended. See its output.")
        has_ended = record["state"] == "ended"
        if checkpoint and has_ended and (is_current or _has_reached(checkpoint, max_steps)):
            yield checkpoint, True
            return
        if has_timed_out:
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
