"""Evaluates and predicts on one shard, in whichever process holds it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from inputfns.errors import InputError
from inputfns.estimator.run_config import default_session_config
from inputfns.from_graph.columns import Port, arrays_of
from inputfns.from_graph.serialization import SerializedGraph, WeightLoader, Weights

PREDICTION = "prediction"


@dataclasses.dataclass(frozen=True)
class Inference:
    """All that it takes to compute the tensors named `fetches`."""

    blueprint: SerializedGraph
    weights: Weights
    ports: list[Port]
    fed: dict[str, np.ndarray]
    fetches: list[str]
    batch_size: int

    def batches(self, shard: Any, name: str) -> list[tuple[int, list[np.ndarray]]]:
        """Return the row count and the fetched values of each batch, in order."""
        arrays = arrays_of(shard, name, self.ports)
        results = []
        with tf.Graph().as_default():
            self.blueprint.build()
            loader = WeightLoader(self.weights)
            with tf.compat.v1.Session(config=default_session_config()) as session:
                loader.load(session)
                session.run(tf.compat.v1.train.Scaffold.default_local_init_op())
                for at in range(0, len(arrays[0]), self.batch_size):
                    batch = [each[at : at + self.batch_size] for each in arrays]
                    fed = {port.tensor: each for port, each in zip(self.ports, batch, strict=True)}
                    results.append((len(batch[0]), session.run(self.fetches, fed | self.fed)))
        return results


def totals(shard: Any, inference: Inference, name: str) -> np.ndarray:
    """Return the shard's row count, then the sum over its rows of each mean that is fetched."""
    sums = np.zeros(1 + len(inference.fetches))
    for rows, means in inference.batches(shard, name):
        sums += rows * np.array([1, *map(float, means)])
    return sums


def predicted(shard: Any, inference: Inference, name: str) -> Any:
    """Return a copy of the shard, with its predictions."""
    if isinstance(shard, pd.DataFrame | Mapping) and PREDICTION in shard:
        raise InputError(f"{name} already has a {PREDICTION!r}.", "Rename or drop it.")
    batches = inference.batches(shard, name)
    for rows, values in batches:
        for output, value in zip(inference.fetches, values, strict=True):
            if np.shape(value)[:1] != (rows,):
                raise InputError(
                    f"The output {output!r} has the shape {np.shape(value)} for {rows} rows. "
                    "outputs must have one value for each row."
                )
    outputs = [
        np.concatenate([values[at] for _, values in batches] or [np.empty(0)])
        for at in range(len(inference.fetches))
    ]
    if isinstance(shard, Mapping):
        return {**shard, PREDICTION: outputs[0] if len(outputs) == 1 else outputs}
    if len(outputs) == 1 and outputs[0].ndim == 1:
        return shard.assign(**{PREDICTION: outputs[0]})
    cells = outputs[0] if len(outputs) == 1 else zip(*outputs, strict=True)
    return shard.assign(**{PREDICTION: np.fromiter(cells, object, len(shard))})
