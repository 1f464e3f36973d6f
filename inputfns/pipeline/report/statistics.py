"""Sums up columns in one pass, a chunk at a time."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from inputfns.errors import MissingKeyError, suggest
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.columns.decode import decode, find_nulls, rows_with_null
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.ops import Column, unwrap
from inputfns.sources.base import RowLocation

_FIGURES = ("min", "max", "mean", "std")


@dataclasses.dataclass(frozen=True)
class Stats:
    """One column. `count` is of its values, finite or not; an unfilled null is no value.

    `min`, `max`, `mean` and `std` (divided by n) cover the finite values. They are NaN if there is
    none, None for text, and arrays with a figure for each position if rows have one fixed shape.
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

    def __getitem__(self, name: Any) -> Stats:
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


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        known = value[~np.isnan(value)]
        return f"{known.min():.4g} to {known.max():.4g}" if known.size else "nan"
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if isinstance(value, int) else value or ""


class RunningStats:
    """Merges the means and squared deviations of chunks, so a large mean costs no precision."""

    def __init__(self, role: str, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        self.count = self.nulls = self._non_finite = 0
        self._role, self._dtype, self._shape = role, dtype, shape
        self.is_real = dtype.kind not in "SUOc"
        self._n, self._mean, self._squares = (np.zeros(shape) for _ in range(3))
        self._min, self._max = np.full(shape, np.inf), np.full(shape, -np.inf)

    def add(self, values: np.ndarray, null: np.ndarray | None = None) -> None:
        """Add flat values or whole rows, but for those that the flat mask `null` marks."""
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
        dtype = "string" if self._dtype.kind in "SUO" else self._dtype.name
        counts = Stats(self._role, dtype, self.count, self.nulls, self._non_finite)
        if not self.is_real:
            return counts
        varies = self._min < self._max  # Rounding must not give a constant a spread.
        std = np.where(varies, np.sqrt(self._squares / np.maximum(self._n, 1)), 0)
        figures = self._min, self._max, np.where(varies, self._mean, self._min), std
        known = (np.where(self._n > 0, each, np.nan) for each in figures)
        shaped: list[Any] = [each if self._shape else float(each) for each in known]
        return dataclasses.replace(counts, **dict(zip(_FIGURES, shaped, strict=True)))


def pipeline_stats(
    pipeline: Pipeline, chunks: Iterable[tuple[RowLocation, pa.RecordBatch]]
) -> ColumnStats:
    """Sum up the chunks as the feed would deliver them. A transform gets the rows it can take."""
    labels, transformer = set(map(str, pipeline.options.labels)), pipeline.transformer
    delivered = pipeline.layout.fields[: pipeline.layout.weight]
    tallies = {
        field.name: RunningStats(
            "label" if field.column in labels else "feature",
            field.dtype,
            field.shape if field.is_array else (),
        )
        for field in delivered
    }
    strict = [field for field in pipeline.fields if field.fill is None]
    nulls: collections.Counter[str] = collections.Counter()
    for location, batch in chunks:
        for field in pipeline.fields:
            count, mask = find_nulls(batch, field)
            nulls[field.name] += count
            if transformer is None:
                [column] = decode(batch, [_lenient(field)], location)
                _add(tallies[field.name], column, mask if count and field.fill is None else None)
        if transformer is not None:
            if (spoiled := rows_with_null(batch, strict)).any():
                kept = np.flatnonzero(~spoiled)
                location, batch = location[kept], batch.take(kept)
            if batch.num_rows:
                columns = transformer(decode(batch, pipeline.fields, location))
                for tally, column in zip(tallies.values(), columns, strict=True):
                    _add(tally, column, None)
    for name, tally in tallies.items():
        tally.nulls = nulls[name]
    return ColumnStats({name: tally.stats() for name, tally in tallies.items()})


def _lenient(field: FieldSpec) -> FieldSpec:
    blank = b"" if field.is_string else 0
    return dataclasses.replace(field, fill=blank) if field.fill is None else field


def _add(tally: RunningStats, column: Column, null: np.ndarray | None) -> None:
    if not isinstance(column, np.ndarray):
        flat = unwrap(column)[0]
        column = flat.to_numpy(zero_copy_only=False) if tally.is_real else np.empty(len(flat), bool)
    tally.add(column, null)


def named_parts(nest: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield what dicts and tuples hold, under dotted names. A lone part's name is `name`."""
    if isinstance(nest, Mapping | tuple):
        for key, each in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from named_parts(each, f"{name}.{key}" if name else str(key))
    elif nest is not None:
        yield name, nest
