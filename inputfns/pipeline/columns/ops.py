"""Decoded columns, and the few things that are done to them: gather, join, measure.

A column is a NumPy array when every row has one shape and holds numbers. Otherwise it is an Arrow
array without nulls: numbers or large_binary, inside large or fixed-size lists. Text that is
in no list may also be *coded*: a dictionary array of int32 codes into large_binary.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Final, TypeAlias

import numpy as np
import pyarrow as pa

from inputfns.sources.arrays import aligned_empty

Column: TypeAlias = "np.ndarray | pa.Array"
Columns: TypeAlias = "list[Any]"
Level: TypeAlias = "np.ndarray | tuple[int, int]"
"""One depth of nesting: offsets, or a fixed (length, size)."""

CODE = np.dtype(np.int32)

_SHORT_COPY = 256 << 10
_UNCHECKED: Final = "wrap"  # the fastest mode of `take`; "raise" would buffer


def group_indices(kinds: Sequence[Hashable], least: int) -> list[list[int]]:
    """Return the indices of each kind that occurs at least so often. None is no kind."""
    places: dict[Hashable, list[int]] = {}
    for index, kind in enumerate(kinds):
        places.setdefault(kind, []).append(index)
    return [each for kind, each in places.items() if kind is not None and len(each) >= least]


def _alike(columns: Columns) -> list[list[int]]:
    """Return the indices of the NumPy columns of each dtype and shape."""
    kinds = [(c.dtype, c.shape[1:]) if isinstance(c, np.ndarray) else None for c in columns]
    return group_indices(kinds, 1)


def empty_like(columns: Columns, rows: int) -> Columns:
    """Return so many empty rows for each NumPy column. Those of one kind lie back to back."""
    result: Columns = [None] * len(columns)
    for indices in _alike(columns):
        first = columns[indices[0]]
        stack = aligned_empty((len(indices), rows, *first.shape[1:]), first.dtype)
        for index, column in zip(indices, stack, strict=True):
            result[index] = column
    return result


def _as_one(arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return a view of arrays of one dtype and shape as one, if they lie back to back."""
    first = arrays[0]
    if first.base is None or not first.size or first.dtype.kind not in "biuf":
        return None
    if not all(each.base is first.base and each.flags.c_contiguous for each in arrays):
        return None
    addresses = [pa.py_buffer(each).address for each in arrays]  # NumPy takes longer to tell.
    if addresses != list(range(addresses[0], addresses[-1] + 1, first.nbytes)):
        return None
    shape, strides = (len(arrays), *first.shape), (first.nbytes, *first.strides)
    return np.lib.stride_tricks.as_strided(first, shape, strides)


