"""A request to an export against hand-written ops, and `predict` against Keras's."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

import harness
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import inputfns as ifn

keras = tf.keras
TEXTS, NUMBERS, WORDS = [f"text{n}" for n in range(4)], [f"number{n}" for n in range(4)], 100_000


def new_model(sizes: dict[str, int]) -> keras.Model:
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in TEXTS}
    parts = [keras.layers.Embedding(sizes[name], 16)(inputs[name]) for name in TEXTS]
    inputs |= {name: keras.Input((), name=name) for name in NUMBERS}
    parts += [keras.layers.Reshape((1,))(inputs[name]) for name in NUMBERS]
    hidden = keras.layers.Dense(64, "relu")(keras.layers.concatenate(parts))
    return keras.Model(inputs, keras.layers.Dense(1)(hidden))


def export_by_hand(model: keras.Model, words: dict, stats: dict, folder: Path) -> str:
    root = tf.Module()
    root.model = model
    root.tables = {
        name: tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(each.values, np.arange(1, len(each))), 0
        )
        for name, each in words.items()
    }

    def serve(**raw: tf.Tensor) -> dict[str, tf.Tensor]:
        features = {name: root.tables[name].lookup(raw[name]) for name in TEXTS}
        for name in NUMBERS:
            filled = tf.where(tf.math.is_nan(raw[name]), 0.0, raw[name])
            features[name] = (filled - stats[name].mean) / stats[name].std
        return {"prediction": model(features)}

    specs = {name: tf.TensorSpec([None], tf.string) for name in TEXTS}
    specs |= {name: tf.TensorSpec([None]) for name in NUMBERS}
    tf.saved_model.save(root, folder, tf.function(serve).get_concrete_function(**specs))
    return str(folder)


def latency(folder: str, calls: int) -> Callable[[], float]:
    loaded = tf.saved_model.load(folder)
    request = {name: tf.constant(["w7"]) for name in TEXTS}
    request |= {name: tf.constant([1.0]) for name in NUMBERS}

    def requests() -> None:
        for _ in range(calls):
            loaded.signatures["serving_default"](**request)

    requests()
    return lambda: harness.timed(requests) / calls * 1e3


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    report, shrink = harness.Report(args), 100 if args.quick else 1
    random, rows = np.random.default_rng(0), 500_000 // shrink
    columns = {name: [f"w{n}" for n in random.integers(0, WORDS, rows)] for name in TEXTS}
    columns |= {name: random.random(rows, np.float32) for name in NUMBERS}
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table(columns), path := Path(folder, "t.parquet"))
        raw = ifn.parquet_input_fn(path, nulls=dict.fromkeys(NUMBERS, 0.0), batch_size=1024)
        words, stats = ifn.vocabularies(raw, TEXTS), ifn.column_stats(raw)
        fn = raw.encode(words).map(ifn.standardize(stats))
        model = new_model({name: len(each) for name, each in words.items()})
        ours = fn.preprocessing().export(model, Path(folder, "ours"))
        theirs = export_by_hand(model, words, stats, Path(folder, "by hand"))
        calls = 1000 // shrink
        contenders = {"inputfns": latency(ours, calls), "Hand-written": latency(theirs, calls)}
        report.compare("A request of one row", contenders, "ms", lower_is_better=True, memory=False)

        def speed(work: Callable[[], object]) -> Callable[[], float]:
            return lambda: rows / harness.timed(work) / 1e6

        contenders = {
            "inputfns": speed(lambda: ifn.predict(model, fn)),
            "Keras's predict": speed(lambda: model.predict(fn(), verbose=0)),
            "inputfns, with the export": speed(lambda: ifn.predict(ours, raw)),
        }
        report.compare("Scoring a table", contenders, "M rows/s", memory=False)


if __name__ == "__main__":
    main()
