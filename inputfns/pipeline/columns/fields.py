"""The type table: which tensors an Arrow column becomes.

Each such tensor is a *field*, described by a `FieldSpec`. A plain column is one field, a struct has
one for each of its leaves, and a map has "keys" and "values". Each list on the way adds a
dimension. So a column `cart` that holds lists of structs of `item` and `price` has the fields
"cart.item" and "cart.price", both with the `dims` `(None,)`.

Fields follow from the schema and the options alone. So a type that cannot become a tensor is
refused here, before any row is decoded.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from inputfns.errors import InputError, suggest
from inputfns.pipeline.columns import casts
from inputfns.pipeline.columns.encoding import Encoder, holds_text
from inputfns.pipeline.columns.ops import Column, Level, binary, wrap
from inputfns.pipeline.options import DROP
from inputfns.sources.arrays import NUMPY_DTYPE
from inputfns.sources.schemas import MAX_NESTING

T = TypeVar("T")

# Extension types that are stored as integers, and the type that each stands for.
_LOGICAL_TYPES = {"arrow.bool8": pa.bool_(), "pandas.period": pa.timestamp("us")}
pa.array(pd.array([], "period[D]"))  # This has pandas register its types, so that files show them.


@dataclasses.dataclass(frozen=True)
class FieldSpec:
    """One tensor of a column: where its values lie, their type and shape, and their options."""

    column: str
    path: tuple[str, ...]
    """The struct fields that lead from the column to the values."""
    dims: tuple[int | None, ...]
    """The shape of one row. None is ragged."""
    dtype: np.dtype
    """TEXT, BYTES, or the tensor's type."""
    unit: str = "us"
    """The unit in which a date, time or duration is counted."""
    fill: object = None
    """The value that stands in for a null, or None if there is none."""
    is_coded: bool = False
    """Whether it is dictionary-encoded text, which is carried as codes until the last moment."""
    is_as_stored: bool = False
    """Whether it is a whole column, whose values no option changes."""
    drops_nulls: bool = False
    """Whether its entry in `nulls` is DROP."""
    is_weight: bool = False
    """Whether its values must be finite and not negative."""
    stored_dtype: np.dtype | None = None
    """The type that it has without the option `dtypes`, if that casts it."""
    is_moment: bool = False
    """Whether it counts dates or times since 1970."""
    is_from_step: bool = False
    """Whether a step has made it, so that the options of the source cannot reach it."""
    vocabulary: Encoder | None = None
    unencoded: FieldSpec | None = None
    """With a vocabulary: the values whose ids this field holds."""
    mask_of: Literal["", "values", "lists"] = ""
    """If set, the field holds True where the column has a null value, or a null list."""

    @property
    def name(self) -> str:
        return ".".join((self.column, *self.path))

    @property
    def names(self) -> list[str]:
        """The names by which an option can refer to it: "a", "a.b" and "a.b.c" for "a.b.c"."""
        return _names(self.column, self.path)

    @property
    def is_string(self) -> bool:
        return self.dtype.kind in "SU"

    @property
    def is_array(self) -> bool:
        """Whether it holds numbers of one fixed shape, so that it decodes to a NumPy array."""
        return not self.is_string and None not in self.dims

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a row whose lists are empty."""
        return tuple(size or 0 for size in self.dims)

    @property
    def row_bytes(self) -> int:
        """The bytes of one row, for a field that `is_array`."""
        return self.dtype.itemsize * math.prod(self.shape)

    def as_made(self) -> FieldSpec:
        """Return the field of its decoded values, without the options that made them."""
        return FieldSpec(
            self.column, self.path, self.dims, self.dtype, self.unit, is_from_step=self.is_from_step
        )

    def alone(self) -> FieldSpec:
        """As `as_made`, for values that have been taken out of their struct.

        The field "b" of the column "a" becomes a column of its own, with the name "a.b".
        """
        return dataclasses.replace(self.as_made(), column=self.name, path=())

    def with_blank_fill(self) -> FieldSpec:
        """Return a copy that decodes any null, and does not check weights.

        Unless it has a fill already, a null becomes a *blank*: 0, or empty text.
        """
        blank = b"" if self.is_string else 0
        fill = blank if self.fill is None else self.fill
        return dataclasses.replace(self, fill=fill, is_weight=False)

    def empty(self, rows: int = 0) -> Column:
        """Return so many rows of zeros, empty text or empty lists."""
        if self.is_array:
            return np.zeros((rows, *self.shape), self.dtype)
        # How many outermost ragged lists there are or, if no dimension is ragged, how many texts.
        cells = rows * math.prod(self.shape[: (*self.dims, None).index(None)])
        first, *others, values = self.flat_dtypes
        inner = [np.zeros(1, dtype) for dtype in others]
        return self.from_flat(rows, [np.zeros(cells + 1, first), *inner, np.empty(0, values)])

    @property
    def flat_dtypes(self) -> list[np.dtype]:
        """The dtypes of the arrays that `ops.flat_arrays` gives for its text or lists."""
        offsets = [np.dtype(np.int64)] * (self.dims.count(None) + self.is_string)
        return [*offsets, np.dtype(np.uint8) if self.is_string else self.dtype]

    def from_flat(self, rows: int, arrays: Sequence[np.ndarray]) -> Column:
        """Return the column of so many rows that `ops.flat_arrays` took apart.

        For lists of numbers, the offsets `[0, 2, 3]` and the values `[7, 8, 9]` give the rows `[7,
        8]` and `[9]`. Offsets count from their first, so `[5, 7, 8]` gives the same.
        """
        offsets = (each - each[0] if each[0] else each for each in arrays[:-1])
        levels: list[Level] = []
        for size in self.dims:
            if size is None:
                levels.append(level := next(offsets))
                rows = int(level[-1])
            else:
                levels.append((rows, size))
                rows *= size
        values = binary(next(offsets), arrays[-1]) if self.is_string else pa.array(arrays[-1])
        return wrap(values, levels)


def column_of(name: str, schema: pa.Schema) -> str:
    """Return the struct column that a dotted name lies in, and otherwise the name.

    "user.age" gives "user" if that column is nested, and no column is itself called "user.age".
    """
    first = name.partition(".")[0]
    is_dotted = name not in schema.names and first in schema.names
    return first if is_dotted and pa.types.is_nested(schema.field(first).type) else name


def columns_of(fields: Sequence[FieldSpec]) -> list[str]:
    return list(dict.fromkeys(field.column for field in fields))


def fields_of(
    schema: pa.Schema, dtypes: Mapping[str, object], fills: Mapping[str, object]
) -> list[FieldSpec]:
    """Return the fields of all columns. `dtypes` and `fills` go by column or by dotted name."""
    for arrow_field in schema:
        _require_known(arrow_field.name, arrow_field)
    return [
        _field(arrow_field.name, path, dims, kind, dtypes, fills)
        for arrow_field in schema
        for path, dims, kind in _walk(arrow_field.name, arrow_field.type, (), ())
    ]


def encoded(field: FieldSpec, vocabulary: Encoder | None) -> FieldSpec:
    """Return the field that holds this field's ids, or without a vocabulary the field itself.

    A null has an id of its own, so an encoded field needs no fill from the user.
    """
    if vocabulary is None:
        return field
    require_encodable(field)
    if holds_text(vocabulary) not in (None, field.is_string):
        what, dtype = ("integers", "int64") if field.is_string else ("text", "string")
        raise InputError(
            f"column {field.name!r} is {casts.dtype_name(field.dtype)}, but its vocabulary holds "
            f"{what}.",
            f"Read the column as {what}, with dtypes={{{field.name!r}: {dtype!r}}}.",
        )
    ids = np.dtype(np.int64)
    return dataclasses.replace(
        field,
        dtype=ids,
        fill=0,
        is_as_stored=False,
        is_coded=False,
        vocabulary=vocabulary,
        unencoded=field,
    )


def require_encodable(field: FieldSpec) -> None:
    """Raise unless the field holds text or integers, which are all that a vocabulary takes."""
    if field.dtype.kind not in "iuSU":
        raise InputError(
            f"column {field.name!r} is {field.dtype}, but a vocabulary is for text or integers.",
            f"Cast it with dtypes={{{field.name!r}: 'int64'}} or 'string'.",
        )


def check_names(
    option: str, names: Mapping[str, object], schema: pa.Schema, read: list[FieldSpec]
) -> None:
    """Raise for a key of `dtypes` or `nulls` that names nothing, as it would do nothing.

    `names` is the value of that `option`, and `read` lists the fields that are read. A key may also
    name a column of the schema that is not read.
    """
    known = {name for field in read for name in field.names}
    require_named(option, names, known, set(schema.names) - known, read)


def require_named(
    option: str,
    names: Iterable[str],
    known: Container[str],
    unread: Collection[str],
    fields: Sequence[FieldSpec],
) -> None:
    """Raise unless each name is `known`, or is or lies in a column that is `unread`.

    The error names the `option`, and suggests a name from `fields` or `unread`.
    """
    for name in names:
        if name not in known and name not in unread and name.partition(".")[0] not in unread:
            choices = dict.fromkeys([*(field.name for field in fields), *sorted(unread)])
            raise InputError(
                f"{option} names {name!r}, which is no column.", suggest(name, choices)
            )


def is_list(kind: pa.DataType) -> bool:
    types = pa.types
    checks = types.is_list, types.is_large_list, types.is_list_view, types.is_large_list_view
    return any(check(kind) for check in checks)


def tensor_shape(kind: pa.DataType) -> list[int] | None:
    """Return the shape of a row of Arrow's tensor extension type, or None for another type."""
    return kind.shape if isinstance(kind, pa.FixedShapeTensorType) else None


