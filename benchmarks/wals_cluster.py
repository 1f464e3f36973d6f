"""WALS on local Dask clusters of 1 to 8 workers of one thread, beside `wals_cost_model.py`.

An iteration is a sweep of each side, timed within one fit. Traffic is what the loopback interface
counts, and the driver's share is the part of it that did not go from worker to worker: all that
the driver and the scheduler sent or got. Times mean something only up to one worker for each core.
The last case trains factors that are larger than a worker's memory.
"""

from __future__ import annotations

import contextlib
import functools
import resource
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import harness
import numpy as np
import pandas as pd
import psutil
import wals_cost_model
from distributed import Client, LocalCluster

import inputfns as ifn
from inputfns.wals.resources import limit_threads

DIMENSION, MEMORY = 64, 8 << 30


def write_clicks(path: Path, entries: int, shape: tuple[int, int]) -> None:
    """Every id has an entry, and the others follow power laws."""
    random = np.random.default_rng(0)

    def draw(size: int, power: float) -> np.ndarray:
        odds = random.permutation((np.arange(size) + 10.0) ** -power)
        counts = 1 + random.multinomial(entries - size, odds / odds.sum())
        return random.permutation(np.arange(size, dtype=np.int32).repeat(counts))

    pd.DataFrame({"user": draw(shape[0], 0.5), "item": draw(shape[1], 0.7)}).to_parquet(path)


@contextlib.contextmanager
def cluster_of(workers: int, memory: int) -> Iterator[Client]:
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        LocalCluster(n_workers=workers, memory_limit=memory, silence_logs=40, **local) as cluster,
        Client(cluster) as client,
    ):
        yield client


def counters(client: Client | None) -> np.ndarray:
    """Return the bytes so far: over the loopback, and those that each worker got from others."""
    interfaces = psutil.net_io_counters(pernic=True)
    sent = (interfaces.get("lo") or interfaces["lo0"]).bytes_sent
    got = client.run(lambda dask_worker: dask_worker.transfer_outgoing_log) if client else {}
    logs = [each for log in got.values() for each in log]
    return np.array(
        [sent, *(sum(x["total"] for x in logs if x["who"] == at) for at in sorted(got))]
    )


@functools.lru_cache(3)
def input_of(path: Path, client: Client | None) -> object:
    """A cluster keeps an input's blocks."""
    return ifn.wals_input_fn(path, row="user", col="item", duplicates="count")


def fitted(path: Path, iterations: int, client: Client | None, **options) -> tuple:
    """Return the model, and an iteration's median seconds and mean `counters`, after the second."""
    data = input_of(path, client)
    options |= {"row_weights": 9, "max_sweeps": 2 * (iterations + 2), "client": client}
    model = ifn.WALSMatrixFactorization(*data.shape, DIMENSION, 1.0, 10.0, **options)
    ends, starts, marks = [], [], []

    def note(figures: dict[str, float]) -> None:
        ends.append(time.perf_counter())
        if len(ends) in (2, iterations + 2):
            marks.append(counters(client))
        starts.append(time.perf_counter())

    model.fit(data, callback=note)
    seconds = statistics.median(np.subtract(ends[2:], starts[1:-1]))
    return model, seconds, (marks[1] - marks[0]) / iterations


def speeds(client: Client) -> tuple[float, float]:
    """Return the bytes a second of a transfer between two workers, and of a copy within one."""
    here, there = list(client.nthreads())[:2]

    def carried() -> float:
        made = client.submit(np.random.random, 10_000_000, workers=[here], pure=False)
        client.submit(len, made, workers=[here]).result()
        return harness.timed(lambda: client.submit(len, made, workers=[there], pure=False).result())

    array = np.ones(10_000_000)
    copied = statistics.median(harness.timed(array.copy) for _ in range(5))
    return array.nbytes / statistics.median(carried() for _ in range(5)), array.nbytes / copied


