"""A hash table of int64 ids, by open addressing. A slot holds an id and its position, or -1."""

from __future__ import annotations

import numpy as np

from inputfns.wals.kernels.jit import inlined, kernel
from inputfns.wals.kernels.simd import AHEAD, ONE, at, pointer, prefetch

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def slots_of(ids: np.ndarray) -> np.ndarray:
    """Return the table of the ids, [a power of two, 2]. A repeated one takes one slot."""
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


@inlined
def _fetch_ahead(slots: np.ndarray, ids: np.ndarray, place: int) -> None:
    coming = ids[min(place + AHEAD, len(ids) - 1)]
    prefetch(at(pointer(slots), 2 * _home(coming, len(slots) - 1)), ONE)


@kernel
def _insert(ids: np.ndarray, slots: np.ndarray) -> None:
    mask = len(slots) - 1
    for position in range(len(ids)):
        _fetch_ahead(slots, ids, position)
        slot = _home(ids[position], mask)
        while slots[slot, 1] >= 0 and slots[slot, 0] != ids[position]:
            slot = slot + 1 & mask
        slots[slot, 0], slots[slot, 1] = ids[position], position


@kernel
def _find(ids: np.ndarray, slots: np.ndarray, positions: np.ndarray) -> None:
    mask = len(slots) - 1
    for e in range(len(ids)):
        _fetch_ahead(slots, ids, e)
        slot = _home(ids[e], mask)
        while slots[slot, 0] != ids[e] and slots[slot, 1] >= 0:
            slot = slot + 1 & mask
        positions[e] = slots[slot, 1]
