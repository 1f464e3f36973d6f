"""The inputs and outputs of an exported graph that trains or evaluates.

Such a graph needs labels, so its receiver has them too. It has one signature, whose outputs are the
loss, the predictions and the metrics. `saved_model.py` makes that from the model's spec.
"""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import TypeAlias

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from typing_extensions import Self

from inputfns.errors import InputError, listed
from inputfns.estimator.export.signatures import (
    ExportOutput,
    PredictOutput,
    Tensors,
    build_raw_serving_input_receiver_fn,
    named_tensors,
)

Examples: TypeAlias = tf.Tensor | tf.TensorSpec | Mapping[str, tf.Tensor | tf.TensorSpec]


class SupervisedInputReceiver(namedtuple("_Fields", "features labels receiver_tensors")):
    """What a receiver function returns for training or evaluation.

    Args:
        features: A tensor or a dict of tensors for `model_fn`.
        labels: The same for its labels, or None.
        receiver_tensors: A dict of the placeholders that a caller feeds. A lone one gets the key
            "input".
    """

    __slots__ = ()

    def __new__(cls, features: Tensors, labels: Tensors | None, receiver_tensors: Tensors) -> Self:
        named_tensors(features, "features", "feature")
        if labels is not None:
            named_tensors(labels, "labels", "label")
        inputs = named_tensors(receiver_tensors, "receiver_tensors", "input")
        return super().__new__(cls, features, labels, inputs)


def build_raw_supervised_input_receiver_fn(
    features: Examples, labels: Examples, default_batch_size: int | None = None
) -> Callable[[], SupervisedInputReceiver]:
    """Return a receiver function whose caller sends the features and the labels as tensors.

    It is `build_raw_serving_input_receiver_fn` with labels. A lone tensor or spec in place of a
    dict gives an input named "feature" or "label".

    Args:
        features: A tensor or a dict of them, whose types and shapes the placeholders get.
        labels: The same for the labels.
        default_batch_size: The first dimension of the placeholders. None takes any number of rows.

    Raises:
        InputError: If a feature and a label have the same name.
    """
    # Each of the two comes with the name that it gets if it is a lone tensor.
    parts = [(features, "feature"), (labels, "label")]
    named = [dict(part) if isinstance(part, Mapping) else {key: part} for part, key in parts]
    if shared := named[0].keys() & named[1].keys():
        raise InputError(f"features and labels both have {listed(shared)}.", "Rename one.")
    make_inputs = build_raw_serving_input_receiver_fn(named[0] | named[1], default_batch_size)

    def supervised_input_receiver_fn() -> SupervisedInputReceiver:
        inputs = make_inputs().receiver_tensors
        model_features, model_labels = (
            {name: inputs[name] for name in part} if isinstance(part, Mapping) else inputs[key]
            for part, key in parts
        )
        return SupervisedInputReceiver(model_features, model_labels, inputs)

    return supervised_input_receiver_fn


class EvalOutput(ExportOutput):
    """The outputs of an exported graph that evaluates.

    They are named "loss", "predictions/KEY", "metrics/NAME/value" and "metrics/NAME/update_op".

    Args:
        loss: A tensor, or a dict of tensors.
        predictions: A tensor, or a dict of tensors.
        metrics: A `(value, update_op)` pair for each metric, by name.
    """

    _METHOD = "tensorflow/supervised/eval"

    def __init__(
        self,
        loss: Tensors | None = None,
        predictions: Tensors | None = None,
        metrics: Mapping[str, tuple[tf.Tensor, tf.Tensor | tf.Operation]] | None = None,
    ) -> None:
        self.loss = _under("loss", loss)
        self.predictions = _under("predictions", predictions)
        parts: dict[object, tf.Tensor] = {}
        for name, (value, update) in (metrics or {}).items():
            if isinstance(update, tf.Operation):  # A signature holds only tensors.
                with tf.control_dependencies([update]):
                    update = tf.constant([])
            parts |= {(name, "value"): value, (name, "update_op"): update}
        self.metrics = _under("metrics", parts or None)

    def as_signature_def(self, receiver_tensors: Mapping[str, tf.Tensor]) -> SignatureDef:
        """Return the signature that leads from a request to the loss, predictions and metrics.

        Args:
            receiver_tensors: The tensors of a request, by name.
        """
        everything = PredictOutput(self.loss | self.predictions | self.metrics)
        signature = everything.as_signature_def(receiver_tensors)
        signature.method_name = self._METHOD
        return signature


class TrainOutput(EvalOutput):
    """The same outputs as `EvalOutput`, in a signature that is marked as one for training."""

    _METHOD = "tensorflow/supervised/training"


def _under(prefix: str, tensors: Tensors | None) -> dict[str, tf.Tensor]:
    """Return the tensors by names that start with `prefix`.

    With the prefix "loss", a lone tensor is named "loss" and the key "l2" becomes "loss/l2". The
    key "loss_l2" starts with the prefix already, and stays as it is.
    """
    if not isinstance(tensors, Mapping):
        return {} if tensors is None else {prefix: tensors}
    outputs = PredictOutput(tensors).outputs if tensors else {}
    return {key if key.startswith(prefix) else f"{prefix}/{key}": outputs[key] for key in outputs}
