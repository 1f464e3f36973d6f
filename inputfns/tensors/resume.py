"""Keeps the records of `resume=True` beside an Estimator's checkpoints.

`inputfns-resume.json` in the model directory holds `{"format": 2, "inputs": [...]}`. An input_fn's
index in that list is its number among those that the graph builds. Only one that has been run
with `resume=True` has a record, and the gaps before it are nulls. A record says what the order of
the rows depends on, so that a change of the data or the options is noticed (see
`pipeline/positions/`). The training step to go on from is not stored there: it comes from the
latest checkpoint.

An input_fn calls `from_checkpoint` while the graph is being built.
"""

from __future__ import annotations

import dataclasses
import json
import os
import uuid
from typing import Any

import tensorflow as tf

from inputfns.errors import InputError
from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.callers import HAND_ON, Config, steps_at_a_time
from inputfns.pipeline.positions.growth import CannotGoOn, Steps, begun_anew, continued, following
from inputfns.pipeline.positions.record import new_record, sets_of
from inputfns.support.user_warnings import warn
from inputfns.support.versioned_json import JsonObject, parse_record

_FILE = "inputfns-resume.json"
_FORMAT = 2
# The names under which a checkpoint may hold the global step. The second is model_to_estimator's.
_STEP_KEYS = "global_step", "estimator_global_step/.ATTRIBUTES/VARIABLE_VALUE"
# A record's key for the first step without resume=True since the last run with it.
_LEFT_AT = "left_at"
_START_OVER = "pass resume=False to go on training from the start of the data"


def from_checkpoint(
    pipeline: Pipeline, assignment: Assignment, mode: str | None, config: Config, input_number: int
) -> Assignment:
    """Return the assignment as the latest checkpoint changes it.

    With `resume=True`, it starts at this trainer's step, and the record is brought up to date.
    Where our Estimator counts several trainers' steps, only the first worker writes it. Without
    `resume=True`, it starts as usual. But a lone worker that has no `start_step` salts its shuffle
    with the checkpoint's step, so that further training does not repeat the same order.

    `mode` is the Estimator's mode, or None if the input_fn was not given it. `input_number` counts
    among the inputs of one graph.
    """
    options, model_dir = pipeline.options, os.fspath(config.model_dir or "")
    path, step = os.path.join(model_dir, _FILE), _checkpoint_step(model_dir, options.resume)
    if not options.resume:
        if mode is not None:
            _record_leaving(path, input_number, step)
        # Shards may see different checkpoints, and must agree on the order.
        fresh = options.shuffle and assignment.workers == 1 and not options.start_step
        return dataclasses.replace(assignment, salt=step) if fresh else assignment
    if mode is None:
        raise InputError(
            "resume=True got config but no mode, so evaluation would skip rows.", HAND_ON
        )
    # Only our Estimator counts each trainer's steps.
    own_step, all_steps = (
        getattr(config, "trainer_step", None),
        getattr(config, "trainer_steps", ()),
    )
    if own_step is None:
        own_step = step // steps_at_a_time(config)
    steps = Steps(min([own_step, *all_steps]), max([own_step, *all_steps]))
    records = _load(path)
    records += [{}] * (input_number + 1 - len(records))
    before = records[input_number]
    record = _record_after(before, pipeline, assignment, steps, step, path)
    # A worker that restarts alone must not move the record under the trainers that are running.
    may_write = not (all_steps and assignment.worker)
    if may_write and json.dumps(before) != json.dumps(record):  # Unlike ==, this minds the order.
        records[input_number] = record
        _store(path, records)
    if step and record["last_step"] is not None and own_step >= record["last_step"]:
        warn(
            f"there is nothing left to train on: the checkpoint is at step {step:,}, and "
            f"{pipeline.name} ends after {record['last_step']:,} steps with "
            f"num_epochs={options.num_epochs}. To go on, raise num_epochs, which counts all runs "
            "together, or pass resume=False."
        )
    return following(record, dataclasses.replace(assignment, start_step=own_step))


