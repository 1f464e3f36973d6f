"""`recommend` and `recommend_new` in TensorFlow's own ops.

The graph calls no Python, so an export loads without inputfns. It must answer as those two methods
do: `_solved` mirrors `Projector`, and `ServedRanker` mirrors `Ranker`.

Rows and columns are positions in the model, or -1 if they are unknown. A gather cannot take -1, so
an unknown id reads position 0, and its result is masked afterwards.
"""

from __future__ import annotations

import dataclasses
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from inputfns.tensors.tables import KeyFinder, StoredArray
from inputfns.wals.matrices.ids import COLS, ROWS, SIDES
from inputfns.wals.serving.served_ranking import (
    MOST_IN_A_STAGE,
    Best,
    Cells,
    ServedRanker,
    best_among,
)
from inputfns.wals.solving.biases import PRIOR_WEIGHT
from inputfns.wals.solving.objective import Objective, gramian

v1 = tf.compat.v1

Named: TypeAlias = dict[str, tf.Tensor]

_SCORES = 1 << 22  # Scores that a request holds at once.


@dataclasses.dataclass(frozen=True)
class ServedModel:
    """All that an export holds. With biases, the vectors have their two columns joined on."""

    ids: tuple[np.ndarray, np.ndarray]
    vectors: tuple[np.ndarray, np.ndarray]
    objective: Objective
    mean: float | None  # The mean of the training values, or None for a model without biases.
    is_damped: bool  # Whether training had `damping`, which then acts on a history's repeats.
    k: int
    unknown: str
    candidates: np.ndarray | None  # The positions that may be answered, or None for all.
    popularity: np.ndarray | None  # Each column's entries, only if `unknown` is "popular".
    other_row_ids: np.ndarray | None
    """Row ids that have exclusions and no factors. They follow the model's rows in `excluded`."""
    excluded: tuple[np.ndarray, np.ndarray] | None
    """Each row's start and stop, with an empty last row, and the columns that those index."""


