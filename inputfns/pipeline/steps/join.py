"""`join`: each row gains the columns of the one row of a table that has its key.

The table is read into memory once, as a `SideTable`, and a `KeyIndex` finds its rows. Those count
from 1, and row 0 holds the fills. So a missing key needs no special case: it gathers row 0.

A join keeps every row and runs on each block, unless `missing="drop"` makes it a step that is run
once.
"""

from __future__ import annotations

import dataclasses
import datetime
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError, listed, suggest
from inputfns.pipeline.columns import casts, nullable, ops
from inputfns.pipeline.columns.encoding import Encoder, ids_of
from inputfns.pipeline.columns.fields import FieldSpec, most_specific
from inputfns.pipeline.columns.groups import ColumnGroup, Unpacker
from inputfns.pipeline.columns.layout import Naming
from inputfns.pipeline.columns.ops import Column, Columns
from inputfns.pipeline.steps.base import Chain, Step
from inputfns.pipeline.steps.chunks import Chunk, checksum_of, row_sizes
from inputfns.sources.arrays import aligned_empty

_MOST_CODED_TEXTS = 1 << 16  # A column with more distinct texts is gathered as plain text.
_MOST_SLOTS_A_KEY = 4  # Integer keys that are spread more thinly than this are hashed.


class Join(Step):
    """Adds the table's columns. `missing` is "error", "drop", or a dict of fills by column."""

    keeps_or_drops = True

    def __init__(self, before: Chain, table: SideTable, missing: str | Mapping) -> None:
        self.is_run_once = missing == "drop"
        super().__init__(before, f"join(on {', '.join(table.on)})")
        if self.is_run_once:
            self.require_counted_rows()
        self.table, self._missing = table, missing
        # For each column of the key: its index and its field, before this step.
        self._keys = [self.key_field(name, "on") for name in table.on]
        for (_, field), table_field in zip(self._keys, table.key_fields, strict=True):
            if field.name in before.id_columns:
                raise InputError(
                    f"join is on {field.name!r}, which holds ids here, while the table has values.",
                    "Join first, and encode afterwards.",
                )
            if field.is_string != table_field.is_string:
                raise InputError(
                    f"the key {field.name!r} is {casts.dtype_name(field.dtype)} in {before.name}, "
                    f"but {casts.dtype_name(table_field.dtype)} in {table.name}.",
                    f"Give both one type, with dtypes={{{field.name!r}: ...}}.",
                )
            if field.unit != table_field.unit:
                raise InputError(
                    f"the key {field.name!r} counts time in {field.unit!r} in {before.name}, but "
                    f"in {table_field.unit!r} in {table.name}.",
                    f"Give both the same dtypes={{{field.name!r}: ...}}. For that, pass the table "
                    "as an input, such as arrow_input_fn(table, dtypes=...).",
                )
        columns_before = {field.column for field in before.fields}
        if clashes := sorted(columns_before.intersection(field.column for field in table.fields)):
            raise InputError(
                f"{before.name} and {table.name} both have {listed(clashes)}.",
                "Rename or leave out those columns on one side, or add them to `on`.",
            )
        self.fields = [*before.fields, *table.fields]
        self.naming = Naming({**table.naming.keys, **before.naming.keys}, before.naming.bare)
        self.vocabularies, self.takes_nulls = table.vocabularies, table.on
        self.row_bytes, self.table_digest = table.row_bytes, table.digest

    def apply(self, chunk: Chunk) -> Columns:
        """Return the chunk's columns, and then the table's for each row's key.

        `rows` has the table's row for each, or 0 if it lacks the key. As `missing` says, such a key
        is an error, drops its row, or gets the fills.
        """
        columns = chunk.columns
        rows = self.table.rows_of([columns[index] for index, _ in self._keys])
        if not isinstance(self._missing, Mapping) and not rows.all():
            if self._missing == "error":
                raise self._missing_key(chunk, int(np.argmin(rows)))
            kept = np.flatnonzero(rows)
            columns, rows = ops.gather(columns, kept), rows[kept]
        return [*columns, *self.table.take(rows)]

    def kept_rows(self, chunk: Chunk) -> np.ndarray | None:
        if self._missing != "drop":
            return None
        return np.flatnonzero(self.table.rows_of([chunk.columns[at] for at, _ in self._keys]))

    def _missing_key(self, chunk: Chunk, row: int) -> InputError:
        key = _shown([chunk.columns[index] for index, _ in self._keys], row, self.table.on)
        where = f", as at {chunk.location.at(row)}" if chunk.location else ""
        return InputError(
            f"{self.table.name} has no row with {key}{where}.",
            "Pass missing='drop' to leave such rows out, or missing={column: fill, ...} to fill "
            "the table's columns.",
            path=chunk.location.path if chunk.location else None,
        )

    def settings(self) -> str:
        return f"{self.call} of a table with the digest {self.table.digest}"


