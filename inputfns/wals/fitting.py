"""One call of `fit`: the part of the model that the input covers, and its training.

A later fit may get a table that lacks some of the model's ids. `Submodel` cuts out the factors of
the ids that the table has, trains those, and puts them back into the whole model for every
checkpoint. The other ids keep their factors, and still count in the Gramians. The state that a fit
starts from is never changed in place.
"""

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

_SMALL_PART = 0.5  # An input with less than this share of the earlier entries gets a warning.

Save = Callable[[ModelState], ModelState]
"""Writes a checkpoint if there is a model_dir, and returns the state to go on with."""


class Submodel:
    """The part of a model that an input covers: a table may lack some of the model's ids.

    Training works in the input's positions, and `_positions[side]` maps those to the model's. If
    the model has the ids a, b and c, and the input has a and c, it is `[0, 2]`. It is `slice(None)`
    where the input has all the ids, and then nothing needs to be mapped.

    `_whole` is the whole model's state at the start of the fit. `_objective` and `_progress` are
    copies in the input's positions, and training changes `_progress` in place.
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
                progress.begin_sweep()  # The unfinished sweep was begun on other ids.

    def train(
        self,
        method: str,
        client: Client | None,
        stop: StopCriteria,
        watching: Watching,
        config: RunConfig,
        save: Save,
    ) -> ModelState:
        """Train until `stop` or the validation ends it, and return the whole model's saved state.

        The biases are fitted first. Then the columns that a warm start lacks are solved, so that
        the first sweep of the rows has factors for them. With `patience`, the state that is
        returned has the factors that validated best.

        `method` is the argument `solver`. With a `client`, its workers do the solving.
        """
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
                # A cluster's sweeper now draws on the checkpoint, and so must the best factors.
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
                self._progress.begin_sweep()  # The best factors predate any unfinished sweep.
            return save(self._state(sweeper, watcher.best or sweeper.factors, None))

    def without_training(self, save: Save) -> ModelState:
        """Return the state of a model whose training is over already.

        If it was saved without the counts of its columns, they are taken from the input and saved.
        Otherwise there is nothing to do, and the user gets a warning.
        """
        whole, matrix = self._whole, self._adapter.matrix
        if whole.col_counts is None and matrix is not None:
            return save(dataclasses.replace(whole, col_counts=self._placed(matrix.counts(COLS))))
        warn(
            f"fit did nothing: {whole.progress.completed_sweeps} sweeps are complete already. "
            "Raise max_sweeps or max_steps, or choose another model_dir to start again."
        )
        return whole

    def _placed(self, col_counts: np.ndarray) -> np.ndarray:
        """Return the input's counts at the model's positions, with 0 for the other columns."""
        counts = np.zeros(len(self._whole.ids[COLS]), np.int64)
        counts[self._positions[COLS]] = col_counts
        return counts

    def _part(self, factors: BothFactors) -> BothFactors:
        """Return the input's part of the whole model's factors, without reading them."""
        rows, cols = (
            whole if isinstance(positions, slice) else MatchedFactors(whole, positions)
            for whole, positions in zip(factors, self._positions, strict=True)
        )
        return rows, cols

    def _merged(self, factors: BothFactors) -> BothFactors:
        """Return the whole model's factors, with these in place of the input's part."""

        def merged(side: int) -> Factors:
            whole, in_model = self._whole.factors[side], self._positions[side]
            if isinstance(in_model, slice):
                return factors[side]
            positions = np.full(len(whole), -1)
            positions[in_model] = np.arange(len(in_model))
            return MatchedFactors(factors[side], positions, whole)

        return merged(ROWS), merged(COLS)

    def _state(
        self, sweeper: Sweeper, factors: BothFactors, best: BothFactors | None
    ) -> ModelState:
        """Return the whole model, with these factors for the input's part.

        `best` has that part's factors that validated best, or is None if no second set is kept.
        """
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
        """Return a mask of the columns that must keep their factors, or None to solve them all.

        Columns are held only if the input is a small part of the earlier data, which also gets a
        warning. A column that has fewer entries here than in training would forget the others if it
        were solved from this input.
        """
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
        """Return the model's biases for the input's ids, or zeros if it has none yet."""
        whole = self._whole_biases()
        rows, cols = (
            biases[positions]
            for biases, positions in zip(whole.sides, self._positions, strict=True)
        )
        return Biases(whole.mean, (rows, cols))

    def _whole_biases(self, part: Biases | None = None) -> Biases:
        """Return the whole model's biases, with `part` in place of those of the input's ids."""
        rows, cols = (np.zeros(len(ids), np.float32) for ids in self._whole.ids)
        for side, biases in enumerate((rows, cols)):
            if self._whole.biases is not None:
                biases[:] = self._whole.biases.sides[side]
            if part is not None:
                biases[self._positions[side]] = part.sides[side]
        latest = part or self._whole.biases
        return Biases(0.0 if latest is None else latest.mean, (rows, cols))

    def _rest(self, side: int) -> Rest:
        """Return the number and the Gramian of the model's rows on a side that the input lacks."""
        whole, in_model = self._whole.factors[side], self._positions[side]
        if isinstance(in_model, slice):
            return Rest()
        others = MatchedFactors(whole, np.setdiff1d(np.arange(len(whole)), in_model))
        return Rest(len(others), sum(map(gramian, others.chunks()), 0.0))

    @contextlib.contextmanager
    def _open_sweeper(
        self, method: str, client: Client | None, stop: StopCriteria
    ) -> Iterator[tuple[Sweeper, Top | None, bool]]:
        """Yield the sweeper, its way to rank, and whether the input is sure never to run out.

        A hand-written input_fn has no way to rank. If a number of sweeps or a tolerance is to end
        training, such an input is begun again whenever it ends.
        """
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
    """Return the opening of a warning if the input is under half of the earlier data, or None.

    The two are compared by their entries, or by their rows if the start was saved without counts.
    """
    has, had, unit = int(sweeper.counts(COLS).sum()), start.entries, "entries"
    if had is None:
        has, had, unit = len(sweeper.factors[ROWS]), start.rows, "rows"
    if has >= _SMALL_PART * had:
        return None
    return f"the input has {has:,} {unit}, and the model was trained on {had:,}"
