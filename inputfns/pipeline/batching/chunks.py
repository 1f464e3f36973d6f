"""How a column group of one piece lies in an entry of the store, and how rows are read back.

Each *chunk* of rows that the decoder gave is one segment. It holds the group's tables, and then the
flat arrays of each column of text or lists: the offsets of each level, outermost first, and the
values. So any run of rows can be read alone, with one read for each of those arrays.

Text with a small dictionary stays coded: its arrays are the codes, and then those of the
dictionary.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.pipeline.batching.window import Sink
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.groups import ColumnGroup
from inputfns.pipeline.columns.ops import Columns
from inputfns.sources.arrays import aligned_empty
from inputfns.store.entries import Entry, Segment, Write
from inputfns.store.plain_data import storable

_MOST_SKIPPED_BYTES = 128 << 10  # Reading through a gap of this size costs as much as a new read.


@storable
class VaryingIndex(NamedTuple):
    """Where a column of text or lists lies in its segment."""

    positions: list[int]
    """Where each of its arrays begins."""
    dictionary_size: int | None


@storable
class PieceIndex(NamedTuple):
    first_rows: list[int]
    """The number of each chunk's first row, and then the number of all rows."""
    varying: list[list[VaryingIndex]]
    """For each chunk, and each of its columns of text or lists."""


def write_piece(write: Write, group: ColumnGroup, chunks: Iterable[Columns]) -> PieceIndex:
    index = PieceIndex([0], [])
    memory = aligned_empty([0], np.uint8)
    for columns in chunks:
        rows = len(columns[0])
        if len(memory) < rows * group.record_bytes:
            memory = aligned_empty([rows * group.record_bytes], np.uint8)
        ends = [0, *itertools.accumulate(rows * table.width for table in group.tables)]
        tables = [memory[start:stop].reshape(rows, -1) for start, stop in itertools.pairwise(ends)]
        group.pack(columns, tables)
        buffers, varying = varying_buffers([columns[at] for at in group.varying], ends[-1])
        write([memory[: ends[-1]].data, *buffers])
        index.first_rows.append(index.first_rows[-1] + rows)
        index.varying.append(varying)
    return index


def varying_buffers(
    columns: Sequence[pa.Array], position: int
) -> tuple[list[memoryview], list[VaryingIndex]]:
    """Return the bytes of these columns, and where each lies if they are written at `position`."""
    buffers: list[memoryview] = []
    indexes = []
    for column in columns:
        arrays, dictionary_size = [], None
        if ops.is_coded(column):
            codes, column = ops.codes_of(column)
            arrays, dictionary_size = [codes], len(column)
        *levels, values = ops.flat_arrays(column)
        arrays += [*(level - level[0] if level[0] else level for level in levels), values]
        sizes = (array.nbytes for array in arrays)
        *positions, position = itertools.accumulate(sizes, initial=position)
        buffers += map(ops.byte_view, arrays)
        indexes.append(VaryingIndex(positions, dictionary_size))
    return buffers, indexes


def read_varying(
    segment: Segment, index: VaryingIndex, field: FieldSpec, start: int, stop: int
) -> pa.Array:
    """Return some rows of a column of text or lists.

    Take the lists [[a, b], [c], [d, e]], whose offsets are [0, 2, 3, 5]. Rows 1 up to 3 have the
    offsets [2, 3, 5], and those say to read the values 2 up to 5.
    """
    if index.dictionary_size is not None:
        codes = _read_array(segment, index.positions[0], ops.CODE, start, stop)
        dictionary = VaryingIndex(index.positions[1:], None)
        return ops.coded(codes, read_varying(segment, dictionary, field, 0, index.dictionary_size))
    rows, arrays = stop - start, list[np.ndarray]()
    dtypes = field.flat_dtypes
    for size in (*field.dims, None) if field.is_string else field.dims:
        if size is None:
            level = len(arrays)
            arrays.append(
                _read_array(segment, index.positions[level], dtypes[level], start, stop + 1)
            )
            start, stop = int(arrays[-1][0]), int(arrays[-1][-1])
        else:
            start, stop = start * size, stop * size
    arrays.append(_read_array(segment, index.positions[-1], dtypes[-1], start, stop))
    return field.from_flat(rows, arrays)


def _read_array(
    segment: Segment, position: int, dtype: np.dtype, start: int, stop: int
) -> np.ndarray:
    array = aligned_empty([stop - start], dtype)
    if len(array):
        segment.read(position + start * dtype.itemsize, ops.byte_view(array))
    return array


def read_rows(
    entry: Entry, group: ColumnGroup, rows: range | np.ndarray, sink: Sink, at: int
) -> None:
    """Copy these rows of a piece, which ascend, into the sink from its row `at` on."""
    index: PieceIndex = entry.contents
    for chunk, start, stop, chosen in _runs(entry, rows):
        if sink.is_full:
            return
        segment, count = entry.segments[chunk], stop - start if chosen is None else len(chosen)
        chunk_rows, position = index.first_rows[chunk + 1] - index.first_rows[chunk], 0
        for table, target in zip(group.tables, sink.tables(group, at, count), strict=False):
            records = target if chosen is None else aligned_empty((stop - start, table.width), "u1")
            segment.read(position + start * table.width, records.data.cast("B"))
            if chosen is not None:
                records.take(chosen, 0, target, "wrap")
            position += chunk_rows * table.width
        for member, varying in zip(group.varying, index.varying[chunk], strict=True):
            column = read_varying(segment, varying, group.fields[member], start, stop)
            column = column if chosen is None else ops.gatherer(column)(chosen)
            sink.put_varying(group.indices[member], at, column)
        at += count


def _runs(
    entry: Entry, rows: range | np.ndarray
) -> Iterator[tuple[int, int, int, np.ndarray | None]]:
    """Yield each read: a chunk, a start and stop in it, and the chosen rows or None for all."""
    first_rows = entry.contents.first_rows
    while len(rows):
        chunk = bisect.bisect_right(first_rows, rows[0]) - 1
        first, end = first_rows[chunk], first_rows[chunk + 1]
        if isinstance(rows, range):
            yield chunk, rows.start - first, min(rows.stop, end) - first, None
            rows = range(end, rows.stop)
            continue
        count = int(rows.searchsorted(end))
        own, rows = rows[:count] - first, rows[count:]
        widest_gap = _MOST_SKIPPED_BYTES * (end - first) // max(entry.segments[chunk].size, 1) + 1
        for run in np.split(own, np.flatnonzero(np.diff(own) > widest_gap) + 1):
            start, stop = int(run[0]), int(run[-1]) + 1
            yield chunk, start, stop, None if stop - start == len(run) else run - start