class SideTable:
    """A table in memory, with an index of its keys. Row 0 stands for a missing key.

    `on` names the columns of the key. `fills` is the dict that was passed as `missing`, or None if
    a missing key is an error or drops its row.

    Attributes:
        fields: The columns that a join adds.
        columns: Those columns, each after a first row for a missing key.
        digest: Of its keys, its values and its fills.
    """

    def __init__(self, table: Chain, on: Sequence[str], fills: Mapping[str, object] | None) -> None:
        self.name, self.naming, self.on = f"the table of join ({table.name})", table.naming, on
        self.has_fills = fills is not None
        if not on:
            raise InputError("on is empty.", "Name the column of the key.")
        by_name = {field.name: field for field in table.fields}
        for name in on:
            if name not in by_name or by_name[name].dims or name in table.id_columns:
                raise InputError(
                    f"{table.name} has no column {name!r} with one plain value in each row.",
                    f"The key must have that name on both sides, and not be encoded. For an "
                    f"index, call reset_index(). "
                    f"{suggest(name, by_name)}",
                )
        self.key_fields = [by_name[name] for name in on]
        self.fields = [
            dataclasses.replace(field.as_made(), is_from_step=True)
            for field in table.fields
            if field.name not in on
        ]
        for name in set(fills or ()) - {name for field in self.fields for name in field.names}:
            choices = suggest(name, [field.name for field in self.fields])
            raise InputError(f"missing names {name!r}, which the join does not add.", choices)
        self.vocabularies = {name: table.vocabularies[name] for name in table.id_columns}
        parts = [chunk.columns for chunk in table.chunks("Reading the table of join")]
        if not parts:
            raise InputError(f"{table.name} has no rows to join.", "Check its data and filters.")
        columns = dict(zip(by_name, nullable.concatenated(parts), strict=True))
        whole = Chunk(list(columns.values()))
        self.digest = f"{checksum_of(whole.columns):08x}" + ("" if fills is None else repr(fills))
        self.row_bytes = float(row_sizes(whole.columns, table.fields).mean())
        self.index = KeyIndex([columns[name] for name in on], self.key_fields, self.name)
        self.columns = [
            nullable.concatenated([[_fill_row(field, fills)], [columns[field.name]]])[0]
            for field in self.fields
        ]

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_gathering"}

    def rows_of(self, keys: Columns) -> np.ndarray:
        """Return the table's row for each key, counted from 1, or 0 where it has none."""
        return self.index.rows_of(keys)

    def take(self, rows: np.ndarray) -> Columns:
        """Return the columns of `fields` for these rows, as `rows_of` numbers them."""
        unpacker, tables, others = self._gathering
        from_records = iter(unpacker.take(tables, rows))
        return [
            others[at](rows) if at in others else next(from_records)
            for at in range(len(self.fields))
        ]

    @functools.cached_property
    def _gathering(
        self,
    ) -> tuple[Unpacker, list[np.ndarray], dict[int, Callable[[np.ndarray], Column]]]:
        """What `take` needs: an unpacker, its tables of records, and gatherers for other columns.

        Numbers lie side by side in records, so that a row costs one cache miss. Text, lists and
        columns with nulls each have a function that gathers them, by the column's index.
        """
        numeric = [at for at, column in enumerate(self.columns) if isinstance(column, np.ndarray)]
        fields = [self.fields[at].alone() for at in numeric]
        schema = pa.schema({field.name: pa.null() for field in fields})
        group = ColumnGroup(fields, range(len(fields)), schema)
        rows = len(self.columns[0]) if self.columns else 0
        tables = [aligned_empty((rows, table.width), np.uint8) for table in group.tables]
        group.pack([self.columns[at] for at in numeric], tables)
        others = {at: _gatherer(each) for at, each in enumerate(self.columns) if at not in numeric}
        return Unpacker(fields, [group]), tables, others


