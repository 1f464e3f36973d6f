"""Fetches a lane's rows in their planned order: from all the data at once, or window by window."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.decode import decode
from inputfns.pipeline.columns.fields import columns_of
from inputfns.pipeline.order.permutations import Key, Order, Permutation, window_order
from inputfns.pipeline.order.plan import LaneRows, Plan
from inputfns.pipeline.order.windows import EpochWindows, Slices, Windowing
from inputfns.pipeline.shuffle.loader import DecodeContext, LaterSlices, Loader
from inputfns.pipeline.shuffle.oversized import sections
from inputfns.pipeline.shuffle.window import Part, Window, held_bytes
from inputfns.sources.base import RowLocation
from inputfns.sources.memory import ColumnsSource
from inputfns.support.threads import TaskGroup

# A window is planned at up to 0.35 budgets, and all the data at up to 1. Beyond these it is cut up.
_WINDOW_SHARE, _WHOLE_SHARE = 0.5, 1.25


@dataclasses.dataclass(frozen=True)
class PassContext(DecodeContext):
    """One pass over a source."""

    plan: Plan
    seed: Key | None
    """None keeps the source's order."""
    first_epoch: int
    part_bytes: int

    @functools.cached_property
    def data(self) -> Slices:
        return Slices.whole(self.source.piece_rows)

    def key(self, epoch: int) -> Key | None:
        return None if self.seed is None else (*self.seed, self.first_epoch + epoch)

    def load_window(
        self,
        loader: Loader,
        slices: Slices,
        share: float,
        order: Order | None = None,
        later: LaterSlices | None = None,
        used: Window | None = None,
    ) -> Window | None:
        """Return the slices as a window, or None if they exceed this share of the budget."""
        most_bytes = self.sizes.share(share)
        if slices.rows * held_bytes(self.fields) > most_bytes:
            return None
        window = Window(self.fields, self.dictionaries, slices.rows, most_bytes, order, used)
        loader.load(slices, window, later)
        return None if window.is_full else window


class WholeReader:
    """Serves every lane from data that is all in memory. Each epoch is a full permutation."""

    def __init__(self, context: PassContext) -> None:
        self._context = context
        self._order: tuple[Key, Permutation] | None = None
        self._oversized: dict[int, WindowReader] = {}
        self._window: Window | None = None

    def parts(self, lane: int, wanted: LaneRows) -> Iterator[Part]:
        context, source = self._context, self._context.source
        if isinstance(source, ColumnsSource):
            rows = self._rows(lane, wanted)
            batch = source.take(rows, columns_of(context.fields))
            columns = decode(batch, context.fields, RowLocation(source.name, rows), keep_codes=True)
            if all(field.is_array for field in context.fields):
                yield Part(columns, 0)
                return
            for start, stop, size in ops.split_by_size(
                ops.total_row_sizes(columns), context.part_bytes
            ):
                yield Part(ops.between(columns, start, stop), size)
            return
        if self._window is None and not self._oversized:
            with contextlib.closing(Loader(context)) as loader:
                self._window = context.load_window(loader, context.data, _WHOLE_SHARE)
        if self._window is None:
            if lane not in self._oversized:
                self._oversized[lane] = WindowReader(context, lane)
            yield from self._oversized[lane].parts(lane, wanted)
        elif isinstance(rows := self._rows(lane, wanted), range):
            yield from self._window.between(rows.start, rows.stop, context.part_bytes)
        else:
            yield from self._window.take(rows, context.part_bytes)

    def _rows(self, lane: int, wanted: LaneRows) -> range | np.ndarray:
        share = self._context.plan.share(lane, wanted.epoch)[wanted.start : wanted.stop]
        if (key := self._context.key(wanted.epoch)) is None:
            return share
        if self._order is None or self._order[0] != key:
            self._order = key, Permutation(self._context.plan.rows, key)
        return self._order[1].between(share.start, share.stop)

    def close(self) -> None:
        for reader in self._oversized.values():
            reader.close()


