"""Makes one schema out of those of many files, and brings each file's rows to it.

`unify` is called when a source is opened. It matches columns by name, and widens each to a common
type, going by the files' types alone. A column without such a type does not stop the source: its
error is kept in `problems`, and raised only if the column is selected. `conform` is then called on
each batch that is read, from any thread, and raises for a value that does not fit after all.

The module also has the questions about Arrow's types that all sources ask, and turns `key=value`
folders into columns. Throughout, `kind` is an Arrow type.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError
from inputfns.storage.file import File
from inputfns.support.casts import BadValue, check_cast

MAX_COLUMNS = 50_000
MAX_NESTING = 32

_CONVERSION_ERRORS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError)
_PADDED = {b"inputfns.padded_number": b""}  # the field metadata that `is_padded_number` looks for
_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_NULL = "__HIVE_DEFAULT_PARTITION__"  # a null, in the name of a folder
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # 18 digits always fit in int64


def check_width(count: int, name: str) -> None:
    if count > MAX_COLUMNS:
        raise InputError(
            f"{name} has {count:,} columns, and the limit is {MAX_COLUMNS:,}.",
            "Store a wide vector as one list column.",
        )


def check_depth(schema: pa.Schema, name: str) -> None:
    """Refuse a column nested so deep that a walk through its type would exhaust the stack.

    It is only a guard, so it allows four times `MAX_NESTING` levels of Arrow's types.
    """
    for field in schema:
        kinds = [field.type]
        for _ in range(4 * MAX_NESTING):
            kinds = [kind.field(index).type for kind in kinds for index in range(kind.num_fields)]
            if not kinds:
                break
        else:
            raise InputError(
                f"column {field.name!r} of {name} is nested more than {MAX_NESTING} deep, which is "
                "the limit.",
                "Write the file without it.",
            )


def unify(schemas: Iterable[tuple[str, pa.Schema]]) -> tuple[pa.Schema, dict[str, InputError]]:
    """Match the columns of (name, schema) pairs by name, and widen each to a common type.

    Returns the schema, and an error for each column that has no such type or that one schema has
    twice. A column that is int32 in one file and int64 in another becomes int64, but one that is a
    number and text gets an error. Columns come in the order in which they were first seen, and all
    are nullable.
    """
    fields: dict[str, pa.Field] = {}
    typed_by: dict[str, str] = {}  # the name of the schema that last widened each column
    problems: dict[str, InputError] = {}
    previous = None
    for name, schema in schemas:
        if previous is not None and schema.equals(previous):
            continue
        previous = schema
        check_width(len(schema), name)
        for column, count in Counter(schema.names).items():
            if count > 1:
                problems[column] = InputError(
                    f"{name} has {count} columns named {column!r}.",
                    "Rename them, or leave them out with columns=[...].",
                )
        for field in schema:
            known = fields.get(field.name)
            try:
                merged = field if known is None else _merge(known, field)
            except (*_CONVERSION_ERRORS, RecursionError):
                conflict = InputError(
                    f"column {field.name!r} is {fields[field.name].type} in "
                    f"{typed_by[field.name]} but {field.type} in {name}.",
                    "Write both with one type, or leave it out with columns=[...].",
                )
                problems.setdefault(field.name, conflict)
                continue
            if known is None or merged.type != known.type:
                fields[field.name], typed_by[field.name] = merged.with_nullable(True), name
    return pa.schema(fields.values()), problems


def lacking_columns(
    files: Iterable[tuple[str, Collection[str]]], known: pa.Schema
) -> dict[str, str]:
    """Return, for each `known` column that some file lacks, the name of the first such file.

    `files` gives each file's name and its columns.
    """
    lacking: dict[str, str] = {}
    names = set(known.names)
    for file, columns in files:
        lacking = dict.fromkeys(names.difference(columns), file) | lacking
    return lacking


def _merge(left: pa.Field, right: pa.Field) -> pa.Field:
    """Return a field of the type to which Arrow promotes both. Arrow raises if there is none."""
    if left.type == right.type:
        return left
    both = [pa.schema([each.with_type(map_type(each.type, _comparable))]) for each in (left, right)]
    return pa.unify_schemas(both, promote_options="permissive").field(0)


def map_type(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Return the type with `change` applied to each type inside its lists, maps and structs.

    `change` never sees those containers themselves. A `kind` that is none of them is passed to it.
    """

    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(map_type(field.type, change))

    if pa.types.is_struct(kind):
        return pa.struct(map(inner, kind))
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field), kind.keys_sorted)
    if pa.types.is_large_list(kind):
        return pa.large_list(inner(kind.value_field))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(inner(kind.value_field), getattr(kind, "list_size", -1))
    return change(kind)


