"""`Preprocessing`: the conversion of a raw request into an input's features, as TensorFlow ops.

It is built from the chain's end backwards. Each step is told which of its columns are wanted, and
says which it needs for those. What the first step needs is what a request must carry. A request
then goes forwards: its columns are decoded, pass through the served steps, and are padded and
nested as a batch's features are.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.steps.base import Step
from inputfns.pipeline.steps.cache import Cache
from inputfns.pipeline.steps.encode import Encode
from inputfns.pipeline.steps.filter import Filter
from inputfns.pipeline.steps.flat_map import FlatMap
from inputfns.pipeline.steps.join import Join
from inputfns.pipeline.steps.map import Map
from inputfns.pipeline.steps.select import Select
from inputfns.pipeline.steps.windows import Windows
from inputfns.serving import export, requests
from inputfns.serving.functions import ServedMap, SkippedMap
from inputfns.serving.requests import RawColumn
from inputfns.serving.steps import (
    ServedEncode,
    ServedJoin,
    ServedStep,
    ServedWindows,
    Values,
    decoded,
    exact_cast,
)
from inputfns.serving.values import (
    Value,
    conformed,
    feature_indices,
    features_of,
    on_flat,
    spec_of,
    tf_dtype,
    without_nulls,
)
from inputfns.support.keras_symbols import apply_to_nest, is_symbolic
from inputfns.support.nests import Nest, dotted, flatten_with_paths, map_with_paths
from inputfns.tensors.bridge import no_autograph


def _served_map(step: Map, wanted: Collection[str]) -> ServedStep:
    return (SkippedMap if step.serving is False else ServedMap)(step, wanted)


# What each kind of step becomes in a request. A step that is not listed cannot be served, though a
# `flat_map` with `serving=False` may come before the served steps.
_SERVED: dict[type[Step], Callable[[Any, Collection[str]], ServedStep]] = {
    Cache: ServedStep,
    Filter: ServedStep,
    Select: ServedStep,
    Encode: ServedEncode,
    Join: ServedJoin,
    Map: _served_map,
    Windows: ServedWindows,
}


class _ServingReceiver(NamedTuple):
    """Has the attributes of a `ServingInputReceiver`, for an Estimator's export."""

    features: Nest
    receiver_tensors: dict[str, tf.Tensor]
    receiver_tensors_alternatives: None = None


