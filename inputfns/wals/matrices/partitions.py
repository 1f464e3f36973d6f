"""A table in parts that Dask's workers read, and its ids as found by them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from dask.delayed import Delayed, delayed

from inputfns.errors import InputError
from inputfns.shards.scheduling import active_client, compute, in_tree, task
from inputfns.sources.base import BaseSource
from inputfns.wals.matrices.entries import MAX_CHUNK_ROWS, Chunk, ColumnNames, EntryTable
from inputfns.wals.matrices.ids import Ids, IdTable, distinct_ids, encode


@dataclasses.dataclass
class _ParquetPart:
    source: BaseSource
    pieces: list[int]
    columns: list[str]

    def __iter__(self) -> Iterator[Chunk]:
        for piece in self.pieces:
            yield from self.source.read(piece, self.columns, 0, MAX_CHUNK_ROWS)


def partition_tasks(table: EntryTable, size: int) -> list[Delayed] | None:
    """Return tasks that give iterables of chunks, in the order of the data. Files are read in runs
    of about `size` rows. None means that only this process can read the table."""
    source, columns = table.source, table.names.used
    if (on_workers := source.worker_batches(columns)) is not None:
        return [task(_alone, chunk) for chunk in on_workers]
    if not source.is_portable:
        return None
    files, pieces = delayed(source, traverse=False), np.flatnonzero(source.piece_rows)
    first_rows = np.r_[0, np.cumsum(source.piece_rows)][pieces]
    runs = np.split(pieces, 1 + np.flatnonzero(np.diff(first_rows // size)))
    return [task(_unread, files, pieces=run.tolist(), columns=columns) for run in runs]


def _alone(chunk: Chunk) -> list[Chunk]:
    return [chunk]


def _unread(source: BaseSource, pieces: list[int], columns: list[str]) -> Iterable[Chunk]:
    return _ParquetPart(source, pieces, columns)


def ids_from_workers(table: EntryTable, size: int) -> Ids | None:
    """Check and number a table on the active client's workers, if there are any that can read it.

    The distinct ids of each part are merged in a tree, and this process gets only the result.
    """
    client = active_client()
    if client is None or (parts := partition_tasks(table, size)) is None:
        return None
    is_files = table.source.is_portable
    if is_files and not client.nthreads():
        return None
    found = [task(_ids_of_part, part, names=table.names) for part in parts]
    merged = in_tree(found, lambda some: task(_merged, *some))
    try:
        [(rows, cols)] = compute(
            [task(_numbered, merged, names=table.names)], client, "Reading ids"
        )
    except (InputError, OSError):
        if is_files:  # They may be this machine's alone. Any other fault will show here too.
            return None
        raise
    return rows, cols


def _ids_of_part(chunks: Iterable[Chunk], names: ColumnNames) -> dict[str, pa.Array]:
    return _merged(*(names.id_columns(chunk) for chunk in chunks if chunk[1].num_rows))


def _merged(*parts: dict[str, pa.Array]) -> dict[str, pa.Array]:
    columns = list(filter(None, parts))
    return {
        name: distinct_ids([each[name] for each in columns], f"column {name!r}")
        for name in (columns[0] if columns else ())
    }


def _numbered(distinct: dict[str, pa.Array], names: ColumnNames) -> list[IdTable]:
    return [encode(pa.chunked_array([distinct[name]]), f"column {name!r}")[0] for name in names.ids]
