"""WALS on a local Dask cluster, beside the cost model of docs/clusters.md.

Each worker has one thread. The model's two constants are measured apart from it: the time of an
iteration on one thread in this process, and the speed at which Dask carries an array to a worker
and back. An iteration is a sweep of each side. Traffic is what the loopback interface counts.
"""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path

import harness
import numpy as np
import psutil
from distributed import Client, LocalCluster
from wals_scale import write_ratings

import inputfns as ifn
from inputfns.wals.cluster import sending_arrays
from inputfns.wals.resources import limit_threads

DIMENSION, ITERATIONS = 64, 3


def loopback_bytes() -> int:
    counters = psutil.net_io_counters(pernic=True)
    return (counters.get("lo") or counters["lo0"]).bytes_sent


def iteration(path: Path, rounds: int, client: Client | None) -> tuple[float, float, object]:
    """Return the median seconds and bytes of an iteration, and the input."""
    data = ifn.wals_input_fn(path, row="user", col="item", value="stars", duplicates="mean")
    model = ifn.WALSMatrixFactorization(*data.shape, DIMENSION, 0.1, 10.0, client=client)
    model.fit(data, steps=2)  # Builds the blocks and loads the kernels.
    before = loopback_bytes()
    times = [harness.timed(lambda: model.fit(data, steps=2 * ITERATIONS)) for _ in range(rounds)]
    traffic = (loopback_bytes() - before) / rounds
    return statistics.median(times) / ITERATIONS, traffic / ITERATIONS, data


def bytes_a_second(client: Client, rows: int) -> float:
    array = np.random.default_rng(0).random((rows, DIMENSION), np.float32)

    def there_and_back() -> None:
        with sending_arrays():
            client.submit(np.asarray, array, pure=False).result()

    return 4 * array.nbytes / statistics.median(harness.timed(there_and_back) for _ in range(5))


def main() -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--millions", type=float, default=20, help="of entries")
    args = flags.parse_args()
    report = harness.Report(args)
    entries = 100_000 if args.quick else int(args.millions * 1e6)
    counts = [2] if args.quick else [1, 2]
    cases = {each: f"wals on {each} of Dask's workers, {entries:,} entries" for each in counts}
    if not (cases := {workers: case for workers, case in cases.items() if report.wants(case)}):
        return
    with tempfile.TemporaryDirectory() as folder:
        write_ratings(path := Path(folder, "ratings.parquet"), entries)
        with limit_threads(1):
            alone, _, data = iteration(path, report.rounds, None)
        shape = data.shape
        for workers, name in cases.items():
            case = f"{name}, shape {shape}"
            local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
            with LocalCluster(n_workers=workers, **local) as cluster, Client(cluster) as client:
                seconds, traffic, data = iteration(path, report.rounds, client)
                held = client.run(lambda dask_worker: dask_worker.state.nbytes)
                speed = bytes_a_second(client, shape[0])
            expected = 4 * DIMENSION * sum(shape) * (workers + 5)
            report.note(case, "one thread, no cluster", alone, "s an iteration")
            report.note(case, "Dask's speed", speed / 1e6, "MB/s")
            report.note(case, "time", seconds, "s an iteration")
            report.note(case, "time, model", alone / workers + expected / speed, "s an iteration")
            report.note(case, "traffic", traffic / 1e6, "MB an iteration")
            report.note(case, "traffic, model", expected / 1e6, "MB an iteration")
            report.note(case, "blocks", max(held.values()) / 1e6, "MB a worker")
            report.note(case, "blocks, model", 16 * entries / workers / 1e6, "MB a worker")


if __name__ == "__main__":
    main()
