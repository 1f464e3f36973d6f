"""Vocabularies on the click log: reading it as ids, counting it, and counting in bounded memory.

Reading is one shuffled epoch at batch 8,192 in a session loop, from opening the file.
"""

from __future__ import annotations

import functools
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import shuffle
import tables
import tensorflow as tf

import inputfns as ifn

COLUMNS = [f"c{number}" for number in range(26)]


def hash_table_speed(path: Path, folder: Path) -> float:
    """Time the way without `encode`: the strings reach TensorFlow, and go through hash tables."""
    keys = {name: pq.read_table(folder / name)["value"].to_numpy() for name in COLUMNS}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        lookups = {
            name: tf.lookup.StaticHashTable(
                tf.lookup.KeyValueTensorInitializer(values, np.arange(1, len(values) + 1)), 0
            )
            for name, values in keys.items()
        }
        session.run(tf.compat.v1.tables_initializer())

        def steps():
            batch = tf.compat.v1.data.make_one_shot_iterator(shuffle.shuffled(path)()).get_next()
            ids = {name: table.lookup(batch[name]) for name, table in lookups.items()}
            step = tf.group(list((batch | ids).values()))
            try:
                while True:
                    yield session.run(step)
            except tf.errors.OutOfRangeError:
                return

        return harness.rate(steps, pq.read_metadata(path).num_rows)()


def compare_reading(report: harness.Report, scratch: Path, rows: int) -> None:
    if not report.wants(case := "Click log as ids"):
        return
    table, path = tables.clicks(rows), scratch / "text.parquet"
    pq.write_table(table, path)
    words = ifn.vocabularies(ifn.parquet_input_fn(path), COLUMNS)
    for name, vocabulary in words.items():
        vocabulary.save(scratch / name)
        ids = pc.index_in(table[name], pa.array(vocabulary.values)).cast(pa.int64())
        table = table.set_column(table.schema.get_field_index(name), name, pc.add(ids, 1))
    pq.write_table(table, scratch / "ids.parquet")
    del table
    contenders = {
        "inputfns": shuffle.speed(path, rows, encode=words),
        "inputfns, stored as ids": shuffle.speed(scratch / "ids.parquet", rows),
        "inputfns, StaticHashTable": functools.partial(hash_table_speed, path, scratch),
    }
    report.compare(case, contenders, "M rows/s", memory=False)


def compare_counting(report: harness.Report, scratch: Path, rows: int) -> None:
    if not report.wants(case := "Vocabularies of the click log"):
        return
    pq.write_table(tables.clicks(rows), path := scratch / "count.parquet")

    def adapt() -> None:
        tf.keras.utils.disable_interactive_logging()
        for name in COLUMNS:
            fn = ifn.parquet_input_fn(path, columns=[name], batch_size=shuffle.BATCH)
            tf.keras.layers.StringLookup().adapt(fn().map(lambda batch, name=name: batch[name]))

    contenders = {
        "inputfns": lambda: harness.timed(
            lambda: ifn.vocabularies(ifn.parquet_input_fn(path), COLUMNS)
        ),
        "Keras's adapt on each column": lambda: harness.timed(adapt),
    }
    report.compare(case, contenders, "s", lower_is_better=True, memory=False)


def count_distinct(path: Path, repeated: int, min_count: int) -> tuple[float, float]:
    """Return the seconds and the peak in budgets. It needs a fresh process."""
    fn, found = ifn.parquet_input_fn(path), {}
    with harness.PeakMemory() as peak:
        seconds = harness.timed(
            lambda: found.update(ifn.vocabularies(fn, "id", min_count=min_count))
        )
    counts = found["id"].counts
    expected = fn.num_rows if min_count == 1 else 2 * repeated
    if counts.sum() != expected or np.count_nonzero(counts == 2) != repeated:
        sys.exit("The counts are wrong.")
    return seconds, peak.mib / (shuffle.BUDGET >> 20)


def measure_distinct(report: harness.Report, scratch: Path, most: int) -> None:
    for distinct, min_count in (most // 4, 2), (most, 2), (most // 4, 1):
        if report.wants(case := f"Counting {distinct:,} distinct texts, min_count={min_count}"):
            numbers = np.random.default_rng(0).permutation(distinct + distinct // 100) % distinct
            texts = pa.array(numbers + 10**11).cast(pa.string())
            pq.write_table(pa.table({"id": texts}), path := scratch / "distinct.parquet")
            seconds, peak = harness.in_new_process(count_distinct, path, distinct // 100, min_count)
            report.note(case, "time", seconds, "s")
            report.note(case, "peak memory", peak, "budgets")


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    report, shrink = harness.Report(args), 400 if args.quick else 1
    with tempfile.TemporaryDirectory() as scratch:
        compare_reading(report, Path(scratch), 3_000_000 // shrink)
        compare_counting(report, Path(scratch), 500_000 // shrink)
        measure_distinct(report, Path(scratch), 20_000_000 // shrink)


if __name__ == "__main__":
    main()
