"""What `fit` does after each iteration: it validates, keeps the best factors, and calls back.

`Watching` holds the checked arguments, and `Watcher` acts on them when the training loop calls it.
Validation asks for the 10 best columns of each held-out row, leaving out that row's training
entries. The sweeper supplies the function that ranks, so a cluster ranks on its workers.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.support.arguments import whole_number
from inputfns.support.user_warnings import warn
from inputfns.wals.inputs.adapter import ReindexedMatrix
from inputfns.wals.inputs.input_fn import WALSInputFn, matrix_of
from inputfns.wals.matrices.entries import Entries
from inputfns.wals.matrices.ids import COLS, ROWS, IdTable
from inputfns.wals.matrices.matrix import Matrix, entries_matrix
from inputfns.wals.serving.answers import top_columns
from inputfns.wals.serving.choices import Choice
from inputfns.wals.serving.exclusions import Exclusions, united
from inputfns.wals.serving.metrics import mean_metrics
from inputfns.wals.serving.ranking import Ranker
from inputfns.wals.training.factors import BothFactors, in_memory
from inputfns.wals.training.loop import Sweeper
from inputfns.wals.training.state import METRICS, TrainingProgress

Callback: TypeAlias = Callable[[dict[str, float]], object]
Top: TypeAlias = Callable[[BothFactors, np.ndarray, int], np.ndarray]
"""`top(factors, rows, k)` gives those rows' k best columns, apart from their training entries."""

_DEPTH = 10  # The k at which validation ranks.
_DECIDING = "ndcg"  # The metric that `patience` watches.


@dataclasses.dataclass(frozen=True)
class Watching:
    """The arguments of `fit` that act after each iteration."""

    held_out: ReindexedMatrix | None  # The argument `validation`, matched to the input's ids.
    patience: int | None
    callback: Callback | None

    @classmethod
    def checked(
        cls,
        input_fn: object,
        validation: WALSInputFn | None,
        patience: int | None,
        callback: object,
        sample: tuple[int | None, int] = (None, 0),
    ) -> Watching:
        """Check the arguments of `fit`, and match the validation's ids to those of the input.

        `sample` holds the argument `validation_rows`, and the seed that draws those rows.
        """
        if not (callback is None or callable(callback)):
            raise ArgumentTypeError(f"callback must be a function, not {type(callback).__name__}.")
        if validation is None:
            if patience is not None or sample[0] is not None:
                what = "validation_rows" if patience is None else "patience"
                raise InputError(f"{what} needs metrics to watch.", "Pass validation= too.")
            return cls(None, None, callback)
        if validation is input_fn:
            raise InputError(
                "validation is the training input, whose entries are never recommended.",
                "Hold out some entries, such as the last day's.",
            )
        ids = matrix_of(input_fn, "input_fn").ids
        matrix = matrix_of(validation, "validation")
        if sample[0] is not None:
            matrix = _some_rows(matrix, whole_number("validation_rows", sample[0]), sample[1])
        held_out = ReindexedMatrix(matrix, "validation", ids)
        patience = None if patience is None else whole_number("patience", patience)
        # Measuring an empty ranking raises now, before any training, if no entry has known ids.
        mean_metrics(held_out, lambda rows: np.full((len(rows), 1), -1), 1, "miss")
        return cls(held_out, patience, callback)


def _some_rows(matrix: Matrix, count: int, seed: int) -> Matrix:
    """Return a matrix of the pairs of `count` rows, drawn from the rows that have entries."""
    filled = np.flatnonzero(matrix.counts(ROWS))
    if count >= len(filled):
        return matrix
    rows = np.sort(np.random.default_rng(seed).choice(filled, count, replace=False))
    selected = ReindexedMatrix(matrix, "validation", matrix.ids).select(rows)
    block = united(list(selected), (count, matrix.shape[COLS]))
    ids = IdTable(matrix.ids[ROWS].array.take(rows)), matrix.ids[COLS]
    entries = Entries(block.entry_rows(), block.indices, block.values, None)
    return entries_matrix(ids, entries, matrix.options)


