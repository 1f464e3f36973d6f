"""Arrays that a served model carries along, and the one way to find a key among them in a graph.

By default such an array is a constant, so that a user's own export needs nothing tracked or
initialized. A graph holds 2 GiB at most, so our exports ask for variables instead.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

_variables: contextvars.ContextVar[dict[StoredArray, tf.Variable] | None]
_variables = contextvars.ContextVar("variables", default=None)


@contextlib.contextmanager
def arrays_as_variables() -> Iterator[dict[StoredArray, tf.Variable]]:
    """Have the functions that are traced in this block read variables, which it collects."""
    made: dict[StoredArray, tf.Variable] = {}
    token = _variables.set(made)
    try:
        yield made
    finally:
        _variables.reset(token)


class StoredArray:
    """An array that becomes a constant, or within `arrays_as_variables` a variable."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self._eager: tf.Tensor | None = None

    def tensor(self) -> tf.Tensor:
        """Return the array as a tensor. Its variable or eager tensor is made only once."""
        if (variables := _variables.get()) is not None:
            if self not in variables:
                with tf.init_scope():
                    initial = self.array
                    if not tf.executing_eagerly():  # Whoever initializes it feeds the array.
                        initial = tf.compat.v1.placeholder(
                            tf.as_dtype(initial.dtype), initial.shape
                        )
                    variables[self] = tf.Variable(initial, trainable=False)
            # Gather from the value. After a gather from a variable itself, every read copies it.
            return variables[self].value()
        if not tf.executing_eagerly():
            return tf.constant(self.array)
        self._eager = tf.constant(self.array) if self._eager is None else self._eager
        return self._eager


def evaluated(function: Callable[..., object], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Call a function of tensors on arrays, whether or not the program runs eagerly.

    Its results come back as a flat list of arrays.
    """
    if tf.executing_eagerly():
        return [each.numpy() for each in tf.nest.flatten(function(*map(tf.constant, arrays)))]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs = [tf.compat.v1.placeholder(tf.as_dtype(each.dtype), each.shape) for each in arrays]
        return session.run(
            tf.nest.flatten(function(*inputs)), dict(zip(inputs, arrays, strict=True))
        )


class KeyFinder:
    """Finds values among distinct keys by bisection. Text is found by its hash, and then compared.

    Its ops keep no state, so they work in any graph and need no initializer, unless they are built
    within `arrays_as_variables`.
    """

    def __init__(self, keys: np.ndarray, answers: np.ndarray | None = None) -> None:
        """`answers` has a number for each key, by default its position."""
        self.is_text, self._seed, numbers = keys.dtype == object, 0, keys
        self._count = len(keys)
        if self.is_text and len(keys):
            # Try seeds until no two keys have the same hash.
            for self._seed in itertools.count():
                [numbers] = evaluated(self._hashes, [keys])
                if np.diff(np.sort(numbers)).all():
                    break
        # `_numbers` has the keys or their hashes, ascending. `_texts` and `_answers` are in that
        # order.
        order = np.argsort(numbers)
        self._numbers = StoredArray(numbers[order])
        self._texts = StoredArray(keys[order]) if self.is_text else None
        self._answers = StoredArray(order.astype(np.int32) if answers is None else answers[order])

    def _hashes(self, texts: tf.Tensor) -> tf.Tensor:
        return tf.strings.to_hash_bucket_strong(texts, 2**63 - 1, [self._seed, 0])

    def find(self, values: tf.Tensor, otherwise: int | tf.Tensor = -1) -> tf.Tensor:
        """Return the answer for each of a vector's values, or `otherwise` where it is no key."""
        if not self._count:
            return tf.zeros_like(values, self._answers.array.dtype) + otherwise
        numbers = self._numbers.tensor()
        positions = tf.searchsorted(numbers, self._hashes(values) if self.is_text else values)
        # A value above all keys would point past the end. The comparison below rejects it.
        positions = tf.minimum(positions, self._count - 1)
        keys = numbers if self._texts is None else self._texts.tensor()
        is_key = tf.equal(tf.gather(keys, positions), values)
        return tf.where(is_key, tf.gather(self._answers.tensor(), positions), otherwise)
