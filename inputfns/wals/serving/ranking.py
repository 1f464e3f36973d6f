"""Scores and top columns, by position and in memory that follows the size of the answer.

The full matrix of scores is never held. A `Ranker` keeps a copy of the columns' factors, longest
first. A score is at most the product of two lengths, so the kernel skips columns that are too short
to reach a query's k-th best score, which is its *bar*. Lengths are rounded up, so the answers are
exact all the same. Ties go to the lower position.
"""

from __future__ import annotations

import functools
from typing import TypeAlias

import numpy as np

from inputfns.wals.kernels.dense import aligned, padded, round_to_halves
from inputfns.wals.kernels.simd import HAS_HALVES, LINE
from inputfns.wals.kernels.top_k import keep_best
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import COLS, ROWS
from inputfns.wals.resources import parallel_map, spans

_QUERIES = 512  # Rows that one task ranks.
ROUNDING = 1.001  # Lengths are multiplied by this, so that they bound rounded scores too.
_FIRST_PANELS = 1 << 10  # The panels of longest columns that set the bar for a few queries.
_NO_COLUMNS = np.empty(0, np.int32)
_NO_SKETCH = np.empty((0, 0), np.uint16 if HAS_HALVES else np.float32)
_PAIRS = 1 << 13  # Pairs that one task scores, and rows of factors that are copied at a time.


Ranking: TypeAlias = tuple[np.ndarray, np.ndarray]
"""Columns and their scores, [rows, at most k], best first. -1 fills up a short row."""


