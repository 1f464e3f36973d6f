"""Serves a lane's rows in their planned order, from one window after another.

A lane is called only by the thread that drives the pass. It yields `Part`s, which say where rows
are without copying them, and the pool's threads gather those later. A part keeps its window alive,
and a window's memory is recycled once its last part is gone. That is why the code takes care to
drop its references to a window early.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inputfns.pipeline.batching.loader import Loader, wanted_rows
from inputfns.pipeline.batching.pieces import Pieces, WantedRows
from inputfns.pipeline.batching.row_queue import Part, ready_part
from inputfns.pipeline.batching.window import RowSizes, Window, WindowMaker
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.decode import are_weights, decode
from inputfns.pipeline.columns.fields import FieldSpec, columns_of
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.order.pass_order import PassOrder, PlannedWindow
from inputfns.pipeline.order.permutations import Order, StoredOrder
from inputfns.pipeline.order.plan import LaneRows
from inputfns.sources.base import BaseSource, RowLocation
from inputfns.store.budget import MemoryShares


class _Loading(NamedTuple):
    """A window that the pool is filling, and the function that waits until it is done."""

    window: Window
    wanted: Sequence[WantedRows]
    wait: Callable[[], None]


class _HeldWindow(NamedTuple):
    planned: PlannedWindow
    window: Window


@dataclasses.dataclass
class SharedByLanes:
    """What all the lanes of one worker's pass have in common."""

    order: PassOrder
    pieces: Pieces
    maker: WindowMaker
    shares: MemoryShares
    lanes: int
    part_bytes: int
    """A part holds about this many bytes of text and lists at most."""
    needs_store: bool
    """Whether the pass comes back to pieces that it cannot hold open."""
    whole: Window | None = None
    """Under a full permutation, the one window that serves every lane and epoch."""
    whole_sizes: np.ndarray | None = None
    """The size of each of its rows, if it turned out too large."""


class WindowedLane:
    """One lane's rows. They must be asked for in order, though they may begin anywhere.

    The next window is loaded while this one is in use, but only once the one before is gone. So a
    lane holds two windows at most.
    """

    def __init__(self, shared: SharedByLanes, lane: int) -> None:
        self._shared, self._lane, self._loader = shared, lane, Loader(shared.pieces)
        self._windows: Iterator[_HeldWindow] | None = None
        self._held: _HeldWindow | None = None
        # A weak reference to the window before the held one. It is dead once all its parts are
        # gone.
        self._earlier: Callable[[], Window | None] = lambda: None
        # The window that may be loaded ahead, and its loading once that has begun.
        self._upcoming: PlannedWindow | None = None
        self._loading: _Loading | None = None

    def parts(self, wanted: LaneRows) -> Iterator[Part]:
        """Yield the wanted rows, and move on to the next window whenever one is used up."""
        epoch, row, stop = wanted
        self._windows = self._windows or self._all_windows(epoch, row)
        while row < stop:
            while self._held is None or not self._held.planned.holds(epoch, row):
                if self._held is not None:
                    self._earlier, self._held = weakref.ref(self._held.window), None
                self._held = next(self._windows)
            if self._upcoming is not None and self._loading is None and self._earlier() is None:
                self._loading = self._start(self._upcoming)
            planned = self._held.planned
            end = min(stop, planned.first + planned.rows)
            # This turns a row of the lane into a position in the window's order.
            shift = planned.offset - planned.first
            yield from _parts_of(self._held, row + shift, end + shift, self._shared.part_bytes)
            row = end

    def _all_windows(self, epoch: int, row: int) -> Iterator[_HeldWindow]:
        """Yield the lane's loaded windows, from the one that holds this row to the end of the pass.

        A window of all the data is loaded once, and shared by all lanes and epochs. One that turns
        out too large is yielded as several sections. Otherwise this names the next window in
        `_upcoming`, and `parts` begins to load it when there is room.
        """
        shared = self._shared
        windows = shared.order.windows(self._lane, epoch, row)
        planned = next(windows, None)
        while planned is not None:
            following, window = next(windows, None), shared.whole
            if window is None:
                window = self._finished(self._loading or self._start(planned))
                self._loading = self._upcoming = None
            if planned.is_whole:
                shared.whole = window
            if window.is_full:
                yield from self._sections(planned)
            else:
                # If a window is a lane's whole share, several lanes do not load ahead. With their
                # shares of two epochs, they would hold the data twice.
                is_whole_share = (
                    planned.first == 0 and following and following.epoch != planned.epoch
                )
                if not planned.is_whole and not (is_whole_share and shared.lanes > 1):
                    self._upcoming = following
                held, window = [_HeldWindow(planned, window)], None
                yield held.pop()  # This frame must not keep the window alive.
            planned = following

    def _start(self, planned: PlannedWindow) -> _Loading:
        shares = self._shared.shares
        most_bytes = shares.whole if planned.is_whole else shares.window
        return self._load(wanted_rows(planned.slices), most_bytes, self._shared.needs_store)

    def _load(self, wanted: Sequence[WantedRows], most_bytes: int, is_needed: bool) -> _Loading:
        """Begin to load rows into a new window. Nothing is read if they clearly cannot fit."""
        window = Window(self._shared.maker, sum(len(each.rows) for each in wanted), most_bytes)
        wanted = [] if window.is_full else wanted
        return _Loading(window, wanted, self._loader.start(wanted, window, is_needed))

    def _finished(self, loading: _Loading) -> Window:
        """Wait for a window to be loaded, check its weights, and return it."""
        loading.wait()
        loading.window.finish()
        for index, field in enumerate(self._shared.maker.fields):
            if field.is_weight and not loading.window.is_full:
                self._check_weights(loading, index, field)
        return loading.window

    def _check_weights(self, loading: _Loading, index: int, field: FieldSpec) -> None:
        """Raise if the window holds a bad weight.

        A window does not know a row's file. So the source is read again from the bad row on, and
        `decode` raises the error that names it.
        """
        is_good = are_weights(loading.window.column(index, field.dtype))
        if not is_good.all():
            bad_row = int(np.argmin(is_good))
            wanted = next(
                each for each in loading.wanted if 0 <= bad_row - each.at < len(each.rows)
            )
            row = int(wanted.rows[bad_row - wanted.at])
            chunks = self._shared.pieces.source.read(wanted.piece, [field.column], row, 1024)
            with contextlib.closing(chunks):
                for location, batch in chunks:
                    decode(batch, [field], location)

    def _sections(self, planned: PlannedWindow) -> Iterator[_HeldWindow]:
        """Serve a window that is too large for memory as several smaller ones, in the same order.

        The rows are measured, and the order is cut into sections that fit. If a section's order is
        `[7, 2, 5]`, its window holds the rows `[2, 5, 7]`, and gives them out in the order
        `[2, 0, 1]`.
        """
        shared, is_shuffled = self._shared, planned.order is not None
        sizes = shared.whole_sizes
        if sizes is None:
            measured = RowSizes(shared.maker.fields, planned.slices.rows)
            self._loader.start(wanted_rows(planned.slices), measured, is_shuffled)()
            sizes = measured.sizes
            shared.whole_sizes = sizes if planned.is_whole else None
        rows = _rows_at(planned.order, planned.offset, planned.offset + planned.rows)
        for start, stop, _ in ops.split_by_size(sizes[rows], shared.shares.section):
            section_rows, order = rows[start:stop], None
            if isinstance(section_rows, range):
                wanted = wanted_rows(planned.slices.between(section_rows.start, section_rows.stop))
            else:
                members = np.sort(section_rows)
                wanted = wanted_rows(planned.slices, members)
                order = StoredOrder(np.searchsorted(members, section_rows))
            section = planned._replace(
                first=planned.first + start, rows=len(section_rows), order=order, offset=0
            )
            yield _HeldWindow(section, self._finished(self._load(wanted, sys.maxsize, is_shuffled)))

    def close(self) -> None:
        self._windows = self._held = self._loading = None
        self._loader.close()


