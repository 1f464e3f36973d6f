"""Sweeps on a Dask cluster: the fixed side goes to the blocks, and their new factors come back.

The blocks are built on the workers, where they stay. Each is the result of tasks that lead back to
the data, so Dask builds a lost one again.
"""

from __future__ import annotations

import contextlib
import operator
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from dask.delayed import Delayed, delayed
from dask.sizeof import sizeof
from distributed import Client, Future, as_completed, get_worker

from inputfns.errors import InputError
from inputfns.shards.source import ShardsSource
from inputfns.sources.parquet.source import ParquetSource
from inputfns.support.progress import pass_progress
from inputfns.wals.inputs.adapter import unsolved_spans
from inputfns.wals.matrices import sorting
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.entries import Chunk, ColumnNames, Entries, EntryTable
from inputfns.wals.matrices.ids import COLS, ROWS, Ids, IdTable
from inputfns.wals.matrices.matrix import MAX_CHUNK_ROWS, Matrix
from inputfns.wals.matrices.sorting import balanced_cuts
from inputfns.wals.resources import limit_threads, spans
from inputfns.wals.solving.objective import Weights
from inputfns.wals.solving.solver import Solver, SolveTotals, is_exact
from inputfns.wals.training.loop import SolvedRows, Sweep, Sweeper, require_finite

BuiltBlock = tuple[CSRBlock, sorting.Duplicates | None]
_Task = tuple[slice, Future, int]  # The rows to solve, their block, and the block's first row.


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


def _workers_of(client: Client) -> list[str]:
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


def _submit(client: Client, worker: str | None, *call: object) -> Future:
    """Run a task on this worker, or on any if that is None or is lost."""
    placement = {"workers": [worker], "allow_other_workers": True} if worker else {}
    with sending_arrays():
        return client.submit(*call, pure=False, **placement)


def _build(matrix: Matrix, table: EntryTable | None, client: Client) -> list[RemoteSide]:
    rule, size = matrix.options.duplicates, 2 * matrix.options.block_entries
    workers = _workers_of(client)
    parts = client.compute(_packed_partitions(matrix, table, size))
    sides = {}
    for side in (COLS, ROWS):  # As in `both_sides`, so that an error names the same duplicate.
        offsets = np.zeros(matrix.shape[side] + 1, np.int64)
        with pass_progress(len(parts), "part", "Building blocks") as bar:
            for future in as_completed(client.map(_row_counts, parts, side=side, pure=False)):
                rows, counts = future.result()
                offsets[rows + 1] += counts
                bar.update()
        np.cumsum(offsets, out=offsets)
        each = int(offsets[-1] + len(offsets)) // (size * len(workers)) + 1
        edges = np.unique(balanced_cuts(offsets, 0, matrix.shape[side], each * len(workers)))
        splits = client.map(_split, parts, side=side, edges=edges, pure=False)
        blocks = []
        for number, bounds in enumerate(pairwise(edges.tolist())):
            bucket = client.map(operator.getitem, splits, [number] * len(splits), pure=False)
            span, worker = slice(*bounds), workers[number % len(workers)]
            call = (_block, bucket, side, span, matrix.shape[1 - side], rule)
            blocks.append((span, _submit(client, worker, *call)))
        del splits, bucket, call
        futures = [future for _, future in blocks]
        summaries = client.gather(client.map(_block_summary, futures, pure=False))
        duplicates = [found for _, found in summaries if found]
        if duplicates and rule == "error":
            raise sorting.duplicates_error(matrix.ids, side, duplicates, matrix.options)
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
    ends = sorting.sort_by_key(items, block_of[items[:, side]], len(edges) - 1, ordered)
    return np.split(ordered, ends[1:-1])


def _block(
    bucket: list[np.ndarray], side: int, span: slice, num_cols: int, rule: str
) -> BuiltBlock:
    return sorting.canonical_block(np.concatenate(bucket), side, span, num_cols, rule)


def _block_summary(built: BuiltBlock) -> tuple[np.ndarray, sorting.Duplicates | None]:
    return built[0].counts(), built[1]


@dataclass(eq=False)
class ClusterSweeper(Sweeper):
    """A `Sweeper` whose blocks are on the workers. A sweep is one step.

    Each worker has one task at a time, since Dask would move the blocks of waiting tasks elsewhere.
    """

    client: Client
    sides: Sequence[RemoteSide]

    def counts(self, side: int) -> np.ndarray:
        return self.sides[side].counts

    def sweep(self, side: int, done: np.ndarray, from_zero: bool) -> Sweep:
        client, factors = self.client, self.factors[side]
        warm = not (from_zero or is_exact(self.method, factors.shape[1]))
        queues = self._queues(side, done)
        sent = _submit(client, None, tuple, list(self._solver_arguments(side)))
        solvers = {worker: _submit(client, worker, _make_solver, sent) for worker in queues}
        running: dict[Future, tuple[str, slice]] = {}

        def start(worker: str) -> Future:
            rows, block, first = queues[worker].popleft()
            part = slice(rows.start - first, rows.stop - first)
            init = factors[rows] if warm else factors.shape[1]
            weights = self._row_weights(side, rows, self.counts(side)[rows])
            future = _submit(client, worker, _solve, solvers[worker], block, part, init, *weights)
            running[future] = worker, rows
            return future

        finished = as_completed([start(worker) for worker in queues])
        for future in finished:
            worker, rows = running.pop(future)
            if queues[worker]:
                finished.add(start(worker))
            solved, totals = future.result()
            require_finite(totals, side)
            factors[rows] = solved
            yield SolvedRows(rows, totals, not running)

    def _queues(self, side: int, done: np.ndarray) -> dict[str, deque[_Task]]:
        """Leave each block with a worker that holds it, up to that worker's fair share."""
        blocks, workers = self.sides[side].blocks, _workers_of(self.client)
        holders = self.client.who_has([future for _, future in blocks])
        shares: dict[str, list[tuple[slice, Future]]] = {worker: [] for worker in workers}
        unplaced: list[tuple[slice, Future]] = []
        fair = -(-len(blocks) // len(workers))
        # Blocks with several copies choose last, so that they displace none from its only worker.
        for span, future in sorted(blocks, key=lambda each: len(holders.get(each[1].key, ()))):
            holding = [shares[each] for each in holders.get(future.key, ()) if each in shares]
            share = min(holding, key=len, default=unplaced)
            (share if len(share) < fair else unplaced).append((span, future))
        for block in unplaced:
            min(shares.values(), key=len).append(block)
        queues: dict[str, deque[_Task]] = {}
        for worker, share in shares.items():
            for span, future in share:
                for rows in unsolved_spans(done, span):
                    queues.setdefault(worker, deque()).append((rows, future, span.start))
        return queues


def _make_solver(arguments: tuple) -> Solver:
    with limit_threads(get_worker().state.nthreads):
        return Solver(*arguments)


def _solve(
    solver: Solver, built: BuiltBlock, rows: slice, init: np.ndarray | int, *weights: Weights
) -> tuple[np.ndarray, SolveTotals]:
    """`init` is the rows' factors, or the dimension to start from zero."""
    block = built[0].slice(rows.start, rows.stop)
    factors = np.zeros((block.shape[0], init), np.float32) if isinstance(init, int) else init.copy()
    with limit_threads(get_worker().state.nthreads):
        return factors, solver.solve(block, factors, *weights)
