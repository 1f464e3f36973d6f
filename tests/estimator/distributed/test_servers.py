"""Who can reach a server, seen from a second network namespace."""

import contextlib
import subprocess

import pytest

from tests.helpers import quiet_env

pytestmark = pytest.mark.slow

KNOCK = """
import socket, sys
with socket.socket() as knock:
    knock.settimeout(5)
    print(knock.connect_ex((sys.argv[1], int(sys.argv[2]))) == 0)
"""

PARAMETER_SERVER = """
import json, os, sys, tempfile, threading
import inputfns as ifn
from inputfns.estimator.distributed import roles

host = sys.argv[1]
cluster = {"chief": [f"{host}:2221"], "ps": [f"{host}:2222"]}
os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "ps", "index": 0}})
roles.Membership = lambda *_: print(2222, flush=True) or threading.Event().wait()
ifn.Estimator(lambda features, mode: None, sys.argv[2]).train(lambda: None)
"""

FROM_GRAPH = """
import os, sys, time
import pandas as pd, psutil, tensorflow as tf
from distributed import Client, LocalCluster
import inputfns as ifn
from inputfns.from_graph import dask_driver
from inputfns.shards import Shards

def wait_to_be_knocked_at():
    children = psutil.Process().children(recursive=True)
    trainers = [each for each in children if "trainer_main" in " ".join(each.cmdline())]
    found = [each for trainer in trainers for each in trainer.net_connections()]
    print(*{each.laddr.port for each in found if each.status == "LISTEN"}, flush=True)
    sys.stdin.read()

close = dask_driver.DaskTrainers.close
dask_driver.DaskTrainers.close = lambda self: (wait_to_be_knocked_at(), close(self))
where = {"host": "127.0.0.1", "dashboard_address": None}
cluster = LocalCluster(n_workers=2, threads_per_worker=1, **where)
with cluster, Client(cluster), tf.Graph().as_default():
    x = tf.compat.v1.placeholder(tf.float32, [None], name="x")
    loss = tf.reduce_mean((x - tf.Variable(0.0)) ** 2)
    optimizer = tf.compat.v1.train.GradientDescentOptimizer(0.1)
    model = ifn.Estimator.from_graph(inputs=x, loss=loss, optimizer=optimizer)
    shards = Shards.from_pandas(pd.DataFrame({"x": [1.0, 2.0]}), 2)
    model.fit(shards, feature_cols=["x"], batch_size=2)
"""


@contextlib.contextmanager
def serving(host, program, *arguments):
    """Run a program on a host, and yield the ports that it prints."""
    command = [*host, "-c", program, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=quiet_env(), text=True, **pipes) as process:
        try:
            yield process.stdout.readline().split()
        finally:
            process.kill()


def reaches(host, address, port):
    return subprocess.check_output([*host, "-c", KNOCK, address, port], text=True) == "True\n"


@pytest.mark.parametrize("address", ["127.0.0.1", "localhost", "10.9.0.1"])
def test_a_tf_config_of_loopback_alone_opens_no_port_to_others(hosts, tmp_path, address):
    with serving(hosts[0], PARAMETER_SERVER, address, tmp_path) as [port]:
        assert reaches(hosts[0], "127.0.0.1", port)
        assert reaches(hosts[1], "10.9.0.1", port) == (address == "10.9.0.1")


def test_trainers_on_a_local_cluster_open_no_port_to_others(hosts):
    with serving(hosts[0], FROM_GRAPH) as ports:
        assert len(ports) == 2
        for port in ports:
            assert reaches(hosts[0], "127.0.0.1", port)
            assert not reaches(hosts[1], "10.9.0.1", port)
