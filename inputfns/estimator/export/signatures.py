"""The inputs and outputs of an exported model, and the signatures that join them.

A *receiver* holds the tensors that a request feeds, and the features that the model_fn gets from
them. An `ExportOutput` holds the tensors of a response. A *signature* pairs one group of a
receiver's tensors with one output. The public classes and functions keep the names and arguments of
`tf.estimator.export`.
"""

from __future__ import annotations

import abc
import re
from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import TypeAlias

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from typing_extensions import Self

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.support.arguments import whole_number
from inputfns.support.user_warnings import warn

Tensors: TypeAlias = tf.Tensor | Mapping[str, tf.Tensor]
"""One tensor, or several by name. They may also be sparse or ragged."""

_DEFAULT = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY
_Fields = namedtuple("_Fields", "features receiver_tensors receiver_tensors_alternatives")


class Receiver(_Fields):
    """The fields and checks that the two public receivers share."""

    __slots__ = ()

    def __new__(
        cls,
        features: Tensors,
        receiver_tensors: Tensors,
        receiver_tensors_alternatives: Mapping[str, Tensors] | None = None,
    ) -> Self:
        features, groups = cls._checked(features), receiver_tensors_alternatives
        if isinstance(groups, Mapping):
            groups = {
                name: named_tensors(group, f"receiver_tensors_alternatives[{name!r}]", "input")
                for name, group in groups.items()
            }
        elif groups is not None:
            raise ArgumentTypeError("receiver_tensors_alternatives must be a dict of named groups.")
        inputs = named_tensors(receiver_tensors, "receiver_tensors", "input")
        return super().__new__(cls, features, inputs, groups)

    @staticmethod
    def _checked(features: Tensors) -> Tensors:
        return named_tensors(features, "features", "feature")


class ServingInputReceiver(Receiver):
    """What a `serving_input_receiver_fn` returns.

    Args:
        features: A dict of tensors for `model_fn`. A lone tensor gets the key "feature".
        receiver_tensors: A dict of the placeholders that a caller feeds. A lone one gets the key
            "input".
        receiver_tensors_alternatives: Other groups of tensors that a caller may feed, by name.
            Each gives more signatures, named "GROUP:OUTPUT".
    """

    __slots__ = ()


class TensorServingInputReceiver(Receiver):
    """A `ServingInputReceiver` for a `model_fn` whose `features` is one tensor, not a dict.

    Args:
        features: The tensor for `model_fn`.
        receiver_tensors: A dict of the placeholders that a caller feeds. A lone one gets the key
            "input".
        receiver_tensors_alternatives: Other groups of tensors that a caller may feed, by name.
    """

    __slots__ = ()

    @staticmethod
    def _checked(features: Tensors) -> Tensors:
        if not tf.is_tensor(features):
            raise ArgumentTypeError(
                f"features must be one tensor, not {type(features).__name__}.",
                "For a dict, use ServingInputReceiver.",
            )
        return features


def build_raw_serving_input_receiver_fn(
    features: Mapping[str, tf.Tensor | tf.TensorSpec], default_batch_size: int | None = None
) -> Callable[[], ServingInputReceiver]:
    """Return a `serving_input_receiver_fn` whose caller sends each feature as a tensor.

    Args:
        features: A dense tensor or a `tf.TensorSpec` for each feature, which gives its type and
            shape. The shape includes the batch dimension.
        default_batch_size: The first dimension of the placeholders. None takes any number of rows.

    Raises:
        InputError: If `features` is not a dict of dense tensors or specs.
    """
    _check_builder(features, "features", default_batch_size)
    placeholders = {}  # The type, shape and name of the placeholder to make for each feature.
    for key, template in features.items():
        if not isinstance(template, tf.Tensor | tf.TensorSpec):
            raise ArgumentTypeError(
                f"features[{key!r}] must be a dense tensor or a tf.TensorSpec, not "
                f"{type(template).__name__}.",
                "For other kinds, write a serving_input_receiver_fn.",
            )
        shape = None if template.shape.rank is None else [default_batch_size, *template.shape[1:]]
        # A feature's key may hold characters that the name of an op may not.
        op_name = re.sub(r"^[^A-Za-z0-9]+|[^\w.-]", "", str(key), flags=re.ASCII) or "input"
        name = template.op.name if tf.is_symbolic_tensor(template) else op_name
        placeholders[key] = template.dtype, shape, name

    def serving_input_receiver_fn() -> ServingInputReceiver:
        inputs = {key: tf.compat.v1.placeholder(*each) for key, each in placeholders.items()}
        return ServingInputReceiver(inputs, inputs)

    return serving_input_receiver_fn


