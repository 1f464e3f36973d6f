from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf

import inputfns as ifn
from tests.estimator.cluster_support import config_of, free_cluster

TRAINERS = [("chief", 0), ("worker", 0), ("worker", 1)]


@pytest.fixture(scope="module")
def cluster():
    cluster = free_cluster(chief=1, worker=2, ps=1)
    server = tf.distribute.Server(cluster, "ps", 0)
    yield cluster
    del server


def test_nobody_passes_before_all_have_come_and_the_server_outlasts_them(cluster):
    arrivals = []

    def meet(config):
        with ifn.Barrier(config, timeout_secs=30) as barrier:
            for turn in range(20):
                arrivals.append(turn)
                barrier.wait()
                assert arrivals.count(turn) == 3

    def serve(config):
        ifn.Barrier(config, timeout_secs=30).join()
        return len(arrivals)

    with ThreadPoolExecutor(4) as pool:
        served = pool.submit(serve, config_of(cluster, "ps"))
        list(pool.map(meet, [config_of(cluster, *task) for task in TRAINERS]))
        assert served.result() == 60


def test_the_missing_and_the_failed_are_named(cluster):
    chief, worker = (config_of(cluster, *task) for task in TRAINERS[:2])
    with (
        pytest.raises(TimeoutError, match=r"^worker 0, worker 1 did not reach wait 1 of"),
        ifn.Barrier(chief, "late", timeout_secs=0.05) as barrier,
    ):
        barrier.wait()
    with ifn.Barrier(worker, "late", timeout_secs=0.05) as barrier:
        with pytest.raises(TimeoutError, match=r"^worker 1 did not"):
            barrier.wait()
        with pytest.raises(RuntimeError, match=r"^chief 0 failed or finished before wait 2"):
            barrier.wait()
    with pytest.raises(ifn.InputError, match="has entered"), ifn.Barrier(chief, "late"):
        pass


def test_a_lone_process_does_not_wait_and_misuse_is_named(cluster):
    with ifn.Barrier() as barrier:
        barrier.wait()
    with pytest.raises(ifn.InputError, match="inside `with"):
        barrier.wait()
    with pytest.raises(ifn.InputError, match="for parameter servers"):
        barrier.join()
    with pytest.raises(ifn.InputError, match="calls join"), ifn.Barrier(config_of(cluster, "ps")):
        pass
    with pytest.raises(ifn.InputError, match='Add a "ps"'):
        ifn.Barrier(config_of({**cluster, "ps": []}, "chief"))
