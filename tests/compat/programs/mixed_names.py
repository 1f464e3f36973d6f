"""Names from bare Keras, from private modules, and from several parts of contrib at once."""

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Dense
from tensorflow.contrib import rnn
from tensorflow.python.estimator.model_fn import EstimatorSpec
from tensorflow.python.framework import graph_util

model = keras.models.Sequential([Dense(1, input_dim=2)])
model.compile("sgd", "mse")
model.fit(np.ones((8, 2)), np.ones(8), verbose=0)
session = keras.backend.get_session()
graph_util.convert_variables_to_constants(session, session.graph_def, [model.output.op.name])


def model_fn(features, labels, mode):
    outputs, _ = rnn.static_rnn(rnn.GRUCell(2), [features], dtype=tf.float32)
    [output] = tf.contrib.framework.nest.flatten(outputs)
    loss = tf.contrib.losses.softmax_cross_entropy(output, labels)
    step = tf.train.AdamOptimizer().minimize(loss, tf.train.get_global_step())
    metrics = {"mean": tf.contrib.metrics.streaming_mean(labels)}
    return EstimatorSpec(mode, loss=loss, train_op=step, eval_metric_ops=metrics)


def input_fn():
    return tf.random_uniform([2, 2]), tf.eye(2)


for kind in (tf.estimator, tf.contrib.learn):
    for config in (tf.estimator.RunConfig, tf.contrib.learn.RunConfig):
        estimator = kind.Estimator(model_fn, "run", config(keep_checkpoint_max=2))
        assert estimator.config.keep_checkpoint_max == 2
        results = estimator.train(input_fn, steps=2).evaluate(input_fn=input_fn, steps=1)
print(results["global_step"], results["mean"])
