"""Finds the best columns with TensorFlow's own ops, and prunes as `Ranker` does.

The columns are stored longest first, in *stages* that double in size up to a limit. A score is at
most the product of the two lengths. So once the longest column of a stage cannot reach any query's
k-th best score, that stage and all after it are skipped. Within a stage the columns are in the
order of their positions, so ties go to the lower one, as they do in Python.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from inputfns.tensors.tables import StoredArray
from inputfns.wals.serving.ranking import ROUNDING, lengths_of

_FIRST_STAGE, MOST_IN_A_STAGE = 1 << 11, 1 << 17


class Cells(NamedTuple):
    """The pairs that are not to be answered: query number `queries[i]` skips column `cols[i]`."""

    queries: tf.Tensor
    cols: tf.Tensor


class Best(NamedTuple):
    """[queries, k], best first. A score of -inf fills up a short row."""

    scores: tf.Tensor
    cols: tf.Tensor


class ServedRanker:
    """Holds the columns' vectors by stage, and builds the ops that rank them.

    The stages have 2,048 columns, then 2,048, 4,096, 8,192 and so on, up to MOST_IN_A_STAGE.
    `_edges` has their bounds, and `_longest` the greatest length in each, followed by a 0 for the
    loop's last test. `_order` maps a stored row to its column, and `_places` a column to its stored
    row. The first `count` stored rows are the allowed columns.
    """

    def __init__(self, vectors: np.ndarray, columns: np.ndarray | None, k: int) -> None:
        """`columns` are the only ones that `top` may give. The others are stored behind them."""
        every = np.arange(len(vectors), dtype=np.int32)
        columns = every if columns is None else columns
        lengths = lengths_of(vectors, columns)
        longest_first = np.argsort(-lengths, kind="stable")
        edges = [0]
        while edges[-1] < len(columns):
            size = min(max(edges[-1], _FIRST_STAGE), MOST_IN_A_STAGE)
            edges.append(min(edges[-1] + size, len(columns)))
        stages = [np.sort(columns[longest_first[a:b]]) for a, b in itertools.pairwise(edges)]
        order = np.concatenate([*stages, np.setdiff1d(every, columns, assume_unique=True)])
        self._k, self._edges, self.count = k, np.array(edges, np.int32), len(columns)
        self._longest = np.append(lengths[longest_first[edges[:-1]]] * ROUNDING, 0).astype(
            np.float32
        )
        self._order, self._vectors = StoredArray(order), StoredArray(vectors[order])
        self._places = StoredArray(np.argsort(order).astype(np.int32))

    def vectors(self, cols: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._vectors.tensor(), tf.gather(self._places.tensor(), cols))

    def allows(self, cols: tf.Tensor) -> tf.Tensor:
        """Return whether each of these columns is among those that `top` may give."""
        return tf.gather(self._places.tensor(), cols) < self.count

    def top(self, queries: tf.Tensor, is_wanted: tf.Tensor, excluded: Cells | None) -> Best:
        """Return each query's k best allowed columns.

        A query that `is_wanted` does not mark never keeps the search going, so its answer is
        arbitrary.
        """
        vectors, order, k = self._vectors.tensor(), self._order.tensor(), self._k
        edges, longest, lengths = (
            tf.constant(self._edges),
            tf.constant(self._longest),
            tf.norm(queries, axis=1),
        )
        places = excluded and tf.gather(self._places.tensor(), excluded.cols)

        def may_improve(stage: tf.Tensor, best: Best) -> tf.Tensor:
            may_enter = lengths * tf.gather(longest, stage) >= best.scores[:, -1]
            return (stage < len(self._edges) - 1) & tf.reduce_any(is_wanted & may_enter)

        def with_stage(stage: tf.Tensor, best: Best) -> tuple[tf.Tensor, Best]:
            start, stop = tf.gather(edges, stage), tf.gather(edges, stage + 1)
            scores = tf.matmul(queries, vectors[start:stop], transpose_b=True)
            if excluded is not None:
                scores = _without(scores, excluded.queries, places - start)
            stage_best = tf.math.top_k(scores, tf.minimum(k, stop - start))
            scores = tf.concat([best.scores, stage_best.values], 1)
            cols = tf.concat([best.cols, tf.gather(order, start + stage_best.indices)], 1)
            # `top_k` gives a tie to the earlier item, so the two lists are put in column order.
            by_position = tf.argsort(cols)
            merged = tf.math.top_k(tf.gather(scores, by_position, batch_dims=1), k)
            chosen = tf.gather(by_position, merged.indices, batch_dims=1)
            found = Best(merged.values, tf.gather(cols, chosen, batch_dims=1))
            return stage + 1, Best(
                *(tf.ensure_shape(each, [queries.shape[0], k]) for each in found)
            )

        shape = [tf.shape(queries)[0], k]
        none = tf.fill(shape, -np.inf), tf.zeros(shape, tf.int32)
        none = Best(*(tf.ensure_shape(each, [queries.shape[0], k]) for each in none))
        return tf.while_loop(may_improve, with_stage, (0, none), parallel_iterations=1)[1]


def best_among(scores: tf.Tensor, columns: tf.Tensor, excluded: Cells | None, k: int) -> Best:
    """Rank some columns, which ascend, by their scores [queries, columns]."""
    if excluded is not None:
        left, right = (tf.searchsorted(columns, excluded.cols, side) for side in ("left", "right"))
        scores = _without(scores, excluded.queries, tf.where(left < right, left, -1))
    # The padding lets `top_k` give k answers even if there are fewer columns.
    best = tf.math.top_k(tf.pad(scores, [[0, 0], [0, k]], constant_values=-np.inf), k)
    return Best(best.values, tf.gather(tf.pad(columns, [[0, k]]), best.indices))


def _without(scores: tf.Tensor, queries: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Return the scores with -inf at each `(queries[i], places[i])` that lies within them."""
    inside = tf.where((places >= 0) & (places < tf.shape(scores)[1]))[:, 0]
    cells = tf.gather(tf.stack([queries, places], 1), inside)
    return tf.tensor_scatter_nd_update(scores, cells, tf.fill(tf.shape(inside), -np.inf))
