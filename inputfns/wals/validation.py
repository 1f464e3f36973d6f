"""What `fit` does after each iteration: it validates, keeps the best factors, and calls back."""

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
"""Gives the k best columns of some rows of the training matrix, without their own entries."""

_DEPTH = 10
_DECIDING = "ndcg"


@dataclasses.dataclass(frozen=True)
class Watching:
    """The arguments of `fit` that act after each iteration."""

    held_out: ReindexedMatrix | None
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
        """`sample` is the argument `validation_rows`, and the seed."""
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
        mean_metrics(held_out, lambda rows: np.full((len(rows), 1), -1), 1, "miss")  # Fail early.
        return cls(held_out, patience, callback)


def _some_rows(matrix: Matrix, count: int, seed: int) -> Matrix:
    """Return the entries of so many rows, drawn from those that have any."""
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
    """It works in the input's positions. `best` holds the factors of `progress.best_sweep`."""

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
        patience, progress = self._watching.patience, self._progress
        waited = (progress.completed_sweeps - progress.best_sweep) // 2 if self.best else 0
        return self._is_told_to_stop or (patience is not None and waited >= patience)

    def after_iteration(self) -> dict[str, float]:
        """Return the ranking metrics, if there is validation data."""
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
                self.best = None  # Its memory is needed.
                self.best, self._best_score = self._sweeper.snapshot(), metrics[_DECIDING]
                progress.best_sweep = progress.completed_sweeps
        if self._watching.callback is not None:
            loss, rwse = progress.history[-1]
            figures = {"sweep": progress.completed_sweeps, "loss": loss, "rwse": rwse, **metrics}
            answer = self._watching.callback(figures)
            self._is_told_to_stop = isinstance(answer, bool | np.bool_) and bool(answer)
        return metrics

    def _measure(self, factors: BothFactors) -> dict[str, float]:
        held_out = self._watching.held_out
        assert held_out is not None and self._top is not None
        rows = held_out.model_rows()
        known = np.flatnonzero(rows >= 0)
        best = self._top(self._sweeper.with_biases(factors), rows[known], _DEPTH)
        found = mean_metrics(
            held_out, lambda own: best[np.searchsorted(known, own)], _DEPTH, "miss"
        )
        return {name: found[name] for name in METRICS}


def top_in_this_process(
    matrix: Matrix, factors: BothFactors, rows: np.ndarray, k: int
) -> np.ndarray:
    cols, seen = in_memory(factors[COLS]), Exclusions([matrix], matrix.ids)
    ranker = Choice(matrix.ids, None, cols, lambda: Ranker(cols), None, None)
    row_ids = matrix.ids[ROWS].index[rows]
    return top_columns(ranker, in_memory(factors[ROWS]), row_ids, rows, k, seen)[0]
