"""The pipeline of indexed examples: a full permutation, of which each lane reads its own rows."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Generator, Iterator

import numpy as np

from inputfns.errors import InputError
from inputfns.pipeline.base import Run
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.decode import decode
from inputfns.pipeline.columns.fields import FieldSpec, columns_of
from inputfns.pipeline.columns.layout import Naming
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.columns.selection import Selection
from inputfns.pipeline.counted import CountedPipeline, LaneReaders
from inputfns.pipeline.options import Options
from inputfns.pipeline.order import shuffle_choice
from inputfns.pipeline.order.permutations import Key, Permutation
from inputfns.pipeline.order.plan import LaneRows, Plan, round_robin_count
from inputfns.pipeline.shuffle.readers import PassContext
from inputfns.pipeline.shuffle.sizing import LEAST_LIMIT
from inputfns.pipeline.shuffle.window import Part
from inputfns.pipeline.streamed import varying_columns
from inputfns.sources.base import BaseSource, Chunks
from inputfns.sources.examples import MOST_SECONDS, Example, Indexable
from inputfns.sources.indexed import Fetch, IndexedSource

_INDICES_AT_ONCE = _MOST_CHUNK_ROWS = 4096


def indexed_pipeline(examples: Indexable, options: Options) -> IndexedPipeline:
    source = IndexedSource(examples, options.workers, _read_ahead_bytes(options))
    if source.labels is not None:
        if options.label is not None:
            raise InputError(
                "the labels are given twice, as label= and as the second part of each example.",
                "Leave label= out.",
            )
        options = options.replace(label=source.labels)
    return IndexedPipeline(source, options)


def _read_ahead_bytes(options: Options) -> int:
    return max(options.memory_budget // 2, LEAST_LIMIT)


class IndexedPipeline(CountedPipeline):
    has_workers = True

    def __init__(
        self, source: IndexedSource, options: Options, previous_source: BaseSource | None = None
    ) -> None:
        varying = varying_columns(options, source.sample_cells)
        self._examples = source.configured(varying, options.workers, _read_ahead_bytes(options))
        naming = Naming(source.keys, source.is_bare)
        super().__init__(self._examples, options, naming, previous_source)

    def changed(self, change: Callable[[Options], Options]) -> IndexedPipeline:
        return IndexedPipeline(self._examples, change(self.options), self.source)

    def _indices(self, rows: np.ndarray) -> list[int]:
        """Return the examples that stand at these rows, once others are left out."""
        return (self.source.kept[rows] if isinstance(self.source, Selection) else rows).tolist()

    def _stored_chunks(self, fields: list[FieldSpec], keep_codes: bool) -> Chunks:
        indices = _in_stretches(range(self.num_rows), np.arange, self._indices)
        return self._examples.read_at(indices, columns_of(fields), _MOST_CHUNK_ROWS)

    def first_rows(self, rows: int) -> Columns:
        source, sample = self._examples, self._examples.sample
        indices = self._indices(np.arange(min(rows, len(sample), self.num_rows)))
        known = [(index, sample[index]) for index in indices if index < len(sample)]
        chunks = source.read_at(indices, self._names, rows)
        if known:
            chunks = source.chunks(iter(known), self._names, rows, source.most_bytes)
        parts = [decode(batch, self.fields, location) for location, batch in chunks]
        return ops.join(parts or [[field.empty() for field in self.fields]])

    @functools.cached_property
    def _data(self) -> shuffle_choice.DataSize:
        return shuffle_choice.DataSize(self.source.piece_rows, max(self._estimate.row_bytes, 1), 0)

    @property
    def _is_random_access(self) -> bool:
        return True

    @contextlib.contextmanager
    def lane_readers(
        self, run: Run, plan: Plan, first_epoch: int, stop: threading.Event, key: Key = ()
    ) -> Iterator[LaneReaders]:
        lanes = plan.lanes_of(run.worker)
        context = self._pass_context(run, plan, first_epoch, stop, key)
        with self._examples.fetcher(stop, run.idle_pools) as fetch:
            ahead = self._examples.most_bytes // len(lanes)
            readers = {
                lane: _LaneExamples(context, self._examples, self._indices, fetch, ahead)
                for lane in lanes
            }
            with contextlib.closing(LaneReaders(context, readers, MOST_SECONDS)) as opened:
                yield opened


class _LaneExamples:
    """One lane's examples. Workers read ahead from the last row asked for, across epochs."""

    def __init__(
        self,
        context: PassContext,
        source: IndexedSource,
        indices: Callable[[np.ndarray], list[int]],
        fetch: Fetch[Example],
        ahead_bytes: int,
    ) -> None:
        self._context, self._source, self._indices = context, source, indices
        self._fetch, self._ahead_bytes = fetch, ahead_bytes
        self._coming: Generator[tuple[int, Example], None, None] | None = None
        self._next = -1, -1  # the epoch and the row

    def parts(self, lane: int, wanted: LaneRows) -> Iterator[Part]:
        context, (epoch, start, stop) = self._context, wanted
        if self._coming is None or self._next != (epoch, start):
            self.close()
            self._coming = self._fetch(self._all_from(lane, epoch, start), self._ahead_bytes)
        self._next = (epoch + 1, 0) if stop == len(self._share(lane, epoch)) else (epoch, stop)
        examples, names = itertools.islice(self._coming, stop - start), columns_of(context.fields)
        for at, batch in self._source.chunks(examples, names, _MOST_CHUNK_ROWS, context.part_bytes):
            columns = decode(batch, context.fields, at)
            yield Part(columns, int(ops.total_row_sizes(columns).sum()))

    def _share(self, lane: int, epoch: int) -> range:
        """Return the lane's part of an epoch's order, without the rows that are dropped."""
        plan = self._context.plan
        share = plan.share(lane, epoch)
        if plan.remainder != "drop":
            return share
        return share[: round_robin_count(plan.rows_before(plan.steps_per_epoch), lane, plan.lanes)]

    def _all_from(self, lane: int, first_epoch: int, row: int) -> Iterator[int]:
        plan = self._context.plan
        for epoch in itertools.islice(itertools.count(), first_epoch, plan.epochs):
            key = self._context.key(epoch)
            order = np.arange if key is None else Permutation(plan.rows, key).between
            yield from _in_stretches(self._share(lane, epoch)[row:], order, self._indices)
            row = 0

    def close(self) -> None:
        if self._coming is not None:
            self._coming.close()


def _in_stretches(
    places: range,
    rows_between: Callable[[int, int], np.ndarray],
    indices: Callable[[np.ndarray], list[int]],
) -> Iterator[int]:
    for start in places[::_INDICES_AT_ONCE]:
        yield from indices(rows_between(start, min(start + _INDICES_AT_ONCE, places.stop)))