class ServedGraph:
    """Builds the ops of every signature of an export, in the current graph."""

    def __init__(self, model: ServedModel) -> None:
        self._model, self._k = model, model.k
        self._finders = list(map(KeyFinder, model.ids))
        self._other_rows = None if model.other_row_ids is None else KeyFinder(model.other_row_ids)
        self._ranker = ServedRanker(model.vectors[COLS], model.candidates, model.k)
        self._row_vectors, self._col_ids = (
            StoredArray(model.vectors[ROWS]),
            StoredArray(model.ids[COLS]),
        )
        # The number of factors, without the two columns of the biases.
        self._dimension = model.vectors[COLS].shape[1] - 2 * (model.mean is not None)
        self._gramian = gramian(model.vectors[COLS][:, : self._dimension])
        weights = model.objective.weights[COLS]
        self._col_weights = StoredArray(weights) if isinstance(weights, np.ndarray) else None
        self._excluded = model.excluded and list(map(StoredArray, model.excluded))
        if model.popularity is not None:
            allowed = (
                np.arange(len(model.popularity)) if model.candidates is None else model.candidates
            )
            order = allowed[np.argsort(-model.popularity[allowed], kind="stable")].astype(np.int32)
            self._popularity, self._most_popular = StoredArray(model.popularity), StoredArray(order)

    def signatures(self) -> dict[str, tuple[Named, Named]]:
        """Return each signature's inputs and outputs."""
        row_ids, history, candidates, col_ids = (
            v1.placeholder(tf.as_dtype(self._model.ids[side].dtype), [None], name)
            for name, side in [("asked", ROWS), ("history", COLS), ("among", COLS), ("cols", COLS)]
        )
        by_id, by_history, among = (
            {"row_ids": row_ids},
            {"history": history},
            {"candidates": candidates},
        )
        row_weight = self._model.objective.weights[ROWS]
        if isinstance(row_weight, np.ndarray):
            row_weight = by_history["row_weight"] = v1.placeholder(tf.float32, [], "row_weight")
        values = tf.ones(tf.shape(history))
        if self._model.mean is not None:
            values = by_history["values"] = v1.placeholder(tf.float32, [None], "values")
        chosen, rows = self._columns_among(candidates), self._positions(ROWS, row_ids)
        vector, seen = self._solved(history, values, row_weight)
        cols, is_known = self._positions(COLS, col_ids), tf.reshape(tf.size(seen) > 0, [1])

        def for_history(columns: tf.Tensor | None) -> Named:
            excluded = Cells(tf.zeros_like(seen), seen)
            return self._outputs(self._best(vector, is_known, columns, excluded), is_known)

        def vectors(found: tf.Tensor, is_known: tf.Tensor) -> Named:
            return {"vectors": tf.where(is_known[:, None], found, 0.0), "known": is_known}

        row_vectors = tf.gather(self._row_vectors.tensor(), tf.maximum(rows, 0))
        return {
            "serving_default": (by_id, self._for_rows(row_ids, rows, None)),
            "with_candidates": (by_id | among, self._for_rows(row_ids, rows, chosen)),
            "from_history": (by_history, for_history(None)),
            "from_history_with_candidates": (by_history | among, for_history(chosen)),
            "row_vectors": (by_id, vectors(row_vectors, rows >= 0)),
            "col_vectors": (
                {"col_ids": col_ids},
                vectors(self._ranker.vectors(tf.maximum(cols, 0)), cols >= 0),
            ),
            "history_vector": (by_history, vectors(vector, is_known)),
        }

    def _columns_among(self, ids: tf.Tensor) -> tf.Tensor:
        """Return the sorted, distinct positions of the col ids that are known and allowed."""
        cols = tf.unique(self._finders[COLS].find(ids)).y
        return tf.sort(
            tf.boolean_mask(cols, (cols >= 0) & self._ranker.allows(tf.maximum(cols, 0)))
        )

    def _positions(self, side: int, ids: tf.Tensor) -> tf.Tensor:
        """Return each id's position, or -1. With `unknown="error"`, an unknown id raises."""
        positions = self._finders[side].find(ids)
        if self._model.unknown != "error":
            return positions
        unknown = tf.boolean_mask(ids, positions < 0)
        message = [f"unknown {SIDES[side]} id", unknown, "Export with unknown='popular' or 'skip'."]
        check = tf.debugging.Assert(tf.equal(tf.size(unknown), 0), message, summarize=5)
        with tf.control_dependencies([check]):
            return tf.identity(positions)

    def _for_rows(self, ids: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor | None) -> Named:
        """Return the outputs for the row ids `ids`, whose positions are `rows`.

        `columns` are the request's candidates, or None for all. The rows are ranked in batches, one
        after another, so that a large request holds only about _SCORES scores at a time.
        """
        owners = rows  # Their rows among the exclusions, whose last is empty.
        if self._other_rows is not None:
            others = self._other_rows.find(ids)
            owners = tf.where(others >= 0, others + len(self._model.ids[ROWS]), rows)
        width = min(self._ranker.count, MOST_IN_A_STAGE) if columns is None else tf.size(columns)
        step = tf.maximum(1, _SCORES // (width + 1))
        batches = tf.maximum(1, (tf.size(rows) + step - 1) // step)

        def rank(batch: tf.Tensor, scores: tf.TensorArray, cols: tf.TensorArray) -> tuple:
            part, excluded = slice(batch * step, (batch + 1) * step), None
            if self._excluded:
                table, all_cols = (each.tensor() for each in self._excluded)
                # The remainder turns -1 into the empty last row.
                bounds = tf.gather(table, owners[part] % table.shape[0])
                entries = tf.ragged.range(bounds[:, 0], bounds[:, 1])
                excluded = Cells(
                    tf.cast(entries.value_rowids(), tf.int32), tf.gather(all_cols, entries.values)
                )
            queries = tf.gather(self._row_vectors.tensor(), tf.maximum(rows[part], 0))
            best = self._best(queries, rows[part] >= 0, columns, excluded)
            return batch + 1, scores.write(batch, best.scores), cols.write(batch, best.cols)

        parts = [
            tf.TensorArray(dtype, batches, infer_shape=False, element_shape=[None, self._k])
            for dtype in (tf.float32, tf.int32)
        ]
        _, *parts = tf.while_loop(lambda batch, *_: batch < batches, rank, [0, *parts], None, 1)
        best = Best(*(tf.reshape(part.concat(), [-1, self._k]) for part in parts))
        return self._outputs(best, rows >= 0)

    def _solved(
        self, ids: tf.Tensor, values: tf.Tensor, row_weight: float | tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Solve one row from its history. Return its vector, `[1, width]`, and its known columns.

        A column that occurs several times is one entry, with the mean of its values and the number
        of its repeats as its weight. The history `[7, 7, 9]` thus has two entries, which weigh 2
        and 1 before any damping. The system is that of `kernels/least_squares.py`, in float64.
        """
        objective, mean, found = self._model.objective, self._model.mean, self._positions(COLS, ids)
        cols, which, repeats = tf.unique_with_counts(tf.boolean_mask(found, found >= 0))
        values = tf.math.unsorted_segment_mean(values[found >= 0], which, tf.size(cols))
        vectors, repeats = (
            tf.cast(each, tf.float64) for each in (self._ranker.vectors(cols), repeats)
        )
        # With biases, `joined` gets the two numbers that follow the factors in the row's vector.
        values, joined = tf.cast(values, tf.float64), []
        if self._model.is_damped:
            repeats = tf.math.log1p(repeats) / np.log(2)
        if mean is not None:
            # A column's vector ends with 1 and its bias.
            vectors, values = vectors[:, :-2], values - mean - vectors[:, -1]
            bias = tf.reduce_sum(repeats * values) / (tf.reduce_sum(repeats) + PRIOR_WEIGHT)
            values, joined = values - bias, [[[mean + bias, 1.0]]]
        col_weights = objective.weights[COLS]
        if self._col_weights is not None:
            col_weights = tf.gather(self._col_weights.tensor(), cols)
        extra = (tf.cast(row_weight * col_weights, tf.float64) * repeats)[:, None]
        count = tf.cast(tf.size(cols), tf.float64)
        regularization = objective.row_regularization(count, len(self._model.ids[COLS]))
        system = objective.unobserved_weight * tf.constant(self._gramian)
        system += regularization * tf.eye(self._dimension, dtype=tf.float64)
        system += tf.matmul(vectors, extra * vectors, transpose_a=True)
        targets = (objective.unobserved_weight + extra) * values[:, None]
        right = tf.matmul(vectors, targets, transpose_a=True)
        factors = tf.transpose(tf.linalg.lstsq(system, right, fast=False))
        return tf.cast(tf.concat([factors, *joined], 1), tf.float32), cols

    def _best(
        self,
        queries: tf.Tensor,
        is_known: tf.Tensor,
        columns: tf.Tensor | None,
        excluded: Cells | None,
    ) -> Best:
        """Return each query's k best columns, among `columns` or else among all that are allowed.

        If the export has `unknown="popular"`, a query that is not known gets the most popular
        columns instead. Otherwise its answer means nothing, and `_outputs` blanks it.
        """
        if columns is None:
            best = self._ranker.top(queries, is_known, excluded)
        else:
            scores = tf.matmul(queries, self._ranker.vectors(columns), transpose_b=True)
            best = best_among(scores, columns, excluded, self._k)
        if self._model.popularity is None:
            return best

        def with_popular() -> Best:
            among = columns
            if among is None:  # Each excluded pair can push one more column into the answer.
                most = (
                    0
                    if excluded is None
                    else tf.reduce_max(tf.math.bincount(excluded.queries, minlength=1))
                )
                among = tf.sort(self._most_popular.tensor()[: self._k + most])
            counts = tf.gather(self._popularity.tensor(), among)
            scores = tf.tile(counts[None], [tf.shape(queries)[0], 1])
            pairs = zip(best, best_among(scores, among, excluded, self._k), strict=True)
            return Best(
                *(tf.where(is_known[:, None], by_score, popular) for by_score, popular in pairs)
            )

        return tf.cond(tf.reduce_all(is_known), lambda: best, with_popular)

    def _outputs(self, best: Best, is_known: tf.Tensor) -> Named:
        """Return a ranking as the signature's `col_ids`, `scores` and `counts`.

        A short row is filled up with the id -1 or "", and the score -inf. Popular columns that
        stand in for an unknown row's have the score NaN.
        """
        real, ids = best.scores > -np.inf, self._col_ids.tensor()
        if self._model.unknown != "popular":
            real &= is_known[:, None]
        padding = tf.constant("" if ids.dtype == tf.string else -1, ids.dtype)
        return {
            "col_ids": tf.where(real, tf.gather(ids, best.cols), padding),
            "scores": tf.where(real, tf.where(is_known[:, None], best.scores, np.nan), -np.inf),
            "counts": tf.math.count_nonzero(real, 1),
        }
