"""Shards of Parquet files: runs of row groups, or slices of a large one."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from dask.delayed import Delayed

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


class _Slice(NamedTuple):
    piece: int
    start: int
    stop: int


class _FileProfile(NamedTuple):
    """What one file shows that its shards must agree on with all others."""

    pandas_metadata: bytes
    group_bytes: list[int]
    with_nulls: set[str]
    categories: dict[str, list[object]]


class _FrameSpec(NamedTuple):
    """How the rows of every shard become a DataFrame."""

    schema: pa.Schema
    index_columns: list[str]
    dtypes: dict[str, dtypes.Dtype | None]
    labels: dict[str, float]


class ShardedParquet(ParquetSource):
    def plan(
        self, columns: Sequence[str] | None, filters: RowFilter | None, shard_bytes: int | None
    ) -> ShardPlan:
        pieces: list[list[int]] = [[] for _ in self.files]
        for piece, group in enumerate(self.groups):
            pieces[group.file].append(piece)
        shared, wanted = constant(self), list(self.schema.names if columns is None else columns)
        require_columns(self, wanted)
        tasks = [
            task(ShardedParquet._profile, shared, file=number, pieces=own, columns=wanted)
            for number, own in enumerate(pieces)
        ]
        profiles = compute(tasks, active_client())
        spec = self._frame_spec(profiles, wanted)
        read = functools.partial(task, ShardedParquet._frame, shared, spec=spec, filters=filters)
        parts: list[Delayed] = []
        names, rows, first = [], [], 0
        for file, profile, own, stamp in zip(
            self.files, profiles, pieces, self.stamps, strict=True
        ):
            most = sys.maxsize if stamp and shard_bytes is None else shard_bytes or SHARD_BYTES
            shards = list(self._slices(own, profile.group_bytes, most))
            if not shards and (stamp or not (parts or any(self.piece_rows))):
                shards = [[]]  # an empty shard that was saved, or one to show the columns
            for slices in shards:
                names.append(f"shard {len(parts)} ({file.name})")
                parts.append(read(slices=slices, first=first))
                rows.append(sum(each.stop - each.start for each in slices))
                first += rows[-1]
        return ShardPlan(parts, names, rows if filters is None else None)

    def _profile(self, file: int, pieces: Sequence[int], columns: Sequence[str]) -> _FileProfile:
        footer = self.footer(file).metadata
        profile = _FileProfile((footer.metadata or {}).get(b"pandas", b"{}"), [], set(), {})
        kinds = {name: self.schema.field(name).type for name in columns}
        stored = footer.schema.to_arrow_schema()
        categorical = [f.name for f in stored if pa.types.is_dictionary(f.type) and f.name in kinds]
        # The dtype of these columns depends on whether they hold a null anywhere.
        sensitive = [n for n in kinds if dtypes.for_whole_column(kinds[n], True) is not None]
        for number, piece in enumerate(pieces):
            group = footer.row_group(number)
            # Encoded numbers can be far smaller than they are in memory.
            profile.group_bytes.append(
                max(group.total_byte_size, 8 * group.num_rows * len(columns))
            )
            nulls = {each.column: each.null_count for each in self.column_chunks(piece, sensitive)}
            profile.with_nulls.update(filter(nulls.get, nulls))
            unknown = [n for n in sensitive if nulls.get(n) is None and n not in profile.with_nulls]
            if not unknown + categorical:
                continue
            for _, batch in self.read(piece, unknown + categorical, 0, 1 << 18):
                profile.with_nulls.update(name for name in unknown if batch[name].null_count)
                for name in categorical:
                    values = getattr(batch[name], "dictionary", batch[name]).drop_null().unique()
                    seen = profile.categories.get(name, [])
                    profile.categories[name] = list(dict.fromkeys([*seen, *values.to_pylist()]))
        return profile

    def _frame_spec(self, profiles: Sequence[_FileProfile], wanted: list[str]) -> _FrameSpec:
        written = json.loads(profiles[0].pandas_metadata)
        index = [name for name in written.get("index_columns", ()) if name in self.schema.names]
        metadata = {b"pandas": json.dumps({**written, "index_columns": []})} if written else {}
        columns = list(dict.fromkeys([*wanted, *index]))
        schema = schemas.select(self.schema, columns).with_metadata(metadata)
        with_nulls, found = set().union(*(each.with_nulls for each in profiles)), {}
        for name, dtype in zip(
            columns, _to_pandas(schema.empty_table(), self.name).dtypes, strict=True
        ):
            kind = schema.field(name).type
            if seen := [each.categories[name] for each in profiles if name in each.categories]:
                values = list(dict.fromkeys(value for each in seen for value in each))
                found[name] = pd.CategoricalDtype(values, getattr(kind, "ordered", False))
            elif name in with_nulls and isinstance(dtype, np.dtype) and dtype.kind in "biu":
                found[name] = dtypes.for_whole_column(kind, True)
        labels = {k: v for each in self.stamps if each for k, v in each.get("labels", {}).items()}
        return _FrameSpec(schema, index, found, labels)

    def _slices(self, pieces: list[int], sizes: list[int], most: int) -> Iterator[Sequence[_Slice]]:
        """Yield the slices of each shard of a file, which together have about `most` bytes."""
        slices, weights = [], []
        for piece, size in zip(pieces, sizes, strict=True):
            if count := min(max(size // most, 1), self.piece_rows[piece]):
                slices += [_Slice(piece, *at) for at in even_bounds(self.piece_rows[piece], count)]
                weights += [size / count] * count
        return grouped(slices, weights, most)

    def _batches(self, slices: Sequence[_Slice], columns: list[str]) -> Iterator[pa.RecordBatch]:
        for piece, start, stop in slices:
            for _, batch in self.read(piece, columns, start, 1 << 16):
                yield batch.slice(0, stop - start)
                if (start := start + len(batch)) >= stop:
                    break

    def _frame(
        self, slices: Sequence[_Slice], first: int, spec: _FrameSpec, filters: RowFilter | None
    ) -> pd.DataFrame:
        columns = list(dict.fromkeys([*spec.schema.names, *(filters.columns if filters else ())]))
        batches, kept, row = [], [np.empty(0, np.int64)], first
        for batch in self._batches(slices, columns):
            if filters:
                kept.append(row + filters.passing(batch, f"row {row:,} of {self.name}"))
            row += len(batch)
            batches.append(batch.select(spec.schema.names))
        table, index = pa.Table.from_batches(batches, spec.schema), pd.RangeIndex(first, row)
        if filters:
            index = pd.Index(np.concatenate(kept))
            table = table.take(index.to_numpy() - first)
        file = self.files[self.groups[slices[0].piece].file].name if slices else self.name
        frame = _to_pandas(table, file)

        def where(at: int) -> str:
            return f"row {index[at]:,} of {self.name}"

        for name, dtype in spec.dtypes.items():
            position = spec.schema.get_field_index(name)
            if isinstance(dtype, pd.CategoricalDtype):
                values = frame.iloc[:, position].astype(object).astype(dtype)
            else:
                values = dtypes.series(table[name].combine_chunks(), dtype, name, where)
            frame.isetitem(position, values)
        frame = frame.set_index(spec.index_columns) if spec.index_columns else frame.set_axis(index)
        return frames.relabelled(frame, spec.labels) if spec.labels else frame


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
                    path=file,
                ) from own
        raise InputError(
            f"pandas cannot hold {file}: {error}.", "Write the file again.", path=file
        ) from error
