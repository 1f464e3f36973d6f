"""Predict each user's next film from the last ones. Pass the folder of MovieLens's CSV files."""

import sys

import numpy as np
import tensorflow as tf

import inputfns as ifn

keras, folder, HISTORY = tf.keras, sys.argv[1], 10
films = ifn.csv_input_fn(f"{folder}/movies.csv", columns=["movieId", "genres"])
log = ifn.csv_input_fn(f"{folder}/ratings.csv", batch_size=512).join(films, on="movieId")
windows = log.windows(HISTORY + 1, by="userId", order_by="timestamp", min_length=2)

# Split whole windows by the time of their last row, so that test windows keep their history.
END = 1_450_000_000


def is_early(columns):
    return np.array([times[-1] < END for times in columns["timestamp"]])


def history_and_next(columns):
    before = {name: [row[:-1] for row in columns[name]] for name in ("movieId", "genres")}
    return before | {"next": np.array([row[-1] for row in columns["movieId"]])}


early = log.filter([("timestamp", "<", END)])
words = ifn.vocabularies(early, ["movieId", "genres"], max_size=1000, reserved=["<pad>"])
train, test = (
    part.encode(words)
    .map(history_and_next)
    .filter(lambda columns: columns["next"] > 1)  # Only known films are to be predicted.
    .replace(label="next", ragged=ifn.Padded(HISTORY))
    for part in (windows.filter(is_early), windows.filter(lambda columns: ~is_early(columns)))
)

inputs = {name: keras.Input((HISTORY,), dtype="int64", name=name) for name in words}
vectors = [
    keras.layers.Embedding(len(words[name]), 32, mask_zero=True)(inputs[name]) for name in words
]
taste = keras.layers.concatenate([keras.layers.GlobalAveragePooling1D()(v) for v in vectors])
model = keras.Model(inputs, keras.layers.Dense(len(words["movieId"]), "softmax")(taste))
hits = keras.metrics.SparseTopKCategoricalAccuracy(20)
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=[hits])
ifn.fit(model, train.replace(shuffle=True), epochs=4, verbose=0)

labels = np.concatenate([labels for _, labels in test.as_numpy_iterator()])
print(f"The next film is among the model's 20 in {model.evaluate(test(), verbose=0)[1]:.3f}")
print(f"of {test.num_rows:,} cases, and among the 20 most popular in {np.mean(labels < 22):.3f}.")
