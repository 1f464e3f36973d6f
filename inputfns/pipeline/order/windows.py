"""Which slices of which pieces meet in each window of a lane's epoch. Integers only.

Data that is too large for memory is shuffled a window at a time, so each window should draw on many
places. But a piece can only be decoded from front to back. So a lane's rows are laid out as tracks,
and each window takes the next slice of every track. All of it follows from the row counts and a
key, and any window can be worked out without those before it.
"""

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
        """Return the sequence of a table's slices, without the empty ones."""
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
        """Return the rows from `start` up to `stop` of this sequence.

        With whole pieces of 4 and 6 rows, `between(3, 6)` has the slices (0, 3, 4) and (1, 0, 2).
        """
        if start >= stop:
            return Slices.of(self.table[:0])
        first, last = np.searchsorted(self.ends, [start, stop - 1], side="right")
        table = self.table[first : last + 1].copy()
        table[0, 1] = table[0, 2] - (self.ends[first] - start)
        table[-1, 2] -= self.ends[last] - stop
        return Slices.of(table)

    def scattered(self, key: Key) -> Slices:
        """Return the slices in a random order, in which neighbours come from far apart."""
        return Slices.of(self.table[scattered(len(self.table), key)])


class Windowing(NamedTuple):
    """The numbers that, with a key, decide a windowed order. The resume record holds them."""

    rows: int
    """The most rows in a window."""
    tracks: int
    """The most tracks."""
    least_tracks: int | None = None
    """The fewest tracks. By default, three quarters of the most."""


class EpochWindows:
    """One lane's rows of one epoch, cut into windows that are shuffled one by one.

    The rows are laid out as tracks, each read from front to back, and a window takes the next
    stretch of every track. With one track, a window is whole pieces from all over the data.
    """

    def __init__(self, data: Slices, share: range, windowing: Windowing, key: Key | None) -> None:
        """`share` is the lane's part of the epoch's order. Without a `key`, nothing is shuffled."""
        window_rows, most, least = windowing
        if key is None:
            self._tracks = [data.between(share.start, share.stop)]
        else:
            # All lanes scatter the pieces by the same key, so their shares do not overlap.
            lane_rows = data.scattered(key).between(share.start, share.stop)
            counts = range(most, (least or most - most // 4) - 1, -1)
            self._tracks = (
                [lane_rows] if most == 1 else _tracks(lane_rows, counts, (*key, share.start))
            )
        self._rows = len(share)
        self.count = -(-self._rows // window_rows)
        # Equal windows, since a small last one would be poorly mixed.
        self.window_rows = -(-self._rows // max(self.count, 1))

    def window(self, number: int) -> Slices:
        """Return the slices of one window, to which the tracks give rows in turn.

        With 2 tracks and 9 rows in windows of 5, window 0 has 3 rows of the first track and 2 of
        the second. Window 1 has the next 2 of each.
        """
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
    """Return the tracks of a lane's rows. Their number is one of `counts`.

    The rows are put in stored order, rotated by a random `phase`, and cut into equal regions. A
    track reads one region: the rest of the piece in which it begins, then its other pieces in a
    random order.

    Pieces that are each sorted must not be read in lockstep, or all tracks would show the same
    values at the same time. So the number is chosen to make the tracks begin at well spread depths
    in their pieces. Over 4 equal pieces, 4 tracks would all begin at one depth, whereas 3 begin a
    third of a piece apart. This wastes least, since a reader can reach a depth only by decoding
    what lies before it.
    """
    in_order = Slices.of(slices.table[np.argsort(slices.table[:, 0], kind="stable")])
    rows, phase = slices.rows, int(random_integers(key, 1)[0] % max(slices.rows, 1))

    def starts(count: int) -> np.ndarray:
        return np.cumsum([0, *(round_robin_count(rows, index, count) for index in range(count))])

    def widest_gap(count: int) -> float:
        """Return the widest gap between the tracks' depths, taken on a circle of length 1."""
        first_rows = (starts(count)[:-1] + phase) % rows
        slice_numbers = np.searchsorted(in_order.ends, first_rows, side="right")
        sizes = in_order.table[slice_numbers, 2] - in_order.table[slice_numbers, 1]
        depths = np.sort((in_order.ends[slice_numbers] - first_rows) / sizes)
        return float(np.diff(depths, append=depths[0] + 1).max())

    count = min(counts, key=widest_gap) if rows else 1
    rotated = Slices.joined([in_order.between(phase, rows), in_order.between(0, phase)])
    tracks = []
    for index, (start, stop) in enumerate(pairwise(starts(count).tolist())):
        first, rest = map(Slices.of, np.split(rotated.between(start, stop).table, [1]))
        tracks.append(Slices.joined([first, rest.scattered((*key, index))]))
    return tracks
