"""Makes one schema out of those of many files, and brings each file's rows to it."""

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
_PADDED = {b"inputfns.padded_number": b""}
_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_NULL = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def check_width(count: int, name: str) -> None:
    if count > MAX_COLUMNS:
        raise InputError(
            f"{name} has {count:,} columns, and the limit is {MAX_COLUMNS:,}.",
            "Store a wide vector as one list column.",
        )


def check_depth(schema: pa.Schema, name: str) -> None:
    """Refuse a column nested so deep that a walk through its type would exhaust the stack."""
    for field in schema:
        kinds = [field.type]
        for _ in range(4 * MAX_NESTING):
            kinds = [kind.field(at).type for kind in kinds for at in range(kind.num_fields)]
            if not kinds:
                break
        else:
            raise InputError(
                f"column {field.name!r} of {name} is nested more than {MAX_NESTING} deep, which is "
                "the limit.",
                "Write the file without it.",
            )


def unify(schemas: Iterable[tuple[str, pa.Schema]]) -> tuple[pa.Schema, dict[str, InputError]]:
    """Match the columns of (name, schema) pairs by name, each to a type that holds them all.

    Returns the schema and, for each column that has no such type, an error.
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
    """From each file's name and columns, return for each column the first file without it."""
    lacking: dict[str, str] = {}
    names = set(known.names)
    for file, columns in files:
        lacking = dict.fromkeys(names.difference(columns), file) | lacking
    return lacking


def _merge(left: pa.Field, right: pa.Field) -> pa.Field:
    if left.type == right.type:
        return left
    both = [pa.schema([each.with_type(map_type(each.type, _comparable))]) for each in (left, right)]
    return pa.unify_schemas(both, promote_options="permissive").field(0)


def map_type(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Return the type with `change` applied to each type inside its lists, maps and structs."""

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
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_view(kind.value_type), kind.ordered)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


def is_text(kind: pa.DataType) -> bool:
    """Tell strings and bytes of any length."""
    return _without_view(kind) in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def is_text_dictionary(kind: pa.DataType) -> bool:
    return pa.types.is_dictionary(kind) and is_text(kind.value_type)


def varies_in_size(kind: pa.DataType) -> bool:
    """Tell a type whose values may differ in size: it holds text, or lists of no fixed length."""
    if isinstance(kind, pa.BaseExtensionType):
        return varies_in_size(kind.storage_type)
    if pa.types.is_fixed_size_list(kind) or pa.types.is_struct(kind):
        return any(varies_in_size(kind.field(at).type) for at in range(kind.num_fields))
    return is_text(kind) or pa.types.is_nested(kind)


def are_alike(one: pa.DataType, other: pa.DataType) -> bool:
    """Tell types that nest alike, and have text in the same places. A null is like anything."""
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
    return kind != map_type(kind, lambda each: pa.null() if pa.types.is_dictionary(each) else each)


def in_unit(kind: pa.DataType, unit: str) -> pa.DataType:
    """Return the type with all its timestamps in this unit."""

    def changed(each: pa.DataType) -> pa.DataType:
        return pa.timestamp(unit, each.tz) if pa.types.is_timestamp(each) else each

    return map_type(kind, changed)


def takeable_type(kind: pa.DataType) -> pa.DataType:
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
    try:
        return array if kind == array.type else array.cast(kind)
    except pa.ArrowNotImplementedError:  # before pyarrow 18
        return pa.array(array.to_pylist(), map_type(kind, _comparable)).cast(kind)


def _comparable(kind: pa.DataType) -> pa.DataType:
    """Drop what differs between writers but not in meaning."""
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
    """Return the batch in this schema. An absent column is its entry in `constants`, or null."""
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
    """Cast, matching the fields of structs by name, which older Arrow does not."""
    if array.type == kind:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if pa.types.is_struct(kind) and pa.types.is_struct(array.type):
        own = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        children = [_widen(own.get(f.name, pa.nulls(len(array))), f.type) for f in kind]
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
    """Turn `key=value` folders into columns: int64 where all are whole numbers, else text."""
    folders, fields = [file.partitions() for file in files], []
    values: list[dict[str, object]] = [{} for _ in files]
    for key in dict.fromkeys(key for each in folders for key in each):
        texts = {at: each[key] for at, each in enumerate(folders) if each.get(key, _NULL) != _NULL}
        is_whole = all(map(_WHOLE_NUMBER.fullmatch, texts.values()))
        is_padded = all(re.fullmatch("[0-9]{1,18}", text) for text in texts.values())
        as_text = pa.field(key, pa.string(), metadata=_PADDED if is_padded else None)
        fields.append(pa.field(key, pa.int64()) if is_whole else as_text)
        for at, text in texts.items():
            values[at][key] = int(text) if is_whole else text
    return pa.schema(fields), values


def is_padded_number(field: pa.Field) -> bool:
    """Tell a partition column of text whose values are all digits, such as month=01."""
    return field.metadata == _PADDED


def with_partitions(schema: pa.Schema, partitions: pa.Schema) -> pa.Schema:
    """Add the partition columns that the files do not hold themselves."""
    stored = set(schema.names)
    return pa.schema([*schema, *(field for field in partitions if field.name not in stored)])


def without_index(schema: pa.Schema) -> pa.Schema:
    """Leave out the unnamed index that pandas and Dask store as a column."""
    return pa.schema([field for field in schema if not _INDEX.fullmatch(field.name)])


def only_rows(count: int) -> pa.RecordBatch:
    """Return rows with no usable column, for `conform` to fill: an empty batch has no length."""
    return pa.record_batch([pa.nulls(count)], ["\0"])


def select(schema: pa.Schema, columns: Sequence[str]) -> pa.Schema:
    return pa.schema([schema.field(column) for column in columns])
