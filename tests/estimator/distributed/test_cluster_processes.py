"""Clusters of real processes, each of which must exit by itself."""

import json
import subprocess
import sys

import pytest
import tensorflow as tf

import inputfns as ifn
from tests.estimator import cluster_support
from tests.estimator.cluster_support import BATCH, ROWS, await_server, free_cluster, tf_config
from tests.helpers import quiet_env

pytestmark = pytest.mark.slow


@pytest.fixture
def start(tmp_path, tmp_path_factory):
    started, logs = [], tmp_path_factory.mktemp("logs")

    def start(cluster, job, index=0, fatal_step=0, timeout=120):
        arguments = map(str, [cluster_support.__file__, tmp_path, fatal_step, timeout])
        env = quiet_env(TF_CONFIG=tf_config(cluster, job, index), no_grpc_proxy="127.0.0.1")
        log = logs / str(len(started))
        with log.open("w") as errors:  # A pipe that nobody reads yet would fill up and block.
            pipes = {"stdout": subprocess.PIPE, "stderr": errors, "text": True}
            started.append(subprocess.Popen([sys.executable, *arguments], env=env, **pipes))
        started[-1].log = log
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def output(process, code=0):
    out, _ = process.communicate(timeout=200)
    errors = process.log.read_text()
    assert process.returncode == code, errors
    return out if code == 0 else errors


def test_each_row_is_trained_on_once_though_a_worker_is_killed_and_rejoins(start, tmp_path):
    cluster = free_cluster(chief=1, worker=1, ps=2)
    others = [start(cluster, *task) for task in [("chief", 0), ("ps", 0), ("ps", 1)]]
    evaluator = start(cluster, "evaluator")
    output(start(cluster, "worker", fatal_step=7), code=-9)
    rejoined = start(cluster, "worker")
    assert [json.loads(output(each)) for each in (rejoined, *others)] == [[{}, 0]] * 4
    assert tf.train.load_variable(str(tmp_path), "seen").tolist() == [1] * ROWS
    assert json.loads(output(evaluator)) == [{"loss": 1, "global_step": ROWS // BATCH}, 1]
    assert len(list(tmp_path.glob("export/last/*/saved_model.pb"))) == 1


def test_nobody_waits_for_ever_for_a_killed_chief(start):
    cluster = free_cluster(chief=1, ps=1)
    chief = start(cluster, "chief", fatal_step=3)
    await_server(cluster["chief"][0])
    ps = start(cluster, "ps", timeout=10)
    output(chief, code=-9)
    assert "TimeoutError: chief 0 has shown no life for 10 s" in output(ps, code=1)


def test_a_lost_parameter_server_ends_training_until_the_cluster_is_restarted(start, tmp_path):
    cluster = free_cluster(chief=1, ps=1)
    ps = start(cluster, "ps")
    config = cluster_support.config_of(cluster, "chief", cluster_timeout_secs=90)
    estimator = ifn.Estimator(cluster_support.model_fn, tmp_path, config)
    kill = cluster_support.After(3, lambda _: (ps.kill(), ps.wait()))
    with pytest.raises(ConnectionError, match="lost its session with the parameter servers"):
        estimator.train(cluster_support.rows(), [kill])
    cluster = free_cluster(chief=1, ps=1)
    server = tf.distribute.Server(cluster, "ps", 0)
    config = cluster_support.config_of(cluster, "chief")
    ifn.Estimator(cluster_support.model_fn, tmp_path, config).train(cluster_support.rows())
    assert tf.train.load_variable(str(tmp_path), "seen").tolist() == [1] * ROWS
    del server
