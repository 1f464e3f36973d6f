"""Writes a model, behind an input's preprocessing, as a SavedModel.

The export loads with TensorFlow alone. All its signatures call one traced model, and differ only in
how a request is sent. Vocabularies and joined tables are saved as variables, since a graph's
constants are limited to 2 GiB. A small JSON file among the extra assets holds the `ExportRecord`,
which `predict` reads back.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from inputfns.errors import InputError
from inputfns.pipeline.steps.base import Step
from inputfns.serving import requests
from inputfns.serving.models import naming_the_features, predictor_of, runs_on_tensorflow
from inputfns.serving.requests import RawColumn
from inputfns.serving.steps import Values
from inputfns.store.entries import digest_of_parts
from inputfns.support.nests import Nest
from inputfns.support.versioned_json import parse_record
from inputfns.tensors.export_folders import EXTRA_ASSETS, new_export
from inputfns.tensors.tables import arrays_as_variables

_COLUMNS_FILE, _VERSION = "inputfns-requests.json", 1


class ExportRecord(NamedTuple):
    """What `predict` needs to know of an export."""

    columns: Sequence[RawColumn]
    maps: Sequence[str] | None
    """A digest of each `map` step of the input that was exported, or None for a foreign export.

    By these, `predict` refuses an input whose map changes a column but is missing from the export.
    """


def digest_of_map(step: Step) -> str:
    return digest_of_parts(step.content_key())


def write(
    model: Any,
    base: str,
    record: ExportRecord,
    prepare: Callable[[Values], Nest],
    functions: Sequence[object],
) -> str:
    """Write a SavedModel to a new subfolder of `base`, and return that subfolder's path.

    Args:
        model: A Keras model or an Estimator.
        base: The folder of all the exports.
        record: The columns of a request, and the digests of the maps.
        prepare: Turns a request's columns into the model's features.
        functions: The user's functions that `prepare` calls. They may own tables or variables,
            which must be saved too.
    """
    if not runs_on_tensorflow(model):
        raise InputError(
            "only a model on the TensorFlow back end can be exported.",
            "Save it, and load it in a process with KERAS_BACKEND=tensorflow.",
        )
    if not tf.executing_eagerly():
        raise InputError(
            "export needs eager execution.",
            "Call estimator.export_saved_model(folder, preprocessing.serving_input_receiver_fn).",
        )

    def on_tensors(own: Sequence[RawColumn], then: Callable[[Values], Nest]) -> Any:
        """Trace a signature that takes the columns `own` as plain tensors, for `then`."""
        specs = requests.tensor_specs(own)

        def serve(*tensors: tf.Tensor) -> Nest:
            by_name = dict(zip(specs, tensors, strict=True))
            return then({each.name: requests.from_tensors(each, by_name) for each in own})

        named = [tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in specs.items()]
        return tf.function(serve, autograph=False).get_concrete_function(*named)

    def on_examples(own: Sequence[RawColumn], then: Callable[[Values], Nest]) -> Any:
        """Trace a signature that takes the columns `own` as serialized Examples, for `then`."""

        def serve(examples: tf.Tensor) -> Nest:
            return then(requests.from_examples(own, examples))

        spec = tf.TensorSpec([None], tf.string, "examples")
        return tf.function(serve, autograph=False).get_concrete_function(spec)

    # `scratch` takes an Estimator's own export. `tables` collects the variables that hold
    # vocabularies and joined tables, as the preprocessing is traced.
    columns, scratch = record.columns, tempfile.TemporaryDirectory()
    with scratch, arrays_as_variables() as tables:
        # The preprocessing is first traced alone, to learn the features' types and shapes.
        features = on_tensors(columns, prepare).structured_outputs
        specs = tf.nest.map_structure(tf.type_spec_from_value, features)
        predictor = predictor_of(model, specs, scratch)
        # The model may have Python control flow, which needs AutoGraph.
        predict = tf.function(predictor.call)
        with naming_the_features(specs):
            predict.get_concrete_function(specs)

        def answer(values: Values) -> Nest:
            return predict(prepare(values))

        signatures = {
            "serving_default": on_tensors(columns, answer),
            "examples": on_examples(columns, answer),
        }
        if any(column.unit for column in columns):
            iso = [column.with_iso_times() for column in columns]
            signatures["iso_times"] = on_tensors(iso, answer)
            signatures["examples_iso_times"] = on_examples(iso, answer)
        # A SavedModel holds only the variables and tables that can be reached from its root.
        root = tf.Module()
        root.model, root.tables = predictor.state, list(tables.values())
        root.used = [variable for each in signatures.values() for variable in each.variables]
        root.functions = [
            each for each in functions if isinstance(each, tf.Module) or hasattr(each, "weights")
        ]
        return os.fsdecode(new_export(base, functools.partial(_save, root, signatures, record)))


def _save(root: tf.Module, signatures: dict[str, Any], record: ExportRecord, folder: str) -> None:
    tf.saved_model.save(root, folder, signatures)
    tf.io.gfile.makedirs(os.path.join(folder, EXTRA_ASSETS))
    columns = list(map(dataclasses.asdict, record.columns))
    with tf.io.gfile.GFile(os.path.join(folder, EXTRA_ASSETS, _COLUMNS_FILE), "w") as file:
        file.write(json.dumps({"version": _VERSION, "columns": columns, "maps": record.maps}))


def record_of(folder: str, signature: Any) -> ExportRecord:
    """Return the record that was saved with an export.

    An export that `write` did not make has none, so one is made up from `signature`, its loaded
    "serving_default" function. The columns are then that function's inputs, less those that hold
    another's lengths, as "tags_lengths" does for "tags". `maps`, the digests of the export's `map`
    steps, is then None, since those are unknown.
    """
    path = os.path.join(folder, EXTRA_ASSETS, _COLUMNS_FILE)
    if not tf.io.gfile.exists(path):
        specs = signature.structured_input_signature[1]
        columns = [
            RawColumn(name, spec.dtype.name, tuple(spec.shape[1:]))
            for name, spec in specs.items()
            if not any(re.fullmatch(rf"{re.escape(other)}_lengths\d*", name) for other in specs)
        ]
        return ExportRecord(columns, None)
    with tf.io.gfile.GFile(path, "rb") as file:
        remedy, fields = "Export the model again.", {"columns": list, "maps": list}
        record = parse_record(file.read(), path, newest=_VERSION, remedy=remedy, fields=fields)
    columns = [RawColumn(**each | {"dims": tuple(each["dims"])}) for each in record["columns"]]
    return ExportRecord(columns, record["maps"])
