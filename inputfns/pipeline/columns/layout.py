"""Which columns are read, and where each lands in an element: features, labels and weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from inputfns.errors import InputError, suggest
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.options import WEIGHT, Options
from inputfns.support.nests import Nest, dotted, features_and_labels, flatten_with_paths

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
class Naming:
    """How columns, whose names are text, are shown to the user."""

    keys: Mapping[str, Hashable] = dataclasses.field(default_factory=dict)
    """The key for each column whose key is not its name, such as a DataFrame's 0 and 1."""
    bare: bool = False
    """A single feature stands alone, not in a dict."""

    def key(self, column: str) -> Hashable:
        return self.keys.get(column, column)

    def given_as(self, column: str) -> Hashable:
        """A label may share its key with a feature; among all columns it goes by its name."""
        return self.key(column) if str(self.key(column)) == column else column


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each field lands in a batch: nests of indices into `fields`."""

    fields: Sequence[FieldSpec]
    features: Nest
    labels: Nest
    weight: int | None

    @classmethod
    def of(
        cls, fields: Sequence[FieldSpec], features: Sequence[str], options: Options, naming: Naming
    ) -> Layout:
        indices = by_column(fields, range(len(fields)))
        for label in options.labels:
            if str(label) not in indices:
                raise InputError(f"the label {label!r} is no column.", suggest(label, indices))
        labels: Nest = {naming.key(str(label)): indices[str(label)] for label in options.labels}
        if not isinstance(options.label, tuple):
            labels = next(iter(labels.values()), None)
        chosen = {naming.key(column): indices[column] for column in features}
        weight = None
        if options.remainder == "pad":
            if WEIGHT in chosen:
                raise InputError(
                    f"remainder='pad' adds the feature {WEIGHT!r}.", "Rename that column."
                )
            weight, fields = len(fields), [*fields, FieldSpec(WEIGHT, (), (), np.dtype(np.float32))]
        bare = naming.bare and len(chosen) == 1
        return cls(fields, next(iter(chosen.values())) if bare else chosen, labels, weight)

    def element(self, for_keras: bool) -> Nest:
        features = self.features
        if self.weight is not None:
            if for_keras:
                return features, self.labels, self.weight
            features = {**(features if isinstance(features, dict) else {LONE_FEATURE: features})}
            features[WEIGHT] = self.weight
        return features if self.labels is None else (features, self.labels)


def by_column(fields: Sequence[FieldSpec], values: Sequence[object]) -> dict[str, Nest]:
    """Put each field's value at its place in a dict by column, with a dict for each struct."""
    root: dict[str, Nest] = {}
    for field, value in zip(fields, values, strict=True):
        *parents, last = field.column, *field.path
        branch = root
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = value
    return root


def named_columns(batch: Nest, label: str) -> Iterator[tuple[str, str, Nest]]:
    """Yield the role, dotted name and value of each leaf. `label` names one that is in no dict.

    A label that has a feature's name gets the suffix "_label".
    """
    names = set()
    for role, part in zip(("feature", "label"), features_and_labels(batch), strict=True):
        for path, leaf in flatten_with_paths(part):
            name = dotted(path) or (LONE_FEATURE if role == "feature" else label or LONE_LABEL)
            if leaf is not None:
                yield role, f"{name}_label" if role == "label" and name in names else name, leaf
                names.add(name)


def choose_columns(available: Sequence[str], options: Options) -> tuple[list[str], list[str]]:
    """Return the features, and all the columns to read. A transform may make the label itself."""
    labels = [str(label) for label in options.labels]
    if options.columns is None:
        features = [column for column in available if column not in labels]
    else:
        features = [str(column) for column in options.columns]
    if options.transform is not None:
        labels = [label for label in labels if label in available]
    columns = list(dict.fromkeys([*features, *labels]))
    if not columns:
        raise InputError("there are no columns to read.", "Check the data, and columns=[...].")
    return features, columns
