"""Builds a matrix's blocks on Dask workers, where they stay.

Each block is the result of tasks that lead back to the data, so Dask builds a lost one again.
"""

from __future__ import annotations

import contextlib
import operator
import warnings
import weakref
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from dask.delayed import Delayed, delayed
from dask.sizeof import sizeof
from distributed import Client, Future, as_completed

from inputfns.errors import InputError
from inputfns.shards.source import ShardsSource
from inputfns.sources.parquet.source import ParquetSource
from inputfns.wals.matrices import canonical
from inputfns.wals.matrices.buckets import balanced_cuts
from inputfns.wals.matrices.building import MAX_CHUNK_ROWS
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.entries import Chunk, ColumnNames, Entries, EntryTable
from inputfns.wals.matrices.ids import COLS, ROWS, Ids, IdTable
from inputfns.wals.matrices.matrix import Matrix
from inputfns.wals.parallelism import spans

BuiltBlock = tuple[CSRBlock, canonical.Duplicates | None]


class RemoteSide(NamedTuple):
    """The span and the future of each block, in order, and the entries in each row."""

    blocks: list[tuple[slice, Future]]
    counts: np.ndarray


_BUILT = weakref.WeakKeyDictionary[Matrix, tuple[Client, list[RemoteSide]]]()


@sizeof.register(CSRBlock)
def _block_bytes(block: CSRBlock) -> int:
    """Tells Dask what a block costs to move, and when to spill."""
    return sum(sizeof(each) for each in (block.indptr, block.indices, block.values, block.weights))


def remote_sides(matrix: Matrix, table: EntryTable | None, client: Client) -> list[RemoteSide]:
    """Return both sides of a matrix on this cluster. They last as long as the matrix does."""
    built_for, sides = _BUILT.get(matrix, (None, []))
    if built_for is not client or any(f.cancelled() for side in sides for _, f in side.blocks):
        with sending_arrays():
            sides = _build(matrix, table, client)
        _BUILT[matrix] = client, sides
    return sides


def workers_of(client: Client) -> list[str]:
    """Return the workers' addresses, after waiting a while if there is none."""
    try:
        if not client.nthreads():
            client.wait_for_workers(1, timeout=60)
    except TimeoutError:
        raise InputError("the Dask cluster has had no worker for a minute.", "Start one.") from None
    return sorted(client.nthreads())


@contextlib.contextmanager
def sending_arrays() -> Iterator[None]:
    """Arrays go inside their tasks, of which Dask warns: scattered data would die with a worker."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield


def submit_to(client: Client, worker: str | None, *call: object) -> Future:
    """Run a task on this worker, or on any if that is None or is lost."""
    placement = {"workers": [worker], "allow_other_workers": True} if worker else {}
    with sending_arrays():
        return client.submit(*call, pure=False, **placement)


def _build(matrix: Matrix, table: EntryTable | None, client: Client) -> list[RemoteSide]:
    rule, size = matrix.options.duplicates, 2 * matrix.options.block_entries
    workers = workers_of(client)
    parts = client.compute(_packed_partitions(matrix, table, size))
    sides = {}
    for side in (COLS, ROWS):  # As in `both_sides`, so that an error names the same duplicate.
        offsets = np.zeros(matrix.shape[side] + 1, np.int64)
        for future in as_completed(client.map(_row_counts, parts, side=side, pure=False)):
            rows, counts = future.result()
            offsets[rows + 1] += counts
        np.cumsum(offsets, out=offsets)
        each = int(offsets[-1] + len(offsets)) // (size * len(workers)) + 1
        edges = np.unique(balanced_cuts(offsets, 0, matrix.shape[side], each * len(workers)))
        splits = client.map(_split, parts, side=side, edges=edges, pure=False)
        blocks = []
        for number, bounds in enumerate(pairwise(edges.tolist())):
            bucket = client.map(operator.getitem, splits, [number] * len(splits), pure=False)
            span, worker = slice(*bounds), workers[number % len(workers)]
            call = (_block, bucket, side, span, matrix.shape[1 - side], rule)
            blocks.append((span, submit_to(client, worker, *call)))
        del splits, bucket, call
        futures = [future for _, future in blocks]
        summaries = client.gather(client.map(_block_summary, futures, pure=False))
        duplicates = [found for _, found in summaries if found]
        if duplicates and rule == "error":
            raise canonical.duplicates_error(matrix.ids, side, duplicates)
        sides[side] = RemoteSide(blocks, np.concatenate([counts for counts, _ in summaries]))
    return [sides[ROWS], sides[COLS]]


def _packed_partitions(matrix: Matrix, table: EntryTable | None, size: int) -> list[Delayed]:
    """Return arrays of packed entries, in the order of the data, of about `size` each.

    Workers read shards and Parquet files themselves. Other data is here, and has to be sent.
    """
    if table is None or not isinstance(source := table.source, ShardsSource | ParquetSource):
        return [delayed(items, traverse=False) for items in _local_entries(matrix, size)]
    ids = delayed(tuple(IdTable(each.array) for each in matrix.ids), traverse=False)
    if isinstance(source, ShardsSource):
        chunks = source.batches(table.names.used)
        return [delayed(_packed)([chunk], table.names, ids) for chunk in chunks]
    files, pieces = delayed(source, traverse=False), np.flatnonzero(source.piece_rows)
    first_rows = np.r_[0, np.cumsum(source.piece_rows)][pieces]
    runs = np.split(pieces, 1 + np.flatnonzero(np.diff(first_rows // size)))
    return [delayed(_read)(files, run.tolist(), table.names, ids) for run in runs]


def _local_entries(matrix: Matrix, size: int) -> Iterator[np.ndarray]:
    for span, block in matrix.blocks(ROWS):
        rows = block.entry_rows() + span.start
        entries = Entries(rows, block.indices, block.values, block.weights)
        for part in spans(max(len(rows), 1), size):
            yield entries.take(part).packed()


def _read(source: ParquetSource, pieces: list[int], names: ColumnNames, ids: Ids) -> np.ndarray:
    chunks = (each for at in pieces for each in source.read(at, names.used, 0, MAX_CHUNK_ROWS))
    return _packed(chunks, names, ids)


def _packed(chunks: Iterable[Chunk], names: ColumnNames, ids: Ids) -> np.ndarray:
    parts = [names.entries(chunk, ids).packed() for chunk in chunks if chunk[1].num_rows]
    return np.concatenate([np.empty((0, 3 + (names.weight is not None)), np.int32), *parts])


def _row_counts(items: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    counts = np.bincount(items[:, side])
    rows = np.flatnonzero(counts)
    return rows, counts[rows]


def _split(items: np.ndarray, side: int, edges: np.ndarray) -> list[np.ndarray]:
    block_of = np.repeat(np.arange(len(edges) - 1, dtype=np.int32), np.diff(edges))
    ordered = np.empty_like(items)
    ends = canonical.sort_by_key(items, block_of[items[:, side]], len(edges) - 1, ordered)
    return np.split(ordered, ends[1:-1])


def _block(
    bucket: list[np.ndarray], side: int, span: slice, num_cols: int, rule: str
) -> BuiltBlock:
    return canonical.canonical_block(np.concatenate(bucket), side, span, num_cols, rule)


def _block_summary(built: BuiltBlock) -> tuple[np.ndarray, canonical.Duplicates | None]:
    return built[0].counts(), built[1]
