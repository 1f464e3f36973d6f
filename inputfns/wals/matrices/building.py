"""Makes a `Matrix`: at once where it fits the budget, and otherwise by an external sort."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError
from inputfns.sources.base import BaseSource, Chunks, RowLocation, require_columns, scan
from inputfns.sources.parquet.source import ParquetSource
from inputfns.wals.matrices.buckets import bucket_sort
from inputfns.wals.matrices.canonical import both_sides
from inputfns.wals.matrices.entries import (
    Entries,
    Names,
    batch_entries,
    checked_numbers,
    table_entries,
)
from inputfns.wals.matrices.ids import (
    COLS,
    ROWS,
    SIDES,
    IdCollector,
    IdList,
    Ids,
    IdTable,
    distinct,
)
from inputfns.wals.matrices.matrix import Matrix, MatrixOptions, SideBlocks
from inputfns.wals.parallelism import read_ahead, spans

MAX_CHUNK_ROWS = 1 << 18


def entries_matrix(ids: Ids, entries: Entries, options: MatrixOptions) -> Matrix:
    """Return the matrix of entries that are in memory."""
    if options.shard[1] == 1 and options.fits(len(entries.rows)):
        return Matrix(ids, _sort_at_once(ids, entries, options), options)
    chunks = map(entries.take, spans(len(entries.rows), options.block_entries))
    return Matrix(ids, bucket_sort(ids, chunks, options), options)


def table_matrix(
    source: BaseSource, names: Names, given: Sequence[IdList | None], options: MatrixOptions
) -> Matrix:
    """Return the matrix of a table. `given` has the arguments `row_ids` and `col_ids`."""
    require_columns(source, names.read)
    count, is_whole = int(sum(source.piece_rows)), options.shard[1] == 1
    if not count:
        raise InputError(f"{source.name} has no rows.", "Give at least one entry of the matrix.")
    if is_whole and (found := _ids_for_cluster(source, names, options)):
        # The workers will most likely build the blocks, so this process does so only on demand.
        ids, _ = _given_ids(found, given)
        return Matrix(ids, functools.partial(_sort_on_disk, source, names, ids, options), options)
    may_fit = is_whole and options.fits(count)
    if may_fit and (whole := table_entries(source, names, options.memory_budget)):
        found, entries = whole
        pa.default_memory_pool().release_unused()
        ids, positions = _given_ids(found, given)
        rows, cols = (
            codes if at is None else at[codes]
            for codes, at in zip((entries.rows, entries.cols), positions, strict=True)
        )
        sides = _sort_at_once(ids, entries._replace(rows=rows, cols=cols), options)
    else:
        ids, _ = _given_ids(_scan_ids(source, names, options), given)
        sides = _sort_on_disk(source, names, ids, options)
    return Matrix(ids, sides, options)


def _sort_at_once(ids: Ids, entries: Entries, options: MatrixOptions) -> list[SideBlocks]:
    blocks = both_sides(ids, entries, options.duplicates)
    return [SideBlocks([(slice(0, each.shape[0]), each)], (0, each.shape[0])) for each in blocks]


def _sort_on_disk(
    source: BaseSource, names: Names, ids: Ids, options: MatrixOptions
) -> list[SideBlocks]:
    def chunks() -> Iterator[Entries]:
        # These copies keep their hash indexes only until the last chunk is read.
        tables = IdTable(ids[ROWS].array), IdTable(ids[COLS].array)
        pa.default_memory_pool().release_unused()
        for location, batch in _scan(source, names, options):
            yield batch_entries(batch, location, names, tables)
        pa.default_memory_pool().release_unused()

    return bucket_sort(ids, chunks(), options)


def _scan(source: BaseSource, names: Names, options: MatrixOptions) -> Chunks:
    return read_ahead(scan(source, names.read, min(options.block_entries, MAX_CHUNK_ROWS)))


def _scan_ids(source: BaseSource, names: Names, options: MatrixOptions) -> Ids:
    columns = (_id_columns(chunk, names) for chunk in _scan(source, names, options))
    return _collect_ids(columns, names, options)


def _ids_for_cluster(source: BaseSource, names: Names, options: MatrixOptions) -> Ids | None:
    """Return the id tables, or None unless a client is active whose workers can read the source.

    Shards are checked on the workers, which send back only the distinct ids of each.
    """
    if "distributed" not in sys.modules:  # There is no client, and Dask need not be loaded.
        return None
    import dask
    from distributed import as_completed

    from inputfns.shards.scheduling import active_client
    from inputfns.shards.source import ShardsSource

    client = active_client()
    if not client or not isinstance(source, ShardsSource | ParquetSource):
        return None
    if isinstance(source, ParquetSource):
        return _scan_ids(source, names, options)
    tasks = [dask.delayed(_distinct_ids)(chunk, names) for chunk in source.batches(names.read)]
    return _collect_ids((f.result() for f in as_completed(client.compute(tasks))), names, options)


def _id_columns(chunk: tuple[RowLocation, pa.RecordBatch], names: Names) -> list[pa.Array]:
    """Check a chunk's rows, and return its row ids and its column ids."""
    location, batch = chunk
    checked_numbers(batch, location, names)
    return [batch.column(names.row), batch.column(names.col)]


def _distinct_ids(chunk: tuple[RowLocation, pa.RecordBatch], names: Names) -> list[pa.Array]:
    columns = zip(_id_columns(chunk, names) if chunk[1].num_rows else [], names, strict=False)
    return [distinct(column, f"column {name!r}") for column, name in columns]


def _collect_ids(parts: Iterable[list[pa.Array]], names: Names, options: MatrixOptions) -> Ids:
    max_bytes = options.memory_budget // 16
    collectors = [IdCollector(f"column {name!r}", max_bytes) for name in (names.row, names.col)]
    for columns in parts:
        for collector, column in zip(collectors, columns, strict=False):
            collector.add(column)
    return collectors[ROWS].table(), collectors[COLS].table()


def _given_ids(found: Ids, given: Sequence[IdList | None]) -> tuple[Ids, list[np.ndarray | None]]:
    """Return the tables to use and, where one was given, the position in it of each id found."""
    tables = list(found)
    positions: list[np.ndarray | None] = [None, None]
    for side, (name, ids) in enumerate(zip(SIDES, given, strict=True)):
        if ids is not None:
            table = tables[side] = IdTable.of(ids, f"{name}_ids")
            remedy = f"Add it to {name}_ids, or drop its entries."
            positions[side] = table.require(found[side].index, name, remedy).astype(np.int32)
    return (tables[ROWS], tables[COLS]), positions
