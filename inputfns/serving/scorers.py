"""Turns chunks of rows into predictions, with a model at hand or with an export.

A `ModelScorer` gets rows that have been through the input's steps. An `ExportScorer` gets raw rows,
since the export holds the steps itself. Both cut a chunk into batches, and return for each
prediction an array with one entry for each row, in the rows' order.
"""

from __future__ import annotations

import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from inputfns.errors import InputError, MissingFileError
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.columns import nullable, ops
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.steps.chunks import Chunk
from inputfns.serving import requests
from inputfns.serving.export import record_of
from inputfns.serving.models import named, naming_the_features, predictor_of, runs_on_tensorflow
from inputfns.serving.raw_rows import Reading
from inputfns.serving.requests import RawColumn
from inputfns.serving.values import array_specs, arrays_of, feature_indices, features_of, tensor_of
from inputfns.sources.base import RowLocation
from inputfns.support.nests import Nest
from inputfns.tensors.export_folders import exports_in

Predictions = dict[str, np.ndarray]


def _in_batches(
    score: Callable[[int, int], Mapping[str, Any]], rows: int, size: int
) -> Predictions:
    """Call `score(start, stop)` for each batch of `size` rows, and return the joined results."""
    parts = []
    for start, stop in itertools.pairwise([*range(0, rows, size), rows]):
        parts.append(score(start, stop))
        for name, prediction in parts[-1].items():
            if (
                not hasattr(prediction, "__array__")
                or hasattr(prediction, "row_splits")
                or tuple(prediction.shape[:1]) != (stop - start,)
            ):
                raise InputError(
                    f"the prediction {name!r} is not a dense tensor with an entry for each row.",
                    "Have the model return only such predictions.",
                )
    try:
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    except ValueError as error:
        raise InputError(
            f"the predictions have another shape in each batch: {error}.",
            "Give lists one length, with ragged=inputfns.Padded(length).",
        ) from None


class ModelScorer:
    """Gives a Keras model or an Estimator the features of the rows at a chain's end.

    Attributes:
        _fields: The columns that are features, by their index in the layout.
        _specs: The nested features' specs, for errors. It is empty on another back end.
        _score: Gives a batch's predictions by name, for the arrays of each of `_fields` in turn.
        _scratch: A temporary folder for an Estimator's export, which `close` deletes.
    """

    def __init__(self, model: Any, pipeline: Pipeline) -> None:
        self._layout, self._batch_size = pipeline.layout, pipeline.options.batch_size
        self._fields = {index: self._layout.given[index] for index in feature_indices(self._layout)}
        self._scratch = tempfile.TemporaryDirectory()
        specs = [spec for field in self._fields.values() for spec in array_specs(field)]
        self._specs: Nest = {}
        if not runs_on_tensorflow(model):
            self._score = functools.partial(self._on_another_back_end, model)
            return
        features = tf.function(self._features, autograph=False).get_concrete_function(*specs)
        self._specs = tf.nest.map_structure(tf.type_spec_from_value, features.structured_outputs)
        self._predictor = predictor_of(model, self._specs, self._scratch)
        function = tf.function(lambda *arrays: self._predictor.call(features(*arrays)))
        with naming_the_features(self._specs):
            self._score = function.get_concrete_function(*specs)

    def _features(self, *arrays: tf.Tensor) -> Nest:
        """Return the features that are made of these arrays: those of each field in turn."""
        remaining = iter(arrays)
        return features_of(
            self._layout, {index: tensor_of(remaining, f.dims) for index, f in self._fields.items()}
        )

    def _on_another_back_end(self, model: Any, *arrays: tf.Tensor) -> Predictions:
        features = tf.nest.map_structure(np.asarray, self._features(*arrays))
        return named(model.predict_on_batch(features))

    def __call__(self, chunk: Chunk, fields: Sequence[FieldSpec]) -> Predictions:
        """Return the predictions for a chunk, whose columns `fields` describes.

        Columns are matched by name, since the inputs of a mix may have them in different orders.
        """
        by_name = dict(zip((field.name for field in fields), chunk.columns, strict=True))
        feature_columns = [
            (nullable.without_nulls(by_name[f.name], f, chunk.location), f)
            for f in self._fields.values()
        ]

        def score(start: int, stop: int) -> Mapping[str, Any]:
            arrays = (
                array
                for column, field in feature_columns
                for array in arrays_of(column[start:stop], field)
            )
            return self._score(*map(tf.constant, arrays))

        with naming_the_features(self._specs):
            return _in_batches(score, chunk.rows, self._batch_size)

    def close(self) -> None:
        self._scratch.cleanup()


