"""The ops of the built-in steps and options. `functions.py` has those of users' functions.

A served step works on a dict of `Value`s by column name. It is told which of its columns are
*wanted*, and says which columns it *needs* to make those. So a request carries nothing that only a
label or a filter uses. A served step must give a row the values that it gets in training.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import tensorflow as tf

from inputfns.errors import InputError
from inputfns.pipeline.columns.encoding import known_of, null_id_of
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.nullable import has_nulls
from inputfns.pipeline.steps.base import Step
from inputfns.pipeline.steps.join import Join
from inputfns.pipeline.steps.windows import Windows
from inputfns.serving.iso_times import counted_time
from inputfns.serving.requests import RawColumn
from inputfns.serving.values import (
    AnyTensor,
    Value,
    arrays_of,
    checked,
    null_flags,
    on_flat,
    tensor_of,
    tf_dtype,
)
from inputfns.tensors.lookup import TensorLookup
from inputfns.tensors.tables import KeyFinder, StoredArray

Values = dict[str, Value]

_OUTER_SPACES = r"^[\s\p{Z}]+|[\s\p{Z}]+$"


class ServedStep:
    """The base of the served steps. It passes columns on unchanged, as a filter or a cache does.

    Attributes:
        step: The step of the chain that this one stands for.
        wanted: The columns of its result that the features depend on.
        needed: The columns that it must be given to make those.
    """

    def __init__(self, step: Step, wanted: Collection[str]) -> None:
        self.step, self.wanted = step, wanted
        self.needed: Collection[str] = wanted

    def __call__(self, values: Values) -> Values:
        return values


def decoded(value: Value, column: RawColumn, field: FieldSpec) -> Value:
    """Return a column of a request as the input decodes it, under `dtypes` and `nulls`.

    Times that came as text are parsed, text is trimmed if the file's was, and NaN becomes a null if
    it has a fill. Then the column is cast and filled. Nulls without a fill stay flagged, since a
    later `encode` or `join` may still deal with them.

    `column` describes the column as it is sent, and `field` as the steps are to get it.
    """
    tensor, nulls = value
    if (unit := column.unit) and tensor.dtype == tf.string:
        nulls = _either(nulls, on_flat(lambda texts: tf.equal(texts, ""), tensor))
        tensor = on_flat(lambda texts: counted_time(texts, unit, column.name), tensor)
    if column.is_trimmed:
        tensor = on_flat(lambda texts: tf.strings.regex_replace(texts, _OUTER_SPACES, ""), tensor)
    if column.takes_nan:
        nulls = _either(nulls, on_flat(tf.math.is_nan, tensor))
    if tensor.dtype != tf_dtype(field):
        if nulls is not None:
            # A null's NaN or empty text would fail the cast.
            tensor = _filled(tensor, nulls, "0" if tensor.dtype == tf.string else 0)
        tensor = on_flat(lambda given: exact_cast(given, tf_dtype(field), field.name), tensor)
    if nulls is None or field.fill is None:
        return Value(tensor, nulls)
    return Value(_filled(tensor, nulls, field.fill))


def _either(one: AnyTensor | None, other: AnyTensor) -> AnyTensor:
    """Return flags that are set where either's are. `one` is None if it has no flags."""
    return other if one is None else on_flat(tf.logical_or, one, other)


def _filled(tensor: AnyTensor, nulls: AnyTensor, fill: object) -> AnyTensor:
    """Return the tensor with `fill` wherever a flag of `nulls` is set."""
    blank = (
        tf.constant(fill, tensor.dtype)
        if tensor.dtype == tf.string
        else tf.cast(fill, tensor.dtype)
    )
    return on_flat(lambda values, is_null: tf.where(is_null, blank, values), tensor, nulls)


