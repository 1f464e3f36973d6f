"""Tables, streams and lists of DataFrames: record batches in memory or in the store.

All the batches are read when the source is made, and cut into pieces of about `PIECE_BYTES`. The
pieces of a table are slices of its own memory. A stream can be read only once, so its pieces are
copied into the store, and pinned there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import pandas as pd
import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.sources import schemas
from inputfns.sources.base import BaseSource, Chunks, evenly_spaced, with_locations
from inputfns.sources.memory import ColumnsSource, digest_of, frame_columns
from inputfns.sources.slices import compacted, in_pieces
from inputfns.storage.file import short_digest
from inputfns.store.entries import Write
from inputfns.store.pinned import Pinned, write_batch
from inputfns.support.progress import pass_progress


class BatchesSource(BaseSource):
    """The batches of named parts, such as shards, under one schema.

    Each of `parts` is a name, a schema and batches. Unless `in_memory`, the batches go to the
    store.
    """

    def __init__(
        self,
        name: str,
        parts: Iterable[tuple[str, pa.Schema, Iterable[pa.RecordBatch]]],
        in_memory: bool,
    ) -> None:
        self.name = name
        self.piece_rows: list[int] = []
        # For each piece: its part's name, its first row there, and its batch or its stored segment.
        self._pieces: list[tuple[str, int, pa.RecordBatch | int]] = []
        found = []  # each part's name and schema

        def fill(write: Write) -> None:
            for part, schema, batches in parts:
                found.append((part, schema))
                first_row = 0
                for piece in (piece for batch in batches for piece in in_pieces(batch)):
                    held = piece if in_memory else write_batch(write, compacted(piece))
                    self._pieces.append((part, first_row, held))
                    self.piece_rows.append(piece.num_rows)
                    first_row += piece.num_rows
                    bar.update(piece.num_rows)

        with pass_progress(None, "row", f"Reading {name}") as bar:
            self._stored = Pinned(self.store, f"the rows of {name}", fill)
        self.schema, self.problems = schemas.unify(found)
        filled = {part for part, _, _ in self._pieces}
        columns = ((part, schema.names) for part, schema in found if part in filled)
        self.lacking = schemas.lacking_columns(columns, self.schema)

    def _batch(self, piece: int) -> pa.RecordBatch:
        held = self._pieces[piece][2]
        return self._stored.batch(held) if isinstance(held, int) else held

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        part, first_row, _ = self._pieces[piece]
        batch = schemas.conform(self._batch(piece), schemas.select(self.schema, columns), part)
        yield from with_locations([batch], part, first_row, start)

    def fingerprint(self) -> dict[str, str]:
        return {self.name: sampled_digest(self.piece_rows, self._batch)}

    def content_digests(self) -> list[str]:
        """Return a digest of the first row of every piece.

        A query may give its rows in another order each time, which the fingerprint's few pieces
        could miss.
        """
        return [self._digest_of_all_pieces]

    @functools.cached_property
    def _digest_of_all_pieces(self) -> str:
        first_rows = (self._batch(piece)[:1] for piece in range(len(self.piece_rows)))
        return short_digest("".join(map(digest_of, first_rows, self.piece_rows)))


def sampled_digest(piece_rows: Sequence[int], head: Callable[[int], pa.RecordBatch]) -> str:
    """Return a digest of the row counts and first four rows of up to 16 evenly spaced pieces.

    `head(piece)` returns a batch that begins with the piece's first rows.
    """
    pieces = evenly_spaced(len(piece_rows), 16)
    digests = [digest_of(head(piece).slice(0, 4), piece_rows[piece]) for piece in pieces]
    return short_digest("".join(digests))


def stream_source(stream: pa.RecordBatchReader, name: str) -> BatchesSource:
    """Read a stream to its end, into the store, and close it."""
    with stream:
        # Arrow's string views are converted, or each slice would carry all the text into the store.
        batches = map(schemas.takeable_batch, stream)
        part = name, schemas.takeable_schema(stream.schema), batches
        return BatchesSource(name, [part], in_memory=False)


def frame_batch(
    frame: pd.DataFrame, name: str
) -> tuple[pa.Schema, pa.RecordBatch, dict[str, InputError]]:
    """Return a shard's schema, its readable columns, and why the others are not."""
    if not isinstance(frame, pd.DataFrame):
        raise ArgumentTypeError(f"{name} is {type(frame).__name__}, not a DataFrame.")
    source = ColumnsSource(frame_columns(frame, name), name, nan="null")
    readable = [column for column in source.schema.names if column not in source.problems]
    # An empty frame's types are mere defaults, which must not widen the others'.
    empty = pa.schema([(column, pa.null()) for column in source.schema.names])
    return (
        source.schema if len(frame) else empty,
        source.take(range(len(frame)), readable),
        {
            column: InputError(f"{name}: {error.problem}", error.remedy)
            for column, error in source.problems.items()
        },
    )


def require_some_columns(schema: pa.Schema) -> None:
    if not schema.names:
        raise InputError("there are no shards, or they have no columns.", "Pass some DataFrames.")


def frames_source(frames: Iterable[pd.DataFrame]) -> BaseSource:
    """Return a source of DataFrames, which messages call shard 0, shard 1 and so on."""
    problems: dict[str, InputError] = {}

    def parts() -> Iterator[tuple[str, pa.Schema, list[pa.RecordBatch]]]:
        for number, frame in enumerate(frames):
            schema, batch, found = frame_batch(frame, f"shard {number}")
            problems.update(found)
            yield f"shard {number}", schema, [batch]

    result = BatchesSource("the sharded data", parts(), in_memory=True)
    require_some_columns(result.schema)
    result.problems = {**result.problems, **problems}
    return result
