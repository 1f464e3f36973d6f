"""A fitted model's answers, in the user's own ids."""

from __future__ import annotations

import abc
import os
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from inputfns.errors import InputError
from inputfns.support.arguments import one_of, whole_number
from inputfns.support.user_warnings import warn
from inputfns.wals.inputs.adapter import ReindexedMatrix
from inputfns.wals.inputs.input_fn import WALSInputFn, matrix_of
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import COLS, ROWS, SIDES, UNKNOWN_ID_REMEDY, IdList, as_index
from inputfns.wals.matrices.matrix import Matrix
from inputfns.wals.serving.answers import (
    UNKNOWN,
    PopularRanker,
    candidate_columns,
    ranked_table,
    recommendations,
    top_columns,
)
from inputfns.wals.serving.exclusions import Exclude, Exclusions, excluded_matrices, united
from inputfns.wals.serving.metrics import mean_metrics
from inputfns.wals.serving.ranking import Ranker, pair_scores, unit_rows
from inputfns.wals.solving.objective import Objective, Weights, checked_weights, take_weights
from inputfns.wals.solving.solver import Projector
from inputfns.wals.training.state import METRICS, ModelState
from inputfns.wals.training.store import ModelStore

if TYPE_CHECKING:
    from inputfns.shards import Shards

_SKIP_COLS = "Pass unknown='skip' to use the rest of the history."


