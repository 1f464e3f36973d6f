"""Which columns are read, and where each lands in an element: features, labels and weights.

All of this follows from the fields and the options, without any rows and without TensorFlow. A
`Layout` describes a batch as a nest of indices into a flat list of fields. So the pipeline carries
plain lists of columns, and they are nested only when a batch is delivered.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError, suggest
from inputfns.pipeline.columns import casts
from inputfns.pipeline.columns.fields import FieldSpec, most_specific, require_named
from inputfns.pipeline.options import WEIGHT, ListForm, Options, Padded
from inputfns.support.nests import (
    Nest,
    dotted,
    features_and_labels,
    flatten_with_paths,
    map_with_paths,
)

_MOST_PADDED_VALUES = 1 << 28

LONE_FEATURE, LONE_LABEL = "x", "y"
"""The names of a feature and a label that are in no dict."""


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """One array or tensor of a batch, described without TensorFlow. A size that varies is None."""

    dtype: np.dtype
    shape: tuple[int | None, ...]
    form: str = ""
    """Empty for a dense tensor, and otherwise ragged or sparse."""


@dataclasses.dataclass(frozen=True)
class ListDefault:
    """The form and the padding of a column of lists, where no option gives them."""

    form: ListForm = "ragged"
    pad: object = None


@dataclasses.dataclass(frozen=True)
class Naming:
    """How columns, whose names are text, are shown to the user."""

    keys: Mapping[str, Hashable] = dataclasses.field(default_factory=dict)
    """The key for each column whose key is not its name, such as a DataFrame's 0 and 1."""
    bare: bool = False
    """A single feature stands alone, not in a dict."""
    lists: Mapping[str, ListDefault] = dataclasses.field(default_factory=dict)
    """By a field's name, the source's own default for its lists."""

    def list_default(self, field: FieldSpec, pad_value: object) -> ListDefault:
        """Return the form and padding that hold without `ragged`. A `pad_value` means padded."""
        default = self.lists.get(field.name, ListDefault())
        return default if pad_value is None else ListDefault("padded", pad_value)

    def key(self, column: str) -> Hashable:
        return self.keys.get(column, column)

    def given_as(self, column: str) -> Hashable:
        """Return the key under which a user's function gets this column.

        That is its usual key, unless it is a label that shares its key with a feature. A function
        gets both in one dict, so such a label goes by its column's name, such as "a_label".
        """
        return self.key(column) if str(self.key(column)) == column else column


