"""Reads a `wals_input_fn`, whose rows and columns are matched to the model's by id."""

from __future__ import annotations

import contextlib
import functools
from itertools import pairwise

import numpy as np

from inputfns.errors import InputError
from inputfns.wals.inputs.adapter import InputAdapter, Positions, RowBatch, RowBatches, SweepReader
from inputfns.wals.inputs.reindexing import ReindexedMatrix
from inputfns.wals.matrices.entries import EntryTable
from inputfns.wals.matrices.ids import COLS, ROWS, SIDES, UNKNOWN_ID_REMEDY, Ids
from inputfns.wals.matrices.matrix import Matrix


class MatrixAdapter(InputAdapter):
    """Cuts a matrix into steps of `batch_size` rows, for a model of `shape`."""

    is_endless = True

    def __init__(
        self,
        matrix: Matrix,
        table: EntryTable | None,
        batch_size: int | None,
        shape: tuple[int, int],
    ) -> None:
        self._matrix, self._table, self._batch_size, self._shape = matrix, table, batch_size, shape
        self.counts = functools.cache(matrix.counts)

    def initial_ids(self) -> Ids:
        if (shape := self._matrix.shape) != self._shape:
            raise InputError(
                f"the input has shape {shape} and the model {self._shape}.",
                "They are transposed: swap num_rows and num_cols, or row= and col=."
                if shape == self._shape[::-1]
                else "Build the model with *input_fn.shape, or give the input row_ids and col_ids.",
            )
        return self._matrix.ids

    def positions(self, model_ids: Ids, side: int) -> Positions:
        ids, known = self._matrix.ids[side], model_ids[side]
        if ids is known:
            return slice(None)
        found = known.require(ids.index, SIDES[side], UNKNOWN_ID_REMEDY)
        return slice(None) if np.array_equal(found, np.arange(len(known))) else found

    def for_cluster(self) -> tuple[Matrix, EntryTable | None]:
        return super().for_cluster() if self._batch_size else (self._matrix, self._table)

    def open_sweeps(self, repeat: bool) -> contextlib.AbstractContextManager[SweepReader]:
        return contextlib.nullcontext(self)

    def sweep(self, side: int, done: np.ndarray) -> RowBatches:
        step = self._batch_size or len(done)
        for span, block in self._matrix.blocks(side, int(np.argmin(done))):
            for run in unsolved_spans(done, span):
                start = run.start
                while start < run.stop:
                    step_end = min(start - start % step + step, len(done))
                    stop = min(step_end, run.stop)
                    part = block.slice(start - span.start, stop - span.start)
                    yield RowBatch(side, slice(start, stop), part, bool(done[stop:step_end].all()))
                    start = stop

    def eval_batches(self, model_ids: Ids, one_pass: bool, skip_unknown: bool) -> RowBatches:
        matrix = ReindexedMatrix(self._matrix, "input_fn", model_ids)
        for side in () if skip_unknown else (ROWS, COLS):
            matrix.require_known(side, "Leave out its entries, or pass unknown='skip'.")
        return self._batches(matrix, matrix.model_rows())

    def projection_batches(self, model_ids: Ids) -> RowBatches:
        matrix = ReindexedMatrix(self._matrix, "input_fn", model_ids)
        matrix.require_known(COLS, "Leave out its entries.")
        return self._batches(matrix, np.arange(self._matrix.shape[ROWS]))

    def _batches(self, matrix: ReindexedMatrix, positions: np.ndarray) -> RowBatches:
        """Yield the rows under these positions, except those whose position is -1."""
        for start, stop in pairwise(self._matrix.batch_edges(ROWS, self._batch_size)):
            rows = start + np.flatnonzero(positions[start:stop] >= 0)
            for which, block in matrix.select(rows):
                yield RowBatch(ROWS, positions[rows[which]], block, which[-1] == len(rows) - 1)


def unsolved_spans(done: np.ndarray, span: slice) -> list[slice]:
    """Return the runs of rows in a span that are not done."""
    changes = span.start + np.flatnonzero(np.diff(done[span], prepend=True, append=True))
    return [slice(*pair) for pair in changes.reshape(-1, 2).tolist()]
