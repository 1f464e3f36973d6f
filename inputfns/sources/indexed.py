"""The source of `indexed_input_fn`: anything with `len()` and `[i]`.

Examples are read on demand, by index, so a shuffle has only to order the indices. The first few are
read when the source is made, and decide the columns and their types. The feed in
`pipeline/feeds/examples.py` opens a `fetcher` to get examples, and converts them with `chunks`.

With `workers=0` the user's object is called in this process, always on the same thread unless it
allows no weak reference, as a list does not. Otherwise worker processes call it. Either way the
examples arrive in the order in which they were asked for.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Collection, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent import futures
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.sources import schemas
from inputfns.sources.arrays import from_cells, named_keys
from inputfns.sources.base import BaseSource, Chunks, RowLocation, SizeEstimate
from inputfns.sources.examples import (
    MOST_SECONDS,
    SAMPLE_EXAMPLES,
    Example,
    ExampleReader,
    Indexable,
    Place,
    size_of,
)
from inputfns.storage.file import short_digest
from inputfns.support.code_digest import code_digest
from inputfns.support.processes import (
    MOST_DEATHS,
    IdlePools,
    OrderedCalls,
    WorkerDied,
    worker_pool,
)
from inputfns.support.threads import (
    POLL_SECONDS,
    DedicatedThread,
    ForkSafeLock,
    Stopped,
    T,
    mend_after_fork,
)

Fetch = Callable[[Iterable[int], int], Generator[tuple[int, T], None, None]]
"""Takes indices and how many bytes it may read ahead, and yields each index with its example."""

_MOST_SAMPLE_BYTES = _MOST_CHUNK_BYTES = 8 << 20
_WHAT = "the examples"
# The limits of one turn of the reading thread, after which it hands its examples over.
_MOST_AT_A_TIME, _SECONDS_AT_A_TIME, _BYTES_AT_A_TIME = 256, 0.005, 1 << 20


class _ReadingThread:
    """The one thread that calls users' objects in this process.

    They need not be safe for threads, and an SQLite connection serves only the thread that opened
    it. Two objects may share such a thing, so the thread stays until all of them are gone.
    """

    def __init__(self) -> None:
        self.after_fork()
        mend_after_fork(self)

    def after_fork(self) -> None:
        self._lock, self._users = threading.RLock(), set[int]()
        self._thread: DedicatedThread | None = None

    def of(self, examples: object) -> DedicatedThread | None:
        """Return the thread, which now stays for as long as `examples` lives.

        `_users` has the ids of the objects that keep it. A plain container such as a list gets
        None, since any thread may read it. An instance of a class with `__slots__` may allow no
        weak reference. Its end cannot be noticed, so it keeps the thread for good.
        """
        is_watched = hasattr(examples, "__weakref__")
        if not (is_watched or hasattr(examples, "__slots__")):
            return None
        with self._lock:
            if is_watched and id(examples) not in self._users:
                weakref.finalize(examples, self._release, id(examples)).atexit = False
            self._users.add(id(examples))
            self._thread = self._thread or DedicatedThread()
            return self._thread

    def _release(self, user: int) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                self._thread = None


_reading_thread = _ReadingThread()
# Held while an example is read, so that no two are read at once in this process.
_in_this_process = ForkSafeLock()


class IndexedSource(BaseSource):
    """The examples of an indexable object, as one piece.

    A chunk has the types of its own values, which may differ from the schema's, as floats do from
    integers. The pipeline's `decode` casts them.

    Attributes:
        workers: How many processes read the examples. With 0, this process does.
        most_bytes: How far those processes may read ahead.
        keys: For each column, its key in an example's dict, or "x" or "y" for a lone value.
        labels: The column of the label in a pair, a list of them if that is a dict, or None.
        is_bare: Whether the features are a single value, and not a dict.
        sample: The first examples, which decide the types.
        varying: The columns whose arrays may have any shape.
    """

    name = "the examples"

    def __init__(self, examples: Indexable, workers: int, most_bytes: int) -> None:
        _require_indexable(examples)
        self.piece_rows, self.workers, self.most_bytes = [len(examples)], workers, most_bytes
        if not self.piece_rows[0]:
            raise InputError("there are no examples: their len() is 0.", "Check their data.")
        sample, size = [], 0
        reader, stop = ExampleReader(examples), threading.Event()
        with _fetcher(examples, reader.by_place, min(workers, 1), stop) as fetch:
            for _, values in fetch(range(min(len(examples), SAMPLE_EXAMPLES)), most_bytes):
                sample.append(values)
                if (size := size + size_of(values)) > _MOST_SAMPLE_BYTES:
                    break
        self._name_columns(list(sample[0]))
        self._reader = reader = ExampleReader(examples, list(self._places.values()))
        self.sample = list(itertools.starmap(reader.in_order, enumerate(sample)))
        self._set_schema(())

    def _name_columns(self, places: Sequence[Place]) -> None:
        """Name a column for each of an example's values, and set `keys`, `labels` and `is_bare`.

        Features that are not in a dict are named "x", and such a label "y". A label whose name is
        taken gets "_label" appended. So the pair `({"y": 1, "a": 2}, 0)` has the columns "a", "y"
        and "y_label".
        """
        self._places: dict[str, Place] = {}  # where each column's value lies in an example
        self.keys: dict[str, Hashable] = {}
        for is_label, lone in ((False, "x"), (True, "y")):
            keys = [key for among_labels, key in places if among_labels == is_label]
            for name, key in ({lone: None} if keys == [None] else named_keys(keys)).items():
                while name in self._places:
                    name += "_label"
                self._places[name], self.keys[name] = (is_label, key), lone if key is None else key
        labels = [name for name, (is_label, _) in self._places.items() if is_label]
        self.labels = labels[0] if (True, None) in places else labels or None
        self.is_bare = (False, None) in places

    def _set_schema(self, varying: Collection[str]) -> None:
        """Infer each column's type from the sample. One that cannot be converted gets a problem."""
        self.varying, fields = frozenset(varying), []
        problems, location = (
            dict[str, InputError](),
            RowLocation(self.name, range(len(self.sample))),
        )
        for column, cells in self.sample_cells.items():
            try:
                array = from_cells(column, cells, cells, location, column in varying)
                fields.append((column, array.type))
            except InputError as error:
                problems[column] = copy.copy(error)  # without the traceback and its frames
                fields.append((column, pa.null()))
        self.schema, self.problems = pa.schema(fields), problems

    @property
    def sample_cells(self) -> dict[str, Sequence[object]]:
        return dict(zip(self._places, zip(*self.sample, strict=True), strict=True))

    def configured(self, varying: Collection[str], workers: int, most_bytes: int) -> IndexedSource:
        """Return the source with these settings. The `varying` columns may have any shape."""
        if (frozenset(varying), workers, most_bytes) == (
            self.varying,
            self.workers,
            self.most_bytes,
        ):
            return self
        other = copy.copy(self)
        other.workers, other.most_bytes = workers, most_bytes
        other._set_schema(varying)
        return other

    def fetcher(
        self, stop: threading.Event, idle: IdlePools | None = None
    ) -> contextlib.AbstractContextManager[Fetch[Example]]:
        """Return a context that gives a `Fetch` of these examples. See `_fetcher`."""
        return _fetcher(self._reader.examples, self._reader, self.workers, stop, idle, id(self))

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        return self.read_at(range(start, self.piece_rows[0]), columns, chunk_rows)

    def read_at(self, indices: Iterable[int], columns: Sequence[str], chunk_rows: int) -> Chunks:
        """Yield the examples at these indices as chunks, in the given order."""
        most_bytes = min(self.most_bytes // 4, _MOST_CHUNK_BYTES)
        with self.fetcher(threading.Event()) as fetch:
            examples = fetch(indices, self.most_bytes)
            yield from self.chunks(examples, columns, chunk_rows, most_bytes)

    def chunks(
        self,
        examples: Iterator[tuple[int, Example]],
        columns: Sequence[str],
        most_rows: int,
        most_bytes: int,
    ) -> Chunks:
        """Gather pairs of an index and its example into chunks.

        A chunk ends at `most_rows` rows, at `most_bytes` of text and arrays, or after
        `MOST_SECONDS`, so that slow examples do not wait for a full chunk.
        """
        types = self.schema.types
        measured = [
            column_index
            for column_index, kind in enumerate(types)
            if not pa.types.is_primitive(kind)
        ]
        while True:
            taken, size, deadline = [], 0, time.monotonic() + MOST_SECONDS
            for index, example in itertools.islice(examples, most_rows):
                taken.append((index, example))
                for column_index in measured:
                    size += size_of(example[column_index])
                if size >= most_bytes or time.monotonic() > deadline:
                    break
            if not taken:
                return
            yield self._converted(taken, columns)

    def _converted(
        self, taken: Sequence[tuple[int, Example]], columns: Sequence[str]
    ) -> tuple[RowLocation, pa.RecordBatch]:
        indices, examples = zip(*taken, strict=True)
        location = RowLocation(self.name, np.array(indices))
        cells = dict(zip(self._places, zip(*examples, strict=True), strict=True))
        arrays = [self._column(column, cells[column], location) for column in columns]
        return location, pa.RecordBatch.from_arrays(arrays, list(columns))

    def _column(self, name: str, cells: Sequence[object], location: RowLocation) -> pa.Array:
        """Convert one column's cells, and raise unless they are of the same kind as the sample's.

        After a failure each cell is tried alone, so that the error names the example at fault.
        """
        expected, sample = self.schema.field(name).type, self.sample_cells[name]
        try:
            array = from_cells(name, cells, sample, location, name in self.varying)
            if schemas.are_alike(array.type, expected):
                return array
            raise InputError(
                f"{name!r} is {cells[0]!r:.60} at {location.at(0)}, unlike the first examples, "
                f"which give {expected}.",
                "Return values of one kind under each key; None marks a missing value.",
                path=location.path,
            )
        except InputError:
            for index in range(len(cells)) if len(cells) > 1 else ():
                self._column(name, cells[index : index + 1], location[index : index + 1])
            raise

    def estimate_size(self, columns: Sequence[str]) -> SizeEstimate:
        return SizeEstimate(sum(map(size_of, self.sample)) / len(self.sample))

    def code_key(self) -> str:
        """Return a digest of the user's code, as a part of the key for rows that are cached."""
        return code_digest(self._reader.examples)

    def fingerprint(self) -> dict[str, str]:
        """Return a digest of the number of examples and of their keys.

        The values are left out, since an example may be drawn anew each time it is read.
        """
        return {self.name: short_digest(repr([self.piece_rows, list(self._places)]))}


def _size_of_example(example: Any) -> int:
    return sum(map(size_of, example.values() if isinstance(example, dict) else example))


def _require_indexable(examples: object) -> None:
    kind = type(examples).__name__
    if isinstance(examples, pd.DataFrame):
        raise ArgumentTypeError("a DataFrame's [i] is a column.", "Use pandas_input_fn.")
    if isinstance(examples, (str, bytes)) or not all(
        hasattr(type(examples), name) for name in ("__len__", "__getitem__")
    ):
        raise ArgumentTypeError(
            f"examples must have len() and [i], as a list has, and cannot be {kind}.",
            "Pass an instance of a class with __len__ and __getitem__. For what can only be "
            "iterated, use generator_input_fn.",
        )


@contextlib.contextmanager
def _fetcher(
    examples: Indexable,
    read: Callable[[int], T],
    workers: int,
    stop: threading.Event,
    idle: IdlePools | None = None,
    key: Hashable = None,
) -> Iterator[Fetch[T]]:
    """Give a `Fetch` that calls `read` in this process or, with `workers`, in so many others.

    `read(index)` returns the values of one of `examples`. Once `stop` is set, fetching raises
    Stopped. `idle` and `key` go to `worker_pool`, so that a later pass can use the same processes.
    """

    def read_some(indices: Iterator[int]) -> tuple[list[tuple[int, T]], Exception | None]:
        """Read the next few examples. Return them, and the error that cut them short, if any.

        Quick examples go several at a time, since a change of threads takes longer than reading
        one. The error is returned so that the examples before it are still delivered.
        """
        found, size, deadline = [], 0, time.monotonic() + _SECONDS_AT_A_TIME
        try:
            for index in itertools.islice(indices, _MOST_AT_A_TIME):
                with _in_this_process:
                    found.append((index, read(index)))
                size += _size_of_example(found[-1][1])
                if size > _BYTES_AT_A_TIME or time.monotonic() > deadline:
                    break
        except Exception as error:
            return found, error
        return found, None

    def here(indices: Iterable[int], _: int) -> Generator[tuple[int, T], None, None]:
        """Fetch on the reading thread, or on the caller's if `_reading_thread` gives none.

        It reads a few examples at a time, and the next few only once those have been taken. So it
        ignores the second argument, the limit on reading ahead.
        """
        call, thread = functools.partial(read_some, iter(indices)), _reading_thread.of(examples)
        while not stop.is_set():
            coming = thread and thread.submit(call)
            while coming and not futures.wait([coming], POLL_SECONDS).done:
                if stop.is_set():
                    raise Stopped
            found, error = coming.result() if coming else call()
            yield from found
            if error is not None:
                raise error
            if not found:
                return
        raise Stopped

    def in_workers(indices: Iterable[int], most_bytes: int) -> Generator[tuple[int, T], None, None]:
        """Fetch in the worker processes, which read ahead by up to `most_bytes`."""
        sent, coming = itertools.tee(indices)
        with contextlib.closing(OrderedCalls(pool, most_bytes, stop)) as calls:
            calls.extend(sent)
            for index in coming:
                try:
                    example = calls.take()
                except WorkerDied as death:
                    raise InputError(
                        f"a worker process died {MOST_DEATHS} times on example {index} "
                        f"({death.problem}).",
                        f"Mend that example or leave it out: examples[{index}] crashes, or runs "
                        "out of memory.",
                    ) from None
                yield index, example

    if not workers:
        yield here
        return
    with worker_pool(read, workers, _WHAT, idle, key) as pool:
        yield in_workers
