"""What `WALSModel` runs in Python: arrays in, arrays out, and no state between calls.

"Rows" are the side being solved and "columns" the fixed side, whichever they are in the model.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from inputfns.errors import InputError
from inputfns.support.arguments import not_negative
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.entries import tensor_rows
from inputfns.wals.solving.objective import penalty, projection_weights, squared_errors
from inputfns.wals.solving.solver import Solver


class BatchSystem(NamedTuple):
    """A batch, and the part of the fixed side that it touches."""

    block: CSRBlock  # Its columns are positions in `fixed`.
    fixed: np.ndarray
    gramian: np.ndarray  # Of the whole fixed side.
    row_weights: np.ndarray  # One for each row of the batch.
    col_weights: np.ndarray  # One for each row of `fixed`.
    unobserved_weight: float
    regularization: float

    @classmethod
    def of(cls, *arrays: np.ndarray) -> BatchSystem:
        """Read the block's `indptr`, `indices` and `values`, and then the other fields."""
        # The kernels are compiled for writable arrays, which TensorFlow's need not be.
        indptr, indices, values, fixed, gramian, row_weights, col_weights = (
            np.require(each, requirements=["C", "W"]) for each in arrays[:-2]
        )
        block = CSRBlock(indptr, indices, values, None, len(fixed))
        w0 = not_negative("unobserved_weight", float(arrays[-2]))
        regularization = not_negative("regularization", float(arrays[-1]))
        return cls(block, fixed, gramian, row_weights, col_weights, w0, regularization)


def group_rows(
    shape: tuple[int, int], transposed: bool, known: bool, *sparse: np.ndarray
) -> list[np.ndarray]:
    """Return a sparse tensor's distinct rows and columns, then the three arrays of its block.

    `shape` has the sizes of the solved side and the fixed one. `sparse` is the tensor's indices,
    values and dense shape. `transposed` says that the rows are on its second axis, and `known` that
    their numbers must be below `shape[0]`, which a projection does not ask.

    Entries at (7, 10), (7, 40) and (2, 40) give the rows `[7, 2]` and the columns `[10, 40]`. The
    block's `indptr` is `[0, 2, 3]`, and its `indices` are `[0, 1, 1]`, which point into the
    columns.
    """
    (indices, values, dense_shape), order = sparse, slice(None, None, -1 if transposed else 1)
    if len(indices) != len(values):
        raise InputError(
            f"sp_input has {len(indices)} indices and {len(values)} values.", "Give one of each."
        )
    # Only a shape that is the model's own, reversed, is refused: the flag is surely wrong then.
    if known and shape != tuple(dense_shape[order]) == shape[::-1]:
        raise InputError(
            f"sp_input has shape {tuple(dense_shape.tolist())}, where {shape[order]} is needed.",
            "Change transpose_input.",
        )
    name = "the transpose of sp_input" if transposed else "sp_input"
    bounds = (shape[0] if known else None, shape[1])
    rows, block = tensor_rows(indices[:, order], values, bounds, name)
    codes, cols = pd.factorize(block.indices)
    positions = [np.asarray(each, np.int64) for each in (rows, cols)]
    return [*positions, block.indptr, codes.astype(np.int32), block.values]


def solve(*arrays: np.ndarray) -> np.ndarray:
    """Return the best factors for the rows of a `BatchSystem`."""
    block, fixed, gramian, row_weights, col_weights, w0, regularization = BatchSystem.of(*arrays)
    factors = np.zeros((block.shape[0], len(gramian)), np.float32)
    if not len(factors):
        return factors
    if not np.isfinite(gramian).all():
        raise InputError(
            "the fixed factors hold NaN or infinity, or are too large to square.",
            "Check row_init and col_init, and the scale of the values.",
        )
    solver = Solver(fixed, gramian, w0, col_weights, "exact")
    solver.solve(block, factors, row_weights, regularization)
    if not np.isfinite(factors).all():
        raise InputError("the solution overflows float32.", "Scale down the values or weights.")
    return factors


def losses(shape: tuple[int, int], factors: np.ndarray, *arrays: np.ndarray) -> list[np.float32]:
    """Return the loss and the regularization, scaled up to the whole matrix.

    `shape` has the sizes of the solved side and the fixed one. `factors` are the batch's solution,
    and `arrays` its `BatchSystem`. For a batch of 10 of 100 rows, the errors and the rows' own
    penalty count 10 times. The fixed side's penalty counts once, since the Gramian's trace already
    sums the squares of that whole side.
    """
    block, fixed, gramian, row_weights, col_weights, w0, regularization = BatchSystem.of(*arrays)
    errors = squared_errors(block, factors, fixed, gramian, shape[1], w0, row_weights, col_weights)
    scale = shape[0] / max(len(factors), 1)
    fixed_penalty = regularization * np.trace(gramian, dtype=np.float64)
    total_penalty = scale * penalty(factors, regularization) + fixed_penalty
    return list(np.array([scale * errors.weighted, total_penalty], "f4"))


def weight_for_each_row(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `projection_weights`, a number or a vector, checked and with one for each row."""
    return np.full(len(rows), projection_weights(weights, len(rows)), np.float32)
