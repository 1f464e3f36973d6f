"""Parquet files. A piece is a row group."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import re
import sys
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from inputfns.errors import InputError
from inputfns.sources import schemas
from inputfns.sources.arrays import dtype_of
from inputfns.sources.base import (
    BaseSource,
    Chunks,
    RowLocation,
    SizeEstimate,
    evenly_spaced,
    with_locations,
)
from inputfns.sources.parquet import chunks, logical_types, saved_shards
from inputfns.sources.parquet.footers import LOCAL_BUFFER, parquet_file, read_footer, summarise
from inputfns.storage.file import File, for_each_file, name_of
from inputfns.storage.listing import Paths, find_files
from inputfns.storage.retries import wait_or_raise, with_retries

_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")  # of pandas, and of Dask
_REMOTE_BUFFER = 1 << 20
_PAGE_BYTES = 1 << 20  # the usual limit of a data page, and of a dictionary page
_FOOTERS_KEPT = 16
_GROUPS_SURVEYED = 32


@dataclasses.dataclass(frozen=True)
class Group:
    """Where a piece lies."""

    file: int
    index: int
    first_row: int


class ParquetSource(BaseSource):
    def __init__(self, paths: Paths, filesystem: Any = None) -> None:
        self.files = find_files(paths, filesystem, (".parquet", ".parq", ".pq"))
        self.name = name_of(self.files)
        self.piece_rows: list[int] = []
        self.groups: list[Group] = []
        self._digests: list[str] = []
        self._footers: dict[int, chunks.Footer] = {}
        self.stamps: list[saved_shards.Stamp | None] = []
        self._vectors: dict[str, int] = {}
        """The size of each column of Spark's vectors."""
        self._hidden: dict[str, InputError] = {}
        stored, problems = schemas.unify(self._summarise_files())
        self.problems = problems | self._hidden
        saved_shards.check_whole(self.files, self.stamps)
        partitions, self._constants = schemas.partition_values(self.files)
        stored = pa.schema([field for field in stored if not _INDEX.fullmatch(field.name)])
        self.schema = schemas.with_partitions(stored, partitions)
        self._only_in_paths = set(partitions.names) - set(stored.names)
        self._texts = {field.name for field in stored if schemas.is_text(field.type)}

    def _summarise_files(self) -> Iterator[tuple[str, pa.Schema]]:
        """Note each file's row groups and yield its schema. Footers are too big to keep all."""
        for number, summary in enumerate(for_each_file(summarise, self.files)):
            first_row, schema = 0, summary.schema
            for index, rows in enumerate(summary.group_rows):
                self.groups.append(Group(number, index, first_row))
                first_row += rows
            self.piece_rows += summary.group_rows
            self._digests.append(summary.digest)
            self.stamps.append(summary.stamp)
            self._hidden = summary.problems | self._hidden
            for name, size in summary.vectors.items():
                kind = pa.null() if size is None else logical_types.vector_type(size)
                schema = schema.set(schema.get_field_index(name), pa.field(name, kind))
                self._vectors[name] = self._vectors.get(name) or size or 0
            yield self.files[number].name, schema

    def with_options(self, dtypes: Mapping[str, Any], nulls_given: bool) -> ParquetSource:
        """INT96 times are read as microseconds, unless nanoseconds are asked for."""
        fine = {
            key.partition(".")[0] if key not in self.schema.names else key
            for key, asked in dtypes.items()
            if dtype_of(key, asked) in (np.dtype("M8[ns]"), np.dtype("m8[ns]"))
        }
        if not fine or not self.groups:
            return self
        pieces = {group.file: piece for piece, group in enumerate(self.groups)}.values()
        old = {
            chunk.column
            for piece in pieces
            for chunk in self._stored_with_retries(piece, list(fine))
            if chunk.schema.physical_type == "INT96"
        }
        if not old:
            return self
        other = copy.copy(self)
        other.schema = pa.schema(
            field.with_type(schemas.in_nanoseconds(field.type)) if field.name in old else field
            for field in self.schema
        )
        return other

    def content_digests(self) -> list[str]:
        return list(for_each_file(File.content_digest, self.files))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_footers": {}}

    def fingerprint(self) -> dict[str, str]:
        return {file.key: digest for file, digest in zip(self.files, self._digests, strict=True)}

    def footer(self, number: int) -> chunks.Footer:
        footer = self._footers.get(number)
        if footer is None:
            file = self.files[number]
            parquet, digest, _ = read_footer(file)
            if digest != self._digests[number]:
                raise file.changed()
            footer = chunks.Footer(parquet)
            kept = list(self._footers.items())[1 - _FOOTERS_KEPT :]
            self._footers = dict([*kept, (number, footer)])  # replaced whole: threads share it
        return footer

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        return self.read_compact(piece, columns, start, chunk_rows, sys.maxsize, columns)

    def read_compact(
        self,
        piece: int,
        columns: Sequence[str],
        start: int,
        chunk_rows: int,
        chunk_bytes: int,
        plain: Collection[str] = (),
    ) -> Chunks:
        group = self.groups[piece]
        file = self.files[group.file]
        what = f"row group {group.index} of {file.name}"
        attempt = 0
        while start < self.piece_rows[piece]:
            batches = self._decode(piece, columns, chunk_rows, chunk_bytes, plain)
            try:
                for location, batch in with_locations(batches, file.name, group.first_row, start):
                    file.check()
                    start, attempt = start + batch.num_rows, 0
                    yield location, batch
                if start != self.piece_rows[piece]:
                    raise pa.ArrowInvalid(
                        f"it holds {start:,} rows where its footer says {self.piece_rows[piece]:,}"
                    )
            except Exception as error:
                with contextlib.suppress(OSError):
                    file.check()  # A change would explain any error.
                wait_or_raise(error, attempt, what)
                attempt += 1
            finally:
                batches.close()

    def _decode(
        self,
        piece: int,
        columns: Sequence[str],
        chunk_rows: int,
        chunk_bytes: int,
        plain: Collection[str],
    ) -> Generator[pa.RecordBatch, None, None]:
        group, rows = self.groups[piece], self.piece_rows[piece]
        file, constants = self.files[group.file], self._constants[group.file]
        wanted = schemas.select(self.schema, columns)
        stored = [] if self._only_in_paths.issuperset(columns) else self._stored(piece, columns)
        if not stored:
            for batch in _rows_without_columns(rows, chunk_rows):
                yield schemas.conform(batch, wanted, file.name, constants)
            return
        coded = self._coded([each for each in stored if each.column not in plain])
        with file.open() as handle:
            open_parquet = functools.partial(
                parquet_file,
                handle,
                metadata=self.footer(group.file).metadata,
                buffer_size=LOCAL_BUFFER if file.is_local else _REMOTE_BUFFER,
                pre_buffer=not file.is_local and rows <= chunk_rows,
                page_checksum_verification=True,
            )
            reader = open_parquet(read_dictionary=[each.index for each in coded]).reader
            indices = [each.index for each in stored]
            batches = reader.iter_batches(chunk_rows, [group.index], indices, use_threads=False)
            varying = [each for each in stored if each not in coded and self._varies(each)]
            if sum(each.decoded_bytes for each in varying) > chunk_bytes:
                batches = chunks.paced(
                    batches, reader.set_batch_size, varying, rows, chunk_rows, chunk_bytes
                )
            if fine := self._in_nanoseconds(stored):
                exact = open_parquet(coerce_int96_timestamp_unit="ns").reader
                batches = _with_nanoseconds(batches, exact, group.index, fine, file.name)
            if vectors := self._vectors.keys() & set(columns):
                sizes = {name: self._vectors[name] for name in vectors}
                batches = _with_dense_vectors(batches, sizes, file.name, group.first_row)
            for batch in batches:
                for name in (each.column for each in coded):
                    field = batch.schema.field(name)
                    wanted = wanted.set(wanted.get_field_index(name), field)
                coded = []
                yield schemas.conform(batch, wanted, file.name, constants)

    def _in_nanoseconds(self, stored: Sequence[chunks.ColumnChunk]) -> list[int]:
        """Return the indices of all leaves of the INT96 columns whose type has nanoseconds."""
        old = {each.column for each in stored if each.schema.physical_type == "INT96"}
        kinds = {name: self.schema.field(name).type for name in old}
        fine = {name for name, kind in kinds.items() if kind == schemas.in_nanoseconds(kind)}
        return [each.index for each in stored if each.column in fine]

    def _stored(self, piece: int, columns: Sequence[str]) -> list[chunks.ColumnChunk]:
        group = self.groups[piece]
        return self.footer(group.file).chunks(group.index, columns)

    def _stored_with_retries(self, piece: int, columns: Sequence[str]) -> list[chunks.ColumnChunk]:
        name = self.files[self.groups[piece].file].name
        return with_retries(name, functools.partial(self._stored, piece, columns))

    def _coded(self, stored: Sequence[chunks.ColumnChunk]) -> list[chunks.ColumnChunk]:
        return [each for each in stored if each.column in self._texts and each.is_coded]

    def _varies(self, chunk: chunks.ColumnChunk) -> bool:
        return schemas.varies_in_size(self.schema.field(chunk.column).type)

    def dictionary_columns(self, columns: Sequence[str]) -> set[str]:
        found, texts = super().dictionary_columns(columns), list(self._texts.intersection(columns))
        if texts and self.piece_rows:
            largest = max(range(len(self.piece_rows)), key=self.piece_rows.__getitem__)
            found |= {
                each.column for each in self._coded(self._stored_with_retries(largest, texts))
            }
        return found

    def stored_row_bytes(self, piece: int, columns: Sequence[str]) -> float:
        stored = self._stored_with_retries(piece, columns)
        return (
            sum(each.metadata.total_uncompressed_size for each in stored) / self.piece_rows[piece]
        )

    def estimate_size(self, columns: Sequence[str]) -> SizeEstimate:
        row_bytes, reader_bytes, buffer_bytes, piece_with_null = 0.0, 0.0, 0.0, None
        most_rows = max(self.piece_rows, default=0)
        surveyed = max(2, min(_GROUPS_SURVEYED, 4096 // max(len(columns), 1)))
        for piece in evenly_spaced(len(self.groups), surveyed):
            number, rows = self.groups[piece].file, self.piece_rows[piece]
            chunks = [each.metadata for each in self._stored_with_retries(piece, columns)]
            # A reader holds a dictionary and a page, each both raw and decoded, for each column.
            # DuckDB puts a whole column in one page.
            writer = self.footer(number).metadata.created_by or ""
            page = float("inf") if "DuckDB" in writer else _PAGE_BYTES
            sizes = [chunk.total_uncompressed_size for chunk in chunks]
            held = sum(2 * min(size, 1.5 * page) + min(size, LOCAL_BUFFER) for size in sizes)
            reader_bytes = max(reader_bytes, held)
            if not self.files[number].is_local:
                buffer_bytes = max(buffer_bytes, sum(min(size, _REMOTE_BUFFER) for size in sizes))
            if rows and rows * 4 >= most_rows:  # page headers swell the rows of a small group
                row_bytes = max(row_bytes, sum(sizes) / rows)
            if piece_with_null is None and any(map(_has_null, chunks)):
                piece_with_null = piece
        return SizeEstimate(
            row_bytes, reader_bytes, piece_with_null, buffer_bytes, is_columnar=True
        )


def _with_nanoseconds(
    batches: Iterator[pa.RecordBatch], reader: Any, group: int, indices: list[int], name: str
) -> Iterator[pa.RecordBatch]:
    """Read INT96 columns once more. Only the coarse reading shows an overflow of the fine one."""
    exact = None
    for batch in batches:
        exact = exact or reader.iter_batches(len(batch), [group], indices, use_threads=False)
        reader.set_batch_size(len(batch))
        fine, columns = next(exact), dict(zip(batch.schema.names, batch.columns, strict=True))
        for column, times in zip(fine.schema.names, fine.columns, strict=True):
            logical_types.require_same_times(times, columns[column], column, name)
            columns[column] = times
        yield pa.record_batch(columns)


def _with_dense_vectors(
    batches: Iterator[pa.RecordBatch], sizes: Mapping[str, int], name: str, row: int
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        location = RowLocation(name, range(row, row := row + len(batch)))
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        for column, array in columns.items():
            if column in sizes and array.null_count == len(array):
                columns[column] = pa.nulls(len(array))
            elif column in sizes and pa.types.is_struct(array.type):
                columns[column] = logical_types.dense(array, sizes[column], column, location)
        yield pa.record_batch(columns)


def _has_null(chunk: pq.ColumnChunkMetaData) -> bool:
    """Nested columns count an empty list as a null, so their statistics prove nothing."""
    statistics = chunk.statistics if "." not in chunk.path_in_schema else None
    return bool(statistics is not None and statistics.null_count)


def _rows_without_columns(rows: int, chunk_rows: int) -> Iterator[pa.RecordBatch]:
    for start in range(0, rows, chunk_rows):
        yield schemas.only_rows(min(chunk_rows, rows - start))
