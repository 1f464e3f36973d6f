"""The user's own ids, and their positions in the matrix."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.sources.schemas import takeable
from inputfns.sources.slices import size_of
from inputfns.wals.kernels.lookup import positions_in, slots_of
from inputfns.wals.kernels.texts import TextIndex, is_text, sort_order
from inputfns.wals.resources import parallel_map, spans

ROWS, COLS = 0, 1  # The two sides of a matrix, as indices of every pair.
SIDES = ("row", "col")
UNKNOWN_ID_REMEDY = (
    "The model knows only the ids of its first fit: leave out the others, or refresh it by fitting "
    "a new model with warm_start_from=."
)
_FEW_IDS = 1 << 14  # For so few strings, our kernels are not worth loading.

IdList: TypeAlias = Iterable[Hashable]  # A list, an array, a Series or an Arrow array of ids.


class IdTable:
    """Sorted, distinct ids. An id's position is its row, or column, of the matrix."""

    def __init__(self, array: pa.Array) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __reduce__(self) -> tuple[object, ...]:
        """Its hash indexes are not sent to workers."""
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
        extension = isinstance(self.array.type, pa.BaseExtensionType)
        return pd.Index(self.array.to_pylist() if extension else self.array.to_pandas())

    def at(self, position: int) -> Any:
        """Return one id as a Python value."""
        return self.array[int(position)].as_py()

    def find(self, ids: pd.Index) -> np.ndarray:
        """Return each id's position, or -1."""
        if {ids.dtype.kind, self.index.dtype.kind} in ({"f", "i"}, {"f", "u"}):
            # As floats, large integers would match their neighbours.
            return self.index.astype(object).get_indexer(ids.astype(object))
        is_long_text = len(self) > _FEW_IDS and self.index[:1].inferred_type == "string"
        if is_long_text and len(ids) and ids.inferred_type == "string" and not ids.hasnans:
            column = pa.table({"id": pa.array(ids, pa.large_string())})["id"].combine_chunks()
            return self._text_index.positions(column).astype(np.intp)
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
        """As `find`, but an id of another type is an error, and not just unknown."""
        positions = self.find(ids)
        if (positions < 0).any() and not self.may_hold(unknown := ids[positions < 0]):
            self.require(unknown, side, "")
        return positions

    def require_column(self, column: pa.Array, side: str, remedy: str) -> np.ndarray:
        """Return the int32 position of each id in a column without nulls, as `require` does."""
        positions = self.find_quickly(column)
        if positions is not None and positions.min(initial=0) >= 0:
            return positions
        table, codes = encode(pa.chunked_array([column]), f"the {side} ids")
        return self.require(table.index, side, remedy).astype(np.int32)[codes]

    def find_quickly(self, column: pa.Array) -> np.ndarray | None:
        """Return each id's position or -1; or None unless both are signed integers or text."""
        if is_text(column.type) and column.type == self.array.type and len(column) > 0:
            parts = [column[span] for span in spans(len(column), _FEW_IDS)]
            return np.concatenate(parallel_map(self._text_index.positions, parts))
        if not all(pa.types.is_signed_integer(each.type) for each in (column, self.array)):
            return None
        return positions_in(self._slots, column.to_numpy())

    @functools.cached_property
    def _slots(self) -> np.ndarray:
        return slots_of(self.array.to_numpy())

    @functools.cached_property
    def _text_index(self) -> TextIndex:
        return TextIndex(self.array)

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


class IdCollector:
    """Finds the table of a column that comes in parts, of which it holds about `max_bytes`."""

    def __init__(self, name: str, max_bytes: int) -> None:
        self._name, self._max_bytes = name, max_bytes
        self._texts: TextIndex | None = None
        self._known: IdTable | None = None
        self._pending: list[pa.Array] = []
        self._free_bytes = max_bytes

    def add(self, part: pa.Array) -> None:
        if is_text((part := decoded(part)).type):
            self._texts = self._texts or TextIndex(part[:0])
            self._texts.add(part)
            return
        if self._free_bytes < 0:
            self._merge()
        if self._known and (positions := self._known.find_quickly(part)) is not None:
            part = part.filter(pa.array(positions < 0))
        if len(part):
            self._pending.append(part)
        self._free_bytes -= part.nbytes

    def table(self) -> IdTable:
        """Return the table of all that was added."""
        if self._texts:
            ids, self._texts = self._texts.array(), None
            return IdTable(ids.take(_sort_order(ids)))
        self._merge()
        assert self._known is not None, "nothing was added"
        return self._known

    def _merge(self) -> None:
        if not self._pending:
            return
        known = [self._known.array.cast(self._pending[0].type)] if self._known else []
        self._known, _ = encode(pa.chunked_array(known + self._pending), self._name)
        # Waiting for as much as is known keeps the time of all the merges linear.
        self._pending, self._free_bytes = [], max(self._max_bytes, self._known.array.nbytes)
        pa.default_memory_pool().release_unused()


