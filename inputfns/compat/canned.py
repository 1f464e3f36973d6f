"""contrib's canned models. Each runs the model of the same name in `tf.estimator`.

Each is a `ContribEstimator` whose model_fn calls that model's. The differences are put right here:
contrib's loss is a mean where `tf.estimator` has a sum, some of its default learning rates are
higher, and its predictions and metrics have other names. The variables keep the names that
`tf.estimator` gives them, so a checkpoint of contrib's is refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from inputfns.compat.columns import Column, linear_combiner, named_features
from inputfns.compat.extenders import clip_gradients_by_norm
from inputfns.compat.learn import ContribEstimator
from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.estimator.contrib.arrays import Data
from inputfns.estimator.loops.modes import EvalResult
from inputfns.support.nests import Nest

__all__ = [
    "DNNClassifier",
    "DNNLinearCombinedClassifier",
    "DNNLinearCombinedRegressor",
    "DNNRegressor",
    "LinearClassifier",
    "LinearRegressor",
]

v1 = tf.compat.v1
InputFn = Callable[..., object] | None

_DNN_RATE, _LINEAR_RATE = 0.05, 0.2
_OPTIMIZERS = {
    "Adagrad": v1.train.AdagradOptimizer,
    "Adam": v1.train.AdamOptimizer,
    "Ftrl": v1.train.FtrlOptimizer,
    "RMSProp": v1.train.RMSPropOptimizer,
    "SGD": v1.train.GradientDescentOptimizer,
}
# A checkpoint that has one of these variables was written by contrib.
_CONTRIBS_BIASES = {"linear/bias_weight", "dnn/logits/biases"}
# contrib's name for each metric of a binary classifier, and the name in `tf.estimator`.
_METRIC_NAMES = {
    "labels/prediction_mean": "prediction/mean",
    "labels/actual_label_mean": "label/mean",
    "accuracy/baseline_label_mean": "label/mean",
    "accuracy/threshold_0.500000_mean": "accuracy",
    "precision/positive_threshold_0.500000_mean": "precision",
    "recall/positive_threshold_0.500000_mean": "recall",
}
# These chose how variables are laid out, or added a second bias beside the model's own.
_WITHOUT_EFFECT = {
    "enable_centered_bias",
    "fix_global_step_increment_bug",
    "input_layer_min_slice_size",
    "_joint_linear_weights",
    "_joint_weight",
    "_joint_weights",
}


def _optimizer(given: Any, default: str, rate: float, clip_norm: float | None) -> Callable[[], Any]:
    """Return a function that makes the optimizer, to be called in each new graph.

    `given` is a name, an optimizer, a function that makes one, or None for the name `default`.
    `rate` is the learning rate of an optimizer that is made from a name.
    """
    if isinstance(given, str) and given not in _OPTIMIZERS:
        raise InputError(f"there is no optimizer {given!r}.", f"Name {listed(_OPTIMIZERS)}.")

    def make() -> Any:
        if given is None or isinstance(given, str):
            optimizer = _OPTIMIZERS[given or default](rate)
        else:
            optimizer = given() if callable(given) else given
        return optimizer if clip_norm is None else clip_gradients_by_norm(optimizer, clip_norm)

    return make


def _linear_optimizer(given: Any, columns: Sequence[Column], clip_norm: float | None) -> Any:
    """Do as `_optimizer` does, with contrib's default: Ftrl at 1 / sqrt(columns), at most 0.2."""
    return _optimizer(given, "Ftrl", min(_LINEAR_RATE, 1 / math.sqrt(len(columns) or 1)), clip_norm)


def _parses_examples() -> bool:
    """Tell whether the graph that is being built parses Examples, as a parsing export's does."""
    return any(op.type.startswith("ParseExample") for op in v1.get_default_graph().get_operations())


