"""The best columns for row ids, known or not, and the tables in which answers are given.

`top_columns` joins a call's exclusions to its choice of columns. It serves `recommend`,
`ranking_metrics` and the validation in `fit`, so all three rank alike.
"""

from __future__ import annotations

import numpy as np
import pandas as pd

from inputfns.errors import InputError
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import COLS, IdTable
from inputfns.wals.serving.choices import Choice
from inputfns.wals.serving.exclusions import Exclusions
from inputfns.wals.serving.ranking import Ranking, blank
from inputfns.wals.training.state import ModelState

UNKNOWN = ("error", "skip", "popular")


def popularity(state: ModelState) -> np.ndarray:
    """Return each column's number of entries in training."""
    if state.col_counts is None:
        raise InputError(
            "this model was saved without the counts that tell which columns are popular.",
            "Call fit(its training input, max_steps=1). That stores them, and trains no further.",
        )
    return state.col_counts


def top_columns(
    choice: Choice,
    factors: np.ndarray,
    row_ids: pd.Index,
    rows: np.ndarray,
    k: int,
    exclusions: Exclusions,
    popular: Choice | None = None,
) -> Ranking:
    """Return the k best columns for each of `row_ids`, without its exclusions.

    `rows` has each id's position in `factors`, or -1 if it is unknown. An unknown id gets the
    columns that `popular` ranks first or, without `popular`, none.
    """
    cols, scores = blank(len(rows), min(k, choice.count))
    for which, excluded in exclusions.select(row_ids):
        is_known = rows[which] >= 0
        if not is_known.all():
            new, known = np.flatnonzero(~is_known), np.flatnonzero(is_known)
            if popular is not None:
                unknown = which[new]
                cols[unknown], scores[unknown] = most_popular(
                    popular, row_ids[unknown], k, excluded.take(new)
                )
            which, excluded = which[known], excluded.take(known)
        # Picking ids takes time, and `top` reads them only for candidates by row.
        ids = row_ids[which] if choice.is_by_row else row_ids
        cols[which], scores[which] = choice.top(factors, rows[which], ids, k, excluded)
    return cols, scores


def most_popular(popular: Choice, row_ids: pd.Index, k: int, excluded: CSRBlock) -> Ranking:
    """Rank columns by their entries. The scores are NaN, since the model did not give them.

    `popular` has each column's count as a vector of one number, so the query is just 1.
    """
    one, rows = np.ones((1, 1), np.float32), np.zeros(len(row_ids), np.intp)
    cols, scores = popular.top(one, rows, row_ids, k, excluded)
    return cols, np.full_like(scores, np.nan)


def recommendations(asked: pd.Index, ids: tuple[IdTable, IdTable], best: Ranking) -> pd.DataFrame:
    return ranked_table("row_id", asked, "col_id", ids[COLS].index, best)


def ranked_table(
    asked_name: str, asked: pd.Index, name: str, ids: pd.Index, best: Ranking
) -> pd.DataFrame:
    """Return a ranking as a table of the asked id, the answered id, `score` and `rank`, from 1.

    `best` has a row for each of `asked`, and holds positions in `ids`. `asked_name` and `name` are
    the names of the two columns of ids. The -1s that fill up a short ranking are left out.
    """
    positions, scores = best
    query, rank = np.nonzero(positions >= 0)
    pairs = {asked_name: asked[query], name: ids[positions[query, rank]]}
    return pd.DataFrame(pairs | {"score": scores[query, rank], "rank": rank + 1}, copy=False)
