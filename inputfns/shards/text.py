"""Shards of text files, in two passes that both run where the tasks do.

The first pass parses each file with its format, as TextSource does, but keeps only the profile and
the blocks' positions. The driver infers the types. Each shard then parses its own blocks again.
"""

from __future__ import annotations

import abc
import bisect
import copy
import dataclasses
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from inputfns.errors import InputError, suggest
from inputfns.shards import dtypes
from inputfns.shards.dtypes import Dtype
from inputfns.shards.persisting import ShardPlan, constant
from inputfns.shards.repartitioning import grouped
from inputfns.shards.scheduling import active_client, compute, task
from inputfns.sources import schemas
from inputfns.sources.arrays import TEXT
from inputfns.sources.text.cells import DATES, NUMBERS, FileProfile
from inputfns.sources.text.decoding import DecoderState, decode
from inputfns.sources.text.source import BlockPosition, TextFormat
from inputfns.storage.decompression import is_compressed, read_blocks
from inputfns.storage.file import File, name_of
from inputfns.storage.file_systems import FileSystem
from inputfns.storage.listing import Paths
from inputfns.store.entries import Write
from inputfns.store.pinned import Pinned
from inputfns.store.store import Store
from inputfns.support.user_warnings import warn

P = TypeVar("P", bound=FileProfile)
S = TypeVar("S")
Key: TypeAlias = str | int
"""A column's label or position."""


@dataclasses.dataclass
class FileScan(Generic[P, S]):
    """What the first pass keeps of one file."""

    profile: P
    blocks: list[BlockPosition]
    summaries: list[S]
    states: list[DecoderState]
    is_compressed: bool


class _Span(NamedTuple):
    """The blocks of one shard."""

    file: int
    start: DecoderState
    blocks: Sequence[BlockPosition]
    rows: range
    """Their numbers over all files."""


class _Spool:
    """A compressed file's contents in scratch space, in blocks that can each be read alone.

    A decompressor cannot seek, so one task makes this for all the shards of the file.
    """

    def __init__(self, file: File) -> None:
        def fill(write: Write) -> list[int]:
            sizes = []
            for block in read_blocks(file):
                write([memoryview(pa.compress(block, "zstd", asbytes=True))])
                sizes.append(len(block))
            return sizes

        self._blocks = Pinned(Store(), "scratch data", fill)

    def read_blocks(self, first: int) -> Iterator[bytes]:
        for number, size in list(enumerate(self._blocks.contents))[first:]:
            yield pa.decompress(self._blocks.whole(number), size, "zstd", asbytes=True)


