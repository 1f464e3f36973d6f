"""A Keras model or an Estimator as one function, from an input's features to named predictions.

`export.py` and `scorers.py` both call models through this module, so a prediction has the same name
in an export as in the result of `predict`.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.support.nests import Nest, dotted, flatten_with_paths

LONE_PREDICTION = "prediction"


class Predictor(NamedTuple):
    """A model as a function from features to its predictions by name."""

    call: Callable[[Nest], dict[str, tf.Tensor]]
    state: object
    """The object that owns the variables of `call`. A SavedModel must track it."""


class _FeatureReceiver(NamedTuple):
    """Has the attributes of a `ServingInputReceiver`, for an Estimator's export."""

    features: Nest
    receiver_tensors: dict[str, tf.Tensor]
    receiver_tensors_alternatives: None = None


def is_keras(model: object) -> bool:
    return hasattr(model, "compile") and hasattr(model, "layers")


def runs_on_tensorflow(model: object) -> bool:
    return not is_keras(model) or tf.keras.backend.backend() == "tensorflow"


def named(outputs: Nest) -> dict[str, Any]:
    """Return a model's outputs as a flat dict.

    A dict keeps its names. A lone output is "prediction", and those in a list are "prediction_0",
    "prediction_1" and so on.
    """
    found = {dotted(path): each for path, each in flatten_with_paths(outputs)}
    if isinstance(outputs, Mapping):
        return found
    return {
        f"{LONE_PREDICTION}_{name}" if len(found) > 1 else LONE_PREDICTION: each
        for name, each in found.items()
    }


@contextlib.contextmanager
def naming_the_features(specs: Nest) -> Iterator[None]:
    """Turn a model's failure within the block into an `InputError` that lists the features."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, tf.errors.UnimplementedError) as error:
        features = [f"{dotted(path)} ({s.dtype.name})" for path, s in flatten_with_paths(specs)]
        raise InputError(
            f"the model fails on the input's features, which are {', '.join(features)}.",
            "Give the input the columns and the steps that it had in training. The error above is "
            "the model's own.",
        ) from error


def predictor_of(model: Any, specs: Nest, scratch: tempfile.TemporaryDirectory[str]) -> Predictor:
    """Return a Keras model or an Estimator as a function of the features that `specs` describes.

    An Estimator's files are written to `scratch`, which must stay while the predictor is in use.
    """
    if is_keras(model):
        return Predictor(lambda features: named(model(features, training=False)), model)
    if not hasattr(model, "export_saved_model") or not hasattr(model, "model_fn"):
        raise ArgumentTypeError(
            f"the model is a {type(model).__name__}.",
            "Pass a Keras model or an Estimator. predict also takes the path of an export.",
        )

    # The Estimator is exported on the dense parts of its features, and loaded again. That turns its
    # graph into a function, which several signatures can share.
    def receiver_fn() -> _FeatureReceiver:
        parts = tf.nest.flatten(specs, expand_composites=True)
        inputs = {
            f"part{number}": tf.compat.v1.placeholder(each.dtype, each.shape)
            for number, each in enumerate(parts)
        }
        features = tf.nest.pack_sequence_as(specs, list(inputs.values()), expand_composites=True)
        return _FeatureReceiver(features, inputs)

    loaded = tf.saved_model.load(model.export_saved_model(scratch.name, receiver_fn))
    # The canned Estimators call their signature of plain tensors "predict".
    signature = loaded.signatures.get("predict") or loaded.signatures.get("serving_default")
    if signature is None:
        raise InputError("the Estimator exports no predictions.", "Give its spec `predictions`.")

    def call(features: Nest) -> dict[str, tf.Tensor]:
        parts = tf.nest.flatten(features, expand_composites=True)
        outputs = signature(**{f"part{number}": each for number, each in enumerate(parts)})
        # An Estimator exports a lone tensor of predictions under the name "output".
        return named(outputs["output"] if list(outputs) == ["output"] else outputs)

    return Predictor(call, loaded)
