"""Writes a model's recommendations as a SavedModel: what it stores, and its signatures.

`export_top` gathers the model into plain arrays, and `ServedGraph` builds the ops. The arrays are
saved as variables, not as constants, so a graph's limit of 2 GiB does not apply. This module loads
TensorFlow, and is imported only by `export_saved_model`.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa
import tensorflow as tf

from inputfns.tensors.export_folders import new_export
from inputfns.tensors.tables import arrays_as_variables
from inputfns.wals.matrices.ids import COLS, ROWS, IdTable, encode
from inputfns.wals.serving.answers import popularity
from inputfns.wals.serving.exclusions import Exclusions
from inputfns.wals.serving.served_graph import ServedGraph, ServedModel
from inputfns.wals.solving.objective import Objective
from inputfns.wals.training.state import ModelState

v1 = tf.compat.v1


def export_top(
    base: str,
    state: ModelState,
    vectors: tuple[np.ndarray, np.ndarray],
    objective: Objective,
    k: int,
    exclusions: Exclusions,
    columns: np.ndarray | None,
    unknown: str,
) -> bytes:
    """Write the model to a new timestamped folder in `base`, which appears only when whole.

    It returns that folder. `vectors` are both sides' factors, joined with any biases. `columns` are
    the positions that may be answered, or None for all. `unknown` says what the export does with an
    id that the model lacks: "error", "skip" or "popular".
    """
    other_ids = excluded = None
    if exclusions.parts:
        row_ids = state.ids[ROWS].index
        if unknown == "popular" and (others := _other_rows(exclusions, state.ids[ROWS])):
            other_ids, row_ids = _servable(others), row_ids.append(others.index)
        excluded = _excluded(exclusions, row_ids)
    model = ServedModel(
        ids=(_servable(state.ids[ROWS]), _servable(state.ids[COLS])),
        vectors=vectors,
        objective=objective,
        mean=None if state.biases is None else state.biases.mean,
        is_damped=state.damping is not None,
        k=min(k, len(state.ids[COLS])),
        unknown=unknown,
        candidates=columns,
        popularity=popularity(state).astype(np.float32) if unknown == "popular" else None,
        other_row_ids=other_ids,
        excluded=excluded,
    )
    return new_export(base, lambda folder: _write(model, folder))


def _servable(ids: IdTable) -> np.ndarray:
    """Return ids as int64 or float64 where those hold them, and else as bytes."""
    kind = ids.array.type
    if pa.types.is_floating(kind):
        return ids.array.to_numpy().astype(np.float64)
    if pa.types.is_integer(kind) and ids.at(len(ids) - 1) < 2**63:
        return ids.array.to_numpy().astype(np.int64)
    values = ids.array.to_pylist()
    return np.array([x if isinstance(x, bytes) else str(x).encode() for x in values], object)


def _other_rows(exclusions: Exclusions, known: IdTable) -> IdTable | None:
    """Return the ids that have exclusions and no factors."""
    found = [
        part.matrix.ids[ROWS].array.filter(pa.array(part.model_rows() < 0))
        for part in exclusions.parts
    ]
    others = pa.chunked_array([each.cast(known.array.type) for each in found])
    return encode(others, "the row ids of exclude")[0] if len(others) else None


def _excluded(exclusions: Exclusions, row_ids: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """Return `(bounds, cols)`: row i leaves out the columns `cols[bounds[i, 0]:bounds[i, 1]]`.

    `bounds` has one more row than there are ids. That last one is empty, and serves unknown ids.
    """
    most = sum(int(part.matrix.counts(ROWS).sum()) for part in exclusions.parts)
    cols, bounds, total = np.empty(most, np.int32), np.zeros((len(row_ids) + 1, 2), np.int64), 0
    for which, block in exclusions.select(row_ids):
        bounds[which, 0], bounds[which, 1] = total + block.indptr[:-1], total + block.indptr[1:]
        cols[total : total + len(block.indices)] = block.indices
        total += len(block.indices)
    return bounds, cols[:total]


def _write(model: ServedModel, folder: str) -> None:
    """Build the graph, feed each stored array into its variable, and save both in `folder`."""
    graph = ServedGraph(model)
    with tf.Graph().as_default(), v1.Session() as session, arrays_as_variables() as variables:
        signatures = {
            name: v1.saved_model.predict_signature_def(*each)
            for name, each in graph.signatures().items()
        }
        saver = v1.train.Saver(sharded=True)  # No op may be added once the session has run.
        for stored, variable in variables.items():
            session.run(variable.initializer, {variable.initial_value: stored.array})
        builder = v1.saved_model.Builder(folder)
        builder.add_meta_graph_and_variables(
            session,
            [tf.saved_model.SERVING],
            signatures,
            saver=saver,
            strip_default_attrs=True,
        )
        builder.save()
