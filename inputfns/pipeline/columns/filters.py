"""The `filters` argument: tells which rows pass.

Filters come as a `pyarrow.compute` expression or as tuples, and tuples are turned into an
expression. A filter is tried on an empty table when it is made, so a wrong column, and most
wrong types, are reported before any row is read. Inputs and shards both use this module, so they
keep the same rows.
"""

from __future__ import annotations

import functools
import numbers
import operator
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.pipeline.columns.fields import column_of
from inputfns.pipeline.options import Filters
from inputfns.sources.base import BaseSource, require_columns
from inputfns.sources.schemas import is_padded_number, takeable

_ROW_NUMBER = "__inputfns_row__"
_RELATIONS: dict[str, Callable[..., pc.Expression]] = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda field, values: field.isin(values),
    "not in": lambda field, values: ~field.isin(values) & field.is_valid(),
}


class RowFilter:
    """One filter, checked against a source's schema.

    Attributes:
        columns: The columns that must be read to apply it.
    """

    def __init__(self, filters: Filters, source: BaseSource) -> None:
        self._schema = schema = source.schema
        self._as_numbers: set[str] = set()
        """Columns of text such as "01", from the folder month=01, to be compared as numbers."""
        if isinstance(filters, pc.Expression):
            self._test, text = filters, str(filters)  # an expression does not list its columns
            if "FieldPath(" in text:
                raise InputError(
                    f"the filter {text} picks a column by number.", "Use pc.field(name)."
                )
            self.columns = [n for n in schema.names if n in text and n not in source.problems]
            for name in filter(lambda name: is_padded_number(schema.field(name)), self.columns):
                if _compares_with_number(name, text):
                    self._as_numbers.add(name)
        else:
            self._test, self.columns = _from_tuples(filters, schema)
        require_columns(source, self.columns)
        if (problem := self._failure(self.columns)) is not None:
            kinds = ", ".join(f"{field.name} is {field.type}" for field in list(schema)[:20])
            raise InputError(
                f"the filter {self._test} does not fit {source.name}: "
                f"{str(problem).splitlines()[0]}.",
                f"Compare each column with a value of its own type: {kinds}.",
            )
        if isinstance(filters, pc.Expression):
            # A name may be in the text by chance, so drop each column that the filter works
            # without.
            for name in list(self.columns):
                if self._failure(others := [n for n in self.columns if n != name]) is None:
                    self.columns = others

    def passing(self, rows: pa.RecordBatch, place: str) -> np.ndarray:
        """Return the indices of the rows that pass. `place` names the first row, for an error."""
        try:
            return self._passing(
                {name: self._typed(rows, name) for name in self.columns}, len(rows)
            )
        except pa.ArrowException as error:
            raise InputError(
                f"the filter {self._test} fails on the rows from {place}: {error}.",
                "Compare each column with a value of its own type, such as pa.scalar(1, 'uint64').",
            ) from error

    def _typed(self, rows: pa.RecordBatch, name: str) -> pa.Array:
        """Return a column of the rows, with the schema's type if it has none of its own.

        A chunk of examples that come from Python has no type where all its values are None.
        """
        column = rows.column(name)
        is_untyped = pa.types.is_null(column.type)
        return pa.nulls(len(rows), self._schema.field(name).type) if is_untyped else column

    def _passing(self, columns: dict[str, pa.Array], count: int) -> np.ndarray:
        """Return the ascending numbers of the rows that pass, out of `count` rows.

        `_test` is the filter as an expression, and `columns` holds the columns that it reads.
        Arrow returns the rows that pass and no mask, so a column of row numbers goes along.
        """
        arrays = {
            name: array.cast(pa.int64()) if name in self._as_numbers else takeable(array)
            for name, array in columns.items()
        }
        table = pa.table({**arrays, _ROW_NUMBER: np.arange(count)})
        return np.sort(table.filter(self._test).column(_ROW_NUMBER).to_numpy())

    def _failure(self, names: Sequence[str]) -> Exception | None:
        """Return the error that the filter gives on an empty table of these columns, if any."""
        try:
            self._passing({name: pa.nulls(0, self._schema.field(name).type) for name in names}, 0)
        except (pa.ArrowException, TypeError) as error:
            return error
        return None


def names_tested(filters: Any, known: Collection[str]) -> list[str]:
    """Return those of the known names that the filters mention.

    An expression does not list its columns, so its text is searched for whole names. Quoted values
    and names of functions do not count.
    """
    if isinstance(filters, pc.Expression):
        text = re.sub(r'"[^"]*"', "", str(filters))
        return [name for name in known if re.search(rf"(?<![\w.]){re.escape(name)}(?![\w(])", text)]
    return [name for name in _from_tuples(filters, pa.schema([]))[1] if name in known]


def _compares_with_number(name: str, text: str) -> bool:
    """Tell whether the text of an expression compares this column with a number.

    It looks for the forms `(month < 2)`, `(2 > month)` and `is_in(month, {value_set=int64:`.
    """
    column = re.escape(name)
    forms = rf"\({column} \S+ -?\d", rf"\d \S+ {column}\)", rf"is_in\({column}, \{{value_set=u?int"
    return any(re.search(form, text) for form in forms)


def _from_tuples(filters: Any, schema: pa.Schema) -> tuple[pc.Expression, list[str]]:
    """Return the expression that a list of tuples stands for, and the columns that it reads.

    All the tuples of a list must hold. Of a list of such lists, one must hold: with the tuples a, b
    and c, `[[a, b], [c]]` means (a and b) or c.
    """
    try:
        groups = [filters] if isinstance(filters[0][0], str) else filters
        columns = list(dict.fromkeys(column_of(a, schema) for group in groups for a, _, _ in group))
        tests = [
            functools.reduce(operator.and_, (_term(a, b, c, schema) for a, b, c in group))
            for group in groups
        ]
        return functools.reduce(operator.or_, tests), columns
    except (
        pa.ArrowException,
        TypeError,
        ValueError,
        LookupError,
        OverflowError,
        AttributeError,
    ) as error:
        raise ArgumentTypeError(
            "filters must be a pyarrow.compute expression, or a list of tuples such as "
            f"[('year', '>=', 2020)], not {filters!r} ({error})."
        ) from error


def _term(column: str, relation: str, value: Any, schema: pa.Schema) -> pc.Expression:
    """Return the expression for one tuple, such as `("year", ">=", 2020)`.

    pyarrow accepts some values and then matches the wrong rows. Those are refused here, or brought
    to the column's type.
    """
    is_list = relation in ("in", "not in")
    if value is None:
        raise ValueError("nothing compares with None: use pc.field(name).is_null() or .is_valid()")
    if is_list and isinstance(value, (str, bytes)):
        raise ValueError(f"{relation!r} takes a list of values")
    if relation not in _RELATIONS:
        raise ValueError(f"{relation!r} is none of {listed(_RELATIONS)}")
    values, field = list(value) if is_list else [value], pc.field(column)
    if column_of(column, schema) != column:
        field = pc.field(*column.split("."))
    if column in schema.names:
        stored = schema.field(column)
        if stored.type == pa.float32():  # it holds 0.1 rounded, so compare it with 0.1 rounded
            values = [float(np.float32(v)) if isinstance(v, float) else v for v in values]
        if pa.types.is_timestamp(stored.type) or pa.types.is_date(stored.type):
            values = [
                pa.scalar(v).cast(stored.type).as_py() if isinstance(v, str) else v for v in values
            ]
        if is_padded_number(stored) and any(isinstance(v, numbers.Real) for v in values):
            field = field.cast(pa.int64())
    return _RELATIONS[relation](field, values if is_list else values[0])
