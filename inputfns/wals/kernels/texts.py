"""Hashes, compares and orders strings as Arrow holds them: bytes, and the offset of each string.

Text ids are thus numbered and sorted without becoming Python objects. `TextIndex` is a hash table
with linear probing. Its `slots` are int32 `[slots, 2]`, each a string's hash of 31 bits and its
position, which is -1 in a free slot. The strings themselves lie back to back, in the order of their
positions. `Numbering` uses both the table and `sort_order`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.wals.kernels.jit import inlined, kernel
from inputfns.wals.kernels.simd import AHEAD, ONE, Pointer, at, pointer, prefetch

_PRIME = np.uint64(0x9E3779B97F4A7C15)
_DIGITS = 16  # The most bytes that a sort key stands for.
_LEAST_LOAD, _MOST_LOAD = 0.4, 0.7  # The share of slots in use: of a new table, and of a full one.
# The last two are the first two with int64 offsets, in the same order.
_KINDS = (pa.string(), pa.binary(), pa.large_string(), pa.large_binary())


class _Texts(NamedTuple):
    """Strings back to back: string i is `data[offsets[i]:offsets[i + 1]]`."""

    offsets: np.ndarray
    data: np.ndarray


def is_text(kind: pa.DataType) -> bool:
    return kind in _KINDS


def _texts(array: pa.Array) -> _Texts:
    """Return an array's bytes and offsets, read-only. Only int32 offsets are copied, to int64."""
    array = array if len(array) else pa.array([], array.type)  # Its buffers may be missing.
    (_, offsets, data), is_wide = array.buffers(), array.type in _KINDS[2:]
    all_offsets = np.frombuffer(
        offsets, np.int64 if is_wide else np.int32, array.offset + len(array) + 1
    )
    texts = _Texts(
        all_offsets[array.offset :].astype(np.int64, copy=False),
        np.frombuffer(data or b"", np.uint8),
    )
    for each in texts:  # Numba would compile the kernels again for writable arrays.
        each.flags.writeable = False
    return texts


class TextIndex:
    """A hash table of distinct strings. A slot holds a hash and a position, or -1.

    It starts with the strings of `array`, which must be distinct. `_texts` holds the `_count` known
    strings, and may have room for more.
    """

    def __init__(self, array: pa.Array) -> None:
        self._kind, self._count, self._texts = array.type, len(array), _texts(array)
        positions = np.arange(len(array), dtype=np.int32)
        self._slots = _slots_of(np.stack([_hashes(self._texts), positions], 1), len(array))

    def positions(self, array: pa.Array) -> np.ndarray:
        """Return the int32 position of each string, or -1. There are no nulls."""
        return _find(texts := _texts(array), _hashes(texts), self._texts, self._slots)

    def add(self, array: pa.Array) -> np.ndarray:
        """Return the int32 position of each string. A new string takes the next position."""
        hashes = _hashes(texts := _texts(array))
        found = _find(texts, hashes, self._texts, self._slots)
        if len(new := np.flatnonzero(found < 0)):
            self._reserve(len(new), int(np.diff(texts.offsets)[new].sum()))
            self._count = _append(texts, hashes, new, self._texts, self._slots, self._count, found)
        return found

    def array(self) -> pa.Array:
        """Return the strings, in the order of their positions."""
        wide = _KINDS[2 + _KINDS.index(self._kind) % 2]
        array = pa.Array.from_buffers(wide, self._count, [None, *map(pa.py_buffer, self._texts)])
        return array.cast(self._kind) if self._texts.offsets[self._count] < 2**31 else array

    def _reserve(self, count: int, size: int) -> None:
        """Make room for `count` more strings, of `size` bytes in all."""
        offsets, data = self._texts
        self._texts = _Texts(
            _grown(offsets, self._count + 1, count), _grown(data, offsets[self._count], size)
        )
        if self._count + count > _MOST_LOAD * len(self._slots):
            self._slots = _slots_of(self._slots, self._count + count)


def _grown(array: np.ndarray, used: int, more: int) -> np.ndarray:
    """Return an array of our own, with the `used` items of this one and room for `more`.

    It is the same array if that will do. The unused part of a new one takes no memory until it is
    written.
    """
    if array.flags.owndata and used + more <= len(array):
        return array
    grown = np.empty(2 * (used + more), array.dtype)
    grown[:used] = array[:used]
    grown.flags.writeable = False  # As in `_texts`. Only `_append` writes, through a pointer.
    return grown


