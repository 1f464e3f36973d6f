"""Counting sorts of entries into rows, and the merging of duplicates."""

from __future__ import annotations

import numpy as np

from inputfns.wals.kernels.jit import kernel
from inputfns.wals.kernels.simd import AHEAD, ONE, at, pointer, prefetch

_CACHED_ROWS = 1 << 14  # So many rows' next places stay in the cache.


@kernel
def count_entries(rows: np.ndarray, indptr: np.ndarray) -> None:
    """Turn `indptr` from zeros into the offsets of the rows."""
    for e in range(len(rows)):
        if len(indptr) > _CACHED_ROWS:
            prefetch(at(pointer(indptr), rows[min(e + AHEAD, len(rows) - 1)] + 1), ONE)
        indptr[rows[e] + 1] += 1
    for row in range(1, len(indptr)):
        indptr[row] += indptr[row - 1]


@kernel
def scatter(rows: np.ndarray, cursors: np.ndarray, items: np.ndarray, out: np.ndarray) -> None:
    """Copy each item to the next free place of its row, which `cursors` holds."""
    fetched = len(rows) - AHEAD if len(cursors) > _CACHED_ROWS else 0
    for e in range(len(rows)):
        if e < fetched:
            prefetch(at(pointer(cursors), rows[e + AHEAD]), ONE)
            prefetch(at(pointer(out), cursors[np.uint32(rows[e + AHEAD // 2])]), ONE)
        row = np.uint32(rows[e])
        out[np.uint64(cursors[row])] = items[e]
        cursors[row] += 1


@kernel
def ascends(indptr: np.ndarray, indices: np.ndarray) -> bool:
    """Return whether the indices rise strictly within every row."""
    for row in range(len(indptr) - 1):
        for e in range(indptr[row] + 1, indptr[row + 1]):
            if indices[e] <= indices[e - 1]:
                return False
    return True


@kernel
def add_counts(rows: np.ndarray, counts: np.ndarray) -> None:
    """Add each entry to the count of its row."""
    for row in rows:
        counts[np.uint32(row)] += 1


@kernel
def merge_runs(
    indptr: np.ndarray, indices: np.ndarray, numbers: np.ndarray, last: bool, mean: bool
) -> None:
    """Move to the front one number for each run of an index in a row: by default, their sum."""
    kept = 0
    for row in range(len(indptr) - 1):
        e, stop = indptr[row], indptr[row + 1]
        while e < stop:
            first, total = e, np.float64(numbers[e])
            e += 1
            while e < stop and indices[e] == indices[first]:
                total += numbers[e]
                e += 1
            numbers[kept] = numbers[e - 1] if last else total / (e - first) if mean else total
            kept += 1


@kernel
def drop_duplicates(indptr: np.ndarray, indices: np.ndarray) -> tuple[int, int]:
    """Keep one of each run of an index in a row. Return the row and index of the first run."""
    kept, start, first = 0, 0, (-1, -1)
    for row in range(len(indptr) - 1):
        for e in range(start, indptr[row + 1]):
            if e == start or indices[e] != indices[kept - 1]:
                indices[kept] = indices[e]
                kept += 1
            elif first[0] < 0:
                first = (row, indices[e] + 0)  # The sum is int64.
        start, indptr[row + 1] = indptr[row + 1], kept
    return first


@kernel
def scatter_items(
    keys: np.ndarray, cursors: np.ndarray, items: np.ndarray, out: np.ndarray
) -> None:
    """As `scatter`, for items of three or four numbers."""
    wide = items.shape[1] == 4
    for e in range(len(keys)):
        key = np.uint32(keys[e])
        to = np.uint64(cursors[key])
        cursors[key] += 1
        out[to, 0], out[to, 1], out[to, 2] = items[e, 0], items[e, 1], items[e, 2]
        if wide:
            out[to, 3] = items[e, 3]
