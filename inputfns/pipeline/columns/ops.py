"""Decoded columns, and the few things that are done to them: gather, join, measure.

A column is a NumPy array when every row has one shape and holds numbers. Otherwise it is an Arrow
array without nulls: numbers or large_binary, inside large or fixed-size lists. Text that is
in no list may also be *coded*: a dictionary array of int32 codes into large_binary. Only between
the steps of a chain may a column hold nulls, as `nullable.py` describes.

Lists are taken apart into flat values and *levels*, one for each depth of nesting. The rows `[7,
8]` and `[9]` are the values `[7, 8, 9]` under one level with the offsets `[0, 2, 3]`.

These functions run on the threads of a pass. Several read Arrow's buffers directly, because Arrow's
own calls release the GIL, and getting it back takes longer than the work.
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
"""One depth of nesting: offsets or, for lists of one size, their number and that size."""

CODE = np.dtype(np.int32)

_SHORT_COPY = 256 << 10  # A copy of up to so many bytes keeps the GIL.
_UNCHECKED: Final = "wrap"  # the fastest mode of `take`; "raise" would buffer


def group_indices(kinds: Sequence[Hashable], least: int) -> list[list[int]]:
    """Return the indices of each kind that occurs at least `least` times. None is left out.

    The kinds a, b, None, a give `[[0, 3], [1]]` if `least` is 1, and `[[0, 3]]` if it is 2.
    """
    by_kind: dict[Hashable, list[int]] = {}
    for index, kind in enumerate(kinds):
        by_kind.setdefault(kind, []).append(index)
    return [
        indices for kind, indices in by_kind.items() if kind is not None and len(indices) >= least
    ]


def _alike(columns: Columns) -> list[list[int]]:
    """Return the indices of the NumPy columns of each dtype and shape."""
    kinds = [(c.dtype, c.shape[1:]) if isinstance(c, np.ndarray) else None for c in columns]
    return group_indices(kinds, 1)


def empty_like(columns: Columns, rows: int) -> Columns:
    """Return an uninitialized array of so many rows for each NumPy column, and None for others.

    Those of one dtype and shape lie back to back in memory, so `stacked` need not copy them.
    """
    result: Columns = [None] * len(columns)
    for indices in _alike(columns):
        first = columns[indices[0]]
        stack = aligned_empty((len(indices), rows, *first.shape[1:]), first.dtype)
        for index, column in zip(indices, stack, strict=True):
            result[index] = column
    return result


def _as_one(arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return one view `[array, ...]` of arrays that lie back to back in memory, or else None.

    The arrays must have one dtype and shape.
    """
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
    """Return lists of numbers as a binary array over the same values, one cell for each list."""
    values = lists.values
    offsets = (offsets_of(lists) + values.offset) * values.type.byte_width
    return binary(offsets, values.buffers()[1] or b"")


