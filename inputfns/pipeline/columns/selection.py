"""Leaves rows out of a source: by a split, by filters, or because they hold nulls.

The plan needs the number of rows in each piece. So a `Selection` reads the tested columns once when
it is made, on a few threads, and keeps a mask of each piece. From then on it is a source like any
other. It has the same pieces with fewer rows, and no row is tested again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import sys
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.errors import listed
from inputfns.pipeline.columns.decode import rows_with_null
from inputfns.pipeline.columns.fields import FieldSpec, columns_of
from inputfns.pipeline.columns.filters import RowFilter
from inputfns.pipeline.columns.groups import column_groups
from inputfns.pipeline.columns.row_mask import RowMask
from inputfns.pipeline.columns.splits import ColumnSplit, RandomSplit
from inputfns.pipeline.options import DEFAULT_BUDGET, Options
from inputfns.sources.base import BaseSource, Chunks, RowLocation, SizeEstimate
from inputfns.sources.remote_reads import read_piece
from inputfns.sources.schemas import takeable
from inputfns.storage.file import File
from inputfns.store.budget import divide
from inputfns.store.entries import EntryKey
from inputfns.support.machine import cores
from inputfns.support.progress import pass_progress
from inputfns.support.threads import thread_map
from inputfns.support.user_warnings import warn

_COUNTING_BYTES = 2 << 20  # About so many bytes of a piece are tested at a time.
_CHECKSUM_ROWS = 1 << 18  # The checksum of the kept rows is taken over so many rows at a time.


class KeptRows(BaseSource):
    """The rows of a source that some masks keep, one mask for each piece.

    Attributes:
        all_rows: The source, with no row left out.
    """

    def __init__(self, source: BaseSource, masks: Sequence[RowMask]) -> None:
        self.name, self.schema, self.problems = source.name, source.schema, source.problems
        self.store, self.is_live, self.lacking = source.store, source.is_live, source.lacking
        self.all_rows, self._masks = source, masks
        self.piece_rows = [mask.count for mask in masks]

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        return self.read_compact(piece, columns, start, chunk_rows, sys.maxsize, columns)

    def read_compact(
        self,
        piece: int,
        columns: Sequence[str],
        start: int,
        chunk_rows: int,
        chunk_bytes: int,
        plain: Collection[str] = (),
    ) -> Chunks:
        """Yield the piece's kept rows. `start` counts kept rows, and locations name stored rows."""
        mask, sizes = self._masks[piece], (chunk_rows, chunk_bytes, plain)
        if mask.keeps_all:
            yield from self.all_rows.read_compact(piece, columns, start, *sizes)
        elif start < mask.count:
            # A piece's first chunk is the sample of its rows' size, on which orders depend. So it
            # begins at the stored row 0, whether that is kept or not.
            first = start and int(mask.positions(range(start, start + 1))[0])
            chunks = self.all_rows.read_compact(piece, columns, first, *sizes)
            with contextlib.closing(chunks):
                for location, batch in chunks:
                    rows = mask.kept_between(first, first + len(batch))
                    first += len(batch)
                    if len(rows):
                        arrays = [takeable(batch.column(column)).take(rows) for column in columns]
                        yield location[rows], pa.RecordBatch.from_arrays(arrays, list(columns))

    def file_of(self, piece: int) -> File | None:
        return self.all_rows.file_of(piece)

    def piece_files(self) -> list[str] | None:
        return self.all_rows.piece_files()

    def piece_key(self, piece: int) -> EntryKey:
        """Return a key that names the kept rows, so all filters that keep those share it."""
        key, mask = self.all_rows.piece_key(piece), self._masks[piece]
        return key if mask.keeps_all else key.of("kept", mask.digest)

    def dictionary_columns(self, columns: Sequence[str]) -> set[str]:
        return self.all_rows.dictionary_columns(columns)

    def fingerprint(self) -> dict[str, str]:
        return self.all_rows.fingerprint()

    def content_digests(self) -> list[str]:
        return self.all_rows.content_digests()


class _CountedPiece(NamedTuple):
    """What testing the rows of one piece has found."""

    left: tuple[int, int, int]
    """The rows that are left after the split, then after the filters, and then after the nulls."""
    checksum: int
    """Of the numbers of the kept rows."""
    kept: RowMask
    unsplit: RowMask | None
    """Under a split, the rows that the filters and the nulls leave of all its parts."""
    kept_of_unsplit: RowMask | None
    """Which rows of `unsplit` are kept. None without a split, or where it would equal `kept`."""


