"""Neural collaborative filtering: predict a rating's stars from its user and item.

python ncf.py [ratings.csv] [--workers N] [--epochs N]

The file has a header, then user, item and rating in its first three columns, as MovieLens does.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow.compat.v1 as tf
from sklearn.model_selection import train_test_split

from inputfns import Estimator
from inputfns.shards import read_csv

CLASSES = 5


def embed(name, ids, count, width):
    start = tf.random_normal_initializer(stddev=0.01)
    return tf.nn.embedding_lookup(tf.get_variable(name, [count, width], initializer=start), ids)


def dense(name, x, width):
    kernel = tf.get_variable(f"{name}/kernel", [x.shape[-1], width])
    return x @ kernel + tf.get_variable(f"{name}/bias", [width], initializer=tf.zeros_initializer())


class NCF:
    """The model, built in the default graph."""

    def __init__(self, users, items, width=20, hidden=(40, 20, 10)):
        self.user, self.item, self.label = (tf.placeholder(tf.int32, (None,)) for _ in range(3))
        with tf.name_scope("GMF"):
            product = embed("gmf_user", self.user, users, width)
            product *= embed("gmf_item", self.item, items, width)
        with tf.name_scope("MLP"):
            user = embed("mlp_user", self.user, users, width)
            mlp = tf.concat([user, embed("mlp_item", self.item, items, width)], axis=1)
            for number, size in enumerate(hidden):
                mlp = tf.nn.relu(dense(f"hidden_{number}", mlp, size))
        with tf.name_scope("prediction"):
            logits = dense("logits", tf.concat([product, mlp], axis=1), CLASSES)
            self.class_number = tf.argmax(logits, axis=1, output_type=tf.int32)
        with tf.name_scope("loss"):
            self.loss = tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(labels=self.label, logits=logits)
            )
        with tf.name_scope("optimization"):
            self.optim = tf.train.AdamOptimizer(1e-3, name="Adam")
            self.optimizer = self.optim.minimize(self.loss)


def write_ratings(source, folder):
    """Write user:item:stars files. Half stars are rounded up."""
    if source:
        user, item, stars = pd.read_csv(source, usecols=[0, 1, 2]).to_numpy().T
    else:
        random = np.random.default_rng(0)
        user, item = random.integers(100, size=(2, 20_000))
        stars = 2.5 + random.normal(size=100)[user] + random.normal(size=100)[item]
    ratings = pd.DataFrame(
        {
            "user": pd.factorize(user)[0],
            "item": pd.factorize(item)[0],
            "stars": np.ceil(stars).clip(1, CLASSES).astype(int),
        }
    )
    files = [str(folder / f"ratings-{number}.dat") for number in range(4)]
    for number, file in enumerate(files):
        ratings[number::4].to_csv(file, sep=":", header=False, index=False)
    return files


def shift_label(frame):
    frame["label"] = frame["label"] - 1
    return frame


def split_train_test(frame):
    return train_test_split(frame, test_size=0.2, random_state=100)


def run(files, model_dir, epochs):
    data = read_csv(
        files,
        sep=":",
        header=None,
        names=["user", "item", "label"],
        usecols=[0, 1, 2],
        dtype={0: np.int32, 1: np.int32, 2: np.int32},
    )
    users, items = (int(data[column].unique().max()) + 1 for column in ("user", "item"))
    train, test = data.transform_shard(shift_label).transform_shard(split_train_test).split()

    with tf.Graph().as_default():
        tf.set_random_seed(0)
        model = NCF(users, items)
    estimator = Estimator.from_graph(
        inputs=[model.user, model.item],
        outputs=[model.class_number],
        labels=[model.label],
        loss=model.loss,
        optimizer=model.optim,
        model_dir=model_dir,
        metrics={"loss": model.loss},
    )
    columns = {"feature_cols": ["user", "item"], "label_cols": ["label"]}
    estimator.fit(data=train, batch_size=1280, epochs=epochs, validation_data=test, **columns)
    scores = estimator.evaluate(test, **columns)
    predictions = estimator.predict(test, feature_cols=["user", "item"])

    def class_counts(shards):
        counts = shards.transform_shard(lambda f: np.bincount(f["label"], minlength=CLASSES))
        return sum(counts.collect())

    guess = class_counts(test)[class_counts(train).argmax()] / len(test)
    right = predictions.transform_shard(lambda f: np.sum(f["prediction"] == f["label"]))
    print(f"Accuracy: {sum(right.collect()) / len(test):.3f}")
    print(f"Always guessing the commonest class: {guess:.3f}")
    print(f"Loss: {scores['loss']:.3f}")
    first = predictions.transform_shard(lambda frame: frame.head(3)).collect()[0]
    print(first.to_string(index=False))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", nargs="?", help="a CSV file; by default, made-up ratings")
    parser.add_argument("--workers", type=int, help="train on so many local Dask workers")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if arguments.workers:
            from distributed import Client, LocalCluster

            cluster = LocalCluster(
                n_workers=arguments.workers, host="127.0.0.1", dashboard_address=None
            )
            stack.enter_context(Client(stack.enter_context(cluster)))
        run(write_ratings(arguments.ratings, folder), folder / "model", arguments.epochs)


if __name__ == "__main__":
    main()
