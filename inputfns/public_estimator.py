"""The public `Estimator`, which joins `estimator/` and `from_graph/` and so lies above both."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import tensorflow as tf

from inputfns.estimator.estimator import ModelFnEstimator
from inputfns.estimator.run_config import StrPath

if TYPE_CHECKING:
    from inputfns.from_graph.estimator import GraphEstimator


class Estimator(ModelFnEstimator):
    """Trains, evaluates and runs a `model_fn`, as `tf.estimator` and `tf.contrib.learn` did.

    Args:
        model_fn: Returns an `EstimatorSpec`, a `ModelFnOps` or `(predictions, loss, train_op)`.
            It gets `features` and `labels`, by name or by position, and whichever it names of
            `mode`, `params`, `config` and `model_dir`.
        model_dir: The folder for checkpoints and summaries; by default the config's, or else a
            temporary one.
        config: A `RunConfig`.
        params: Passed on to `model_fn` and `input_fn`.
        warm_start_from: A checkpoint, its folder, a SavedModel or `WarmStartSettings`. It gives
            the starting weights while `model_dir` has no checkpoint.
    """

    @staticmethod
    def from_graph(
        *,
        inputs: tf.Tensor | Sequence[tf.Tensor],
        outputs: tf.Tensor | Sequence[tf.Tensor] | None = None,
        labels: tf.Tensor | Sequence[tf.Tensor] | None = None,
        loss: tf.Tensor | None = None,
        optimizer: tf.compat.v1.train.Optimizer | None = None,
        metrics: Mapping[str, tf.Tensor] | None = None,
        clip_norm: float | None = None,
        clip_value: float | tuple[float, float] | None = None,
        updates: tf.Operation | tf.Tensor | Sequence[tf.Operation | tf.Tensor] | None = None,
        sess: tf.compat.v1.Session | None = None,
        model_dir: StrPath | None = None,
    ) -> GraphEstimator:
        """Return an estimator for a graph on placeholders. Its manual page has the arguments."""
        from inputfns.from_graph.estimator import GraphEstimator  # Loads Dask.

        return GraphEstimator(
            inputs=inputs,
            outputs=outputs,
            labels=labels,
            loss=loss,
            optimizer=optimizer,
            metrics=metrics,
            clip_norm=clip_norm,
            clip_value=clip_value,
            updates=updates,
            sess=sess,
            model_dir=model_dir,
        )
