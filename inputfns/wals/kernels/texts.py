"""Hashes, compares and orders strings as Arrow holds them: bytes, and the offset of each string."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.wals.kernels.jit import kernel
from inputfns.wals.kernels.lookup import positions_in, slots_of

_PRIME = np.uint64(0x9E3779B97F4A7C15)
_KINDS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


class _Texts(NamedTuple):
    offsets: np.ndarray
    data: np.ndarray


def is_text(kind: pa.DataType) -> bool:
    return kind in _KINDS


def _texts(array: pa.Array) -> _Texts:
    _, offsets, data = (wide := array.cast(pa.large_binary())).buffers()
    own = np.frombuffer(offsets, np.int64)[wide.offset : wide.offset + len(wide) + 1]
    texts = _Texts(own, np.frombuffer(data or b"", np.uint8))
    for each in texts:  # One type, so one compilation.
        each.flags.writeable = False
    return texts


class TextIndex:
    """A hash table of distinct strings."""

    def __init__(self, array: pa.Array) -> None:
        self._texts, self._seed = _texts(array), 0
        while True:
            self._slots = slots_of(hashes := _hashes(self._texts, self._seed))
            if (positions_in(self._slots, hashes) == np.arange(len(hashes))).all():
                return
            self._seed += 1  # Two of them have one hash.

    def positions(self, array: pa.Array) -> np.ndarray:
        """Return the int32 position of each string, or -1. There are no nulls."""
        texts = _texts(array)
        found = positions_in(self._slots, _hashes(texts, self._seed))
        _confirm(texts, self._texts, found)
        return found


def sort_order(array: pa.Array) -> np.ndarray:
    """Sort by the first eight bytes that differ, which are numbers, and only ties by the rest."""
    keys = _leading_bytes(_texts(array))
    order = np.argsort(keys)
    is_repeat = np.diff(keys[order]) == 0
    ties = np.flatnonzero(np.r_[is_repeat, False] | np.r_[False, is_repeat])
    order[ties] = order[ties][pc.sort_indices(array.take(order[ties])).to_numpy()]
    return order


@kernel
def _hashes(texts: _Texts, seed: int) -> np.ndarray:
    hashes = np.empty(len(texts.offsets) - 1, np.int64)
    for i in range(len(hashes)):
        start, stop = texts.offsets[i], texts.offsets[i + 1]
        mixed = np.uint64(seed << 32 | stop - start) * _PRIME
        for first in range(start, stop, 8):
            word = np.uint64(0)
            for byte in texts.data[first : min(first + 8, stop)]:
                word = word << np.uint64(8) | byte
            mixed = (mixed ^ word) * _PRIME
            mixed ^= mixed >> np.uint64(29)
        hashes[i] = mixed
    return hashes


@kernel
def _confirm(asked: _Texts, known: _Texts, found: np.ndarray) -> None:
    """Set to -1 each position at which another string stands."""
    starts, stops = known.offsets[np.maximum(found, 0)], known.offsets[np.maximum(found, 0) + 1]
    for i in range(len(found)):
        own, other = asked.data[asked.offsets[i] : asked.offsets[i + 1]], known.data[starts[i] :]
        differs = len(own) != stops[i] - starts[i]
        for at in range(0 if differs or found[i] < 0 else len(own)):
            differs |= own[at] != other[at]
        if differs:
            found[i] = -1


@kernel
def _leading_bytes(texts: _Texts) -> np.ndarray:
    offsets, data = texts
    keys, shared = np.zeros(len(offsets) - 1, np.uint64), offsets[1] - offsets[0]
    for i in range(len(keys)):
        at, most = 0, min(shared, offsets[i + 1] - offsets[i])
        while at < most and data[offsets[i] + at] == data[offsets[0] + at]:
            at += 1
        shared = at
    for i in range(len(keys)):
        for at in range(offsets[i] + shared, offsets[i] + shared + 8):
            keys[i] = keys[i] << np.uint64(8) | np.uint64(data[at] if at < offsets[i + 1] else 0)
    return keys
