"""Locks on a file or a folder. They end with their process, however it ends.

They are advisory `flock` locks. Where a system has none, the caller goes on without one, so a
caller that deletes others' files must check the flag that says whether the lock is held.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator


class Busy(Exception):
    """Another holds the lock."""


@contextlib.contextmanager
def holding(handle: int, shared: bool = False, wait: bool = False) -> Iterator[bool]:
    """Lock an open file, and yield whether it is held: Windows and some file systems have no locks.

    `handle` is the file's descriptor. Several may hold a `shared` lock at once. Unless it may
    `wait`, it raises Busy if another holds the lock.
    """
    with contextlib.ExitStack() as stack:
        is_held = False
        if sys.platform != "win32":
            import fcntl

            kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            try:
                fcntl.flock(handle, kind if wait else kind | fcntl.LOCK_NB)
                stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # A fork may share the handle.
                is_held = True
            except BlockingIOError:
                raise Busy from None
            except OSError:
                pass
        yield is_held


@contextlib.contextmanager
def locked(folder: str, shared: bool = False) -> Iterator[bool]:
    """Lock a folder, and yield whether it is held. A remote store has no locks.

    With `shared`, this waits until nobody holds the exclusive lock. Otherwise it does not wait, and
    raises Busy if another holds either kind.
    """
    with contextlib.ExitStack() as stack:
        is_held = False
        with contextlib.suppress(OSError):
            handle = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, handle)
            is_held = stack.enter_context(holding(handle, shared, wait=shared))
        yield is_held


@contextlib.contextmanager
def locked_file(path: str) -> Iterator[None]:
    """Create a file and lock it, and remove it afterwards.

    Unlike a folder's lock, this one holds across NFS hosts. It raises Busy if another holds it.
    """
    while True:
        with open(path, "ab") as file, holding(file.fileno()):
            # The last holder may have removed the file since it was opened here.
            if os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(file.fileno())):
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        os.unlink(path)
                return
