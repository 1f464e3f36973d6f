"""The argument `exclude`: the pairs that are not to be recommended.

Each part of the argument becomes a `Matrix` with its own ids, which may be larger than memory.
`Exclusions` picks the rows that a call asks for, out of one block at a time. It finds them by id,
so a row that the model lacks can have exclusions too. Candidates that differ by row are read in the
same way.
"""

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
    """Return a matrix for each part of `exclude`, apart from empty DataFrames.

    `id_names` are the columns that held the ids in training, and `name` is the argument's.
    """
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
    """Return a DataFrame of pairs as an input.

    Its ids are the columns `row_id` and `col_id`, or else those named as in training, or else its
    only two, rows first.
    """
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
    """The pairs of several matrices, with their columns at a model's positions.

    `ids` are the model's, and `name` is the argument that errors blame.
    """

    def __init__(self, matrices: Sequence[Matrix], ids: Ids, name: str = "exclude") -> None:
        self._num_cols = len(ids[COLS])
        self.parts = [ReindexedMatrix(each, name, ids) for each in matrices]
        # The largest comes first, since `select` lets it decide how many rows to take at a time.
        if len(self.parts) > 1:
            self.parts.sort(key=lambda part: -part.matrix.counts(ROWS).sum())

    def select(self, row_ids: pd.Index) -> Iterator[tuple[np.ndarray, CSRBlock]]:
        """Yield `(which, block)`, where row i of the block has the pairs of `row_ids[which[i]]`.

        Every id comes once, in no set order, and in blocks of bounded size. An id that no matrix
        has gets an empty row.
        """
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
        for rows, asked in pairs.select(np.arange(len(ids))):
            excluded = united(list(self.select(ids[rows])), asked.shape)
            if not cells_in(asked, excluded).all():
                return False
        return True


def cells_in(block: CSRBlock, other: CSRBlock) -> np.ndarray:
    """Return, for each entry of `block`, whether `other` has that cell. Both have one shape."""
    width = np.int64(block.shape[1])
    own_cells, other_cells = (each.entry_rows() * width + each.indices for each in (block, other))
    return np.isin(own_cells, other_cells)


def united(parts: Sequence[tuple[np.ndarray, CSRBlock]], shape: tuple[int, int]) -> CSRBlock:
    """Return one block of the cells of all the parts, with sorted columns and the value 1.

    A part is `(rows, block)`, and its row i goes to row `rows[i]` of the result. A cell that is in
    two parts occurs twice.
    """
    # A cell is numbered `row * columns + column`, so one sort orders both.
    cells = [rows[block.entry_rows()] * np.int64(shape[1]) + block.indices for rows, block in parts]
    rows, cols = np.divmod(np.sort(np.concatenate([np.empty(0, np.int64), *cells])), shape[1])
    return CSRBlock.from_entries(shape, rows, cols, np.ones(len(rows), np.float32))
