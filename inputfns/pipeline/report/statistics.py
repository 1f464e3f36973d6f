"""Sums up columns in one pass, a chunk at a time.

This is the work behind `column_stats`. `pipeline_stats` reads an input's rows directly, and so can
count nulls. `batch_stats` takes any NumPy batches. Both keep a `RunningStats` for each column, so
memory does not grow with the number of rows.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from inputfns.errors import InputError, MissingKeyError, suggest
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.columns.casts import dtype_name
from inputfns.pipeline.columns.decode import find_nulls
from inputfns.pipeline.columns.layout import named_columns
from inputfns.pipeline.columns.ops import Column, unwrap
from inputfns.pipeline.report.scan import scan
from inputfns.support.nests import Nest
from inputfns.support.progress import pass_progress

_FIGURES = ("min", "max", "mean", "std")


@dataclasses.dataclass(frozen=True)
class Stats:
    """The statistics of one column.

    `min`, `max`, `mean` and `std` cover the finite values. They are NaN if there is none, None for
    text, and arrays with a figure for each position if rows have one fixed shape.

    Attributes:
        role: "feature" or "label", or "id" and "weight" for the columns of `encode` and `weight`.
        dtype: TensorFlow's name for the column's type.
        count: The number of its values, finite or not. A null that has no fill is no value.
        nulls: The number of its nulls, filled or not.
        non_finite: The number of its values that are NaN or infinite.
        min: The least value.
        max: The greatest value.
        mean: The mean.
        std: The standard deviation, with the squares divided by n and not by n - 1.
    """

    role: str
    dtype: str
    count: int
    nulls: int
    non_finite: int
    min: Any = None
    max: Any = None
    mean: Any = None
    std: Any = None


class ColumnStats(Mapping[str, Stats]):
    """The `Stats` of each column, by name. It prints as a table."""

    def __init__(self, columns: Mapping[str, Stats]) -> None:
        self._columns = dict(columns)

    def __getitem__(self, name: object) -> Stats:
        if str(name) not in self._columns:
            raise MissingKeyError(f"there is no column {name!r}.", suggest(name, self._columns))
        return self._columns[str(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def _table(self) -> pd.DataFrame:
        rows = [{key: _shown(value) for key, value in vars(s).items()} for s in self.values()]
        return pd.DataFrame(rows, index=list(self))

    def __repr__(self) -> str:
        return self._table().to_string()

    def _repr_html_(self) -> str:
        return self._table().to_html()


def _shown(value: object) -> str:
    """Return a figure as a cell of the table. An array is shown as the range of its figures."""
    if isinstance(value, np.ndarray):
        known = value[~np.isnan(value)]
        return f"{known.min():.4g} to {known.max():.4g}" if known.size else "nan"
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if isinstance(value, int) else str(value or "")


class RunningStats:
    """The statistics of one column so far. `shape` is that of its figures.

    It merges each chunk's mean and squared deviations, and keeps no sum of raw squares, so a large
    mean costs no precision. The values 1, 3 have the mean 2 and the squares 2, and the values 5, 7
    have 6 and 2. The means are 4 apart, which adds `4 * 4 * (2 * 2 / 4)` = 16. So all four have the
    mean 4 and the squares 20.
    """

    def __init__(self, role: str, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        self.count = self.nulls = self._non_finite = 0
        self._role, self._dtype, self._shape = role, dtype, shape
        self.is_real = dtype.kind not in "SUOc"
        self._n, self._mean, self._squares = (np.zeros(shape) for _ in range(3))
        self._min, self._max = np.full(shape, np.inf), np.full(shape, -np.inf)

    def add(self, values: np.ndarray, null: np.ndarray | None = None) -> None:
        """Add flat values or whole rows. Those that the flat mask `null` marks are left out.

        Text and complex numbers, for which `is_real` is False, are only counted. `_n` counts the
        finite values so far, and `_squares` sums their squared deviations from `_mean`.
        """
        count = values.size - (0 if null is None else int(null.sum()))
        self.count += count
        if not count or not self.is_real:
            return
        values = values.astype(np.float64).reshape(-1, *self._shape)
        finite = np.isfinite(values)
        if null is not None:
            finite &= ~null.reshape(values.shape)
        n = finite.sum(axis=0)
        self._non_finite += count - int(n.sum())
        self._min = np.minimum(self._min, values.min(axis=0, where=finite, initial=np.inf))
        self._max = np.maximum(self._max, values.max(axis=0, where=finite, initial=-np.inf))
        mean = np.where(finite, values, 0).sum(axis=0) / np.maximum(n, 1)
        squares = np.square(np.where(finite, values - mean, 0)).sum(axis=0)
        shift, share = mean - self._mean, n / np.maximum(self._n + n, 1)
        self._squares = self._squares + squares + shift * self._n * share * shift
        self._mean, self._n = self._mean + shift * share, self._n + n

    def stats(self) -> Stats:
        dtype = dtype_name(self._dtype)
        counts = Stats(self._role, dtype, self.count, self.nulls, self._non_finite)
        if not self.is_real:
            return counts
        varies = self._min < self._max  # Rounding must not give a constant a spread.
        std = np.where(varies, np.sqrt(self._squares / np.maximum(self._n, 1)), 0)
        figures = self._min, self._max, np.where(varies, self._mean, self._min), std
        known = (np.where(self._n > 0, each, np.nan) for each in figures)
        shaped: list[Any] = [each if self._shape else float(each) for each in known]
        return dataclasses.replace(counts, **dict(zip(_FIGURES, shaped, strict=True)))


def pipeline_stats(pipeline: Pipeline) -> ColumnStats:
    """Return the statistics of all the rows after the last step, but before lists are padded.

    A null is counted here, and is no error. A row with an unfilled null is kept from the steps that
    run on each block, since they might refuse it, but its nulls are still counted.
    """
    options, inputs = pipeline.options, pipeline.inputs
    roles = dict.fromkeys(inputs[0].id_columns, "id")
    if options.weight is not None:
        roles[options.weight] = "weight"
    labels = set(map(str, options.labels))
    running = {
        field.name: RunningStats(
            "label" if field.column in labels else roles.get(field.name, "feature"),
            field.dtype,
            field.shape if field.is_array else (),
        )
        for field in pipeline.layout.given
    }
    nulls_before_steps = collections.Counter[str]()
    for each in inputs:
        with contextlib.closing(
            scan(each, "Taking statistics", running, nulls_before_steps)
        ) as chunks:
            for rows in chunks:
                for name, column in rows.columns(allow_nulls=True).items():
                    count, mask = find_nulls(rows.batch, rows.fields[name])
                    running[name].nulls += count
                    blanks = mask if count and rows.fields[name].fill is None else None
                    running[name].add(_flat_values(column, running[name].is_real), blanks)
    for name in nulls_before_steps.keys() & running.keys():
        running[name].nulls += nulls_before_steps[name]
    return ColumnStats({name: each.stats() for name, each in running.items()})


def batch_stats(
    batches: Iterable[Nest], specs: Nest, label: str, ids: Container[str] = ()
) -> ColumnStats:
    """Sum up NumPy batches with these `ArraySpec`s.

    `label` names a label that is in no dict. The features that `ids` names get the role "id".
    """
    running = {
        name: RunningStats(
            "id" if name in ids and role == "feature" else role,
            spec.dtype,
            () if None in spec.shape[1:] else spec.shape[1:],
        )
        for role, name, spec in named_columns(specs, label)
    }
    batch = None
    with pass_progress(None, "batch", "Taking statistics") as bar:
        for batch in batches:
            for _, name, values in named_columns(batch, label):
                while values.dtype == object and values.size and np.ndim(values.flat[0]):  # lists
                    values = np.concatenate([cell.ravel() for cell in values.flat])
                running[name].add(values)
            bar.update()
    if batch is None:
        raise InputError("input_fn gave no batch to take figures from.", "Check its data.")
    return ColumnStats({name: each.stats() for name, each in running.items()})


def _flat_values(column: Column, is_real: bool) -> np.ndarray:
    """Return a column's values as a NumPy array, without their lists.

    Text is only counted, so it gives an uninitialized array of the right length.
    """
    if isinstance(column, np.ndarray):
        return column
    flat = unwrap(column)[0]
    return flat.to_numpy(zero_copy_only=False) if is_real else np.empty(len(flat), bool)
