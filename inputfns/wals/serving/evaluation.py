"""A fitted model on any input: its losses and projections.

`evaluate` and `get_projections` come here with batches in the model's positions. Each batch's rows
are solved anew, exactly, against the other side's factors. The model does not change.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from functools import cache

import numpy as np

from inputfns.errors import InputError
from inputfns.wals.inputs.adapter import RowBatch, RowBatches
from inputfns.wals.matrices.ids import COLS, ROWS
from inputfns.wals.solving.biases import residuals
from inputfns.wals.solving.objective import (
    Objective,
    Weights,
    gramian,
    penalty,
    projection_weights,
    squared_errors,
    take_weights,
)
from inputfns.wals.solving.solver import Projector
from inputfns.wals.training.factors import in_memory
from inputfns.wals.training.state import RWSE, ModelState


class WALSEvaluator:
    """Solves and scores batches of either side against one state of a model."""

    def __init__(self, state: ModelState, objective: Objective) -> None:
        self._state, self._objective = state, objective
        self._factors = [in_memory(each) for each in state.factors]
        self._projector = cache(
            lambda side: Projector(self._factors[1 - side], objective, side, state.biases)
        )

    def projections(self, batches: RowBatches, usual: Weights = 1.0) -> Iterator[np.ndarray]:
        """Yield the best factors for each row.

        A batch without `projection_weights` gets the `usual` row weights: one number, or an array
        that `batch.rows` indexes. If the model gives entries no extra weight, neither is used.
        """
        for batch in batches:
            weights = take_weights(usual, batch.rows) if self._objective.weighs_entries else 0.0
            if batch.projection_weights is not None and self._objective.weighs_entries:
                weights = projection_weights(batch.projection_weights, batch.block.shape[0])
            projector = self._projector(batch.side)
            yield from projector.project(projector.without_biases(batch.block)[0], weights)

    def evaluate(self, batches: RowBatches, steps: int | None) -> dict[str, float]:
        """Return `loss`, RWSE and `rmse`, over `steps` steps or, for None, all rows as one step.

        A step's rows stand for their whole side: if it has 100 of 1,000 rows, their error and their
        regularization count ten times. `loss` and RWSE are the means over the steps. `rmse` is over
        all the entries that were read, and uses the model's own factors.
        """
        factors = self._factors
        gramians = [gramian(each) for each in factors]
        penalties = [self._penalty(side) for side in (ROWS, COLS)]
        # Each step's side and `_sums`. Until a step has `ended`, batches are added to its sums.
        step_sums: list[tuple[int, np.ndarray]] = []
        ended = True
        with contextlib.closing(batches):
            for batch in batches:
                if batch.block.shape[0]:
                    sums = self._sums(batch, gramians[1 - batch.side])
                    step_sums.append((batch.side, sums if ended else sums + step_sums.pop()[1]))
                    ended = False
                ended = ended or (steps is not None and batch.ends_step)
                if ended and len(step_sums) == steps:
                    break
        *_, stored, entries = sum((sums for _, sums in step_sums), np.zeros(6))
        if not entries:
            raise InputError("input_fn gave no entry to evaluate.", "Check its data and filters.")
        losses = []
        for side, sums in step_sums:
            error, row_penalty, weight = sums[1:4] * len(factors[side]) / sums[0]
            losses.append(
                (error + row_penalty + penalties[1 - side], math.sqrt(error / (weight or 1)))
            )
        loss, rwse = np.mean(losses, axis=0).tolist()
        return {"loss": loss, RWSE: rwse, "rmse": math.sqrt(stored / entries)}

    def _sums(self, batch: RowBatch, fixed_gramian: np.ndarray) -> np.ndarray:
        """Return six sums over a batch, as one array so that batches can be added.

        The first is the number of rows. The next three are their weighted error, regularization and
        total weight when they are solved anew. The last two are the squared error of their entries
        under the model's own factors, and the number of those entries.
        """
        side, block, objective = batch.side, batch.block, self._objective
        fixed = self._factors[1 - side]
        weights = take_weights(objective.weights[side], batch.rows)
        anew, as_stored = self._projector(side).without_biases(block)[0], block
        if (biases := self._state.biases) is not None:
            own_biases = biases.mean + biases.sides[side][batch.rows]
            as_stored = residuals(block, own_biases, biases.sides[1 - side])
        solved = self._projector(side).project(anew, weights)
        against = (fixed, fixed_gramian, len(fixed), objective.unobserved_weight)
        # The errors with the factors that were solved anew, and with those of the model.
        new, old = (
            squared_errors(entries, own, *against, weights, objective.weights[1 - side])
            for entries, own in ((anew, solved), (as_stored, self._factors[side][batch.rows]))
        )
        # The regularization of the rows that were solved anew.
        own = penalty(solved, objective.row_regularization(block.counts(), len(fixed)))
        return np.array([len(solved), new.weighted, own, new.weights, old.stored, old.entries])

    def _penalty(self, side: int) -> float:
        """Return the regularization of a whole side."""
        if self._objective.regularization_exponent:  # It depends on the training data's counts.
            return float(self._state.progress.penalties[side])
        return penalty(self._factors[side], self._objective.regularization)
