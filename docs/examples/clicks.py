"""A click model, from daily Parquet files with strings, nulls, lists and weights to an export."""

import os
import tempfile

import numpy as np
import pandas as pd
import tensorflow as tf

import inputfns as ifn

keras = tf.keras
folder = tempfile.TemporaryDirectory()
log, served = (os.path.join(folder.name, name) for name in ("log", "served"))

# A made-up log. Users mostly click ads of the topic that fills their history.
random, rows = np.random.default_rng(0), 20_000
user, ad = random.integers(0, 2000, rows), random.integers(0, 40, rows)
pd.DataFrame(
    {
        "day": np.arange(rows) % 5,
        "user": [f"u{each}" for each in user],
        "ad": [f"ad{each}" for each in ad],
        "history": [[f"ad{u % 8 + 8 * n}" for n in range(1 + u % 5)] for u in user],
        "country": random.choice(["fr", "de", None], rows),
        "price": np.where(random.random(rows) < 0.02, np.nan, random.gamma(2, 50, rows)),
        "w": random.choice([1.0, 2.0], rows),
        "clicked": random.random(rows) < np.where(user % 8 == ad % 8, 0.6, 0.01),
    }
).to_parquet(log, partition_cols=["day"])

data = ifn.parquet_input_fn(
    log,
    columns=["ad", "history", "country", "price"],
    label="clicked",
    weight="w",
    nulls={"price": ifn.DROP},
    dtypes={"price": "float32", "clicked": "float32"},
    batch_size=256,
)
train, test = data.split([0.9, 0.1], by="user")
words = ifn.vocabularies(train, ["ad", "country"], min_count=5)
words["history"] = words["ad"]  # They share an embedding.
scale = ifn.standardize(ifn.column_stats(train), ["price"])
train, test = (
    part.encode(words).map(scale).replace(ragged={"history": ifn.Padded(4, keep="last")})
    for part in (train, test)
)


def with_random_ad(columns, rng):
    """Turn a click into a negative. Every epoch draws other ads."""
    ads = rng.integers(1, len(words["ad"]), len(columns["ad"]))
    return columns | {"ad": ads, "clicked": np.zeros_like(columns["clicked"])}


clicks, skips = (train.filter([("clicked", "=", value)]) for value in (True, False))
balanced = ifn.mix([skips, clicks, clicks.map(with_random_ad)], [0.6, 0.3, 0.1])
balanced = balanced.replace(shuffle=True)

shapes = {"ad": (), "history": (4,), "country": (), "price": ()}
inputs = {
    name: keras.Input(shape, dtype="int64" if name in words else "float32", name=name)
    for name, shape in shapes.items()
}
ads = keras.layers.Embedding(len(words["ad"]), 16)
taste = keras.layers.GlobalAveragePooling1D()(ads(inputs["history"]))
country = keras.layers.Embedding(len(words["country"]), 2)(inputs["country"])
parts = [ads(inputs["ad"]) * taste, country, keras.layers.Reshape((1,))(inputs["price"])]
model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(keras.layers.concatenate(parts)))
auc = keras.metrics.AUC(name="auc")
model.compile(keras.optimizers.Adam(0.03), "binary_crossentropy", weighted_metrics=[auc])
ifn.fit(model, balanced, epochs=3, verbose=0)
print(f"AUC on new users: {model.evaluate(test.for_keras(), verbose=0)[1]:.3f}")

# The export takes raw requests. Its preprocessing is that of the mix's first input.
loaded = tf.saved_model.load(balanced.preprocessing().export(model, served))
answer = loaded.signatures["serving_default"](
    ad=tf.constant(["ad3", "ad4"]),
    history=tf.constant([["ad11", "ad19"]] * 2),
    history_lengths=tf.constant([2, 2], tf.int64),
    country=tf.constant(["fr", "nowhere"]),
    price=tf.constant([80.0, 80.0], tf.float64),
)
print(ifn.predict(served, test, keep=["user", "ad"]).head(3).round(2))
print("Chances of a click: {:.3f} and {:.3f}".format(*answer["prediction"].numpy().ravel()))
folder.cleanup()
