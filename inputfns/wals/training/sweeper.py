"""A sweep solves one side of the matrix against the other."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from inputfns.errors import InputError
from inputfns.wals.inputs.adapter import Positions, SweepReader
from inputfns.wals.kernels.dense import storage_of
from inputfns.wals.matrices.ids import SIDES
from inputfns.wals.solving.objective import Objective, Weights, gramian, take_weights
from inputfns.wals.solving.solver import Solver, SolveTotals

_MAX_COPIED_BYTES = 32 << 20  # Larger factors are lent to the solver, which saves a copy.


class SolvedRows(NamedTuple):
    rows: Positions
    totals: SolveTotals
    ends_step: bool


Sweep: TypeAlias = Generator[SolvedRows, None, None]


@dataclass(eq=False)
class Sweeper(abc.ABC):
    """Solves the sides of one matrix, here or on a cluster. Its factors lie in `aligned` arrays."""

    factors: tuple[np.ndarray, np.ndarray]
    objective: Objective
    method: str

    @abc.abstractmethod
    def sweep(self, side: int, done: np.ndarray, from_zero: bool) -> Sweep:
        """Update in place the rows that `done` does not mark. The caller marks them as they come.

        `from_zero` starts conjugate gradient at zero. The other side's factors may be unusable
        until the generator ends or is closed.
        """

    @abc.abstractmethod
    def counts(self, side: int) -> np.ndarray:
        """Return the number of entries in each row of a side."""

    def _solver_arguments(self, side: int) -> tuple[np.ndarray, np.ndarray, float, Weights, str]:
        fixed, weights = self.factors[1 - side], self.objective.weights[1 - side]
        require_finite(products := gramian(fixed), 1 - side)
        return fixed, products, self.objective.unobserved_weight, weights, self.method

    def _row_weights(self, side: int, rows: Positions, counts: np.ndarray) -> list[Weights]:
        """Return the weights and the regularization of some rows."""
        regularization = self.objective.row_regularization(counts, len(self.factors[1 - side]))
        return [take_weights(self.objective.weights[side], rows), regularization]


@dataclass(eq=False)
class LocalSweeper(Sweeper):
    reader: SweepReader

    def counts(self, side: int) -> np.ndarray:
        return self.reader.counts(side)

    def sweep(self, side: int, done: np.ndarray, from_zero: bool) -> Sweep:
        factors, fixed = self.factors[side], self.factors[1 - side]
        storage = storage_of(fixed) if fixed.nbytes > _MAX_COPIED_BYTES else None
        with contextlib.closing(Solver(*self._solver_arguments(side), storage=storage)) as solver:
            for _, rows, block, ends_step, _ in self.reader.sweep(side, done):
                part = factors[rows]
                if from_zero:
                    part[:] = 0
                totals = solver.solve(block, part, *self._row_weights(side, rows, block.counts()))
                require_finite(totals, side)
                if not isinstance(rows, slice):
                    factors[rows] = part
                yield SolvedRows(rows, totals, ends_step)


def require_finite(sums: np.ndarray | SolveTotals, side: int) -> None:
    """Raise unless these sums over a side's factors are finite."""
    if not np.isfinite(sums).all():
        raise InputError(
            f"the {SIDES[side]} factors overflowed float32.",
            "Scale down the values and weights, or raise regularization_coeff.",
        )
