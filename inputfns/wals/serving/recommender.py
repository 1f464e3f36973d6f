"""A fitted model's answers, in the user's own ids.

`Recommender` is the base class of `WALSMatrixFactorization`. Its methods check their arguments,
turn ids into positions, and leave the work to the other modules of this package.

Two things keep a request cheap. What is derived from a side's factors, such as a `Ranker`, is
cached until those factors are replaced. And updates wait in the store until a call needs their
whole side, so `self._store.fitted(sides)` names only the sides that a method must have merged.
"""

from __future__ import annotations

import abc
import functools
import os
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.pipeline.columns.encoding import Encoder
from inputfns.support.arguments import one_of, whole_number
from inputfns.support.threads import T
from inputfns.support.user_warnings import warn
from inputfns.wals.inputs.adapter import ReindexedMatrix
from inputfns.wals.inputs.input_fn import WALSInputFn, matrix_of
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import (
    COLS,
    ROWS,
    SIDES,
    UNKNOWN_ID_REMEDY,
    IdList,
    IdTable,
    as_index,
)
from inputfns.wals.matrices.matrix import Matrix
from inputfns.wals.serving.answers import (
    UNKNOWN,
    most_popular,
    popularity,
    ranked_table,
    recommendations,
    top_columns,
)
from inputfns.wals.serving.choices import (
    Candidates,
    Choice,
    allowed_columns,
    is_by_row,
    known_columns,
)
from inputfns.wals.serving.exclusions import Exclude, Exclusions, excluded_matrices, united
from inputfns.wals.serving.metrics import mean_metrics
from inputfns.wals.serving.ranking import Ranker, blank, pair_scores, unit_rows
from inputfns.wals.solving.objective import Objective, Weights, checked_weights, take_weights
from inputfns.wals.solving.solver import Projector
from inputfns.wals.training.factors import in_memory
from inputfns.wals.training.loop import require_finite
from inputfns.wals.training.state import METRICS, ModelState
from inputfns.wals.training.store import ModelStore
from inputfns.wals.training.updates import UpdatedRows

if TYPE_CHECKING:
    from typing_extensions import Self

    from inputfns.shards import Shards

_SKIP_COLS = "Pass unknown='skip' to use the rest of the history."


