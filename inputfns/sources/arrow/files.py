"""Arrow IPC, Feather and ORC files, read where they lie.

A file stores its rows in *units*, which `formats` finds: record batches, or ORC's stripes. Their
sizes are the writer's choice, so `_pieces_of` makes pieces of about `PIECE_BYTES` from them. It
joins small units, and cuts a large one if that is *plain*: uncompressed and local, so that some of
its rows can be read alone. A large unit that is not plain stays one piece.

Every read validates the rows that it returns, and checks that the file has not changed.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from inputfns.sources import schemas
from inputfns.sources.arrow.dictionary_files import DictionaryReaders
from inputfns.sources.arrow.formats import Format, IpcFile, Unit, format_of
from inputfns.sources.arrow.hugging_face import refuse_mixed_files
from inputfns.sources.arrow.sparse_reads import SparseReader
from inputfns.sources.base import (
    BaseSource,
    Chunks,
    SizeEstimate,
    content_digests,
    fetched_once,
    file_key,
    with_locations,
    without_damaged_pieces,
)
from inputfns.sources.skipping import SkipList
from inputfns.sources.slices import PIECE_BYTES, compacted, size_of
from inputfns.storage.file import File, name_of, short_digest
from inputfns.storage.retries import with_retries
from inputfns.store.entries import EntryKey, digest_of_parts
from inputfns.store.store import Store

SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc", ".orc")

_MOST_MEASURED_BYTES = 8 << 20  # about how much `_measured` aims to read at a time


class _Piece(NamedTuple):
    """Several small units, one unit, or some rows of a plain one."""

    file: int
    """The index of its file among the source's files."""
    units: Sequence[Unit]
    first_row: int
    """The number of the piece's first row in its file."""
    rows: range
    """The piece's rows, counted from the start of its first unit."""

    @property
    def place(self) -> str:
        return f"rows {self.first_row:,} to {self.first_row + len(self.rows) - 1:,}"