def _without_view(kind: pa.DataType) -> pa.DataType:
    """Return the large string or binary type in place of a view, and other types as they are."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_view(kind.value_type), kind.ordered)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


def is_text(kind: pa.DataType) -> bool:
    """Tell whether the type is strings or bytes of varying length."""
    return _without_view(kind) in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def is_text_dictionary(kind: pa.DataType) -> bool:
    return pa.types.is_dictionary(kind) and is_text(kind.value_type)


def varies_in_size(kind: pa.DataType) -> bool:
    """Tell whether values may differ in size: the type holds text, or lists of no fixed length.

    A dictionary does not count, since its rows are codes of one size.
    """
    if isinstance(kind, pa.BaseExtensionType):
        return varies_in_size(kind.storage_type)
    if pa.types.is_fixed_size_list(kind) or pa.types.is_struct(kind):
        return any(varies_in_size(kind.field(at).type) for at in range(kind.num_fields))
    return is_text(kind) or pa.types.is_nested(kind)


def are_alike(one: pa.DataType, other: pa.DataType) -> bool:
    """Tell whether two types nest in the same way, and agree on which of their values are text.

    A list of int64 is like a list of float32, but not like a list of strings or a bare int64. The
    null type is like anything.
    """
    if one == other or pa.null() in (one, other):
        return True
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        types = {field.name: field.type for field in other}
        return {field.name for field in one} == types.keys() and all(
            are_alike(field.type, types[field.name]) for field in one
        )
    if one.num_fields == other.num_fields == 1 and not any(map(pa.types.is_struct, (one, other))):
        return are_alike(one.value_type, other.value_type)
    return not one.num_fields and not other.num_fields and is_text(one) == is_text(other)


def holds_dictionary(kind: pa.DataType) -> bool:
    """Tell whether the type is a dictionary, or has one at any depth."""
    return kind != map_type(kind, lambda each: pa.null() if pa.types.is_dictionary(each) else each)


def in_unit(kind: pa.DataType, unit: str) -> pa.DataType:
    """Return the type with all its timestamps in this unit."""

    def changed(each: pa.DataType) -> pa.DataType:
        return pa.timestamp(unit, each.tz) if pa.types.is_timestamp(each) else each

    return map_type(kind, changed)


def takeable_type(kind: pa.DataType) -> pa.DataType:
    """Return the type that `takeable` gives to an array of this type."""
    return map_type(kind.value_type if pa.types.is_run_end_encoded(kind) else kind, _without_view)


def takeable_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema(field.with_type(takeable_type(field.type)) for field in schema)


def takeable_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    arrays = list(map(takeable, batch.columns))
    return pa.record_batch(arrays, batch.schema.names) if arrays else batch


def takeable(array: pa.Array) -> pa.Array:
    """Convert view types and run-end encoding, from which Arrow cannot `take` rows."""
    if pa.types.is_run_end_encoded(array.type):
        return takeable(pc.run_end_decode(array))
    if pa.types.is_dictionary(array.type) and array.type != _without_view(array.type):
        values, ordered = takeable(array.dictionary), array.type.ordered
        return pa.DictionaryArray.from_arrays(array.indices, values, ordered=ordered, safe=False)
    kind = map_type(array.type, _without_view)
    return array if kind == array.type else array.cast(kind)


def _comparable(kind: pa.DataType) -> pa.DataType:
    """Return the type without what differs between writers but not in meaning.

    That is dictionary encoding, views, and the zone in which a timestamp is shown.
    """
    if pa.types.is_dictionary(kind):
        return _comparable(kind.value_type)
    if pa.types.is_timestamp(kind) and kind.tz:
        return pa.timestamp(kind.unit, "UTC")
    return _without_view(kind)


def conform(
    batch: pa.RecordBatch,
    schema: pa.Schema,
    name: str,
    constants: Mapping[str, object] | None = None,
) -> pa.RecordBatch:
    """Return the batch with exactly the columns and types of `schema`.

    A column that the batch lacks is filled with its entry in `constants`, which are the values of
    the file's partition folders, or else with nulls. `name` names the file in errors. With a schema
    of no columns, the batch is returned as it is.
    """
    if not len(schema) or batch.schema.equals(schema):  # with no column, it would lose its length
        return batch
    present = set(batch.schema.names)
    arrays = []
    for field in schema:
        try:
            if field.name in present:
                arrays.append(_widen(batch.column(field.name), field.type))
            elif constants and constants.get(field.name) is not None:
                kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
                values = pa.repeat(pa.scalar(constants[field.name]).cast(kind), batch.num_rows)
                if kind != field.type:
                    values = values.dictionary_encode().cast(field.type)
                arrays.append(values)
            else:
                arrays.append(pa.nulls(batch.num_rows, field.type))
        except _CONVERSION_ERRORS as error:
            raise InputError(
                f"column {field.name!r} of {name} does not fit {field.type}, its type in the rest "
                f"of the data: {error}.",
                "Store the column with one type throughout.",
            ) from error
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def _widen(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast an array to its column's unified type. A value that does not fit is an Arrow error.

    The fields of structs are matched by name, which older Arrow does not do, and an absent field is
    null. Lists are rebuilt here too, since they may hold structs.
    """
    if array.type == kind:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if pa.types.is_struct(kind) and pa.types.is_struct(array.type):
        children_by_name = dict(
            zip((field.name for field in array.type), array.flatten(), strict=True)
        )
        children = [
            _widen(children_by_name.get(f.name, pa.nulls(len(array))), f.type) for f in kind
        ]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=array.is_null())
    if pa.types.is_list(kind) and pa.types.is_list(array.type):
        lengths = pc.list_value_length(array).fill_null(0)
        offsets = pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum(lengths)])
        values = _widen(array.flatten(), kind.value_type)
        return pa.ListArray.from_arrays(offsets, values, kind, mask=array.is_null())
    try:
        check_cast(array, kind)
    except BadValue as bad:
        raise pa.ArrowInvalid(f"it holds {bad.value}") from None
    return array.cast(kind)


