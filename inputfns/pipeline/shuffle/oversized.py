"""A window whose rows turn out too large for memory. It is served in sections, in the same order.

One pass measures the rows, and cuts the order into sections that fit. A second writes the rows to
their sections in scratch space. A section that finds no space there gets a pass of its own.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator

import numpy as np

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.order.permutations import StoredOrder
from inputfns.pipeline.order.windows import Slices
from inputfns.pipeline.shuffle.loader import DecodeContext, LaterSlices, Loader
from inputfns.pipeline.shuffle.sizing import ColumnGroup
from inputfns.pipeline.shuffle.spilling import RowCache, SpilledRows
from inputfns.pipeline.shuffle.window import Sink, Window, held_bytes

_SECTION_SHARE = 0.25


def sections(
    context: DecodeContext,
    loader: Loader,
    slices: Slices,
    order: np.ndarray | None,
    later: LaterSlices | None,
) -> Iterator[Window]:
    """Yield windows that hold, in turn, the rows `order` of the slices, or for None all."""
    measurer = _RowMeasurer(context, slices.rows)
    loader.load(slices, measurer, later)
    sizes = measurer.sizes if order is None else measurer.sizes[order]
    cuts = ops.split_by_size(sizes, context.sizes.share(_SECTION_SHARE))
    del measurer, sizes

    def empty(rows: int, order: StoredOrder | None) -> Window:
        return Window(context.fields, context.dictionaries, rows, sys.maxsize, order)

    if order is None:
        for start, stop, _ in cuts:
            loader.load(slices.between(start, stop), window := empty(stop - start, None))
            yield window
        return
    members = [np.sort(order[start:stop]) for start, stop, _ in cuts]
    writer = _SectionWriter(members, loader.cache)
    loader.load(slices, writer)
    for (start, stop, _), rows, parts in zip(cuts, members, writer.parts, strict=True):
        own_order = StoredOrder(np.searchsorted(rows, order[start:stop]))
        window = empty(len(rows), own_order)
        if not writer.is_full and all(loader.restore(*each, window) for each in parts):
            for group in context.sizes.groups:
                window.finish(group)
        else:
            window = empty(len(rows), own_order)
            loader.load(slices, _SectionFilter(rows, window))
        parts.clear()
        yield window


class _RowMeasurer(Sink):
    """Measures each row, with codes counted as their text."""

    def __init__(self, context: DecodeContext, rows: int) -> None:
        self.sizes = np.full(rows, held_bytes(context.fields), np.int64)
        self._dictionaries, self._lock = context.dictionaries, threading.Lock()

    def put(self, group: ColumnGroup, start: int, columns: Columns) -> None:
        columns = [
            ops.coded(column, self._dictionaries[index].values)
            if index in self._dictionaries and isinstance(column, np.ndarray)
            else column
            for index, column in zip(group.indices, columns, strict=True)
        ]
        sizes = ops.total_row_sizes(columns)
        with self._lock:
            self.sizes[start : start + len(sizes)] += sizes


def _among(rows: np.ndarray, start: int, columns: Columns) -> tuple[int, np.ndarray]:
    """Return how many of the sorted rows lie before a chunk, and which of them lie in it."""
    first, last = np.searchsorted(rows, [start, start + len(columns[0])]).tolist()
    return first, rows[first:last] - start


class _SectionWriter(Sink):
    """Writes each section's rows to scratch space. It is full once that fails."""

    def __init__(self, members: list[np.ndarray], cache: RowCache) -> None:
        self._members, self._cache = members, cache
        self.parts: list[list[tuple[SpilledRows, ColumnGroup, int]]] = [[] for _ in members]

    def put(self, group: ColumnGroup, start: int, columns: Columns) -> None:
        for rows, parts in zip(self._members, self.parts, strict=True):
            at, own = _among(rows, start, columns)
            if len(own) and not self.is_full:
                stored = self._cache.put(ops.gather(columns, own), [(0, len(own))])
                if stored is None:
                    self.is_full = True
                else:
                    parts.append((stored[0], group, at))


class _SectionFilter(Sink):
    """Passes on one section's rows."""

    def __init__(self, rows: np.ndarray, window: Window) -> None:
        self._rows, self._window = rows, window

    def put(self, group: ColumnGroup, start: int, columns: Columns) -> None:
        at, own = _among(self._rows, start, columns)
        if len(own):
            self._window.put(group, at, ops.gather(columns, own))

    def finish(self, group: ColumnGroup) -> None:
        self._window.finish(group)
