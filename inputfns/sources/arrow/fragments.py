"""A `pyarrow.dataset.Dataset`, with its own schema, partitions and choice of files and rows.

A *fragment* is Arrow's name for one file of a data set, or for some row groups of one. A data set
of Parquet, IPC or ORC files is read in place. One with a filter, a scanner and any other kind
cannot be counted without reading, so they are scanned once into the store.

Arrow's data sets read Spark's INT96 times as nanoseconds, which overflow unnoticed after the year
2262. So those are read as microseconds where that can be arranged, and are checked where it cannot.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from inputfns.sources import schemas
from inputfns.sources.arrow.batches import stream_source
from inputfns.sources.arrow.files import ArrowFilesSource
from inputfns.sources.base import (
    BaseSource,
    Chunks,
    ReadOptions,
    content_digests,
    file_key,
    with_locations,
    without_damaged_pieces,
)
from inputfns.sources.parquet import footers
from inputfns.sources.parquet.logical_types import (
    asked_in_nanoseconds,
    beyond_nanoseconds,
    exceeds_nanoseconds,
)
from inputfns.sources.skipping import SkipList
from inputfns.storage.file import File, name_of, short_digest
from inputfns.storage.listing import find_files
from inputfns.storage.retries import with_retries
from inputfns.store.entries import EntryKey
from inputfns.store.store import Store

if TYPE_CHECKING:
    import pyarrow.dataset as ds


def dataset_source(
    dataset: ds.Dataset | ds.Scanner, store: Store, skip_errors: int | None
) -> BaseSource:
    """Return a source that reads the files in place if it can, or else a copy of the rows."""
    import pyarrow.dataset as ds

    try:
        is_files = isinstance(dataset, ds.FileSystemDataset) and dataset.filesystem is not None
        fragments = list(dataset.get_fragments()) if is_files else []
    except ValueError:  # It has a filter.
        fragments = []
    if fragments and isinstance(
        dataset.format, (ds.ParquetFileFormat, ds.IpcFileFormat, ds.OrcFileFormat)
    ):
        paths = list(dict.fromkeys(fragment.path for fragment in fragments))
        by_path = dict(zip(paths, find_files(paths, dataset.filesystem), strict=True))
        files = [by_path[fragment.path] for fragment in fragments]
        if isinstance(dataset.format, ds.ParquetFileFormat):
            return _RowGroupsSource(files, fragments, dataset.schema, store, skip_errors)
        constants = [ds.get_partition_keys(each.partition_expression) for each in fragments]
        return ArrowFilesSource(files, store, dataset.schema, constants, skip_errors)
    scanner = dataset if isinstance(dataset, ds.Scanner) else dataset.scanner(fragment_readahead=1)
    reader = pa.RecordBatchReader.from_batches(scanner.projected_schema, _scanned(scanner))
    return stream_source(reader, "the Arrow data set")


def _scanned(scanner: ds.Scanner) -> Iterator[pa.RecordBatch]:
    """Yield a scanner's batches, and raise if an INT96 time in them has overflowed.

    A scanner's options cannot be changed, so it cannot be made to read microseconds instead.
    """
    checked = set()  # the paths of the Parquet files that have been checked
    for batch, fragment in scanner.scan_batches():
        if hasattr(fragment, "row_groups") and fragment.path not in checked:
            checked.add(fragment.path)
            if columns := _int96_columns(fragment) & set(batch.schema.names):
                remedy = (
                    "Give the data set format=pyarrow.dataset.ParquetFileFormat("
                    "coerce_int96_timestamp_unit='us'), or pass it whole and use filters=."
                )
                _require_nanoseconds_fit(fragment, columns, fragment.path, remedy)
        yield batch


def _names_in(file: File, fragment: ds.ParquetFileFragment) -> tuple[str, list[str]]:
    """Return a file's name and the columns that it has, those of its folders included."""
    import pyarrow.dataset as ds

    folders = ds.get_partition_keys(fragment.partition_expression)
    return file.name, [*fragment.physical_schema.names, *folders, *file.partitions()]


def _int96_columns(fragment: ds.ParquetFileFragment) -> set[str]:
    """Return the columns of Spark's times that this fragment would read as nanoseconds."""
    if fragment.format.read_options.coerce_int96_timestamp_unit != "ns":
        return set()
    paths = [each.path for each in fragment.metadata.schema if each.physical_type == "INT96"]
    names = fragment.physical_schema.names if paths else []
    return {name for name in names if any(f"{path}.".startswith(f"{name}.") for path in paths)}


def _in_microseconds(fragment: ds.ParquetFileFragment) -> ds.ParquetFileFragment:
    """Return a fragment that reads INT96 as microseconds, which reach past the year 2262."""
    import pyarrow.dataset as ds

    given_format = fragment.format
    options = given_format.read_options
    options.coerce_int96_timestamp_unit = "us"
    format = ds.ParquetFileFormat(options, given_format.default_fragment_scan_options)
    groups = [group.id for group in fragment.row_groups]
    return format.make_fragment(
        fragment.path, fragment.filesystem, fragment.partition_expression, row_groups=groups
    )


def _require_nanoseconds_fit(
    fragment: ds.ParquetFileFragment, columns: Iterable[str], path: str, remedy: str
) -> None:
    """Read these INT96 columns as microseconds, and raise if nanoseconds cannot hold a value."""
    for column in sorted(columns):
        for batch in _in_microseconds(fragment).to_batches(columns=[column]):
            if exceeds_nanoseconds(batch.column(0)):
                raise beyond_nanoseconds(column, path, remedy)


