"""The pipeline of a source whose rows can be counted. It keeps all six guarantees."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import threading
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Protocol

import numpy as np

from inputfns.pipeline.base import MOST_BLOCK_BATCHES, Run
from inputfns.pipeline.columns.decode import decode, decode_head
from inputfns.pipeline.columns.fields import (
    FieldSpec,
    check_names,
    column_of,
    columns_of,
    encoded,
    fields_of,
)
from inputfns.pipeline.columns.layout import Naming, choose_columns
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.columns.selection import Selection
from inputfns.pipeline.columns.transform import SAMPLE_ROWS
from inputfns.pipeline.one_source import SourcePipeline
from inputfns.pipeline.options import DROP, Options
from inputfns.pipeline.order import shuffle_choice
from inputfns.pipeline.order.permutations import Key
from inputfns.pipeline.order.plan import LaneRows, Plan, StepRange
from inputfns.pipeline.order.windows import Windowing
from inputfns.pipeline.shuffle import sizing
from inputfns.pipeline.shuffle.dictionaries import dictionaries_for
from inputfns.pipeline.shuffle.readers import PassContext, WholeReader, WindowReader
from inputfns.pipeline.shuffle.row_queue import RowQueue, take_steps
from inputfns.pipeline.shuffle.row_size import RowSize
from inputfns.pipeline.shuffle.window import Part
from inputfns.pipeline.step_rows import StepRows, joined_by_step
from inputfns.sources.base import BaseSource, Chunks, SizeEstimate, require_columns, scan
from inputfns.sources.memory import ColumnsSource
from inputfns.sources.schemas import select
from inputfns.support.versioned_json import JsonObject

_MOST_BLOCK_EPOCHS = 64
_MOST_CODED_ROWS = 1 << 17  # each chunk comes with a copy of its dictionaries


def counted_plan(options: Options, run: Run, rows: int) -> Plan:
    return Plan(
        rows=rows,
        batch_size=options.batch_size,
        remainder=options.remainder,
        epochs=options.num_epochs,
        workers=run.workers,
        replicas=run.replicas,
        lanes=run.lanes(options),
    )


class LaneReader(Protocol):
    def parts(self, lane: int, wanted: LaneRows) -> Iterator[Part]: ...

    def close(self) -> None: ...


class LaneReaders:
    """The open readers of one worker's lanes."""

    def __init__(
        self, context: PassContext, readers: Mapping[int, LaneReader], seconds: float = math.inf
    ) -> None:
        """After so many `seconds`, the steps that are complete go on without waiting for more."""
        self._context, self._readers, self._seconds = context, readers, seconds

    def queue(self, lane: int, steps: StepRange) -> RowQueue:
        """Return a lane's rows at these positions. Ranges must be asked for in order."""
        wanted = self._context.plan.lane_rows(lane, steps)
        parts = itertools.chain(*(self._readers[lane].parts(lane, rows) for rows in wanted))
        return RowQueue(parts, self._context.part_bytes // 2, self._seconds)

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()


class CountedPipeline(SourcePipeline):
    def __init__(
        self,
        source: BaseSource,
        options: Options,
        naming: Naming | None = None,
        previous_source: BaseSource | None = None,
    ) -> None:
        """`previous_source` is an earlier pipeline's. It may spare this one its counting pass."""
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
        keys = (key for key, fill in options.fills.items() if fill is DROP)
        dropping = list(dict.fromkeys(column_of(key, source.schema) for key in keys))
        require_columns(source, set(dropping) - set(self._names))
        strict = fields_of(select(source.schema, dropping), options.dtypes, options.fills)
        strict = self.fields if options.nulls == "drop" else [f for f in strict if f.drops_nulls]
        if isinstance(previous_source, Selection) and previous_source.is_of(
            source, options, strict
        ):
            source = previous_source
        elif strict or options.all_filters or options.added_splits:
            source = Selection(source, options, strict)
        self.source = source
        coded = source.dictionary_columns(self._names)
        self.fields = [encoded(field, options.encode.get(field.name)) for field in self.fields]
        self.fields = [
            dataclasses.replace(field, is_coded=field.is_string and field.column in coded)
            for field in self.fields
        ]
        self.num_rows: int = int(sum(source.piece_rows))
        sample = functools.partial(self.first_rows, SAMPLE_ROWS)
        self._lay_out(features, self._naming, sample, source.schema.names)

    def changed(self, change: Callable[[Options], Options]) -> CountedPipeline:
        return CountedPipeline(self._given, change(self.options), self._naming, self.source)

    def plan(self, run: Run) -> Plan:
        return counted_plan(self.options, run, self.num_rows)

    def order_record(self, run: Run) -> JsonObject:
        record = super().order_record(run) | self.data_record(run)
        record["settings"]["the number of rows"] = self.num_rows
        return record | {"full_steps": self.plan(run).full_steps}

    def data_record(self, run: Run) -> JsonObject:
        """Return the part of a resume record that tells the data and its shuffle."""
        windowing = self._windowing(run) if self.options.shuffle else None
        return {
            "data": self.source.fingerprint(),
            "content": self.source.content_digests(),
            "pieces": self.source.digest if isinstance(self.source, Selection) else "",
            "mixing": [each for each in windowing or () if each is not None],
        }

    def check_data(self, run: Run) -> None:
        """A null that the footers show is raised before the first step, not hours into a run."""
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

    def _stored_chunks(self, fields: list[FieldSpec], keep_codes: bool) -> Chunks:
        columns, rows = columns_of(fields), max(int(self.block_rows(self.row_bytes)), 1)
        if not keep_codes:
            yield from scan(self.source, columns, rows)
            return
        most_bytes = max(self.options.memory_budget // 16, sizing.LEAST_LIMIT)
        rows = max(rows, min(most_bytes // (8 * len(fields)), _MOST_CODED_ROWS))
        for piece in np.flatnonzero(self.source.piece_rows).tolist():
            yield from self.source.read_compact(piece, columns, 0, rows, most_bytes)

    @functools.cached_property
    def _estimate(self) -> SizeEstimate:
        return self.source.estimate_size(self._names)

    def first_rows(self, rows: int) -> Columns:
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
        return RowSize(self.source, self.fields, self._estimate)

    @functools.cached_property
    def _data(self) -> shuffle_choice.DataSize:
        row_bytes = self._row_size.mean()
        return shuffle_choice.DataSize(
            self.source.piece_rows, row_bytes, self._estimate.reader_bytes
        )

    @property
    def row_bytes(self) -> float:
        return self._data.row_bytes

    @property
    def _is_random_access(self) -> bool:
        return isinstance(self.source, ColumnsSource)

    @functools.cached_property
    def shuffle(self) -> shuffle_choice.Shuffle:
        """How a run that begins now is shuffled, if it is."""
        if self._is_random_access:
            return shuffle_choice.FULL
        data, options = self._data, self.options
        rough = dataclasses.replace(data, row_bytes=self._row_size.rough())
        return shuffle_choice.choose_shuffle(
            data, rough, options.memory_budget, options.disk_budget
        )

    def _windowing(self, run: Run) -> Windowing | None:
        if self._is_random_access:
            return None
        if not self.options.shuffle:
            windowing = sizing.unshuffled_windowing(self._data, self.options.memory_budget)
        elif run.recorded_shuffle is None:
            windowing = self.shuffle.windowing
        else:
            windowing = Windowing(*run.recorded_shuffle) if run.recorded_shuffle else None
        if windowing is None and self._given.is_costly and run.lanes(self.options) > 1:
            return Windowing(max(self.num_rows, 1), 1)
        return windowing

    def sizes(self, run: Run) -> sizing.Sizes:
        budgets = self.options.memory_budget, self.options.disk_budget
        windows = self._windowing(run)
        return sizing.choose_sizes(self.fields, self._data, self._estimate, windows, *budgets)

    @contextlib.contextmanager
    def lane_readers(
        self, run: Run, plan: Plan, first_epoch: int, stop: threading.Event, key: Key = ()
    ) -> Iterator[LaneReaders]:
        """`key` gives the inputs of a mix orders of their own, even of the same data."""
        context = self._pass_context(run, plan, first_epoch, stop, key)
        lanes, readers = plan.lanes_of(run.worker), dict[int, LaneReader]()
        if context.sizes.windowing is None:
            readers = dict.fromkeys(lanes, WholeReader(context))
        else:
            readers = {lane: WindowReader(context, lane) for lane in lanes}
        with contextlib.closing(LaneReaders(context, readers)) as opened:
            yield opened

    def _pass_context(
        self, run: Run, plan: Plan, first_epoch: int, stop: threading.Event, key: Key
    ) -> PassContext:
        sizes, lanes = self.sizes(run), plan.lanes_of(run.worker)
        return PassContext(
            self.source,
            self.fields,
            sizes,
            dictionaries_for(self.fields, sizes.share(1 / 8)),
            stop,
            plan,
            seed=(self.options.seed, run.salt, *key) if self.options.shuffle else None,
            first_epoch=first_epoch,
            part_bytes=max(2 * self.block_bytes, sizing.LEAST_LIMIT) // len(lanes),
        )

    def _given_rows(
        self, run: Run, pass_number: int, stop: threading.Event
    ) -> Generator[StepRows, None, None]:
        """A range of steps comes at once, unless its rows turn out larger than planned."""
        plan, first_epoch = self.plan(run), pass_number * (self.options.num_epochs or 1)
        lanes = plan.lanes_of(run.worker)
        with self.lane_readers(run, plan, first_epoch, stop) as readers:
            for steps in plan.step_ranges(run.start_step, self.block_steps(plan)):
                key, first = (self.options.seed, run.salt, first_epoch + steps.cycle), steps.first
                queues = [readers.queue(lane, steps) for lane in lanes]
                all_sizes = np.tile(plan.lane_sizes(run.worker, steps), (steps.steps, 1))
                for sizes, parts in take_steps(queues, all_sizes):
                    columns = joined_by_step(parts, sizes) if sizes.any() else self.first_rows(1)
                    del parts
                    yield StepRows(key, first, lanes, sizes, columns)
                    first += len(sizes)

    def block_steps(self, plan: Plan) -> int:
        most = min(
            self.block_rows(self.row_bytes) / (plan.batch_size * plan.replicas),
            MOST_BLOCK_BATCHES / plan.replicas,
            _MOST_BLOCK_EPOCHS * self.num_rows / plan.global_batch,
        )
        return max(int(most), 1)
