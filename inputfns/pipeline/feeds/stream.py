"""The feed of a generator: a stream, whose end is known only when it comes.

Every worker runs the whole stream in the same order and keeps its own part of each global batch,
so all take the same number of steps.

There is no plan for the whole run. Full steps are cut off as the rows arrive, and a `Plan` is made
only for the rows that are left at the end. To begin at a later step, the stream is run up to there.
A "step" is a training step throughout this module.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Generator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError, MissingKeyError, suggest
from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.batching.generator_pool import shuffled
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.decode import decode, rows_with_null
from inputfns.pipeline.columns.fields import FieldSpec, check_names, fields_of
from inputfns.pipeline.columns.layout import Naming, choose_columns
from inputfns.pipeline.columns.nullable import decode_with_nulls
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.feeds.base import Feed
from inputfns.pipeline.options import DROP, Options, Padded
from inputfns.pipeline.order.plan import Plan
from inputfns.pipeline.step_rows import StepRows
from inputfns.pipeline.steps.chunks import Chunk
from inputfns.sources.arrays import differ_in_shape
from inputfns.sources.base import Chunks, RowLocation
from inputfns.sources.examples import Example
from inputfns.sources.generator import ChunkLimit, GeneratorSource
from inputfns.store import budget
from inputfns.support.code_digest import code_digest
from inputfns.support.threads import Stopped
from inputfns.support.user_warnings import warn

ColumnChunks = Generator[Columns, None, None]

_CHUNK_ROWS = 4096


def varying_columns(options: Options, sample: Mapping[str, Sequence[object]]) -> set[str]:
    """Return the keys under which examples may have arrays of any shape.

    If `pad_value` or `ragged` gives one form for all lists, those are all the keys. If `ragged` or
    `bucket_by` names keys, they are those and any whose shapes differ in the sample. Otherwise
    there are none.
    """
    if options.pad_value is not None or isinstance(options.ragged, (str, Padded)):
        return set(sample)
    if not (named := {*(options.ragged or ()), options.bucket_by} - {None}):
        return set()
    return {name for name, cells in sample.items() if name in named or differ_in_shape(cells)}


class StreamFeed(Feed):
    """Reads a generator. The columns' types are learned from its first examples."""

    def __init__(self, source: GeneratorSource, options: Options, capacity: int) -> None:
        """`capacity` is how many rows a shuffle holds back."""
        if options.skip_errors:
            raise InputError(
                "skip_errors is for files, and a generator cannot go on after an error.",
                "Catch the error inside the generator.",
            )
        self.options, self.name = options, source.name
        self._source, self._capacity = source, capacity
        self._names = choose_columns(list(source.keys), options)
        for name in self._names:
            if name not in source.keys:
                raise MissingKeyError(
                    f"{name!r} is not in the yielded dict.", suggest(name, source.keys)
                )
        self._varying = varying_columns(options, source.cells(source.sample))
        schema = self._batch(source.sample, 0)[1].schema
        self.own_fields = fields_of(schema, options.dtypes, options.fills)
        all_keys = pa.schema([(name, pa.null()) for name in source.keys])
        check_names("dtypes", options.dtypes, all_keys, self.own_fields)
        check_names("nulls", options.fills, all_keys, self.own_fields)
        self._dropping = [f for f in self.own_fields if f.drops_nulls or options.nulls == "drop"]
        if unread := [
            key
            for key, fill in options.fills.items()
            if fill is DROP and not any(key in f.names for f in self.own_fields)
        ]:
            raise InputError(
                f"nulls drops by {unread[0]!r}, but a generator's other keys are not read.",
                "Add it to columns, or leave those rows out in the generator.",
            )
        self.naming, self.stored_names = Naming(source.keys), source.keys

    def changed(self, options: Options) -> StreamFeed:
        return StreamFeed(self._source, options, self._capacity)

    def content_key(self) -> object:
        return code_digest(self._source.function), sorted(map(repr, self.own_fields))

    def sample(self) -> Chunk:
        location, batch = self._kept(self._source.sample, 0)
        return Chunk(decode_with_nulls(batch, self.own_fields, location), location)

    @functools.cached_property
    def _sample_sizes(self) -> tuple[float, float]:
        """The mean bytes of the sample's rows, and that mean without the largest row."""
        location, batch = self._kept(self._source.sample, 0)
        sample = decode(batch, [field.with_blank_fill() for field in self.sized_fields], location)
        row_bytes = max(sum(map(ops.size_of, sample)) / max(len(sample[0]), 1), 1)
        sizes = np.sort(ops.total_row_sizes(sample))
        outlier = float(sizes[-1] - sizes[:-1].mean()) / len(sizes) if len(sizes) > 1 else 0.0
        return row_bytes, max(row_bytes - outlier, 1)

    def held_back(self, assignment: Assignment) -> int:
        """Return how many rows a shuffle holds back. It decides the order, so it may not change.

        It is the capacity, or fewer if those would take more than an eighth of `memory_budget`. A
        resumed run takes the number from its record.

        Version 1 of the order, whose record names no number, goes by the mean size of the sample's
        rows. A new run does too, unless one large row makes up most of that mean and there is
        scratch space.
        """
        if assignment.recorded_shuffle:
            return assignment.recorded_shuffle[0]
        row_bytes, usual_bytes = self._sample_sizes
        if (
            assignment.recorded_shuffle is None
            and self.options.disk_budget
            and row_bytes > 2 * usual_bytes
        ):
            row_bytes = usual_bytes
        return max(min(self._capacity, int(self.options.memory_budget / 8 / row_bytes)), 1)

    def shuffle_record(self, assignment: Assignment) -> list[int]:
        return [self.held_back(assignment), 1] if self.options.shuffle else []

    def _batch(self, examples: list[Example], first: int) -> tuple[RowLocation, pa.RecordBatch]:
        location = RowLocation(self.name, range(first, first + len(examples)))
        return location, self._source.to_batch(examples, self._names, location, self._varying)

    def stored_chunks(self, fields: Sequence[FieldSpec], keep_codes: bool) -> Chunks:
        return self._read(threading.Event())

    def _kept(self, examples: list[Example], first: int) -> tuple[RowLocation, pa.RecordBatch]:
        """Return the location and the batch of these examples, less the rows that `nulls` drops.

        `first` is the number of the first example in its epoch.
        """
        location, batch = self._batch(examples, first)
        self._require_shapes(batch.schema, location)
        if self._dropping:
            kept = np.flatnonzero(~rows_with_null(batch, self._dropping))
            location, batch = location[kept], batch.take(kept)
        return location, batch

    def _require_shapes(self, schema: pa.Schema, location: RowLocation) -> None:
        dtypes = {field.name: field.dtype for field in self.own_fields}
        found = {field.name: field.dims for field in fields_of(schema, dtypes, {})}
        expected = {field.name: field.dims for field in self.own_fields}
        if found != expected:
            raise InputError(
                f"the first examples had the shapes {expected}, but those from {location.at(0)} on "
                f"have {found}.",
                "Yield values of one kind under each key.",
                path=location.path,
            )

    def _read(self, stop: threading.Event) -> Chunks:
        """Run the generator once, and yield its rows as Arrow batches of about a block's size."""
        rows, first = max(min(_CHUNK_ROWS, int(self.block_rows(self._sample_sizes[0]))), 1), 0
        varying = {field.column for field in self.fields if not field.is_array}
        # An example is held whole, so the keys that are not read count too.
        measured = [
            index
            for index, name in enumerate(self._source.keys)
            if name in varying or name not in self._names
        ]
        limit = ChunkLimit(rows, max(self.block_bytes, budget.LEAST_BYTES), measured)
        with contextlib.closing(self._source.epoch(limit, stop)) as chunks:
            for examples in chunks:
                yield self._kept(examples, first)
                first += len(examples)

    def _epoch(self, epoch: int, stop: threading.Event) -> ColumnChunks:
        """Yield one epoch's decoded rows. Raise Stopped if `stop` may have cut it short."""
        with contextlib.closing(self._read(stop)) as chunks:
            for location, batch in chunks:
                yield decode(batch, self.fields, location)
        if stop.is_set():
            raise Stopped

    def step_rows(
        self, assignment: Assignment, pass_number: int, stop: threading.Event
    ) -> Generator[StepRows, None, None]:
        """Yield this worker's rows of one pass. Steps before `start_step` are made and dropped."""
        steps_to_skip, delivered, cycle, step = assignment.start_step, False, 0, 0
        first_epoch = assignment.epoch_of(pass_number, self.options)
        with contextlib.closing(self._step_ranges(assignment, pass_number, stop)) as step_ranges:
            for epoch, steps, columns in step_ranges:
                if self.options.remainder != "carry" and epoch != cycle:
                    cycle, step = epoch, 0
                size, skipped = len(columns[0]) // steps, min(steps_to_skip, steps)
                steps_to_skip, step = steps_to_skip - skipped, step + steps
                if left := steps - skipped:
                    columns, delivered = ops.between(columns, skipped * size, steps * size), True
                    key = self.options.seed, assignment.salt, first_epoch + cycle
                    yield StepRows(key, step - left, *self._own_share(columns, left, assignment))
        if assignment.start_step and not delivered:
            warn(
                f"{self.name} ended before step {assignment.start_step:,}, where this run "
                "begins, so it gives no batch. Raise num_epochs to go on."
            )

    def _lanes(self, assignment: Assignment) -> int:
        """Return the number of lanes.

        Lanes matter only to random draws and buckets. Without those, each worker has one.
        """
        has_lanes = self.demands.has_lanes or self.options.bucket_by is not None
        return assignment.lanes(self.options) if has_lanes else assignment.workers

    def check_data(self, assignment: Assignment) -> None:
        self._plan(0, 1, assignment)  # raises if the lanes do not fit

    def _own_share(
        self, columns: Columns, steps: int, assignment: Assignment
    ) -> tuple[range, np.ndarray, Columns]:
        """Return a worker's lanes, sizes and columns, from the rows of all workers.

        Each step's rows are dealt to the lanes in turn. With 2 workers, 2 lanes and steps of 4
        rows, worker 1 gets the rows 1 and 3 of each step. A worker that gets none is given a spare
        row for its filler.
        """
        count = self._lanes(assignment)
        lanes, rows = (
            range(assignment.worker, count, assignment.workers),
            np.arange(len(columns[0])),
        )
        if count == 1:
            return lanes, np.full((steps, 1), len(rows) // steps), columns
        by_lane = [rows.reshape(steps, -1)[:, lane::count] for lane in lanes]
        worker_rows = np.hstack(by_lane).ravel()
        sizes = np.tile([each.shape[1] for each in by_lane], (steps, 1))
        return lanes, sizes, ops.gather(columns, worker_rows if len(worker_rows) else rows[:1])

    def _step_ranges(
        self, assignment: Assignment, pass_number: int, stop: threading.Event
    ) -> Generator[tuple[int, int, Columns], None, None]:
        """Yield the epoch, a number of steps, and the rows of all workers for them.

        Full steps are yielded as soon as their rows have come. With several batches or lanes to a
        step, one step's rows are held back. At the end of an epoch, or of the run if tails are
        carried, a `Plan` cuts the rest as it would cut the end of a table.
        """
        options, batches = self.options, assignment.workers * assignment.replicas
        global_batch = options.batch_size * batches
        # The last step may need to borrow from the one before it.
        held_back = global_batch if batches > 1 or self._lanes(assignment) > 1 else 0
        epochs = itertools.count() if options.num_epochs is None else range(options.num_epochs)
        waiting: list[Columns] = []
        for epoch in epochs:
            chunks, total = self._epoch(epoch, stop), 0
            if options.shuffle:
                number = assignment.epoch_of(pass_number, options) + epoch
                key = options.seed, assignment.salt, number
                chunks = shuffled(chunks, self.fields, self.held_back(assignment), key, options)
            with contextlib.closing(chunks):
                for chunk in chunks:
                    waiting.append(chunk)
                    total += len(chunk[0])
                    if (steps := ((count := _rows(waiting)) - held_back) // global_batch) > 0:
                        rows = ops.join(waiting)
                        waiting = [ops.between(rows, steps * global_batch, count)]
                        yield epoch, steps, ops.between(rows, 0, steps * global_batch)
            if total < (global_batch if options.remainder == "drop" else 1):
                # Making the plan raises if no batch can ever come.
                self._plan(total, options.num_epochs, assignment)
            if options.remainder != "carry" or epoch + 1 == options.num_epochs:
                count, rest, waiting = _rows(waiting), waiting, []
                if count >= (global_batch if options.remainder == "drop" else 1):
                    rows = ops.join(rest)
                    for step_range in self._plan(count, 1, assignment).step_ranges(0, 1):
                        yield epoch, 1, ops.between(rows, step_range.start, step_range.stop)

    def _plan(self, rows: int, epochs: int | None, assignment: Assignment) -> Plan:
        sizes = assignment.workers, assignment.replicas, self._lanes(assignment)
        return Plan(rows, self.options.batch_size, self.options.remainder, epochs, *sizes)


def _rows(parts: list[Columns]) -> int:
    return sum(len(part[0]) for part in parts)
