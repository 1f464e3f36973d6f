"""How a run goes on from its record, when the data may have grown meanwhile.

Say a run of 4 epochs over the files a and b, at 10 steps an epoch, stops at step 13. Then c
arrives.

    set        first epoch   first step
    a, b            0             0       steps 13 to 19 still read only a and b, in the old order
    a, b, c         2            20       the first epoch that no trainer has begun

Had the run reached its last step, 40, the new set would begin there, and `num_epochs` would count
from its first epoch. Every shard works this out alike, from the record and the trainers' steps.

`continued` makes the new record, or raises `CannotGoOn`. `following` then turns a record into the
`Assignment` that a pipeline reads by. A "step" is a training step throughout this module.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple

from inputfns.errors import InputError, listed
from inputfns.pipeline.assignment import Assignment, FileSet
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.positions.record import data_changes, new_record, sets_of, setting_changes
from inputfns.support.user_warnings import warn
from inputfns.support.versioned_json import JsonObject

_FINISHED_SETS_KEPT = 2  # so that a run can be taken up at a somewhat older checkpoint
_SKIPPED = "what skip_errors leaves out"


class Steps(NamedTuple):
    """How many steps the slowest and the furthest trainer have taken."""

    slowest: int
    furthest: int


class CannotGoOn(InputError):
    """The data or the options no longer fit a record."""


def continued(
    before: JsonObject, pipeline: Pipeline, assignment: Assignment, steps: Steps, way_out: str
) -> JsonObject:
    """Return the record with which a run goes on, or raise if it would lose or repeat rows.

    `way_out` tells the user how to train on this data regardless.
    """
    now = new_record(pipeline, assignment)
    if not steps.furthest:
        return now
    try:
        return _Continuation(pipeline, assignment, now, steps).record_after(before)
    except CannotGoOn as error:
        raise CannotGoOn(
            f"cannot go on from step {steps.slowest:,}, since rows would be lost, repeated or "
            f"changed: {error.problem}.",
            f"{error.remedy or 'Undo the change.'} Or {way_out}.",
        ) from None


def begun_anew(now: JsonObject, step: int, epoch: int) -> JsonObject:
    """Return a new run's record, moved so that it begins at this step and epoch."""
    last_step = None if now["last_step"] is None else step + now["last_step"]
    return now | {
        "first_step": step,
        "first_epoch": epoch,
        "counted_from": epoch,
        "last_step": last_step,
    }


def of_pass_at(
    step: int, record: JsonObject, pass_steps: int | None, epochs: int | None
) -> JsonObject:
    """Return the record for a step, which may lie in a later pass over the same Dataset.

    A later pass is recorded as a new run. With passes of 4 epochs and 40 steps, step 95 lies in the
    third, whose record begins at step 80 and epoch 8.
    """
    end = record["last_step"]
    if end is None or step <= end or not pass_steps or not epochs:
        return record
    passes = (step - end - 1) // pass_steps
    first_epoch = record["counted_from"] + (passes + 1) * epochs
    alone = {name: record[name] for name in record if name != "earlier"} | {"last_step": pass_steps}
    return begun_anew(alone, end + passes * pass_steps, first_epoch)


def following(record: JsonObject, assignment: Assignment) -> Assignment:
    """Return the assignment that keeps the record's order, from its own `start_step` on.

    It gets the recorded shuffle. Unless the latest set begins at step 0 and epoch 0, it also gets a
    `FileSet` for that set and for each earlier one that is not over by `start_step`.
    """
    sets = [*record.get("earlier", ()), record]
    assignment = dataclasses.replace(
        assignment,
        recorded_shuffle=tuple(record["mixing"]),
        recorded_pattern=record.get("pattern", 1),
    )
    if not record["first_step"] and not record["first_epoch"]:
        return assignment
    file_sets = [
        FileSet(
            file_set["first_step"],
            file_set["first_epoch"],
            next_set["first_epoch"] - file_set["first_epoch"],
            tuple(file_set["mixing"]),
            frozenset(_places_of_files(file_set, record)),
        )
        for file_set, next_set in itertools.pairwise(sets)
        if next_set["first_step"] > assignment.start_step
    ]
    earlier_epochs = record["first_epoch"] - record["counted_from"]
    last = FileSet(
        record["first_step"],
        record["first_epoch"],
        None,
        tuple(record["mixing"]),
        None,
        earlier_epochs,
    )
    return dataclasses.replace(assignment, file_sets=(*file_sets, last))


def epoch_steps(files: JsonObject) -> int:
    """Return the steps of an epoch over a recorded set of counted rows."""
    settings = files["settings"]
    rows = sum(settings.get(name, 0) for name in ("the number of rows", "rows of input 0"))
    full, rest = divmod(rows, settings["the global batch"])
    return max(full + bool(rest and settings["remainder"] != "drop"), 1)


