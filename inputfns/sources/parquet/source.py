"""Parquet files. A piece is a row group.

Opening the source reads every footer, for the row counts and one schema for all files. Every read
goes through `read_compact`, which decodes on the caller's thread and without Arrow's own threads.
It opens the file anew, so reads share nothing but a few cached footers, and a pickled copy is
small.

A *chunk* is a batch of decoded rows. A *column chunk* is what Parquet stores of one leaf column in
one row group.

A file is checked for changes before each chunk is yielded. A read that fails midway is tried again
from the first row that has not been yielded.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from inputfns.errors import InputError
from inputfns.sources import schemas
from inputfns.sources.base import (
    BaseSource,
    Chunks,
    ReadOptions,
    SizeEstimate,
    content_digests,
    evenly_spaced,
    file_key,
    with_locations,
    without_damaged_pieces,
)
from inputfns.sources.parquet import footers, logical_types, saved_shards
from inputfns.sources.parquet.footers import LARGE_BUFFER, LOCAL_BUFFER, ColumnChunk, Footer
from inputfns.sources.skipping import SkipList
from inputfns.storage.file import File, name_of
from inputfns.storage.file_systems import FileSystem
from inputfns.storage.listing import Paths, find_files
from inputfns.storage.retries import resumed_on_failure, with_retries
from inputfns.store.entries import EntryKey
from inputfns.store.store import Store

_PAGE_BYTES = 1 << 20  # the usual limit of a data page, and of a dictionary page
_FOOTERS_KEPT = 16
_SAMPLED_GROUPS = 32  # the most row groups that `estimate_size` looks at
_CAUTIOUS_ROWS = 128  # the most rows that are read at a time while large ones may lie ahead


class RowGroup(NamedTuple):
    """Where a piece lies: its file's index, its number in that file, and its first row there."""

    file: int
    number: int
    first_row: int


