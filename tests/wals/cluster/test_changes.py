"""Workers that die or join, a driver that is killed, and hosts apart from each other."""

import contextlib
import os
import signal
import subprocess
import time

import pytest
from distributed import Client, LocalCluster, WorkerPlugin

import inputfns as ifn
from inputfns.shards import Shards
from inputfns.wals.cluster import tasks
from tests.helpers import quiet_env, run_python
from tests.wals.cluster.test_training import TINY, assert_same, large
from tests.wals.plain import fit, read

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def own_client(workers=2):
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=workers, **local) as cluster, Client(cluster) as client:
        yield client


class Die(WorkerPlugin):
    """The first worker to begin so many tasks of a kind kills itself."""

    def __init__(self, witness, kind, count):
        self.witness, self.kind, self.left = witness, kind, count

    def transition(self, key, start, finish, **_):
        if finish == "executing" and str(key).startswith(self.kind):
            self.left -= 1
            if not self.left and not self.witness.exists():
                self.witness.touch()
                os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("source", "kind", "period"),
    [("parquet", "wals_solve", None), ("shards", "wals_solve", 2), ("parquet", "wals_rows", 2)],
    ids=["in mid-sweep", "after a checkpoint", "while saving"],
)
def test_a_killed_worker_changes_nothing(tmp_path, source, kind, period):
    large().to_parquet(tmp_path / "a.parquet", row_group_size=1000)
    config = ifn.RunConfig(period and tmp_path / "run", None, 0, period)
    with own_client() as client:
        client.register_plugin(Die(tmp_path / "died", kind, 6))
        data = tmp_path / "a.parquet" if source == "parquet" else Shards.from_pandas(large(), 3)
        model = fit(read(data, memory_budget=TINY), 20, max_sweeps=6, client=client, config=config)
    assert (tmp_path / "died").exists()
    assert_same(model, fit(read(large()), 20, max_sweeps=6))


def test_a_worker_that_joins_takes_blocks_over():
    with own_client(1) as client:
        [first] = client.nthreads()

        def grow(figures):
            client.cluster.scale(2)
            client.wait_for_workers(2)

        data = read(large(), memory_budget=TINY)
        model = ifn.WALSMatrixFactorization(*data.shape, 20, 0.1, 0.5, max_sweeps=4, client=client)
        model.fit(data, callback=grow)
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
        assert any(keys for worker, keys in client.has_what().items() if worker != first)
    assert_same(model, fit(read(large()), 20))


DRIVER = """
import os, sys, distributed, inputfns as ifn
from tests.wals.cluster.test_training import large, read

address, folder, last = sys.argv[1:]
with distributed.Client(address) as client:
    data, config = read(large()), ifn.RunConfig(folder, None, 0, 1)
    options = {"max_sweeps": 6, "client": client, "config": config}
    model = ifn.WALSMatrixFactorization(*data.shape, 20, 0.1, 0.5, **options)
    model.fit(data, callback=lambda now: now["sweep"] == int(last) and os.kill(os.getpid(), 9))
    print(len(client.nthreads()), sum(map(len, model.recommend(k=1).collect())))
"""


def test_a_killed_driver_resumes(cluster, tmp_path):
    assert run_python(DRIVER, cluster.scheduler_address, tmp_path, 4).returncode == -9
    assert len(ifn.WALSMatrixFactorization.load(tmp_path).history) == 3
    assert run_python(DRIVER, cluster.scheduler_address, tmp_path, 0).stdout == "2 500\n"
    assert_same(ifn.WALSMatrixFactorization.load(tmp_path), fit(read(large()), 20, max_sweeps=6))


def test_a_scheduler_and_two_workers_on_hosts_of_their_own(hosts, tmp_path):
    address, servers = "tcp://10.9.0.1:8786", []
    commands = ["scheduler --host 10.9.0.1 --no-dashboard --dashboard-address 10.9.0.1:0"]
    commands += [
        f"worker {address} --host 10.9.0.{number} --nthreads 1 --no-nanny --no-dashboard"
        for number in (2, 3)
    ]
    driver = DRIVER.replace("    data, config", "    client.wait_for_workers(2)\n    data, config")
    try:
        for host, command in zip(hosts, commands, strict=True):
            servers.append(
                subprocess.Popen([*host, "-m", "dask", *command.split()], env=quiet_env())
            )
        run = [*hosts[0], "-c", driver, address, str(tmp_path), "0"]
        assert subprocess.check_output(run, text=True, timeout=200) == "2 500\n"
    finally:
        for server in servers:
            server.kill()
            server.wait()
    assert_same(ifn.WALSMatrixFactorization.load(tmp_path), fit(read(large()), 20, max_sweeps=6))


def test_a_task_runs_though_its_worker_died_while_no_other_could_take_it():
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=1, **local) as cluster, Client(cluster) as client:
        [address] = tasks.workers_of(client)
        cluster.scale(0)
        while client.nthreads():
            time.sleep(0.05)
        future = tasks.submit(client, address, abs, -3)
        while not cluster.scheduler.unrunnable:
            time.sleep(0.05)
        cluster.scale(1)
        assert future.result(timeout=20) == 3
