"""Leaves rows out, by filters or for their nulls. One counting pass keeps the rest countable."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import sys
import zlib
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa

from inputfns.pipeline.columns.decode import rows_with_null
from inputfns.pipeline.columns.fields import FieldSpec, columns_of
from inputfns.pipeline.columns.filters import RowFilter
from inputfns.pipeline.options import DEFAULT_BUDGET, Filters
from inputfns.pipeline.shuffle.sizing import ColumnGroup, column_groups, group_count
from inputfns.sources.base import BaseSource, Chunks, RowLocation, SizeEstimate
from inputfns.sources.schemas import takeable
from inputfns.support.machine import cores
from inputfns.support.threads import TaskGroup

_COUNTING_BYTES = 2 << 20
_CHECKSUM_ROWS = 1 << 18


class Selection(BaseSource):
    """The rows of a source that pass the filters and have no null in any of the `strict` fields."""

    def __init__(
        self, source: BaseSource, filters: Filters | None, strict: Sequence[FieldSpec]
    ) -> None:
        self.name, self.schema, self.problems = source.name, source.schema, source.problems
        self._source, self._filters, self._strict = source, filters, strict
        self._filter = None if filters is None else RowFilter(filters, source)
        self._tested = self._filter.columns if self._filter else []
        self._needed = list(dict.fromkeys([*self._tested, *(field.column for field in strict)]))
        estimate = source.estimate_size(self._needed)
        chunk_rows = int(_COUNTING_BYTES / max(estimate.row_bytes, 8 * len(self._needed), 16)) + 1
        count = group_count(estimate, DEFAULT_BUDGET)
        groups = column_groups(strict, count, False, 0, 0) if strict else []
        self._nullable: set[str] = set()
        counts = [
            functools.partial(self._count, piece, groups, chunk_rows * count)
            for piece in range(len(source.piece_rows))
        ]
        counted = TaskGroup(counts, min(cores(), 4)).results()
        self._checked = [field for field in strict if field.column in self._nullable]
        self._needed_later = list(dict.fromkeys([*self._tested, *columns_of(self._checked)]))
        """The columns that tell which rows are kept. A strict one without nulls tells nothing."""
        self.piece_rows = [kept for _, kept, _ in counted]
        self.digest = hashlib.sha256(repr([each[1:] for each in counted]).encode()).hexdigest()[:16]
        """Tells which rows are kept."""
        passed = sum(rows for rows, _, _ in counted)
        self.excluded: dict[str, int] = {}
        """How many rows each cause leaves out. A row that fails both counts under the first."""
        if filters is not None:
            self.excluded["the filters"] = int(sum(source.piece_rows)) - passed
        if strict:
            self.excluded["nulls='drop'"] = passed - sum(self.piece_rows)

    def is_of(
        self, source: BaseSource, filters: Filters | None, strict: Sequence[FieldSpec]
    ) -> bool:
        same_fields = [field.name for field in strict] == [field.name for field in self._strict]
        return source is self._source and filters is self._filters and same_fields

    def _count(
        self, piece: int, groups: Sequence[ColumnGroup], chunk_rows: int
    ) -> tuple[int, int, int]:
        """Return how many rows pass the filters, how many of those have no null, and a checksum."""
        is_kept = np.full(self._source.piece_rows[piece], self._filter is None)
        if not len(is_kept):
            return 0, 0, 0
        if self._filter is not None:
            for first, location, batch in self._scan(piece, self._tested, chunk_rows):
                is_kept[first + self._passed(location, batch)] = True
        passed = int(np.count_nonzero(is_kept))
        for group in groups:
            for first, _, batch in self._scan(piece, columns_of(group.fields), chunk_rows):
                for field in group.fields:
                    if (is_null := rows_with_null(batch, [field])).any():
                        is_kept[first : first + len(batch)] &= ~is_null
                        self._nullable.add(field.column)
        checksum = 0
        for first in range(0, len(is_kept), _CHECKSUM_ROWS):
            rows = first + np.flatnonzero(is_kept[first : first + _CHECKSUM_ROWS])
            checksum = zlib.crc32(rows.astype("<i8").tobytes(), checksum)
        return passed, int(np.count_nonzero(is_kept)), checksum

    def _scan(
        self, piece: int, columns: Sequence[str], chunk_rows: int
    ) -> Iterator[tuple[int, RowLocation, pa.RecordBatch]]:
        chunks = self._source.read_compact(
            piece, columns, 0, chunk_rows, 4 * _COUNTING_BYTES, self._tested
        )
        first = 0
        with contextlib.closing(chunks):
            for location, batch in chunks:
                yield first, location, batch
                first += batch.num_rows

    def _passed(self, location: RowLocation, batch: pa.RecordBatch) -> np.ndarray:
        if self._filter is None:
            return np.arange(batch.num_rows)
        return self._filter.passing(batch, location.at(0) if len(batch) else self.name)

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
        sizes = chunk_rows, chunk_bytes, {*plain, *self._tested}
        if self.piece_rows[piece] == self._source.piece_rows[piece]:
            yield from self._source.read_compact(piece, columns, start, *sizes)
            return
        wanted = list(dict.fromkeys([*columns, *self._needed_later]))
        seen = 0
        with contextlib.closing(self._source.read_compact(piece, wanted, 0, *sizes)) as chunks:
            for location, batch in chunks:
                kept = self._passed(location, batch)
                kept = kept[~rows_with_null(batch, self._checked)[kept]]
                rows = kept[max(start - seen, 0) :]
                seen += len(kept)
                if len(rows):
                    arrays = [takeable(batch.column(column)).take(rows) for column in columns]
                    yield location[rows], pa.RecordBatch.from_arrays(arrays, list(columns))

    def dictionary_columns(self, columns: Sequence[str]) -> set[str]:
        return self._source.dictionary_columns(
            [each for each in columns if each not in self._tested]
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