class IdEncoder:
    """As `encode`, for a column of `count` ids that comes in parts. Of text, it holds codes."""

    def __init__(self, name: str, count: int) -> None:
        self._name, self._count = name, count
        self._texts: TextIndex | None = None
        self._parts: list[pa.Array] = []
        self._codes: list[np.ndarray] = []
        self.held_bytes = 0  # Of the parts that are held as they came.

    def add(self, part: pa.Array) -> None:
        if not self._texts and self._count > _FEW_IDS and is_text((none := decoded(part[:0])).type):
            self._texts = TextIndex(none)
        if self._texts:
            self._codes.append(self._texts.add(decoded(part)))
        else:
            self._parts.append(part)
            self.held_bytes += size_of(part)

    def result(self) -> tuple[IdTable, np.ndarray]:
        if not self._texts:
            return encode(pa.chunked_array(self._parts), self._name)
        ids, self._texts = self._texts.array(), None
        return _in_order(ids, self._codes)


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


def decoded(array: pa.Array) -> pa.Array:
    """Return the same values without a dictionary or views."""
    if pa.types.is_dictionary(array.type):
        return decoded(array.dictionary).take(array.indices)
    return takeable(array)


def encode(column: pa.ChunkedArray, name: str) -> tuple[IdTable, np.ndarray]:
    """Return the table of a column's ids, and each one's position. The column has no nulls."""
    column = pa.chunked_array([decoded(part) for part in column.chunks])
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        table, codes = encode(pa.chunked_array([part.storage for part in column.chunks]), name)
        return IdTable(pa.ExtensionArray.from_storage(kind, table.array)), codes
    if pa.types.is_integer(kind):
        low, high = (bound.as_py() for bound in pc.min_max(column).values())
        if high < 2**63:
            if high - low < 4 * len(column):
                return _encode_range(column, low, high)
            column = column.cast(pa.int64())
    elif pa.types.is_floating(kind):
        column = pc.add(column.cast(pa.float64()), 0.0)  # -0.0 and 0.0 are one id.
    try:
        parts = column.dictionary_encode().chunks
        return _in_order(parts[-1].dictionary, [part.indices.to_numpy() for part in parts])
    except pa.ArrowNotImplementedError:
        raise InputError(
            f"{name} holds {kind}, which cannot be sorted as ids.", "Convert it to text or numbers."
        ) from None


def distinct_ids(parts: Sequence[pa.Array], name: str) -> pa.Array:
    """Return the parts' ids, each once, in their own type. A table's depends on its values."""
    column = pa.chunked_array([decoded(part) for part in parts])
    return encode(column, name)[0].array.cast(column.type)


def _in_order(ids: pa.Array, codes: Sequence[np.ndarray]) -> tuple[IdTable, np.ndarray]:
    """Sort distinct ids, and give their positions in place of `codes`, which index them."""
    order = _sort_order(ids)

    def positions() -> np.ndarray:
        rank = np.empty(len(order), np.int32)
        rank[order] = np.arange(len(order), dtype=np.int32)
        return np.concatenate([rank.take(part) for part in codes])

    found, taken = parallel_map(lambda job: job(), [positions, lambda: ids.take(order)])
    return IdTable(taken), found


def _sort_order(ids: pa.Array) -> np.ndarray:
    if is_text(ids.type) and len(ids) > _FEW_IDS:
        return sort_order(ids)
    return pc.sort_indices(ids).to_numpy()


def _encode_range(column: pa.ChunkedArray, low: int, high: int) -> tuple[IdTable, np.ndarray]:
    """Number the ids through a table as long as their range, which is faster than hashing."""
    seen = np.zeros(high - low + 1, bool)
    for part in column.chunks:
        seen[np.subtract(part.to_numpy(), low, dtype=np.int64, casting="unsafe")] = True
    rank = np.cumsum(seen, dtype=np.int32)
    rank -= 1
    codes, start = np.empty(len(column), np.int32), 0
    for part in column.chunks:
        offsets = np.subtract(part.to_numpy(), low, dtype=np.int64, casting="unsafe")
        rank.take(offsets, out=codes[start : start + len(part)], mode="clip")
        start += len(part)
    return IdTable(pa.array(np.flatnonzero(seen) + low)), codes
