"""Which slices of which pieces meet in each window of a lane's epoch. Integers only."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from inputfns.pipeline.order.permutations import Key, random_integers, scattered
from inputfns.pipeline.order.plan import round_robin_count


class Slice(NamedTuple):
    piece: int
    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class Slices:
    """A sequence of rows, as slices of pieces."""

    table: np.ndarray  # [slices, (piece, start, stop)]
    ends: np.ndarray  # [slices]: rows up to the end of each

    @classmethod
    def of(cls, table: np.ndarray) -> Slices:
        table = table[table[:, 2] > table[:, 1]]
        return cls(table, np.cumsum(table[:, 2] - table[:, 1]))

    @classmethod
    def whole(cls, piece_rows: Sequence[int]) -> Slices:
        rows = np.asarray(piece_rows, np.int64)
        return cls.of(np.stack([np.arange(len(rows)), np.zeros_like(rows), rows], axis=1))

    @classmethod
    def joined(cls, parts: Sequence[Slices]) -> Slices:
        return cls.of(np.concatenate([part.table for part in parts]))

    @property
    def rows(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    def __iter__(self) -> Iterator[Slice]:
        return map(Slice._make, self.table.tolist())

    def between(self, start: int, stop: int) -> Slices:
        if start >= stop:
            return Slices.of(self.table[:0])
        first, last = np.searchsorted(self.ends, [start, stop - 1], side="right")
        table = self.table[first : last + 1].copy()
        table[0, 1] = table[0, 2] - (self.ends[first] - start)
        table[-1, 2] -= self.ends[last] - stop
        return Slices.of(table)

    def scattered(self, key: Key) -> Slices:
        return Slices.of(self.table[scattered(len(self.table), key)])


class Windowing(NamedTuple):
    """The numbers that, with a key, decide a windowed order. The resume record holds them."""

    rows: int
    """The most rows in a window."""
    tracks: int
    """The most tracks."""
    least_tracks: int | None = None
    """By default three quarters of the most."""


class EpochWindows:
    """One lane's rows of one epoch, cut into windows that are shuffled one by one.

    The rows are laid out as tracks, each read from front to back, and a window takes the next
    stretch of every track. With one track, a window is whole pieces from all over the data.
    """

    def __init__(self, data: Slices, share: range, windowing: Windowing, key: Key | None) -> None:
        window_rows, most, least = windowing
        if key is None:
            self._tracks = [data.between(share.start, share.stop)]
        else:
            own = data.scattered(key).between(share.start, share.stop)
            counts = range(most, (least or most - most // 4) - 1, -1)
            self._tracks = [own] if most == 1 else _tracks(own, counts, (*key, share.start))
        self._rows = len(share)
        self.count = -(-self._rows // window_rows)
        # Equal windows, since a small last one would be poorly mixed.
        self.window_rows = -(-self._rows // max(self.count, 1))

    def window(self, number: int) -> Slices:
        start, count = number * self.window_rows, len(self._tracks)
        stop = min(start + self.window_rows, self._rows)
        return Slices.joined(
            [
                track.between(
                    round_robin_count(start, index, count), round_robin_count(stop, index, count)
                )
                for index, track in enumerate(self._tracks)
            ]
        )


def _tracks(slices: Slices, counts: range, key: Key) -> list[Slices]:
    """Give each track a region of the data: the rest of a piece, then pieces in a random order.

    Pieces that are each sorted must not be read in step, or all tracks would show the same values
    at the same time. So there are as many tracks as makes them begin at well spread depths. This
    wastes least, since a reader can reach a depth only by decoding what lies before it.
    """
    in_order = Slices.of(slices.table[np.argsort(slices.table[:, 0], kind="stable")])
    rows, phase = slices.rows, int(random_integers(key, 1)[0] % max(slices.rows, 1))

    def starts(count: int) -> np.ndarray:
        return np.cumsum([0, *(round_robin_count(rows, index, count) for index in range(count))])

    def widest_gap(count: int) -> float:
        places = (starts(count)[:-1] + phase) % rows
        at = np.searchsorted(in_order.ends, places, side="right")
        sizes = in_order.table[at, 2] - in_order.table[at, 1]
        depths = np.sort((in_order.ends[at] - places) / sizes)
        return float(np.diff(depths, append=depths[0] + 1).max())

    count = min(counts, key=widest_gap) if rows else 1
    rotated = Slices.joined([in_order.between(phase, rows), in_order.between(0, phase)])
    tracks = []
    for index, (start, stop) in enumerate(pairwise(starts(count).tolist())):
        first, rest = map(Slices.of, np.split(rotated.between(start, stop).table, [1]))
        tracks.append(Slices.joined([first, rest.scattered((*key, index))]))
    return tracks
