"""Shards of text files.

Each file is parsed once, into the store, as for `csv_input_fn`. The driver then infers the types
from all the files' profiles, so that all shards have the same dtypes. Each shard's task turns some
stored blocks into a DataFrame. A *block* here is a `StoredBlock`: a stretch of one file's rows that
was parsed together. No shard spans two files.

`TextReader.plan` drives all this. Its subclasses hold the rules of each format.
"""

from __future__ import annotations

import abc
import copy
import functools
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from inputfns.errors import InputError, suggest
from inputfns.shards import dtypes
from inputfns.shards.dtypes import Dtype
from inputfns.shards.parsed_files import ParsedText, parse_files
from inputfns.shards.persisting import ShardPlan, constant
from inputfns.shards.repartitioning import grouped
from inputfns.shards.scheduling import active_client, compute, task
from inputfns.sources import schemas
from inputfns.sources.arrays import TEXT
from inputfns.sources.text.cells import DATES, NUMBERS, FileProfile
from inputfns.sources.text.format import TextFormat
from inputfns.sources.text.parsed import ParsedFile, StoredBlock, parse_file
from inputfns.storage.file import File, name_of
from inputfns.storage.file_sets import refuse_if_empty
from inputfns.storage.file_systems import FileSystem
from inputfns.storage.listing import Paths
from inputfns.store.pinned import Pinned
from inputfns.store.store import Store
from inputfns.support.user_warnings import warn

P = TypeVar("P", bound=FileProfile)
S = TypeVar("S")
Key: TypeAlias = str | int
"""A column's label or position."""


class _Span(NamedTuple):
    """The blocks of one shard. `file` is the number of their file among the reader's files."""

    file: int
    blocks: Sequence[StoredBlock]
    rows: range
    """The rows' numbers, counted over all files. `nrows` may end them before the blocks end."""