def _gatherer(column: pa.Array) -> Callable[[np.ndarray], Column]:
    """Return a function that gathers a column's rows. Text of few distinct values gives codes."""
    if nullable.has_nulls(column):
        return column.take
    if pa.types.is_large_binary(column.type):
        codes, texts = ops.codes_of(column.dictionary_encode())
        if len(texts) <= _MOST_CODED_TEXTS:
            return lambda rows: ops.coded(ops.take_codes(codes, rows), texts)
    return ops.gatherer(ops.plain(column))


def _fill_row(field: FieldSpec, fills: Mapping[str, object] | None) -> Column:
    """Return a field's row 0, which a missing key gets.

    It holds the field's fill, or a null if `fills` has none for it. For ragged lists, any fill
    means an empty list. If `fills` is None, the row is never used, and is a blank.
    """
    fill, blank = most_specific(fills or {}, field.names), field.empty(1)
    if fills is None or (None in field.dims and fill is not None):
        return blank
    if None in field.dims:
        return blank.take(pa.nulls(1, pa.int64()))
    flat, levels = ops.unwrap(nullable.as_arrow(blank))
    if fill is None:
        return ops.wrap(pa.nulls(len(flat), flat.type), levels)
    is_time = isinstance(fill, (datetime.date, np.datetime64))
    value = casts.fill_value(
        field.name, fill, field.dtype, field.unit, pa.timestamp("us") if is_time else pa.null()
    )
    if field.is_array:
        return np.full((1, *field.shape), value, field.dtype)
    return ops.wrap(pa.array([value] * len(flat), flat.type), levels)


class KeyIndex:
    """Finds the row that has a key of one or more columns. Rows count from 1, and 0 means none.

    Each column's distinct values get ids. The ids of two columns make one number, and the distinct
    numbers get ids again. As all keys differ, the last ids follow the order of the rows:

        key                      (a, x)  (a, y)  (b, x)
        ids of the values         1, 1    1, 2    2, 1
        pair, 3 * first + second   4       5       7
        id of the pair             1       2       3

    The factor 3 is the number of the second column's ids, with 0. The key (b, y) makes the pair 8,
    which has no id. A third column would be paired with the ids of these pairs.
    """

    def __init__(self, keys: Columns, fields: Sequence[FieldSpec], name: str) -> None:
        self._fields = fields
        self._of_values, self._of_pairs = list[_Ids](), list[_Ids]()
        ids = self._ids(keys, is_learning=True)
        rows = np.flatnonzero(ids)  # A null key is never found.
        if len(rows) > ids.max():
            # There are fewer ids than keys. The first repeat is where the ids stop counting up.
            second = int(rows[np.argmax(ids[rows] != np.arange(1, len(rows) + 1))])
            raise InputError(
                f"{name} has {_shown(keys, second, [field.name for field in fields])} in row "
                f"{int(np.argmax(ids == ids[second])):,}, and again in row {second:,}.",
                "A join needs one row for each key. Drop the repeats, or add a column to `on`.",
            )
        # A row with a null key has no id, so ids and rows then differ, and need a table.
        self._rows = None if len(rows) == len(ids) else np.concatenate([[0], rows + 1])

    def rows_of(self, keys: Columns) -> np.ndarray:
        ids = self._ids(keys, is_learning=False)
        return ids if self._rows is None else self._rows[ids]

    def distinct_keys(self) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray | None]:
        """Return the index as plain arrays, from which a served model builds its own.

        They are each column's values in the order of their ids, the pairs likewise, and the row of
        each last id. That is None if the ids are the rows.
        """
        of_values, of_pairs = (
            [each.distinct.to_numpy(zero_copy_only=False) for each in numberings]
            for numberings in (self._of_values, self._of_pairs)
        )
        return of_values, of_pairs, self._rows

    def _ids(self, keys: Columns, is_learning: bool) -> np.ndarray:
        """Return the id of each whole key, or 0 if a part of it is null or the key is unknown.

        `_of_values` numbers the values of each column, and `_of_pairs` the pairs that each column
        after the first makes with the ids so far. With `is_learning`, these are the table's own
        keys, and both lists are filled on the way.
        """
        ids = np.zeros(0, np.int64)
        for number, (column, field) in enumerate(zip(keys, self._fields, strict=True)):
            values = _comparable(column, field)
            if is_learning:
                self._of_values.append(_Ids(values))
            next_ids = self._of_values[number].of(values)
            if number:
                pairs = pa.array(
                    ids * self._of_values[number].size + next_ids, mask=(ids == 0) | (next_ids == 0)
                )
                if is_learning:
                    self._of_pairs.append(_Ids(pairs))
                next_ids = self._of_pairs[number - 1].of(pairs)
            ids = next_ids
        return ids


