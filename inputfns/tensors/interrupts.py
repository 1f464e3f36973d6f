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
        # The socket that we read and the one that Python writes to, or None while closed.
        self._ends: tuple[socket.socket, socket.socket] | None = None
        self.count = 0  # It grows with each Ctrl-C. `_raise_interrupt` adds to it too.
        self._lock = threading.RLock()

    def open(self) -> None:
        """Make our socket the wakeup fd, unless another is set."""
        with self._lock:
            ends = self._ends = self._ends or socket.socketpair()
            for end in ends:
                end.setblocking(False)
            self._replace(-1, ends[1].fileno())

    def close(self) -> None:
        """Unset the wakeup fd and close the sockets, if the wakeup fd is still ours.

        Whoever took it from us may put ours back later, so in that case the sockets stay open.
        """
        with self._lock:
            if self._ends is not None and self._replace(self._ends[1].fileno(), -1):
                for end in self._ends:
                    end.close()
                self._ends = None

    def leave_to_parent(self) -> None:
        """Stop listening in a forked child, whose signals must not be counted as its parent's."""
        self._lock = threading.RLock()
        self.close()

    @staticmethod
    def _replace(old: int, new: int) -> bool:
        """Set the wakeup fd to `new` unless it is someone else's. Return whether it was `old`.

        -1 means that none is set. Python tells the current one only when it is replaced, so someone
        else's is put back at once.
        """
        found = signal.set_wakeup_fd(new, warn_on_full_buffer=False)
        if found not in (old, new, -1):
            signal.set_wakeup_fd(found)
        return found == old

    def interrupts(self) -> int:
        """Add the Ctrl-Cs that wait in the socket to the count, and return the count."""
        with self._lock, contextlib.suppress(BlockingIOError):
            while self._ends is not None:
                self.count += self._ends[0].recv(4096).count(signal.SIGINT)
        return self.count


_wakeup = _Wakeup()
_owners: set[int] = set()  # The ids of the living objects that `listen_for` was given.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_wakeup.leave_to_parent)


def listen_for(owner: object) -> None:
    """Listen for as long as the owner lives. Off the main thread, this does nothing."""
    if threading.current_thread() is threading.main_thread():
        _owners.add(id(owner))
        weakref.finalize(owner, _release, id(owner))
        _wakeup.open()
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, _raise_interrupt)


def count() -> int:
    """Return a number that grows with each Ctrl-C, by one or by two.

    Both the wakeup fd and our handler may count the same one.
    """
    return _wakeup.interrupts()


def will_raise() -> bool:
    """Return whether Ctrl-C is known to raise KeyboardInterrupt.

    It is False under a program's own handler, which may let the training step end.
    """
    return signal.getsignal(signal.SIGINT) in (_raise_interrupt, signal.default_int_handler)


def _release(owner: int) -> None:
    """Forget an owner. After the last one, undo `listen_for` if this is the main thread."""
    _owners.discard(owner)
    if not _owners and threading.get_ident() == threading.main_thread().ident:
        _wakeup.close()
        if signal.getsignal(signal.SIGINT) is _raise_interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)


class _InterruptWhenDropped:
    """Interrupts the main thread when it is dropped, as a local is when its function returns."""

    __del__ = _thread.interrupt_main  # No Python code, which would take the interrupt itself.


def _raise_interrupt(number: int, frame: FrameType | None) -> None:
    """Handle Ctrl-C: count it, and raise KeyboardInterrupt.

    Ctrl-C ends TensorFlow's wait for a batch with an error, which the user need not see. The first
    Python to run after that wait is the constructor of that error, so this handler may run inside
    it. Up to Python 3.11, an exception in there turns into another. So in that case nothing is
    raised yet, and a local in the constructor's frame repeats the interrupt once it has returned.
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
