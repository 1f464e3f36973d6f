"""Reads a hand-written input_fn, whose sparse tensors give rows and columns by position.

The input_fn runs in a graph and a session of its own, and its batches are fetched as NumPy arrays.
Such an input may repeat for ever and shuffle, and does not say where a pass over the matrix ends. A
row without entries never comes at all. So `TensorSweepReader` learns which rows to expect during
the first sweep of each side, and checks that the two tensors are one matrix and its transpose.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np
import tensorflow as tf

from inputfns.errors import InputError, listed
from inputfns.estimator.calling import call_input_fn
from inputfns.estimator.model import ModelInput
from inputfns.estimator.run_config import RunConfig
from inputfns.support.nests import Nest
from inputfns.support.user_warnings import warn
from inputfns.tensors.failures import original_errors
from inputfns.tensors.graph_utils import varies
from inputfns.wals.inputs.adapter import EndOfInput, InputAdapter, RowBatch, RowBatches
from inputfns.wals.inputs.features import INPUTS, PROJECT_ROW, PROJECTION_WEIGHTS
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.entries import tensor_rows
from inputfns.wals.matrices.ids import COLS, ROWS, Ids, IdTable

# The first sweep of a side stops waiting for new rows once the others have come so many times more.
_ROUNDS = 3
_ROUNDS_IF_MISSING = 30  # The same, if the other side has shown that an absent row has entries.

_Feature = TypeVar("_Feature")


class TensorAdapter(InputAdapter):
    """The adapter of a hand-written input_fn. It has no ids, so each position is its own."""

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
        """Yield batches until the input ends. A constant input gives just one."""
        with self._open(mode) as session:
            while batch := session.chosen_batch():
                yield batch
                if session.constant:
                    return

    def _each_row_once(self) -> RowBatches:
        """Yield each row once, on the side that the first batch asks for."""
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
        self._swept = [False, False]  # Whether this reader has met all the rows of each side.
        self._warned = False

    def counts(self, side: int) -> np.ndarray:
        return self._cross_counts[side]

    def sweep(self, side: int, done: np.ndarray) -> RowBatches:
        """Yield the unsolved rows as the input gives them, and last those that never came."""
        yield from self.new_rows(side, done)
        # Another process may have begun the sweep, and solved rows that this one has not met.
        if not self._swept[side] and self._own_counts[side][done].all():
            self._swept[side] = True
            self._check(side)
        if len(absent := np.flatnonzero(~done)):
            block = CSRBlock.empty(len(absent), self._session.shape[1 - side])
            yield RowBatch(side, absent, block, ends_step=False)

    def new_rows(self, side: int, done: np.ndarray) -> RowBatches:
        """Yield the rows that `done` does not mark, until no more are to be expected.

        Once a side has been swept, the rows that came then are expected. Before that all are,
        though empty ones never come. So it also gives up when the input has ended twice, after many
        empty batches, or when solved rows have come _ROUNDS times over with no new one between
        them. With 100 rows solved, that is after 300 repeats. It waits for 3,000 if an absent row
        is known to have entries.

        It raises `EndOfInput` if the input ends and is not to be repeated. It raises `InputError`
        if it gives up on a row that has come before.
        """
        expected = self._own_counts[side] > 0 if self._swept[side] else np.ones(len(done), bool)
        awaited, solved = int((expected & ~done).sum()), int(done.sum())
        # The rows that came again and the empty batches, both since the last new row, and how often
        # the input has ended.
        repeats = empties = ends = 0
        while awaited and ends < 2 and empties <= _ROUNDS * len(done):
            batch = self._session.batch(side)
            if batch is None:
                if not self._repeat:
                    raise EndOfInput
                self._session.start()
                ends += 1
                continue
            self._count_entries(side, batch)
            new = ~done[batch.rows]
            if new.any():
                if not new.all():
                    kept = np.flatnonzero(new)
                    batch = RowBatch(side, np.asarray(batch.rows)[kept], batch.block.take(kept))
                awaited -= int(expected[batch.rows].sum())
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
        """Count the entries of rows that come for the first time, for both sides.

        It warns once if a row comes again with another number of entries, which suggests that the
        row was split over batches or misnumbered.
        """
        counts, before = batch.block.counts(), self._own_counts[side][batch.rows]
        first = before == 0
        if first.any():
            self._own_counts[side][batch.rows] = np.where(first, counts, before)
            cols = batch.block.indices[np.repeat(first, counts)]
            np.add.at(self._cross_counts[1 - side], cols, 1)
        changed = ~first & (counts != before)
        if changed.any() and not self._warned:
            self._warned, row = True, int(np.argmax(changed))
            warn(
                f"row {np.asarray(batch.rows)[row]} of {INPUTS[side]} came with {before[row]} "
                f"entries, then with {counts[row]}. A row is solved from one batch: give it whole "
                "and under its true number, as wals_input_fn does."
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


class InputSession:
    """An input_fn that runs in a graph of its own. Close it after use.

    `mode` is "train", "eval" or "infer", and `shape` is the model's. `_constants` keeps each side's
    one batch if the input is constant, and `_peeked` the batch that `peek_side` has fetched.
    """

    def __init__(
        self, input_fn: Callable[..., object], mode: str, config: RunConfig, shape: tuple[int, int]
    ) -> None:
        self._input_fn, self._mode, self._config, self.shape = input_fn, mode, config, shape
        self._constants: dict[int, RowBatch] = {}
        self._peeked: RowBatch | None = None
        self._stack = contextlib.ExitStack()
        self.start()

    def start(self) -> None:
        """Begin the input, or begin it again."""
        self.close()
        with tf.Graph().as_default(), contextlib.ExitStack() as stack:
            tf.compat.v1.set_random_seed(self._config.tf_random_seed)
            inputs = ModelInput(call_input_fn(self._input_fn, self._mode, {}, self._config))
            self._features = _checked(inputs.features)
            self.constant = not varies(list(self._features.values()))
            """Whether every batch is the same."""
            creator = tf.compat.v1.train.ChiefSessionCreator(config=self._config.session_config)
            with original_errors():
                self._session = tf.compat.v1.train.MonitoredSession(creator, [inputs])
            stack.callback(self._session.close)
            stack.callback(inputs.close)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def batch(self, side: int) -> RowBatch | None:
        """Return the next batch of a side, or None at the end of the input."""
        if self._peeked is not None:
            peeked, self._peeked = self._peeked, None
            return peeked
        if side in self._constants:
            return self._constants[side]
        value = self._fetch(_sparse(self._features, side))
        batch = None if value is None else self._row_batch(value, side)
        if self.constant and batch is not None:
            self._constants[side] = batch
        return batch

    def peek_side(self) -> int:
        """Return the side that the first batch asks for. `batch` still gives that batch."""
        self._peeked = self.chosen_batch()
        return ROWS if self._peeked is None else self._peeked.side

    def chosen_batch(self) -> RowBatch | None:
        """Return the next batch of the side that PROJECT_ROW chooses, rows by default."""
        values = self._fetch(self._features)
        if values is None:
            return None
        side = ROWS if np.all(values.get(PROJECT_ROW, True)) else COLS
        batch = self._row_batch(_sparse(values, side), side)
        return batch._replace(projection_weights=values.get(PROJECTION_WEIGHTS))

    def _fetch(self, tensors: Nest) -> Nest:
        """Return the next values of these tensors, or None at the end of the input."""
        with contextlib.suppress(tf.errors.OutOfRangeError), original_errors():
            if not self._session.should_stop():
                return self._session.run(tensors)
        return None

    def _row_batch(self, value: tf.compat.v1.SparseTensorValue, side: int) -> RowBatch:
        if value.indices.shape[1] != 2:
            raise InputError(
                f"{INPUTS[side]} has {value.indices.shape[1]} dimensions.",
                "Give a matrix, with each row under its true number.",
            )
        # A row that is projected may have any number.
        shape = (None if self._mode == "infer" else self.shape[side], self.shape[1 - side])
        return RowBatch(side, *tensor_rows(value.indices, value.values, shape, INPUTS[side]))


def _checked(features: object) -> dict[str, tf.Tensor | tf.SparseTensor]:
    """Return the features that WALS reads, as tensors."""
    if not isinstance(features, Mapping):
        raise InputError(
            f"input_fn gives a {type(features).__name__}.",
            f"Return a dict of sparse tensors with the keys {listed(INPUTS)}, or pass "
            "wals_input_fn(data, ...).",
        )
    tensors = {
        key: tf.compat.v1.convert_to_tensor_or_sparse_tensor(features[key])
        for key in (*INPUTS, PROJECT_ROW, PROJECTION_WEIGHTS)
        if features.get(key) is not None
    }
    for key in INPUTS:
        if key in tensors and not isinstance(tensors[key], tf.SparseTensor):
            raise InputError(
                f"{key} is dense.", "Give a tf.SparseTensor, as tf.sparse.from_dense does."
            )
    return tensors


def _sparse(features: Mapping[str, _Feature], side: int) -> _Feature:
    if INPUTS[side] not in features:
        raise InputError(
            f"input_fn gives no {INPUTS[side]!r}.",
            "Return the matrix's rows under INPUT_ROWS and those of its transpose under "
            "INPUT_COLS, or pass wals_input_fn(data, ...).",
        )
    return features[INPUTS[side]]