class TextReader(abc.ABC, Generic[P, S]):
    """Gives pandas' meaning to what a format parses.

    `P` is the format's *profile* of a file: what parsing found out about its columns. `S` is a
    subclass's summary of a block. The parser knows a column by its *name*, which is text, and
    pandas by its *label*, which may be a number. `_infer` sets the attributes that describe the
    columns.
    """

    _labels: dict[str, Key]
    """The columns to deliver: pandas' label for each name."""

    def __init__(self, format: TextFormat[P], paths: Paths, filesystem: FileSystem | None) -> None:
        self._format, self._files = format, format.find(paths, filesystem)
        for file in self._files:
            refuse_if_empty(file, self._files)
        self.name = name_of(self._files)
        # The schema of the columns that `key=value` folders stand for, and each file's values of
        # them.
        self._partitions, self._constants = schemas.partition_values(self._files)

    @abc.abstractmethod
    def _summarize(self, batch: pa.RecordBatch) -> S:
        """Return what pandas' rules need to know of a block, beyond its file's profile."""

    @abc.abstractmethod
    def _select(self, summaries: Sequence[S]) -> None:
        """Choose the columns to deliver and set `_labels`, given the summaries of all blocks."""

    @abc.abstractmethod
    def _is_date(self, name: str) -> bool:
        """Return whether the caller wants the dates in this column to be parsed."""

    def _keys(self) -> dict[str, Sequence[Key]]:
        """Return, for every column of the files, the keys that may name it in an argument."""
        return {name: [label] for name, label in self._labels.items()}

    def _default_type(self, name: str) -> np.dtype | None:
        """Return the type to parse a column as if `dtype` gives none, or None to infer it.

        Dates stay text unless the caller asks for them, as in pandas.
        """
        column_profiles = [each.columns[name] for each in self._profiles if name in each.columns]
        # A column is taken for dates if more of its cells read as dates than as numbers.
        dates, numbers = (
            sum(each.most_matches(k) for each in column_profiles) for k in (DATES, NUMBERS)
        )
        return TEXT if dates > numbers and not self._is_date(name) else None

    def _convert(self, name: str, cells: pa.Array, file: str) -> pa.Array:
        return self._columns.convert(name, cells, file)

    def _finish(self, name: str, array: pa.Array) -> pa.Array:
        """Return a shard's whole column as it is to be delivered."""
        return array

    def plan(
        self, dtype: Mapping[Hashable, Dtype], nrows: int | None, size: int, index: list[Key]
    ) -> ShardPlan:
        """Parse the files, and return tasks for shards of about `size` bytes of text.

        `index` has the columns of `index_col`. If `dtype` asks for categories without listing them,
        the shards are run once here, so that all can be given the same ones.
        """
        # `reader` is the copy that learns the columns and their types, and goes to the tasks.
        client, reader = active_client(), copy.copy(self)
        parse = functools.partial(self._parse, Store())
        files = parse_files(parse, self._files, client)
        contents = [file.contents for file in files]
        reader._infer(contents, dtype)
        spans, shared = list(_spans(contents, nrows, size)), constant(reader)
        stored = list(map(constant, files))
        parts = [task(TextReader._read, shared, stored[span.file], span=span) for span in spans]
        labels, categories = reader._open_categories(), {}
        if labels:
            shard_categories = compute(
                [task(_categories, part, labels=labels) for part in parts], client
            )
            for label, (first, *rest) in zip(
                labels, zip(*shard_categories, strict=True), strict=True
            ):
                categories[label] = first.append(rest).unique().sort_values()
        if labels or index:
            keys = reader._index_labels(index)
            parts = [task(_arranged, part, categories=categories, index=keys) for part in parts]
        names = [
            f"shard {number} ({self._files[span.file].name}"
            + (f" from line {span.blocks[0].first_line:,})" if span.blocks else ")")
            for number, span in enumerate(spans)
        ]
        return ShardPlan(parts, names, [len(span.rows) for span in spans])

    def _parse(self, store: Store, file: File) -> Pinned[ParsedFile]:
        with self._format.parsing(file, self._files):
            return parse_file(self._format, file, store, summarize=self._summarize)

    def _infer(self, files: Sequence[ParsedFile], dtype: Mapping[Hashable, Dtype]) -> None:
        """Settle the columns and their types from all files' profiles. This runs on the driver.

        Afterwards, `_profiles` and `_rows` have each file's profile and row count, and `_columns`
        converts cells to values. `_asked` has the types that the parser was told to use, `_schema`
        the Arrow types of the columns to deliver, and `_dtypes` their pandas dtypes. A dtype of
        None leaves the choice to Arrow.
        """
        self._profiles: list[P] = [file.profile for file in files]
        for error in self._format.strays(self._profiles):
            raise error
        self._rows = [sum(block.rows for block in file.blocks) for file in files]
        self._select([block.summary for file in files for block in file.blocks])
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
        """Return the caller's type, or None, for each column to deliver.

        `dtype` may name a column by any of its keys, and its key None stands for all other columns.
        A key that names no column is an error.
        """
        keys = {name: [*each, name] for name, each in self._keys().items()}
        for key in dtype.keys() - {None, *(key for each in keys.values() for key in each)}:
            raise InputError(f"dtype names {key!r}, which {self.name} lacks.", suggest(key, keys))
        return {
            name: next((dtype[key] for key in [*keys[name], None] if key in dtype), None)
            for name in self._labels
        }

    def _usual_dtype(self, field: pa.Field) -> Dtype | None:
        """Return the dtype that pandas would give the whole column, or None if Arrow's will do."""
        if not any(self._rows):
            return np.dtype(object)
        # A file that lacks the column has only nulls in it, unless its folder gives the value.
        has_nulls = any(
            rows > (file.columns[field.name].count if field.name in file.columns else 0)
            for file, constants, rows in zip(
                self._profiles, self._constants, self._rows, strict=True
            )
            if field.name not in constants
        )
        kind = self._finish(field.name, pa.array([], field.type)).type
        return dtypes.for_whole_column(kind, has_nulls)

    def _batch(self, parsed: ParsedText, number: int, block: StoredBlock) -> pa.RecordBatch:
        """Return a block of the file of this number, in the schema's types."""
        file = self._files[number].name
        cells = self._format.load(parsed, block.segments, list(self._labels), self._columns)
        values = {name: self._convert(name, each, file) for name, each in cells.items()}
        batch = pa.record_batch(values) if values else schemas.only_rows(block.rows)
        return schemas.conform(batch, self._schema, file, self._constants[number])

    def _read(self, parsed: ParsedText, span: _Span) -> pd.DataFrame:
        """Return one shard, indexed by its rows' numbers over all files. This runs in a task."""
        batches = [self._batch(parsed, span.file, block) for block in span.blocks]
        table = pa.Table.from_batches(batches, self._schema)[: len(span.rows)]

        def where(row: int) -> str:
            lines = np.concatenate([block.lines(parsed) for block in span.blocks])
            return f"line {lines[row]:,} of {self._files[span.file].name}"

        columns = {
            label: dtypes.series(
                self._finish(name, table[name].combine_chunks()), self._dtypes[name], label, where
            )
            for name, label in self._labels.items()
        }
        return pd.DataFrame(columns).set_axis(pd.RangeIndex.from_range(span.rows))

    def _open_categories(self) -> list[Key]:
        """Return the labels of the categorical columns whose categories `dtype` does not list."""
        return [
            self._labels[name]
            for name, dtype in self._dtypes.items()
            if isinstance(dtype, pd.CategoricalDtype) and dtype.categories is None
        ]

    def _index_labels(self, keys: Sequence[Key]) -> list[Key]:
        """Return the labels of `index_col`. A number is a position among the delivered columns."""
        labels = list(self._labels.values())
        for key in keys:
            if not (-len(labels) <= key < len(labels) if isinstance(key, int) else key in labels):
                raise InputError(f"index_col cannot be {key!r}.", suggest(key, labels))
        return [labels[key] if isinstance(key, int) else key for key in keys]


