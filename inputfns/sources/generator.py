"""The source of `generator_input_fn`: a function that yields one example, a dict, at a time.

Its examples can be neither counted nor read out of order, so it has no pieces and is not a
`BaseSource`. The feed in `pipeline/feeds/stream.py` reads it an epoch at a time, and each epoch
calls the function anew. A generator lives on a dedicated thread from start to end, since what it
holds, such as an SQLite connection, may serve only the thread that made it.
"""

from __future__ import annotations

import operator
import os
import threading
import time
from collections.abc import (
    Callable,
    Collection,
    Generator,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError, MissingKeyError, listed
from inputfns.sources.arrays import from_cells, named_keys
from inputfns.sources.base import RowLocation
from inputfns.sources.examples import (
    IMMUTABLE,
    MOST_SECONDS,
    SAMPLE_EXAMPLES,
    Example,
    copy_of,
    size_of,
)
from inputfns.support.threads import DedicatedThread


class ChunkLimit(NamedTuple):
    """A chunk of examples ends at so many rows, or so many bytes of the `measured` values."""

    rows: int
    bytes: int = 1
    measured: Sequence[int] = ()
    """The indices, in an example, of the values whose size counts."""


class _GeneratorRun:
    """One call of the generator function. All of it, its `finally` too, runs on one thread.

    Attributes:
        keys: The keys of every example, in the order in which their values are returned. If none
            are given, the first example decides.
        count: How many examples have been taken.
    """

    def __init__(self, function: Callable[[], object], keys: Sequence[Hashable] | None) -> None:
        self.keys = keys
        self.count = 0
        self._mutable: list[int] = []  # the indices of the values that need a copy
        self._thread = DedicatedThread()
        self.close = self._thread.close
        self._examples = self._thread.submit(lambda: self._start(function)).result()

    def _start(self, function: Callable[[], object]) -> Iterator[Any]:
        """Call the function, and have its generator closed on this thread when the thread ends."""
        made = function()
        if not isinstance(made, Iterable) or isinstance(made, (Mapping, np.ndarray, str)):
            raise ArgumentTypeError(
                f"x() must be generator, but is {type(made).__name__}.",
                "Yield one dict an example; for a function that returns whole batches, use "
                "reader_input_fn.",
            )
        examples = iter(made)
        if hasattr(examples, "close"):
            self._thread.cleanup.callback(examples.close)
        return examples

    def take(self, limit: ChunkLimit, seconds: float) -> list[Example]:
        """Run `_take` on the generator's thread. An empty list means that the generator is over."""
        return self._thread.submit(lambda: self._take(limit, seconds)).result()

    def _take(self, limit: ChunkLimit, seconds: float) -> list[Example]:
        """Return copies of the next examples' values, until `limit` is reached or `seconds` are up.

        This loop runs once for every example, so it copies only the values that were mutable in the
        first example, and measures only those in `limit.measured`. `_values_of`, which
        `_learn_keys` sets, gives an example's values as a tuple.
        """
        taken: list[Example] = []
        most_rows, bytes_left, measured = limit
        deadline = time.monotonic() + seconds
        for example in self._examples:
            if not self.count and not taken:
                self._learn_keys(example)
            try:
                values = self._values_of(example)
                has_same_keys = len(example) == len(values)
            except (LookupError, TypeError):
                has_same_keys = False
            if not has_same_keys:
                raise self._bad_example(example, self.count + len(taken))
            if self._mutable:  # the generator may refill an array or a list
                copies = list(values)
                for index in self._mutable:
                    value = copies[index]
                    copies[index] = value.copy() if type(value) is np.ndarray else copy_of(value)
                values = tuple(copies)
            taken.append(values)
            for index in measured:
                value = values[index]
                bytes_left -= len(value) if type(value) is str else size_of(value)
            if len(taken) == most_rows or bytes_left <= 0 or time.monotonic() > deadline:
                break
        self.count += len(taken)
        return taken

    def _learn_keys(self, example: object) -> None:
        """Work out from the first example how to get the values, and which of them need a copy."""
        if not isinstance(example, Mapping) or not example:
            raise self._bad_example(example, 0)
        self.keys = keys = self.keys or list(named_keys(example).values())
        getter = operator.itemgetter(*keys)
        # With a single key, `itemgetter` returns the value itself and not a tuple.
        self._values_of = getter if len(keys) > 1 else lambda each: (getter(each),)
        self._mutable = [
            index for index, key in enumerate(keys) if not isinstance(example.get(key), IMMUTABLE)
        ]

    def _bad_example(self, example: object, number: int) -> InputError:
        if not isinstance(example, Mapping) or not self.keys:
            return ArgumentTypeError(
                f"x() must yield dict, but example {number:,} is {example!r:.60}.",
                "Yield {name: value} for each example.",
            )
        return MissingKeyError(
            f"example {number:,} has the keys {listed(example)}, but the first had "
            f"{listed(self.keys)}.",
            "Yield the same keys each time; None marks a missing value.",
        )


class GeneratorSource:
    """The examples of a generator function, an epoch at a time.

    The first examples are read at once, as `sample`, to give the schema. That generator stays open,
    and the first epoch goes on from it, so no example is lost or made twice.
    """

    name = "the generator"

    def __init__(self, function: Callable[[], object]) -> None:
        if not callable(function):
            raise ArgumentTypeError(
                f"x must be generator function, not {type(function).__name__}.",
                "Pass the function itself, without calling it, so that each epoch can start it "
                "again.",
            )
        self.function = function
        call = _GeneratorRun(function, None)
        try:
            self.sample = call.take(ChunkLimit(SAMPLE_EXAMPLES), float("inf"))
            if not call.keys:
                raise InputError(
                    "the generator yields nothing.", "It must yield at least one dict."
                )
        except BaseException:
            call.close()
            raise
        self.keys = {str(key): key for key in call.keys}  # in the order of an example's values
        # The call that gave the sample, until the first epoch takes it. It is kept by process id,
        # since a forked child has no copy of the generator's thread.
        self._first_run = {os.getpid(): call}

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_first_run": {}}

    def epoch(
        self, limit: ChunkLimit, stop: threading.Event
    ) -> Generator[list[Example], None, None]:
        """Yield all the examples of one call of the function, in lists that end at `limit`.

        A list also ends after `MOST_SECONDS`. The first epoch begins with the sample as one list,
        whatever the limit. Once `stop` is set, no further list is yielded.
        """
        call, taken = self._first_run.pop(os.getpid(), None), self.sample
        if call is None:
            call, taken = _GeneratorRun(self.function, list(self.keys.values())), []
        try:
            while not stop.is_set() and (taken := taken or call.take(limit, MOST_SECONDS)):
                yield taken
                taken = []
        finally:
            call.close()
        if not call.count and not stop.is_set():
            raise InputError(
                "the generator yields nothing on being started again: it is spent.",
                "x must make a new generator at each call, not return one that already exists.",
            )

    def cells(self, examples: list[Example]) -> dict[str, Sequence[object]]:
        """Return the examples' values by column."""
        return dict(zip(self.keys, zip(*examples, strict=True), strict=True))

    def to_batch(
        self,
        examples: list[Example],
        columns: Sequence[str],
        location: RowLocation,
        varying: Collection[str],
    ) -> pa.RecordBatch:
        """Convert these columns. Arrays must have the sample's shape, unless they are `varying`."""
        cells, sample = self.cells(examples), self.cells(self.sample)
        arrays = [from_cells(c, cells[c], sample[c], location, c in varying) for c in columns]
        return pa.RecordBatch.from_arrays(arrays, list(columns))
