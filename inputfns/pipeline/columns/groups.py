"""How decoded rows are laid out, in the store and in a shuffle window alike.

The columns are split into *groups*, each of which is decoded and stored apart from the others. So
several cores can work on one piece, and few of a wide table's pages are open at a time.

Within a group, the small fields of a row lie side by side as one *record*. A shuffle fetches rows
at random, and a record costs one cache miss where its fields, kept as columns, would cost one each.
A group of `user` (int64), `stars` (float32), `pixels` (784 float32) and `title` (text) has:

    table 0    [rows, 12] bytes: stars and then user, as the smallest fields come first
    table 1    [rows, 3136] bytes: pixels, which are large enough to stand alone
    varying    title, as an Arrow array, since its rows differ in size
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.encoding import summary_of
from inputfns.pipeline.columns.fields import FieldSpec, columns_of
from inputfns.pipeline.columns.ops import Columns
from inputfns.sources.arrays import aligned_empty
from inputfns.sources.base import SizeEstimate
from inputfns.store.entries import digest_of_parts

_LEAST_ALONE_BYTES = 64  # A field that fills a cache line gains nothing from a record.
_CACHED_BYTES = 384 << 10  # So many bytes of records stay in a core's cache while they are split.
_TILE_ROWS = 128  # The records of so many rows stay in the fastest cache.
_MANY_FIELDS = 12  # Fewer are copied fastest one by one.
_LARGE_READER_BYTES = 4 << 20  # Columns whose open pages take no more are not split.


class RecordTable(NamedTuple):
    """Fields of a fixed size that lie side by side."""

    members: Sequence[int]
    """The fields' indices in their group."""
    offsets: Sequence[int]
    """Where each field begins in a record."""
    width: int
    """The bytes of one record."""


class ColumnGroup:
    """Columns that are decoded and stored together.

    Attributes:
        indices: The indices of its fields among all the input's fields.
        varying: The indices, within the group, of its text and lists.
        tables: One table for all the small fields, if any, and then one for each large field.
        record_bytes: The bytes of one row in all the tables together.
        digest: Differs between any two groups that could decode the same stored rows differently.
    """

    def __init__(
        self, fields: Sequence[FieldSpec], indices: Sequence[int], schema: pa.Schema
    ) -> None:
        self.indices = indices
        # Weights are checked later, in the shuffle window. So the same stored rows serve
        # whichever column is the weight.
        self.fields = [dataclasses.replace(fields[at], is_weight=False) for at in indices]
        self.columns = columns_of(self.fields)
        self.varying = [at for at, field in enumerate(self.fields) if not field.is_array]
        sizes = {at: field.row_bytes for at, field in enumerate(self.fields) if field.is_array}
        small = [at for at, size in sizes.items() if 0 < size < _LEAST_ALONE_BYTES]
        # Fields of one size and type become neighbours, so that one copy can move them all.
        small.sort(key=lambda at: (sizes[at], self.fields[at].dtype.name))
        alone = [[at] for at, size in sizes.items() if size >= _LEAST_ALONE_BYTES]
        self.tables = []
        for members in filter(None, [small, *alone]):
            *offsets, width = itertools.accumulate((sizes[at] for at in members), initial=0)
            self.tables.append(RecordTable(members, offsets, width))
        self.record_bytes = sum(table.width for table in self.tables)
        self.digest = digest_of_parts(
            [(_meaning(field), str(schema.field(field.column).type)) for field in self.fields]
        )

    def pack(self, columns: Columns, targets: Sequence[np.ndarray]) -> None:
        """Write the columns of a fixed size into `targets`, one `[rows, bytes]` array a table.

        `columns` has one column for each of the group's own `fields`. Text and lists are skipped.
        """
        for table, target in zip(self.tables, targets, strict=False):
            offset = 0
            for size, members in itertools.groupby(table.members, self._size_of):
                cells = [ops.byte_view(columns[at]) for at in members]
                _interleave(cells, _cells(target, offset, size, len(cells)))
                offset += size * len(cells)

    def _size_of(self, member: int) -> int:
        return self.fields[member].row_bytes


