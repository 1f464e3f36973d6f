"""Reads another matrix's entries at a model's positions, in bounded memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from inputfns.errors import InputError
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import COLS, ROWS, SIDES, Ids, IdTable
from inputfns.wals.matrices.matrix import Matrix

SELECTION_ROWS = 1 << 14
_SELECTION_ENTRIES = 1 << 20


class ReindexedMatrix:
    """The matrix of the argument called `name`, matched by id to a model's id tables.

    Selected rows are copies, so they outlive the matrix's blocks. Their columns are the model's
    positions, and entries in columns that it lacks are dropped. Both tables are sorted, so each
    row's columns still ascend.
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
        for first in range(0, done, max_rows):
            which = order[first : min(first + max_rows, done)]
            yield which, CSRBlock.empty(len(which), len(self._ids[COLS]))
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
