"""The feed of indexed examples: a full permutation, of which each lane reads its own rows.

Any example can be fetched by its index, so there are no shuffle windows and nothing is stored. The
plan and the order are those of a `TableFeed`. Only the lanes differ: each hands the source its
coming indices, so that worker processes can fetch examples ahead of the pass.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inputfns.errors import InputError
from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.batching.row_queue import OpenLanes, Part, ready_part
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.decode import decode
from inputfns.pipeline.columns.fields import FieldSpec, columns_of
from inputfns.pipeline.columns.layout import Naming
from inputfns.pipeline.feeds.stream import varying_columns
from inputfns.pipeline.feeds.table import TableFeed
from inputfns.pipeline.options import Options
from inputfns.pipeline.order import shuffle_choice
from inputfns.pipeline.order.pass_order import PassOrder
from inputfns.pipeline.order.plan import LaneRows, round_robin_count
from inputfns.pipeline.steps.chunks import Chunk, decoded, joined
from inputfns.sources.base import Chunks, RowLocation
from inputfns.sources.examples import MOST_SECONDS, Example, Indexable
from inputfns.sources.indexed import Fetch, IndexedSource
from inputfns.store.budget import divide
from inputfns.support.threads import ThreadPool

_INDICES_AT_ONCE = _MOST_CHUNK_ROWS = 4096


def example_feed(examples: Indexable, options: Options) -> ExampleFeed:
    """Return the feed of these examples. If they are pairs, their second parts are the labels."""
    source = IndexedSource(examples, options.workers, _read_ahead_bytes(options))
    if source.labels is not None:
        if options.label is not None:
            raise InputError(
                "the labels are given twice, as label= and as the second part of each example.",
                "Leave label= out.",
            )
        options = options.replace(label=source.labels)
    return ExampleFeed(source, options)


def _read_ahead_bytes(options: Options) -> int:
    return divide(options.memory_budget).examples_ahead


class ExampleFeed(TableFeed):
    has_workers = True

    def __init__(
        self, source: IndexedSource, options: Options, earlier: ExampleFeed | None = None
    ) -> None:
        varying = varying_columns(options, source.sample_cells)
        self._examples = source.configured(varying, options.workers, _read_ahead_bytes(options))
        naming = Naming(source.keys, source.is_bare)
        super().__init__(self._examples, options, naming, earlier)

    def changed(self, options: Options) -> ExampleFeed:
        return ExampleFeed(self._examples, options, self)

    def content_key(self) -> object:
        return super().content_key(), self._examples.code_key()

    def _indices(self, rows: np.ndarray) -> list[int]:
        """Return the examples' indices for these rows. They differ if some are left out.

        If a filter keeps the examples 0, 2 and 5, the rows `[2, 0]` are the examples `[5, 0]`.
        """
        return (self._kept[rows] if self._selection else rows).tolist()

    @functools.cached_property
    def _kept(self) -> np.ndarray:
        """The index of each example that the filters, splits and dropped nulls keep."""
        rows = range(self.num_rows)
        return np.asarray(self.source.stored_rows(0, rows) if rows else rows, np.int64)

    def stored_chunks(self, fields: Sequence[FieldSpec], keep_codes: bool) -> Chunks:
        indices = _in_stretches(range(self.num_rows), np.arange, self._indices)
        return self._examples.read_at(indices, columns_of(fields), _MOST_CHUNK_ROWS)

    def first_rows(self, rows: int) -> Chunk:
        """Return a few first rows, if possible from the examples that were already sampled."""
        source, sample = self._examples, self._examples.sample
        indices = self._indices(np.arange(min(rows, len(sample), self.num_rows)))
        known = [(index, sample[index]) for index in indices if index < len(sample)]
        chunks = source.read_at(indices, self._names, rows)
        if known:
            chunks = source.chunks(iter(known), self._names, rows, source.most_bytes)
        nothing = Chunk([field.empty() for field in self.fields], RowLocation(self.name, range(0)))
        return joined(list(decoded(chunks, self.fields)) or [nothing])

    @functools.cached_property
    def _data(self) -> shuffle_choice.DataSize:
        return shuffle_choice.DataSize(self.source.piece_rows, max(self._estimate.row_bytes, 1), 0)

    @property
    def _is_random_access(self) -> bool:
        return True

    @contextlib.contextmanager
    def open_lanes(
        self, assignment: Assignment, order: PassOrder, pool: ThreadPool, is_repeated: bool
    ) -> Iterator[OpenLanes]:
        """Open this worker's lanes, which share one fetcher and divide its bytes for reading ahead.

        Nothing goes to the store, since an example may be drawn anew at each read.
        """
        numbers = order.plan.lanes_of(assignment.worker)
        part_bytes = self.part_bytes(len(numbers))
        with self._examples.fetcher(pool.stop, assignment.idle_pools) as fetch:
            ahead_bytes = self._examples.most_bytes // len(numbers)
            shared = _Shared(
                self._examples, self.fields, order, self._indices, fetch, ahead_bytes, part_bytes
            )
            lanes = {lane: _ExamplesLane(shared, lane) for lane in numbers}
            with contextlib.closing(
                OpenLanes(order.plan, lanes, part_bytes, MOST_SECONDS)
            ) as opened:
                yield opened


class _Shared(NamedTuple):
    """What all the lanes of one worker's pass have in common."""

    source: IndexedSource
    fields: Sequence[FieldSpec]
    order: PassOrder
    indices: Callable[[np.ndarray], list[int]]
    fetch: Fetch[Example]
    ahead_bytes: int
    part_bytes: int


