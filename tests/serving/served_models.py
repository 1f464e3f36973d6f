"""A table with every awkward kind of value, and models whose predictions show every feature."""

import datetime

import numpy as np
import pyarrow as pa
import tensorflow as tf

import inputfns as ifn

v1 = tf.compat.v1


def awkward_table(rows=23):
    def with_nulls(values, every):
        return [None if at % every == every - 1 else each for at, each in enumerate(values)]

    first = datetime.date(2024, 2, 20)
    return pa.table(
        {
            "id": [f"row {n}" for n in range(rows)],
            "Unit price": with_nulls([n / 4 for n in range(rows)], 3),
            "count": with_nulls(range(rows), 5),
            "word": with_nulls([f"W{n % 7}" for n in range(rows)], 4),
            "day": with_nulls([first + datetime.timedelta(n) for n in range(rows)], 6),
            "tags": [[f"t{k}" for k in range(n % 5)] for n in range(rows)],
            "item": [n % 6 for n in range(rows)],
        }
    )


def summary(features):
    """Return a number for each row, which changes with any value and its place."""
    total = 0.0
    for number, tensor in enumerate(tf.nest.flatten(features), 1):
        if isinstance(tensor, tf.SparseTensor):
            tensor = tf.sparse.to_dense(tensor)
        tensor = tensor.to_tensor() if isinstance(tensor, tf.RaggedTensor) else tensor
        tensor = tf.strings.length(tensor) if tensor.dtype == tf.string else tensor
        rows = tf.reshape(tf.cast(tensor, tf.float64), [tf.shape(tensor)[0], -1])
        places = tf.cast(tf.range(tf.shape(rows)[1]) + number, tf.float64)
        total += tf.reduce_sum(tf.sin(rows) * places, 1)
    return total


class Summing(tf.keras.Model):
    def __init__(self):
        super().__init__(autocast=False)
        self.factor = self.add_weight(shape=(), initializer="ones", name="factor")

    def call(self, features):
        return summary(features) * tf.cast(self.factor, tf.float64)


def summing_estimator(folder):
    def model_fn(features, mode):
        factor = v1.get_variable("factor", initializer=np.float64(0))
        if mode == ifn.ModeKeys.PREDICT:
            return ifn.EstimatorSpec(mode, predictions=summary(features) * factor)
        step = v1.train.get_global_step().assign_add(1)
        return ifn.EstimatorSpec(mode, None, tf.constant(0.0), tf.group(factor.assign(1), step))

    return ifn.Estimator(model_fn, folder).train(lambda: {"x": tf.zeros([1])}, steps=1)


def offline(fn):
    features = (batch[0] if isinstance(batch, tuple) else batch for batch in fn())
    return np.concatenate([summary(each) for each in features])
