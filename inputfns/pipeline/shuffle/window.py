"""Decoded rows that are held together, so that they can be shuffled."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.ops import Column, Columns
from inputfns.pipeline.order.permutations import Order
from inputfns.pipeline.shuffle.builders import ArrayBuilder, RaggedBuilder, array_builders
from inputfns.pipeline.shuffle.dictionaries import SharedDictionary
from inputfns.pipeline.shuffle.sizing import Allowance, ColumnGroup

_CACHED_BYTES, _LINE_BYTES = 8 << 20, 64


class Part(NamedTuple):
    """Rows on their way to a block."""

    columns: Columns
    varying_bytes: int
    """At least the size of their text and lists."""


class Sink:
    """Takes the rows of some slices, a column group at a time, in any order and on any thread.

    Text comes as an Arrow array, or as a NumPy array of codes in its field's SharedDictionary.
    """

    is_full = False
    """Set to end the loading early."""

    def put(self, group: ColumnGroup, start: int, columns: Columns) -> None:
        raise NotImplementedError

    def targets(self, group: ColumnGroup, start: int, stop: int) -> list[memoryview] | None:
        """Return the memory of these rows, if arrays can be read straight into it."""
        return None

    def finish(self, group: ColumnGroup) -> None:
        """All of the group's rows have come."""


