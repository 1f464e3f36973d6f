"""A sparse matrix with ids, grouped both by row and by column.

Each entry is held twice, so that a sweep of either side reads whole rows and needs no sorting. The
whole of a matrix that fits the budget is sorted in memory, into one block for each side. A larger
one, a shard, or a table that Dask's workers can read, is left to an external sort. That may make
many blocks, which may wait on disk. Either way the blocks are canonical: each row's columns ascend,
and no pair occurs twice.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError
from inputfns.sources.base import Chunks, require_columns
from inputfns.wals.matrices.csr import CSRBlock, SpilledCSRBlock
from inputfns.wals.matrices.entries import (
    MAX_CHUNK_ROWS,
    Entries,
    EntryTable,
    numbered,
    table_entries,
)
from inputfns.wals.matrices.ids import COLS, ROWS, SIDES, IdList, Ids, IdTable
from inputfns.wals.matrices.numbering import Numbering
from inputfns.wals.matrices.sorting import (
    MatrixOptions,
    SideBlocks,
    both_sides,
    bucket_sort,
    damped,
)
from inputfns.wals.resources import read_ahead, spans


class Matrix:
    """Each side's id table and blocks. A side is ROWS or COLS; the blocks of COLS are transposed.

    A shard has the ids and shape of the whole, and the blocks of its own rows and columns.
    `sides` may be a function that builds them when they are first needed.
    """

    def __init__(
        self,
        ids: Ids,
        sides: Sequence[SideBlocks] | Callable[[], Sequence[SideBlocks]],
        options: MatrixOptions,
    ) -> None:
        self.ids, self._sides, self.options = ids, sides, options
        self.shape, self.shard = (len(ids[ROWS]), len(ids[COLS])), options.shard
        self.table: EntryTable | None = None  # What it was read from, if that was a table.

    def _side(self, side: int) -> SideBlocks:
        if callable(self._sides):
            self._sides = self._sides()
        return self._sides[side]

    def blocks(self, side: int, start: int = 0) -> Iterator[tuple[slice, CSRBlock]]:
        """Yield each block of a side with its rows, from the block that has the row `start` on."""
        for span, held in self._side(side).blocks:
            if span.stop > start:
                yield span, held.load() if isinstance(held, SpilledCSRBlock) else held

    def counts(self, side: int) -> np.ndarray:
        """Return the number of entries in each row of a side, or in each of this shard's rows."""
        return np.concatenate([np.diff(held.indptr) for _, held in self._side(side).blocks])

    def batch_edges(self, side: int, batch_size: int | None) -> np.ndarray:
        """Return the row at which each of this shard's batches begins, and where the last ends.

        Without shards, 10 rows in batches of 4 give `[0, 4, 8, 10]`. Every shard has as many
        batches as the largest needs, and spreads its rows evenly over them. So beside a shard of 10
        rows, one with the next 6 gets `[10, 12, 14, 16]`.
        """
        cuts, (index, count) = self._side(side).cuts, self.shard
        start, stop = cuts[index : index + 2]
        if count == 1:
            return np.r_[np.arange(start, stop, batch_size or stop), stop]
        batches = -(-int(np.diff(cuts).max()) // batch_size) if batch_size else 1
        return start + np.arange(batches + 1, dtype=np.int64) * (stop - start) // batches


def entries_matrix(ids: Ids, entries: Entries, options: MatrixOptions) -> Matrix:
    """Return the matrix of entries that are in memory."""
    if options.shard[1] == 1 and options.fits(len(entries.rows)):
        blocks = [damped(each, options.damping) for each in both_sides(ids, entries, options)]
        sides = [SideBlocks([(slice(0, b.shape[0]), b)], (0, b.shape[0])) for b in blocks]
        return Matrix(ids, sides, options)
    chunks = map(entries.take, spans(len(entries.rows), options.block_entries))
    return Matrix(ids, bucket_sort(ids, chunks, options), options)


def table_matrix(
    table: EntryTable, given: Sequence[IdList | None], options: MatrixOptions
) -> Matrix:
    """Return the matrix of a table. `given` has the arguments `row_ids` and `col_ids`.

    If Dask's workers can read the table, they find its ids and the blocks are left for later.
    Otherwise a table that fits the budget is read once, into memory. A larger one, or a shard, is
    read twice: for its ids, and then for the external sort.
    """
    require_columns(source := table.source, table.names.used)
    count, is_whole = int(sum(source.piece_rows)), options.shard[1] == 1
    if not count:
        raise InputError(f"{source.name} has no rows.", "Give at least one entry of the matrix.")
    if is_whole and (found := _ids_for_cluster(table, options)):
        # The workers will most likely build the blocks, so this process does so only on demand.
        ids, _ = _given_ids(found, given)
        return Matrix(ids, functools.partial(_sort_on_disk, table, ids, options), options)
    if is_whole and options.fits(count):
        found, entries = table_entries(table)
        pa.default_memory_pool().release_unused()
        ids, positions = _given_ids(found, given)
        rows, cols = (
            codes if in_given is None else in_given[codes]
            for codes, in_given in zip((entries.rows, entries.cols), positions, strict=True)
        )
        return entries_matrix(ids, entries._replace(rows=rows, cols=cols), options)
    ids, _ = _given_ids(_scan_ids(table, options), given)
    return Matrix(ids, _sort_on_disk(table, ids, options), options)


def _sort_on_disk(table: EntryTable, ids: Ids, options: MatrixOptions) -> list[SideBlocks]:
    """Read a table whose ids are known, and return the blocks of both sides."""

    def chunks() -> Iterator[Entries]:
        # These copies keep their hash indexes only until the last chunk is read.
        copies = IdTable(ids[ROWS].array), IdTable(ids[COLS].array)
        pa.default_memory_pool().release_unused()
        for chunk in _scan(table, options):
            yield table.names.entries(chunk, copies)
        pa.default_memory_pool().release_unused()

    return bucket_sort(ids, chunks(), options)


def _scan(table: EntryTable, options: MatrixOptions) -> Chunks:
    chunk_rows = min(options.block_entries, MAX_CHUNK_ROWS)
    return read_ahead(table.scan(chunk_rows))


def _scan_ids(table: EntryTable, options: MatrixOptions) -> Ids:
    """Read and check a whole table, and keep only its ids."""
    numberings = [Numbering(f"column {name!r}") for name in table.names.ids]
    for chunk in _scan(table, options):
        numbered(numberings, list(table.names.id_columns(chunk).values()))
    rows, cols = (IdTable(each.sorted_ids()[0]) for each in numberings)
    return rows, cols


def _ids_for_cluster(table: EntryTable, options: MatrixOptions) -> Ids | None:
    if "distributed" not in sys.modules:  # There is no client, and Dask need not be loaded.
        return None
    from inputfns.wals.matrices.partitions import ids_from_workers

    return ids_from_workers(table, 2 * options.block_entries)


def _given_ids(found: Ids, given: Sequence[IdList | None]) -> tuple[Ids, list[np.ndarray | None]]:
    """Return the id tables to use, and for each side a map from the `found` positions to those.

    If the data has the ids b and c, and the user gave a, b and c, the map is `[1, 2]`. Where the
    user gave no ids, the found table is used and the map is None.
    """
    tables = list(found)
    positions: list[np.ndarray | None] = [None, None]
    for side, (name, ids) in enumerate(zip(SIDES, given, strict=True)):
        if ids is not None:
            table = tables[side] = IdTable.of(ids, f"{name}_ids")
            remedy = f"Add it to {name}_ids, or drop its entries."
            positions[side] = table.require(found[side].index, name, remedy).astype(np.int32)
    return (tables[ROWS], tables[COLS]), positions
