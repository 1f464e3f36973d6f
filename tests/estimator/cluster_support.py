"""A model that counts how often it sees each row. Run as a program, it is a task of a cluster."""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from unittest import mock

import numpy as np
import tensorflow as tf

import inputfns as ifn
from inputfns.from_graph.dask_worker import reserve_port

v1 = tf.compat.v1
ROWS, BATCH = 240, 5
_holders = []  # TensorFlow cannot stop a server, so the ports are kept to the end too.


def free_cluster(**sizes):
    def address():
        found, holder = reserve_port("127.0.0.1")
        _holders.append(holder)
        return found

    return {job: [address() for _ in range(size)] for job, size in sizes.items()}


def await_server(address):
    """Return once a task listens, so that its start counts towards nobody's time-out."""
    host, port = address.split(":")
    while True:
        with contextlib.suppress(ConnectionError), socket.create_connection((host, int(port))):
            return
        time.sleep(0.05)


def tf_config(cluster, job, index=0):
    return json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})


def config_of(cluster, job, index=0, **settings):
    with mock.patch.dict(os.environ, TF_CONFIG=tf_config(cluster, job, index)):
        return ifn.RunConfig(**settings)


def model_fn(features, mode):
    seen = v1.get_variable("seen", initializer=tf.zeros([ROWS], tf.int32), use_resource=False)
    if mode == ifn.ModeKeys.PREDICT:
        return ifn.EstimatorSpec(mode, predictions=tf.gather(seen, features["id"]))
    loss = tf.reduce_mean(tf.cast(tf.gather(seen, features["id"]), tf.float32))
    count = v1.scatter_add(seen, features["id"], 1, use_locking=True)
    # The increment does not wait for the batch.
    train_op = tf.group(count, v1.train.get_global_step().assign_add(1))
    return ifn.EstimatorSpec(mode, loss=loss, train_op=train_op)


def rows(**options):
    options = {"batch_size": BATCH, "shuffle": True, "resume": True, "shard": True} | options
    return ifn.numpy_input_fn({"id": np.arange(ROWS)}, **options)


class After(v1.train.SessionRunHook):
    """Calls a function with the run's context, after so many steps of this process."""

    def __init__(self, steps, function):
        self.left, self.function = steps, function

    def after_run(self, run_context, run_values):
        self.left -= 1
        if self.left == 0:
            self.function(run_context)


def main(folder, fatal_step, timeout):
    config = ifn.RunConfig(folder, save_checkpoints_steps=20, cluster_timeout_secs=float(timeout))
    die = After(int(fatal_step), lambda _: os.kill(os.getpid(), signal.SIGKILL))

    def receiver():
        ids = {"id": v1.placeholder(tf.int64, [None])}
        return ifn.export.ServingInputReceiver(ids, ids)

    metrics, exports = ifn.train_and_evaluate(
        ifn.Estimator(model_fn, config=config),
        ifn.TrainSpec(rows(), hooks=[die]),
        ifn.EvalSpec(rows(), None, exporters=ifn.FinalExporter("last", receiver)),
    )
    print(json.dumps([{name: float(value) for name, value in metrics.items()}, len(exports)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