class TextReader(abc.ABC, Generic[P, S]):
    """Gives pandas' meaning to what a format parses. `S` is a subclass's summary of a block."""

    _labels: dict[str, Key]
    """The columns to deliver: pandas' label for each name."""

    def __init__(self, format: TextFormat[P], paths: Paths, filesystem: FileSystem | None) -> None:
        self._format, self._files = format, format.find(paths, filesystem)
        self.name = name_of(self._files)
        self._partitions, self._constants = schemas.partition_values(self._files)

    @abc.abstractmethod
    def _summarize(self, batch: pa.RecordBatch) -> S:
        """Return what pandas' rules need to know of a block, beyond its file's profile."""

    @abc.abstractmethod
    def _select(self, summaries: Sequence[S]) -> None:
        """Set the labels, given the summaries of all blocks."""

    @abc.abstractmethod
    def _is_date(self, name: str) -> bool:
        """Return whether the caller wants the dates in this column to be parsed."""

    def _keys(self) -> dict[str, Sequence[Key]]:
        """Return, for every column of the files, the keys that may name it in an argument."""
        return {name: [label] for name, label in self._labels.items()}

    def _default_type(self, name: str) -> np.dtype | None:
        """Return the type for a column that `dtype` leaves open. Dates stay text, as in pandas."""
        found = [each.columns[name] for each in self._profiles if name in each.columns]
        dates, numbers = (sum(each.most_matches(k) for each in found) for k in (DATES, NUMBERS))
        return TEXT if dates > numbers and not self._is_date(name) else None

    def _convert(self, name: str, cells: pa.Array, file: str) -> pa.Array:
        return self._columns.convert(name, cells, file)

    def _finish(self, name: str, array: pa.Array) -> pa.Array:
        """Return a shard's whole column as it is to be delivered."""
        return array

    def plan(
        self, dtype: Mapping[Hashable, Dtype], nrows: int | None, size: int, index: list[Key]
    ) -> ShardPlan:
        """Run the first pass, and return tasks for shards of about `size` bytes."""
        client, unplanned = active_client(), constant(self)
        scans = compute(
            [task(TextReader._scan, unplanned, file=f) for f in self._files], client, "Parsing text"
        )
        reader = copy.copy(self)
        reader._infer(scans, dtype)
        spans, shared = list(_spans(scans, nrows, size)), constant(reader)
        split = {span.file for span in spans if span.start.block and scans[span.file].is_compressed}
        spools = {file: [task(_Spool, file=self._files[file])] for file in split}
        parts = [task(TextReader._read, shared, *spools.get(s.file, ()), span=s) for s in spans]
        labels, categories = reader._open_categories(), {}
        if labels:
            found = compute([task(_categories, part, labels=labels) for part in parts], client)
            for label, (first, *rest) in zip(labels, zip(*found, strict=True), strict=True):
                categories[label] = first.append(rest).unique().sort_values()
        if labels or index:
            keys = reader._index_labels(index)
            parts = [task(_arranged, part, categories=categories, index=keys) for part in parts]
        names = [
            f"shard {number} ({self._files[span.file].name}"
            + (f" from line {span.blocks[0].line:,})" if span.blocks else ")")
            for number, span in enumerate(spans)
        ]
        return ShardPlan(parts, names, [len(span.rows) for span in spans])

    def _scan(self, file: File) -> FileScan[P, S]:
        states: list[DecoderState] = []

        def read() -> Iterator[bytes]:
            states.clear()
            start = DecoderState(self._format.encoding.of(file.name))
            for state, text in decode(file, read_blocks(file), start):
                states.append(state)
                yield text

        with self._format.parsing(file, self._files):
            profile, kept = self._format.parse(
                read, file.name, lambda block: (block.position, self._summarize(block.batch))
            )
        blocks, summaries = [each[0] for each in kept], [each[1] for each in kept]
        return FileScan(profile, blocks, summaries, states, len(kept) > 1 and is_compressed(file))

    def _infer(self, scans: Sequence[FileScan[P, S]], dtype: Mapping[Hashable, Dtype]) -> None:
        self._profiles = [scan.profile for scan in scans]
        self._rows = [sum(block.rows for block in scan.blocks) for scan in scans]
        self._select([summary for scan in scans for summary in scan.summaries])
        given = self._given_dtypes(dtype)
        parse_as = {
            name: self._default_type(name) if each is None else dtypes.to_parse_as(each)
            for name, each in given.items()
        }
        self._asked = {name: each for name, each in parse_as.items() if each is not None}
        self._columns = self._format.infer(self._profiles, self._asked)
        schema = self._columns.schema(self.name, self._partitions)
        known = set(schema.names)
        self._labels = {name: label for name, label in self._labels.items() if name in known}
        self._schema = schemas.select(schema, list(self._labels))
        for error in filter(None, map(self._columns.problems.get, self._labels)):
            raise error
        messages = (each for name in self._labels for each in self._columns.warnings.get(name, ()))
        for message in dict.fromkeys(messages):
            warn(message)
        self._dtypes = {
            field.name: self._usual_dtype(field) if given[field.name] is None else given[field.name]
            for field in self._schema
        }

    def _given_dtypes(self, dtype: Mapping[Hashable, Dtype]) -> dict[str, Dtype | None]:
        """Return the caller's type, or None, for each column to deliver."""
        keys = {name: [*each, name] for name, each in self._keys().items()}
        for key in dtype.keys() - {None, *(key for each in keys.values() for key in each)}:
            raise InputError(f"dtype names {key!r}, which {self.name} lacks.", suggest(key, keys))
        return {
            name: next((dtype[key] for key in [*keys[name], None] if key in dtype), None)
            for name in self._labels
        }

    def _usual_dtype(self, field: pa.Field) -> Dtype | None:
        """Return the dtype that pandas would give the whole column."""
        if not any(self._rows):
            return np.dtype(object)
        has_nulls = any(
            rows > (file.columns[field.name].count if field.name in file.columns else 0)
            for file, constants, rows in zip(
                self._profiles, self._constants, self._rows, strict=True
            )
            if field.name not in constants
        )
        kind = self._finish(field.name, pa.array([], field.type)).type
        return dtypes.for_whole_column(kind, has_nulls)

    def _batches(
        self, span: _Span, spool: _Spool | None
    ) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Yield the span's rows in the schema's types, with their lines, and perhaps some more."""
        file, left = self._files[span.file], len(span.rows)
        profile = self._profiles[span.file]
        first, offset = span.start.block, span.blocks[0].offset
        blocks = spool.read_blocks(first) if spool else read_blocks(file, first)
        decoded = decode(file, blocks, span.start)
        text = filter(None, (each[max(offset - state.offset, 0) :] for state, each in decoded))
        for batch, lines in self._format.reparse(text, profile, span.blocks, self._columns):
            names = [name for name in batch.schema.names if name in self._labels]
            values = {name: self._convert(name, batch[name], file.name) for name in names}
            batch = pa.record_batch(values) if values else schemas.only_rows(len(lines))
            yield schemas.conform(batch, self._schema, file.name, self._constants[span.file]), lines
            if (left := left - len(lines)) <= 0:
                return
        raise file.changed()

    def _read(self, spool: _Spool | None = None, *, span: _Span) -> pd.DataFrame:
        found = list(self._batches(span, spool)) if span.rows else []
        table = pa.Table.from_batches([each[0] for each in found], self._schema)[: len(span.rows)]

        def where(row: int) -> str:
            lines = np.concatenate([each[1] for each in found])
            return f"line {lines[row]:,} of {self._files[span.file].name}"

        columns = {
            label: dtypes.series(
                self._finish(name, table[name].combine_chunks()), self._dtypes[name], label, where
            )
            for name, label in self._labels.items()
        }
        return pd.DataFrame(columns).set_axis(pd.RangeIndex.from_range(span.rows))

    def _open_categories(self) -> list[Key]:
        return [
            self._labels[name]
            for name, dtype in self._dtypes.items()
            if isinstance(dtype, pd.CategoricalDtype) and dtype.categories is None
        ]

    def _index_labels(self, keys: Sequence[Key]) -> list[Key]:
        labels = list(self._labels.values())
        for key in keys:
            if not (-len(labels) <= key < len(labels) if isinstance(key, int) else key in labels):
                raise InputError(f"index_col cannot be {key!r}.", suggest(key, labels))
        return [labels[key] if isinstance(key, int) else key for key in keys]


def _spans(scans: Sequence[FileScan], nrows: int | None, size: int) -> Iterator[_Span]:
    row = 0
    for number, scan in enumerate(scans):
        for blocks in grouped(scan.blocks, [block.size for block in scan.blocks], size):
            end = row + sum(block.rows for block in blocks)
            end = end if nrows is None else min(end, nrows)
            if end > row:
                at = bisect.bisect_right(scan.states, blocks[0].offset, key=lambda s: s.offset)
                yield _Span(number, scan.states[at - 1], blocks, range(row, end))
            row = end
    if not row:
        yield _Span(0, DecoderState(None), [], range(0))


def _categories(frame: pd.DataFrame, labels: Sequence[Key]) -> list[pd.Index]:
    return [frame[label].cat.categories for label in labels]


def _arranged(
    frame: pd.DataFrame, categories: Mapping[Key, pd.Index], index: list[Key]
) -> pd.DataFrame:
    """Give a shard the categories of all shards, and its index."""
    frame = frame.copy(deep=False)
    for label, values in categories.items():
        frame[label] = frame[label].cat.set_categories(values)
    if index:
        names = [None if re.fullmatch(r"Unnamed: \d+", str(label)) else label for label in index]
        frame = frame.set_index(index).rename_axis(names)
    return frame
