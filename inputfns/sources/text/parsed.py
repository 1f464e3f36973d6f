"""Parses one text file into the store. Inputs and shards both read its rows from there."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.sources.base import file_key
from inputfns.sources.skipping import Skipped
from inputfns.sources.text.decoding import CutCharacter, decode
from inputfns.sources.text.format import ParsedBlock, StoredBatches, TextFormat
from inputfns.sources.text.records import whole_lines
from inputfns.storage.file import File
from inputfns.store.entries import EntryKey, Write, digest_of_parts
from inputfns.store.pinned import Pinned, write_batch
from inputfns.store.plain_data import storable
from inputfns.store.store import Store

Summarize = Callable[[pa.RecordBatch], Any]
"""Returns plain data about a block's cells, for a caller that needs more than the profile."""


@storable
class StoredBlock(NamedTuple):
    rows: int
    size: int
    segments: list[int]
    """Those that `TextFormat.load` reads."""
    first_line: int
    lines_segment: int | None
    """Holds each row's line, unless the rows take one line each."""
    summary: Any

    def lines(self, parsed: StoredBatches) -> np.ndarray:
        if self.lines_segment is None:
            return np.arange(self.first_line, self.first_line + self.rows)
        return parsed.batch(self.lines_segment).column(0).to_numpy()


@storable
class ParsedFile(NamedTuple):
    profile: Any
    """The format's kind of `FileProfile`."""
    blocks: list[StoredBlock]
    digest: str
    """Of the text, for the resume record."""


def parsed_key(format: TextFormat, file: File) -> EntryKey:
    """The file's name counts too, since a profile holds it for messages."""
    return file_key(file).of(file.name, digest_of_parts(type(format).__name__, vars(format)))


def parse_file(
    format: TextFormat,
    file: File,
    store: Store,
    skip_errors: int | None = None,
    summarize: Summarize | None = None,
    count_rows: Callable[[int], object] = int,
) -> Pinned[ParsedFile]:
    """Return the file's blocks. A pickled copy parses the file again when it is first read."""
    parse = functools.partial(_parse, format, file, skip_errors, summarize)
    with_progress = functools.partial(parse, count_rows=count_rows)
    return Pinned(store, f"the rows of {file.name}", with_progress, parsed_key(format, file), parse)


def _parse(
    format: TextFormat,
    file: File,
    skip_errors: int | None,
    summarize: Summarize | None,
    write: Write,
    count_rows: Callable[[int], object] = int,
) -> ParsedFile:
    digest = hashlib.sha256()
    cut: CutCharacter | None = None

    def text() -> Iterator[bytes]:
        nonlocal digest
        digest = hashlib.sha256()  # A format may start again.
        blocks = decode(file, format.encoding.of(file.name))
        with contextlib.suppress(CutCharacter) if cut else contextlib.nullcontext():
            for block in whole_lines(blocks, file.name) if cut else blocks:
                digest.update(block)
                yield block

    def keep(block: ParsedBlock) -> StoredBlock:
        lines, rows = np.asarray(block.lines, np.int64), len(block.lines)
        count_rows(rows)
        segments = [write_batch(write, batch) for batch in block.to_store]
        is_even = np.array_equal(lines, np.arange(lines[0], lines[0] + rows))
        of_lines = None if is_even else write_batch(write, pa.record_batch({"line": lines}))
        summary = summarize and summarize(block.batch)
        return StoredBlock(rows, block.size, segments, int(lines[0]), of_lines, summary)

    try:
        profile, blocks = format.parse(text, file.name, keep, skip_errors)
    except CutCharacter as error:  # Start again, and end before the line that is half written.
        if not skip_errors:
            raise
        cut = error
        profile, blocks = format.parse(text, file.name, keep, skip_errors)
        profile.skipped.append(Skipped.of(cut, file.name, "the last line"))
    return ParsedFile(profile, blocks, digest.hexdigest()[:16])
