"""Chunks of rows, as steps get them, and borders for them that follow from the rows alone."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.nullable import concatenated, decode_with_nulls, flat_parts
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.order.permutations import Key
from inputfns.sources.base import Chunks, RowLocation

SAMPLE_ROWS = 16

# These decide what a `flat_map` gets at a time, and the pieces of a step's result. Saved steps rely
# on those, so they may not change. Chunks grow, so that small data has several and large not many.
CHUNK_BYTES = 1 << 20
_FIRST_ROWS, _MOST_ROWS, _CHUNKS_OF_A_SIZE = 1024, 16384, 16


class Chunk(NamedTuple):
    columns: Columns
    """They may hold nulls, as `columns/nullable.py` describes."""
    location: RowLocation | None = None
    """Where the rows came from. Once they are shuffled, that is not known."""
    number: int = 0
    """Counts the chunks as they are read. What a step makes of one has the same number."""
    draws: Sequence[tuple[int, Key]] = ()
    """For a random map: runs of rows, as their length and the key of their generator."""

    @property
    def rows(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def between(self, start: int, stop: int) -> Chunk:
        location = self.location and self.location[start:stop]
        return Chunk(ops.between(self.columns, start, stop), location, self.number)


ChunkStream = Generator[Chunk, None, None]


def row_sizes(columns: Columns, fields: Sequence[FieldSpec]) -> np.ndarray:
    """Return the bytes of each row, whether or not its text is coded or its columns have nulls."""
    sizes = np.full(len(columns[0]), sum(f.row_bytes for f in fields if f.is_array), np.int64)
    for column, field in zip(columns, fields, strict=True):
        if not field.is_array:
            sizes += ops.row_sizes(column)
    return sizes


def decoded(stored: Chunks, fields: Sequence[FieldSpec]) -> ChunkStream:
    with contextlib.closing(stored):
        for location, batch in stored:
            if len(batch):
                yield Chunk(decode_with_nulls(batch, fields, location), location)


def regular(chunks: ChunkStream, fields: Sequence[FieldSpec]) -> ChunkStream:
    """Cut the rows anew and number the chunks. Each has rows of one file."""

    def most_rows() -> int:
        return min(_FIRST_ROWS << min(number // _CHUNKS_OF_A_SIZE, 8), _MOST_ROWS)

    number = 0
    with contextlib.closing(chunks):
        for _, of_file in itertools.groupby(chunks, lambda c: c.location and c.location.name):
            for chunk in recut(of_file, fields, CHUNK_BYTES, most_rows):
                yield chunk._replace(number=number)
                number += 1


def recut(
    chunks: Iterable[Chunk],
    fields: Sequence[FieldSpec],
    most_bytes: int,
    most_rows: Callable[[], int] = lambda: 1 << 30,
) -> ChunkStream:
    """Yield the same rows in chunks that are as large as the limits allow, and of one row at least.

    So the new borders do not depend on the old ones.
    """
    held: list[Chunk] = []
    rows = size = 0
    for chunk in chunks:
        ends, start = np.cumsum(row_sizes(chunk.columns, fields)), 0
        while start < len(ends):
            before = int(ends[start - 1]) if start else 0
            fitting = int(np.searchsorted(ends, before + most_bytes - size, side="right"))
            stop = max(min(fitting, start + most_rows() - rows), start + (not rows))
            if stop > start:
                held.append(chunk.between(start, stop))
                rows, size = rows + stop - start, size + int(ends[stop - 1]) - before
            if stop < len(ends) or rows == most_rows():
                yield joined(held)
                held, rows, size = [], 0, 0
            start = stop
    if held:
        yield joined(held)


def joined(chunks: Sequence[Chunk]) -> Chunk:
    """Put chunks one after another. The first gives the result its number and its place's name."""
    first = chunks[0]
    if len(chunks) == 1:
        return first
    location = first.location
    if location is not None:
        rows = np.concatenate([np.asarray(c.location.rows) for c in chunks if c.location])
        location = RowLocation(location.name, rows, location.unit, location.is_file)
    return Chunk(concatenated([chunk.columns for chunk in chunks]), location, first.number)


def checksum_of(columns: Columns) -> int:
    """Return a number that is the same for equal rows, however they are held."""
    checksum = 0
    for column in columns:
        for part in flat_parts(column):
            checksum = google_crc32c.extend(checksum, np.ascontiguousarray(part).ravel().view("u1"))
    return checksum
