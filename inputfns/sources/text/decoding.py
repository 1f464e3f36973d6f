"""Turns blocks of a file's bytes into blocks of UTF-8, whatever their encoding."""

from __future__ import annotations

import codecs
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from inputfns.errors import InputError
from inputfns.storage import decompression
from inputfns.storage.file import File

MAX_RECORD_BYTES = 16 << 20

_BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8",
}
_NOT_TEXT = {
    b"PAR1\x15": ("a Parquet file", "Read it with parquet_input_fn or shards.read_parquet."),
    b"ARROW1\0": ("an Arrow file", "Open it with pyarrow, and use arrow_input_fn."),
    b"\xd0\xcf\x11\xe0": ("an Excel workbook", "Save it as CSV."),
}
_ANOTHER_SCRIPT = re.compile(rb"[\x80-\xff]{5}")  # Western words have few accents in a row.


class DecoderState(NamedTuple):
    """All that is needed to start decoding at a block."""

    encoding: str | None
    """None until some text that is not ASCII decides it."""
    block: int = 0
    offset: int = 0
    """Bytes of UTF-8 that come before the block."""
    codec_state: tuple[bytes, int] | None = None


def decode(
    file: File, blocks: Iterable[bytes], start: DecoderState
) -> Iterator[tuple[DecoderState, bytes]]:
    """Yield the state before each block, and its text as UTF-8 without a byte-order mark.

    With no encoding given or marked, text is UTF-8, or Windows-1252 if no part of it is UTF-8.
    """
    encoding, first, offset, codec_state = start
    for number, block in enumerate(itertools.chain(blocks, [b""]), first):
        state, is_last = DecoderState(encoding, number, offset, codec_state), not block
        if number == 0:
            encoding = _declared_encoding(block, file.name, encoding)
        if encoding is None and codec_state:  # The guess needs the character that was cut.
            block, codec_state = codec_state[0] + block, None
        if encoding or not block.isascii():
            guess = encoding or ("cp1252" if _is_western(block) else "utf-8")
            decoder = codecs.getincrementaldecoder(guess)()
            decoder.setstate(codec_state or decoder.getstate())
            try:
                text = decoder.decode(block, final=is_last)
            except UnicodeError as error:
                raise _undecodable(file, guess, number, error) from error
            encoding, codec_state = encoding if text.isascii() else guess, decoder.getstate()
            block = (text if number else text.lstrip("\ufeff")).encode()
        offset += len(block)
        yield state, block


def _declared_encoding(head: bytes, name: str, given: str | None) -> str | None:
    """Return the encoding that a byte-order mark, the caller or the zero bytes show, if any."""
    for magic, (what, remedy) in _NOT_TEXT.items():
        if head.startswith(magic):
            raise InputError(f"{name} is {what}.", remedy)
    marked = (encoding for marks, encoding in _BYTE_ORDER_MARKS.items() if head.startswith(marks))
    if encoding := next(marked, given):
        return encoding
    even, odd = head[0:4096:2], head[1:4096:2]
    for zeros, others, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) * 3 > len(zeros) > others.count(0) * 10:
            return encoding
    if head[:256].count(0) > 2:
        raise InputError(f"{name} holds zero bytes.", "If it is text, pass encoding=.")
    return None


def _is_western(block: bytes) -> bool:
    """Return whether nearly all the bytes beyond ASCII are invalid UTF-8, and look like accents."""
    text, used = codecs.utf_8_decode(block, "ignore", len(block) < decompression.BLOCK_BYTES)
    invalid = len(block[:used]) - len(text.encode())
    valid = len(text.encode()) - len(text.encode("ascii", "ignore"))
    return invalid > 50 * valid and not _ANOTHER_SCRIPT.search(block)


def _undecodable(file: File, encoding: str, block: int, error: UnicodeError) -> InputError:
    before = itertools.islice(decompression.read_blocks(file), block)
    line = 1 + sum(each.count(b"\n") for each in before)
    line += getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
    return InputError(
        f"line {line:,} of {file.name} is not valid {encoding}.",
        "Pass the file's encoding, such as encoding='cp1252', 'cp1251' or 'shift_jis', or save all "
        "of it as UTF-8.",
        path=file.name,
    )


def arrow_reader(text: bytes) -> pa.BufferReader:
    """Copy text for Arrow's parsers, whose threads hang at exit if they free a Python object."""
    buffer = pa.allocate_buffer(len(text))
    memoryview(buffer).cast("B")[:] = text
    return pa.BufferReader(buffer)


def too_long(name: str, line: int, kind: type[InputError] = InputError) -> InputError:
    return kind(
        f"the record at line {line:,} of {name} is over the limit of {MAX_RECORD_BYTES >> 20} MiB.",
        "Look there for a quote that is not closed, or store such large values in Parquet.",
    )