def _record_after(
    before: JsonObject,
    pipeline: Pipeline,
    assignment: Assignment,
    steps: Steps,
    global_step: int,
    path: str,
) -> JsonObject:
    """Return the record to go on with, given the stored one, `before`.

    `before` is `{}` or None if there is none. `steps` has the steps of the slowest and the furthest
    trainer, and `global_step` is the checkpoint's. `path` names the records' file in the warning.

    The model may have been trained without `resume=True` for some steps, which no record covers.
    That gets a warning, or, if the record no longer fits the input, a new record is begun. Without
    such steps, a record that does not fit raises `CannotGoOn`.
    """
    # The record covers the steps up to this one.
    unrecorded_from = before.get(_LEFT_AT, global_step) if before else 0
    record = new_record(pipeline, assignment) if not before else None
    try:
        record = record or continued(before, pipeline, assignment, steps, _START_OVER)
    except CannotGoOn:
        if unrecorded_from >= global_step:
            raise
        # The recorded run was given up, and the model has been trained without it since.
        return begun_anew(new_record(pipeline, assignment), steps.furthest, 0)
    if unrecorded_from < global_step:
        warn(
            f"resume=True skips to step {steps.slowest:,} of the data, but {path} has no record of "
            f"the steps after {unrecorded_from:,}. If they were taken without resume=True, the "
            "rows skipped may not be the ones that they saw."
        )
    return record


def _checkpoint_step(model_dir: str, required: bool) -> int:
    """Return the latest checkpoint's global step, or 0 if there is no checkpoint.

    A checkpoint without a step also gives 0, unless the step is `required`.
    """
    checkpoint = tf.train.latest_checkpoint(model_dir)
    if not checkpoint:
        return 0
    reader = tf.train.load_checkpoint(checkpoint)
    for key in _STEP_KEYS:
        if reader.has_tensor(key):
            return int(reader.get_tensor(key))
    if required:
        raise InputError(
            f"{checkpoint} has no global_step to resume from.",
            "Pass start_step in place of resume=True.",
        )
    return 0


def _record_leaving(path: str, input_number: int, step: int) -> None:
    """Note in an input's record the step at which training goes on without `resume=True`.

    A later run with `resume=True` still skips to the checkpoint's step. This note makes it warn,
    and lets it begin a new record if the old one no longer fits. Only the first such step is noted.
    """
    try:
        records = _load(path)
    except InputError:  # it is raised when a run needs the file
        return
    if (
        input_number < len(records)
        and records[input_number]
        and _LEFT_AT not in records[input_number]
    ):
        records[input_number][_LEFT_AT] = step
        _store(path, records)


def _store(path: str, records: list[JsonObject]) -> None:
    store_json(path, {"format": _FORMAT, "inputs": [each or None for each in records]})


def store_json(path: str, content: JsonObject) -> None:
    """Replace a file in one move, so that a reader never sees a part of it."""
    tf.io.gfile.makedirs(os.path.dirname(path))
    scratch = f"{path}.{uuid.uuid4().hex}.tmp"
    with tf.io.gfile.GFile(scratch, "w") as file:
        file.write(json.dumps(content))
    tf.io.gfile.rename(scratch, path, overwrite=True)


def _load(path: str) -> list[Any]:
    """Return the inputs' stored records, or an empty list if there is no file.

    The list has None for an input that has no record. A damaged record raises.
    """
    if not tf.io.gfile.exists(path):
        return []
    remedy = f"Put a copy of it back, or {_START_OVER}."
    with tf.io.gfile.GFile(path, "rb") as file:
        stored = parse_record(
            file.read(),
            path,
            newest=_FORMAT,
            remedy=remedy,
            version_key="format",
            fields={"inputs": list},
        )
    for record in filter(None, stored["inputs"]):
        sets_of(record, path, remedy)  # It is called only because it checks the record's fields.
    return stored["inputs"]
