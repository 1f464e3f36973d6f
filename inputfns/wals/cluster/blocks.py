"""Builds a matrix's blocks on Dask workers, where they stay.

Each block is the result of tasks that lead back to the data, so Dask builds a lost one again.
"""

from __future__ import annotations

import contextlib
import operator
import warnings
import weakref
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from dask.sizeof import sizeof
from distributed import as_completed

from inputfns.errors import InputError
from inputfns.wals.inputs.input_fn import WALSInputFn, matrix_of, origin_of
from inputfns.wals.matrices.buckets import balanced_cuts, block_entries
from inputfns.wals.matrices.canonical import Duplicates, canonical_block, duplicates_error, group
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.entries import COLS, ROWS
from inputfns.wals.matrices.partitions import packed_parts

BuiltBlock = tuple[CSRBlock, Duplicates | None]


class RemoteSide(NamedTuple):
    """The span and the future of each block, in order, and the entries in each row."""

    blocks: list[tuple[slice, Any]]
    counts: np.ndarray


_BUILT: weakref.WeakKeyDictionary[WALSInputFn, tuple[Any, list[RemoteSide]]] = (
    weakref.WeakKeyDictionary()
)


@sizeof.register(CSRBlock)
def _block_bytes(block: CSRBlock) -> int:
    """Tells Dask what a block costs to move, and when to spill."""
    return sum(sizeof(each) for each in (block.indptr, block.indices, block.values, block.weights))


def remote_sides(input_fn: WALSInputFn, client: Any) -> list[RemoteSide]:
    """Return both sides of an input on this cluster. They last as long as the input does."""
    built_for, sides = _BUILT.get(input_fn, (None, []))
    if built_for is not client or any(f.cancelled() for side in sides for _, f in side.blocks):
        with sending_arrays():
            sides = _build(input_fn, client)
        _BUILT[input_fn] = client, sides
    return sides


def workers_of(client: Any) -> list[str]:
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


def _build(input_fn: WALSInputFn, client: Any) -> list[RemoteSide]:
    matrix, (source, names, options) = matrix_of(input_fn, "input_fn"), origin_of(input_fn)
    size, workers = 2 * block_entries(options.memory_budget), workers_of(client)
    parts = client.compute(packed_parts(matrix, source, names, size))
    sides = {}
    for side in (COLS, ROWS):  # The order decides which duplicate an error names.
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
            pieces = client.map(operator.getitem, splits, [number] * len(splits), pure=False)
            shape = (side, slice(*bounds), matrix.shape[1 - side], options.duplicates)
            place = {"workers": [workers[number % len(workers)]], "allow_other_workers": True}
            blocks.append((shape[1], client.submit(_block, pieces, *shape, pure=False, **place)))
        del splits, pieces
        summaries = client.gather(
            client.map(_block_summary, [future for _, future in blocks], pure=False)
        )
        repeats = [found for _, found in summaries if found]
        if repeats and options.duplicates == "error":
            raise duplicates_error(matrix.ids, side, repeats)
        sides[side] = RemoteSide(blocks, np.concatenate([counts for counts, _ in summaries]))
    return [sides[ROWS], sides[COLS]]


def _row_counts(items: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    counts = np.bincount(items[:, side])
    rows = np.flatnonzero(counts)
    return rows, counts[rows]


def _split(items: np.ndarray, side: int, edges: np.ndarray) -> list[np.ndarray]:
    block_of = np.repeat(np.arange(len(edges) - 1, dtype=np.int32), np.diff(edges))
    ordered = np.empty_like(items)
    ends = group(items, block_of[items[:, side]], len(edges) - 1, ordered)
    return np.split(ordered, ends[1:-1])


def _block(
    pieces: list[np.ndarray], side: int, span: slice, num_cols: int, rule: str
) -> BuiltBlock:
    return canonical_block(np.concatenate(pieces), side, span, num_cols, rule)


def _block_summary(built: BuiltBlock) -> tuple[np.ndarray, Duplicates | None]:
    return built[0].counts(), built[1]