class Recommender(abc.ABC):
    """The methods of `WALSMatrixFactorization` that read its factors."""

    _store: ModelStore

    @property
    def _objective(self) -> Objective:
        return self._store.objective

    def _fitted(self) -> ModelState:
        return self._store.fitted()

    def _factors(self, side: int) -> np.ndarray:
        return self._store.factors(side)

    def _derived(self, name: str, side: int, make: Callable[[], T]) -> T:
        """Return `make()`, cached under `name` for as long as the side has the same factors.

        A fit or a merge of updates makes a new array, so its identity tells whether they changed.
        """
        factors = self._factors(side)
        if self._cache.get((name, side), [None])[0] is not factors:
            self._cache[name, side] = factors, make()
        return self._cache[name, side][1]

    def _vectors(self, side: int) -> np.ndarray:
        """Return the factors, joined with any biases."""
        return self._derived(
            "vectors", side, lambda: in_memory(self._store.fitted([]).vectors(side))
        )

    @abc.abstractmethod
    def _recommend_on_workers(
        self, k: int, excluded: list[Matrix], columns: np.ndarray | None
    ) -> Shards | None:
        """Answer all rows on the cluster's workers, or return None if there is no open client.

        `columns` are the positions that may be answered, or None for all.
        """

    def _clear_caches(self) -> None:
        """Drop what was derived from the factors, which have changed."""
        self._cache: dict[tuple[str, int], tuple[np.ndarray, Any]] = {}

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

        Args:
            row_ids: The row of each pair.
            col_ids: The column of each pair.
            unknown: For an id that the model lacks: "error", or "skip" to give its pair NaN.

        Returns:
            A float32 array with a score for each pair.

        Raises:
            InputError: If the two lists differ in length, or an id is unknown and not skipped.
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
        scores = pair_scores((self._vectors(ROWS), self._vectors(COLS)), rows, cols)
        scores[(rows < 0) | (cols < 0)] = np.nan
        return scores

    def recommend(
        self,
        row_ids: IdList | None = None,
        k: int = 10,
        exclude: Exclude = None,
        *,
        candidates: Candidates = None,
        exclude_cols: IdList | None = None,
        unknown: str = "error",
    ) -> pd.DataFrame | Shards:
        """Return each row's `k` best columns: `row_id`, `col_id`, `score` and `rank`, from 1.

        Args:
            row_ids: The rows to answer. By default, all; a model with an open `client` then ranks
                on its workers and returns `Shards`, unless each row has its own candidates.
            k: Columns for each row. A row with fewer left gets those.
            exclude: Pairs to leave out: a `wals_input_fn` such as the training input, a DataFrame
                of pairs, or a list of those.
            candidates: The only col ids that may be answered. Unknown ones are ignored. A dict
                of lists by row id, or a DataFrame of pairs, gives each row its own.
            exclude_cols: Col ids that no row may get.
            unknown: For a row id that the model lacks: "error", "skip" it, or give it the most
                "popular" columns, with the score NaN.

        Returns:
            A table with a row for each recommendation, each asked id's best first.

        Raises:
            InputError: If a row id is unknown and `unknown` is "error", or if ids are of another
                type than the model's.
        """
        state = self._store.fitted([ROWS, COLS] if row_ids is None else [COLS])
        k, excluded = whole_number("k", k), excluded_matrices(exclude, state.id_names)
        one_of("unknown", unknown, UNKNOWN)
        if row_ids is None and not is_by_row(candidates):
            columns = allowed_columns(state.ids[COLS], candidates, exclude_cols)
            if (shards := self._recommend_on_workers(k, excluded, columns)) is not None:
                return shards
        if row_ids is None:
            asked, vectors = state.ids[ROWS].index, self._vectors(ROWS)
            rows = np.arange(len(asked))
        else:
            asked, vectors, rows = self._asked_rows(
                as_index(row_ids, "row_ids"), unknown == "error"
            )
        choice = self._choice(candidates, exclude_cols)
        # A model without counts raises in `_popular`, even if this call's rows are all known.
        needs_popular = unknown == "popular" and ((rows < 0).any() or state.col_counts is None)
        popular = self._popular(candidates, exclude_cols) if needs_popular else None
        best = top_columns(
            choice, vectors, asked, rows, k, Exclusions(excluded, state.ids), popular
        )
        return recommendations(asked, state.ids, best)

    def _asked_rows(self, ids: pd.Index, strict: bool) -> tuple[pd.Index, np.ndarray, np.ndarray]:
        """Return the ids, their vectors, and each one's row among those or -1 if it is unknown.

        Updates are read where they wait, so that a request need not merge them into the model. With
        `strict`, an unknown id raises. One of another type than the model's always does.
        """
        state, updated = self._store.fitted([]), self._store.updates[ROWS].find(ids)
        known = state.ids[ROWS]
        rows = known.find(ids)
        factors, is_known = self._store.factors(ROWS, with_updates=False)[rows], rows >= 0
        biases = (
            np.zeros(len(rows), np.float32)
            if state.biases is None
            else state.biases.sides[ROWS][rows]
        )
        for i, part, row in updated:
            factors[i], biases[i], is_known[i] = part.factors[row], part.biases[row], True
        if not is_known.all():
            remedy = "Pass unknown='popular' or 'skip', or use recommend_new or update_rows."
            unknown = ids[~is_known]
            if strict:
                known.require(unknown, "row", remedy)
            known.find_of_same_kind(unknown, "row")
        elif not updated and ids.dtype != known.index.dtype:
            ids = known.index[rows]  # They are answered in the model's type.
        return ids, self._joined(factors, biases), np.where(is_known, np.arange(len(ids)), -1)

    def _joined(self, factors: np.ndarray, own: np.ndarray) -> np.ndarray:
        """Return the vectors of rows with these factors and biases."""
        biases = self._store.fitted([]).biases
        return factors if biases is None else np.hstack([factors, biases.added_columns(ROWS, own)])

    def recommend_new(
        self,
        history: WALSInputFn,
        k: int = 10,
        *,
        row_weights: ArrayLike | None = None,
        unknown: str = "error",
        candidates: Candidates = None,
        exclude: Exclude = None,
        exclude_cols: IdList | None = None,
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
            exclude_cols: As in `recommend`.

        Returns:
            A table of `row_id`, `col_id`, `score` and `rank`, as from `recommend`.

        Raises:
            InputError: If `history` has an unknown column and `unknown` is "error", if its
                weights have another `damping` than in training, or if it has no values and the
                model has biases.
        """
        state, k = self._store.fitted([COLS]), whole_number("k", k)
        matched = self._reindexed(history, "history")
        self._require_like_training(matched.matrix, "history")
        asked = matched.matrix.ids[ROWS].index
        if one_of("unknown", unknown, UNKNOWN) == "error":
            matched.require_known(COLS, _SKIP_COLS)
        weights = self._history_weights(asked, row_weights)
        choice, exclusions = self._choice(candidates, exclude_cols), self._exclusions(exclude)
        popular = self._popular(candidates, exclude_cols) if unknown == "popular" else None
        (cols, scores), projector = blank(len(asked), min(k, choice.count)), self._projector(ROWS)
        for which, block in matched.select(np.arange(len(asked))):
            residual, biases = projector.without_biases(block)
            vectors = self._joined(
                projector.project(residual, take_weights(weights, which)), biases
            )
            queries, empty = np.arange(len(which)), np.flatnonzero(block.counts() == 0)
            if exclusions.parts:
                block = united([(queries, block), *exclusions.select(asked[which])], block.shape)
            cols[which], scores[which] = choice.top(vectors, queries, asked[which], k, block)
            unsolved = which[empty]
            cols[unsolved] = -1
            if popular is not None:
                cols[unsolved], scores[unsolved] = most_popular(
                    popular, asked[unsolved], k, block.take(empty)
                )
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
        With `biases`, a last row whose `col_id` is None holds the mean and the two biases.

        Args:
            row_id: The row, which may be new to the model.
            col_id: The column whose score is explained.
            history: A `wals_input_fn` with all of the row's entries.
            row_weights: The row's weight. None means the model's.

        Returns:
            A table of `col_id` and `contribution`.

        Raises:
            InputError: If the model lacks the column, or `history` the row.
        """
        state, matched = self._fitted(), self._reindexed(history, "history")
        self._require_like_training(matched.matrix, "history")
        asked = as_index([row_id], "row_id")
        [col] = self._positions(COLS, as_index([col_id], "col_id"))
        remedy = "Pass a history that has its entries."
        [(_, block)] = matched.select(matched.matrix.ids[ROWS].require(asked, "row", remedy))
        weight = take_weights(self._history_weights(asked, row_weights), np.zeros(1, int))
        residual, [bias] = self._projector(ROWS).without_biases(block)
        parts = self._projector(ROWS).contributions(residual, weight, col)
        table = pd.DataFrame(
            {"col_id": state.ids[COLS].index[block.indices], "contribution": parts}
        )
        table = table.sort_values("contribution", ascending=False, kind="stable", ignore_index=True)
        if state.biases is None:
            return table
        rest = state.biases.mean + bias + state.biases.sides[COLS][col]
        col_ids = pd.Series([*table["col_id"], None], dtype=object)
        return pd.DataFrame({"col_id": col_ids, "contribution": [*table["contribution"], rest]})

    def similar_rows(self, row_ids: IdList, k: int = 10) -> pd.DataFrame:
        """Return each row's `k` nearest others: `row_id`, `similar_id`, `score` and `rank`.

        The score is the cosine of their factors, and 0 where either's are all zeros.

        Args:
            row_ids: The rows to find neighbours of.
            k: How many answers for each id.

        Returns:
            A table with a row for each neighbour, each asked id's nearest first.

        Raises:
            InputError: If the model lacks one of the ids.
        """
        return self._similar(ROWS, row_ids, k, None)

    def similar_cols(
        self, col_ids: IdList, k: int = 10, *, candidates: IdList | None = None
    ) -> pd.DataFrame:
        """Return each column's `k` nearest others, by the cosine of their factors.

        Args:
            col_ids: The columns to find neighbours of.
            k: How many answers for each id.
            candidates: The only col ids that may be answered.

        Returns:
            A table of `col_id`, `similar_id`, `score` and `rank`, as from `similar_rows`.

        Raises:
            InputError: If the model lacks one of the ids.
        """
        return self._similar(COLS, col_ids, k, candidates)

    def ranking_metrics(
        self,
        test: WALSInputFn,
        k: int = 10,
        exclude: Exclude = None,
        *,
        unknown: str = "miss",
        candidates: Candidates = None,
        exclude_cols: IdList | None = None,
        baseline: bool = False,
    ) -> dict[str, float]:
        """Compare `recommend(..., k, exclude)` with the pairs in `test`, whatever their values.

        It measures `recall`, `precision`, `ndcg`, `map` and `hit_rate`, as means over `rows` rows.
        `unknown_rows` and `unknown_entries` count what in `test` has an id that the model lacks.
        Each such entry is a "miss", so an unknown row scores 0, unless `unknown` is "skip", or
        "popular" to answer those rows too. `baseline` adds `popular_recall` and so on: the metrics
        of giving the most popular columns to the same rows.

        Args:
            test: The held-out pairs, as a `wals_input_fn`.
            k: How many answers for each id.
            exclude: Pairs to leave out, as in `recommend`.
            unknown: For an id that the model lacks: "miss", "skip" or "popular".
            candidates: The only col ids that may be answered, or each row's, as in `recommend`.
            exclude_cols: Col ids that no row may get.
            baseline: Whether to add the metrics of the most popular columns.

        Returns:
            A dict of the five metrics, the three counts and any baseline.

        Raises:
            InputError: If `exclude` is `test` itself, or if the model knows no pair of `test` and
                `unknown` is not "popular".
        """
        k = whole_number("k", k)
        one_of("unknown", unknown, ("miss", "skip", "popular"))
        self._fitted()  # The rows of `test` are matched to all the model's, updates included.
        held_out, seen = self._reindexed(test, "test"), self._exclusions(exclude)
        if any(part.matrix is held_out.matrix for part in seen.parts):
            raise InputError(
                "exclude is test, so nothing could be found.", "Pass the training input."
            )
        ranker = self._choice(candidates, exclude_cols)
        is_popular = baseline or unknown == "popular"
        popular = self._popular(candidates, exclude_cols) if is_popular else None
        ids, factors = held_out.matrix.ids[ROWS].index, self._vectors(ROWS)

        def measured(rows: np.ndarray) -> dict[str, float]:
            """Return the metrics when the test's rows have these positions in the model.

            A row at -1 gets the popular columns, so the baseline passes -1 for all.
            """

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
        exclude_cols: IdList | None = None,
        unknown: str = "error",
    ) -> bytes:
        """Write `recommend` as a SavedModel in a new timestamped folder, and return that folder.

        It takes `row_ids` and gives `col_ids` and `scores`, `[rows, k]`, of which each row's first
        `counts` are real. Ids are int64 or float64 where they fit, and else strings. The manual
        has its other signatures, which take candidates or a history.

        Args:
            export_dir_base: The folder that gets a new subfolder, named by the time.
            k: How many answers for each id.
            exclude: Pairs to leave out, as in `recommend`.
            candidates: The only col ids that may be answered.
            exclude_cols: Col ids that no row may get.
            unknown: For an id that the model lacks: "error", "skip" or "popular".

        Returns:
            The path of the new folder, as bytes.
        """
        from inputfns.wals.serving.saved_model import export_top

        state, k = self._fitted(), whole_number("k", k)
        columns = allowed_columns(state.ids[COLS], candidates, exclude_cols)
        asked = k, self._exclusions(exclude), columns, one_of("unknown", unknown, UNKNOWN)
        factors = self._vectors(ROWS), self._vectors(COLS)
        return export_top(os.fsdecode(export_dir_base), state, factors, self._objective, *asked)

    def update_rows(
        self, entries: WALSInputFn, *, weights: ArrayLike | None = None, unknown: str = "error"
    ) -> Self:
        """Add these rows or solve them again, and return the model.

        The other rows and the columns keep their factors. `model_dir` gets the change at the next
        `save` there, or the next `fit`.

        Args:
            entries: All the entries of those rows, with values and weights as in training.
            weights: A number, or one for each of those rows. None means the model's.
            unknown: For columns that the model lacks: "error", or "skip" their entries. A row with
                no entry left stays as it is, or is not added.

        Returns:
            This model.

        Raises:
            InputError: If `entries` has an unknown column and `unknown` is "error", if its
                weights have another `damping` than in training, or if it has no values and the
                model has biases.
        """
        return self._update(ROWS, entries, weights, unknown)

    def update_cols(
        self, entries: WALSInputFn, *, weights: ArrayLike | None = None, unknown: str = "error"
    ) -> Self:
        """Add these columns or solve them again, as `update_rows` does for rows.

        Args:
            entries: All the entries of those columns, with `row=` and `col=` as in training.
            weights: A number, or one for each of those columns. None means the model's.
            unknown: For rows that the model lacks: "error", or "skip" their entries.

        Returns:
            This model.

        Raises:
            InputError: If `entries` has an unknown row and `unknown` is "error", if its
                weights have another `damping` than in training, or if it has no values and the
                model has biases.
        """
        return self._update(COLS, entries, weights, unknown)

    def _update(self, side: int, entries: WALSInputFn, given: object, unknown: str) -> Self:
        """Solve one side's rows in `entries` against the other side, and return the model.

        The result waits in the store's updates, so this side is not copied. The other side is read
        whole once, for the cached `Projector`. `given` is the argument `weights`.
        """
        matrix, other = matrix_of(entries, "entries"), 1 - side
        self._require_like_training(matrix, "entries")
        known, ids = self._store.fitted([other]).ids, matrix.ids[side]
        for each in ROWS, COLS:
            known[each].require_same_kind(matrix.ids[each], f"the {SIDES[each]} ids of entries")
        try:
            ids = IdTable(ids.array.cast(known[side].array.type))
        except pa.ArrowException as error:
            raise InputError(f"the ids of entries do not fit the model's: {error}.") from None
        if one_of("unknown", unknown, ("error", "skip")) == "error":
            remedy = (
                f"Add it first with update_{SIDES[other]}s, or pass unknown='skip'. If both sides "
                "have new ids, update the rows with 'skip', then the new columns, then the "
                "rows again."
            )
            known[other].require(matrix.ids[other].index, SIDES[other], remedy)
        in_model = known[other].find(matrix.ids[other].index).astype(np.int32)
        weights = self._history_weights(ids.index, given, side, "weights")
        projector, parts = self._projector(side), []
        for span, block in matrix.blocks(side):
            residual, biases = projector.without_biases(
                block.renumbered(in_model, len(known[other]))
            )
            parts.append(
                (
                    projector.project(residual, take_weights(weights, span)),
                    biases,
                    residual.counts(),
                )
            )
        factors, biases, counts = map(np.concatenate, zip(*parts, strict=True))
        require_finite(factors, side)
        all_weights = np.full(len(ids), weights, np.float32)
        filled = np.flatnonzero(counts)  # A row with no entry to solve it from stays as it is.
        solved = (each[filled] for each in (factors, biases, all_weights, counts))
        if len(filled):
            update = UpdatedRows(IdTable(ids.array.take(filled)), *solved)
            if side == COLS:
                self._warn_of_lost_entries(update)
            self._store.updates[side].add(update)
            self._store.is_unsaved = True
        return self

    def _warn_of_lost_entries(self, update: UpdatedRows) -> None:
        """Warn of updated columns that now have under half of the entries they had in training.

        Rows get no such warning, since a model keeps only the counts of its columns.
        """
        state = self._store.fitted([])
        positions = state.ids[COLS].find(update.ids.index)
        if state.col_counts is not None:
            is_short = (positions >= 0) & (2 * update.counts < state.col_counts[positions])
            if is_short.any():
                warn(
                    f"entries has under half of what training had for the columns "
                    f"{listed(update.ids.index[is_short].tolist(), 5)}, which forget the rest. "
                    "Give all of their entries."
                )

    def row_embeddings(self, vocabulary: Encoder) -> np.ndarray:
        """Return the row factors in the order of a `Vocabulary`'s ids.

        Its reserved ids, and values that the model lacks, get zeros.

        Args:
            vocabulary: The `Vocabulary` that encodes these ids for the other model.

        Returns:
            A float32 array of the shape [len(vocabulary), embedding_dimension].
        """
        return self._embeddings(ROWS, vocabulary)

    def col_embeddings(self, vocabulary: Encoder) -> np.ndarray:
        """Return the column factors in the order of a `Vocabulary`'s ids.

        Its reserved ids, and values that the model lacks, get zeros. The result is a start for a
        Keras `Embedding`.

        Args:
            vocabulary: The `Vocabulary` that encodes these ids for the other model.

        Returns:
            A float32 array of the shape [len(vocabulary), embedding_dimension].
        """
        return self._embeddings(COLS, vocabulary)

    def _embeddings(self, side: int, vocabulary: Any) -> np.ndarray:
        """Return a side's factors at the ids that `vocabulary` gives its values, and else zeros."""
        if not isinstance(vocabulary, Encoder):
            raise ArgumentTypeError(
                f"vocabulary is a {type(vocabulary).__name__}.",
                "Pass one Vocabulary, such as vocabularies(fn, ['item'])['item'].",
            )
        whole: Any = vocabulary
        factors, positions = (
            self._factors(side),
            self._positions(side, pd.Index(whole.values), False),
        )
        if len(positions) and positions.max() < 0:
            warn(f"the model has none of the vocabulary's values as a {SIDES[side]} id.")
        result = np.zeros((len(whole), factors.shape[1]), np.float32)
        of_values = result[len(whole) - len(positions) :]  # The reserved ids come first.
        of_values[positions >= 0] = factors[positions[positions >= 0]]
        return result

    def _require_values(self, matrix: Matrix, name: str) -> None:
        """Raise if the model has biases, and the argument called `name` has no values."""
        if self._objective.has_biases and not matrix.options.has_values:
            raise InputError(
                f"this model is for ratings, but {name} has no values, so each would be 1.",
                "Give its wals_input_fn value=, as in training.",
            )

    def _require_like_training(self, matrix: Matrix, name: str) -> None:
        """Raise if the matrix lacks values that biases need, or damps its weights otherwise."""
        self._require_values(matrix, name)
        damping, options = self._store.fitted([]).damping, matrix.options
        has_weights = options.duplicates == "count" or (matrix.table and matrix.table.names.weight)
        if has_weights and options.damping != damping:
            raise InputError(
                f"{name} has damping={options.damping!r}, but training had {damping!r}.",
                f"Give its wals_input_fn damping={damping!r}.",
            )

    def _positions(
        self, side: int, ids: pd.Index, strict: bool = True, remedy: str = UNKNOWN_ID_REMEDY
    ) -> np.ndarray:
        """Return the model's position of each id. An unknown one raises if `strict`, or is -1.

        Unknown ids of another type than the model's always raise.
        """
        known, name = self._fitted().ids[side], SIDES[side]
        return known.require(ids, name, remedy) if strict else known.find_of_same_kind(ids, name)

    def _reindexed(self, input_fn: WALSInputFn, name: str) -> ReindexedMatrix:
        return ReindexedMatrix(matrix_of(input_fn, name), name, self._store.fitted([COLS]).ids)

    def _exclusions(self, exclude: Exclude) -> Exclusions:
        state = self._store.fitted([COLS])
        return Exclusions(excluded_matrices(exclude, state.id_names), state.ids)

    def _choice(self, candidates: Candidates, exclude_cols: IdList | None) -> Choice:
        return self._choice_by("ranker", self._vectors(COLS), candidates, exclude_cols)

    def _popular(self, candidates: Candidates, exclude_cols: IdList | None) -> Choice:
        state = self._store.fitted([COLS])
        counts = self._derived(
            "counts", COLS, lambda: popularity(state).astype(np.float32)[:, None]
        )
        return self._choice_by("popular", counts, candidates, exclude_cols)

    def _choice_by(
        self, name: str, vectors: np.ndarray, candidates: Candidates, exclude_cols: IdList | None
    ) -> Choice:
        """Return a choice that ranks by `vectors`. Its whole ranker is cached under `name`."""
        state = self._store.fitted([COLS])
        whole = functools.partial(self._derived, name, COLS, lambda: Ranker(vectors))
        return Choice(state.ids, state.id_names, vectors, whole, candidates, exclude_cols)

    def _projector(self, side: int) -> Projector:
        """Return what solves rows of this side."""

        def make() -> Projector:
            biases = self._store.fitted([]).biases
            return Projector(self._factors(1 - side), self._objective, side, biases)

        return self._derived("projector", 1 - side, make)

    def _history_weights(
        self, ids: pd.Index, given: object, side: int = ROWS, argument: str | None = "row_weights"
    ) -> Weights:
        """Return the weights with which to solve these rows: one number, or one for each id.

        They are `given`, if the user passed any as the argument called `argument`. Otherwise they
        are the model's. If the model has a weight for each row, every id must be in it or in a
        waiting update. `argument` is None for a method that takes no weights.
        """
        if given is not None and argument is not None:
            if not self._objective.weighs_entries:
                raise InputError("this model gives entries no weights.", f"Leave out {argument}.")
            return checked_weights(argument, given, len(ids))
        if not isinstance(model_weights := self._objective.weights[side], np.ndarray):
            return model_weights
        name, known = SIDES[side], self._store.fitted([]).ids[side]
        updated = self._store.updates[side].find(ids)
        remedy = f"This model has a weight for each {name}: pass {argument}= for new ones."
        if argument is None:
            remedy = (
                "This model has a weight for each row. Add new ones with update_rows(weights=)."
            )
        known.require(ids.delete([i for i, _, _ in updated]), name, remedy)
        weights = model_weights[known.find(ids)]
        for i, part, row in updated:
            weights[i] = part.weights[row]
        return weights

    def _similar(self, side: int, ids: IdList, k: int, candidates: IdList | None) -> pd.DataFrame:
        """Return the table of each id's k nearest others on its side, by cosine."""
        known, k, name = self._fitted().ids[side], whole_number("k", k), f"{SIDES[side]}_id"
        asked, factors = self._positions(side, as_index(ids, f"{name}s")), self._factors(side)
        if candidates is None:
            ranker = self._derived("cosine", side, lambda: Ranker(factors, None, cosine=True))
        else:
            ranker = Ranker(factors, known_columns(known, candidates, "candidates"), cosine=True)
        queries = np.arange(len(asked))
        # Each query excludes its own position. The values of this block are never read.
        itself = CSRBlock.from_entries((len(asked), len(factors)), queries, asked, queries)
        others, cosines = ranker.top(unit_rows(factors[asked]), queries, k, itself)
        best = others, cosines.clip(-1, 1)
        return ranked_table(name, known.index[asked], "similar_id", known.index, best)
