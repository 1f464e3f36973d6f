"""Which columns are read, and where each lands in an element: features, labels and weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from inputfns.errors import InputError, suggest
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.options import WEIGHT, Options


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
    """Nests of leaf numbers in the shape of an element."""

    fields: Sequence[FieldSpec]
    features: Any
    labels: Any
    weight: int | None

    @classmethod
    def of(
        cls, fields: Sequence[FieldSpec], features: Sequence[str], options: Options, naming: Naming
    ) -> Layout:
        nests = nest(fields, range(len(fields)))
        for label in options.labels:
            if str(label) not in nests:
                raise InputError(f"the label {label!r} is no column.", suggest(label, nests))
        labels: Any = {naming.key(str(label)): nests[str(label)] for label in options.labels}
        if not isinstance(options.label, tuple):
            labels = next(iter(labels.values()), None)
        chosen = {naming.key(column): nests[column] for column in features}
        weight = None
        if options.remainder == "pad":
            if WEIGHT in chosen:
                raise InputError(
                    f"remainder='pad' adds the feature {WEIGHT!r}.", "Rename that column."
                )
            weight, fields = len(fields), [*fields, FieldSpec(WEIGHT, (), (), np.dtype(np.float32))]
        bare = naming.bare and len(chosen) == 1
        return cls(fields, next(iter(chosen.values())) if bare else chosen, labels, weight)

    def element(self, for_keras: bool) -> Any:
        features = self.features
        if self.weight is not None:
            if for_keras:
                return features, self.labels, self.weight
            features = {**(features if isinstance(features, dict) else {"x": features})}
            features[WEIGHT] = self.weight
        return features if self.labels is None else (features, self.labels)


def nest(fields: Sequence[FieldSpec], values: Sequence[Any]) -> dict[str, Any]:
    """Put each leaf's value at its place in a dict by column, with a dict for each struct."""
    root: dict[str, Any] = {}
    for field, value in zip(fields, values, strict=True):
        *parents, last = field.column, *field.path
        branch = root
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = value
    return root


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