class _RowGroupsSource(BaseSource):
    """The row groups of a Parquet data set. Each is a piece, and is read whole.

    They are read through Arrow's fragments and not by `ParquetSource`, since a fragment may have
    options and a schema that its file has not.
    """

    def __init__(
        self,
        files: Sequence[File],
        fragments: Sequence[ds.Fragment],
        schema: pa.Schema,
        store: Store,
        skip_errors: int | None,
    ) -> None:
        self.store, skips = store, SkipList(skip_errors)
        if skip_errors:
            sound = dict(skips.readable(lambda file: footers.read_footer(file, store)[1], files))
            fragments = list(itertools.compress(fragments, map(sound.__contains__, files)))
            files = [file for file in files if file in sound]
        self.name, self._files, self.skipped = name_of(files), files, skips.entries
        # For each piece: its file, a fragment of just that row group, and its first row in the
        # file.
        self._groups: list[tuple[File, ds.ParquetFileFragment, int]] = []
        self.piece_rows: list[int] = []
        self._int96: set[str] = set()  # the INT96 columns that Arrow would read as nanoseconds
        self._in_nanoseconds: set[str] = set()  # those of them that `dtypes` wants in that unit
        for file, fragment in zip(files, fragments, strict=True):
            with_retries(file.name, fragment.ensure_complete_metadata, "the footer")
            self._int96 |= _int96_columns(fragment)
            stored = map(fragment.metadata.row_group, range(fragment.metadata.num_row_groups))
            firsts = [0, *itertools.accumulate(group.num_rows for group in stored)]
            for group in fragment.row_groups:
                alone = fragment.subset(row_group_ids=[group.id])
                self._groups.append((file, alone, firsts[group.id]))
                self.piece_rows.append(group.num_rows)
        self._given_schema = schema
        self.lacking = schemas.lacking_columns(map(_names_in, files, fragments), schema)
        self._set_schema()

    def _set_schema(self) -> None:
        """Set the schema, with INT96 times in microseconds unless nanoseconds are asked for.

        `_given_schema` is the data set's own. `_stored_schema` is what Arrow is asked to read, and
        `schema` is that without views and without pandas' index.
        """
        coarse = self._int96 - self._in_nanoseconds
        fields = [
            field.with_type(schemas.in_unit(field.type, "us")) if field.name in coarse else field
            for field in self._given_schema
        ]
        self._stored_schema = pa.schema(fields, self._given_schema.metadata)
        self.schema = schemas.without_index(schemas.takeable_schema(self._stored_schema))

    def with_options(self, options: ReadOptions) -> BaseSource:
        asked = self._int96 & asked_in_nanoseconds(options.dtypes, self.schema)
        if not asked:
            return self
        other = copy.copy(self)
        other._in_nanoseconds = asked
        other._set_schema()
        return other

    def without_damage(self, limit: int) -> BaseSource:
        def verify(piece: int) -> tuple[str, Callable[[File], None]]:
            listed, fragment, _ = self._groups[piece]
            group = fragment.row_groups[0].id

            def read(file: File) -> None:
                parquet, _, _ = with_retries(
                    file.name, lambda: footers.read_footer(listed, self.store)
                )
                footers.read_whole_group(file, footers.Footer(parquet), group, self.schema.names)

            return f"row group {group}", read

        return without_damaged_pieces(self, limit, verify)

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        import pyarrow.dataset as ds

        file, fragment, first_row = self._groups[piece]

        def read(part: ds.ParquetFileFragment, names: Iterable[str]) -> pa.Table:
            chosen = {name: ds.field(name) for name in names}  # A name may hold a dot.
            return part.to_table(
                self._stored_schema, chosen, batch_size=chunk_rows, use_threads=False
            )

        def table() -> pa.Table:
            """Read the row group. INT96 columns that are wanted in nanoseconds are checked."""
            try:
                if self._int96.isdisjoint(columns):
                    return read(fragment, columns)
                found = read(_in_microseconds(fragment), set(columns) - self._in_nanoseconds)
                by_name = dict(zip(found.column_names, found.columns, strict=True))
                for name in self._in_nanoseconds.intersection(columns):
                    remedy = f"Pass dtypes={{{name!r}: 'us'}}."
                    _require_nanoseconds_fit(fragment, [name], file.name, remedy)
                    by_name[name] = read(fragment, [name]).column(0)
                return pa.table({name: by_name[name] for name in columns})
            finally:
                file.check()  # A change would explain any error.

        batches = [schemas.only_rows(self.piece_rows[piece])]
        if columns:
            # Arrow opens the file itself, but only `open` accepts a worker's own copy of the file.
            # Without it, `check` would take that copy for a change.
            file.open().close()
            batches = with_retries(
                file.name, table, f"row group {fragment.row_groups[0].id}"
            ).to_batches()
        yield from with_locations(map(schemas.takeable_batch, batches), file, first_row, start)

    def file_of(self, piece: int) -> File:
        return self._groups[piece][0]

    def piece_key(self, piece: int) -> EntryKey:
        file, fragment, first_row = self._groups[piece]
        options = str(fragment.partition_expression), repr(fragment.format.read_options)
        return file_key(file).of("data set", first_row, self.piece_rows[piece], *options)

    def fingerprint(self) -> dict[str, str]:
        rows: dict[File, list[tuple[int, int]]] = {file: [] for file in self._files}
        for (file, _, first_row), count in zip(self._groups, self.piece_rows, strict=True):
            rows[file].append((first_row, count))
        digests = content_digests(list(rows), self.store)
        return {
            file.key: short_digest(repr([groups, digest]))
            for (file, groups), digest in zip(rows.items(), digests, strict=True)
        }
