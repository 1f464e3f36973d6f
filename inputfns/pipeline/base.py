"""A pipeline turns a source's rows into blocks of batches, one pass after another.

A `Pipeline` is what an `InputFn` holds. It takes the rows that have been through the steps of the
chain, and does what is left: it sorts them into buckets, pads lists, adds the weight and fills up
short batches. The bridge to TensorFlow and `numpy_batches.py` both read `blocks`, so they deliver
the same batches.

A pipeline holds no position. Each pass is a generator of its own, which runs on the thread that
reads it, usually a prefetcher's.
"""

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

# How many finished blocks may wait for the consumer.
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
        """Yield the rows of one pass, once they have been through the steps of the chain."""
        return self.inputs[0].step_rows(assignment, pass_number, stop)

    def plan(self, assignment: Assignment) -> Plan | None:
        """Return the plan, or None for a stream, which cannot be counted."""
        return self.inputs[0].feed.plan(assignment)

    def check_data(self, assignment: Assignment) -> None:
        """Raise now what is already known to spoil this run."""
        self.inputs[0].feed.check_data(assignment)

    def rows_before(self, assignment: Assignment, step: int) -> np.ndarray:
        """Return, for each input, how many rows all workers take before this training step."""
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
        """Return, as JSON data, everything that decides which rows each training step gets."""
        [only], plan = self.inputs, self.plan(assignment)
        record = self.record_of_batches(assignment) | only.data_record(assignment)
        record["settings"] = only.own_settings() | record["settings"]
        if plan is not None:
            record["settings"]["the number of rows"] = plan.rows
            record["full_steps"] = plan.full_steps
        return record

    def record_of_batches(self, assignment: Assignment) -> JsonObject:
        """Return the part of `order_record` that all the inputs of a mix have in common."""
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
        for pipeline, part_assignment, part_number in self.parts(assignment, pass_number):
            yield from pipeline._blocks(part_assignment, part_number, stop)

    def parts(
        self, assignment: Assignment, pass_number: int
    ) -> Iterator[tuple[Pipeline, Assignment, int]]:
        """Yield a pipeline, an assignment and a pass number for each set of files still to read.

        Unless the data has grown during the run, this yields the arguments as they are. Otherwise
        each set is read as an ordinary pass of its own. Say a run of 4 epochs resumes at step 13,
        and a new set begins at step 20, in epoch 2. The first part is then 2 epochs of the old
        files, from their step 13. The second is 2 epochs of all files, from their step 0.
        """
        if not assignment.file_sets:
            yield self, assignment, pass_number
            return
        epochs, sets = self.options.num_epochs, assignment.file_sets
        if pass_number and not assignment.start_step:
            # The recorded run is over. A pass after it reads all the files in every epoch.
            last = sets[-1]
            sets = (FileSet(0, last.first_epoch - last.earlier_epochs, None, last.shuffle, None),)
        for files, next_set in itertools.zip_longest(sets, sets[1:]):
            set_epochs = (
                files.epochs if next_set else epochs and max(epochs - files.earlier_epochs, 0)
            )
            if set_epochs != 0 and not (next_set and next_set.first_step <= assignment.start_step):
                set_assignment = dataclasses.replace(
                    assignment,
                    start_step=max(assignment.start_step - files.first_step, 0),
                    first_epoch=files.first_epoch + pass_number * (epochs or 1),
                    recorded_shuffle=files.shuffle,
                    file_sets=(),
                )
                yield self.of_files(files.files, num_epochs=set_epochs), set_assignment, 0

    def _blocks(self, assignment: Assignment, pass_number: int, stop: threading.Event) -> Blocks:
        """Yield the blocks of a pass over one set of files.

        Buckets sort the rows of 64 training steps together, so a pass must begin on such a border
        to give the same batches. To begin at step 70 of an epoch, it reads from step 64 and leaves
        out 6 steps.
        """
        bucket, first = self.layout.bucket if assignment.in_buckets else None, assignment.start_step
        if bucket is not None:
            plan = self.plan(assignment)
            in_cycle = first % plan.cycle_steps if plan and plan.cycle_steps else first
            first = 0 if plan is None else first - in_cycle % BUCKET_STEPS
        full_rows = self.options.batch_size * assignment.replicas
        from_first, scale = (
            dataclasses.replace(assignment, start_step=first),
            self._weight_scale(assignment),
        )
        with contextlib.closing(self.step_rows(from_first, pass_number, stop)) as made:
            stream: Iterator[StepRows] = made
            if bucket is not None:
                stream = bucketed(stream, bucket, full_rows, self.options.shuffle)
            for rows in skipped(stream, assignment.start_step - first):
                if rows.rows == len(rows.sizes) * full_rows:
                    yield Block(
                        len(rows.sizes) * assignment.replicas, self._finished(rows.columns, scale)
                    )
                    continue
                # This is a short step, whose rows are shared evenly among the replicas.
                for replica_rows in np.array_split(np.arange(rows.rows), assignment.replicas):
                    yield Block(1, self._short_batch(rows.columns, replica_rows, scale))

    def _weight_scale(self, assignment: Assignment) -> float:
        """Return the factor on the weights of real rows, which is 1 except for Keras with filler.

        Keras divides a loss by all rows, filler included, so real rows must weigh more. If 10 rows
        are padded to 3 batches of 4, the factor is 12 / 10.
        """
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
        # `abs` turns a stored -0.0 into 0.0, since the sign bit marks filler.
        if layout.weight_source is not None:
            columns.append(
                np.abs(columns[layout.weight_source], dtype=np.float32) * np.float32(scale)
            )
        elif layout.weight is not None:
            # The weight only tells real rows from filler.
            columns.append(np.full(len(columns[0]), scale, np.float32))
        return columns

    def _short_batch(self, columns: Columns, rows: np.ndarray, scale: float) -> Columns:
        """Return the finished batch of these rows, filled up to full size under `remainder="pad"`.

        Filler repeats the first row of `columns`, and gets the filler's weight. The rows `[2, 3]`
        in a batch of 4 are gathered as `[2, 3, 0, 0]`.
        """
        if self.options.remainder != "pad":
            return self._finished(ops.gather(columns, rows), scale)
        filled = np.pad(rows, (0, self.options.batch_size - len(rows)))
        columns = self._finished(ops.gather(columns, filled), scale)
        columns[-1][len(rows) :] = self.options.filler_weight
        return columns
