"""Goes on from a canned model's model_dir, and prints its losses before and after.

To write tf-2.15/, run it on TensorFlow 2.15 in an empty folder, twice. Keep the checkpoint of the
first run, and the output of the second as expected.json.
"""

import json

import numpy as np
import tensorflow as tf

import inputfns as ifn

x = np.arange(64, dtype=np.float32) / 32 - 1
kinds = np.array(["a", "b"] * 32)
data = ifn.numpy_input_fn({"x": x, "kind": kinds}, (x > 0.2).astype(int), 8, shuffle=False)
kind = tf.feature_column.categorical_column_with_vocabulary_list("kind", ["a", "b"])
deep = [tf.feature_column.numeric_column("x"), tf.feature_column.embedding_column(kind, 2)]
model = tf.estimator.DNNLinearCombinedClassifier(
    "run", [kind], dnn_feature_columns=deep, dnn_hidden_units=[4]
)
before = model.evaluate(data)["loss"]
after = model.train(data.replace(num_epochs=20)).evaluate(data)["loss"]
print(json.dumps([float(before), float(after)]))
