"""A vocabulary's ids from stateless ops, so that any export can hold them."""

from __future__ import annotations

import itertools

import numpy as np
import pyarrow as pa
import tensorflow as tf

from inputfns.errors import ArgumentTypeError
from inputfns.tensors.bridge import no_autograph


class TensorLookup:
    """Finds a value among sorted keys by bisection. Text is found by its hash, then compared."""

    def __init__(self, keys: pa.Array) -> None:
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
        self._arrays = [numbers[order], order + 1, *([values[order]] if self._is_text else [])]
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
            return tf.zeros_like(tensor, tf.int64)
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
        result = tf.reshape(tf.gather(ids, found) * tf.cast(is_known, tf.int64), tf.shape(tensor))
        return tf.ensure_shape(result, tensor.shape)