class Ranker:
    """Finds the columns whose factors have the highest products with a query.

    `columns` are the ascending positions of those that may be answered. With `cosine`, each is
    scaled to length 1, so the best have the least angles.

    `_order` has the columns' positions, longest first. `_panels` has their factors in that order,
    as `[panels, dimension, LINE]`, and `_lengths` the length of each panel's longest column.
    """

    def __init__(
        self, factors: np.ndarray, columns: np.ndarray | None = None, cosine: bool = False
    ) -> None:
        order = np.arange(len(factors), dtype=np.int32) if columns is None else columns
        lengths = lengths_of(factors, order)
        if cosine:
            lengths = np.where(lengths, ROUNDING, 0)
        longest_first = np.argsort(-lengths, kind="stable")
        self._order, self._lengths = order[longest_first], lengths[longest_first[::LINE]]
        (self._count,), dimension, num_panels = order.shape, factors.shape[1], len(self._lengths)
        memory = aligned(num_panels * dimension, LINE)[: num_panels * dimension]
        self._panels = memory.reshape(num_panels, dimension, LINE)
        for span in spans(num_panels, _PAIRS // LINE):
            some = factors[self._order[span.start * LINE : span.stop * LINE]]
            whole = np.zeros(((span.stop - span.start) * LINE, dimension), np.float32)
            whole[: len(some)] = unit_rows(some) if cosine else some
            self._panels[span] = whole.reshape(-1, LINE, dimension).swapaxes(1, 2)

    @functools.cached_property
    def _sketch(self) -> np.ndarray:
        """Each panel divided by its length, in float16. `keep_best` reads it for a lone query."""
        flat = self._panels.reshape(len(self._panels), -1)
        sketch, lengths = np.empty(flat.shape, np.uint16), np.where(self._lengths, self._lengths, 1)
        for span in spans(len(flat), _PAIRS // LINE):
            round_to_halves((flat[span] / lengths[span, None]).astype(np.float32), sketch[span])
        return sketch

    def top(
        self,
        factors: np.ndarray,
        rows: np.ndarray,
        k: int,
        excluded: CSRBlock | None = None,
        banned: np.ndarray = _NO_COLUMNS,
    ) -> Ranking:
        """Return the k best columns for each of the queries `factors[rows]`, ties by position.

        Query i skips row i of `excluded`, and all skip the ascending positions `banned`. The result
        is narrower than k if the ranker has fewer columns.
        """
        cols, scores = blank(len(rows), min(k, self._count))
        if not cols.size:
            return cols, scores
        excluded = excluded or CSRBlock.empty(len(rows), self._count)
        bounds = np.stack([excluded.indptr[:-1], excluded.indptr[1:]], axis=1)

        def rank(
            span: slice, panels: slice, best: Ranking, sketch: np.ndarray = _NO_SKETCH
        ) -> Ranking:
            """Fill and return `best`, for the queries in `span` and the columns in `panels`."""
            lengths = lengths_of(factors, rows[span]), self._lengths[panels]
            order = self._order[panels.start * LINE : panels.stop * LINE]
            arrays = (
                padded(factors[rows[span]]),
                self._panels[panels],
                sketch[panels],
                order,
                lengths,
            )
            keep_best(*arrays, bounds[span], excluded.indices, banned, best[1], best[0])
            return best

        panels = len(self._lengths)
        if len(rows) > _QUERIES or panels <= 2 * _FIRST_PANELS:
            every = slice(0, panels)
            parallel_map(lambda s: rank(s, every, (cols[s], scores[s])), spans(len(rows), _QUERIES))
            return cols, scores
        # A few queries would keep one thread busy. So the longest columns set a bar, and if others
        # may still pass it, the threads share those out.
        everyone = slice(0, len(rows))
        found = [rank(everyone, slice(0, _FIRST_PANELS), (cols, scores))]
        if not (lengths_of(factors, rows) * self._lengths[_FIRST_PANELS] >= scores[:, -1]).any():
            return cols, scores
        # The bar is just below the k-th score, since a tie may still win by its position.
        bar = np.repeat(np.nextafter(scores[:, -1:], np.float32(-np.inf)), cols.shape[1], axis=1)
        sketch = self._sketch if len(rows) == 1 and HAS_HALVES else _NO_SKETCH
        parts = spans(panels, 8 * _FIRST_PANELS, start=_FIRST_PANELS)
        found += parallel_map(
            lambda part: rank(everyone, part, (np.full_like(cols, -1), bar.copy()), sketch), parts
        )
        all_cols, all_scores = map(np.hstack, zip(*found, strict=True))
        all_scores[all_cols < 0] = -np.inf
        order = np.lexsort((all_cols, -all_scores))[:, : cols.shape[1]]
        return np.take_along_axis(all_cols, order, 1), np.take_along_axis(all_scores, order, 1)


def blank(count: int, k: int) -> Ranking:
    """Return a ranking in which none of so many rows has a column."""
    return np.full((count, k), -1, np.int32), np.full((count, k), -np.inf, np.float32)


def lengths_of(factors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the norms of some rows, rounded up by more than the error of a float32 product."""
    squares = np.empty(len(rows))
    for span in spans(len(rows), _PAIRS):
        part = factors[rows[span]]
        squares[span] = np.einsum("ij,ij->i", part, part, dtype=np.float64)
    return np.sqrt(squares) * ROUNDING


def unit_rows(factors: np.ndarray) -> np.ndarray:
    """Return each row at length 1, so that products are cosines. Zeros stay zeros."""
    result = np.empty_like(factors)
    for span in spans(len(factors), _PAIRS):
        rows = factors[span].astype(np.float64)  # Squares of float32 may underflow.
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        result[span] = rows / np.where(lengths, lengths, 1)
    return result


def pair_scores(
    factors: tuple[np.ndarray, np.ndarray], rows: np.ndarray, cols: np.ndarray
) -> np.ndarray:
    """Return the model's value at each `(rows[i], cols[i])`."""
    scores = np.empty(len(rows), np.float32)

    def work(span: slice) -> None:
        scores[span] = np.einsum("ij,ij->i", factors[ROWS][rows[span]], factors[COLS][cols[span]])

    parallel_map(work, spans(len(rows), _PAIRS))
    return scores
