"""The folder that `cache_dir` names: entries that outlive a process, and that processes share.

An entry is one file, whose name is a digest of its key and of this library's code. The file holds
its segments, then its index and each segment's size and checksum, then a fixed trailer.

- A file is written as `NAME.part`, under a lock, and renamed when it is whole. So a second process
  that wants the same entry waits for the first, and a killed one leaves nothing that is ever read.
- A file is never changed, only unlinked. A reader opens it anew for each read, so it holds no
  descriptors, and finds out if the file has gone or been made again.
- Each segment is checked against its checksum the first time that a process reads from it.
- The file `size` counts the bytes in the folder. It is raised before they are written, so after a
  kill it is too high, never too low. It is counted afresh whenever it reaches the budget.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import io
import itertools
import os
import re
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import google_crc32c
import numpy as np
import pyarrow as pa

from inputfns.errors import StorageError
from inputfns.store import plain_data
from inputfns.store.entries import Entry, EntryKey, Fill, NoRoom, writing
from inputfns.support.locks import Busy, holding
from inputfns.support.spill import OverBudget, require_free_space
from inputfns.support.threads import POLL_SECONDS

_SUBFOLDER = "_inputfns"  # Listings leave it out, so a cache may lie among the data.
_OURS = re.compile(r"[0-9a-f]{64}(\.part)?")
_TRAILER = struct.Struct("<QI")  # the size and the checksum of the index
_SECONDS_FULL = 60  # A folder that is found full is not searched again for so long.


class CacheFolder:
    """One process's access to the folder. Any thread may use it."""

    def __init__(self, cache_dir: str) -> None:
        self.path = Path(cache_dir, _SUBFOLDER)
        self._opened_at = time.time_ns()
        # Until when the folder counts as full, and up to which budget.
        self._full_until, self._full_budget = 0.0, 0
        try:
            self._create()
        except OSError as error:
            raise StorageError(
                f"cannot make {error.filename} a folder, for cache_dir: {error.strerror}.",
                "Pass a local folder that you may write to.",
                path=error.filename,
            ) from error

    def _create(self) -> None:
        # The entries hold the data, which others on this machine may not be allowed to read.
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _path_of(self, key: EntryKey) -> Path:
        text = repr((_code_digest(), key.parts)).encode(errors="backslashreplace")
        return self.path / hashlib.sha256(text).hexdigest()

    def find(self, key: EntryKey) -> Entry | None:
        """Return the entry, unless it is absent or its index is damaged."""
        path = self._path_of(key)
        try:
            with open(path, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                name, contents, segments = _read_index(file, status.st_size)
            if name != path.name:
                return None
        except OSError:
            return None
        with contextlib.suppress(OSError):  # The time of access tells what to evict first.
            os.utime(path, ns=(time.time_ns(), status.st_mtime_ns))
        starts = itertools.accumulate((size for size, _ in segments), initial=0)
        found = [
            _FileSegment(path, _version(status), start, size, checksum)
            for start, (size, checksum) in zip(starts, segments, strict=False)
        ]
        return Entry(found, contents)

    def make(self, key: EntryKey, fill: Fill, budget: int, check_stop: Callable[[], None]) -> Entry:
        """Return the entry, which this process or another fills, or raise NoRoom.

        It first takes the lock on `NAME.part`. If another process has finished the entry by then,
        that one is returned and `fill` is not called.
        """
        path = self._path_of(key)
        segments: list[tuple[int, int]] = []

        def write(buffers: Sequence[memoryview]) -> int:
            size = sum(map(len, buffers))
            with writing():
                self._reserve(file, size, budget)
                for buffer in buffers:
                    while len(buffer):
                        buffer = buffer[file.write(buffer) :]
            segments.append((size, _checksum(buffers)))
            return len(segments) - 1

        with contextlib.ExitStack() as stack:
            with writing():
                self._create()  # It may have been deleted since.
                file = stack.enter_context(_claimed(path.with_suffix(".part"), check_stop))
            if entry := self.find(key):
                return entry
            contents = fill(write)
            index = memoryview(plain_data.dumps((path.name, contents, segments)))
            write([index, memoryview(_TRAILER.pack(len(index), _checksum([index])))])
            with writing(), self._count():  # A recount would miss a file that is being renamed.
                os.replace(path.with_suffix(".part"), path)
        entry = self.find(key)
        if entry is None:
            raise NoRoom(OSError(errno.EIO, "an entry cannot be read back"))
        for segment in entry.segments:
            assert isinstance(segment, _FileSegment)
            segment.is_checked = True  # Its checksum was taken just now, from the same bytes.
        return entry

    @contextlib.contextmanager
    def _count(self) -> Iterator[io.FileIO]:
        """Yield the file that counts the folder's bytes, locked against all other threads."""
        with _opened_to_write(self.path / "size") as count, holding(count.fileno(), wait=True):
            yield count

    def _reserve(self, file: io.FileIO, size: int, budget: int) -> None:
        """Lengthen the file by `size` bytes and count them, or raise OverBudget.

        If they would exceed the budget, entries are evicted first. That frees a sixteenth of the
        budget more than is needed, so that the next segments need not search the folder again.
        """
        if budget <= self._full_budget and time.monotonic() < self._full_until:
            raise OverBudget(budget)
        require_free_space(str(self.path), size)
        with self._count() as count:
            text = count.read(20)
            # A count that is missing or damaged is taken as full, which forces a recount.
            folder_bytes = int(text) if text.isdigit() else budget
            if folder_bytes + size > budget:
                folder_bytes = self._evict(budget - size - budget // 16)
            fits = folder_bytes + size <= budget
            count.seek(0)
            count.write(b"%020d" % (folder_bytes + size * fits))
            file.truncate(file.tell() + size * fits)
        if not fits:
            self._full_until, self._full_budget = time.monotonic() + _SECONDS_FULL, budget
            raise OverBudget(budget)

    def _evict(self, most_bytes: int) -> int:
        """Unlink entries, least recently used first, down to `most_bytes`. Return the bytes left.

        An entry that any process has used since this one opened the folder stays, so more may be
        left. Data that exceeds the budget would otherwise push out, in each epoch, the very entries
        that the next one needs.
        """
        files = []
        for dir_entry in os.scandir(self.path):
            with contextlib.suppress(FileNotFoundError):
                if _OURS.fullmatch(dir_entry.name) and not _remove_if_abandoned(dir_entry.path):
                    status = dir_entry.stat()
                    files.append((status.st_atime_ns, status.st_size, dir_entry.path))
        folder_bytes = sum(size for _, size, _ in files)
        for accessed, size, path in sorted(files):
            if (
                folder_bytes > most_bytes
                and accessed < self._opened_at
                and not path.endswith(".part")
            ):
                Path(path).unlink(missing_ok=True)
                folder_bytes -= size
        return folder_bytes


class _FileSegment:
    """A segment of an entry's file. It is valid only while the file is the one that was found."""

    def __init__(
        self, path: Path, version: tuple[int, ...], start: int, size: int, checksum: int
    ) -> None:
        self._path, self._version, self._start, self._checksum = path, version, start, checksum
        self.size, self.is_checked = size, False

    def read(self, at: int, target: memoryview) -> None:
        """Fill the target with the bytes from `at` on, or raise OSError if they are lost.

        The first read takes the whole segment, to compare its checksum. A damaged file is unlinked,
        so that it will be made again.
        """
        with open(self._path, "rb", buffering=0) as file:
            if _version(os.fstat(file.fileno())) != self._version:
                raise OSError(errno.ESTALE, "the entry was made again")
            if self.is_checked:
                _read_exactly(file, self._start + at, target)
                return
            is_all = len(target) == self.size
            data = target if is_all else memoryview(pa.allocate_buffer(self.size)).cast("B")
            _read_exactly(file, self._start, data)
            if _checksum([data]) != self._checksum:
                if _is_still(self._path, file.fileno()):  # or another reader has made it again
                    self._path.unlink(missing_ok=True)
                raise OSError(errno.EIO, "the entry is damaged")
        self.is_checked = True
        if not is_all:
            target[:] = data[at : at + len(target)]


def _version(status: os.stat_result) -> tuple[int, ...]:
    """Return what tells a file from another that was later made under its name."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read_exactly(file: io.FileIO, position: int, target: memoryview) -> None:
    file.seek(position)
    while len(target):
        if not (count := file.readinto(target)):
            raise OSError(errno.EIO, "the entry is cut short")
        target = target[count:]


def _read_index(file: io.FileIO, size: int) -> tuple[str, object, list[tuple[int, int]]]:
    """Return the entry's own name, its maker's index, and each segment's size and checksum."""
    trailer = bytearray(_TRAILER.size)
    _read_exactly(file, size - len(trailer), memoryview(trailer))
    length, checksum = _TRAILER.unpack(trailer)
    if 0 < length <= size - len(trailer):  # A power cut may leave zeros, whose checksum fits.
        index = memoryview(bytearray(length))
        _read_exactly(file, size - len(trailer) - length, index)
        if _checksum([index]) == checksum:
            return plain_data.loads(bytes(index))
    raise OSError(errno.EIO, "the entry is damaged")


def _checksum(buffers: Sequence[memoryview]) -> int:
    checksum = 0
    for each in buffers:
        checksum = google_crc32c.extend(checksum, np.frombuffer(each, np.uint8))
    return checksum


@contextlib.contextmanager
def _claimed(path: Path, check_stop: Callable[[], None]) -> Iterator[io.FileIO]:
    """Wait until no other process writes this file, and yield it, empty and locked.

    Afterwards it is removed, unless the caller has renamed it.
    """
    while True:
        with _opened_to_write(path) as file, contextlib.ExitStack() as stack:
            try:
                stack.enter_context(holding(file.fileno()))
            except Busy:
                check_stop()
                time.sleep(POLL_SECONDS / 10)
                continue
            if _is_still(path, file.fileno()):  # or else its last holder has renamed or removed it
                try:
                    file.truncate(0)
                    yield file
                finally:
                    if _is_still(path, file.fileno()):
                        path.unlink()
                return


def _opened_to_write(path: Path) -> io.FileIO:
    """Open or make a file, and leave what it holds, which may be another process's."""
    return io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+")


def _is_still(path: Path | str, handle: int) -> bool:
    """Tell whether the path still names the file that is open as `handle`."""
    try:
        return os.path.samestat(os.stat(path), os.fstat(handle))
    except FileNotFoundError:
        return False


def _remove_if_abandoned(path: str) -> bool:
    """Remove a half-written entry whose writer was killed, and tell whether it was one.

    A living writer holds the file's lock, so a lock that can be taken shows that it is gone.
    """
    if path.endswith(".part"):
        with contextlib.suppress(Busy), open(path, "rb") as file, holding(file.fileno()) as is_held:
            if is_held and _is_still(path, file.fileno()):
                os.unlink(path)
                return True
    return False


@functools.cache
def _code_digest() -> str:
    """Return a digest of this library's code and of Arrow's version.

    Another version of either may decode differently, so it must share no entry.
    """
    digest = hashlib.sha256(pa.__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
