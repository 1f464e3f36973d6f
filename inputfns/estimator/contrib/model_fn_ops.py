"""How `tf.contrib.learn` described a model's ops and its metrics."""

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
    """An `EstimatorSpec` with the arguments of `tf.contrib.learn.ModelFnOps`."""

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
        """Call `metric_fn` on the chosen parts of the features, labels and predictions."""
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
    if not isinstance(metrics, Mapping):
        raise ArgumentTypeError("metrics must be a dict from names to functions or MetricSpecs.")
    built = {}
    for key, metric in metrics.items():
        name, *chosen = key if isinstance(key, tuple) else [key]
        if len(chosen) > (0 if isinstance(metric, MetricSpec) else 1):
            raise InputError(
                f"metrics has the key {key!r}.",
                "Use a name, or for a function (name, prediction_key).",
            )
        spec = metric if isinstance(metric, MetricSpec) else MetricSpec(metric, *chosen)
        built[name] = spec.create_metric_ops(features, labels, predictions)
    return built


def _select(tensors: Nest, key: str | None, kind: str) -> Nest:
    if not isinstance(tensors, Mapping):
        if key is not None:
            raise InputError(f"{kind}_key is {key!r}, but there is no dict to choose from.")
        return tensors
    if key is None and len(tensors) != 1:
        raise InputError(f"Choose from {listed(tensors)} with MetricSpec({kind}_key=).")
    if key is not None and key not in tensors:
        raise InputError(f"There is nothing at {kind}_key {key!r}.", suggest(key, tensors))
    return next(iter(tensors.values())) if key is None else tensors[key]
