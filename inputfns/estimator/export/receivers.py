"""The inputs of an exported model: what a caller sends, and the features made from it."""

from __future__ import annotations

import re
from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import TypeAlias

import tensorflow as tf
from typing_extensions import Self

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.support.arguments import whole_number

Tensors: TypeAlias = tf.Tensor | Mapping[str, tf.Tensor]
"""One tensor, or several by name. They may also be sparse or ragged."""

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
    """A `ServingInputReceiver` for a `model_fn` whose `features` is one tensor, not a dict."""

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

    `features` has a tensor or a `tf.TensorSpec` for each, which gives its type and shape. The
    first dimension becomes `default_batch_size`, by default any size.
    """
    _check_builder(features, "features", default_batch_size)
    placeholders = {}
    for key, like in features.items():
        if not isinstance(like, tf.Tensor | tf.TensorSpec):
            raise ArgumentTypeError(
                f"features[{key!r}] must be a dense tensor or a tf.TensorSpec, not "
                f"{type(like).__name__}.",
                "For other kinds, write a serving_input_receiver_fn.",
            )
        shape = None if like.shape.rank is None else [default_batch_size, *like.shape[1:]]
        op_name = re.sub(r"^[^A-Za-z0-9]+|[^\w.-]", "", str(key), flags=re.ASCII) or "input"
        name = like.op.name if tf.is_symbolic_tensor(like) else op_name
        placeholders[key] = like.dtype, shape, name

    def serving_input_receiver_fn() -> ServingInputReceiver:
        inputs = {key: tf.compat.v1.placeholder(*each) for key, each in placeholders.items()}
        return ServingInputReceiver(inputs, inputs)

    return serving_input_receiver_fn


def build_parsing_serving_input_receiver_fn(
    feature_spec: Mapping[str, object], default_batch_size: int | None = None
) -> Callable[[], ServingInputReceiver]:
    """Return a `serving_input_receiver_fn` whose caller sends serialized `tf.train.Example`s.

    They go to the input "examples", and `tf.io.parse_example` reads them by `feature_spec`.
    """
    _check_builder(feature_spec, "feature_spec", default_batch_size)

    def serving_input_receiver_fn() -> ServingInputReceiver:
        examples = tf.compat.v1.placeholder(tf.string, [default_batch_size], "input_example_tensor")
        features = tf.io.parse_example(examples, feature_spec)
        return ServingInputReceiver(features, {"examples": examples})

    return serving_input_receiver_fn


def named_tensors(tensors: Tensors, argument: str, default_key: str) -> dict[str, tf.Tensor]:
    """Return a new dict of the tensors, with `default_key` for a lone one."""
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
    if not isinstance(features, Mapping) or not features:
        raise ArgumentTypeError(f"{argument} must be a dict with an entry for each feature.")
    if batch_size is not None:
        whole_number("default_batch_size", batch_size)
