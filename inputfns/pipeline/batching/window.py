"""Decoded rows that are held together in memory, so that any of them can be gathered.

A window is filled by several threads at once, each of which writes other rows or other columns.
Once it is `finish`ed it never changes, and any thread may gather from it.

Fields of a fixed size lie in the tables that `columns/groups.py` describes, and text and lists each
in a `_VaryingColumn`. The size of those is known only once they are loaded, so a window may turn
out too large. It then sets `is_full`, and its lane loads the rows in smaller sections instead.
"""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Hashable, Sequence

import numpy as np
import pyarrow as pa

from inputfns.pipeline.batching.dictionaries import (
    PieceDictionary,
    SharedDictionaries,
    SharedDictionary,
)
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.groups import ColumnGroup, Unpacker
from inputfns.pipeline.columns.ops import Column, Columns
from inputfns.sources.arrays import aligned_empty

_LEAST_RECYCLED_BYTES = 1 << 20
_MOST_SPELLED_BYTES = 4 << 20
_MEASURED_ROWS = 1 << 17  # The sizes of all a window's rows at once could outweigh the rows.
_POSITION = np.dtype(np.int32)


class Sink:
    """Where a loader puts rows. They come in any order and on any thread.

    In each method, `at` is the sink's row at which the given rows begin.
    """

    is_full = False
    """Set to end the loading early."""

    def wants(self, group: ColumnGroup) -> bool:
        """Tell whether this column group need be loaded at all."""
        return True

    def tables(self, group: ColumnGroup, at: int, rows: int) -> Sequence[np.ndarray]:
        """Return the memory into which these rows of the group's tables go, if they are wanted."""
        return ()

    def put_varying(self, index: int, at: int, column: pa.Array) -> None:
        """Take some rows of the field of this index, which holds text or lists."""
        raise NotImplementedError

    def put_coded(
        self, index: int, at: int, codes: np.ndarray, dictionary: PieceDictionary
    ) -> None:
        """Take some rows of the field of this index, whose text comes as codes."""
        raise NotImplementedError


class RowSizes(Sink):
    """Measures the bytes that each row would take in a window, with codes counted as their text."""

    def __init__(self, fields: Sequence[FieldSpec], rows: int) -> None:
        self.sizes = np.full(rows, fixed_bytes(fields), np.int64)
        self._lock = threading.Lock()

    def wants(self, group: ColumnGroup) -> bool:
        return bool(group.varying)

    def put_varying(self, index: int, at: int, column: pa.Array) -> None:
        sizes = ops.row_sizes(column)
        with self._lock:
            self.sizes[at : at + len(sizes)] += sizes

    def put_coded(
        self, index: int, at: int, codes: np.ndarray, dictionary: PieceDictionary
    ) -> None:
        self.put_varying(index, at, ops.coded(codes, dictionary.texts()))


def fixed_bytes(fields: Sequence[FieldSpec]) -> int:
    """Return the part of a row's size in a window that is the same for all rows."""
    return sum(field.row_bytes if field.is_array else _POSITION.itemsize for field in fields)


