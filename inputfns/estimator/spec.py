"""What a `model_fn` is asked for, and what it returns.

An `EstimatorSpec` is a named tuple with the fields of `tf.estimator`'s. It checks its arguments as
it is made, so that a mistake raises inside the user's model_fn. Afterwards its hooks are tuples,
its metrics are a dict and it has a scaffold, even where none were given.
"""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Iterable, Mapping
from typing import TypeAlias, TypeVar

import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.estimator.export.signatures import ExportOutput, with_default_outputs
from inputfns.estimator.hooks.standard import CheckpointSaverListener, SessionRunHook
from inputfns.tensors.graph_utils import GraphTensor

T = TypeVar("T")
Hooks: TypeAlias = Iterable[SessionRunHook] | None
Listeners: TypeAlias = Iterable[CheckpointSaverListener] | None
Predictions: TypeAlias = GraphTensor | Mapping[str, GraphTensor]


class ModeKeys:
    """The values of `mode`. `INFER` is the older name of `PREDICT`."""

    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "infer"
    INFER = PREDICT


_REQUIRED = {
    ModeKeys.TRAIN: ("loss", "train_op"),
    ModeKeys.EVAL: ("loss",),
    ModeKeys.PREDICT: ("predictions",),
}

_Fields = namedtuple(
    "_Fields",
    "mode predictions loss train_op eval_metric_ops export_outputs training_chief_hooks "
    "training_hooks scaffold evaluation_hooks prediction_hooks",
)


class EstimatorSpec(_Fields):
    """The ops that a `model_fn` built.

    Args:
        mode: The `mode` that the model_fn was given.
        predictions: A tensor or a dict of tensors. Prediction needs it.
        loss: A tensor of one element. Training and evaluation need it.
        train_op: The op that takes one training step and advances the global step. Training needs
            it.
        eval_metric_ops: Keras metrics or `(value, update_op)` pairs, by name.
        export_outputs: An `ExportOutput` for each signature of a SavedModel, by name. By default,
            the predictions are the signature "serving_default".
        training_chief_hooks: Hooks that run during training, on the chief alone.
        training_hooks: Hooks that run during training, on every trainer.
        scaffold: A `tf.compat.v1.train.Scaffold`, to initialize or save in another way.
        evaluation_hooks: Hooks that run during evaluation.
        prediction_hooks: Hooks that run during prediction.

    Raises:
        InputError: If something that the mode needs is missing, or has the wrong type or shape.
    """

    __slots__ = ()

    def __new__(
        cls,
        mode: str,
        predictions: Predictions | None = None,
        loss: tf.Tensor | None = None,
        train_op: tf.Operation | tf.Tensor | None = None,
        eval_metric_ops: Mapping[str, object] | None = None,
        export_outputs: Mapping[str, ExportOutput] | None = None,
        training_chief_hooks: Hooks = None,
        training_hooks: Hooks = None,
        scaffold: tf.compat.v1.train.Scaffold | None = None,
        evaluation_hooks: Hooks = None,
        prediction_hooks: Hooks = None,
    ) -> EstimatorSpec:
        if mode not in _REQUIRED:
            raise InputError(f"mode must be one of {listed(_REQUIRED)}, not {mode!r}.")
        if scaffold is not None and not isinstance(scaffold, tf.compat.v1.train.Scaffold):
            raise ArgumentTypeError("scaffold must be a tf.compat.v1.train.Scaffold.")
        if train_op is not None and not isinstance(train_op, tf.Operation):
            _check_tensor(train_op, "train_op")
        spec = super().__new__(
            cls,
            mode,
            _checked_predictions(predictions),
            None if loss is None else _scalar_loss(loss),
            train_op,
            _checked_metrics(eval_metric_ops),
            with_default_outputs(export_outputs, predictions if mode == ModeKeys.PREDICT else None),
            checked_hooks(training_chief_hooks, "training_chief_hooks"),
            checked_hooks(training_hooks, "training_hooks"),
            scaffold or tf.compat.v1.train.Scaffold(),
            checked_hooks(evaluation_hooks, "evaluation_hooks"),
            checked_hooks(prediction_hooks, "prediction_hooks"),
        )
        for name in _REQUIRED[mode]:
            if getattr(spec, name) is None:
                raise InputError(f"EstimatorSpec needs {name} when mode is {mode!r}.")
        return spec


def checked_hooks(hooks: Hooks, name: str = "hooks") -> tuple[SessionRunHook, ...]:
    return _checked_instances(hooks, name, SessionRunHook)


def checked_listeners(listeners: Listeners) -> tuple[CheckpointSaverListener, ...]:
    return _checked_instances(listeners, "saving_listeners", CheckpointSaverListener)


def _checked_instances(items: Iterable[T] | None, name: str, kind: type[T]) -> tuple[T, ...]:
    """Return the items of the argument `name` as a tuple, or raise unless each is a `kind`."""
    wanted = f"{name} must be a list of tf.compat.v1.train.{kind.__name__}"
    if not isinstance(items, Iterable | None):
        raise ArgumentTypeError(f"{wanted}, not {items!r}.")
    checked = tuple(items or ())
    for item in checked:
        if not isinstance(item, kind):
            raise ArgumentTypeError(f"{wanted}, but it holds {item!r}.")
    return checked


def _check_tensor(value: object, name: str) -> None:
    if not tf.is_tensor(value):
        raise ArgumentTypeError(f"{name} must be a tensor, not {type(value).__name__}.")


def _scalar_loss(loss: tf.Tensor) -> tf.Tensor:
    _check_tensor(loss, "loss")
    if loss.shape.num_elements() not in (None, 1):
        raise InputError(
            f"loss must be a scalar, but has shape {loss.shape}.", "Use tf.reduce_mean."
        )
    return loss if loss.shape.rank == 0 else tf.reshape(loss, [])


def _checked_predictions(predictions: Predictions | None) -> Predictions | None:
    if isinstance(predictions, Mapping):
        for key, value in predictions.items():
            _check_tensor(value, f"predictions[{key!r}]")
        return dict(predictions)
    if predictions is not None:
        _check_tensor(predictions, "predictions, unless it is a dict,")
    return predictions


def _checked_metrics(metrics: Mapping[str, object] | None) -> dict[str, object]:
    if not isinstance(metrics, Mapping | None):
        raise ArgumentTypeError("eval_metric_ops must be a dict from names to metrics.")
    for name, metric in (metrics or {}).items():
        is_pair = isinstance(metric, tuple) and len(metric) == 2
        if not is_pair and not hasattr(metric, "update_state"):
            raise ArgumentTypeError(
                f"eval_metric_ops[{name!r}] must be a Keras metric, or a (value, update_op) pair "
                f"such as tf.compat.v1.metrics.mean returns, not {type(metric).__name__}."
            )
    return dict(metrics or {})