def _slots_of(items: np.ndarray, count: int) -> np.ndarray:
    """Return a table with room for `count` strings, filled with the slots in `items`.

    Those belong to distinct strings, so no string needs to be compared.
    """
    slots = np.full((int(count / _LEAST_LOAD) + 1, 2), -1, np.int32)
    _place(items, slots)
    return slots


def sort_order(array: pa.Array) -> np.ndarray:
    """Return the indices that put the strings in ascending order, as `argsort` does.

    Sorting numbers is faster than sorting strings. So each string gets a key that stands for its
    beginning, and only the strings whose keys tie are compared whole.
    """
    bits = len(array).bit_length()  # So many low bits of a key hold its string's index.
    keys = _sort_keys(_texts(array), bits)
    keys.sort()
    order = (keys & np.uint64((1 << bits) - 1)).view(np.int64)
    keys >>= np.uint64(bits)
    is_repeat = keys[1:] == keys[:-1]
    ties = np.flatnonzero(np.r_[is_repeat, False] | np.r_[False, is_repeat])
    # The groups of ties are in order already, so one sort of them all keeps each where it is.
    order[ties] = order[ties][pc.sort_indices(array.take(order[ties])).to_numpy()]
    return order


@inlined
def _word(data: Pointer, start: int, stop: int) -> np.uint64:
    """Return eight bytes as a number. Those from `stop` on count as 0."""
    word = np.uint64(0)
    if start + 8 <= stop:  # The compiler makes this one load.
        for byte in range(8):
            word |= np.uint64(data[start + byte]) << np.uint64(56 - 8 * byte)
    else:
        for byte in range(stop - start):
            word |= np.uint64(data[start + byte]) << np.uint64(56 - 8 * byte)
    return word


@kernel
def _hashes(texts: _Texts) -> np.ndarray:
    """Return a hash of 31 bits for each string."""
    hashes = np.empty(len(texts.offsets) - 1, np.int32)
    data = pointer(texts.data)
    for i in range(len(hashes)):
        start, stop = texts.offsets[i], texts.offsets[i + 1]
        mixed = np.uint64(stop - start) * _PRIME
        for first in range(start, stop, 8):
            mixed = (mixed ^ _word(data, first, stop)) * _PRIME
            mixed ^= mixed >> np.uint64(29)
        hashes[i] = mixed * _PRIME >> np.uint64(33)
    return hashes


@inlined
def _home(hashed: int, size: int) -> int:
    """Return the first of `size` slots to try. Homes keep their order in a larger table."""
    return hashed * size >> 31


@inlined
def _fetch(slots: np.ndarray, hashed: int) -> None:
    prefetch(at(pointer(slots), 2 * _home(hashed, len(slots))), ONE)


@inlined
def _next(slot: int, size: int) -> int:
    return slot + 1 if slot + 1 < size else 0


@inlined
def _equals(text: Pointer, size: int, offsets: Pointer, data: Pointer, position: int) -> bool:
    """Return whether the `size` bytes at `text` are the known string at `position`."""
    other = at(data, offsets[position])
    differs = size != offsets[position + 1] - offsets[position]
    for skip in range(0, 0 if differs else size, 8):
        differs |= _word(text, skip, size) != _word(other, skip, size)
    return not differs


@kernel
def _place(items: np.ndarray, slots: np.ndarray) -> None:
    """Copy each of `items` that is in use to the first free slot from its home on."""
    for i in range(len(items)):
        _fetch(slots, max(items[min(i + AHEAD, len(items) - 1), 0], 0))
        if items[i, 1] >= 0:
            slot = _home(items[i, 0], len(slots))
            while slots[slot, 1] >= 0:
                slot = _next(slot, len(slots))
            slots[slot, 0], slots[slot, 1] = items[i, 0], items[i, 1]


@inlined
def _slot_of(asked: _Texts, i: int, hashed: int, known: _Texts, slots: np.ndarray) -> int:
    """Return the slot of asked string i, whose hash is `hashed`, or the free one it would take."""
    text, size = at(pointer(asked.data), asked.offsets[i]), asked.offsets[i + 1] - asked.offsets[i]
    offsets, data, slot = pointer(known.offsets), pointer(known.data), _home(hashed, len(slots))
    while slots[slot, 1] >= 0:
        if slots[slot, 0] == hashed and _equals(text, size, offsets, data, slots[slot, 1]):
            break
        slot = _next(slot, len(slots))
    return slot


