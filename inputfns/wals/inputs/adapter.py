"""What training and evaluation need from an input, and how a `wals_input_fn` gives it.

A model reads every input through an `InputAdapter`, as batches of whole rows. `MatrixAdapter`
serves a `wals_input_fn` straight from its blocks, without TensorFlow, and `TensorAdapter` serves a
hand-written input_fn. `adapter_for` chooses between them.

A matrix's rows and columns are matched to the model's by id. Training stays in the input's
positions, and `fitting.Submodel` maps the factors. Evaluation and ranking read the matrix through a
`ReindexedMatrix`, which maps its columns to the model's.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import pandas as pd

from inputfns.errors import InputError
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import COLS, ROWS, SIDES, UNKNOWN_ID_REMEDY, Ids, IdTable
from inputfns.wals.matrices.matrix import Matrix
from inputfns.wals.resources import spans

Positions: TypeAlias = np.ndarray | slice

# The most rows and entries that `select` yields at a time. A longer row still comes whole.
SELECTION_ROWS = 1 << 14
_SELECTION_ENTRIES = 1 << 20
_FEW_RUNS = 8  # Unsolved rows that lie in more stretches are copied into one batch.


class RowBatch(NamedTuple):
    """Whole rows of one side: row i of `block` is row `rows[i]`."""

    side: int
    rows: Positions
    block: CSRBlock
    ends_step: bool = True  # A step may take several of these.
    projection_weights: np.ndarray | None = None  # The rows' weights, from PROJECTION_WEIGHTS.


RowBatches: TypeAlias = Generator[RowBatch, None, None]


class EndOfInput(Exception):
    """The input ran out in mid-sweep, and is not to be read again."""


class SweepReader(Protocol):
    """An input that is open for training."""

    is_endless: bool  # Whether it is certain that the input never runs out.

    def sweep(self, side: int, done: np.ndarray) -> RowBatches:
        """Yield the rows of a side that `done` does not mark. The caller marks each batch's."""

    def counts(self, side: int) -> np.ndarray:
        """Return the number of entries in each row of a side, after a sweep of the other."""


class InputAdapter(abc.ABC):
    """An input_fn, as one model reads it."""

    matrix: Matrix | None = None
    """All its entries, unless it is written by hand."""

    @property
    def id_names(self) -> tuple[str, str] | None:
        """The columns of its table that hold the ids."""
        return None

    @abc.abstractmethod
    def initial_ids(self) -> Ids:
        """Return the ids that the model stores at its first fit."""

    @abc.abstractmethod
    def positions(self, model_ids: Ids, side: int) -> Positions:
        """Return the model's position of each row of a side, or `slice(None)` if they agree."""

    @abc.abstractmethod
    def open_sweeps(self, repeat: bool) -> AbstractContextManager[SweepReader]:
        """Start to read for training. `repeat` begins the input again whenever it ends."""

    @abc.abstractmethod
    def eval_batches(self, model_ids: Ids, one_pass: bool, skip_unknown: bool) -> RowBatches:
        """Yield batches whose rows and columns are the model's positions.

        `one_pass` gives each row once, even of an input that repeats. `skip_unknown` leaves out ids
        that the model lacks, which otherwise raise.
        """

    @abc.abstractmethod
    def projection_batches(self, model_ids: Ids) -> RowBatches:
        """Yield batches whose columns are the model's positions. Their rows may be new."""

    def for_cluster(self) -> Matrix:
        """Return what Dask workers build their blocks from. By default, refuse the input."""
        raise InputError(
            "with a client, workers read the input and a step is a whole sweep.",
            "Pass a wals_input_fn without batch_size.",
        )


