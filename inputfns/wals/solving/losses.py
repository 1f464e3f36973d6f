"""The objective's value on some rows, in float64."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.parallelism import parallel_map, spans
from inputfns.wals.solving.objective import Weights, take_weights
from inputfns.wals.solving.solver import gramian

_ENTRIES = 1 << 13  # Entries in one task.


class SquaredErrors(NamedTuple):
    """Sums over the cells of some rows."""

    weighted: float  # Weight times squared error, over all cells: the unregularized loss.
    weights: float  # The weights of all cells.
    stored: float  # Squared error, over the stored entries alone.
    entries: int


def squared_errors(
    block: CSRBlock,
    factors: np.ndarray,
    fixed: np.ndarray,
    fixed_gramian: np.ndarray,
    num_cols: int,
    unobserved_weight: float,
    row_weights: Weights,
    col_weights: Weights,
) -> SquaredErrors:
    """Compare a block with `factors @ fixed.T`.

    `fixed` and `col_weights` may be the part of a side that the block's columns index;
    `fixed_gramian` and `num_cols` are those of the whole side.
    """

    def add_up(span: slice) -> tuple[float, float, float]:
        cols, values = block.indices[span], block.values[span].astype(np.float64)
        rows = np.searchsorted(block.indptr, np.arange(span.start, span.stop), "right") - 1
        scores = np.einsum("ij,ij->i", factors[rows], fixed[cols], dtype=np.float64)
        extra = np.full(len(cols), take_weights(row_weights, rows), np.float64)
        extra *= take_weights(col_weights, cols)
        if block.weights is not None:
            extra *= block.weights[span]
        squares = (values - scores) ** 2
        # The Gramians count every cell as an unobserved zero; this corrects the stored ones.
        correction = (unobserved_weight + extra) * squares - unobserved_weight * scores**2
        return correction.sum(), extra.sum(), squares.sum()

    parts = parallel_map(add_up, spans(len(block.indices), _ENTRIES))
    correction, extra, stored = np.sum([(0.0, 0.0, 0.0), *parts], axis=0)
    everywhere = np.sum(gramian(factors) * fixed_gramian) if len(factors) else 0.0
    return SquaredErrors(
        max(0.0, float(correction + unobserved_weight * everywhere)),
        float(extra + unobserved_weight * len(factors) * num_cols),
        float(stored),
        len(block.indices),
    )
