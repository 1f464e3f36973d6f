"""Orca's `Estimator.from_graph`, which is ours with a session beside it.

Orca trained in a session that the program could use. Here the weights are in checkpoints, so the
two are kept alike: what the program has changed in the session is read before each call, and
what a call has changed is loaded into the session after it. As in Orca, a new estimator starts
afresh, in a new subfolder of `model_dir`.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tensorflow as tf

from inputfns.errors import InputError, MissingFileError, listed
from inputfns.estimator.run_config import StrPath
from inputfns.from_graph.estimator import Data, GraphEstimator
from inputfns.from_graph.serialization import Weights, read_weights, save_weights
from inputfns.from_graph.user_graph import UserGraph

v1 = tf.compat.v1
Names = Sequence[Hashable] | None


class EveryEpoch:
    """A checkpoint is always saved after each epoch."""


class SeveralIteration(NamedTuple):
    """It has no effect: a checkpoint is saved after each epoch."""

    interval: int


def _version_of(index: str) -> int:
    """Return the training step in a checkpoint's file name: 40 for "model.ckpt-40.index"."""
    return int(re.findall(r"\d+", index)[-1])


class OrcaEstimator(GraphEstimator):
    """A `GraphEstimator` with Orca's arguments, and with a session that shows its weights.

    Attributes:
        _session: The program's session, or the one that `sess` made. None if there is no open one.
        _in_session: The session's values when it was last read or loaded. A difference from them
            shows that the program has assigned to a variable.
    """

    _session: Any = None
    _in_session: Weights
    _unsaved: Weights | None = None
    """Weights that the program has loaded or assigned, which override the checkpoint's.

    Only `fit` saves them. Saved sooner, they would pass for those of the latest training run.
    """

    @staticmethod
    def from_graph(
        *,
        inputs: Any,
        outputs: Any = None,
        labels: Any = None,
        loss: tf.Tensor | None = None,
        optimizer: Any = None,
        metrics: Mapping[str, tf.Tensor] | None = None,
        clip_norm: float | None = None,
        clip_value: Any = None,
        updates: Any = None,
        sess: Any = None,
        model_dir: StrPath | None = None,
        backend: str = "bigdl",
    ) -> OrcaEstimator:
        graph = UserGraph(inputs, outputs, labels, loss, metrics, updates)
        if model_dir is not None:
            model_dir = os.path.join(
                model_dir, datetime.datetime.now().strftime("%Y%m%d_%H%M%S_%f")
            )
        estimator = OrcaEstimator(graph, optimizer, clip_norm, clip_value, sess, model_dir)
        estimator._session, estimator._in_session = sess, estimator._session_weights
        return estimator

    @staticmethod
    def from_keras(*arguments: object, **options: object) -> NoReturn:
        raise InputError(
            "inputfns.compat cannot restore Orca's Estimator.from_keras.",
            "Call model.fit(inputfns.shards_input_fn(shards, label=...)()).",
        )

    @property
    def sess(self) -> Any:
        """A session on the program's graph, with the current weights."""
        if self._session is None:
            self._session = v1.Session(graph=self._user_graph.graph)
            self._load_session()
        return self._session

    def fit(
        self,
        data: Data,
        epochs: int = 1,
        batch_size: int = 32,
        feature_cols: Names = None,
        label_cols: Names = None,
        validation_data: Data | None = None,
        session_config: object = None,
        checkpoint_trigger: object = None,
        auto_shard_files: bool = False,
        feed_dict: Mapping[Any, Any] | None = None,
    ) -> OrcaEstimator:
        """Train from the current weights, and then load the new ones into the session.

        Weights that the program has loaded or assigned are first saved as a checkpoint. `feed_dict`
        gives each other placeholder a pair: its value in training, and its value otherwise.
        `session_config`, `checkpoint_trigger` and `auto_shard_files` have no effect.
        """
        pairs = {key: tuple(pair) for key, pair in (feed_dict or {}).items()}
        self._read_session()
        if (weights := self._unsaved) is not None:
            save_weights(weights, int(weights.get("global_step", 0)), self._config)
            self._unsaved = None
        try:
            arguments = epochs, batch_size, feature_cols, label_cols, validation_data
            super().fit(data, *arguments, feed_dict=pairs)
        finally:
            self._load_session()
        return self

    def evaluate(self, *arguments: Any, auto_shard_files: bool = False, **options: Any) -> Any:
        self._read_session()
        return super().evaluate(*arguments, **options)

    def predict(self, *arguments: Any, auto_shard_files: bool = False, **options: Any) -> Any:
        self._read_session()
        return super().predict(*arguments, **options)

    def save_tf_checkpoint(self, path: StrPath) -> None:
        """Write all the graph's variables, for a `tf.train.Saver` to restore."""
        self._read_session()
        self._load_session()
        tf.io.gfile.makedirs(os.path.dirname(path) or ".")
        with self._user_graph.graph.as_default():
            v1.train.Saver().save(self.sess, os.fspath(path))

    save = save_tf_checkpoint

    def load_tf_checkpoint(self, path: StrPath) -> None:
        """Take a checkpoint's weights as the current ones. They are not saved until `fit`."""
        self._user_graph.check_weights(weights := read_weights(os.fspath(path)), os.fspath(path))
        self._unsaved = weights
        self._load_session()

    load = load_tf_checkpoint

    def load_orca_checkpoint(self, path: StrPath, version: int | None = None) -> None:
        """Go on from the latest checkpoint in a `model_dir`, or from that of the step `version`."""
        name = f"model.ckpt-{'*' if version is None else version}.index"
        found = tf.io.gfile.glob([os.path.join(path, name), os.path.join(path, "*", name)])
        others = tf.io.gfile.glob(os.path.join(path, "*", "model.ckpt-*.index"))
        if not found and others:
            versions = sorted({_version_of(each) for each in others})
            raise MissingFileError(
                f"{path} has no version {version}.",
                f"It has {listed(versions)}.",
                path=os.fspath(path),
            )
        if not found:
            raise MissingFileError(
                f"{path} holds no {name}. BigDL's files, such as model.4, cannot be read.",
                "Under the real Orca, call save_tf_checkpoint. Then call load_tf_checkpoint here.",
                path=os.fspath(path),
            )
        # Subfolders are named by their time, so this is the highest step of the latest run.
        latest = max(found, key=lambda each: (os.path.dirname(each), _version_of(each)))
        self.load_tf_checkpoint(latest.removesuffix(".index"))

    load_latest_orca_checkpoint = load_orca_checkpoint

    def shutdown(self) -> None:
        """Close the session."""
        self._read_session()
        if self._session is not None:
            self._session.close()
            self._session = None

    def get_train_summary(self, tag: str | None = None) -> NoReturn:
        raise InputError(
            "inputfns.compat cannot restore Orca's summaries.",
            "Read the estimator's history for the validation scores, or use TensorBoard.",
        )

    get_validation_summary = get_train_summary

    def _weights(self, warn: bool) -> Weights:
        return super()._weights(warn) if self._unsaved is None else self._unsaved

    def _has_open_session(self) -> bool:
        """Return whether there is a session. One that the program has closed is forgotten."""
        if self._session is not None:
            with contextlib.suppress(RuntimeError):
                self._session.run([])  # It raises if the session is closed.
                return True
        self._session = None
        return False

    def _session_values(self) -> Weights:
        """Return the session's weights, or an empty dict if there is no open session."""
        return self._user_graph.weights_in(self._session) if self._has_open_session() else {}

    def _read_session(self) -> None:
        """Take over, as unsaved weights, any values that the program has changed in the session."""
        now, before = self._session_values(), self._in_session
        if not all(_are_equal(each, before.get(name, ())) for name, each in now.items()):
            self._unsaved, self._in_session = self._weights(warn=False) | now, now

    def _load_session(self) -> None:
        """Give the session's variables the current weights, if there is a session.

        Each variable's initializer is run with the weight fed in place of its initial value, so no
        op is added to the program's graph. A variable without a weight is simply initialized.
        """
        if not self._has_open_session():
            return
        weights = self._graph.initial_weights(self._weights(warn=False))
        for variable in self._user_graph.graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES):
            feed = {variable.initializer.inputs[1]: weights.get(variable.op.name)}
            self._session.run(variable.initializer, feed if variable.op.name in weights else None)
        if not self.latest_checkpoint():  # So that training starts from what the session shows.
            self._session_weights = weights
        self._in_session = self._session_values()


Estimator = OrcaEstimator


def _are_equal(value: np.ndarray, other: object) -> bool:
    """Return whether a variable still has the same value. A NaN equals a NaN."""
    return np.array_equal(value, np.asarray(other), equal_nan=np.asarray(value).dtype.kind == "f")
