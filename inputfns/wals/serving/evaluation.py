"""A fitted model on any input: its losses and projections, and the metrics of its ranking."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from inputfns.errors import InputError
from inputfns.wals.inputs.adapter import SELECTION_ROWS, ReindexedMatrix, RowBatch, RowBatches
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import COLS, ROWS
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
from inputfns.wals.training.state import RWSE, ModelState

_METRICS = ("recall", "precision", "ndcg", "map", "hit_rate")
_MAX_RANKED = 1 << 18  # Ranked columns that are compared at once.


class WALSEvaluator:
    def __init__(self, state: ModelState, objective: Objective) -> None:
        self._state, self._objective = state, objective
        self._projector = cache(lambda side: Projector(state.factors[1 - side], objective, side))

    def projections(self, batches: RowBatches) -> Iterator[np.ndarray]:
        """Yield the best factors for each row of the batches."""
        for batch in batches:
            weights: Weights = 1.0 if self._objective.weighs_entries else 0.0
            if batch.projection_weights is not None and weights:
                weights = projection_weights(batch.projection_weights, batch.block.shape[0])
            yield from self._projector(batch.side).project(batch.block, weights)

    def evaluate(self, batches: RowBatches, steps: int | None) -> dict[str, float]:
        """Return the means over `steps` steps or, for None, the figures of all rows as one step."""
        factors = self._state.factors
        gramians = [gramian(each) for each in factors]
        penalties = [self._penalty(side) for side in (ROWS, COLS)]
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
            error, own, weight = sums[1:4] * len(factors[side]) / sums[0]
            losses.append((error + own + penalties[1 - side], math.sqrt(error / (weight or 1))))
        loss, rwse = np.mean(losses, axis=0).tolist()
        return {"loss": loss, RWSE: rwse, "rmse": math.sqrt(stored / entries)}

    def _sums(self, batch: RowBatch, fixed_gramian: np.ndarray) -> np.ndarray:
        """Return the number of rows; their error, regularization and weights when solved anew;
        and the squared error and number of their entries under the model's own factors."""
        side, block, objective = batch.side, batch.block, self._objective
        fixed = self._state.factors[1 - side]
        weights = take_weights(objective.weights[side], batch.rows)
        solved = self._projector(side).project(block, weights)
        against = (fixed, fixed_gramian, len(fixed), objective.unobserved_weight)
        new, old = (
            squared_errors(block, each, *against, weights, objective.weights[1 - side])
            for each in (solved, self._state.factors[side][batch.rows])
        )
        own = penalty(solved, objective.row_regularization(block.counts(), len(fixed)))
        return np.array([len(solved), new.weighted, own, new.weights, old.stored, old.entries])

    def _penalty(self, side: int) -> float:
        """Return the regularization of a whole side."""
        if self._objective.regularization_exponent:  # It depends on the training data's counts.
            return float(self._state.progress.penalties[side])
        return penalty(self._state.factors[side], self._objective.regularization)


def mean_metrics(
    test: ReindexedMatrix, top: Callable[[np.ndarray], np.ndarray], k: int, skip_unknown: bool
) -> dict[str, float]:
    """Return means over the test's rows. `top` gives the best columns of the model's rows."""
    positions, counts = test.model_rows(), test.matrix.counts(ROWS)
    rows = np.flatnonzero((positions >= 0) & (counts > 0))
    sums, counted, known_entries = np.zeros(len(_METRICS)), 0, 0
    for which, held_out in test.select(rows, min(SELECTION_ROWS, max(1, _MAX_RANKED // k))):
        sizes = held_out.counts() if skip_unknown else counts[rows[which]]
        hits = _hits(top(positions[rows[which]]), held_out)
        sums += _metric_sums(hits[sizes > 0], sizes[sizes > 0], k)
        counted += int(np.count_nonzero(sizes))
        known_entries += len(held_out.indices)
    if not known_entries:
        raise InputError(
            "test has no entry whose row and column the model both knows.",
            "Hold out entries of the training rows, and check its row= and col=.",
        )
    unknown_rows = int(np.count_nonzero(counts)) - len(rows)
    counted += 0 if skip_unknown else unknown_rows
    return dict(zip(_METRICS, (sums / counted).tolist(), strict=True)) | {
        "rows": counted,
        "unknown_rows": unknown_rows,
        "unknown_entries": int(counts.sum()) - known_entries,
    }


def _hits(cols: np.ndarray, held_out: CSRBlock) -> np.ndarray:
    """Return whether each of `cols`, [rows, ranks], is an entry of its row. -1 is not."""
    starts = np.arange(len(cols), dtype=np.int64) * held_out.num_cols
    cells = np.r_[starts[held_out.entry_rows()] + held_out.indices, len(cols) * held_out.num_cols]
    ranked = starts[:, None] + cols
    return (cells[np.searchsorted(cells, ranked)] == ranked) & (cols >= 0)


def _metric_sums(hits: np.ndarray, sizes: np.ndarray, k: int) -> list[float]:
    """Return each metric's sum over rows that hold out `sizes` entries."""
    depth, found, possible = hits.shape[1], hits.sum(1), np.minimum(sizes, k)
    ranks = np.arange(1, max(depth, possible.max(initial=0)) + 1)
    gains = 1 / np.log2(ranks + 1)
    precisions = hits.cumsum(1) / ranks[:depth]
    return [
        np.sum(found / sizes),
        np.sum(found) / k,
        np.sum((hits * gains[:depth]).sum(1) / gains.cumsum()[possible - 1]),
        np.sum((hits * precisions).sum(1) / possible),
        float(np.count_nonzero(found)),
    ]
