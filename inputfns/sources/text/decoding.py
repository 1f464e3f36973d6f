"""Turns blocks of a file's bytes into blocks of UTF-8.

It is the first stage for every text file, so the later ones see only valid UTF-8. A block ends
between two characters, but may end in the middle of a line. A file that is plainly something else,
such as Parquet or a server's error page, is refused here.
"""

from __future__ import annotations

import codecs
import itertools
import json
import re
from collections.abc import Iterator

import pyarrow as pa

from inputfns.errors import InputError, UnreadableError
from inputfns.storage import decompression
from inputfns.storage.file import File

MAX_RECORD_BYTES = 16 << 20

_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # what `json.detect_encoding` says of a byte-order mark
_OTHER_FORMATS = {
    rb"PAR1\x15": ("a Parquet file", "Read it with parquet_input_fn or shards.read_parquet."),
    rb"ARROW1\0": ("an Arrow file", "Open it with pyarrow, and use arrow_input_fn."),
    rb"\xd0\xcf\x11\xe0": ("an Excel workbook", "Save it as CSV."),
    rb"(?s).{257}ustar {0,2}\0": ("a tar archive", "Unpack it."),
    rb"(?i)\s*<(!doctype html|(html|head|body|h1)[ >]|\?xml )": (
        "HTML or XML, such as a server's page for an error",
        "Download it again, or delete it.",
    ),
}


class CutCharacter(UnreadableError):
    """A file that ends in the middle of a character."""


def decode(file: File, encoding: str | None) -> Iterator[bytes]:
    """Yield the file's text in blocks of UTF-8, without a byte-order mark.

    A byte-order mark decides the encoding, even against `encoding`. With neither, zero bytes at the
    start show UTF-16 or UTF-32, and anything else is taken for UTF-8.
    """
    blocks = decompression.read_blocks(file)
    head = next(blocks, b"")
    _refuse_other_formats(head, file.name)
    found = json.detect_encoding(head)
    encoding = found if found in _MARKED else encoding or found
    decoder = codecs.getincrementaldecoder(encoding)()
    # The empty block at the end makes the decoder report a character that is left unfinished.
    for number, block in enumerate(itertools.chain([head], blocks, [b""])):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            problem = _undecodable(file, encoding, number, error)
            kind = UnreadableError if block else CutCharacter
            raise kind(problem.problem, problem.remedy, path=file.name) from error
        yield (text if number else text.lstrip("\ufeff")).encode()


def _refuse_other_formats(head: bytes, name: str) -> None:
    for pattern, (what, remedy) in _OTHER_FORMATS.items():
        if re.match(pattern, head):
            raise UnreadableError(f"{name} is {what}.", remedy, path=name)


def _undecodable(file: File, encoding: str, block: int, error: UnicodeError) -> InputError:
    """Return the error for bad bytes in the block with this number, naming their line.

    The earlier blocks are read again to count their lines, so that a sound file need not pay for
    it.
    """
    before = itertools.islice(decompression.read_blocks(file), block)
    line = 1 + sum(each.count(b"\n") for each in before)
    line += getattr(error, "object", b"")[: getattr(error, "start", 0)].count(b"\n")
    return UnreadableError(
        f"line {line:,} of {file.name} is not valid {encoding.removesuffix('-sig')}.",
        "Pass the file's encoding, such as encoding='cp1252' for Western text from Excel, "
        "'cp1250', 'gbk' or 'shift_jis'. Or save all of it as UTF-8.",
        path=file.name,
    )


def arrow_reader(text: bytes) -> pa.BufferReader:
    """Return a reader of a copy of the text, in Arrow's own memory.

    The threads of Arrow's parsers hang at exit if they have to free a Python object.
    """
    buffer = pa.allocate_buffer(len(text))
    memoryview(buffer).cast("B")[:] = text
    return pa.BufferReader(buffer)


def too_long(
    name: str,
    line: int,
) -> InputError:
    return UnreadableError(
        f"the record at line {line:,} of {name} is over the limit of {MAX_RECORD_BYTES >> 20} MiB.",
        "Look there for a quote that is not closed, or store such large values in Parquet.",
    )
