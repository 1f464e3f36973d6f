"""What the steps that call a user's function have in common: its arguments, errors and results.

`FunctionStep` turns a chunk into calls, each with a dict of NumPy columns, and makes them on the
current thread or in worker processes. Results come in the order of the chunks either way.
`ReturnedColumns` turns what the function returns back into columns. It learns their types from the
first result, and holds every later one to those.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.pipeline.columns.decode import NullError
from inputfns.pipeline.columns.fields import FieldSpec, fields_of, is_list
from inputfns.pipeline.columns.layout import Naming, by_column
from inputfns.pipeline.columns.nullable import decode_with_nulls, without_nulls
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.columns.to_numpy import to_numpy
from inputfns.pipeline.options import DEFAULT_BUDGET, Transform
from inputfns.pipeline.steps.base import Chain, Step, Work
from inputfns.pipeline.steps.chunks import Chunk, ChunkStream
from inputfns.pipeline.steps.workers import Call, MapWorkers, map_workers
from inputfns.sources.arrays import TEXT, to_arrow
from inputfns.sources.base import RowLocation
from inputfns.sources.schemas import map_type
from inputfns.support.code_digest import code_digest
from inputfns.support.nests import Nest, map_with_paths


def names_rng(function: Transform) -> bool:
    """Tell whether a function has an argument `rng` with no default, or the default None."""
    try:
        parameter = inspect.signature(function).parameters.get("rng")
    except (TypeError, ValueError):  # a built-in function may have no signature
        return False
    return parameter is not None and parameter.default in (None, parameter.empty)


def run_transform(function: Callable[[Nest], Nest], batch: Nest) -> Nest:
    """Return `function(batch)`. A StopIteration becomes an error, or it could pass for the end."""
    try:
        return function(batch)
    except StopIteration as error:
        raise InputError("transform raised StopIteration. It cannot end the data.") from error


class FunctionStep(Step):
    """Calls the function on a dict of NumPy columns, here or in worker processes.

    A subclass defines `columns_of`, and may define `calls` to give the function less at a time.
    """

    def __init__(self, before: Chain, kind: str, function: Transform, workers: int = 0) -> None:
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        super().__init__(before, f"{kind}({name})")
        self.kind, self.function, self.workers = kind, function, workers
        try:
            keywords = {} if self.rng_number is None else {"rng": None}
            inspect.signature(function, follow_wrapped=False).bind({}, **keywords)
        except TypeError as error:
            raise ArgumentTypeError(
                f"the function of {kind} cannot be called with one dict of columns: {error}.",
                "Take one argument, which holds the labels too. Only fn.map(...) also gives an "
                "rng.",
            ) from None
        except ValueError:  # a built-in function may have no signature
            pass

    def columns_of(self, chunk: Chunk, calls: Sequence[Call], results: Sequence[Nest]) -> Columns:
        """Return the step's columns, from what the function returned for each call."""
        raise NotImplementedError

    def calls(self, chunk: Chunk, workers: MapWorkers | None) -> list[Call]:
        """Return the calls for a chunk: by default a single one, with all its rows.

        Null text reaches the function as None. Any other null is an error.
        """
        fields, naming = self.before.fields, self.before.naming
        arrays = [
            to_numpy(each if field.is_string else without_nulls(each, field, chunk.location), field)
            for each, field in zip(chunk.columns, fields, strict=True)
        ]
        columns = {naming.given_as(name): each for name, each in by_column(fields, arrays).items()}
        return [Call(columns, chunk.rows)]

    def settings(self) -> str | None:
        """Return only the step's kind, since a function may be renamed or mended for a resume.

        The resume record still notices if the function then keeps other rows.
        """
        return self.kind

    def content_key(self) -> object:
        return self.kind, code_digest(self.function)

    def results_for(self, chunk: Chunk) -> tuple[list[Call], list[Nest]]:
        """Return the calls for one chunk and their raw results, outside any pass.

        This serves before the results' types are known. If the step has workers, one is started
        just for these calls.
        """
        work = Work(threading.Event(), DEFAULT_BUDGET)
        with self._started(min(self.workers, 1), work) as workers:
            calls = self.calls(chunk, None)
            if workers is not None:
                workers.submit(calls)
            return calls, self._results(chunk, calls, workers)

    def applied(self, chunks: Iterable[Chunk], work: Work) -> ChunkStream:
        """Yield the step's result for each chunk, in order.

        With workers, later chunks are submitted before the first is collected, as far as the budget
        allows. If reading a chunk fails, the results of all earlier ones are yielded first, so the
        error comes at the same point as it would without workers.
        """
        waiting: collections.deque[tuple[Chunk, list[Call]]] = collections.deque()
        most_waiting, coming = work.most_bytes // max(work.chunk_bytes, 1), iter(chunks)

        def finished() -> Chunk:
            """Return the result of the oldest waiting chunk."""
            chunk, calls = waiting.popleft()
            if not calls:
                return chunk
            results = self._results(chunk, calls, workers)
            return chunk._replace(columns=self.columns_of(chunk, calls, results))

        def is_first_due() -> bool:
            """Tell whether the oldest waiting chunk must be finished before another is read."""
            if workers is None or not waiting:
                return bool(waiting)
            return len(waiting) > 1 and (len(waiting) >= most_waiting or not workers.has_room)

        with self._started(self.workers, work) as workers:
            while True:
                try:
                    if (chunk := next(coming, None)) is None:
                        break
                    calls = self.calls(chunk, workers) if chunk.columns else []
                except Exception:
                    while waiting:
                        yield finished()
                    raise
                if workers is not None:
                    workers.submit(calls)
                # The calls hold copies of the columns, so a block's own are let go while it waits.
                waiting.append((chunk if self.is_run_once else chunk._replace(columns=[]), calls))
                del chunk, calls
                while is_first_due():
                    yield finished()
            while waiting:
                yield finished()

    def _started(
        self, count: int, work: Work
    ) -> contextlib.AbstractContextManager[MapWorkers | None]:
        """Return a context that gives so many worker processes, or None if `count` is 0."""
        if not count:
            return contextlib.nullcontext()
        what, key = f"the function of {self.kind}", id(self._shared)
        return map_workers(
            self.function, what, count, work.most_bytes, work.stop, work.idle_pools, key
        )

    def _results(
        self, chunk: Chunk, calls: Sequence[Call], workers: MapWorkers | None
    ) -> list[Nest]:
        """Return what the function gives for these calls. Workers must have been sent them."""
        try:
            return list(map(self._call_here, calls) if workers is None else workers.collect(calls))
        except Exception as error:
            self.add_place(error, chunk)
            raise

    def _call_here(self, call: Call) -> Nest:
        """Return the result of one call in this process.

        Its arrays are copied, since the function may fill them again while these are in use.
        """

        def copy(_: object, values: Nest) -> Nest:
            return values.copy() if isinstance(values, (np.ndarray, pd.Series)) else values

        result = run_transform(functools.partial(self.function, **call.keywords), call.columns)
        return map_with_paths(copy, as_dict(result), sequences=())


