"""Reads a hand-written input_fn, whose sparse tensors give rows and columns by position."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator

import numpy as np

from inputfns.errors import InputError
from inputfns.estimator.run_config import RunConfig
from inputfns.wals.inputs.adapter import EndOfInput, InputAdapter, RowBatch, RowBatches
from inputfns.wals.inputs.features import INPUTS
from inputfns.wals.inputs.input_session import InputSession
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import COLS, ROWS, Ids, IdTable

# The first sweep of a side stops waiting for new rows once the others have come so many times more.
_ROUNDS = 3
_ROUNDS_IF_MISSING = 30  # The same, if the other side has shown that an absent row has entries.


class TensorAdapter(InputAdapter):
    def __init__(
        self, input_fn: Callable[..., object], shape: tuple[int, int], config: RunConfig
    ) -> None:
        self._input_fn, self._shape, self._config = input_fn, shape, config

    def initial_ids(self) -> Ids:
        return IdTable.of_positions(self._shape[ROWS]), IdTable.of_positions(self._shape[COLS])

    def positions(self, model_ids: Ids, side: int) -> slice:
        return slice(None)

    @contextlib.contextmanager
    def open_sweeps(self, repeat: bool) -> Iterator[TensorSweepReader]:
        with self._open("train") as session:
            yield TensorSweepReader(session, repeat)

    def eval_batches(self, model_ids: Ids, one_pass: bool, skip_unknown: bool) -> RowBatches:
        return self._each_row_once() if one_pass else self._batches("eval")

    def projection_batches(self, model_ids: Ids) -> RowBatches:
        return self._batches("infer")

    def _open(self, mode: str) -> contextlib.closing[InputSession]:
        return contextlib.closing(InputSession(self._input_fn, mode, self._config, self._shape))

    def _batches(self, mode: str) -> RowBatches:
        with self._open(mode) as session:
            while batch := session.chosen_batch():
                yield batch
                if session.constant:
                    return

    def _each_row_once(self) -> RowBatches:
        with self._open("eval") as session, contextlib.suppress(EndOfInput):
            side = session.peek_side()
            done = np.zeros(self._shape[side], bool)
            for batch in TensorSweepReader(session, repeat=False).new_rows(side, done):
                done[batch.rows] = True
                yield batch


class TensorSweepReader:
    """The `SweepReader` of an input that does not say where a pass over the matrix ends.

    Rows that never come have no entries, and are solved as such.
    """

    def __init__(self, session: InputSession, repeat: bool) -> None:
        self._session, self._repeat, self.is_endless = session, repeat, session.constant
        # Each row's entries: as it first came, and as the other side's batches count them.
        self._own_counts = [np.zeros(size, np.int64) for size in session.shape]
        self._cross_counts = [np.zeros(size, np.int64) for size in session.shape]
        self._swept = [False, False]
        self._warned = False

    def counts(self, side: int) -> np.ndarray:
        return self._cross_counts[side]

    def sweep(self, side: int, done: np.ndarray) -> RowBatches:
        yield from self.new_rows(side, done)
        # Another process may have begun the sweep, and solved rows that this one has not met.
        if not self._swept[side] and self._own_counts[side][done].all():
            self._swept[side] = True
            self._check(side)
        if len(absent := np.flatnonzero(~done)):
            block = CSRBlock.empty(len(absent), self._session.shape[1 - side])
            yield RowBatch(side, absent, block, ends_step=False)

    def new_rows(self, side: int, done: np.ndarray) -> RowBatches:
        """Yield the rows that `done` does not mark, until no more are to be expected."""
        expected = self._own_counts[side] > 0 if self._swept[side] else np.ones(len(done), bool)
        left, solved = int((expected & ~done).sum()), int(done.sum())
        repeats = empties = ends = 0
        while left and ends < 2 and empties <= _ROUNDS * len(done):
            batch = self._session.batch(side)
            if batch is None:
                if not self._repeat:
                    raise EndOfInput
                self._session.restart()
                ends += 1
                continue
            self._count_entries(side, batch)
            new = ~done[batch.rows]
            if new.any():
                if not new.all():
                    kept = np.flatnonzero(new)
                    batch = RowBatch(side, np.asarray(batch.rows)[kept], batch.block.take(kept))
                left -= int(expected[batch.rows].sum())
                solved, repeats, empties = solved + batch.block.shape[0], 0, 0
                yield batch
                continue
            repeats, empties = repeats + len(new), empties + (not len(new))
            if repeats >= _ROUNDS * max(solved, 1):
                missing = (self._cross_counts[side] + self._own_counts[side])[~done].any()
                if not missing or repeats >= _ROUNDS_IF_MISSING * solved:
                    break
        if absent := np.flatnonzero((self._own_counts[side] > 0) & ~done).tolist():
            raise InputError(
                f"row {absent[0]} of {INPUTS[side]} came in one sweep and not in the next.",
                "Give every row in each pass over the data.",
            )

    def _count_entries(self, side: int, batch: RowBatch) -> None:
        counts, before = batch.block.counts(), self._own_counts[side][batch.rows]
        first = before == 0
        if first.any():
            self._own_counts[side][batch.rows] = np.where(first, counts, before)
            cols = batch.block.indices[np.repeat(first, counts)]
            np.add.at(self._cross_counts[1 - side], cols, 1)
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
        if not self._own_counts[side].any():
            raise InputError(f"{INPUTS[side]} has no entries.", "Check the data of input_fn.")
        for each in (ROWS, COLS) if all(self._swept) else ():
            missing = (self._cross_counts[each] > 0) & (self._own_counts[each] == 0)
            if missing.any():
                raise InputError(
                    f"{INPUTS[1 - each]} has entries in column {np.argmax(missing)}, but that row "
                    f"never came in {INPUTS[each]}.",
                    "INPUT_COLS must be the transpose, and a batch must keep its rows' true "
                    "numbers. No last batch may be dropped: a queue needs "
                    "allow_smaller_final_batch=True. wals_input_fn sees to all three.",
                )