class Recommender(abc.ABC):
    """The methods of `WALSMatrixFactorization` that read its factors."""

    _objective: Objective
    _store: ModelStore

    def _fitted(self) -> ModelState:
        return self._store.fitted()

    def _factors(self, side: int) -> np.ndarray:
        return self._store.factors(side)

    @abc.abstractmethod
    def _recommend_on_workers(
        self, k: int, excluded: list[Matrix], columns: np.ndarray | None
    ) -> Shards | None:
        """Answer all rows, if the model has a cluster."""

    def _clear_caches(self) -> None:
        """Drop what was derived from the factors, which have changed."""
        self._rankers: dict[tuple[int, bool], Ranker] = {}
        self._projector: Projector | None = None

    @property
    def row_ids(self) -> np.ndarray:
        """The id of each row of the factors, sorted."""
        return self._fitted().ids[ROWS].index.to_numpy(copy=True)

    @property
    def col_ids(self) -> np.ndarray:
        """The id of each column, sorted."""
        return self._fitted().ids[COLS].index.to_numpy(copy=True)

    def score(self, row_ids: IdList, col_ids: IdList, *, unknown: str = "error") -> np.ndarray:
        """Return the model's value for each pair `(row_ids[i], col_ids[i])`.

        An id that the model lacks is an "error", or with `unknown="skip"` gives NaN.
        """
        strict = one_of("unknown", unknown, ("error", "skip")) == "error"
        remedy = "Pass unknown='skip' to get NaN for such pairs."
        rows = self._positions(ROWS, as_index(row_ids, "row_ids"), strict, remedy)
        cols = self._positions(COLS, as_index(col_ids, "col_ids"), strict, remedy)
        if len(rows) != len(cols):
            raise InputError(
                f"score got {len(rows):,} row ids and {len(cols):,} col ids.",
                "Give one of each for every pair.",
            )
        scores = pair_scores((self._factors(ROWS), self._factors(COLS)), rows, cols)
        scores[(rows < 0) | (cols < 0)] = np.nan
        return scores

    def recommend(
        self,
        row_ids: IdList | None = None,
        k: int = 10,
        exclude: Exclude = None,
        *,
        candidates: IdList | None = None,
        unknown: str = "error",
    ) -> pd.DataFrame | Shards:
        """Return each row's `k` best columns: `row_id`, `col_id`, `score` and `rank`, from 1.

        Args:
            row_ids: The rows to answer. By default, all; a model with an open `client` then ranks
                on its workers, and returns `Shards`.
            k: Columns for each row. A row with fewer left gets those.
            exclude: Pairs to leave out: a `wals_input_fn` such as the training input, a DataFrame
                of pairs, or a list of those.
            candidates: The only col ids that may be answered. Unknown ones are ignored.
            unknown: For a row id that the model lacks: "error", "skip" it, or give it the most
                "popular" columns, with the score NaN.
        """
        state, k = self._fitted(), whole_number("k", k)
        one_of("unknown", unknown, UNKNOWN)
        excluded = excluded_matrices(exclude, state.id_names)
        if row_ids is None:
            columns = candidate_columns(state.ids[COLS], candidates)
            if (shards := self._recommend_on_workers(k, excluded, columns)) is not None:
                return shards
        asked = state.ids[ROWS].index if row_ids is None else as_index(row_ids, "row_ids")
        remedy = "Pass unknown='popular' or 'skip', or use recommend_new."
        rows = self._positions(ROWS, asked, unknown == "error", remedy)
        if (rows >= 0).all():  # They are answered in the model's own type.
            asked = state.ids[ROWS].index[rows]
        ranker, popular = self._rankers_of(candidates, unknown)
        seen = Exclusions(excluded, state.ids)
        best = top_columns(ranker, self._factors(ROWS), asked, rows, k, seen, popular)
        return recommendations(asked, state.ids, best)

    def recommend_new(
        self,
        history: WALSInputFn,
        k: int = 10,
        *,
        row_weights: ArrayLike | None = None,
        unknown: str = "error",
        candidates: IdList | None = None,
        exclude: Exclude = None,
    ) -> pd.DataFrame:
        """Recommend for rows that are new or have changed, from their entries alone.

        Each row is solved as training would solve it, and its history is left out. The model does
        not change.

        Args:
            history: All the entries of those rows, with values and weights as in training.
            k: Columns for each row.
            row_weights: A number, or one for each of `history.row_ids`. None means the model's.
            unknown: For columns that the model lacks: "error", or "skip" their entries. A row with
                no entry left gets nothing; "popular" skips too, and gives it the popular columns.
            candidates: As in `recommend`.
            exclude: More pairs to leave out, as in `recommend`.
        """
        state, k = self._fitted(), whole_number("k", k)
        matched = self._reindexed(history, "history")
        asked = matched.matrix.ids[ROWS].index
        if one_of("unknown", unknown, UNKNOWN) == "error":
            matched.require_known(COLS, _SKIP_COLS)
        weights = self._history_weights(asked, row_weights)
        (ranker, popular), more = self._rankers_of(candidates, unknown), self._exclusions(exclude)
        cols, scores = ranker.blank(len(asked), k)
        for which, block in matched.select(np.arange(len(asked))):
            factors = self._row_projector().project(block, take_weights(weights, which))
            queries, empty = np.arange(len(which)), np.flatnonzero(block.counts() == 0)
            if more.parts:
                block = united([(queries, block), *more.select(asked[which])], block.shape)
            cols[which], scores[which] = ranker.top(factors, queries, k, block)
            cols[which[empty]] = -1
            if popular is not None:
                cols[which[empty]], scores[which[empty]] = popular.top(k, block.take(empty))
        return recommendations(asked, state.ids, (cols, scores))

    def explain(
        self,
        row_id: Hashable,
        col_id: Hashable,
        history: WALSInputFn,
        *,
        row_weights: float | None = None,
    ) -> pd.DataFrame:
        """Return the `col_id` and the `contribution` of each of a row's entries, largest first.

        The contributions sum to the pair's score for the row as solved from `history`, which is
        `recommend_new`'s. `score` comes closer to that as training converges. `history` may be the
        whole training input, and columns that the model lacks have no part in the score.
        """
        state, matched = self._fitted(), self._reindexed(history, "history")
        asked = as_index([row_id], "row_id")
        [col] = self._positions(COLS, as_index([col_id], "col_id"))
        remedy = "Pass a history that has its entries."
        [(_, block)] = matched.select(matched.matrix.ids[ROWS].require(asked, "row", remedy))
        weight = take_weights(self._history_weights(asked, row_weights), np.zeros(1, int))
        parts = self._row_projector().contributions(block, weight, col)
        table = pd.DataFrame(
            {"col_id": state.ids[COLS].index[block.indices], "contribution": parts}
        )
        return table.sort_values("contribution", ascending=False, kind="stable", ignore_index=True)

    def similar_rows(self, row_ids: IdList, k: int = 10) -> pd.DataFrame:
        """Return each row's `k` nearest others: `row_id`, `similar_id`, `score` and `rank`.

        The score is the cosine of their factors, and 0 where either's are all zeros.
        """
        return self._similar(ROWS, row_ids, k, None)

    def similar_cols(
        self, col_ids: IdList, k: int = 10, *, candidates: IdList | None = None
    ) -> pd.DataFrame:
        """As `similar_rows`, with `col_id`. Only `candidates` are answered, if they are given."""
        return self._similar(COLS, col_ids, k, candidates)

    def ranking_metrics(
        self,
        test: WALSInputFn,
        k: int = 10,
        exclude: Exclude = None,
        *,
        unknown: str = "miss",
        candidates: IdList | None = None,
        baseline: bool = False,
    ) -> dict[str, float]:
        """Compare `recommend(..., k, exclude)` with the pairs in `test`, whatever their values.

        Returns `recall`, `precision`, `ndcg`, `map` and `hit_rate`, as means over `rows` rows.
        `unknown_rows` and `unknown_entries` count what in `test` has an id that the model lacks.
        Each such entry is a "miss", so an unknown row scores 0, unless `unknown` is "skip", or
        "popular" to answer those rows too. `baseline` adds `popular_recall` and so on: the metrics
        of giving the most popular columns to the same rows.
        """
        k = whole_number("k", k)
        one_of("unknown", unknown, ("miss", "skip", "popular"))
        held_out, seen = self._reindexed(test, "test"), self._exclusions(exclude)
        if any(part.matrix is held_out.matrix for part in seen.parts):
            raise InputError(
                "exclude is test, so nothing could be found.", "Pass the training input."
            )
        ranker, popular = self._rankers_of(candidates, "popular" if baseline else unknown)
        ids, factors = held_out.matrix.ids[ROWS].index, self._factors(ROWS)

        def measured(rows: np.ndarray) -> dict[str, float]:
            def top(own: np.ndarray) -> np.ndarray:
                return top_columns(ranker, factors, ids[own], rows[own], k, seen, popular)[0]

            return mean_metrics(held_out, top, k, unknown)

        results = measured(held_out.model_rows())
        if not results["hit_rate"] and seen.cover(held_out):
            warn(
                "every pair of test is also in exclude, so none could be found. Exclude only the "
                "entries that came before it."
            )
        if baseline:
            others = measured(np.full(len(ids), -1))
            results |= {f"popular_{name}": others[name] for name in METRICS}
        return results

    def export_saved_model(
        self,
        export_dir_base: str | bytes | os.PathLike[str],
        k: int = 10,
        exclude: Exclude = None,
        *,
        candidates: IdList | None = None,
        unknown: str = "error",
    ) -> bytes:
        """Write `recommend` as a SavedModel in a new timestamped folder, and return that folder.

        It takes `row_ids` and gives `col_ids` and `scores`, [rows, k], of which each row's first
        `counts` are real. Ids are int64 or float64 where they fit, and else strings. The manual
        has its other signatures, which take candidates or a history.
        """
        from inputfns.wals.serving.saved_model import export_top

        state, k = self._fitted(), whole_number("k", k)
        columns = candidate_columns(state.ids[COLS], candidates)
        asked = k, self._exclusions(exclude), columns, one_of("unknown", unknown, UNKNOWN)
        factors = self._factors(ROWS), self._factors(COLS)
        return export_top(os.fsdecode(export_dir_base), state, factors, self._objective, *asked)

    def _positions(
        self, side: int, ids: pd.Index, strict: bool = True, remedy: str = UNKNOWN_ID_REMEDY
    ) -> np.ndarray:
        known, name = self._fitted().ids[side], SIDES[side]
        return known.require(ids, name, remedy) if strict else known.find_of_same_kind(ids, name)

    def _reindexed(self, input_fn: WALSInputFn, name: str) -> ReindexedMatrix:
        return ReindexedMatrix(matrix_of(input_fn, name), name, self._fitted().ids)

    def _exclusions(self, exclude: Exclude) -> Exclusions:
        state = self._fitted()
        return Exclusions(excluded_matrices(exclude, state.id_names), state.ids)

    def _ranker(self, side: int, columns: np.ndarray | None, cosine: bool = False) -> Ranker:
        if columns is not None:
            return Ranker(self._factors(side), columns, cosine)
        if (side, cosine) not in self._rankers:
            self._rankers[side, cosine] = Ranker(self._factors(side), None, cosine)
        return self._rankers[side, cosine]

    def _rankers_of(
        self, candidates: IdList | None, unknown: str
    ) -> tuple[Ranker, PopularRanker | None]:
        state = self._fitted()
        columns = candidate_columns(state.ids[COLS], candidates)
        popular = PopularRanker(state, columns) if unknown == "popular" else None
        return self._ranker(COLS, columns), popular

    def _row_projector(self) -> Projector:
        self._projector = self._projector or Projector(self._factors(COLS), self._objective, ROWS)
        return self._projector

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

    def _similar(self, side: int, ids: IdList, k: int, candidates: IdList | None) -> pd.DataFrame:
        known, k, name = self._fitted().ids[side], whole_number("k", k), f"{SIDES[side]}_id"
        asked, factors = self._positions(side, as_index(ids, f"{name}s")), self._factors(side)
        ranker = self._ranker(side, candidate_columns(known, candidates), cosine=True)
        queries = np.arange(len(asked))
        itself = CSRBlock.from_entries((len(asked), len(factors)), queries, asked, queries)
        others, cosines = ranker.top(unit_rows(factors[asked]), queries, k, itself)
        best = others, cosines.clip(-1, 1)
        return ranked_table(name, known.index[asked], "similar_id", known.index, best)