@kernel
def _find(asked: _Texts, hashes: np.ndarray, known: _Texts, slots: np.ndarray) -> np.ndarray:
    """Return the position of each asked string among the known ones, or -1.

    `hashes` are those of the asked strings, and `slots` is the table of the known ones. A first
    loop goes by the hashes alone. A second compares the strings, and can prefetch them because it
    knows which are coming. Where two strings only share a hash, it searches again.
    """
    found = np.empty(len(hashes), np.int32)
    for i in range(len(hashes)):
        _fetch(slots, hashes[min(i + AHEAD, len(hashes) - 1)])
        slot = _home(hashes[i], len(slots))
        while slots[slot, 1] >= 0 and slots[slot, 0] != hashes[i]:
            slot = _next(slot, len(slots))
        found[i] = slots[slot, 1]
    offsets, data, hits = pointer(known.offsets), pointer(known.data), np.flatnonzero(found >= 0)
    for turn in range(len(hits)):
        # A known string's offset is fetched first. Its bytes follow once that has had time to come.
        prefetch(at(offsets, found[hits[min(turn + AHEAD, len(hits) - 1)]]), ONE)
        coming = offsets[found[hits[min(turn + AHEAD // 2, len(hits) - 1)]]]
        prefetch(at(data, coming), ONE)
        prefetch(at(data, coming + 24), ONE)  # The string may run on into the next cache line.
        i = hits[turn]
        start, stop = asked.offsets[i], asked.offsets[i + 1]
        if not _equals(at(pointer(asked.data), start), stop - start, offsets, data, found[i]):
            found[i] = slots[_slot_of(asked, i, hashes[i], known, slots), 1]
    return found


@kernel
def _append(
    asked: _Texts,
    hashes: np.ndarray,
    new: np.ndarray,
    known: _Texts,
    slots: np.ndarray,
    count: int,
    found: np.ndarray,
) -> int:
    """Add the asked strings at the indices `new`, which may repeat, to the `count` known.

    Their positions are written into `found`, and the new count is returned. `known` and `slots`
    must already have room for them.
    """
    offsets, data, source = pointer(known.offsets), pointer(known.data), pointer(asked.data)
    for turn, i in enumerate(new):
        _fetch(slots, hashes[new[min(turn + AHEAD, len(new) - 1)]])
        slot = _slot_of(asked, i, hashes[i], known, slots)
        if slots[slot, 1] < 0:
            start, stop, end = asked.offsets[i], asked.offsets[i + 1], offsets[count]
            for byte in range(stop - start):
                data[end + byte] = source[start + byte]
            slots[slot, 0], slots[slot, 1], offsets[count + 1] = (
                hashes[i],
                count,
                end + stop - start,
            )
            count += 1
        found[i] = slots[slot, 1]
    return count


@kernel
def _sort_keys(texts: _Texts, bits: int) -> np.ndarray:
    """Return numbers that order as the strings' beginnings do, with the index in the low `bits`.

    What all strings begin with is left out. The bytes after it are digits in the least base that
    tells them apart, so that a key holds as many as it can.

    For "id-a", "id-b" and "id-ba", the shared "id-" is dropped. Then a is 1, b is 2 and the end is
    0, so the keys begin 100, 200 and 210 in base 3.
    """
    offsets, data = texts.offsets, pointer(texts.data)
    keys, shared = np.empty(len(offsets) - 1, np.uint64), offsets[1] - offsets[0]
    for i in range(len(keys)):
        same, most = 0, min(shared, offsets[i + 1] - offsets[i])
        while same < most and data[offsets[i] + same] == data[offsets[0] + same]:
            same += 1
        shared = same
    digit = np.zeros(256, np.uint64)  # Zero stands for the end of a string.
    for i in range(len(keys)):
        for offset in range(
            offsets[i] + shared, min(offsets[i] + shared + _DIGITS, offsets[i + 1])
        ):
            digit[data[offset]] = 1
    for byte in range(1, 256):
        digit[byte] += digit[byte - 1]
    base, count = digit[255] + np.uint64(1), _DIGITS
    # `count` becomes the number of digits that fit in a key beside the index.
    while float(base) ** count >= 2.0 ** (64 - bits):
        count -= 1
    for i in range(len(keys)):
        key = np.uint64(0)
        for offset in range(offsets[i] + shared, offsets[i] + shared + count):
            key = key * base + (digit[data[offset]] if offset < offsets[i + 1] else np.uint64(0))
        keys[i] = key << np.uint64(bits) | np.uint64(i)
    return keys
