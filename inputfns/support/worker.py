"""What runs in a worker process, and the messages between it and its parent.

A worker imports this module and what the user's function needs: not TensorFlow, pandas or Arrow.
The first message to it is the function, and each later one a task. Each gets one reply.
"""

from __future__ import annotations

import os
import pickle
import queue
import signal
import socket
import struct
import sys
import time
import traceback
from collections.abc import Callable, Sequence

import cloudpickle

from inputfns.errors import InputError
from inputfns.support.threads import start_thread

Pickle = bytes | memoryview

_SIZE = struct.Struct("<Q")
_JOINED_BYTES = 1 << 20  # A smaller message is sent in one call.


Failure = tuple[BaseException, str]
"""An exception that can be pickled, and its traceback as text."""


def send(channel: socket.socket, header: object, parts: Sequence[Pickle] = ()) -> None:
    """Send a small object, and pickles that are passed on as they are."""
    head = cloudpickle.dumps((header, list(map(len, parts))))
    pieces = [_SIZE.pack(len(head)) + head, *parts]
    for piece in [b"".join(pieces)] if sum(map(len, parts)) < _JOINED_BYTES else pieces:
        channel.sendall(piece)


def receive(channel: socket.socket) -> tuple[tuple, list[memoryview]]:
    """Undo `send`. Raises OSError once the other end has gone, also in mid-message."""
    (size,) = _SIZE.unpack(_read(channel, _SIZE.size))
    header, sizes = pickle.loads(_read(channel, size))
    data, parts, end = _read(channel, sum(sizes)), [], 0
    for size in sizes:
        parts.append(data[end : (end := end + size)])
    return header, parts


def _read(channel: socket.socket, size: int) -> memoryview:
    data = rest = memoryview(bytearray(size))
    while rest:
        if not (count := channel.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError
        rest = rest[count:]
    return data


def serve(channel: socket.socket) -> None:
    channel.setblocking(True)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on.
    messages: queue.SimpleQueue[tuple[tuple, list[memoryview]]] = queue.SimpleQueue()
    start_thread("messages", _listen, channel, messages)
    try:
        function = pickle.loads(messages.get()[1][0])
    except BaseException as error:
        _answer(channel, [], _portable(error))
        return
    _answer(channel, [])
    while True:
        (most_bytes,), items = messages.get()
        _answer(channel, *_run(function, items, most_bytes))


def _listen(channel: socket.socket, messages: queue.SimpleQueue) -> None:
    """End the process once its parent has gone, even in the middle of a task."""
    try:
        while True:
            messages.put(receive(channel))
    finally:
        os._exit(0)


def _answer(
    channel: socket.socket, results: list[bytes], failure: Failure | None = None, seconds: float = 0
) -> None:
    sys.stdout.flush()  # The process will not get to, as it ends.
    try:
        send(channel, (failure, seconds), results)
    except OSError:
        os._exit(0)


def _run(
    function: Callable[[object], object], items: Sequence[memoryview], most_bytes: int
) -> tuple[list[bytes], Failure | None, float]:
    """Each result is pickled at once, so the function may refill its arrays."""
    results, error, start = [], None, time.perf_counter()
    try:
        for item in items:
            results.append(cloudpickle.dumps(function(pickle.loads(item))))
            if (most_bytes := most_bytes - len(results[-1])) <= 0:
                break
    except BaseException as raised:
        error = _portable(raised)
    return results, error, time.perf_counter() - start


def _portable(error: BaseException) -> Failure:
    trace = "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, StopIteration):
        error = InputError("the function raised StopIteration. It cannot end the data.")
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    return error, trace
