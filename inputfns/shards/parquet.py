"""Shards of Parquet files: runs of row groups, or slices of a large one."""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from inputfns.errors import InputError
from inputfns.pipeline.columns.filters import RowFilter
from inputfns.shards import dtypes, frames
from inputfns.shards.persisting import ShardPlan, constant
from inputfns.shards.repartitioning import even_bounds, grouped
from inputfns.shards.scheduling import active_client, compute, task
from inputfns.shards.shards import SHARD_BYTES
from inputfns.sources import schemas
from inputfns.sources.base import require_columns
from inputfns.sources.parquet.source import ParquetSource


class _Cut(NamedTuple):
    piece: int
    start: int
    stop: int


@dataclasses.dataclass
class _Survey:
    """What one file shows that its shards must agree on with all others."""

    metadata: dict[bytes, bytes]
    sizes: list[float]
    with_nulls: set[str]
    categories: dict[str, list[Any]]


@dataclasses.dataclass(frozen=True)
class _Form:
    columns: list[str]
    index: list[str]
    metadata: dict[bytes, bytes]
    dtypes: dict[str, Any]
    filters: RowFilter | None
    labels: dict[str, Any]


class ShardedParquet(ParquetSource):
    def layout(
        self, columns: Sequence[str] | None, filters: RowFilter | None, shard_bytes: int | None
    ) -> ShardPlan:
        pieces: list[list[int]] = [[] for _ in self.files]
        for piece, group in enumerate(self.groups):
            pieces[group.file].append(piece)
        shared, wanted = constant(self), list(self.schema.names if columns is None else columns)
        require_columns(self, wanted)
        tasks = [
            task(ShardedParquet._survey, shared, file=number, pieces=own, columns=wanted)
            for number, own in enumerate(pieces)
        ]
        surveys = compute(tasks, active_client())
        stamps = self.stamps
        labels = {k: v for each in stamps if each for k, v in each.get("labels", {}).items()}
        form = self._form(surveys, wanted, filters, labels)
        parts: list[Any] = []
        names, rows, first = [], [], 0
        for file, survey, own, stamp in zip(self.files, surveys, pieces, stamps, strict=True):
            most = sys.maxsize if stamp and shard_bytes is None else shard_bytes or SHARD_BYTES
            found = list(self._cuts(own, survey.sizes, most))
            if not found and (stamp or not (parts or any(self.piece_rows))):
                found = [[]]  # an empty shard that was saved, or one to show the columns
            for cuts in found:
                names.append(f"shard {len(parts)} ({file.name})")
                parts.append(task(ShardedParquet._frame, shared, cuts=cuts, first=first, form=form))
                rows.append(sum(cut.stop - cut.start for cut in cuts))
                first += rows[-1]
        return ShardPlan(parts, names, rows if filters is None else None)

    def _survey(self, file: int, pieces: Sequence[int], columns: Sequence[str]) -> _Survey:
        footer, chunks_of = self.footer(file).metadata, self.footer(file).chunks
        survey = _Survey(dict(footer.metadata or {}), [], set(), {})
        kinds = {name: self.schema.field(name).type for name in columns}
        stored = footer.schema.to_arrow_schema()
        coded = [field.name for field in stored if pa.types.is_dictionary(field.type)]
        coded = [name for name in coded if name in kinds]
        whole = [
            name for name, kind in kinds.items() if dtypes.for_whole_column(kind, True) is not None
        ]
        for number, piece in enumerate(pieces):
            group = footer.row_group(number)
            # Encoded numbers can be far smaller than they are in memory.
            survey.sizes.append(max(group.total_byte_size, 8 * group.num_rows * len(columns)))
            counted = set()
            for chunk in (each.metadata for each in chunks_of(number, whole)):
                if chunk.path_in_schema in whole and getattr(
                    chunk.statistics, "has_null_count", False
                ):
                    counted.add(chunk.path_in_schema)
                    if chunk.statistics.null_count:
                        survey.with_nulls.add(chunk.path_in_schema)
            unknown = [name for name in whole if name not in counted | survey.with_nulls]
            if not unknown + coded:
                continue
            for _, batch in self.read(piece, unknown + coded, 0, 1 << 18):
                survey.with_nulls.update(name for name in unknown if batch[name].null_count)
                for name in coded:
                    values = getattr(batch[name], "dictionary", batch[name]).drop_null().unique()
                    seen = survey.categories.get(name, [])
                    survey.categories[name] = list(dict.fromkeys([*seen, *values.to_pylist()]))
        return survey

    def _form(
        self,
        surveys: Sequence[_Survey],
        wanted: list[str],
        filters: RowFilter | None,
        labels: dict[str, Any],
    ) -> _Form:
        written = json.loads(surveys[0].metadata.get(b"pandas", b"{}"))
        index = [name for name in written.get("index_columns", ()) if name in self.schema.names]
        columns = list(dict.fromkeys([*wanted, *index]))
        metadata = {}
        if written:
            metadata[b"pandas"] = json.dumps({**written, "index_columns": []}).encode()
        empty = schemas.select(self.schema, columns).with_metadata(metadata).empty_table()
        with_nulls, found = set().union(*(each.with_nulls for each in surveys)), {}
        for name, dtype in zip(columns, empty.to_pandas().dtypes, strict=True):
            kind = self.schema.field(name).type
            if any(name in each.categories for each in surveys):
                values = dict.fromkeys(v for each in surveys for v in each.categories.get(name, ()))
                found[name] = pd.CategoricalDtype(list(values), getattr(kind, "ordered", False))
            elif name in with_nulls and isinstance(dtype, np.dtype) and dtype.kind in "biu":
                found[name] = dtypes.for_whole_column(kind, True)
        return _Form(columns, index, metadata, found, filters, labels)

    def _cuts(self, pieces: Sequence[int], sizes: Sequence[float], most: int) -> Iterator[Any]:
        cuts, weights = [], []
        for piece, size in zip(pieces, sizes, strict=True):
            count = min(max(int(size // most), 1), self.piece_rows[piece])
            if count:
                cuts += [_Cut(piece, *ends) for ends in even_bounds(self.piece_rows[piece], count)]
                weights += [size / count] * count
        return grouped(cuts, weights, most)

    def _rows(self, cut: _Cut, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        left = cut.stop - cut.start
        for _, batch in self.read(cut.piece, columns, cut.start, 1 << 16):
            yield batch.slice(0, left)
            if (left := left - len(batch)) <= 0:
                return

    def _frame(self, cuts: Sequence[_Cut], first: int, form: _Form) -> pd.DataFrame:
        columns = form.columns
        if form.filters is not None:
            columns = list(dict.fromkeys([*columns, *form.filters.columns]))
        batches, kept, row = [], [np.empty(0, np.int64)], first
        for batch in (batch for cut in cuts for batch in self._rows(cut, columns)):
            if form.filters is not None:
                passed = form.filters.passing(batch, f"row {row:,} of {self.name}")
                kept.append(row + passed)
            row += len(batch)
            batches.append(batch)
        table = pa.Table.from_batches(batches, schemas.select(self.schema, columns))
        index = pd.RangeIndex(first, row)
        if form.filters is not None:
            index = pd.Index(np.concatenate(kept))
            table = table.take(index.to_numpy() - first)
        table = table.select(form.columns).replace_schema_metadata(form.metadata)
        file = self.files[self.groups[cuts[0].piece].file].name if cuts else self.name
        frame = _to_pandas(table, file).set_axis(index)
        for name, dtype in form.dtypes.items():
            place = form.columns.index(name)
            values = frame.iloc[:, place]
            if isinstance(dtype, pd.CategoricalDtype):
                values = values.astype(object).astype(dtype)
            else:
                values = dtypes.series(
                    table[name].combine_chunks(),
                    dtype,
                    name,
                    lambda row: f"row {index[row]:,} of {self.name}",
                ).set_axis(index)
            frame.isetitem(place, values)
        frame = frame.set_index(form.index) if form.index else frame
        return frames.relabelled(frame, form.labels) if form.labels else frame


def _to_pandas(table: pa.Table, file: str) -> pd.DataFrame:
    try:
        return table.to_pandas()
    except dtypes.FAILURES as error:
        for name in table.column_names:
            try:
                table[name].to_pandas()
            except dtypes.FAILURES as own:
                raise InputError(
                    f"pandas cannot hold column {name!r} of {file}: {own}.",
                    "Leave it out with columns=[...].",
                ) from own
        raise InputError(f"pandas cannot hold {file}: {error}.", "Write the file again.") from error
