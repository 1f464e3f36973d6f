"""Ranks on the workers: each block of rows meets the blocks of columns one after another.

A block of rows stays at its home, and keeps the best `k` columns so far for each row. A chain of
tasks brings it one block of the columns' factors at a time. So no worker needs all the columns at
once, and the answers stay on the cluster until they are asked for.
"""

from __future__ import annotations

import dataclasses
from itertools import cycle, islice

import numpy as np
import pandas as pd
from dask.delayed import delayed
from distributed import Client, Future

from inputfns.shards.persisting import ShardPlan, shard_names
from inputfns.shards.shards import Shards
from inputfns.wals.cluster.blocks import WorkerBlock, remote_sides
from inputfns.wals.cluster.factors import RemoteFactors, on_workers
from inputfns.wals.cluster.tasks import held, least_memory, submit, workers_of
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import COLS, ROWS, IdTable
from inputfns.wals.matrices.matrix import Matrix
from inputfns.wals.resources import spans
from inputfns.wals.serving.answers import ranked_table
from inputfns.wals.serving.exclusions import Exclusions, united
from inputfns.wals.serving.ranking import Ranker, Ranking
from inputfns.wals.training.state import ModelState

_BLOCK_SHARE = 1 / 16  # Of a worker's memory, for a block's factors or its answers.
_ANSWER_BYTES = 64  # The memory allowed for one recommended column of one row.


def recommend_all(
    client: Client, state: ModelState, k: int, excluded: list[Matrix], columns: np.ndarray | None
) -> Shards:
    """Return the best `k` columns of every row, as shards that stay on the workers.

    A row's entries in `excluded` are left out, and `columns`, if given, are the only candidates. If
    there is just one matrix to exclude and it has the model's ids, the workers use their own blocks
    of it. Otherwise this process selects each block's exclusions, and sends them.
    """
    workers, max_bytes = workers_of(client), int(least_memory(client) * _BLOCK_SHARE)
    (num_rows, dimension), ids = state.factors[ROWS].shape, state.ids

    def placed(side: int, parts: list[slice]) -> tuple[RemoteFactors, list[str]]:
        homes = list(islice(cycle(workers), len(parts)))
        factors = on_workers(client, state.vectors(side), parts, homes)
        assert factors is not None
        return factors, homes

    # `parts` are the blocks' rows, and `seen` has a future of each block's entries to leave out.
    if len(excluded) == 1 and all(
        a.array.equals(b.array) for a, b in zip(excluded[0].ids, ids, strict=True)
    ):
        blocks = remote_sides(excluded[0], client, dimension)[ROWS].blocks
        parts = [each.span for each in blocks]
        seen = [submit(client, None, own_entries, each.block, rows=None) for each in blocks]
    else:
        most_rows = max_bytes // max(4 * dimension, _ANSWER_BYTES * min(k, len(ids[COLS]))) + 1
        parts, exclusions = (
            spans(num_rows, min(most_rows, -(-num_rows // len(workers)))),
            Exclusions(excluded, ids),
        )
        seen = []
        for span in parts:
            shape = span.stop - span.start, len(ids[COLS])
            seen.append(held(client, united(list(exclusions.select(ids[ROWS].index[span])), shape)))
    rows, homes = placed(ROWS, parts)
    cols, _ = placed(COLS, spans(len(ids[COLS]), max_bytes // (4 * dimension) + 1))
    col_ids, frames = held(client, ids[COLS]), []
    for span, home, queries, its_seen in zip(parts, homes, rows.futures, seen, strict=True):
        best = top_of_block(home, queries, None, cols, k, its_seen, columns)
        row_ids = IdTable(ids[ROWS].array.take(np.arange(span.start, span.stop)))
        frames.append(submit(client, home, _as_frame, best, col_ids, row_ids=row_ids))
    return Shards(ShardPlan(list(map(delayed, frames)), shard_names(len(frames)), client=client))


def own_entries(block: WorkerBlock, rows: np.ndarray | None) -> CSRBlock:
    """Return the entries of a block's `rows`, or for None of all its rows.

    Their columns are positions in the whole matrix, and no longer indices into `block.touched`.
    """
    entries = block.entries if rows is None else block.entries.take(rows)
    return dataclasses.replace(entries, indices=block.touched[entries.indices])


def top_of_block(
    home: str,
    queries: Future,
    rows: np.ndarray | None,
    cols: RemoteFactors,
    k: int,
    seen: Future,
    columns: np.ndarray | None = None,
) -> Future:
    """Return a future of the `Ranking` of a block's `rows`, or for None of all its rows.

    `queries` is the block's factors, and `seen` has the entries to leave out for the rows that are
    ranked. There is one task for each block of `cols`, which takes the ranking of the one before.
    All run at `home`. `columns`, if given, are the only candidates.
    """
    so_far: list[Future] = []
    first = 0
    for factors, span in cols.parts:
        end = first + span.stop
        allowed = None if columns is None else columns[(first <= columns) & (columns < end)] - first
        settings = {"rows": rows, "first": first, "k": k, "columns": allowed}
        so_far = [submit(queries.client, home, _top, queries, factors, seen, *so_far, **settings)]
        first = end
    return so_far[0]


def _top(
    queries: np.ndarray,
    factors: np.ndarray,
    seen: CSRBlock,
    *so_far: Ranking,
    rows: np.ndarray | None,
    first: int,
    k: int,
    columns: np.ndarray | None,
) -> Ranking:
    """Rank one block of columns, and return the best `k` of those and of the ranking so far.

    `queries`, `rows` and `seen` are as in `top_of_block`. `factors` are those of the columns from
    `first` on, and `columns` count from there too. The result has the columns' true positions.
    `so_far` is empty for the first block, and otherwise holds one ranking.
    """
    seen = dataclasses.replace(seen, indices=seen.indices - np.int32(first))
    asked = np.arange(len(queries)) if rows is None else rows
    cols, scores = Ranker(factors, columns).top(queries, asked, k, seen)
    # A negative column stands for no answer, and must stay negative.
    cols[cols >= 0] += first
    for earlier in so_far:  # They come first, so a stable sort leaves ties by position.
        cols, scores = np.hstack([earlier[0], cols]), np.hstack([earlier[1], scores])
        order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
        cols, scores = np.take_along_axis(cols, order, 1), np.take_along_axis(scores, order, 1)
    return cols, scores


def _as_frame(best: Ranking, col_ids: IdTable, row_ids: IdTable) -> pd.DataFrame:
    return ranked_table("row_id", row_ids.index, "col_id", col_ids.index, best)
