"""Turns NumPy arrays, pandas columns and lists into Arrow arrays, copying only where it must.

Every source of Python data but `reader` converts through `to_arrow`, so they agree on types. The
axes after the first become fixed-size lists: an array of the shape (n, 3) is n lists of 3 values. A
*cell* is one row's value in a column. `from_cells` converts the cells that generators and indexed
objects give one at a time.

Throughout, `name` is the column's, and `nan_is_null` makes NaN among numbers a null.

Two helpers that other layers share also live here: `aligned_empty`, and `dtype_of`, which reads the
option `dtypes`.
"""

from __future__ import annotations

import contextlib
import math
import uuid
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import DTypeLike

from inputfns.errors import InputError
from inputfns.sources.base import RowLocation
from inputfns.sources.schemas import MAX_NESTING, takeable

NUMPY_DTYPE = b"inputfns.dtype"
"""Field metadata: the fixed-size binary values are this NumPy dtype, which Arrow lacks."""

_Cells = Sequence[object] | np.ndarray

TEXT, BYTES = np.dtype("U"), np.dtype("S")

_NOT_IN_ARROW = ("complex64", "complex128", "bfloat16")
_ARROW_UNITS = [(unit, 1) for unit in ("s", "ms", "us", "ns")]
_DTYPE_ALIASES = {"string": "U", "text": "U", "binary": "S"} | {
    unit: f"M8[{unit}]" for unit in ("D", "s", "ms", "us", "ns")
}


def is_numeric(values: object) -> TypeGuard[np.ndarray]:
    """Tell whether this is a NumPy array whose bytes can go into a tensor as they are."""
    if not isinstance(values, np.ndarray) or np.ma.isMaskedArray(values):
        return False
    return values.dtype.kind in "biuf" or values.dtype.name in _NOT_IN_ARROW


def named_keys(keys: Iterable[Hashable]) -> dict[str, Hashable]:
    """Return a dict's keys by column name, sorted where they can be, as TensorFlow 1 gave them.

    A model that stacks `features.values()` depends on that order.
    """
    keys = list(keys)
    with contextlib.suppress(TypeError):
        keys = sorted(keys)  # type: ignore[type-var]
    named: dict[str, Hashable] = {}
    for key in keys:
        if str(key) in named:
            raise InputError(f"the keys {named[str(key)]!r} and {key!r} read alike.", "Rename one.")
        named[str(key)] = key
    return named


