"""Shards of Parquet files. A shard is neighbouring row groups, of which large ones are sliced.

Planning takes two stages. A task for each file first profiles it, mostly from its footer. From all
the profiles the driver then makes one `_FrameSpec`, so that every shard gets the same dtypes and
categories whatever its own rows hold. No shard spans two files. A piece here is a row group.
"""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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
    """The rows from `start` up to `stop` of one piece."""

    piece: int
    start: int
    stop: int


class _FileProfile(NamedTuple):
    """What one file shows that its shards must agree on with all others."""

    pandas_metadata: bytes  # the JSON in which pandas notes the index and its dtypes
    group_bytes: list[int]  # about how much memory each row group takes
    with_nulls: set[str]  # the columns that hold a null, of those whose dtype depends on that
    categories: dict[str, list[object]]  # the values of each categorical column


class _FrameSpec(NamedTuple):
    """How the rows of every shard become a DataFrame."""

    schema: pa.Schema
    index_columns: list[str]
    dtypes: dict[str, dtypes.Dtype | None]  # only for columns whose dtype could differ by shard
    labels: dict[str, float]  # by name, the labels that were numbers when the shards were saved


class ShardedParquet(ParquetSource):
    """A Parquet source that can plan shards, and whose methods their tasks call."""

    def plan(
        self, columns: Sequence[str] | None, filters: RowFilter | None, shard_bytes: int | None
    ) -> ShardPlan:
        """Profile the files, and return a task for each shard.

        A file that `to_parquet` saved, which its stamp shows, is one shard, unless `shard_bytes` is
        given. The row counts are known from the footers, unless there are filters.
        """
        pieces: list[list[int]] = [[] for _ in self.files]
        for piece, group in enumerate(self.groups):
            pieces[group.file].append(piece)
        shared, wanted = constant(self), list(self.schema.names if columns is None else columns)
        require_columns(self, wanted)
        tasks = [
            task(ShardedParquet._profile, shared, file=number, pieces=file_pieces, columns=wanted)
            for number, file_pieces in enumerate(pieces)
        ]
        profiles = compute(tasks, active_client())
        spec = self._frame_spec(profiles, wanted)
        read = functools.partial(task, ShardedParquet._frame, shared, spec=spec, filters=filters)
        parts: list[Delayed] = []
        names, rows, first = [], [], 0
        for file, profile, file_pieces, stamp in zip(
            self.files, profiles, pieces, self.stamps, strict=True
        ):
            most_bytes = (
                sys.maxsize if stamp and shard_bytes is None else shard_bytes or SHARD_BYTES
            )
            shards = list(self._slices(file_pieces, profile.group_bytes, most_bytes))
            if not shards and (stamp or not (parts or any(self.piece_rows))):
                shards = [[]]  # an empty shard that was saved, or one to show the columns
            for slices in shards:
                names.append(f"shard {len(parts)} ({file.name})")
                parts.append(read(slices=slices, first=first))
                rows.append(sum(each.stop - each.start for each in slices))
                first += rows[-1]
        return ShardPlan(parts, names, rows if filters is None else None)

    def _profile(self, file: int, pieces: Sequence[int], columns: Sequence[str]) -> _FileProfile:
        """Return the profile of one file. This runs in a task.

        `pieces` are the numbers of the file's row groups among those of all files. Rows are read
        only to list a column's categories, or to look for nulls where the footer does not count
        them.
        """
        footer = self.footer(file).metadata
        profile = _FileProfile((footer.metadata or {}).get(b"pandas", b"{}"), [], set(), {})
        index = self._index_columns(json.loads(profile.pandas_metadata))
        kinds = {name: self.schema.field(name).type for name in [*columns, *index]}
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

    def _index_columns(self, pandas_metadata: dict[str, Any]) -> list[str]:
        """Return the stored columns of the index, which shards have whether or not it is wanted."""
        named = pandas_metadata.get("index_columns", ())
        return [name for name in named if name in self.schema.names]

    def _frame_spec(self, profiles: Sequence[_FileProfile], wanted: list[str]) -> _FrameSpec:
        """Return the spec that all shards share.

        The index and pandas' own dtypes are those that the first file records. A categorical column
        gets the categories of all files, in order of first appearance.
        """
        written = json.loads(profiles[0].pandas_metadata)
        index = self._index_columns(written)
        # The index columns are converted as ordinary ones, and `_frame` sets the index last.
        metadata = {b"pandas": json.dumps({**written, "index_columns": []})} if written else {}
        columns = list(dict.fromkeys([*wanted, *index]))
        schema = schemas.select(self.schema, columns).with_metadata(metadata)
        with_nulls, column_dtypes = set().union(*(each.with_nulls for each in profiles)), {}
        for name, dtype in zip(
            columns, _to_pandas(schema.empty_table(), self.name).dtypes, strict=True
        ):
            kind = schema.field(name).type
            if seen := [each.categories[name] for each in profiles if name in each.categories]:
                values = list(dict.fromkeys(value for each in seen for value in each))
                column_dtypes[name] = pd.CategoricalDtype(values, getattr(kind, "ordered", False))
            elif name in with_nulls and isinstance(dtype, np.dtype) and dtype.kind in "biu":
                column_dtypes[name] = dtypes.for_whole_column(kind, True)
        labels = {k: v for each in self.stamps if each for k, v in each.get("labels", {}).items()}
        return _FrameSpec(schema, index, column_dtypes, labels)

    def _slices(self, pieces: list[int], sizes: list[int], most: int) -> Iterator[Sequence[_Slice]]:
        """Yield the slices of each shard of a file, which together have about `most` bytes.

        `sizes` has the bytes of each of the file's `pieces`. With `most=32`, a row group of 100
        bytes is cut into three slices of 33. If two row groups of 10 bytes come before it, they
        share a shard with its first slice.
        """
        slices, weights = [], []
        for piece, size in zip(pieces, sizes, strict=True):
            if count := min(max(size // most, 1), self.piece_rows[piece]):
                slices += [_Slice(piece, *at) for at in even_bounds(self.piece_rows[piece], count)]
                weights += [size / count] * count
        return grouped(slices, weights, most)

    def _batches(self, slices: Sequence[_Slice], columns: list[str]) -> Iterator[pa.RecordBatch]:
        """Yield the rows of the slices, in order, as batches of these columns."""
        for piece, start, stop in slices:
            for _, batch in self.read(piece, columns, start, 1 << 16):
                yield batch.slice(0, stop - start)
                if (start := start + len(batch)) >= stop:
                    break

    def _frame(
        self, slices: Sequence[_Slice], first: int, spec: _FrameSpec, filters: RowFilter | None
    ) -> pd.DataFrame:
        """Return one shard. This runs in a task.

        `first` is the number of its first row over all files. Unless the files have a named index,
        those numbers are the index, and a row keeps its number when others are filtered out.
        """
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
    """Convert the table. If that fails, try each column alone, to name the one at fault."""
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
