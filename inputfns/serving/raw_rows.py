"""Reads an input's rows as an export takes them: without the work that the export does itself.

The input may be the one of training, or a plain factory over new files. Those files' types were
inferred from other values, so each column is brought to the export's type here, or is refused.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError, listed
from inputfns.pipeline.assembly import reassembled
from inputfns.pipeline.columns import casts, nullable, ops
from inputfns.pipeline.columns.fields import FieldSpec, column_of, fields_of
from inputfns.pipeline.one_input import OneInput
from inputfns.pipeline.report.scored_rows import steps_before_rows
from inputfns.pipeline.steps.map import Map
from inputfns.serving.export import ExportRecord, digest_of_map
from inputfns.serving.requests import RawColumn
from inputfns.sources.base import RowLocation
from inputfns.sources.schemas import select


class Reading(NamedTuple):
    """How to turn an input's stored columns into those that an export takes.

    `fills` and `dtypes` are the input's own options, by column.
    """

    names: Mapping[str, str]
    """The input's name for each column of the export."""
    fills: Mapping[str, object]
    dtypes: Mapping[str, object]
    knows_times: bool
    """Whether times can be told from numbers on both sides.

    The export must be ours, and no step may have made the rows, since steps see times as integers.
    """

    def decoded(self, raw: pa.RecordBatch, column: RawColumn, location: RowLocation) -> ops.Column:
        """Return a stored column in the type and shape that the export takes.

        `raw` holds the stored rows, and `location` says where they came from, for errors. The
        input's own fills are applied. Other nulls stay, for the export to deal with.
        """
        name = self.names[column.name]
        raw = raw.select([column_of(name, raw.schema)])
        if pa.types.is_floating(raw.schema.types[0]) and column.field.dtype.kind != "f":
            # NaN is how pandas holds a gap among whole numbers.
            raw = pa.record_batch({name: pc.if_else(pc.is_nan(raw[0]), None, raw[0])})
        schema, dtypes = select(raw.schema, raw.schema.names), {name: self._dtype(raw, column)}
        fields = fields_of(schema, dtypes, {})
        # A fill may suit only the type that the input's `dtypes` gives. It is then left out.
        with contextlib.suppress(InputError):
            fields = fields_of(schema, dtypes, self.fills)
        found = [field for field in fields if field.name == name]
        if not found or not _can_be(found[0], column):
            shapes = listed([f"{field.name} {(None, *field.dims)}" for field in fields])
            raise InputError(
                f"the export takes {name!r} in the shape {(None, *column.dims)}, but the data "
                f"has {shapes}.",
                "Give the data the form that it had in training, windows included.",
            )
        [values] = nullable.decode_with_nulls(raw, found, location)
        if found[0].dims == column.dims:
            return ops.plain(values)
        # One side has a fixed length where the other is ragged. A DataFrame's lists may all have
        # one length by chance, and a file may store rows of a fixed length as lists.
        try:
            return nullable.as_arrow(values).cast(nullable.as_arrow(column.field.empty()).type)
        except pa.ArrowInvalid:
            raise InputError(
                f"the export takes {name!r} in the shape {(None, *column.dims)}, but the data has "
                "lists of other lengths.",
                "Give the data the form that it had in training, windows included.",
            ) from None

    def _dtype(self, raw: pa.RecordBatch, column: RawColumn) -> object:
        """Return the entry of `dtypes` that turns the one column of `raw` into the export's.

        That is the export's unit if both sides have a time, and otherwise the export's type. It
        raises if the export takes a time and the data has none, or takes a number and the data has
        a time. If the input's `dtypes` names the column or `knows_times` is False, it does not
        raise, and a stored time gets the input's own entry, if there is one.
        """
        name = self.names[column.name]
        if raw[0].null_count == len(raw):
            return column.dtype
        stored = next((f for f in fields_of(raw.schema, {}, {}) if f.name == name), None)
        if stored is None or (stored.is_moment and column.unit):
            return column.unit or column.dtype
        if not self.knows_times or name in self.dtypes:
            return self.dtypes.get(name, column.dtype) if stored.is_moment else column.dtype
        if column.unit:
            raise InputError(
                f"the export takes {name!r} as a time, but the data has {raw.schema.types[0]}.",
                "Make it one, as pd.to_datetime does. If it is a count since 1970 in the unit "
                f"{column.unit!r}, pass dtypes={{{name!r}: 'int64'}}.",
            )
        if stored.is_moment and column.dtype != "string":
            raise InputError(
                f"the export takes {name!r} as {column.dtype}, but the data has times.",
                "Write the column as it was written for training.",
            )
        return column.dtype


def _can_be(field: FieldSpec, column: RawColumn) -> bool:
    """Tell whether two shapes can agree: in each dimension they are equal, or one is ragged."""
    return len(field.dims) == len(column.dims) and all(
        None in sizes or sizes[0] == sizes[1] for sizes in zip(field.dims, column.dims, strict=True)
    )