def aligned_empty(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Return an array on a 64-byte boundary, which TensorFlow adopts without copying.

    Arrow's pool hands out pages that are already mapped, and takes a buffer back only when its
    last user, a tensor included, lets go.
    """
    count, dtype = math.prod(shape), np.dtype(dtype)
    raw = np.frombuffer(pa.allocate_buffer(count * dtype.itemsize), np.uint8)
    return raw.view(dtype).reshape(shape)


def to_arrow(name: str, values: object, nan_is_null: bool, stack: bool = True) -> pa.Array:
    """Return one column as a single Arrow array, or raise an InputError that names it.

    With `stack`, cells that are arrays of one shape become fixed-size lists. Without it they become
    lists of any length, for a column whose other rows may have other shapes.
    """
    try:
        array = _convert(values, nan_is_null, stack)
        return takeable(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)
    except (pa.ArrowException, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(
            f"column {name!r} cannot become a tensor: {error}.",
            "Give its cells one type, with pd.to_numeric or astype(str), or leave it out with "
            "columns=[...].",
        ) from error


def _convert(values: Any, nan_is_null: bool, stack: bool) -> pa.Array | pa.ChunkedArray:
    """Do the work of `to_arrow`, but raise the libraries' own errors. A dict becomes a struct."""
    if isinstance(values, (pa.Array, pa.ChunkedArray)):
        return values
    if isinstance(values, Mapping):
        children = [to_arrow(str(key), each, nan_is_null, stack) for key, each in values.items()]
        return pa.StructArray.from_arrays(children, [str(key) for key in values])
    if isinstance(values, (pd.Series, pd.Index)):
        if isinstance(values.dtype, pd.PeriodDtype):
            values = pd.Series(values.array.to_timestamp())
        if not isinstance(values.dtype, (np.dtype, pd.SparseDtype)):
            return pa.array(values, from_pandas=True)
        values = values.to_numpy()
    if isinstance(values, (list, tuple)):
        return _from_objects(values, nan_is_null, stack)
    # A matrix cannot be flattened, and a masked array must keep its mask.
    values = np.asarray(values) if isinstance(values, np.matrix) else np.asanyarray(values)
    if values.ndim == 0:
        raise ValueError("it is a single value, not one for each row")
    if values.dtype.name in _NOT_IN_ARROW:
        # The values travel as raw bytes. Only a field can hold the metadata that names their dtype,
        # so each is wrapped in a list of one.
        raw = pa.py_buffer(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
        binary = pa.Array.from_buffers(pa.binary(values.itemsize), values.size, [None, raw])
        field = pa.field("item", binary.type, metadata={NUMPY_DTYPE: values.dtype.name})
        flat = pa.FixedSizeListArray.from_arrays(binary, type=pa.list_(field, 1))
    else:
        flat = _from_vector(values.reshape(-1), nan_is_null, stack)
    # Put the axes back, innermost first. For the shape (n, 2, 3), the 6n values become 2n lists of
    # 3, and those become n lists of 2.
    for axis in range(values.ndim - 1, 0, -1):
        kind, length = pa.list_(flat.type, values.shape[axis]), math.prod(values.shape[:axis])
        flat = pa.Array.from_buffers(kind, length, [None], children=[flat])
    return flat


def _from_vector(values: np.ndarray, nan_is_null: bool, stack: bool) -> pa.Array:
    """Convert a one-dimensional array. Times in a unit that Arrow lacks become microseconds."""
    kind = values.dtype.kind
    if kind in "OT":
        return _from_objects(values.astype(object, copy=False), nan_is_null, stack)
    if kind in "SU":  # Arrow would cut each value at its first zero byte
        return pa.array(
            values.astype(object), pa.large_binary() if kind == "S" else pa.large_utf8()
        )
    if kind in "Mm" and np.datetime_data(values.dtype) not in _ARROW_UNITS:
        values = values.astype(f"{kind}8[us]")
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    return pa.array(values, from_pandas=nan_is_null)


def _from_objects(cells: _Cells, nan_is_null: bool, stack: bool) -> pa.Array:
    """Convert cells that are Python objects. The first that is not missing decides how.

    With `stack`, cells that are NumPy arrays of one shape become fixed-size lists.
    """
    first = next((cell for cell in cells if not _is_missing(cell)), None)
    _check_nesting(first, MAX_NESTING)
    if isinstance(first, np.ndarray) and first.ndim:
        return _from_array_cells(cells, first, nan_is_null, stack)
    if isinstance(first, uuid.UUID):  # Older releases of pyarrow do not infer this type.
        raw = [None if _is_missing(cell) else getattr(cell, "bytes", cell) for cell in cells]
        return pa.ExtensionArray.from_storage(pa.uuid(), pa.array(raw, pa.binary(16)))
    # Among text or bytes, NaN can only mean that the value is missing.
    array = pa.array(cells, from_pandas=nan_is_null or isinstance(first, (str, bytes)))
    if isinstance(array, pa.ChunkedArray):  # more than 2 GiB of text
        return array.cast(pa.large_utf8() if array.type == pa.utf8() else pa.large_binary())
    return array


def _check_nesting(cell: Any, levels_left: int) -> None:
    """Raise ValueError if a cell is nested deeper than `levels_left`.

    Arrow would follow it to any depth, and crash the process when the stack runs out.
    """
    objects = isinstance(cell, np.ndarray) and cell.dtype == object and cell.ndim
    if objects or isinstance(cell, (dict, list, tuple)):
        if not levels_left:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep, which is the limit")
        for each in cell.values() if isinstance(cell, dict) else cell:
            _check_nesting(each, levels_left - 1)


def _is_missing(cell: object) -> bool:
    return cell is None or cell is pd.NA or (isinstance(cell, float) and cell != cell)


def _from_array_cells(cells: _Cells, first: np.ndarray, nan_is_null: bool, stack: bool) -> pa.Array:
    """Convert cells that are NumPy arrays or missing. `first` is the first that is an array.

    Cells of one shape are stacked into fixed-size lists, if `stack` allows it. Cells that differ
    only in length, such as the shapes (2, 3) and (5, 3), become lists of varying length whose items
    have a fixed shape. Any others go through Python's lists, and may vary in every axis.
    """
    missing = np.fromiter(map(_is_missing, cells), bool, len(cells))
    arrays = [
        np.asarray(cell) for cell, is_missing in zip(cells, missing, strict=True) if not is_missing
    ]
    shapes = {array.shape for array in arrays}
    if stack and len(shapes) == 1:
        present = _convert(np.stack(arrays), nan_is_null, stack)
    elif len({shape[1:] for shape in shapes if shape[:1] != (0,)}) <= 1:
        filled = [array for array in arrays if len(array)] or [first]
        flat = to_arrow("item", np.concatenate(filled), nan_is_null, stack)
        offsets = np.cumsum([0, *map(len, arrays)])
        present = pa.LargeListArray.from_arrays(offsets, flat)
    else:
        present = pa.array([array.tolist() for array in arrays], from_pandas=nan_is_null)
    if missing.any():
        # Spread the converted cells over their rows. A masked index gives a null.
        return present.take(pa.array(np.cumsum(~missing) - 1, mask=missing))
    return present


def from_cells(
    name: str, cells: _Cells, sample: _Cells, location: RowLocation, varying: bool
) -> pa.Array:
    """Convert one column's values from some examples.

    `sample` holds the column's values in the source's first examples. If those are arrays or lists,
    every cell that is not None must have the shape of the first, unless the column is `varying`.
    `location` says which examples the cells are from, for errors.
    """
    first = next((cell for cell in sample if cell is not None), None)
    if isinstance(first, (np.ndarray, list, tuple)):
        return _from_arrays(name, cells, None if varying else _shape(first), location)
    return to_arrow(name, cells, False)


def differ_in_shape(cells: _Cells) -> bool:
    return len({_shape(cell) for cell in cells if cell is not None}) > 1


def _shape(cell: object) -> tuple[int, ...]:
    return cell.shape if isinstance(cell, np.ndarray) else np.array(cell, object).shape


def _from_arrays(
    name: str, cells: _Cells, shape: tuple[int, ...] | None, location: RowLocation
) -> pa.Array:
    """Convert cells that are arrays or lists. All must have `shape`, unless that is None.

    A cell may also be None. Numbers of the right shape are stacked in one call. Anything else is
    checked cell by cell, so that an error can name the example.
    """
    if shape is None:
        return to_arrow(name, [_nested(cell) for cell in cells], False, stack=False)
    try:
        stacked = np.array(cells)
    except ValueError:  # the shapes differ
        stacked = np.empty(0, object)
    if stacked.dtype.kind not in "OSU" and stacked.shape[1:] == shape:
        return to_arrow(name, stacked, False)
    for index, cell in enumerate(cells):
        if cell is not None and _shape(cell) != shape:
            remedy = "Give all one shape, as image.convert('RGB') and resize do."
            if len(_shape(cell)) == len(shape) or (0,) in (shape, _shape(cell)):
                remedy = (
                    f"Pass ragged={{{name!r}: 'padded'}} to pad each batch, or 'ragged' in its "
                    "place. pad_value=0 pads every array."
                )
            raise InputError(
                f"{name!r} has the shape {_shape(cell)} at {location.at(index)}, but the first had "
                f"{shape}.",
                remedy,
                path=location.path,
            )
    arrays = [None if cell is None else np.array(cell, object) for cell in cells]
    if all(box is None for box in arrays):
        return to_arrow(name, np.full((len(cells), *shape), None, object), False)
    return to_arrow(name, arrays, False)


def _nested(cell: object) -> object:
    """Return an array of several axes as nested lists of vectors, so that every axis may vary."""
    if isinstance(cell, np.ndarray) and cell.ndim != 1:
        return [_nested(row) for row in cell] if cell.ndim else cell[()]
    return cell


def dtype_of(column: str, asked: Any) -> np.dtype:
    """Return the NumPy dtype that an entry of `dtypes` asks for.

    `asked` is a NumPy, TensorFlow or Arrow type, its name, or a time unit such as "ms". Every type
    of text gives `TEXT`, and NumPy's bytes or the name "binary" give `BYTES`.
    """
    try:
        if isinstance(asked, pa.DataType):
            unit = "D" if pa.types.is_date32(asked) else getattr(asked, "unit", None)
            asked = unit or asked.to_pandas_dtype()
        asked = getattr(asked, "as_numpy_dtype", asked)
        if isinstance(asked, str):
            asked = _DTYPE_ALIASES.get(asked, asked)
        dtype = np.dtype(asked)
    except (TypeError, ValueError, NotImplementedError):
        dtype = np.dtype(np.void)
    if dtype.kind in "OUT":
        return TEXT
    if dtype.kind == "S":
        return BYTES
    if dtype.kind in "Mm":
        return np.dtype("M8[us]") if np.datetime_data(dtype)[0] == "generic" else dtype
    if dtype.name in _NOT_IN_ARROW or (dtype.kind in "biuf" and dtype.itemsize <= 8):
        return dtype.newbyteorder("=")
    raise InputError(
        f"dtypes gives {asked!r} for column {column!r}, which is no tensor type.",
        "Use a type such as 'float32', 'int64', 'bool', 'string' or 'datetime64[s]'.",
    )