class Layout:
    """What becomes of the fields that the source and the transforms give.

    The argument `features` names the columns that are features. `options` names the labels.

    Attributes:
        given: Those fields.
        fields: The same as they are delivered, and then the weight if there is one.
        forms: For each field of lists, by its index: the form of its tensor.
        pads: For each padded field, by its index: what it is padded with.
        features, labels: Nests of indices into `fields`.
        weight, weight_source, bucket: The index of the weight, of the column that it is taken
            from, and of the column of `bucket_by`. Each may be None.
    """

    def __init__(
        self, given: Sequence[FieldSpec], features: Sequence[str], options: Options, naming: Naming
    ) -> None:
        self.given, self.fields = given, list(given)
        # The first dimension of every tensor. It is None if a batch may be short.
        self._batch_size = options.batch_size if options.full_batches else None
        indices = by_column(given, range(len(given)))
        for label in options.labels:
            if str(label) not in indices:
                raise InputError(f"the label {label!r} is no column.", suggest(label, indices))
        self.labels: Nest = {naming.key(str(each)): indices[str(each)] for each in options.labels}
        if not isinstance(options.label, tuple):
            self.labels = next(iter(self.labels.values()), None)
        chosen = {naming.key(column): indices[column] for column in features}
        is_bare = naming.bare and len(chosen) == 1
        self.features: Nest = next(iter(chosen.values())) if is_bare else chosen
        defaults = [naming.list_default(field, options.pad_value) for field in given]
        self.forms = _list_forms(given, options, defaults)
        self.pads = {
            index: _pad_value(given[index], form, defaults[index].pad)
            for index, form in self.forms.items()
            if form not in ("ragged", "sparse")
        }
        for index, form in self.forms.items():
            if isinstance(form, Padded):
                dims = form.length, *given[index].dims[1:]
                self.fields[index] = dataclasses.replace(given[index], dims=dims)
                _check_padded_size(self.fields[index], options.batch_size)
        self.bucket = _bucket_index(given, options.bucket_by)
        self.weight_source = next((at for at, each in enumerate(given) if each.is_weight), None)
        self.weight = None
        if options.remainder == "pad" or options.weight is not None:
            if WEIGHT in chosen:
                option = "remainder='pad'" if options.weight is None else "weight"
                raise InputError(f"{option} adds the feature {WEIGHT!r}.", "Rename that column.")
            self.weight = len(given)
            self.fields.append(FieldSpec(WEIGHT, (), (), np.dtype(np.float32)))

    @property
    def specs(self) -> Nest:
        """The `ArraySpec`s of a batch."""

        def spec(_: object, index: int) -> ArraySpec:
            field, form = (
                self.fields[index],
                "" if index in self.pads else self.forms.get(index, ""),
            )
            return ArraySpec(field.dtype, (self._batch_size, *field.dims), str(form))

        return map_with_paths(spec, self.element(for_keras=False))

    def element(self, for_keras: bool) -> Nest:
        """Return the nest of a batch, with an index into `fields` for each tensor.

        It is the features alone, or (features, labels). A weight is one more feature, so a lone
        feature is then put into a dict. With `for_keras`, a weight makes it (features, labels,
        weight) instead.
        """
        features = self.features
        if self.weight is not None:
            if for_keras:
                return features, self.labels, self.weight
            features = {**(features if isinstance(features, dict) else {LONE_FEATURE: features})}
            features[WEIGHT] = self.weight
        return features if self.labels is None else (features, self.labels)


def with_weight(fields: Sequence[FieldSpec], name: str | None) -> list[FieldSpec]:
    """Return the fields, with `is_weight` set on the one that the option `weight` names."""
    if name is not None:
        _require_column("weight", name, fields)
        field = next(field for field in fields if name in field.names)
        if (
            field.name != name
            or field.dims
            or field.dtype.kind not in "biuf"
            or field.vocabulary is not None
        ):
            raise InputError(
                f"weight={name!r} names a column that does not hold one number in each row.",
                "Name another, or make one with .map.",
            )
    return [dataclasses.replace(f, is_weight=True) if f.name == name else f for f in fields]


def _check_padded_size(field: FieldSpec, batch_size: int) -> None:
    """Raise if a batch of this field, padded to its static length, would have too many values."""
    values = batch_size * math.prod(field.shape)
    if values > _MOST_PADDED_VALUES:
        raise InputError(
            f"Padded gives column {field.name!r} {values:,} values in a batch, and the limit is "
            f"{_MOST_PADDED_VALUES:,}.",
            "Pass a shorter length, or ragged='padded', which pads to the longest in each batch.",
        )


def _require_column(option: str, name: str, fields: Sequence[FieldSpec]) -> None:
    require_named(option, [name], {each for field in fields for each in field.names}, (), fields)


def _bucket_index(fields: Sequence[FieldSpec], name: str | None) -> int | None:
    """Return the index of the first field of lists that `bucket_by` names, or None without it."""
    if name is None:
        return None
    for index, field in enumerate(fields):
        if name in field.names and field.dims[:1] == (None,):
            return index
    _require_column("bucket_by", name, fields)
    raise InputError(
        f"bucket_by names {name!r}, which holds no lists of varying length.",
        "Name a column that does, or leave bucket_by out.",
    )


