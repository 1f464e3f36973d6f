"""The features of `tf.train.Example`s: found from records or checked, and their Arrow types."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
import tensorflow as tf
from google.protobuf import descriptor_pb2, message_factory, text_format
from google.protobuf.message import DecodeError

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.sources.schemas import check_width
from inputfns.sources.tfrecord.source import Sample

Feature: TypeAlias = (
    tf.io.FixedLenFeature
    | tf.io.FixedLenSequenceFeature
    | tf.io.VarLenFeature
    | tf.io.RaggedFeature
)

DTYPES = {"int64_list": tf.int64, "float_list": tf.float32, "bytes_list": tf.string}
_ARROW_TYPES = {tf.int64: pa.int64(), tf.float32: pa.float32(), tf.string: pa.binary()}


class Seen(NamedTuple):
    """What some records hold under one key."""

    dtypes: dict[tf.DType, str]
    """For each type of values, a record that has it."""
    lengths: set[int]


def stored_features(record: bytes, where: str) -> Iterator[tuple[str, tf.DType, int]]:
    """Yield the key, type and number of values of each feature that has a type."""
    try:
        example = tf.train.Example.FromString(record)
    except DecodeError:
        raise InputError(
            f"{where} is no tf.train.Example.",
            "Read records of other kinds with tf.data.TFRecordDataset. If it alone is wrong, "
            "write the file again without it.",
        ) from None
    for key, feature in example.features.feature.items():
        if kind := feature.WhichOneof("kind"):
            yield key, DTYPES[kind], len(getattr(feature, kind).value)


def keys_in(records: Iterable[bytes]) -> set[str]:
    """Return the keys of all the features of these records, or none if any is no Example.

    Protocol buffers that are joined parse as one that holds all their entries, so one call does.
    """
    try:
        return set(_keys_message().FromString(b"".join(records)).features.feature)
    except DecodeError:  # The parser will name the record.
        return set()


@functools.cache
def _keys_message() -> Any:
    """Return a message like `tf.train.Example` whose features stay bytes, which parses faster."""
    description = """
        name: "keys.proto" syntax: "proto3"
        message_type {
            name: "Features"
            field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "FeatureEntry" }
            nested_type {
                name: "FeatureEntry" options { map_entry: true }
                field { name: "key" number: 1 label: LABEL_OPTIONAL type: TYPE_STRING }
                field { name: "value" number: 2 label: LABEL_OPTIONAL type: TYPE_BYTES }
            }
        }
        message_type {
            name: "Example"
            field { name: "features" number: 1 label: LABEL_OPTIONAL type_name: "Features" }
        }
    """
    file = text_format.Parse(description, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([file])["Example"]


def survey(sample: Sample, wanted: Set[str] | None) -> dict[str, Seen]:
    """With `wanted` keys, it ends once it has seen them all, and accepts a SequenceExample."""
    seen: dict[str, Seen] = collections.defaultdict(lambda: Seen({}, set()))
    for where, record in sample:
        for key, dtype, length in stored_features(record, where):
            seen[key].dtypes.setdefault(dtype, where)
            seen[key].lengths.add(length)
        check_width(len(seen), where)
        if wanted is not None and seen.keys() >= wanted:
            break
        if (
            wanted is None
            and tf.train.SequenceExample.FromString(record).feature_lists.feature_list
        ):
            raise InputError(
                f"{where} is a tf.train.SequenceExample, whose feature lists cannot be read.",
                "Pass features= to read its context alone, or store the lists in an Example.",
            )
    return dict(sorted(seen.items()))


def inferred(seen: Mapping[str, Seen]) -> tuple[dict[str, Feature], dict[str, InputError]]:
    """Return the features of these records, and an error for each key of several types."""
    features, problems = dict[str, Feature](), {}
    for key, (dtypes, lengths) in seen.items():
        (dtype, where), *others = dtypes.items()
        features[key] = tf.io.RaggedFeature(dtype)
        if len(lengths) == 1 and (length := max(lengths)):
            features[key] = tf.io.FixedLenFeature([length] * (length > 1), dtype)
        for other, other_where in others:
            problems[key] = InputError(
                f"feature {key!r} is {dtype.name} in {where} but {other.name} in {other_where}.",
                "Write both with one type, or leave it out with columns=[...].",
            )
    return features, problems


def checked(features: object) -> dict[str, Feature]:
    if not isinstance(features, Mapping) or not features:
        raise ArgumentTypeError(
            f"features must be a dict of features, not {features!r:.80}.",
            "Pass what tf.io.parse_example takes, or leave it out. columns=[...] picks by name.",
        )
    for key, feature in features.items():
        if not isinstance(feature, Feature):
            raise ArgumentTypeError(
                f"features gives {feature!r:.80} for {key!r}.",
                "Give a tf.io.FixedLenFeature, FixedLenSequenceFeature, VarLenFeature or "
                "RaggedFeature. For a SparseFeature, give each of its keys a VarLenFeature.",
            )
        if tf.as_dtype(feature.dtype) not in _ARROW_TYPES:
            name = tf.as_dtype(feature.dtype).name
            raise InputError(
                f"feature {key!r} is given as {name}, but an Example holds only int64, float32 and "
                "string.",
                f"Give the one that is stored, and cast it with dtypes={{{key!r}: {name!r}}}.",
            )
        shape = tf.TensorShape(getattr(feature, "shape", []))
        if not shape.is_fully_defined() or not shape.num_elements():
            raise InputError(
                f"feature {key!r} is given the shape {shape}, which has no fixed size above 0.",
                "For any number of values, give a tf.io.RaggedFeature.",
            )
    return {key: each._replace(dtype=tf.as_dtype(each.dtype)) for key, each in features.items()}


def dims_of(feature: Feature) -> list[int | None]:
    """Return the shape of one record's values. None is a length that varies."""
    if isinstance(feature, tf.io.RaggedFeature):
        return [None, *(getattr(each, "length", None) for each in feature.partitions)]
    fixed = tf.TensorShape(getattr(feature, "shape", [])).as_list()
    return fixed if isinstance(feature, tf.io.FixedLenFeature) else [None, *fixed]


def arrow_type(feature: Feature) -> pa.DataType:
    kind = _ARROW_TYPES[feature.dtype]
    for size in reversed(dims_of(feature)):
        kind = pa.list_(kind, -1 if size is None else size)
    return kind