class Watcher:
    """Validates after each iteration, and tells the training loop when to stop.

    It works in the input's positions. With `patience`, `best` holds a copy of the factors of
    `progress.best_sweep`. A fit that resumes measures those again. If the score is not the stored
    one, the data has changed, and the wait for a better score begins anew.

    The argument `best` has those factors as they were saved, or None if they are the current ones.
    """

    def __init__(
        self,
        watching: Watching,
        sweeper: Sweeper,
        top: Top | None,
        progress: TrainingProgress,
        best: BothFactors | None,
    ) -> None:
        self._watching, self._sweeper, self._top, self._progress = watching, sweeper, top, progress
        self.best: BothFactors | None = None
        self._best_score, self._is_told_to_stop = -math.inf, False
        if watching.patience is None or not progress.best_sweep:
            progress.best_sweep = 0
            return
        self.best = sweeper.snapshot(best)
        self._best_score = self._measure(self.best)[_DECIDING]
        stored = progress.metrics.get(progress.best_sweep, {}).get(_DECIDING, math.nan)
        if not math.isclose(self._best_score, stored, rel_tol=1e-6):  # The data is new.
            progress.best_sweep = progress.completed_sweeps

    @property
    def should_stop(self) -> bool:
        """Whether the callback said so, or `patience` iterations have brought no better score."""
        patience, progress = self._watching.patience, self._progress
        waited = (progress.completed_sweeps - progress.best_sweep) // 2 if self.best else 0
        return self._is_told_to_stop or (patience is not None and waited >= patience)

    def after_iteration(self) -> dict[str, float]:
        """Validate and call back. Return the ranking metrics, or none without validation."""
        progress, metrics = self._progress, {}
        if self._watching.held_out is not None:
            metrics = self._measure(self._sweeper.factors)
            if not metrics["hit_rate"] and not progress.metrics:
                warn(
                    "no entry of validation was recommended. One that is also in the training "
                    "input never is: when you fit on all the entries, leave out validation."
                )
            progress.metrics[progress.completed_sweeps] = metrics
            if self._watching.patience and metrics[_DECIDING] > self._best_score:
                self.best = None  # Frees the old copy before the new one is made.
                self.best, self._best_score = self._sweeper.snapshot(), metrics[_DECIDING]
                progress.best_sweep = progress.completed_sweeps
        if self._watching.callback is not None:
            loss, rwse = progress.history[-1]
            figures = {"sweep": progress.completed_sweeps, "loss": loss, "rwse": rwse, **metrics}
            answer = self._watching.callback(figures)
            self._is_told_to_stop = isinstance(answer, bool | np.bool_) and bool(answer)
        return metrics

    def _measure(self, factors: BothFactors) -> dict[str, float]:
        """Return the METRICS of these factors on the held-out entries."""
        held_out = self._watching.held_out
        assert held_out is not None and self._top is not None
        rows = held_out.model_rows()
        known = np.flatnonzero(rows >= 0)
        best = self._top(self._sweeper.with_biases(factors), rows[known], _DEPTH)
        # `best` has a row for each known row of `held_out`, and only those are asked for.
        found = mean_metrics(
            held_out, lambda own: best[np.searchsorted(known, own)], _DEPTH, "miss"
        )
        return {name: found[name] for name in METRICS}


def top_in_this_process(
    matrix: Matrix, factors: BothFactors, rows: np.ndarray, k: int
) -> np.ndarray:
    """Return the k best columns of these rows, `[rows, k]`, without their entries in `matrix`."""
    cols, seen = in_memory(factors[COLS]), Exclusions([matrix], matrix.ids)
    ranker = Choice(matrix.ids, None, cols, lambda: Ranker(cols), None, None)
    row_ids = matrix.ids[ROWS].index[rows]
    return top_columns(ranker, in_memory(factors[ROWS]), row_ids, rows, k, seen)[0]
