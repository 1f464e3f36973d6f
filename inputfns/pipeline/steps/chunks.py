"""Chunks of rows, as steps get them, and borders for them that follow from the rows alone.

A source cuts its rows into batches as it likes. But what a `flat_map` gets at a time, and so the
pieces of its stored result, must be the same in every process. So `regular` cuts the rows anew, by
nothing but their sizes, their number and their files.
"""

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

# These decide what a `flat_map` gets at a time, and the pieces of a step's result. Resuming relies
# on those, so they may not change. Chunks grow, so that small data has several and large not many.
CHUNK_BYTES = 1 << 20
_FIRST_ROWS, _MOST_ROWS, _CHUNKS_OF_A_SIZE = 1024, 16384, 16


class Chunk(NamedTuple):
    """The rows that a step gets at a time, as one column for each field."""

    columns: Columns
    """They may hold nulls, as `columns/nullable.py` describes."""
    location: RowLocation | None = None
    """Where the rows came from. Once they are shuffled, that is not known."""
    number: int = 0
    """Counts the chunks as they are read. What a step makes of one has the same number."""
    draws: Sequence[tuple[int, Key]] = ()
    """For a map with `rng`: each stretch's number of rows, and its random generator's key."""

    @property
    def rows(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def between(self, start: int, stop: int) -> Chunk:
        """Return the rows from `start` up to `stop`, with the same number but without `draws`."""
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
    """Yield a chunk for each of a source's batches that has rows. Unfilled nulls are kept."""
    with contextlib.closing(stored):
        for location, batch in stored:
            if len(batch):
                yield Chunk(decode_with_nulls(batch, fields, location), location)


def regular(chunks: ChunkStream, fields: Sequence[FieldSpec]) -> ChunkStream:
    """Yield the same rows in chunks with fixed borders, numbered from 0.

    The first 16 chunks have up to 1,024 rows, the next 16 up to 2,048, and so on to 16,384. A chunk
    also ends where it would exceed `CHUNK_BYTES`, and at the end of a file.
    """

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

    So the new borders do not depend on the old ones. With a limit of 4 rows, chunks of 3, 3 and 3
    rows become 4, 4 and 1. `most_rows` is a function, so that the limit can grow along the way.
    """
    held: list[Chunk] = []
    held_rows = held_bytes = 0
    for chunk in chunks:
        # `ends` has the bytes up to each row's end. The rows before `fitting` fit beside `held`.
        ends, start = np.cumsum(row_sizes(chunk.columns, fields)), 0
        while start < len(ends):
            bytes_before = int(ends[start - 1]) if start else 0
            fitting = int(
                np.searchsorted(ends, bytes_before + most_bytes - held_bytes, side="right")
            )
            # If nothing is held, one row is taken even if it is too large.
            stop = max(min(fitting, start + most_rows() - held_rows), start + (not held_rows))
            if stop > start:
                held.append(chunk.between(start, stop))
                held_rows, held_bytes = (
                    held_rows + stop - start,
                    held_bytes + int(ends[stop - 1]) - bytes_before,
                )
            if stop < len(ends) or held_rows == most_rows():
                yield joined(held)
                held, held_rows, held_bytes = [], 0, 0
            start = stop
    if held:
        yield joined(held)


def joined(chunks: Sequence[Chunk]) -> Chunk:
    """Return the chunks as one. It takes its number, and its location's name, from the first."""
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
