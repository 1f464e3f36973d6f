"""Sorts any number of rows in bounded memory. Rows whose keys are equal keep their order.

Rows that fit in memory together are sorted there. Beyond that, each such *sorted run* goes to
scratch space in small batches, and the sorted runs are merged. The result does not depend on the
budget. `windows` is the only caller.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.store.entries import Segment, filled, whole
from inputfns.store.pinned import batch_in, write_batch
from inputfns.store.store import Store

_NUMBER = "\0number"  # Each row's number before the sort. As the last key, it breaks all ties.
_MOST_RUNS = 64  # So many are merged at a time.


class _Batch(NamedTuple):
    """A batch of a sorted run: the segment that holds it, and its first row, kept in memory."""

    first_row: pa.RecordBatch
    """Only its keys."""
    segment: Segment


def sorted_batches(
    batches: Iterable[pa.RecordBatch], keys: Sequence[str], run_bytes: int
) -> Iterator[pa.RecordBatch]:
    """Yield the rows in ascending order of these columns, which hold no nulls.

    `run_bytes` is about how many bytes of rows are sorted in memory at a time.
    """
    keys, runs, store = [*keys, _NUMBER], list[list[_Batch]](), Store()
    # A merge holds up to two batches for each sorted run.
    batch_bytes = run_bytes // (2 * _MOST_RUNS)
    held: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        numbers = pa.array(np.arange(rows, rows + len(batch)))
        held.append(pa.record_batch([*batch.columns, numbers], [*batch.schema.names, _NUMBER]))
        rows, size = rows + len(batch), size + held[-1].nbytes
        if size >= run_bytes:
            runs.append(_written(_sorted(held, keys, run_bytes), keys, store, batch_bytes))
            size = 0
    if held and runs:
        runs.append(_written(_sorted(held, keys, run_bytes), keys, store, batch_bytes))
    # Too many sorted runs for one merge are first merged into fewer and longer ones.
    while len(runs) > _MOST_RUNS:
        store, groups = Store(), range(0, len(runs), _MOST_RUNS)
        merged = (_merged(runs[at : at + _MOST_RUNS], keys) for at in groups)
        runs = [_written(each, keys, store, batch_bytes) for each in merged]
    for batch in _merged(runs, keys) if runs else _sorted(held, keys, run_bytes):
        yield batch.select(range(batch.num_columns - 1))


def _order(table: pa.Table | pa.RecordBatch, keys: Sequence[str]) -> np.ndarray:
    """Return the indices that sort the rows by these keys.

    The keys are renamed, since Arrow would take a dot in a name for a struct.
    """
    alone = pa.table({str(at): table.column(key) for at, key in enumerate(keys)})
    return pc.sort_indices(alone, [(name, "ascending") for name in alone.column_names]).to_numpy()


def _as_one(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    return pa.Table.from_batches(batches).combine_chunks().to_batches()[0]


def _sorted(held: list[pa.RecordBatch], keys: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `held` in order, in batches of about an eighth of `size` bytes.

    The list is emptied, so that its rows are not held twice.
    """
    if held:
        batch = _as_one(held)
        held.clear()
        order, batch_rows = _order(batch, keys), max(len(batch) * size // 8 // batch.nbytes, 1)
        for start in range(0, len(order), batch_rows):
            yield batch.take(order[start : start + batch_rows])


def _written(
    batches: Iterable[pa.RecordBatch], keys: Sequence[str], store: Store, batch_bytes: int
) -> list[_Batch]:
    """Store sorted rows in batches of about `batch_bytes`, and return those as a sorted run."""
    run, put = [], functools.partial(store.put_pinned, what="the rows that windows sorts")
    for batch in batches:
        batch_rows = max(len(batch) * batch_bytes // max(batch.nbytes, 1), 1)
        for start in range(0, len(batch), batch_rows):
            some = batch.slice(start, batch_rows)
            [segment] = filled(functools.partial(write_batch, batch=some), put).segments
            run.append(_Batch(some.select(keys).take([0]), segment))
    return run


def _merged(runs: Sequence[Sequence[_Batch]], keys: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Yield the rows of several sorted runs in order.

    The batches are read in the order of their first rows, as many in a round as there are sorted
    runs. Whatever sorts before the first row of the next unread batch is then final. What does not
    is at most one batch of each sorted run, and waits for the next round.

    Say that one has the batches `[1, 4]` and `[5, 8]`, and another `[2, 6]`. The first round reads
    `[1, 4]` and `[2, 6]`. The next batch begins with 5, so 1, 2 and 4 are yielded, and 6 waits.
    """
    batches = [batch for run in runs for batch in run]
    batches = [batches[at] for at in _order(_as_one([b.first_row for b in batches]), keys)]
    waiting: list[pa.RecordBatch] = []
    for start in range(0, len(batches), len(runs)):
        stop = start + len(runs)
        rows = _as_one([*waiting, *(batch_in(whole(b.segment)) for b in batches[start:stop])])
        bound = [batch.first_row for batch in batches[stop : stop + 1]]
        order = _order(_as_one([rows.select(keys), *bound]), keys)
        # The bound was added last, so it has the largest index. This finds where it sorted to.
        end = int(np.argmax(order)) if bound else len(order)
        waiting = [rows.take(order[end + 1 :])]
        yield rows.take(order[:end])
