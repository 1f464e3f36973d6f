"""Fetches a lane's rows in their planned order: from all the data at once, or window by window."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np

from inputfns.pipeline.columns import ops as ops
from inputfns.pipeline.columns.decode import decode
from inputfns.pipeline.columns.fields import columns_of
from inputfns.pipeline.order.permutations import (
    EpochWindows,
    Key,
    Order,
    Permutation,
    Slices,
    Windowing,
    window_order,
)
from inputfns.pipeline.order.plan import LaneRows, Plan
from inputfns.pipeline.shuffle.loader import Decoding, LaterSlices, Loader
from inputfns.pipeline.shuffle.oversized import sections
from inputfns.pipeline.shuffle.window import Part, Window, held_bytes
from inputfns.sources.base import RandomAccessSource, RowLocation
from inputfns.support.threads import TaskGroup

# A window is planned at up to 0.35 budgets, and all the data at up to 1. Beyond these it is cut up.
_WINDOW_SHARE, _WHOLE_SHARE = 0.5, 1.25


@dataclasses.dataclass(frozen=True)
class Reading(Decoding):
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

    def filled(
        self,
        loader: Loader,
        slices: Slices,
        share: float,
        order: Order | None = None,
        later: LaterSlices | None = None,
        spent: Window | None = None,
    ) -> Window | None:
        """Return the slices as a window, or None if they exceed this share of the budget."""
        most_bytes = self.sizes.share(share)
        if slices.rows * held_bytes(self.fields) > most_bytes:
            return None
        window = Window(self.fields, self.dictionaries, slices.rows, most_bytes, order, spent)
        loader.load(slices, window, later)
        return None if window.is_full else window


class WholeReader:
    """Data that is all at hand, so that each epoch is a full permutation. It serves every lane."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._order: tuple[Key, Permutation] | None = None
        self._oversized: dict[int, WindowReader] = {}
        self._window: Window | None = None

    def parts(self, lane: int, span: LaneRows) -> Iterator[Part]:
        reading, source = self._reading, self._reading.source
        if isinstance(source, RandomAccessSource):
            rows = self._rows(lane, span)
            batch = source.take(rows, columns_of(reading.fields))
            columns = decode(batch, reading.fields, RowLocation(source.name, rows), keep_codes=True)
            if all(field.is_array for field in reading.fields):
                yield Part(columns, 0)
                return
            for start, stop, size in ops.cuts(ops.total_row_sizes(columns), reading.part_bytes):
                yield Part(ops.between(columns, start, stop), size)
            return
        if self._window is None and not self._oversized:
            with contextlib.closing(Loader(reading)) as loader:
                self._window = reading.filled(loader, reading.data, _WHOLE_SHARE)
        if self._window is None:
            if lane not in self._oversized:
                self._oversized[lane] = WindowReader(reading, lane)
            yield from self._oversized[lane].parts(lane, span)
        elif isinstance(rows := self._rows(lane, span), range):
            yield from self._window.between(rows.start, rows.stop, reading.part_bytes)
        else:
            yield from self._window.take(rows, reading.part_bytes)

    def _rows(self, lane: int, span: LaneRows) -> range | np.ndarray:
        share = self._reading.plan.share(lane, span.epoch)[span.start : span.stop]
        if (key := self._reading.key(span.epoch)) is None:
            return share
        if self._order is None or self._order[0] != key:
            self._order = key, Permutation(self._reading.plan.rows, key)
        return self._order[1].between(share.start, share.stop)

    def close(self) -> None:
        for reader in self._oversized.values():
            reader.close()


class _Placed(NamedTuple):
    """A window, and where it begins among its lane's rows of an epoch."""

    epoch: int
    start: int
    window: Window


class WindowReader:
    """One lane's rows, mixed a window at a time while the next window is decoded.

    Rows must be asked for in order, though they may begin anywhere.
    """

    def __init__(self, reading: Reading, lane: int) -> None:
        self._reading, self._lane = reading, lane
        self._loader = Loader(reading)
        self._windows: Generator[_Placed, None, None] | None = None
        self._job: TaskGroup[_Placed | None] | None = None
        self._held: _Placed | None = None
        self._spent: list[Window] = []

    def parts(self, lane: int, span: LaneRows) -> Iterator[Part]:
        row = span.start
        while row < span.stop:
            while not self._holds(span.epoch, row):
                self._move_on(span)
            assert self._held is not None
            first, rows = self._held.start, self._held.window.rows
            start, row = row - first, min(span.stop, first + rows)
            yield from self._held.window.between(start, row - first, self._reading.part_bytes)

    def _holds(self, epoch: int, row: int) -> bool:
        held = self._held
        return held is not None and held.epoch == epoch and row < held.start + held.window.rows

    def _move_on(self, span: LaneRows) -> None:
        if self._windows is None:
            self._windows = self._all_windows(span.epoch, span.start)
        tasks = [functools.partial(next, self._windows, None)]
        spent, self._held = [self._held.window] if self._held else [], None
        self._job = self._job or TaskGroup(tasks, 1)
        (self._held,) = self._job.results()
        assert self._held is not None
        self._spent = spent
        self._job = TaskGroup(tasks, 1)

    def _all_windows(self, first_epoch: int, row: int) -> Generator[_Placed, None, None]:
        epochs = self._reading.plan.epochs
        for epoch in itertools.count(first_epoch) if epochs is None else range(first_epoch, epochs):
            yield from self._epoch_windows(epoch, row if epoch == first_epoch else 0)

    def _epoch_windows(self, epoch: int, row: int) -> Iterator[_Placed]:
        reading, loader, key = self._reading, self._loader, self._reading.key(epoch)
        share = reading.plan.share(self._lane, epoch)
        if reading.sizes.windowing is None and key is not None:  # it was planned to fit
            rows = Permutation(reading.plan.rows, key).between(share.start + row, share.stop)
            yield from _placed(epoch, row, sections(reading, loader, reading.data, rows, None))
            return
        windowing = reading.sizes.windowing or Windowing(reading.plan.rows, 1)
        windows = EpochWindows(reading.data, share, windowing, key)
        for number in range(row // max(windows.window_rows, 1), windows.count):
            slices, start = windows.window(number), number * windows.window_rows
            order = None if key is None else window_order(slices.rows, (*key, self._lane, number))
            later = functools.partial(windows.slices_after, number)
            yield from _placed(epoch, start, self._windows_of(slices, order, later))

    def _windows_of(
        self, slices: Slices, order: Order | None, later: LaterSlices
    ) -> Iterator[Window]:
        reading, loader = self._reading, self._loader
        window = reading.filled(
            loader, slices, _WINDOW_SHARE, order, later, self._spent.pop() if self._spent else None
        )
        if window is None:
            rows = None if order is None else order.between(0, slices.rows)
            yield from sections(reading, loader, slices, rows, later)
        loader.forget(slices)
        if window is not None:
            yield window

    def close(self) -> None:
        self._loader.is_closing = True
        if self._job is not None:
            self._job.join()
        self._loader.close()
        self._windows = self._job = self._held = None
        self._spent.clear()


def _placed(epoch: int, start: int, windows: Iterator[Window]) -> Iterator[_Placed]:
    for window in windows:
        yield _Placed(epoch, start, window)
        start += window.rows
