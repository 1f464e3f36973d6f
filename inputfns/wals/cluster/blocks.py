"""Builds both sides' blocks on the workers, with the tables that say which factors each needs.

Each side is cut into blocks of whole rows, and Dask's shuffle brings each block's entries to one
worker. So the cluster holds every entry twice, once for each side. `edges` are the first rows of a
side's blocks, followed by the side's size.

To be solved, a block needs the factors of only those rows of the other side that its entries name.
It lists them in `touched`, and the blocks that own them list them in `routes`. Both ends work this
out from their own copy of the entries, so they agree without a message. If nearly all the rows of a
block are needed, both lists have all of them.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.delayed import Delayed, delayed
from dask.sizeof import sizeof
from distributed import Client, Future, as_completed

from inputfns.pipeline.options import DEFAULT_BUDGET
from inputfns.shards.scheduling import task
from inputfns.support.progress import pass_progress
from inputfns.wals.cluster.tasks import least_memory, sending_arrays, submit, tree_sum, workers_of
from inputfns.wals.kernels.dense import GRAMIAN_ROWS
from inputfns.wals.matrices import sorting
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.entries import Chunk, ColumnNames, Entries
from inputfns.wals.matrices.ids import COLS, ROWS, Ids
from inputfns.wals.matrices.matrix import Matrix
from inputfns.wals.matrices.partitions import partition_tasks
from inputfns.wals.resources import spans

_BUILDING_BYTES = 64  # The memory for one entry while its block is shuffled and sorted.
# If this share of a block's rows is needed, its factors are sent whole, which saves a copy.
_NEARLY_ALL = 0.97
TASK_SHARE = 0.25  # Of a worker's memory, for one block and the factors that it needs.


@dataclasses.dataclass(frozen=True, eq=False)
class WorkerBlock:
    """One block on its worker: its entries, the factors that it gets, and those that it sends.

    Take a block of rows 0 to 2 with the entries (0, 1) and (2, 5), where the other side has the
    blocks 0 to 3 and 4 to 7. Then `touched` is `[1, 5]`, and the entries' columns are 0 and 1.
    `routes` is `[[0], [2]]`: the other side's first block needs row 0, and its second row 2.
    """

    entries: CSRBlock  # Its columns are indices into `touched`.
    touched: np.ndarray  # The rows of the other side that it gets, ascending.
    routes: list[np.ndarray]  # For each block of the other side, the rows here to send it.
    duplicates: sorting.Duplicates | None  # The repeated cells that building it found, if any.


@sizeof.register(WorkerBlock)
def _block_bytes(block: WorkerBlock) -> int:
    """Tells Dask what a block costs to move, and when to spill."""
    return sum(map(sizeof, (*vars(block.entries).values(), block.touched, *block.routes)))


class RemoteBlock(NamedTuple):
    """What the user's process knows of a `WorkerBlock`. `span` is its rows within the side."""

    span: slice
    block: Future
    routes: Future  # Apart from the block, which may then stay on disk while it is held fixed.
    route_sizes: list[int]  # How many rows it sends to each block of the other side.


class RemoteSide(NamedTuple):
    blocks: list[RemoteBlock]
    counts: np.ndarray  # The number of entries in each row.


# For each matrix: the client, the dimension and number of workers that it was cut for, and its
# sides.
_BUILT = weakref.WeakKeyDictionary[Matrix, tuple[Client, tuple[int, int], list[RemoteSide]]]()


def remote_sides(matrix: Matrix, client: Client, dimension: int) -> list[RemoteSide]:
    """Return both sides of a matrix on this cluster. They last as long as the matrix does.

    They are built again for another client, after a block was cancelled, or for a greater dimension
    or more workers than they were cut for.
    """
    wanted = dimension, len(workers_of(client))
    built_on, built_for, sides = _BUILT.get(matrix, (None, wanted, []))
    is_lost = any(each.block.cancelled() for side in sides for each in side.blocks)
    if built_on is not client or is_lost or dimension > built_for[0] or wanted[1] > built_for[1]:
        with sending_arrays():
            sides = _build(matrix, client, dimension)
        _BUILT[matrix] = client, wanted, sides
    return sides


