"""Counting sorts of entries into rows, and the merging of duplicates.

A counting sort has two parts: `count_entries` finds where each row begins, and `scatter` copies the
entries there. It is stable, so a row's entries keep their order. Indices are cast to unsigned types
so that Numba leaves out its check for negative ones.
"""

from __future__ import annotations

import numpy as np

from inputfns.wals.kernels.jit import kernel
from inputfns.wals.kernels.simd import AHEAD, ONE, at, pointer, prefetch

_CACHED_ROWS = 1 << 14  # Up to this many rows, the cursors stay in the cache unaided.


@kernel
def count_entries(rows: np.ndarray, indptr: np.ndarray) -> None:
    """Turn `indptr` from zeros into the offsets of the rows.

    For a matrix of three rows, the entries' rows `[2, 0, 2]` give `[0, 1, 1, 3]`.
    """
    for e in range(len(rows)):
        if len(indptr) > _CACHED_ROWS:
            prefetch(at(pointer(indptr), rows[min(e + AHEAD, len(rows) - 1)] + 1), ONE)
        indptr[rows[e] + 1] += 1
    for row in range(1, len(indptr)):
        indptr[row] += indptr[row - 1]


@kernel
def scatter(rows: np.ndarray, cursors: np.ndarray, items: np.ndarray, out: np.ndarray) -> None:
    """Copy each item to `out`, at the cursor of its row, and advance that cursor.

    `cursors` begins as a copy of the rows' offsets. With the rows `[2, 0, 2]` and the cursors
    `[0, 1, 1]`, the items a, b, c become b, a, c.
    """
    # The entries before `fetched` prefetch for later ones: first a cursor, then where it points.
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
    """Merge the numbers of neighbouring entries that have one index, and move them to the front.

    A row with the indices `[2, 2, 5]` and the numbers `[1, 3, 7]` gets `[4, 7]`. With `last` it
    gets `[3, 7]`, and with `mean` `[2, 7]`. `indptr` and `indices` stay as they are, so this can be
    called for the values and for the weights before `drop_duplicates`.
    """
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
    """Keep one of each row's equal neighbouring indices, and update `indptr`, both in place.

    Returns the row and the index of the first duplicate, or (-1, -1) if there is none.
    """
    kept, start, first = 0, 0, (-1, -1)
    for row in range(len(indptr) - 1):
        for e in range(start, indptr[row + 1]):
            if e == start or indices[e] != indices[kept - 1]:
                indices[kept] = indices[e]
                kept += 1
            elif first[0] < 0:
                first = (row, indices[e] + 0)  # Adding 0 makes it int64, like the -1.
        start, indptr[row + 1] = indptr[row + 1], kept
    return first


@kernel
def scatter_items(
    keys: np.ndarray, cursors: np.ndarray, items: np.ndarray, out: np.ndarray
) -> None:
    """Do as `scatter` does, for packed entries: `items` is `[entries, 3]` or `[entries, 4]`."""
    wide = items.shape[1] == 4
    for e in range(len(keys)):
        key = np.uint32(keys[e])
        to = np.uint64(cursors[key])
        cursors[key] += 1
        out[to, 0], out[to, 1], out[to, 2] = items[e, 0], items[e, 1], items[e, 2]
        if wide:
            out[to, 3] = items[e, 3]
