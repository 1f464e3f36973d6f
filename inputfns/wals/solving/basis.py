"""The coordinates that conjugate gradient works in, where the Gramian G is diagonal.

There, a product with G costs one multiplication for each factor, and a diagonal serves as the
preconditioner. To *turn* factors is to multiply them into this basis, or back out of it.

G's eigenvectors always serve. If all rows have one regularization, they also share `G + shift I`,
where `shift` is that regularization over the unobserved weight. Its Cholesky factor L turns it into
the identity. L is found sooner than the eigenvectors, and a product with a triangle is half the
work.
"""

from __future__ import annotations

import numpy as np

from inputfns.wals.kernels.dense import (
    Panels,
    aligned,
    batch_scratch,
    multiply,
    padded,
    panels_of,
    round_to_halves,
    round_up,
    strided,
)
from inputfns.wals.kernels.least_squares import Turns
from inputfns.wals.kernels.simd import LINE
from inputfns.wals.resources import parallel_map, spans
from inputfns.wals.solving.objective import DENSE_ROWS

_MOST_SKEW = 64  # The mean eigenvalue times the mean of their inverses. Rounding grows with it.
_MOST_SHIFT = 0.25  # The shift's mean share of an eigenvalue. Beyond it, L preconditions poorly.


class Basis:
    """The basis of one sweep, and the products that turn factors into it and back.

    Solved and fixed factors turn differently, so that their products stay the same: solved ones
    become `x @ into`, and fixed ones `v @ back.T`, where `back` is the inverse of `into`.

    A method with `out` writes to it, and it may be `factors`. No row's result depends on another.

    Args:
        gramian: The Gramian of the fixed factors.
        unobserved_weight: The weight that every cell has.
        regularization: The coefficient that every row has, or None if they differ.
    """

    def __init__(
        self, gramian: np.ndarray, unobserved_weight: float, regularization: float | None
    ) -> None:
        # The Gramian in this basis: its eigenvalues, or ones for `G + shift I` turned by L.
        self.diagonal: np.ndarray = np.ones(len(gramian))
        self.is_bounded = False  # Whether no turned fixed factor exceeds 1.
        self.regularization = 0.0  # The part of each row's coefficient that `diagonal` includes.
        if (
            regularization is not None
            and unobserved_weight
            and (found := _cholesky(gramian, regularization / unobserved_weight))
        ):
            (into, back), self.regularization = found, regularization
            self.is_bounded = True
        else:
            values, into = np.linalg.eigh(gramian)
            # Below this an eigenvalue is rounding, and dividing by it would magnify noise.
            self.diagonal, back = np.maximum(values, 1e-7 * values[-1]), into.T
        into, back = into.astype(np.float32), back.astype(np.float32)
        diagonal, shared = padded(self.diagonal[None])[0], np.float32(self.regularization)
        self.turns = Turns(panels_of(into), panels_of(back), diagonal, shared)
        self._fixed_into = panels_of(back.T)
        self._fixed_back = into.T  # It is used once at most.

    def turn_back(self, factors: np.ndarray, out: np.ndarray) -> None:
        """Turn solved factors out of the basis."""
        _multiply(factors, self.turns.back, out)

    def turn_fixed(self, factors: np.ndarray, out: np.ndarray) -> None:
        """Turn fixed factors into the basis."""
        _multiply(factors, self._fixed_into, out)

    def turned_halves(self, factors: np.ndarray) -> np.ndarray:
        """Return the fixed factors, turned and `aligned`, as float16."""
        rows, width = len(factors), round_up(factors.shape[1], LINE)
        memory = aligned(rows, width // 2, make=np.empty).ravel().view(np.float16)
        halves = memory[: rows * width].reshape(rows, width)

        def work(span: slice) -> None:
            part = strided(factors[span])
            turned = aligned(*part.shape, make=np.empty)[: len(part)]
            multiply(part, self._fixed_into, turned, batch_scratch(width))
            round_to_halves(turned, halves[span].view(np.uint16))

        parallel_map(work, spans(len(factors), DENSE_ROWS))
        return halves

    def turn_fixed_back(self, factors: np.ndarray, out: np.ndarray) -> None:
        """Turn fixed factors out of the basis, which restores them to within rounding."""
        _multiply(factors, panels_of(self._fixed_back), out)


def _cholesky(gramian: np.ndarray, shift: float) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the Cholesky factor L of `gramian + shift I` and its inverse, or None.

    None means that there is no such factor, or that it would serve poorly by _MOST_SKEW or
    _MOST_SHIFT.
    """
    size = len(gramian)
    try:
        lower = np.linalg.cholesky(gramian + shift * np.eye(size))
    except np.linalg.LinAlgError:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        inverse = _inverse(lower)
        # The squares of L add up to the sum of the eigenvalues, and those of its inverse to the sum
        # of their inverses.
        mean, mean_inverse = (np.einsum("ij,ij", each, each) / size for each in (lower, inverse))
        serves = mean * mean_inverse <= _MOST_SKEW and shift * mean_inverse <= _MOST_SHIFT
    return (lower, inverse) if serves else None


def _inverse(lower: np.ndarray) -> np.ndarray:
    """Return the inverse of a lower triangle, by halves. NumPy would treat it as a full matrix."""
    if (half := len(lower) // 2) <= LINE:
        return np.tril(np.linalg.inv(lower))
    result = np.zeros_like(lower)
    top = result[:half, :half] = _inverse(lower[:half, :half])
    bottom = result[half:, half:] = _inverse(lower[half:, half:])
    result[half:, :half] = -bottom @ lower[half:, :half] @ top
    return result


def _multiply(factors: np.ndarray, panels: Panels, out: np.ndarray) -> None:
    def work(span: slice) -> None:
        scratch = batch_scratch(len(panels.values) * LINE)
        multiply(strided(factors[span]), panels, out[span], scratch)

    parallel_map(work, spans(len(factors), max(DENSE_ROWS, len(factors) // 64)))