class ParquetSource(BaseSource):
    """The row groups of some Parquet files, with a column for each `key=value` folder."""

    is_portable = True

    def __init__(
        self,
        paths: Paths,
        filesystem: FileSystem | None = None,
        store: Store | None = None,
        skip_errors: int | None = None,
    ) -> None:
        self.store, skips = store or Store(), SkipList(skip_errors)
        listed = find_files(paths, filesystem, (".parquet", ".parq", ".pq"))
        self.files: list[File] = []
        self.piece_rows: list[int] = []
        self.groups: list[RowGroup] = []
        self._digests: list[str] = []  # of each file's footer
        self._footers: dict[int, Footer] = {}  # the last few that were read, by file number
        self.stamps: list[saved_shards.Stamp | None] = []
        self._vector_sizes: dict[str, int] = {}  # for the columns of Spark's vectors
        self._first_with: dict[frozenset[str], str] = {}  # the first file with each set of columns
        self._unreadable: dict[str, InputError] = {}
        stored, problems = schemas.unify(self._summarise_files(listed, skips))
        self.name, self.skipped = name_of(self.files), skips.entries
        self.problems = problems | self._unreadable
        saved_shards.check_whole(self.files, self.stamps, len(self.skipped))
        partitions, self._partition_values = schemas.partition_values(self.files)
        stored = schemas.without_index(stored)
        self.schema = schemas.with_partitions(stored, partitions)
        self.lacking = schemas.lacking_columns(
            ((v, k) for k, v in self._first_with.items()), stored
        )
        # The columns that only the folders' names give, and the stored columns of text.
        self._path_columns = set(partitions.names) - set(stored.names)
        self._texts = {field.name for field in stored if schemas.is_text(field.type)}

    def _summarise_files(
        self, files: Sequence[File], skips: SkipList
    ) -> Iterator[tuple[str, pa.Schema]]:
        """Yield each readable file's name and schema, and note its row groups on the way.

        Footers are too big to keep them all, so each is dropped once it has been summarised.
        """
        summarise = functools.partial(footers.summarise, store=self.store)
        for number, (file, summary) in enumerate(skips.readable(summarise, files)):
            self.files.append(file)
            first_row, schema = 0, summary.schema
            for index, rows in enumerate(summary.group_rows):
                self.groups.append(RowGroup(number, index, first_row))
                first_row += rows
            self.piece_rows += summary.group_rows
            self._digests.append(summary.digest)
            self.stamps.append(summary.stamp)
            self._unreadable = summary.problems | self._unreadable
            for name, size in summary.vectors.items():
                kind = pa.null() if size is None else logical_types.vector_type(size)
                schema = schema.set(schema.get_field_index(name), pa.field(name, kind))
                self._vector_sizes[name] = self._vector_sizes.get(name) or size or 0
            if first_row:
                self._first_with.setdefault(
                    frozenset([*schema.names, *file.partitions()]), file.name
                )
            yield file.name, schema

    def with_options(self, options: ReadOptions) -> ParquetSource:
        """Return a source whose INT96 columns are in nanoseconds where `dtypes` asks for that.

        They are otherwise read as microseconds, which reach further in time.
        """
        in_nanoseconds = logical_types.asked_in_nanoseconds(options.dtypes, self.schema)
        if not in_nanoseconds or not self.groups:
            return self
        # One piece of each file is enough, since the physical types are the file's.
        pieces = {group.file: piece for piece, group in enumerate(self.groups)}.values()
        int96 = {
            chunk.column
            for piece in pieces
            for chunk in self._chunks_with_retries(piece, list(in_nanoseconds))
            if chunk.schema.physical_type == "INT96"
        }
        if not int96:
            return self
        other = copy.copy(self)
        other.schema = pa.schema(
            field.with_type(schemas.in_unit(field.type, "ns")) if field.name in int96 else field
            for field in self.schema
        )
        return other

    def without_damage(self, limit: int) -> BaseSource:
        columns = [name for name in self.schema.names if name not in self._unreadable]

        def verify(piece: int) -> tuple[str, Callable[[File], None]]:
            number, group, _ = self.groups[piece]

            def read(file: File) -> None:
                footer = with_retries(file.name, lambda: self.footer(number))
                footers.read_whole_group(file, footer, group, columns)

            return f"row group {group}", read

        return without_damaged_pieces(self, limit, verify)

    def content_digests(self) -> list[str]:
        return content_digests(self.files, self.store)

    def file_of(self, piece: int) -> File:
        return self.files[self.groups[piece].file]

    def piece_key(self, piece: int) -> EntryKey:
        file, number, _ = self.groups[piece]
        return file_key(self.files[file]).of(number, *self._partition_values[file].items())

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_footers": {}}

    def fingerprint(self) -> dict[str, str]:
        return {file.key: digest for file, digest in zip(self.files, self._digests, strict=True)}

    def footer(self, number: int) -> Footer:
        """Return the footer of file `number`. The last few that were read are kept.

        One that is read again must have the digest that it had when the source was opened.
        """
        footer = self._footers.get(number)
        if footer is None:
            file = self.files[number]
            parquet, digest, _ = footers.read_footer(file, self.store)
            if digest != self._digests[number]:
                raise file.changed()
            footer = Footer(parquet)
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
        group, rows = self.groups[piece], self.piece_rows[piece]
        file = self.files[group.file]

        def remaining() -> Chunks:
            """Yield the rows from `start` on, and move `start` along, so that a retry goes on."""
            nonlocal start
            if start >= rows:
                return
            batches = self._decode(piece, columns, chunk_rows, chunk_bytes, plain)
            try:
                for location, batch in with_locations(batches, file, group.first_row, start):
                    file.check()
                    start += batch.num_rows
                    yield location, batch
                if start != rows:
                    raise pa.ArrowInvalid(f"it holds {start:,} rows where its footer says {rows:,}")
            except Exception:
                with contextlib.suppress(OSError):
                    file.check()  # A change would explain any error.
                raise
            finally:
                batches.close()

        return resumed_on_failure(file.name, f"row group {group.number}", remaining)

    def _decode(
        self,
        piece: int,
        columns: Sequence[str],
        chunk_rows: int,
        chunk_bytes: int,
        plain: Collection[str],
    ) -> Generator[pa.RecordBatch, None, None]:
        """Yield all the rows of a row group, from its first, as the wanted columns.

        Text that seems to be stored as a dictionary of repeating values stays one, unless its
        column is in `plain`. Arrow's reader is wrapped in up to three further stages, each only if
        the columns need it: one keeps a batch to about `chunk_bytes`, one reads INT96 times as
        nanoseconds, and one makes Spark's vectors dense.
        """
        group, rows = self.groups[piece], self.piece_rows[piece]
        file, constants = self.files[group.file], self._partition_values[group.file]
        wanted = schemas.select(self.schema, columns)
        stored = (
            [] if self._path_columns.issuperset(columns) else self.column_chunks(piece, columns)
        )
        if not stored:  # Every column comes from the folders' names, or is absent from this file.
            for start in range(0, rows, chunk_rows):
                batch = schemas.only_rows(min(chunk_rows, rows - start))
                yield schemas.conform(batch, wanted, file.name, constants)
            return
        encoded = self._encoded_text([each for each in stored if each.column not in plain])
        with file.open() as handle:
            open_parquet = functools.partial(
                footers.parquet_file,
                handle,
                metadata=self.footer(group.file).metadata,
                buffer_size=LOCAL_BUFFER if file.is_local else LARGE_BUFFER,
                pre_buffer=not file.is_local and rows <= chunk_rows,
                page_checksum_verification=True,
            )
            reader = open_parquet(read_dictionary=[each.index for each in encoded]).reader
            indices = [each.index for each in stored]
            batches = reader.iter_batches(chunk_rows, [group.number], indices, use_threads=False)
            varying = [each for each in stored if each not in encoded and self._varies(each)]
            if sum(each.decoded_bytes for each in varying) > chunk_bytes:
                batches = _bounded_batches(
                    batches, reader.set_batch_size, varying, rows, chunk_rows, chunk_bytes
                )
            if leaves := self._nanosecond_leaves(stored):
                ns = open_parquet(coerce_int96_timestamp_unit="ns").reader
                batches = logical_types.with_nanoseconds(
                    batches, ns, group.number, leaves, file.name
                )
            if vectors := self._vector_sizes.keys() & set(columns):
                sizes = {name: self._vector_sizes[name] for name in vectors}
                batches = logical_types.with_dense_vectors(
                    batches, sizes, file.name, group.first_row
                )
            for batch in batches:
                # The first batch shows the dictionaries' types. They go into `wanted`, or `conform`
                # would decode them.
                for name in (each.column for each in encoded):
                    wanted = wanted.set(wanted.get_field_index(name), batch.schema.field(name))
                encoded = []
                yield schemas.conform(batch, wanted, file.name, constants)

    def _nanosecond_leaves(self, stored: Sequence[ColumnChunk]) -> list[int]:
        """Return the indices of all leaves of the INT96 columns whose type has nanoseconds."""
        int96 = {each.column for each in stored if each.schema.physical_type == "INT96"}
        kinds = {name: self.schema.field(name).type for name in int96}
        fine = {name for name, kind in kinds.items() if kind == schemas.in_unit(kind, "ns")}
        return [each.index for each in stored if each.column in fine]

    def column_chunks(self, piece: int, columns: Sequence[str]) -> list[ColumnChunk]:
        group = self.groups[piece]
        return self.footer(group.file).chunks(group.number, columns)

    def _chunks_with_retries(self, piece: int, columns: Sequence[str]) -> list[ColumnChunk]:
        name = self.files[self.groups[piece].file].name
        return with_retries(name, lambda: self.column_chunks(piece, columns))

    def _encoded_text(self, stored: Sequence[ColumnChunk]) -> list[ColumnChunk]:
        """Return the column chunks of text that are worth reading as dictionaries."""
        return [
            each for each in stored if each.column in self._texts and each.is_dictionary_encoded
        ]

    def _varies(self, chunk: ColumnChunk) -> bool:
        return schemas.varies_in_size(self.schema.field(chunk.column).type)

    def dictionary_columns(self, columns: Sequence[str]) -> set[str]:
        """Return the columns that come as dictionaries, judging by the largest row group."""
        found, texts = super().dictionary_columns(columns), list(self._texts.intersection(columns))
        if texts and self.piece_rows:
            largest = max(range(len(self.piece_rows)), key=self.piece_rows.__getitem__)
            chunks = self._chunks_with_retries(largest, texts)
            found |= {each.column for each in self._encoded_text(chunks)}
        return found

    def stored_row_bytes(self, piece: int, columns: Sequence[str]) -> float:
        stored = self._chunks_with_retries(piece, columns)
        size = sum(each.metadata.total_uncompressed_size for each in stored)
        return size / self.piece_rows[piece]

    def estimate_size(self, columns: Sequence[str]) -> SizeEstimate:
        """Return the largest sizes that the footers show for some evenly spaced row groups.

        The more columns there are, the fewer row groups are looked at, down to two. That keeps the
        work to about 4,096 column chunks. A null in any other row group goes unnoticed here.
        """
        row_bytes, reader_bytes, buffer_bytes, piece_with_null = 0.0, 0.0, 0.0, None
        most_rows = max(self.piece_rows, default=0)
        sampled = max(2, min(_SAMPLED_GROUPS, 4096 // max(len(columns), 1)))
        for piece in evenly_spaced(len(self.groups), sampled):
            number, rows = self.groups[piece].file, self.piece_rows[piece]
            if self.skipped and not rows:
                continue
            chunks = self._chunks_with_retries(piece, columns)
            # A reader holds a dictionary and a page, each both raw and decoded, for each column.
            # Those two count as one and a half pages together, and the read buffer is added.
            # DuckDB puts a whole column in one page.
            writer = self.footer(number).metadata.created_by or ""
            page = float("inf") if "DuckDB" in writer else _PAGE_BYTES
            sizes = [chunk.metadata.total_uncompressed_size for chunk in chunks]
            held = sum(2 * min(size, 1.5 * page) + min(size, LOCAL_BUFFER) for size in sizes)
            reader_bytes = max(reader_bytes, held)
            if not self.files[number].is_local:
                buffer_bytes = max(buffer_bytes, sum(min(size, LARGE_BUFFER) for size in sizes))
            if rows and rows * 4 >= most_rows:  # page headers swell the rows of a small group
                row_bytes = max(row_bytes, sum(sizes) / rows)
            if piece_with_null is None and any(chunk.null_count for chunk in chunks):
                piece_with_null = piece
        return SizeEstimate(
            row_bytes, reader_bytes, piece_with_null, buffer_bytes, is_columnar=True
        )


def _bounded_batches(
    batches: Iterator[pa.RecordBatch],
    set_batch_size: Callable[[int], None],
    varying: Sequence[ColumnChunk],
    rows: int,
    chunk_rows: int,
    chunk_bytes: int,
) -> Iterator[pa.RecordBatch]:
    """Yield a row group's rows in chunks of about `chunk_bytes` at most.

    Arrow reads by rows, and nothing shows where the large ones lie. But the footer gives their sum.
    While rows like the last ones would not account for the bytes that are left, large ones are
    still to come, and so only a few are read at a time.

    Say that the last rows took 100 bytes each and 10,000 are left, but the footer leaves 500 MB.
    Then at most `_CAUTIOUS_ROWS` are read at a time. Small reads are joined before being yielded.

    `varying` has the column chunks whose rows differ in size, and only their bytes count. `rows` is
    the row group's count. `set_batch_size` sets the length of the next item of `batches`.
    """
    names = list(dict.fromkeys(each.column for each in varying))
    bytes_left, next_rows = sum(each.decoded_bytes for each in varying), _CAUTIOUS_ROWS
    held: list[pa.RecordBatch] = []
    held_rows = held_bytes = 0
    while True:
        set_batch_size(
            max(min(next_rows, chunk_rows, int(chunk_bytes * rows / max(bytes_left, 1))), 1)
        )
        if (batch := next(batches, None)) is None:
            break
        size = sum(batch.column(name).get_total_buffer_size() for name in names)
        rows, bytes_left, row_bytes = rows - len(batch), bytes_left - size, size / len(batch) + 1
        next_rows = int(chunk_bytes / row_bytes)
        # The remaining rows may be a quarter larger than these without raising suspicion.
        if bytes_left - 1.25 * rows * row_bytes > chunk_bytes:
            next_rows = min(next_rows, _CAUTIOUS_ROWS)
        held.append(batch)
        held_rows, held_bytes = held_rows + len(batch), held_bytes + size
        if held_rows + next_rows > chunk_rows or held_bytes > chunk_bytes / 4:
            yield from _joined(held)
            held_rows = held_bytes = 0
    yield from _joined(held)


def _joined(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Empty the list, and return its rows in as few batches as Arrow can."""
    joined = pa.Table.from_batches(batches).combine_chunks().to_batches() if batches else []
    batches.clear()
    return joined
