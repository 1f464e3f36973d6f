"""A vocabulary's ids from stateless ops, so that any export can hold them."""

from __future__ import annotations

import itertools

import numpy as np
import pyarrow as pa
import tensorflow as tf

from inputfns.errors import ArgumentTypeError
from inputfns.pipeline.columns.hashing import SCRAMBLE
from inputfns.pipeline.order.permutations import random_integers
from inputfns.tensors.bridge import no_autograph


class TensorLookup:
    """Finds a value among sorted keys by bisection. Text is found by its hash, then compared."""

    def __init__(self, keys: pa.Array, ids: np.ndarray, hash_buckets: int) -> None:
        """`ids` has the id of the null, and then that of each key."""
        self._null_id, self._hash_buckets = int(ids[0]), hash_buckets
        values = keys.to_numpy(zero_copy_only=False)
        self._is_text, self._seed, numbers = values.dtype == object, 0, values
        if self._is_text:
            # A graph of its own runs the same way inside a user's graph as outside.
            with tf.Graph().as_default(), tf.compat.v1.Session() as session:
                texts = tf.compat.v1.placeholder(tf.string, [None])
                for self._seed in itertools.count():
                    numbers = session.run(self._hashes(texts), {texts: values})
                    if len(np.unique(numbers)) == len(numbers):
                        break
        order = np.argsort(numbers)
        self._arrays = [numbers[order], ids[order + 1], *([values[order]] if self._is_text else [])]
        self._eager: list[tf.Tensor] = []

    def _hashes(self, texts: tf.Tensor) -> tf.Tensor:
        return tf.strings.to_hash_bucket_strong(texts, 2**63 - 1, [self._seed, 0])

    def _constants(self) -> list[tf.Tensor]:
        if not tf.executing_eagerly():
            return [tf.constant(array) for array in self._arrays]
        self._eager = self._eager or [tf.constant(array) for array in self._arrays]
        return self._eager

    @no_autograph
    def __call__(self, tensor: tf.Tensor) -> tf.Tensor:
        if isinstance(tensor, (tf.RaggedTensor, tf.SparseTensor)):
            return tensor.with_values(self(tensor.values))
        tensor = tf.convert_to_tensor(tensor)
        if not len(self._arrays[0]):
            return self._in_shape_of(tensor, self._unknown(tf.reshape(tensor, [-1])))
        if not (tensor.dtype == tf.string if self._is_text else tensor.dtype.is_integer):
            what, dtype = ("text", "string") if self._is_text else ("integers", "int64")
            raise ArgumentTypeError(
                f"the vocabulary holds {what}, but the tensor is {tensor.dtype.name}.",
                f"Give a tensor of dtype {dtype!r}.",
            )
        flat = tf.reshape(tensor, [-1])
        flat = flat if self._is_text else tf.cast(flat, tf.int64)
        numbers, ids, *texts = self._constants()
        found = tf.searchsorted(numbers, self._hashes(flat) if self._is_text else flat)
        found = tf.minimum(found, len(self._arrays[0]) - 1)
        is_known = tf.equal(tf.gather(texts[0] if texts else numbers, found), flat)
        return self._in_shape_of(
            tensor, tf.where(is_known, tf.gather(ids, found), self._unknown(flat))
        )

    def _in_shape_of(self, tensor: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.reshape(ids, tf.shape(tensor)), tensor.shape)

    def _unknown(self, flat: tf.Tensor) -> tf.Tensor:
        if not self._hash_buckets:
            return tf.zeros_like(flat, tf.int64) + self._null_id
        return self._null_id + 1 + _shifted(_hash_values(flat), 1) % self._hash_buckets


def _hash_values(values: tf.Tensor) -> tf.Tensor:
    """Return the bits of `hashing.hash_values`, for a vector, as int64."""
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
    for shift, factor in SCRAMBLE:
        signed_factor = int(np.uint64(factor).astype(np.int64))
        numbers = tf.bitwise.bitwise_xor(numbers, _shifted(numbers, shift)) * signed_factor
    return numbers


def _shifted(numbers: tf.Tensor, bits: int) -> tf.Tensor:
    """Shift right as if the numbers had no sign."""
    return tf.bitwise.bitwise_and(tf.bitwise.right_shift(numbers, bits), (1 << 64 - bits) - 1)
