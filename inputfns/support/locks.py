"""Locks on a folder. They end with their process, however it ends, and leave no file."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator


class Busy(Exception):
    """Another holds the lock."""


@contextlib.contextmanager
def locked(folder: str, shared: bool = False) -> Iterator[bool]:
    """Yield whether the lock is held: Windows, remote stores and some file systems have none.

    A shared lock waits for an exclusive one. An exclusive one raises Busy, and does not wait.
    """
    with contextlib.ExitStack() as stack:
        is_held = False
        if sys.platform != "win32":
            import fcntl

            try:
                handle = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # A fork may share the handle.
                is_held = True
            except BlockingIOError:
                raise Busy from None
            except OSError:
                pass
        yield is_held
