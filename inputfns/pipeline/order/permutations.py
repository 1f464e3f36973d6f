"""Permutations, each a function of a key. Integers only.

All randomness comes from the raw output of PCG64, which NumPy keeps the same in every release.
"""

from __future__ import annotations

import dataclasses

import numpy as np

Key = tuple[int, ...]

_MOST_SORTED = 1 << 16
_CACHED_NUMBERS = 1 << 15  # so many stay in the processor's cache through all the moves
_RUN_ROWS, _POOL_ROWS, _LEAST_POOLS = 8, 1 << 17, 4


def random_generator(key: Key) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence([len(key), *key])))


def random_integers(key: Key, count: int) -> np.ndarray:
    """Return `count` int64 numbers of 63 random bits."""
    raw = random_generator(key).bit_generator.random_raw(count)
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
        result = np.arange(start, stop, dtype=np.int64)
        for first in range(0, len(result), _CACHED_NUMBERS):
            part = result[first : first + _CACHED_NUMBERS]
            part[:] = self._scramble(part)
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
    """A permutation of a large range with few cache misses.

    Runs of 8 neighbours go at random into pools of 131,072, and each pool is shuffled. So
    a gather fetches each line of memory once, where a plain permutation would fetch it 8 times.
    The last pool also takes whatever is left over.
    """

    def __init__(self, size: int, key: Key) -> None:
        self._size, self._key = size, key
        self._last = size // _POOL_ROWS - 1
        self._runs = Permutation(size // _RUN_ROWS, (*key, 0))
        self._shuffles: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._last_pool_runs: tuple[int, np.ndarray] | None = None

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
        latest = self._last_pool_runs  # It is read once, since another thread may replace it.
        if latest is None or latest[0] != pool:
            first = pool * _POOL_ROWS // _RUN_ROWS
            runs = self._runs.between(first, first + rows // _RUN_ROWS)
            latest = pool, np.append(runs, self._size // _RUN_ROWS) * _RUN_ROWS
            self._last_pool_runs = latest
        return latest[1]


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
