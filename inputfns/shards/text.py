"""Shards of text files, in two passes that both run where the tasks do.

The first pass reads each file whole, as its source would, but keeps only what the cells showed and
where the blocks lie. The driver settles the types from that. Each shard then parses its own blocks.
"""

from __future__ import annotations

import abc
import bisect
import contextlib
import copy
import dataclasses
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from inputfns.errors import InputError, suggest
from inputfns.shards import dtypes
from inputfns.shards.persisting import ShardPlan, constant
from inputfns.shards.repartitioning import grouped
from inputfns.shards.scheduling import active_client, compute, task
from inputfns.sources import schemas
from inputfns.sources.arrays import TEXT
from inputfns.sources.text.cells import DATES, NUMBERS
from inputfns.sources.text.decoding import Bookmark
from inputfns.sources.text.format import TextFormat
from inputfns.sources.text.type_inference import Findings
from inputfns.storage.file import File, name_of
from inputfns.storage.listing import Paths


class Block(NamedTuple):
    """Some whole rows of a file."""

    offset: int
    """A byte of the decoded text from which they can be found."""
    size: int
    line: int
    rows: int
    hint: Any
    """Whatever else the format needs to find them."""


@dataclasses.dataclass
class Survey:
    """What the first pass keeps of one file."""

    findings: Any = None
    """The format's, once the file is parsed."""
    bookmarks: list[Bookmark] = dataclasses.field(default_factory=list)
    blocks: list[Block] = dataclasses.field(default_factory=list)
    filled: Counter[str] = dataclasses.field(default_factory=Counter)
    """How many values of each column are not missing."""


S = TypeVar("S", bound=Survey)


@dataclasses.dataclass(frozen=True)
class Span:
    """The blocks of one shard."""

    file: int
    bookmark: Bookmark
    blocks: Sequence[Block]
    rows: range
    """Their numbers over all files."""


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The arguments that mean the same for every format."""

    dtype: Mapping[Any, Any]
    nrows: int | None
    shard_bytes: int
    index: Sequence[Any] = ()


class TextReader(abc.ABC, Generic[S]):
    """Call `survey` for each file, then `settle`, then `frame` for each shard."""

    _labels: dict[str, Any]
    """The columns to deliver: pandas' label for each name."""

    def __init__(self, format: TextFormat, paths: Paths, filesystem: Any) -> None:
        self._format, self.files = format, format.find(paths, filesystem)
        self._name = name_of(self.files)
        self._partitions, self._constants = schemas.partition_values(self.files)

    @abc.abstractmethod
    def survey(self, file: File) -> S:
        """Parse a whole file, and keep none of its rows."""

    @abc.abstractmethod
    def _merge(self, surveys: Sequence[S]) -> None:
        """Take over what is needed from each file's survey, and set the labels."""

    @abc.abstractmethod
    def _is_date(self, name: str) -> bool:
        """Tell whether the caller wants dates in this column to be parsed."""

    @abc.abstractmethod
    def _span(self, span: Span) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Yield at least the span's rows, converted, and the line of each."""

    def _keys(self) -> dict[str, list[Any]]:
        """Return, for every column of the files, the keys that may name it in `dtype`."""
        return {name: [label] for name, label in self._labels.items()}

    def _presumed(self, name: str, files: Sequence[Findings]) -> np.dtype | None:
        """Return the type for a column that `dtype` leaves open. Dates stay text, as in pandas."""
        found = [each.columns[name] for each in files if name in each.columns]
        dates, numbers = (
            sum(max(each.fits[reading] for reading in family) for each in found)
            for family in (DATES, NUMBERS)
        )
        return TEXT if dates > numbers and not self._is_date(name) else None

    def _finished(self, name: str, array: pa.Array) -> pa.Array:
        return array

    def settle(self, surveys: Sequence[S], asked: Mapping[Any, Any]) -> None:
        self._merge(surveys)
        given, findings = self._given_dtypes(asked), [each.findings for each in surveys]
        parsed = {
            name: self._presumed(name, findings) if dtype is None else dtypes.to_parse_as(dtype)
            for name, dtype in given.items()
        }
        self._asked = {name: dtype for name, dtype in parsed.items() if dtype is not None}
        self._columns = self._format.settle(findings, self._asked)
        schema = self._columns.schema(self._name, self._partitions)
        known = set(schema.names)
        self._labels = {name: label for name, label in self._labels.items() if name in known}
        self._schema = schemas.select(schema, list(self._labels))
        for name in self._labels:
            if name in self._columns.problems:
                raise InputError(self._columns.problems[name])
        for doubt in dict.fromkeys(filter(None, map(self._columns.doubts.get, self._labels))):
            warnings.warn(_in_pandas_terms(doubt), stacklevel=1)
        rows = [sum(block.rows for block in each.blocks) for each in surveys]
        self._dtypes: dict[str, Any] = {}
        for field in self._schema:
            name = field.name
            filled = sum(
                count if name in constants else survey.filled[name]
                for survey, constants, count in zip(surveys, self._constants, rows, strict=True)
            )
            kind = self._finished(name, pa.array([], field.type)).type
            usual = (
                dtypes.for_whole_column(kind, filled < sum(rows)) if any(rows) else np.dtype(object)
            )
            self._dtypes[name] = usual if given[name] is None else given[name]

    def _given_dtypes(self, asked: Mapping[Any, Any]) -> dict[str, Any]:
        """Return the caller's type, or None, for each column to deliver."""
        keys = self._keys()
        known = [key for each in keys.values() for key in each]
        for key in asked.keys() - {None, *known}:
            raise InputError(f"dtype names {key!r}, which {self._name} lacks.", suggest(key, keys))
        return {
            name: next((asked[key] for key in [*keys[name], None] if key in asked), None)
            for name in self._labels
        }

    def frame(self, span: Span) -> pd.DataFrame:
        file, wanted = self.files[span.file].name, self._schema
        batches, lines = [], [np.empty(0, np.int64)]
        for batch, numbers in self._span(span) if span.rows else ():
            if not batch.num_columns:
                batch = schemas.only_rows(len(numbers))
            batches.append(schemas.conform(batch, wanted, file, self._constants[span.file]))
            lines.append(numbers)
            if sum(map(len, lines)) >= len(span.rows):
                break
        table = pa.Table.from_batches(batches, wanted)[: len(span.rows)]
        line = np.concatenate(lines)
        if len(table) != len(span.rows):
            raise self.files[span.file].changed()
        columns = {
            label: dtypes.series(
                self._finished(name, table[name].combine_chunks()),
                self._dtypes[name],
                label,
                lambda row: f"line {line[row]:,} of {file}",
            )
            for name, label in self._labels.items()
        }
        return pd.DataFrame(columns).set_axis(pd.RangeIndex.from_range(span.rows))

    def open_categories(self) -> list[Any]:
        return [
            self._labels[name]
            for name, dtype in self._dtypes.items()
            if isinstance(dtype, pd.CategoricalDtype) and dtype.categories is None
        ]

    def index_labels(self, keys: Sequence[Any]) -> list[Any]:
        labels = list(self._labels.values())
        for key in keys:
            if not (-len(labels) <= key < len(labels) if isinstance(key, int) else key in labels):
                raise InputError(f"index_col cannot be {key!r}.", suggest(key, labels))
        return [labels[key] if isinstance(key, int) else key for key in keys]