class Selection(KeptRows):
    """The rows that are in the split's part, pass the filters, and have no forbidden null.

    `strict` lists the fields in which a null makes the row drop out.

    Attributes:
        unsplit: Under a split, what the filters and the nulls leave of all its parts together.
            It is None without a split.
        digest: Tells which rows are kept, for the resume record.
        excluded: How many rows each cause leaves out. A row that fails several counts under the
            first.
    """

    def __init__(self, source: BaseSource, options: Options, strict: Sequence[FieldSpec]) -> None:
        self._strict, self._given = strict, (options.all_filters, options.added_splits)
        tests = _RowTests(source, options, strict)
        self._needed = tests.needed
        rows = int(sum(source.piece_rows))
        with pass_progress(rows, "row", "Counting rows") as bar:

            def count_piece(piece: int) -> _CountedPiece:
                counted = tests.count(piece)
                bar.update(source.piece_rows[piece])
                return counted

            counted = thread_map(count_piece, range(len(source.piece_rows)), min(cores(), 4))
        super().__init__(source, [each.kept for each in counted])
        unsplit = [each.unsplit for each in counted if each.unsplit is not None]
        self.unsplit = KeptRows(source, unsplit) if unsplit else None
        self._kept_of_unsplit = [each.kept_of_unsplit or each.kept for each in counted]
        self._sums = [(each.left[2], each.checksum) for each in counted]
        self.digest = self.digest_of(range(len(counted)))
        # The rows at first, after the split, after the filters, and after the nulls.
        left = [rows, *(sum(each.left[at] for each in counted) for at in range(3))]
        nulls = "nulls='drop'" if options.nulls == "drop" else "DROP in nulls"
        causes = {
            "the split": options.added_splits,
            "the filters": options.all_filters,
            nulls: strict,
        }
        self.excluded = {
            cause: left[at] - left[at + 1] for at, cause in enumerate(causes) if causes[cause]
        }
        if left[2] and not left[3]:
            warn(
                f"{nulls} leaves none of the {left[2]:,} rows of {self.name}. These columns have "
                f"nulls: {listed(sorted(tests.with_nulls))}. Fill them, or leave them out."
            )

    def digest_of(self, pieces: Sequence[int]) -> str:
        """Return a digest of the count and the checksum of each of these pieces' kept rows."""
        return hashlib.sha256(repr([self._sums[at] for at in pieces]).encode()).hexdigest()[:16]

    def is_of(self, source: BaseSource, options: Options, strict: Sequence[FieldSpec]) -> bool:
        """Tell whether these arguments would select the same rows, so that it can be used again.

        Filters are compared by identity, since `==` on Arrow's expressions builds an expression.
        """
        filters, parts = self._given
        return (
            source is self.all_rows
            and list(map(id, options.all_filters)) == list(map(id, filters))
            and options.added_splits == parts
            and {field.name for field in strict} == {field.name for field in self._strict}
        )

    def stored_rows(self, piece: int, rows: range | np.ndarray) -> range | np.ndarray:
        """Return where these of the piece's kept rows lie among all its rows."""
        return self._masks[piece].positions(rows)

    def rows_in_unsplit(self, piece: int, rows: range | np.ndarray) -> range | np.ndarray:
        """Return where these of the piece's kept rows lie in the same piece of `unsplit`."""
        return self._kept_of_unsplit[piece].positions(rows)

    # The columns that are tested count toward a row's size, because orders depend on that size.

    def stored_row_bytes(self, piece: int, columns: Sequence[str]) -> float:
        return self.all_rows.stored_row_bytes(piece, list(dict.fromkeys([*columns, *self._needed])))

    def estimate_size(self, columns: Sequence[str]) -> SizeEstimate:
        estimate = self.all_rows.estimate_size(list(dict.fromkeys([*columns, *self._needed])))
        return dataclasses.replace(estimate, piece_with_null=None)


