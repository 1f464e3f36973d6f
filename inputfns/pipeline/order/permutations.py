"""Permutations, each a function of a key. Integers only.

All randomness comes from the raw output of PCG64, which NumPy keeps the same in every release.

So a key gives the same order on every machine. An order is read with `between(start, stop)`, from
any thread, and a large one computes only the stretch that is asked for. The constants below shape
the orders, apart from `_CACHED_NUMBERS`, and so may not change.
"""

from __future__ import annotations

import dataclasses

import numpy as np

Key = tuple[int, ...]

_MOST_SORTED = 1 << 16  # A permutation up to this size is made by sorting, and stored.
_CACHED_NUMBERS = 1 << 15  # so many stay in the processor's cache through all the moves
# For `PooledPermutation`: the rows of a stretch, those of a pool, and the fewest pools worth
# having.
_STRETCH_ROWS, _POOL_ROWS, _LEAST_POOLS = 8, 1 << 17, 4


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
        # Two rounds, each with a table that moves x by y and a table that moves y by x.
        self._moves = [(of_y % width, of_x % self._height) for of_y, of_x in tables]

    def between(self, start: int, stop: int) -> np.ndarray:
        """Return the numbers at the positions from `start` up to `stop`."""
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
        """Return where the network sends these numbers, perhaps past `size`. It overwrites `x`."""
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

    Stretches of 8 neighbours go at random into pools of 131,072 rows, and each pool is shuffled.
    So a gather fetches each line of memory once, where a plain permutation would fetch it 8 times.
    The last pool also takes whatever is left over.
    """

    def __init__(self, size: int, key: Key) -> None:
        self._size, self._key = size, key
        self._last = size // _POOL_ROWS - 1
        self._stretches = Permutation(size // _STRETCH_ROWS, (*key, 0))
        self._shuffles: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._last_pool_starts: tuple[int, np.ndarray] | None = None

    def between(self, start: int, stop: int) -> np.ndarray:
        """Return the numbers at the positions from `start` up to `stop`, a pool at a time."""
        result = np.empty(stop - start, np.int64)
        position = start
        while position < stop:
            pool = min(position // _POOL_ROWS, self._last)
            first = pool * _POOL_ROWS
            rows = self._size - first if pool == self._last else _POOL_ROWS
            in_pool = slice(position - first, min(stop - first, rows))
            stretch, within = (each[in_pool] for each in self._shuffle(rows))
            out = result[position - start : position - start + len(stretch)]
            self._first_rows(pool, rows).take(stretch, out=out, mode="wrap")
            out += within
            position += len(stretch)
        return result

    def _shuffle(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each position in a pool of this size, a stretch and a row within it.

        Pools of one size share this shuffle, and differ only in which stretches they hold.
        """
        if rows not in self._shuffles:
            order = Permutation(rows, (*self._key, 1)).between(0, rows)
            self._shuffles[rows] = order // _STRETCH_ROWS, order % _STRETCH_ROWS
        return self._shuffles[rows]

    def _first_rows(self, pool: int, rows: int) -> np.ndarray:
        """Return the first row of each of a pool's stretches.

        If the size is no multiple of 8, the data ends in a short stretch. Its first row is appended
        for every pool, but only the last pool's shuffle refers to it.
        """
        latest = self._last_pool_starts  # It is read once, since another thread may replace it.
        if latest is None or latest[0] != pool:
            first = pool * _POOL_ROWS // _STRETCH_ROWS
            stretches = self._stretches.between(first, first + rows // _STRETCH_ROWS)
            latest = pool, np.append(stretches, self._size // _STRETCH_ROWS) * _STRETCH_ROWS
            self._last_pool_starts = latest
        return latest[1]


@dataclasses.dataclass(frozen=True)
class StoredOrder:
    """An order that is given as an array."""

    rows: np.ndarray

    def between(self, start: int, stop: int) -> np.ndarray:
        return self.rows[start:stop]


Order = Permutation | PooledPermutation | StoredOrder


def window_order(rows: int, key: Key) -> Order:
    """Return the shuffle of a window's rows, which is pooled if the window is large."""
    return (PooledPermutation if rows >= _LEAST_POOLS * _POOL_ROWS else Permutation)(rows, key)


def scattered(count: int, key: Key) -> np.ndarray:
    """Return a random order of range(count) in which any neighbours are spread over the range.

    It visits the two halves by turns, and so within each half, tossing a coin for which is first.

    For 8 numbers, one result is `[4, 1, 6, 2, 5, 0, 7, 3]`: each pair has one from each half, and
    each four have one from each quarter.
    """
    depth = max(count - 1, 0).bit_length()
    # The numbers are leaves of a binary tree, which has a coin at each node. A number's rank is its
    # path from the root, flipped by the coins and with the first turn as the lowest bit.
    leaf = (np.arange(count, dtype=np.int64) << depth) // max(count, 1)
    coins = random_integers(key, 1 << depth) & 1
    rank = np.zeros(count, np.int64)
    for level in range(depth):
        node = (1 << level) + (leaf >> (depth - level))
        rank |= ((leaf >> (depth - level - 1) & 1) ^ coins[node]) << level
    return np.argsort(rank)