class _Canned(ContribEstimator):
    """The base of the canned models.

    Args:
        kind: The name of the model's class in `tf.estimator`.
        others: The arguments of contrib's that the subclass does not name. Any that is neither
            known here nor without effect is refused, unless it is None.
        **arguments: Those for the model of `tf.estimator`, under its names.
    """

    def __init__(self, kind: str, others: dict[str, Any], **arguments: Any) -> None:
        config, engineer = others.pop("config", None), others.pop("feature_engineering_fn", None)
        for contrib_name, core_name in ("label_keys", "label_vocabulary"), ("label_dimension",) * 2:
            if others.get(contrib_name) is not None:
                arguments[core_name] = others.pop(contrib_name)
        unused = [name for name, each in others.items() if each is not None]
        if unknown := sorted(set(unused) - _WITHOUT_EFFECT):
            raise ArgumentTypeError(f"{kind} cannot take {listed(unknown)}.", "Leave that out.")
        super().__init__(self._ops, arguments.pop("model_dir"), config, None, engineer)
        if self.latest_checkpoint() and _CONTRIBS_BIASES & set(self.get_variable_names()):
            raise InputError(
                f"{self.model_dir} holds a canned model of contrib's, whose variables have other "
                "names than this one's.",
                "Choose a new model_dir, and train again.",
                path=self.model_dir,
            )
        reduction = v1.losses.Reduction.SUM_OVER_BATCH_SIZE
        self._model = getattr(v1.estimator, kind)(
            model_dir=self.model_dir, loss_reduction=reduction, **arguments
        )
        self._has_label_keys = "label_vocabulary" in arguments

    def _ops(self, features: Nest, labels: Nest, mode: str) -> object:
        """The model_fn. Return the spec of the `tf.estimator` model, with contrib's predictions.

        "classes" holds one id for each row, or one label under `label_keys`. A regressor's
        "predictions" are called "scores", and are a vector if each row has one.
        """
        spec = self._model.model_fn(named_features(features), labels, mode, self._model.config)
        predictions = dict(spec.predictions)
        if "class_ids" in predictions:
            ids, classes = predictions.pop("class_ids"), predictions["classes"]
            predictions["classes"] = (classes if self._has_label_keys else ids)[:, 0]
        else:
            scores = predictions.pop("predictions")
            predictions["scores"] = scores[:, 0] if scores.shape[1] == 1 else scores
        # contrib had no "all_class_ids" or "all_classes".
        kept = {name: each for name, each in predictions.items() if not name.startswith("all_")}
        if mode == "infer" and not _parses_examples():
            # The default signature of `tf.estimator` takes only Examples. contrib's took any input.
            default = spec.export_outputs["serving_default"]
            is_classifier = "classes" in kept
            outputs = (
                {"classes": default.classes, "probabilities": default.scores}
                if is_classifier
                else kept
            )
            signatures = {"predict": spec.export_outputs["predict"]}
            signatures["serving_default"] = v1.estimator.export.PredictOutput(outputs)
            spec = spec._replace(export_outputs=signatures)
        return spec._replace(predictions=kept)

    def evaluate(self, *arguments: Any, **options: Any) -> EvalResult:
        """Evaluate, and report the mean loss of a row as "loss".

        A binary classifier's metrics get contrib's names beside those of `tf.estimator`.
        """
        results = super().evaluate(*arguments, **options)
        results["loss"] = results["average_loss"]
        if "auc" in results:
            results |= {
                contrib_name: results[core_name]
                for contrib_name, core_name in _METRIC_NAMES.items()
            }
        return results

    def _one_output(
        self, name: str, x: Data | None, input_fn: InputFn, size: int | None, as_iterable: bool
    ) -> Any:
        """Return only the prediction called `name`, made in batches of `size` rows.

        With `as_iterable` it is an iterator over the rows' values, and otherwise an array.
        """
        found = ContribEstimator.predict(self, x, input_fn, size, [name], as_iterable)
        return (each[name] for each in found) if as_iterable else found[name]

    _main_output: str
    """The prediction that `predict` gives by default: "classes" or "scores"."""

    def predict(  # type: ignore[override]
        self,
        x: Data | None = None,
        input_fn: InputFn = None,
        batch_size: int | None = None,
        outputs: Iterable[str] | None = None,
        as_iterable: bool = True,
    ) -> Any:
        """Return the classes or the scores, or else dicts of the `outputs`."""
        if outputs:
            return super().predict(x, input_fn, batch_size, outputs, as_iterable)
        return self._one_output(self._main_output, x, input_fn, batch_size, as_iterable)


def _predicting(name: str) -> Callable[..., Any]:
    """Return a method, such as `predict_proba`, that gives only the prediction `name`."""

    def predict(
        self: _Canned,
        x: Data | None = None,
        input_fn: InputFn = None,
        batch_size: int | None = None,
        as_iterable: bool = True,
    ) -> Any:
        return self._one_output(name, x, input_fn, batch_size, as_iterable)

    return predict


class _Classifier(_Canned):
    _main_output = "classes"
    predict_classes, predict_proba = _predicting("classes"), _predicting("probabilities")


class _Regressor(_Canned):
    _main_output = "scores"
    predict_scores = _predicting("scores")


def _linear(columns: Iterable[Column], optimizer: Any, clip_norm: float | None) -> dict[str, Any]:
    """Return the arguments for a linear model of `tf.estimator`."""
    columns = list(columns)
    return {
        "feature_columns": columns,
        "optimizer": _linear_optimizer(optimizer, columns, clip_norm),
        "sparse_combiner": linear_combiner(columns),
    }


