"""A job to run every day, over a folder of Parquet files that gains one a day.

    python daily.py LOG_FOLDER MODEL_FOLDER [MOST_STEPS]

Each run trains 3 more epochs on all the days so far. If it is stopped, the next run first finishes
the epoch that was begun, even if a new day has arrived meanwhile.
"""

import os
import sys

import tensorflow as tf

import inputfns as ifn

v1, MOST_ITEMS = tf.compat.v1, 1000
log, model_dir, *most_steps = sys.argv[1:]
data = ifn.parquet_input_fn(log, label="price", dtypes={"price": "float32"}, batch_size=100)

# Yesterday's ids stay, and new items get the next ones.
path = f"{model_dir}/items.parquet"
earlier = {"item": ifn.Vocabulary.load(path)} if os.path.exists(path) else None
words = ifn.vocabularies(data, ["item"], max_size=MOST_ITEMS, extend=earlier)
words["item"].save(path)
data = data.encode(words)


def model_fn(features, labels, mode):
    # The table has room for every id that there will ever be, and one for the unknown.
    table = v1.get_variable("prices", [MOST_ITEMS + 1], initializer=v1.zeros_initializer())
    loss = tf.reduce_mean((tf.gather(table, features["item"]) - labels) ** 2)
    train_op = v1.train.GradientDescentOptimizer(3).minimize(loss, v1.train.get_global_step())
    return ifn.EstimatorSpec(mode, loss=loss, train_op=train_op)


estimator = ifn.Estimator(model_fn, model_dir)
train = data.replace(shuffle=True, num_epochs=3, resume=True)
estimator.train(train, steps=int(most_steps[0]) if most_steps else None)
result = estimator.evaluate(data)
known = len(words["item"].values)
print(f"Step {result['global_step']}: {known} items, squared error {result['loss']:.4f}")