def build_parsing_serving_input_receiver_fn(
    feature_spec: Mapping[str, object], default_batch_size: int | None = None
) -> Callable[[], ServingInputReceiver]:
    """Return a `serving_input_receiver_fn` whose caller sends serialized `tf.train.Example`s.

    They go to the input "examples", and `tf.io.parse_example` reads them by `feature_spec`.

    Args:
        feature_spec: How to parse each feature, as for `tf.io.parse_example`.
        default_batch_size: The first dimension of the placeholders. None takes any number of rows.
    """
    _check_builder(feature_spec, "feature_spec", default_batch_size)

    def serving_input_receiver_fn() -> ServingInputReceiver:
        examples = tf.compat.v1.placeholder(tf.string, [default_batch_size], "input_example_tensor")
        features = tf.io.parse_example(examples, feature_spec)
        return ServingInputReceiver(features, {"examples": examples})

    return serving_input_receiver_fn


def named_tensors(tensors: Tensors, argument: str, default_key: str) -> dict[str, tf.Tensor]:
    """Return a new dict of the tensors, with `default_key` for a lone one.

    It raises if there are none, or if one is no tensor. `argument` is what the error calls them.
    """
    named = dict(tensors) if isinstance(tensors, Mapping) else {default_key: tensors}
    if not named:
        raise InputError(f"{argument} is empty.", "Give at least one tensor.")
    for key, tensor in named.items():
        if not tf.is_tensor(tensor):
            raise ArgumentTypeError(
                f"{argument} must be a tensor or a dict of tensors, but {key!r} is "
                f"{type(tensor).__name__}."
            )
    return named


def _check_builder(features: object, argument: str, batch_size: int | None) -> None:
    """Check the arguments of a `build_*_receiver_fn`. `argument` is its name for `features`."""
    if not isinstance(features, Mapping) or not features:
        raise ArgumentTypeError(f"{argument} must be a dict with an entry for each feature.")
    if batch_size is not None:
        whole_number("default_batch_size", batch_size)


class ExportOutput(abc.ABC):
    """A value in an `EstimatorSpec`'s `export_outputs`. It becomes a signature."""

    @abc.abstractmethod
    def as_signature_def(self, receiver_tensors: Mapping[str, tf.Tensor]) -> SignatureDef:
        """Return the `SignatureDef` from these inputs, or raise ValueError if they do not suit.

        Args:
            receiver_tensors: The tensors of a request, by name.
        """


Outputs = Mapping[str, ExportOutput]


class PredictOutput(ExportOutput):
    """Any tensors, by name. A lone tensor gets the name "output".

    Args:
        outputs: A tensor, or a dict of tensors. A key that is a tuple of strings is joined with
            "/".
    """

    def __init__(self, outputs: Tensors) -> None:
        self.outputs = {
            "/".join(key) if isinstance(key, tuple) else key: _value_of(tensor)
            for key, tensor in named_tensors(outputs, "outputs", "output").items()
        }
        for key in self.outputs:
            if not isinstance(key, str):
                raise ArgumentTypeError(f"An exported output needs a str as its name, not {key!r}.")

    def as_signature_def(self, receiver_tensors: Mapping[str, tf.Tensor]) -> SignatureDef:
        """Return the Predict signature that leads from a request to these outputs.

        Args:
            receiver_tensors: The tensors of a request, by name.
        """
        return tf.compat.v1.saved_model.predict_signature_def(receiver_tensors, self.outputs)


class ClassificationOutput(ExportOutput):
    """Float `scores`, string `classes` or both, for TensorFlow Serving's Classify call.

    Args:
        scores: A float tensor with the score of each class, for each example.
        classes: A string tensor with the names of the classes, for each example.

    Raises:
        InputError: If neither is given, or one has another type.
    """

    def __init__(self, scores: tf.Tensor | None = None, classes: tf.Tensor | None = None) -> None:
        if scores is None and classes is None:
            raise InputError("ClassificationOutput needs scores, classes or both.")
        if classes is not None and not (tf.is_tensor(classes) and classes.dtype == tf.string):
            raise ArgumentTypeError(
                f"classes must be a tensor of strings, not {classes!r}.",
                "Use tf.strings.as_string.",
            )
        self.scores = None if scores is None else _floats(scores, "scores")
        self.classes = _value_of(classes)

    def as_signature_def(self, receiver_tensors: Mapping[str, tf.Tensor]) -> SignatureDef:
        """Return the Classify signature that leads from a request to these classes and scores.

        Args:
            receiver_tensors: The tensors of a request, by name.

        Raises:
            InputError: Unless the request is one string tensor, of serialized examples.
        """
        return tf.compat.v1.saved_model.classification_signature_def(
            _examples(receiver_tensors), self.classes, self.scores
        )