def measure_scaling(report: harness.Report, folder: Path, quick: bool) -> None:
    entries, shape = (100_000, (4000, 1000)) if quick else (8_000_000, (300_000, 10_000))
    if not report.wants(name := f"wals scaling on Dask, {entries:,} entries"):
        return
    write_clicks(path := folder / "clicks.parquet", entries, shape)
    iterations, factors = 1 if quick else 3, 4 * DIMENSION * sum(shape)
    with limit_threads(1):
        expected, alone, _ = fitted(path, iterations, None)
    report.note(name, "one thread, no cluster", alone, "s an iteration")
    for workers in [2] if quick else [2, 1, 4, 8]:
        with cluster_of(workers, MEMORY) as client:
            model, seconds, (traffic, *received) = fitted(path, iterations, client)
            if workers == 2:
                bandwidth, joining = speeds(client)
        on = wals_cost_model.Machines(workers, 1, MEMORY, bandwidth, alone / entries, joining)
        cost, case = wals_cost_model.iteration(entries, shape, DIMENSION, on), f"{name}: {workers}"
        error = np.abs(model.get_row_factors()[0] - expected.get_row_factors()[0]).max()
        report.note(case, "largest difference from one process", error, "")
        report.note(case, "time", seconds, "s an iteration")
        report.note(case, "time, model", cost.seconds, "s an iteration")
        report.note(case, "traffic", traffic / factors, "times the factors")
        report.note(case, "traffic, model", cost.traffic / factors, "times the factors")
        report.note(
            case, "the most that a worker got", max(received) / factors, "times the factors"
        )
        report.note(
            case, "driver and scheduler", (traffic - sum(received)) / factors, "times the factors"
        )

    def on_threads(count: int) -> float:
        with limit_threads(count):
            return fitted(path, 2, None)[1]

    report.note(name, "between workers", bandwidth / 1e9, "GB/s")
    report.note(name, "a copy", joining / 1e9, "GB/s")
    if not quick:
        with cluster_of(1, MEMORY) as one, cluster_of(2, MEMORY) as two:
            clients = {"two workers": two, "one worker": one}
            timers = {who: lambda at=at: fitted(path, 2, at)[1] for who, at in clients.items()}
            # What a second core gives on this machine when nothing has to be sent.
            timers |= {f"{count} threads": functools.partial(on_threads, count) for count in (2, 1)}
            report.compare(f"{name}, in turns", timers, "s an iteration", True)


def measure_memory(report: harness.Report, folder: Path) -> None:
    entries, shape, limit = 8_000_000, (5_000_000, 20_000), 1200 * 10**6
    if not report.wants(case := f"wals memory on Dask, 4 workers of {limit // 10**6} MB"):
        return
    write_clicks(path := folder / "wide.parquet", entries, shape)
    config = ifn.RunConfig(folder / "model", save_summary_steps=0, save_checkpoints_steps=4)
    with cluster_of(4, limit) as client:
        before = client.run(lambda: psutil.Process().pid)
        with harness.PeakMemory() as driver:
            _, seconds, _ = fitted(path, 1, client, config=config)
        peaks = client.run(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
        restarted = len(
            set(before.values()) - set(client.run(lambda: psutil.Process().pid).values())
        )
    report.note(case, "factors", 4 * DIMENSION * sum(shape) / 1e6, "MB")
    report.note(case, "the highest peak of a worker", max(peaks.values()) / 1e6, "MB")
    report.note(case, "growth of the driver with its scheduler", driver.mib * 2**20 / 1e6, "MB")
    report.note(case, "workers that Dask restarted", restarted, "")
    report.note(case, "time", seconds, "s an iteration")


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    report = harness.Report(args)
    with tempfile.TemporaryDirectory() as folder:
        if not args.quick:
            measure_memory(report, Path(folder))
        measure_scaling(report, Path(folder), args.quick)


if __name__ == "__main__":
    main()
