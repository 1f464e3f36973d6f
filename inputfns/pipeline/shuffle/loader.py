"""Brings the rows of some slices from the source, or from scratch space, into a sink."""

from __future__ import annotations

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.decode import DictionaryIds, decode
from inputfns.pipeline.columns.fields import FieldSpec, columns_of
from inputfns.pipeline.columns.ops import Column, Columns
from inputfns.pipeline.order.windows import Slice, Slices
from inputfns.pipeline.shuffle.dictionaries import SharedDictionary
from inputfns.pipeline.shuffle.sizing import ColumnGroup, Sizes
from inputfns.pipeline.shuffle.spilling import RowCache, SpilledRows
from inputfns.pipeline.shuffle.window import Sink
from inputfns.sources.base import BaseSource, RowLocation
from inputfns.support.threads import Stopped, TaskGroup

LaterSlices = Callable[[int], Sequence[Slice]]
"""From a piece to the slices of it that later windows take."""


@dataclasses.dataclass(frozen=True)
class DecodeContext:
    """What all the loaders of one pass share."""

    source: BaseSource
    fields: Sequence[FieldSpec]
    sizes: Sizes
    dictionaries: Mapping[int, SharedDictionary]
    stop: threading.Event


class _Cursor:
    """A column group of a piece, open at some row."""

    def __init__(self, context: DecodeContext, piece: int, group: ColumnGroup, start: int) -> None:
        self._context, self._group, self.row = context, group, start
        self._piece_rows = context.source.piece_rows[piece]
        self._chunk_bytes = context.sizes.share(1 / 16)
        self._chunks = context.source.read_compact(
            piece, columns_of(group.fields), start, group.chunk_rows, self._chunk_bytes
        )
        self._rest: tuple[RowLocation, pa.RecordBatch] | None = None
        self._tables: dict[int, tuple[pa.Array, np.ndarray | None]] = {}
        self._known_ids: DictionaryIds = {}
        self.close = self._chunks.close

    def read(self, start: int, stop: int) -> Iterator[tuple[int, Columns]]:
        """Move on by one chunk. Yields its rows from `start` up to `stop`, with their number."""
        chunk = self._rest or next(self._chunks, None)
        if chunk is None:
            raise InputError(
                f"{self._context.source.name} has fewer rows than when they were counted.",
                "Make the input_fn again once the data has stopped changing.",
            )
        location, batch = chunk
        skip, end = max(start - self.row, 0), min(stop - self.row, batch.num_rows)
        self._rest = (location[end:], batch.slice(end)) if end < batch.num_rows else None
        first, self.row = self.row + skip, self.row + end
        if skip >= end:
            return
        rows, fields = slice(skip, end), self._group.fields
        decoded = decode(batch[rows], fields, location[rows], True, self._known_ids)
        columns = list(map(self._shared_codes, self._group.indices, decoded))
        if not any(map(ops.is_coded, columns)):
            yield first, columns
            return
        for low, high, _ in ops.split_by_size(ops.total_row_sizes(columns), self._chunk_bytes):
            yield first + low, list(map(ops.plain, ops.between(columns, low, high)))

    def _shared_codes(self, index: int, column: Column) -> Column:
        """Turn a piece's own codes into those of the shared dictionary, if it has room."""
        if not ops.is_coded(column) or index not in self._context.dictionaries:
            return column
        codes, texts = ops.codes_of(column)
        if index not in self._tables or not self._tables[index][0].equals(texts):
            table = self._context.dictionaries[index].codes_for(texts, self._piece_rows)
            self._tables[index] = texts, table
        table = self._tables[index][1]
        return column if table is None else ops.take_codes(table, codes)


class _RowRequest(NamedTuple):
    """Rows of a piece that have to be decoded."""

    start: int
    stop: int
    at: int
    """Their position in the sink."""
    cached: list[SpilledRows] | None = None
    """For rows of a later window, the list that they join instead."""


