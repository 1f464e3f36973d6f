"""Reads and checks a matrix's entries: from a table, from SciPy, or from a sparse tensor.

The kernels check nothing, so the checks are here: ids are not null, values and weights are finite
as float32, weights are not negative, and positions lie within the shape. An error names the row of
the table, or the cell, that is at fault.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError
from inputfns.sources.base import BaseSource, Chunks, RowLocation, scan, with_progress
from inputfns.wals.matrices.csr import MAX_POSITIONS, CSRBlock
from inputfns.wals.matrices.ids import COLS, ROWS, SIDES, Ids, IdTable, table_and_positions
from inputfns.wals.matrices.numbering import Numbering, decoded
from inputfns.wals.resources import parallel_map, read_ahead, require_memory

if TYPE_CHECKING:
    from scipy.sparse import spmatrix

Chunk: TypeAlias = tuple[RowLocation, pa.RecordBatch]

MAX_CHUNK_ROWS = 1 << 18
_NUMBERED_AT_ONCE = 1 << 20  # Entries that are gathered before their ids are numbered.
_POSITION_BYTES = 96  # For each row or column: its id, sorting offsets and the narrowest factors.
_NUMERIC = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)


class ColumnNames(NamedTuple):
    """The columns of a table that make an entry."""

    row: str
    col: str
    value: str | None
    weight: str | None

    @property
    def ids(self) -> tuple[str, str]:
        return self.row, self.col

    @property
    def used(self) -> list[str]:
        """The names that are given, each once."""
        return list(dict.fromkeys(name for name in self if name is not None))

    def entries(self, chunk: Chunk, ids: Ids) -> Entries:
        """Return the entries of a chunk, at their positions in the id tables of the whole."""
        location, batch = chunk
        values, weights = checked_numbers(batch, location, self)
        remedy = f"{location.name} has changed since its ids were read. Make the input again."
        columns = batch.column(self.row), batch.column(self.col)
        rows, cols = parallel_map(
            lambda side: ids[side].require_column(columns[side], SIDES[side], remedy), (ROWS, COLS)
        )
        return Entries(rows, cols, values, weights)

    def id_columns(self, chunk: Chunk) -> dict[str, pa.Array]:
        """Check a chunk's rows, and return its two columns of ids."""
        location, batch = chunk
        checked_numbers(batch, location, self)
        return {name: batch.column(name) for name in self.ids}


class EntryTable(NamedTuple):
    """A table with one entry a row. Its source can be read many times."""

    source: BaseSource
    names: ColumnNames

    def scan(self, chunk_rows: int = MAX_CHUNK_ROWS) -> Chunks:
        chunks = scan(self.source, self.names.used, chunk_rows)
        return with_progress(chunks, int(sum(self.source.piece_rows)), "Reading entries")


class Entries(NamedTuple):
    """Entries in the order of the data. `rows` and `cols` are positions in id tables."""

    rows: np.ndarray
    cols: np.ndarray
    values: np.ndarray
    weights: np.ndarray | None

    def take(self, which: np.ndarray | slice) -> Entries:
        weights = None if self.weights is None else self.weights[which]
        return Entries(self.rows[which], self.cols[which], self.values[which], weights)

    def packed(self) -> np.ndarray:
        """Return the entries as int32 items, [entries, 3], or [entries, 4] with weights."""
        numbers = [each.view(np.int32) for each in (self.values, self.weights) if each is not None]
        return np.stack([self.rows, self.cols, *numbers], axis=1, dtype=np.int32, casting="unsafe")