def block_count(
    entries: int, rows: int, fixed_rows: int, dimension: int, workers: int, max_bytes: float
) -> int:
    """Return the fewest blocks, as many for each worker, whose mean size is at most `max_bytes`.

    `rows` is the size of the side to cut, and `fixed_rows` that of the other. Each block fetches
    its own fixed rows, so more blocks mean more traffic. A million entries take 64 MB to build.
    With 4 workers, a limit of 10 MB and small factors, 4 blocks are too large, so the result is 8.
    The count stops growing, even if blocks are still too large, once there is about one for every
    `GRAMIAN_ROWS` rows.
    """
    for count in range(workers, rows // GRAMIAN_ROWS + workers + 1, workers):
        # Each float32 row is held twice: a fixed row as it came and in the joined array, and a row
        # of the block before and after it is solved.
        factors = 8 * dimension * (min(fixed_rows, entries / count) + rows / count)
        if max(_BUILDING_BYTES * entries / count, factors) <= max_bytes:
            break
    return count


def _build(matrix: Matrix, client: Client, dimension: int) -> list[RemoteSide]:
    """Cut both sides into blocks of about equal work, build those on the workers, and wait."""
    workers, options, shape = workers_of(client), matrix.options, matrix.shape
    max_bytes = TASK_SHARE * least_memory(client)
    # `parts` are the entries as they are read, in partitions of about `part_entries` or fewer. The
    # blocks are made from those, and a `memory_budget` below the default makes them smaller.
    part_entries = int(max_bytes) // (4 * _BUILDING_BYTES) + 1
    max_bytes *= min(options.memory_budget / DEFAULT_BUDGET, 1)
    parts = client.compute(_packed_partitions(matrix, min(2 * options.block_entries, part_entries)))
    edges = []
    for side in (ROWS, COLS):
        counted = [
            submit(client, None, _counts, part, side=side, rows=shape[side]) for part in parts
        ]
        # The number of entries before each stretch of GRAMIAN_ROWS rows, and then the total.
        costs = np.r_[0, tree_sum(client, counted).result()].cumsum()
        entries = int(costs[-1])
        count = block_count(
            entries, shape[side], shape[1 - side], dimension, len(workers), max_bytes
        )
        # Each row costs as much as one more entry.
        costs += GRAMIAN_ROWS * np.arange(len(costs))
        cuts = np.array(sorting.balanced_cuts(costs, 0, len(costs) - 1, count))
        edges.append(np.unique(np.minimum(cuts * GRAMIAN_ROWS, shape[side])))
    sides = {}
    for side in (COLS, ROWS):  # As in `both_sides`, so that an error names the same duplicate.
        buckets = client.compute(_shuffled(parts, side, edges[side], options.duplicates == "last"))
        block_spans = [slice(*pair) for pair in pairwise(edges[side].tolist())]
        settings = {"side": side, "edges": edges[1 - side], "options": options}
        blocks = [
            submit(client, workers[number % len(workers)], _block, bucket, span=span, **settings)
            for number, (span, bucket) in enumerate(zip(block_spans, buckets, strict=True))
        ]
        del buckets
        summaries = [submit(client, None, _summary, each) for each in blocks]
        with pass_progress(len(blocks), "block", "Building blocks") as bar:
            for _ in as_completed(summaries):
                bar.update()
        counts, sizes, duplicates = zip(*client.gather(summaries), strict=True)
        if any(duplicates) and options.duplicates == "error":
            raise sorting.duplicates_error(
                matrix.ids, side, list(filter(None, duplicates)), options
            )
        routes = [submit(client, None, _routes, each) for each in blocks]
        sides[side] = RemoteSide(
            list(map(RemoteBlock, block_spans, blocks, routes, sizes)), np.concatenate(counts)
        )
    return [sides[ROWS], sides[COLS]]


def _packed_partitions(matrix: Matrix, size: int) -> list[Delayed]:
    """Return arrays of packed entries, in the order of the data, of about `size` each.

    A *packed* entry is a row of int32: its row, its column, and the bits of its value and of any
    weight. Workers read shards and Parquet files themselves. Other data is here, and has to be
    sent.
    """
    if matrix.table is None or (parts := partition_tasks(matrix.table, size)) is None:
        return [delayed(items, traverse=False) for items in _local_entries(matrix, size)]
    ids = delayed(matrix.ids, traverse=False)
    return [task(_packed, part, ids, names=matrix.table.names) for part in parts]


def _local_entries(matrix: Matrix, size: int) -> Iterator[np.ndarray]:
    """Yield the entries of a matrix in this process, packed, at most `size` at a time."""
    for span, block in matrix.blocks(ROWS):
        rows, weights = block.entry_rows() + span.start, block.weights
        if weights is None and matrix.options.duplicates == "count":  # Other blocks may have them.
            weights = np.ones_like(block.values)
        entries = Entries(rows, block.indices, block.values, weights)
        for part in spans(max(len(rows), 1), size):
            yield entries.take(part).packed()


def _packed(chunks: Iterable[Chunk], ids: Ids, names: ColumnNames) -> np.ndarray:
    """Return a partition's entries as int32, `[entries, 3]`, or `[entries, 4]` with weights."""
    parts = [names.entries(chunk, ids).packed() for chunk in chunks if chunk[1].num_rows]
    return np.concatenate([np.empty((0, 3 + (names.weight is not None)), np.int32), *parts])


def _counts(items: np.ndarray, side: int, rows: int) -> np.ndarray:
    """Return how many of the packed entries fall in each stretch of `GRAMIAN_ROWS` rows.

    `rows` is the size of `side`. Blocks begin only at multiples of `GRAMIAN_ROWS`, so that their
    Gramians sum to what one process gets.
    """
    return np.bincount(items[:, side] // GRAMIAN_ROWS, minlength=-(-rows // GRAMIAN_ROWS))


def _shuffled(parts: list[Future], side: int, edges: np.ndarray, ordered: bool) -> list[Delayed]:
    """Return a task for each block, which computes to a frame of its entries.

    `parts` are futures of packed entries, and `edges` cut `side` into its blocks. Dask's
    peer-to-peer shuffle keeps no order. With `ordered`, each entry therefore carries its position
    in the data, which `duplicates="last"` needs.
    """
    frames = [
        task(_as_frame, delayed(part), side=side, edges=edges, number=number if ordered else None)
        for number, part in enumerate(parts)
    ]
    blank = submit(parts[0].client, None, _without_entries, parts[0]).result()
    table = dd.from_delayed(frames, _as_frame(blank, side, edges, 0 if ordered else None))
    by_block = table.set_index("block", divisions=list(range(len(edges))), shuffle_method="p2p")
    return by_block.to_delayed()


def _without_entries(items: np.ndarray) -> np.ndarray:
    return items[:0].copy()


def _as_frame(items: np.ndarray, side: int, edges: np.ndarray, number: int | None) -> pd.DataFrame:
    """Return packed entries as a frame for the shuffle, with the block that each belongs to.

    Given the partition's `number`, it also has the column "order". That holds the number above bit
    36, and the entry's position in the partition below.
    """
    frame = pd.DataFrame({f"item{at}": column for at, column in enumerate(items.T)})
    if number is not None:
        frame["order"] = np.arange(len(items), dtype=np.int64) + (number << 36)
    return frame.assign(block=np.searchsorted(edges[1:], items[:, side], "right").astype(np.int32))


def _block(
    bucket: pd.DataFrame, side: int, span: slice, edges: np.ndarray, options: sorting.MatrixOptions
) -> WorkerBlock:
    """Return the block of the rows in `span`, given a frame of their entries in any order.

    `edges` are those of the other side's blocks. `WorkerBlock` has an example of the result.
    """
    items = np.stack([bucket[name].to_numpy() for name in bucket if name != "order"], axis=1)
    if "order" in bucket:
        items = items[np.argsort(bucket["order"].to_numpy())]
    entries, duplicates = sorting.canonical_block(
        items, side, span, int(edges[-1]), options.duplicates
    )
    entries = sorting.damped(entries, options.damping)
    del items
    # [block of the other side, row here]: whether the row has an entry in that block.
    is_touched = np.zeros((len(edges) - 1, entries.shape[0]), bool)
    # `cols` are the distinct columns, ascending, and `codes` has each entry's index among them.
    codes, cols = pd.factorize(entries.indices, sort=True)
    is_touched[np.searchsorted(edges[1:], cols, "right")[codes], entries.entry_rows()] = True
    routes = [_to_send(np.flatnonzero(each), 0, len(each)) for each in is_touched]
    parts = np.split(cols, np.searchsorted(cols, edges[1:-1]))
    touched = np.concatenate(list(map(_to_send, parts, edges[:-1], edges[1:])))
    indices = np.searchsorted(touched, cols).astype(np.int32)[codes]
    entries = dataclasses.replace(entries, indices=indices, num_cols=len(touched))
    return WorkerBlock(entries, touched, routes, duplicates)


def _to_send(rows: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Return the rows that are sent when `rows` are needed of a block from `start` up to `stop`.

    That is the whole block if nearly all of it is needed. The sender and the receiver both call
    this, and so agree.
    """
    is_whole = len(rows) >= _NEARLY_ALL * (stop - start)
    return np.arange(start, stop, dtype=np.int32) if is_whole else rows.astype(np.int32)


def _routes(block: WorkerBlock) -> list[np.ndarray]:
    return block.routes


def _summary(block: WorkerBlock) -> tuple[np.ndarray, list[int], sorting.Duplicates | None]:
    """Return the number of entries in each row, each route's length, and any duplicates found."""
    return block.entries.counts(), list(map(len, block.routes)), block.duplicates
