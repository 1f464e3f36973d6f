"""Entries that the store may not evict, because no part of them can be made again alone.

A text file or a stream has no pieces that can be read alone, so its source copies it here once and
then reads the segments as its pieces. Row counts and orders rest on how it was cut. So content that
has to be made again must come out with the same index, or reading it raises.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import pyarrow as pa

from inputfns.errors import InputError
from inputfns.store import plain_data
from inputfns.store.entries import Entry, EntryKey, Segment, Write, digest_of_parts, filled, whole
from inputfns.store.store import Store
from inputfns.support.spill import scratch_name
from inputfns.support.threads import ForkSafeLock

T = TypeVar("T")
U = TypeVar("U")

_MOST_ATTEMPTS = 4


class Pinned(Generic[T]):
    """Numbered segments that `fill` writes once. Any thread may read them.

    Without a key they come from something that can be read only once, such as a stream, and a
    pickled copy carries them. With a key they come from a file. They then go to `cache_dir` if
    there is one, and are made again as a whole if they are lost there, or in a pickled copy.

    Attributes:
        contents: What `fill` returned.
    """

    def __init__(
        self,
        store: Store,
        what: str,
        fill: Callable[[Write], T],
        key: EntryKey | None = None,
        fill_again: Callable[[Write], T] | None = None,
    ) -> None:
        """`what` names the content in messages. `fill_again`, by default `fill`, must pickle."""
        self._store, self._what, self._key, self._lock = store, what, key, ForkSafeLock()
        entry = self._made(fill)
        self._fill = None if key is None else fill_again or fill
        self._segments: Sequence[Segment] | None = entry.segments
        self.contents: T = entry.contents
        self._digest = "" if key is None else _digest_of(entry)

    def _made(self, fill: Callable[[Write], T]) -> Entry:
        """Return the entry, in `cache_dir` if possible and else in memory or scratch space."""
        entry = self._key and self._store.lasting(self._key, fill)
        return entry or filled(fill, functools.partial(self._store.put_pinned, what=self._what))

    def read(self, number: int, at: int, target: memoryview) -> None:
        """Fill the target with a segment's bytes from `at` on."""
        self._with_segment(number, lambda segment: segment.read(at, target))

    def whole(self, number: int) -> pa.Buffer:
        return self._with_segment(number, whole)

    def batch(self, number: int, columns: Sequence[str] | None = None) -> pa.RecordBatch:
        """Return a segment that `write_batch` wrote, or those of `columns` that it has."""
        batch = batch_in(self.whole(number))
        if columns is None:
            return batch
        present = set(batch.schema.names)
        return batch.select([column for column in columns if column in present])

    def _with_segment(self, number: int, read: Callable[[Segment], U]) -> U:
        """Return `read(segment)`. If the segment is lost, make the entry again if possible.

        It tries several times, because the entry that stands in for a lost one may be another
        process's, and damaged too.
        """
        segments, attempts = self._segments or self._made_again(None), _MOST_ATTEMPTS
        while True:
            try:
                return read(segments[number])
            except OSError as error:
                attempts -= 1
                if self._fill is None or not attempts:
                    is_cached = self._key is not None and self._store.outlives(self._key)
                    place = self._store.cache_dir if is_cached else scratch_name()
                    raise InputError(
                        f"cannot read {self._what} back from {place}: {error}.",
                        f"Point {'cache_dir' if is_cached else 'TMPDIR'} at another disk, and "
                        "make the input_fn again.",
                    ) from error
            segments = self._made_again(segments)

    def _made_again(self, lost: Sequence[Segment] | None) -> Sequence[Segment]:
        """Return segments in place of the `lost` ones, which are None in a pickled copy."""
        assert self._key is not None and self._fill is not None
        with self._lock:
            # Another thread may have come first.
            if self._segments is None or self._segments is lost:
                self._store.forget(self._key)
                entry = self._made(self._fill)
                if _digest_of(entry) != self._digest:
                    raise InputError(
                        f"{self._what} came out otherwise than before: the file has changed since "
                        "it was listed.",
                        "Make the input_fn again once the file is complete.",
                    )
                self._segments = entry.segments
            return self._segments

    def __getstate__(self) -> dict[str, Any]:
        if self._key is not None:
            return {**vars(self), "_segments": None}
        assert self._segments is not None
        return {**vars(self), "_segments": [whole(each).to_pybytes() for each in self._segments]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._key is None:
            put = functools.partial(self._store.put_pinned, what=self._what)
            self._segments = [put([memoryview(each)]) for each in state["_segments"]]


def _digest_of(entry: Entry) -> str:
    """Return a digest of an entry's index and its number of segments. Its bytes are not read."""
    return digest_of_parts(plain_data.dumps(entry.contents), len(entry.segments))


def write_batch(write: Write, batch: pa.RecordBatch) -> int:
    """Write a record batch as one segment, and return that one's number."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return write([memoryview(sink.getvalue()).cast("B")])


def batch_in(data: pa.Buffer) -> pa.RecordBatch:
    """Undo `write_batch`."""
    return pa.ipc.open_stream(data).read_next_batch()
