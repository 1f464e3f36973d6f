"""Moves columns into tensors and back, and holds the small ops that served steps share.

A column crosses as a list of arrays: its innermost values, and then the row splits of each ragged
dimension. The column `[[1, 2], [], [3]]` is the values `[1, 2, 3]` and the splits `[0, 2, 2, 3]`.
`dims` is always the shape of one row, with None for a ragged dimension.

A tensor cannot hold a null. It holds a *blank* there, which is 0 or empty text, and a `Value`
carries flags that tell blanks from real values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from inputfns.pipeline.columns import nullable, ops
from inputfns.pipeline.columns.casts import dtype_name
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.layout import Layout
from inputfns.pipeline.options import Padded
from inputfns.support.nests import Nest, map_with_paths

AnyTensor: TypeAlias = tf.Tensor | tf.RaggedTensor


class Value(NamedTuple):
    """A column in a graph."""

    tensor: AnyTensor
    nulls: AnyTensor | None = None
    """Of the same shape: True where the tensor holds a blank that stands for a null."""


def tf_dtype(field: FieldSpec) -> tf.DType:
    return tf.as_dtype(dtype_name(field.dtype))


def dense_tail(dims: Sequence[int | None]) -> list[int]:
    """Return the dimensions after the last ragged one, or all of them if none is ragged.

    They are the shape of each innermost value: `(None, 3)` gives `[3]`, and `(3, None)` gives `[]`.
    """
    after = len(dims) - list(dims)[::-1].index(None) if None in dims else 0
    return [size or 0 for size in dims[after:]]


def spec_of(field: FieldSpec) -> tf.TensorSpec | tf.RaggedTensorSpec:
    """Return the spec of a column as one tensor, with a first dimension for the rows."""
    # `rank` is the ragged rank: the number of dimensions up to and including the last ragged one.
    shape, rank = [None, *field.dims], len(field.dims) - len(dense_tail(field.dims))
    if rank:
        return tf.RaggedTensorSpec(shape, tf_dtype(field), rank)
    return tf.TensorSpec(shape, tf_dtype(field))


def array_specs(field: FieldSpec) -> list[tf.TensorSpec]:
    """Return the specs of a column's arrays: its values, and the splits of each ragged level."""
    splits = [tf.TensorSpec([None], tf.int64)] * field.dims.count(None)
    return [tf.TensorSpec([None, *dense_tail(field.dims)], tf_dtype(field)), *splits]


def arrays_of(column: ops.Column, field: FieldSpec) -> list[np.ndarray]:
    """Return a column's arrays, with blanks for its nulls."""
    if isinstance(column, np.ndarray):
        return [column]
    values, levels = ops.unwrap(ops.plain(column))
    if values.null_count:
        values = values.fill_null(b"" if field.is_string else field.dtype.type(0).item())
    flat = values.to_numpy(zero_copy_only=False).reshape(-1, *dense_tail(field.dims))
    return [flat, *(level for level in levels if isinstance(level, np.ndarray))]


def null_flags(column: ops.Column, field: FieldSpec) -> np.ndarray:
    """Return True for each null, in the shape of the first of the column's arrays."""
    values, _ = ops.unwrap(nullable.as_arrow(column))
    return values.is_null().to_numpy(zero_copy_only=False).reshape(-1, *dense_tail(field.dims))


def tensor_of(arrays: Iterator[tf.Tensor], dims: Sequence[int | None]) -> AnyTensor:
    """Take one column's arrays from the iterator, and return them as one dense or ragged tensor.

    It takes no more than it needs, so one iterator can serve several columns in turn. The values
    are wrapped from the innermost dimension outwards, and a dimension of fixed size needs no
    splits.
    """
    tensor, splits = next(arrays), [next(arrays) for size in dims if size is None]
    for size in reversed(dims[: len(dims) - len(dense_tail(dims))]):
        if size is None:
            tensor = tf.RaggedTensor.from_row_splits(tensor, splits.pop(), validate=False)
        else:
            tensor = tf.RaggedTensor.from_uniform_row_length(tensor, size, validate=False)
    return tensor


