"""The user's own ids, and their positions in the matrix.

Each side has an `IdTable`, whose ids are sorted and distinct. So positions do not depend on the
order of the data, and mapping one table's positions to another's keeps their order. A table never
changes, and builds its hash indexes when they are first needed.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.wals.matrices.numbering import FEW_IDS, Numbering, decoded
from inputfns.wals.resources import parallel_map, spans

ROWS, COLS = 0, 1  # The two sides of a matrix, as indices of every pair.
SIDES = ("row", "col")
UNKNOWN_ID_REMEDY = (
    "The model knows only the ids of its first fit: leave out the others, add them with "
    "update_rows and update_cols, or fit a new model with warm_start_from=."
)

IdList: TypeAlias = Iterable[Hashable]  # A list, an array, a Series or an Arrow array of ids.


class IdTable:
    """Sorted, distinct ids. An id's position is its row, or column, of the matrix.

    In these methods, `side` is the word "row" or "col" and `name` an argument's name. Both serve
    only to word errors.
    """

    def __init__(self, array: pa.Array) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the ids, so that the hash indexes are not sent to workers."""
        return IdTable, (self.array,)

    @classmethod
    def of_positions(cls, count: int) -> IdTable:
        """Return the table in which each position is its own id."""
        return cls(pa.array(np.arange(count, dtype=np.int64)))

    @classmethod
    def of(cls, ids: IdList, name: str) -> IdTable:
        """Return the table of the ids in the argument called `name`."""
        try:
            array = pa.array(as_index(ids, name), from_pandas=True)
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(f"{name} must hold ids of one type: {error}.") from None
        if array.null_count or not len(array):
            raise InputError(f"{name} is empty or holds a null.", "Give an id for each position.")
        table, _ = encode(pa.chunked_array(array if hasattr(array, "chunks") else [array]), name)
        if len(table) < len(array):
            raise InputError(f"{name} repeats an id.", "Give each id once.")
        return table

    @functools.cached_property
    def index(self) -> pd.Index:
        """The ids as a pandas index."""
        extension = isinstance(self.array.type, pa.BaseExtensionType)
        return pd.Index(self.array.to_pylist() if extension else self.array.to_pandas())

    def at(self, position: int) -> Any:
        """Return one id as a Python value."""
        return self.array[int(position)].as_py()

    def find(self, ids: pd.Index) -> np.ndarray:
        """Return each id's position, or -1 for one that the table lacks."""
        if {ids.dtype.kind, self.index.dtype.kind} in ({"f", "i"}, {"f", "u"}):
            # As floats, large integers would match their neighbours.
            return self.index.astype(object).get_indexer(ids.astype(object))
        is_text = len(ids) and ids.inferred_type == "string" and not ids.hasnans
        if is_text and len(self) > FEW_IDS and self.index[:1].inferred_type == "string":
            # A large table of text is searched by `_numbering`, so pandas need not hash it too.
            # `pa.array` may give a chunked array, and the table turns either kind into a plain one.
            column = pa.table({"id": pa.array(ids, pa.large_string())})["id"].combine_chunks()
            return self._numbering.codes(column).astype(np.intp)
        return self.index.get_indexer(ids)

    def require(self, ids: pd.Index, side: str, remedy: str) -> np.ndarray:
        """Return each id's position, or raise an error that ends with `remedy`."""
        positions = self.find(ids)
        if (positions < 0).any():
            unknown = listed(ids[positions < 0].unique().tolist(), 5)
            known = listed(self.index[:3].tolist())
            if ids.inferred_type != self.index[:1].inferred_type:
                remedy = f"They are of type {self.index[:1].inferred_type}: convert yours. {remedy}"
                remedy = remedy.strip()
            raise InputError(f"unknown {side} id {unknown}; the known ids begin {known}.", remedy)
        return positions

    def find_of_same_kind(self, ids: pd.Index, side: str) -> np.ndarray:
        """Return each id's position or -1, but raise if the unknown ids are of another type."""
        positions = self.find(ids)
        if (positions < 0).any() and not self.may_hold(unknown := ids[positions < 0]):
            self.require(unknown, side, "")
        return positions

    def require_column(self, column: pa.Array, side: str, remedy: str) -> np.ndarray:
        """Return the int32 position of each id in an Arrow column without nulls, or raise.

        Ids of the table's own type are looked up in parallel, without pandas. Other types, and a
        column with an unknown id, go through `require`, which converts them or words the error.
        """
        kinds = decoded(column[:0]).type, self.array.type
        if kinds[0] == kinds[1] or all(map(pa.types.is_signed_integer, kinds)):
            parts = [column[span] for span in spans(len(column), FEW_IDS)]
            positions = np.concatenate(
                [np.empty(0, np.int32), *parallel_map(self._numbering.codes, parts)]
            )
            if positions.min(initial=0) >= 0:
                return positions
        table, codes = encode(pa.chunked_array([column]), f"the {side} ids")
        return self.require(table.index, side, remedy).astype(np.int32)[codes]

    @functools.cached_property
    def _numbering(self) -> Numbering:
        """A hash table of the ids. They are distinct, so their codes are their positions."""
        numbering = Numbering("the ids")
        numbering.add(self.array)
        return numbering

    def may_hold(self, ids: pd.Index) -> bool:
        """Return whether ids are of a kind that could match these. Nulls are of any kind."""
        kinds = {self.index[:1].inferred_type, ids.dropna().inferred_type}
        numbers = {"integer", "floating", "mixed-integer-float"}
        return len(kinds) == 1 or kinds <= numbers or not ids.notna().any()

    def require_same_kind(self, other: IdTable, name: str) -> None:
        """Raise if the other table's ids are of a kind that could match none of these."""
        if not self.may_hold(other.index[:1]):
            kinds = [table.index[:1].inferred_type for table in (self, other)]
            raise InputError(
                f"{name} are {kinds[1]}, but the model's are {kinds[0]}.",
                "Convert them, unless rows and columns have been swapped.",
            )


