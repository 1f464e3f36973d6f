"""Chooses how many rows a shuffle mixes at a time, and from how many places.

These choices decide the order of rows, which saved steps rely on. So they follow from the data and
the options alone, never from the machine, and no number here may change.

`TableFeed` asks once for each input. There are four outcomes, from the cheapest up:

- The data fits in `memory_budget`, and gets a full permutation.
- The pieces are small, and a window is many whole pieces from all over the data.
- The pieces are large, and several stay open in memory as tracks, each giving a slice to a window.
- Too few can stay open, and the tracks read decoded pieces from scratch space.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from inputfns.pipeline.order.windows import Windowing

PLACES = 32
"""How many places a window should draw on. More of them shuffle hardly better."""
FEW_PLACES = 8
"""With fewer places than this, the user is warned of a poor shuffle."""

# Bytes that an epoch decodes only to reach the starts of its tracks.
_CHEAP_SKIPPING, _MOST_SKIPPING = 64 << 20, 512 << 20
_LEAST_FOR_READERS = 16 << 20  # so that a tiny budget still mixes
_SPARE_TRACKS = 3  # leeway to find a count whose tracks begin at well spread depths


@dataclasses.dataclass(frozen=True)
class DataSize:
    """How large a source is, once decoded."""

    piece_rows: Sequence[int]
    row_bytes: float
    reader_bytes: float | None
    """Memory that a half-read piece holds. None means the whole piece."""

    @functools.cached_property
    def total_bytes(self) -> float:
        return float(sum(self.piece_rows)) * self.row_bytes

    @functools.cached_property
    def piece_bytes(self) -> float:
        """The size of the piece that a typical row lies in.

        Each piece counts by its rows. Pieces of 10 and 90 rows give the size of 82 rows, not of 50.
        """
        counts = np.asarray(self.piece_rows, np.float64)
        return max(float(counts @ counts) / max(sum(self.piece_rows), 1) * self.row_bytes, 1)

    @property
    def open_bytes(self) -> float:
        """The memory that one half-read piece holds."""
        return self.piece_bytes if self.reader_bytes is None else self.reader_bytes

    def rows_in(self, size: float) -> int:
        return max(int(size / self.row_bytes), 1)


@dataclasses.dataclass(frozen=True)
class Shuffle:
    windowing: Windowing | None
    """None is a full permutation."""
    places: float
    """About how many separate stretches of the data meet in a window."""


FULL = Shuffle(None, float("inf"))


def choose_shuffle(data: DataSize, rough: DataSize, budget: int, disk_budget: int) -> Shuffle:
    """Return the shuffle for this data and these budgets.

    Version 1 of the order is `in_memory(rough)`, where `rough` has that version's estimate of the
    row size. A seed should keep its order, so that stays wherever it mixes well: if it is a full
    permutation, or has 16 places and an estimate within a factor of 2. Otherwise scratch space is
    used, if it gives more places than memory alone.
    """
    without_disk = in_memory(rough, budget)
    is_close = 0.5 <= rough.row_bytes / data.row_bytes <= 2
    if without_disk is FULL or (is_close and without_disk.places >= PLACES // 2):
        return without_disk
    if not is_close and (without_disk := in_memory(data, budget)).places >= PLACES:
        return without_disk
    tracks = PLACES + _SPARE_TRACKS
    if disk_budget < disk_budget_for(data):
        tracks = int(disk_budget / (2 * data.piece_bytes))
    least = min(tracks, max(tracks - _SPARE_TRACKS, FEW_PLACES))
    if least <= max(without_disk.places, 1):
        return without_disk
    return Shuffle(Windowing(data.rows_in(0.25 * budget), tracks, least), least)


def disk_budget_for(data: DataSize) -> float:
    """Return the scratch space that gives all the places.

    A track holds the rest of its piece, and the start of the piece at which the next track began.
    """
    return min(data.total_bytes, 2 * (PLACES + _SPARE_TRACKS) * data.piece_bytes)


def in_memory(data: DataSize, budget: int) -> Shuffle:
    """Return the best shuffle that needs no scratch space.

    Data that fits the budget gets a full permutation. Otherwise a window is whole pieces, in 35% of
    the budget. If that makes too few places and tracks would give clearly more, the window shrinks
    to an eighth of the budget, which leaves room for the tracks' open pieces.
    """
    total, piece = data.total_bytes, data.piece_bytes
    if total <= budget:
        return FULL
    window, tracks = 0.35 * budget, 1
    if window / piece < PLACES:
        # Too few whole pieces fit, so hold many open and take a slice from each.
        affordable = reader_allowance(budget) / (data.open_bytes + min(budget / 256, piece))
        # To reach its start, a track decodes half a piece on average, and at most a whole one.
        is_cheap = PLACES * piece / 2 <= max(_CHEAP_SKIPPING, total / 8)
        reachable = max(_MOST_SKIPPING, total / 2) / piece
        most = int(min(PLACES if is_cheap else PLACES // 2, affordable, reachable))
        if most > max(1.5 * window / piece, 1):
            window, tracks = 0.125 * budget, most
    return Shuffle(Windowing(data.rows_in(window), tracks), max(tracks, int(window / piece)))


def reader_allowance(budget: int) -> float:
    """Return the memory that half-read pieces may hold."""
    return max(0.6 * budget, _LEAST_FOR_READERS)
