"""Runs a user's transform on NumPy columns, and holds its results to one schema."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.pipeline.columns.decode import decode
from inputfns.pipeline.columns.encoding import Encoder, holds_text
from inputfns.pipeline.columns.fields import FieldSpec, encoded, fields_of, is_list
from inputfns.pipeline.columns.layout import Naming, by_column
from inputfns.pipeline.columns.ops import (
    Column,
    Columns,
    codes_of,
    is_coded,
    plain,
    size_of,
    unwrap,
)
from inputfns.pipeline.map_workers import Call, MapWorkers, map_workers
from inputfns.pipeline.options import DEFAULT_BUDGET, Transform
from inputfns.pipeline.order.permutations import Key, random_generator
from inputfns.sources.arrays import TEXT, to_arrow
from inputfns.sources.base import RowLocation
from inputfns.support.nests import Nest, map_with_paths
from inputfns.support.processes import IdlePools
from inputfns.support.user_warnings import warn

SAMPLE_ROWS = 16
_CALLS_A_WORKER = 4


Draws = Iterable[tuple[int, Key]]
"""Runs of rows, as the number of rows and the key of their random generator."""


def names_rng(function: Transform) -> bool:
    """Tell whether a function has an argument `rng` that still needs a value."""
    try:
        parameter = inspect.signature(function).parameters.get("rng")
    except (TypeError, ValueError):  # a built-in function may have no signature
        return False
    return parameter is not None and parameter.default in (None, parameter.empty)


def _require_one_argument(function: Transform, has_rng: bool) -> None:
    try:
        inspect.signature(function, follow_wrapped=False).bind(
            {}, **{"rng": None} if has_rng else {}
        )
    except TypeError as error:
        raise ArgumentTypeError(
            f"a transform cannot be called with one dict of columns: {error}.",
            "Take one argument, which holds the labels too. Only fn.map(...) also gives an rng.",
        ) from None
    except ValueError:  # a built-in function may have no signature
        pass


class Transformer:
    """One transform. It learns the result's types from one call on a sample.

    Attributes:
        fields: Those of the result.
        naming: The keys of the result's columns, all of them and in order.
        sample: The result for the sample.
    """

    def __init__(
        self,
        function: Transform,
        given: Sequence[FieldSpec],
        naming: Naming,
        sample: Columns,
        encode: Mapping[str, Encoder],
        rng_number: int | None,
        workers: int = 0,
    ) -> None:
        """`rng_number` tells apart the transforms that get a random generator."""
        self._function, self._given, self._given_naming = function, given, naming
        self.rng_number, self.workers = rng_number, workers
        _require_one_argument(function, rng_number is not None)
        calls = self.calls(sample, [])
        with self.started(min(workers, 1), DEFAULT_BUDGET, threading.Event()) as started:
            if started is not None:
                started.submit(calls)
            batch, keys = self._results(calls, started, given)
        for field in batch.schema:
            if _holds_no_type(field.type) and batch.num_rows:
                raise InputError(
                    f"transform returned no value for column {field.name!r} on the first "
                    f"{batch.num_rows} rows, so it has no type.",
                    "Return NumPy arrays of a dtype, such as np.array([], 'int64') for an empty "
                    "list, and no nulls.",
                )
        self._schema, self._returned = batch.schema, fields_of(batch.schema, {}, {})
        for field in self._returned:
            _check_not_encoded(field, encode.get(field.name), given)
        self.fields = [encoded(field, encode.get(field.name)) for field in self._returned]
        self.naming = Naming({k: naming.keys.get(k, key) for k, key in keys.items()}, naming.bare)
        self.sample = self.decode(batch)
        self.row_bytes = sum(map(size_of, self.sample)) / max(batch.num_rows, 1)

    def started(
        self, count: int, most_bytes: int, stop: threading.Event, idle: IdlePools | None = None
    ) -> contextlib.AbstractContextManager[MapWorkers | None]:
        """Lend so many worker processes, or None."""
        if not count:
            return contextlib.nullcontext()
        return map_workers(self._function, count, most_bytes, stop, idle, id(self))

    def calls(self, columns: Columns, draws: Draws) -> list[Call]:
        """Return one call for all the rows or, if it takes an rng, one for each draw."""
        arrays = by_column(self._given, list(map(to_numpy, columns, self._given)))
        given = {self._given_naming.given_as(name): each for name, each in arrays.items()}
        whole = Call(given, len(columns[0]))
        if self.rng_number is None:
            return [whole]
        calls, start = [], 0
        for size, key in list(draws) or [(whole.rows, ())]:
            rng = random_generator((*key, self.rng_number))
            calls.append(whole.between(start, start := start + size)._replace(rng=rng))
        return calls

    def submit(self, columns: Columns, draws: Draws, workers: MapWorkers | None) -> list[Call]:
        """Return the calls for these rows. Workers, if there are any, begin on them."""
        calls = self.calls(columns, draws)
        if workers is None:
            return calls
        if self.rng_number is None:
            rows = len(columns[0])
            row_bytes = self.row_bytes + sum(map(size_of, columns)) / rows
            fitting = workers.most_bytes / _CALLS_A_WORKER / workers.count / row_bytes
            size = max(int(min(rows / _CALLS_A_WORKER / workers.count, fitting)), 1)
            calls = [calls[0].between(start, start + size) for start in range(0, rows, size)]
        workers.submit(calls)
        return calls

    def collect(self, calls: Sequence[Call], workers: MapWorkers | None) -> pa.RecordBatch:
        """Return the function's result for what was submitted, not yet decoded."""
        batch, _ = self._results(calls, workers, self._returned)
        if not batch.schema.equals(self._schema):
            found, expected = _forms(fields_of(batch.schema, {}, {})), _forms(self._returned)
            for name in expected | found:
                if found.get(name) != expected.get(name):
                    raise InputError(
                        f"for column {name!r}, transform first returned "
                        f"{expected.get(name, 'nothing')}, and now {found.get(name, 'nothing')}.",
                        "Return the same columns each time; for rows of varying length, return an "
                        "object array of arrays.",
                    )
        return batch

    def decode(self, batch: pa.RecordBatch) -> Columns:
        try:
            return decode(batch, self.fields, RowLocation("its result", range(batch.num_rows)))
        except InputError as error:  # its remedies, such as nulls=, act before a transform
            weights = ", no negative weights" * any(field.is_weight for field in self.fields)
            raise InputError(
                f"after transform, {error.problem}",
                f"Return no nulls{weights}, and the same type each time, for example with astype.",
            ) from None

    def _results(
        self, calls: Sequence[Call], workers: MapWorkers | None, known: Sequence[FieldSpec]
    ) -> tuple[pa.RecordBatch, dict[str, Hashable]]:
        if workers is None:
            result = _joined(list(map(self._call_here, calls)))
        else:
            result = _joined(list(map(_as_columns, workers.collect(calls), calls)))
        by_name = {field.name: field for field in known}
        made = {str(key): _to_arrow(str(key), each, by_name) for key, each in result.items()}
        _require_rows(made, sum(call.rows for call in calls))
        return pa.RecordBatch.from_pydict(made), {str(key): key for key in result}

    def _call_here(self, call: Call) -> Nest:
        """Arrays are copied, since the function may fill them again while this block is in use."""

        def copy(_: object, values: Nest) -> Nest:
            return values.copy() if isinstance(values, (np.ndarray, pd.Series)) else values

        result = run_transform(functools.partial(self._function, **call.keywords), call.columns)
        return map_with_paths(copy, _as_columns(result, call), sequences=())


