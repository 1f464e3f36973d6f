"""Private disk space for whatever does not fit in memory.

A `SpillFile` is one nameless file, whose owner decides what lies where. A `SpillCache` manages
several within a limit: it hands out `Extent`s, and uses their space again once they are dropped.
Both raise plain OSError when the disk is full, so that a caller who can make the data again may go
on without it. A caller who cannot wraps the write in `required_space`.
"""

from __future__ import annotations

import bisect
import collections
import contextlib
import errno
import itertools
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

from inputfns.errors import InputError
from inputfns.support.machine import is_in_memory
from inputfns.support.user_warnings import warn

_MOST_BUFFERS = 1024  # the most that one system call takes (IOV_MAX)
_MOST_CALL_BYTES = 1 << 30  # macOS refuses to move 2 GiB in one call
_RESERVE_BYTES = 1 << 30  # the most that `require_free_space` keeps free
_ON_DISK = "/var/tmp"


class SpillFile:
    """A temporary file without a name, which goes even if the process is killed.

    Every read and write names its position, so threads and forked processes share no offset.
    Buffers are flat views of bytes. Methods raise OSError when the disk fails.
    """

    def __init__(self) -> None:
        _warn_of_missing_tmpdir()
        folder = scratch_root()
        self._file = tempfile.TemporaryFile(prefix="inputfns-", buffering=0, dir=folder)  # noqa: SIM115
        self._lock = threading.Lock()
        self.size = 0  # The end of all that has been written, or reserved by `append`.
        self.close = weakref.finalize(self, self._file.close)
        self.close.atexit = False  # a background thread may still be reading

    def append(self, buffers: Sequence[memoryview]) -> int:
        """Write the buffers at the end, one after another, and return where they begin."""
        with self._lock:
            position = self.size
            self.size += sum(map(len, buffers))
        self.write(position, buffers)
        return position

    def write(self, position: int, buffers: Sequence[memoryview]) -> None:
        end = _transfer(self._write_some, position, buffers)
        with self._lock:
            self.size = max(self.size, end)

    def read(self, position: int, buffers: Sequence[memoryview]) -> None:
        """Fill the buffers, one after another."""
        if len(buffers) == 1 and self._read_some(buffers, position) == len(buffers[0]):
            return  # This is by far the commonest case, and a window has thousands of reads.
        _transfer(self._read_some, position, buffers)

    def _write_some(self, buffers: Sequence[memoryview], position: int) -> int:
        if hasattr(os, "pwritev"):
            return os.pwritev(self._file.fileno(), buffers, position)
        with self._lock:  # Windows, which cannot fork
            self._file.seek(position)
            return self._file.write(buffers[0]) or 0

    def _read_some(self, buffers: Sequence[memoryview], position: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._file.fileno(), buffers, position)
        with self._lock:
            self._file.seek(position)
            return self._file.readinto(buffers[0]) or 0


def _transfer(
    move: Callable[[Sequence[memoryview], int], int], position: int, buffers: Sequence[memoryview]
) -> int:
    """Read or write all the buffers with `move`, and return the position after the last byte.

    `move` is a system call that may move only a part, so it is repeated. If it moves 6 bytes of
    three buffers of 4, the next call gets the last 2 bytes of the second buffer, and the third.
    """
    remaining = list(filter(None, buffers))
    while remaining:
        offered = remaining[:_MOST_BUFFERS]
        size = sum(map(len, offered))
        moved = move(
            offered if size <= _MOST_CALL_BYTES else [offered[0][:_MOST_CALL_BYTES]], position
        )
        if not moved:
            raise OSError(errno.EIO, "the scratch file is cut short")
        position += moved
        if moved == size:
            del remaining[:_MOST_BUFFERS]
        else:
            ends = [0, *itertools.accumulate(map(len, offered))]
            finished = bisect.bisect(ends, moved) - 1
            remaining[: finished + 1] = [remaining[finished][moved - ends[finished] :]]
    return position


def scratch_folder(parent: str | None = None) -> tempfile.TemporaryDirectory[str]:
    """Return a private folder, for scratch files that another library must open by name."""
    _warn_of_missing_tmpdir()
    parent = parent or scratch_root()
    return tempfile.TemporaryDirectory(prefix="inputfns-", dir=parent, ignore_cleanup_errors=True)


def scratch_root() -> str:
    """Return the folder for scratch files: the temporary one, unless that is held in memory.

    Several Linux systems mount /tmp as tmpfs, and keep /var/tmp on disk for large files. So
    /var/tmp is then used, if it can be written and is not in memory too.
    """
    folder = tempfile.gettempdir()
    if is_in_memory(folder) and os.access(_ON_DISK, os.W_OK) and not is_in_memory(_ON_DISK):
        return _ON_DISK
    return folder


def _warn_of_missing_tmpdir() -> None:
    if (wanted := os.environ.get("TMPDIR")) and not os.path.isdir(wanted):
        warn(
            f"TMPDIR is {wanted}, which is no folder, so scratch data goes to "
            f"{scratch_root()}. Make that folder before the program starts."
        )


def scratch_name() -> str:
    """Return the scratch folder for a message. There may be none that can be used."""
    return scratch_root() if tempfile.tempdir else "scratch space"


