"""One call of `fit`: the factors to start from, and the sweeper that suits the input."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from inputfns.errors import InputError
from inputfns.estimator.run_config import RunConfig
from inputfns.wals.inputs.batches import MatrixSweepReader
from inputfns.wals.inputs.input_fn import WALSInputFn, batch_size_of, matrix_of
from inputfns.wals.inputs.tensor_sweeps import TensorSweepReader
from inputfns.wals.kernels.dense import aligned
from inputfns.wals.matrices.ids import IdTable
from inputfns.wals.matrices.matrix import COLS, ROWS, Matrix
from inputfns.wals.parallelism import spans
from inputfns.wals.solving.objective import Objective
from inputfns.wals.solving.solver import take_weights
from inputfns.wals.training.loop import StopCriteria, Sweeper
from inputfns.wals.training.state import ModelState, TrainingProgress
from inputfns.wals.training.sweeper import LocalSweeper


def first_state(
    input_fn: Any, shape: tuple[int, int], dimension: int, init: tuple[Any, Any], seed: int
) -> ModelState:
    """Return the state before any sweep. An `init` of None is a random start."""
    if isinstance(input_fn, WALSInputFn):
        matrix = matrix_of(input_fn, "input_fn")
        _require_shape(matrix, shape)
        ids = matrix.ids
    else:
        ids = (IdTable.counting(shape[ROWS]), IdTable.counting(shape[COLS]))
    rows, cols = (stored(each, (n, dimension)) for each, n in zip(init, shape, strict=True))
    # Random rows stay zero: the first sweep replaces them unread, and zero is its nearest start.
    if init[COLS] is None:
        random = np.random.default_rng(seed)
        for span in spans(len(cols), 1 << 14):
            cols[span] = random.standard_normal(cols[span].shape, np.float32)
    return ModelState(ids, (rows, cols), TrainingProgress(random_cols=init[COLS] is None))


def working_copy(state: ModelState) -> ModelState:
    """Return a state that training may change."""
    rows, cols = (stored(each, each.shape) for each in state.factors)
    return ModelState(state.ids, (rows, cols), state.progress.copy())


def stored(factors: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    """Return a copy of the factors, or zeros, in memory that the solver can borrow."""
    view = aligned(*shape)[: shape[0], : shape[1]]
    if factors is not None:
        view[:] = factors
    return view


def places_of(input_fn: Any, state: ModelState) -> list[Any]:
    """Return where the input's rows, and its columns, lie in the model."""
    places: list[Any] = [slice(None), slice(None)]
    if isinstance(input_fn, WALSInputFn):
        for side, ids in enumerate(matrix_of(input_fn, "input_fn").ids):
            if ids is not state.ids[side]:
                found = state.positions(side, ids.index)
                if not np.array_equal(found, np.arange(len(state.ids[side]))):
                    places[side] = found
    return places


class Submodel:
    """The part of a model that an input covers: a table may lack some of the model's ids.

    Its `factors`, `objective` and `progress` are in the input's positions.
    """

    def __init__(self, input_fn: Any, state: ModelState, objective: Objective) -> None:
        self._whole = state
        self._places = places_of(input_fn, state)
        rows, cols = (
            each if isinstance(at, slice) else stored(each[at], (len(at), each.shape[1]))
            for each, at in zip(state.factors, self._places, strict=True)
        )
        self.factors = (rows, cols)
        weights = tuple(map(take_weights, objective.weights, self._places))
        self.objective = dataclasses.replace(objective, weights=(weights[ROWS], weights[COLS]))
        self.progress = state.progress.copy()
        if (done := self.progress.done) is not None:
            self.progress.done = mine = done[self._places[self.progress.completed_sweeps % 2]]
            if mine.all() or mine.sum() < done.sum():
                self.progress.begin_sweep()  # It was begun on other ids.

    def whole_state(self) -> ModelState:
        """Bring the model's factors up to date, and return its state."""
        ids, factors, progress = self._whole.ids, self._whole.factors, self.progress.copy()
        for whole, at, part in zip(factors, self._places, self.factors, strict=True):
            if part is not whole:
                whole[at] = part
        if (mine := progress.done) is not None:
            side = progress.completed_sweeps % 2
            progress.done = np.zeros(len(factors[side]), bool)
            progress.done[self._places[side]] = mine
        return ModelState(ids, factors, progress)


@contextlib.contextmanager
def open_sweeper(
    input_fn: Any,
    problem: Submodel,
    method: str,
    client: Any,
    config: RunConfig,
    limits: StopCriteria,
) -> Iterator[Sweeper]:
    """Yield the sweeper of any input, once it is clear that training can end."""
    endless = InputError("training would never end.", "Pass max_sweeps, such as max_sweeps=20.")
    unlimited = limits == StopCriteria(None, None, None)
    task = (problem.factors, problem.objective, method)
    if isinstance(input_fn, WALSInputFn) and unlimited:
        raise endless
    if client is not None:
        from inputfns.wals.cluster.sweeper import ClusterSweeper

        if not isinstance(input_fn, WALSInputFn) or batch_size_of(input_fn) is not None:
            raise InputError(
                "with a client, workers read the input and a step is a whole sweep.",
                "Pass a wals_input_fn without batch_size.",
            )
        yield ClusterSweeper(input_fn, client, *task)
    elif isinstance(input_fn, WALSInputFn):
        yield LocalSweeper(
            MatrixSweepReader(matrix_of(input_fn, "input_fn"), batch_size_of(input_fn)), *task
        )
    else:
        from inputfns.wals.inputs.input_session import InputSession

        shape = (len(problem.factors[ROWS]), len(problem.factors[COLS]))
        with contextlib.closing(InputSession(input_fn, "train", config, shape)) as source:
            if source.constant and unlimited:
                raise endless
            repeat = (limits.sweeps, limits.tolerance) != (None, None)
            yield LocalSweeper(TensorSweepReader(source, shape, repeat), *task)


def _require_shape(matrix: Matrix, shape: tuple[int, int]) -> None:
    if matrix.shape != shape:
        remedy = (
            "They are transposed: swap num_rows and num_cols, or row= and col=."
            if matrix.shape == shape[::-1]
            else "Build the model with *input_fn.shape, or give the input row_ids and col_ids."
        )
        raise InputError(f"the input has shape {matrix.shape} and the model {shape}.", remedy)
