"""The result of a step that is run once, as a source of counted pieces.

Each chunk is written as one segment, and is pinned, so the store never evicts it. Neighbouring
chunks are then grouped into pieces. A feed can plan, shuffle and shard those as it does the row
groups of a file.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyarrow as pa

from inputfns.pipeline.columns import nullable
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.steps.chunks import CHUNK_BYTES, Chunk, ChunkStream, checksum_of, row_sizes
from inputfns.sources.base import BaseSource, Chunks, RowLocation, SizeEstimate
from inputfns.store.entries import Segment, Write, digest_of_parts, filled, whole
from inputfns.store.pinned import batch_in, write_batch
from inputfns.store.plain_data import storable


class Result(NamedTuple):
    """All the rows that a step gives.

    Attributes:
        source: Has a column for each of the step's fields, which `field.alone()` decodes.
        chunks: Yields the rows in order, for `Chain.chunks`.
        row_counts: The rows of the chain's start, and then those after each step so far.
        digest: Of the values.
    """

    source: BaseSource
    chunks: Callable[[], ChunkStream]
    row_counts: Sequence[int | None]
    digest: str


@storable
class ChunkFacts(NamedTuple):
    """What is known of a stored chunk without reading it.

    Attributes:
        number: The chunk's `number`, which several may share.
        size: Its bytes when decoded.
        place: The name of its location, for error messages.
        null_columns: The names of the fields in which it holds a null.
    """

    number: int
    rows: int
    size: int
    place: str
    checksum: int
    null_columns: list[str]


def write_chunk(write: Write, chunk: Chunk, fields: Sequence[FieldSpec]) -> ChunkFacts:
    """Write a chunk as one segment, and return the facts about it."""
    write_batch(write, nullable.as_batch(chunk.columns, fields))
    checksum = checksum_of(chunk.columns)
    pairs = zip(fields, chunk.columns, strict=True)
    null_columns = [field.name for field, column in pairs if nullable.has_nulls(column)]
    size, place = int(row_sizes(chunk.columns, fields).sum()), chunk.location
    return ChunkFacts(
        chunk.number, chunk.rows, size, place.name if place else "", checksum, null_columns
    )


class StoredRows(BaseSource):
    """Chunks are appended, and then `result` joins them into pieces of about a mebibyte.

    Attributes:
        chunks: What is known of each chunk.
        segments: Where each lies.
    """

    is_verified = True

    def __init__(self, call: str, fields: Sequence[FieldSpec]) -> None:
        self.name, self.fields = f"the result of {call}", [field.alone() for field in fields]
        self.schema = nullable.as_batch([field.empty() for field in self.fields], fields).schema
        self.chunks: list[ChunkFacts] = []
        self.segments: list[Segment] = []

    def append(self, chunk: Chunk) -> None:
        """Hold a chunk in scratch space, until this source is dropped."""
        fill = functools.partial(write_chunk, chunk=chunk, fields=self.fields)
        entry = filled(fill, functools.partial(self.store.put_pinned, what=self.name))
        self.chunks.append(entry.contents)
        self.segments += entry.segments

    def result(self, counts_before: Sequence[int | None]) -> Result:
        """Group the chunks into pieces, and return the finished result.

        A piece ends once it has half of `CHUNK_BYTES`. So chunks of 0.2, 0.4, 1.0 and 0.1 MiB make
        three pieces: the first two, the third, and the last. `counts_before` are the row counts up
        to the step before this one.
        """
        self._pieces: list[range] = []
        piece_bytes = first = 0
        for at, chunk in enumerate(self.chunks, 1):
            if (piece_bytes := piece_bytes + chunk.size) >= CHUNK_BYTES // 2 or at == len(
                self.chunks
            ):
                self._pieces.append(range(first, at))
                piece_bytes, first = 0, at
        self.piece_rows = [sum(self.chunks[at].rows for at in piece) for piece in self._pieces]
        self.digest = digest_of_parts([chunk.rows for chunk in self.chunks])
        values = digest_of_parts(self.digest, [chunk.checksum for chunk in self.chunks])
        return Result(self, self.all_chunks, [*counts_before, sum(self.piece_rows)], values)

    def batch(self, index: int) -> pa.RecordBatch:
        return batch_in(whole(self.segments[index]))

    def chunk(self, index: int) -> Chunk:
        stored = self.chunks[index]
        location = RowLocation(stored.place, range(stored.rows))
        columns = nullable.decode_with_nulls(self.batch(index), self.fields, location)
        return Chunk(columns, location, stored.number)

    def all_chunks(self) -> ChunkStream:
        yield from map(self.chunk, range(len(self.chunks)))

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        """Yield a piece's rows from `start` on. `_pieces` has the indices of its stored chunks."""
        first, *others = indices = self._pieces[piece]
        table = pa.Table.from_batches([self.batch(at).select(columns) for at in indices])
        [batch] = table.combine_chunks().to_batches()
        name = self.chunks[first].place + " and the rows after them" * bool(others)
        for at in range(start, len(batch), chunk_rows):
            some = batch.slice(at, chunk_rows)
            yield RowLocation(name, range(at, at + len(some))), some

    def estimate_size(self, columns: Sequence[str]) -> SizeEstimate:
        """Return the mean bytes of a whole row, and the first piece with a null in `columns`."""
        row_bytes = sum(chunk.size for chunk in self.chunks) / max(sum(self.piece_rows), 1)
        wanted = set(columns)
        with_nulls = (
            number
            for number, piece in enumerate(self._pieces)
            if any(wanted.intersection(self.chunks[at].null_columns) for at in piece)
        )
        estimate = SizeEstimate(row_bytes, is_final=True)
        return dataclasses.replace(estimate, piece_with_null=next(with_nulls, None))

    def fingerprint(self) -> dict[str, str]:
        return {self.name: self.digest}

    @functools.cached_property
    def first_rows(self) -> list[int]:
        """The number of each chunk's first row, and then the number of all rows."""
        return list(itertools.accumulate((chunk.rows for chunk in self.chunks), initial=0))