def _as_lists(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    """Undo `_as_bytes`, for numbers of the type `kind`."""
    ends = offsets_of(cells) // kind.byte_width
    return wrap(pa.Array.from_buffers(kind, ends[-1], [None, cells.buffers()[2]]), [ends])


def between(columns: Columns, start: int, stop: int) -> Columns:
    return [column[start:stop] for column in columns]


def join(parts: Sequence[Columns]) -> Columns:
    """Return the columns that hold the rows of all the parts, one part after another.

    A single part is returned as it is. Otherwise NumPy columns of one dtype and shape are written
    into one array, with one copy for each part in which they lie back to back already.
    """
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
    """Concatenate text or lists.

    Coded text stays coded if each dictionary is a prefix of the longest, since a code then means
    the same in every part. Otherwise the text is spelled out.
    """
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
    """Return flat values nested in lists. The outermost level comes first.

    The values 1 to 6 with the levels `[0, 1, 3]` and `(3, 2)` are three pairs, in two rows: `[[1,
    2]]` and `[[3, 4], [5, 6]]`.
    """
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
    """Undo `wrap`: return the flat values, and the levels, whose offsets begin at 0."""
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
    """Return an Arrow array of numbers without nulls as NumPy's, mostly over the same memory.

    Unlike `to_numpy`, this keeps the GIL.
    """
    if not len(array) or array.type == pa.bool_():
        return array.to_numpy(zero_copy_only=False)
    dtype = np.dtype(array.type.to_pandas_dtype())
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def is_coded(column: Column) -> bool:
    return isinstance(column, pa.DictionaryArray)


def coded(codes: np.ndarray, texts: pa.Array) -> pa.Array:
    """Return a coded column over this memory. `codes` must be int32 indices into `texts`."""
    buffers = [None, pa.py_buffer(codes)]
    kind = pa.dictionary(pa.int32(), texts.type)
    return pa.DictionaryArray.from_buffers(kind, len(codes), buffers, texts)


def codes_of(column: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Undo `coded`."""
    memory = column.buffers()[1] or b""
    return np.frombuffer(memory, CODE, len(column), column.offset * 4), column.dictionary


def take_codes(table: np.ndarray, codes: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Return `table[codes]`, in `out` if that is given. The codes are not checked."""
    out = aligned_empty(codes.shape, table.dtype) if out is None else out
    return table.take(codes, 0, out, _UNCHECKED)


def without_unused_texts(column: pa.Array) -> pa.Array:
    """Return a coded column whose dictionary has only the texts that its rows hold.

    The codes 2, 0, 2 into "a", "b", "c" become 1, 0, 1 into "a", "c".
    """
    codes, texts = codes_of(column)
    is_used = np.zeros(len(texts), bool)
    is_used[codes] = True
    used_codes, new_codes = np.flatnonzero(is_used), np.empty(len(texts), CODE)
    new_codes[used_codes] = np.arange(len(used_codes))
    return coded(take_codes(new_codes, codes), texts.take(used_codes))


def plain(column: Column) -> Column:
    """Return the column with any codes replaced by their text."""
    if isinstance(column, pa.DictionaryArray):
        return column.dictionary.take(column.indices)
    return column


def row_sizes(column: pa.Array, rows: np.ndarray | None = None) -> np.ndarray:
    """Return the bytes of each of these rows of text or lists, or of each row if none are named.

    Every text and every ragged list counts 8 bytes for its offset, and a code counts as its text.
    So the row `["ab", "c"]` takes 8 + 2 * 8 + 3 = 27 bytes.
    """
    if is_coded(column):
        codes, texts = codes_of(column)
        return row_sizes(texts, codes if rows is None else codes[rows])
    if rows is None and pa.types.is_large_binary(column.type):
        return np.diff(offsets_of(column)) + 8
    if rows is None and (numbers := _numbers_in(column)) is not None:
        return np.diff(offsets_of(column)) * numbers.byte_width + 8
    # Go down one level at a time. Each row owns that level's items from `starts` up to `stops`.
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
    """Return the bytes of text and lists in each row. NumPy columns are not counted."""
    sizes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        if not isinstance(column, np.ndarray):
            sizes += row_sizes(column)
    return sizes


def split_by_size(sizes: np.ndarray, most_bytes: int) -> list[tuple[int, int, int]]:
    """Cut rows of these sizes into stretches, and return the start, stop and bytes of each.

    A stretch takes at most `most_bytes`, unless it is a single row. With a limit of 10, the sizes
    4, 5, 20, 3 give (0, 2, 9), (2, 3, 20) and (3, 4, 3).
    """
    ends, stretches, start, bytes_before = np.cumsum(sizes), [], 0, 0
    while start < len(ends):
        stop = max(int(np.searchsorted(ends, bytes_before + most_bytes, side="right")), start + 1)
        stretches.append((start, stop, int(ends[stop - 1]) - bytes_before))
        start, bytes_before = stop, int(ends[stop - 1])
    return stretches


def size_of(column: Column) -> int:
    """Return the bytes that a column takes, counted alike on every version of Arrow.

    Of coded text only the codes count, and not the dictionary.
    """
    if isinstance(column, np.ndarray):
        return column.nbytes
    values, levels = unwrap(column)
    size = sum(level.nbytes for level in levels if isinstance(level, np.ndarray))
    if pa.types.is_large_binary(values.type):
        offsets = offsets_of(values)
        return size + offsets.nbytes + int(offsets[-1] - offsets[0])
    return size + len(values) * max(values.type.bit_width // 8, 1)