class _RowTests:
    """Tests the rows of a source, a piece at a time, on any thread.

    Attributes:
        needed: All the columns that the tests read.
        with_nulls: The columns in which a null has been found so far.
    """

    def __init__(self, source: BaseSource, options: Options, strict: Sequence[FieldSpec]) -> None:
        self._source, parts = source, options.added_splits
        self._filters = [RowFilter(each, source) for each in options.all_filters]
        self._random_splits = [RandomSplit(part, source) for part in parts if part.by is None]
        self._column_splits = [ColumnSplit(part, source) for part in parts if part.by is not None]
        self._first_rows = np.cumsum([0, *source.piece_rows])
        # `_filter_columns` lists the columns that the filters read, and `_tested` adds the splits'.
        self._filter_columns = [column for each in self._filters for column in each.columns]
        split_by = [each.column for each in self._column_splits]
        self._tested = list(dict.fromkeys([*self._filter_columns, *split_by]))
        self.needed = list(dict.fromkeys([*self._tested, *columns_of(strict)]))
        # `_groups` splits the columns of `strict`, which are searched for nulls a group at a time.
        estimate, self._groups = source.estimate_size(self.needed), []
        if strict:
            most_bytes = divide(DEFAULT_BUDGET).column_group
            self._groups = column_groups(strict, source.schema, estimate, most_bytes)
        row_bytes = max(estimate.row_bytes, 8 * len(self.needed), 16)
        self._chunk_rows = (int(_COUNTING_BYTES / row_bytes) + 1) * max(len(self._groups), 1)
        self.with_nulls: set[str] = set()

    def count(self, piece: int) -> _CountedPiece:
        """Test every row of a piece, and return its masks and counts.

        Say that a piece has 4 rows. The split's part has rows 0, 1 and 3, and row 1 fails a filter.
        Then `left` is (3, 2, 2), `kept` has rows 0 and 3, and `unsplit` has rows 0, 2 and 3.
        `kept_of_unsplit` has the first and the third of those.

        `in_part` marks the rows in the split's part, and `passes` those that pass the filters and
        have no null in the fields of `_groups`.
        """
        rows, first_row = self._source.piece_rows[piece], int(self._first_rows[piece])
        in_part = _all_of((each.holds(first_row, rows) for each in self._random_splits), rows)
        passes = np.ones(rows, bool)
        if self._filters or self._column_splits:
            for stretch, location, batch in self._scan(piece, self._tested):
                splits = (each.holds(batch, location) for each in self._column_splits)
                in_part[stretch] &= _all_of(splits, len(batch))
                passes[stretch] = self._pass_filters(location, batch)
        left = [np.count_nonzero(in_part), np.count_nonzero(in_part & passes)]
        for group in self._groups:
            for stretch, _, batch in self._scan(piece, group.columns):
                for field in group.fields:
                    if (is_null := rows_with_null(batch, [field])).any():
                        passes[stretch] &= ~is_null
                        self.with_nulls.add(field.column)
        is_kept, checksum = in_part & passes, 0
        for first in range(0, rows, _CHECKSUM_ROWS):
            kept = first + np.flatnonzero(is_kept[first : first + _CHECKSUM_ROWS])
            checksum = zlib.crc32(kept.astype("<i8").tobytes(), checksum)
        store, is_split = self._source.store, bool(self._random_splits or self._column_splits)
        mask = RowMask(is_kept, store)
        return _CountedPiece(
            left=(int(left[0]), int(left[1]), mask.count),
            checksum=checksum,
            kept=mask,
            unsplit=RowMask(passes, store) if is_split else None,
            kept_of_unsplit=RowMask(in_part[passes], store)
            if is_split and not passes.all()
            else None,
        )

    def _scan(
        self, piece: int, columns: Sequence[str]
    ) -> Iterator[tuple[slice, RowLocation, pa.RecordBatch]]:
        """Yield each chunk of a piece: its rows' slice of the piece, its location, and its data.

        No row is left out. The columns that the filters read, `_filter_columns`, come in the
        schema's types, against which the filters were checked. Other text may stay
        dictionary-encoded.
        """
        if not self._source.piece_rows[piece]:
            return
        # `_chunk_rows` rests on an estimate of a row's size, so the bytes get a loose limit too.
        most_rows_and_bytes, first = (self._chunk_rows, 4 * _COUNTING_BYTES), 0
        chunks = read_piece(
            self._source, piece, columns, *most_rows_and_bytes, self._filter_columns
        )
        with contextlib.closing(chunks):
            for location, batch in chunks:
                yield slice(first, first + len(batch)), location, batch
                first += len(batch)

    def _pass_filters(self, location: RowLocation, batch: pa.RecordBatch) -> np.ndarray:
        """Return a mask of the rows that pass every filter."""
        place = location.at(0) if len(batch) else self._source.name
        counts = np.zeros(len(batch), np.int32)
        for row_filter in self._filters:
            counts[row_filter.passing(batch, place)] += 1
        return counts == len(self._filters)


def _all_of(masks: Iterator[np.ndarray], count: int) -> np.ndarray:
    return functools.reduce(np.logical_and, masks, np.ones(count, bool))
