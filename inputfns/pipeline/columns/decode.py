"""Decodes a source's Arrow batches into columns, one for each field.

Decoding flattens a field's values, casts them, and nests them again in the form that `ops.py`
describes. The result never holds a null. A null becomes the field's fill, a null list then becomes
empty, and a vocabulary gives a null its own id. Any other null raises a `NullError` that names the
row.

Nothing is kept here from one call to the next, so any thread may decode.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError
from inputfns.pipeline.columns import casts
from inputfns.pipeline.columns.encoding import ids_of, null_id_of
from inputfns.pipeline.columns.fields import (
    FieldSpec,
    columns_of,
    foreign_dtype,
    is_list,
    tensor_shape,
)
from inputfns.pipeline.columns.ops import (
    Column,
    Columns,
    Level,
    coded,
    codes_of,
    is_coded,
    take_codes,
    unwrap,
    wrap,
)
from inputfns.sources.arrays import to_arrow
from inputfns.sources.base import BaseSource, RowLocation
from inputfns.sources.remote_reads import read_head
from inputfns.sources.schemas import is_text_dictionary, takeable
from inputfns.support.casts import BadValue

# A dictionary with more texts for each row is spelled out, unless it has at most 8,192.
_MOST_TEXTS_A_ROW = 8
_INT64 = np.dtype(np.int64)

DictionaryIds = dict[str, tuple[pa.Array, np.ndarray]]
"""For each encoded field: the latest dictionary, and the id of each of its texts."""


class NullError(InputError):
    """A null in a column that has no fill."""


def null_error(field: FieldSpec, location: RowLocation | None, row: int) -> NullError:
    """Return the error for a null that has no fill. `row` is an index into `location`'s rows."""
    if field.is_from_step:
        return NullError(
            f"column {field.name!r}, which a step adds, is null.",
            "Encode it, or have the function return no None. For a column of a joined table, fill "
            "the table's nulls first, and give `missing` a fill for it.",
        )
    example = "" if field.is_string else field.dtype.type(0).item()
    lists = " (a null list becomes empty)" * (None in field.dims)
    return NullError(
        f"column {field.name!r} is null at {location.at(row) if location else 'some row'}.",
        f"Pass nulls={{{field.name!r}: {example!r}}} to fill it{lists}, beside the fills of any "
        "other columns, or nulls='drop' to skip such rows. If the model does not use the column, "
        "leave it out of `columns`.",
        path=location.path if location else None,
    )


def decode(
    batch: pa.RecordBatch,
    fields: Sequence[FieldSpec],
    location: RowLocation,
    keep_codes: bool = False,
    known_ids: DictionaryIds | None = None,
) -> Columns:
    """Return one column for each field. They may share memory with the batch.

    With `keep_codes`, a dictionary of text may give a coded column. `known_ids` is kept from one
    chunk of a piece to the next, so that a dictionary is looked up only once.
    """
    arrays, columns = dict(zip(batch.schema.names, batch.columns, strict=True)), []
    for field in fields:
        array, column = arrays[field.column], None
        if field.mask_of:
            column = _mask(array, field, location)
        elif field.unencoded is not None:
            column = _ids(array, field, location, known_ids)
        elif keep_codes and field.is_string:
            column = _as_coded(array, field)
        columns.append(_decode(array, field, location) if column is None else column)
        if field.is_weight:
            check_weights(columns[-1], field, location)
    return columns


def _mask(array: pa.Array, field: FieldSpec, location: RowLocation) -> Column:
    """Return the column of a field with `mask_of`: True for each null value, or each null list.

    For the rows `[1, None]` and None, the mask of "values" is `[False, True]` and `[]`, and the
    mask of "lists" is False and True. Neither can express a null list inside another list, so the
    mask of "values" raises for one.
    """
    if is_text_dictionary(array.type) and not array.dictionary.null_count:
        array = array.indices  # so that the text is not spelled out
    flat = _Flat.of(array, field)
    if field.mask_of == "lists":
        is_null = np.zeros(len(array), bool)
        is_null[flat.null_lists] = True
        return is_null
    # `null_rows` goes from the outermost depth inward. Skip the two depths that the masks cover.
    if inner := flat.null_rows[bool(len(flat.null_lists)) : -1 if flat.values.null_count else None]:
        raise null_error(field, location, inner[0][0])
    is_null = (
        _null_mask(flat.values) if flat.values.null_count else np.zeros(len(flat.values), bool)
    )
    if field.is_array:
        return is_null.reshape(len(array), *field.shape)
    return wrap(pa.array(is_null), flat.levels)