def raw_input(chain: OneInput, record: ExportRecord) -> tuple[OneInput, Reading]:
    """Return the chain to take the raw rows from, and how to decode those."""
    names = {column.name: column.name for column in record.columns}
    if record.maps is None:
        # An export that we did not write names its columns only as its signature does. So the
        # stored "Unit price" is matched with "Unit_price".
        by_key = {RawColumn(name, "", ()).key: name for name in chain.start.stored_names}
        names = {name: by_key.get(name, name) for name in names}
    else:
        _refuse_other_maps(chain, record.maps, names)
    dtypes = chain.options.dtypes
    chain = _with_text_as_written(_with_raw_windows(chain), record, names)
    knows_times = record.maps is not None and not steps_before_rows(chain)
    return chain, Reading(names, chain.options.fills, dtypes, knows_times)


def _refuse_other_maps(chain: OneInput, exported: Collection[str], names: Collection[str]) -> None:
    """Raise if a map of this input changes one of the export's columns, but is not in the export.

    The export gets the stored values, so that map would be left out and nobody would notice.
    `exported` holds the digests of the export's maps, and `names` are its columns. Maps before a
    step that makes new rows do run, and are not checked, unless that step is `windows`. A map with
    `serving=False` is not checked either.
    """
    first = steps_before_rows(chain)
    if first and chain.steps[first - 1].looks_at_neighbours:
        first = steps_before_rows(chain.up_to(first - 1))
    for step in chain.steps[first:]:
        if not isinstance(step, Map) or step.serving is False:
            continue
        changed = [name for name in step.rewritten if name in names]
        if changed and digest_of_map(step) not in exported:
            raise InputError(
                f"{step.title} changes {listed(changed)}, but an export gets the raw columns, and "
                "this one was made without that map.",
                "Leave the map out. If the raw values need the change, make it a flat_map, whose "
                "rows the export then gets.",
            )


def _with_text_as_written(
    chain: OneInput, record: ExportRecord, names: Mapping[str, str]
) -> OneInput:
    """Return the chain, set to read as text the columns that the export takes as text.

    Otherwise a file whose codes all look like 1.10 would give numbers, and the export would get
    "1.1". A column that training had declared as text is also kept from being trimmed. Columns that
    the input's own `dtypes` or fills name are left alone.

    `names` gives the input's name for each column of the export.
    """
    source, options = chain.start.source, chain.options
    if source is None:
        return chain
    kinds, texts = dict(zip(source.schema.names, source.schema.types, strict=True)), {}
    for column in record.columns:
        name = names[column.name]
        if (
            column.dtype != "string"
            or name not in kinds
            or name in {*options.dtypes, *options.fills}
        ):
            continue
        stored_dtype = casts.natural_dtype(kinds[name])
        is_trimmed = column.is_declared_text and name in chain.start.trimmed
        if is_trimmed or (stored_dtype is not None and stored_dtype.kind not in "SU"):
            texts[name] = "string"
    if not texts:
        return chain
    return reassembled(chain, dataclasses.replace(options, dtypes={**options.dtypes, **texts}))


def _with_raw_windows(chain: OneInput) -> OneInput:
    """Return a chain whose windows hold raw rows, since an export does the earlier steps itself.

    A map, an `encode` and then `windows` become `windows` alone. Steps up to an earlier one that
    makes new rows, such as a `flat_map`, stay. A chain whose rows do not come from `windows` is
    returned as it is.

    When the chain is rebuilt, the steps after `windows` are left out too. It raises if a step that
    would be left out drops rows, as a filter does.
    """
    # `steps[count - 1]` is the last step that makes new rows, and only `windows` looks at
    # neighbours. Below, `first` counts the steps up to the previous one that makes new rows.
    count, steps = steps_before_rows(chain), chain.steps
    if not count or not steps[count - 1].looks_at_neighbours:
        return chain
    first = steps_before_rows(chain.up_to(count - 1))
    done_by_export = [step for step in steps[first : count - 1] if not step.needs_all_rows]
    if not done_by_export:
        return chain
    if any(step.is_run_once and not step.needs_all_rows for step in steps[first:]):
        raise InputError(
            "an export takes windows of raw rows, but this input filters rows between its steps.",
            "Pass an input that has only windows(...), after any filters.",
        )
    recipes = [step.recipe for step in [*steps[:first], steps[count - 1]]]
    # These options would change the raw rows, or may name columns that are no longer made.
    bare: dict[str, Any] = {
        "encode": {},
        "transform": None,
        "label": None,
        "weight": None,
        "ragged": None,
        "bucket_by": None,
    }
    return reassembled(
        chain, dataclasses.replace(chain.options, added_steps=tuple(recipes), **bare)
    )