def export_at(path: str) -> str:
    """Return the path itself if it is a SavedModel, or else the latest export in it."""
    if tf.saved_model.contains_saved_model(path):
        return path
    if not (found := exports_in(path)):
        raise MissingFileError(
            f"{path} holds no SavedModel.", "Pass what preprocessing.export returned.", path=path
        )
    return found[-1]


class ExportScorer:
    """Sends raw rows to an export, as a client would.

    Rows go as plain tensors where they can. Those can express a null only as NaN, so a row with any
    other null goes as an Example.
    """

    def __init__(self, folder: str) -> None:
        self._model = tf.saved_model.load(folder)
        self._signatures, self._name = self._model.signatures, os.path.basename(folder)
        self.record = record_of(folder, self._signatures["serving_default"])
        self.columns = self.record.columns

    def __call__(
        self, raw: pa.RecordBatch, location: RowLocation, reading: Reading, batch_size: int
    ) -> Predictions:
        """Return the predictions for some stored rows.

        If only row 1 of three has a null, rows 0 and 2 are sent as tensors, and then row 1 as an
        Example. The answers are put back into the order 0, 1, 2. `reading` brings the columns of
        `raw` into the export's types, and `location` names the rows in errors.
        """
        values = [reading.decoded(raw, column, location) for column in self.columns]
        has_null = np.zeros(len(raw), bool)
        for column, data in zip(self.columns, values, strict=True):
            if not column.takes_nan and nullable.has_nulls(data):
                has_null |= _rows_with_null_values(data, column)
        parts, order = [], []
        for send, rows in (self._as_tensors, ~has_null), (self._as_examples, has_null):
            if len(row_numbers := np.flatnonzero(rows)):
                data = values if len(row_numbers) == len(raw) else ops.gather(values, row_numbers)
                score = functools.partial(self._answer, send, data, location[row_numbers])
                parts.append(_in_batches(score, len(row_numbers), batch_size))
                order.append(row_numbers)
        if len(parts) == 1:
            return parts[0]
        inverse = np.argsort(np.concatenate(order))
        return {name: np.concatenate([part[name] for part in parts])[inverse] for name in parts[0]}

    def _answer(
        self,
        send: Callable[[ops.Columns], Any],
        values: ops.Columns,
        location: RowLocation,
        start: int,
        stop: int,
    ) -> Mapping[str, Any]:
        """Return the export's answer for the rows from `start` up to `stop`.

        `send` is `_as_tensors` or `_as_examples`, and `location` says where each row of `values`
        came from. If the export refuses the rows, each half is sent again, and so on down to one
        row, which the error names. If both halves pass, it says that the rows fail together.
        """
        try:
            return send(ops.between(values, start, stop))
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            if stop - start > 1:  # Find the row at fault.
                for half in (start, (start + stop) // 2), ((start + stop) // 2, stop):
                    self._answer(send, values, location, *half)
            message = str(getattr(error, "message", error)).rpartition("assertion failed: ")[2]
            reason = message.partition("\n")[0].replace("\\'", "'")
            if stop - start > 1:
                raise InputError(
                    f"the export refuses {stop - start:,} rows together, from "
                    f"{location.at(start)} on, though it takes each half: {reason}",
                    "Pass batch_size=1, or export a model that takes any number of rows.",
                    path=location.path,
                ) from None
            raise InputError(
                f"the export refuses {location.at(start)}: {reason}",
                "Fill such values with nulls=, or leave such rows out with filter.",
                path=location.path,
            ) from None

    def _as_tensors(self, values: ops.Columns) -> Any:
        arrays: dict[str, np.ndarray] = {}
        for column, own in zip(self.columns, values, strict=True):
            arrays |= requests.to_tensors(column, own)
        return self._signatures["serving_default"](**{k: tf.constant(v) for k, v in arrays.items()})

    def _as_examples(self, values: ops.Columns) -> Any:
        if "examples" not in self._signatures:
            raise ValueError("it has a null, and this export takes none")
        rows = (ops.between(values, row, row + 1) for row in range(len(values[0])))
        examples = [requests.to_example(self.columns, row) for row in rows]
        return self._signatures["examples"](examples=tf.constant(examples))


def _rows_with_null_values(values: pa.Array, column: RawColumn) -> np.ndarray:
    """Return a flag for each row that has a null value, and so cannot go as plain tensors.

    A list that is itself null does not count, since it is sent as an empty one.
    """
    has_null = nullable.null_rows(values, column.field)
    return (
        has_null & values.is_valid().to_numpy(zero_copy_only=False)
        if None in column.dims
        else has_null
    )
