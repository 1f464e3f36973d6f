"""What a Dask worker does for a fit: it keeps the rows, and runs the trainer as its child.

A `tf.distribute.Server` stops only with its process, hence the child. It ends when its pipe closes.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import urllib.parse
from collections.abc import Sequence
from typing import Any

import distributed

from inputfns.estimator.distributed.ports import reserve_port
from inputfns.from_graph import columns

_WAIT_SECONDS = 0.2
_LOG_TAIL = 2000
_hosts: dict[str, _Host] = {}


class _Host:
    def __init__(self, worker: Any) -> None:
        known_as = urllib.parse.urlsplit(worker.address).hostname or ""  # To the other workers.
        self.address, self.port_holder = reserve_port(known_as)
        self.folder = tempfile.mkdtemp(prefix="inputfns-", dir=worker.local_directory)
        self.rows, self.log = (os.path.join(self.folder, name) for name in ("rows", "log"))
        os.mkdir(self.rows)
        self.pipe, child_end = multiprocessing.Pipe()
        env = {key: value for key, value in os.environ.items() if key != "TF_CONFIG"}
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        env["TF_CPP_MIN_LOG_LEVEL"] = "0"  # If a failing op crashes it, only the log names that op.
        module = "inputfns.from_graph.trainer"
        with child_end, open(self.log, "wb") as log:
            self.child = subprocess.Popen(
                [sys.executable, "-m", module, str(child_end.fileno()), self.folder],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                pass_fds=[child_end.fileno()],
            )

    def last_words(self) -> str:
        self.child.kill()
        with open(self.log, errors="replace") as log:
            return f"exit status {self.child.wait()}. Its output ends:\n{log.read()[-_LOG_TAIL:]}"


def open_host(fit: str) -> None:
    """Start the trainer, which loads TensorFlow while the rows come in."""
    _hosts[fit] = _Host(distributed.get_worker())


def store(fit: str, shard: Any, name: str, ports: Sequence[columns.Port], number: int) -> int:
    return columns.spool(shard, name, ports, _hosts[fit].rows, number)


def address(fit: str) -> str:
    return _hosts[fit].address


def start(fit: str, job: bytes, addresses: list[str], rank: int) -> None:
    with contextlib.suppress(OSError):  # `news` tells how the trainer ended.
        _hosts[fit].pipe.send((job, addresses, rank))


def news(fit: str) -> bytes:
    """Return the trainer's next message, still pickled, since it may need TensorFlow."""
    host = _hosts[fit]
    with contextlib.suppress(OSError):
        host.pipe.send(None)  # The driver is still there.
    try:
        if host.pipe.poll(_WAIT_SECONDS):
            return host.pipe.recv_bytes()
        return pickle.dumps(("quiet", None))
    except (EOFError, OSError):
        return pickle.dumps(("died", host.last_words()))


def close_host(fit: str) -> None:
    if (host := _hosts.pop(fit, None)) is not None:
        host.child.kill()
        host.child.wait()
        host.pipe.close()
        host.port_holder.close()
        shutil.rmtree(host.folder, ignore_errors=True)
