"""A user's program, which each release runs first and today's code second.

    python program.py store FOLDER         makes the data, and stops each job half way
    python program.py continue FOLDER...   goes on from there in each folder, the newest last

Each prints one line of JSON. It uses public names only. A name that the oldest release lacks is
used only where the release that filled the folder has it.
"""

import hashlib
import importlib
import inspect
import json
import os
import socket
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import inputfns as ifn

v1 = tf.compat.v1
ROWS, BATCH, STOP = 120_000, 2000, 23
SMALL = 1 << 18  # a budget that none of the tables fits
VOCABULARY = "vocabulary.parquet"


def write_data(folder):
    ids = np.arange(ROWS)
    table = pa.table({"id": ids, "x": np.random.default_rng(0).random(ROWS)})
    text = table.append_column("word", pa.array([f"w{each % 50}" for each in ids]))
    pq.write_table(table, folder / "small_groups.parquet", row_group_size=100)
    pq.write_table(table, folder / "groups.parquet", row_group_size=3000)
    pq.write_table(text, folder / "text.parquet", row_group_size=3000)
    wide = {f"x{n}": np.random.default_rng(n).random(ROWS) for n in range(8)}
    pq.write_table(pa.table({"id": ids, **wide}), folder / "one_group.parquet")
    with pq.ParquetWriter(folder / "uneven.parquet", text.schema) as writer:
        writer.write_table(text[:-4])
        writer.write_table(text[-4:].set_column(2, "word", pa.array(["x" * 100_000] * 4)))
    text.to_pandas().to_csv(folder / "text.csv", index=False)
    text.to_pandas().to_json(folder / "text.jsonl", orient="records", lines=True)


def inputs(folder):
    """Return functions that make each input. Those named "poor" may get another order."""

    def parquet(name, **own):
        return lambda **options: ifn.parquet_input_fn(folder / name, **own, **options)

    def frame():
        return pd.read_parquet(folder / "text.parquet").astype({"word": "category"})

    def batches():
        return pa.Table.from_batches(pa.table(frame()).to_batches(3000))

    def examples():
        return ({"id": each, "word": "w" * (each % 9)} for each in range(ROWS))

    def encoded_mix(**options):
        encode = {"word": ifn.Vocabulary.load(folder / VOCABULARY)}
        low, high = parquet("text.parquet", encode=encode, **small)(**options).split([0.5, 0.5])
        return ifn.mix([low, high], [3, 1])

    small = {"memory_budget": SMALL}
    makers = {
        "full permutation": parquet("text.parquet"),
        "whole row groups": parquet("small_groups.parquet", **small),
        "tracks": parquet("groups.parquet", **small),
        "tracks of text": parquet("text.parquet", **small),
        "lanes": parquet("groups.parquet", lanes=4, **small),
        "filters": parquet("text.parquet", filters=[("x", ">", 0.2)], **small),
        "csv": lambda **options: ifn.csv_input_fn(folder / "text.csv", **small, **options),
        "json": lambda **options: ifn.json_input_fn(folder / "text.jsonl", **options),
        "arrow": lambda **options: ifn.arrow_input_fn(batches(), **small, **options),
        "shards": lambda **options: ifn.shards_input_fn(
            ifn.shards.Shards.from_pandas(frame(), 40), **small, **options
        ),
        "pandas": lambda **options: ifn.pandas_input_fn(frame(), **options).dataset,
        "generator": lambda **options: ifn.generator_input_fn(examples, **options).dataset,
        "poor, fixed width": parquet("one_group.parquet", **small),
        "poor, uneven rows": parquet("uneven.parquet", memory_budget=32 << 20),
    }
    if (folder / VOCABULARY).exists():
        makers["an encoded mix"] = encoded_mix
    return makers


def digests(batches):
    return [hashlib.sha256(np.asarray(each).tobytes()).hexdigest()[:8] for each in batches]


def order(make, **options):
    fn = make(batch_size=BATCH, shuffle=True, seed=7, num_epochs=2, **options)
    return digests(batch["id"] for batch in fn())


