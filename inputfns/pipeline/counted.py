"""The pipeline of a source whose rows can be counted. It keeps all six guarantees."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import threading
import warnings
from collections.abc import Mapping

import numpy as np

from inputfns.pipeline.base import MOST_BLOCK_BATCHES, Blocks, Pipeline, Run
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.decode import decode, decode_head
from inputfns.pipeline.columns.fields import FieldSpec, check_names, columns_of, fields_of
from inputfns.pipeline.columns.layout import Naming, choose_columns
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.columns.selection import Selection
from inputfns.pipeline.columns.transform import SAMPLE_ROWS
from inputfns.pipeline.options import Options
from inputfns.pipeline.order import shuffle_choice
from inputfns.pipeline.order.plan import Plan, StepRange
from inputfns.pipeline.order.windows import Windowing
from inputfns.pipeline.shuffle import sizing
from inputfns.pipeline.shuffle.dictionaries import dictionaries_for
from inputfns.pipeline.shuffle.readers import PassContext, WholeReader, WindowReader
from inputfns.pipeline.shuffle.row_queue import RowQueue
from inputfns.pipeline.shuffle.row_size import RowSize
from inputfns.sources.base import BaseSource, Chunks, SizeEstimate, require_columns, scan
from inputfns.sources.memory import ColumnsSource
from inputfns.sources.schemas import select
from inputfns.support.versioned_json import JsonObject

_MOST_BLOCK_EPOCHS = 64


class CountedPipeline(Pipeline):
    def __init__(
        self,
        source: BaseSource,
        options: Options,
        naming: Naming | None = None,
        counted: BaseSource | None = None,
    ) -> None:
        """`counted` is an earlier pipeline's source, which may spare this one its counting pass."""
        self.options, self.name = options, source.name
        self._naming = naming or Naming()
        self._given = source
        source = source.with_options(options.dtypes, options.nulls is not None)
        features, self._names = choose_columns(source.schema.names, options)
        require_columns(source, self._names)
        if source.header_warning and not (options.columns or options.labels or options.dtypes):
            warnings.warn(source.header_warning, stacklevel=1)
        self.fields = fields_of(select(source.schema, self._names), options.dtypes, options.fills)
        check_names("dtypes", options.dtypes, source.schema, self.fields)
        check_names("nulls", options.fills, source.schema, self.fields)
        strict = self.fields if options.nulls == "drop" else []
        if isinstance(counted, Selection) and counted.is_of(source, options.filters, strict):
            source = counted
        elif strict or options.filters is not None:
            source = Selection(source, options.filters, strict)
        self.source = source
        coded = source.dictionary_columns(self._names)
        self.fields = [
            dataclasses.replace(field, is_coded=field.is_string and field.column in coded)
            for field in self.fields
        ]
        self.num_rows: int = int(sum(source.piece_rows))
        self._lay_out(features, self._naming, lambda: self._first_rows(SAMPLE_ROWS))

    def with_options(self, options: Options) -> CountedPipeline:
        return CountedPipeline(self._given, options, self._naming, self.source)

    def plan(self, run: Run) -> Plan:
        options = self.options
        return Plan(
            rows=self.num_rows,
            batch_size=options.batch_size,
            remainder=options.remainder,
            epochs=options.num_epochs,
            workers=run.workers,
            replicas=run.replicas,
            lanes=(options.lanes if run.in_lanes else None) or run.workers,
        )

    def order_record(self, run: Run) -> JsonObject:
        record, plan = super().order_record(run), self.plan(run)
        record["data"] = self.source.fingerprint()
        record["content"] = self.source.content_digests()
        record["settings"]["the number of rows"] = self.num_rows
        if isinstance(self.source, Selection):
            record["pieces"] = self.source.digest
        if self.options.shuffle:
            record["mixing"] = [each for each in self._windowing(run) or () if each is not None]
        if plan.remainder == "carry" and plan.epochs is not None:
            record["full_steps"] = plan.rows * plan.epochs // plan.global_batch
        return record

    def check(self, run: Run) -> None:
        """A null that the footers show is raised before the first step, not hours into a run."""
        super().check(run)
        strict = [field for field in self.fields if field.fill is None]
        names = columns_of(strict)
        estimate = self._estimate if names == self._names else self.source.estimate_size(names)
        if (piece := estimate.piece_with_null) is not None:
            sizes = self.sizes(run)
            for group in sizes.groups:
                if fields := [field for field in group.fields if field.fill is None]:
                    limits = group.chunk_rows, sizes.share(1 / 16)
                    chunks = self.source.read_compact(piece, columns_of(fields), 0, *limits)
                    with contextlib.closing(chunks):
                        for location, batch in chunks:
                            decode(batch, fields, location, keep_codes=True)
        is_poor = self.options.shuffle and self.shuffle.places < shuffle_choice.FEW_PLACES
        if is_poor and self._windowing(run) == self.shuffle.windowing:
            warnings.warn(self._poor_shuffle_warning(), stacklevel=1)

    def _poor_shuffle_warning(self) -> str:
        places = max(int(self.shuffle.places), 1)
        return (
            f"shuffle=True mixes rows from only {places} place{'s' * (places > 1)} of {self.name} "
            f"at a time, so sorted data stays nearly sorted: its row groups take about "
            f"{self._data.piece_bytes / 2**20:,.1f} MiB each once decoded. Pass "
            f"disk_budget={math.ceil(shuffle_choice.disk_budget_for(self._data)):_}, "
            "or write smaller row groups."
        )

    def _stored_chunks(self, fields: list[FieldSpec]) -> Chunks:
        return scan(self.source, columns_of(fields), max(int(self.block_rows(self.row_bytes)), 1))

    @functools.cached_property
    def _estimate(self) -> SizeEstimate:
        return self.source.estimate_size(self._names)

    def _first_rows(self, rows: int) -> Columns:
        columns = [field.empty() for field in self.fields]
        if self.num_rows:
            piece = int(np.flatnonzero(self.source.piece_rows)[0])
            count = sizing.group_count(self._estimate, self.options.memory_budget)
            for group in sizing.column_groups(self.fields, count, False, 0, 0):
                head = decode_head(self.source, piece, group.fields, rows)
                for index, column in zip(group.indices, head, strict=True):
                    columns[index] = column
        return columns

    @functools.cached_property
    def _row_size(self) -> RowSize:
        return RowSize(self.source, self.fields)

    @functools.cached_property
    def _data(self) -> shuffle_choice.DataSize:
        row_bytes = self._row_size.mean()
        return shuffle_choice.DataSize(
            self.source.piece_rows, row_bytes, self._estimate.reader_bytes
        )

    @property
    def row_bytes(self) -> float:
        return self._data.row_bytes

    @functools.cached_property
    def shuffle(self) -> shuffle_choice.Shuffle:
        """How a run that begins now is shuffled, if it is."""
        if isinstance(self.source, ColumnsSource):
            return shuffle_choice.FULL
        data, options = self._data, self.options
        rough = dataclasses.replace(data, row_bytes=self._row_size.rough(self._estimate.row_bytes))
        return shuffle_choice.choose_shuffle(
            data, rough, options.memory_budget, options.disk_budget
        )

    def _windowing(self, run: Run) -> Windowing | None:
        if isinstance(self.source, ColumnsSource):
            return None
        if not self.options.shuffle:
            return sizing.unshuffled_windowing(self._data, self.options.memory_budget)
        if run.recorded_shuffle is None:
            return self.shuffle.windowing
        return Windowing(*run.recorded_shuffle) if run.recorded_shuffle else None

    def sizes(self, run: Run) -> sizing.Sizes:
        budgets = self.options.memory_budget, self.options.disk_budget
        windows = self._windowing(run)
        return sizing.choose_sizes(self.fields, self._data, self._estimate, windows, *budgets)

    def blocks(self, run: Run, pass_number: int, stop: threading.Event) -> Blocks:
        options, plan, sizes = self.options, self.plan(run), self.sizes(run)
        lanes = plan.lanes_of(run.worker)
        context = PassContext(
            self.source,
            self.fields,
            sizes,
            dictionaries_for(self.fields, sizes.share(1 / 8)),
            stop,
            plan,
            seed=(options.seed, run.salt) if options.shuffle else None,
            first_epoch=pass_number * (options.num_epochs or 1),
            part_bytes=max(2 * self.block_bytes, sizing.LEAST_LIMIT) // len(lanes),
        )
        readers: Mapping[int, WholeReader | WindowReader]
        if sizes.windowing is None:
            readers = dict.fromkeys(lanes, WholeReader(context))
        else:
            readers = {lane: WindowReader(context, lane) for lane in lanes}
        try:
            for step_range in plan.step_ranges(run.start_step, self._block_steps(plan)):
                yield from self._blocks_of(step_range, context, readers)
        finally:
            for reader in readers.values():
                reader.close()

    def _block_steps(self, plan: Plan) -> int:
        most = min(
            self.block_rows(self.row_bytes) / (plan.batch_size * plan.replicas),
            MOST_BLOCK_BATCHES / plan.replicas,
            _MOST_BLOCK_EPOCHS * plan.rows / plan.global_batch,
        )
        return max(int(most), 1)

    def _blocks_of(
        self,
        step_range: StepRange,
        context: PassContext,
        readers: Mapping[int, WholeReader | WindowReader],
    ) -> Blocks:
        """A range of steps is one block, unless its rows turn out larger than planned."""
        plan = context.plan
        lanes = [
            itertools.chain(
                *(reader.parts(lane, rows) for rows in plan.lane_rows(lane, step_range))
            )
            for lane, reader in readers.items()
        ]
        if step_range.stop - step_range.start < step_range.steps * plan.global_batch:
            parts = [part.columns for lane in lanes for part in lane]
            rows = sum(len(part[0]) for part in parts)
            # A worker that has no row left to pad with borrows one.
            columns = ops.join(parts) if parts else self._first_rows(1)
            yield from self._deliver(columns, rows, None, plan.replicas)
            return
        queues = [RowQueue(lane, context.part_bytes // 2) for lane in lanes]
        step_rows, left = plan.global_batch // plan.lanes, step_range.steps
        while left:
            steps = min(queue.fill(step_rows) for queue in queues) // step_rows
            columns = ops.join([part for each in queues for part in each.take(steps * step_rows)])
            rows, left = len(columns[0]), left - steps
            if len(queues) > 1 and steps > 1:  # from [lane, step, row] to [step, lane, row]
                by_lane = np.arange(rows).reshape(len(queues), steps, -1)
                columns = ops.gather(columns, by_lane.swapaxes(0, 1).ravel())
            yield from self._deliver(columns, rows, steps, plan.replicas)