class _Ids:
    """Numbers distinct values from 1, in the order in which they first come.

    Any other value, and a null, has the id 0. Integers that lie close together are looked up in an
    array of *slots*, by their distance from the lowest. The values 12, 10, 13 have the slots `[2,
    0, 1, 3, 0]`, of which the last serves every number out of range.
    """

    def __init__(self, values: pa.Array) -> None:
        distinct = self.distinct = pc.unique(pc.drop_null(ops.plain(values)))
        self.size, self._encoder = len(distinct) + 1, Encoder(distinct)
        self._slots: np.ndarray | None = None
        if distinct.type == pa.int64() and len(distinct):
            numbers = distinct.to_numpy()
            self._low, span = int(numbers.min()), int(numbers.max()) - int(numbers.min()) + 1
            if span <= _MOST_SLOTS_A_KEY * len(numbers):  # Close numbers need no hashing.
                self._slots = np.zeros(span + 1, np.min_scalar_type(self.size))
                self._slots[numbers - self._low] = np.arange(1, self.size)

    def of(self, values: pa.Array) -> np.ndarray:
        """Return the id of each value, as int64.

        `_slots` has the ids of integers from `_low` on. Without it, `_encoder` hashes the values.
        """
        if values.null_count:
            ids = np.zeros(len(values), np.int64)
            ids[ops.numbers_of(values.is_valid())] = self.of(values.drop_null())
            return ids
        if ops.is_coded(values) and len(values.dictionary) <= len(values):
            codes, texts = ops.codes_of(values)
            return ops.take_codes(self.of(texts), codes)
        if self._slots is None:
            return ids_of(self._encoder, ops.plain(values))
        slots = (ops.numbers_of(values) - self._low).view(np.uint64)  # Too low becomes too high.
        slots = np.minimum(slots, len(self._slots) - 1).view(np.int64)
        return ops.take_codes(self._slots, slots).astype(np.int64)


def _comparable(column: Column, field: FieldSpec) -> pa.Array:
    """Return text as it is, and numbers as int64. NaN is a null, as it is in pandas."""
    if field.is_string:
        return column
    values = nullable.as_arrow(column)
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
    try:
        return values.cast(pa.int64())
    except pa.ArrowInvalid as error:
        raise InputError(
            f"the key {field.name!r} must be text, or whole numbers that int64 holds: {error}.",
            f"Read it as text on both sides, with dtypes={{{field.name!r}: 'string'}}.",
        ) from None


def _shown(keys: Columns, row: int, names: Sequence[str]) -> str:
    """Return one row's key for a message, such as "shop=3 and day='mon'"."""
    values = (nullable.as_arrow(column[row : row + 1])[0].as_py() for column in keys)
    texts = (each.decode(errors="replace") if isinstance(each, bytes) else each for each in values)
    return " and ".join(f"{name}={each!r}" for name, each in zip(names, texts, strict=True))
