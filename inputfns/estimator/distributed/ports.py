"""Finds ports for TensorFlow servers that have yet to start."""

from __future__ import annotations

import socket
import sys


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
