"""One call of `fit`: the factors to start from, the part that the input covers, and the sweeper."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from inputfns.wals.inputs.adapter import InputAdapter
from inputfns.wals.kernels.dense import aligned, aligned_copy
from inputfns.wals.matrices.ids import COLS, ROWS, Ids
from inputfns.wals.resources import spans
from inputfns.wals.solving.objective import Objective, take_weights
from inputfns.wals.training.loop import LocalSweeper, StopCriteria, Sweeper
from inputfns.wals.training.state import ModelState, TrainingProgress

if TYPE_CHECKING:
    from distributed import Client


def initial_state(
    ids: Ids, dimension: int, init: Sequence[np.ndarray | None], seed: int
) -> ModelState:
    """Return the state before any sweep. An `init` of None is a random start."""
    rows, cols = (
        aligned(count, dimension)[:count, :dimension] if given is None else aligned_copy(given)
        for given, count in zip(init, map(len, ids), strict=True)
    )
    # Random rows stay zero: the first sweep replaces them unread, and zero is its nearest start.
    if init[COLS] is None:
        random = np.random.default_rng(seed)
        for span in spans(len(cols), 1 << 14):
            cols[span] = random.standard_normal(cols[span].shape, np.float32)
    return ModelState(ids, (rows, cols), TrainingProgress(random_cols=init[COLS] is None))


class Submodel:
    """The part of a model that an input covers: a table may lack some of the model's ids.

    Its `factors`, `objective` and `progress` are in the input's positions.
    """

    def __init__(self, adapter: InputAdapter, state: ModelState, objective: Objective) -> None:
        self._adapter, self._whole = adapter, state
        self._positions = [adapter.positions(state.ids, side) for side in (ROWS, COLS)]
        rows, cols = (
            each if isinstance(at, slice) else aligned_copy(each[at])
            for each, at in zip(state.factors, self._positions, strict=True)
        )
        self.factors = (rows, cols)
        row_weights, col_weights = map(take_weights, objective.weights, self._positions)
        self.objective = dataclasses.replace(objective, weights=(row_weights, col_weights))
        self.progress = state.progress.copy()
        if (done := self.progress.done) is not None:
            self.progress.done = covered = done[self._positions[self.progress.side]]
            if covered.all() or covered.sum() < done.sum():
                self.progress.begin_sweep()  # It was begun on other ids.

    def whole_state(self) -> ModelState:
        """Bring the model's factors up to date, and return its state."""
        factors, progress = self._whole.factors, self.progress.copy()
        for whole, at, part in zip(factors, self._positions, self.factors, strict=True):
            if part is not whole:
                whole[at] = part
        if (covered := progress.done) is not None:
            progress.done = np.zeros(len(factors[progress.side]), bool)
            progress.done[self._positions[progress.side]] = covered
        return ModelState(self._whole.ids, factors, progress)

    @contextlib.contextmanager
    def open_sweeper(
        self, method: str, client: Client | None, stop: StopCriteria
    ) -> Iterator[Sweeper]:
        """Yield the sweeper, once it is clear that training can end."""
        if client is not None:
            from inputfns.wals.cluster import ClusterSweeper, remote_sides

            stop.require_any()
            sides = remote_sides(*self._adapter.for_cluster(), client)
            yield ClusterSweeper(self.factors, self.objective, method, client, sides)
            return
        repeat = stop.sweeps is not None or stop.tolerance is not None
        with self._adapter.open_sweeps(repeat) as reader:
            if reader.is_endless:
                stop.require_any()
            yield LocalSweeper(self.factors, self.objective, method, reader)