def train(make, model_dir, steps):
    """Return the digests of the batches that an Estimator trains on."""
    seen = []

    def note(ids):
        seen.append(ids.copy())
        return np.float32(0)

    def model_fn(features, mode):
        loss = tf.reshape(tf.numpy_function(note, [features["id"]], tf.float32), [])
        with tf.control_dependencies([loss]):
            return ifn.EstimatorSpec(mode, None, loss, v1.train.get_global_step().assign_add(1))

    fn = make(batch_size=BATCH, shuffle=True, seed=7, num_epochs=2, resume=True)
    ifn.Estimator(model_fn, str(model_dir)).train(fn, steps=steps)
    return digests(seen)


def ratings():
    random = np.random.default_rng(0)
    cells = random.choice(200 * 90, 3000, replace=False)
    users, stars = [f"u{each}" for each in cells // 90], random.integers(1, 6, 3000)
    return pd.DataFrame({"user": users, "film": cells % 90, "stars": stars})


def wals(model_dir, sweeps):
    matrix = ifn.wals_input_fn(ratings(), row="user", col="film", value="stars")
    if model_dir.exists():
        model = ifn.WALSMatrixFactorization.load(str(model_dir), max_sweeps=sweeps)
    else:
        options = {"regularization_coeff": 0.5, "max_sweeps": sweeps, "model_dir": str(model_dir)}
        model = ifn.WALSMatrixFactorization(*matrix.shape, 4, **options)
    model.fit(input_fn=matrix)
    best = model.recommend(["u3", "u150"], k=3, exclude=matrix)
    return {"losses": model.history["loss"].tolist(), "best": best["col_id"].tolist()}


def best_export(model_dir, loss):
    """Take one step with this loss, and return whether the model was exported as the best."""

    def model_fn(features, mode):
        if mode == ifn.ModeKeys.PREDICT:
            return ifn.EstimatorSpec(mode, {"x": features["x"]})
        step = v1.train.get_global_step().assign_add(1)
        return ifn.EstimatorSpec(mode, None, loss * tf.reduce_mean(features["x"]), step)

    receiver = ifn.export.build_raw_serving_input_receiver_fn({"x": tf.TensorSpec([None])})
    data = ifn.numpy_input_fn({"x": np.ones(1, np.float32)}, shuffle=False)
    exporter = ifn.BestExporter("best", receiver, event_file_pattern="none/*")
    _, [export] = ifn.train_and_evaluate(
        ifn.Estimator(model_fn, str(model_dir)),
        ifn.TrainSpec(data),
        ifn.EvalSpec(data, exporters=exporter),
    )
    return export is not None


def counted(model_dir, config, batch_size, epochs):
    """Train a model that counts how often it sees each row, and return the estimator."""

    def model_fn(features, mode):
        seen = v1.get_variable("seen", initializer=tf.zeros([200], tf.int32), use_resource=False)
        with tf.control_dependencies([v1.scatter_add(seen, features["id"], 1, use_locking=True)]):
            step = v1.train.get_global_step().assign_add(1, use_locking=True)
        return ifn.EstimatorSpec(mode, None, tf.zeros([]), step)

    options = {"shuffle": True, "shard": True, "resume": True, "lanes": 2}
    fn = ifn.numpy_input_fn({"id": np.arange(200)}, batch_size=batch_size, **options)
    return ifn.Estimator(model_fn, str(model_dir), config).train(fn.replace(num_epochs=epochs))


def on_a_cluster(model_dir):
    """Train for an epoch, with each task on a thread."""
    holders = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    addresses = [[f"127.0.0.1:{each.getsockname()[1]}"] for each in holders]
    cluster, configs = dict(zip(("ps", "chief", "worker"), addresses, strict=True)), []
    for job, holder in zip(cluster, holders, strict=True):
        holder.close()
        task = {"cluster": cluster, "task": {"type": job, "index": 0}}
        with mock.patch.dict(os.environ, TF_CONFIG=json.dumps(task)):
            configs.append(ifn.RunConfig())
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda config: counted(model_dir, config, 5, 1), configs))


