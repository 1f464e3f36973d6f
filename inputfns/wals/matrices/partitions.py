"""A matrix's entries as parts that Dask workers read, number and pack for themselves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import dask
import numpy as np
import pyarrow as pa
from distributed import as_completed

from inputfns.shards.scheduling import active_client
from inputfns.shards.source import ShardsSource
from inputfns.sources.base import BaseSource, RowLocation
from inputfns.sources.parquet.source import ParquetSource
from inputfns.wals.matrices.entries import (
    COLS,
    ROWS,
    Entries,
    Ids,
    Names,
    checked_numbers,
    collect_ids,
    number_batch,
)
from inputfns.wals.matrices.ids import IdCollector, IdTable, decoded, encode
from inputfns.wals.matrices.matrix import Matrix
from inputfns.wals.parallelism import spans

_CHUNK_ROWS = 1 << 18


def ids_for_cluster(
    source: BaseSource, names: Names, chunk_rows: int, max_bytes: int
) -> Ids | None:
    """Return the id tables, or None unless a client is active whose workers can read the source.

    Shards are checked on the workers, which send back only the distinct ids of each.
    """
    client = active_client()
    if not client or not isinstance(source, ShardsSource | ParquetSource):
        return None
    if isinstance(source, ParquetSource):
        return collect_ids(source, names, chunk_rows, max_bytes)
    collectors = [IdCollector(f"column {name!r}", max_bytes) for name in (names.row, names.col)]
    tasks = [dask.delayed(_distinct)(batch, names) for batch in source.batches(names.read)]
    for future in as_completed(client.compute(tasks)):
        for collector, ids in zip(collectors, future.result(), strict=False):
            collector.add(ids)
    return collectors[ROWS].table(), collectors[COLS].table()


def packed_parts(
    matrix: Matrix, source: BaseSource | None, names: Names | None, size: int
) -> list[Any]:
    """Return delayed arrays of packed entries, in the order of the data, of about `size` each.

    Workers read shards and Parquet files themselves. Other data is here, and has to be sent.
    """
    if names is None or not isinstance(source, ShardsSource | ParquetSource):
        return [_literal(items) for items in _held_entries(matrix, size)]
    ids = _literal(tuple(IdTable(table.array) for table in matrix.ids))
    if isinstance(source, ShardsSource):
        return [dask.delayed(_packed)([batch], names, ids) for batch in source.batches(names.read)]
    files = _literal(source)
    return [dask.delayed(_read)(files, run, names, ids) for run in _runs(source.piece_rows, size)]


def _literal(value: Any) -> Any:
    return dask.delayed(value, traverse=False)


def _distinct(chunk: tuple[RowLocation, pa.RecordBatch], names: Names) -> list[pa.Array]:
    location, batch = chunk
    if not batch.num_rows:
        return []
    checked_numbers(batch, location, names)
    found = []
    for name in (names.row, names.col):
        column = decoded(batch.column(name))
        table, _ = encode(pa.chunked_array([column]), f"column {name!r}")
        found.append(table.array.cast(column.type))  # A table's type may depend on its values.
    return found


def _read(source: BaseSource, pieces: list[int], names: Names, ids: Ids) -> np.ndarray:
    chunks = (each for piece in pieces for each in source.read(piece, names.read, 0, _CHUNK_ROWS))
    return _packed(chunks, names, ids)


def _packed(
    chunks: Iterable[tuple[RowLocation, pa.RecordBatch]], names: Names, ids: Ids
) -> np.ndarray:
    parts = [number_batch(batch, at, names, ids).packed() for at, batch in chunks if batch.num_rows]
    return np.concatenate([np.empty((0, 3 + (names.weight is not None)), np.int32), *parts])


def _runs(piece_rows: Sequence[int], size: int) -> Iterator[list[int]]:
    run, rows = [], 0
    for piece in np.flatnonzero(piece_rows).tolist():
        run.append(piece)
        if (rows := rows + piece_rows[piece]) >= size:
            yield run
            run, rows = [], 0
    if run:
        yield run


def _held_entries(matrix: Matrix, size: int) -> Iterator[np.ndarray]:
    for span, block in matrix.blocks(ROWS):
        entries = Entries(
            block.entry_rows() + span.start, block.indices, block.values, block.weights
        )
        for part in spans(max(len(block.indices), 1), size):
            yield entries.take(part).packed()
