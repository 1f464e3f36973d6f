"""Inputs of every kind that run into trouble halfway, and the ways to consume them."""

import tempfile

import numpy as np
import pyarrow as pa
import tensorflow as tf

import inputfns as ifn
from tests.estimator.models import line_model
from tests.helpers import write

KINDS = ["parquet", "csv", "source", "generator", "reader"]
ROWS, BATCH, TROUBLE_AT = 4000, 100, 3000


def columns(start, stop):
    return {"x": np.arange(start, stop, dtype="f4"), "y": np.zeros(stop - start, "f4")}


def rows_of(batch):
    return batch[0]["x"].numpy().tolist()


class Pieces:
    schema = pa.schema({"x": pa.float32(), "y": pa.float32()})

    def __init__(self, visit, pieces=ROWS // BATCH):
        self.visit, self.piece_rows = visit, [BATCH] * pieces

    def read(self, piece, names):
        self.visit(piece * BATCH)
        return columns(piece * BATCH, (piece + 1) * BATCH)


def troubled(kind, trouble, folder):
    """Return an input_fn that calls `trouble()` in the background. Files do so in a transform."""

    def visit(row):
        if row == TROUBLE_AT:
            trouble()

    def transform(batch):
        if TROUBLE_AT in batch["x"]:
            trouble()
        return batch

    def examples():
        for row in range(ROWS):
            visit(row)
            yield {"x": np.float32(row), "y": np.float32(0)}

    def reader(starts=iter(range(0, ROWS, BATCH))):  # noqa: B008
        visit(start := next(starts))
        return columns(start, start + BATCH)

    options = {"batch_size": BATCH, "shuffle": False, "memory_budget": 16_000}
    if kind == "reader":
        return ifn.reader_input_fn(reader, label="y")
    if kind == "generator":
        return ifn.generator_input_fn(examples, "y", **options)
    if kind == "source":
        return ifn.source_input_fn(Pieces(visit), label="y", **options)
    options |= {"label": "y", "transform": transform}
    if kind == "parquet":
        path = write(folder / "rows.parquet", columns(0, ROWS), 1000)
        return ifn.parquet_input_fn(path, **options)
    (folder / "rows.csv").write_text("x,y\n" + "".join(f"{row},0\n" for row in range(ROWS)))
    return ifn.csv_input_fn(folder / "rows.csv", dtypes={"x": "float32", "y": "float32"}, **options)


def iterate(fn, folder):
    list(fn())


def fit(fn, folder):
    inputs = {"x": tf.keras.Input((1,), name="x")}
    model = tf.keras.Model(inputs, tf.keras.layers.Dense(1)(inputs["x"]))
    model.compile("adam", "mse")
    model.fit(fn.for_keras(), verbose=0, shuffle=False)


def estimator(folder):
    return ifn.Estimator(line_model(), tempfile.mkdtemp(dir=folder))


def train(fn, folder):
    estimator(folder).train(
        lambda: fn.dataset().map(lambda f, y: ({"x": f["x"] * 0}, y)).prefetch(2)
    )


CONSUMERS = {"eager": iterate, "keras": fit, "estimator": train}