def require_free_space(folder: str, size: int) -> None:
    """Raise OSError unless `size` more bytes leave room for checkpoints and logs.

    That room is a tenth of the disk or 1 GiB, whichever is less.
    """
    disk = shutil.disk_usage(folder)
    if disk.free - size < min(disk.total // 10, _RESERVE_BYTES):
        raise OSError(errno.ENOSPC, "the disk is nearly full")


class OverBudget(OSError):
    """The disk has room, but `disk_budget` has not."""

    def __init__(self, budget: int) -> None:
        super().__init__(errno.ENOSPC, f"disk_budget={budget:_} is used up")


@contextlib.contextmanager
def required_space(what: str, other_remedy: str = "") -> Iterator[None]:
    """Turn an OSError into an InputError with a remedy, for data that can be nowhere else.

    `what` names the data. `other_remedy` is added to the end of the remedy's sentence.
    """
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write {what} in {scratch_name()}: {error}.",
            f"Free some space, or point TMPDIR at a larger disk{other_remedy}.",
        ) from error


class Extent:
    """Bytes in a SpillCache. They are free for other data once this object is dropped.

    It then puts its position and size into `freed`, a queue that its `_Arena` reads.
    """

    __slots__ = ("_freed", "file", "position", "size")

    def __init__(
        self, file: SpillFile, position: int, size: int, freed: collections.deque[tuple[int, int]]
    ) -> None:
        self.file, self.position, self.size, self._freed = file, position, size, freed

    def read(self, at: int, target: memoryview) -> None:
        """Fill the target with the bytes from `at` on, counted from the extent's start."""
        self.file.read(self.position + at, [target])

    def __del__(self) -> None:
        self._freed.append((self.position, self.size))  # It may run anywhere, so it takes no lock.


class SpillCache:
    """Spill space of limited size, which is used again once freed. Any thread may write.

    File systems let one thread at a time write to a file, so the space is spread over several
    files, and a writer goes to the least busy one that has room.
    """

    def __init__(self) -> None:
        self._arenas: list[_Arena] = []
        self._lock = threading.Lock()

    def put(self, buffers: Sequence[memoryview], most_bytes: int) -> Extent:
        """Write the buffers one after another, or raise OSError if there is no space.

        All the files together do not grow beyond `most_bytes`.
        """
        with self._lock:
            arena, extent = self._allocate(sum(map(len, buffers)), most_bytes)
            arena.writers += 1
        try:
            extent.file.write(extent.position, buffers)
        finally:
            with self._lock:
                arena.writers -= 1
        return extent

    def _allocate(self, size: int, most_bytes: int) -> tuple[_Arena, Extent]:
        """Return an arena and `size` bytes in it, or raise OSError. The caller holds the lock.

        Space that has been written before comes first, since fresh pages are slow. Failing that, a
        file grows, and the one with the fewest writers is tried first. A new file is begun if all
        have a writer.
        """
        arenas = sorted(self._arenas, key=lambda arena: arena.writers)
        for arena in arenas:
            if extent := arena.allocate(size, 0):
                return arena, extent
        if is_in_memory(scratch_root()):
            raise OSError(errno.ENOSPC, "that folder is held in memory")
        require_free_space(scratch_root(), size)
        bytes_left = most_bytes - sum(arena.length for arena in arenas)
        if not arenas or (arenas[0].writers and bytes_left >= size):
            self._arenas.append(_Arena())
            arenas.insert(0, self._arenas[-1])
        for arena in arenas:
            if extent := arena.allocate(size, bytes_left):
                return arena, extent
        raise OverBudget(most_bytes)

    def close(self) -> None:
        for arena in self._arenas:
            arena.file.close()


class _Arena:
    """A spill file, and which of its bytes are free."""

    def __init__(self) -> None:
        self.file = SpillFile()
        # The furthest that the file has ever been used, and how many threads are writing to it.
        self.length = self.writers = 0
        self._end = 0  # of the last extent in use
        self._holes: list[tuple[int, int]] = []  # (position, size), ascending, none touching
        # The dropped extents, which the next `allocate` turns into holes.
        self._freed: collections.deque[tuple[int, int]] = collections.deque()

    def allocate(self, size: int, most_growth: int) -> Extent | None:
        """Return `size` bytes from the first hole that fits, or else from the end.

        The result is None if the file would have to grow by more than `most_growth`.
        """
        while self._freed:
            self._add_hole(*self._freed.popleft())
        for index, (position, free) in enumerate(self._holes):
            if free >= size:
                # What is left of the hole stays one. An exact fit removes it.
                self._holes[index : index + 1] = [(position + size, free - size)] * (free > size)
                return Extent(self.file, position, size, self._freed)
        if self._end + size > self.length + most_growth:
            return None
        self._end += size
        self.length = max(self.length, self._end)
        return Extent(self.file, self._end - size, size, self._freed)

    def _add_hole(self, position: int, size: int) -> None:
        """Mark bytes as free, and merge them with the holes that they touch.

        Between the holes `(0, 10)` and `(20, 5)`, freeing `(10, 10)` leaves the one hole `(0, 25)`.
        A hole that reaches `_end` is not listed: `_end` moves back to its start.
        """
        if not size:
            return
        index = bisect.bisect(self._holes, (position, 0))
        if index < len(self._holes) and self._holes[index][0] == position + size:
            size += self._holes.pop(index)[1]
        if index and sum(self._holes[index - 1]) == position:
            index -= 1
            position, before = self._holes.pop(index)
            size += before
        if position + size == self._end:
            self._end = position
        else:
            self._holes.insert(index, (position, size))
