"""TFRecord files. A piece is a span of records, which a parser turns into columns.

Opening the source walks the headers of every file, to count the records. It then hands a sample of
them to `make_parser`, whose parser decides the schema. The parser comes from a later layer, so
nothing here imports TensorFlow.

A piece is read whole, from any thread, and its checksums are verified each time. With
`skip_errors`, all pieces are verified at the start, and single damaged records are left out.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa

from inputfns.errors import SKIP_REMEDY, InputError
from inputfns.sources import schemas
from inputfns.sources.base import (
    BaseSource,
    Chunks,
    ReadOptions,
    RowLocation,
    SizeEstimate,
    checked_pieces,
    content_digests,
    evenly_spaced,
    fetched_once,
    file_key,
)
from inputfns.sources.skipping import SkipList, Skipped
from inputfns.sources.tfrecord import records
from inputfns.sources.tfrecord.records import HEADER_BYTES, Framing, Records, Span
from inputfns.sources.tfrecord.unpacked import UnpackedFile
from inputfns.storage.decompression import is_compressed
from inputfns.storage.file import File, name_of, short_digest
from inputfns.storage.file_sets import refuse_if_empty
from inputfns.storage.file_systems import FileSystem
from inputfns.storage.listing import Paths, find_files
from inputfns.store.entries import EntryKey
from inputfns.store.store import Store
from inputfns.support.progress import pass_progress

# These decide the pieces and the shuffle windows, and so the order of rows. They may not change.
_MANY_TEXTS, _SMALL_FEATURE_BYTES = 4, 128  # the limits in `_may_parse_late`
_PIECES, _LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 256, 16 << 10, 1 << 20
_SAMPLED_PIECES, _SAMPLED_RECORDS = 64, 32  # the most pieces to sample, and records of each

Sample = Iterator[tuple[str, bytes]]
"""Records from all over the data, each with its location in words."""


class Parser(Protocol):
    """Turns records into columns. `problems` and `warnings` are by column, as in `BaseSource`."""

    schema: pa.Schema
    problems: dict[str, InputError]
    warnings: dict[str, list[str]]
    has_feature_lists: bool
    digest: str
    """Differs between parsers that would make different columns of the same records."""

    def require_no_other_feature(self, found: Records, location: RowLocation) -> None:
        """Raise for a feature that the sample lacked, if the schema follows from the sample."""

    def parse(
        self, found: Records, columns: Sequence[str], location: RowLocation
    ) -> pa.RecordBatch: ...


class TFRecordSource(BaseSource):
    """The records of TFRecord files, parsed into columns.

    Attributes:
        record_bytes: The mean stored size of a record.
        _pieces: For each piece, its file's index and its span.
        _unpacked: The copy in the store of each compressed file.
        _left_out: For a piece, the indices in its span of the records that `skip_errors` drops.
        _wants_every_feature: Whether a read raises for a feature that the sample has missed.
    """

    is_costly = True
    hint_for_columns = "A feature that is rare, or that features= leaves out, must be named there."

    def __init__(
        self,
        paths: Paths,
        filesystem: FileSystem | None,
        make_parser: Callable[[Sample], Parser],
        store: Store,
        skip_errors: int,
        foreign_records: Callable[[Records], list[int]],
    ) -> None:
        """Count the records of the files, and make the parser from a sample of them.

        `foreign_records` returns the indices of the records that are not of the parser's kind, so
        that `skip_errors` can leave them out.
        """
        self.store, self._wants_every_feature = store, False
        self._foreign_records, self._left_out = foreign_records, dict[int, list[int]]()
        listed, skips = find_files(paths, filesystem, None), SkipList(skip_errors)
        self.files: list[File] = []
        self._unpacked: dict[File, UnpackedFile] = {}
        total = sum(file.size for file in listed)
        # Aim at `_PIECES` pieces in all, so that even small data has many to shuffle.
        self._piece_bytes = min(max(total // _PIECES, _LEAST_PIECE_BYTES), _MOST_PIECE_BYTES)
        self._pieces: list[tuple[int, Span]] = []
        with pass_progress(total, "B", f"Counting {name_of(listed)}") as bar:
            for file, framing in skips.readable(functools.partial(self._framing, listed), listed):
                skips.extend([framing.rest] if framing.rest else [])
                self._pieces += [(len(self.files), span) for span in framing.spans]
                self.files.append(file)
                bar.update(file.size)
        self.name, self.skipped = name_of(self.files), skips.entries
        self.piece_rows = [span.rows for _, span in self._pieces]
        if skip_errors:  # before the sample, which must have no damaged record
            self._leave_out_damage(skip_errors)
        self.record_bytes = sum(span.size for _, span in self._pieces) / max(
            sum(self.piece_rows), 1
        )
        self.parser = parser = make_parser(self._sample())
        self.problems, self.column_warnings = parser.problems, parser.warnings
        partitions, self._partition_values = schemas.partition_values(self.files)
        self.schema = schemas.with_partitions(parser.schema, partitions)

    def _framing(self, files: Sequence[File], file: File) -> Framing:
        """Return the spans of one of the files. A compressed file is unpacked into the store."""
        refuse_if_empty(file, files)
        key = file_key(file).of("spans", file.name, self._piece_bytes)
        framing = self.store.remembered(key, lambda: self._framing_in_place(file))
        if framing is None:
            self._unpacked[file] = UnpackedFile(file, self._piece_bytes, self.store)
            return self._unpacked[file].framing
        return framing

    def _framing_in_place(self, file: File) -> Framing | None:
        """Return the spans of an uncompressed file, or None if the file is compressed.

        A record's length may happen to look like the opening bytes of a compressed file. So the
        first header's checksum is tried first.
        """
        if file.size and not records.is_header(file.read_at(HEADER_BYTES, 0)):
            if not is_compressed(file, may_be_zlib=True):
                raise records.not_tfrecord(file.name)
            return None
        with file.open() as handle:

            def read(size: int, position: int) -> bytes:
                size = min(size, file.size - position)
                data = handle.read_at(size, position)
                return data if len(data) == size else file.read_at(size, position)

            framing = records.find_spans(
                read, lambda at: at < file.size, self._piece_bytes, file.name, file.is_local
            )
        file.check()
        return framing

    def without_damage(self, limit: int) -> TFRecordSource:
        other = copy.copy(self)
        # That cached copy would still have the damaged records.
        vars(other).pop("_wanting_every_feature", None)
        other._leave_out_damage(limit)
        return other

    def _leave_out_damage(self, limit: int) -> None:
        """Verify every piece, and leave out each record that is damaged or is no Example.

        This changes the source itself. `_left_out` gets, for each piece, the indices of those
        records within its span. More than `limit` skipped parts in all is an error.
        """

        def find(piece: int) -> dict[int, Skipped]:
            number, span = self._pieces[piece]
            name = self.files[number].name
            found, bad = records.sound_records(self._bytes_of(piece), span, name)
            errors = {index: records.damaged(name, span.first + index, "data") for index in bad}
            sound = np.delete(np.arange(len(found)), bad)
            for index in sound[self._foreign_records(found[sound])].tolist():
                problem = f"record {span.first + index:,} of {name} is no tf.train.Example."
                errors[index] = InputError(problem, "Write the file again without it.")
            return {
                index: Skipped.of(errors[index], name, f"record {span.first + index:,}")
                for index in sorted(errors)
            }

        def damage(piece: int) -> dict[int, Skipped]:
            number, span = self._pieces[piece]
            key = file_key(self.files[number]).of("damage", self.files[number].name, *span)
            return self.store.remembered(key, lambda: find(piece))

        skips, rows, left_out = SkipList(limit, self.skipped), list(self.piece_rows), {}
        for piece, found in checked_pieces(self, damage):
            skips.extend(found.values())
            rows[piece], left_out[piece] = rows[piece] - len(found), list(found)
        self.piece_rows, self._left_out = rows, left_out
        self.skipped, self.is_verified = skips.entries, True

    def with_options(self, options: ReadOptions) -> TFRecordSource:
        """Return the source, or a copy that refuses unknown features if `columns` is not given.

        The caller then wants every feature, and the sample may have missed a rare one.
        """
        return self if options.has_columns else self._wanting_every_feature

    @functools.cached_property
    def _wanting_every_feature(self) -> TFRecordSource:
        other = copy.copy(self)
        other._wants_every_feature = True
        return other

    def file_number(self, piece: int) -> int:
        return self._pieces[piece][0]

    def file_of(self, piece: int) -> File | None:
        """Return the piece's file, or None if it is read from an unpacked copy in the store."""
        file = self.files[self._pieces[piece][0]]
        return None if file in self._unpacked else file

    def piece_files(self) -> list[str]:
        return [self.files[number].key for number, _ in self._pieces]

    def piece_key(self, piece: int) -> EntryKey:
        number, span = self._pieces[piece]
        parsing = self.parser.digest, self._wants_every_feature, *self._left_out.get(piece, ())
        constants = self._partition_values[number].items()
        return file_key(self.files[number]).of(*span, *parsing, *constants)

    def _bytes_of(self, piece: int, is_sample: bool = False) -> bytes:
        """Return the bytes of a piece's span. Those of a remote sample are kept in `cache_dir`."""
        number, span = self._pieces[piece]
        file = self.files[number]
        fetch = functools.partial(self._unpacked.get(file, file).read_at, span.size, span.position)
        if is_sample and file not in self._unpacked:
            return fetched_once(file, self.store, f"bytes {span.position} {span.size}", fetch)
        return fetch()

    def piece(self, piece: int, is_sample: bool = False) -> tuple[int, RowLocation, Records]:
        """Return the number of a piece's file, the location of its records, and the records.

        Those that `skip_errors` has left out are removed. Any other wrong checksum is an error.
        """
        number, span = self._pieces[piece]
        name, left_out = self.files[number].name, self._left_out.get(piece, [])
        location = RowLocation(name, range(span.first, span.first + span.rows), "record", True)
        found, bad = records.sound_records(self._bytes_of(piece, is_sample), span, name)
        for index in sorted(set(bad) - set(left_out)):
            error = records.damaged(name, span.first + index, "data")
            raise InputError(error.problem, f"{error.remedy} {SKIP_REMEDY}", path=name)
        if left_out:
            location = location[np.delete(np.arange(span.rows), left_out)]
            found = found.without(left_out)
        if self._wants_every_feature:
            self.parser.require_no_other_feature(found, location)
        return number, location, found

    def _sample(self) -> Sample:
        """Yield evenly spaced records of evenly spaced pieces, for the parser to learn from."""
        for piece in evenly_spaced(len(self._pieces), _SAMPLED_PIECES):
            _, location, found = self.piece(piece, is_sample=True)
            for index in evenly_spaced(len(found), _SAMPLED_RECORDS):
                yield location.at(index), next(iter(found[index : index + 1]))

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        (number, piece_location, found), wanted = (
            self.piece(piece),
            schemas.select(self.schema, columns),
        )
        stored = [column for column in columns if column in self.parser.schema.names]
        for first in range(start, len(found), chunk_rows):
            chunk_records, location = (
                found[first : first + chunk_rows],
                piece_location[first : first + chunk_rows],
            )
            batch = (
                self.parser.parse(chunk_records, stored, location)
                if stored
                else schemas.only_rows(len(chunk_records))
            )
            yield (
                location,
                schemas.conform(batch, wanted, piece_location.name, self._partition_values[number]),
            )

    def to_parse_late(self, columns: Sequence[str]) -> TFRecordSource | None:
        return self if self._may_parse_late(columns) else None

    def _may_parse_late(self, columns: Sequence[str]) -> bool:
        """Tell whether many of the columns are text, and the records hold little else.

        Such records are faster to parse after the shuffle, straight into tensors, and take little
        more room in a shuffle window than their columns would.
        """
        stored = self.parser.schema
        return (
            set(columns) <= set(stored.names)
            and not self.parser.has_feature_lists
            and sum(stored.field(name).type == pa.binary() for name in columns) >= _MANY_TEXTS
            and self.record_bytes <= _SMALL_FEATURE_BYTES * len(columns)
        )

    def estimate_size(self, columns: Sequence[str]) -> SizeEstimate:
        """Return the size of a whole record if the columns may be parsed late, and else nothing.

        The shuffle windows may then hold unparsed records. They are planned for those either way,
        so that the order does not depend on when the parsing is done.
        """
        is_late = self._may_parse_late(columns)
        return SizeEstimate(self.record_bytes, is_final=True) if is_late else SizeEstimate()

    def fingerprint(self) -> dict[str, str]:
        rows = [0] * len(self.files)
        for number, span in self._pieces:
            rows[number] += span.rows
        digests = content_digests(self.files, self.store)
        return {
            file.key: short_digest(repr([file.size, count, digest]))
            for file, count, digest in zip(self.files, rows, digests, strict=True)
        }
