"""A hash table of int64 ids, by open addressing. A slot holds an id and its position, or -1."""

from __future__ import annotations

import numpy as np

from inputfns.wals.kernels.jit import inlined, kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_GROUP_SIZE = 256


def slots_of(ids: np.ndarray) -> np.ndarray:
    """Return the table of distinct ids, [a power of two, 2]."""
    slots = np.full((2 << (len(ids) * 3 // 4).bit_length(), 2), -1, np.int64)
    _insert(np.require(ids, np.int64, ["C", "W"]), slots)
    return slots


def positions_in(slots: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return the int32 position of each id, or -1."""
    positions = np.empty(len(ids), np.int32)
    _find(np.require(ids, np.int64, ["C", "W"]), slots, positions)
    return positions


@inlined
def _home(key: int, mask: int) -> int:
    mixed = np.uint64(key) * _GOLDEN
    mixed = (mixed ^ mixed >> np.uint64(32)) * _GOLDEN
    return np.int64(mixed >> np.uint64(32)) & mask  # type: ignore[return-value]


@kernel
def _insert(ids: np.ndarray, slots: np.ndarray) -> None:
    mask = len(slots) - 1
    for position in range(len(ids)):
        slot = _home(ids[position], mask)
        while slots[slot, 1] >= 0:
            slot = slot + 1 & mask
        slots[slot, 0], slots[slot, 1] = ids[position], position


@kernel
def _find(ids: np.ndarray, slots: np.ndarray, positions: np.ndarray) -> None:
    mask = len(slots) - 1
    homes, displaced = np.empty(_GROUP_SIZE, np.uint64), np.empty(_GROUP_SIZE, np.int64)
    for start in range(0, len(ids), _GROUP_SIZE):
        part, found, count = ids[start : start + _GROUP_SIZE], positions[start:], 0
        for e in range(len(part)):
            homes[e] = _home(part[e], mask)
        for e in range(len(part)):  # No branch waits on these loads, so they overlap.
            found[e], displaced[count] = slots[homes[e], 1], e
            count += slots[homes[e], 0] != part[e]
        for e in displaced[:count]:
            slot = np.int64(homes[e])
            while slots[slot, 0] != part[e] and slots[slot, 1] >= 0:
                slot = slot + 1 & mask
            found[e] = slots[slot, 1]