@dataclasses.dataclass(eq=False)
class MatrixAdapter(InputAdapter):
    """Cuts a matrix into steps of `batch_size` rows, for a model of `shape`."""

    matrix: Matrix = dataclasses.field()
    batch_size: int | None
    shape: tuple[int, int]
    is_endless = True

    def __post_init__(self) -> None:
        self.counts = functools.cache(self.matrix.counts)

    @property
    def id_names(self) -> tuple[str, str] | None:
        return self.matrix.table and self.matrix.table.names.ids

    def initial_ids(self) -> Ids:
        if (shape := self.matrix.shape) != self.shape:
            raise InputError(
                f"the input has shape {shape} and the model {self.shape}.",
                "They are transposed: swap num_rows and num_cols, or row= and col=."
                if shape == self.shape[::-1]
                else "Build the model with *input_fn.shape, or give the input row_ids and col_ids.",
            )
        return self.matrix.ids

    def positions(self, model_ids: Ids, side: int) -> Positions:
        ids, known = self.matrix.ids[side], model_ids[side]
        if ids is known:
            return slice(None)
        found = known.require(ids.index, SIDES[side], UNKNOWN_ID_REMEDY)
        return slice(None) if np.array_equal(found, np.arange(len(known))) else found

    def for_cluster(self) -> Matrix:
        return super().for_cluster() if self.batch_size else self.matrix

    def open_sweeps(self, repeat: bool) -> contextlib.AbstractContextManager[SweepReader]:
        return contextlib.nullcontext(self)

    def sweep(self, side: int, done: np.ndarray) -> RowBatches:
        """Yield the rows that `done` does not mark, as batches that lie within one block each.

        Training steps end at multiples of `batch_size`, wherever the blocks end. With a
        `batch_size` of 4 and blocks of the rows 0:6 and 6:10, the batches are 0:4, 4:6, 6:8 and
        8:10, and all but the second end a step. Without a `batch_size`, the sweep is one step.
        """
        step = self.batch_size or len(done)
        for span, block in self.matrix.blocks(side, int(np.argmin(done))):
            stretches = unsolved_spans(done, span)
            if len(stretches) > _FEW_RUNS and not self.batch_size:
                rows = np.flatnonzero(~done[span])
                is_last = bool(done[span.stop :].all())
                yield RowBatch(side, span.start + rows, block.take(rows), is_last)
                continue
            for stretch in stretches:
                start = stretch.start
                while start < stretch.stop:
                    step_end = min(start - start % step + step, len(done))
                    stop = min(step_end, stretch.stop)
                    part = block.slice(start - span.start, stop - span.start)
                    yield RowBatch(side, slice(start, stop), part, bool(done[stop:step_end].all()))
                    start = stop

    def eval_batches(self, model_ids: Ids, one_pass: bool, skip_unknown: bool) -> RowBatches:
        matrix = ReindexedMatrix(self.matrix, "input_fn", model_ids)
        for side in () if skip_unknown else (ROWS, COLS):
            matrix.require_known(side, "Leave out its entries, or pass unknown='skip'.")
        return self._batches(matrix, matrix.model_rows())

    def projection_batches(self, model_ids: Ids) -> RowBatches:
        matrix = ReindexedMatrix(self.matrix, "input_fn", model_ids)
        matrix.require_known(COLS, "Leave out its entries.")
        return self._batches(matrix, np.arange(self.matrix.shape[ROWS]))

    def _batches(self, matrix: ReindexedMatrix, positions: np.ndarray) -> RowBatches:
        """Yield the matrix's rows in order, in steps of `batch_size`.

        Row i is called `positions[i]` in its batch, and is left out if that is -1.
        """
        for start, stop in pairwise(self.matrix.batch_edges(ROWS, self.batch_size)):
            rows = start + np.flatnonzero(positions[start:stop] >= 0)
            for which, block in matrix.select(rows):
                yield RowBatch(ROWS, positions[rows[which]], block, which[-1] == len(rows) - 1)


def unsolved_spans(done: np.ndarray, span: slice) -> list[slice]:
    """Return the stretches of rows in a span that are not done.

    If only the rows 0 and 3 of five are done, those are 1:3 and 4:5.
    """
    changes = span.start + np.flatnonzero(np.diff(done[span], prepend=True, append=True))
    return [slice(*pair) for pair in changes.reshape(-1, 2).tolist()]


class ReindexedMatrix:
    """The matrix of the argument called `name`, matched by id to a model's id tables.

    Rows are selected in bounded memory. Their columns are the model's positions, and entries in
    columns that it lacks are dropped. Both tables are sorted, so each row's columns still ascend.
    """

    def __init__(self, matrix: Matrix, name: str, ids: Ids) -> None:
        self.matrix, self.name, self._ids = matrix, name, ids
        theirs = self._checked_ids(COLS)
        self._model_cols = None  # Each column's model position or -1. None if the ids are equal.
        if not theirs.array.equals(ids[COLS].array):
            if all(a.array.equals(b.array) for a, b in zip(matrix.ids, ids[::-1], strict=True)):
                raise InputError(f"{name} is the model's matrix transposed.", "Swap row= and col=.")
            self._model_cols = ids[COLS].find(theirs.index).astype(np.int32)

    def require_known(self, side: int, remedy: str) -> None:
        self._ids[side].require(self.matrix.ids[side].index, SIDES[side], remedy)

    def model_rows(self) -> np.ndarray:
        """Return the model's position of each of the matrix's rows, or -1."""
        return self._ids[ROWS].find(self._checked_ids(ROWS).index)

    def own_rows(self, row_ids: pd.Index) -> np.ndarray:
        """Return the matrix's position of each of these ids, or -1."""
        return self._checked_ids(ROWS).find(row_ids)

    def select(
        self, rows: np.ndarray, max_rows: int = SELECTION_ROWS
    ) -> Iterator[tuple[np.ndarray, CSRBlock]]:
        """Yield `(which, block)`, where row i of the block is the matrix's row `rows[which[i]]`.

        The rows come in ascending order, so each of the matrix's blocks is loaded at most once. A
        row of -1 has no entries, and those come first. For the rows `[5, -1, 2]`, `which` is `[1]`
        with an empty row, and then `[2, 0]` with the rows 2 and 5 if one block has both.
        """
        order = np.argsort(rows, kind="stable")
        wanted = rows[order]
        # `done` counts the rows of `wanted` that are dealt with, which are first those of -1.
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
        return block.renumbered(self._model_cols, len(self._ids[COLS]))

    def _checked_ids(self, side: int) -> IdTable:
        theirs = self.matrix.ids[side]
        self._ids[side].require_same_kind(theirs, f"the {SIDES[side]} ids of {self.name}")
        return theirs
