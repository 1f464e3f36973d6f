"""A fitted model's answers, in the user's own ids."""

from __future__ import annotations

import abc
import os

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from inputfns.errors import InputError
from inputfns.support.arguments import one_of, whole_number
from inputfns.wals.inputs.adapter import ReindexedMatrix
from inputfns.wals.inputs.input_fn import WALSInputFn, matrix_of
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import COLS, ROWS, SIDES, UNKNOWN_ID_REMEDY, IdList, as_index
from inputfns.wals.serving.evaluation import mean_metrics
from inputfns.wals.serving.ranking import Ranker, pair_scores, unit_rows
from inputfns.wals.solving.objective import Objective, Weights, checked_weights, take_weights
from inputfns.wals.solving.solver import Projector
from inputfns.wals.training.state import ModelState


class Recommender(abc.ABC):
    """The methods of `WALSMatrixFactorization` that read its factors."""

    _objective: Objective

    @abc.abstractmethod
    def _fitted(self) -> ModelState:
        """Return the state, or raise an error that says to fit first."""

    def _clear_caches(self) -> None:
        """Drop what was derived from the factors, which have changed."""
        self._rankers: dict[tuple[int, bool], Ranker] = {}
        self._projector: Projector | None = None

    def score(self, row_ids: IdList, col_ids: IdList) -> np.ndarray:
        """Return the model's value for each pair `(row_ids[i], col_ids[i])`."""
        rows, cols = self._positions(ROWS, row_ids), self._positions(COLS, col_ids)
        if len(rows) != len(cols):
            raise InputError(
                f"score got {len(rows):,} row ids and {len(cols):,} col ids.",
                "Give one of each for every pair.",
            )
        return pair_scores(self._fitted().factors, rows, cols)

    def recommend(
        self, row_ids: IdList, k: int = 10, exclude: WALSInputFn | None = None
    ) -> pd.DataFrame:
        """Return each row's `k` best columns: `row_id`, `col_id`, `score` and `rank`, from 1.

        Pairs stored in `exclude`, such as the training input, are left out. A row with fewer
        than `k` columns left gets those.
        """
        state, k = self._fitted(), whole_number("k", k)
        rows = self._positions(ROWS, row_ids)
        best = self._top(rows, k, self._excluded(exclude))
        return _table("row_id", state.ids[ROWS].index[rows], "col_id", state.ids[COLS].index, *best)

    def recommend_new(
        self,
        history: WALSInputFn,
        k: int = 10,
        *,
        row_weights: ArrayLike | None = None,
        unknown: str = "error",
    ) -> pd.DataFrame:
        """Recommend for rows that are new or have changed, from their entries alone.

        Each row is solved as training would solve it, and its history is left out. The model does
        not change. A row with no entry in a known column gets no recommendations.

        Args:
            history: All the entries of those rows, with values and weights as in training.
            k: Columns for each row.
            row_weights: A number, or one for each of `history.row_ids`. None means the model's.
            unknown: For columns that the model lacks: "error", or "skip" their entries.
        """
        state, k = self._fitted(), whole_number("k", k)
        matched = self._reindexed(history, "history")
        ids = matched.matrix.ids
        if one_of("unknown", unknown, ("error", "skip")) == "error":
            matched.require_known(COLS, "Pass unknown='skip' to use the rest of the history.")
        weights = self._history_weights(ids[ROWS].index, row_weights)
        self._projector = self._projector or Projector(state.factors[COLS], self._objective, ROWS)
        cols, scores = self._empty_ranking(len(ids[ROWS]), k)
        for which, block in matched.select(np.arange(len(cols))):
            factors = self._projector.project(block, take_weights(weights, which))
            queries = np.arange(len(which))
            cols[which], scores[which] = self._ranker(COLS).top(factors, queries, k, block)
            cols[which[block.counts() == 0]] = -1
        return _table("row_id", ids[ROWS].index, "col_id", state.ids[COLS].index, cols, scores)

    def similar_rows(self, row_ids: IdList, k: int = 10) -> pd.DataFrame:
        """Return each row's `k` nearest others: `row_id`, `similar_id`, `score` and `rank`.

        The score is the cosine of their factors, and 0 where either's are all zeros.
        """
        return self._similar(ROWS, row_ids, k)

    def similar_cols(self, col_ids: IdList, k: int = 10) -> pd.DataFrame:
        """Return `col_id`, `similar_id`, `score` and `rank`, as `similar_rows` does for rows."""
        return self._similar(COLS, col_ids, k)

    def ranking_metrics(
        self,
        test: WALSInputFn,
        k: int = 10,
        exclude: WALSInputFn | None = None,
        *,
        unknown: str = "miss",
    ) -> dict[str, float]:
        """Compare `recommend(..., k, exclude)` with the pairs in `test`, whatever their values.

        Returns `recall`, `precision`, `ndcg`, `map` and `hit_rate`, as means over `rows` rows.
        `unknown_rows` and `unknown_entries` count what in `test` has an id that the model lacks.
        Each such entry is a "miss", so an unknown row scores 0, unless `unknown` is "skip".
        """
        k = whole_number("k", k)
        skip = one_of("unknown", unknown, ("miss", "skip")) == "skip"
        held_out, seen = self._reindexed(test, "test"), self._excluded(exclude)
        if test is exclude:
            raise InputError(
                "exclude is test, so nothing could be found.", "Pass the training input."
            )
        return mean_metrics(held_out, lambda rows: self._top(rows, k, seen)[0], k, skip)

    def export_saved_model(
        self,
        export_dir_base: str | bytes | os.PathLike[str],
        k: int = 10,
        exclude: WALSInputFn | None = None,
    ) -> bytes:
        """Write `recommend` as a SavedModel in a new timestamped folder, and return that folder.

        It takes `row_ids` and gives `col_ids` and `scores`, [rows, k], of which each row's first
        `counts` are real. Ids are int64 or float64 where they fit, and else strings.
        """
        from inputfns.wals.serving.saved_model import export_top

        state, k = self._fitted(), whole_number("k", k)
        return export_top(state, os.fsdecode(export_dir_base), k, self._excluded(exclude))

    def _positions(self, side: int, ids: IdList) -> np.ndarray:
        known, name = self._fitted().ids[side], SIDES[side]
        return known.require(as_index(ids, f"{name}_ids"), name, UNKNOWN_ID_REMEDY)

    def _reindexed(self, input_fn: WALSInputFn, name: str) -> ReindexedMatrix:
        return ReindexedMatrix(matrix_of(input_fn, name), name, self._fitted().ids)

    def _excluded(self, exclude: WALSInputFn | None) -> ReindexedMatrix | None:
        return None if exclude is None else self._reindexed(exclude, "exclude")

    def _ranker(self, side: int, cosine: bool = False) -> Ranker:
        if (side, cosine) not in self._rankers:
            factors = self._fitted().factors[side]
            self._rankers[side, cosine] = Ranker(unit_rows(factors) if cosine else factors)
        return self._rankers[side, cosine]

    def _empty_ranking(self, count: int, k: int) -> tuple[np.ndarray, np.ndarray]:
        shape = (count, min(k, len(self._fitted().ids[COLS])))
        return np.full(shape, -1, np.int32), np.zeros(shape, np.float32)

    def _top(
        self, rows: np.ndarray, k: int, seen: ReindexedMatrix | None
    ) -> tuple[np.ndarray, np.ndarray]:
        ranker, factors = self._ranker(COLS), self._fitted().factors[ROWS]
        if seen is None:
            return ranker.top(factors, rows, k)
        cols, scores = self._empty_ranking(len(rows), k)
        for which, block in seen.select(seen.own_rows(rows)):
            cols[which], scores[which] = ranker.top(factors, rows[which], k, block)
        return cols, scores

    def _history_weights(self, ids: pd.Index, given: object) -> Weights:
        if given is not None:
            if not self._objective.weighs_entries:
                raise InputError("this model gives entries no weights.", "Leave out row_weights.")
            return checked_weights("row_weights", given, len(ids))
        own = self._objective.weights[ROWS]
        if not isinstance(own, np.ndarray):
            return own
        remedy = "This model has a weight for each row: pass row_weights= for new ones."
        return own[self._fitted().ids[ROWS].require(ids, "row", remedy)]

    def _similar(self, side: int, ids: IdList, k: int) -> pd.DataFrame:
        state, k, name = self._fitted(), whole_number("k", k), f"{SIDES[side]}_id"
        asked = self._positions(side, ids)
        ranker, factors = self._ranker(side, cosine=True), state.factors[side]
        queries = np.arange(len(asked))
        itself = CSRBlock.from_entries((len(asked), len(factors)), queries, asked, queries)
        others, cosines = ranker.top(unit_rows(factors[asked]), queries, k, itself)
        index = state.ids[side].index
        return _table(name, index[asked], "similar_id", index, others, cosines.clip(-1, 1))


def _table(
    asked_name: str, asked: pd.Index, name: str, ids: pd.Index, best: np.ndarray, scores: np.ndarray
) -> pd.DataFrame:
    """Return a row for each position in `best`, [asked, ranks], that is not -1."""
    query, rank = np.nonzero(best >= 0)
    pairs = {asked_name: asked[query], name: ids[best[query, rank]]}
    return pd.DataFrame(pairs | {"score": scores[query, rank], "rank": rank + 1})
