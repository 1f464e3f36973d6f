"""Peak memory and time as Parquet data grows, resuming, and many small files."""

from __future__ import annotations

import functools
import itertools
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import inputfns as ifn

BUDGET = 256 << 20
BATCH, GROUP_ROWS, FILE_GROUPS = 1024, 100_000, 5


def numbers(rows: int) -> pa.Table:
    rng = np.random.default_rng(0)
    return pa.table({f"x{i}": rng.standard_normal(rows, np.float32) for i in range(20)})


def text(rows: int) -> pa.Table:
    ids = np.random.default_rng(0).integers(1 << 60, 1 << 62, rows)
    return pa.table({"id": ids, "text": [f"{each:x}" * 4 for each in ids]})


def write_files(folder: Path, table: pa.Table, files: int, group_rows: int) -> list[Path]:
    """Links to one file, which spare the disk and are decoded like any others."""
    paths = [folder / f"part-{number:04}.parquet" for number in range(files)]
    folder.mkdir()
    pq.write_table(table, paths[0], row_group_size=group_rows)
    for path in paths[1:]:
        path.hardlink_to(paths[0])
    return paths


def shuffled(paths: list[Path], **options) -> ifn.InputFn:
    return ifn.parquet_input_fn(paths, batch_size=BATCH, shuffle=True, **options)


def one_epoch(paths: list[Path], stall: float) -> tuple[float, float]:
    """Return the peak MiB above an idle TensorFlow, and the seconds. Needs a fresh process."""
    list(ifn.numpy_input_fn(np.zeros(1), shuffle=False)())
    with harness.PeakMemory() as peak:
        start, fn = time.perf_counter(), shuffled(paths, memory_budget=BUDGET)
        for step, _ in enumerate(fn()):
            if step % (fn.steps_per_epoch // 3 + 1) == 1:
                time.sleep(stall)
    return peak.mib, time.perf_counter() - start


def measure_growth(report: harness.Report, name: str, paths: list[Path], file_bytes: int) -> None:
    case = f"Memory, {name}, budget {BUDGET >> 20} MiB"
    if not report.wants(case):
        return
    stalls = {"fast": 0.0, "stalled": 0.1 if report.args.quick else 3.0}
    for files, consumer in itertools.product((len(paths) // 10, len(paths)), stalls):
        peak, seconds = harness.in_new_process(one_epoch, paths[:files], stalls[consumer])
        size = files * file_bytes / 1e9
        report.note(case, f"{size:.2g} GB, {consumer}: peak", peak / (BUDGET >> 20), "budgets")
        if consumer == "fast":
            report.note(case, f"{size:.2g} GB: time", seconds / size, "s/GB")


def first_batch(paths: list[Path], share: float) -> float:
    start_step = int(shuffled(paths).steps_per_epoch * share)
    start = time.perf_counter()
    batches = iter(shuffled(paths, start_step=start_step)())
    next(batches)
    return time.perf_counter() - start


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    report, group_rows = harness.Report(args), GROUP_ROWS // (100 if args.quick else 1)
    with tempfile.TemporaryDirectory() as scratch:
        for make in [text, numbers][args.quick :]:
            table, name = make(group_rows * FILE_GROUPS), make.__name__
            paths = write_files(Path(scratch, name), table, 20 if args.quick else 110, group_rows)
            measure_growth(report, name, paths, table.nbytes)
        first_batch(paths, 0.0)  # Loads TensorFlow.
        starts = {"at 90% of an epoch": 0.9, "at the start": 0.0}
        report.compare(
            "Time to the first batch",
            {name: functools.partial(first_batch, paths, at) for name, at in starts.items()},
            "s",
            lower_is_better=True,
        )
        small = Path(scratch, "small")
        files = write_files(small, numbers(100), 50 if args.quick else 5000, 100)
        report.compare(
            f"Opening {len(files):,} small files",
            {
                "inputfns": lambda: harness.timed(lambda: ifn.parquet_input_fn(small)),
                "pyarrow, footers only": lambda: harness.timed(
                    lambda: [pq.read_metadata(path).num_rows for path in files]
                ),
            },
            "s",
            lower_is_better=True,
        )


if __name__ == "__main__":
    main()