def as_dict(result: Nest) -> Nest:
    """Return a DataFrame or an Arrow table as a dict of columns, and anything else as it is."""
    if isinstance(result, (pa.Table, pa.RecordBatch)):
        return dict(zip(result.schema.names, result.columns, strict=True))
    is_frame = hasattr(result, "columns") and hasattr(result, "items")
    return dict(result.items()) if is_frame else result


class ReturnedColumns:
    """Turns a function's results into columns of the same types and shapes as the first.

    `batch` makes Arrow data of some results. The first such batch goes to `learn`, and from then on
    `decode` checks each batch and returns its columns.

    Attributes:
        fields: Those of the first result. Before `learn`, those that the function is given.
    """

    def __init__(self, kind: str, given: Sequence[FieldSpec], keeps_rows: bool) -> None:
        self._kind, self.fields, self._keeps_rows = kind, list(given), keeps_rows

    def batch(
        self, calls: Sequence[Call], results: Sequence[Nest]
    ) -> tuple[pa.RecordBatch, dict[str, Hashable]]:
        """Return the calls' results as one batch, and by column name the key that they used.

        A name is the key as text, so the key 0 makes the column "0".
        """
        parts = [self._checked(each, call) for each, call in zip(results, calls, strict=True)]
        result, known = _joined(parts, self._kind), {field.name: field for field in self.fields}
        made = {str(key): _to_arrow(str(key), each, known) for key, each in result.items()}
        self._require_rows(made, sum(call.rows for call in calls))
        return pa.RecordBatch.from_pydict(made), {str(key): key for key in result}

    def learn(self, batch: pa.RecordBatch, keys: Mapping[str, Hashable], given: Naming) -> Naming:
        """Set `fields` from this batch's types, and return the keys under which users see them.

        `keys` comes from the method `batch`. A column that has a key in `given`, the naming before
        the step, keeps that one.
        """
        for name in untyped_columns(batch) if batch.num_rows else ():
            raise InputError(
                f"{self._kind} returned no value for column {name!r} on the first "
                f"{batch.num_rows} rows, so it has no type.",
                "Return NumPy arrays of a dtype, such as np.array([], 'int64') for an empty list, "
                "and no nulls.",
            )
        stored = {field.name for field in self.fields if not field.is_from_step}
        self._schema, self.fields = (
            batch.schema,
            [
                dataclasses.replace(field, is_from_step=field.name not in stored)
                for field in fields_of(batch.schema, {}, {})
            ],
        )
        return Naming({name: given.keys.get(name, key) for name, key in keys.items()}, given.bare)

    def decode(self, batch: pa.RecordBatch) -> Columns:
        """Return a batch's columns in the learned types.

        Numbers of another dtype are cast. Other columns or shapes than at first are an error, and
        so is text in place of numbers, or the reverse.
        """
        if not batch.schema.equals(self._schema):
            found, expected = _forms(fields_of(batch.schema, {}, {})), _forms(self.fields)
            for name in (
                name for name in expected | found if found.get(name) != expected.get(name)
            ):
                raise InputError(
                    f"for column {name!r}, {self._kind} first returned "
                    f"{expected.get(name, 'nothing')}, and now {found.get(name, 'nothing')}.",
                    "Return the same columns each time; for rows of varying length, return an "
                    "object array of arrays.",
                )
        try:
            location = RowLocation("its result", range(batch.num_rows))
            return decode_with_nulls(batch, self.fields, location)
        except InputError as error:  # Its remedies, such as dtypes=, act before any step.
            no_nulls = "no nulls, and " * isinstance(error, NullError)
            raise InputError(
                f"after {self._kind}, {error.problem}",
                f"Return {no_nulls}the same type each time, for example with astype.",
            ) from None

    def _checked(self, result: Nest, call: Call) -> Mapping[Hashable, Nest]:
        """Return one call's result as a dict, once the lengths of its arrays have been checked."""
        result = as_dict(result)
        if not isinstance(result, Mapping) or (self._keeps_rows and not result):
            raise ArgumentTypeError(
                f"{self._kind} must return a dict of columns, not {result!r:.80}."
            )
        self._require_rows({k: v for k, v in result.items() if getattr(v, "ndim", 0)}, call.rows)
        return result

    def _require_rows(self, columns: Mapping[str, Nest], rows: int) -> None:
        """Raise unless the columns have one length. If the step keeps rows, that must be `rows`."""
        lengths = {str(name): len(column) for name, column in columns.items()}
        if self._keeps_rows and set(lengths.values()) - {rows}:
            raise InputError(
                f"{self._kind} was given {rows:,} rows and returned {lengths}. It must keep every "
                "row.",
                "Leave rows out with filter, or add and drop them with flat_map.",
            )
        if len(set(lengths.values())) > 1:
            raise InputError(
                f"{self._kind} returned columns of unequal length: {lengths}.",
                "Give every column a value for each new row, for example with np.repeat.",
            )


