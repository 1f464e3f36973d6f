"""The best factors for rows that the model need not have seen."""

from __future__ import annotations

import numpy as np

from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.solving.objective import Objective
from inputfns.wals.solving.solver import Solver, Weights, gramian


class Projector:
    """Solves rows of one side, exactly, against the model's factors of the other."""

    def __init__(self, fixed: np.ndarray, objective: Objective, side: int) -> None:
        self._shape, self._objective = fixed.shape, objective
        self._solver = Solver(
            fixed, gramian(fixed), objective.unobserved_weight, objective.weights[1 - side], "exact"
        )

    def project(self, block: CSRBlock, weights: Weights) -> np.ndarray:
        """Return the factors of a block's rows, whose columns are the model's positions."""
        factors = np.zeros((block.shape[0], self._shape[1]), np.float32)
        penalties = self._objective.penalties(block.counts(), self._shape[0])
        self._solver.solve(block, factors, weights, penalties)
        return factors
