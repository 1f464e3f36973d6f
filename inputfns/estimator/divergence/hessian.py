"""Finds the top eigenvalue of the loss's Hessian, without ever forming the Hessian.

Plain gradient descent is stable only at learning rates below 2 / that eigenvalue, which is what
`diagnose` reports. The Lanczos method finds it from products of the Hessian with vectors. A vector
here is all the trained variables, flattened and joined into one float64 array.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from inputfns.tensors.graph_utils import PYTHON_OPS, ancestors

_MAX_ITERATIONS = 60
# The error allowed in the eigenvalue, as a share of the largest eigenvalue in size.
_TOLERANCE = 1e-5
# The most that a finite difference moves a weight, as a share of the weights' mean size. A mean
# size below 0.1 counts as 0.1.
_DIFFERENCE_STEP = 1e-2
# Where a gradient holds one of these ops, TensorFlow gives a wrong second derivative and no error.
_OPAQUE = (*PYTHON_OPS, "StopGradient")


class Hessian:
    """Hessian-vector products: exact, or by differences if an op has no second derivative.

    Attributes:
        variables: Those of the given variables in which the loss has a gradient.
        is_exact: Whether the products come from second derivatives.
    """

    def __init__(self, loss: tf.Tensor, variables: Sequence[tf.Variable]) -> None:
        try:
            found = zip(variables, tf.gradients(loss, variables) if variables else [], strict=True)
            pairs = [(variable, each) for variable, each in found if each is not None]
        except LookupError:  # An op has no gradient, so train_op does not descend this loss.
            pairs = []
        self.variables = [variable for variable, _ in pairs]
        self._gradients = [_dense(each, variable) for variable, each in pairs]
        # A placeholder for each variable. They take the vector to multiply by, or else the weights
        # that `_assign` writes to the variables.
        self._inputs = [
            tf.compat.v1.placeholder(each.dtype.base_dtype, each.shape) for each in self.variables
        ]
        self._assign = [v.assign(x).op for v, x in zip(self.variables, self._inputs, strict=True)]
        # None means that the products must be taken by differences.
        self._products = self._exact_products(loss) if pairs else []
        self.is_exact = self._products is not None

    def _exact_products(self, loss: tf.Tensor) -> list[tf.Tensor] | None:
        """Return the Hessian times `_inputs`, a tensor for each variable, or None if it is unknown.

        The product is the gradient of the gradients, weighted by the vector.
        """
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
        """Return the largest eigenvalue at the session's weights, which stay as they are.

        `batch` is fed to every product, so that all belong to one Hessian. Without second
        derivatives, the product with v is (gradient(w + h v) - gradient(w - h v)) / 2h. That moves
        the weights w, which are put back afterwards.
        """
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
        """Cut a flat vector into the variables' shapes, and return the parts by placeholder."""
        ends = np.cumsum([each.shape.num_elements() for each in self._inputs])
        parts = zip(self._inputs, np.split(vector, ends[:-1]), strict=True)
        return {placeholder: part.reshape(placeholder.shape) for placeholder, part in parts}


def _dense(gradient: tf.Tensor | tf.IndexedSlices | None, variable: tf.Variable) -> tf.Tensor:
    """Return the gradient as a tensor of the variable's shape. None becomes zeros."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, variable.shape[0])
    return tf.zeros(variable.shape, variable.dtype.base_dtype) if gradient is None else gradient


def _flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(each).astype(np.float64) for each in arrays])


def _lanczos(multiply: Callable[[np.ndarray], np.ndarray], size: int) -> float:
    """Return the top eigenvalue of the symmetric matrix that `multiply` applies to a vector.

    `size` is the length of such a vector. The result is 0.0 if no eigenvalue is clearly positive,
    and NaN if a product is not finite.

    Each product adds a row to a small tridiagonal matrix, whose extreme eigenvalues soon approach
    those of the large one. For the eigenvalues -10 and 3 this gives 3, where the power method would
    be drawn to -10.
    """
    vector = np.random.default_rng(0).standard_normal(size)
    vector, previous = vector / np.linalg.norm(vector), np.zeros(size)
    diagonal: list[float] = []
    off_diagonal = [0.0]
    for _ in range(min(size, _MAX_ITERATIONS)):
        product = multiply(vector)
        if not np.isfinite(product).all():
            return math.nan
        diagonal.append(float(product @ vector))
        # `eigh` reads only the lower triangle, and returns the eigenvalues in rising order.
        values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(off_diagonal[1:], -1))
        residual = product - diagonal[-1] * vector - off_diagonal[-1] * previous
        off_diagonal.append(float(np.linalg.norm(residual)))
        noise = _TOLERANCE * np.abs(values).max()
        if off_diagonal[-1] * abs(vectors[-1, -1]) <= noise:  # This bounds the top value's error.
            break
        vector, previous = residual / off_diagonal[-1], vector
    return float(values[-1]) if values[-1] > noise else 0.0