def checked_numbers(
    batch: pa.RecordBatch, location: RowLocation, names: ColumnNames
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a batch's values and weights, or raise if a row has a null or a bad number.

    Without a column of values they are ones, and without one of weights those are None.
    """
    for name in names.used:
        _refuse_nulls(batch.column(name), name, location)
    values, weights = (
        None if name is None else _numbers(batch.column(name), name, location, signed)
        for name, signed in ((names.value, True), (names.weight, False))
    )
    return np.ones(batch.num_rows, np.float32) if values is None else values, weights


def numbered(numberings: Sequence[Numbering], columns: Sequence[pa.Array]) -> list[np.ndarray]:
    """Add a chunk's row ids and col ids, and return their codes."""
    return parallel_map(lambda side: numberings[side].add(columns[side]), (ROWS, COLS))


def table_entries(table: EntryTable) -> tuple[Ids, Entries]:
    """Read a whole table into memory. Return its id tables, and its entries by position.

    The table is read only once. Ids get codes as they come, one thread for each side, and the codes
    become positions when all the ids are known and sorted.
    """
    names, numbers = table.names, []
    numberings = [Numbering(f"column {name!r}") for name in names.ids]
    codes: list[list[np.ndarray]] = [[], []]  # [side][chunk]
    waiting: list[pa.RecordBatch] = []  # Threads take too long to start for each small chunk.

    def number(side: int) -> None:
        codes[side] += [numberings[side].add(each.column(names.ids[side])) for each in waiting]

    for location, batch in read_ahead(table.scan()):
        numbers.append(checked_numbers(batch, location, names))
        waiting.append(batch)
        if sum(map(len, waiting)) >= _NUMBERED_AT_ONCE:
            parallel_map(number, (ROWS, COLS))
            waiting.clear()
    parallel_map(number, (ROWS, COLS))
    waiting.clear()
    (row_ids, rows), (col_ids, cols) = parallel_map(
        lambda side: table_and_positions(numberings[side], codes[side]), (ROWS, COLS)
    )
    codes.clear()
    values, weights = zip(*numbers, strict=True)
    joined = np.concatenate(values), None if names.weight is None else np.concatenate(weights)
    return (row_ids, col_ids), Entries(rows, cols, *joined)


def scipy_entries(matrix: spmatrix) -> tuple[Ids, Entries]:
    """Read a SciPy sparse matrix's stored entries, stored zeros too."""
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise InputError(
            f"the sparse matrix has shape {matrix.shape} and holds {matrix.dtype}.",
            "Give one of real numbers, in two dimensions.",
        )
    if not 0 < min(matrix.shape) <= max(matrix.shape) <= MAX_POSITIONS:
        raise InputError(
            f"the sparse matrix has shape {matrix.shape}, but a side must have 1 to "
            f"{MAX_POSITIONS:,} positions.",
            "If they are raw ids, pass a table of them instead.",
        )
    require_memory(
        sum(map(int, matrix.shape)) * _POSITION_BYTES,
        f"the ids and smallest factors of a sparse matrix of shape {matrix.shape}",
    )
    triples = matrix.tocoo(copy=False)
    rows, cols = triples.row, triples.col
    for positions, size in zip((rows, cols), matrix.shape, strict=True):
        if len(positions) and not 0 <= positions.min() <= positions.max() < size:
            raise InputError(f"the sparse matrix has entries outside its shape {matrix.shape}.")
    values = _finite(triples.data, "the sparse matrix", lambda e: f"({rows[e]}, {cols[e]})")
    row_ids, col_ids = (IdTable.of_positions(size) for size in matrix.shape)
    return (row_ids, col_ids), Entries(rows, cols, values, None)


def tensor_rows(
    indices: np.ndarray, values: np.ndarray, shape: tuple[int | None, int], name: str
) -> tuple[np.ndarray, CSRBlock]:
    """Return the rows of the sparse tensor called `name`, as they first occur, and their block.

    Entries at (7, 1), (3, 0) and (7, 0) give the rows `[7, 3]`, and a block of two rows with the
    columns `[0, 1]` and `[0]`. A whole row that comes again, with the same values, counts once. Any
    other repeated pair is an error. A `shape[0]` of None allows any row number, as a projection
    does.
    """
    rows, cols = indices.T
    outside = (cols < 0) | (cols >= shape[1]) | (rows < 0)
    if shape[0] is not None:
        outside |= rows >= shape[0]
    if outside.any():
        at = int(np.argmax(outside))
        raise InputError(
            f"{name} has an entry at ({rows[at]}, {cols[at]}), outside the shape {shape}.",
            "Number rows and columns from 0, and check whether it should be transposed.",
        )
    _finite(values, name, lambda at: f"({rows[at]}, {cols[at]})")
    codes, distinct = pd.factorize(rows)
    block = CSRBlock.from_entries((len(distinct), shape[1]), codes, cols, values)
    if block.is_canonical():
        return distinct, block
    order = np.lexsort((cols, codes))
    codes, cols, values = codes[order], cols[order], values[order]
    # The first entry of each distinct pair.
    starts = np.flatnonzero(np.r_[True, (codes[1:] != codes[:-1]) | (cols[1:] != cols[:-1])])
    codes, cols = codes[starts], cols[starts]
    # A batch that runs from one epoch into the next may hold a whole row again.
    copies = np.diff(starts, append=len(values))
    # A row has come as often as its rarest pair, so a pair with more copies is a duplicate.
    least = np.minimum.reduceat(copies, np.searchsorted(codes, np.arange(len(distinct))))
    differs = np.minimum.reduceat(values, starts) != np.maximum.reduceat(values, starts)
    if (duplicated := differs | (copies > least[codes])).any():
        at = int(np.argmax(duplicated))
        raise InputError(
            f"the pair ({distinct[codes[at]]}, {cols[at]}) is duplicated in {name}.",
            "Merge its entries, as wals_input_fn(duplicates='sum') does.",
        )
    return distinct, CSRBlock.from_entries(block.shape, codes, cols, values[starts])


def _refuse_nulls(array: pa.Array, name: str, location: RowLocation) -> None:
    """Raise if the column called `name` holds a null or a NaN, and say in which row."""
    if pa.types.is_dictionary(array.type) and array.dictionary.null_count:
        array = decoded(array)
    if array.null_count or pa.types.is_floating(array.type):
        first = pc.is_null(array, nan_is_null=True).index(True).as_py()
        if first >= 0:
            raise InputError(
                f"column {name!r} is null or NaN at {location.at(first)}.",
                "Drop or fill such rows. An input such as csv_input_fn(paths, nulls='drop') does "
                "so, and can be passed as the data.",
                path=location.path,
            )


def _numbers(array: pa.Array, name: str, location: RowLocation, signed: bool) -> np.ndarray:
    """Return a column as finite float32 numbers, which may be negative only if `signed`."""
    array = decoded(array)
    if not any(test(array.type) for test in _NUMERIC):
        raise InputError(f"column {name!r} holds {array.type}.", "Convert it to numbers.")
    numbers = _finite(array.to_numpy(zero_copy_only=False), f"column {name!r}", location.at)
    if not signed and (numbers < 0).any():
        first = int(np.argmax(numbers < 0))
        raise InputError(
            f"column {name!r} has the negative weight {numbers[first]} at {location.at(first)}.",
            "Give weights of 0 or more.",
            path=location.path,
        )
    return numbers


def _finite(numbers: np.ndarray, what: str, place: Callable[[int], str]) -> np.ndarray:
    """Return the numbers as float32, or raise if one is not finite. `place(i)` says where i is."""
    with np.errstate(over="ignore"):
        narrow = numbers.astype(np.float32, copy=False)
    finite = np.isfinite(narrow)
    if not finite.all():
        first = int(np.argmin(finite))
        raise InputError(
            f"{what} is {numbers[first]} at {place(first)}, which is not a finite float32.",
            "Drop the entry or scale it down.",
        )
    return narrow
