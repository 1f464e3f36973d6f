"""The first epoch and the later ones, and the start of a CSV job with `cache_dir`.

Each figure is from a new process, at batch 8,192 in a session loop and at the default budgets. The
first epoch is timed from opening the files. A later epoch is timed in two ways: as the third new
iterator of one Dataset, which is how Keras goes on, and as the second epoch under `num_epochs=2`.
With `--against COMMIT`, the code of that commit takes turns with today's.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import tables

BATCH = 8192
HERE = Path(__file__).resolve().parent
CASES = {name: each for name, each in tables.LARGE.items() if name != "click log"} | {
    "click log, encoded": tables.LARGE["click log"],
    "ragged lists": (tables.ragged, 6_000_000, None),
    "784 floats": (tables.vectors, 300_000, None),
}


def epoch_speeds(path: Path) -> dict[str, float]:
    """Return millions of rows a second, by the kind of epoch."""
    import tensorflow as tf

    import inputfns as ifn

    list(ifn.numpy_input_fn(np.zeros(1), shuffle=False)())
    texts = [field.name for field in pq.read_schema(path) if field.type == "string"]
    encode = ifn.vocabularies(ifn.parquet_input_fn(path), texts) if texts else None

    def speeds(iterators: int, num_epochs: int) -> list[float]:
        start, found = time.perf_counter(), []
        options = {"shuffle": True, "encode": encode, "num_epochs": num_epochs}
        fn = ifn.parquet_input_fn(path, batch_size=BATCH, **options)
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            iterator = tf.compat.v1.data.make_initializable_iterator(fn())
            step = tf.group(tf.nest.flatten(iterator.get_next(), expand_composites=True))
            for _ in range(iterators):
                session.run(iterator.initializer)
                for _ in range(num_epochs):
                    for _ in range(fn.steps_per_epoch):
                        session.run(step)
                    found.append(fn.num_rows / (time.perf_counter() - start) / 1e6)
                    start = time.perf_counter()
        return found

    first, _, third = speeds(3, 1)
    return {
        "first epoch": first,
        "later, a new iterator": third,
        "later, num_epochs": speeds(1, 2)[1],
    }


def first_batch(path: Path, cache_dir: str) -> dict[str, float]:
    """Return the seconds from the factory's call to the first shuffled batch."""
    import inputfns as ifn

    list(ifn.numpy_input_fn(np.zeros(1), shuffle=False)())
    options = {"cache_dir": cache_dir} if cache_dir else {}
    start = time.perf_counter()
    next(iter(ifn.csv_input_fn(path, batch_size=BATCH, shuffle=True, **options)()))
    return {"first batch": time.perf_counter() - start}


def in_process(code: Path, *arguments: object) -> dict[str, float]:
    command = [sys.executable, __file__, "--measure", *map(str, arguments)]
    env = os.environ | {"PYTHONPATH": str(code)}
    return json.loads(subprocess.run(command, env=env, check=True, capture_output=True).stdout)


def unpacked(commit: str, folder: Path) -> Path:
    command = ["git", "archive", commit, "inputfns"]
    archive = subprocess.run(command, cwd=HERE.parent, check=True, capture_output=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def compare(report: harness.Report, case: str, runs: dict[str, tuple], unit: str) -> None:
    """One process gives several figures, so the rounds are run first, and then reported."""
    figures: dict[str, list[dict[str, float]]] = {name: [] for name in runs}
    for _ in range(report.rounds):
        for name, arguments in runs.items():
            figures[name].append(in_process(*arguments))
    for kind in next(iter(figures.values()))[0]:
        measured = {
            name: iter([each[kind] for each in own]).__next__ for name, own in figures.items()
        }
        report.compare(f"{case}, {kind}", measured, unit, lower_is_better=unit == "s", memory=False)


def main() -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--against", metavar="COMMIT", help="also time this commit's code")
    flags.add_argument("--measure", nargs="+", help=argparse.SUPPRESS)
    args = flags.parse_args()
    if args.measure:
        path, *cache_dir = args.measure
        print(
            json.dumps(
                first_batch(Path(path), *cache_dir) if cache_dir else epoch_speeds(Path(path))
            )
        )
        return
    report, shrink = harness.Report(args), 400 if args.quick else 1
    with tempfile.TemporaryDirectory() as scratch:
        versions = {"inputfns": HERE.parent}
        if args.against:
            versions[f"inputfns {args.against}"] = unpacked(args.against, Path(scratch, "code"))
        for name in ["click log, encoded"] if args.quick else CASES:
            make, rows, group_rows = CASES[name]
            if report.wants(case := f"Epochs, {name}"):
                pq.write_table(make(rows // shrink), path := Path(scratch, "t.parquet"), group_rows)
                runs = {version: (code, path) for version, code in versions.items()}
                compare(report, case, runs, "M rows/s")
        if report.wants(case := "A CSV file of 130 MB"):
            path, cache_dir = Path(scratch, "t.csv"), Path(scratch, "cache")
            pyarrow.csv.write_csv(tables.clicks(300_000 // shrink), path)
            in_process(HERE.parent, path, cache_dir)
            runs = {f"{version}, no cache": (code, path, "") for version, code in versions.items()}
            compare(report, case, {"inputfns": (HERE.parent, path, cache_dir), **runs}, "s")


if __name__ == "__main__":
    main()
