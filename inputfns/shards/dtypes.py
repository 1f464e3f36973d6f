"""Turns Arrow columns into pandas ones whose dtype does not depend on the shard's own values.

Left to itself, pandas makes whole numbers int64 in a shard without nulls, and float64 in a shard
with one. So the readers choose each column's dtype once, for all shards, and every task converts to
it with `series`. A value that the dtype cannot hold is an error that names its row.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from inputfns.errors import InputError
from inputfns.sources.arrays import TEXT
from inputfns.support.casts import check_cast, first_failure

Dtype: TypeAlias = np.dtype | pd.api.extensions.ExtensionDtype

# What Arrow, NumPy and pandas raise for a value that they cannot convert.
FAILURES = (pa.ArrowException, ValueError, TypeError, OverflowError)


def checked(dtype: object) -> dict[Hashable, Dtype]:
    """Return pandas' `dtype` argument as a dict of resolved types, by column.

    The key None stands for all other columns. It comes from a single type, or from the default of a
    `defaultdict`. So "int32" gives `{None: np.dtype("int32")}`.
    """
    if not isinstance(dtype, Mapping):
        return {} if dtype is None else {None: _resolved(dtype)}
    default = getattr(dtype, "default_factory", None)
    by_column = {**dtype, **({None: default()} if default else {})}
    return {key: _resolved(each) for key, each in by_column.items()}


def _resolved(dtype: object) -> Dtype:
    try:
        return pd.api.types.pandas_dtype(dtype)
    except TypeError as error:
        raise InputError(f"dtype cannot be {dtype!r}.", "Give a type such as 'int32'.") from error


def to_parse_as(dtype: Dtype) -> np.dtype:
    """Return the type that the text must be read as, on its way to this one.

    Numbers are read at full width, such as int64 for int8, and `series` narrows them.
    """
    if isinstance(dtype, pd.CategoricalDtype):
        return TEXT if dtype.categories is None else to_parse_as(dtype.categories.dtype)
    kind = {"i": "i8", "u": "u8", "f": "f8", "b": "?", "M": "M8[us]"}.get(dtype.kind)
    return TEXT if kind is None else np.dtype(kind)


def for_whole_column(kind: pa.DataType, has_nulls: bool) -> np.dtype | None:
    """Return the dtype that pandas would give the whole column, if a shard's could differ.

    With a null anywhere, integers become float64 and booleans become objects. A column of Arrow's
    null type is float64. For all other columns the result is None.
    """
    if pa.types.is_null(kind) or (has_nulls and pa.types.is_integer(kind)):
        return np.dtype("float64")
    return np.dtype(object) if has_nulls and pa.types.is_boolean(kind) else None


def series(
    array: pa.Array, dtype: Dtype | None, column: Hashable, where: Callable[[int], str]
) -> pd.Series:
    """Return the array as a Series of this dtype, or for None of the one that Arrow chooses.

    `where(row)` names a row, and `column` is the column's label, both for the error about a value
    that does not fit.
    """
    try:
        return _series(array, dtype)
    except FAILURES as error:
        row = first_failure(lambda part: _series(part, dtype), array, FAILURES)
        value = array[row].as_py()
        # The remedy suggests a type that can hold this value.
        wider = "Int64" if value is None else "string" if isinstance(value, str) else "float64"
        if isinstance(value, int):
            wider = "UInt64" if value >= 2**63 else "Int64"
        raise InputError(
            f"column {column!r} is {'missing' if value is None else repr(value)} at {where(row)}, "
            f"which {dtype} cannot hold.",
            f"Mend it, or read the column as a type that can, such as {wider!r}.",
        ) from error


def _series(array: pa.Array, dtype: Any) -> pd.Series:
    """Convert the array, or raise one of `FAILURES` if a value does not fit the dtype."""
    # A nullable dtype such as Int64 has a NumPy counterpart, whose casting rule it follows.
    numeric = getattr(dtype, "numpy_dtype", dtype)
    if isinstance(numeric, np.dtype) and numeric.kind in "biuf":
        if array.null_count and isinstance(dtype, np.dtype) and dtype.kind != "f":
            raise ValueError("a value is missing")
        check_cast(array, kind := pa.from_numpy_dtype(numeric))
        is_narrow = numeric.kind == "f" and numeric.itemsize < 8  # and so may round
        cast = array.cast(pa.float64() if is_narrow else kind, safe=not is_narrow)
        if isinstance(dtype, np.dtype):
            return pd.Series(cast.to_numpy(zero_copy_only=False), dtype=dtype, copy=True)
        return pd.Series(dtype.__from_arrow__(cast.cast(kind)))
    values = pa.table([array], ["values"]).to_pandas(integer_object_nulls=True)["values"]
    if values.dtype == object and array.null_count:
        values = values.where(values.notna(), np.nan)
    if dtype is None:
        return values
    if isinstance(dtype, np.dtype) and dtype.kind == "U":  # astype(str) would write "nan"
        return values.astype(object).where(values.isna(), values.astype(str))
    return values.astype(dtype)
