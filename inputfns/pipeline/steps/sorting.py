"""Sorts any number of rows in bounded memory. Rows whose keys are equal keep their order.

Rows that fit in memory together are sorted there. Beyond that, each such *run* goes to scratch
space in small batches, and the runs are merged. The result does not depend on the budget.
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

_NUMBER = "\0number"  # Each row's place before the sort. As the last key, it breaks all ties.
_MOST_RUNS = 64  # So many are merged at a time.


class _Batch(NamedTuple):
    first_row: pa.RecordBatch
    """Only its keys."""
    segment: Segment


def sorted_batches(
    batches: Iterable[pa.RecordBatch], keys: Sequence[str], run_bytes: int
) -> Iterator[pa.RecordBatch]:
    """Yield the rows in ascending order of these columns, which hold no nulls."""
    keys, runs, store = [*keys, _NUMBER], list[list[_Batch]](), Store()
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
    while len(runs) > _MOST_RUNS:
        store, groups = Store(), range(0, len(runs), _MOST_RUNS)
        merged = (_merged(runs[at : at + _MOST_RUNS], keys) for at in groups)
        runs = [_written(each, keys, store, batch_bytes) for each in merged]
    for batch in _merged(runs, keys) if runs else _sorted(held, keys, run_bytes):
        yield batch.select(range(batch.num_columns - 1))


def _order(table: pa.Table | pa.RecordBatch, keys: Sequence[str]) -> np.ndarray:
    """The keys are renamed, since Arrow would take a dot in a name for a struct."""
    alone = pa.table({str(at): table.column(key) for at, key in enumerate(keys)})
    return pc.sort_indices(alone, [(name, "ascending") for name in alone.column_names]).to_numpy()


def _as_one(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    return pa.Table.from_batches(batches).combine_chunks().to_batches()[0]


def _sorted(held: list[pa.RecordBatch], keys: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
    """Empty the list, and yield its rows in order, an eighth of so many bytes at a time."""
    if held:
        batch = _as_one(held)
        held.clear()
        order, step = _order(batch, keys), max(len(batch) * size // 8 // batch.nbytes, 1)
        for start in range(0, len(order), step):
            yield batch.take(order[start : start + step])


def _written(
    batches: Iterable[pa.RecordBatch], keys: Sequence[str], store: Store, batch_bytes: int
) -> list[_Batch]:
    run, put = [], functools.partial(store.put_pinned, what="the rows that windows sorts")
    for batch in batches:
        step = max(len(batch) * batch_bytes // max(batch.nbytes, 1), 1)
        for start in range(0, len(batch), step):
            some = batch.slice(start, step)
            [segment] = filled(functools.partial(write_batch, batch=some), put).segments
            run.append(_Batch(some.select(keys).take([0]), segment))
    return run


def _merged(runs: Sequence[Sequence[_Batch]], keys: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Read the batches in the order of their first rows.

    Whatever sorts before the first row of the next unread batch is then final. What does not is at
    most one batch of each run, and waits for the next round.
    """
    batches = [batch for run in runs for batch in run]
    batches = [batches[at] for at in _order(_as_one([b.first_row for b in batches]), keys)]
    waiting: list[pa.RecordBatch] = []
    for start in range(0, len(batches), len(runs)):
        stop = start + len(runs)
        rows = _as_one([*waiting, *(batch_in(whole(b.segment)) for b in batches[start:stop])])
        bound = [batch.first_row for batch in batches[stop : stop + 1]]
        order = _order(_as_one([rows.select(keys), *bound]), keys)
        end = int(np.argmax(order)) if bound else len(order)
        waiting = [rows.take(order[end + 1 :])]
        yield rows.take(order[:end])