def _list_forms(
    fields: Sequence[FieldSpec], options: Options, defaults: Sequence[ListDefault]
) -> dict[int, ListForm]:
    """Return the form of each field of lists, by the field's index.

    A form comes from the field's entry in `ragged`, else from a `ragged` that is one form for all,
    else from `defaults`. Lists of a fixed size need none, and get one only if `ragged` names them
    with a `Padded`.
    """
    by_name = options.ragged if isinstance(options.ragged, Mapping) else {}
    for_all = None if isinstance(options.ragged, Mapping) else options.ragged
    forms: dict[int, ListForm] = {}
    for index, field in enumerate(fields):
        named = most_specific(by_name, field.names)
        form = named or for_all or defaults[index].form
        if None in field.dims or (field.dims and named and isinstance(form, Padded)):
            forms[index] = form
            if isinstance(form, Padded) and None in field.dims[1:]:
                raise InputError(
                    f"column {field.name!r} holds lists within lists, and Padded gives one length.",
                    f"Pass ragged={{{field.name!r}: 'padded'}}, which pads each batch.",
                )
    for name in by_name:
        if (named_fields := [each for each in fields if name in each.names]) and not any(
            f.dims for f in named_fields
        ):
            raise InputError(f"ragged names {name!r}, which holds no lists.", "Leave it out.")
    return forms


def _pad_value(field: FieldSpec, form: ListForm, pad: object) -> object:
    """Return the value that pads a field, in the field's type.

    The value of a `Padded` comes first. Otherwise it is `pad`, which pads text only if it is text,
    and numbers only if it is a number. Failing that, it is empty text or 0.
    """
    if isinstance(form, Padded) and form.value is not None:
        pad = form.value
    elif pad is None or isinstance(pad, (str, bytes)) != field.is_string:
        pad = "" if field.is_string else 0
    try:
        return casts.fill_value(field.name, pad, field.dtype, field.unit, pa.null())
    except InputError as error:
        raise InputError(
            error.problem,
            "Lists are padded last, after dtypes, encode and transforms. Give a value of that "
            "type, or none.",
        ) from None


def by_column(fields: Sequence[FieldSpec], values: Sequence[object]) -> dict[str, Nest]:
    """Return the fields' values in a dict by column, with an inner dict for each struct.

    The fields "id" and "user.age" with the values 0 and 1 give `{"id": 0, "user": {"age": 1}}`.
    """
    root: dict[str, Nest] = {}
    for field, value in zip(fields, values, strict=True):
        *parents, last = field.column, *field.path
        branch = root
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = value
    return root


def named_columns(batch: Nest, label: str) -> Iterator[tuple[str, str, Nest]]:
    """Yield the role, dotted name and value of each leaf, for reports that show a batch as a table.

    `batch` holds arrays or their specs. The role is "feature" or "label", and a weight counts as a
    feature. A lone array has no key to name it: as the features it is called "x", and as the labels
    it is called `label`, or "y" if that is empty. A label that has a feature's name gets the suffix
    "_label".
    """
    names = set()
    for role, part in zip(("feature", "label"), features_and_labels(batch), strict=True):
        for path, leaf in flatten_with_paths(part):
            name = dotted(path) or (LONE_FEATURE if role == "feature" else label or LONE_LABEL)
            if leaf is not None:
                yield role, f"{name}_label" if role == "label" and name in names else name, leaf
                names.add(name)


def feature_names(available: Sequence[str], options: Options) -> list[str]:
    """Return those columns that are not there only as a label or as the weight."""
    others = {*map(str, options.labels), options.weight} - set(map(str, options.columns or ()))
    return [column for column in available if column not in others]


def choose_columns(available: Sequence[str], options: Options) -> list[str]:
    """Return the columns to read: the features, the labels and the weight.

    `available` lists the stored columns. With steps, a label or weight that is not among them may
    be made later, so it is left out.
    """
    others = [*map(str, options.labels), *([] if options.weight is None else [options.weight])]
    features = feature_names(available, options)
    if options.columns is not None:
        features = [str(column) for column in options.columns]
    if options.has_steps:
        others = [column for column in others if column in available]
    columns = list(dict.fromkeys([*features, *others]))
    if not columns:
        raise InputError("there are no columns to read.", "Check the data, and columns=[...].")
    return columns
