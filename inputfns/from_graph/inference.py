"""Evaluates and predicts on one shard, in whichever process holds it.

Each task loads its own copy of the graph and the weights, and feeds it the shard's rows in order.
Tasks share no state, so they can run on any thread or Dask worker. A batch never spans two shards.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
import pandas as pd
import tensorflow as tf

from inputfns.errors import InputError
from inputfns.from_graph.columns import Placeholder, Shard, shard_arrays
from inputfns.from_graph.serialization import SerializedGraph, Weights

PREDICTION = "prediction"


@dataclasses.dataclass(frozen=True)
class Inference:
    """All that it takes to compute the tensors named `fetches`."""

    graph: SerializedGraph
    weights: Weights
    placeholders: list[Placeholder]
    feed_dict: dict[str, np.ndarray]
    fetches: list[str]
    batch_size: int

    def batches(self, shard: Shard, name: str) -> list[tuple[int, list[np.ndarray]]]:
        """Return the row count and the fetched values of each batch, in order.

        `name` is what errors call the shard.
        """
        arrays = shard_arrays(shard, name, self.placeholders)
        names, results = [each.name for each in self.placeholders], []
        with self.graph.session(self.weights) as session:
            session.run(tf.compat.v1.train.Scaffold.default_local_init_op())
            for start in range(0, len(arrays[0]), self.batch_size):
                batch = [each[start : start + self.batch_size] for each in arrays]
                feed_dict = dict(zip(names, batch, strict=True)) | self.feed_dict
                results.append((len(batch[0]), session.run(self.fetches, feed_dict)))
        return results


def evaluate_shard(shard: Shard, inference: Inference, name: str) -> np.ndarray:
    """Return the shard's row count, then the sum over its rows of each mean that is fetched.

    Batches of 4 and 2 rows with the mean losses 1.0 and 4.0 give `[6, 12.0]`. The driver adds these
    up over the shards, and divides by the rows.
    """
    sums = np.zeros(1 + len(inference.fetches))
    for rows, means in inference.batches(shard, name):
        sums += rows * np.array([1, *map(float, means)])
    return sums


def predict_shard(shard: Shard, inference: Inference, name: str) -> Shard:
    """Return a copy of the shard, with its predictions.

    A dict gets an array, or a list of arrays for several outputs. A DataFrame gets one column. Its
    cells are scalars or arrays for one output, and tuples for several.
    """
    if isinstance(shard, pd.DataFrame | Mapping) and PREDICTION in shard:
        raise InputError(f"{name} already has a {PREDICTION!r}.", "Rename or drop it.")
    batches = inference.batches(shard, name)
    for rows, values in batches:
        for output, value in zip(inference.fetches, values, strict=True):
            if np.shape(value)[:1] != (rows,):
                raise InputError(
                    f"The output {output!r} has the shape {np.shape(value)} for {rows} rows.",
                    "Give outputs that have one value for each row.",
                )
    outputs = [
        np.concatenate([values[index] for _, values in batches] or [np.empty(0)])
        for index in range(len(inference.fetches))
    ]
    if isinstance(shard, Mapping):
        return {**shard, PREDICTION: outputs[0] if len(outputs) == 1 else outputs}
    if len(outputs) == 1 and outputs[0].ndim == 1:
        return shard.assign(**{PREDICTION: outputs[0]})
    cells = outputs[0] if len(outputs) == 1 else zip(*outputs, strict=True)
    return shard.assign(**{PREDICTION: np.fromiter(cells, object, len(shard))})
