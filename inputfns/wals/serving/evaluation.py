"""`evaluate` and `predict`: batches of any input, against the fitted factors."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Generator, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from inputfns.errors import InputError
from inputfns.estimator.run_config import RunConfig
from inputfns.wals.inputs.batches import EndOfInput
from inputfns.wals.inputs.input_fn import WALSInputFn, batch_size_of
from inputfns.wals.inputs.reindexing import ReindexedMatrix
from inputfns.wals.inputs.tensor_sweeps import TensorSweepReader
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.matrix import COLS, ROWS, SIDES
from inputfns.wals.solving.losses import errors
from inputfns.wals.solving.objective import Objective, checked_weights
from inputfns.wals.solving.projection import Projector
from inputfns.wals.solving.solver import Weights, gramian, penalty, take_weights
from inputfns.wals.training.state import RWSE, ModelState


class _Part(NamedTuple):
    """Rows of one side, whose columns are the model's positions."""

    side: int
    rows: Any  # The model's positions, where the rows must be known to it.
    block: CSRBlock
    weights: Any
    ends_step: bool


_Parts = Generator[_Part, None, None]


class WALSEvaluator:
    """Reads inputs by id where they have ids, and else by position."""

    def __init__(self, state: ModelState, objective: Objective, config: RunConfig) -> None:
        self._state, self._objective, self._config = state, objective, config
        self._projectors: dict[int, Projector] = {}

    def projections(self, input_fn: Any) -> Iterator[np.ndarray]:
        """Yield the best factors for each row of the input."""
        if isinstance(input_fn, WALSInputFn):
            parts = self._matrix_parts(input_fn, known=False)
        else:
            parts = self._tensor_parts(input_fn, "infer", once=False)
        for part in parts:
            weights: Weights = 1.0 if self._objective.weighs_entries else 0.0
            if part.weights is not None and weights:
                given = part.weights if np.ndim(part.weights) else float(part.weights)
                weights = checked_weights("projection_weights", given, part.block.shape[0])
            yield from self._projector(part.side).project(part.block, weights)

    def evaluate(self, input_fn: Any, steps: int | None, skip: bool) -> dict[str, float]:
        """Return the means over `steps` batches, or the figures of all rows as one batch.

        `skip` leaves out the entries that have an id which the model lacks.
        """
        factors = self._state.factors
        gramians = [gramian(each) for each in factors]
        penalties = [self._penalty(side) for side in (ROWS, COLS)]
        batches: list[tuple[int, np.ndarray]] = []
        ended = True
        if isinstance(input_fn, WALSInputFn):
            parts = self._matrix_parts(input_fn, known=True, skip=skip)
        else:
            parts = self._tensor_parts(input_fn, "eval", once=steps is None)
        with contextlib.closing(parts):
            for part in parts:
                if part.block.shape[0]:
                    sums = self._sums(part, gramians[1 - part.side])
                    batches.append((part.side, sums if ended else sums + batches.pop()[1]))
                    ended = False
                ended = ended or (steps is not None and part.ends_step)
                if ended and len(batches) == steps:
                    break
        *_, stored, entries = sum((sums for _, sums in batches), np.zeros(6))
        if not entries:
            raise InputError("input_fn gave no entry to evaluate.", "Check its data and filters.")
        losses = []
        for side, sums in batches:
            error, own, weight = sums[1:4] * len(factors[side]) / sums[0]
            losses.append((error + own + penalties[1 - side], math.sqrt(error / (weight or 1))))
        loss, rwse = np.mean(losses, axis=0).tolist()
        return {"loss": loss, RWSE: rwse, "rmse": math.sqrt(stored / entries)}

    def _sums(self, part: _Part, fixed_gramian: np.ndarray) -> np.ndarray:
        """Return the rows; their error, regularization and weights when solved anew; and the
        squared error and number of their entries under the model's own factors."""
        (side, rows, block, *_), objective = part, self._objective
        fixed, weights = self._state.factors[1 - side], take_weights(objective.weights[side], rows)
        solved = self._projector(side).project(block, weights)
        against = (fixed, fixed_gramian, len(fixed), objective.unobserved_weight)
        new, old = (
            errors(block, each, *against, weights, objective.weights[1 - side])
            for each in (solved, self._state.factors[side][rows])
        )
        own = penalty(solved, objective.penalties(block.counts(), len(fixed)))
        return np.array([len(solved), new.weighted, own, new.weights, old.stored, old.entries])

    def _penalty(self, side: int) -> float:
        """Return the regularization of a whole side."""
        if self._objective.regularization_exponent:  # It rests on the counts of the training data.
            return float(self._state.progress.penalties[side])
        return penalty(self._state.factors[side], self._objective.regularization)

    def _projector(self, side: int) -> Projector:
        if side not in self._projectors:
            self._projectors[side] = Projector(self._state.factors[1 - side], self._objective, side)
        return self._projectors[side]

    def _matrix_parts(self, input_fn: WALSInputFn, known: bool, skip: bool = False) -> _Parts:
        matched, state = ReindexedMatrix(input_fn, "input_fn", self._state.ids), self._state
        matrix = matched.matrix
        for side in () if skip else (ROWS, COLS) if known else (COLS,):
            remedy = "Leave out its entries" + (", or pass unknown='skip'." if known else ".")
            state.ids[side].require(matrix.ids[side].index, SIDES[side], remedy)
        positions = matched.model_rows() if known else np.zeros(matrix.shape[ROWS], int)
        for start, stop in pairwise(matrix.batch_edges(ROWS, batch_size_of(input_fn))):
            rows = start + np.flatnonzero(positions[start:stop] >= 0)
            for which, block in matched.pieces(rows):
                yield _Part(ROWS, positions[rows[which]], block, None, which[-1] == len(rows) - 1)

    def _tensor_parts(self, input_fn: Callable[..., Any], mode: str, once: bool) -> _Parts:
        """Yield the batches as they come, or else each row `once`."""
        from inputfns.wals.inputs.input_session import InputSession

        shape = (len(self._state.ids[ROWS]), len(self._state.ids[COLS]))
        with contextlib.closing(InputSession(input_fn, mode, self._config, shape)) as source:
            if once:
                side = source.side()
                done = np.zeros(shape[side], bool)
                with contextlib.suppress(EndOfInput):
                    for rows, block in TensorSweepReader(source, shape, repeat=False).new_rows(
                        side, done
                    ):
                        done[rows] = True
                        yield _Part(side, rows, block, None, True)
                return
            while request := source.request(bounded=mode == "eval"):
                yield _Part(request.side, *request.batch, request.weights, True)
                if source.constant:
                    return
