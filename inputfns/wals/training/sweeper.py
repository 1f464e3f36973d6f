"""Sweeps in this process: each solves one side of the matrix against the other."""

from __future__ import annotations

import contextlib
from collections.abc import Generator

import numpy as np

from inputfns.errors import InputError
from inputfns.wals.inputs.batches import SweepReader
from inputfns.wals.kernels.dense import storage_of
from inputfns.wals.matrices.matrix import SIDES
from inputfns.wals.solving.objective import Objective
from inputfns.wals.solving.solver import Solver, SolveTotals, gramian, take_weights
from inputfns.wals.training.loop import SolvedRows

_MAX_COPIED_BYTES = 32 << 20  # Larger factors are lent to the solver, which saves a copy.


class LocalSweeper:
    """The `Sweeper` of a feed. Its factors come from `stored`."""

    def __init__(
        self,
        feed: SweepReader,
        factors: tuple[np.ndarray, np.ndarray],
        objective: Objective,
        method: str,
    ) -> None:
        self.factors, self.objective = factors, objective
        self._feed, self._method = feed, method

    def counts(self, side: int) -> np.ndarray:
        return self._feed.counts(side)

    def sweep(
        self, side: int, done: np.ndarray, from_zero: bool
    ) -> Generator[SolvedRows, None, None]:
        factors, fixed, objective = self.factors[side], self.factors[1 - side], self.objective
        solver = Solver(
            fixed,
            finite_gramian(fixed, 1 - side),
            objective.unobserved_weight,
            objective.weights[1 - side],
            self._method,
            storage=storage_of(fixed) if fixed.nbytes > _MAX_COPIED_BYTES else None,
        )
        with contextlib.closing(solver):
            for rows, block, ends_step in self._feed.pieces(side, done):
                part = factors[rows]
                if from_zero:
                    part[:] = 0
                weights = take_weights(objective.weights[side], rows)
                penalties = objective.penalties(block.counts(), len(fixed))
                totals = solver.solve(block, part, weights, penalties)
                require_finite(totals, side)
                if not isinstance(rows, slice):
                    factors[rows] = part
                yield SolvedRows(rows, totals, ends_step)


def finite_gramian(factors: np.ndarray, side: int) -> np.ndarray:
    """Return the Gramian of a side, or raise if it overflows."""
    products = gramian(factors)
    require_finite(products, side)
    return products


def require_finite(sums: np.ndarray | SolveTotals, side: int) -> None:
    """Raise unless these sums over a side's factors are finite."""
    if not np.isfinite(sums).all():
        raise InputError(
            f"the {SIDES[side]} factors overflowed float32.",
            "Scale down the values and weights, or raise regularization_coeff.",
        )
