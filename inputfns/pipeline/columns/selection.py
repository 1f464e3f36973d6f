"""Leaves rows out, by a split, by filters or for nulls. One pass counts the rest."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import sys
import warnings
import zlib
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa

from inputfns.errors import listed
from inputfns.pipeline.columns.decode import rows_with_null
from inputfns.pipeline.columns.fields import FieldSpec, columns_of
from inputfns.pipeline.columns.filters import RowFilter
from inputfns.pipeline.columns.splits import ColumnSplit, RandomSplit
from inputfns.pipeline.options import DEFAULT_BUDGET, Options
from inputfns.pipeline.shuffle.sizing import ColumnGroup, column_groups, group_count
from inputfns.sources.base import BaseSource, Chunks, RowLocation, SizeEstimate
from inputfns.sources.indexed import IndexedSource
from inputfns.sources.schemas import takeable
from inputfns.support.machine import cores
from inputfns.support.progress import pass_progress
from inputfns.support.threads import thread_map

_COUNTING_BYTES = 2 << 20
_CHECKSUM_ROWS = 1 << 18


class Selection(BaseSource):
    """The rows that are in the split's part, pass the filters, and have no `strict` null."""

    kept: np.ndarray
    """Of indexed examples, the indices that are left, so that they need not be tested again."""

    def __init__(self, source: BaseSource, options: Options, strict: Sequence[FieldSpec]) -> None:
        self.name, self.schema, self.problems = source.name, source.schema, source.problems
        self._source, self._strict = source, strict
        self._given = options.all_filters, options.added_splits
        self._filters = [RowFilter(each, source) for each in options.all_filters]
        parts = options.added_splits
        self._random_splits = [RandomSplit(part, source) for part in parts if part.by is None]
        self._column_splits = [ColumnSplit(part, source) for part in parts if part.by is not None]
        self._first_rows = np.cumsum([0, *source.piece_rows])
        self._filtered = [column for each in self._filters for column in each.columns]
        split_by = [each.column for each in self._column_splits]
        self._tested = list(dict.fromkeys([*self._filtered, *split_by]))
        self._needed = list(dict.fromkeys([*self._tested, *(field.column for field in strict)]))
        estimate = source.estimate_size(self._needed)
        chunk_rows = int(_COUNTING_BYTES / max(estimate.row_bytes, 8 * len(self._needed), 16)) + 1
        count = group_count(estimate, DEFAULT_BUDGET)
        groups = column_groups(strict, count, False, 0, 0) if strict else []
        self._nullable: set[str] = set()
        with pass_progress(int(self._first_rows[-1]), "row", "Counting rows") as bar:

            def count_piece(piece: int) -> tuple[int, int, int, int]:
                counts = self._count(piece, groups, chunk_rows * count)
                bar.update(source.piece_rows[piece])
                return counts

            counted = thread_map(count_piece, range(len(source.piece_rows)), min(cores(), 4))
        self._checked = [field for field in strict if field.column in self._nullable]
        self._needed_later = list(dict.fromkeys([*self._tested, *columns_of(self._checked)]))
        """The columns that tell which rows are kept. A strict one without nulls tells nothing."""
        self.piece_rows = [each[2] for each in counted]
        self.digest = hashlib.sha256(repr([each[2:] for each in counted]).encode()).hexdigest()[:16]
        """Tells which rows are kept."""
        left = [int(self._first_rows[-1]), *(sum(each[at] for each in counted) for at in range(3))]
        nulls = "nulls='drop'" if options.nulls == "drop" else "DROP in nulls"
        causes = {"the split": parts, "the filters": self._filters, nulls: strict}
        self.excluded = {
            cause: left[at] - left[at + 1] for at, cause in enumerate(causes) if causes[cause]
        }
        """How many rows each cause leaves out. A row that fails several counts under the first."""
        if left[2] and not left[3]:
            warnings.warn(
                f"{nulls} leaves none of the {left[2]:,} rows of {self.name}. These columns have "
                f"nulls: {listed(sorted(self._nullable))}. Fill them, or leave them out.",
                stacklevel=1,
            )

    def is_of(self, source: BaseSource, options: Options, strict: Sequence[FieldSpec]) -> bool:
        filters, parts = self._given
        return (
            source is self._source
            and list(map(id, options.all_filters)) == list(map(id, filters))
            and options.added_splits == parts
            and [field.name for field in strict] == [field.name for field in self._strict]
        )

    def _count(
        self, piece: int, groups: Sequence[ColumnGroup], chunk_rows: int
    ) -> tuple[int, int, int, int]:
        """Return the rows that the split, the filters and the nulls leave, and a checksum."""
        is_kept = self._in_random_splits(piece, 0, self._source.piece_rows[piece])
        if not len(is_kept):
            return 0, 0, 0, 0
        in_split = int(np.count_nonzero(is_kept))
        if self._filters or self._column_splits:
            in_split = 0
            for first, location, batch in self._scan(piece, self._tested, chunk_rows):
                own = is_kept[first : first + len(batch)]
                own &= self._in_column_splits(location, batch)
                in_split += int(np.count_nonzero(own))
                own &= self._pass_filters(location, batch)
        passed = int(np.count_nonzero(is_kept))
        for group in groups:
            for first, _, batch in self._scan(piece, columns_of(group.fields), chunk_rows):
                for field in group.fields:
                    if (is_null := rows_with_null(batch, [field])).any():
                        is_kept[first : first + len(batch)] &= ~is_null
                        self._nullable.add(field.column)
        if isinstance(self._source, IndexedSource):
            self.kept = np.flatnonzero(is_kept)
        checksum = 0
        for first in range(0, len(is_kept), _CHECKSUM_ROWS):
            rows = first + np.flatnonzero(is_kept[first : first + _CHECKSUM_ROWS])
            checksum = zlib.crc32(rows.astype("<i8").tobytes(), checksum)
        return in_split, passed, int(np.count_nonzero(is_kept)), checksum

    def _scan(
        self, piece: int, columns: Sequence[str], chunk_rows: int
    ) -> Iterator[tuple[int, RowLocation, pa.RecordBatch]]:
        chunks = self._source.read_compact(
            piece, columns, 0, chunk_rows, 4 * _COUNTING_BYTES, self._filtered
        )
        first = 0
        with contextlib.closing(chunks):
            for location, batch in chunks:
                yield first, location, batch
                first += batch.num_rows

    def _in_random_splits(self, piece: int, start: int, count: int) -> np.ndarray:
        first = int(self._first_rows[piece]) + start
        return _all_of((each.holds(first, count) for each in self._random_splits), count)

    def _in_column_splits(self, location: RowLocation, batch: pa.RecordBatch) -> np.ndarray:
        return _all_of((each.holds(batch, location) for each in self._column_splits), len(batch))

    def _pass_filters(self, location: RowLocation, batch: pa.RecordBatch) -> np.ndarray:
        place, counts = location.at(0) if len(batch) else self.name, np.zeros(len(batch), np.int32)
        for each in self._filters:
            counts[each.passing(batch, place)] += 1
        return counts == len(self._filters)

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        everything = self.schema.names
        return self.read_compact(piece, columns, start, chunk_rows, sys.maxsize, everything)

    def read_compact(
        self,
        piece: int,
        columns: Sequence[str],
        start: int,
        chunk_rows: int,
        chunk_bytes: int,
        plain: Collection[str] = (),
    ) -> Chunks:
        sizes = chunk_rows, chunk_bytes, {*plain, *self._filtered}
        if self.piece_rows[piece] == self._source.piece_rows[piece]:
            yield from self._source.read_compact(piece, columns, start, *sizes)
            return
        wanted = list(dict.fromkeys([*columns, *self._needed_later]))
        seen = first = 0
        with contextlib.closing(self._source.read_compact(piece, wanted, 0, *sizes)) as chunks:
            for location, batch in chunks:
                is_kept = self._in_random_splits(piece, first, len(batch))
                is_kept &= self._in_column_splits(location, batch)
                is_kept &= self._pass_filters(location, batch)
                kept = np.flatnonzero(is_kept & ~rows_with_null(batch, self._checked))
                first += len(batch)
                rows = kept[max(start - seen, 0) :]
                seen += len(kept)
                if len(rows):
                    arrays = [takeable(batch.column(column)).take(rows) for column in columns]
                    yield location[rows], pa.RecordBatch.from_arrays(arrays, list(columns))

    def dictionary_columns(self, columns: Sequence[str]) -> set[str]:
        return self._source.dictionary_columns(
            [each for each in columns if each not in self._filtered]
        )

    def stored_row_bytes(self, piece: int, columns: Sequence[str]) -> float:
        return self._source.stored_row_bytes(piece, list(dict.fromkeys([*columns, *self._needed])))

    def estimate_size(self, columns: Sequence[str]) -> SizeEstimate:
        estimate = self._source.estimate_size(list(dict.fromkeys([*columns, *self._needed])))
        # Each column group would decode the columns that decide once more.
        is_columnar = estimate.is_columnar and 8 * len(self._needed_later) <= len(columns)
        return dataclasses.replace(estimate, piece_with_null=None, is_columnar=is_columnar)

    def fingerprint(self) -> dict[str, str]:
        return self._source.fingerprint()

    def content_digests(self) -> list[str]:
        return self._source.content_digests()


def _all_of(masks: Iterator[np.ndarray], count: int) -> np.ndarray:
    return functools.reduce(np.logical_and, masks, np.ones(count, bool))
