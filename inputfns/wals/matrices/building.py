"""Makes a `Matrix`: at once where it fits the budget, and otherwise a part at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError
from inputfns.shards.scheduling import active_client
from inputfns.shards.source import ShardsSource
from inputfns.sources.base import BaseSource, require_columns, scan
from inputfns.sources.parquet.source import ParquetSource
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
from inputfns.wals.matrices.matrix import Matrix, Side
from inputfns.wals.threads import one_ahead, spans

_MOST_CHUNK_ROWS = 1 << 18


class Recipe(NamedTuple):
    """The checked arguments that say how entries become blocks."""

    duplicates: str
    shard: tuple[int, int]
    memory_budget: int

    def at_once(self, entries: int) -> bool:
        return self.shard[1] == 1 and fits(entries, self.memory_budget)


def scipy_matrix(data: Any, recipe: Recipe) -> Matrix:
    """Return the matrix of a SciPy sparse matrix."""
    ids, entries = scipy_entries(data)
    if recipe.at_once(len(entries.rows)):
        return _in_memory(ids, entries, recipe)
    parts = spans(len(entries.rows), block_entries(recipe.memory_budget))
    return bucket_sort(ids, map(entries.take, parts), *recipe)


def table_matrix(
    source: BaseSource, names: Names, given: tuple[Any, Any], recipe: Recipe
) -> Matrix:
    """Return the matrix of a table. `given` has the arguments `row_ids` and `col_ids`."""
    require_columns(source, names.read)
    count, budget = int(sum(source.piece_rows)), recipe.memory_budget
    if not count:
        raise InputError(f"{source.name} has no rows.", "Give at least one entry of the matrix.")
    client = active_client()
    if client and recipe.shard[1] == 1 and isinstance(source, ShardsSource | ParquetSource):
        # The workers will most likely build the blocks, so this process waits until it needs them.
        if isinstance(source, ShardsSource):
            from inputfns.wals.matrices.cluster_parts import shard_ids

            found = shard_ids(source, names, client, budget // 16)
        else:
            found = collect_ids(source, names, _chunk_rows(budget), budget // 16)
        ids, _ = _given_ids(found, given)
        return Matrix(ids, functools.partial(_sorted_sides, source, names, ids, recipe))
    if recipe.at_once(count) and (whole := table_entries(source, names, budget)):
        found, entries = whole
        pa.default_memory_pool().release_unused()
        ids, places = _given_ids(found, given)
        rows, cols = (
            codes if at is None else at[codes]
            for codes, at in zip((entries.rows, entries.cols), places, strict=True)
        )
        return _in_memory(ids, entries._replace(rows=rows, cols=cols), recipe)
    ids, _ = _given_ids(collect_ids(source, names, _chunk_rows(budget), budget // 16), given)
    return Matrix(ids, _sorted_sides(source, names, ids, recipe), recipe.shard)


def _chunk_rows(budget: int) -> int:
    return min(block_entries(budget), _MOST_CHUNK_ROWS)


def _sorted_sides(source: BaseSource, names: Names, ids: Ids, recipe: Recipe) -> Sequence[Side]:
    def chunks() -> Iterator[Entries]:
        # Tables of its own, so that their hash indexes go when the numbering ends.
        tables = IdTable(ids[ROWS].array), IdTable(ids[COLS].array)
        pa.default_memory_pool().release_unused()
        for location, batch in one_ahead(
            scan(source, names.read, _chunk_rows(recipe.memory_budget))
        ):
            yield number_batch(batch, location, names, tables)
        pa.default_memory_pool().release_unused()

    return bucket_sort(ids, chunks(), *recipe).sides


def _in_memory(ids: Ids, entries: Entries, recipe: Recipe) -> Matrix:
    blocks = both_sides(ids, entries, recipe.duplicates)
    sides = [Side([(slice(0, each.shape[0]), each)], (0, each.shape[0])) for each in blocks]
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
