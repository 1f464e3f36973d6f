"""Finds the top eigenvalue of the loss's Hessian, without ever forming the Hessian."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from inputfns.estimator.graph_utils import PYTHON_OPS, ancestors

_MOST_PRODUCTS = 60
_TOLERANCE = 1e-5
_NUDGE = 1e-2
# In a gradient, these lose their share of the second derivative without raising.
_OPAQUE = (*PYTHON_OPS, "StopGradient")


class Curvature:
    """Multiplies by the Hessian: exactly, or by differences if an op has no second derivative."""

    def __init__(self, loss: tf.Tensor, variables: Sequence[Any]) -> None:
        try:
            found = zip(variables, tf.gradients(loss, variables) if variables else [], strict=True)
            pairs = [(variable, each) for variable, each in found if each is not None]
        except LookupError:  # An op has no gradient, so train_op does not descend this loss.
            pairs = []
        self.variables = [variable for variable, _ in pairs]
        self._gradients = [_dense(each, variable) for variable, each in pairs]
        self._given = [
            tf.compat.v1.placeholder(each.dtype.base_dtype, each.shape) for each in self.variables
        ]
        self._assign = [v.assign(x).op for v, x in zip(self.variables, self._given, strict=True)]
        self._products = self._exact_products(loss) if pairs else []
        self.is_exact = self._products is not None

    def _exact_products(self, loss: tf.Tensor) -> list[tf.Tensor] | None:
        backward = ancestors(each.op for each in self._gradients) - ancestors([loss.op])
        if any(op.type in _OPAQUE for op in backward):
            return None
        try:
            products = tf.gradients(self._gradients, self.variables, self._given)
        except LookupError:
            return None
        return list(map(_dense, products, self.variables))

    def top(self, session: Any, batch: dict[Any, Any]) -> float:
        """Return the largest eigenvalue at the session's weights, which stay as they are."""
        weights = _flat(session.run(self.variables))
        if self._products is not None:
            return _lanczos(
                lambda vector: _flat(session.run(self._products, batch | self._fed(vector))),
                len(weights),
            )

        def gradient_at(point: np.ndarray) -> np.ndarray:
            session.run(self._assign, self._fed(point))
            return _flat(session.run(self._gradients, batch))

        def difference(vector: np.ndarray) -> np.ndarray:
            h = _NUDGE * max(float(np.abs(weights).mean()), 0.1) / np.abs(vector).max()
            return (gradient_at(weights + h * vector) - gradient_at(weights - h * vector)) / (2 * h)

        top = _lanczos(difference, len(weights))
        session.run(self._assign, self._fed(weights))
        return top

    def _fed(self, vector: np.ndarray) -> dict[tf.Tensor, np.ndarray]:
        ends = np.cumsum([each.shape.num_elements() for each in self._given])
        parts = zip(self._given, np.split(vector, ends[:-1]), strict=True)
        return {given: part.reshape(given.shape) for given, part in parts}


def _dense(gradient: Any, variable: Any) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, variable.shape[0])
    return tf.zeros(variable.shape, variable.dtype.base_dtype) if gradient is None else gradient


def _flat(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.ravel(each).astype(np.float64) for each in arrays])


def _lanczos(multiply: Callable[[np.ndarray], np.ndarray], size: int) -> float:
    """Unlike the power method, this is not drawn to a large negative eigenvalue."""
    vector = np.random.default_rng(0).standard_normal(size)
    vector, previous = vector / np.linalg.norm(vector), np.zeros(size)
    diagonal: list[float] = []
    below = [0.0]
    for _ in range(min(size, _MOST_PRODUCTS)):
        product = multiply(vector)
        if not np.isfinite(product).all():
            return math.nan
        diagonal.append(float(product @ vector))
        values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(below[1:], -1))
        rest = product - diagonal[-1] * vector - below[-1] * previous
        below.append(float(np.linalg.norm(rest)))
        noise = _TOLERANCE * np.abs(values).max()
        if below[-1] * abs(vectors[-1, -1]) <= noise:  # This bounds the top value's error.
            break
        vector, previous = rest / below[-1], vector
    return float(values[-1]) if values[-1] > noise else 0.0