Ids: TypeAlias = tuple[IdTable, IdTable]


def as_index(ids: IdList, name: str) -> pd.Index:
    """Return the argument called `name`, a collection of ids, as an index."""
    if isinstance(ids, pa.Array | pa.ChunkedArray):
        ids = ids.to_pandas()
    if not pd.api.types.is_list_like(ids) or getattr(ids, "ndim", 1) != 1:
        raise ArgumentTypeError(
            f"{name} must be a flat list of ids.",
            "For one id, pass [id]. Of a table, pass one column.",
        )
    index = pd.Index(ids, tupleize_cols=False)
    return pd.Index(np.asarray(index)) if isinstance(index, pd.CategoricalIndex) else index


def encode(column: pa.ChunkedArray, name: str) -> tuple[IdTable, np.ndarray]:
    """Return the table of a column's ids, and each one's position. The column has no nulls.

    The column c, a, c, b gives the table a, b, c and the positions `[2, 0, 2, 1]`.
    """
    numbering = Numbering(name)
    return table_and_positions(numbering, list(map(numbering.add, column.chunks)))


def table_and_positions(
    numbering: Numbering, codes: Sequence[np.ndarray]
) -> tuple[IdTable, np.ndarray]:
    """Return the table of all that was added, and the positions of the ids that got these codes.

    `codes` has results of `numbering.add`, and the positions are one array for all of them.
    """
    ids, ranks = numbering.sorted_ids()
    return IdTable(ids), np.concatenate([ranks[:0], *map(ranks.take, codes)])


def distinct_ids(parts: Sequence[pa.Array], name: str) -> pa.Array:
    """Return the ids of all the parts, each once, unsorted and in the parts' own type.

    The type of an `IdTable` depends on its values: uint64 becomes int64 if all of them fit. Keeping
    the parts' type lets results of this function be merged with each other.
    """
    numbering = Numbering(name)
    for part in parts:
        numbering.add(part)
    return numbering.ids().cast(numbering.kind)