def stacked(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return arrays of one dtype and shape as one. If they lie back to back, nothing is copied."""
    if (stack := _as_one(arrays)) is not None:
        return stack
    stack = aligned_empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
    for target, array in zip(stack, arrays, strict=True):
        copy_into(target, array)
    return stack


def byte_view(array: np.ndarray) -> memoryview:
    """Return an array's memory as flat bytes. One that is not contiguous is copied."""
    return array.ravel().view(np.uint8).data


def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    """Copy an array. A short copy keeps the GIL, since getting it back would take longer."""
    if (
        0 < source.nbytes <= _SHORT_COPY
        and source.flags.c_contiguous
        and source.dtype == target.dtype
    ):
        byte_view(target)[:] = byte_view(source)
    else:
        target[...] = source


def gather(columns: Columns, rows: np.ndarray) -> Columns:
    """Return a copy of these rows, which must all exist."""
    return [
        column.take(rows) if out is None else column.take(rows, 0, out, _UNCHECKED)
        for column, out in zip(columns, empty_like(columns, len(rows)), strict=True)
    ]


def gatherer(column: pa.Array) -> Callable[[np.ndarray], Column]:
    """Return a function that gathers rows of this column, for use again and again.

    Arrow takes a list one number at a time, but the same memory seen as bytes in one move.
    """
    if (kind := _numbers_in(column)) is None:
        return column.take
    cells = _as_bytes(column)
    return lambda rows: _as_lists(cells.take(rows), kind)


def _numbers_in(column: Column) -> pa.DataType | None:
    """Return the type of the numbers in a column of lists of numbers, or else None."""
    if isinstance(column, np.ndarray) or not pa.types.is_large_list(column.type):
        return None
    kind = column.type.value_type
    return kind if pa.types.is_integer(kind) or pa.types.is_floating(kind) else None


def _as_bytes(lists: pa.Array) -> pa.Array:
    values = lists.values
    offsets = (offsets_of(lists) + values.offset) * values.type.byte_width
    return binary(offsets, values.buffers()[1] or b"")


def _as_lists(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    ends = offsets_of(cells) // kind.byte_width
    return wrap(pa.Array.from_buffers(kind, ends[-1], [None, cells.buffers()[2]]), [ends])


def between(columns: Columns, start: int, stop: int) -> Columns:
    return [column[start:stop] for column in columns]


def join(parts: Sequence[Columns]) -> Columns:
    """Put the rows of the parts one after another."""
    if len(parts) == 1:
        return parts[0]
    joined: Columns = [
        None if isinstance(columns[0], np.ndarray) else _join_varying(columns)
        for columns in zip(*parts, strict=True)
    ]
    ends = list(itertools.accumulate((len(part[0]) for part in parts), initial=0))
    for indices in _alike(parts[0]):
        first = parts[0][indices[0]]
        stack = aligned_empty((len(indices), ends[-1], *first.shape[1:]), first.dtype)
        for part, start, stop in zip(parts, ends, ends[1:], strict=False):
            arrays = [part[index] for index in indices]
            if (all_at_once := _as_one(arrays)) is not None:
                stack[:, start:stop] = all_at_once
                continue
            for column, array in zip(stack, arrays, strict=True):
                copy_into(column[start:stop], array)
        for index, column in zip(indices, stack, strict=True):
            joined[index] = column
    return joined


def _join_varying(parts: Sequence[pa.Array]) -> pa.Array:
    if all(map(is_coded, parts)):
        texts = max((part.dictionary for part in parts), key=len)
        if all(part.dictionary.equals(texts[: len(part.dictionary)]) for part in parts):
            return coded(np.concatenate([codes_of(part)[0] for part in parts]), texts)
    return pa.concat_arrays(list(map(plain, parts)))


def binary(offsets: np.ndarray, data: Any) -> pa.Array:
    """Return a large binary array over this memory."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def bytes_of(text: pa.Array) -> np.ndarray:
    """Return the bytes of all the values of a large binary array, without copying."""
    offsets = offsets_of(text)
    return np.frombuffer(text.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]


def offsets_of(array: pa.Array) -> np.ndarray:
    """Return the offsets of a large list or large binary array into its whole buffer of values."""
    if not len(array):
        return np.zeros(1, np.int64)
    return np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, array.offset * 8)


def wrap(values: pa.Array, levels: Sequence[Level]) -> pa.Array:
    """Nest flat values. The outermost level comes first."""
    for level in reversed(levels):
        if isinstance(level, tuple):
            kind = pa.list_(values.type, level[1])
            values = pa.Array.from_buffers(kind, level[0], [None], children=[values])
        else:
            buffers = [None, pa.py_buffer(np.ascontiguousarray(level, np.int64))]
            kind = pa.large_list(values.type)
            values = pa.Array.from_buffers(kind, len(level) - 1, buffers, children=[values])
    return values


def unwrap(array: pa.Array) -> tuple[pa.Array, list[Level]]:
    """Undo `wrap`."""
    levels: list[Level] = []
    while pa.types.is_nested(array.type):
        if pa.types.is_fixed_size_list(array.type):
            levels.append((len(array), array.type.list_size))
            array = array.flatten()
        else:  # Unlike flatten, this keeps the GIL, which takes long to get back.
            offsets = offsets_of(array)
            levels.append(offsets - offsets[0] if offsets[0] else offsets)
            array = array.values[offsets[0] : offsets[-1]]
    return array, levels


def flat_arrays(column: pa.Array) -> list[np.ndarray]:
    """Return the offsets of each ragged level, outermost first, and then the values.

    Text counts as one more level, of bytes. Offsets may begin anywhere.
    """
    values, levels = unwrap(column)
    offsets = [level for level in levels if isinstance(level, np.ndarray)]
    if pa.types.is_large_binary(values.type):
        return [*offsets, offsets_of(values), bytes_of(values)]
    return [*offsets, numbers_of(values)]


def numbers_of(array: pa.Array) -> np.ndarray:
    """Return numbers without nulls. Unlike to_numpy, this keeps the GIL."""
    if not len(array) or array.type == pa.bool_():
        return array.to_numpy(zero_copy_only=False)
    dtype = np.dtype(array.type.to_pandas_dtype())
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def is_coded(column: Column) -> bool:
    return isinstance(column, pa.DictionaryArray)


def coded(codes: np.ndarray, texts: pa.Array) -> pa.Array:
    buffers = [None, pa.py_buffer(codes)]
    kind = pa.dictionary(pa.int32(), texts.type)
    return pa.DictionaryArray.from_buffers(kind, len(codes), buffers, texts)


def codes_of(column: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Undo `coded`."""
    memory = column.buffers()[1] or b""
    return np.frombuffer(memory, CODE, len(column), column.offset * 4), column.dictionary


def take_codes(table: np.ndarray, codes: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Return `table[codes]`."""
    out = aligned_empty(codes.shape, table.dtype) if out is None else out
    return table.take(codes, 0, out, _UNCHECKED)


def without_unused_texts(column: pa.Array) -> pa.Array:
    """Return a coded column whose dictionary has only the texts that its rows hold."""
    codes, texts = codes_of(column)
    is_used = np.zeros(len(texts), bool)
    is_used[codes] = True
    used, new_codes = np.flatnonzero(is_used), np.empty(len(texts), CODE)
    new_codes[used] = np.arange(len(used))
    return coded(take_codes(new_codes, codes), texts.take(used))


def plain(column: Column) -> Column:
    """Return the column with any codes replaced by their text."""
    if isinstance(column, pa.DictionaryArray):
        return column.dictionary.take(column.indices)
    return column


def row_sizes(column: pa.Array, rows: np.ndarray | None = None) -> np.ndarray:
    """Return the bytes of text and lists in these rows, or in all. Codes count as their text."""
    if is_coded(column):
        codes, texts = codes_of(column)
        return row_sizes(texts, codes if rows is None else codes[rows])
    if rows is None and pa.types.is_large_binary(column.type):
        return np.diff(offsets_of(column)) + 8
    if rows is None and (numbers := _numbers_in(column)) is not None:
        return np.diff(offsets_of(column)) * numbers.byte_width + 8
    starts = np.arange(len(column)) if rows is None else rows.astype(np.int64, copy=False)
    stops, sizes = starts + 1, np.zeros(len(starts), np.int64)
    while not pa.types.is_primitive(kind := column.type):
        if pa.types.is_fixed_size_list(kind):
            starts, stops = ((each + column.offset) * kind.list_size for each in (starts, stops))
        else:
            sizes += 8 * (stops - starts)
            starts, stops = (offsets_of(column)[each] for each in (starts, stops))
            if pa.types.is_large_binary(kind):
                return sizes + stops - starts
        column = column.values
    return sizes + (stops - starts) * max(kind.bit_width // 8, 1)


def total_row_sizes(columns: Columns) -> np.ndarray:
    sizes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        if not isinstance(column, np.ndarray):
            sizes += row_sizes(column)
    return sizes


def split_by_size(sizes: np.ndarray, most_bytes: int) -> list[tuple[int, int, int]]:
    """Cut rows of these sizes into runs of `most_bytes`, or one row. Returns start, stop, size."""
    ends, found, start, before = np.cumsum(sizes), [], 0, 0
    while start < len(ends):
        stop = max(int(np.searchsorted(ends, before + most_bytes, side="right")), start + 1)
        found.append((start, stop, int(ends[stop - 1]) - before))
        start, before = stop, int(ends[stop - 1])
    return found


def size_of(column: Column) -> int:
    """Return the bytes that a column takes, counted alike on every version of Arrow."""
    if isinstance(column, np.ndarray):
        return column.nbytes
    values, levels = unwrap(column)
    size = sum(level.nbytes for level in levels if isinstance(level, np.ndarray))
    if pa.types.is_large_binary(values.type):
        offsets = offsets_of(values)
        return size + offsets.nbytes + int(offsets[-1] - offsets[0])
    return size + len(values) * max(values.type.bit_width // 8, 1)
