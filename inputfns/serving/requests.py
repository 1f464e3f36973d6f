"""What a caller sends to a served model: plain tensors, or serialized `tf.train.Example`s.

A signature takes only dense tensors. So a column of lists comes padded, beside the lists' lengths:

    history = [["a", "b"], ["c", ""]]        history_lengths = [2, 1]

Lists within lists add `history_lengths2`, with the length of each inner list in turn, and so on.

Each form has two functions here. `from_tensors` and `from_examples` are ops in the export, which
read a request. `to_tensors` and `to_example` run in Python, and make a request for `predict`.
"""

from __future__ import annotations

import dataclasses
import keyword
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import tensorflow as tf

from inputfns.errors import InputError, listed
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.casts import dtype_name
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.padding import pad_to_longest
from inputfns.serving.values import (
    Value,
    arrays_of,
    checked,
    dense_tail,
    null_flags,
    tensor_of,
    tf_dtype,
)
from inputfns.sources.arrays import BYTES


@dataclasses.dataclass(frozen=True)
class RawColumn:
    """One column of a request, as it is before fills, casts and steps. An export saves these."""

    name: str
    dtype: str
    """The type's name, such as "int64" or "string"."""
    dims: tuple[int | None, ...]
    """The shape of one row, with None for a ragged dimension."""
    unit: str | None = None
    """For a date or a time, the unit in which it is counted since 1970."""
    takes_nan: bool = False
    """Whether NaN stands for a null, which is then filled."""
    is_trimmed: bool = False
    """Whether a CSV file's text lost its outer spaces, so that a request's must lose them too."""
    is_declared_text: bool = False
    """Whether `dtypes` had it read as text, just as it was written."""

    @classmethod
    def of(cls, field: FieldSpec, window: Sequence[int | None] = ()) -> RawColumn:
        """Return the column of a request for a field, in the type in which it is stored.

        Under `fn.windows`, `window` holds the window's length, which becomes the first dimension.
        That is None if windows vary in length. Otherwise `window` is empty.
        """
        dtype = field.dtype if field.stored_dtype is None else field.stored_dtype
        takes_nan = dtype.kind == "f" and field.fill is not None
        unit = field.unit if field.is_moment else None
        return cls(field.name, dtype_name(dtype), (*window, *field.dims), unit, takes_nan)

    @property
    def field(self) -> FieldSpec:
        dtype = BYTES if self.dtype == "string" else np.dtype(self.dtype)
        return FieldSpec(self.name, (), self.dims, dtype)

    @property
    def key(self) -> str:
        """Its name in a signature, which takes only what could name a Python argument.

        "Unit price" becomes "Unit_price", "class" becomes "class_", and "2nd" becomes "x2nd".
        """
        name = "".join(each if each.isascii() else f"u{ord(each):x}" for each in self.name)
        name = re.sub(r"\W", "_", name)
        return f"x{name}" if not name[:1].isalpha() else name + "_" * keyword.iskeyword(name)

    @property
    def length_names(self) -> list[str]:
        """The names for its ragged dimensions' lengths: "tags_lengths", "tags_lengths2", ..."""
        return [
            f"{self.key}_lengths{level + 1 if level else ''}"
            for level in range(self.dims.count(None))
        ]

    def with_iso_times(self) -> RawColumn:
        """Return the column as ISO 8601 text if it is a date or a time, and otherwise as it is."""
        return dataclasses.replace(self, dtype="string") if self.unit else self


# Plain tensors


def tensor_specs(columns: Sequence[RawColumn]) -> dict[str, tf.TensorSpec]:
    """Return the spec of each tensor of a request by its name, those of the lengths included."""
    specs: dict[str, tf.TensorSpec] = {}
    for column in columns:
        taken = set(map(str.lower, specs))  # TensorFlow ignores case in these names.
        if clashes := [key for key in (column.key, *column.length_names) if key.lower() in taken]:
            raise InputError(f"two columns would be {listed(clashes)} in a request.", "Rename one.")
        specs[column.key] = tf.TensorSpec([None, *column.dims], tf_dtype(column.field))
        specs |= dict.fromkeys(column.length_names, tf.TensorSpec([None], tf.int64))
    return specs


def from_tensors(column: RawColumn, tensors: Mapping[str, tf.Tensor]) -> Value:
    """Return a column from a request's tensors, with the padding taken off its lists.

    `[["a", "b"], ["c", ""]]` with the lengths `[2, 1]` gives the ragged `[["a", "b"], ["c"]]`.
    Lengths that do not fit the tensor fail the request.
    """
    # A signature does not check shapes, and a later reshape would move values to other rows.
    tensor = tf.ensure_shape(tensors[column.key], [None, *column.dims], f"shape_of_{column.key}")
    if not (names := column.length_names):
        return Value(tensor)
    sent_lengths, splits, lengths = iter(tensors[name] for name in names), [], []
    # `count` is the number of items at the level reached: first rows, and in the end values.
    count = tf.shape(tensor, tf.int64)[0]
    for size in column.dims[: len(column.dims) - len(dense_tail(column.dims))]:
        lengths.append(next(sent_lengths) if size is None else tf.fill([count], np.int64(size)))
        count = tf.reduce_sum(lengths[-1])
        if size is None:
            splits.append(tf.pad(tf.cumsum(lengths[-1]), [[1, 0]]))
    nested_lengths = lengths[0] if len(lengths) == 1 else tuple(lengths)
    values = tf.RaggedTensor.from_tensor(tensor, nested_lengths).flat_values
    message = f"{names[0]!r} must have a length for each row of {column.name!r}, within its size."
    values = checked(values, tf.not_equal(tf.shape(values, tf.int64)[0], count), message)
    return Value(tensor_of(iter([values, *splits]), column.dims))


