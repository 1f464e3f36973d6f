"""Notices a Ctrl-C that Python cannot raise, because the main thread is waiting in TensorFlow.

Python runs signal handlers only on the main thread, between two instructions. But it also writes
each signal's number to the *wakeup fd* at once, and any thread can read it there. We borrow that
while one of our Datasets exists, unless it is in use, and for as long we stand in for Python's
default handler, so that the failed wait comes out as a plain KeyboardInterrupt.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import socket
import sys
import threading
import weakref
from types import FrameType

INTERRUPTED = "Ctrl-C ended the wait for an inputfns batch. No row was taken."


class _Wakeup:
    """The sockets behind the wakeup fd. Only the main thread may open and close them."""

    def __init__(self) -> None:
        self._ends: tuple[socket.socket, socket.socket] | None = None
        self.count = 0
        self._lock = threading.RLock()

    def open(self) -> None:
        with self._lock:
            ends = self._ends = self._ends or socket.socketpair()
            for end in ends:
                end.setblocking(False)
            self._replace(-1, ends[1].fileno())

    def close(self) -> None:
        """Whoever took the wakeup fd from us may put ours back later, so then it stays open."""
        with self._lock:
            if self._ends is not None and self._replace(self._ends[1].fileno(), -1):
                for end in self._ends:
                    end.close()
                self._ends = None

    def leave_to_parent(self) -> None:
        """A forked child's signals are not its parent's."""
        self._lock = threading.RLock()
        self.close()

    @staticmethod
    def _replace(old: int, new: int) -> bool:
        found = signal.set_wakeup_fd(new, warn_on_full_buffer=False)
        if found not in (old, new, -1):
            signal.set_wakeup_fd(found)
        return found == old

    def interrupts(self) -> int:
        """Return how many have come so far."""
        with self._lock, contextlib.suppress(BlockingIOError):
            while self._ends is not None:
                self.count += self._ends[0].recv(4096).count(signal.SIGINT)
        return self.count


_wakeup = _Wakeup()
_owners: set[int] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_wakeup.leave_to_parent)


def listen_for(owner: object) -> None:
    """Listen for as long as the owner lives."""
    if threading.current_thread() is threading.main_thread():
        _owners.add(id(owner))
        weakref.finalize(owner, _release, id(owner))
        _wakeup.open()
        stand_in()


def stand_in() -> None:
    is_main = threading.get_ident() == threading.main_thread().ident
    if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _raise_interrupt)


def has_other_handlers() -> bool:
    """Return whether the program has a handler of its own, for any signal."""
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    return any(each not in (_raise_interrupt, signal.default_int_handler) for each in handlers)


def _release(owner: int) -> None:
    _owners.discard(owner)
    if not _owners and threading.get_ident() == threading.main_thread().ident:
        _wakeup.close()
        if signal.getsignal(signal.SIGINT) is _raise_interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)


class _InterruptWhenDropped:
    __del__ = _thread.interrupt_main  # No Python code, which would take the interrupt itself.


def _raise_interrupt(number: int, frame: FrameType | None) -> None:
    """Raise KeyboardInterrupt, but not into TensorFlow's C++: then wait for the frame to end.

    It would turn into another error in a Dataset's py_func, and, up to Python 3.11, while an
    exception is being made.
    """
    constructing = frame and _is_tensorflow(frame) and frame.f_code.co_name == "__init__"
    if callback := _dataset_callback(frame):
        _wakeup.count += 1
        callback.f_locals.setdefault("interrupts", []).append(_InterruptWhenDropped())
    elif frame and constructing and isinstance(frame.f_locals.get("self"), Exception):
        frame.f_locals["interrupt"] = _InterruptWhenDropped()
    elif INTERRUPTED in str(getattr(sys.exc_info()[1], "message", "")):
        raise KeyboardInterrupt from None
    else:
        raise KeyboardInterrupt


class InterruptWatch:
    """Looks, from time to time during one wait, for a Ctrl-C that the wait is holding up."""

    def __init__(self) -> None:
        self._place, self._count = _place_in_tensorflow(), _wakeup.interrupts()

    def interrupted(self) -> bool:
        """Return whether one came since the last look, and the main thread has not moved."""
        place, count = self._place, self._count
        self._count, self._place = _wakeup.interrupts(), _place_in_tensorflow()
        # Another handler may mean to finish the step, so the step must not fail.
        will_raise = signal.getsignal(signal.SIGINT) in (
            _raise_interrupt,
            signal.default_int_handler,
        )
        return will_raise and self._count > count and place is not None and place == self._place


def _place_in_tensorflow() -> tuple[int, int] | None:
    """Return where the main thread is. No frame is kept, as its locals hold the iterator."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if callback := _dataset_callback(frame):
        frame = callback.f_back
    return (id(frame), frame.f_lasti) if frame and _is_tensorflow(frame) else None


def _dataset_callback(frame: FrameType | None) -> FrameType | None:
    """Return the frame of the stack in which a Dataset's op has called back into Python."""
    while frame and (caller := frame.f_back):
        is_run = _module(caller).endswith(("dataset_ops", ".client.session"))
        if is_run and _module(frame).endswith(".script_ops"):
            return frame
        frame = caller
    return None


def _is_tensorflow(frame: FrameType) -> bool:
    return _module(frame).startswith("tensorflow.")


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")
