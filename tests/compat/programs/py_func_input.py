"""Kind (c): contrib's Estimator, optimize_loss and an input that calls Python."""

import numpy as np
import tensorflow as tf

random = np.random.RandomState(0)


def read():
    x = random.rand(16, 2).astype(np.float32)
    return x, x @ np.float32([[1], [2]])


def input_fn():
    x, y = tf.py_func(read, [], [tf.float32, tf.float32], stateful=True)
    x.set_shape([16, 2])
    y.set_shape([16, 1])
    return x, y


def model_fn(features, labels, mode):
    output = tf.contrib.layers.fully_connected(features, 1, activation_fn=None)
    loss = train_op = None
    if mode != tf.contrib.learn.ModeKeys.INFER:
        loss = tf.losses.mean_squared_error(labels, output)
    if mode == tf.contrib.learn.ModeKeys.TRAIN:
        train_op = tf.contrib.layers.optimize_loss(
            loss=loss,
            learning_rate=0.3,
            optimizer="SGD",
            global_step=tf.contrib.framework.get_global_step(),
        )
    return tf.contrib.learn.ModelFnOps(mode, output, loss, train_op)


tf.logging.set_verbosity(tf.logging.INFO)
config = tf.contrib.learn.RunConfig(
    save_checkpoints_steps=10, save_summary_steps=10, save_checkpoints_secs=None
)
model = tf.contrib.learn.Estimator(model_fn=model_fn, model_dir="run", config=config)
model.fit(input_fn=input_fn, steps=200)
assert model.evaluate(*read())["loss"] < 1e-3
assert model.evaluate(input_fn=input_fn, steps=2)["global_step"] == 200
print("predicted", [round(float(each[0])) for each in model.predict(np.float32([[1, 1], [0, 1]]))])
