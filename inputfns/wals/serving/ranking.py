"""Scores and top columns, by position and in memory that follows the size of the answer."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from inputfns.support.threads import thread_map
from inputfns.wals.kernels.dense import aligned, padded, round_up
from inputfns.wals.kernels.simd import LANES
from inputfns.wals.kernels.top_k import keep_best
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.matrix import COLS, ROWS
from inputfns.wals.parallelism import spans, thread_count

_QUERIES = 512  # Rows that one task ranks.
_PAIRS = 1 << 13  # Pairs that one task scores.


class Exclusions(NamedTuple):
    """Query i must not get the sorted columns `cols[bounds[i, 0]:bounds[i, 1]]`."""

    bounds: np.ndarray
    cols: np.ndarray

    @classmethod
    def none(cls, queries: int) -> Exclusions:
        return cls(np.zeros((queries, 2), np.int64), np.empty(0, np.int32))

    @classmethod
    def of(cls, block: CSRBlock) -> Exclusions:
        """Return the entries of a block that has a row for each query."""
        return cls(np.column_stack([block.indptr[:-1], block.indptr[1:]]), block.indices)

    @classmethod
    def one_each(cls, cols: np.ndarray) -> Exclusions:
        return cls(np.arange(len(cols))[:, None] + [0, 1], cols.astype(np.int32))


class Ranker:
    """Finds the columns whose factors have the highest products with a query."""

    def __init__(self, factors: np.ndarray) -> None:
        self._count, dimension = factors.shape
        registers = round_up(self._count, LANES) // LANES
        memory = aligned(registers, dimension * LANES).ravel()[: registers * dimension * LANES]
        self._panels = memory.reshape(registers, dimension, LANES)
        for offset in range(LANES):
            every = factors[offset::LANES]
            self._panels[: len(every), :, offset] = every

    def top(
        self, factors: np.ndarray, rows: np.ndarray, k: int, exclusions: Exclusions
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns and scores for `factors[rows]`, best first, ties by position.

        Both are [rows, at most k]. Where a row has too few columns left, the rest are -1.
        """
        shape = (len(rows), min(k, self._count))
        cols, scores = np.full(shape, -1, np.int32), np.full(shape, -np.inf, np.float32)

        def work(span: slice) -> None:
            queries, bounds = padded(factors[rows[span]]), exclusions.bounds[span]
            best, chosen = scores[span], cols[span]
            keep_best(queries, self._panels, self._count, bounds, exclusions.cols, best, chosen)
            order = np.lexsort((chosen, -best))
            cols[span] = np.take_along_axis(chosen, order, 1)
            scores[span] = np.take_along_axis(best, order, 1)

        thread_map(work, spans(len(rows), _QUERIES), thread_count())
        return cols, scores


def directions(factors: np.ndarray) -> np.ndarray:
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

    thread_map(work, spans(len(rows), _PAIRS), thread_count())
    return scores
