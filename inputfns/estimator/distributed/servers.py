"""Makes TensorFlow's servers, and keeps those of a one-machine cluster off the network.

A server runs any graph for whoever reaches it, and listens on every interface whatever its address
says. TensorFlow has no setting for that, so its socket is tied to the loopback device afterwards.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf

from inputfns.errors import InputError


def new_server(
    cluster: tf.train.ClusterSpec | Mapping[str, Sequence[str]],
    job_name: str,
    task_index: int,
    protocol: str | None = "grpc",
    config: tf.compat.v1.ConfigProto | None = None,
    start: bool = True,
) -> tf.distribute.Server:
    """As `tf.distribute.Server`. One with a loopback address serves this machine alone."""
    cluster = tf.train.ClusterSpec(cluster)
    server = tf.distribute.Server(cluster, job_name, task_index, protocol, config, start=False)
    address = cluster.task_address(job_name, task_index)
    # Other machines may know a task by another name than it has for itself.
    if all(_is_loopback(each) for job in cluster.jobs for each in cluster.job_tasks(job)):
        try:
            _tie_to_loopback(int(server.target.rpartition(":")[2]))
        except (OSError, AttributeError) as error:  # Only Linux has SO_BINDTODEVICE.
            raise InputError(
                f"cannot keep the server at {address} from other machines, which could run any "
                f"code through it: {error}. That needs Linux 5.7 or later.",
                "Train in one process. Or block the ports with a firewall, and name this "
                "machine's network address in place of loopback.",
            ) from error
    if start:
        server.start()
    return server


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _tie_to_loopback(port: int) -> None:
    """Tie the listening socket, and then any connection that it has taken in the meantime."""
    for _ in range(2):
        is_found = False
        for each in _sockets_on(port):
            if not each.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            is_found = True
        if not is_found:
            raise OSError("its socket was not found")


def _sockets_on(port: int) -> Iterator[socket.socket]:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.ExitStack() as stack:
            try:  # Most are no sockets, and some are closed by now.
                # This type keeps Python from applying its default timeout to another's socket.
                each = socket.socket(type=socket.SOCK_NONBLOCK, fileno=descriptor)
                stack.callback(each.detach)
                is_internet = each.family in (socket.AF_INET, socket.AF_INET6)
                is_ours = is_internet and each.getsockname()[1] == port
            except OSError:
                continue
            if is_ours:
                yield each