class RegressionOutput(ExportOutput):
    """A float `value` for each example, for TensorFlow Serving's Regress call.

    Args:
        value: A float tensor.

    Raises:
        InputError: If it has another type.
    """

    def __init__(self, value: tf.Tensor) -> None:
        self.value = _floats(value, "value")

    def as_signature_def(self, receiver_tensors: Mapping[str, tf.Tensor]) -> SignatureDef:
        """Return the Regress signature that leads from a request to this value.

        Args:
            receiver_tensors: The tensors of a request, by name.

        Raises:
            InputError: Unless the request is one string tensor, of serialized examples.
        """
        examples = _examples(receiver_tensors)
        return tf.compat.v1.saved_model.regression_signature_def(examples, self.value)


class _DefaultOutputs(dict[str, ExportOutput]):
    """Marks outputs that were made from a spec's predictions, and not given by the user.

    A spec may be copied with other predictions. Outputs of this type are then made anew.
    """


def with_default_outputs(outputs: Outputs | None, predictions: Tensors) -> Outputs | None:
    """Return a spec's `export_outputs`: the user's own, or else one output of the predictions.

    Default outputs to which the user has added an entry count as the user's own. The result is None
    if the predictions cannot be exported, which is no error until an export is asked for.
    """
    if outputs is not None and not (isinstance(outputs, _DefaultOutputs) and len(outputs) == 1):
        return outputs
    try:
        return _DefaultOutputs({_DEFAULT: PredictOutput(predictions)})
    except (InputError, TypeError):
        return None


def signatures(
    tensors: Tensors,
    alternatives: Mapping[str, Tensors] | None,
    outputs: Outputs | None,
    predictions: Tensors,
) -> dict[str, SignatureDef]:
    """Return a `SignatureDef` for each output with each group of inputs that suits it.

    `tensors` is the receiver's main group of inputs, and `alternatives` has its other groups. If
    `outputs` is None, `predictions` make the only output.

    With the outputs "serving_default" and "top", and an alternative group "raw", the signatures are
    named "serving_default", "top", "raw:serving_default" and "raw:top". A pair that does not suit
    is left out with a warning. If none suits, this raises.
    """
    outputs = {_DEFAULT: PredictOutput(predictions)} if outputs is None else _checked(outputs)
    groups = {"": tensors}
    for name, group in (alternatives or {}).items():
        groups[f"{name}:"] = group
    made, problems, remedy = {}, [], ""
    for prefix, group in groups.items():
        inputs = {str(key): tensor for key, tensor in group.items()}
        for name, output in outputs.items():
            try:
                made[f"{prefix}{name}"] = output.as_signature_def(inputs)
            except ValueError as error:
                cause, remedy = getattr(error, "problem", error), getattr(error, "remedy", remedy)
                problems.append(f"The signature '{prefix}{name}' cannot be exported. {cause}")
    refusal = InputError("\n".join(problems), remedy)
    if not made:
        raise refusal
    if problems:
        warn(str(refusal))
    return made


def _checked(outputs: Outputs) -> Outputs:
    """Return the outputs with a default among them. A lone one is the default too."""
    if not isinstance(outputs, Mapping) or not outputs:
        raise ArgumentTypeError("export_outputs must be None, or a dict of ExportOutputs by name.")
    for name, output in outputs.items():
        # Checking for the method admits tf.estimator's own classes, where those exist.
        if not hasattr(output, "as_signature_def"):
            raise ArgumentTypeError(
                f"export_outputs[{name!r}] must be an ExportOutput, not {type(output).__name__}.",
                "Wrap it in inputfns.export.PredictOutput.",
            )
    if _DEFAULT not in outputs and len(outputs) > 1:
        raise InputError(
            f"export_outputs has {listed(outputs)}, but no default.", f"Name one {_DEFAULT!r}."
        )
    return {_DEFAULT: next(iter(outputs.values())), **outputs}


def _examples(inputs: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Return the request's one string tensor of serialized examples, or raise if it is not that."""
    if [tensor.dtype for tensor in inputs.values()] != [tf.string]:
        raise InputError(
            f"It takes one input of serialized examples, but the receiver has {listed(inputs)}.",
            "Use build_parsing_serving_input_receiver_fn, or a PredictOutput.",
        )
    return next(iter(inputs.values()))


def _floats(tensor: tf.Tensor, argument: str) -> tf.Tensor:
    if not (tf.is_tensor(tensor) and tensor.dtype.is_floating):
        raise ArgumentTypeError(
            f"{argument} must be a tensor of floats, not {tensor!r}.", "Use tf.cast."
        )
    return _value_of(tensor)


def _value_of(tensor: tf.Tensor | tf.Variable) -> tf.Tensor:
    """Return a variable's value as a tensor, and anything else as it is.

    A signature would otherwise name the variable's handle, which no caller can read.
    """
    return tf.convert_to_tensor(tensor) if isinstance(tensor, tf.Variable) else tensor
