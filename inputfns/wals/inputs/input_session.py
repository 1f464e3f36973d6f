"""Runs a hand-written input_fn in a graph of its own, and fetches its sparse tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from inputfns.errors import InputError, listed
from inputfns.estimator.calling import call_input_fn
from inputfns.estimator.graph_utils import varies
from inputfns.estimator.model import ModelInput
from inputfns.estimator.run_config import RunConfig
from inputfns.tensors.failures import original_errors
from inputfns.wals.inputs.features import INPUTS, PROJECT_ROW, PROJECTION_WEIGHTS
from inputfns.wals.matrices.batch import Batch, batch_of
from inputfns.wals.matrices.matrix import COLS, ROWS


class Request(NamedTuple):
    """A batch to evaluate or project."""

    side: int
    batch: Batch
    weights: np.ndarray | None


class InputSession:
    """One running input_fn. Close it after use."""

    def __init__(
        self, input_fn: Callable[..., Any], mode: str, config: RunConfig, shape: tuple[int, int]
    ) -> None:
        self._input_fn, self._mode, self._config, self._shape = input_fn, mode, config, shape
        self._constants: dict[int, Batch] = {}
        self._peeked: Batch | None = None
        self._open()

    def _open(self) -> None:
        with tf.Graph().as_default(), contextlib.ExitStack() as stack:
            tf.compat.v1.set_random_seed(self._config.tf_random_seed)
            feed = ModelInput(call_input_fn(self._input_fn, self._mode, {}, self._config))
            self._features = _checked(feed.features)
            self.constant = not varies(list(self._features.values()))
            """Whether every batch is the same."""
            creator = tf.compat.v1.train.ChiefSessionCreator(config=self._config.session_config)
            with original_errors():
                self._session = tf.compat.v1.train.MonitoredSession(creator, [feed])
            stack.callback(self._session.close)
            stack.callback(feed.close)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def restart(self) -> None:
        """Begin the input again."""
        self.close()
        self._open()

    def batch(self, side: int) -> Batch | None:
        """Return the next batch of a side, or None at the end of the input."""
        if self._peeked is not None:
            peeked, self._peeked = self._peeked, None
            return peeked
        if side in self._constants:
            return self._constants[side]
        value = self._fetch(_sparse(self._features, side))
        batch = None if value is None else self._grouped(value, side, bounded=True)
        if self.constant and batch is not None:
            self._constants[side] = batch
        return batch

    def side(self) -> int:
        """Return the side that the first batch asks for. `batch` still gives that batch."""
        request = self.request(bounded=True)
        self._peeked = None if request is None else request.batch
        return ROWS if request is None else request.side

    def request(self, bounded: bool) -> Request | None:
        """Return the next batch of the side that PROJECT_ROW chooses, rows by default."""
        values = self._fetch(self._features)
        if values is None:
            return None
        side = ROWS if np.all(values.get(PROJECT_ROW, True)) else COLS
        batch = self._grouped(_sparse(values, side), side, bounded)
        return Request(side, batch, values.get(PROJECTION_WEIGHTS))

    def _fetch(self, tensors: Any) -> Any:
        with contextlib.suppress(tf.errors.OutOfRangeError), original_errors():
            if not self._session.should_stop():
                return self._session.run(tensors)
        return None

    def _grouped(self, value: Any, side: int, bounded: bool) -> Batch:
        if value.indices.shape[1] != 2:
            raise InputError(
                f"{INPUTS[side]} has {value.indices.shape[1]} dimensions.",
                "Give a matrix, with each row under its true number.",
            )
        shape = (self._shape[side] if bounded else None, self._shape[1 - side])
        return batch_of(value.indices[:, 0], value.indices[:, 1], value.values, shape, INPUTS[side])


def _checked(features: Any) -> dict[str, Any]:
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


def _sparse(features: Mapping[str, Any], side: int) -> Any:
    if INPUTS[side] not in features:
        raise InputError(
            f"input_fn gives no {INPUTS[side]!r}.",
            "Return the matrix's rows under INPUT_ROWS and those of its transpose under "
            "INPUT_COLS, or pass wals_input_fn(data, ...).",
        )
    return features[INPUTS[side]]