def exact_cast(values: tf.Tensor, dtype: tf.DType, name: str) -> tf.Tensor:
    """Return the values in another type. As in the input, a cast to an integer must be exact.

    So 2.0 becomes 2, and 2.5 fails the request, with a message that names the column `name`.
    """
    if dtype == tf.string:
        return tf.strings.as_string(values)
    message = f"column {name!r} holds a value that is no {dtype.name}."
    if values.dtype == tf.string:
        if dtype == tf.bool:
            is_bad = ~tf.strings.regex_full_match(values, "(?i)true|1|false|0")
            return checked(tf.strings.regex_full_match(values, "(?i)true|1"), is_bad, message)
        values = tf.strings.to_number(values, tf.int64 if dtype.is_integer else tf.float64)
    result = tf.cast(values, dtype)
    if dtype.is_floating or dtype.is_complex:
        return result
    return checked(result, tf.not_equal(tf.cast(result, values.dtype), values), message)


class ServedEncode(ServedStep):
    """Replaces values with their ids. A null gets the null's id, and so is a null no longer."""

    def __init__(self, step: Step, wanted: Collection[str]) -> None:
        super().__init__(step, wanted)
        tables = {name: table for name, table in step.vocabularies.items() if name in wanted}
        # Columns that share a vocabulary share its lookup too.
        lookups = {table: TensorLookup(*known_of(table)) for table in tables.values()}
        self._lookups = {
            name: (lookups[table], null_id_of(table)) for name, table in tables.items()
        }

    def __call__(self, values: Values) -> Values:
        values = dict(values)
        for name, (lookup, null_id) in self._lookups.items():
            ids, nulls = lookup(values[name].tensor), values[name].nulls
            values[name] = Value(ids if nulls is None else _filled(ids, nulls, null_id))
        return values


class ServedJoin(ServedStep):
    """Adds the wanted columns of a joined table, whose arrays the export holds.

    It finds each key's row as `KeyIndex` does in `pipeline/steps/join.py`. Rows count from 1, and
    row 0 stands for a missing key. If none of the table's columns is wanted, no key is needed.

    Attributes:
        _columns: For each wanted column of the table: its field, its values and row splits, and
            its null flags or None. The attributes below are set only if there is such a column.
        _of_values: For each column of the key, a finder from a value to its id.
        _of_pairs: For each later column of the key, a finder from a pair of ids to one id.
        _sizes: For each column of the key, how many ids it has, counting 0.
        _rows: The table's row for each id of a whole key, or None if those ids are the rows.
    """

    def __init__(self, step: Join, wanted: Collection[str]) -> None:
        super().__init__(step, wanted)
        table = self._table = step.table
        self._columns = {}
        for field, column in zip(table.fields, table.columns, strict=True):
            if field.name in wanted:
                flags = StoredArray(null_flags(column, field)) if has_nulls(column) else None
                self._columns[field.name] = (
                    field,
                    [*map(StoredArray, arrays_of(column, field))],
                    flags,
                )
        self.needed = {*wanted, *(table.on if self._columns else ())} - set(self._columns)
        if self._columns:
            of_values, of_pairs, rows = table.index.distinct_keys()
            self._of_values, self._of_pairs = map(_finders, (of_values, of_pairs))
            self._sizes = [len(keys) + 1 for keys in of_values]
            self._rows = None if rows is None else StoredArray(rows)

    def __call__(self, values: Values) -> Values:
        if not self._columns:
            return values
        values, rows = dict(values), self._rows_of([values[name] for name in self._table.on])
        for name, (field, stored, flags) in self._columns.items():
            table_values, *splits = (each.tensor() for each in stored)
            # The values and their null flags have the same splits, and are gathered alike.
            tensor, nulls = (
                None
                if innermost is None
                else tf.gather(tensor_of(iter([innermost, *splits]), field.dims), rows)
                for innermost in (table_values, flags and flags.tensor())
            )
            values[name] = Value(tensor, nulls)
        return values

    def _rows_of(self, keys: Sequence[Value]) -> tf.Tensor:
        """Return the table's row for each key. `keys` has a `Value` for each column of the key.

        A key that the table lacks gives 0 if the join has fills, and otherwise fails the request.

        Each column of the key is looked up alone, for an id from 1, or 0 if it is unknown or null.
        Two ids then make one number, which is looked up in turn. If the second column has 3
        distinct values, and so 4 ids, the ids 2 and 3 make 2 * 4 + 3 = 11.
        """
        ids = None
        for index, (key, nulls) in enumerate(keys):
            comparable = key if key.dtype == tf.string else tf.cast(key, tf.int64)
            found_ids = self._of_values[index].find(comparable, np.int64(0))
            if key.dtype.is_floating:
                # A key such as 2.5 must not match the 2 that it was cast to.
                nulls = _either(nulls, tf.not_equal(tf.cast(comparable, key.dtype), key))
            found_ids = found_ids if nulls is None else _filled(found_ids, nulls, 0)
            if ids is not None:
                found_ids = self._of_pairs[index - 1].find(
                    ids * self._sizes[index] + found_ids, np.int64(0)
                )
            ids = found_ids
        rows = ids if self._rows is None else tf.gather(self._rows.tensor(), ids)
        if self._table.has_fills:
            return rows
        is_missing = tf.equal(rows, 0)
        missing = [tf.boolean_mask(key.tensor, is_missing) for key in keys]
        return checked(
            rows, is_missing, f"the joined table has no row for {list(self._table.on)} =", *missing
        )