class Loader:
    """Serves one lane, whose slices of a piece follow each other from window to window.

    What is left of a piece waits in scratch space or in an open cursor. Failing both, the piece is
    decoded again from its start.
    """

    def __init__(self, context: DecodeContext) -> None:
        self._context, self._sizes = context, context.sizes
        self.cache = RowCache(self._sizes.disk_budget, "rows are decoded many times, which is slow")
        self._cursors: dict[tuple[int, int, int], _Cursor] = {}  # by piece, row and group
        self._cached: dict[tuple[int, int, int], list[SpilledRows]] = {}  # the start of each slice
        self.is_closing = False

    def load(self, slices: Slices, sink: Sink, later: LaterSlices | None = None) -> None:
        groups, spills = self._sizes.groups, self._sizes.spills
        decodes: dict[tuple[int, int, int], list[_RowRequest]] = {}
        reads: list[list[tuple[SpilledRows, int, int, int]]] = [[] for _ in groups]
        for (piece, start, stop), end in zip(slices, slices.ends.tolist(), strict=True):
            for number in range(len(groups)):
                row = start
                for part in self._cached.get((piece, start, number), ()):
                    if row + part.rows > stop:
                        break
                    reads[number].append((part, piece, row, end - stop + row))
                    row += part.rows
                if row < stop:
                    task = piece, 0 if spills else row, number
                    decodes.setdefault(task, []).append(_RowRequest(row, stop, end - stop + row))
        starts = {(piece, min(rows).start, number) for (piece, _, number), rows in decodes.items()}
        self._close_cursors(keep=starts)
        ahead = functools.cache(later) if later and spills else lambda _: ()
        self._run(
            functools.partial(self._decode, piece, number, wanted, ahead(piece), sink)
            for (piece, _, number), wanted in decodes.items()
        )
        self._run(functools.partial(self._finish, *each, sink) for each in enumerate(reads))
        pa.default_memory_pool().release_unused()  # or the ended threads' pages would accumulate

    def forget(self, slices: Slices) -> None:
        """Free the scratch space of slices that are not needed again."""
        for piece, start, _ in slices if self._cached else ():
            for number in range(len(self._sizes.groups)):
                self._cached.pop((piece, start, number), None)

    def _run(self, tasks: Iterator[Callable[[], None]]) -> None:
        TaskGroup(list(tasks), self._sizes.threads).results()

    def _finish(
        self, number: int, reads: Sequence[tuple[SpilledRows, int, int, int]], sink: Sink
    ) -> None:
        """Read a group's cached rows. It is finished at once, while it is in the CPU's cache."""
        group = self._sizes.groups[number]
        for part, piece, row, at in reads:
            if not self.restore(part, group, at, sink):
                self._decode(piece, number, [_RowRequest(row, row + part.rows, at)], (), sink)
        if not sink.is_full:
            sink.finish(group)

    def restore(self, part: SpilledRows, group: ColumnGroup, at: int, sink: Sink) -> bool:
        """Read spilled rows into a sink. Returns False if the disk fails."""
        self._check_stop()
        try:
            if part.lengths is None and (targets := sink.targets(group, at, at + part.rows)):
                part.read_into(targets)
            elif not sink.is_full:
                sink.put(group, at, part.read(group.fields))
        except OSError as error:
            self.cache.report(error)
            return False
        return True

    def _decode(
        self, piece: int, number: int, now: list[_RowRequest], later: Sequence[Slice], sink: Sink
    ) -> None:
        if sink.is_full:
            return
        group, uncached = self._sizes.groups[number], []
        for _, start, stop in later:
            cached = self._cached.setdefault((piece, start, number), [])
            if (row := start + sum(part.rows for part in cached)) < stop:
                uncached.append(_RowRequest(row, stop, 0, cached))
        wanted = collections.deque(sorted([*now, *uncached]))
        cursor = self._cursors.pop((piece, wanted[0].start, number), None)
        cursor = cursor or _Cursor(self._context, piece, group, wanted[0].start)
        try:
            while wanted and not sink.is_full:
                self._check_stop()
                for row, columns in cursor.read(wanted[0].start, wanted[-1].stop):
                    if not self._distribute(row, columns, wanted, group, sink):
                        wanted = collections.deque(each for each in wanted if each.cached is None)
        finally:
            goes_on = not wanted and cursor.row < self._context.source.piece_rows[piece]
            if goes_on and len(self._cursors) < self._sizes.most_cursors:
                self._cursors[piece, cursor.row, number] = cursor
            else:
                cursor.close()

    def _distribute(
        self,
        row: int,
        columns: Columns,
        wanted: collections.deque[_RowRequest],
        group: ColumnGroup,
        sink: Sink,
    ) -> bool:
        """Give a chunk's rows to the requests for them. Returns False if scratch space fails."""
        end, cuts, owners = row + len(columns[0]), [], []
        while wanted and wanted[0].start < end:
            start, stop, at, cached = wanted.popleft()
            if stop > end:
                wanted.appendleft(_RowRequest(end, stop, at + end - start, cached))
            cut = start - row, min(stop, end) - row
            if cached is None:
                sink.put(group, at, ops.between(columns, *cut))
            else:
                cuts.append(cut)
                owners.append(cached)
        parts = self.cache.put(columns, cuts) if cuts else []
        for cached, part in zip(owners, parts or (), strict=False):
            cached.append(part)
        return parts is not None

    def _check_stop(self) -> None:
        if self._context.stop.is_set() or self.is_closing:
            raise Stopped

    def _close_cursors(self, keep: set[tuple[int, int, int]]) -> None:
        for place in self._cursors.keys() - keep:
            self._cursors.pop(place).close()

    def close(self) -> None:
        self._close_cursors(keep=set())
        self._cached.clear()
        self.cache.close()
