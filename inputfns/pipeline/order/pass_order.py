"""The order of one pass over a counted source, as each lane's windows. Integers only.

The plan says how many of an epoch's rows a lane has, and this module says which rows they are. The
lanes in `batching/` ask it for their windows, and then load them. An epoch's order depends only on
the seed and the epoch's number, so a pass can begin at any row without working through those before
it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from inputfns.pipeline.order.permutations import Key, Order, Permutation, window_order
from inputfns.pipeline.order.plan import Plan
from inputfns.pipeline.order.windows import EpochWindows, Slices, Windowing


class PlannedWindow(NamedTuple):
    """A window that is not loaded yet: which rows it holds, and in what order it gives them.

    It serves a lane's `rows` rows of an epoch from `first` on. The lane's row `first + n` is the
    row `order[offset + n]` of the slices.
    """

    epoch: int
    first: int
    rows: int
    slices: Slices
    order: Order | None
    """None keeps the rows as they are stored."""
    offset: int = 0
    is_whole: bool = False
    """Whether the slices are all the data, and so the same for every lane and epoch."""

    def holds(self, epoch: int, row: int) -> bool:
        return epoch == self.epoch and self.first <= row < self.first + self.rows


class PassOrder:
    """Gives each lane's windows. Its methods count epochs from 0 at the beginning of the pass."""

    def __init__(
        self,
        piece_rows: Sequence[int],
        plan: Plan,
        windowing: Windowing | None,
        seed: Key | None,
        first_epoch: int,
        is_one_share: bool = False,
    ) -> None:
        """With no `windowing`, all the data is one window. With no `seed`, it keeps its order.

        `is_one_share` says that the pieces hold only the share of the lane that reads them. It then
        shuffles those same rows in each epoch, where lanes otherwise trade rows.
        """
        self._is_one_share = is_one_share
        self.plan, self._data, self._windowing = plan, Slices.whole(piece_rows), windowing
        self._seed, self._first_epoch = seed, first_epoch
        self.follows_a_pass = first_epoch > 0
        self._permutations: dict[int, Permutation] = {}

    def _key(self, epoch: int) -> Key | None:
        return None if self._seed is None else (*self._seed, self._first_epoch + epoch)

    def _share(self, lane: int, epoch: int) -> range:
        """Return the part of an epoch's order of the pieces' rows that a lane reads."""
        share = self.plan.share(lane, epoch)
        return range(len(share)) if self._is_one_share else share

    def whole(self, lane: int, epoch: int, row: int) -> PlannedWindow:
        """Return a lane's share, from this row on, of a permutation of all the data."""
        key, share = self._key(epoch), self._share(lane, epoch)[row:]
        if key is not None and epoch not in self._permutations:  # The lanes share the latest few.
            self._permutations = dict(list(self._permutations.items())[-2:])
            self._permutations[epoch] = Permutation(self._data.rows, key)
        order = self._permutations.get(epoch)
        return PlannedWindow(epoch, row, len(share), self._data, order, share.start, is_whole=True)

    def windows(self, lane: int, first_epoch: int, first_row: int) -> Iterator[PlannedWindow]:
        """Yield a lane's windows to the end of the pass, from the one that holds this row."""
        for epoch in itertools.islice(itertools.count(first_epoch), self._epochs_from(first_epoch)):
            row, key = first_row if epoch == first_epoch else 0, self._key(epoch)
            if self._windowing is None:
                yield self.whole(lane, epoch, row)
                continue
            windows = EpochWindows(self._data, self._share(lane, epoch), self._windowing, key)
            for number in range(row // max(windows.window_rows, 1), windows.count):
                slices = windows.window(number)
                order = None if key is None else window_order(slices.rows, (*key, lane, number))
                yield PlannedWindow(epoch, number * windows.window_rows, slices.rows, slices, order)

    def _epochs_from(self, epoch: int) -> int | None:
        """Return how many epochs are left, this one included, or None if there is no end."""
        return None if self.plan.epochs is None else self.plan.epochs - epoch
