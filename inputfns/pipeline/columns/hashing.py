"""Hashes whole columns at once, with NumPy.

The parts of a split and the hash buckets of a vocabulary follow from these hashes, so the function
must never change. `tensors/lookup.py` computes the same hash with TensorFlow's ops.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from inputfns.pipeline.columns import ops
from inputfns.pipeline.order.permutations import random_integers

SCRAMBLE = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
"""The shift and the factor of each round. They are SplitMix64's."""

_CACHED_ROWS = 1 << 14  # Texts are hashed so many at a time, to stay in the processor's cache.
# Entry n keeps the first n bytes of a little-endian word.
_BYTE_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def hash_values(values: pa.Array, seed: int = 0) -> np.ndarray:
    """Return a uint64 hash for each value of an int64 or large binary array without nulls.

    Each `seed` gives other hashes.
    """
    salt = random_integers((seed,), 1).view(np.uint64)
    if pa.types.is_integer(values.type):
        return _scramble(ops.numbers_of(values).view(np.uint64) ^ salt)
    hashes = np.empty(len(values), np.uint64)
    for start in range(0, len(values), _CACHED_ROWS):
        part = slice(start, start + _CACHED_ROWS)
        hashes[part] = _hash_texts(values[part], salt)
    return hashes


def _hash_texts(texts: pa.Array, salt: np.ndarray) -> np.ndarray:
    """Return the hash of each text.

    A text is cut into words of 8 bytes. Each word is scrambled with its position, and the sum of
    those is scrambled with the text's length. So "hello world" has the words "hello wo" at position
    0 and "rld", filled up with zeros, at position 8. An empty text has one word of zeros.
    """
    offsets = ops.offsets_of(texts)
    lengths = np.diff(offsets)
    data = np.concatenate([ops.bytes_of(texts), np.zeros(8, np.uint8)])
    # Overlapping words: entry i is the 8 bytes from byte i on. The zeros let the last ones fit.
    word_at: np.ndarray = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    word_counts = np.maximum((lengths + 7) >> 3, 1)
    first_words = np.cumsum(word_counts) - word_counts
    # [word]: how many bytes of its text lie before it.
    positions = 8 * (np.arange(word_counts.sum()) - np.repeat(first_words, word_counts))
    words = word_at[np.repeat(offsets[:-1] - offsets[0], word_counts) + positions]
    # A text's last word reaches into the next text, so those bytes are cleared.
    words &= _BYTE_MASKS[np.minimum(np.repeat(lengths, word_counts) - positions, 8)]
    sums = np.add.reduceat(
        _scramble(words ^ _scramble(positions.view(np.uint64) ^ salt)), first_words
    )
    return _scramble(sums + lengths.view(np.uint64))


def _scramble(numbers: np.ndarray) -> np.ndarray:
    """Mix the bits of each number in place, so that each depends on all. Returns the array."""
    for shift, factor in SCRAMBLE:
        numbers ^= numbers >> np.uint64(shift)
        if factor != 1:
            numbers *= np.uint64(factor)
    return numbers
