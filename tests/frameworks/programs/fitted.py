"""Trains with `ifn.fit`, and prints all that must be the same however often it was stopped.

    fitted.py FOLDER VARIANT [STEP...]

It prints each step's number, so that a test can kill it. At each STEP it sends itself Ctrl-C, and
then calls `fit` again on the same model.
"""

import json
import os
import re
import signal
import sys

import keras
import numpy as np

import inputfns as ifn

folder, variant, *stops = sys.argv[1:]
stops, scope, arguments = list(map(int, stops)), keras.name_scope("model"), {}
if variant == "mirrored":
    import tensorflow as tf

    two = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
    scope = tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU")).scope()
if variant == "mixed_float16":
    keras.mixed_precision.set_global_policy(variant)
if variant == "initial_epoch":
    arguments["initial_epoch"] = 1


class OwnOptimizers(keras.Model):
    """It steps one optimizer for each of its layers, as a GAN does."""

    def __init__(self, network):
        super().__init__()
        self.network, self.mean = network, keras.metrics.Mean(name="loss")
        self.own = [keras.optimizers.Adam(0.01), keras.optimizers.SGD(0.01, momentum=0.9)]

    def call(self, x, training=False):
        return self.network(x, training=training)

    def train_step(self, data):
        import tensorflow as tf

        for optimizer, layer in zip(self.own, self.network.layers[::2], strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(data[0], training=True)[:, 0] - data[1]) ** 2)
            weights = layer.trainable_weights
            optimizer.apply(tape.gradient(loss, weights), weights)
        self.mean.update_state(loss)
        return {"loss": self.mean.result()}


class Steps(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        print(step := 10 * self.epoch + batch + 1, flush=True)
        if stops and step >= stops[0]:
            del stops[0]
            os.kill(os.getpid(), signal.SIGINT)


def noisy(columns, rng):
    return columns | {"x": columns["x"] + rng.normal(0, 0.1, columns["x"].shape).astype("float32")}


keras.utils.set_random_seed(0)
x = np.random.default_rng(0).random((78, 3), np.float32)
data = ifn.numpy_input_fn(x, 9 * x.sum(axis=1), batch_size=8, shuffle=True)
with scope:
    dropout = keras.layers.Dropout(0 if variant == "mirrored" else 0.2)
    layers = keras.layers.Dense(4), dropout, keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((3,)), *layers])
    model = OwnOptimizers(model) if variant == "own_optimizers" else model
    optimizer = keras.optimizers.Adam(0.01, use_ema=variant == "averaged")
    model.compile(
        optimizer, "mse", steps_per_execution=3 if variant == "steps_per_execution" else 1
    )
os.makedirs(folder, exist_ok=True)
callbacks = [
    keras.callbacks.CSVLogger(f"{folder}/log.csv"),
    keras.callbacks.ModelCheckpoint(
        f"{folder}/{{epoch}}-{{loss:.2f}}.weights.h5", save_weights_only=True
    ),
    Steps(),
]
if not stops:
    arguments |= {"backup_dir": f"{folder}/backup", "save_freq": 4}
while True:
    try:
        arguments |= {"validation_data": data, "callbacks": callbacks, "verbose": 0}
        history = ifn.fit(model, data.map(noisy), epochs=4, **arguments)
        break
    except KeyboardInterrupt:
        pass
with open(f"{folder}/log.csv") as log:
    saved = sorted(name for name in os.listdir(folder) if name.endswith(".h5"))
    weights = [each.tolist() for each in model.get_weights()]
    logs = json.dumps([history.history, history.epoch, log.read(), saved])
    if variant == "mirrored":  # A restored metric is shared out anew, and then rounds otherwise.
        logs = re.sub(r"(\.\d\d)\d+", r"\1", logs)
    print(json.dumps([weights, logs]))
