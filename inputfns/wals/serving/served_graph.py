"""`recommend` and `recommend_new` in TensorFlow's own ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from inputfns.wals.matrices.ids import ROWS
from inputfns.wals.solving.objective import Objective

v1 = tf.compat.v1

Named: TypeAlias = dict[str, tf.Tensor]

_SCORES = 1 << 22  # Scores that a request holds at once.


class ServedGraph:
    """`stored` has the variables. Rows and columns are positions in them, or -1 if unknown."""

    def __init__(
        self, stored: Mapping[str, tf.Variable], objective: Objective, k: int, unknown: str
    ) -> None:
        self._stored, self._objective, self._k, self._unknown = stored, objective, k, unknown
        self._find = {name: _finder(stored[name]) for name in stored if name.endswith("_ids")}

    def signatures(self) -> dict[str, tuple[Named, Named]]:
        """Return each signature's inputs and outputs."""
        row_ids, history, candidates = (
            v1.placeholder(self._stored[kind].dtype, [None], name)
            for name, kind in [("asked", "row_ids"), ("history", "col_ids"), ("among", "col_ids")]
        )
        by_id, by_history = {"row_ids": row_ids}, {"history": history}
        row_weight = self._objective.weights[ROWS]
        if isinstance(row_weight, np.ndarray):
            row_weight = by_history["row_weight"] = v1.placeholder(tf.float32, [], "row_weight")
        usual, among = self._stored.get("candidates"), {"candidates": candidates}
        chosen = self._columns_among(candidates)
        return {
            "serving_default": (by_id, self._for_rows(row_ids, usual)),
            "with_candidates": (by_id | among, self._for_rows(row_ids, chosen)),
            "from_history": (by_history, self._for_history(history, row_weight, usual)),
            "from_history_with_candidates": (
                by_history | among,
                self._for_history(history, row_weight, chosen),
            ),
        }

    def _columns_among(self, ids: tf.Tensor) -> tf.Tensor:
        cols = tf.unique(self._find["col_ids"](ids)).y
        if "candidates" in self._stored:
            cols = tf.boolean_mask(cols, _places(self._stored["candidates"], cols) >= 0)
        return tf.sort(tf.boolean_mask(cols, cols >= 0))

    def _positions(self, side: str, ids: tf.Tensor) -> tf.Tensor:
        positions = self._find[f"{side}_ids"](ids)
        if self._unknown != "error":
            return positions
        unknown = tf.boolean_mask(ids, positions < 0)
        message = [f"unknown {side} id", unknown, "Export with unknown='popular' or 'skip'."]
        check = tf.debugging.Assert(tf.equal(tf.size(unknown), 0), message, summarize=5)
        with tf.control_dependencies([check]):
            return tf.identity(positions)

    def _for_rows(self, ids: tf.Tensor, columns: tf.Tensor | None) -> Named:
        stored, rows = self._stored, self._positions("row", ids)
        owners = rows  # Their rows of "excluded_bounds", whose last is empty.
        if "other_row_ids" in stored:
            others = self._find["other_row_ids"](ids)
            owners = tf.where(others >= 0, others + stored["row_ids"].shape[0], rows)
        step = max(1, _SCORES // stored["col_factors"].shape[0])
        batches = tf.maximum(1, (tf.size(rows) + step - 1) // step)

        def rank(batch: tf.Tensor, scores: tf.TensorArray, cols: tf.TensorArray) -> tuple:
            part, excluded = slice(batch * step, (batch + 1) * step), None
            if "excluded_cols" in stored:
                table = stored["excluded_bounds"]
                bounds = tf.gather(table, owners[part] % table.shape[0])
                entries = tf.ragged.range(bounds[:, 0], bounds[:, 1])
                excluded = (
                    entries.value_rowids(),
                    tf.gather(stored["excluded_cols"], entries.values),
                )
            queries = tf.gather(stored["row_factors"], tf.maximum(rows[part], 0))
            best = self._best(queries, rows[part] >= 0, columns, excluded)
            return batch + 1, scores.write(batch, best[0]), cols.write(batch, best[1])

        parts = [
            tf.TensorArray(dtype, batches, infer_shape=False, element_shape=[None, self._k])
            for dtype in (tf.float32, tf.int32)
        ]
        _, *parts = tf.while_loop(lambda batch, *_: batch < batches, rank, [0, *parts], None, 1)
        scores, cols = (tf.reshape(part.concat(), [-1, self._k]) for part in parts)
        return self._outputs(scores, cols, rows >= 0)

    def _for_history(
        self, ids: tf.Tensor, row_weight: float | tf.Tensor, columns: tf.Tensor | None
    ) -> Named:
        """Solve one row, whose entries have the value 1, and weigh as often as they occur."""
        stored, objective, found = self._stored, self._objective, self._positions("col", ids)
        cols, _, repeats = tf.unique_with_counts(tf.boolean_mask(found, found >= 0))
        vectors = tf.cast(tf.gather(stored["col_factors"], cols), tf.float64)
        extra = row_weight * tf.gather(stored["col_weights"], cols) * tf.cast(repeats, tf.float32)
        extra = tf.cast(extra, tf.float64)[:, None]
        (num_cols, dimension), count = stored["col_factors"].shape, tf.size(cols)
        regularization = objective.row_regularization(tf.cast(count, tf.float64), num_cols)
        system = objective.unobserved_weight * stored["gramian"]
        system += regularization * tf.eye(dimension, dtype=tf.float64)
        system += tf.matmul(vectors, extra * vectors, transpose_a=True)
        right = tf.matmul(vectors, objective.unobserved_weight + extra, transpose_a=True)
        query = tf.cast(tf.transpose(tf.linalg.lstsq(system, right, fast=False)), tf.float32)
        is_known, excluded = tf.reshape(count > 0, [1]), (tf.zeros([count], tf.int64), cols)
        return self._outputs(*self._best(query, is_known, columns, excluded), is_known)

    def _best(
        self,
        queries: tf.Tensor,
        is_known: tf.Tensor,
        columns: tf.Tensor | None,
        excluded: tuple[tf.Tensor, tf.Tensor] | None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the k best scores, padded with -inf, and their columns."""

        def of_columns(name: str) -> tf.Tensor:
            every = self._stored[name]
            return every if columns is None else tf.gather(every, columns)

        scores = tf.matmul(queries, of_columns("col_factors"), transpose_b=True)
        if "popularity" in self._stored:
            scores = tf.where(is_known[:, None], scores, of_columns("popularity"))
        if excluded is not None:
            places = excluded[1] if columns is None else _places(columns, excluded[1])
            cells = tf.stack([excluded[0], tf.cast(places, tf.int64)], 1)
            cells = tf.boolean_mask(cells, places >= 0)
            scores = tf.tensor_scatter_nd_update(
                scores, cells, tf.fill([tf.shape(cells)[0]], -np.inf)
            )
        if columns is None:
            return tf.math.top_k(scores, self._k)
        best = tf.math.top_k(
            tf.pad(scores, [[0, 0], [0, self._k]], constant_values=-np.inf), self._k
        )
        return best.values, tf.gather(tf.pad(columns, [[0, self._k]]), best.indices)

    def _outputs(self, scores: tf.Tensor, cols: tf.Tensor, is_known: tf.Tensor) -> Named:
        real, ids = scores > -np.inf, self._stored["col_ids"]
        if self._unknown != "popular":
            real &= is_known[:, None]
        padding = tf.constant("" if ids.dtype == tf.string else -1, ids.dtype)
        return {
            "col_ids": tf.where(real, tf.gather(ids, cols), padding),
            "scores": tf.where(real, tf.where(is_known[:, None], scores, np.nan), -np.inf),
            "counts": tf.math.count_nonzero(real, 1),
        }


def _finder(ids: tf.Variable) -> Callable[[tf.Tensor], tf.Tensor]:
    """Return a function that gives the int32 position of each id."""
    if ids.dtype != tf.string:
        return lambda asked: _places(ids, asked)
    pairs = tf.lookup.KeyValueTensorInitializer(ids, tf.range(ids.shape[0]))
    return v1.lookup.StaticHashTable(pairs, -1).lookup


def _places(ascending: tf.Tensor, asked: tf.Tensor) -> tf.Tensor:
    left, right = (tf.searchsorted(ascending, asked, side) for side in ("left", "right"))
    return tf.where(left < right, left, -1)
