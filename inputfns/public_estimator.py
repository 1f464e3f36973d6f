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
        """Return an estimator that trains a graph on placeholders, as Analytics Zoo Orca's did.

        It works on the Dask workers while a `Client` is active, and otherwise in this process.

        Args:
            inputs: The placeholder, or list of them, for the features. The first dimension is None.
            outputs: The tensor, or list of them, that `predict` computes.
            labels: The placeholder, or list of them, for the labels.
            loss: A scalar: the mean over the batch.
            optimizer: One from `tf.compat.v1.train`.
            metrics: Scalar tensors by name, each a mean over the batch.
            clip_norm: The greatest L2 norm of each variable's gradient.
            clip_value: The greatest size of each value in a gradient, or `(low, high)`.
            updates: Ops to run at each training step, beside those in `UPDATE_OPS`.
            sess: A session whose variables give the starting weights, until there is a checkpoint.
            model_dir: The folder for checkpoints and summaries; by default a temporary one.
        """
        from inputfns.from_graph.estimator import GraphEstimator  # Loads Dask.
        from inputfns.from_graph.user_graph import UserGraph

        graph = UserGraph(inputs, outputs, labels, loss, metrics, updates)
        return GraphEstimator(graph, optimizer, clip_norm, clip_value, sess, model_dir)
