"""Reads that do not make batches, such as samples and counts, with `cache_dir` in between.

The pieces that a pass keeps in the store have had their casts and nulls applied. These other reads
want the rows as the source gives them. They would fetch remote files again in each run, so
`cache_dir` keeps what they got.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pyarrow as pa

from inputfns.sources.base import BaseSource, Chunks, RowLocation
from inputfns.store.entries import Write, whole
from inputfns.store.pinned import batch_in, write_batch


def read_piece(
    source: BaseSource,
    piece: int,
    columns: Sequence[str],
    chunk_rows: int,
    chunk_bytes: int = sys.maxsize,
    plain: Collection[str] = (),
) -> Chunks:
    """Yield all of a piece as `read_compact` does, through `cache_dir` if its file is remote.

    `chunk_rows` and `chunk_bytes` limit a chunk. The `plain` columns keep the schema's types, and
    other text may stay dictionary-encoded.
    """
    arguments = chunk_rows, chunk_bytes, sorted(plain)

    def read(start: int) -> Chunks:
        return source.read_compact(piece, columns, start, *arguments)

    return _through_cache(source, piece, columns, arguments, read)


def read_head(
    source: BaseSource, piece: int, columns: Sequence[str], rows: int
) -> tuple[RowLocation, pa.RecordBatch]:
    """Return the first rows of a piece: at least one, and at most so many."""

    def read(start: int) -> Chunks:
        with contextlib.closing(source.read(piece, columns, start, rows)) as chunks:
            location, batch = next(chunks)
        yield location[:rows], batch.slice(0, rows)

    [head] = _through_cache(source, piece, columns, ("head", rows), read)
    return head


def _through_cache(
    source: BaseSource,
    piece: int,
    columns: Sequence[str],
    arguments: tuple[object, ...],
    read: Callable[[int], Chunks],
) -> Chunks:
    """Yield the chunks of `read(0)`, from `cache_dir` if the piece's file is remote.

    `read(start)` yields the chunks from the piece's row `start` on. `arguments` holds whatever else
    decides them, and goes into the key. If the stored entry is lost midway, the remaining rows come
    from the file.
    """

    def fill(write: Write) -> list[tuple[str, str]]:
        """Store each chunk with its row numbers as a last column.

        It returns the rest of each chunk's `RowLocation`: its name and its unit.
        """
        origins = []
        for location, batch in read(0):
            numbers = pa.array(np.asarray(location.rows, np.int64))
            write_batch(write, pa.record_batch([*batch.columns, numbers], [*columns, ""]))
            origins.append((location.name, location.unit))
        return origins

    file, rows_done = source.file_of(piece), 0
    if file is None or file.is_local or source.store.cache_dir is None:
        yield from read(0)
        return
    types = [(column, str(source.schema.field(column).type)) for column in columns]
    key = source.piece_key(piece).of("as stored", repr((types, arguments)))
    if entry := source.store.lasting(key, fill):
        for segment, (name, unit) in zip(entry.segments, entry.contents, strict=True):
            try:
                batch = batch_in(whole(segment))
            except OSError:
                source.store.forget(key)
                break
            numbers = batch.column(len(columns)).to_numpy()
            yield RowLocation(name, numbers, unit, is_file=True), batch.select(range(len(columns)))
            rows_done += len(batch)
        else:
            return
    yield from read(rows_done)
