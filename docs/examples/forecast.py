"""Forecast the next 12 hours of several shops from their last 48."""

import numpy as np
import pandas as pd
import tensorflow as tf

import inputfns as ifn

keras, PAST, FUTURE, END = tf.keras, 48, 12, 1600

# A made-up log, in no order. Each shop has its own daily wave.
random = np.random.default_rng(0)
shop, hour = np.divmod(random.permutation(8 * 2000), 2000)
sales = 50 + (10 + shop) * np.sin(2 * np.pi * hour / 24 + shop) + random.normal(0, 2, len(hour))
log = pd.DataFrame({"shop": shop, "hour": hour, "sales": sales.astype("float32")})


def past_and_future(columns):
    return {"past": columns["sales"][:, :PAST], "future": columns["sales"][:, PAST:]}


def examples(rows):
    windows = rows.map(scale).windows(PAST + FUTURE, by="shop", order_by="hour")
    return windows.map(past_and_future).replace(label="future")


# No hour that the test forecasts is in a training window.
data = ifn.shards_input_fn([log], batch_size=256)
early, late = data.filter([("hour", "<", END)]), data.filter([("hour", ">=", END - PAST)])
scale = ifn.standardize(ifn.column_stats(early), ["sales"])
train, test = examples(early).replace(shuffle=True), examples(late)

past = keras.Input((PAST,), name="past")
model = keras.Model({"past": past}, keras.layers.Dense(FUTURE)(past))
model.compile(keras.optimizers.Adam(0.003), "mse")
ifn.fit(model, train, epochs=15, verbose=0)

yesterday = [(x["past"][:, -24 : FUTURE - 24] - y) ** 2 for x, y in test.as_numpy_iterator()]
print(f"Squared error of the model: {model.evaluate(test(), verbose=0):.4f}")
print(f"Squared error of repeating yesterday: {np.concatenate(yesterday).mean():.4f}")