def _spans(files: Sequence[ParsedFile], nrows: int | None, size: int) -> Iterator[_Span]:
    """Yield each shard's blocks: neighbours in one file that have about `size` bytes together.

    Shards beyond `nrows` are left out. If there is no row at all, one empty shard is yielded, which
    still shows the columns.
    """
    row = 0
    for number, file in enumerate(files):
        for blocks in grouped(file.blocks, [block.size for block in file.blocks], size):
            end = row + sum(block.rows for block in blocks)
            end = end if nrows is None else min(end, nrows)
            if end > row:
                yield _Span(number, blocks, range(row, end))
            row = end
    if not row:
        yield _Span(0, [], range(0))


class InputTypesReader(TextReader[Any, None]):
    """Gives each column the name and type that an input_fn would, with no rule of pandas'."""

    def _summarize(self, batch: pa.RecordBatch) -> None:
        return None

    def _select(self, summaries: Sequence[None]) -> None:
        stored = [name for file in self._profiles for name in file.columns]
        self._labels = {name: name for name in [*stored, *self._partitions.names]}

    def _is_date(self, name: str) -> bool:
        return True

    def _usual_dtype(self, field: pa.Field) -> Dtype | None:
        """Return a dtype that keeps the column's type and its nulls, or None if Arrow's does.

        Whole numbers and booleans get pandas' nullable dtypes. Floats stay in Arrow's form, in
        which NaN and null are distinct, and so do nested values.
        """
        nullable = {pa.int64(): "Int64", pa.uint64(): "UInt64", pa.bool_(): "boolean"}
        if field.type in nullable:
            return pd.api.types.pandas_dtype(nullable[field.type])
        is_arrows = pa.types.is_nested(field.type) or pa.types.is_floating(field.type)
        return pd.ArrowDtype(field.type) if is_arrows else None


def _categories(frame: pd.DataFrame, labels: Sequence[Key]) -> list[pd.Index]:
    return [frame[label].cat.categories for label in labels]


def _arranged(
    frame: pd.DataFrame, categories: Mapping[Key, pd.Index], index: list[Key]
) -> pd.DataFrame:
    """Give a shard the categories of all shards, and make the columns in `index` its index.

    A column with a label such as "Unnamed: 0" becomes a level without a name, as in pandas.
    """
    frame = frame.copy(deep=False)
    for label, values in categories.items():
        frame[label] = frame[label].cat.set_categories(values)
    if index:
        names = [None if re.fullmatch(r"Unnamed: \d+", str(label)) else label for label in index]
        frame = frame.set_index(index).rename_axis(names)
    return frame
