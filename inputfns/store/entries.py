"""What the store holds: entries, each of which is some blobs of bytes and an index to them.

An entry never changes once it is made. Its maker writes one *segment* after another, and then
returns the index: any plain data that a reader needs to make sense of them.

A maker is a function that is given `write`. It does not know whether its bytes go to memory, to
scratch space or to `cache_dir`, and it may be called again if the first choice has no room.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from inputfns.support.spill import OverBudget


class EntryKey(NamedTuple):
    """Names an entry by all that its content depends on."""

    parts: tuple[object, ...]
    """Text, numbers and tuples of them, whose `repr` is the same in every process."""
    is_lasting: bool = False
    """Whether the parts identify the content in any process, and not only within one store."""

    def of(self, *more: object) -> EntryKey:
        """Return the key of something that is made from this key's content."""
        return EntryKey((*self.parts, *more), self.is_lasting)


def digest_of_parts(*parts: object) -> str:
    """Return a short text that stands for many parts of a key."""
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]


class Segment(Protocol):
    """A sequence of bytes in memory or in a file. Any thread may read it."""

    size: int

    def read(self, at: int, target: memoryview) -> None:
        """Fill the target with the bytes from `at` on. Raises OSError if they are lost."""


_entry_numbers = itertools.count()


class Entry:
    """Segments, and the index that their maker returned.

    Attributes:
        number: Unique in this process. An entry that is made again under the same key may be cut
            into other segments, and this tells the two apart.
    """

    def __init__(self, segments: Sequence[Segment], contents: Any) -> None:
        self.segments, self.contents, self.number = segments, contents, next(_entry_numbers)

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)


Write = Callable[[Sequence[memoryview]], int]
"""Writes flat views of bytes, one after another, as the next segment. Returns its number."""

Fill = Callable[[Write], Any]
"""Makes an entry: it writes the segments, and returns the index."""


class NoRoom(Exception):
    """The store cannot write an entry.

    It is not an OSError, so that it cannot be confused with the maker's failure to read its source.
    """

    def __init__(self, cause: OSError) -> None:
        super().__init__(cause.strerror or str(cause))
        self.is_over_budget = isinstance(cause, OverBudget)


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """Turn an OSError from the store's own writing into `NoRoom`."""
    try:
        yield
    except OSError as error:
        raise NoRoom(error) from error


def filled(fill: Fill, put: Callable[[Sequence[memoryview]], Segment]) -> Entry:
    """Return the entry that `fill` makes. `put` stores each of its segments."""
    segments: list[Segment] = []

    def write(buffers: Sequence[memoryview]) -> int:
        segments.append(put(buffers))
        return len(segments) - 1

    return Entry(segments, fill(write))


class MemorySegment:
    def __init__(self, buffers: Sequence[memoryview | bytes]) -> None:
        self._data = b"".join(buffers)
        self.size = len(self._data)

    def read(self, at: int, target: memoryview) -> None:
        target[:] = memoryview(self._data)[at : at + len(target)]


def whole(segment: Segment) -> pa.Buffer:
    """Return all of a segment's bytes, aligned as Arrow wants them."""
    data = pa.allocate_buffer(segment.size)
    segment.read(0, memoryview(data).cast("B"))
    return data
