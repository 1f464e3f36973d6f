"""`windows`: an example for each stretch of neighbouring rows of one group.

A window here is such an example, and has nothing to do with a shuffle window.

The rows are sorted by group and stored once, each with its *position* in its group. A window is
known by its last row, and is gathered when it is read. With length 3 and min_length 2:

    user       a  a  a  a  b  b
    position   0  1  2  3  0  1
    ends one      x  x  x     x     the windows are the rows [0, 1], [0, 1, 2], [1, 2, 3] and [4, 5]
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError, listed
from inputfns.pipeline.columns import nullable, ops
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.ops import Column, Columns
from inputfns.pipeline.steps.base import Chain, Step
from inputfns.pipeline.steps.chunks import (
    CHUNK_BYTES,
    SAMPLE_ROWS,
    Chunk,
    ChunkStream,
    decoded,
    recut,
    regular,
)
from inputfns.pipeline.steps.sorting import sorted_batches
from inputfns.pipeline.steps.stored import Result, StoredRows
from inputfns.sources.base import BaseSource, Chunks, RowLocation, SizeEstimate, scan
from inputfns.store.budget import divide
from inputfns.store.entries import digest_of_parts
from inputfns.support.arguments import whole_number

# The null character keeps its name apart from the user's columns.
_POSITION = FieldSpec("\0position", (), (), np.dtype(np.int64))
_SAMPLED_CHUNKS = 16  # The sample's windows are made of so many chunks.
_MOST_LENGTH = 1 << 24  # The most rows of a window.

# These decide the pieces, and so the order of a shuffle. They may not change.
_PIECE_BYTES, _LEAST_STORED_BYTES = 2 << 20, 64 << 10


class WindowShape(NamedTuple):
    """The arguments of `windows`. Without a `min_length`, every window has `length` rows."""

    length: int
    stride: int
    min_length: int | None

    @classmethod
    def checked(cls, length: object, stride: object, min_length: object) -> WindowShape:
        least = None if min_length is None else whole_number("min_length", min_length)
        shape = cls(whole_number("length", length), whole_number("stride", stride), least)
        if shape.length > _MOST_LENGTH or (least or 1) > shape.length:
            raise InputError(
                f"length is {shape.length:,}, but must be from {least or 1:,} to {_MOST_LENGTH:,}.",
                "min_length is the least, and length the most rows of a window.",
            )
        return shape

    def ends(self, positions: np.ndarray) -> np.ndarray:
        """Return the indices of the rows that end a window, from their positions in their groups.

        The stride counts from a group's first full window. With length 3 and stride 2, windows end
        at the positions 2, 4, 6 and so on. A `min_length` of 1 adds position 0.
        """
        is_end = positions + 1 >= (self.min_length or self.length)
        if self.stride > 1:
            is_end &= (positions + 1 - self.length) % self.stride == 0
        return np.flatnonzero(is_end)


class Windows(Step):
    """Makes an example of each window.

    The columns of `by` keep one value in each example. Every other column gains a dimension, which
    is ragged if there is a `min_length`.
    """

    is_run_once = needs_all_rows = looks_at_neighbours = True

    def __init__(
        self, before: Chain, shape: WindowShape, by: Sequence[str], order_by: Sequence[str]
    ) -> None:
        super().__init__(before, f"windows({shape.length})")
        self.require_counted_rows()
        self.shape, self.by, self._order_by = shape, by, order_by
        # Indices into the fields before: of the columns of `by`, and of those and `order_by`.
        self._by_indices = [self.key_field(name, "by")[0] for name in by]
        self._key_indices = [
            *self._by_indices,
            *(self.key_field(n, "order_by")[0] for n in order_by),
        ]
        for name in before.id_columns.intersection(order_by):
            raise InputError(
                f"order_by names {name!r}, which holds ids here, and those go by frequency.",
                "Make the windows first, and encode afterwards.",
            )
        if (weight := before.options.weight) in {f.name for f in before.fields} - set(by):
            raise InputError(
                f"weight={weight!r} would be a window of weights, but an example has one.",
                f"Leave weight out. After windows, take one with .map(lambda c: c | {{{weight!r}: "
                f"c[{weight!r}][:, -1]}}), and then call replace(weight={weight!r}).",
            )
        size = None if shape.min_length else shape.length
        self.fields = [
            field if field.name in by else dataclasses.replace(field, dims=(size, *field.dims))
            for field in map(FieldSpec.as_made, before.fields)
        ]

    def settings(self) -> str:
        return f"windows{(*self.shape, list(self.by), list(self._order_by))}"

    def check_test_of(self, columns: Collection[str] | None, what: str) -> None:
        """Raise unless the test keeps or drops whole groups.

        It does so if it reads only columns of `by` that no earlier step has rewritten.
        """
        changed = {name for step in self.before.steps for name in step.rewritten}
        by = [name for name in self.by if name not in changed]
        if columns is None or not set(columns) <= set(by):
            by_group = f"use {listed(by)}, or " if by else ""
            raise InputError(
                f"{what} would take single rows out of the groups before windows is run, so "
                "windows would jump over the gaps.",
                f"If that is meant, call it before windows. Otherwise {by_group}choose whole "
                "windows with a function, as in filter(lambda c: c['time'][:, -1] < end).",
            )

    def left_no_rows(self) -> InputError:
        least = self.shape.min_length or self.shape.length
        return InputError(
            f"{self.title} leaves no rows: no group of {self.before.name} has {least:,}.",
            "Pass a smaller length or min_length, or check `by` and `stride`.",
        )

    def first_rows(self) -> Chunk:
        """Return a few windows from which later steps learn their types.

        The first chunks alone mostly make some. The whole step is run only if they make none.
        """
        with contextlib.closing(self.before.chunks(stores=False)) as chunks:
            source: BaseSource = self._source(itertools.islice(chunks, _SAMPLED_CHUNKS))
        if not sum(source.piece_rows):
            source = self.result().source
        fields = [field.alone() for field in self.fields]
        return next(decoded(scan(source, source.schema.names, SAMPLE_ROWS), fields))

    def run(self) -> Result:
        with contextlib.closing(self.before.chunks(f"Sorting for {self.call}")) as chunks:
            source = self._source(chunks)
        fields = [field.alone() for field in self.fields]

        def all_chunks() -> ChunkStream:
            return regular(decoded(scan(source, source.schema.names), fields), fields)

        counts = [*self.before.row_counts(), sum(source.piece_rows)]
        return Result(source, all_chunks, counts, source.values_digest)

    def _source(self, chunks: Iterable[Chunk]) -> _WindowSource:
        """Sort these rows, store them with their positions, and return their windows.

        They are sorted by the columns at `_key_indices`: those of `by`, and then of `order_by`.
        Without either, they keep their order and are one group.
        """
        fields = [field.alone() for field in self.before.fields]
        if self._key_indices:
            keys = [fields[index].name for index in self._key_indices]
            run_bytes = divide(self.before.options.memory_budget).sorted_run
            batches = sorted_batches(
                map(self._sortable, chunks), list(dict.fromkeys(keys)), run_bytes
            )
            chunks = decoded(((RowLocation("", range(len(b))), b) for b in batches), fields)
        # The more the windows overlap, the fewer rows it takes to fill a piece with them.
        overlap = max(self.shape.length // self.shape.stride, 1)
        stored_bytes = max(CHUNK_BYTES // overlap, _LEAST_STORED_BYTES)
        fields = [*fields, _POSITION]
        stored = recut(self._with_positions(chunks), fields, stored_bytes)
        return _WindowSource(self, self.shape, self.by, fields, stored)

    def _sortable(self, chunk: Chunk) -> pa.RecordBatch:
        """Return a chunk as an Arrow batch, or raise if one of its keys is null or NaN."""
        fields = self.before.fields
        for index in self._key_indices:
            values = nullable.without_nulls(chunk.columns[index], fields[index], chunk.location)
            if fields[index].dtype.kind == "f" and chunk.location and np.isnan(values).any():
                raise InputError(
                    f"column {fields[index].name!r} is NaN at "
                    f"{chunk.location.at(int(np.argmax(np.isnan(values))))}, so windows cannot "
                    "sort by it.",
                    "Leave such rows out with filter, before windows.",
                    path=chunk.location.path,
                )
        return nullable.as_batch(chunk.columns, fields)

    def _with_positions(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        """Yield the sorted chunks with one more column: each row's position in its group.

        A group may go on in the next chunk. The chunks a, a, b and b, c get 0, 1, 0 and 1, 0.
        """
        last_keys: list[pa.Array] = []
        position = 0  # of the next row, if its group goes on
        for chunk in chunks:
            keys = [nullable.as_arrow(chunk.columns[index]) for index in self._by_indices]
            is_first = np.zeros(chunk.rows, bool)
            for values, last in zip(keys, last_keys or [each[:1] for each in keys], strict=True):
                is_first |= ops.numbers_of(
                    pc.not_equal(values, pa.concat_arrays([last, values[:-1]]))
                )
            rows = np.arange(chunk.rows)
            # Subtract the row at which each row's group began. For a group that goes on from the
            # chunk before, that row is `-position`.
            positions = rows - np.maximum.accumulate(np.where(is_first, rows, -position))
            last_keys, position = [each[-1:] for each in keys], int(positions[-1]) + 1
            yield Chunk([*chunk.columns, positions])


class _WindowsPiece(NamedTuple):
    chunk: int
    """The index of the stored chunk in which its windows end."""
    windows: range
    """Which of the windows that end in that chunk it has, counted from 0."""
    first_window: int
    """The number of its first, among all windows."""


class _WindowSource(BaseSource):
    """A source whose rows are the windows. It gathers them from the stored rows on each read.

    It is marked as live, so that the store keeps no copy: that would hold each row many times. The
    windows that end in one stored chunk are cut evenly into pieces of about `_PIECE_BYTES` at most.
    """

    is_live = is_verified = True

    def __init__(
        self,
        step: Step,
        shape: WindowShape,
        by: Collection[str],
        fields: Sequence[FieldSpec],
        chunks: Iterable[Chunk],
    ) -> None:
        """Store the sorted `chunks` in `_rows`, and divide their windows into pieces.

        `fields` are those of the chunks: the columns before the step, and last each row's position
        in its group. `digest` covers the pieces' sizes, and `values_digest` the stored values.
        """
        self.name, self._shape, self._by = f"the result of {step.call}", shape, by
        self.schema = StoredRows(step.call, step.fields).schema
        self._rows, self._pieces = StoredRows(step.call, fields), list[_WindowsPiece]()
        # The number of the windows so far, and about how many bytes they take once gathered.
        count = total_bytes = 0.0
        for number, chunk in enumerate(chunks):
            self._rows.append(chunk)
            positions = chunk.columns[-1]
            lengths = np.minimum(positions[shape.ends(positions)] + 1, shape.length)
            row_bytes = max(self._rows.chunks[-1].size / chunk.rows - _POSITION.row_bytes, 1)
            windows_bytes = float(lengths.sum()) * row_bytes
            # The chunk's windows divided by the number of its pieces, rounded up.
            piece_windows = max(-(-len(lengths) // (int(windows_bytes) // _PIECE_BYTES + 1)), 1)
            for start in range(0, len(lengths), piece_windows):
                windows = range(len(lengths))[start : start + piece_windows]
                self._pieces.append(_WindowsPiece(number, windows, int(count) + start))
            count, total_bytes = count + len(lengths), total_bytes + windows_bytes
        self.piece_rows = [len(piece.windows) for piece in self._pieces]
        self.digest = digest_of_parts(self.piece_rows)
        self.values_digest = self._rows.result([]).digest
        self._window_bytes = total_bytes / max(count, 1)
        self.take_bytes = sum(chunk.size for chunk in self._rows.chunks) + 8 * count

    def _gathered(self, rows: Columns, ends: np.ndarray, columns: Sequence[str]) -> pa.RecordBatch:
        """Return these columns of the windows that end at the indices `ends` of `rows`.

        The last column of `rows` holds the positions, which tell how long each window is.
        """
        length, names = self._shape.length, self.schema.names
        lengths = np.minimum(rows[-1][ends] + 1, length)
        offsets = np.concatenate([[0], np.cumsum(lengths)])

        @functools.cache
        def members() -> np.ndarray:
            """Return the rows of all the windows, back to back.

            Windows of 2 and 3 rows that end at the rows 1 and 2 give 0, 1, 0, 1, 2.
            """
            return np.arange(offsets[-1]) + np.repeat(ends + 1 - offsets[1:], lengths)

        def windows_of(name: str) -> pa.Array:
            column = rows[names.index(name)]
            if name in self._by:
                return nullable.as_arrow(column.take(ends))
            if self._shape.min_length:
                return ops.wrap(nullable.as_arrow(column).take(members()), [offsets])
            if isinstance(column, np.ndarray):
                return nullable.as_arrow(_sliding(column, length)[ends + 1 - length])
            return ops.wrap(column.take(members()), [(len(ends), length)])

        return pa.record_batch(list(map(windows_of, columns)), list(columns))

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        """Yield a piece's windows from `start` on.

        They all end in one stored chunk, but may begin in earlier ones. So the chunks that hold the
        `length - 1` rows before it are read too.
        """
        last_chunk, windows, first_window = self._pieces[piece]
        first_rows = self._rows.first_rows
        first_chunk = (
            bisect.bisect_right(first_rows, max(first_rows[last_chunk] - self._shape.length + 1, 0))
            - 1
        )
        parts = [self._rows.chunk(at).columns for at in range(first_chunk, last_chunk + 1)]
        rows, earlier_rows = (
            nullable.concatenated(parts),
            first_rows[last_chunk] - first_rows[first_chunk],
        )
        ends = earlier_rows + self._shape.ends(parts[-1][-1])[windows.start : windows.stop]
        for at in range(start, len(ends), chunk_rows):
            batch = self._gathered(rows, ends[at : at + chunk_rows], columns)
            numbers = range(first_window + at, first_window + at + len(batch))
            yield RowLocation(self.name, numbers), batch

    def take(self, rows: np.ndarray | range, columns: Sequence[str]) -> pa.RecordBatch:
        """Return the windows whose numbers are `rows`. The first call loads all the stored rows."""
        all_rows, ends = self._in_memory
        chosen = ends[rows.start : rows.stop] if isinstance(rows, range) else ends[rows]
        return self._gathered(all_rows, chosen, columns)

    @functools.cached_property
    def _in_memory(self) -> tuple[Columns, np.ndarray]:
        """All the stored rows, and the index of the row that ends each window."""
        rows = nullable.concatenated([chunk.columns for chunk in self._rows.all_chunks()])
        return rows, self._shape.ends(rows[-1])

    def estimate_size(self, columns: Sequence[str]) -> SizeEstimate:
        largest = max((chunk.size for chunk in self._rows.chunks), default=0)
        return SizeEstimate(self._window_bytes, 2 * largest + self._window_bytes, is_final=True)

    def fingerprint(self) -> dict[str, str]:
        return {self.name: self.digest}


def _sliding(column: np.ndarray, length: int) -> Column:
    """Return a view `[first row, row, ...]` of every stretch of this length, without a copy.

    The column 1, 2, 3 and the length 2 give `[[1, 2], [2, 3]]`.
    """
    shape = (len(column) - length + 1, length, *column.shape[1:])
    return np.lib.stride_tricks.as_strided(column, shape, (column.strides[0], *column.strides))
