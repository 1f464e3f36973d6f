"""Hashes whole columns at once. Splits and hash buckets follow from it, so it may not change."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from inputfns.pipeline.columns import ops
from inputfns.pipeline.order.permutations import random_integers

SCRAMBLE = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
"""The shift and the factor of each round. They are SplitMix64's."""

_CACHED_ROWS = 1 << 14
_BYTE_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def hash_values(values: pa.Array, seed: int = 0) -> np.ndarray:
    """Return 64 bits for each value of an int64 or large binary array without nulls."""
    salt = random_integers((seed,), 1).view(np.uint64)
    if pa.types.is_integer(values.type):
        return _scramble(ops.numbers_of(values).view(np.uint64) ^ salt)
    hashes = np.empty(len(values), np.uint64)
    for start in range(0, len(values), _CACHED_ROWS):
        part = slice(start, start + _CACHED_ROWS)
        hashes[part] = _hash_texts(values[part], salt)
    return hashes


def _hash_texts(texts: pa.Array, salt: np.ndarray) -> np.ndarray:
    """Cut each text into words of 8 bytes, scramble each with its position, and sum them."""
    offsets = ops.offsets_of(texts)
    lengths = np.diff(offsets)
    data = np.concatenate([ops.bytes_of(texts), np.zeros(8, np.uint8)])
    word_at: np.ndarray = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    counts = np.maximum((lengths + 7) >> 3, 1)
    firsts = np.cumsum(counts) - counts
    skipped = 8 * (np.arange(counts.sum()) - np.repeat(firsts, counts))  # [word]: bytes before it
    words = word_at[np.repeat(offsets[:-1] - offsets[0], counts) + skipped]
    words &= _BYTE_MASKS[np.minimum(np.repeat(lengths, counts) - skipped, 8)]
    sums = np.add.reduceat(_scramble(words ^ _scramble(skipped.view(np.uint64) ^ salt)), firsts)
    return _scramble(sums + lengths.view(np.uint64))


def _scramble(numbers: np.ndarray) -> np.ndarray:
    """Change an array in place so that every bit depends on all."""
    for shift, factor in SCRAMBLE:
        numbers ^= numbers >> np.uint64(shift)
        if factor != 1:
            numbers *= np.uint64(factor)
    return numbers
