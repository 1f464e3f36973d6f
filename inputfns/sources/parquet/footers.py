"""Reads the footer of a Parquet file: what it says of the whole file, and of each column chunk.

A *column chunk* is Parquet's term for the values of one leaf column in one row group. A nested
column has several leaves. A file ends with its footer, the footer's length in four bytes, and
"PAR1". Those bytes are fetched here and handed to pyarrow, so that they can be digested for the
fingerprint and kept in `cache_dir`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from inputfns.errors import InputError, UnreadableError
from inputfns.sources import schemas
from inputfns.sources.base import fetched_once
from inputfns.sources.parquet import logical_types, saved_shards
from inputfns.storage.file import File, short_digest
from inputfns.store.store import Store

# The read buffer of each column. Remote files get the large one, to need fewer requests.
LOCAL_BUFFER, LARGE_BUFFER = 1 << 16, 1 << 20
_VERIFIED_COLUMNS, _VERIFIED_BYTES = 8, 4 << 20  # decoded at a time, in a check for damage
_TAIL_BYTES = 1 << 16  # The first read takes so much, in the hope that it holds the footer.
_SIGNATURE_BYTES = 28  # follow a plain footer, if any column is encrypted
_REWRITE = "Write or copy the file again."
_USUAL_DICTIONARY = 5 << 18  # writers give up on a dictionary soon after 1 MiB
# The bytes that a value takes in Arrow, by its Parquet type. A boolean is only a bit.
_WIDTHS = {"BOOLEAN": 0, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}
_NARROW_WIDTHS = {"INT_8": 1, "UINT_8": 1, "INT_16": 2, "UINT_16": 2}

# Spark's INT96 times go past the year 2262, where nanoseconds overflow unnoticed.
parquet_file = functools.partial(pq.ParquetFile, coerce_int96_timestamp_unit="us")


@dataclasses.dataclass(frozen=True, eq=False)
class ColumnChunk:
    """One of Parquet's leaf columns, in one row group."""

    column: str
    """The top-level column that it belongs to."""
    index: int
    """Its number among the file's leaves."""
    schema: pq.ColumnSchema
    metadata: pq.ColumnChunkMetaData

    @property
    def decoded_bytes(self) -> int:
        """About its size in Arrow. Text that a dictionary repeats counts only once."""
        values, kind = self.metadata.num_values, self.schema.physical_type
        if kind == "BYTE_ARRAY":
            # Each value takes at least its offset of 4 bytes.
            return max(self.metadata.total_uncompressed_size, 4 * values)
        width = _WIDTHS.get(kind, self.schema.length)
        return values * _NARROW_WIDTHS.get(self.schema.converted_type, width)

    @property
    def null_count(self) -> int | None:
        """None if unknown. A nested column's statistics count an empty list as a null."""
        is_flat = self.metadata.path_in_schema == self.column
        statistics = self.metadata.statistics if is_flat else None
        return statistics.null_count if statistics and statistics.has_null_count else None

    @property
    def is_dictionary_encoded(self) -> bool:
        """Whether all of it seems to be codes into a dictionary whose values repeat.

        pyarrow does not show the pages' encodings, so this goes by sizes. Values that are all
        distinct take log2(count) bits each, and more once the writer has given up on a dictionary.
        A wrong answer costs only time.
        """
        chunk, values = self.metadata, self.metadata.num_values
        if self.schema.physical_type != "BYTE_ARRAY" or not (chunk.has_dictionary_page and values):
            return False
        dictionary = chunk.data_page_offset - chunk.dictionary_page_offset  # its stored bytes
        # The stored bits for each value, outside the dictionary.
        bits = 8 * (chunk.total_compressed_size - dictionary) / values
        # What is left for the dictionary and for any plain text, if a code takes 3 bytes at most.
        beyond_codes = chunk.total_uncompressed_size - 3 * values
        # Values repeat if they take clearly fewer bits than distinct ones would: 1.2 is the margin.
        return bits < math.log2(values) - 1.2 and beyond_codes <= max(
            _USUAL_DICTIONARY, 8 * dictionary
        )


class Footer:
    """A file's metadata, in which columns are found by their top-level names.

    pyarrow's own selection would take a dot in a name for nesting.
    """

    def __init__(self, parquet: pq.ParquetFile) -> None:
        self.metadata = parquet.metadata
        self._indices: dict[str, list[int]] = {}  # of each top-level column's leaves
        for index, path in enumerate(parquet.reader.column_paths):
            self._indices.setdefault(path[0], []).append(index)

    def leaves(self, columns: Sequence[str]) -> list[int]:
        """Return the sorted indices of these columns' leaves. Absent columns have none."""
        return sorted(index for name in columns for index in self._indices.get(name, ()))

    def chunks(self, group: int, columns: Sequence[str]) -> list[ColumnChunk]:
        """Return the chunks of those columns that the file has, in the file's order."""
        row_group, schema = self.metadata.row_group(group), self.metadata.schema
        found = sorted((index, name) for name in columns for index in self._indices.get(name, ()))
        return [
            ColumnChunk(name, index, schema.column(index), row_group.column(index))
            for index, name in found
        ]


