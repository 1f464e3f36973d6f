"""How a column group of one piece lies in an entry of the store, and how rows are read back.

Each *chunk* of rows that the decoder gave is one segment. It holds the group's tables, and then the
flat arrays of each column of text or lists: the offsets of each level, outermost first, and the
values. So any stretch of rows can be read alone, with one read for each of those arrays. Where
there are several such columns, a stretch that is most of its chunk takes one read in all.

Coded text has only its codes there. Its dictionary is a segment of its own, which the chunks share.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.pipeline.batching.dictionaries import PieceDictionary
from inputfns.pipeline.batching.window import Sink
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.groups import ColumnGroup
from inputfns.pipeline.columns.ops import Columns
from inputfns.sources.arrays import aligned_empty
from inputfns.store.entries import Entry, Segment, Write, whole
from inputfns.store.plain_data import storable

_MOST_SKIPPED_BYTES = 128 << 10  # Reading through a gap of this size costs as much as a new read.
_ALIGNMENT = 8


@storable
class StoredDictionary(NamedTuple):
    """Where the dictionary of a coded column lies in an entry."""

    segment: int
    size: int
    """The number of its texts."""
    positions: list[int]


@storable
class StoredChunk(NamedTuple):
    """Where one chunk lies in an entry. Positions count bytes from the beginning of its segment."""

    segment: int
    positions: list[list[int]]
    """For each column of text or lists, where each of its arrays begins."""
    dictionaries: list[StoredDictionary | None]
    """For each such column, its dictionary if it is coded."""


@storable
class PieceIndex(NamedTuple):
    """The index of an entry, by which a reader finds the chunk of any row."""

    first_rows: list[int]
    """The number of each chunk's first row, and then the number of all rows."""
    chunks: list[StoredChunk]


Translate = Callable[[int, StoredDictionary, Callable[[], pa.Array]], np.ndarray | None]
"""Returns the shared codes for a stored dictionary, or None.

Its arguments are the field's index, the dictionary, and a function that reads its texts.
"""


class PieceWriter:
    """Writes the chunks of one piece in turn, and builds its `index`."""

    def __init__(self, write: Write, group: ColumnGroup) -> None:
        self.index = PieceIndex([0], [])
        self._write, self._group = write, group
        self._memory = aligned_empty([0], np.uint8)
        self._latest: dict[int, tuple[pa.Array, StoredDictionary]] = {}

    def add(self, columns: Columns) -> None:
        rows, varying = len(columns[0]), self._group.varying
        dictionaries = [self._dictionary_of(member, columns[member]) for member in varying]
        buffers, positions = varying_buffers(
            [columns[member] for member in varying], rows * self._group.record_bytes
        )
        segment = self._write([*self._tables(columns), *buffers])
        self.index.first_rows.append(self.index.first_rows[-1] + rows)
        self.index.chunks.append(StoredChunk(segment, positions, dictionaries))

    def _tables(self, columns: Columns) -> Iterator[memoryview]:
        """Yield the bytes of each of the group's tables. They are valid until the next chunk."""
        for table in self._group.tables:
            if len(table.members) == 1:  # A lone field's values are its records already.
                yield ops.byte_view(columns[table.members[0]])
                continue
            size = len(columns[0]) * table.width  # Only a group's first table has several fields.
            if len(self._memory) < size:
                self._memory = aligned_empty([size], np.uint8)
            self._group.pack(columns, [self._memory[:size].reshape(-1, table.width)])
            yield self._memory[:size].data

    def _dictionary_of(self, member: int, column: pa.Array) -> StoredDictionary | None:
        """Return a coded column's stored dictionary, and write it if it has changed."""
        if not ops.is_coded(column):
            return None
        texts, latest = column.dictionary, self._latest
        if member not in latest or not latest[member][0].equals(texts):
            buffers, [positions] = varying_buffers([texts], 0)
            latest[member] = texts, StoredDictionary(self._write(buffers), len(texts), positions)
        return latest[member][1]


def varying_buffers(
    columns: Sequence[pa.Array], position: int
) -> tuple[list[memoryview], list[list[int]]]:
    """Return the bytes of these columns, and where their arrays lie if written at `position`.

    Each array begins at a multiple of 8 bytes, and offsets are shifted to begin at 0. A coded
    column has one array, its codes.
    """
    buffers: list[memoryview] = []
    all_positions: list[list[int]] = []
    for column in columns:
        if ops.is_coded(column):
            arrays = [ops.codes_of(column)[0]]
        else:
            *levels, values = ops.flat_arrays(column)
            arrays = [*(level - level[0] if level[0] else level for level in levels), values]
        all_positions.append([])
        for array in arrays:
            padding = memoryview(bytes(-position % _ALIGNMENT))
            buffers += [padding, ops.byte_view(array)]
            all_positions[-1].append(position + len(padding))
            position += len(padding) + array.nbytes
    return buffers, all_positions


class _ReadSegment:
    """A segment that has been read whole, so that its arrays need no copy."""

    def __init__(self, segment: Segment) -> None:
        self.data, self.size = whole(segment), segment.size

    def read(self, at: int, target: memoryview) -> None:
        target[:] = memoryview(self.data).cast("B")[at : at + len(target)]


