"""Counts each Ctrl-C, also one that Python cannot raise while the main thread waits in TensorFlow.

Python runs signal handlers only on the main thread, between two instructions. But it also writes
each signal's number to the *wakeup fd* at once, and any thread can read it there. We borrow that
while one of our Datasets exists, unless it is in use. For as long, a handler of ours stands in for
Python's default one, so that a Ctrl-C is counted even without the wakeup fd.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import socket
import threading
import weakref
from types import FrameType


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
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, _raise_interrupt)


def count() -> int:
    """Return a number that grows with each Ctrl-C."""
    return _wakeup.interrupts()


def will_raise() -> bool:
    """Tell whether Ctrl-C raises. A program's own handler may mean to finish the step."""
    return signal.getsignal(signal.SIGINT) in (_raise_interrupt, signal.default_int_handler)


def _release(owner: int) -> None:
    _owners.discard(owner)
    if not _owners and threading.get_ident() == threading.main_thread().ident:
        _wakeup.close()
        if signal.getsignal(signal.SIGINT) is _raise_interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)


class _InterruptWhenDropped:
    __del__ = _thread.interrupt_main  # No Python code, which would take the interrupt itself.


def _raise_interrupt(number: int, frame: FrameType | None) -> None:
    """Raise KeyboardInterrupt, without the error by which the wait for a batch was ended.

    The first Python to run after that wait is the constructor of that error. Up to Python 3.11, an
    exception in there turns into another, so then the interrupt comes again once it has returned.
    """
    _wakeup.count += 1
    if (
        frame
        and frame.f_code.co_name == "__init__"
        and isinstance(frame.f_locals.get("self"), Exception)
    ):
        frame.f_locals["interrupt"] = _InterruptWhenDropped()
    else:
        raise KeyboardInterrupt from None