class _ExamplesLane:
    """One lane's examples. Workers read ahead from the last row asked for, across epochs."""

    def __init__(self, shared: _Shared, lane: int) -> None:
        self._shared, self._lane = shared, lane
        self._coming: Generator[tuple[int, Example], None, None] | None = None
        self._next = -1, -1  # the epoch and the row

    def parts(self, wanted: LaneRows) -> Iterator[Part]:
        """Yield the wanted rows. Fetching starts afresh unless they follow the last ones."""
        shared, (epoch, start, stop) = self._shared, wanted
        if self._coming is None or self._next != (epoch, start):
            self.close()
            self._coming = shared.fetch(self._all_from(epoch, start), shared.ahead_bytes)
        self._next = (epoch + 1, 0) if stop == len(self._share(epoch)) else (epoch, stop)
        examples, names = itertools.islice(self._coming, stop - start), columns_of(shared.fields)
        for location, batch in shared.source.chunks(
            examples, names, _MOST_CHUNK_ROWS, shared.part_bytes
        ):
            columns = decode(batch, shared.fields, location)
            yield ready_part(columns, int(ops.total_row_sizes(columns).sum()))

    def _share(self, epoch: int) -> range:
        """Return the lane's part of an epoch's order, without the rows that are dropped."""
        plan, lane = self._shared.order.plan, self._lane
        share = plan.share(lane, epoch)
        if plan.remainder != "drop":
            return share
        return share[: round_robin_count(plan.rows_before(plan.steps_per_epoch), lane, plan.lanes)]

    def _all_from(self, first_epoch: int, row: int) -> Iterator[int]:
        """Yield the index of each of the lane's examples, from this row to the end of the pass."""
        order = self._shared.order
        for epoch in itertools.islice(itertools.count(), first_epoch, order.plan.epochs):
            permutation = order.whole(self._lane, epoch, 0).order
            rows_between = np.arange if permutation is None else permutation.between
            yield from _in_stretches(self._share(epoch)[row:], rows_between, self._shared.indices)
            row = 0

    def close(self) -> None:
        if self._coming is not None:
            self._coming.close()


def _in_stretches(
    places: range,
    rows_between: Callable[[int, int], np.ndarray],
    indices: Callable[[np.ndarray], list[int]],
) -> Iterator[int]:
    """Yield the examples' indices at these positions of an order, working out 4,096 at a time.

    `rows_between` turns positions into rows, and `indices` turns rows into the examples' indices.
    """
    for start in places[::_INDICES_AT_ONCE]:
        yield from indices(rows_between(start, min(start + _INDICES_AT_ONCE, places.stop)))
