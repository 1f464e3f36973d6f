"""Rows a second into TensorFlow from files, beside the usual hand-written loader.

A time is one epoch, from opening the files to the last batch, in a Python loop that does nothing
else. The ceiling is that loop over one constant batch. Give Parquet files to time your own.
"""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path

import hand_written
import harness
import loops
import pyarrow.csv
import pyarrow.parquet as pq
import tables
import tensorflow as tf

import inputfns as ifn

# A name, its table and rows, the rows in a row group, and the batch sizes.
CASES = [
    ("3 columns", tables.narrow, 10_000_000, tables.ROW_GROUP, [128, 1024, 8192]),
    ("40 columns", tables.wide, 3_000_000, tables.ROW_GROUP, [128, 1024, 8192]),
    ("text", tables.text, 4_000_000, tables.ROW_GROUP, [1024]),
    ("ragged lists", tables.ragged, 4_000_000, tables.ROW_GROUP, [1024]),
    ("784 floats", tables.vectors, 300_000, 5_000, [1024]),
]
MOST_STEPS = 10_000  # Small batches read a part of the table, to keep the run short.
GRAPH_BATCH = 1024  # From this size on, a case is also timed in a session loop.
BASELINE_SECONDS = 1  # The baseline's pace is steady, so it may stop after this long.


def case_name(name: str, batch_size: int) -> str:
    return f"Parquet, {name}, batch {batch_size:,}"


def compare_parquet(
    report: harness.Report, name: str, paths: list[Path], batch_size: int, columns: list[str] | None
) -> None:
    def ours() -> tf.data.Dataset:
        return ifn.parquet_input_fn(paths, columns=columns, batch_size=batch_size, shuffle=True)()

    def theirs() -> tf.data.Dataset:
        return hand_written.baseline(paths, batch_size, columns)

    case, rows = case_name(name, batch_size), sum(pq.read_metadata(path).num_rows for path in paths)
    constant = next(iter(theirs()))

    def ceiling() -> tf.data.Dataset:
        return tf.data.Dataset.from_tensors(constant).repeat(-(-rows // batch_size))

    contenders = {
        "inputfns, shuffled": harness.rate(ours, rows),
        "from_generator, unshuffled": harness.rate(theirs, rows, batch_size, BASELINE_SECONDS),
        "ceiling": harness.rate(ceiling, rows, batch_size, BASELINE_SECONDS),
    }
    report.compare(case, contenders, "M rows/s")
    report.note(case, "first batch", harness.timed(lambda: next(iter(ours()))), "s")
    if batch_size >= GRAPH_BATCH:
        contenders = {
            "inputfns, shuffled": harness.rate(loops.in_graph(ours), rows),
            "from_generator, unshuffled": harness.rate(
                loops.in_graph(theirs), rows, batch_size, BASELINE_SECONDS
            ),
        }
        report.compare(f"{case}, in a graph", contenders, "M rows/s", memory=False)


def compare_csv(report: harness.Report, path: Path, rows: int) -> None:
    def ours() -> tf.data.Dataset:
        return ifn.csv_input_fn(path, batch_size=1024, shuffle=True)()

    theirs = functools.partial(tf.data.experimental.make_csv_dataset, str(path), 1024, num_epochs=1)
    if report.wants(case := "CSV, 3 columns, batch 1,024"):
        pyarrow.csv.write_csv(tables.narrow(rows), path)
        contenders = {
            "inputfns, shuffled": harness.rate(ours, rows),
            "make_csv_dataset": harness.rate(theirs, rows, 1024, BASELINE_SECONDS),
        }
        report.compare(case, contenders, "M rows/s")


def usable_columns(paths: list[Path], asked: list[str] | None) -> list[str]:
    """Return the columns that both loaders read as they are, and name the others."""
    ifn.parquet_input_fn(paths, columns=asked)  # Names a missing file or column.
    usable = []
    for field in pq.read_schema(paths[0]):
        if field.name.startswith("__index_level_") or (asked and field.name not in asked):
            continue
        if not hand_written.reads(field.type):
            print(f"Leaving out {field.name!r}: the baseline does not read {field.type}.")
        elif any(pq.read_table(path, columns=[field.name])[0].null_count for path in paths):
            print(f"Leaving out {field.name!r}: it has nulls.")
        else:
            usable.append(field.name)
    if not usable:
        raise ifn.InputError(
            "no column is left. Give numbers, text or lists of them, without nulls."
        )
    return usable


def main() -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("files", nargs="*", type=Path, help="Parquet files, or folders of them")
    flags.add_argument("--columns", nargs="+", help="of your files; by default all")
    flags.add_argument("--batch-size", type=int, default=1024, help="for your files")
    args = flags.parse_args()
    report, shrink = harness.Report(args), 400 if args.quick else 1
    if args.files:
        paths = [
            each for path in args.files for each in (sorted(path.rglob("*.parquet")) or [path])
        ]
        try:
            columns = usable_columns(paths, args.columns)
        except ifn.InputError as error:
            flags.error(str(error))
        compare_parquet(report, "your files", paths, args.batch_size, columns)
        return
    with tempfile.TemporaryDirectory() as folder:
        path, written = Path(folder, "table.parquet"), None
        for name, make, rows, group, batch_sizes in CASES:
            for size in batch_sizes[-1:] if args.quick else batch_sizes:
                if report.wants(case_name(name, size)):
                    wanted = name, min(rows, MOST_STEPS * size) // shrink
                    if wanted != written:
                        pq.write_table(make(wanted[1]), path, row_group_size=group)
                        written = wanted
                    compare_parquet(report, name, [path], size, None)
        compare_csv(report, Path(folder, "table.csv"), 5_000_000 // shrink)


if __name__ == "__main__":
    main()
