"""Reads a `wals_input_fn`, whose rows and columns are matched to the model's by id."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from inputfns.errors import InputError
from inputfns.wals.inputs.adapter import InputAdapter, Positions, RowBatch, RowBatches, SweepReader
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.entries import EntryTable
from inputfns.wals.matrices.ids import COLS, ROWS, SIDES, UNKNOWN_ID_REMEDY, Ids, IdTable
from inputfns.wals.matrices.matrix import Matrix
from inputfns.wals.resources import spans

SELECTION_ROWS = 1 << 14
_SELECTION_ENTRIES = 1 << 20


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


class ReindexedMatrix:
    """The matrix of the argument called `name`, matched by id to a model's id tables.

    Rows are selected in bounded memory, as copies that outlive the matrix's blocks. Their columns
    are the model's positions, and entries in columns that it lacks are dropped. Both tables are
    sorted, so each row's columns still ascend.
    """

    def __init__(self, matrix: Matrix, name: str, ids: Ids) -> None:
        self.matrix, self._name, self._ids = matrix, name, ids
        theirs = self._checked_ids(COLS)
        self._model_cols = None
        if not theirs.array.equals(ids[COLS].array):
            if all(a.array.equals(b.array) for a, b in zip(matrix.ids, ids[::-1], strict=True)):
                raise InputError(f"{name} is the model's matrix transposed.", "Swap row= and col=.")
            self._model_cols = ids[COLS].find(theirs.index).astype(np.int32)

    def require_known(self, side: int, remedy: str) -> None:
        self._ids[side].require(self.matrix.ids[side].index, SIDES[side], remedy)

    def model_rows(self) -> np.ndarray:
        """Return the model's position of each of the matrix's rows, or -1."""
        return self._ids[ROWS].find(self._checked_ids(ROWS).index)

    def own_rows(self, model_rows: np.ndarray) -> np.ndarray:
        """Return the matrix's position of each of these rows of the model, or -1."""
        return self._checked_ids(ROWS).find(self._ids[ROWS].index[model_rows])

    def select(
        self, rows: np.ndarray, max_rows: int = SELECTION_ROWS
    ) -> Iterator[tuple[np.ndarray, CSRBlock]]:
        """Yield `(which, the entries of rows[which])` by ascending row, where -1 has none."""
        order = np.argsort(rows, kind="stable")
        wanted = rows[order]
        done = int(np.searchsorted(wanted, 0))
        for span in spans(done, max_rows):
            yield order[span], CSRBlock.empty(span.stop - span.start, len(self._ids[COLS]))
        if done == len(rows):
            return
        for span, block in self.matrix.blocks(ROWS, int(wanted[done])):
            stop = int(np.searchsorted(wanted, span.stop))
            while done < stop:
                local = wanted[done : min(done + max_rows, stop)] - span.start
                ends = np.cumsum(block.indptr[local + 1] - block.indptr[local])
                count = max(1, int(np.searchsorted(ends, _SELECTION_ENTRIES, "right")))
                yield order[done : done + count], self._at_model_cols(block.take(local[:count]))
                done += count
            if done == len(rows):
                return

    def _at_model_cols(self, block: CSRBlock) -> CSRBlock:
        if self._model_cols is None:
            return block
        cols = self._model_cols[block.indices]
        kept = np.flatnonzero(cols >= 0)
        block = dataclasses.replace(block, indices=cols, num_cols=len(self._ids[COLS]))
        return block.with_entries(np.searchsorted(kept, block.indptr), kept)

    def _checked_ids(self, side: int) -> IdTable:
        theirs = self.matrix.ids[side]
        self._ids[side].require_same_kind(theirs, f"the {SIDES[side]} ids of {self._name}")
        return theirs