class _Continuation:
    """Works out the record with which a run goes on. `now` is the record of a run begun today."""

    def __init__(
        self, pipeline: Pipeline, assignment: Assignment, now: JsonObject, steps: Steps
    ) -> None:
        self._pipeline, self._assignment, self._now, self._steps = pipeline, assignment, now, steps
        self._epochs = pipeline.options.num_epochs

    def record_after(self, before: JsonObject) -> JsonObject:
        """Return the record that follows the stored one, or raise `CannotGoOn`.

        There are three cases. If the data is the same, the last set goes on. If it differs and the
        run has finished, a new run begins. If it differs in mid-run, a new set begins with the
        first epoch that no trainer has begun. In each case, the earlier sets that a trainer has yet
        to finish must still give the same rows.
        """
        sets, (slowest, furthest) = sets_of(before, "the record", ""), self._steps
        if slowest < sets[0]["first_step"]:
            raise CannotGoOn("the record begins at a later step", "Use a later checkpoint.")
        if len(sets) > 1 and sets[-1]["first_step"] >= furthest:
            # No trainer has begun the last set, so other data may take its place. So may the same
            # data, if the run has ended without coming to it.
            never_came = sets[-1]["first_step"] == sets[-1].get("last_step") == slowest
            if never_came or self._has_other_data(sets[-1]):
                sets.pop()
        last = sets[-1]
        if not self._has_other_data(last):
            sets[-1] = self._same_set(last)
        elif self._has_finished(last):
            sets.append(self._next_run(last))
        else:
            sets.append(self._grown_set(last))
        unfinished = [old for old, new in itertools.pairwise(sets) if new["first_step"] > slowest]
        for file_set in unfinished:
            self._require_unchanged(file_set)
        *earlier, record = sets[-1 - len(unfinished) - _FINISHED_SETS_KEPT :]
        if unfinished and record["first_step"] == record["last_step"]:
            warn(
                f"files were added during the last of {self._epochs:,} epochs, so this run "
                "ends without them. The next run trains on them."
            )
        return record | ({"earlier": earlier} if earlier else {})

    def _has_other_data(self, files: JsonObject) -> bool:
        """Tell whether today's files or joined tables differ from those of a recorded set."""
        tables = self._now["tables"]
        return bool(data_changes(files, self._now)) or files.get("tables", tables) != tables

    def _has_finished(self, files: JsonObject) -> bool:
        """Tell whether even the slowest trainer has reached the last step of the recorded run."""
        last_step = files.get("last_step")
        if "last_step" not in files and self._epochs is not None:  # Version 1 did not note it.
            settings = files["settings"]
            if settings["remainder"] == "carry":
                rows = settings.get("the number of rows", 0) * self._epochs
                last_step = -(-rows // settings["the global batch"]) or None
            elif self._pipeline.shares is None:
                last_step = epoch_steps(files) * self._epochs
        return last_step is not None and self._steps.slowest >= last_step

    def _placed(self, first_step: int, first_epoch: int, counted_from: int) -> JsonObject:
        """Return today's data as a set that begins there, and lasts for the rest of the run.

        Say today's data takes 60 steps for 4 epochs. If it begins at step 20 with 2 epochs done, it
        has 30 steps left, and the run ends at step 50.
        """
        last_step = self._now["last_step"]
        if last_step is not None and self._epochs is not None:
            left = max(self._epochs - (first_epoch - counted_from), 0)
            last_step = first_step + last_step * left // self._epochs
        place = {"first_step": first_step, "first_epoch": first_epoch, "counted_from": counted_from}
        return self._now | place | {"last_step": last_step}

    def _same_set(self, last: JsonObject) -> JsonObject:
        """Return the last set as it goes on over the same data, or raise if its rows would change.

        It keeps its recorded shuffle and pattern. `num_epochs` may differ, unless the run carries
        its tails and has already had its short last batch.
        """
        now, full_steps = self._now, last["full_steps"]
        changes = setting_changes(last, now, self._pipeline)
        if not changes and last["pieces"] != now["pieces"]:
            changes.append("a split, the filters or nulls='drop' keep other rows")
        has_had_the_rest = (
            full_steps is not None and self._steps.furthest > last["first_step"] + full_steps
        )
        if not changes and has_had_the_rest and full_steps != now["full_steps"]:
            changes.append("num_epochs is different, and the run has had its short last batch")
        if changes:
            raise CannotGoOn("; ".join(changes))
        order = {"mixing": last["mixing"]} | (
            {"pattern": last.get("pattern", 1)} if "pattern" in now else {}
        )
        return self._placed(last["first_step"], last["first_epoch"], last["counted_from"]) | order

    def _next_run(self, last: JsonObject) -> JsonObject:
        """Return the set of a new run on other data, after the recorded run has finished.

        Any option may differ, apart from two. A changed vocabulary would give the model's weights
        other ids, and a changed split would let test rows into training.
        """
        self._require_the_same_split(last)
        may_differ = [name for name in last["settings"] if not name.startswith("the vocabulary of")]
        may_differ += [name for name in self._now["settings"] if name not in last["settings"]]
        if changes := setting_changes(last, self._now, self._pipeline, may_differ):
            raise CannotGoOn(
                "; ".join(changes),
                "Pass the vocabulary that was trained with to vocabularies(..., extend=).",
            )
        return begun_anew(self._now, self._steps.furthest, self._first_unbegun(last)[1])

    def _grown_set(self, last: JsonObject) -> JsonObject:
        """Return the set with which an unfinished run takes in new data, or raise if it cannot."""
        pipeline, first = self._pipeline, self._pipeline.inputs[0]
        changed = "; ".join(data_changes(last, self._now)) or "a joined table has changed"
        if pipeline.shares is not None:  # The input may have become a mix.
            changed = "; ".join([changed, *setting_changes(last, self._now, pipeline)])
        obstacles = {
            "under remainder='carry'": pipeline.options.remainder == "carry",
            "in a mix": pipeline.shares is not None,
            "under windows": any(step.looks_at_neighbours for step in first.steps),
            "of data that is not files": not (
                first.start.source and first.start.source.piece_files()
            ),
        }
        for name in (name for name, applies in obstacles.items() if applies):
            raise CannotGoOn(
                f"{changed}, and an unfinished run cannot take in a change {name}",
                "Finish the run on the old data. The next run then takes the new.",
            )
        self._require_the_same_split(last)
        step, epoch = self._first_unbegun(last)
        # If the old set is still to be read, `record_after` checks it.
        if step <= self._steps.slowest:
            self._require_unchanged(last)
        return self._placed(step, epoch, last["counted_from"])

    def _first_unbegun(self, files: JsonObject) -> tuple[int, int]:
        """Return the first step and the number of the first epoch that no trainer has begun.

        For a set that begins at 0 and has 10 steps an epoch, a furthest step of 13 or of 20 gives
        (20, 2).
        """
        steps = epoch_steps(files)
        begun = max(-(-(self._steps.furthest - files["first_step"]) // steps), 0)
        return files["first_step"] + begun * steps, files["first_epoch"] + begun

    def _require_the_same_split(self, files: JsonObject) -> None:
        """Raise if a row could now fall into another part of a split than it did in this set."""
        splits = self._now["splits"]
        if files.get("splits", splits) != splits:
            raise CannotGoOn("the split has changed, so test rows would join the training rows")
        if any(by is None for by, *_ in splits) and data_changes(files, self._now):
            raise CannotGoOn(
                f"{'; '.join(data_changes(files, self._now))}, and a split without `by` would "
                "draw its parts again, so test rows would join the training rows",
                "Go back to the old data. For data that grows, split by a column from the start.",
            )

    def _require_unchanged(self, files: JsonObject) -> None:
        """Raise unless today's data, without its new files, gives the rows of this set."""
        pipeline = self._pipeline.of_files(frozenset(_places_of_files(files, self._now)))
        record_today = pipeline.order_record(self._assignment)
        changes = setting_changes(files, record_today, pipeline, ignored=[_SKIPPED])
        if not changes and files["pieces"] != record_today["pieces"]:
            changes.append("a split, the filters or nulls='drop' keep other rows")
        if changes:
            raise CannotGoOn("; ".join(changes))


def _places_of_files(old: JsonObject, new: JsonObject) -> list[int]:
    """Return the numbers that the files of an old set have in a new one.

    If the old files are a and c, and the new ones a, b and c, the result is `[0, 2]`. A renamed
    file is found by its digests. It raises if a file is gone or changed, or if their order is
    different.
    """

    def files_of(record: JsonObject) -> dict[str, tuple[str, str | None]]:
        contents = record.get("content") if old.get("content") else None
        pairs = itertools.zip_longest(record["data"].values(), contents or ())
        return dict(zip(record["data"], pairs, strict=True))

    old_files, new_files, found, lost = files_of(old), files_of(new), [], []
    numbers = {name: number for number, name in enumerate(new_files)}
    renamed = {new_files[name]: name for name in new_files if name not in old_files}
    for name, digests in old_files.items():
        now_named = name if name in new_files else renamed.pop(digests, None)
        if now_named is not None and new_files[now_named] == digests:
            found.append(numbers[now_named])
        else:
            lost.append(name)
    if lost:
        changes = "; ".join(data_changes(old, new))
        raise CannotGoOn(
            changes, f"Put {listed(lost, 5)} back as before, until the run has finished."
        )
    if found != sorted(found):
        raise CannotGoOn("the files are listed in another order")
    return found
