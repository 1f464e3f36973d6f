"""Finds each query's k best columns, with a heap, as their scores are computed."""

from __future__ import annotations

import numpy as np

from inputfns.wals.kernels.dense import TILE, tile
from inputfns.wals.kernels.jit import inlined, kernel
from inputfns.wals.kernels.simd import LANES, Pointer, any_above, at, lane, pointer

_PANELS_CACHED = 64  # A panel holds LANES columns. So many stay in the cache while queries go by.


@inlined
def _worse(score: float, col: int, other_score: float, other_col: int) -> bool:
    return score < other_score or (score == other_score and col > other_col)


@inlined
def _replace_worst(scores: Pointer, cols: Pointer, k: int, score: float, col: int) -> None:
    """Put a candidate in place of the root of a heap that keeps its worst item there."""
    node = 0
    while 2 * node + 1 < k:
        child = 2 * node + 1
        if child + 1 < k and _worse(scores[child + 1], cols[child + 1], scores[child], cols[child]):
            child += 1
        if not _worse(scores[child], cols[child], score, col):
            break
        scores[node], cols[node] = scores[child], cols[child]
        node = child
    scores[node], cols[node] = score, col


@inlined
def _holds(items: Pointer, low: int, end: int, item: int) -> bool:
    """Return whether the sorted `items[low:end]` hold the item."""
    high = end
    while low < high:
        middle = (low + high) // 2
        if items[middle] < item:
            low = middle + 1
        else:
            high = middle
    return low < end and items[low] == item


@kernel
def keep_best(
    queries: np.ndarray,
    panels: np.ndarray,
    num_cols: int,
    bounds: np.ndarray,
    excluded: np.ndarray,
    scores: np.ndarray,
    cols: np.ndarray,
) -> None:
    """Fill `scores` and `cols`, [rows, k], with each query's best columns, in no order.

    `queries` is `aligned`. `panels` is [panels, dimension, LANES]: the columns' factors. Query i
    skips the sorted columns `excluded[bounds[i, 0]:bounds[i, 1]]`. `scores` starts at -inf.
    """
    count, k = scores.shape
    num_panels, dimension, _ = panels.shape
    width, best, chosen = queries.shape[1], pointer(scores), pointer(cols)
    for first in range(0, num_panels, _PANELS_CACHED):
        for top in range(0, count, TILE):
            rows = at(pointer(queries), top * width)
            for panel in range(first, min(first + _PANELS_CACHED, num_panels)):
                columns = at(pointer(panels), panel * dimension * LANES)
                i = top
                for register in tile(rows, width, 1, columns, LANES, dimension):
                    if i < count and any_above(register, best[i * k]):
                        for offset in range(min(LANES, num_cols - panel * LANES)):
                            score, col = lane(register, offset), panel * LANES + offset
                            if score > best[i * k] and not _holds(
                                pointer(excluded), bounds[i, 0], bounds[i, 1], col
                            ):
                                _replace_worst(at(best, i * k), at(chosen, i * k), k, score, col)
                    i += 1