def _finders(all_keys: Sequence[np.ndarray]) -> list[KeyFinder]:
    """Return a finder for each array of distinct keys, which numbers them from 1."""
    return [KeyFinder(keys, np.arange(1, len(keys) + 1)) for keys in all_keys]


class ServedWindows(ServedStep):
    """Serves `fn.windows`. Each row of a request is already one window.

    The steps before this one expect plain rows. So `Preprocessing` calls `as_rows` before the first
    step, and `as_windows` in this step's turn. `length` is None if windows vary in length.
    """

    step: Windows

    def __init__(self, step: Windows, wanted: Collection[str]) -> None:
        super().__init__(step, wanted)
        self.length = None if step.shape.min_length else step.shape.length
        if not set(wanted) - set(step.by):
            raise InputError(f"no feature depends on the rows of {step.call}.", "Leave it out.")

    def as_rows(self, values: Values, single: Collection[str]) -> tuple[Values, tf.Tensor]:
        """Return a request's columns as plain rows, and the length of each window.

        The columns in `single` have one value for each window, which is repeated. The windows
        `[[1, 2], [3]]` of the users `["a", "b"]` give the rows `[1, 2, 3]` of the users
        `["a", "a", "b"]`, and the lengths `[2, 1]`.
        """
        windowed = next(value.tensor for name, value in values.items() if name not in single)
        if isinstance(windowed, tf.RaggedTensor):
            lengths, most = windowed.row_lengths(), self.step.shape.length
            is_bad = lengths > most
            for name in set(values) - set(single):
                is_bad |= values[name].tensor.row_lengths() != lengths
            message = f"the columns of a window must have one length, of at most {most}."
            lengths = checked(lengths, is_bad, message)
        else:
            lengths = tf.fill(tf.shape(windowed)[:1], np.int64(self.length or 0))

        def rows(name: str, tensor: AnyTensor | None) -> AnyTensor | None:
            if tensor is None or name in single:
                return None if tensor is None else tf.repeat(tensor, lengths, axis=0)
            if isinstance(tensor, tf.RaggedTensor):
                return tensor.values
            return tf.reshape(tensor, [-1, *tensor.shape[2:]])

        columns = {
            name: Value(*(rows(name, each) for each in pair)) for name, pair in values.items()
        }
        return columns, lengths

    def as_windows(self, values: Values, lengths: tf.Tensor) -> Values:
        """Return the wanted columns as windows again, of the `lengths` that `as_rows` gave.

        A column of `by`, by which the rows were grouped, keeps one value for each window.
        """

        def windows(name: str, tensor: AnyTensor | None) -> AnyTensor | None:
            if tensor is None or name in self.step.by:
                return (
                    None
                    if tensor is None
                    else tf.gather(tensor, tf.cumsum(lengths, exclusive=True))
                )
            if self.length is None:
                return tf.RaggedTensor.from_row_lengths(tensor, lengths)
            if isinstance(tensor, tf.RaggedTensor):
                return tf.RaggedTensor.from_uniform_row_length(tensor, self.length)
            return tf.reshape(tensor, [-1, self.length, *tensor.shape[1:]])

        return {
            name: Value(*(windows(name, each) for each in values[name])) for name in self.wanted
        }
