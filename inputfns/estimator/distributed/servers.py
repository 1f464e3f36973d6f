"""Makes TensorFlow's servers, and keeps them off the network if all have loopback addresses.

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
    """Return a `tf.distribute.Server` with these arguments.

    If every address in the cluster is a loopback address, the server takes connections from this
    machine alone. Where that cannot be arranged, this raises and does not start it.
    """
    cluster = tf.train.ClusterSpec(cluster)
    server = tf.distribute.Server(cluster, job_name, task_index, protocol, config, start=False)
    address = cluster.task_address(job_name, task_index)
    # This task's own address is not enough: other machines may know it by another name.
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
    """Bind this process's sockets on the port to the loopback device, or raise OSError.

    The first round binds the listening socket. The second binds any connection that it accepted in
    the meantime.
    """
    for _ in range(2):
        is_found = False
        for sock in _sockets_on(port):
            # This reads the name of the device that it is bound to, in at most 16 bytes.
            if not sock.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            is_found = True
        if not is_found:
            raise OSError("its socket was not found")


def _sockets_on(port: int) -> Iterator[socket.socket]:
    """Yield this process's internet sockets whose local port is `port`.

    They belong to TensorFlow. Each is wrapped only until the next is asked for, and is then
    detached so that Python does not close it.
    """
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.ExitStack() as stack:
            try:  # Most are no sockets, and some are closed by now.
                # SOCK_NONBLOCK keeps Python from setting its default timeout on another's socket.
                sock = socket.socket(type=socket.SOCK_NONBLOCK, fileno=descriptor)
                stack.callback(sock.detach)
                is_internet = sock.family in (socket.AF_INET, socket.AF_INET6)
                is_ours = is_internet and sock.getsockname()[1] == port
            except OSError:
                continue
            if is_ours:
                yield sock
