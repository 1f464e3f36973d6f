"""The program of a trainer's process. It pipes (kind, value) messages to its Dask worker.

`dask_worker.py` starts it with a pipe and a scratch folder. It receives its job, starts a
TensorFlow server for the collective ops, and trains on the rows in that folder. It sends:

- "steps", with the number of steps so far.
- "epoch", with the global step and the weights, and "events", with the event files by name. Only
  the trainer of rank 0 sends these two.
- "done", with its `RunSummary`, or "failed", with an error or the text of a traceback.

Afterwards the process stays until it is killed or abandoned, since other trainers may still need
its server.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import tensorflow as tf

from inputfns.estimator.distributed.servers import new_server
from inputfns.estimator.run_config import RunConfig, default_session_config, with_attributes
from inputfns.from_graph.serialization import weights_in
from inputfns.from_graph.training import Job, fit
from inputfns.support.threads import start_thread

_REPORT_SECONDS = 0.5
_DRIVER_TIMEOUT = 3600  # The driver is silent while it validates.


class _ProgressHook(tf.compat.v1.train.SessionRunHook):
    """Tells the driver how many steps are done."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._steps, self._due = 0, 0.0

    def after_run(self, run_context: object, run_values: object) -> None:
        self._steps += 1
        if time.monotonic() >= self._due:
            self._pipe.send(("steps", self._steps))
            self._due = time.monotonic() + _REPORT_SECONDS


def _train(pipe: Connection, folder: str, job: Job, addresses: list[str], rank: int) -> None:
    """Start this trainer's server, run the job, and send the messages that the module lists.

    `addresses` are those of all the trainers' servers, and `rank` is this one's index in them.
    `folder` is the scratch folder, which holds the rows and gets this trainer's own model_dir.
    """
    settings = default_session_config()
    settings.experimental.collective_group_leader = "/job:worker/replica:0/task:0"
    settings.device_filters.append(f"/job:worker/task:{rank}")
    settings.device_count["GPU"] = 0
    server = new_server({"worker": addresses}, "worker", rank, config=settings)
    config = RunConfig(
        model_dir=os.path.join(folder, "model"),
        session_config=settings,
        save_checkpoints_steps=None if rank else job.plan.steps_per_epoch,
        keep_checkpoint_max=1,
        checkpoint_save_graph_def=False,
    )
    # Without TF_CONFIG every session opens on `evaluation_master`, even one that trains.
    config = with_attributes(config, evaluation_master=server.target)

    def send_events() -> None:
        paths = Path(config.model_dir).glob("events.*")
        pipe.send(("events", {path.name: path.read_bytes() for path in paths}))

    def after_epoch(session: tf.compat.v1.Session, step: int) -> None:
        pipe.send(("epoch", (step, weights_in(session))))
        send_events()

    rows = os.path.join(folder, "rows")
    summary = fit(job, rank, rows, config, [_ProgressHook(pipe)], None if rank else after_epoch)
    if not rank:
        send_events()
    pipe.send(("done", summary))


def _exit_when_abandoned(pipe: Connection, folder: str) -> None:
    """Delete the folder and end the process, once the pipe closes or the driver falls silent.

    This runs on a thread of its own. Each of the driver's polls arrives here as a sign of life.
    """
    with contextlib.suppress(EOFError, OSError):
        while pipe.poll(_DRIVER_TIMEOUT):
            pipe.recv()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main(descriptor: str, folder: str) -> None:
    """Run the job that arrives on the pipe with this file descriptor, and report how it ended."""
    pipe = Connection(int(descriptor))
    job, addresses, rank = pipe.recv()
    watchdog = start_thread("watchdog", _exit_when_abandoned, pipe, folder)
    try:
        _train(pipe, folder, pickle.loads(job), addresses, rank)
    except Exception as error:
        ours = type(error).__module__.startswith("inputfns")
        pipe.send(("failed", error if ours else traceback.format_exc()))
    watchdog.join()  # The others may still be reading from this server.


if __name__ == "__main__":
    main(*sys.argv[1:])
