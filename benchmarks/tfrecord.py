"""Shuffled rows a second from TFRecord files, beside a tuned TFRecordDataset.

An epoch is timed from opening the files, so our walk over the record headers is counted.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

import harness
import numpy as np
import tensorflow as tf

import inputfns as ifn

BATCH, FILES, DISTINCT = 1024, 4, 5000
Features = dict[str, tf.io.FixedLenFeature | tf.io.RaggedFeature]
LABEL = {"label": tf.io.FixedLenFeature([], tf.int64)}
CASES: dict[str, tuple[int, Features]] = {
    "a label and 10 floats": (1_000_000, LABEL | {"x": tf.io.FixedLenFeature([10], tf.float32)}),
    "a click log of 40 features": (
        300_000,
        LABEL
        | {f"number{i}": tf.io.FixedLenFeature([], tf.float32) for i in range(13)}
        | {f"text{i}": tf.io.FixedLenFeature([], tf.string) for i in range(26)},
    ),
    "ragged ids": (600_000, LABEL | {"history": tf.io.RaggedFeature(tf.int64)}),
    "784 floats": (150_000, LABEL | {"x": tf.io.FixedLenFeature([784], tf.float32)}),
}


def record(features: Features, random: np.random.Generator) -> bytes:
    example = tf.train.Example()
    for key, feature in features.items():
        is_ragged = isinstance(feature, tf.io.RaggedFeature)
        count = random.integers(1, 60) if is_ragged else int(np.prod(feature.shape))
        stored, numbers = example.features.feature[key], random.integers(0, 100_000, count).tolist()
        if feature.dtype == tf.string:
            stored.bytes_list.value.extend(b"%08x" % number for number in numbers)
        else:
            (stored.int64_list if feature.dtype == tf.int64 else stored.float_list).value.extend(
                numbers
            )
    return example.SerializeToString()


def write(folder: Path, features: Features, rows: int) -> list[str]:
    random = np.random.default_rng(0)
    records = [record(features, random) for _ in range(min(rows, DISTINCT))]
    paths = [str(folder / f"{number}.tfrecord") for number in range(FILES)]
    for path in paths:
        with tf.io.TFRecordWriter(path) as writer:
            for index in random.integers(0, len(records), rows // FILES).tolist():
                writer.write(records[index])
    return paths


def contenders(paths: list[str], features: Features, rows: int) -> dict[str, Callable[[], float]]:
    def ours() -> tf.data.Dataset:
        return ifn.tfrecord_input_fn(paths, features, batch_size=BATCH, shuffle=True)()

    def theirs(readers: int | None) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(paths, buffer_size=4 << 20, num_parallel_reads=readers)
        batches = records.shuffle(100_000).batch(BATCH)
        parsed = batches.map(lambda raw: tf.io.parse_example(raw, features), tf.data.AUTOTUNE)
        return parsed.prefetch(tf.data.AUTOTUNE)

    return {
        "inputfns": harness.rate(ours, rows, BATCH),
        "TFRecordDataset": harness.rate(lambda: theirs(None), rows, BATCH),
        "TFRecordDataset, parallel reads": harness.rate(lambda: theirs(FILES), rows, BATCH),
    }


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    report = harness.Report(args)
    for name, (rows, features) in CASES.items():
        if report.wants(case := f"TFRecord, {name}"):
            rows //= 250 if args.quick else 1
            with tempfile.TemporaryDirectory() as folder:
                paths = write(Path(folder), features, rows)
                report.compare(case, contenders(paths, features, rows), "M rows/s")


if __name__ == "__main__":
    main()
