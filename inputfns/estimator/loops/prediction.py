"""The prediction loop."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from inputfns.errors import InputError, suggest
from inputfns.estimator.graph_utils import dense_parts
from inputfns.estimator.hooks.standard import SessionRunHook
from inputfns.estimator.keras_support import with_layer_updates
from inputfns.estimator.loops.session import open_session
from inputfns.estimator.model import ModelGraph
from inputfns.estimator.spec import Predictions
from inputfns.support.nests import Nest


def predict(
    model: ModelGraph,
    hooks: Sequence[SessionRunHook],
    keys: Iterable[str] | None,
    single_examples: bool,
) -> Iterator[Nest]:
    """Yield predictions. The caller's code between two of them runs outside the graph."""
    batches = _batches(model, hooks, _selected(model.spec.predictions, keys))
    try:
        while True:
            with model.scope():
                batch = next(batches, None)
            if batch is None:
                return
            yield from _examples(batch) if single_examples else [batch]
    finally:
        with model.scope():
            batches.close()


def _batches(
    model: ModelGraph, hooks: Sequence[SessionRunHook], predictions: Predictions
) -> Generator[Nest, None, None]:
    step = with_layer_updates(tf.group(dense_parts(predictions)), training=False)
    weights = [] if model.input.weights is None else model.input.weights
    with open_session(model, [*hooks, *model.spec.prediction_hooks]) as session:
        while not session.should_stop():
            batch, weight, _ = session.run((predictions, weights, step))
            yield batch if np.all(weight) else _without_filler(batch, weight != 0)


def _without_filler(batch: Nest, is_row: np.ndarray) -> Nest:
    if isinstance(batch, dict):
        return {key: _without_filler(column, is_row) for key, column in batch.items()}
    return batch[is_row] if getattr(batch, "shape", ())[:1] == is_row.shape else batch


def _selected(predictions: Predictions, keys: Iterable[str] | None) -> Predictions:
    if keys is None:
        return predictions
    if not isinstance(predictions, dict):
        raise InputError("predict_keys needs predictions that are a dict, but they are a tensor.")
    keys = [keys] if isinstance(keys, str) else list(keys)
    if not keys:
        raise InputError("predict_keys is empty.", "Name a prediction, or pass None for all.")
    for key in keys:
        if key not in predictions:
            raise InputError(f"There is no prediction {key!r}.", suggest(key, predictions))
    return {key: predictions[key] for key in keys}


def _examples(batch: Nest) -> Iterable[Nest]:
    columns = batch if isinstance(batch, dict) else {"predictions": batch}
    lengths = {
        len(column) if isinstance(column, np.ndarray) and column.ndim else None
        for column in columns.values()
    }
    if len(lengths) != 1 or None in lengths:
        shapes = {key: getattr(column, "shape", "not dense") for key, column in columns.items()}
        raise InputError(
            "Predictions must be dense and share their first dimension to be split into examples, "
            f"but their shapes are {shapes}.",
            "Pass yield_single_examples=False.",
        )
    if columns is not batch:
        return batch
    return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
