"""The best columns for row ids, known or not, and the tables in which answers are given."""

from __future__ import annotations

import numpy as np
import pandas as pd

from inputfns.errors import InputError
from inputfns.support.user_warnings import warn
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import COLS, IdList, IdTable, as_index
from inputfns.wals.serving.exclusions import Exclusions
from inputfns.wals.serving.ranking import Ranker, Ranking
from inputfns.wals.training.state import ModelState

UNKNOWN = ("error", "skip", "popular")


def candidate_columns(ids: IdTable, candidates: IdList | None) -> np.ndarray | None:
    """Return the sorted positions of the candidates that the model knows."""
    if candidates is None:
        return None
    given = as_index(list(candidates) if isinstance(candidates, set) else candidates, "candidates")
    found = ids.find_of_same_kind(given, "col")
    if len(found) and found.max() < 0:
        warn("the model knows none of the candidates, so nothing is answered.")
    return np.unique(found[found >= 0]).astype(np.int32)


def popularity(state: ModelState) -> np.ndarray:
    """Return each column's number of entries in training."""
    if state.col_counts is None:
        raise InputError(
            "this model was saved without the counts that tell which columns are popular.",
            "Call fit(its training input, max_steps=1). That stores them, and trains no further.",
        )
    return state.col_counts


class PopularRanker:
    """Ranks columns by their entries, for any row. Its scores are NaN, as they are no model's."""

    def __init__(self, state: ModelState, columns: np.ndarray | None) -> None:
        self._ranker = Ranker(popularity(state).astype(np.float32)[:, None], columns)

    def top(self, k: int, excluded: CSRBlock) -> Ranking:
        rows = np.zeros(excluded.shape[0], np.intp)
        cols, scores = self._ranker.top(np.ones((1, 1), np.float32), rows, k, excluded)
        return cols, np.full_like(scores, np.nan)


def top_columns(
    ranker: Ranker,
    factors: np.ndarray,
    row_ids: pd.Index,
    rows: np.ndarray,
    k: int,
    exclusions: Exclusions,
    popular: PopularRanker | None = None,
) -> Ranking:
    """`rows` has each id's position in `factors`. Where it is -1, only `popular` answers."""
    cols, scores = ranker.blank(len(rows), k)
    for which, excluded in exclusions.select(row_ids):
        is_known = rows[which] >= 0
        if not is_known.all():
            new, known = np.flatnonzero(~is_known), np.flatnonzero(is_known)
            if popular is not None:
                cols[which[new]], scores[which[new]] = popular.top(k, excluded.take(new))
            which, excluded = which[known], excluded.take(known)
        cols[which], scores[which] = ranker.top(factors, rows[which], k, excluded)
    return cols, scores


def recommendations(asked: pd.Index, ids: tuple[IdTable, IdTable], best: Ranking) -> pd.DataFrame:
    return ranked_table("row_id", asked, "col_id", ids[COLS].index, best)


def ranked_table(
    asked_name: str, asked: pd.Index, name: str, ids: pd.Index, best: Ranking
) -> pd.DataFrame:
    """Return a row for each position in the ranking that is not -1."""
    positions, scores = best
    query, rank = np.nonzero(positions >= 0)
    pairs = {asked_name: asked[query], name: ids[positions[query, rank]]}
    return pd.DataFrame(pairs | {"score": scores[query, rank], "rank": rank + 1})
