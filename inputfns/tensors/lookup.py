"""A vocabulary's ids from stateless ops, so that any export can hold them.

A served model must give a value the id that it had in training, where NumPy and Arrow look it up.
So the hash for unknown values repeats `pipeline/columns/hashing.py` bit for bit. It works in int64,
whose products and sums wrap round to the same bits as those of uint64.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import tensorflow as tf

from inputfns.errors import ArgumentTypeError
from inputfns.pipeline.columns.hashing import SCRAMBLE
from inputfns.pipeline.order.permutations import random_integers
from inputfns.tensors.bridge import no_autograph
from inputfns.tensors.tables import KeyFinder


class TensorLookup:
    """Maps a dense, ragged or sparse tensor of text or integers to ids of the same shape."""

    def __init__(self, keys: pa.Array, ids: np.ndarray, hash_buckets: int) -> None:
        """`ids` has the id of the null, and then that of each of the vocabulary's `keys`.

        `hash_buckets` is the number of ids that unknown values share. With 0 they get the null's.
        """
        self._null_id, self._hash_buckets, self._is_empty = int(ids[0]), hash_buckets, not len(keys)
        self._finder = KeyFinder(keys.to_numpy(zero_copy_only=False), ids[1:])

    @no_autograph
    def __call__(self, tensor: tf.Tensor) -> tf.Tensor:
        if isinstance(tensor, (tf.RaggedTensor, tf.SparseTensor)):
            return tensor.with_values(self(tensor.values))
        tensor = tf.convert_to_tensor(tensor)
        is_text, flat = self._finder.is_text, tensor
        if not self._is_empty and not (
            tensor.dtype == tf.string if is_text else tensor.dtype.is_integer
        ):
            what, dtype = ("text", "string") if is_text else ("integers", "int64")
            raise ArgumentTypeError(
                f"the vocabulary holds {what}, but the tensor is {tensor.dtype.name}.",
                f"Give a tensor of dtype {dtype!r}.",
            )
        if tensor.shape.rank != 1:
            flat = tf.reshape(tensor, [-1])
        flat = flat if flat.dtype == tf.string else tf.cast(flat, tf.int64)
        ids = self._finder.find(flat, self._unknown(flat))
        if tensor.shape.rank == 1:
            return ids
        return tf.ensure_shape(tf.reshape(ids, tf.shape(tensor)), tensor.shape)

    def _unknown(self, flat: tf.Tensor) -> tf.Tensor:
        """Return the ids that the values get if they are no keys.

        That is the null's id or, with hash buckets, one of the ids that follow it. The hash loses
        its lowest bit, so that it is not negative as an int64.
        """
        if not self._hash_buckets:
            return tf.constant(self._null_id, tf.int64)
        return self._null_id + 1 + _shifted(_hash_values(flat), 1) % self._hash_buckets


def _hash_values(values: tf.Tensor) -> tf.Tensor:
    """Return the bits of `hashing.hash_values`, for a vector, as int64.

    An integer is just scrambled with a fixed salt. A text is cut into words of 8 bytes. Each word
    is scrambled with the number of bytes before it, and the words are summed. Here all texts are
    padded to the longest, so the words beyond a text's own are masked out.
    """
    salt = int(random_integers((0,), 1)[0])
    if values.dtype != tf.string:
        return _scrambled(tf.bitwise.bitwise_xor(tf.cast(values, tf.int64), salt))
    lengths = tf.strings.length(values)
    counts = tf.maximum((lengths + 7) // 8, 1)
    most = tf.maximum(tf.reduce_max(counts), 1)
    words = tf.io.decode_raw(values, tf.int64, fixed_length=8 * most)  # [text, word]
    skipped = _scrambled(tf.bitwise.bitwise_xor(8 * tf.range(tf.cast(most, tf.int64)), salt))
    parts = _scrambled(tf.bitwise.bitwise_xor(words, skipped)) * tf.sequence_mask(
        counts, most, tf.int64
    )
    return _scrambled(tf.reduce_sum(parts, 1) + tf.cast(lengths, tf.int64))


def _scrambled(numbers: tf.Tensor) -> tf.Tensor:
    """Mix each number's bits, by the shifts and factors of `SCRAMBLE`."""
    for shift, factor in SCRAMBLE:
        signed_factor = int(np.uint64(factor).astype(np.int64))
        numbers = tf.bitwise.bitwise_xor(numbers, _shifted(numbers, shift)) * signed_factor
    return numbers


def _shifted(numbers: tf.Tensor, bits: int) -> tf.Tensor:
    """Shift right as if the numbers had no sign."""
    return tf.bitwise.bitwise_and(tf.bitwise.right_shift(numbers, bits), (1 << 64 - bits) - 1)
