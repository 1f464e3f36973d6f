"""A shuffle of files as people write them: daily files, wide tables and a click log.

Speeds are one epoch at batch 8,192 in a session loop, from opening the files, at default budgets.
"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import time
from pathlib import Path

import harness
import loops
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tables

import inputfns as ifn

BATCH, DAYS, BUDGET = 8192, 10, 256 << 20


def shuffled(paths: Path, **options) -> ifn.InputFn:
    return ifn.parquet_input_fn(paths, batch_size=BATCH, shuffle=True, **options)


def speed(paths: Path, rows: int, **options):
    return harness.rate(loops.in_graph(lambda: shuffled(paths, **options)()), rows, BATCH)


def write_days(folder: Path, rows: int) -> None:
    """Ten files of 41 numeric columns, in pyarrow's default row groups."""
    folder.mkdir()
    table = tables.wide(rows)
    for day in range(DAYS):
        days = pa.array(np.full(rows, day, np.int32))
        pq.write_table(table.append_column("day", days), folder / f"{day}.parquet")


def scratch_bytes() -> int:
    """Return the size of the nameless files that this process has open. It needs Linux."""
    total = 0
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            total += link.stat().st_size * os.readlink(link).endswith("(deleted)")
    return total


def one_epoch(folder: Path, options: dict[str, int]) -> dict[tuple[str, str], float]:
    """Return figures by name and unit. It needs a fresh process, for the memory's sake."""
    list(ifn.numpy_input_fn(np.zeros(1), shuffle=False)())
    days, scratch, first = [], 0, 0.0
    with harness.PeakMemory() as peak:
        start = time.perf_counter()
        for step, batch in enumerate(shuffled(folder, **options)()):
            first = first or time.perf_counter() - start
            days.append(np.count_nonzero(np.bincount(batch["day"])))
            scratch = scratch if step % 20 else max(scratch, scratch_bytes())
    return {
        ("days in a batch", "of 10"): float(np.mean(days)),
        ("first batch", "s"): first,
        ("peak memory", "budgets"): peak.mib / (BUDGET >> 20),
        ("peak scratch", "GiB"): scratch / 2**30,
    }


def measure_days(report: harness.Report, scratch: Path, rows: int) -> None:
    if not report.wants(case := "Ten daily files"):
        return
    write_days(scratch / "days", rows)
    contenders = {
        "inputfns": speed(scratch / "days", DAYS * rows),
        "inputfns, disk_budget=0": speed(scratch / "days", DAYS * rows, disk_budget=0),
    }
    report.compare(case, contenders, "M rows/s", memory=False)
    for title, options in (case, {}), (f"{case}, disk_budget=0", {"disk_budget": 0}):
        figures = harness.in_new_process(one_epoch, scratch / "days", options)
        for (name, unit), value in figures.items():
            report.note(title, name, value, unit)


def arrow_speed(path: Path, rows: int, by_row_group: bool) -> float:
    def read() -> None:
        file = pq.ParquetFile(path)
        groups = map(file.read_row_group, range(file.num_row_groups))
        for _ in groups if by_row_group else file.iter_batches():
            pass

    return rows / harness.timed(read) / 1e6


def compare_tables(report: harness.Report, scratch: Path, shrink: int) -> None:
    for name, (make, rows, group_rows) in tables.LARGE.items():
        if not report.wants(case := f"Shuffled, {name}"):
            continue
        path, rows = scratch / "table.parquet", rows // shrink
        pq.write_table(make(rows), path, group_rows)
        contenders = {
            "inputfns": speed(path, rows),
            "ceiling: Arrow's iter_batches": functools.partial(arrow_speed, path, rows, False),
            "ceiling: Arrow's read_row_group": functools.partial(arrow_speed, path, rows, True),
        }
        report.compare(case, contenders, "M rows/s", memory=False)


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    pa.set_cpu_count(2)
    report, shrink = harness.Report(args), 400 if args.quick else 1
    with tempfile.TemporaryDirectory() as scratch:
        measure_days(report, Path(scratch), (1 << 20) // shrink)
    with tempfile.TemporaryDirectory() as scratch:
        compare_tables(report, Path(scratch), shrink)


if __name__ == "__main__":
    main()