def present_values(batch: pa.RecordBatch, field: FieldSpec, location: RowLocation) -> pa.Array:
    """Return a field's flat values, for counting: int64, or text that may be coded.

    A null becomes the field's fill or, if there is none, is left out.
    """
    values, _, is_null = _keys(batch.column(field.column), field, location)
    if is_null is None:
        return values
    if is_coded(values):
        codes, texts = codes_of(values)
        return coded(codes[~is_null], texts)
    return values.filter(pa.array(~is_null))


def _keys(
    array: pa.Array, field: FieldSpec, location: RowLocation
) -> tuple[pa.Array, list[Level], np.ndarray | None]:
    """Return what a vocabulary looks up: a field's flat values, their levels, and their nulls.

    The values are int64, or text that may be coded. A null that has no fill is replaced by a blank,
    and marked in the mask, so that it is not taken for a real 0 or empty text. The mask is None if
    there is no such null. A NumPy column comes without levels.
    """
    filled = field.with_blank_fill()
    if not field.is_string:
        filled = dataclasses.replace(filled, dtype=_INT64)
    elif not field.dims and (values := _as_coded(array, filled, any_size=True)) is not None:
        return values, [], _null_mask(array) if array.null_count and field.fill is None else None
    column, is_null = _decode(array, filled, location), None
    if field.fill is None and (flat := _Flat.of(array, field).values).null_count:
        is_null = _null_mask(flat)
    if isinstance(column, np.ndarray):
        return pa.array(column.reshape(-1)), [], is_null
    return (*unwrap(column), is_null)


def _ids(
    array: pa.Array, field: FieldSpec, location: RowLocation, known: DictionaryIds | None
) -> Column:
    """Return the column of an encoded field: the id of each of its values.

    For coded text, the dictionary is looked up instead of the rows, if it is no longer than they
    are or if `known` can keep its ids for the next chunk.
    """
    assert field.unencoded is not None and field.vocabulary is not None
    values, levels, is_null = _keys(array, field.unencoded, location)
    if is_coded(values) and (known is not None or len(values.dictionary) <= len(values)):
        known, (codes, texts) = {} if known is None else known, codes_of(values)
        if field.name not in known or not known[field.name][0].equals(texts):
            known[field.name] = texts, ids_of(field.vocabulary, texts)
        ids = take_codes(known[field.name][1], codes)
    else:
        ids = ids_of(field.vocabulary, values.dictionary_decode() if is_coded(values) else values)
    if is_null is not None:
        ids[is_null] = null_id_of(field.vocabulary)
    return ids.reshape(len(array), *field.shape) if field.is_array else wrap(pa.array(ids), levels)


def are_weights(numbers: np.ndarray) -> np.ndarray:
    return (numbers >= 0) & (numbers <= np.finfo(np.float32).max)


def check_weights(weights: np.ndarray, field: FieldSpec, location: RowLocation | None) -> None:
    """Raise for the first weight that is negative, NaN, or too large for float32."""
    is_good = are_weights(weights)
    if not is_good.all():
        row = int(np.argmin(is_good))
        where = f" at {location.at(row)}" if location else ""
        raise InputError(
            f"the weight in column {field.name!r} is {weights[row]}{where}. "
            "A weight must be a finite float32, and not negative.",
            f"Skip such rows with .filter([({field.name!r}, '>=', 0), ({field.name!r}, '<', 1e38)])"
            ", or mend them with .map. If a step makes the weights, have it return no such ones.",
            path=location.path if location else None,
        )


def decode_head(source: BaseSource, piece: int, fields: Sequence[FieldSpec], rows: int) -> Columns:
    """Return the first rows of a piece: at least one, and at most so many."""
    location, batch = read_head(source, piece, columns_of(fields), rows)
    return decode(batch, fields, location)


def _as_coded(array: pa.Array, field: FieldSpec, any_size: bool = False) -> pa.Array | None:
    """Return a dictionary of text as a coded column, or None if it must be decoded as plain text.

    That is so for any other type, for a null that is in the dictionary or has no fill, and, without
    `any_size`, for a dictionary that is much longer than the array. Null rows get the code of the
    fill, which is added to the dictionary.
    """
    if not is_text_dictionary(array.type):
        return None
    texts, codes = array.dictionary, array.indices
    is_long = len(texts) > _MOST_TEXTS_A_ROW * max(len(array), 1024)
    if (is_long and not any_size) or texts.null_count:
        return None
    texts = takeable(texts).cast(pa.large_binary())
    codes = codes if codes.type == pa.int32() else codes.cast(pa.int32())
    if codes.null_count:
        if field.fill is None:
            return None
        codes = codes.fill_null(len(texts))
        texts = pa.concat_arrays([texts, pa.array([field.fill], texts.type)])
    return pa.DictionaryArray.from_arrays(codes, texts, safe=False)


