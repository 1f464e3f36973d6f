"""Turns a file's bytes into blocks of UTF-8, whatever their compression and encoding."""

from __future__ import annotations

import bz2
import codecs
import functools
import gzip
import io
import itertools
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError, listed
from inputfns.storage.file import File
from inputfns.storage.retries import with_retries

BLOCK_BYTES = 1 << 20
MAX_RECORD_BYTES = 16 << 20
COMPRESSED = ("", ".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_NOT_TEXT = {
    b"PAR1\x15": "a Parquet file. Read it with parquet_input_fn",
    b"ARROW1\0": "an Arrow file. Open it with pyarrow, and use arrow_input_fn",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError)
_ANOTHER_SCRIPT = re.compile(rb"[\x80-\xff]{5}")  # Western words have few accents in a row


class Bookmark(NamedTuple):
    """All that is needed to start decoding at a block."""

    block: int
    offset: int
    """Bytes of UTF-8 that come before it."""
    encoding: str | None
    is_open: bool
    """Whether the encoding is unknown, as all text so far is ASCII."""
    state: tuple[bytes, int] | None


def check_encoding(encoding: Any) -> None:
    try:
        "".encode("utf-8" if encoding is None else encoding)
    except (LookupError, TypeError) as error:
        raise InputError(
            f"encoding cannot be {encoding!r}.", "Give a name such as 'utf-8' or 'cp1252'."
        ) from error


def count_lines(text: bytes) -> int:
    """Count line ends: LF, CRLF or a lone CR."""
    lone = text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n"))) + lone


def owned(text: bytes) -> pa.Buffer:
    """Copy text for Arrow's readers, whose threads hang at exit if they free a Python object."""
    buffer = pa.allocate_buffer(len(text))
    memoryview(buffer).cast("B")[:] = text
    return buffer


def too_long(name: str, line: int) -> InputError:
    return InputError(
        f"the record at line {line:,} of {name} is longer than {MAX_RECORD_BYTES >> 20} MiB, which "
        "is the limit.",
        "Look there for a quote that is not closed, or store such large values in Parquet.",
    )


class _Patient(io.RawIOBase):
    """A file whose failed reads are tried again from the same place, on a new handle."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self._file.size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._file.size - self._position)
        if size <= 0:
            return 0
        buffer[:size] = with_retries(self._file.name, functools.partial(self._fetch, size))
        self._position += size
        return size

    def _fetch(self, size: int) -> bytes:
        with self._file.open() as handle:
            data = handle.read_at(size, self._position)
        self._file.check()
        if len(data) != size:
            raise OSError(f"got {len(data):,} of {size:,} bytes")
        return data


def _unpacked(raw: Any, name: str) -> Any:
    start = raw.peek(10)[:10]
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw)
    if start.startswith(b"BZh") and start[4:] == b"1AY&SY":
        return bz2.BZ2File(raw)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(raw)
    if codec := {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}.get(start[:4]):
        return pa.CompressedInputStream(raw, codec)
    if not start.startswith(b"PK\x03\x04"):
        return raw
    archive = zipfile.ZipFile(raw)
    members = [each for each in archive.namelist() if not re.search("^__MACOSX/|/$", each)]
    if "[Content_Types].xml" in members:
        raise InputError(f"{name} is an Excel workbook.", "Save it as CSV.")
    if len(members) != 1:
        raise InputError(f"{name} must hold one file, not [{listed(members, 5)}].", "Unpack it.")
    return archive.open(members[0])


def byte_blocks(file: File, first: int = 0) -> Iterator[bytes]:
    """Yield the file's contents, decompressed, BLOCK_BYTES at a time, from block `first` on."""
    try:
        with (
            io.BufferedReader(_Patient(file), BLOCK_BYTES) as raw,
            _unpacked(raw, file.name) as stream,
        ):
            if stream is raw:
                raw.seek(first * BLOCK_BYTES)
            blocks = iter(functools.partial(stream.read, BLOCK_BYTES), b"")
            yield from itertools.islice(blocks, 0 if stream is raw else first, None)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"cannot decompress {file.name}: {error}. It may be cut short: write or copy it again."
        ) from error


