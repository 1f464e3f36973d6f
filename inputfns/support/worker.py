"""What runs in a worker process, and the messages between it and its parent.

A worker imports this module and what the user's function needs. So it loads TensorFlow, pandas or
Arrow only if that function does. The first message to it is the function, and each later one a
task. Each gets one reply.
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
    """Send a small object, and pickles that are passed on as they are.

    The message is the size of its head in 8 bytes, the head, and then the parts. The head is a
    pickle of `header` and the parts' sizes.
    """
    head = cloudpickle.dumps((header, list(map(len, parts))))
    buffers = [_SIZE.pack(len(head)) + head, *parts]
    for buffer in [b"".join(buffers)] if sum(map(len, parts)) < _JOINED_BYTES else buffers:
        channel.sendall(buffer)


def receive(channel: socket.socket) -> tuple[tuple, list[memoryview]]:
    """Return the header and the parts of the next message that `send` sent.

    It raises OSError once the other end has gone, also in the middle of a message.
    """
    (size,) = _SIZE.unpack(_read(channel, _SIZE.size))
    header, sizes = pickle.loads(_read(channel, size))
    data, parts, end = _read(channel, sum(sizes)), [], 0
    for size in sizes:
        parts.append(data[end : (end := end + size)])
    return header, parts


def _read(channel: socket.socket, size: int) -> memoryview:
    """Return exactly `size` bytes, or raise OSError if the other end goes before they have come."""
    data = rest = memoryview(bytearray(size))
    while rest:
        if not (count := channel.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError
        rest = rest[count:]
    return data


def serve(channel: socket.socket) -> None:
    """Be a worker process: load the function, and then answer tasks until the parent has gone."""
    channel.setblocking(True)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on.
    messages: queue.SimpleQueue[tuple[tuple, list[memoryview]]] = queue.SimpleQueue()
    start_thread("messages", _listen, channel, messages)
    try:
        function = pickle.loads(messages.get()[1][0])
    except BaseException as error:
        _answer(channel, [], _portable(error))
        return
    # An empty reply tells the parent that the function has been loaded.
    _answer(channel, [])
    while True:
        (most_bytes,), items = messages.get()
        _answer(channel, *_run(function, items, most_bytes))


def _listen(channel: socket.socket, messages: queue.SimpleQueue) -> None:
    """Queue the parent's messages, and end the process once the parent has gone.

    This has a thread of its own, so that the process ends even in the middle of a task.
    """
    try:
        while True:
            messages.put(receive(channel))
    finally:
        os._exit(0)


def _answer(
    channel: socket.socket, results: list[bytes], failure: Failure | None = None, seconds: float = 0
) -> None:
    """Send the parent a reply, or end the process if the parent has gone."""
    sys.stdout.flush()  # The process ends by `os._exit`, which flushes nothing.
    try:
        send(channel, (failure, seconds), results)
    except OSError:
        os._exit(0)


def _run(
    function: Callable[[object], object], items: Sequence[memoryview], most_bytes: int
) -> tuple[list[bytes], Failure | None, float]:
    """Call the function on a task's items. Return the results, any failure, and the seconds taken.

    It stops at the first failure, or once the results reach `most_bytes`. Each result is pickled at
    once, so the function may refill its arrays.
    """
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
    """Return an exception that the parent can load and raise, and the traceback as text.

    StopIteration is replaced, since the parent would take it for the end of the data.
    """
    trace = "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, StopIteration):
        error = InputError("the function raised StopIteration. It cannot end the data.")
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    return error, trace
