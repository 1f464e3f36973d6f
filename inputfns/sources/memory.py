"""Columns that are already in memory: NumPy arrays and DataFrames.

`ColumnsSource` can `take` any rows at any time, so the pipeline needs no shuffle windows for it.
Its pieces are just stretches of `_PIECE_ROWS` rows. Numeric arrays are not copied up front: only
the rows that are asked for are converted to Arrow.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from inputfns.errors import InputError, listed
from inputfns.sources import schemas
from inputfns.sources.arrays import aligned_empty, is_numeric, to_arrow
from inputfns.sources.base import (
    BaseSource,
    Chunks,
    ReadOptions,
    RowLocation,
    SizeEstimate,
    evenly_spaced,
)
from inputfns.storage.file import short_digest
from inputfns.store.entries import EntryKey

_PIECE_ROWS = 1 << 16


class ColumnsSource(BaseSource):
    """Columns in memory, from which any rows can be taken, so a full shuffle costs nothing.

    Numeric arrays stay where they are, memory-mapped or not. Others are converted once.
    `nan` says what NaN is: a "value", a "null", or a "null if asked", which is a null only if the
    input has the option `nulls`. `_given` has the caller's columns, and `_columns` those that can
    be read, in the form in which they are held.
    """

    is_live, take_bytes = True, 0

    def __init__(self, columns: Mapping[str, object], name: str, nan: str = "value") -> None:
        schemas.check_width(len(columns), name)
        self.name = name
        self._given, self._nan = columns, nan
        self._columns: dict[str, np.ndarray | pa.Array] = {}
        self.problems: dict[str, InputError] = {}
        fields = []
        for column, values in columns.items():
            if isinstance(values, pd.Series) and isinstance(values.dtype, np.dtype):
                values = values.to_numpy()
            try:
                if not (is_numeric(values) and values.ndim):
                    values = to_arrow(column, values, nan == "null")
                # Converting no rows gives the type without copying a numeric array.
                fields.append((column, to_arrow(column, values[:0], False).type))
                self._columns[column] = values
            except InputError as error:
                self.problems[column] = copy.copy(error)  # without the traceback and its frames
                fields.append((column, pa.null()))
        self.schema = pa.schema(fields)
        lengths = {len(values) for values in self._columns.values()}
        if len(lengths) > 1:
            shapes = {
                key: getattr(each, "shape", (len(each),)) for key, each in self._columns.items()
            }
            raise InputError(
                f"the columns of {name} differ in length: {shapes}.", "Give each a value per row."
            )
        rows = max(lengths, default=0)
        self.piece_rows = [min(_PIECE_ROWS, rows - start) for start in range(0, rows, _PIECE_ROWS)]

    def with_options(self, options: ReadOptions) -> ColumnsSource:
        is_asked = options.has_nulls and self._nan == "null if asked"
        return self._with_nan_as_null if is_asked else self

    def piece_key(self, piece: int) -> EntryKey:
        return EntryKey((piece, self._nan))

    @functools.cached_property
    def _with_nan_as_null(self) -> ColumnsSource:
        return ColumnsSource(self._given, self.name, "null")

    def __reduce__(self) -> tuple[object, ...]:
        return ColumnsSource, (self._given, self.name, self._nan)

    def take(self, rows: np.ndarray | range, columns: Sequence[str]) -> pa.RecordBatch:
        """Return these rows, in this order. A `range` must have the step 1."""
        arrays = []
        for column in columns:
            values = self._columns[column]
            if isinstance(rows, range):
                values = values[rows.start : rows.stop]
            elif isinstance(values, pa.Array):
                values = values.take(rows)
            elif values.flags.c_contiguous:
                out = aligned_empty((len(rows), *values.shape[1:]), values.dtype)
                values = values.take(rows, 0, out, "wrap")  # "raise" would buffer
            else:  # np.take would first copy the whole of a strided array
                values = values[rows]
            arrays.append(to_arrow(column, values, self._nan == "null"))
        return pa.RecordBatch.from_arrays(arrays, list(columns))

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        first = piece * _PIECE_ROWS
        end = first + self.piece_rows[piece]
        for chunk_start in range(first + start, end, chunk_rows):
            rows = range(chunk_start, min(chunk_start + chunk_rows, end))
            yield RowLocation(self.name, rows), self.take(rows, columns)

    def estimate_size(self, columns: Sequence[str]) -> SizeEstimate:
        """Report that reading holds no memory, and any piece that is known to hold a null."""
        for values in (self._columns[column] for column in columns):
            if isinstance(values, pa.Array) and values.null_count:
                row = values.is_null().index(True).as_py()
                return SizeEstimate(reader_bytes=0, piece_with_null=row // _PIECE_ROWS)
        return SizeEstimate(reader_bytes=0)

    def fingerprint(self) -> dict[str, str]:
        """Return a digest of the row count and of 64 evenly spaced rows."""
        rows = sum(self.piece_rows)
        sample = self.take(np.array(evenly_spaced(rows, 64), np.int64), list(self._columns))
        return {self.name: digest_of(sample, rows)}


def digest_of(sample: pa.RecordBatch | pa.Table, rows: int) -> str:
    """Return a digest of a row count and of some of the rows' values."""
    return short_digest(repr([rows, *map(_plain_values, sample.columns)]))


def _plain_values(column: pa.Array | pa.ChunkedArray) -> list[object]:
    """Return the values as Python objects whose `repr` is the same in every version.

    The text of time objects differs between versions, so times are taken as numbers.
    """
    if pa.types.is_temporal(column.type) and not pa.types.is_interval(column.type):
        column = column.cast(pa.int32() if column.type.bit_width == 32 else pa.int64())
    return column.to_pylist()


def frame_columns(frame: pd.DataFrame, name: str = "the DataFrame") -> dict[str, pd.Series]:
    """Return the frame's columns under their names as text. The index is not a column."""
    names = pd.Index([str(column) for column in frame.columns])
    if names.has_duplicates:
        repeated = listed(names[names.duplicated()].unique())
        raise InputError(f"{name} has more than one column named {repeated}.", "Rename them.")
    return {text: series for text, (_, series) in zip(names, frame.items(), strict=True)}
