"""Finds the top eigenvalue of the loss's Hessian, without ever forming the Hessian."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from inputfns.tensors.graph_utils import PYTHON_OPS, ancestors

_MAX_ITERATIONS = 60
_TOLERANCE = 1e-5
_DIFFERENCE_STEP = 1e-2
# In a gradient, these lose their share of the second derivative without raising.
_OPAQUE = (*PYTHON_OPS, "StopGradient")


class Hessian:
    """Hessian-vector products: exact, or by differences if an op has no second derivative."""

    def __init__(self, loss: tf.Tensor, variables: Sequence[tf.Variable]) -> None:
        try:
            found = zip(variables, tf.gradients(loss, variables) if variables else [], strict=True)
            pairs = [(variable, each) for variable, each in found if each is not None]
        except LookupError:  # An op has no gradient, so train_op does not descend this loss.
            pairs = []
        self.variables = [variable for variable, _ in pairs]
        self._gradients = [_dense(each, variable) for variable, each in pairs]
        self._inputs = [
            tf.compat.v1.placeholder(each.dtype.base_dtype, each.shape) for each in self.variables
        ]
        self._assign = [v.assign(x).op for v, x in zip(self.variables, self._inputs, strict=True)]
        self._products = self._exact_products(loss) if pairs else []
        self.is_exact = self._products is not None

    def _exact_products(self, loss: tf.Tensor) -> list[tf.Tensor] | None:
        backward = ancestors(each.op for each in self._gradients) - ancestors([loss.op])
        if any(op.type in _OPAQUE for op in backward):
            return None
        try:
            products = tf.gradients(self._gradients, self.variables, self._inputs)
        except LookupError:
            return None
        return list(map(_dense, products, self.variables))

    def top_eigenvalue(
        self, session: tf.compat.v1.Session, batch: dict[tf.Tensor, np.ndarray]
    ) -> float:
        """Return the largest eigenvalue at the session's weights, which stay as they are."""
        weights = _flat(session.run(self.variables))
        if self._products is not None:
            return _lanczos(
                lambda vector: _flat(session.run(self._products, batch | self._feed_dict(vector))),
                len(weights),
            )

        def gradient_at(point: np.ndarray) -> np.ndarray:
            session.run(self._assign, self._feed_dict(point))
            return _flat(session.run(self._gradients, batch))

        def difference(vector: np.ndarray) -> np.ndarray:
            h = _DIFFERENCE_STEP * max(float(np.abs(weights).mean()), 0.1) / np.abs(vector).max()
            return (gradient_at(weights + h * vector) - gradient_at(weights - h * vector)) / (2 * h)

        top = _lanczos(difference, len(weights))
        session.run(self._assign, self._feed_dict(weights))
        return top

    def _feed_dict(self, vector: np.ndarray) -> dict[tf.Tensor, np.ndarray]:
        ends = np.cumsum([each.shape.num_elements() for each in self._inputs])
        parts = zip(self._inputs, np.split(vector, ends[:-1]), strict=True)
        return {placeholder: part.reshape(placeholder.shape) for placeholder, part in parts}


def _dense(gradient: tf.Tensor | tf.IndexedSlices | None, variable: tf.Variable) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, variable.shape[0])
    return tf.zeros(variable.shape, variable.dtype.base_dtype) if gradient is None else gradient


def _flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(each).astype(np.float64) for each in arrays])


def _lanczos(multiply: Callable[[np.ndarray], np.ndarray], size: int) -> float:
    """Unlike the power method, this is not drawn to a large negative eigenvalue."""
    vector = np.random.default_rng(0).standard_normal(size)
    vector, previous = vector / np.linalg.norm(vector), np.zeros(size)
    diagonal: list[float] = []
    off_diagonal = [0.0]
    for _ in range(min(size, _MAX_ITERATIONS)):
        product = multiply(vector)
        if not np.isfinite(product).all():
            return math.nan
        diagonal.append(float(product @ vector))
        values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(off_diagonal[1:], -1))
        residual = product - diagonal[-1] * vector - off_diagonal[-1] * previous
        off_diagonal.append(float(np.linalg.norm(residual)))
        noise = _TOLERANCE * np.abs(values).max()
        if off_diagonal[-1] * abs(vectors[-1, -1]) <= noise:  # This bounds the top value's error.
            break
        vector, previous = residual / off_diagonal[-1], vector
    return float(values[-1]) if values[-1] > noise else 0.0
