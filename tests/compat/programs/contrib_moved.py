"""Names of contrib that only moved, and the remedy for a fused cell."""

import importlib

import pytest
import tensorflow as tf
from tensorflow.contrib.tpu.python.tpu import tpu_config, tpu_estimator

from inputfns.compat.contrib_names import PACKAGES

for package, (sources, _) in PACKAGES.items():
    module = importlib.import_module(f"tensorflow.contrib.{package}")
    for source in sources:
        assert [n for n in source.partition(": ")[2].split() if not hasattr(module, n)] == [], (
            source
        )
assert tpu_config.RunConfig is tf.estimator.tpu.RunConfig and tpu_estimator.TPUEstimatorSpec
assert tf.contrib.estimator.stop_if_no_decrease_hook and tf.contrib.estimator.multi_class_head(3)

table = tf.contrib.lookup.index_table_from_tensor(mapping=["a", "b"], num_oov_buckets=1)
words = tf.data.Dataset.from_tensor_slices(["b", "a", "c"])
words = words.apply(tf.contrib.data.shuffle_and_repeat(1, 1))
words = words.apply(tf.contrib.data.batch_and_drop_remainder(2)).make_one_shot_iterator().get_next()
ids = table.lookup(words)
with pytest.raises(AttributeError, match="LSTMCell or GRUCell, with"):
    tf.contrib.rnn.LSTMBlockFusedCell(3)
steps, _ = tf.nn.dynamic_rnn(
    tf.nn.rnn_cell.LSTMCell(3), tf.ones([5, 2, 1]), dtype=tf.float32, time_major=True
)
layers = tf.contrib.layers
given = {"a": [[40.0]], "b": [[3.0]], "k": [["y"]], "z": [["y"]]}
columns = [
    layers.real_valued_column("a"),
    layers.one_hot_column(layers.sparse_column_with_keys("k", ["x", "y", "w"])),
    layers.one_hot_column(layers.sparse_column_with_hash_bucket("z", 2)),
    layers.embedding_column(
        layers.sparse_column_with_hash_bucket("z", 3), 1, initializer=tf.constant_initializer(7)
    ),
    layers.bucketized_column(layers.real_valued_column("b"), [5.0]),
]
side_by_side = layers.input_from_feature_columns(
    {k: tf.constant(v) for k, v in given.items()}, columns
)
with tf.Session() as session:
    session.run([tf.tables_initializer(), tf.global_variables_initializer()])
    found = session.run(ids)
    assert session.run(side_by_side).tolist() == [
        [1.0, 0.0, 7.0, 0.0, 1.0, 0.0, 1.0, 0.0, 40.0]
    ]  # As recorded on 1.15.
    print(found.tolist(), session.run(steps).shape)