def foreign_dtype(kind: pa.DataType) -> np.dtype | None:
    """Return the NumPy dtype that this type stands in for, or None.

    Values that Arrow has no type for, such as complex numbers, travel as fixed-size lists whose
    metadata names their dtype.
    """
    metadata = kind.value_field.metadata if pa.types.is_fixed_size_list(kind) else None
    name = (metadata or {}).get(NUMPY_DTYPE)
    return np.dtype(name.decode()) if name else None


def _walk(
    column: str, kind: pa.DataType, path: tuple[str, ...], dims: tuple[int | None, ...]
) -> Iterator[tuple[tuple[str, ...], tuple[int | None, ...], pa.DataType]]:
    """Yield the path, the dimensions and the Arrow type of each leaf within a type.

    `path` and `dims` are those of the way down to `kind`. A map from text to lists of floats yields
    the path `("keys",)` with the dimensions `(None,)`, and `("values",)` with `(None, None)`.
    Dictionaries and other encodings are looked through.
    """
    if len(path) + len(dims) > MAX_NESTING:
        raise _refusal(column, f"it is nested more than {MAX_NESTING} deep, which is the limit")
    if (shape := tensor_shape(kind)) is not None:
        if kind.permutation and kind.permutation != sorted(kind.permutation):
            raise _refusal(column, "its tensors are stored transposed")
        yield from _walk(column, kind.value_type, path, (*dims, *shape))
    elif isinstance(kind, pa.BaseExtensionType):
        stored = _LOGICAL_TYPES.get(kind.extension_name, kind.storage_type)
        if stored == kind.storage_type:
            _require_plain_storage(column, kind.extension_name, stored)
        yield from _walk(column, stored, path, dims)
    elif pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        yield from _walk(column, kind.value_type, path, dims)
    elif pa.types.is_struct(kind):
        names = [arrow_field.name for arrow_field in kind]
        if not names or len(set(names)) < len(names):
            raise _refusal(column, "it holds a struct with no fields, or with two of one name")
        for arrow_field in kind:
            _require_known(column, arrow_field)
            yield from _walk(column, arrow_field.type, (*path, arrow_field.name), dims)
    elif pa.types.is_map(kind):
        yield from _walk(column, kind.key_type, (*path, "keys"), (*dims, None))
        yield from _walk(column, kind.item_type, (*path, "values"), (*dims, None))
    elif is_list(kind):
        yield from _walk(column, kind.value_type, path, (*dims, None))
    elif foreign_dtype(kind) is not None:
        yield path, dims, kind
    elif pa.types.is_fixed_size_list(kind):
        yield from _walk(column, kind.value_type, path, (*dims, kind.list_size))
    else:
        yield path, dims, kind


