"""The record of a run, which `resume=True`, a state and a backup of `fit` all hold.

Its top level describes the latest *set* of files: their digests, the settings, and the epoch and
step from which that set applies. `earlier` has the same for the sets before it. docs/formats.md
lists the fields.

The record holds no rows and no random state. The order follows from what it lists, so a run can go
on from any training step if today's record matches the stored one. This module makes records,
checks stored ones for damage, and puts their differences into words. `growth.py` decides which
differences a run can go on with.
"""

from __future__ import annotations

import copy
import dataclasses
import re
from collections.abc import Collection
from types import UnionType

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.columns.encoding import Encoder, summary_of
from inputfns.support.versioned_json import JsonObject, damaged, require_fields

STATE_VERSION = 1

_FIELDS: dict[str, type | UnionType] = {
    "settings": dict,
    "data": dict,
    "pieces": str,
    "mixing": list,
    "full_steps": int | None,
}
# Where a new run's set of files begins. A record of version 1 lacks these fields.
_BEGINNING = {"first_epoch": 0, "first_step": 0, "counted_from": 0}


def new_record(pipeline: Pipeline, assignment: Assignment) -> JsonObject:
    """Return the record of a run that begins now."""
    plan, chains = pipeline.plan(assignment), pipeline.inputs
    splits = (part for chain in chains for part in chain.options.added_splits)
    return (
        pipeline.order_record(assignment)
        | _BEGINNING
        | {
            "last_step": plan and plan.total_steps,
            "tables": [s.table_digest for chain in chains for s in chain.steps if s.table_digest],
            "splits": [list(dataclasses.astuple(part)) for part in splits],
        }
    )


def sets_of(record: JsonObject, where: str, remedy: str) -> list[JsonObject]:
    """Return a stored record's sets of files, oldest first. One of version 1 has a single set."""
    require_fields(record, _FIELDS, where, remedy)
    earlier = record.get("earlier", [])
    if not isinstance(earlier, list):
        raise damaged(where, remedy)
    sets = []
    for file_set in [*earlier, record]:
        require_fields(file_set, _FIELDS, where, remedy)
        sets.append(_BEGINNING | {name: file_set[name] for name in file_set if name != "earlier"})
        require_fields(sets[-1], dict.fromkeys(_BEGINNING, int), where, remedy)
        if not _is_shuffle(file_set["mixing"]):
            raise damaged(where, remedy)
    return sets


def _is_shuffle(numbers: list[int]) -> bool:
    """Tell whether the field `mixing` has one of its three forms.

    Those are `[]`, `[window rows, tracks]` and `[window rows, most tracks, least tracks]`.
    """
    is_whole = all(type(each) is int and each > 0 for each in numbers)
    return is_whole and len(numbers) in (0, 2, 3) and numbers[2:] <= numbers[1:2]


def state_of(record: JsonObject, step: int) -> JsonObject:
    """Return the state that a user saves: a record and a training step."""
    return {"version": STATE_VERSION, "step": step, "input": copy.deepcopy(record)}


def opened_state(state: object) -> tuple[JsonObject, int]:
    """Return the record and the step of what `state_of` made."""
    where, remedy = (
        "the state",
        "Pass what fn.state(step) or a NumPy iterator's state_dict() returned.",
    )
    if not isinstance(state, dict):
        raise ArgumentTypeError(f"the state must be a dict, not {type(state).__name__}.", remedy)
    require_fields(state, {"version": int}, where, remedy)
    if state["version"] > STATE_VERSION:
        raise InputError("the state was written by a newer inputfns.", "Upgrade to read it.")
    require_fields(state, {"step": int, "input": dict}, where, remedy)
    sets_of(state["input"], where, remedy)
    return copy.deepcopy(state["input"]), state["step"]


def data_changes(before: JsonObject, now: JsonObject) -> list[str]:
    """Return phrases that say how the files differ, or none. A renamed file has not changed."""
    changes = _fingerprint_changes(before["data"], now["data"])
    if not changes and isinstance(before.get("content"), list):  # The first release wrote none.
        contents = zip(now["data"], before["content"], now.get("content", ()), strict=False)
        if names := [name for name, old, new in contents if old != new]:
            changes.append(f"the content has changed in {listed(names, 5)}")
    return changes


def _fingerprint_changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """Return phrases for the differences between two dicts from a file's name to its digest.

    If the digests are the same and in the same order, there are none, whatever the names. If a was
    renamed to b and c was added, the result is only that c is new.
    """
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


def setting_changes(
    before: JsonObject, now: JsonObject, pipeline: Pipeline, ignored: Collection[str] = ()
) -> list[str]:
    """Return phrases that say how the options and the chain of steps differ.

    A vocabulary that has only been extended does not count, since the old values keep their ids.
    """
    return [
        f"{name} was {old} and is now {new}"
        for name in before["settings"] | now["settings"]
        if (old := before["settings"].get(name)) != (new := now["settings"].get(name))
        if name not in ignored and not _was_extended(old, new, pipeline)
    ]


def _was_extended(old: object, new: object, pipeline: Pipeline) -> bool:
    """Tell whether two settings are vocabularies, and the new one begins with the old.

    A record holds only a vocabulary's summary, with its count and digest. So that many of today's
    first values are summarized again, and compared with it.
    """
    count = re.match(r"([\d,]+) values \(digest", str(old))
    tables: list[Encoder] = [t for chain in pipeline.inputs for t in chain.vocabularies.values()]
    return count is not None and any(
        summary_of(table) == new and summary_of(table, int(count[1].replace(",", ""))) == old
        for table in tables
    )
