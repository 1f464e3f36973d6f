"""What a Dask worker does for a fit: it keeps the rows, and runs the trainer as its child.

The trainer is a child process because a `tf.distribute.Server` stops only with its process. The
child ends when its pipe closes, so it cannot outlive the worker. The driver calls the functions
here on the worker, and they find their `TrainerProcess` by the id of the fit. This module does not
import TensorFlow.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import urllib.parse
from collections.abc import Callable
from typing import TypeVar

import distributed
import numpy as np

from inputfns.from_graph.columns import Placeholder, spool
from inputfns.support.spill import scratch_folder

T = TypeVar("T")

_POLL_SECONDS = 0.2
_LOG_TAIL = 2000  # How many characters of a dead trainer's output go into the error.
_processes: dict[str, TrainerProcess] = {}  # By the id of their fit.


class TrainerProcess:
    """The child process, which loads TensorFlow while the rows come in, and its scratch folder."""

    def __init__(self, worker: distributed.Worker) -> None:
        host = urllib.parse.urlsplit(worker.address).hostname or ""  # As the other workers know it.
        self.address, self._port_holder = reserve_port(host)
        self._folder = scratch_folder(worker.local_directory)
        # The folder for the rows to train on, and the file that takes the child's output.
        self._rows, self._log = (os.path.join(self._folder.name, name) for name in ("rows", "log"))
        os.mkdir(self._rows)
        self._pipe, child_end = multiprocessing.Pipe()
        env = {key: value for key, value in os.environ.items() if key != "TF_CONFIG"}
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        env["TF_CPP_MIN_LOG_LEVEL"] = "0"  # If a failing op crashes it, only the log names that op.
        module = "inputfns.from_graph.trainer_main"
        with child_end, open(self._log, "wb") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-m", module, str(child_end.fileno()), self._folder.name],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                pass_fds=[child_end.fileno()],
            )

    def store(self, arrays: list[np.ndarray], number: int, placeholders: list[Placeholder]) -> None:
        """Write the rows that this trainer gets from the shard with the index `number`."""
        spool(arrays, number, placeholders, self._rows)

    def train(self, job: bytes, addresses: list[str], rank: int) -> None:
        """Send the child its pickled job, which starts training. This does not wait for it.

        `addresses` are those of all the trainers' servers, and `rank` is this one's index in them.
        """
        with contextlib.suppress(OSError):  # `poll` tells how the trainer ended.
            self._pipe.send((job, addresses, rank))

    def poll(self) -> bytes:
        """Return the trainer's next message, still pickled, since it may need TensorFlow.

        A message is `(kind, value)`. Besides the trainer's own kinds, there is "quiet" if none came
        in time, and "died" if the child has gone.
        """
        with contextlib.suppress(OSError):
            self._pipe.send(None)  # The driver is still there.
        try:
            if self._pipe.poll(_POLL_SECONDS):
                return self._pipe.recv_bytes()
            return pickle.dumps(("quiet", None))
        except (EOFError, OSError):
            self._child.kill()
            with open(self._log, errors="replace") as log:
                status, tail = self._child.wait(), log.read()[-_LOG_TAIL:]
            return pickle.dumps(("died", f"exit status {status}. Its output ends:\n{tail}"))

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        self._pipe.close()
        self._port_holder.close()
        self._folder.cleanup()


def open_trainer(fit_id: str) -> str:
    """Start this worker's trainer, and return the address that its server will have."""
    _processes[fit_id] = TrainerProcess(distributed.get_worker())
    return _processes[fit_id].address


def call_trainer(fit_id: str, method: Callable[..., T], *arguments: object) -> T:
    return method(_processes[fit_id], *arguments)


def close_trainer(fit_id: str) -> None:
    if (process := _processes.pop(fit_id, None)) is not None:
        process.close()


def reserve_port(host: str) -> tuple[str, socket.socket]:
    """Return a free "host:port", and a socket to close once the port is no longer needed.

    Until then, Linux gives the port to no connection and to nobody who asks for any free one,
    but lets a gRPC server listen on it. Elsewhere the socket is closed already.
    """
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    port = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}", holder
