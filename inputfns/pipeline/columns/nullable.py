"""Columns that still hold nulls, as they may between the steps of a chain.

A later step may have a use for a null: `encode` gives it an id, and a function gets null text as
None. Such a column is an Arrow array, even if it holds numbers. Its nulls are among its innermost
values, or are whole lists. A feed's decoded rows, in the store and in the shuffle windows, hold
no nulls. So there a column travels filled with blanks (0 or empty text), beside masks that tell
where the nulls were.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.decode import NullError, decode, null_error, rows_with_null
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.ops import Column, Columns
from inputfns.sources.arrays import TEXT, to_arrow
from inputfns.sources.base import RowLocation


class Masked:
    """The fields to decode so that nulls can travel as blanks, and be put back afterwards.

    `fields` has the given fields, and then the masks of those that are `nullable` and have no fill.
    With "age" and the lists "tags" both nullable, it is: age, tags, the mask of age's values, the
    mask of tags' values, and the mask of tags' lists.
    """

    def __init__(self, fields: Sequence[FieldSpec], nullable: Container[str]) -> None:
        self.fields, self._count = list(fields), len(fields)
        self._masks: dict[int, range] = {}  # by a field's index, the indices of its masks
        for index, field in enumerate(fields):
            if field.name in nullable and field.fill is None and field.dtype.kind in "biufSU":
                self.fields[index], first = field.with_blank_fill(), len(self.fields)
                mask = FieldSpec(field.column, field.path, field.dims, np.dtype(bool), fill=False)
                self.fields.append(dataclasses.replace(mask, mask_of="values"))
                if field.dims[:1] == (None,):
                    self.fields.append(dataclasses.replace(mask, dims=(), mask_of="lists"))
                self._masks[index] = range(first, len(self.fields))

    def with_nulls(self, columns: Columns) -> Columns:
        """Return the columns of the given fields, with their nulls put back.

        `columns` has one for each of `fields`: first the `_count` given ones, and then the masks.
        """
        restored = columns[: self._count]
        for index, masks in self._masks.items():
            restored[index] = _with_nulls(columns[index], *(columns[at] for at in masks))
        return restored


def _with_nulls(column: Column, values: Column, lists: np.ndarray | None = None) -> Column:
    """Return the column with a null wherever the mask of `values` or that of `lists` is True."""
    is_null = values if isinstance(values, np.ndarray) else ops.numbers_of(ops.unwrap(values)[0])
    if is_null.any():
        flat, levels = ops.unwrap(as_arrow(column))
        # Taking by a null index gives a null.
        column = ops.wrap(flat.take(pa.array(np.arange(len(flat)), mask=is_null.ravel())), levels)
    if lists is not None and lists.any():
        column = column.take(pa.array(np.arange(len(lists)), mask=lists))
    return column


def decode_with_nulls(
    batch: pa.RecordBatch, fields: Sequence[FieldSpec], location: RowLocation
) -> Columns:
    """As `decode` with `keep_codes`, but a null that has no fill stays.

    A null list inside another list cannot be kept, and still raises.
    """
    try:
        return decode(batch, fields, location, keep_codes=True)
    except NullError:
        masked = Masked(fields, {field.name for field in fields})
        return masked.with_nulls(decode(batch, masked.fields, location, keep_codes=True))


def as_arrow(column: Column) -> pa.Array:
    """Return any column as an Arrow array, with coded text spelled out."""
    return to_arrow("", column, False) if isinstance(column, np.ndarray) else ops.plain(column)


def as_batch(columns: Columns, fields: Sequence[FieldSpec]) -> pa.RecordBatch:
    """Return a batch with a column for each field, which `field.alone()` decodes."""
    arrays = [
        array.view(pa.large_utf8()) if field.dtype == TEXT and not field.dims else array
        for array, field in zip(map(as_arrow, columns), fields, strict=True)
    ]
    return pa.RecordBatch.from_arrays(arrays, [field.name for field in fields])


def has_nulls(column: Column) -> bool:
    if isinstance(column, np.ndarray):
        return False
    return bool(column.null_count or ops.unwrap(column)[0].null_count)


def null_rows(column: Column, field: FieldSpec) -> np.ndarray:
    """Return a mask of the rows that hold a null at any depth."""
    if not has_nulls(column):
        return np.zeros(len(column), bool)
    return rows_with_null(as_batch([column], [field]), [field.alone()])


def without_nulls(column: Column, field: FieldSpec, location: RowLocation | None) -> Column:
    """Return the column, as a NumPy array if the field `is_array`, or raise if it has a null."""
    if has_nulls(column):
        row = int(np.argmax(null_rows(column, field)))
        raise null_error(field, location, row)
    if field.is_array and not isinstance(column, np.ndarray):
        return ops.numbers_of(ops.unwrap(column)[0]).reshape(len(column), *field.shape)
    return column


def concatenated(parts: Sequence[Columns]) -> Columns:
    """As `ops.join`, for columns of which some parts may have nulls.

    A column of numbers is an Arrow array only in the parts where it has nulls. Its other parts are
    then converted to match.
    """
    is_mixed = [
        len({isinstance(each, np.ndarray) for each in column_parts}) > 1
        for column_parts in zip(*parts, strict=True)
    ]
    if any(is_mixed):
        parts = [
            [as_arrow(each) if mixed else each for each, mixed in zip(part, is_mixed, strict=True)]
            for part in parts
        ]
    return ops.join(parts)


def flat_parts(column: Column) -> list[np.ndarray]:
    """Return arrays that are equal for any two columns of equal rows, however those are held.

    They are the positions of null rows and null values, the offsets of the lists, the lengths of
    any texts, and the values. Checksums are taken of these, so that they do not depend on whether a
    column is coded, is a slice, or is a NumPy array.
    """
    array = as_arrow(column)
    values, levels = ops.unwrap(array)
    nulls = [np.flatnonzero(ops.numbers_of(pc.is_null(each))) for each in (array, values)]
    offsets = [level for level in levels if isinstance(level, np.ndarray)]
    values = values.drop_null() if values.null_count else values
    if pa.types.is_large_binary(values.type):
        return [*nulls, *offsets, np.diff(ops.offsets_of(values)), ops.bytes_of(values)]
    return [*nulls, *offsets, column if isinstance(column, np.ndarray) else ops.numbers_of(values)]