def _deep(
    hidden_units: Sequence[int],
    columns: Iterable[Column],
    optimizer: Any,
    activation_fn: Any,
    dropout: float | None,
    clip_norm: float | None,
) -> dict[str, Any]:
    """Return the arguments for a DNN of `tf.estimator`."""
    return {
        "hidden_units": hidden_units,
        "feature_columns": list(columns),
        "optimizer": _optimizer(optimizer, "Adagrad", _DNN_RATE, clip_norm),
        "activation_fn": getattr(tf.nn, activation_fn)
        if isinstance(activation_fn, str)
        else activation_fn,
        "dropout": dropout,
    }


def _combined(options: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments for a combined model, and remove those that it used from `options`.

    They are those of `_linear` and `_deep`, with "linear_" or "dnn_" before each name.
    """
    take, clip_norm = options.pop, options.pop("gradient_clip_norm", None)
    linear = _linear(
        take("linear_feature_columns", None) or (), take("linear_optimizer", None), clip_norm
    )
    deep = _deep(
        take("dnn_hidden_units", None),
        take("dnn_feature_columns", None) or (),
        take("dnn_optimizer", None),
        take("dnn_activation_fn", tf.nn.relu),
        take("dnn_dropout", None),
        clip_norm,
    )
    halves = {"linear": linear, "dnn": deep}
    return {f"{half}_{name}": each for half in halves for name, each in halves[half].items()}


class LinearClassifier(_Classifier):
    def __init__(
        self,
        feature_columns: Iterable[Column],
        model_dir: str | None = None,
        n_classes: int = 2,
        weight_column_name: str | None = None,
        optimizer: Any = None,
        gradient_clip_norm: float | None = None,
        **others: Any,
    ) -> None:
        arguments = _linear(feature_columns, optimizer, gradient_clip_norm)
        arguments |= {"n_classes": n_classes, "weight_column": weight_column_name}
        super().__init__("LinearClassifier", others, model_dir=model_dir, **arguments)


class LinearRegressor(_Regressor):
    def __init__(
        self,
        feature_columns: Iterable[Column],
        model_dir: str | None = None,
        weight_column_name: str | None = None,
        optimizer: Any = None,
        gradient_clip_norm: float | None = None,
        **others: Any,
    ) -> None:
        arguments = _linear(feature_columns, optimizer, gradient_clip_norm)
        arguments |= {"weight_column": weight_column_name}
        super().__init__("LinearRegressor", others, model_dir=model_dir, **arguments)


class DNNClassifier(_Classifier):
    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Column],
        model_dir: str | None = None,
        n_classes: int = 2,
        weight_column_name: str | None = None,
        optimizer: Any = None,
        activation_fn: Any = tf.nn.relu,
        dropout: float | None = None,
        gradient_clip_norm: float | None = None,
        **others: Any,
    ) -> None:
        training = optimizer, activation_fn, dropout, gradient_clip_norm
        arguments = _deep(hidden_units, feature_columns, *training)
        arguments |= {"n_classes": n_classes, "weight_column": weight_column_name}
        super().__init__("DNNClassifier", others, model_dir=model_dir, **arguments)


class DNNRegressor(_Regressor):
    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Column],
        model_dir: str | None = None,
        weight_column_name: str | None = None,
        optimizer: Any = None,
        activation_fn: Any = tf.nn.relu,
        dropout: float | None = None,
        gradient_clip_norm: float | None = None,
        **others: Any,
    ) -> None:
        training = optimizer, activation_fn, dropout, gradient_clip_norm
        arguments = _deep(hidden_units, feature_columns, *training)
        arguments |= {"weight_column": weight_column_name}
        super().__init__("DNNRegressor", others, model_dir=model_dir, **arguments)


class DNNLinearCombinedClassifier(_Classifier):
    def __init__(
        self,
        model_dir: str | None = None,
        n_classes: int = 2,
        weight_column_name: str | None = None,
        **others: Any,
    ) -> None:
        arguments = _combined(others) | {
            "n_classes": n_classes,
            "weight_column": weight_column_name,
        }
        super().__init__("DNNLinearCombinedClassifier", others, model_dir=model_dir, **arguments)


class DNNLinearCombinedRegressor(_Regressor):
    def __init__(
        self, model_dir: str | None = None, weight_column_name: str | None = None, **others: Any
    ) -> None:
        arguments = _combined(others) | {"weight_column": weight_column_name}
        super().__init__("DNNLinearCombinedRegressor", others, model_dir=model_dir, **arguments)