def partition_values(files: Sequence[File]) -> tuple[pa.Schema, list[dict[str, object]]]:
    """Return the columns that `key=value` folders stand for, and each file's values of them.

    A column is int64 if all its values are plain whole numbers, and else text. So
    `year=2024/month=01` gives the number 2024 and the text "01". A file has no entry for a key that
    its path lacks or marks as null.
    """
    folders, fields = [file.partitions() for file in files], []
    values: list[dict[str, object]] = [{} for _ in files]
    for key in dict.fromkeys(key for folder in folders for key in folder):
        texts = {
            number: folder[key]
            for number, folder in enumerate(folders)
            if folder.get(key, _NULL) != _NULL
        }
        is_whole = all(map(_WHOLE_NUMBER.fullmatch, texts.values()))
        is_padded = all(re.fullmatch("[0-9]{1,18}", text) for text in texts.values())
        as_text = pa.field(key, pa.string(), metadata=_PADDED if is_padded else None)
        fields.append(pa.field(key, pa.int64()) if is_whole else as_text)
        for number, text in texts.items():
            values[number][key] = int(text) if is_whole else text
    return pa.schema(fields), values


def is_padded_number(field: pa.Field) -> bool:
    """Tell whether this is a partition column of text that is all digits, such as month=01."""
    return field.metadata == _PADDED


def with_partitions(schema: pa.Schema, partitions: pa.Schema) -> pa.Schema:
    """Add the partition columns that the files do not hold themselves."""
    stored = set(schema.names)
    return pa.schema([*schema, *(field for field in partitions if field.name not in stored)])


def without_index(schema: pa.Schema) -> pa.Schema:
    """Leave out the unnamed index that pandas and Dask store as a column."""
    return pa.schema([field for field in schema if not _INDEX.fullmatch(field.name)])


def only_rows(count: int) -> pa.RecordBatch:
    """Return a batch of so many rows and no usable column, for `conform` to fill.

    It has a dummy column, since a batch without any would have no length.
    """
    return pa.record_batch([pa.nulls(count)], ["\0"])


def select(schema: pa.Schema, columns: Sequence[str]) -> pa.Schema:
    return pa.schema([schema.field(column) for column in columns])
