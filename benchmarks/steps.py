"""The steps that make examples: windows, a join, and text that is tokenized once.

Each figure is one whole epoch into TensorFlow, from building the input to its last batch.
"""

from __future__ import annotations

import itertools
import re
import tempfile
import time
import zlib
from pathlib import Path

import datasets
import harness
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import inputfns as ifn

WINDOW, SERIES, CHUNK = 96, 7, 128
WORD = re.compile(r"\w+")


def compare_windows(report: harness.Report, rows: int) -> None:
    values = np.random.default_rng(0).standard_normal((rows, SERIES), np.float32)
    table = pa.table({f"x{number}": values[:, number] for number in range(SERIES)})

    def ours() -> tf.data.Dataset:
        return ifn.arrow_input_fn(table, batch_size=256, shuffle=True).windows(WINDOW)()

    def keras() -> tf.data.Dataset:
        make = tf.keras.utils.timeseries_dataset_from_array
        return make(values, None, WINDOW, batch_size=256, shuffle=True, seed=0)

    count = rows - WINDOW + 1
    contenders = {"inputfns": harness.rate(ours, count), "Keras": harness.rate(keras, count)}
    report.compare("Shuffled windows of 96 by 7", contenders, "M windows/s", memory=False)


def compare_join(report: harness.Report, scratch: Path, items: int) -> None:
    if not report.wants(case := f"Join of a table of {items:,} rows"):
        return
    random, rows = np.random.default_rng(0), 5 * items
    keys, picked = random.permutation(50 * items)[:items], random.integers(0, items, rows)
    side = {f"item_{n}": random.random(items, np.float32) for n in range(8)}
    log = {"item": keys[picked], **{f"log_{n}": random.random(rows, np.float32) for n in range(8)}}
    pq.write_table(pa.table({"item": keys, **side}), scratch / "items.parquet")
    pq.write_table(pa.table(log), scratch / "log.parquet")
    together = log | {name: values[picked] for name, values in side.items()}
    pq.write_table(pa.table(together), scratch / "together.parquet")

    def read(name: str) -> ifn.InputFn:
        return ifn.parquet_input_fn(scratch / f"{name}.parquet", batch_size=8192, shuffle=True)

    contenders = {
        "inputfns": harness.rate(
            lambda: read("log").join(scratch / "items.parquet", "item")(), rows
        ),
        "inputfns, stored together": harness.rate(lambda: read("together")(), rows),
    }
    report.compare(case, contenders, "M rows/s", memory=False)


def tokenized(columns: dict) -> dict[str, np.ndarray]:
    """Hash the words of all the texts, and cut them into chunks of one length."""
    words = itertools.chain.from_iterable(WORD.findall(text.lower()) for text in columns["text"])
    ids = np.fromiter((zlib.crc32(word.encode()) % 30_000 for word in words), np.int32)
    return {"ids": ids[: len(ids) // CHUNK * CHUNK].reshape(-1, CHUNK)}


def compare_tokenizing(report: harness.Report, scratch: Path, texts: int) -> None:
    if not report.wants(case := "Tokenizing text once"):
        return
    random, path = np.random.default_rng(0), scratch / "texts.parquet"
    lines = (" ".join(f"w{n}" for n in random.zipf(1.3, 60) % 50_000) for _ in range(texts))
    pq.write_table(pa.table({"text": list(lines)}), path)
    datasets.disable_progress_bars()

    def ours() -> ifn.InputFn:
        return ifn.parquet_input_fn(path, batch_size=256, shuffle=True).flat_map(tokenized).cache()

    def hugging_face(with_reading: bool) -> float:
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            data = datasets.Dataset.from_parquet(str(path), cache_dir=folder)
            start = start if with_reading else time.perf_counter()
            data.map(tokenized, batched=True, remove_columns="text")
            return time.perf_counter() - start

    def epoch(fn: ifn.InputFn) -> float:
        return harness.timed(lambda: sum(1 for _ in fn()))

    contenders = {
        "inputfns": lambda: harness.timed(lambda: ours().num_rows),
        "Hugging Face, from the same file": lambda: hugging_face(with_reading=True),
        "Hugging Face, its map alone": lambda: hugging_face(with_reading=False),
    }
    report.compare(case, contenders, "s", lower_is_better=True, memory=False)
    cached = ours()
    ids = np.concatenate([batch["ids"] for batch in cached.as_numpy_iterator()])
    column = pa.FixedSizeListArray.from_arrays(ids.ravel(), CHUNK)
    pq.write_table(pa.table({"ids": column}), scratch / "ids.parquet")
    stored = ifn.parquet_input_fn(scratch / "ids.parquet", batch_size=256, shuffle=True)
    epoch(stored)
    contenders = {
        "inputfns": lambda: epoch(cached),
        "inputfns, stored as ids": lambda: epoch(stored),
    }
    report.compare(f"{case}: a later epoch", contenders, "s", lower_is_better=True, memory=False)


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    report, shrink = harness.Report(args), 100 if args.quick else 1
    with tempfile.TemporaryDirectory() as scratch:
        compare_windows(report, 100_000 // shrink)
        compare_join(report, Path(scratch), 1_000_000 // shrink)
        compare_tokenizing(report, Path(scratch), 100_000 // shrink)


if __name__ == "__main__":
    main()
