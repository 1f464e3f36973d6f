"""Reads a file's contents in order, decompressed. The first bytes tell the compression.

The name's suffix plays no part, and a file that is not compressed is read as it is. A compressed
file that is cut short or damaged must raise, and never just end early, which would lose rows.
Retries happen below the decompressor, so a failed read does not start the file over.
"""

from __future__ import annotations

import functools
import io
import lzma
import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
from xopen import xopen

from inputfns.errors import InputError, UnreadableError, listed
from inputfns.storage.file import File, RetryingReader

BLOCK_BYTES = 1 << 20
COMPRESSED = ("", ".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")
"""What may follow a format's own suffix in a file's name."""

_BZIP2_MARKS = (b"1AY&SY", b"\x17rE8P\x90")  # of a first block, and of the end of an empty stream
_ZLIB_MARKS = (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")


def read_blocks(file: File, may_be_zlib: bool = False) -> Iterator[bytes]:
    """Yield the decompressed contents, `BLOCK_BYTES` at a time.

    The two bytes that mark zlib could also begin a text, so it is expected only if `may_be_zlib`.
    """
    raw = io.BufferedReader(RetryingReader(file), BLOCK_BYTES)
    try:
        with raw, _decompressed(raw, file.name, may_be_zlib) as stream:
            yield from iter(functools.partial(stream.read, BLOCK_BYTES), b"")
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Each of xopen's back ends has an exception class of its own.
        raise UnreadableError(
            f"cannot decompress {file.name}: {error}.",
            "It may be cut short or damaged: write or copy it again.",
            path=file.name,
        ) from error


def is_compressed(file: File, may_be_zlib: bool = False) -> bool:
    with (
        io.BufferedReader(RetryingReader(file)) as raw,
        _decompressed(raw, file.name, may_be_zlib) as stream,
    ):
        return stream is not raw


def _decompressed(
    raw: io.BufferedReader[RetryingReader], name: str, may_be_zlib: bool
) -> IO[bytes]:
    """Return a stream of the decompressed contents, or `raw` itself if it is not compressed.

    Python's own readers of bzip2 and xz end without a word at a later stream that is damaged, so
    other readers are used for those. A zip archive must hold exactly one file.
    """
    start = raw.peek(10)[:10]
    # A text could begin with these letters too, so the mark after them is checked.
    if start.startswith(b"BZh"):
        return pa.CompressedInputStream(raw, "bz2") if start[4:] in _BZIP2_MARKS else raw
    if start.startswith(b"\xfd7zXZ\0"):
        return io.BufferedReader(_XzStreams(raw))
    if start.startswith(b"\x04\x22\x4d\x18"):
        return pa.CompressedInputStream(raw, "lz4")
    if start.startswith(b"\x50\x2a\x4d\x18"):  # pzstd begins with a frame that holds no data.
        return pa.CompressedInputStream(raw, "zstd")
    if may_be_zlib and start.startswith(_ZLIB_MARKS):
        return pa.CompressedInputStream(raw, "gzip")  # Arrow's gzip reader also reads zlib.
    if not start.startswith(b"PK\x03\x04"):
        return xopen(raw, "rb", threads=0)  # With threads, it would start external programs.
    archive = zipfile.ZipFile(raw)
    members = [each for each in archive.namelist() if not re.search("^__MACOSX/|/$", each)]
    if "[Content_Types].xml" in members:
        raise UnreadableError(f"{name} is an Excel workbook.", "Save it as CSV.", path=name)
    if len(members) != 1:
        raise UnreadableError(
            f"{name} must hold one file, not [{listed(members, 5)}].", "Unpack it.", path=name
        )
    return archive.open(members[0])


class _XzStreams(io.RawIOBase):
    """The contents of xz streams that follow one another, with or without zeros between them."""

    def __init__(self, packed: IO[bytes]) -> None:
        self._packed, self._stream = packed, lzma.LZMADecompressor(lzma.FORMAT_XZ)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Read into the buffer, and return the number of bytes, which is 0 only at the end.

        `_packed` is the compressed file, and `_stream` the decompressor of its current xz stream.
        """
        while True:
            more = b""
            if self._stream.eof:
                # One stream has ended. Skip any zeros, and begin the next if there is one.
                more = self._stream.unused_data
                while not (more := more.lstrip(b"\0")):
                    if not (more := self._packed.read(BLOCK_BYTES)):
                        return 0
                self._stream = lzma.LZMADecompressor(lzma.FORMAT_XZ)
            elif self._stream.needs_input and not (more := self._packed.read(BLOCK_BYTES)):
                raise EOFError("it ends in the middle of a stream")
            if data := self._stream.decompress(more, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
