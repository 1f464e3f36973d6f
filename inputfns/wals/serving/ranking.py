"""Scores and top columns, by position and in memory that follows the size of the answer."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from inputfns.wals.kernels.dense import aligned, padded, round_up
from inputfns.wals.kernels.simd import LANES
from inputfns.wals.kernels.top_k import keep_best
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import COLS, ROWS
from inputfns.wals.resources import parallel_map, spans

_QUERIES = 512  # Rows that one task ranks.
_PAIRS = 1 << 13  # Pairs that one task scores.


Ranking: TypeAlias = tuple[np.ndarray, np.ndarray]
"""Columns and their scores, [rows, at most k], best first. -1 fills up a short row."""


class Ranker:
    """Finds the columns whose factors have the highest products with a query, or with `cosine`
    the least angles. `columns` are the ascending positions of those that may be answered."""

    def __init__(
        self, factors: np.ndarray, columns: np.ndarray | None = None, cosine: bool = False
    ) -> None:
        self._columns, self._places = columns, None
        if columns is not None:
            self._places = np.full(len(factors), -1, np.int32)
            self._places[columns] = np.arange(len(columns))
            factors = factors[columns]
        factors = unit_rows(factors) if cosine else factors
        self._count, dimension = factors.shape
        num_panels = round_up(self._count, LANES) // LANES
        memory = aligned(num_panels, dimension * LANES).ravel()[: num_panels * dimension * LANES]
        self._panels = memory.reshape(num_panels, dimension, LANES)
        for offset in range(LANES):
            every = factors[offset::LANES]
            self._panels[: len(every), :, offset] = every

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
        if self._places is not None:
            excluded = excluded.renumbered(self._places, self._count)
        bounds, skipped = np.c_[excluded.indptr[:-1], excluded.indptr[1:]], excluded.indices

        def work(span: slice) -> None:
            queries, best, chosen = padded(factors[rows[span]]), scores[span], cols[span]
            keep_best(queries, self._panels, self._count, bounds[span], skipped, best, chosen)
            order = np.lexsort((chosen, -best))
            cols[span] = np.take_along_axis(chosen, order, 1)
            scores[span] = np.take_along_axis(best, order, 1)

        parallel_map(work, spans(len(rows), _QUERIES))
        if self._columns is not None:
            cols = np.where(cols < 0, cols, self._columns[cols])
        return cols, scores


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
