"""Turns a shard's columns into the arrays that placeholders take. It needs no TensorFlow.

It runs in whichever process holds the shard, which may be a Dask worker. The columns go through the
same decoding as an input_fn's, so a null or an overflow raises, and the error names the shard. A
list of arrays here has one for each placeholder, in the placeholders' order, and all have the same
number of rows. For training, `spool` writes those arrays to Parquet files, which the trainer reads.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.pipeline.columns.decode import decode
from inputfns.pipeline.columns.fields import fields_of
from inputfns.sources.base import RowLocation, require_columns
from inputfns.sources.memory import ColumnsSource, frame_columns
from inputfns.support.spill import required_space

Shard: TypeAlias = pd.DataFrame | Mapping[str, object]
"""A dict has an array, or a list of arrays, under "x" and under "y"."""

_ROW_GROUP_ROWS = 1 << 16
# For messages: the arguments that name each role's columns, and its placeholders.
_ROLES = {"x": ("feature_cols", "inputs"), "y": ("label_cols", "labels")}


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """Describes a placeholder that takes one value for each row."""

    name: str
    dtype: str
    row_shape: tuple[int | None, ...] | None  # None takes any shape.
    role: str  # "x" for an input, and "y" for a label.
    column: str | None = None  # None where the shards are dicts.
    key: str = ""  # Its key in a batch: the column's name, unless another placeholder has that.


def with_columns(
    placeholders: Sequence[Placeholder], **columns: Sequence[Hashable] | None
) -> list[Placeholder]:
    """Return copies of the placeholders with their `column` and a unique `key` filled in.

    The keywords are roles, and the placeholders of a role that is left out are dropped. With
    `x=["a", "b"], y=["a"]`, the keys are "a", "b" and "a again". With `x=None`, as for shards that
    are dicts, the inputs have no column and get the keys `x[0]`, `x[1]` and so on.
    """
    result: list[Placeholder] = []
    for role, names in columns.items():
        of_role = [each for each in placeholders if each.role == role]
        names = [None] * len(of_role) if names is None else names
        names = [names] if isinstance(names, str | int) else list(names)
        if len(names) != len(of_role):
            argument, tensors = _ROLES[role]
            raise InputError(
                f"{argument} names {len(names)} of the columns, but {tensors} has {len(of_role)}: "
                f"{listed(each.name for each in of_role)}.",
                "Name one column for each, in order.",
            )
        for index, (placeholder, name) in enumerate(zip(of_role, names, strict=True)):
            column = None if name is None else str(name)
            key = column or f"{role}[{index}]"
            while any(key == other.key for other in result):
                key += " again"
            result.append(dataclasses.replace(placeholder, column=column, key=key))
    return result


def shard_arrays(shard: Shard, name: str, placeholders: Sequence[Placeholder]) -> list[np.ndarray]:
    """Return each placeholder's values, in its type and shape.

    `name` is what errors call the shard. A shard without rows gives empty float arrays.
    """
    columns = _columns(shard, name, placeholders)
    wanted = [each.key if each.column is None else each.column for each in placeholders]
    source = ColumnsSource({key: columns[key] for key in columns if key in wanted}, name, "null")
    if missing := [key for key in wanted if key not in columns]:
        require_columns(ColumnsSource(columns, name), missing)  # It suggests among all columns.
    require_columns(source, wanted)
    rows = range(sum(source.piece_rows))
    if not rows:
        return [np.empty(0) for _ in placeholders]
    return [
        _reshaped(_decoded(source.take(rows, [key]), each, RowLocation(name, rows)), each, name)
        for key, each in zip(wanted, placeholders, strict=True)
    ]


def row_count(arrays: Sequence[np.ndarray]) -> int:
    return len(arrays[0])


def rows_between(arrays: Sequence[np.ndarray], start: int, stop: int) -> list[np.ndarray]:
    return [array[start:stop] for array in arrays]


def spool(
    arrays: Sequence[np.ndarray], number: int, placeholders: Sequence[Placeholder], folder: str
) -> None:
    """Write the placeholders' values, if there are any, to a Parquet file in `folder`.

    The file is named by `number`, the index of the shard that they came from.
    """
    if row_count(arrays):
        table = pa.table([*map(_to_arrow, arrays)], [each.key for each in placeholders])
        with required_space("the rows to train on", " (on Dask, the workers' local_directory)"):
            pq.write_table(table, os.path.join(folder, f"{number:08}.parquet"), _ROW_GROUP_ROWS)


def _columns(shard: Shard, name: str, placeholders: Sequence[Placeholder]) -> dict[str, object]:
    """Return a shard's columns: a DataFrame's by name, and a dict's by their placeholders' keys."""
    if isinstance(shard, pd.DataFrame):
        if unnamed := [_ROLES[each.role][0] for each in placeholders if each.column is None]:
            raise InputError(f"{name} is a DataFrame, so pass {unnamed[0]} to name its columns.")
        return frame_columns(shard, name)
    if not isinstance(shard, Mapping):
        raise ArgumentTypeError(
            f"{name} is {type(shard).__name__}, not a DataFrame or a dict of 'x' and 'y'."
        )
    columns: dict[str, object] = {}
    for role, (argument, tensors) in _ROLES.items():
        of_role = [each for each in placeholders if each.role == role]
        if any(each.column is not None for each in of_role):
            raise InputError(f"{name} is a dict, which has no columns.", f"Leave out {argument}.")
        arrays = shard.get(role, ()) if of_role else ()
        arrays = arrays if isinstance(arrays, list | tuple) else [arrays]
        if len(arrays) != len(of_role):
            raise InputError(
                f"{name} must have an array under {role!r} for each of the {tensors}: "
                f"{len(of_role)}, not {len(arrays)}."
            )
        columns |= {
            each.key: np.asarray(array) for each, array in zip(of_role, arrays, strict=True)
        }
    return columns


def _decoded(batch: pa.RecordBatch, target: Placeholder, location: RowLocation) -> np.ndarray:
    """Return the batch's one column as an array of the placeholder's type.

    Lists become further dimensions, so they must have the same shape in every row. `batch` holds
    all the rows of a shard, and `location` lets an error name that shard and the row.
    """
    [column] = batch.schema.names
    try:
        fields = fields_of(batch.schema, {column: target.dtype}, {})
        decoded = decode(batch, fields, location)
    except InputError as error:  # Its own remedy is an option of the input_fn factories.
        raise InputError(
            f"{error.problem} The placeholder {target.name!r} takes {target.dtype}.",
            "Fill or convert the column first, as with transform_shard.",
        ) from None
    if len(fields) == 1 and not fields[0].path:
        [values] = decoded
        if isinstance(values, np.ndarray):
            return values
        rows = values.to_pylist()
        if not fields[0].dims or len({np.shape(np.array(row, object)) for row in rows}) == 1:
            return np.array(rows, object if target.dtype == "string" else target.dtype)
    raise InputError(
        f"column {column!r} of {location.name} holds dicts, or lists of varying length. The "
        f"placeholder {target.name!r} needs one shape in all rows.",
        "Pad the lists, or give each key of the dicts its own column.",
        path=location.path,
    )


def _reshaped(values: np.ndarray, target: Placeholder, name: str) -> np.ndarray:
    """Return the values in the placeholder's shape, by adding or dropping dimensions of 1.

    Values of the shape `[rows]` fit a placeholder of `[None, 1]`, and `[rows, 1, 3]` fits
    `[None, 3]`. No other change of shape is safe, so `[rows, 6]` for `[None, 2, 3]` raises. That
    error calls the shard `name`.
    """
    have, want = values.shape[1:], target.row_shape
    if want is None or (
        len(have) == len(want) and all(b in (a, None) for a, b in zip(have, want, strict=True))
    ):
        return values
    if [size for size in have if size != 1] == [size for size in want if size != 1]:
        return values.reshape([len(values), *(size or 0 for size in want)])
    raise InputError(
        f"column {target.column or target.key!r} of {name} has the shape {(None, *have)}, but the "
        f"placeholder {target.name!r} has {(None, *want)}.",
        "Change one of them.",
    )


def _to_arrow(values: np.ndarray) -> pa.Array:
    """Return a placeholder's decoded values as a column, for `spool` to write to Parquet.

    It has an entry for each row. Further dimensions become nested lists of fixed size.
    """
    array = pa.array(values.ravel())
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array
