"""Another matrix's entries at a model's positions, a bounded piece at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from inputfns.errors import InputError
from inputfns.wals.inputs.input_fn import matrix_of
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import IdTable
from inputfns.wals.matrices.matrix import COLS, ROWS, SIDES

SELECTION_ROWS = 1 << 14
_SELECTION_ENTRIES = 1 << 20


class ReindexedMatrix:
    """The `wals_input_fn` called `name`, read by id against a model's id tables.

    Pieces are copies, so they outlive the matrix's blocks. Their columns are the model's
    positions, and entries in columns that it lacks are dropped. Both tables are sorted, so each
    row's columns still ascend.
    """

    def __init__(self, input_fn: Any, name: str, ids: tuple[IdTable, IdTable]) -> None:
        self.matrix, self._name, self._ids = matrix_of(input_fn, name), name, ids
        theirs = self._like_the_model(COLS)
        self._places = None
        if not theirs.array.equals(ids[COLS].array):
            if all(
                a.array.equals(b.array) for a, b in zip(self.matrix.ids, ids[::-1], strict=True)
            ):
                raise InputError(f"{name} is the model's matrix transposed. Swap row= and col=.")
            self._places = ids[COLS].find(theirs.index).astype(np.int32)

    def model_rows(self) -> np.ndarray:
        """Return the model's position of each of the matrix's rows, or -1."""
        return self._ids[ROWS].find(self._like_the_model(ROWS).index)

    def own_rows(self, model_rows: np.ndarray) -> np.ndarray:
        """Return the matrix's position of each of these rows of the model, or -1."""
        return self._like_the_model(ROWS).find(self._ids[ROWS].index[model_rows])

    def pieces(
        self, rows: np.ndarray, most: int = SELECTION_ROWS
    ) -> Iterator[tuple[np.ndarray, CSRBlock]]:
        """Yield `(which, the entries of rows[which])` by ascending row, where -1 has none."""
        order = np.argsort(rows, kind="stable")
        wanted = rows[order]
        done = int(np.searchsorted(wanted, 0))
        for first in range(0, done, most):
            which = order[first : min(first + most, done)]
            yield which, CSRBlock.empty(len(which), len(self._ids[COLS]))
        if done == len(rows):
            return
        for span, block in self.matrix.blocks(ROWS, int(wanted[done])):
            stop = int(np.searchsorted(wanted, span.stop))
            while done < stop:
                local = wanted[done : min(done + most, stop)] - span.start
                ends = np.cumsum(block.indptr[local + 1] - block.indptr[local])
                count = max(1, int(np.searchsorted(ends, _SELECTION_ENTRIES, "right")))
                piece = self._copy(block, local[:count], np.r_[0, ends[:count]])
                yield order[done : done + count], piece
                done += count
            if done == len(rows):
                return

    def _copy(self, block: CSRBlock, rows: np.ndarray, indptr: np.ndarray) -> CSRBlock:
        entries = np.repeat(block.indptr[rows] - indptr[:-1], np.diff(indptr))
        entries += np.arange(len(entries))
        cols = block.indices[entries]
        if self._places is not None:
            cols = self._places[cols]
            kept = np.flatnonzero(cols >= 0)
            indptr, entries, cols = np.searchsorted(kept, indptr), entries[kept], cols[kept]
        weights = None if block.weights is None else block.weights[entries]
        return CSRBlock(indptr, cols, block.values[entries], weights, len(self._ids[COLS]))

    def _like_the_model(self, side: int) -> IdTable:
        theirs = self.matrix.ids[side]
        self._ids[side].require_like(theirs, f"the {SIDES[side]} ids of {self._name}")
        return theirs
