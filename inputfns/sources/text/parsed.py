"""Parses one text file into the store. Inputs and shards both read its rows from there.

The blocks become the segments of one pinned entry, whose contents are a `ParsedFile`. That is plain
data, so `cache_dir` can keep it for later runs. Its key names the file and the format's options,
and no types.
"""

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
    """What is remembered of a block once its cells are in the store."""

    rows: int
    size: int
    """About how many bytes of text it was."""
    segments: list[int]
    """The stored batches that `TextFormat.load` reads."""
    first_line: int
    lines_segment: int | None
    """The stored batch with each row's line. None if the lines count up from `first_line`."""
    summary: Any
    """What the caller's `Summarize` returned for the block, if there was one."""

    def lines(self, parsed: StoredBatches) -> np.ndarray:
        """Return the line at which each row begins."""
        if self.lines_segment is None:
            return np.arange(self.first_line, self.first_line + self.rows)
        return parsed.batch(self.lines_segment).column(0).to_numpy()


@storable
class ParsedFile(NamedTuple):
    profile: Any
    """The format's kind of `FileProfile`."""
    blocks: list[StoredBlock]
    digest: str
    """A digest of the file's text, for the resume record."""


def parsed_key(format: TextFormat, file: File) -> EntryKey:
    """Return the store's key for a file as this format parses it, with all the format's options.

    The file's name counts too, since a profile holds it for messages.
    """
    return file_key(file).of(file.name, digest_of_parts(type(format).__name__, vars(format)))


def parse_file(
    format: TextFormat,
    file: File,
    store: Store,
    skip_errors: int | None = None,
    summarize: Summarize | None = None,
    count_rows: Callable[[int], object] = int,
) -> Pinned[ParsedFile]:
    """Return the file's stored blocks, parsing it unless `cache_dir` has them.

    `count_rows` is told each block's rows, for a progress bar, and by default does nothing. A
    pickled copy of the result parses the file again when it is first read, and reports no progress.
    """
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
    """Parse a file, store its blocks with `write`, and return what was found.

    A file that ends in the middle of a character is an error, unless `skip_errors` allows leaving
    out its last line.
    """
    digest = hashlib.sha256()
    cut: CutCharacter | None = None  # set for the second attempt, which stops at the last line end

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
        is_consecutive = np.array_equal(lines, np.arange(lines[0], lines[0] + rows))
        lines_segment = (
            None if is_consecutive else write_batch(write, pa.record_batch({"line": lines}))
        )
        summary = summarize and summarize(block.batch)
        return StoredBlock(rows, block.size, segments, int(lines[0]), lines_segment, summary)

    try:
        profile, blocks = format.parse(text, file.name, keep, skip_errors)
    except CutCharacter as error:  # Start again, and end before the line that is half written.
        if not skip_errors:
            raise
        cut = error
        profile, blocks = format.parse(text, file.name, keep, skip_errors)
        profile.skipped.append(Skipped.of(cut, file.name, "the last line"))
    return ParsedFile(profile, blocks, digest.hexdigest()[:16])
