"""Scores and top columns, by position and in memory that follows the size of the answer."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from inputfns.wals.kernels.dense import aligned, padded
from inputfns.wals.kernels.simd import LINE
from inputfns.wals.kernels.top_k import keep_best
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import COLS, ROWS
from inputfns.wals.resources import parallel_map, spans

_QUERIES = 512  # Rows that one task ranks.
_ROUNDING = 1.001
_PAIRS = 1 << 13  # Pairs that one task scores.


Ranking: TypeAlias = tuple[np.ndarray, np.ndarray]
"""Columns and their scores, [rows, at most k], best first. -1 fills up a short row."""


class Ranker:
    """Finds the columns whose factors have the highest products with a query, or with `cosine`
    the least angles. `columns` are the ascending positions of those that may be answered."""

    def __init__(
        self, factors: np.ndarray, columns: np.ndarray | None = None, cosine: bool = False
    ) -> None:
        order = np.arange(len(factors), dtype=np.int32) if columns is None else columns
        lengths = _lengths(factors, order)
        if cosine:
            lengths = np.where(lengths, _ROUNDING, 0)
        longest_first = np.argsort(-lengths, kind="stable")
        self._order, self._lengths = order[longest_first], lengths[longest_first[::LINE]]
        (self._count,), dimension, num_panels = order.shape, factors.shape[1], len(self._lengths)
        memory = aligned(num_panels * dimension, LINE)[: num_panels * dimension]
        self._panels = memory.reshape(num_panels, dimension, LINE)
        for offset in range(LINE):
            every = factors[self._order[offset::LINE]]
            self._panels[: len(every), :, offset] = unit_rows(every) if cosine else every

    def blank(self, count: int, k: int) -> Ranking:
        """Return a ranking in which none of so many rows has a column."""
        shape = (count, min(k, self._count))
        return np.full(shape, -1, np.int32), np.full(shape, -np.inf, np.float32)

    def top(
        self, factors: np.ndarray, rows: np.ndarray, k: int, excluded: CSRBlock | None = None
    ) -> Ranking:
        """Rank for `factors[rows]`, ties by position. Query i skips row i of `excluded`."""
        cols, scores = self.blank(len(rows), k)
        if not cols.size:
            return cols, scores
        excluded = excluded or CSRBlock.empty(len(rows), self._count)
        bounds, skipped = np.c_[excluded.indptr[:-1], excluded.indptr[1:]], excluded.indices

        def work(span: slice) -> None:
            lengths = _lengths(factors, rows[span]), self._lengths
            given = padded(factors[rows[span]]), self._panels, self._order, lengths
            keep_best(*given, bounds[span], skipped, scores[span], cols[span])

        parallel_map(work, spans(len(rows), _QUERIES))
        return cols, scores


def _lengths(factors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the norms of some rows, rounded up by more than a float32 product can be."""
    squares = np.empty(len(rows))
    for span in spans(len(rows), _PAIRS):
        part = factors[rows[span]]
        squares[span] = np.einsum("ij,ij->i", part, part, dtype=np.float64)
    return np.sqrt(squares) * _ROUNDING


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