def read_varying(
    segment: Segment, positions: Sequence[int], field: FieldSpec, start: int, stop: int
) -> pa.Array:
    """Return some rows of a column of text or lists that is not coded.

    Take the lists `[[a, b], [c], [d, e]]`, whose offsets are `[0, 2, 3, 5]`. Rows 1 up to 3 have
    the offsets `[2, 3, 5]`, and those say to read the values 2 up to 5.
    """
    rows, arrays, dtypes = stop - start, list[np.ndarray](), field.flat_dtypes
    # None is a level with offsets. Text has one more of those, for the bytes of each value.
    for size in (*field.dims, None) if field.is_string else field.dims:
        if size is None:
            level = len(arrays)
            arrays.append(_read_array(segment, positions[level], dtypes[level], start, stop + 1))
            start, stop = int(arrays[-1][0]), int(arrays[-1][-1])
        else:
            start, stop = start * size, stop * size
    arrays.append(_read_array(segment, positions[-1], dtypes[-1], start, stop))
    return field.from_flat(rows, arrays)


def _read_array(
    segment: Segment, position: int, dtype: np.dtype, start: int, stop: int
) -> np.ndarray:
    """Return the items from `start` up to `stop` of the array that begins at byte `position`."""
    position += start * dtype.itemsize
    if isinstance(segment, _ReadSegment):
        return np.frombuffer(segment.data, dtype, stop - start, position)
    memory = pa.allocate_buffer((stop - start) * dtype.itemsize)
    if stop > start:
        segment.read(position, memoryview(memory).cast("B"))
    return np.frombuffer(memory, dtype)


def read_rows(
    entry: Entry,
    group: ColumnGroup,
    rows: range | np.ndarray,
    sink: Sink,
    at: int,
    translate: Translate,
) -> None:
    """Copy these rows of a piece, which ascend, into the sink from its row `at` on.

    Each stretch that `_stretches` names is read whole, and the chosen rows are then picked from
    it. It raises OSError if the entry is lost or damaged.
    """
    first_rows, chunks = entry.contents
    for number, start, stop, chosen in _stretches(entry, rows):
        if sink.is_full:
            return
        chunk: StoredChunk = chunks[number]
        segment = entry.segments[chunk.segment]
        chunk_rows = first_rows[number + 1] - first_rows[number]
        if len(group.varying) > 1 and 2 * (stop - start) > chunk_rows:
            segment = _ReadSegment(segment)  # One read is cheaper than one for each array.
        count, position = stop - start if chosen is None else len(chosen), 0
        for table, target in zip(group.tables, sink.tables(group, at, count), strict=False):
            records = target if chosen is None else aligned_empty((stop - start, table.width), "u1")
            segment.read(position + start * table.width, records.data.cast("B"))
            if chosen is not None:
                records.take(chosen, 0, target, "wrap")
            position += chunk_rows * table.width
        for member, positions, stored in zip(group.varying, *chunk[1:], strict=True):
            index, field = group.indices[member], group.fields[member]
            if stored is None:
                column = read_varying(segment, positions, field, start, stop)
                sink.put_varying(
                    index, at, column if chosen is None else ops.gatherer(column)(chosen)
                )
                continue
            codes = _read_array(segment, positions[0], ops.CODE, start, stop)
            where_stored = entry.segments[stored.segment], stored.positions
            texts = functools.partial(read_varying, *where_stored, field, 0, stored.size)
            dictionary = PieceDictionary(texts, translate(index, stored, texts))
            sink.put_coded(index, at, codes if chosen is None else codes[chosen], dictionary)
        at += count


def _stretches(
    entry: Entry, rows: range | np.ndarray
) -> Iterator[tuple[int, int, int, np.ndarray | None]]:
    """Yield each read: a chunk, a start and a stop in it, and the chosen rows or None for all.

    With chunks of 100 rows, `range(90, 120)` gives (0, 90, 100, None) and (1, 0, 20, None). The
    rows `[3, 5]` give `(0, 3, 6, [0, 2])`, so the chosen rows count from the start. Rows that lie
    more than about 128 KiB apart are read separately.
    """
    first_rows, chunks = entry.contents
    while len(rows):
        chunk = bisect.bisect_right(first_rows, rows[0]) - 1
        first, end = first_rows[chunk], first_rows[chunk + 1]
        if isinstance(rows, range):
            yield chunk, rows.start - first, min(rows.stop, end) - first, None
            rows = range(end, rows.stop)
            continue
        count = int(rows.searchsorted(end))
        in_chunk, rows = rows[:count] - first, rows[count:]
        size = entry.segments[chunks[chunk].segment].size
        widest_gap = _MOST_SKIPPED_BYTES * (end - first) // max(size, 1) + 1
        for stretch in np.split(in_chunk, np.flatnonzero(np.diff(in_chunk) > widest_gap) + 1):
            start, stop = int(stretch[0]), int(stretch[-1]) + 1
            yield chunk, start, stop, None if stop - start == len(stretch) else stretch - start