class Preprocessing:
    """An input's fills, casts, encoding, joins, maps and padding. `InputFn.preprocessing` makes it.

    Call it on a dict of raw tensors, or of Keras `Input`s, for the features that the input gives.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        chain, self._layout = pipeline.inputs[0], pipeline.layout
        # The columns at the chain's end that are features, by their index in the layout.
        self._features = {
            index: self._layout.given[index] for index in feature_indices(self._layout)
        }
        wanted: Collection[str] = {field.name for field in self._features.values()}
        self._steps: list[ServedStep] = []
        # The columns before the first served step. A request carries those that end up in `wanted`.
        fields = chain.start.own_fields
        for step in reversed(chain.steps):
            if type(step) is FlatMap and step.serving is False:
                # A request holds the rows that this step makes, so no earlier step is served.
                fields = step.fields
                break
            if type(step) not in _SERVED:
                raise InputError(
                    f"{step.title} cannot be served, since a request must give one answer.",
                    "Pass it serving=False. Requests are then the rows that it makes."
                    if type(step) is FlatMap
                    else "Write it as a map.",
                )
            self._steps.insert(0, _SERVED[type(step)](step, wanted))
            wanted = self._steps[0].needed
        windows = [each for each in self._steps if isinstance(each, ServedWindows)]
        if len(windows) > 1:
            raise InputError("windows of windows cannot be served.", "Cut the inner ones in a map.")
        self._windows = windows[0] if windows else None
        # `_fields` describes a request's columns once they are decoded, and `_columns` as sent.
        self._fields = {field.name: field for field in fields if field.name in wanted}
        if not self._fields:
            raise InputError(f"no feature depends on a column of {chain.name}.", "Check the label.")
        # Under `windows`, every column but those of `by` gains the window as its first dimension.
        self._columns = [
            dataclasses.replace(
                RawColumn.of(field, [each.length for each in windows if name not in each.step.by]),
                is_trimmed=not field.is_from_step and name in chain.start.trimmed,
                is_declared_text=field.is_string and name in chain.options.dtypes,
            )
            for name, field in self._fields.items()
        ]
        # An export records these digests, so that `predict` can tell which maps it was made with.
        self._maps = [export.digest_of_map(step) for step in chain.steps if isinstance(step, Map)]

    @property
    def spec(self) -> dict[str, tf.TensorSpec | tf.RaggedTensorSpec]:
        """The type and shape of each raw column that the features need."""
        return {column.name: spec_of(column.field) for column in self._columns}

    def __call__(self, raw: Mapping[Any, Any]) -> Nest:
        """Return the features of some raw rows. Other columns than those of `spec` are ignored.

        Args:
            raw: A tensor, array or list for each column of `spec`. A time may also be ISO text.

        Returns:
            The features, nested and padded as in the input's batches.

        Raises:
            InputError: If a column is missing, or does not fit its type or shape in `spec`.
        """
        if not isinstance(raw, Mapping) and not hasattr(raw, "columns"):
            raise ArgumentTypeError(
                f"preprocessing takes a dict of columns, not {type(raw).__name__}.",
                f"Pass one with {listed(self.spec)}.",
            )
        columns: dict[str, Any] = {}
        # Nested dicts are flattened, so that a struct's member is found as "user.age".
        map_with_paths(
            lambda path, each: columns.update({dotted(path): each}), dict(raw.items()), sequences=()
        )
        if missing := [name for name in self.spec if name not in columns]:
            raise InputError(f"the request lacks {listed(missing)}.", "`spec` lists what it needs.")
        columns = {name: columns[name] for name in self.spec}
        if any(map(is_symbolic, columns.values())):
            return apply_to_nest(self, columns, self._feature_specs())
        return self._prepared({c.name: _as_value(columns[c.name], c) for c in self._columns})

    @no_autograph
    def _prepared(self, values: Values) -> Nest:
        """Return the features for a request's columns. Every way of serving comes through here."""
        values = {c.name: decoded(values[c.name], c, self._fields[c.name]) for c in self._columns}
        if self._windows is not None:
            values, lengths = self._windows.as_rows(values, self._windows.step.by)
        for step in self._steps:
            values = (
                self._windows.as_windows(values, lengths) if step is self._windows else step(values)
            )
        tensors = {
            index: without_nulls(values[f.name], f.name) for index, f in self._features.items()
        }
        return features_of(self._layout, tensors)

    def _feature_specs(self) -> Nest:
        """Return the nested specs of the features, which Keras needs for symbolic inputs."""

        def spec(_: object, index: int) -> object:
            field, form = self._layout.fields[index], self._layout.forms.get(index)
            kind = {"ragged": tf.RaggedTensorSpec, "sparse": tf.SparseTensorSpec}.get(str(form))
            return (kind or tf.TensorSpec)([None, *field.dims], tf_dtype(field))

        return map_with_paths(spec, self._layout.features)

    def serving_input_receiver_fn(self) -> Any:
        """Build the placeholders of a raw request, and the features that follow from them.

        Do not call it. Give the method itself to an exporter, or to `Estimator.export_saved_model`.

        Returns:
            A receiver, with the attributes `features` and `receiver_tensors`.
        """
        placeholders = {
            name: tf.compat.v1.placeholder(spec.dtype, spec.shape)
            for name, spec in requests.tensor_specs(self._columns).items()
        }
        values = {each.name: requests.from_tensors(each, placeholders) for each in self._columns}
        return _ServingReceiver(self._prepared(values), placeholders)

    def export(self, model: Any, folder: str | os.PathLike[str]) -> str:
        """Write a SavedModel that takes raw requests, and loads with TensorFlow alone.

        Args:
            model: A Keras model on the TensorFlow back end, or a trained Estimator.
            folder: It gets a new subfolder, named by the time, as TensorFlow Serving expects.

        Returns:
            The path of that subfolder.

        Raises:
            InputError: If the model is on another back end or fails on the input's features, or if
                eager execution is off.
        """
        functions = [step.function for step in self._steps if isinstance(step, ServedMap)]
        record = export.ExportRecord(self._columns, self._maps)
        return export.write(model, os.fspath(folder), record, self._prepared, functions)

    def __repr__(self) -> str:
        return f"<Preprocessing of {listed(self.spec)}>"


def _as_value(given: Any, column: RawColumn) -> Value:
    """Return what a caller passed for a column as a `Value`.

    In a column with one text a row, None is a null, and so are NaN and pandas's other gaps.
    """
    if column.dtype == "string" and not column.dims and not tf.is_tensor(given):
        texts = np.asarray(given, object)
        if (is_null := np.asarray(pd.isna(texts))).any():
            return Value(_as_tensor(np.where(is_null, "", texts), column), tf.constant(is_null))
    return Value(_as_tensor(given, column))


def _as_tensor(given: Any, column: RawColumn) -> Any:
    """Return a tensor, array, Series or list as a tensor of the column's type and shape.

    NumPy's times become counts of the column's unit. A time that is ISO text stays text, for
    `decoded` to parse. Otherwise text is not taken for numbers, nor numbers for text.
    """
    dtype = tf_dtype(column.field)
    try:
        if not isinstance(given, (tf.Tensor, tf.RaggedTensor)):
            given = given.to_numpy() if hasattr(given, "to_numpy") else given
            given = given.tolist() if str(getattr(given, "dtype", "")) == "object" else given
            if column.unit and getattr(getattr(given, "dtype", None), "kind", "") == "M":
                given = given.astype(f"datetime64[{column.unit}]").astype("int64")
            make = tf.ragged.constant if None in column.dims else tf.convert_to_tensor
            first = next((leaf for _, leaf in flatten_with_paths(given)), None)
            is_text = dtype == tf.string or isinstance(first, (str, bytes))
            given = (
                make(given)
                if hasattr(given, "dtype")
                else make(given, tf.string if is_text else dtype)
            )
        is_iso_text = column.unit and given.dtype == tf.string
        if (given.dtype == tf.string) != (dtype == tf.string) and not is_iso_text:
            raise TypeError(f"it is {given.dtype.name}")
        if not is_iso_text and given.dtype != dtype:
            given = on_flat(lambda values: exact_cast(values, dtype, column.name), given)
        return conformed(given, column.dims)
    except (TypeError, ValueError, tf.errors.InvalidArgumentError) as error:
        raise InputError(
            f"column {column.name!r} of the request does not fit: {str(error).strip()[:200]}.",
            f"Pass {column.dtype} of the shape {(None, *column.dims)}.",
        ) from error
