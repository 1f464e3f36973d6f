"""Kind (b): SKCompat, and a reference variable that counts the rows."""

import numpy as np
import tensorflow as tf
from tensorflow.contrib import learn
from tensorflow.contrib.learn.python.learn.estimators.model_fn import ModelFnOps

tf.logging.set_verbosity(tf.logging.INFO)


def model_fn(features, targets, mode):
    total = tf.Variable(0.0, name="total")
    added = tf.assign_add(total, tf.reduce_sum(features), name="added")
    step = tf.assign_add(tf.contrib.framework.get_global_step(), 1)
    return ModelFnOps(
        mode, predictions=total, loss=tf.constant(0.0), train_op=tf.group(added, step)
    )


ones = np.ones(1000, np.float32)
learn.SKCompat(learn.Estimator(model_fn=model_fn)).fit(
    x=ones,
    y=ones,
    batch_size=123,
    steps=7,
    monitors=[tf.train.LoggingTensorHook(["total"], every_n_iter=1)],
)