class ArrowFilesSource(BaseSource):
    """The rows of Arrow IPC, Feather and ORC files.

    `_formats` has each file's `Format`, which the methods call `found`. `_constants` has each
    file's values of the partition columns.
    """

    def __init__(
        self,
        files: Sequence[File],
        store: Store,
        schema: pa.Schema | None = None,
        constants: Sequence[Mapping[str, object]] = (),
        skip_errors: int | None = None,
    ) -> None:
        """Find the units of the files, and make pieces of them.

        A `pyarrow.dataset` gives its own `schema`, and in `constants` the values of each file's
        partition. Without a schema, both are worked out from the files and their folders.
        """
        if schema is None and len(files) > 1:
            refuse_mixed_files(files)
        skips = SkipList(skip_errors)
        formats = dict(skips.readable(lambda file: format_of(file, store), files))
        constants = [each for file, each in zip(files, constants, strict=False) if file in formats]
        files = [file for file in files if file in formats]
        self.files, self.name, self.store = files, name_of(files), store
        self._formats, self.skipped = [formats[file] for file in files], skips.entries
        for file, found in zip(files, self._formats, strict=True):
            schemas.check_depth(found.schema, file.name)
        self._pieces = [
            piece
            for number, found in enumerate(self._formats)
            for piece in _pieces_of(number, found.units)
        ]
        self.piece_rows = [len(piece.rows) for piece in self._pieces]
        stored, self.problems = schemas.unify(
            (file.name, schemas.takeable_schema(found.schema))
            for file, found in zip(files, self._formats, strict=True)
        )
        if schema is None:
            partitions, constants = schemas.partition_values(files)
            schema = schemas.with_partitions(schemas.without_index(stored), partitions)
        self.schema, self._constants = schemas.takeable_schema(schema), constants
        filled = zip(files, self._formats, constants, strict=True)
        columns = (
            (f.name, [*found.schema.names, *partition])
            for f, found, partition in filled
            if found.units
        )
        self.lacking = schemas.lacking_columns(columns, stored)
        self._row_bytes: dict[str, float] = {}  # by column, as `estimate_size` has measured them
        self._with_dictionaries = DictionaryReaders()

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        number, _, first_row, _ = self._pieces[piece]
        file, wanted = self.files[number], schemas.select(self.schema, columns)
        read = functools.partial(self._stored, self._pieces[piece], columns)
        stored = with_retries(file.name, read, self._pieces[piece].place)
        chunks = (
            schemas.conform(
                batch.slice(offset, chunk_rows), wanted, file.name, self._constants[number]
            )
            for batch in stored
            for offset in range(0, len(batch), chunk_rows)
        )
        yield from with_locations(chunks, file, first_row, start)

    def _stored(
        self, piece: _Piece, columns: Sequence[str], to_measure: bool = False
    ) -> list[pa.RecordBatch]:
        """Return a piece's rows as they are stored, in those of the columns that the file has.

        They come in one batch where Arrow can join them. Dictionary columns of an IPC file that is
        not plain are read by the readers that `_with_dictionaries` keeps open, which cut each
        dictionary down to the texts in use. `to_measure` bypasses those readers, since the order of
        rows depends on a size that is measured with the whole dictionaries.
        """
        file, found = self.files[piece.file], self._formats[piece.file]
        stored = set(found.schema.names)
        if not (present := [name for name in columns if name in stored]):
            return [schemas.only_rows(len(piece.rows))]
        is_plain = piece.units[0].is_plain
        has_dictionary = any(pa.types.is_dictionary(found.schema.field(n).type) for n in present)
        try:
            if isinstance(found, IpcFile) and has_dictionary and not (is_plain or to_measure):
                batches = self._with_dictionaries.read(
                    file, found, piece.units, present, piece.rows
                )
            else:
                batches = _read_units(file, found, piece, present)
        finally:
            file.check()  # A change would explain any error.
        if len(batches) == 1:
            return batches
        try:
            return pa.Table.from_batches(batches).combine_chunks().to_batches()
        except pa.ArrowInvalid:  # Their dictionaries together outgrow the type of their codes.
            return batches

    def without_damage(self, limit: int) -> BaseSource:
        def verify(number: int) -> tuple[str, Callable[[File], object]]:
            piece = self._pieces[number]
            found = self._formats[piece.file]
            counts = collections.Counter(found.schema.names)
            columns = [name for name, count in counts.items() if count == 1]
            return piece.place, lambda file: _read_units(file, found, piece, columns)

        return without_damaged_pieces(self, limit, verify)

    def file_of(self, piece: int) -> File:
        return self.files[self._pieces[piece].file]

    def piece_key(self, piece: int) -> EntryKey:
        number, _, first_row, rows = self._pieces[piece]
        constants = repr(self._constants[number])
        return file_key(self.files[number]).of(first_row, len(rows), constants)

    def _measured(self, piece: _Piece, columns: Sequence[str]) -> dict[str, float]:
        """Return the mean bytes that each column takes in a row of the piece.

        Opening a file costs time for each of its columns, so they are read several at a time: twice
        as many after a small group, and half as many after a large one.
        """
        sizes, done, count = dict.fromkeys(columns, 0), 0, 1
        while group := columns[done : done + count]:
            read = functools.partial(self._stored, piece, group, to_measure=True)
            for batch in with_retries(self.files[piece.file].name, read, piece.place):
                for name, column in zip(batch.schema.names, batch.columns, strict=True):
                    sizes[name] = sizes.get(name, 0) + size_of(column)
            done += count
            is_small = sum(sizes[name] for name in group) < _MOST_MEASURED_BYTES / 2
            count = 2 * count if is_small else max(count // 2, 1)
        return {name: sizes[name] / len(piece.rows) for name in columns}

    def estimate_size(self, columns: Sequence[str]) -> SizeEstimate:
        """Return the memory that reading these columns of the longest piece takes, if it is large.

        The piece is large if its units hold at least twice `PIECE_BYTES`. Its columns are then read
        and measured, so that it can be read in groups of columns. Otherwise nothing is estimated.
        """
        sound = itertools.compress(self._pieces, self.piece_rows)
        largest = max(sound, key=lambda piece: len(piece.rows), default=None)
        if largest is None or sum(unit.size for unit in largest.units) < 2 * PIECE_BYTES:
            return SizeEstimate()
        if unknown := [column for column in columns if column not in self._row_bytes]:
            measure = functools.partial(self._measured, largest, unknown)
            what = f"sizes {digest_of_parts(largest.first_row, unknown)}"
            self._row_bytes |= fetched_once(self.files[largest.file], self.store, what, measure)
        size = len(largest.rows) * sum(self._row_bytes[column] for column in columns)
        return SizeEstimate(reader_bytes=size, is_columnar=True)

    def fingerprint(self) -> dict[str, str]:
        """Return a digest of each file's content and its pieces' row counts, to notice changes."""
        rows = [list[int]() for _ in self.files]
        for piece in self._pieces:
            rows[piece.file].append(len(piece.rows))
        digests = content_digests(self.files, self.store)
        return {
            file.key: short_digest(repr([counts, digest]))
            for file, counts, digest in zip(self.files, rows, digests, strict=True)
        }


def _read_units(
    file: File, found: Format, piece: _Piece, columns: Sequence[str]
) -> list[pa.RecordBatch]:
    """Return the piece's rows of each of its units, validated, with a batch for each unit.

    `found` is the file's format. Of a plain unit only those rows are read, and any other is read
    whole. A piece of several units has all their rows, so the slice by `piece.rows` keeps each one
    whole.
    """
    batches = []
    with file.open() as handle:
        sparse = SparseReader(handle) if piece.units[0].is_plain else None
        if sparse is None:
            whole = found.read(handle, piece.units, columns)
        else:
            whole = found.blank_batches(sparse, piece.units)
        for unit, batch in zip(piece.units, whole, strict=True):
            batch = batch.select(columns)
            if sparse is None:
                batch.validate()
            else:
                for column in batch.columns:
                    sparse.fetch(column, piece.rows.start, min(piece.rows.stop, len(column)))
            batch = batch[piece.rows.start : piece.rows.stop]
            batch.validate(full=True)  # These formats have no checksums.
            batch = schemas.takeable_batch(batch)
            batches.append(compacted(batch) if unit.is_plain else batch)
    return batches


def _pieces_of(file: int, units: Sequence[Unit]) -> Iterator[_Piece]:
    """Yield a file's pieces: join small units, and cut large ones that are plain.

    With the units laid end to end, the small ones that end within the same mebibyte are joined. So
    four units of 0.3 MiB give a piece of three and a piece of one. A plain unit of 3 MiB and 900
    rows gives three pieces of 300 rows.

    `file` is the file's index. The pieces decide the order of a shuffle, so this rule may not
    change.
    """
    units = [unit for unit in units if unit.rows]
    ends = itertools.accumulate(unit.size for unit in units)
    keys = (
        (end // PIECE_BYTES, unit.size > PIECE_BYTES) for unit, end in zip(units, ends, strict=True)
    )
    first_row = 0
    for _, pairs in itertools.groupby(zip(keys, units, strict=True), key=lambda pair: pair[0]):
        group = [unit for _, unit in pairs]
        rows = range(sum(unit.rows for unit in group))
        piece_count = group[0].size // PIECE_BYTES if group[0].is_plain else 1
        rows_per_piece = -(-len(rows) // max(piece_count, 1))
        for start in rows[::rows_per_piece]:
            yield _Piece(file, group, first_row + start, rows[start : start + rows_per_piece])
        first_row += len(rows)
