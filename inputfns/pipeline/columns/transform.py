"""Runs the user's `transform` on NumPy columns, and holds its results to one schema."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.pipeline.columns.decode import decode
from inputfns.pipeline.columns.fields import FieldSpec, fields_of, is_list
from inputfns.pipeline.columns.layout import Layout, Naming, by_column
from inputfns.pipeline.columns.ops import (
    Column,
    Columns,
    codes_of,
    is_coded,
    plain,
    size_of,
    unwrap,
)
from inputfns.pipeline.options import Options
from inputfns.sources.arrays import TEXT, to_arrow
from inputfns.sources.base import RowLocation
from inputfns.support.nests import Nest

SAMPLE_ROWS = 16


class Transformer:
    """It learns the result's types, and so the layout, from one call on a sample."""

    def __init__(
        self, fields: Sequence[FieldSpec], sample: Columns, options: Options, naming: Naming
    ) -> None:
        assert options.transform is not None
        self._function, self._given, self._naming = options.transform, fields, naming
        batch, keys = self._run(sample, fields)
        for field in batch.schema:
            if _holds_no_type(field.type) and batch.num_rows:
                raise InputError(
                    f"transform returned no value for column {field.name!r} on the first "
                    f"{batch.num_rows} rows, so it has no type.",
                    "Return NumPy arrays of a dtype, such as np.array([], 'int64') for an empty "
                    "list, and no nulls.",
                )
        self._fields = fields_of(batch.schema, {}, {})
        self._schema = batch.schema
        self.row_bytes = sum(map(size_of, self._decode(batch))) / max(batch.num_rows, 1)
        only_labels = set(map(str, options.labels)) - set(map(str, options.columns or ()))
        features = [name for name in keys if name not in only_labels]
        keys = {name: naming.keys.get(name, key) for name, key in keys.items()}
        self.layout = Layout.of(self._fields, features, options, Naming(keys, naming.bare))

    def __call__(self, columns: Columns) -> Columns:
        batch, _ = self._run(columns, self._fields)
        if not batch.schema.equals(self._schema):
            found, expected = _forms(fields_of(batch.schema, {}, {})), _forms(self._fields)
            for name in expected | found:
                if found.get(name) != expected.get(name):
                    raise InputError(
                        f"for column {name!r}, transform first returned "
                        f"{expected.get(name, 'nothing')}, and now {found.get(name, 'nothing')}.",
                        "Return the same columns each time; for rows of varying length, return an "
                        "object array of arrays.",
                    )
        return self._decode(batch)

    def _decode(self, batch: pa.RecordBatch) -> Columns:
        try:
            return decode(batch, self._fields, RowLocation("its result", range(batch.num_rows)))
        except InputError as error:  # its remedies, nulls= and dtypes=, act before a transform
            raise InputError(
                f"after transform, {error.problem}",
                "Return no nulls, and the same type each time, for example with astype.",
            ) from None

    def _run(
        self, columns: Columns, known: Sequence[FieldSpec]
    ) -> tuple[pa.RecordBatch, dict[str, Hashable]]:
        rows = len(columns[0])
        given = by_column(self._given, list(map(to_numpy, columns, self._given)))
        result = run_transform(
            self._function, {self._naming.given_as(k): v for k, v in given.items()}
        )
        if hasattr(result, "columns") and hasattr(result, "items"):
            result = dict(result.items())
        if not isinstance(result, Mapping) or not result:
            raise ArgumentTypeError(f"transform must return a dict of columns, not {result!r:.80}.")
        by_name = {field.name: field for field in known}
        arrays = {str(key): _to_arrow(str(key), each, by_name) for key, each in result.items()}
        if any(len(array) != rows for array in arrays.values()):
            lengths = {name: len(array) for name, array in arrays.items()}
            raise InputError(
                f"transform was given {rows:,} rows and returned {lengths}. It must keep every "
                "row.",
                "Leave rows out with filters= or nulls='drop'.",
            )
        return pa.RecordBatch.from_pydict(arrays), {str(key): key for key in result}


def _forms(fields: Sequence[FieldSpec]) -> dict[str, str]:
    return {
        field.name: f"{'text' if field.is_string else 'numbers'} of shape {(None, *field.dims)}"
        for field in fields
    }


def _to_arrow(name: str, values: Nest, known: Mapping[str, FieldSpec]) -> pa.Array:
    """Convert a result. One that shows no type, as its lists are all empty, takes the known one."""
    if isinstance(values, Mapping):
        values = {key: _to_arrow(f"{name}.{key}", each, known) for key, each in values.items()}
    elif isinstance(values, (np.ndarray, pd.Series)):
        values = values.copy()  # the function may fill it again while this block is still in use
    array = to_arrow(name, values, False, False)
    if name in known and _holds_no_type(array.type):
        with contextlib.suppress(pa.ArrowException):  # another shape, which the caller reports
            return array.cast(to_arrow(name, known[name].empty(), False).type)
    return array


def _holds_no_type(kind: pa.DataType) -> bool:
    while is_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = kind.value_type
    return pa.types.is_null(kind)


def run_transform(function: Callable[[Nest], Nest], batch: Nest) -> Nest:
    try:
        return function(batch)
    except StopIteration as error:
        raise InputError("transform raised StopIteration. It cannot end the data.") from error


def to_numpy(column: Column, field: FieldSpec) -> np.ndarray:
    """Return a copy. Strings are objects, and each ragged level is an object array of arrays."""
    if isinstance(column, np.ndarray):
        return column.copy()
    if is_coded(column) and len(column.dictionary) <= len(column):
        codes, texts = codes_of(column)
        return to_numpy(texts, field)[codes]
    flat, levels = unwrap(plain(column))
    flat = flat.view(pa.large_utf8()) if field.dtype == TEXT else flat
    values = flat.to_numpy(zero_copy_only=False, writable=True)
    for level in reversed(levels):
        if isinstance(level, tuple):
            values = values.reshape(*level, *values.shape[1:])
        else:
            cells = (values[start:stop] for start, stop in itertools.pairwise(level.tolist()))
            values = np.fromiter(cells, object, len(level) - 1)
    return values
