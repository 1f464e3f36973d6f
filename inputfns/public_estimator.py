"""The public `Estimator`, and `add_metrics`.

`Estimator` is `ModelFnEstimator` with one more method, `from_graph`. The package `from_graph/`
builds on `estimator/`, so a class that offers both must lie above the two.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import tensorflow as tf

from inputfns.errors import ArgumentTypeError
from inputfns.estimator.calling import call, call_model_fn, named_arguments
from inputfns.estimator.estimator import ModelFnEstimator, model_builder_of
from inputfns.estimator.model import checked_spec
from inputfns.estimator.run_config import RunConfig, StrPath
from inputfns.estimator.spec import ModeKeys
from inputfns.support.nests import Nest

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

        Returns:
            An estimator with the methods `fit`, `evaluate` and `predict`.

        Raises:
            InputError: If the tensors are not all of one graph, a placeholder has a fixed batch
                size, or the loss or a metric is no scalar.
        """
        from inputfns.from_graph.estimator import GraphEstimator  # Loads Dask.
        from inputfns.from_graph.user_graph import UserGraph

        graph = UserGraph(inputs, outputs, labels, loss, metrics, updates)
        return GraphEstimator(graph, optimizer, clip_norm, clip_value, sess, model_dir)


def add_metrics(estimator: Estimator, metric_fn: Callable[..., Mapping[str, object]]) -> Estimator:
    """Return an estimator of the same model and model_dir, whose `evaluate` has more metrics.

    Args:
        estimator: An `inputfns.Estimator`. It is not changed.
        metric_fn: Gets whichever it names of `predictions`, `features`, `labels` and `config`. It
            returns a dict in the form of `eval_metric_ops`. Where the model has a metric of the
            same name, this one replaces it.

    Returns:
        A new `Estimator`.

    Raises:
        InputError: If `estimator` is of another kind, or `metric_fn` needs another argument. If
            `metric_fn` returns no dict, `evaluate` raises.
    """
    builder = model_builder_of(estimator, "add_metrics")
    named = named_arguments(metric_fn, "metric_fn", ("predictions", "features", "labels", "config"))

    def model_fn(
        features: Nest, labels: Nest, mode: str, params: object, config: RunConfig
    ) -> object:
        # The dict is copied first, since the model_fn may change the one that it gets.
        offered = {"features": copy.copy(features) if isinstance(features, dict) else features}
        result = call_model_fn(builder.model_fn, features, labels, mode, params, config)
        if mode != ModeKeys.EVAL:
            return result
        spec = checked_spec(mode, result)
        offered |= {"predictions": spec.predictions, "labels": labels, "config": config}
        if not isinstance(added := call(metric_fn, named, offered), Mapping):
            raise ArgumentTypeError(f"metric_fn must return a dict, not {type(added).__name__}.")
        return spec._replace(eval_metric_ops={**spec.eval_metric_ops, **added})

    return Estimator(model_fn, None, builder.config, builder.params, builder.warm_start)
