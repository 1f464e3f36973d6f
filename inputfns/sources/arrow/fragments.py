"""A `pyarrow.dataset.Dataset`, with its own schema, partitions and choice of files and rows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from inputfns.sources import schemas
from inputfns.sources.arrow.batches import stream_source
from inputfns.sources.arrow.files import ArrowFilesSource
from inputfns.sources.base import BaseSource, Chunks, content_digests, file_key, with_locations
from inputfns.storage.file import File, name_of, short_digest
from inputfns.storage.listing import find_files
from inputfns.storage.retries import with_retries
from inputfns.store.entries import EntryKey
from inputfns.store.store import Store

if TYPE_CHECKING:
    import pyarrow.dataset as ds


def dataset_source(dataset: ds.Dataset | ds.Scanner, store: Store) -> BaseSource:
    """Files are read in place if their rows can be counted unread. All else is copied."""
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
            return _RowGroupsSource(files, fragments, dataset.schema, store)
        constants = [ds.get_partition_keys(each.partition_expression) for each in fragments]
        return ArrowFilesSource(files, store, dataset.schema, constants)
    scanner = dataset if isinstance(dataset, ds.Scanner) else dataset.scanner(fragment_readahead=1)
    return stream_source(scanner.to_reader(), "the Arrow data set")


class _RowGroupsSource(BaseSource):
    """Arrow reads each, since a fragment may have options and a schema that its file has not."""

    def __init__(
        self,
        files: Sequence[File],
        fragments: Sequence[ds.Fragment],
        schema: pa.Schema,
        store: Store,
    ) -> None:
        self.store = store
        self.name, self._files, self._stored_schema = name_of(files), files, schema
        self.schema = schemas.without_index(schemas.takeable_schema(schema))
        self._groups: list[tuple[File, ds.ParquetFileFragment, int]] = []
        self.piece_rows: list[int] = []
        for file, fragment in zip(files, fragments, strict=True):
            with_retries(file.name, fragment.ensure_complete_metadata)
            stored = map(fragment.metadata.row_group, range(fragment.metadata.num_row_groups))
            firsts = [0, *itertools.accumulate(group.num_rows for group in stored)]
            for group in fragment.row_groups:
                alone = fragment.subset(row_group_ids=[group.id])
                self._groups.append((file, alone, firsts[group.id]))
                self.piece_rows.append(group.num_rows)

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        import pyarrow.dataset as ds

        file, fragment, first_row = self._groups[piece]
        chosen = {name: ds.field(name) for name in columns}  # A name may hold a dot.

        def table() -> pa.Table:
            try:
                return fragment.to_table(
                    self._stored_schema, chosen, batch_size=chunk_rows, use_threads=False
                )
            finally:
                file.check()  # A change would explain any error.

        batches = [schemas.only_rows(self.piece_rows[piece])]
        if columns:
            file.open().close()  # It lets a worker's own copy pass.
            batches = with_retries(file.name, table).to_batches()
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