class FileSummary(NamedTuple):
    """What a source keeps of a footer, which itself is too big to keep for every file."""

    schema: pa.Schema
    group_rows: list[int]
    digest: str
    stamp: saved_shards.Stamp | None
    problems: dict[str, InputError]
    vectors: dict[str, int | None]
    """For each column of Spark's vectors, the size of its first vector, or None if it has none."""


def summarise(file: File, store: Store) -> FileSummary:
    """Return a file's summary. Only Spark's vectors and encryption need more than the footer."""
    parquet, digest, length = read_footer(file, store)
    footer = parquet.metadata
    schemas.check_width(footer.num_columns, file.name)
    problems = logical_types.unreadable(parquet, file.name)
    vectors: dict[str, int | None] = dict.fromkeys(logical_types.spark_vectors(parquet))
    may_be_encrypted = length - footer.serialized_size >= _SIGNATURE_BYTES
    if vectors or may_be_encrypted:
        with file.open() as handle:
            whole = parquet_file(
                handle, metadata=footer, buffer_size=LOCAL_BUFFER, pre_buffer=False
            )
            problems |= logical_types.encrypted(whole, file.name) if may_be_encrypted else {}
            for name in vectors.keys() - problems.keys():
                batches = whole.iter_batches(64, columns=[name], use_threads=False)
                sizes = (logical_types.vector_sizes(each[name]).drop_null() for each in batches)
                vectors[name] = next((each[0].as_py() for each in sizes if len(each)), None)
    # Some writers get the file's total wrong, so the row groups count.
    counts = [footer.row_group(index).num_rows for index in range(footer.num_row_groups)]
    stamp = saved_shards.stamp_of(file.name, footer.metadata or {})
    return FileSummary(parquet.schema_arrow, counts, digest, stamp, problems, vectors)


def read_whole_group(file: File, footer: Footer, group: int, columns: Sequence[str]) -> None:
    """Decode these columns of a row group, a few at a time, only to see whether Arrow can."""
    with file.open() as handle:
        reader = parquet_file(
            handle,
            metadata=footer.metadata,
            buffer_size=LARGE_BUFFER,
            pre_buffer=False,
            page_checksum_verification=True,
        ).reader
        stored = footer.metadata.row_group(group)
        expected, size = stored.num_rows, max(stored.total_byte_size, 1)
        batch_rows = min(max(expected * _VERIFIED_BYTES // size, 1), 1 << 16)
        for start in range(0, len(columns), _VERIFIED_COLUMNS):
            # Not `footer.chunks`: pyarrow ends the process if a chunk's description is damaged.
            if not (indices := footer.leaves(columns[start : start + _VERIFIED_COLUMNS])):
                continue
            rows = sum(
                map(len, reader.iter_batches(batch_rows, [group], indices, use_threads=False))
            )
            if rows != expected:
                raise pa.ArrowInvalid(f"it holds {rows:,} rows where its footer says {expected:,}")


def _footer_bytes(file: File) -> bytes:
    """Return the end of the file from its footer on, or raise if the file is not Parquet."""
    with file.open() as handle:
        tail = handle.read_at(min(file.size, _TAIL_BYTES), max(file.size - _TAIL_BYTES, 0))
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if tail[-4:] != b"PAR1" or length > file.size:
            raise _not_parquet(file.name, handle, tail)
        raw = tail[-length:] if length <= len(tail) else handle.read_at(length, file.size - length)
    return raw


def read_footer(file: File, store: Store) -> tuple[pq.ParquetFile, str, int]:
    """Return the footer, its digest, which covers sizes and statistics, and its length in bytes.

    The footer comes as a `ParquetFile` that has metadata and a schema, but from which no rows can
    be read.
    """
    raw = fetched_once(file, store, "footer", lambda: _footer_bytes(file))
    try:
        # With the opening mark before it, the footer alone passes for a whole file.
        return parquet_file(pa.BufferReader(b"PAR1" + raw)), short_digest(raw), len(raw) - 8
    except (OSError, pa.ArrowException) as error:
        raise UnreadableError(
            f"cannot read the footer of {file.name}: {error}.", _REWRITE, path=file.name
        ) from error


def _not_parquet(name: str, handle: pa.NativeFile, tail: bytes) -> InputError:
    """Return the error for a file without a plain footer, with the likeliest cause."""
    if not tail:
        return UnreadableError(
            f"{name} is empty (0 bytes).", "Write it again, or remove it.", path=name
        )
    if tail.endswith(b"PARE"):
        return UnreadableError(
            f"{name} is encrypted, which is not supported.", "Write a decrypted copy.", path=name
        )
    if handle.read_at(4, 0) == b"PAR1":
        return UnreadableError(
            f"{name} is cut short: it has no Parquet footer.", _REWRITE, path=name
        )
    remedy = (
        "Leave it out with a glob such as '*.parquet', or read it with csv_input_fn or "
        "json_input_fn."
    )
    if name.endswith(".parquet"):
        remedy = "Write or download it again, or delete it."
    return UnreadableError(f"{name} is not a Parquet file.", remedy, path=name)
