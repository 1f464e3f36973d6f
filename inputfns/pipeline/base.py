"""A pipeline turns a source's rows into blocks of batches, one pass after another."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from inputfns.pipeline.assembly import reassembled
from inputfns.pipeline.assignment import Assignment, FileSet
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.columns.padding import pad_to_length
from inputfns.pipeline.one_input import OneInput
from inputfns.pipeline.options import Options, Padded
from inputfns.pipeline.order.plan import Plan
from inputfns.pipeline.step_rows import BUCKET_STEPS, StepRows, bucketed, skipped
from inputfns.support.nests import Nest
from inputfns.support.versioned_json import JsonObject

BLOCKS_AHEAD = 2


class Block(NamedTuple):
    """Batches of one size, back to back."""

    batches: int
    columns: Columns


Blocks = Generator[Block, None, None]


class Pipeline:
    """Buckets, pads and weighs the rows of one input. `MixedPipeline` does so for several.

    Attributes:
        inputs: The one input, or those of a mix.
        shares: For a mix, each input's share of a batch.
    """

    shares: Sequence[float] | None = None

    def __init__(self, only: OneInput) -> None:
        self.inputs: Sequence[OneInput] = [only]
        self.options, self.layout, self.name = only.options, only.layout, only.name
        self._of_files: dict[frozenset[int], Pipeline] = {}

    def changed(self, change: Callable[[Options], Options]) -> Pipeline:
        """Return a pipeline of the same data, with the options of each input changed."""
        return Pipeline(reassembled(self.inputs[0], change(self.options)))

    def of_files(self, files: frozenset[int] | None, **changes: Any) -> Pipeline:
        """Return a pipeline of only these of the source's files, or for None of all of them."""
        if files is None:
            return self.changed(lambda options: dataclasses.replace(options, **changes))
        if files not in self._of_files:  # Its steps that run once are not to run again.
            self._of_files[files] = self.of_files(None, added_files=files)
        return self._of_files[files].of_files(None, **changes)

    def step_rows(
        self, assignment: Assignment, pass_number: int, stop: threading.Event
    ) -> Generator[StepRows, None, None]:
        """Yield one pass, after the steps."""
        return self.inputs[0].step_rows(assignment, pass_number, stop)

    def plan(self, assignment: Assignment) -> Plan | None:
        """Return the plan, or None for a stream, which cannot be counted."""
        return self.inputs[0].feed.plan(assignment)

    def check_data(self, assignment: Assignment) -> None:
        """Raise now what is already known to spoil this run."""
        self.inputs[0].feed.check_data(assignment)

    def rows_before(self, assignment: Assignment, step: int) -> np.ndarray:
        """Return how many rows all workers take from each input in the first so many steps."""
        plan = self.plan(assignment)
        assert plan is not None
        return np.array([plan.rows_before(step)])

    @property
    def lone_label(self) -> str:
        """The name of a label that is not in a dict, whose tensor does not carry it; or ""."""
        label = self.options.label
        return "" if label is None or isinstance(label, tuple) else str(label)

    @property
    def specs(self) -> Nest:
        return self.layout.specs

    def order_record(self, assignment: Assignment) -> JsonObject:
        """Return all that the rows of each step depend on, as JSON data."""
        [only], plan = self.inputs, self.plan(assignment)
        record = self.record_of_batches(assignment) | only.data_record(assignment)
        record["settings"] = only.own_settings() | record["settings"]
        if plan is not None:
            record["settings"]["the number of rows"] = plan.rows
            record["full_steps"] = plan.full_steps
        return record

    def record_of_batches(self, assignment: Assignment) -> JsonObject:
        """Return the part of that record which all the inputs of a mix have in common."""
        options = self.options
        settings = {
            "remainder": options.remainder,
            "the global batch": options.batch_size * assignment.workers * assignment.replicas,
            "lanes (by default the shard count)": options.lanes or assignment.workers,
        }
        if options.bucket_by is not None:
            settings["bucket_by"] = options.bucket_by
        return {"settings": settings, "data": {}, "pieces": "", "mixing": [], "full_steps": None}

    def blocks(self, assignment: Assignment, pass_number: int, stop: threading.Event) -> Blocks:
        """Yield one pass. Once `stop` is set, it may end early by raising Stopped."""
        for pipeline, own_run, own_number in self.parts(assignment, pass_number):
            yield from pipeline._blocks(own_run, own_number, stop)

    def parts(
        self, assignment: Assignment, pass_number: int
    ) -> Iterator[tuple[Pipeline, Assignment, int]]:
        """Yield a plain pass for each set of files that is still to be read."""
        if not assignment.file_sets:
            yield self, assignment, pass_number
            return
        epochs, sets = self.options.num_epochs, assignment.file_sets
        if (
            pass_number and not assignment.start_step
        ):  # The run is over, and this pass comes after it.
            last = sets[-1]
            sets = (FileSet(0, last.first_epoch - last.earlier_epochs, None, last.shuffle, None),)
        for files, later in itertools.zip_longest(sets, sets[1:]):
            count = files.epochs if later else epochs and max(epochs - files.earlier_epochs, 0)
            if count != 0 and not (later and later.first_step <= assignment.start_step):
                own = dataclasses.replace(
                    assignment,
                    start_step=max(assignment.start_step - files.first_step, 0),
                    first_epoch=files.first_epoch + pass_number * (epochs or 1),
                    recorded_shuffle=files.shuffle,
                    file_sets=(),
                )
                yield self.of_files(files.files, num_epochs=count), own, 0

    def _blocks(self, assignment: Assignment, pass_number: int, stop: threading.Event) -> Blocks:
        bucket, first = self.layout.bucket if assignment.in_buckets else None, assignment.start_step
        if bucket is not None:  # A run of buckets is made whole, wherever in it the pass begins.
            plan = self.plan(assignment)
            in_cycle = first % plan.cycle_steps if plan and plan.cycle_steps else first
            first = 0 if plan is None else first - in_cycle % BUCKET_STEPS
        full_rows = self.options.batch_size * assignment.replicas
        own, scale = (
            dataclasses.replace(assignment, start_step=first),
            self._weight_scale(assignment),
        )
        with contextlib.closing(self.step_rows(own, pass_number, stop)) as made:
            stream: Iterator[StepRows] = made
            if bucket is not None:
                stream = bucketed(stream, bucket, full_rows, self.options.shuffle)
            for rows in skipped(stream, assignment.start_step - first):
                if rows.rows == len(rows.sizes) * full_rows:
                    yield Block(
                        len(rows.sizes) * assignment.replicas, self._finished(rows.columns, scale)
                    )
                    continue
                for own_rows in np.array_split(np.arange(rows.rows), assignment.replicas):
                    yield Block(1, self._short_batch(rows.columns, own_rows, scale))

    def _weight_scale(self, assignment: Assignment) -> float:
        """Keras divides a loss by all rows, filler included. So real rows must weigh more."""
        plan = (
            self.plan(assignment)
            if assignment.for_keras and self.options.remainder == "pad"
            else None
        )
        return plan.steps_per_epoch * plan.global_batch / plan.rows if plan and plan.rows else 1.0

    def _finished(self, columns: Columns, scale: float) -> Columns:
        """Pad the `Padded` lists, and add the weight."""
        layout, columns = self.layout, list(columns)
        for index, form in layout.forms.items():
            if isinstance(form, Padded):
                field, pad = layout.given[index], layout.pads[index]
                columns[index] = pad_to_length(columns[index], field, form, pad)
        if layout.weight_source is not None:
            columns.append(
                np.abs(columns[layout.weight_source], dtype=np.float32) * np.float32(scale)
            )
        elif layout.weight is not None:
            columns.append(np.full(len(columns[0]), scale, np.float32))
        return columns

    def _short_batch(self, columns: Columns, rows: np.ndarray, scale: float) -> Columns:
        """Filler repeats the first row."""
        if self.options.remainder != "pad":
            return self._finished(ops.gather(columns, rows), scale)
        filled = np.pad(rows, (0, self.options.batch_size - len(rows)))
        columns = self._finished(ops.gather(columns, filled), scale)
        columns[-1][len(rows) :] = self.options.filler_weight
        return columns
