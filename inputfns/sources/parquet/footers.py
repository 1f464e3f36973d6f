"""Reads the footer of a Parquet file, and sums up what it says of the whole file."""

from __future__ import annotations

import functools
import hashlib
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from inputfns.errors import InputError
from inputfns.sources import schemas
from inputfns.sources.parquet import logical_types, saved_shards
from inputfns.storage.file import File

LOCAL_BUFFER = 1 << 16
_TAIL_BYTES = 1 << 16

# Spark's INT96 times go past the year 2262, where nanoseconds overflow unnoticed.
parquet_file = functools.partial(pq.ParquetFile, coerce_int96_timestamp_unit="us")


class Summary(NamedTuple):
    schema: pa.Schema
    group_rows: list[int]
    digest: str
    stamp: saved_shards.Stamp | None
    problems: dict[str, InputError]
    vectors: dict[str, int | None]
    """The size of the first of each column of Spark's vectors."""


def summarise(file: File) -> Summary:
    parquet, digest, length = read_footer(file)
    footer = parquet.metadata
    schemas.check_width(footer.num_columns, file.name)
    problems = logical_types.unreadable(parquet, file.name)
    vectors: dict[str, int | None] = dict.fromkeys(logical_types.spark_vectors(parquet))
    may_be_encrypted = logical_types.may_be_encrypted(parquet, length)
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
    return Summary(parquet.schema_arrow, counts, digest, stamp, problems, vectors)


def _tail(handle: pa.NativeFile) -> bytes:
    size = handle.size()
    return handle.read_at(min(size, _TAIL_BYTES), max(size - _TAIL_BYTES, 0))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def read_footer(file: File) -> tuple[pq.ParquetFile, str, int]:
    """Return the footer, its digest, which covers sizes and statistics, and its length."""
    with file.open() as handle:
        tail = _tail(handle)
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if tail[-4:] != b"PAR1" or length > file.size:
            raise InputError(f"{file.name} {_why_not_parquet(handle, tail)}")
        raw = tail[-length:] if length <= len(tail) else handle.read_at(length, file.size - length)
    try:
        return parquet_file(pa.BufferReader(b"PAR1" + raw)), _digest(raw), length - 8
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"cannot read the footer of {file.name}: {error}.", "Write or copy the file again."
        ) from error


def _why_not_parquet(handle: pa.NativeFile, tail: bytes) -> str:
    if not tail:
        return "is empty (0 bytes). Write it again, or remove it."
    if tail.endswith(b"PARE"):
        return "is encrypted, which is not supported. Write a decrypted copy."
    if handle.read_at(4, 0) == b"PAR1":
        return "is cut short: it has no Parquet footer. Write or copy the file again."
    return (
        "is not a Parquet file. Leave it out with a glob such as '*.parquet', or read it with "
        "csv_input_fn or json_input_fn."
    )
