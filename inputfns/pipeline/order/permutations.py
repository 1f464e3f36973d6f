"""The order of rows in an epoch, as a function of a key. Integers only.

All chance comes from the raw output of PCG64, which NumPy keeps the same from release to release.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from inputfns.pipeline.order.plan import round_robin_count

Key = tuple[int, ...]

_MOST_SORTED = 1 << 16
_RUN_ROWS, _POOL_ROWS, _LEAST_POOLS = 8, 1 << 17, 4


def random_integers(key: Key, count: int) -> np.ndarray:
    """Return `count` int64 numbers of 63 random bits."""
    raw = np.random.PCG64(np.random.SeedSequence([len(key), *key])).random_raw(count)
    return (raw >> np.uint64(1)).view(np.int64)


class Permutation:
    """A random permutation of range(size), any stretch of which is computed on demand.

    A large one is never stored. A number is taken as a cell (x, y) of a square grid, and a Feistel
    network moves x by a random function of y and y by one of x, twice over. Each move can be
    undone, so the whole is one-to-one.
    """

    def __init__(self, size: int, key: Key) -> None:
        self._size = size
        self._stored = None
        if size <= _MOST_SORTED:
            self._stored = np.argsort(random_integers(key, size), kind="stable")
            return
        self._bits = size.bit_length() // 2
        width = 1 << self._bits
        self._height = -(-size // width)
        tables = random_integers(key, 4 * max(width, self._height)).reshape(2, 2, -1)
        self._moves = [(of_y % width, of_x % self._height) for of_y, of_x in tables]

    def between(self, start: int, stop: int) -> np.ndarray:
        if self._stored is not None:
            return self._stored[start:stop]
        result = self._scramble(np.arange(start, stop, dtype=np.int64))
        # The grid's last line sticks out past `size`. Going on from there leads back inside.
        outside = np.flatnonzero(result >= self._size)
        while len(outside):
            result[outside] = self._scramble(result[outside])
            outside = outside[result[outside] >= self._size]
        return result

    def _scramble(self, x: np.ndarray) -> np.ndarray:
        y = x >> self._bits
        x &= (1 << self._bits) - 1
        scratch = np.empty_like(x)
        for of_y, of_x in self._moves:
            x ^= of_y.take(y, out=scratch, mode="clip")
            y += of_x.take(x, out=scratch, mode="clip")
            # y %= height without dividing: below zero, the difference is huge as unsigned.
            np.subtract(y, self._height, out=scratch)
            np.minimum(y.view(np.uint64), scratch.view(np.uint64), out=y.view(np.uint64))
        y <<= self._bits
        y |= x
        return y


class PooledPermutation:
    """A permutation of a large range that is kind to the processor's cache.

    Runs of 8 neighbours are dealt at random into pools of 131,072, and each pool is shuffled. So
    a gather fetches each line of memory once, where a plain permutation would fetch it 8 times.
    The last pool also takes whatever is left over.
    """

    def __init__(self, size: int, key: Key) -> None:
        self._size, self._key = size, key
        self._last = size // _POOL_ROWS - 1
        self._runs = Permutation(size // _RUN_ROWS, (*key, 0))
        self._shuffles: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._dealt: tuple[int, np.ndarray] | None = None

    def between(self, start: int, stop: int) -> np.ndarray:
        result = np.empty(stop - start, np.int64)
        at = start
        while at < stop:
            pool = min(at // _POOL_ROWS, self._last)
            first = pool * _POOL_ROWS
            rows = self._size - first if pool == self._last else _POOL_ROWS
            places = slice(at - first, min(stop - first, rows))
            run, within = (each[places] for each in self._shuffle(rows))
            out = result[at - start : at - start + len(run)]
            self._first_rows(pool, rows).take(run, out=out, mode="wrap")
            out += within
            at += len(run)
        return result

    def _shuffle(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each place's run, and its row in that. Pools differ by their runs alone."""
        if rows not in self._shuffles:
            order = Permutation(rows, (*self._key, 1)).between(0, rows)
            self._shuffles[rows] = order // _RUN_ROWS, order % _RUN_ROWS
        return self._shuffles[rows]

    def _first_rows(self, pool: int, rows: int) -> np.ndarray:
        """Return where each of the pool's runs begins. A short run is the last of all."""
        if self._dealt is None or self._dealt[0] != pool:
            first = pool * _POOL_ROWS // _RUN_ROWS
            runs = self._runs.between(first, first + rows // _RUN_ROWS)
            self._dealt = pool, np.append(runs, self._size // _RUN_ROWS) * _RUN_ROWS
        return self._dealt[1]


@dataclasses.dataclass(frozen=True)
class StoredOrder:
    rows: np.ndarray

    def between(self, start: int, stop: int) -> np.ndarray:
        return self.rows[start:stop]


Order = Permutation | PooledPermutation | StoredOrder


def window_order(rows: int, key: Key) -> Order:
    return (PooledPermutation if rows >= _LEAST_POOLS * _POOL_ROWS else Permutation)(rows, key)


def scattered(count: int, key: Key) -> np.ndarray:
    """Return a random order of range(count) in which any neighbours are spread over the range.

    It visits the two halves by turns, and so within each half, tossing a coin for which is first.
    """
    depth = max(count - 1, 0).bit_length()
    place = (np.arange(count, dtype=np.int64) << depth) // max(count, 1)
    coins = random_integers(key, 1 << depth) & 1
    rank = np.zeros(count, np.int64)
    for level in range(depth):
        node = (1 << level) + (place >> (depth - level))
        rank |= ((place >> (depth - level - 1) & 1) ^ coins[node]) << level
    return np.argsort(rank)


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
    """One lane's way through one epoch: its rows, cut into windows that are mixed one by one.

    The rows are laid out as tracks, each read from front to back, and a window takes the next
    stretch of every track. With one track, a window is whole pieces from all over the data.
    """

    def __init__(self, data: Slices, share: range, windowing: Windowing, key: Key | None) -> None:
        window_rows, most, least = windowing
        if key is None:
            self._tracks = [data.between(share.start, share.stop)]
        else:
            mine = data.scattered(key).between(share.start, share.stop)
            counts = range(most, (least or most - most // 4) - 1, -1)
            self._tracks = [mine] if most == 1 else _tracks(mine, counts, (*key, share.start))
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

    def slices_after(self, number: int, piece: int) -> list[Slice]:
        """Return the slices of a piece that the windows after this one take."""
        count, size, found = len(self._tracks), self.window_rows, []
        for index, shift, start, stop in self._stretches[piece]:
            # A track's n-th row has the position n * count + index in the lane.
            window = max(((start + shift) * count + index) // size, number + 1)
            while (
                first := max(round_robin_count(window * size, index, count) - shift, start)
            ) < stop:
                window = ((first + shift) * count + index) // size + 1
                last = min(round_robin_count(window * size, index, count) - shift, stop)
                found.append(Slice(piece, first, last))
        return found

    @functools.cached_property
    def _stretches(self) -> dict[int, list[tuple[int, int, int, int]]]:
        """For each piece: a track, what turns the piece's rows into the track's, and the rows."""
        found = collections.defaultdict(list)
        for index, track in enumerate(self._tracks):
            for (piece, start, stop), end in zip(track, track.ends.tolist(), strict=True):
                found[piece].append((index, end - stop, start, stop))
        return found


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
    turned = Slices.joined([in_order.between(phase, rows), in_order.between(0, phase)])
    tracks = []
    for index, (start, stop) in enumerate(pairwise(starts(count).tolist())):
        first, rest = map(Slices.of, np.split(turned.between(start, stop).table, [1]))
        tracks.append(Slices.joined([first, rest.scattered((*key, index))]))
    return tracks
