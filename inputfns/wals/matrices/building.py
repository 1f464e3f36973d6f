"""Makes a `Matrix`: at once where it fits the budget, and otherwise a part at a time."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError
from inputfns.sources.base import BaseSource, require_columns, scan
from inputfns.wals.matrices.buckets import block_entries, bucket_sort, fits
from inputfns.wals.matrices.canonical import both_sides
from inputfns.wals.matrices.entries import (
    COLS,
    ROWS,
    SIDES,
    Entries,
    Ids,
    Names,
    collect_ids,
    number_batch,
    scipy_entries,
    table_entries,
)
from inputfns.wals.matrices.ids import IdTable
from inputfns.wals.matrices.matrix import Matrix, SideBlocks
from inputfns.wals.parallelism import read_ahead, spans

_MAX_CHUNK_ROWS = 1 << 18


class MatrixOptions(NamedTuple):
    """The checked arguments that say how entries become blocks."""

    duplicates: str
    shard: tuple[int, int]
    memory_budget: int

    def at_once(self, entries: int) -> bool:
        return self.shard[1] == 1 and fits(entries, self.memory_budget)


def scipy_matrix(data: Any, options: MatrixOptions) -> Matrix:
    """Return the matrix of a SciPy sparse matrix."""
    ids, entries = scipy_entries(data)
    if options.at_once(len(entries.rows)):
        return _in_memory(ids, entries, options)
    parts = spans(len(entries.rows), block_entries(options.memory_budget))
    return bucket_sort(ids, map(entries.take, parts), *options)


def table_matrix(
    source: BaseSource, names: Names, given: tuple[Any, Any], options: MatrixOptions
) -> Matrix:
    """Return the matrix of a table. `given` has the arguments `row_ids` and `col_ids`."""
    require_columns(source, names.read)
    count, budget = int(sum(source.piece_rows)), options.memory_budget
    if not count:
        raise InputError(f"{source.name} has no rows.", "Give at least one entry of the matrix.")
    chunk_rows, id_bytes = _chunk_rows(budget), budget // 16
    # Without `distributed` there is no client, and Dask need not be loaded to ask for one.
    if options.shard[1] == 1 and "distributed" in sys.modules:
        from inputfns.wals.matrices.partitions import ids_for_cluster

        if found := ids_for_cluster(source, names, chunk_rows, id_bytes):
            # The workers will most likely build the blocks, so this process does so only on demand.
            ids, _ = _given_ids(found, given)
            return Matrix(ids, functools.partial(_sorted_sides, source, names, ids, options))
    if options.at_once(count) and (whole := table_entries(source, names, budget)):
        found, entries = whole
        pa.default_memory_pool().release_unused()
        ids, places = _given_ids(found, given)
        rows, cols = (
            codes if at is None else at[codes]
            for codes, at in zip((entries.rows, entries.cols), places, strict=True)
        )
        return _in_memory(ids, entries._replace(rows=rows, cols=cols), options)
    ids, _ = _given_ids(collect_ids(source, names, chunk_rows, id_bytes), given)
    return Matrix(ids, _sorted_sides(source, names, ids, options), options.shard)


def _chunk_rows(budget: int) -> int:
    return min(block_entries(budget), _MAX_CHUNK_ROWS)


def _sorted_sides(
    source: BaseSource, names: Names, ids: Ids, options: MatrixOptions
) -> Sequence[SideBlocks]:
    def chunks() -> Iterator[Entries]:
        # Tables of its own, so that their hash indexes go when the numbering ends.
        tables = IdTable(ids[ROWS].array), IdTable(ids[COLS].array)
        pa.default_memory_pool().release_unused()
        for location, batch in read_ahead(
            scan(source, names.read, _chunk_rows(options.memory_budget))
        ):
            yield number_batch(batch, location, names, tables)
        pa.default_memory_pool().release_unused()

    return bucket_sort(ids, chunks(), *options).sides


def _in_memory(ids: Ids, entries: Entries, options: MatrixOptions) -> Matrix:
    blocks = both_sides(ids, entries, options.duplicates)
    sides = [SideBlocks([(slice(0, each.shape[0]), each)], (0, each.shape[0])) for each in blocks]
    return Matrix(ids, sides)


def _given_ids(found: Ids, given: tuple[Any, Any]) -> tuple[Ids, list[np.ndarray | None]]:
    """Return the tables to use and, where one was given, the place in it of each id found."""
    tables = list(found)
    places: list[np.ndarray | None] = [None, None]
    for side, name in enumerate(SIDES):
        if given[side] is not None:
            tables[side] = IdTable.of(given[side], f"{name}_ids")
            remedy = f"Add it to {name}_ids, or drop its entries."
            places[side] = tables[side].require(found[side].index, name, remedy).astype(np.int32)
    return (tables[ROWS], tables[COLS]), places
