"""Fits a Keras model with backups, kills itself at a step if asked, and prints the weights."""

import os
import signal
import sys

import numpy as np
import tensorflow as tf

import inputfns as ifn

folder, replicas, save_freq, kill_at = sys.argv[1], *map(int, sys.argv[2:])
devices = [tf.config.LogicalDeviceConfiguration()] * replicas
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
strategy = tf.distribute.get_strategy()
if replicas > 1:
    strategy = tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))


def noisy(columns, rng):
    return columns | {"x": columns["x"] + rng.normal(0, 0.1, columns["x"].shape).astype("float32")}


class Kill(tf.keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations.numpy()) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)


x = np.random.default_rng(0).random((78, 3), np.float32)
fn = ifn.numpy_input_fn(x, x.sum(axis=1) ** 2, batch_size=8, shuffle=True).map(noisy)
with strategy.scope():
    layer = tf.keras.layers.Dense(1, kernel_initializer="zeros")
    model = tf.keras.Sequential([tf.keras.Input((3,)), layer])
    model.compile(tf.keras.optimizers.Adam(0.1), "mse")
backup = tf.keras.callbacks.BackupAndRestore(folder, save_freq=save_freq or "epoch")
model.fit(fn.for_keras(resume_from=model), epochs=3, callbacks=[backup, Kill()], verbose=0)
print(int(model.optimizer.iterations.numpy()), [each.tolist() for each in model.get_weights()])
