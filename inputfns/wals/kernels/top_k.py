"""Finds each query's k best columns, with a heap, as their scores are computed.

Each query has a heap of k columns with the worst at its root, whose score is the *bar* that another
column must reach. The columns come longest first. A score is at most the product of two lengths, so
a group of columns is skipped if it is too short to reach the bar of any query in a tile. Ties go to
the lower column. `Ranker` lays out the arrays, and calls `keep_best` from several threads.
"""

from __future__ import annotations

import numpy as np

from inputfns.wals.kernels.dense import TILE, store_products
from inputfns.wals.kernels.jit import inlined, kernel
from inputfns.wals.kernels.simd import (
    LANES,
    LINE,
    ONE,
    Pointer,
    Vector,
    any_from,
    at,
    load,
    pointer,
    prefetch,
    store,
    zeros,
)

_PANELS_CACHED = 8  # A panel holds LINE columns. So many stay in the cache while queries go by.
# The size of a vector of one panel's scores, and how many cache lines ahead a panel is fetched.
_PANEL, _LINES_AHEAD = (0,) * (LINE // LANES), 64
_SKETCH_ERROR = 2e-3  # Four times what float16 can change a product of two unit vectors by.


@inlined
def _worse(score: float, col: int, other_score: float, other_col: int) -> bool:
    """Return whether the first candidate ranks behind the other. The lower column wins a tie."""
    return score < other_score or (score == other_score and col > other_col)


@inlined
def _replace_worst(scores: Pointer, cols: Pointer, k: int, score: float, col: int) -> None:
    """Put a candidate in place of the root of a heap of `k` items, which keeps its worst there."""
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


@inlined
def _panel_scores(query: Pointer, panel: Pointer, dimension: int) -> Vector:
    """Return the scores of one query with the LINE columns of a panel."""
    sums = zeros(_PANEL)
    for step in range(dimension):
        prefetch(at(panel, (step + _LINES_AHEAD) * LINE), ONE)
        sums = sums + query[step] * load(at(panel, step * LINE), _PANEL)
    return sums


@inlined
def _reaches(scores: Pointer, bar: float) -> bool:
    """Return whether any of a panel's LINE scores is at least `bar`."""
    found = False
    for start in range(0, LINE, LANES):
        found |= any_from(load(at(scores, start), ONE), bar)
    return found


@kernel
def keep_best(
    queries: np.ndarray,
    panels: np.ndarray,
    sketch: np.ndarray,
    order: np.ndarray,
    lengths: tuple[np.ndarray, np.ndarray],
    bounds: np.ndarray,
    excluded: np.ndarray,
    banned: np.ndarray,
    scores: np.ndarray,
    cols: np.ndarray,
) -> None:
    """Fill `scores` and `cols`, [rows, k], with each query's best columns, best first.

    `queries` is `aligned`. `panels` has the factors of the columns `order`, the longest first.
    `lengths[0]` bounds the norm of each query, and `lengths[1]` that of each panel's columns, so
    that panels too short to matter are skipped. Query i skips the sorted columns
    `excluded[bounds[i, 0]:bounds[i, 1]]`, and all skip the sorted `banned`. `cols` starts at -1,
    and `scores` at what a column must exceed.

    A lone query spends its time waiting for memory, and `sketch`, unless it is empty, halves what
    is read. It has each panel divided by its length, in float16. That gives an upper bound of the
    scores, and the panel itself is read only if the bound reaches the bar.
    """
    count, k = scores.shape
    num_panels, dimension, _ = panels.shape
    width, best, chosen = queries.shape[1], pointer(scores), pointer(cols)
    span, gap = _PANELS_CACHED * LINE, dimension * LINE
    # [TILE, span]: the scores of a tile of queries with the cached panels.
    scratch = np.empty(TILE * span, np.float32)
    # The panels from `first` up to `last` meet each tile of queries, from `top` up to `bottom`.
    # Query i's heap begins at `best[i * k]`, which is its bar.
    for first in range(0, num_panels, _PANELS_CACHED):
        last = min(first + _PANELS_CACHED, num_panels)
        num_real_cols = min(span, len(order) - first * LINE)
        for top in range(0, count, TILE):
            bottom, may_enter = min(top + TILE, count), False
            for i in range(top, bottom):
                may_enter |= lengths[0][i] * lengths[1][first] >= best[i * k]
            if not may_enter:
                continue
            rows = at(pointer(queries), top * width)
            out, columns = pointer(scratch), at(pointer(panels), first * gap)
            if bottom - top == 1:
                for panel in range(first, last):  # A whole tile would be eight times the work.
                    target = at(out, (panel - first) * LINE)
                    if len(sketch):
                        rough = _panel_scores(rows, at(pointer(sketch), panel * gap), dimension)
                        store(target, (rough + _SKETCH_ERROR * lengths[0][top]) * lengths[1][panel])
                        if not _reaches(target, best[top * k]):
                            continue
                    store(target, _panel_scores(rows, at(pointer(panels), panel * gap), dimension))
            else:
                store_products(out, span, rows, width, 1, columns, dimension, gap, last - first)
            for i in range(top, bottom):
                found, heap = at(pointer(scratch), (i - top) * span), at(best, i * k)
                for start in range(0, num_real_cols, LANES):
                    if not any_from(load(at(found, start), ONE), heap[0]):
                        continue
                    for offset in range(start, min(start + LANES, num_real_cols)):
                        score, col = found[offset], order[first * LINE + offset]
                        if _worse(heap[0], chosen[i * k], score, col) and not (
                            _holds(pointer(excluded), bounds[i, 0], bounds[i, 1], col)
                            or _holds(pointer(banned), 0, len(banned), col)
                        ):
                            _replace_worst(heap, at(chosen, i * k), k, score, col)
    # Sort each heap, best first, by moving its worst item to the end again and again.
    for i in range(count):
        heap, heap_cols = at(best, i * k), at(chosen, i * k)
        for end in range(k - 1, 0, -1):
            score, col = heap[end], heap_cols[end]
            heap[end], heap_cols[end] = heap[0], heap_cols[0]
            _replace_worst(heap, heap_cols, end, score, col)
    scratch[0] = 0  # This keeps it alive for its pointers.