def _declared_encoding(head: bytes, name: str, given: str | None) -> str | None:
    """Return the encoding that a byte-order mark, the caller or the zero bytes show, if any."""
    for mark, what in _NOT_TEXT.items():
        if head.startswith(mark):
            raise InputError(f"{name} is {what}.")
    marked = next((encoding for mark, encoding in _MARKS if head.startswith(mark)), None)
    if marked or given:
        return marked or given
    even, odd = head[0:4096:2], head[1:4096:2]
    for zeros, others, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) * 3 > len(zeros) > others.count(0) * 10:
            return encoding
    if head[:256].count(0) > 2:
        raise InputError(
            f"{name} holds zero bytes, so it is not text.", "If it is, pass encoding=."
        )
    return None


def utf8_blocks(
    file: File, encoding: str | None = None, bookmarks: list[Bookmark] | None = None
) -> Iterator[bytes]:
    """Yield the file's text as UTF-8 without a byte-order mark. Blocks end anywhere in a line.

    With no encoding given or marked, text is UTF-8, or Windows-1252 if no part of it is UTF-8.
    The place of each block is added to `bookmarks`.
    """
    blocks = byte_blocks(file)
    head = next(blocks, b"")
    encoding = _declared_encoding(head, file.name, encoding)
    start = Bookmark(0, 0, encoding, encoding is None, None)
    yield from _decoded(file, itertools.chain([head], blocks), start, bookmarks)


def utf8_from(file: File, start: Bookmark, offset: int) -> Iterator[bytes]:
    """Yield the same text from byte `offset` of it on, given a bookmark that is not past there."""
    skip = offset - start.offset
    for block in _decoded(file, byte_blocks(file, start.block), start, None):
        if skip < len(block):
            yield block[skip:]
        skip = max(skip - len(block), 0)


def _decoded(
    file: File, blocks: Iterator[bytes], start: Bookmark, bookmarks: list[Bookmark] | None
) -> Iterator[bytes]:
    first, offset, encoding, is_open, state = start
    decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
    if state is not None:
        decoder.setstate(state)
    for number, block in enumerate(itertools.chain(blocks, [b""]), first):
        held = decoder.getstate()[0]
        if bookmarks is not None:
            bookmarks.append(Bookmark(number, offset, encoding, is_open, decoder.getstate()))
        if not (is_open and not held and block.isascii()):
            try:
                if is_open and _is_western(held + block):
                    block, encoding = held + block, "cp1252"
                    decoder = codecs.getincrementaldecoder(encoding)()
                text = decoder.decode(block, final=not block)
            except UnicodeError as error:
                raise _undecodable(file, encoding or "utf-8", number, error) from error
            is_open = is_open and text.isascii()
            block = (text if number else text.lstrip("\ufeff")).encode()
        offset += len(block)
        yield block


def _is_western(block: bytes) -> bool:
    """Tell a block with bytes that are invalid in UTF-8, and none that are valid beyond ASCII."""
    text, used = codecs.utf_8_decode(block, "ignore", len(block) < BLOCK_BYTES)
    strays = len(block[:used]) - len(text.encode())
    accidents = len(text.encode()) - len(text.encode("ascii", "ignore"))
    return strays > 50 * accidents and not _ANOTHER_SCRIPT.search(block)


def _undecodable(file: File, encoding: str, block: int, error: Any) -> InputError:
    line = 1 + sum(each.count(b"\n") for each in itertools.islice(byte_blocks(file), block))
    line += getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
    return InputError(
        f"line {line:,} of {file.name} is not valid {encoding}.",
        "Pass the file's encoding, such as encoding='cp1252', 'cp1251' or 'shift_jis', or save all "
        "of it as UTF-8.",
    )