def _rows_at(order: Order | None, start: int, stop: int) -> range | np.ndarray:
    return range(start, stop) if order is None else order.between(start, stop)


def _take(window: Window, order: Order | None, start: int, stop: int) -> Columns:
    return window.take(_rows_at(order, start, stop))


def _parts_of(held: _HeldWindow, start: int, stop: int, most_bytes: int) -> Iterator[Part]:
    """Yield these positions of a window's order, in parts of about `most_bytes` of text and lists.

    The rows are measured only if the window's largest row shows that they might not fit in one
    part.
    """
    window, order = held.window, held.planned.order
    if (stop - start) * window.largest_row <= most_bytes:
        take = functools.partial(_take, window, order)
        yield Part(take, start, stop, (stop - start) * window.largest_row)
        return
    rows = _rows_at(order, start, stop)
    for low, high, size in ops.split_by_size(window.varying_sizes(rows), most_bytes):
        yield Part(lambda first, last: window.take(rows[first:last]), low, high, size)


class ArrayLane:
    """One lane's rows of a source that has `take`. It needs no window, as any row is at hand."""

    def __init__(
        self,
        source: BaseSource,
        fields: Sequence[FieldSpec],
        order: PassOrder,
        lane: int,
        part_bytes: int,
    ) -> None:
        self._source, self._fields, self._order = source, fields, order
        self._lane, self._part_bytes = lane, part_bytes

    def parts(self, wanted: LaneRows) -> Iterator[Part]:
        """Yield the wanted rows. Text and lists are taken at once, since they must be measured."""
        planned = self._order.whole(self._lane, wanted.epoch, 0)
        take = functools.partial(self._take, planned.order)
        start, stop = planned.offset + wanted.start, planned.offset + wanted.stop
        if all(field.is_array for field in self._fields):
            yield Part(take, start, stop, 0)
            return
        columns = take(start, stop)
        for low, high, size in ops.split_by_size(ops.total_row_sizes(columns), self._part_bytes):
            yield ready_part(ops.between(columns, low, high), size)

    def _take(self, order: Order | None, start: int, stop: int) -> Columns:
        rows = _rows_at(order, start, stop)
        batch = self._source.take(rows, columns_of(self._fields))
        return decode(batch, self._fields, RowLocation(self._source.name, rows), keep_codes=True)

    def close(self) -> None:
        pass