def rows_with_null(batch: pa.RecordBatch, fields: Sequence[FieldSpec]) -> np.ndarray:
    """Return a mask of the rows in which one of the fields is null at any depth, filled or not."""
    mask = np.zeros(batch.num_rows, bool)
    for field in fields:
        array = batch.column(field.column)
        if is_text_dictionary(array.type) and not array.dictionary.null_count:
            array = array.indices  # so that the text is not spelled out
        for rows in _Flat.of(array, field).null_rows:
            mask[rows] = True
    return mask


def find_nulls(batch: pa.RecordBatch, field: FieldSpec) -> tuple[int, np.ndarray]:
    """Return the number of a field's nulls at any depth, and a mask of them in its flat values."""
    flat = _Flat.of(batch.column(field.column), field)
    return sum(map(len, flat.null_rows)), _null_mask(flat.values)


@dataclasses.dataclass
class _Flat:
    """A field's values in one flat array, and how they nest. A null list counts as empty.

    The rows `[1, None]`, None and `[3]` give the values `[1, None, 3]` and one level with the
    offsets `[0, 2, 2, 3]`. `null_rows` is `[[1], [0]]`: row 1 has a null list, and row 0 a null
    value.
    """

    values: pa.Array
    levels: list[Level] = dataclasses.field(default_factory=list)
    null_rows: list[np.ndarray] = dataclasses.field(default_factory=list)
    """The rows with a null, for each depth that has any, outermost first. A row may repeat."""
    null_lists: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    """The rows whose outermost list is null."""

    @classmethod
    def of(cls, array: pa.Array, field: FieldSpec) -> _Flat:
        flat, path = cls(array), list(field.path)
        while flat._descend(path):
            pass
        flat._note_nulls(flat.values)
        return flat

    def _descend(self, path: list[str]) -> bool:
        """Take one layer of nesting or encoding off `values`. Returns False if none was left.

        A struct or a map uses up the first name of `path`, to choose the field.
        """
        array, kind = self.values, self.values.type
        if pa.types.is_primitive(kind):
            return False
        if (shape := tensor_shape(kind)) is not None:
            self._enter_fixed(array.storage, shape)
        elif isinstance(kind, pa.BaseExtensionType):
            self.values = array.storage
            if kind.extension_name == "arrow.bool8":
                self.values = self.values.cast(pa.bool_())
            elif kind.extension_name == "pandas.period":
                self.values = to_arrow("period", array.to_pandas(), True).cast(pa.timestamp("us"))
        elif pa.types.is_dictionary(kind):
            self.values = takeable(array.dictionary).take(array.indices)
        elif pa.types.is_run_end_encoded(kind):
            self.values = pc.run_end_decode(array)
        elif pa.types.is_struct(kind):
            self.values = pc.struct_field(array, [kind.get_field_index(path.pop(0))])
        elif pa.types.is_map(kind):
            self._enter_list(array.view(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
            self.values = self.values.flatten()[path.pop(0) == "values"]
        elif is_list(kind):
            self._enter_list(array)
        elif pa.types.is_fixed_size_list(kind) and foreign_dtype(kind) is None:
            self._enter_fixed(array, [kind.list_size])
        else:
            return False
        return True

    def _enter_list(self, array: pa.Array) -> None:
        """Replace lists of varying length by their values, and add their offsets as a level."""
        self._note_nulls(array)
        if array.null_count and not self.levels:
            self.null_lists = self.null_rows[-1]
        has_offsets = pa.types.is_list(array.type) or pa.types.is_large_list(array.type)
        if has_offsets and len(array) and not array.null_count:
            stored_offsets = array.offsets.to_numpy()
            offsets = np.subtract(stored_offsets, stored_offsets[0], dtype=np.int64)
        else:
            offsets = np.zeros(len(array) + 1, np.int64)
            lengths = (
                array.value_lengths()
                if has_offsets
                else pc.if_else(array.is_valid(), array.sizes, 0)
            )
            np.cumsum(lengths.fill_null(0).to_numpy(), out=offsets[1:])
        self.levels.append(offsets)
        self.values = array.flatten()

    def _enter_fixed(self, array: pa.Array, shape: Sequence[int]) -> None:
        """Replace fixed-size lists by their values, and add a level for each size in `shape`.

        A null list keeps its size, and all its values become null.
        """
        size, length = array.type.list_size, len(array)
        self.values = array.values.slice(array.offset * size, length * size)
        if not size:
            self._note_nulls(array)
        if array.null_count:  # what lies under a null is anything at all
            under_null = np.repeat(_null_mask(array), size)
            self.values = takeable(self.values).take(
                pa.array(np.arange(length * size), mask=under_null)
            )
        for dim in shape:
            self.levels.append((length, dim))
            length *= dim

    def _note_nulls(self, array: pa.Array) -> None:
        if array.null_count:
            self.null_rows.append(self.rows_of(np.flatnonzero(_null_mask(array))))

    def rows_of(self, indices: np.ndarray) -> np.ndarray:
        """Return the row that holds each of these indices into the values.

        Under the offsets `[0, 2, 2, 3]`, the values 1 and 2 lie in the rows 0 and 2.
        """
        for level in reversed(self.levels):
            if isinstance(level, tuple):
                indices = indices // level[1]
            else:
                indices = np.searchsorted(level, indices, side="right") - 1
        return indices


def _decode(array: pa.Array, field: FieldSpec, location: RowLocation) -> Column:
    """Return one field's column, cast to its dtype and with its nulls filled.

    Numbers, and lists of numbers, that need neither are used where they lie. Anything else is
    flattened and converted without its nulls, which are filled afterwards, since the fill has the
    new type already.
    """
    if (
        len(array)
        and not field.dims
        and not array.null_count
        and array.type == _as_stored(field.dtype)
    ):
        # Unlike to_numpy, this keeps the GIL, which takes long to get back.
        return np.frombuffer(
            array.buffers()[1], field.dtype, len(array), array.offset * field.dtype.itemsize
        )
    if field.dims == (None,) and (lists := _plain_lists(array, field)) is not None:
        return lists
    flat = _Flat.of(array, field)
    if flat.null_rows and field.fill is None:
        raise null_error(field, location, min(rows[0] for rows in flat.null_rows))
    values, present = takeable(flat.values), None
    if values.null_count:
        present = ~_null_mask(values)
        values = values.drop_null()
    try:
        if (foreign := foreign_dtype(values.type)) is not None:
            raw = values.flatten()
            result = np.frombuffer(
                raw.buffers()[1], foreign, len(raw), raw.offset * foreign.itemsize
            )
            result = result.astype(field.dtype, copy=False)
        else:
            result = casts.convert(values, field.dtype, field.unit)
    except BadValue as bad:
        index = bad.index if present is None else np.flatnonzero(present)[bad.index]
        raise InputError(
            f"column {field.name!r} holds {bad.value!r:.80} at "
            f"{location.at(flat.rows_of(np.array([index]))[0])}, which does not fit "
            f"{casts.dtype_name(field.dtype)}.",
            f"Choose a type that holds it, with dtypes={{{field.name!r}: ...}}.",
            path=location.path,
        ) from None
    if present is not None:
        result = _filled(result, present, field)
    if field.is_array:
        return result.reshape(len(array), *field.dims)
    return wrap(result if field.is_string else pa.array(result), flat.levels)


def _plain_lists(array: pa.Array, field: FieldSpec) -> pa.Array | None:
    """Return lists of numbers that need no cast and have no nulls, or else None."""
    kind = array.type
    if not pa.types.is_list(kind) or not len(array) or array.null_count:
        return None
    if field.dtype.kind not in "iuf" or kind.value_type != _as_stored(field.dtype):
        return None
    offsets = np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, array.offset * 4)
    values = array.values[offsets[0] : offsets[-1]]
    return (
        None
        if values.null_count
        else wrap(values, [np.subtract(offsets, offsets[0], dtype=np.int64)])
    )


@functools.cache
def _as_stored(dtype: np.dtype) -> pa.DataType:
    """Return the Arrow type whose memory is already an array of this dtype, or else null."""
    return pa.from_numpy_dtype(dtype) if dtype.kind in "iuf" else pa.null()


def _filled(values: Column, present: np.ndarray, field: FieldSpec) -> Column:
    """Return the values at the positions that are `present`, and the fill at the others.

    The values 7 and 8 under the mask True, False, True give 7, the fill, and 8.
    """
    if isinstance(values, np.ndarray):
        result = np.full(len(present), field.fill, field.dtype)
        result[present] = values
        return result
    choices = pa.concat_arrays([pa.array([field.fill], values.type), values])
    # Choice 0 is the fill, and choice n is the n-th value.
    return choices.take(np.cumsum(present) * present)


def _null_mask(array: pa.Array) -> np.ndarray:
    return array.is_null().to_numpy(zero_copy_only=False)
