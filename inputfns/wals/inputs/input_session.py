"""Runs a hand-written input_fn in a graph of its own, and fetches its sparse tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
import tensorflow as tf

from inputfns.errors import InputError, listed
from inputfns.estimator.calling import call_input_fn
from inputfns.estimator.graph_utils import varies
from inputfns.estimator.model import ModelInput
from inputfns.estimator.run_config import RunConfig
from inputfns.support.nests import Nest
from inputfns.tensors.failures import original_errors
from inputfns.wals.inputs.adapter import RowBatch
from inputfns.wals.inputs.features import INPUTS, PROJECT_ROW, PROJECTION_WEIGHTS
from inputfns.wals.matrices.entries import tensor_rows
from inputfns.wals.matrices.ids import COLS, ROWS

_Feature = TypeVar("_Feature")


class InputSession:
    """One running input_fn. Close it after use."""

    def __init__(
        self, input_fn: Callable[..., object], mode: str, config: RunConfig, shape: tuple[int, int]
    ) -> None:
        self._input_fn, self._mode, self._config, self.shape = input_fn, mode, config, shape
        self._constants: dict[int, RowBatch] = {}
        self._peeked: RowBatch | None = None
        self._open()

    def _open(self) -> None:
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

    def restart(self) -> None:
        """Begin the input again."""
        self.close()
        self._open()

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