def _check_not_encoded(new: FieldSpec, table: Encoder | None, given: Sequence[FieldSpec]) -> None:
    """New integers that are made from an encoded column are ids already."""
    same = [field.name for field in given if table is not None and field.vocabulary == table]
    if same and new.dtype.kind in "iu" and table is not None:
        problem = (
            f"encode maps {new.name!r}, which a transform adds, by the vocabulary of {same[0]!r}. "
            f"But {same[0]!r} is encoded before the transform, so what is taken from it is ids."
        )
        remedy = f"If {new.name!r} is taken from it, leave {new.name!r} out of encode."
        if holds_text(table):
            raise InputError(problem, remedy)
        warn(f"{problem} {remedy}")


def _as_columns(result: Nest, call: Call) -> Mapping[Hashable, Nest]:
    if hasattr(result, "columns") and hasattr(result, "items"):
        result = dict(result.items())
    if not isinstance(result, Mapping) or not result:
        raise ArgumentTypeError(f"transform must return a dict of columns, not {result!r:.80}.")
    _require_rows({k: v for k, v in result.items() if getattr(v, "ndim", 0)}, call.rows)
    return result


def _require_rows(columns: Mapping[str, Nest], rows: int) -> None:
    if any(len(column) != rows for column in columns.values()):
        lengths = {str(name): len(column) for name, column in columns.items()}
        raise InputError(
            f"transform was given {rows:,} rows and returned {lengths}. It must keep every row.",
            "Leave rows out with filters= or nulls='drop'.",
        )


def _joined(parts: Sequence[Nest]) -> Nest:
    """Join the results of several calls, or one column of each."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Mapping):
        if any(not isinstance(part, Mapping) or part.keys() != first.keys() for part in parts):
            raise InputError(
                "transform returned other columns for some steps than for others.",
                "Return the same columns each time.",
            )
        return {key: _joined([part[key] for part in parts]) for key in first}
    arrays = [part.to_numpy() if isinstance(part, pd.Series) else part for part in parts]
    if all(type(each) is np.ndarray and each.shape[1:] == arrays[0].shape[1:] for each in arrays):
        return np.concatenate(arrays)
    return [row for part in parts for row in (part.tolist() if hasattr(part, "type") else part)]


def _forms(fields: Sequence[FieldSpec]) -> dict[str, str]:
    return {
        field.name: f"{'text' if field.is_string else 'numbers'} of shape {(None, *field.dims)}"
        for field in fields
    }


def _to_arrow(name: str, values: Nest, known: Mapping[str, FieldSpec]) -> pa.Array:
    """Convert a result. One that shows no type, as its lists are all empty, takes the known one."""
    if isinstance(values, Mapping):
        values = {key: _to_arrow(f"{name}.{key}", each, known) for key, each in values.items()}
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