def _in_pandas_terms(message: str) -> str:
    text = message.replace("dtypes=", "dtype=").replace("columns=[", "usecols=[")
    text = re.sub(r"\b(csv|json|parquet)_input_fn", r"read_\1", text)
    return text.replace("this input_fn was", "the shards were").replace("input_fn", "shards")


@contextlib.contextmanager
def _reworded() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (_in_pandas_terms(str(error)),)
        raise


def _survey(reader: TextReader, file: File) -> Survey:
    with _reworded():
        return reader.survey(file)


def _read(reader: TextReader, span: Span) -> pd.DataFrame:
    with _reworded():
        return reader.frame(span)


def _spans(surveys: Sequence[Survey], wishes: ReadOptions) -> Iterator[Span]:
    row, last = 0, float("inf") if wishes.nrows is None else wishes.nrows
    for number, survey in enumerate(surveys):
        offsets = [bookmark.offset for bookmark in survey.bookmarks]
        for blocks in grouped(survey.blocks, [b.size for b in survey.blocks], wishes.shard_bytes):
            end = int(min(row + sum(block.rows for block in blocks), last))
            if end > row:
                bookmark = survey.bookmarks[bisect.bisect_right(offsets, blocks[0].offset) - 1]
                yield Span(number, bookmark, blocks, range(row, end))
            row = end
    if not row:
        yield Span(0, surveys[0].bookmarks[0], [], range(0))


def _categories(frame: pd.DataFrame, labels: Sequence[Any]) -> list[pd.Index]:
    return [frame[label].cat.categories for label in labels]


def _arranged(frame: pd.DataFrame, categories: Mapping[Any, pd.Index], index: list[Any]) -> Any:
    frame = frame.copy(deep=False)
    for label, values in categories.items():
        frame[label] = frame[label].cat.set_categories(values)
    if index:
        frame = frame.set_index(index)
        unnamed = [re.fullmatch(r"Unnamed: \d+", str(label)) for label in index]
        frame.index.names = [
            None if no else label for label, no in zip(index, unnamed, strict=True)
        ]
    return frame


def text_layout(blank: TextReader, wishes: ReadOptions) -> ShardPlan:
    client, files, recipe = active_client(), blank.files, constant(blank)
    surveys = compute([task(_survey, recipe, file=file) for file in files], client)
    reader = copy.copy(blank)
    with _reworded():
        reader.settle(surveys, wishes.dtype)
    spans, shared = list(_spans(surveys, wishes)), constant(reader)
    parts = [task(_read, shared, span=span) for span in spans]
    index, labels, categories = reader.index_labels(wishes.index), reader.open_categories(), {}
    if labels:
        found = compute([task(_categories, part, labels=labels) for part in parts], client)
        for label, (first, *rest) in zip(labels, zip(*found, strict=True), strict=True):
            categories[label] = first.append(rest).unique().sort_values()
    if labels or index:
        parts = [task(_arranged, part, categories=categories, index=index) for part in parts]
    names = [
        f"shard {number} ({files[span.file].name}"
        + (f" from line {span.blocks[0].line:,})" if span.blocks else ")")
        for number, span in enumerate(spans)
    ]
    return ShardPlan(parts, names, [len(span.rows) for span in spans])