def signatures():
    """Return [name, kind, default] of each parameter of everything public, by dotted name."""
    found = {}

    def visit(name, value):
        if (
            name == "ifn.Estimator.from_graph"
            and "arguments" in inspect.signature(value).parameters
        ):
            # Release 0.1 hands **arguments on, so its calls are those of this constructor.
            module = importlib.import_module("inputfns.estimator.from_graph.estimator")
            found[name] = parameters_of(module.GraphEstimator)
            return
        try:
            found[name] = parameters_of(value)
        except (TypeError, ValueError):
            found[name] = None
        if inspect.ismodule(value):
            members = value.__all__
        elif inspect.isclass(value) and value.__module__.startswith("inputfns"):
            members = [member for member in dir(value) if not member.startswith("_")]
        else:
            members = []
        for member in members:
            visit(f"{name}.{member}", getattr(value, member))

    def parameters_of(value):
        parameters = inspect.signature(value).parameters.values()
        return [[each.name, each.kind.name, shown(each.default)] for each in parameters]

    def shown(default):
        if default is inspect.Parameter.empty:
            return "required"
        return repr(default) if isinstance(default, (int, float, str, type(None))) else "optional"

    visit("ifn", ifn)
    visit("wals_input_fn()", type(ifn.wals_input_fn(ratings(), row="user", col="film")))
    del found["wals_input_fn()"]  # its constructor is not public
    return found


def contents_of(vocabulary):
    return {
        "values": vocabulary.values.tolist(),
        "counts": vocabulary.counts.tolist(),
        "ids": vocabulary.lookup(tf.constant(["w3", "w41", "unknown"])).numpy().tolist(),
    }


def save_vocabulary(folder):
    """Save a vocabulary and return its contents, or return None if this release has none."""
    if not hasattr(ifn, "Vocabulary"):
        return None
    words = ifn.vocabularies(ifn.parquet_input_fn(folder / "text.parquet"), ["word"])["word"]
    words.save(folder / VOCABULARY)
    return contents_of(words)


def load_vocabulary(folder):
    path = folder / VOCABULARY
    return contents_of(ifn.Vocabulary.load(path)) if path.exists() else None


def store(folder):
    write_data(folder)
    vocabulary = save_vocabulary(folder)
    ifn.shards.Shards.from_pandas(ratings(), 3).to_parquet(folder / "saved")
    wals(folder / "wals", 3)
    on_a_cluster(folder / "cluster")
    assert best_export(folder / "best", 2.0)
    return {
        "trained": {
            name: train(make, folder / name, STOP) for name, make in inputs(folder).items()
        },
        "wals": wals(folder / "wals left alone", 8),
        "vocabulary": vocabulary,
    }


def go_on(folder):
    shards = ifn.shards.read_parquet(folder / "saved").collect()
    return {
        "trained": {
            name: train(make, folder / name, None) for name, make in inputs(folder).items()
        },
        "vocabulary": load_vocabulary(folder),
        "wals": wals(folder / "wals", 8),
        "shards": [len(shards), pd.concat(shards, ignore_index=True).equals(ratings())],
        "seen": counted(folder / "cluster", None, 10, 2).get_variable_value("seen").tolist(),
        "exported": [best_export(folder / "best", loss) for loss in (3.0, 1.0)],
    }


def main(stage, folders):
    warnings.filterwarnings("error", "resume=True skips")
    # Every folder holds the same data, and the newest has the most inputs.
    newest = folders[-1]
    if stage == "store":
        result = store(newest)
    else:
        result = {
            "continued": [go_on(folder) for folder in folders],
            "without disk": order(inputs(newest)["poor, fixed width"], disk_budget=0),
        }
    result["orders"] = {name: order(make) for name, make in inputs(newest).items()}
    result |= {"signatures": signatures(), "package": os.path.dirname(ifn.__file__)}
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], [Path(name) for name in sys.argv[2:]])
