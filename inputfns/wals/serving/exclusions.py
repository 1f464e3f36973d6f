"""The argument `exclude`: the pairs that are not to be recommended."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.wals.inputs.adapter import SELECTION_ROWS, ReindexedMatrix
from inputfns.wals.inputs.input_fn import WALSInputFn, matrix_of, wals_input_fn
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.ids import COLS, ROWS, Ids
from inputfns.wals.matrices.matrix import Matrix
from inputfns.wals.resources import spans

Pairs: TypeAlias = WALSInputFn | pd.DataFrame
Exclude: TypeAlias = Pairs | Sequence[Pairs] | None


def excluded_matrices(
    exclude: Exclude, id_names: tuple[str, str] | None, name: str = "exclude"
) -> list[Matrix]:
    """`id_names` are the columns that held the ids in training."""
    parts = exclude if isinstance(exclude, list | tuple) else [] if exclude is None else [exclude]
    matrices = []
    for part in parts:
        if not isinstance(part, Pairs):
            raise ArgumentTypeError(
                "exclude must come from wals_input_fn or be a DataFrame, not "
                f"{type(part).__name__}.",
                "Pass exclude=wals_input_fn(data, ...), or a DataFrame of pairs. To rule columns "
                "out for every row, pass them as exclude_cols.",
            )
        if isinstance(part, WALSInputFn):
            matrices.append(matrix_of(part, "exclude"))
        elif len(part):
            matrices.append(matrix_of(_of_frame(part, id_names, name), name))
    return matrices


def _of_frame(frame: pd.DataFrame, id_names: tuple[str, str] | None, name: str) -> WALSInputFn:
    columns = [str(each) for each in frame.columns]
    for names in (("row_id", "col_id"), id_names or (), columns):
        if len(names) == 2 and set(names) <= set(columns):
            pairs = frame.set_axis(columns, axis=1)[list(names)]
            try:
                return wals_input_fn(pairs, row=names[ROWS], col=names[COLS], duplicates="last")
            except InputError as error:
                remedy = "Give each of its two columns ids of one type, and no nulls."
                raise InputError(f"{name} cannot be read: {error.problem}", remedy) from error
    raise InputError(
        f"it is not clear which columns of {name} hold the ids, among {listed(columns)}.",
        "Pass just those two, the row ids first.",
    )


class Exclusions:
    """The pairs of several matrices, with their columns at a model's positions."""

    def __init__(self, matrices: Sequence[Matrix], ids: Ids, name: str = "exclude") -> None:
        self._num_cols = len(ids[COLS])
        self.parts = [ReindexedMatrix(each, name, ids) for each in matrices]
        if len(self.parts) > 1:
            self.parts.sort(key=lambda part: -part.matrix.counts(ROWS).sum())

    def select(self, row_ids: pd.Index) -> Iterator[tuple[np.ndarray, CSRBlock]]:
        """Yield `(which, the pairs of row_ids[which])`, in bounded memory. Any id may be asked."""
        if not self.parts:
            for span in spans(len(row_ids), SELECTION_ROWS):
                which = np.arange(span.start, span.stop)
                yield which, CSRBlock.empty(len(which), self._num_cols)
            return
        largest, *others = [(part, part.own_rows(row_ids)) for part in self.parts]
        for which, block in largest[0].select(largest[1]):
            more = [each for part, rows in others for each in part.select(rows[which])]
            if more:
                block = united([(np.arange(len(which)), block), *more], block.shape)
            yield which, block

    def cover(self, pairs: ReindexedMatrix) -> bool:
        """Return whether all of these pairs are excluded."""
        ids = pairs.matrix.ids[ROWS].index
        for rows, own in pairs.select(np.arange(len(ids))):
            excluded = united(list(self.select(ids[rows])), own.shape)
            cells = [
                each.entry_rows() * np.int64(self._num_cols) + each.indices
                for each in (own, excluded)
            ]
            if not np.isin(*cells).all():
                return False
        return True


def united(parts: Sequence[tuple[np.ndarray, CSRBlock]], shape: tuple[int, int]) -> CSRBlock:
    """Return the cells that any part has. A part is the numbers of some rows, and their block."""
    cells = [rows[block.entry_rows()] * np.int64(shape[1]) + block.indices for rows, block in parts]
    rows, cols = np.divmod(np.sort(np.concatenate([np.empty(0, np.int64), *cells])), shape[1])
    return CSRBlock.from_entries(shape, rows, cols, np.ones(len(rows), np.float32))
