"""Continues from a checkpoint's step, once it is sure that the order of rows is still the same.

The first run with `resume=True` writes what its order depends on to `inputfns-resume.json` in the
model directory: {"format": 1, "inputs": [one record for each input_fn that the graph builds]}.
"""

from __future__ import annotations

import dataclasses
import json
import os
import uuid
from types import UnionType

import tensorflow as tf

from inputfns.errors import InputError, listed
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.callers import HAND_ON, Config, steps_at_a_time
from inputfns.pipeline.run import Run
from inputfns.support.user_warnings import warn
from inputfns.support.versioned_json import JsonObject, damaged, parse_record, require_fields

_FILE = "inputfns-resume.json"
_FORMAT = 1
_FIELDS: dict[str, type | UnionType] = {
    "settings": dict,
    "data": dict,
    "pieces": str,
    "mixing": list,
    "full_steps": int | None,
}
# The second is model_to_estimator's.
_STEP_KEYS = "global_step", "estimator_global_step/.ATTRIBUTES/VARIABLE_VALUE"
_LEFT_AT = "left_at"  # the step at which training last began without resume=True


def from_checkpoint(
    pipeline: Pipeline, run: Run, mode: str | None, config: Config, position: int
) -> Run:
    """Return the run as the checkpoint changes it. `position` tells one graph's inputs apart."""
    options, model_dir = pipeline.options, os.fspath(config.model_dir or "")
    path, step = os.path.join(model_dir, _FILE), _checkpoint_step(model_dir, options.resume)
    if not options.resume:
        if mode is not None:
            _record_leaving(path, position, step)
        # Shards may see different checkpoints, and must agree on the order.
        fresh = options.shuffle and run.workers == 1 and not options.start_step
        return dataclasses.replace(run, salt=step) if fresh else run
    if mode is None:
        raise InputError(
            "resume=True got config but no mode, so evaluation would skip rows.", HAND_ON
        )
    own_step = getattr(config, "trainer_step", None)
    if own_step is None:  # only our Estimator counts each trainer's steps
        own_step = step // steps_at_a_time(config)
    record = _check_or_record(path, position, pipeline.order_record(run), step, own_step)
    plan = pipeline.plan(run)
    if step and plan and plan.total_steps is not None and own_step >= plan.total_steps:
        warn(
            f"there is nothing left to train on: the checkpoint is at step {step:,}, and "
            f"{pipeline.name} ends after {plan.total_steps:,} steps with num_epochs={plan.epochs}. "
            "To go on, raise num_epochs, which counts all runs together, or pass resume=False."
        )
    return dataclasses.replace(
        run,
        start_step=own_step,
        recorded_shuffle=tuple(record["mixing"]),
        recorded_pattern=record.get("pattern", 1),
    )


def _checkpoint_step(model_dir: str, required: bool) -> int:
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


def _record_leaving(path: str, position: int, step: int) -> None:
    """Steps taken from here on say nothing about the recorded input's place in its data."""
    try:
        records = _load(path)
    except InputError:  # it is raised when a run needs the file
        return
    if position < len(records) and records[position] and _LEFT_AT not in records[position]:
        records[position][_LEFT_AT] = step
        _store(path, records)


def _check_or_record(
    path: str, position: int, now: JsonObject, step: int, own_step: int
) -> JsonObject:
    """Return the record to go on with. It keeps the earlier run's order."""
    records = _load(path)
    records += [{}] * (position + 1 - len(records))
    before = records[position]
    if step and before and (changes := _changes(before, now, own_step)):
        raise InputError(
            f"cannot resume at step {step:,}, since rows would be lost, repeated or changed: "
            f"{'; '.join(changes)}.",
            "Undo the change, or pass resume=False to go on training from the start of the data. "
            f"To resume regardless, delete {path}.",
        )
    if step and before:
        now["mixing"] = before["mixing"]
        if "pattern" in now:
            now["pattern"] = before.get("pattern", 1)
    unrecorded_from = before.get(_LEFT_AT, step) if before else 0
    if unrecorded_from < step:
        warn(
            f"resume=True skips to step {own_step:,} of the data, but {path} has no record of the "
            f"steps after {unrecorded_from:,}. If they were taken without resume=True, the rows "
            "skipped may not be the ones that they saw."
        )
    if json.dumps(before) != json.dumps(now):  # unlike ==, this minds the order of the files
        records[position] = now
        _store(path, records)
    return now


def _store(path: str, records: list[JsonObject]) -> None:
    store_json(path, {"format": _FORMAT, "inputs": [each or None for each in records]})


def store_json(path: str, content: JsonObject) -> None:
    """Replace a file in one move, so that a reader never sees a part of it."""
    tf.io.gfile.makedirs(os.path.dirname(path))
    scratch = f"{path}.{uuid.uuid4().hex}.tmp"
    with tf.io.gfile.GFile(scratch, "w") as file:
        file.write(json.dumps(content))
    tf.io.gfile.rename(scratch, path, overwrite=True)


def _load(path: str) -> list[JsonObject]:
    if not tf.io.gfile.exists(path):
        return []
    remedy = "Delete it to resume without its checks."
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
        require_fields(record, _FIELDS, path, remedy)
        if not _is_shuffle(record["mixing"]):
            raise damaged(path, remedy)
    return stored["inputs"]


def _is_shuffle(numbers: list[int]) -> bool:
    """Tell [], [window rows, tracks] and [window rows, most tracks, least tracks]."""
    is_whole = all(type(each) is int and each > 0 for each in numbers)
    return is_whole and len(numbers) in (0, 2, 3) and numbers[2:] <= numbers[1:2]


def _data_changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    parts = {
        "new": [name for name in new if name not in old],
        "gone": [name for name in old if name not in new],
        "changed": [name for name in new if old.get(name, new[name]) != new[name]],
    }
    if old.keys() == new.keys() and not parts["changed"] and list(old) != list(new):
        return ["the files are listed in another order"]
    if list(old.values()) == list(new.values()):  # at most renamed
        return []
    gone, added = (
        {data[name] for name in parts[how]} for data, how in [(old, "gone"), (new, "new")]
    )
    unmatched = {
        "new": [name for name in parts["new"] if new[name] not in gone],
        "gone": [name for name in parts["gone"] if old[name] not in added],
        "changed": parts["changed"],
    }
    named = unmatched if any(unmatched.values()) else parts  # leave out what was only renamed
    return [f"data {how}: {listed(names, 5)}" for how, names in named.items() if names]


def _changes(before: JsonObject, now: JsonObject, step: int) -> list[str]:
    changes = _data_changes(before["data"], now["data"])
    if not changes and isinstance(before.get("content"), list):  # The first release wrote none.
        contents = zip(now["data"], before["content"], now.get("content", ()), strict=False)
        if names := [name for name, old, new in contents if old != new]:
            changes.append(f"the content has changed in {listed(names, 5)}")
    changes += [
        f"{name} was {old} and is now {new}"
        for name in before["settings"] | now["settings"]
        if (old := before["settings"].get(name)) != (new := now["settings"].get(name))
    ]
    if not changes and before["pieces"] != now["pieces"]:
        changes.append("a split, the filters or nulls='drop' keep other rows")
    full_steps = before["full_steps"]
    if not changes and full_steps not in (None, now["full_steps"]) and step > full_steps:
        changes.append("num_epochs is different, and the run has had its short last batch")
    return changes
