"""The basis in which a Gramian is diagonal, which conjugate gradient works in."""

from __future__ import annotations

import numpy as np

from inputfns.wals.kernels.dense import BATCH, aligned, multiply, panels_of, strided
from inputfns.wals.kernels.simd import LINE
from inputfns.wals.resources import parallel_map, spans
from inputfns.wals.solving.objective import DENSE_ROWS


class Eigenbasis:
    """Each method writes to `out`, which may be `factors`. No row's result depends on another."""

    def __init__(self, gramian: np.ndarray) -> None:
        values, vectors = np.linalg.eigh(gramian)
        # Below this an eigenvalue is rounding, and dividing by it would magnify noise.
        self.eigenvalues = np.maximum(values, 1e-7 * values[-1])
        self._into, self._back = panels_of(vectors), panels_of(vectors.T)

    def turn(self, factors: np.ndarray, out: np.ndarray) -> None:
        _multiply(factors, self._into, out)

    def turn_back(self, factors: np.ndarray, out: np.ndarray) -> None:
        _multiply(factors, self._back, out)


def _multiply(factors: np.ndarray, panels: np.ndarray, out: np.ndarray) -> None:
    def work(span: slice) -> None:
        scratch = aligned(2 * BATCH, (len(panels) + 1) * LINE)
        multiply(strided(factors[span]), panels, out[span], scratch)

    parallel_map(work, spans(len(factors), max(DENSE_ROWS, len(factors) // 64)))