def untyped_columns(batch: pa.RecordBatch) -> Iterator[str]:
    """Yield the names of the columns that show no type, as they hold only empty lists or nulls."""
    return (field.name for field in batch.schema if _holds_no_type(field.type))


def _joined(parts: Sequence[Nest], kind: str) -> Nest:
    """Return the results of several calls as one. For a dict, each column is joined in turn.

    NumPy arrays whose rows have one shape are concatenated. Anything else becomes a list of rows.
    `kind` names the step in an error.
    """
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Mapping):
        if any(not isinstance(part, Mapping) or part.keys() != first.keys() for part in parts):
            raise InputError(
                f"{kind} returned other columns for some batches than for others.",
                "Return the same columns each time.",
            )
        return {key: _joined([part[key] for part in parts], kind) for key in first}
    arrays = [part.to_numpy() if isinstance(part, pd.Series) else part for part in parts]
    if all(type(each) is np.ndarray and each.shape[1:] == arrays[0].shape[1:] for each in arrays):
        return np.concatenate(arrays)
    return [row for part in parts for row in (part.tolist() if hasattr(part, "type") else part)]


def _forms(fields: Sequence[FieldSpec]) -> dict[str, str]:
    """Return each field's kind and shape in words, which serve to compare results and in errors."""
    return {
        field.name: f"{'text' if field.is_string else 'numbers'} of shape {(None, *field.dims)}"
        for field in fields
    }


def _to_arrow(name: str, values: Nest, known: Mapping[str, FieldSpec]) -> pa.Array:
    """Return one column of a function's result as an Arrow array. A dict becomes a struct.

    A column may show no type, as when all its lists are empty. It then takes the type of the
    `known` field of that name.
    """
    if isinstance(values, Mapping):
        values = {key: _to_arrow(f"{name}.{key}", each, known) for key, each in values.items()}
    if np.isscalar(values):
        raise InputError(
            f"column {name!r} is a single value, not one for each row.",
            "Repeat it, as in np.full(number_of_rows, value).",
        )
    array = to_arrow(name, values, False, False)
    if name in known and _holds_no_type(array.type):
        kind = to_arrow(name, known[name].empty(), False).type
        with contextlib.suppress(pa.ArrowException):  # another shape, which the caller reports
            return array.cast(map_type(kind, _as_text) if known[name].dtype == TEXT else kind)
    # Only text may be null, so that is what a column of nothing but None is.
    return array.cast(pa.large_utf8()) if len(array) and pa.types.is_null(array.type) else array


def _as_text(kind: pa.DataType) -> pa.DataType:
    return pa.large_utf8()


def _holds_no_type(kind: pa.DataType) -> bool:
    while is_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = kind.value_type
    return pa.types.is_null(kind)
