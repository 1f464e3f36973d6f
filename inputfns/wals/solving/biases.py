"""The part of a rating that needs no factors: the mean, and a bias for its row and its column.

The biases are fitted first, and the factors then explain what is left. To rank and to score, the
two are joined, so that one product gives the whole value:

    [u, mean + row bias, 1] . [v, 1, column bias] = u . v + mean + row bias + column bias
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import COLS, ROWS

PRIOR_WEIGHT = 5.0
"""Each bias is regularized as if its row had this many more entries, all without any bias."""
_ITERATIONS = 10  # How often `fitted_biases` solves each side.


class Biases(NamedTuple):
    """The mean of all values, and a float32 bias for each row and for each column."""

    mean: float
    sides: tuple[np.ndarray, np.ndarray]

    def with_side(self, side: int, values: np.ndarray) -> Biases:
        rows, cols = (values, self.sides[COLS]) if side == ROWS else (self.sides[ROWS], values)
        return Biases(self.mean, (rows, cols))

    def added_columns(self, side: int, own: np.ndarray) -> np.ndarray:
        """Return the two numbers, `[rows, 2]`, that join the factors of rows with `own` biases."""
        ones = np.ones_like(own)
        pair = [self.mean + own, ones] if side == ROWS else [ones, own]
        return np.stack(pair, axis=1).astype(np.float32)


def bias_sums(block: CSRBlock, expected: np.ndarray) -> np.ndarray:
    """Return `[2, rows]`: each row's weighted sum of `value - expected[column]`, and of 1.

    Only the entries' own weights count here, and not those of the rows and columns.
    """
    rows, count = block.entry_rows(), block.shape[0]
    weights = np.ones(len(rows)) if block.weights is None else block.weights
    excess = weights * (block.values - expected[block.indices])
    return np.stack([np.bincount(rows, each, count) for each in (excess, weights)])


def biases_from(sums: np.ndarray) -> np.ndarray:
    """Return each row's bias from its `bias_sums`: its mean excess, shrunk toward 0.

    Five entries that each lie 1 above what was expected give 5 / (5 + PRIOR_WEIGHT) = 0.5.
    """
    return (sums[0] / (sums[1] + PRIOR_WEIGHT)).astype(np.float32)


def residuals(block: CSRBlock, own: np.ndarray, expected: np.ndarray) -> CSRBlock:
    """Return the block without its rows' `own` biases, and without what its columns expect."""
    values = block.values - np.repeat(own, block.counts()) - expected[block.indices]
    return dataclasses.replace(block, values=values.astype(np.float32, copy=False))


def fitted_biases(
    sums: Callable[[int, np.ndarray], np.ndarray], start: Biases, is_held: np.ndarray | None
) -> Biases:
    """Return the biases that fit the data, by solving the columns' and the rows' in turn.

    `sums(side, expected)` gives `bias_sums` of a whole side. Without `is_held`, the mean is
    computed anew and the biases begin at zero. With it, only a part of the data is at hand. The
    biases then begin at `start`, and the mean and the columns that it marks stay as they are.
    """
    biases = start
    if is_held is None:
        total, weight = sums(ROWS, np.zeros_like(start.sides[COLS])).sum(axis=1)
        rows, cols = map(np.zeros_like, start.sides)
        biases = Biases(float(total / weight) if weight else 0.0, (rows, cols))
    for side in [COLS, ROWS] * _ITERATIONS:
        solved = biases_from(sums(side, biases.mean + biases.sides[1 - side]))
        if side == COLS and is_held is not None:
            solved = np.where(is_held, start.sides[COLS], solved)
        biases = biases.with_side(side, solved)
    return biases
