"""Which columns one call may answer with: its arguments `candidates` and `exclude_cols`.

One list of candidates for all rows gets a `Ranker` of just those columns. Candidates that differ by
row are scored pair by pair. The ranker itself leaves out the columns of `exclude_cols`, so the
model's cached ranker of all columns still serves. Ids that the model lacks are ignored.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import pandas as pd

from inputfns.errors import ArgumentTypeError
from inputfns.support.user_warnings import warn
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import COLS, IdList, Ids, IdTable, as_index
from inputfns.wals.serving.exclusions import Exclusions, cells_in, excluded_matrices, united
from inputfns.wals.serving.ranking import Ranker, Ranking, blank, pair_scores

Candidates: TypeAlias = IdList | Mapping[object, IdList] | pd.DataFrame | None


def is_by_row(candidates: Candidates) -> bool:
    """Return whether `candidates` gives each row its own, and is not one list for all."""
    if isinstance(candidates, pd.Series):  # as groupby(...).agg(list) gives
        return len(candidates) > 0 and pd.api.types.is_list_like(candidates.iloc[0])
    return isinstance(candidates, (Mapping, pd.DataFrame))


def known_columns(ids: IdTable, given: IdList, name: str) -> np.ndarray:
    """Return the sorted, distinct positions in `ids` of the known ids in the argument `name`."""
    if is_by_row(given):
        raise ArgumentTypeError(f"{name} must be one list of ids here, for all rows.")
    found = ids.find_of_same_kind(
        as_index(list(given) if isinstance(given, set) else given, name), "col"
    )
    if name == "candidates" and len(found) and found.max() < 0:
        warn("the model knows none of the candidates, so nothing is answered.")
    found = np.sort(found[found >= 0]).astype(np.int32)
    return found[np.diff(found, prepend=-1) > 0]


def allowed_columns(
    ids: IdTable, candidates: IdList | None, exclude_cols: IdList | None
) -> np.ndarray | None:
    """Return the sorted positions that the two arguments leave, or None for all."""
    columns = None if candidates is None else known_columns(ids, candidates, "candidates")
    if exclude_cols is None:
        return columns
    columns = np.arange(len(ids), dtype=np.int32) if columns is None else columns
    return columns[~np.isin(columns, known_columns(ids, exclude_cols, "exclude_cols"))]


class Choice:
    """Ranks the allowed columns of one table of vectors, such as the factors or the popularity.

    `both_ids` are the model's id tables, and `id_names` the columns that held the ids in training.
    `whole_ranker()` gives a `Ranker` of all the vectors, and is called only without `candidates`.

    If each row has its own candidates, `_pairs` holds them. Otherwise `_ranker` ranks. `_banned`
    has the positions of `exclude_cols`.
    """

    def __init__(
        self,
        both_ids: Ids,
        id_names: tuple[str, str] | None,
        vectors: np.ndarray,
        whole_ranker: Callable[[], Ranker],
        candidates: Candidates,
        exclude_cols: IdList | None,
    ) -> None:
        ids, self._vectors = both_ids[COLS], vectors
        self._banned = np.empty(0, np.int32)
        if exclude_cols is not None:
            self._banned = known_columns(ids, exclude_cols, "exclude_cols")
        self._pairs = self._ranker = None
        self.count = len(ids)
        """The most columns that a row can get."""
        self.is_by_row = is_by_row(candidates)
        if self.is_by_row:
            pairs = excluded_matrices(_as_pairs(candidates), id_names, "candidates")
            self._pairs = Exclusions(pairs, both_ids, "candidates")
        elif candidates is None:
            self._ranker = whole_ranker()
        else:
            columns = known_columns(ids, candidates, "candidates")
            self._ranker, self.count = Ranker(vectors, columns), len(columns)

    def top(
        self, factors: np.ndarray, rows: np.ndarray, row_ids: pd.Index, k: int, excluded: CSRBlock
    ) -> Ranking:
        """Return the k best allowed columns for each of `factors[rows]`.

        Query i skips the columns in row i of `excluded`. `row_ids` are the queries' ids, and are
        read only if each row has its own candidates.
        """
        if self._ranker is not None:
            return self._ranker.top(factors, rows, k, excluded, self._banned)
        assert self._pairs is not None
        candidates = united(list(self._pairs.select(row_ids)), excluded.shape)
        queries, cols = candidates.entry_rows(), candidates.indices
        is_allowed = ~cells_in(candidates, excluded) & ~np.isin(cols, self._banned)
        queries, cols = queries[is_allowed], cols[is_allowed]
        scores = pair_scores((factors, self._vectors), rows[queries], cols)
        # Sort by query, best first, ties by column. `queries` ascends already, so a pair's rank is
        # its distance from its query's first pair.
        order = np.lexsort((cols, -scores, queries))
        ranks = np.arange(len(order)) - np.searchsorted(queries, queries)
        best, order, ranks = (
            blank(len(rows), min(k, self.count)),
            order[ranks < k],
            ranks[ranks < k],
        )
        best[0][queries[order], ranks], best[1][queries[order], ranks] = cols[order], scores[order]
        return best


def _as_pairs(candidates: Candidates) -> pd.DataFrame:
    """Return candidates by row as a DataFrame with a row for each pair."""
    if not isinstance(candidates, (Mapping, pd.Series)):
        return candidates
    lists = {
        row: as_index(list(col_ids) if isinstance(col_ids, set) else col_ids, "candidates")
        for row, col_ids in candidates.items()
    }
    pairs = [(row, col) for row, col_ids in lists.items() for col in col_ids]
    return pd.DataFrame(pairs, columns=["row_id", "col_id"])
