"""One call of `fit`: the part of the model that the input covers, and its training."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from inputfns.estimator.run_config import RunConfig
from inputfns.support.user_warnings import warn
from inputfns.wals.inputs.adapter import InputAdapter
from inputfns.wals.matrices.ids import COLS, ROWS
from inputfns.wals.solving.biases import Biases, fitted_biases
from inputfns.wals.solving.objective import Objective, Rest, gramian, take_weights
from inputfns.wals.training import loop
from inputfns.wals.training.factors import BothFactors, Factors, MatchedFactors
from inputfns.wals.training.loop import LocalSweeper, StopCriteria, Sweeper
from inputfns.wals.training.starts import StartingPoint, resumed
from inputfns.wals.training.state import ModelState
from inputfns.wals.validation import Top, Watcher, Watching, top_in_this_process

if TYPE_CHECKING:
    from distributed import Client

_SMALL_PART = 0.5

Save = Callable[[ModelState], ModelState]
"""Writes a checkpoint if there is a model_dir, and returns the state to go on with."""


class Submodel:
    """The part of a model that an input covers: a table may lack some of the model's ids.

    Training works in the input's positions.
    """

    def __init__(self, adapter: InputAdapter, start: StartingPoint, objective: Objective) -> None:
        self._adapter, self._start, self._whole = adapter, start, start.state
        self._positions = [adapter.positions(start.state.ids, side) for side in (ROWS, COLS)]
        row_weights, col_weights = map(take_weights, objective.weights, self._positions)
        self._objective = dataclasses.replace(objective, weights=(row_weights, col_weights))
        self._progress = progress = start.state.progress.copy()
        if (done := progress.done) is not None:
            progress.done = covered = done[self._positions[progress.side]]
            if covered.all() or covered.sum() < done.sum():
                progress.begin_sweep()  # It was begun on other ids.

    def train(
        self,
        method: str,
        client: Client | None,
        stop: StopCriteria,
        watching: Watching,
        config: RunConfig,
        save: Save,
    ) -> ModelState:
        """Return the whole model's state, once it is saved."""
        with self._open_sweeper(method, client, stop) as (sweeper, top, is_endless):
            stop = stop.with_an_end(self._progress) if is_endless else stop
            held_cols = self._held_columns(sweeper)
            if self._objective.has_biases:
                sweeper.biases = fitted_biases(sweeper.bias_sums, self._biases(), held_cols)
            if self._start.is_new_col is not None:
                loop.solve_some(sweeper, COLS, self._start.is_new_col)
            best = self._whole.best and self._part(self._whole.best)
            watcher = Watcher(watching, sweeper, top, self._progress, best)

            def checkpoint() -> None:
                is_best = self._progress.is_at_best
                saved = save(
                    self._state(sweeper, sweeper.factors, None if is_best else watcher.best)
                )
                if sweeper.go_on_from(self._part(saved.factors)) and watcher.best:
                    watcher.best = sweeper.snapshot(saved.best and self._part(saved.best))

            if watcher.should_stop:
                warn(
                    "fit did nothing: the validation had stopped improving already. Raise "
                    "patience, or choose another model_dir to start again."
                )
            else:
                loop.train(sweeper, self._progress, stop, watcher, config, checkpoint, held_cols)
            if watcher.best:
                self._progress.begin_sweep()
            return save(self._state(sweeper, watcher.best or sweeper.factors, None))

    def without_training(self, save: Save) -> ModelState:
        """Return the state of a model whose training is over. The input supplies missing counts."""
        whole, matrix = self._whole, self._adapter.matrix
        if whole.col_counts is None and matrix is not None:
            return save(dataclasses.replace(whole, col_counts=self._placed(matrix.counts(COLS))))
        warn(
            f"fit did nothing: {whole.progress.completed_sweeps} sweeps are complete already. "
            "Raise max_sweeps or max_steps, or choose another model_dir to start again."
        )
        return whole

    def _placed(self, col_counts: np.ndarray) -> np.ndarray:
        counts = np.zeros(len(self._whole.ids[COLS]), np.int64)
        counts[self._positions[COLS]] = col_counts
        return counts

    def _part(self, factors: BothFactors) -> BothFactors:
        rows, cols = (
            each if isinstance(at, slice) else MatchedFactors(each, at)
            for each, at in zip(factors, self._positions, strict=True)
        )
        return rows, cols

    def _merged(self, factors: BothFactors) -> BothFactors:
        def merged(side: int) -> Factors:
            whole, at = self._whole.factors[side], self._positions[side]
            if isinstance(at, slice):
                return factors[side]
            positions = np.full(len(whole), -1)
            positions[at] = np.arange(len(at))
            return MatchedFactors(factors[side], positions, whole)

        return merged(ROWS), merged(COLS)

    def _state(
        self, sweeper: Sweeper, factors: BothFactors, best: BothFactors | None
    ) -> ModelState:
        """Return the whole model, with these factors for the input's part."""
        whole, progress = self._whole, self._progress.copy()
        if (covered := progress.done) is not None:
            progress.done = np.zeros(len(whole.ids[progress.side]), bool)
            progress.done[self._positions[progress.side]] = covered
        # A day's entries alone must not change what counts as popular.
        is_partial = _shortfall(sweeper, resumed(whole))
        counts = whole.col_counts if is_partial else self._placed(sweeper.counts(COLS))
        return dataclasses.replace(
            whole,
            factors=self._merged(factors),
            progress=progress,
            col_counts=counts,
            biases=sweeper.biases and self._whole_biases(sweeper.biases),
            best=best and self._merged(best),
            id_names=self._adapter.id_names or whole.id_names,
            damping=self._adapter.matrix.options.damping if self._adapter.matrix else None,
        )

    def _held_columns(self, sweeper: Sweeper) -> np.ndarray | None:
        """For a small part of the data, mark the columns that have entries outside it."""
        # A hand-written input is not counted until it is read.
        if self._adapter.matrix is None or not (shortfall := _shortfall(sweeper, self._start)):
            return None
        warn(
            f"{shortfall}. Each row is solved from this input alone, so it must have all of that "
            "row's entries. To add new entries, call update_rows, or fit a new model on all of "
            "them with warm_start_from= this one."
        )
        counts = self._whole.col_counts
        return None if counts is None else sweeper.counts(COLS) < counts[self._positions[COLS]]

    def _biases(self) -> Biases:
        """Return those of the input's part."""
        whole = self._whole_biases()
        rows, cols = (each[at] for each, at in zip(whole.sides, self._positions, strict=True))
        return Biases(whole.mean, (rows, cols))

    def _whole_biases(self, part: Biases | None = None) -> Biases:
        """Return the whole model's, with these for the input's part."""
        rows, cols = (np.zeros(len(ids), np.float32) for ids in self._whole.ids)
        for side, each in enumerate((rows, cols)):
            if self._whole.biases is not None:
                each[:] = self._whole.biases.sides[side]
            if part is not None:
                each[self._positions[side]] = part.sides[side]
        latest = part or self._whole.biases
        return Biases(0.0 if latest is None else latest.mean, (rows, cols))

    def _rest(self, side: int) -> Rest:
        whole, at = self._whole.factors[side], self._positions[side]
        if isinstance(at, slice):
            return Rest()
        others = MatchedFactors(whole, np.setdiff1d(np.arange(len(whole)), at))
        return Rest(len(others), sum(map(gramian, others.chunks()), 0.0))

    @contextlib.contextmanager
    def _open_sweeper(
        self, method: str, client: Client | None, stop: StopCriteria
    ) -> Iterator[tuple[Sweeper, Top | None, bool]]:
        """Yield the sweeper, its way to rank, and whether the input never runs out."""
        rest = self._rest(ROWS), self._rest(COLS)
        factors, matrix = self._part(self._whole.factors), self._adapter.matrix
        if client is not None:
            from inputfns.wals.cluster.blocks import remote_sides
            from inputfns.wals.cluster.sweeper import ClusterSweeper

            sides = remote_sides(self._adapter.for_cluster(), client, factors[ROWS].shape[1])
            sweeper = ClusterSweeper(factors, self._objective, method, client, sides, rest)
            yield sweeper, sweeper.top, True
            return
        top = None if matrix is None else functools.partial(top_in_this_process, matrix)
        repeat = stop.sweeps is not None or stop.tolerance is not None
        with self._adapter.open_sweeps(repeat) as reader:
            yield (
                LocalSweeper(factors, self._objective, method, reader, rest),
                top,
                reader.is_endless,
            )


def _shortfall(sweeper: Sweeper, start: StartingPoint) -> str | None:
    """Describe the input, if it is a small part of what the start has been trained on."""
    has, had, unit = int(sweeper.counts(COLS).sum()), start.entries, "entries"
    if had is None:
        has, had, unit = len(sweeper.factors[ROWS]), start.rows, "rows"
    if has >= _SMALL_PART * had:
        return None
    return f"the input has {has:,} {unit}, and the model was trained on {had:,}"
