"""`wals_input_fn`: a table of any kind, or a sparse matrix, as the input of WALS.

It checks its arguments, opens the data as a source, and reads that into a `Matrix` at once, so that
bad data raises here and not in `fit`. The exception is a table that Dask's workers read: its blocks
are built when they are first needed, and only then is a repeated pair found.

The `WALSInputFn` that it returns wraps this matrix. Models take the matrix out with `adapter_for`
or `matrix_of`, and only a call or `dataset()` makes tensors of it.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.estimator.run_config import RunConfig
from inputfns.input_fn import InputFn
from inputfns.pipeline.options import DEFAULT_BUDGET, check_shard
from inputfns.sources.arrow.batches import frames_source
from inputfns.sources.arrow.choice import arrow_source
from inputfns.sources.base import BaseSource
from inputfns.sources.by_suffix import kind_of, source_of
from inputfns.storage.listing import Paths
from inputfns.support.arguments import one_of, whole_number
from inputfns.wals.inputs.adapter import InputAdapter, MatrixAdapter
from inputfns.wals.inputs.from_input_fn import delivered_source
from inputfns.wals.matrices.entries import ColumnNames, EntryTable, scipy_entries
from inputfns.wals.matrices.ids import COLS, ROWS, IdList
from inputfns.wals.matrices.matrix import Matrix, entries_matrix, table_matrix
from inputfns.wals.matrices.sorting import DUPLICATES, MatrixOptions

if TYPE_CHECKING:
    import tensorflow as tf


class WALSInputFn:
    """A sparse matrix and its ids. `wals_input_fn` makes one."""

    def __init__(self, matrix: Matrix, batch_size: int | None) -> None:
        self._matrix, self._batch_size = matrix, batch_size

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return self._matrix.shape

    @property
    def row_ids(self) -> np.ndarray:
        """The id of each row, sorted."""
        return self._matrix.ids[ROWS].index.to_numpy(copy=True)

    @property
    def col_ids(self) -> np.ndarray:
        """The id of each column, sorted."""
        return self._matrix.ids[COLS].index.to_numpy(copy=True)

    @property
    def num_batches(self) -> tuple[int, int]:
        """The batches in a sweep of the rows, and in one of the columns. All shards agree."""
        rows, cols = (self._matrix.batch_edges(side, self._batch_size) for side in (ROWS, COLS))
        return len(rows) - 1, len(cols) - 1

    def dataset(self) -> tf.data.Dataset:
        """Return an endless `tf.data.Dataset` of `{INPUT_ROWS: ..., INPUT_COLS: ...}`.

        Both are sparse tensors of up to `batch_size` rows, or of all, with true row numbers and
        the whole matrix's shape. INPUT_COLS is the transpose. Each side repeats by itself.

        Returns:
            A Dataset of dicts, each with those two sparse tensors.

        Raises:
            InputError: If the entries have weights, which sparse tensors cannot hold.
        """
        if (table := self._matrix.table) is not None and (weight := table.names.weight) is not None:
            raise InputError(
                f"sparse tensors cannot hold the entry weights of column {weight!r}.",
                "Pass this input itself to WALSMatrixFactorization, or leave out weight=.",
            )
        if self._matrix.options.duplicates == "count":
            raise InputError(
                "sparse tensors cannot hold the entry weights of duplicates='count'.",
                "Pass this input itself to WALSMatrixFactorization, or use duplicates='last'.",
            )
        from inputfns.wals.inputs.dataset import sparse_batches

        return sparse_batches(self._matrix, self._batch_size)

    def __call__(self) -> tuple[dict[str, tf.SparseTensor], None]:
        """Return `(features, None)`. In a graph, each fetch gives the next element of `dataset()`.

        Raises:
            InputError: If there is a `batch_size` and no graph, since only the first batch would be
                given.
        """
        import tensorflow as tf

        if self._batch_size is not None and tf.executing_eagerly():
            raise InputError(
                "outside a graph, a call would give only the first batch.",
                "Iterate over .dataset(), or leave out batch_size.",
            )
        return tf.compat.v1.data.make_one_shot_iterator(self.dataset()).get_next(), None

    def __repr__(self) -> str:
        part = f", shard {self._matrix.shard}" if self._matrix.shard[1] > 1 else ""
        return f"<wals_input_fn of {self.shape[0]:,} rows and {self.shape[1]:,} columns{part}>"


def wals_input_fn(
    data: object,
    *,
    row: str | None = None,
    col: str | None = None,
    value: str | None = None,
    weight: str | None = None,
    row_ids: IdList | None = None,
    col_ids: IdList | None = None,
    batch_size: int | None = None,
    duplicates: str = "error",
    damping: Literal["log"] | None = None,
    shard: tuple[int, int] | None = None,
    memory_budget: int = DEFAULT_BUDGET,
) -> WALSInputFn:
    """Read a sparse matrix for `WALSMatrixFactorization`.

    Args:
        data: A table with one entry a row: paths of Parquet, CSV or JSON files, a DataFrame or a
            list of them, `Shards`, Arrow data or an `InputFn`. Or a SciPy sparse matrix, which
            keeps its values and positions.
        row: The table's column of row ids, which may be of any one type.
        col: The table's column of column ids.
        value: The table's column of values. Without it every entry is 1.
        weight: The table's column of entry weights. Without it every weight is 1.
        row_ids: All the row ids, where some have no entry in the table. Their order does not
            matter, since the matrix sorts its ids.
        col_ids: The same for columns.
        batch_size: The most rows in a sparse tensor, or in a step. By default, all.
        duplicates: What to do with the values and weights of a pair that occurs more than once:
            "error", "sum", "mean" or "last". For a raw click log, without `value`, "count" gives
            the pair the value 1 and the sum of its weights. A SciPy matrix's numbers then
            serve as the weights.
        damping: With "log", the weight `w` of a pair, such as its number of plays, becomes
            `log2(1 + w)`. That is done after duplicates are merged.
        shard: `(index, count)` keeps one worker's stretch of whole rows, and of whole columns.
        memory_budget: Bytes. A larger matrix is sorted and kept in scratch files.

    Returns:
        The input for `fit` and the model's other methods, with `shape`, `row_ids` and `col_ids`.

    Raises:
        InputError: If a column is missing, or holds a null, a NaN, an infinite number or a negative
            weight, or if a pair is repeated and `duplicates` is "error".
    """
    one_of("duplicates", duplicates, DUPLICATES)
    if damping is not None:
        one_of("damping", damping, ("log",))
        if weight is None and duplicates != "count":
            raise InputError(
                "damping acts on the entries' weights, and these have none.",
                "Name the counts with weight=, or pass duplicates='count' for a raw log.",
            )
    if batch_size is not None:
        batch_size = whole_number("batch_size", batch_size)
    if not isinstance(shard, tuple | list | None):
        raise ArgumentTypeError(f"shard must be (index, count) or None, not {shard!r}.")
    part = check_shard(shard)
    budget = whole_number("memory_budget (in bytes)", memory_budget)
    columns = {"row": row, "col": col, "value": value, "weight": weight}
    sparse = sys.modules.get("scipy.sparse")  # SciPy is optional.
    is_table = sparse is None or not sparse.issparse(data)
    has_values = value is not None or not is_table
    options = MatrixOptions(
        duplicates, part if isinstance(part, tuple) else (0, 1), budget, has_values, damping
    )
    if is_table:
        if duplicates == "count" and has_values:
            raise InputError(
                f"duplicates='count' gives every pair the value 1, so value={value!r} is not used.",
                f"Pass weight={value!r} in its place.",
            )
        table = _table_of(data, columns, budget)
        matrix = table_matrix(table, (row_ids, col_ids), options)
        matrix.table = table
        return WALSInputFn(matrix, batch_size)
    for_tables = columns | {"row_ids": row_ids, "col_ids": col_ids}
    if needless := [name for name, argument in for_tables.items() if argument is not None]:
        raise InputError(
            "a sparse matrix keeps its own positions.", f"Leave out {listed(needless)}."
        )
    ids, entries = scipy_entries(data)
    if duplicates == "count":  # Its numbers are counts.
        if (entries.values < 0).any():
            raise InputError(
                "duplicates='count' takes the values for weights, but some are negative."
            )
        entries = entries._replace(values=np.ones_like(entries.values), weights=entries.values)
    return WALSInputFn(entries_matrix(ids, entries, options), batch_size)


def adapter_for(
    input_fn: Callable[..., object], shape: tuple[int, int], config: RunConfig
) -> InputAdapter:
    """Return the adapter through which a model of this shape reads an input_fn."""
    if isinstance(input_fn, WALSInputFn):
        matrix = matrix_of(input_fn, "input_fn")
        return MatrixAdapter(matrix, input_fn._batch_size, shape)
    if not callable(input_fn):
        raise ArgumentTypeError(
            f"input_fn must be a function, but is a {type(input_fn).__name__}.",
            "Pass input_fn=wals_input_fn(data, ...).",
        )
    from inputfns.wals.inputs.tensor_adapter import TensorAdapter  # It loads TensorFlow.

    return TensorAdapter(input_fn, shape, config)


def matrix_of(input_fn: object, name: str) -> Matrix:
    """Return the whole matrix behind the argument called `name`."""
    if not isinstance(input_fn, WALSInputFn):
        raise ArgumentTypeError(
            f"{name} must come from wals_input_fn, but is a {type(input_fn).__name__}.",
            f"Pass {name}=wals_input_fn(data, ...).",
        )
    if input_fn._matrix.shard[1] > 1:
        raise InputError(
            f"{name} holds only shard {input_fn._matrix.shard} of its matrix, and all of it is "
            "needed here.",
            "Leave out shard=, which is for the workers of a WALSModel.",
        )
    return input_fn._matrix


def _table_of(data: object, given: Mapping[str, str | None], budget: int) -> EntryTable:
    """Return the table in `data`. `given` has the arguments `row`, `col`, `value` and `weight`.

    `budget` limits the rows that are taken from an `InputFn` that may be endless.
    """
    source = None if isinstance(data, InputFn) else _source_of(data)
    row, col, value, weight = (None if name is None else str(name) for name in given.values())
    if row is None or col is None or row == col:
        among = "" if source is None else f", from {listed(source.schema.names)}"
        raise InputError(f"pass row= and col= to name two columns of ids{among}.")
    names = ColumnNames(row, col, value, weight)
    if source is None:
        return EntryTable(delivered_source(data, names, budget), names)
    if source is not data:
        source = source.with_ids_as_written([row, col])
    if isinstance(data, str | os.PathLike | list | tuple):
        source.problems = {name: _via_factory(error) for name, error in source.problems.items()}
    return EntryTable(source, names)


def _source_of(data: object) -> BaseSource:
    if isinstance(data, BaseSource):
        return data
    module = sys.modules.get("inputfns.shards")  # It loads Dask.
    if module and isinstance(data, module.Shards):
        from inputfns.shards.source import ShardsSource

        return ShardsSource(data)
    if isinstance(data, list | tuple) and any(isinstance(each, pd.DataFrame) for each in data):
        return frames_source(data)
    if isinstance(data, str | os.PathLike | list | tuple):
        return _files_source(data)
    if isinstance(data, pd.DataFrame) or hasattr(data, "__arrow_c_stream__"):
        return arrow_source(data)
    raise ArgumentTypeError(
        f"data is a {type(data).__name__}.",
        "Give paths, a DataFrame or a list of them, Arrow data, Shards, a SciPy sparse matrix, or "
        "an InputFn such as source_input_fn(...).",
    )


def _files_source(paths: Paths) -> BaseSource:
    kind = kind_of(paths)
    try:
        return source_of(paths, kind)
    except InputError as error:
        raise _via_factory(error) from error.__cause__


def _via_factory(error: InputError) -> InputError:
    """Return a source's error with a hint to pass an input such as `csv_input_fn` as the data.

    Its remedy may name options for reading, which only those factories have.
    """
    way = "To give options for reading, pass an input such as csv_input_fn(paths, ...) as the data."
    return type(error)(error.problem, f"{error.remedy} {way}", path=error.path)
