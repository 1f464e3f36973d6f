"""Train Keras on JAX from Parquet, in a process that cannot import TensorFlow.

pip install jax
python docs/examples/keras_on_jax.py
"""

# ruff: noqa: E402 (Keras chooses its backend when it is imported.)
import os
import sys
import tempfile

os.environ["KERAS_BACKEND"] = "jax"
sys.modules["tensorflow"] = None  # Importing it now fails, to show that nothing here needs it.

import keras
import numpy as np
import pandas as pd

import inputfns as ifn


def main(folder):
    x = np.random.default_rng(0).standard_normal(1000, np.float32)
    pd.DataFrame({"x": x, "y": 3 * x + 1}).to_parquet(f"{folder}/line.parquet")
    data = ifn.parquet_input_fn(f"{folder}/line.parquet", label="y", batch_size=50)

    inputs = keras.Input((), name="x")
    outputs = keras.layers.Dense(1)(keras.layers.Reshape((1,))(inputs))
    model = keras.Model({"x": inputs}, outputs)
    model.compile(keras.optimizers.SGD(0.1), "mse")

    ifn.fit(model, data.replace(shuffle=True), epochs=3, backup_dir=f"{folder}/backup", verbose=0)

    loss = model.evaluate(data.as_numpy_iterator(), steps=data.steps_per_epoch, verbose=0)
    print(f"Loss on {keras.backend.backend()}: {loss:.6f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
