"""A SavedModel that gives each row id's best columns, in TensorFlow's own ops."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import tensorflow as tf

from inputfns.estimator.export.saved_model import new_export
from inputfns.wals.inputs.adapter import ReindexedMatrix
from inputfns.wals.matrices.ids import COLS, ROWS, IdTable
from inputfns.wals.training.state import ModelState

v1 = tf.compat.v1

_SCORES = 1 << 22  # Scores that a request holds at once.


def export_top(state: ModelState, base: str, k: int, exclude: ReindexedMatrix | None) -> bytes:
    """Write the model to a new timestamped folder in `base`, which appears only when whole."""
    arrays = {
        "row_ids": _servable(state.ids[ROWS]),
        "col_ids": _servable(state.ids[COLS]),
        "row_factors": state.factors[ROWS],
        "col_factors": state.factors[COLS],
    }
    if exclude is not None:
        arrays |= _excluded(exclude, len(state.ids[ROWS]))
    return new_export(base, lambda folder: _write(arrays, min(k, len(state.ids[COLS])), folder))


def _servable(ids: IdTable) -> np.ndarray:
    """Return ids as int64 or float64 where those hold them, and else as bytes."""
    kind = ids.array.type
    if pa.types.is_floating(kind):
        return ids.array.to_numpy().astype(np.float64)
    if pa.types.is_integer(kind) and ids.at(len(ids) - 1) < 2**63:
        return ids.array.to_numpy().astype(np.int64)
    values = ids.array.to_pylist()
    return np.array([x if isinstance(x, bytes) else str(x).encode() for x in values], object)


def _excluded(exclude: ReindexedMatrix, num_rows: int) -> dict[str, np.ndarray]:
    """Return all the columns to leave out, and the range of those that each row has."""
    rows = exclude.own_rows(np.arange(num_rows))
    cols = np.empty(exclude.matrix.counts(ROWS)[rows[rows >= 0]].sum(), np.int32)
    bounds, total = np.empty((num_rows, 2), np.int64), 0
    for which, block in exclude.select(rows):
        bounds[which, 0], bounds[which, 1] = total + block.indptr[:-1], total + block.indptr[1:]
        cols[total : total + len(block.indices)] = block.indices
        total += len(block.indices)
    return {"excluded_bounds": bounds, "excluded_cols": cols[:total]}


def _write(arrays: dict[str, np.ndarray], k: int, folder: str) -> None:
    with tf.Graph().as_default(), v1.Session() as session:
        stored = {}
        for name, array in arrays.items():
            # Fed, since a constant would count against the 2 GiB that a graph can hold.
            value = v1.placeholder(tf.as_dtype(array.dtype), array.shape)
            stored[name] = v1.Variable(value, trainable=False, name=name, use_resource=True)
            session.run(stored[name].initializer, {value: array})
        asked = v1.placeholder(stored["row_ids"].dtype, [None], "asked")
        outputs = _top_k(stored, _positions(stored["row_ids"], asked), k)
        signature = v1.saved_model.predict_signature_def({"row_ids": asked}, outputs)
        builder = v1.saved_model.Builder(folder)
        builder.add_meta_graph_and_variables(
            session,
            [tf.saved_model.SERVING],
            {tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY: signature},
            main_op=v1.tables_initializer(),
            strip_default_attrs=True,
        )
        builder.save()


def _positions(ids: tf.Variable, asked: tf.Tensor) -> tf.Tensor:
    """Return the position of each id, in an op that fails for an unknown one."""
    count = ids.shape[0]
    if ids.dtype == tf.string:
        pairs = tf.lookup.KeyValueTensorInitializer(ids, tf.range(count, dtype=tf.int64))
        positions = v1.lookup.StaticHashTable(pairs, 0).lookup(asked)
    else:
        positions = tf.minimum(tf.searchsorted(ids, asked, out_type=tf.int64), count - 1)
    unknown = tf.boolean_mask(asked, tf.not_equal(tf.gather(ids, positions), asked))
    message = ["unknown row id", unknown, "The model knows only the ids of its first fit."]
    check = tf.debugging.Assert(tf.equal(tf.size(unknown), 0), message, summarize=5)
    with tf.control_dependencies([check]):
        return tf.identity(positions)


def _top_k(stored: dict[str, tf.Variable], rows: tf.Tensor, k: int) -> dict[str, tf.Tensor]:
    step = max(1, _SCORES // stored["col_factors"].shape[0])
    batches = tf.maximum(1, (tf.size(rows) + step - 1) // step)

    def rank(batch: tf.Tensor, scores: tf.TensorArray, cols: tf.TensorArray) -> tuple:
        best = tf.math.top_k(_scores(stored, rows[batch * step : (batch + 1) * step]), k)
        return batch + 1, scores.write(batch, best.values), cols.write(batch, best.indices)

    parts = [
        tf.TensorArray(dtype, batches, infer_shape=False, element_shape=[None, k])
        for dtype in (tf.float32, tf.int32)
    ]
    _, *parts = tf.while_loop(lambda batch, *_: batch < batches, rank, [0, *parts], None, 1)
    scores, cols = (tf.reshape(part.concat(), [-1, k]) for part in parts)
    real, ids = scores > -np.inf, stored["col_ids"]
    padding = tf.constant("" if ids.dtype == tf.string else -1, ids.dtype)
    return {
        "col_ids": tf.where(real, tf.gather(ids, cols), padding),
        "scores": scores,
        "counts": tf.math.count_nonzero(real, 1),
    }


def _scores(stored: dict[str, tf.Variable], rows: tf.Tensor) -> tf.Tensor:
    """Return [rows, all columns], with -inf for the excluded."""
    queries = tf.gather(stored["row_factors"], rows)
    scores = tf.matmul(queries, stored["col_factors"], transpose_b=True)
    if "excluded_cols" not in stored:
        return scores
    bounds = tf.gather(stored["excluded_bounds"], rows)
    entries = tf.ragged.range(bounds[:, 0], bounds[:, 1])
    cols = tf.cast(tf.gather(stored["excluded_cols"], entries.values), tf.int64)
    cells = tf.stack([entries.value_rowids(), cols], 1)
    return tf.tensor_scatter_nd_update(scores, cells, tf.fill(tf.shape(cols), -np.inf))
