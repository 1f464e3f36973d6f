"""The features of `tf.train.Example`s: found from records or checked, and their Arrow types.

TFRecord files have no schema. So `survey` notes what a sample of records holds, and `inferred`
makes features of that, unless the user gives them and they are `checked`. Records are read here
with protobuf, in Python, which serves for samples and error messages. `example_parser.py` parses
the bulk. A *step* here is one item of a feature list.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
import tensorflow as tf
from google.protobuf import descriptor_pb2, message_factory, text_format
from google.protobuf.message import DecodeError

from inputfns.errors import SKIP_REMEDY, ArgumentTypeError, InputError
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
    """How many values a record has or, in a feature list, a step."""
    is_list: bool = False
    """Whether it is a feature list of a `tf.train.SequenceExample`."""


def stored_features(record: bytes, where: str) -> Iterator[tuple[str, tf.DType, int, bool]]:
    """Yield `(key, dtype, number of values, is_list)` for each feature that has a type.

    A feature list comes once for each of its steps, with `is_list` true. One parser reads both
    kinds of record, since an `Example` has the bytes of a `SequenceExample` with only a context.
    """
    try:
        example = tf.train.SequenceExample.FromString(record)
    except DecodeError:
        raise InputError(
            f"{where} is no tf.train.Example.",
            f"Read records of other kinds with tf.data.TFRecordDataset. {SKIP_REMEDY}",
        ) from None
    lists = example.feature_lists.feature_list
    features = [(key, each, False) for key, each in example.context.feature.items()]
    features += [(key, each, True) for key in lists for each in lists[key].feature]
    for key, feature, is_list in features:
        if kind := feature.WhichOneof("kind"):
            yield key, DTYPES[kind], len(getattr(feature, kind).value), is_list


def foreign_records(records: Iterable[bytes]) -> list[int]:
    """Return the indices of the records that are no Examples."""
    indices = []
    for index, record in enumerate(records):
        try:
            tf.train.SequenceExample.FromString(record)
        except DecodeError:
            indices.append(index)
    return indices


def keys_in(records: Iterable[bytes]) -> set[str]:
    """Return the keys of all the features of these records, or none if any is no Example.

    Protocol buffers that are joined parse as one that holds all their entries, so one call does.
    """
    try:
        joined = _keys_message().FromString(b"".join(records))
        return {*joined.features.feature, *joined.lists.feature}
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
            field { name: "lists" number: 2 label: LABEL_OPTIONAL type_name: "Features" }
        }
    """
    file = text_format.Parse(description, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([file])["Example"]


def survey(sample: Sample, wanted: Set[str] | None) -> dict[str, Seen]:
    """Return what the sampled records hold under each key, with the keys sorted.

    With `wanted` keys, it stops reading once it has seen them all.
    """
    seen: dict[str, Seen] = {}
    for where, record in sample:
        for key, dtype, length, is_list in stored_features(record, where):
            of_key = seen.setdefault(key, Seen({}, set(), is_list))
            if of_key.is_list != is_list and (wanted is None or key in wanted):
                raise InputError(
                    f"{key!r} is both a feature and a feature list, as {where} shows.",
                    "Give one of them another name, or name only the others in features=.",
                )
            of_key.dtypes.setdefault(dtype, where)
            of_key.lengths.add(length)
        check_width(len(seen), where)
        if wanted is not None and seen.keys() >= wanted:
            break
    return dict(sorted(seen.items()))


def inferred(seen: Mapping[str, Seen]) -> tuple[dict[str, Feature], dict[str, InputError]]:
    """Return the features of these records, and an error for each key of several types.

    A key that always has the same number of values, other than 0, gets a fixed shape: a scalar for
    1 value, and `[3]` for 3. In a feature list, that is the shape of each step. Any other key is
    ragged.
    """
    features, problems = dict[str, Feature](), {}
    for key, (dtypes, lengths, is_list) in seen.items():
        (dtype, where), *others = dtypes.items()
        features[key] = tf.io.RaggedFeature(dtype)
        if len(lengths) == 1 and (length := max(lengths)):
            kind = tf.io.FixedLenSequenceFeature if is_list else tf.io.FixedLenFeature
            features[key] = kind([length] * (length > 1), dtype)
        for other, other_where in others:
            problems[key] = InputError(
                f"feature {key!r} is {dtype.name} in {where} but {other.name} in {other_where}.",
                "Write both with one type, or leave it out with columns=[...].",
            )
    return features, problems


def checked(features: object) -> dict[str, Feature]:
    """Return the user's `features` with each dtype as a `tf.DType`, or raise for a bad one."""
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


def dims_of(feature: Feature, is_list: bool = False) -> list[int | None]:
    """Return the shape of one record's values. None is a length that varies.

    `FixedLenFeature([3])` gives `[3]`, `FixedLenSequenceFeature([3])` gives `[None, 3]`, and a
    `VarLenFeature` gives `[None]`. A feature list adds a dimension for its steps in front, except
    to a `FixedLenSequenceFeature`, which already has it.
    """
    if is_list and not isinstance(feature, tf.io.FixedLenSequenceFeature):
        return [None, *dims_of(feature)]
    if isinstance(feature, tf.io.RaggedFeature):
        return [None, *(getattr(each, "length", None) for each in feature.partitions)]
    fixed = tf.TensorShape(getattr(feature, "shape", [])).as_list()
    return fixed if isinstance(feature, tf.io.FixedLenFeature) else [None, *fixed]


def arrow_type(feature: Feature, is_list: bool) -> pa.DataType:
    """Return the type of a feature's column. `is_list` says that it is a feature list."""
    kind = _ARROW_TYPES[feature.dtype]
    for size in reversed(dims_of(feature, is_list)):
        kind = pa.list_(kind, -1 if size is None else size)
    return kind
