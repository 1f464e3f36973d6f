"""A table in parts that Dask's workers read, and its ids as found by them.

This module loads Dask, so it is imported only where a client may exist. A part is a task that gives
an iterable of chunks. For files, that iterable holds only the source and the numbers of some
pieces, and reads them when a worker iterates over it.
"""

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
    """Some pieces of a source, which are read anew by each iteration over it."""

    source: BaseSource
    pieces: list[int]
    columns: list[str]

    def __iter__(self) -> Iterator[Chunk]:
        for piece in self.pieces:
            yield from self.source.read(piece, self.columns, 0, MAX_CHUNK_ROWS)


def partition_tasks(table: EntryTable, size: int) -> list[Delayed] | None:
    """Return a task for each part of the table, or None if only this process can read it.

    Each task gives an iterable of chunks, and the tasks are in the order of the data. Files are cut
    into parts of neighbouring pieces, with about `size` rows in each.
    """
    source, columns = table.source, table.names.used
    if (on_workers := source.worker_batches(columns)) is not None:
        return [task(_alone, chunk) for chunk in on_workers]
    if not source.is_portable:
        return None
    files, pieces = delayed(source, traverse=False), np.flatnonzero(source.piece_rows)
    first_rows = np.r_[0, np.cumsum(source.piece_rows)][pieces]
    stretches = np.split(pieces, 1 + np.flatnonzero(np.diff(first_rows // size)))
    return [task(_unread, files, pieces=stretch.tolist(), columns=columns) for stretch in stretches]


def _alone(chunk: Chunk) -> list[Chunk]:
    return [chunk]


def _unread(source: BaseSource, pieces: list[int], columns: list[str]) -> Iterable[Chunk]:
    return _ParquetPart(source, pieces, columns)


def ids_from_workers(table: EntryTable, size: int) -> Ids | None:
    """Return a table's ids as the active client's workers find them, or None.

    None means that the caller must read the table itself: there is no client, the workers cannot
    read the table, or they met an error in its files. A part of files has about `size` rows.

    The workers also check the entries. The distinct ids of each part are merged in a tree, and this
    process gets only the result.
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
        # The workers may not see this machine's files, so the caller reads them itself. Any other
        # fault will then show again.
        if is_files:
            return None
        raise
    return rows, cols


def _ids_of_part(chunks: Iterable[Chunk], names: ColumnNames) -> dict[str, pa.Array]:
    return _merged(*(names.id_columns(chunk) for chunk in chunks if chunk[1].num_rows))


def _merged(*parts: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """Return the distinct ids of each column, over all the parts. Parts without rows are empty."""
    columns = list(filter(None, parts))
    return {
        name: distinct_ids([each[name] for each in columns], f"column {name!r}")
        for name in (columns[0] if columns else ())
    }


def _numbered(distinct: dict[str, pa.Array], names: ColumnNames) -> list[IdTable]:
    return [encode(pa.chunked_array([distinct[name]]), f"column {name!r}")[0] for name in names.ids]