class Recycler:
    """Lends memory, and takes it back when the last view of it is gone.

    Fresh pages are slow to touch, so each window takes over the memory of an earlier one.
    """

    def __init__(self) -> None:
        self._spare = collections.defaultdict[Hashable, list[np.ndarray]](list)

    def lend(self, purpose: Hashable, size: int) -> np.ndarray:
        """Return at least `size` bytes, either new or last used for the same `purpose`."""
        if size < _LEAST_RECYCLED_BYTES:
            return aligned_empty([size], np.uint8)
        spare = self._spare[purpose]
        try:
            # Spares that are too small are dropped.
            while len(memory := spare.pop()) < size:
                pass
        except IndexError:
            memory = aligned_empty([size + size // 64], np.uint8)  # The next may be a bit larger.
        # Every view of `lent` keeps it alive, so it is finalized only after the last of them.
        lent = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lent, spare.append, memory).atexit = False
        return lent


class WindowMaker:
    """What the windows of one pass share: their layout, the dictionaries and recycled memory."""

    def __init__(
        self,
        fields: Sequence[FieldSpec],
        groups: Sequence[ColumnGroup],
        dictionaries: SharedDictionaries,
    ) -> None:
        self.fields, self.groups, self.dictionaries = fields, groups, dictionaries
        self.unpacker, self.recycler = Unpacker(fields, groups), Recycler()


class Window(Sink):
    """The decoded rows of one window, in the order in which its slices list them.

    If they would exceed `most_bytes`, it sets `is_full` and is of no use. Otherwise it holds them
    all.
    """

    def __init__(self, maker: WindowMaker, rows: int, most_bytes: int) -> None:
        self.rows, self._unpacker, self._dictionaries = rows, maker.unpacker, maker.dictionaries
        self._bytes_left, self._lock = (
            most_bytes - rows * fixed_bytes(maker.fields),
            threading.Lock(),
        )
        self.is_full = self._bytes_left < 0
        if self.is_full:
            return
        # Each table begins on a cache line, so that a record spans as few lines as it can.
        padded_rows = -(-rows // 64) * 64
        size = padded_rows * sum(group.record_bytes for group in maker.groups)
        memory = maker.recycler.lend("tables", size)
        self._tables: dict[ColumnGroup, list[np.ndarray]] = {group: [] for group in maker.groups}
        for group, tables in self._tables.items():
            for table in group.tables:
                tables.append(memory[: rows * table.width].reshape(rows, table.width))
                memory = memory[padded_rows * table.width :]
        self._varying = {
            index: _VaryingColumn(field, rows, most_bytes, maker.recycler)
            for index, field in enumerate(maker.fields)
            if not field.is_array
        }

    def tables(self, group: ColumnGroup, at: int, rows: int) -> Sequence[np.ndarray]:
        return [table[at : at + rows] for table in self._tables[group]]

    def put_varying(self, index: int, at: int, column: pa.Array) -> None:
        size = ops.size_of(column)
        with self._lock:
            self._bytes_left -= size
            self.is_full = self._bytes_left < 0
        if not self.is_full:
            self._varying[index].put(at, column)

    def put_coded(
        self, index: int, at: int, codes: np.ndarray, dictionary: PieceDictionary
    ) -> None:
        if dictionary.translation is not None:
            self._varying[index].put_codes(at, codes, dictionary.translation)
            return
        # A few codes may stand for a great deal of text, so they are spelled out a part at a time.
        column = ops.coded(codes, dictionary.texts())
        for start, stop, _ in ops.split_by_size(ops.row_sizes(column), _MOST_SPELLED_BYTES):
            if not self.is_full:
                self.put_varying(index, at + start, ops.plain(column[start:stop]))

    def finish(self) -> None:
        """End the loading, so that rows can be taken. If it `is_full`, its memory is given back."""
        if self.is_full:
            self._tables, self._varying = {}, {}
        for index, column in self._varying.items():
            column.finish(self._dictionaries.by_field.get(index))
        self._all_tables = [table for tables in self._tables.values() for table in tables]
        self.largest_row = sum(column.largest_row for column in self._varying.values())
        """No row has more bytes of text and lists than this."""

    def column(self, index: int, dtype: np.dtype) -> np.ndarray:
        """Return a view of one field of single numbers."""
        group = next(group for group in self._tables if index in group.indices)
        table = group.tables[0]
        offset = table.offsets[table.members.index(group.indices.index(index))]
        return self._tables[group][0][:, offset : offset + dtype.itemsize].view(dtype)[:, 0]

    def take(self, rows: range | np.ndarray) -> Columns:
        """Return the columns of these rows. Their memory is not reused while they are held."""
        columns = self._unpacker.take(self._all_tables, rows)
        for index, column in self._varying.items():
            columns[index] = column.take(rows)
        return columns

    def varying_sizes(self, rows: range | np.ndarray) -> np.ndarray:
        """Return the bytes of text and lists in each of these rows."""
        sizes = np.zeros(len(rows), np.int64)
        for column in self._varying.values():
            sizes += ops.row_sizes(column.values, column.positions_of(rows))
        return sizes


class _VaryingColumn:
    """A column of text or lists. Its values are stored as they come, and each row has a position.

    A part that comes as codes stores no values: its positions are those in the shared dictionary.
    Until all parts have come, a position `p` among the window's own values is written as `~p`,
    which is negative, to tell the two apart.
    """

    def __init__(self, field: FieldSpec, rows: int, most_bytes: int, recycler: Recycler) -> None:
        self._field, self._rows, self._most_bytes = field, rows, most_bytes
        size = rows * _POSITION.itemsize
        self._positions = recycler.lend((field.name, "positions"), size)[:size].view(_POSITION)
        # The offsets of each level, outermost first, and then the values. Offsets begin with a 0.
        self._arrays = [
            _GrowingArray(dtype, recycler, (field.name, level))
            for level, dtype in enumerate(field.flat_dtypes)
        ]
        for offsets in self._arrays[:-1]:
            offsets.extend(1, 1, 0)[0] = 0
        self._rows_put = self._value_count = self.largest_row = 0
        self._has_codes, self._lock = False, threading.Lock()

    def put(self, at: int, part: pa.Array) -> None:
        """Store the values of the rows from `at` on.

        If 5 values are there already, two new rows get the positions `[~5, ~6]`, which is
        `[-6, -7]`.
        """
        with self._lock:
            self._rows_put += len(part)
            first = self._append(part)
        positions = np.arange(~first, ~(first + len(part)), -1, dtype=_POSITION)
        ops.copy_into(self._positions[at : at + len(part)], positions)

    def put_codes(self, at: int, codes: np.ndarray, translation: np.ndarray) -> None:
        self._has_codes = True
        ops.take_codes(translation, codes, self._positions[at : at + len(codes)])

    def _append(self, values: pa.Array) -> int:
        """Store more values, and return the position of the first.

        The new offsets are shifted to go on from the stored ones. After `[0, 2, 3]`, values with
        the offsets `[4, 6]` make `[0, 2, 3, 5]`.
        """
        *levels, flat = ops.flat_arrays(values)
        growth = self._rows / max(self._rows_put, 1)
        for offsets, level in zip(self._arrays, levels, strict=False):
            shift = offsets.filled()[-1] - level[0]
            np.add(level[1:], shift, out=offsets.extend(len(level) - 1, growth, self._most_bytes))
        ops.copy_into(self._arrays[-1].extend(len(flat), growth, self._most_bytes), flat)
        self._value_count += len(values)
        return self._value_count - len(values)

    def finish(self, shared: SharedDictionary | None) -> None:
        """Set `values`, and make every position a plain index into them.

        If all rows came as codes, the column stays coded and `values` is the shared dictionary. If
        only some did, that dictionary is appended to the window's own values, and their positions
        move up.
        """
        self._stays_coded = self._has_codes and not self._value_count
        if self._stays_coded and shared is not None:
            self.values, self.largest_row = shared.values, shared.largest_row
            return
        if self._has_codes and shared is not None:
            first, positions = self._append(shared.values), self._positions
            positions[:] = np.where(positions < 0, ~positions, positions + first)
        else:
            np.invert(self._positions, out=self._positions)
        arrays = [array.filled() for array in self._arrays]
        self.values = self._field.from_flat(self._value_count, arrays)
        self._gather = ops.gatherer(self.values)
        for start in range(0, len(self.values), _MEASURED_ROWS):
            sizes = ops.row_sizes(self.values[start : start + _MEASURED_ROWS])
            self.largest_row = max(self.largest_row, int(sizes.max()))

    def positions_of(self, rows: range | np.ndarray) -> np.ndarray:
        """Return these rows' indices into `values`, as a new array."""
        if isinstance(rows, range):
            return self._positions[rows.start : rows.stop].copy()
        return self._positions.take(rows, mode="wrap")

    def take(self, rows: range | np.ndarray) -> Column:
        positions = self.positions_of(rows)
        return ops.coded(positions, self.values) if self._stays_coded else self._gather(positions)


class _GrowingArray:
    """A flat array that is filled from the front, in memory from the recycler."""

    def __init__(self, dtype: np.dtype, recycler: Recycler, purpose: Hashable) -> None:
        self._array: np.ndarray = np.empty(0, dtype)
        self._recycler, self._purpose = recycler, purpose
        self.length = 0

    def filled(self) -> np.ndarray:
        return self._array[: self.length]

    def extend(self, count: int, growth: float, most_bytes: int) -> np.ndarray:
        """Lengthen the array by `count` items, and return those for the caller to fill.

        `growth` is the expected final length as a multiple of the new length. No more than
        `most_bytes` is asked for in advance.
        """
        needed, item_bytes = self.length + count, self._array.itemsize
        if needed > len(self._array):
            # Untouched pages cost nothing, and growing a large array would hold it twice. So ask
            # for plenty, and for a round size that the next window will ask for too.
            size = 1 << int(2 * needed * growth * item_bytes).bit_length()
            size = max(most_bytes if 3 * size > most_bytes else size, needed * item_bytes)
            memory = self._recycler.lend(self._purpose, size)
            larger = memory[: len(memory) // item_bytes * item_bytes].view(self._array.dtype)
            larger[: self.length] = self.filled()
            self._array = larger
        self.length = needed
        return self._array[needed - count : needed]
