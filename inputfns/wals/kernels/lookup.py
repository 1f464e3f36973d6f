"""A hash table that numbers int64 ids, by open addressing with linear probing.

`slots` is `[slots, 2]`: each holds an id and its position, and the position -1 marks a free slot.
Their number is a power of two, and at most half are in use, so every search ends. `Numbering` uses
this table for all ids that are stored as numbers.
"""

from __future__ import annotations

import numpy as np

from inputfns.wals.kernels.jit import inlined, kernel
from inputfns.wals.kernels.simd import AHEAD, ONE, at, pointer, prefetch

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio: it spreads near keys apart.
_LEAST_SLOTS = 1 << 10


class NumberIndex:
    """Gives each distinct number a position, in the order in which they come."""

    def __init__(self) -> None:
        self._slots, self._count = np.full((_LEAST_SLOTS, 2), -1, np.int64), 0

    def positions(self, ids: np.ndarray) -> np.ndarray:
        """Return the int32 position of each id, or -1."""
        found = np.empty(len(ids), np.int32)
        _find(np.require(ids, np.int64, ["C", "W"]), self._slots, found)
        return found

    def add(self, ids: np.ndarray) -> np.ndarray:
        """Return the int32 position of each id. A new id takes the next position.

        On an empty index, `[70, 30, 70, 50]` gives `[0, 1, 0, 2]`.
        """
        ids, found, done = np.require(ids, np.int64, ["C", "W"]), np.empty(len(ids), np.int32), 0
        while True:
            added, self._count = _add(ids[done:], self._slots, self._count, found[done:])
            if (done := done + added) == len(ids):
                return found
            known = self.array()  # The table is too full, so it is made again at twice the size.
            self._slots = np.full((2 * len(self._slots), 2), -1, np.int64)
            _add(known, self._slots, 0, np.empty(len(known), np.int32))

    def array(self) -> np.ndarray:
        """Return the ids, in the order of their positions."""
        ids, filled = np.empty(self._count, np.int64), self._slots[self._slots[:, 1] >= 0]
        ids[filled[:, 1]] = filled[:, 0]
        return ids


@inlined
def _home(key: int, mask: int) -> int:
    """Return the first slot to try for a key. `mask` is the number of slots minus 1."""
    mixed = np.uint64(key) * _GOLDEN
    mixed = (mixed ^ mixed >> np.uint64(32)) * _GOLDEN
    return np.int64(mixed >> np.uint64(32)) & mask  # type: ignore[return-value]


@inlined
def _slot_of(ids: np.ndarray, place: int, slots: np.ndarray) -> int:
    """Return the slot that holds `ids[place]`, or else the free one where it belongs.

    It also prefetches the slot of a later id, since slots are scattered in memory.
    """
    mask = len(slots) - 1
    prefetch(at(pointer(slots), 2 * _home(ids[min(place + AHEAD, len(ids) - 1)], mask)), ONE)
    slot = _home(ids[place], mask)
    while slots[slot, 0] != ids[place] and slots[slot, 1] >= 0:
        slot = slot + 1 & mask
    return slot


@kernel
def _add(ids: np.ndarray, slots: np.ndarray, count: int, found: np.ndarray) -> tuple[int, int]:
    """Add ids and write their positions to `found`, until the ids end or half the slots are used.

    `count` is the number of ids in the table. Returns how many of `ids` it took, and the new count.
    """
    for i in range(len(ids)):
        slot = _slot_of(ids, i, slots)
        if slots[slot, 1] < 0:
            if 2 * count >= len(slots):
                return i, count
            slots[slot, 0], slots[slot, 1] = ids[i], count
            count += 1
        found[i] = slots[slot, 1]
    return len(ids), count


@kernel
def _find(ids: np.ndarray, slots: np.ndarray, found: np.ndarray) -> None:
    for i in range(len(ids)):
        found[i] = slots[_slot_of(ids, i, slots), 1]
