"""One file, and whether it is still the one that was listed.

Rows are counted once and read many times, so a file that changed in between would lose or repeat
rows. Listing therefore *pins* each file: it records the file's version. For a local file that is
its size, time and inode, and for a remote one an ETag or the like. Reads compare the version again,
and raise if it differs.

A `File` holds no open handle, so threads can share it, and it can be pickled for a worker.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs as pafs

from inputfns.errors import InputError
from inputfns.storage.file_systems import version_of
from inputfns.storage.retries import with_retries
from inputfns.support.threads import T, thread_map

# A file of up to 128 KiB is digested whole, and a larger one by 8 samples of 4 KiB. The resume
# record holds such digests, so these numbers may not change.
_WHOLE_BYTES, _SAMPLES, _SAMPLE_BYTES = 1 << 17, 8, 1 << 12
# Remote files are visited on so many threads, and so many files before any result is yielded.
_THREADS, _FILES_AT_ONCE = 16, 512


class _LocalVersion(NamedTuple):
    size: int
    modified: int
    inode: tuple[int, int]


class _SampledVersion(NamedTuple):
    """A digest that stands in for the version where a remote store tells no ETag and no time."""

    digest: str


@dataclasses.dataclass(eq=False)
class File:
    """A listed file. A reader calls `check` after reading, and before using what it read."""

    filesystem: pafs.FileSystem
    path: str
    name: str
    """The path as the user would write it."""
    size: int
    in_folder: bool
    """It was found as part of a whole folder, and was not picked by its own name."""
    key: str = ""
    """The path below the folder that all the files share: the same when that folder moves."""
    _version: Hashable = None
    """The pinned version, or None before `pin`."""
    _digest: str | None = None
    """Of the content. A local file's is taken by `pin`, and a remote one's on first use."""
    _is_unpickled: bool = False
    """Whether this object came out of a pickle, and so may be on another machine."""
    _changed_at: int = 0
    """When a local file's inode last changed. Unlike the modification time, it cannot be set."""

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, pafs.LocalFileSystem)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_is_unpickled": True}

    def pin(self) -> None:
        """Record the file's version, the first time that this is called."""
        if self._version is None:
            version = self._current_version()
            if self.is_local:
                self._changed_at = os.stat(self.path).st_ctime_ns
                self._digest = self._sample_digest()
            self._version = version

    @property
    def identity(self) -> tuple[object, ...] | None:
        """A key for this content that is the same in every process, or None if there is none.

        `cache_dir` keeps entries under it. A digest of samples alone could miss a change, so a
        remote file that has no version has no identity.
        """
        self.pin()
        if isinstance(version := self._version, _LocalVersion):
            return self.path, self.size, version.modified, self._changed_at, self._digest
        if isinstance(version, _SampledVersion):
            return None
        return self.filesystem.type_name, self.name, self.size, version

    def open(self) -> pa.NativeFile:
        """Return a new handle, or raise if the file has visibly changed.

        A local file's version is compared here, and a copy with the same content is accepted as the
        new version. Of a remote file only the size is compared, and `check` does the rest.
        """
        self.pin()
        if self.is_local and (version := self._current_version()) != self._version:
            if not self._is_copy(version):
                raise self.changed()
            self._version = version
        handle = self.filesystem.open_input_file(self.path)
        if handle.size() != self.size:
            handle.close()
            raise self.changed()
        return handle

    def check(self) -> None:
        """Raise if the file's version is no longer the pinned one."""
        if self._current_version() != self._version:
            raise self.changed()

    def require_unchanged(self) -> None:
        """Raise unless it is still there as it was listed, or as a copy that `open` accepts."""

        def check() -> None:
            if self.is_local:
                self.open().close()
            self.check()

        with_retries(self.name, check)

    def read_at(self, size: int, position: int) -> bytes:
        """Return so many bytes, or those up to the end. A failed read is tried on a new handle."""
        size = min(size, self.size - position)

        def fetch() -> bytes:
            with self.open() as handle:
                data = handle.read_at(size, position)
            self.check()
            if len(data) != size:
                raise OSError(f"got {len(data):,} of {size:,} bytes")
            return data

        return with_retries(self.name, fetch)

    def content_digest(self) -> str:
        """Return a digest of a small file's bytes, or of samples from all over a large one."""
        if self._digest is None:
            self.pin()
            digest = self._sample_digest()
            self.check()
            self._digest = digest
        return self._digest

    def _current_version(self) -> Hashable:
        if not self.is_local:
            return version_of(self.filesystem, self.path) or _SampledVersion(self._sample_digest())
        status = os.stat(self.path)
        return _LocalVersion(status.st_size, status.st_mtime_ns, (status.st_dev, status.st_ino))

    def _is_copy(self, now: Hashable) -> bool:
        """Tell whether a local file with the new version `now` still has the pinned content.

        A copy has another modification time, so the digests are compared. That is exact for a small
        file. A large one is only sampled, which could miss an edit. So it passes only as another
        process's own copy: this object was unpickled, and the inode is a different one.
        """
        pinned = self._version
        assert isinstance(now, _LocalVersion) and isinstance(pinned, _LocalVersion)
        is_elsewhere = self._is_unpickled and now.inode != pinned.inode
        is_comparable = now.size == self.size and (self.size <= _WHOLE_BYTES or is_elsewhere)
        return is_comparable and self._sample_digest() == self._digest

    def _sample_digest(self) -> str:
        """Return a digest of the whole file if it is small, or else of evenly spaced samples.

        The first sample begins at the file's start, and the last ends at its end.
        """
        last_start = self.size - _SAMPLE_BYTES
        with self.filesystem.open_input_file(self.path) as handle:
            if self.size <= _WHOLE_BYTES:
                return short_digest(handle.read_at(self.size, 0))
            starts = (last_start * number // (_SAMPLES - 1) for number in range(_SAMPLES))
            return short_digest(b"".join(handle.read_at(_SAMPLE_BYTES, start) for start in starts))

    def changed(self) -> InputError:
        return InputError(
            f"{self.name} has changed since it was listed.",
            "Make the input_fn or the shards again once the file is complete.",
            path=self.name,
        )

    def partitions(self) -> dict[str, str]:
        """Return the `key=value` folders on the way to this file.

        The key "year=2020/city=New%20York/a.parquet" gives `{"year": "2020", "city": "New York"}`.
        """
        pairs = (folder.partition("=") for folder in self.key.split("/")[:-1])
        return {unquote(key): unquote(value) for key, equals, value in pairs if equals and key}


class CarefulFile(File):
    """Stands in for a file, to tell damaged data from a store that failed to deliver it.

    `skip_errors` may skip only what is really damaged, but Arrow's errors do not tell the two
    apart. This reads through Python, which is slow, and so it knows whether any read has failed.
    """

    _plain: File
    """The file that it stands in for."""
    _failure: InputError | None = None
    """The error of the latest read that failed for good."""

    @classmethod
    @contextlib.contextmanager
    def of(cls, file: File) -> Iterator[CarefulFile]:
        """Yield a stand-in for the file.

        If the body raises after a read has failed, that failure is raised instead. So is a change
        of the file. Any other error passes through, and is then due to the file's content.
        """
        file.pin()
        careful = cls(**vars(file))
        careful._plain = file
        try:
            yield careful
        except Exception:
            if careful._failure is not None:
                raise careful._failure from None
            file.require_unchanged()
            raise

    def open(self) -> pa.NativeFile:
        return pa.PythonFile(RetryingReader(self), "r")

    def read_at(self, size: int, position: int) -> bytes:
        try:
            return self._plain.read_at(size, position)
        except InputError as error:
            self._failure = error
            raise


class RetryingReader(io.RawIOBase):
    """A file whose failed reads are tried again from the same place, on a new handle."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self._file.size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if size := max(min(len(buffer), self._file.size - self._position), 0):
            buffer[:size] = self._file.read_at(size, self._position)
            self._position += size
        return size


def short_digest(data: bytes | str) -> str:
    """Return a digest in the form that the resume record stores."""
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:16]


def for_each_file(work: Callable[[File], T], files: Sequence[File]) -> Iterator[T]:
    """Yield `work(file)` for each file in order. A call that fails is tried again.

    If any file is remote, they are visited in parallel, to hide latency.
    """

    def visit(file: File) -> T:
        return with_retries(file.name, lambda: work(file))

    if all(file.is_local for file in files):
        yield from map(visit, files)
    else:
        for start in range(0, len(files), _FILES_AT_ONCE):
            yield from thread_map(visit, files[start : start + _FILES_AT_ONCE], _THREADS)


def name_of(files: Sequence[File]) -> str:
    """Return a short name for these files together."""
    others = len(files) - 1
    return files[0].name + (f" (and {others:,} more file{'s' * (others > 1)})" if others else "")