def parts_of(tensor: AnyTensor, dims: Sequence[int | None]) -> list[tf.Tensor]:
    """Return a tensor's innermost values and row splits. This undoes `tensor_of`."""
    all_splits = getattr(tensor, "nested_row_splits", ())
    splits = [each for each, size in zip(all_splits, dims, strict=False) if size is None]
    return [flat(tensor), *(tf.cast(each, tf.int64) for each in splits)]


def conformed(tensor: AnyTensor, dims: Sequence[int | None]) -> AnyTensor:
    """Return the tensor in the form that a column of these `dims` has, or raise if it cannot be.

    A function may return a dense tensor for a ragged column, or the other way round. With the dims
    `(None,)`, the dense `[[1, 2], [3, 4]]` becomes two ragged rows. With `(2,)`, those become
    dense.
    """
    rank = len(dims) - len(dense_tail(dims))
    if not isinstance(tensor, tf.RaggedTensor):
        tensor = tf.ensure_shape(tensor, [None, *dims])
        return tf.RaggedTensor.from_tensor(tensor, ragged_rank=rank) if rank else tensor
    if tensor.shape.rank != len(dims) + 1:
        raise ValueError(f"it has the shape {tensor.shape}, and not {(None, *dims)}")
    if not rank:
        return tf.reshape(tensor.flat_values, [-1, *dims])
    values = tf.reshape(tensor.flat_values, [-1, *dense_tail(dims)])
    return tensor_of(iter([values, *parts_of(tensor, dims)[1:]]), dims)


def flat(tensor: AnyTensor) -> tf.Tensor:
    return tensor.flat_values if isinstance(tensor, tf.RaggedTensor) else tensor


def on_flat(function: Callable[..., tf.Tensor], *tensors: AnyTensor) -> AnyTensor:
    """Apply an op to the innermost values of tensors that have one shape."""
    result, first = function(*map(flat, tensors)), tensors[0]
    return first.with_flat_values(result) if isinstance(first, tf.RaggedTensor) else result


def blanks(field: FieldSpec, rows: tf.Tensor) -> AnyTensor:
    """Return so many rows of zeros, empty text or empty lists."""
    zeros = tf.zeros([rows, *field.shape], tf_dtype(field))
    return conformed(zeros, field.dims)


def row_count(tensor: AnyTensor) -> tf.Tensor:
    return tensor.nrows() if isinstance(tensor, tf.RaggedTensor) else tf.shape(tensor, tf.int64)[0]


def checked(tensor: AnyTensor, is_bad: AnyTensor, *message: object) -> AnyTensor:
    """Return the tensor, with an op that fails the request if any of the flags is set.

    `is_bad` holds the flags. The texts and tensors of `message` are printed in the error.
    """
    check = tf.debugging.Assert(~tf.reduce_any(flat(is_bad)), list(message), summarize=5)
    with tf.control_dependencies([] if check is None else [check]):
        return on_flat(tf.identity, tensor)


def without_nulls(value: Value, name: str) -> AnyTensor:
    """Return a value's tensor, with an op that fails the request if it holds a null."""
    if value.nulls is None:
        return value.tensor
    message = f"column {name!r} is null or absent, and the input has no fill for it."
    return checked(value.tensor, value.nulls, message)


def feature_indices(layout: Layout) -> list[int]:
    """Return the indices of the layout's fields that are features, in ascending order."""
    return sorted(tf.nest.flatten(layout.features))


def features_of(layout: Layout, tensors: dict[int, AnyTensor]) -> Nest:
    """Return the features as a batch has them, given a tensor for each field's index.

    The tensors are nested as the layout says, and lists are padded, cut or made sparse as the
    option `ragged` says.
    """

    def formed(_: object, index: int) -> object:
        tensor, form, pad = tensors[index], layout.forms.get(index), layout.pads.get(index)
        dims = layout.fields[index].dims
        if isinstance(form, Padded):
            if not isinstance(tensor, tf.RaggedTensor):
                tensor = tf.RaggedTensor.from_tensor(tensor)
            kept = tensor[:, -form.length :] if form.keep == "last" else tensor
            return tf.ensure_shape(kept.to_tensor(pad, shape=[None, *dims]), [None, *dims])
        if form == "padded":
            return tensor.to_tensor(pad, shape=[None, *dims])
        return tensor.to_sparse() if form == "sparse" else tensor

    return map_with_paths(formed, layout.features)
