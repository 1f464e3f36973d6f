"""What `tf.contrib.estimator` has beyond `tf.estimator`.

That is the heads, whose loss is by default a mean over the batch, and two wrappers: one clips an
optimizer's gradients, and one adds features to an estimator's predictions.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow_estimator.python.estimator.canned import head

from inputfns.errors import InputError, suggest

__all__ = [
    "binary_classification_head",
    "clip_gradients_by_norm",
    "forward_features",
    "multi_class_head",
    "regression_head",
]

v1 = tf.compat.v1

# `_with_mean_loss(f)` is `f` with another default for `loss_reduction`.
_with_mean_loss = functools.partial(
    functools.partial, loss_reduction=v1.losses.Reduction.SUM_OVER_BATCH_SIZE
)
binary_classification_head = _with_mean_loss(
    head._binary_logistic_head_with_sigmoid_cross_entropy_loss
)
multi_class_head = _with_mean_loss(head._multi_class_head_with_softmax_cross_entropy_loss)
regression_head = _with_mean_loss(head._regression_head)


class _ClippingOptimizer(v1.train.Optimizer):  # type: ignore[name-defined]
    """Clips the gradients by their global norm, and leaves all else to the optimizer it wraps."""

    def __init__(self, optimizer: Any, clip_norm: float) -> None:
        super().__init__(False, f"Clipped{optimizer.get_name()}")
        self._optimizer, self._clip_norm = optimizer, clip_norm
        self.compute_gradients, self.variables = optimizer.compute_gradients, optimizer.variables
        self.get_slot, self.get_slot_names = optimizer.get_slot, optimizer.get_slot_names

    def apply_gradients(self, grads_and_vars: Iterable[Any], *arguments: Any, **more: Any) -> Any:
        gradients, variables = zip(*grads_and_vars, strict=True)
        clipped, _ = tf.clip_by_global_norm(gradients, self._clip_norm)
        pairs = list(zip(clipped, variables, strict=True))
        return self._optimizer.apply_gradients(pairs, *arguments, **more)


def clip_gradients_by_norm(optimizer: Any, clip_norm: float) -> Any:
    """Return an optimizer that first scales all gradients together down to at most this norm."""
    return _ClippingOptimizer(optimizer, clip_norm)


def forward_features(estimator: Any, keys: str | Iterable[str] | None = None) -> Any:
    """Return an estimator whose predictions also hold the features `keys`, by default all."""

    def model_fn(features: dict[str, Any], labels: Any, mode: str, config: Any) -> Any:
        names = list(features) if keys is None else [keys] if isinstance(keys, str) else list(keys)
        for name in set(names) - set(features):
            raise InputError(f"there is no feature {name!r} to forward.", suggest(name, features))
        kept = {name: features[name] for name in names}
        spec = estimator.model_fn(features, labels, mode, config)
        if mode != v1.estimator.ModeKeys.PREDICT:
            return spec
        outputs = dict(spec.export_outputs)
        for name in {"predict", "serving_default"} & set(outputs):
            if isinstance(outputs[name], v1.estimator.export.PredictOutput):
                outputs[name] = v1.estimator.export.PredictOutput(outputs[name].outputs | kept)
        return spec._replace(predictions=spec.predictions | kept, export_outputs=outputs)

    return v1.estimator.Estimator(model_fn, estimator.model_dir, estimator.config)
