"""Brings flat Arrow values to a tensor's type, and refuses any change that would spoil one.

`fields.py` asks here which dtype a column gets, and `decode.py` has the values converted. A value
that does not fit raises `BadValue` with its index, from which `decode.py` works out the row. Dates,
times and durations become int64 counts of a unit, which is the microsecond unless `dtypes` names
another.
"""

from __future__ import annotations

import datetime
import decimal
import numbers
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from inputfns.errors import InputError
from inputfns.sources.arrays import BYTES, TEXT, dtype_of
from inputfns.support.casts import BadValue, cast_numbers, first_failure, refuse

NANOSECONDS = {
    "W": 604_800 * 10**9,
    "D": 86_400 * 10**9,
    "h": 3_600 * 10**9,
    "m": 60 * 10**9,
    "s": 10**9,
    "ms": 10**6,
    "us": 10**3,
    "ns": 1,
}
_INT64 = np.dtype(np.int64)


def _is_time(kind: pa.DataType) -> bool:
    return pa.types.is_temporal(kind) and not pa.types.is_interval(kind)


def natural_dtype(kind: pa.DataType) -> np.dtype | None:
    """Return the dtype that values of this type get by default, or None if they have none."""
    types = pa.types
    if types.is_boolean(kind) or types.is_integer(kind) or types.is_floating(kind):
        return np.dtype(kind.to_pandas_dtype())
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return TEXT
    binary = types.is_binary, types.is_large_binary, types.is_binary_view
    if types.is_fixed_size_binary(kind) or any(check(kind) for check in binary):
        return BYTES
    if types.is_decimal(kind):
        return np.dtype(np.float64)
    return _INT64 if _is_time(kind) else None


def target(name: str, asked: Any, kind: pa.DataType, own: np.dtype | None) -> tuple[np.dtype, str]:
    """Return the dtype and time unit that an entry of `dtypes` asks for.

    `kind` is the column's Arrow type, and `own` the dtype that it gets by default. For a column of
    timestamps, "datetime64" with the unit D gives int64 and "D". Where no unit is asked for, it is
    "us". Bytes that are asked for as a string stay bytes.
    """
    dtype = dtype_of(name, asked)
    if dtype.kind in "Mm":
        unit, count = np.datetime_data(dtype)
        if not (_is_time(kind) or own is None) or count != 1 or unit not in NANOSECONDS:
            raise InputError(
                f"dtypes asks for {dtype} for column {name!r}, which is {kind}. A unit, one of "
                f"{', '.join(NANOSECONDS)}, applies to dates, times and durations only."
            )
        return _INT64, unit
    if own is not None and own.kind in "cV" and own != dtype and dtype.kind != "c":
        raise InputError(f"column {name!r} is {own}, and cannot be cast.", "Use astype first.")
    return BYTES if own is BYTES and dtype is TEXT else dtype, "us"


def fill_value(name: str, fill: Any, dtype: np.dtype, unit: str, kind: pa.DataType) -> Any:
    """Return a fill or a padding as a value of `dtype`, or raise if that cannot hold it.

    Text is returned as bytes. If the Arrow type `kind` is a time, the fill may be one too:
    "1970-01-03" for a column of dates with the unit "D" gives 2.
    """
    try:
        if dtype.kind in "SU":
            if isinstance(fill, (str, bytes)):
                return fill.encode() if isinstance(fill, str) else fill
        elif isinstance(fill, decimal.Decimal):
            return convert(pa.array([fill]), dtype, unit)[0]
        elif isinstance(fill, (numbers.Real, np.bool_)) and not isinstance(fill, np.timedelta64):
            return cast_numbers(np.array([fill]), dtype)[0]
        elif _is_time(kind) and (time := _as_time(fill, kind)) is not pd.NaT:
            # Arrow misreads a pandas 2 Timedelta whose unit is not nanoseconds.
            exact = [time] if pa.types.is_time(kind) else np.array([time.to_numpy()])
            return convert(pa.array(exact), dtype, unit)[0]
    except (BadValue, ValueError, TypeError, OverflowError):
        pass
    remedy = "Give a fill of that type"
    if dtype.kind in "iub" and isinstance(fill, numbers.Number):
        remedy += f", or change the type with dtypes={{{name!r}: 'float64'}}"
    raise InputError(
        f"column {name!r} is {dtype_name(dtype)}, and cannot hold {fill!r}.", f"{remedy}."
    )


def _as_time(value: Any, kind: pa.DataType) -> Any:
    """Parse a fill as a time of day, a duration or a timestamp, as the Arrow type needs."""
    if pa.types.is_time(kind):
        return value if isinstance(value, datetime.time) else datetime.time.fromisoformat(value)
    return pd.Timedelta(value) if pa.types.is_duration(kind) else pd.Timestamp(value)


def dtype_name(dtype: np.dtype) -> str:
    """Return TensorFlow's name for a dtype. Text and bytes are both "string"."""
    return "string" if dtype.kind in "SUO" else dtype.name


def convert(values: pa.Array, dtype: np.dtype, unit: str) -> Any:
    """Return the values as a flat NumPy array of `dtype` or, for strings, as large_binary.

    They must hold no nulls. Times are counted in `unit`. Text and decimals that are to be numbers
    are first parsed as the widest type of the right kind, such as int64 for int8, and then narrowed
    like any other numbers. Raises `BadValue` for a value that does not fit.
    """
    kind = values.type
    if pa.types.is_null(kind):
        return pa.array([], pa.large_binary()) if dtype.kind in "SU" else np.empty(0, dtype)
    is_string = (natural_dtype(kind) or _INT64).kind in "SU"
    if dtype.kind in "SU":
        return (values if is_string else _cast(values, pa.large_utf8())).cast(pa.large_binary())
    if _is_time(kind):
        return cast_numbers(_count_time(values, unit), dtype)
    if is_string or pa.types.is_decimal(kind):
        wide = {"i": pa.int64(), "u": pa.uint64(), "b": pa.bool_()}.get(dtype.kind, pa.float64())
        if is_string or wide == pa.float64():  # by way of text, a decimal rounds correctly
            values = _cast(values, pa.large_utf8())
        values = _cast(values, wide)
    return cast_numbers(values.to_numpy(zero_copy_only=False), dtype)


def _cast(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Return Arrow's cast of the values, or raise `BadValue` for the first that it fails on."""
    try:
        return values.cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        if not len(values):
            return pa.array([], kind)
    index = first_failure(lambda part: part.cast(kind), values, (pa.ArrowException,))
    raise BadValue(index, values[index].as_py())


def _count_time(values: pa.Array, unit: str) -> np.ndarray:
    """Return dates, times or durations as int64 counts of `unit`.

    A coarser unit rounds down: 1,500 ms are 1 s, and -1,500 ms are -2 s. A finer unit raises
    `BadValue` where the count would overflow.
    """
    kind = values.type
    stored_unit = (
        "D" if pa.types.is_date32(kind) else "ms" if pa.types.is_date64(kind) else kind.unit
    )
    counts = values.view(pa.int32() if kind.bit_width == 32 else pa.int64()).to_numpy()
    counts = counts.astype(np.int64, copy=False)
    if NANOSECONDS[stored_unit] <= NANOSECONDS[unit]:
        return (
            counts
            if stored_unit == unit
            else counts // (NANOSECONDS[unit] // NANOSECONDS[stored_unit])
        )
    factor = NANOSECONDS[stored_unit] // NANOSECONDS[unit]
    most = np.iinfo(np.int64).max // factor
    refuse((counts > most) | (counts < -most), counts, f" {stored_unit}")
    return counts * factor