def _require_known(column: str, arrow_field: pa.Field) -> None:
    """Raise if the field has an unregistered extension type whose storage would be misread.

    An extension type that no loaded library has registered shows only in the metadata.
    """
    if name := (arrow_field.metadata or {}).get(b"ARROW:extension:name"):
        _require_plain_storage(column, name.decode(errors="replace"), arrow_field.type)


def _require_plain_storage(column: str, extension: str, storage: pa.DataType) -> None:
    """Raise unless the values of an extension type can be read as they are stored.

    Stored text, floats and lists mean what they hold. A stored integer may be any kind of code, so
    it is refused, as are opaque and variant types.
    """
    if extension == "arrow.opaque":
        raise _refusal(column, "only its maker can read its type")
    if pa.types.is_integer(storage) or "variant" in extension:
        raise InputError(
            f"column {column!r} is of the type {extension}, whose stored {storage} is not its "
            "value.",
            "Convert it with the library that wrote it, or leave it out with columns=[...].",
        )


def _field(
    column: str,
    path: tuple[str, ...],
    dims: tuple[int | None, ...],
    kind: pa.DataType,
    dtypes: Mapping[str, object],
    fills: Mapping[str, object],
) -> FieldSpec:
    """Return the `FieldSpec` of one leaf that `_walk` found, under `dtypes` and `fills`.

    Its dtype is the one that `dtypes` asks for, or else that of its Arrow type. A column of nothing
    but nulls has no such type, and takes that of its fill.
    """
    names = _names(column, path)
    name = names[-1]
    asked, fill = most_specific(dtypes, names), most_specific(fills, names)
    drops_nulls, fill = fill is DROP, None if fill is DROP else fill
    natural = foreign_dtype(kind) or casts.natural_dtype(kind)
    if natural is None and not pa.types.is_null(kind):
        raise _refusal(name, f"TensorFlow has nothing like its type, {kind}")
    if asked is not None:
        dtype, unit = casts.target(name, asked, kind, natural)
    elif natural is not None:
        dtype, unit = natural, "us"
    elif fill is not None:
        dtype, unit = casts.target(name, np.asarray(fill).dtype, kind, natural)
    else:
        raise InputError(
            f"column {name!r} holds no value, so it has no type.",
            f"Leave it out with columns=[...], or give it one, as in dtypes={{{name!r}: "
            f"'float32'}}. To train on it, also fill it, as in nulls={{{name!r}: 0.0}}.",
        )
    if None in dims and (dtype.kind in "cV" or 0 in dims):
        raise _refusal(name, f"a ragged tensor cannot be {casts.dtype_name(dtype)} of shape {dims}")
    if None in dims and isinstance(fill, (list, tuple)):
        raise InputError(
            f"nulls gives a list for column {name!r}, but a fill is one value.",
            f"Pass nulls={{{name!r}: {'' if dtype.kind in 'SU' else 0!r}}}. It fills the nulls in "
            "a list, and a null list becomes empty.",
        )
    if fill is not None:
        fill = casts.fill_value(name, fill, dtype, unit, kind)
    as_stored = asked is None and fill is None and not path
    is_moment = (pa.types.is_timestamp(kind) or pa.types.is_date(kind)) and dtype.kind not in "SU"
    is_cast = (
        natural is not None
        and natural != dtype
        and not (pa.types.is_temporal(kind) and dtype.kind in "SU")
    )
    return FieldSpec(
        column,
        path,
        dims,
        dtype,
        unit,
        fill,
        is_as_stored=as_stored,
        drops_nulls=drops_nulls,
        stored_dtype=natural if is_cast else None,
        is_moment=is_moment,
    )


def most_specific(by_name: Mapping[str, T], names: Sequence[str]) -> T | None:
    """Return an option's entry for a field. That of "a.b" goes before that of "a"."""
    return next((by_name[name] for name in reversed(names) if name in by_name), None)


def _names(column: str, path: Sequence[str]) -> list[str]:
    return [".".join((column, *path[:depth])) for depth in range(len(path) + 1)]


def _refusal(column: str, reason: str) -> InputError:
    return InputError(
        f"column {column!r} cannot become a tensor: {reason}.", "Leave it out with columns=[...]."
    )
