"""Reads a file's contents in blocks, decompressed. The first bytes tell the compression."""

from __future__ import annotations

import functools
import io
import itertools
import re
import zipfile
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
from xopen import xopen

from inputfns.errors import InputError, listed
from inputfns.storage.file import File, RetryingReader

BLOCK_BYTES = 1 << 20
COMPRESSED = ("", ".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")


def read_blocks(file: File, first: int = 0) -> Iterator[bytes]:
    """Yield BLOCK_BYTES at a time from block `first` on. Only a plain file can seek there."""
    raw = io.BufferedReader(RetryingReader(file), BLOCK_BYTES)
    try:
        with raw, _decompressed(raw, file.name) as stream:
            if stream is raw:
                raw.seek(first * BLOCK_BYTES)
            blocks = iter(functools.partial(stream.read, BLOCK_BYTES), b"")
            yield from itertools.islice(blocks, 0 if stream is raw else first, None)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each of xopen's back ends has an exception class of its own.
        raise InputError(
            f"cannot decompress {file.name}: {error}.",
            "It may be cut short or damaged: write or copy it again.",
            path=file.name,
        ) from error


def is_compressed(file: File) -> bool:
    with io.BufferedReader(RetryingReader(file)) as raw, _decompressed(raw, file.name) as stream:
        return stream is not raw


def _decompressed(raw: io.BufferedReader[RetryingReader], name: str) -> IO[bytes]:
    start = raw.peek(10)[:10]
    if start.startswith(b"BZh") and start[4:] != b"1AY&SY":  # text that xopen takes for bzip2
        return raw
    if start.startswith(b"\x04\x22\x4d\x18"):
        return pa.CompressedInputStream(raw, "lz4")
    if not start.startswith(b"PK\x03\x04"):
        return xopen(raw, "rb", threads=0)  # With threads, it would start external programs.
    archive = zipfile.ZipFile(raw)
    members = [each for each in archive.namelist() if not re.search("^__MACOSX/|/$", each)]
    if "[Content_Types].xml" in members:
        raise InputError(f"{name} is an Excel workbook.", "Save it as CSV.")
    if len(members) != 1:
        raise InputError(f"{name} must hold one file, not [{listed(members, 5)}].", "Unpack it.")
    return archive.open(members[0])