def _interleave(columns: Sequence[memoryview], target: np.ndarray) -> None:
    """Fill `target`, of the shape `[row, field]`, from the bytes of each field's column.

    Copying one field touches every record, so many fields are stacked, and then copied all at once.
    """
    arrays = [np.frombuffer(column, target.dtype) for column in columns]
    rows, count = target.shape
    if count < _MANY_FIELDS:
        for field, array in enumerate(arrays):
            target[:, field] = array
        return
    # Rows of the stack that lay a power of two apart would compete for one place in the cache.
    # So their length is rounded up to an odd multiple of 16.
    stack = aligned_empty((count, rows // 32 * 32 + 48), target.dtype)[:, :rows]
    target[...] = np.stack(arrays, out=stack).T


def _meaning(field: FieldSpec) -> tuple[object, ...]:
    """Return all that a field's decoded values depend on, beside the stored column."""
    parts: tuple[object, ...] = (
        field.column,
        field.path,
        field.dims,
        field.dtype.name,
        field.unit,
        repr(field.fill),
    )
    parts += (field.mask_of,)
    if field.vocabulary is None or field.unencoded is None:
        return parts
    return *parts, summary_of(field.vocabulary), _meaning(field.unencoded)


@functools.cache
def _cell_type(size: int) -> np.dtype:
    """Return a type that moves one row of a field as a whole, whatever it holds."""
    return np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def _cells(records: np.ndarray, offset: int, size: int, count: int) -> np.ndarray:
    """Return a `[rows, count]` view of neighbouring fields of `size` bytes each in the records.

    With records of 20 bytes, the offset 8, the size 4 and the count 3 give bytes 8 to 19 of each
    record as three uint32.
    """
    return records[:, offset : offset + size * count].view(_cell_type(size))


def column_groups(
    fields: Sequence[FieldSpec],
    schema: pa.Schema,
    estimate: SizeEstimate,
    most_bytes: int,
    apart: Collection[str] = (),
) -> list[ColumnGroup]:
    """Split the columns into groups whose open pages take about `most_bytes` at most.

    Stored rows serve only the same group, so the groups should change as seldom as they can. They
    follow the schema's order, a limit on their columns is rounded down to a power of two, and each
    column that is `apart`, such as a label that `columns` does not list, is a group of its own.
    If the open pages take more than 4 MiB, plain text and lists share no group with numbers.

    For example, the open pages of 100 columns of numbers take 100 MiB, as `estimate` tells, and
    `most_bytes` is 20 MiB. Then 20 columns would fit, so there are six groups of 16 and one of 4.
    A source that is not columnar gains nothing from reading fewer columns, and gets a single
    group, even with columns that are `apart`.
    """
    position = {name: at for at, name in enumerate(schema.names)}
    names = sorted(set(columns_of(fields)) - set(apart), key=position.__getitem__)
    reader_bytes = (estimate.reader_bytes or 0) + estimate.buffer_bytes
    # `kinds` holds lists of names that may share a group. Each is cut into `group_size` columns.
    group_size, kinds = max(len(names), 1), [names]
    if not estimate.is_columnar:
        kinds, apart = [sorted([*names, *apart], key=position.__getitem__)], ()
        group_size = len(kinds[0])
    elif reader_bytes > _LARGE_READER_BYTES:
        # Text and lists are read in cautious steps, which would slow the numbers beside them.
        varying = {field.column for field in fields if not field.is_array and not field.is_coded}
        kinds = [[name for name in names if (name in varying) == each] for each in (True, False)]
        if reader_bytes > most_bytes:
            group_size = 1 << (max(int(len(names) * most_bytes / reader_bytes), 1).bit_length() - 1)
    parts = [kind[at : at + group_size] for kind in kinds for at in range(0, len(kind), group_size)]
    indices: dict[str, list[int]] = {}
    for index, field in enumerate(fields):
        indices.setdefault(field.column, []).append(index)
    return [
        ColumnGroup(fields, [index for name in part for index in indices[name]], schema)
        for part in [*parts, *([name] for name in apart)]
    ]


class _Move(NamedTuple):
    """Fields that are neighbours both in a record and in a stack, so that one copy moves them.

    Attributes:
        offset: Where the first field begins in the record.
        size: The bytes of each field.
        stack: The number of the stack that they go to.
        first: The first field's index within that stack.
    """

    offset: int
    size: int
    stack: int
    first: int
    count_of_fields: int


class Unpacker:
    """Gathers records, and splits them into columns.

    The columns of one type and shape come out as the rows of one array, a *stack*, which goes to
    TensorFlow as it is.
    """

    def __init__(self, fields: Sequence[FieldSpec], groups: Sequence[ColumnGroup]) -> None:
        self._fields = fields
        kinds = [(field.dtype, field.dims) if field.is_array else None for field in fields]
        # For each stack, the indices of its fields. A stack's "row" below is one field's column.
        self._stacks = ops.group_indices(kinds, 1)
        stack_and_row = {
            index: (stack, row)
            for stack, indices in enumerate(self._stacks)
            for row, index in enumerate(indices)
        }
        self._moves: list[list[_Move]] = []  # for each table of each group
        for group in groups:
            for table in group.tables:
                moves: list[_Move] = []
                for member, offset in zip(table.members, table.offsets, strict=True):
                    stack, row = stack_and_row[group.indices[member]]
                    last = moves[-1] if moves else None
                    if last and (last.stack, last.first + last.count_of_fields) == (stack, row):
                        moves[-1] = last._replace(count_of_fields=last.count_of_fields + 1)
                    else:
                        moves.append(_Move(offset, group.fields[member].row_bytes, stack, row, 1))
                self._moves.append(moves)
        widths = (t.width for group in groups for t in group.tables if len(t.members) > 1)
        self._scratch_bytes = max(_CACHED_BYTES, _TILE_ROWS * max(widths, default=0))

    def take(self, tables: Sequence[np.ndarray], rows: range | np.ndarray) -> Columns:
        """Return a copy of these rows, as one column for each field. Text and lists are None.

        `tables` holds every table of every group, in order, each as `[rows, bytes]`. Records are
        gathered a few hundred kilobytes at a time, and split into their fields while they are
        still in the cache. `_stacks` lists the fields of each stack, and `_moves` lists for each
        table the copies that split its records.
        """
        columns: Columns = [None] * len(self._fields)
        stacks = []  # [field, row], of whole cells
        for indices in self._stacks:
            field = self._fields[indices[0]]
            stack = aligned_empty((len(indices), len(rows), *field.shape), field.dtype)
            for index, column in zip(indices, stack, strict=True):
                columns[index] = column
            as_bytes = stack.reshape(len(indices), len(rows) * field.row_bytes // stack.itemsize)
            stacks.append(as_bytes.view(np.uint8).view(_cell_type(field.row_bytes or 1)))
        scratch, tiles = aligned_empty([2, self._scratch_bytes], np.uint8)
        for table, moves in zip(tables, self._moves, strict=True):
            width, first = table.shape[1], moves[0]
            if first.size == width:  # A lone field needs no splitting.
                out = stacks[first.stack][first.first].view(np.uint8).reshape(len(rows), width)
                _gather(table, rows, out)
                continue
            rows_at_once = max(_CACHED_BYTES // width // _TILE_ROWS, 1) * _TILE_ROWS
            for start in range(0, len(rows), rows_at_once):
                some_rows = rows[start : start + rows_at_once]
                if isinstance(some_rows, range):
                    records = table[some_rows.start : some_rows.stop]
                else:
                    records = _gather(
                        table, some_rows, scratch[: len(some_rows) * width].reshape(-1, width)
                    )
                for offset, size, stack_number, row, count in moves:
                    target = stacks[stack_number][row : row + count, start : start + rows_at_once]
                    _transpose(_cells(records, offset, size, count), target, tiles)
        return columns


def _transpose(cells: np.ndarray, target: np.ndarray, scratch: np.ndarray) -> None:
    """Copy `cells`, of the shape `[row, field]`, into `target`, of the shape `[field, row]`.

    NumPy fills one field at a time, and with wide records fetches a cache line for every value. It
    is a third faster to transpose one small tile of rows after another in `scratch`, and then copy
    whole stretches of each field.
    """
    rows, count = cells.shape
    if count < _MANY_FIELDS or rows % _TILE_ROWS:
        target[...] = cells.T
        return
    tiles = scratch[: cells.nbytes].view(cells.dtype).reshape(-1, count, _TILE_ROWS)
    tiles[...] = cells.reshape(-1, _TILE_ROWS, count).transpose(0, 2, 1)
    target.reshape(count, -1, _TILE_ROWS)[...] = tiles.transpose(1, 0, 2)


def _gather(table: np.ndarray, rows: range | np.ndarray, out: np.ndarray) -> np.ndarray:
    """Copy these rows of a table of records into `out`, and return that. They must all exist."""
    if isinstance(rows, range):
        out[...] = table[rows.start : rows.stop]
        return out
    return table.take(rows, 0, out, "wrap")  # The default mode would copy the result once more.
