"""Hashes, compares and orders strings as Arrow holds them: bytes, and the offset of each string."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.wals.kernels.jit import inlined, kernel
from inputfns.wals.kernels.lookup import positions_in, slots_of
from inputfns.wals.kernels.simd import ONE, Pointer, at, pointer, prefetch

_PRIME = np.uint64(0x9E3779B97F4A7C15)
_KINDS = (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())


class _Texts(NamedTuple):
    offsets: np.ndarray
    data: np.ndarray


def is_text(kind: pa.DataType) -> bool:
    return kind in _KINDS


def _texts(array: pa.Array) -> _Texts:
    (_, offsets, data), is_wide = array.buffers(), array.type in _KINDS[2:]
    own = np.frombuffer(offsets, np.int64 if is_wide else np.int32, array.offset + len(array) + 1)
    texts = _Texts(
        own[array.offset :].astype(np.int64, copy=False), np.frombuffer(data or b"", np.uint8)
    )
    for each in texts:  # One type, so one compilation.
        each.flags.writeable = False
    return texts


class TextIndex:
    """A hash table of distinct strings."""

    def __init__(self, array: pa.Array) -> None:
        self._texts, self._seed = _texts(array), 0
        while True:
            self._slots = slots_of(_hashes(self._texts, self._seed))
            if np.count_nonzero(self._slots[:, 1] >= 0) == len(array):
                return
            self._seed += 1  # Two of them have one hash.

    def positions(self, array: pa.Array) -> np.ndarray:
        """Return the int32 position of each string, or -1. There are no nulls."""
        texts = _texts(array)
        found = positions_in(self._slots, _hashes(texts, self._seed))
        _confirm(texts, self._texts, found)
        return found


def distinct(array: pa.Array) -> pa.Array:
    """Return each string once, in any order."""
    hashes = _hashes(texts := _texts(array), 0)
    found = positions_in(slots_of(hashes), hashes)
    is_kept = found == np.arange(len(found))
    found[is_kept] = -1
    _confirm(texts, texts, found)
    return array.unique() if (found[~is_kept] < 0).any() else array.filter(pa.array(is_kept))


def sort_order(array: pa.Array) -> np.ndarray:
    """Sort by the first eight bytes that differ, which are numbers, and only ties by the rest."""
    keys = _leading_bytes(_texts(array))
    order = np.argsort(keys)
    is_repeat = np.diff(keys[order]) == 0
    ties = np.flatnonzero(np.r_[is_repeat, False] | np.r_[False, is_repeat])
    order[ties] = order[ties][pc.sort_indices(array.take(order[ties])).to_numpy()]
    return order


@inlined
def _word(data: Pointer, start: int, stop: int) -> np.uint64:
    """Return eight bytes as a number that orders as they do. Those from `stop` on count as 0."""
    word = np.uint64(0)
    if start + 8 <= stop:  # The compiler makes this one load.
        for place in range(8):
            word |= np.uint64(data[start + place]) << np.uint64(56 - 8 * place)
    else:
        for place in range(stop - start):
            word |= np.uint64(data[start + place]) << np.uint64(56 - 8 * place)
    return word


@kernel
def _hashes(texts: _Texts, seed: int) -> np.ndarray:
    hashes = np.empty(len(texts.offsets) - 1, np.int64)
    data = pointer(texts.data)
    for i in range(len(hashes)):
        start, stop = texts.offsets[i], texts.offsets[i + 1]
        mixed = np.uint64(seed << 32 | stop - start) * _PRIME
        for first in range(start, stop, 8):
            word = _word(data, first, stop)
            mixed = (mixed ^ word) * _PRIME
            mixed ^= mixed >> np.uint64(29)
        hashes[i] = mixed
    return hashes


@kernel
def _confirm(asked: _Texts, known: _Texts, found: np.ndarray) -> None:
    """Set to -1 each position at which another string stands."""
    own, theirs, hits = pointer(asked.data), pointer(known.data), np.flatnonzero(found >= 0)
    for turn, i in enumerate(hits):
        prefetch(at(pointer(known.offsets), found[hits[min(turn + 32, len(hits) - 1)]]), ONE)
        coming = known.offsets[found[hits[min(turn + 16, len(hits) - 1)]]]
        prefetch(at(theirs, coming), ONE)
        prefetch(at(theirs, coming + 24), ONE)
        start, other = asked.offsets[i], known.offsets[found[i]]
        size = asked.offsets[i + 1] - start
        differs = size != known.offsets[found[i] + 1] - other
        for skip in range(0, 0 if differs else size, 8):
            differs |= _word(own, start + skip, start + size) != _word(
                theirs, other + skip, other + size
            )
        if differs:
            found[i] = -1


@kernel
def _leading_bytes(texts: _Texts) -> np.ndarray:
    offsets, data = texts.offsets, pointer(texts.data)
    keys, shared = np.empty(len(offsets) - 1, np.uint64), offsets[1] - offsets[0]
    for i in range(len(keys)):
        same, most = 0, min(shared, offsets[i + 1] - offsets[i])
        while same < most and data[offsets[i] + same] == data[offsets[0] + same]:
            same += 1
        shared = same
    for i in range(len(keys)):
        keys[i] = _word(data, offsets[i] + shared, offsets[i + 1])
    return keys
