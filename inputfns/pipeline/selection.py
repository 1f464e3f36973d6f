"""Leaves rows out, by filters or for their nulls. One counting pass keeps the rest countable."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import sys
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.pipeline.decode import rows_with_null
from inputfns.pipeline.leaves import Leaf, columns_of
from inputfns.pipeline.options import DEFAULT_BUDGET
from inputfns.pipeline.shuffle.sizing import ColumnGroup, column_groups, group_count
from inputfns.pipeline.threads import Job, cores
from inputfns.sources.base import BaseSource, Chunks, Origin, Survey, require_columns
from inputfns.sources.schemas import select, takeable

_COUNTING_BYTES = 2 << 20
_CHECKSUM_ROWS = 1 << 18
_ROW_NUMBER = "__inputfns_row__"


class Selection(BaseSource):
    """The rows of a source that pass the filters and have no null in any of the `strict` leaves."""

    def __init__(self, source: BaseSource, filters: Any, strict: Sequence[Leaf]) -> None:
        self.name, self.schema, self.problems = source.name, source.schema, source.problems
        self._source, self._filters, self._strict = source, filters, strict
        self._test: pc.Expression | None
        self._test, self._tested = (None, []) if filters is None else _expression(filters, source)
        self._needed = list(dict.fromkeys([*self._tested, *(leaf.column for leaf in strict)]))
        survey = source.survey(self._needed)
        chunk_rows = int(_COUNTING_BYTES / max(survey.row_bytes, 8 * len(self._needed), 16)) + 1
        count = group_count(survey, DEFAULT_BUDGET)
        groups = column_groups(strict, count, False, 0, 0) if strict else []
        self._nullable: set[str] = set()
        counts = [
            functools.partial(self._count, piece, groups, chunk_rows * count)
            for piece in range(len(source.piece_rows))
        ]
        counted = Job(counts, min(cores(), 4)).results()
        self._checked = [leaf for leaf in strict if leaf.column in self._nullable]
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

    def is_of(self, source: BaseSource, filters: Any, strict: Sequence[Leaf]) -> bool:
        same_leaves = [leaf.name for leaf in strict] == [leaf.name for leaf in self._strict]
        return source is self._source and filters is self._filters and same_leaves

    def _count(
        self, piece: int, groups: Sequence[ColumnGroup], chunk_rows: int
    ) -> tuple[int, int, int]:
        """Return how many rows pass the filters, how many of those have no null, and a checksum."""
        is_kept = np.full(self._source.piece_rows[piece], self._test is None)
        if not len(is_kept):
            return 0, 0, 0
        if self._test is not None:
            for first, origin, batch in self._scan(piece, self._tested, chunk_rows):
                is_kept[first + self._passed(origin, batch)] = True
        passed = int(np.count_nonzero(is_kept))
        for group in groups:
            for first, _, batch in self._scan(piece, columns_of(group.leaves), chunk_rows):
                for leaf in group.leaves:
                    if (is_null := rows_with_null(batch, [leaf])).any():
                        is_kept[first : first + len(batch)] &= ~is_null
                        self._nullable.add(leaf.column)
        checksum = 0
        for first in range(0, len(is_kept), _CHECKSUM_ROWS):
            rows = first + np.flatnonzero(is_kept[first : first + _CHECKSUM_ROWS])
            checksum = zlib.crc32(rows.astype("<i8").tobytes(), checksum)
        return passed, int(np.count_nonzero(is_kept)), checksum

    def _scan(
        self, piece: int, columns: Sequence[str], chunk_rows: int
    ) -> Iterator[tuple[int, Origin, pa.RecordBatch]]:
        chunks = self._source.read_compact(
            piece, columns, 0, chunk_rows, 4 * _COUNTING_BYTES, self._tested
        )
        first = 0
        with contextlib.closing(chunks):
            for origin, batch in chunks:
                yield first, origin, batch
                first += batch.num_rows

    def _passed(self, origin: Origin, batch: pa.RecordBatch) -> np.ndarray:
        if self._test is None:
            return np.arange(batch.num_rows)
        try:
            return _passing(batch, self._tested, self._test)
        except pa.ArrowException as error:
            raise InputError(
                f"the filter {self._test} fails on the rows from {origin.at(0)}: {error}. "
                "Compare each column with a value of its own type, such as pa.scalar(1, 'uint64')."
            ) from error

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
            for origin, batch in chunks:
                kept = self._passed(origin, batch)
                kept = kept[~rows_with_null(batch, self._checked)[kept]]
                rows = kept[max(start - seen, 0) :]
                seen += len(kept)
                if len(rows):
                    arrays = [takeable(batch.column(column)).take(rows) for column in columns]
                    yield origin[rows], pa.RecordBatch.from_arrays(arrays, list(columns))

    def coded_columns(self, columns: Sequence[str]) -> set[str]:
        return self._source.coded_columns([each for each in columns if each not in self._tested])

    def stored_row_bytes(self, piece: int, columns: Sequence[str]) -> float:
        return self._source.stored_row_bytes(piece, list(dict.fromkeys([*columns, *self._needed])))

    def survey(self, columns: Sequence[str]) -> Survey:
        survey = self._source.survey(list(dict.fromkeys([*columns, *self._needed])))
        # Each column group would decode the columns that decide once more.
        is_columnar = survey.is_columnar and 8 * len(self._needed_later) <= len(columns)
        return dataclasses.replace(survey, piece_with_null=None, is_columnar=is_columnar)

    def fingerprint(self) -> dict[str, str]:
        return self._source.fingerprint()


def _passing(batch: pa.RecordBatch, columns: Sequence[str], test: pc.Expression) -> np.ndarray:
    arrays = [takeable(batch.column(column)) for column in columns]
    table = pa.table([*arrays, np.arange(batch.num_rows)], [*columns, _ROW_NUMBER])
    return np.sort(table.filter(test).column(_ROW_NUMBER).to_numpy())


def _check_value(operator: str, value: Any) -> None:
    """Refuse what pyarrow would take, and then match with the wrong rows."""
    if value is None:
        raise ValueError("nothing compares with None: use pc.field(name).is_null() or .is_valid()")
    if operator in ("in", "not in") and isinstance(value, (str, bytes)):
        raise ValueError(f"{operator!r} takes a list of values")


def _as_stored(term: tuple[str, str, Any], schema: pa.Schema) -> tuple[str, str, Any]:
    """A float32 column holds 0.1 rounded, so compare it with 0.1 rounded."""
    column, operator, value = term
    if column not in schema.names or schema.field(column).type != pa.float32():
        return term

    def rounded(each: Any) -> Any:
        return float(np.float32(each)) if isinstance(each, float) else each

    return column, operator, list(map(rounded, value)) if "in" in operator else rounded(value)


def _expression(filters: Any, source: BaseSource) -> tuple[pc.Expression, list[str]]:
    """Return the filters as an expression that fits the source, and the columns that it reads."""
    if isinstance(filters, pc.Expression):
        test, text = filters, str(filters)  # an expression does not list its columns
        if "FieldPath(" in text:
            raise InputError(f"the filter {text} picks a column by number. Use pc.field(name).")
        columns = [name for name in source.schema.names if name in text]
        columns = [name for name in columns if name not in source.problems]
    else:
        try:
            groups = [filters] if isinstance(filters[0][0], str) else filters
            columns = list(dict.fromkeys(column for group in groups for column, _, _ in group))
            for group in groups:
                for _, operator, value in group:
                    _check_value(operator, value)
            groups = [[_as_stored(term, source.schema) for term in group] for group in groups]
            test = pq.filters_to_expression(groups)
        except (pa.ArrowException, TypeError, ValueError, LookupError, OverflowError) as error:
            raise ArgumentTypeError(
                "filters must be a pyarrow.compute expression, or a list of tuples such as "
                f"[('year', '>=', 2020)], not {filters!r} ({error})."
            ) from error
    require_columns(source, columns)

    def failure(names: Sequence[str]) -> Exception | None:
        try:
            arrays = [pa.nulls(0, field.type) for field in select(source.schema, names)]
            _passing(pa.RecordBatch.from_arrays(arrays, list(names)), names, test)
        except (pa.ArrowException, TypeError) as error:
            return error
        return None

    if (problem := failure(columns)) is not None:
        kinds = ", ".join(f"{field.name} is {field.type}" for field in list(source.schema)[:20])
        raise InputError(
            f"the filter {test} does not fit {source.name}: {str(problem).splitlines()[0]}. "
            f"Compare each column with a value of its own type: {kinds}."
        )
    if isinstance(filters, pc.Expression):  # a name may be in the text by chance
        for name in list(columns):
            if failure(others := [each for each in columns if each != name]) is None:
                columns = others
    return test, columns