class _PlacedWindow(NamedTuple):
    """A window, and where it begins among its lane's rows of an epoch."""

    epoch: int
    start: int
    window: Window


class WindowReader:
    """One lane's rows, shuffled a window at a time while the next window is decoded.

    Rows must be asked for in order, though they may begin anywhere.
    """

    def __init__(self, context: PassContext, lane: int) -> None:
        self._context, self._lane = context, lane
        self._loader = Loader(context)
        self._windows: Generator[_PlacedWindow, None, None] | None = None
        self._next_window: TaskGroup[_PlacedWindow | None] | None = None
        self._held: _PlacedWindow | None = None
        self._used: list[Window] = []

    def parts(self, lane: int, wanted: LaneRows) -> Iterator[Part]:
        row = wanted.start
        while row < wanted.stop:
            while not self._holds(wanted.epoch, row):
                self._advance(wanted)
            assert self._held is not None
            first, rows = self._held.start, self._held.window.rows
            start, row = row - first, min(wanted.stop, first + rows)
            yield from self._held.window.between(start, row - first, self._context.part_bytes)

    def _holds(self, epoch: int, row: int) -> bool:
        held = self._held
        return held is not None and held.epoch == epoch and row < held.start + held.window.rows

    def _advance(self, wanted: LaneRows) -> None:
        if self._windows is None:
            self._windows = self._all_windows(wanted.epoch, wanted.start)
        tasks = [functools.partial(next, self._windows, None)]
        used, self._held = [self._held.window] if self._held else [], None
        self._next_window = self._next_window or TaskGroup(tasks, 1)
        (self._held,) = self._next_window.results()
        assert self._held is not None
        self._used = used
        self._next_window = TaskGroup(tasks, 1)

    def _all_windows(self, first_epoch: int, row: int) -> Generator[_PlacedWindow, None, None]:
        epochs = self._context.plan.epochs
        for epoch in itertools.count(first_epoch) if epochs is None else range(first_epoch, epochs):
            yield from self._epoch_windows(epoch, row if epoch == first_epoch else 0)

    def _epoch_windows(self, epoch: int, row: int) -> Iterator[_PlacedWindow]:
        context, loader, key = self._context, self._loader, self._context.key(epoch)
        share = context.plan.share(self._lane, epoch)
        if context.sizes.windowing is None and key is not None:  # it was planned to fit
            rows = Permutation(context.plan.rows, key).between(share.start + row, share.stop)
            yield from _placed(epoch, row, sections(context, loader, context.data, rows, None))
            return
        windowing = context.sizes.windowing or Windowing(context.plan.rows, 1)
        windows = EpochWindows(context.data, share, windowing, key)
        for number in range(row // max(windows.window_rows, 1), windows.count):
            slices, start = windows.window(number), number * windows.window_rows
            order = None if key is None else window_order(slices.rows, (*key, self._lane, number))
            later = functools.partial(windows.slices_after, number)
            yield from _placed(epoch, start, self._windows_of(slices, order, later))

    def _windows_of(
        self, slices: Slices, order: Order | None, later: LaterSlices
    ) -> Iterator[Window]:
        context, loader = self._context, self._loader
        window = context.load_window(
            loader, slices, _WINDOW_SHARE, order, later, self._used.pop() if self._used else None
        )
        if window is None:
            rows = None if order is None else order.between(0, slices.rows)
            yield from sections(context, loader, slices, rows, later)
        loader.forget(slices)
        if window is not None:
            yield window

    def close(self) -> None:
        self._loader.is_closing = True
        if self._next_window is not None:
            self._next_window.join()
        self._loader.close()
        self._windows = self._next_window = self._held = None
        self._used.clear()


def _placed(epoch: int, start: int, windows: Iterator[Window]) -> Iterator[_PlacedWindow]:
    for window in windows:
        yield _PlacedWindow(epoch, start, window)
        start += window.rows
