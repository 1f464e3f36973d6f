"""What `WALSModel` runs in Python: arrays in, arrays out, and no state between calls.

"Rows" are the side being solved and "columns" the fixed side, whichever they are in the model.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from inputfns.errors import InputError
from inputfns.support.arguments import not_negative
from inputfns.wals.matrices.batch import batch_of
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.solving.losses import errors
from inputfns.wals.solving.objective import checked_weights
from inputfns.wals.solving.solver import Solver, penalty


class BatchSystem(NamedTuple):
    """A batch, and the part of the fixed side that it touches."""

    indptr: np.ndarray
    indices: np.ndarray  # Positions in `fixed`.
    values: np.ndarray
    fixed: np.ndarray
    gramian: np.ndarray  # Of the whole fixed side.
    row_weights: np.ndarray  # One for each row of the batch.
    col_weights: np.ndarray  # One for each row of `fixed`.
    unobserved_weight: float
    regularization: float

    def block(self) -> CSRBlock:
        return CSRBlock(self.indptr, self.indices, self.values, None, len(self.fixed))


class Steps(NamedTuple):
    """The steps of one side's updates and projections."""

    shape: tuple[int, int]

    def group(
        self,
        indices: np.ndarray,
        values: np.ndarray,
        dense_shape: np.ndarray,
        transposed: bool,
        known: bool,
    ) -> list[np.ndarray]:
        """Return a sparse tensor's rows and columns, then the first three parts of a `Problem`.

        `transposed` says that the rows are on its second axis, and `known` that they must be the
        model's own.
        """
        order = slice(None, None, -1 if transposed else 1)
        rows, cols = indices.T[order]
        if len(rows) != len(values):
            raise InputError(
                f"sp_input has {len(rows)} indices and {len(values)} values.", "Give one of each."
            )
        if known and self.shape != tuple(dense_shape[order]) == self.shape[::-1]:
            raise InputError(
                f"sp_input has shape {tuple(dense_shape.tolist())}, where {self.shape[order]} is "
                "needed.",
                "Change transpose_input.",
            )
        name = "the transpose of sp_input" if transposed else "sp_input"
        shape = (self.shape[0] if known else None, self.shape[1])
        distinct, block = batch_of(rows, cols, values, shape, name)
        places, used = pd.factorize(block.indices)
        positions = [np.asarray(each, np.int64) for each in (distinct, used)]
        return [*positions, block.indptr, places.astype(np.int32), block.values]

    def solve(self, *arrays: np.ndarray) -> np.ndarray:
        """Return the best factors for the rows of a `Problem`."""
        problem = _problem(arrays)
        block = problem.block()
        factors = np.zeros((block.shape[0], len(problem.gramian)), np.float32)
        if not len(factors):
            return factors
        if not np.isfinite(problem.gramian).all():
            raise InputError(
                "the fixed factors hold NaN or infinity, or are too large to square.",
                "Check row_init and col_init, and the scale of the values.",
            )
        solver = Solver(
            problem.fixed, problem.gramian, problem.unobserved_weight, problem.col_weights, "exact"
        )
        solver.solve(block, factors, problem.row_weights, problem.regularization)
        if not np.isfinite(factors).all():
            raise InputError("the solution overflows float32.", "Scale down the values or weights.")
        return factors

    def losses(self, factors: np.ndarray, *arrays: np.ndarray) -> list[np.float32]:
        """Return the loss, regularization and sum of weights, scaled up to the whole matrix."""
        problem = _problem(arrays)
        found = errors(
            problem.block(),
            factors,
            problem.fixed,
            problem.gramian,
            self.shape[1],
            problem.unobserved_weight,
            problem.row_weights,
            problem.col_weights,
        )
        scale = self.shape[0] / max(len(factors), 1)
        others = problem.regularization * np.trace(problem.gramian, dtype=np.float64)
        regularization = scale * penalty(factors, problem.regularization) + others
        return list(np.array([scale * found.weighted, regularization, scale * found.weights], "f4"))


def projection_weights(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return a checked weight for each of the rows."""
    given = weights if np.ndim(weights) else float(weights)
    return np.full(len(rows), checked_weights("projection_weights", given, len(rows)), np.float32)


def _problem(arrays: tuple[np.ndarray, ...]) -> BatchSystem:
    *parts, unobserved_weight, regularization = arrays
    # The kernels are compiled for writable arrays, which TensorFlow's need not be.
    fields: list[Any] = [np.require(each, requirements=["C", "W"]) for each in parts]
    fields.append(not_negative("unobserved_weight", float(unobserved_weight)))
    fields.append(not_negative("regularization", float(regularization)))
    return BatchSystem(*fields)