class Window(Sink):
    """Once every group is finished, and unless it `is_full`, its rows can be read."""

    def __init__(
        self,
        fields: Sequence[FieldSpec],
        dictionaries: Mapping[int, SharedDictionary],
        rows: int,
        most_bytes: int,
        order: Order | None = None,
        used: Window | None = None,
    ) -> None:
        """Take over the memory of a `used` window where that is safe: fresh pages are slow."""
        self.rows, self._order, self._dictionaries = rows, order, dictionaries
        self._width = len(fields)
        # Rows leave a shuffled window only as copies, so nothing else refers to its memory.
        if used is not None and used._order is not None and used._capacity >= rows:
            self._capacity: int = used._capacity
            self._builders: list[ArrayBuilder] = used._builders
            self._ragged: dict[int, RaggedBuilder] = used._ragged
        else:
            self._capacity, self._builders = rows, array_builders(fields, rows)
            self._ragged = {
                index: RaggedBuilder(field)
                for index, field in enumerate(fields)
                if not field.is_array
            }
        self._arrays = {
            index: (array[:rows], ops.byte_view(array), builder.row_bytes)
            for builder in self._builders
            for index, array in zip(builder.indices, builder.stack, strict=True)
        }
        for ragged in self._ragged.values():
            ragged.begin(rows, most_bytes)
        self._allowance = Allowance(most_bytes - rows * held_bytes(fields))
        self._lists: dict[int, _RaggedColumn] = {}
        self._whole_order: np.ndarray | None = None
        self._lock = threading.Lock()

    def put(self, group: ColumnGroup, start: int, columns: Columns) -> None:
        for index, column in zip(group.indices, columns, strict=True):
            if isinstance(column, np.ndarray):
                ops.copy_into(self._arrays[index][0][start : start + len(column)], column)
            elif self._spend(ops.size_of(column)):
                self._ragged[index].put(start, column)

    def _spend(self, size: int) -> bool:
        if not self._allowance.spend(size):
            self.is_full = True
        return not self.is_full

    def targets(self, group: ColumnGroup, start: int, stop: int) -> list[memoryview]:
        arrays = map(self._arrays.__getitem__, group.indices)
        return [memory[start * size : stop * size] for _, memory, size in arrays]

    def finish(self, group: ColumnGroup) -> None:
        to_permute = []
        for index in group.indices:
            ragged = self._ragged.get(index)
            if ragged is not None and (ragged.spans or index not in self._dictionaries):
                if index in self._dictionaries:
                    self._expand_codes(index)
                self._lists[index] = _RaggedColumn(ragged)
            elif self._is_permuted_in_place(self._arrays[index][2]):
                to_permute.append(self._arrays[index][0])
        if to_permute and self._order is not None:
            with self._lock:
                if self._whole_order is None:
                    self._whole_order = self._order.between(0, self.rows)
            ops.permute(to_permute, self._whole_order)

    def _is_permuted_in_place(self, row_bytes: int) -> bool:
        """Small columns are, or each of their cache lines would be fetched for many blocks."""
        is_small = row_bytes < _LINE_BYTES and row_bytes * self.rows <= _CACHED_BYTES
        return is_small and self._order is not None

    def _expand_codes(self, index: int) -> None:
        """Some rows came as text, so the ones that came as codes must become text too."""
        ragged, codes, done = self._ragged[index], self._arrays[index][0], 0
        for start, length in [*sorted(ragged.spans), (self.rows, 0)]:
            coded = ops.coded(codes[done:start], self._dictionaries[index].values)
            for first, last, size in ops.split_by_size(ops.row_sizes(coded), _CACHED_BYTES):
                if self._spend(size):
                    ragged.put(done + first, ops.plain(coded[first:last]))
            done = start + length

    def take(self, rows: np.ndarray, most_bytes: int) -> Iterator[Part]:
        """Yield a copy of these rows of a window that has no order of its own."""
        return self._parts(0, len(rows), rows, most_bytes)

    def between(self, start: int, stop: int, most_bytes: int) -> Iterator[Part]:
        """Yield these positions of the window's order, in parts of about `most_bytes` at most."""
        self._whole_order = rows = None
        is_permuted = all(self._is_permuted_in_place(each.row_bytes) for each in self._builders)
        if self._order is not None and (self._lists or not is_permuted):
            rows = self._order.between(start, stop)
        return self._parts(start, stop, rows, most_bytes)

    def _parts(
        self, start: int, stop: int, rows: np.ndarray | None, most_bytes: int
    ) -> Iterator[Part]:
        """`rows` are those at these positions of the order, unless every column is in order."""
        coded = {at: each for at, each in self._dictionaries.items() if at not in self._lists}
        largest = sum(each.largest_row for each in coded.values())
        largest += sum(each.largest_row for each in self._lists.values())
        cuts = [(0, stop - start, (stop - start) * largest)]
        if cuts[0][2] > most_bytes:
            sizes = np.zeros(stop - start, np.int64)
            for column in self._lists.values():
                sizes += column.row_sizes(np.arange(start, stop) if rows is None else rows)
            for index, dictionary in coded.items():
                codes, is_in_order = (
                    self._arrays[index][0],
                    self._is_permuted_in_place(ops.CODE.itemsize),
                )
                codes = codes[start:stop] if rows is None or is_in_order else codes[rows]
                sizes += ops.row_sizes(dictionary.values, codes)
            cuts = ops.split_by_size(sizes, most_bytes)
        for first, last, size in cuts:
            own = None if rows is None else rows[first:last]
            columns = self._columns(start + first, start + last, own)
            for index, dictionary in coded.items():
                columns[index] = ops.coded(columns[index], dictionary.values)
            yield Part(columns, size)

    def _columns(self, start: int, stop: int, rows: np.ndarray | None) -> Columns:
        columns: Columns = [None] * self._width
        for builder in self._builders:
            if self._is_permuted_in_place(builder.row_bytes):
                stack = builder.copy(start, stop)
            else:
                stack = builder.stack[:, start:stop] if rows is None else builder.take(rows)
            for index, column in zip(builder.indices, stack, strict=True):
                columns[index] = column
        for index, ragged in self._lists.items():
            columns[index] = ragged.between(start, stop) if rows is None else ragged.take(rows)
        return columns


def held_bytes(fields: Sequence[FieldSpec]) -> int:
    """Return the part of a row's size in a window that is the same for all rows."""
    return sum(field.row_bytes if field.is_array else ops.CODE.itemsize for field in fields)


class _RaggedColumn:
    """A finished column of text or lists, whose rows may be stored in another order."""

    def __init__(self, builder: RaggedBuilder) -> None:
        self._column, self._positions = builder.column(), builder.positions()
        self._gather = ops.gatherer(self._column)
        self.largest_row = int(ops.row_sizes(self._column).max(initial=0))

    def _stored(self, rows: np.ndarray) -> np.ndarray:
        return rows if self._positions is None else self._positions.take(rows, mode="wrap")

    def between(self, start: int, stop: int) -> Column:
        if self._positions is None:
            return self._column[start:stop]
        positions = self._positions[start:stop]
        if (np.diff(positions) == 1).all():
            return self._column[positions[0] : positions[-1] + 1]
        return self._gather(positions)

    def take(self, rows: np.ndarray) -> Column:
        return self._gather(self._stored(rows))

    def row_sizes(self, rows: np.ndarray) -> np.ndarray:
        return ops.row_sizes(self._column, self._stored(rows))
