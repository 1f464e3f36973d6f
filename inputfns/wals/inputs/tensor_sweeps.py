"""Sweeps from a hand-written input_fn, which does not say where a pass over the matrix ends."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from inputfns.errors import InputError
from inputfns.wals.inputs.batches import EndOfInput, Piece
from inputfns.wals.inputs.features import INPUTS
from inputfns.wals.matrices.batch import Batch
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.matrix import COLS, ROWS

if TYPE_CHECKING:
    from inputfns.wals.inputs.input_session import InputSession

# The first sweep of a side stops waiting for new rows once the others have come so many times more.
_ROUNDS = 3
_ROUNDS_WHEN_OWED = 30  # The same, if the other side has shown that an absent row has entries.


class TensorSweepReader:
    """A `Feed`. Rows that never come have no entries, and are solved as such.

    Args:
        source: The running input_fn.
        shape: The model's.
        repeat: Whether to begin the input again when it ends.
    """

    def __init__(self, source: InputSession, shape: tuple[int, int], repeat: bool) -> None:
        self._source, self._shape, self._repeat = source, shape, repeat
        self._own = [np.zeros(size, np.int64) for size in shape]  # Entries, as a row first came.
        self._named = [np.zeros(size, np.int64) for size in shape]  # The other side's count.
        self._swept = [False, False]
        self._warned = False

    def counts(self, side: int) -> np.ndarray:
        return self._named[side]

    def pieces(self, side: int, done: np.ndarray) -> Iterator[Piece]:
        for rows, block in self.new_rows(side, done):
            yield Piece(rows, block, True)
        # Another process may have begun the sweep, and solved rows that this one has not met.
        if not self._swept[side] and self._own[side][done].all():
            self._swept[side] = True
            self._check(side)
        if len(absent := np.flatnonzero(~done)):
            yield Piece(absent, CSRBlock.empty(len(absent), self._shape[1 - side]), False)

    def new_rows(self, side: int, done: np.ndarray) -> Iterator[Batch]:
        """Yield the rows that `done` does not mark, until no more are to be expected."""
        expected = self._own[side] > 0 if self._swept[side] else np.ones(len(done), bool)
        left, solved = int((expected & ~done).sum()), int(done.sum())
        repeats = empties = ends = 0
        while left and ends < 2 and empties <= _ROUNDS * len(done):
            batch = self._source.batch(side)
            if batch is None:
                if not self._repeat:
                    raise EndOfInput
                self._source.restart()
                ends += 1
                continue
            self._note(side, batch)
            new = ~done[batch.rows]
            if new.any():
                batch = batch if new.all() else _only(batch, new)
                left -= int(expected[batch.rows].sum())
                solved, repeats, empties = solved + batch.block.shape[0], 0, 0
                yield batch
                continue
            repeats, empties = repeats + len(new), empties + (not len(new))
            if repeats >= _ROUNDS * max(solved, 1):
                owed = (self._named[side] + self._own[side])[~done].any()
                if not owed or repeats >= _ROUNDS_WHEN_OWED * solved:
                    break
        if absent := np.flatnonzero((self._own[side] > 0) & ~done).tolist():
            raise InputError(
                f"row {absent[0]} of {INPUTS[side]} came in one sweep and not in the next.",
                "Give every row in each pass over the data.",
            )

    def _note(self, side: int, batch: Batch) -> None:
        counts, before = batch.block.counts(), self._own[side][batch.rows]
        first = before == 0
        if first.any():
            self._own[side][batch.rows] = np.where(first, counts, before)
            np.add.at(self._named[1 - side], batch.block.indices[np.repeat(first, counts)], 1)
        changed = ~first & (counts != before)
        if changed.any() and not self._warned:
            self._warned, at = True, int(np.argmax(changed))
            warnings.warn(
                f"row {np.asarray(batch.rows)[at]} of {INPUTS[side]} came with {before[at]} "
                f"entries, then with {counts[at]}. A row is solved from one batch: give it whole "
                "and under its true number, as wals_input_fn does.",
                stacklevel=1,
            )

    def _check(self, side: int) -> None:
        """Raise if the two tensors cannot be one matrix and its transpose."""
        if not self._own[side].any():
            raise InputError(f"{INPUTS[side]} has no entries.", "Check the data of input_fn.")
        for each in (ROWS, COLS) if all(self._swept) else ():
            missing = (self._named[each] > 0) & (self._own[each] == 0)
            if missing.any():
                raise InputError(
                    f"{INPUTS[1 - each]} has entries in column {np.argmax(missing)}, but that row "
                    f"never came in {INPUTS[each]}. INPUT_COLS must be the transpose, and a batch "
                    "must keep its rows' true numbers. No last batch may be dropped: a queue needs "
                    "allow_smaller_final_batch=True. wals_input_fn sees to all three."
                )


def _only(batch: Batch, kept: np.ndarray) -> Batch:
    block, entries = batch.block, np.repeat(kept, batch.block.counts())
    indptr = np.r_[0, np.cumsum(block.counts()[kept])]
    part = CSRBlock(indptr, block.indices[entries], block.values[entries], None, block.num_cols)
    return Batch(np.asarray(batch.rows)[kept], part)