def to_tensors(column: RawColumn, values: ops.Column) -> dict[str, np.ndarray]:
    """Return the arrays of a request for one column, by name: its padded values and its lengths.

    Plain tensors can express a null only as NaN, in a column that `takes_nan`. The caller sends
    rows with any other null as Examples.
    """
    field = column.field
    flat, *splits = arrays_of(values, field)
    if column.takes_nan and not isinstance(values, np.ndarray):
        flat = np.where(null_flags(values, field), np.array(np.nan, flat.dtype), flat)
    if splits:
        values = ops.wrap(pa.array(flat.ravel(), ops.unwrap(values)[0].type), ops.unwrap(values)[1])
        flat = pad_to_longest(values, field, b"" if field.is_string else 0)
    lengths = zip(column.length_names, map(np.diff, splits), strict=True)
    return {column.key: flat, **dict(lengths)}


# Examples. A feature holds all of a row's values one after another.


def _example_dtype(column: RawColumn) -> tf.DType:
    kind = column.field.dtype.kind
    return tf.string if kind == "S" else tf.float32 if kind == "f" else tf.int64


def _needs_lengths(column: RawColumn) -> bool:
    """Tell whether an Example must carry the lengths of this column's lists.

    If only the first dimension is ragged, the number of values already tells its length.
    """
    return None in column.dims[1:]


def from_examples(columns: Sequence[RawColumn], examples: tf.Tensor) -> dict[str, Value]:
    """Parse a batch of serialized Examples, and return each column by its name."""
    kinds = {column.name: _example_dtype(column) for column in columns}
    for column in filter(_needs_lengths, columns):
        kinds |= dict.fromkeys(column.length_names, tf.int64)
    features = {
        name: tf.io.RaggedFeature(kind, row_splits_dtype=tf.int64) for name, kind in kinds.items()
    }
    parsed = tf.io.parse_example(examples, features)
    return {column.name: _from_feature(column, parsed) for column in columns}


def _from_feature(column: RawColumn, parsed: Mapping[str, tf.RaggedTensor]) -> Value:
    """Return a column in its own type and shape, from the flat values of the parsed Examples.

    With the dims `(None, 2)`, an Example's 6 values become a list of 3 pairs, and an absent feature
    is an empty list. With the dims `(2,)`, an Example must have 2 values, or none for a null.
    """
    feature, tail = parsed[column.name], dense_tail(column.dims)
    dtype, size = tf_dtype(column.field), math.prod(tail)
    if dtype != tf.string:
        feature = tf.cast(feature, dtype)
    counts = feature.row_lengths()
    if None in column.dims:
        lengths = [counts // size]
        if _needs_lengths(column):
            lengths = [parsed[name].values for name in column.length_names]
        splits = [tf.pad(tf.cumsum(each), [[1, 0]]) for each in lengths]
        values = tf.reshape(feature.values, [-1, *tail])
        is_bad = tf.shape(values, tf.int64)[0] != splits[-1][-1]
        values = checked(values, is_bad, f"the values of {column.name!r} do not fit its lengths.")
        return Value(tensor_of(iter([values, *splits]), column.dims))
    is_absent = counts == 0
    tensor = tf.reshape(feature.to_tensor(shape=[None, size]), [-1, *tail])
    message = f"the feature {column.name!r} must have {size} value{'s' * (size != 1)}, or none."
    tensor = checked(tensor, ~is_absent & (counts != size), message)
    return Value(tensor, tf.reshape(tf.repeat(is_absent, size), [-1, *tail]))


def to_example(columns: Sequence[RawColumn], row: Sequence[ops.Column]) -> bytes:
    """Serialize one row, which is given as a column of length 1 for each of `columns`.

    A null becomes NaN in a column that `takes_nan`. Otherwise a column of a fixed shape is left out
    if all its values are null, and any other null value raises a `ValueError`.
    """
    example = tf.train.Example()
    features = example.features.feature
    for column, values in zip(columns, row, strict=True):
        flat, *splits = arrays_of(values, column.field)
        is_null = null_flags(values, column.field)
        if column.takes_nan:
            flat = np.where(is_null, np.nan, flat)
        elif is_null.any():
            if None not in column.dims and is_null.all():
                continue
            raise ValueError(f"column {column.name!r} has a null inside a list")
        kind = {tf.string: "bytes_list", tf.float32: "float_list"}.get(_example_dtype(column))
        plain = flat.ravel().astype(np.int64) if kind is None else flat.ravel()
        getattr(features[column.name], kind or "int64_list").value.extend(plain.tolist())
        for name, each in zip(column.length_names, splits, strict=True):
            if _needs_lengths(column):
                features[name].int64_list.value.extend(np.diff(each).tolist())
    return bytes(example.SerializeToString())
