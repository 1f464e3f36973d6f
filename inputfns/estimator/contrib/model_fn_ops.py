"""How `tf.contrib.learn` described a model's ops and its metrics.

Both forms are converted while the graph is built. A `ModelFnOps` is an `EstimatorSpec` with its
arguments in another order, and a `MetricSpec` becomes one more entry of `eval_metric_ops`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError, listed, suggest
from inputfns.estimator.calling import call, named_arguments
from inputfns.estimator.spec import EstimatorSpec, Hooks, Predictions
from inputfns.support.nests import Nest


class ModelFnOps(EstimatorSpec):
    """An `EstimatorSpec` with the arguments of `tf.contrib.learn.ModelFnOps`.

    Args:
        mode: The `mode` that the model_fn was given.
        predictions: A tensor or a dict of tensors. Prediction needs it.
        loss: A scalar tensor. Training and evaluation need it.
        train_op: The op that takes one training step. Training needs it.
        eval_metric_ops: Keras metrics or `(value, update_op)` pairs, by name.
        output_alternatives: Must be None. Use an `EstimatorSpec` with `export_outputs`.
        training_chief_hooks: Hooks that run during training, on the chief alone.
        training_hooks: Hooks that run during training, on every trainer.
        scaffold: A `tf.compat.v1.train.Scaffold`, to initialize or save in another way.

    Raises:
        InputError: If something that the mode needs is missing, or `output_alternatives` is given.
    """

    __slots__ = ()

    def __new__(
        cls,
        mode: str,
        predictions: Predictions | None = None,
        loss: tf.Tensor | None = None,
        train_op: tf.Operation | tf.Tensor | None = None,
        eval_metric_ops: Mapping[str, object] | None = None,
        output_alternatives: None = None,
        training_chief_hooks: Hooks = None,
        training_hooks: Hooks = None,
        scaffold: tf.compat.v1.train.Scaffold | None = None,
    ) -> ModelFnOps:
        if output_alternatives is not None:
            raise InputError(
                "output_alternatives is not supported.",
                "Return an EstimatorSpec with export_outputs.",
            )
        ops = predictions, loss, train_op, eval_metric_ops
        return cls._make(
            EstimatorSpec(mode, *ops, None, training_chief_hooks, training_hooks, scaffold)
        )

    def estimator_spec(self) -> EstimatorSpec:
        """Return the same ops as a plain `EstimatorSpec`."""
        return EstimatorSpec(*self)


@dataclasses.dataclass(frozen=True)
class MetricSpec:
    """A metric for `evaluate(metrics=)`, and which of the model's tensors it takes.

    Args:
        metric_fn: Returns a `(value, update_op)` pair. It gets `predictions` and `labels` by
            name, or else in that order, and `weights` by name.
        prediction_key: Chooses from a dict of predictions.
        label_key: Chooses from a dict of labels.
        weight_key: The feature that weighs each row.
    """

    metric_fn: Callable[..., object]
    prediction_key: str | None = None
    label_key: str | None = None
    weight_key: str | None = None

    def create_metric_ops(self, inputs: Nest, labels: Nest, predictions: Predictions) -> Nest:
        """Call `metric_fn` on the chosen parts of the features, labels and predictions.

        A dict with only one entry needs no key to choose from it.

        Args:
            inputs: The features, from which `weight_key` chooses.
            labels: A tensor, or a dict from which `label_key` chooses.
            predictions: A tensor, or a dict from which `prediction_key` chooses.

        Returns:
            What `metric_fn` returns.

        Raises:
            InputError: If a key is needed or names nothing, or if `metric_fn` takes other arguments
                than there are to give.
        """
        offered = {
            "predictions": _select(predictions, self.prediction_key, "prediction"),
            "labels": _select(labels, self.label_key, "label"),
        }
        if self.weight_key is not None:
            offered["weights"] = _select(inputs, self.weight_key, "weight")
        named = named_arguments(self.metric_fn, "metric_fn", offered, ("predictions", "labels"))
        if self.weight_key is not None and "weights" not in named:
            raise InputError("weight_key was given, but metric_fn has no argument named 'weights'.")
        for name in named:
            if offered[name] is None:
                raise InputError(f"metric_fn takes {name}, but this evaluation has none.")
        return call(self.metric_fn, named, offered)


MetricSpecs: TypeAlias = Mapping[Any, MetricSpec | Callable[..., object]]
"""The `metrics=` of `evaluate`. A key is a name, or `(name, prediction_key)`."""


def metric_ops(
    metrics: MetricSpecs, features: Nest, labels: Nest, predictions: Predictions
) -> dict[str, object]:
    """Build the `metrics=` of `evaluate` in the default graph, and return their ops by name.

    A plain function is wrapped in a `MetricSpec`. So `{("accuracy", "classes"): f}` means
    `{"accuracy": MetricSpec(f, prediction_key="classes")}`.
    """
    if not isinstance(metrics, Mapping):
        raise ArgumentTypeError("metrics must be a dict from names to functions or MetricSpecs.")
    built = {}
    for key, metric in metrics.items():
        name, *prediction_keys = key if isinstance(key, tuple) else [key]
        if len(prediction_keys) > (0 if isinstance(metric, MetricSpec) else 1):
            raise InputError(
                f"metrics has the key {key!r}.",
                "Use a name, or for a function (name, prediction_key).",
            )
        spec = metric if isinstance(metric, MetricSpec) else MetricSpec(metric, *prediction_keys)
        built[name] = spec.create_metric_ops(features, labels, predictions)
    return built


def _select(tensors: Nest, key: str | None, kind: str) -> Nest:
    """Return the tensor at `key`. With no key, return a lone tensor or a dict's only entry.

    `kind` is "prediction", "label" or "weight", so that an error can name the `MetricSpec`'s field.
    """
    if not isinstance(tensors, Mapping):
        if key is not None:
            raise InputError(f"{kind}_key is {key!r}, but there is no dict to choose from.")
        return tensors
    if key is None and len(tensors) != 1:
        raise InputError(f"Choose from {listed(tensors)} with MetricSpec({kind}_key=).")
    if key is not None and key not in tensors:
        raise InputError(f"There is nothing at {kind}_key {key!r}.", suggest(key, tensors))
    return next(iter(tensors.values())) if key is None else tensors[key]
