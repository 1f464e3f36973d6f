"""A generator function that yields one example, a dict, at a time."""

from __future__ import annotations

import copy
import operator
import os
import threading
import time
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError, MissingKeyError, listed
from inputfns.sources.arrays import named_keys, to_arrow
from inputfns.sources.base import RowLocation
from inputfns.support.threads import DedicatedThread

Example = tuple[object, ...]
"""The values of a yielded dict, in the order of `GeneratorSource.keys`."""

_SAMPLE_EXAMPLES = 16
_MOST_SECONDS = 0.1  # a slow generator's examples are passed on without waiting for a full chunk
_IMMUTABLE = (str, bytes, int, float, np.generic)


class ChunkLimit(NamedTuple):
    """A chunk of examples ends at so many rows, or so many bytes of the `measured` values."""

    rows: int
    bytes: int = 1
    measured: Sequence[int] = ()
    """Indices into an example."""


class _GeneratorRun:
    """One call of the generator function. All of it, its `finally` too, runs on one thread."""

    def __init__(self, function: Callable[[], object], keys: Sequence[Hashable] | None) -> None:
        self.keys = keys
        self.count = 0
        self._mutable: list[int] = []
        self._thread = DedicatedThread()
        self.close = self._thread.close
        self._examples = self._thread.submit(lambda: self._start(function)).result()

    def _start(self, function: Callable[[], object]) -> Iterator[Any]:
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
        """Return the next examples: at least one, unless the generator has ended."""
        return self._thread.submit(lambda: self._take(limit, seconds)).result()

    def _take(self, limit: ChunkLimit, seconds: float) -> list[Example]:
        taken: list[Example] = []
        most, bytes_left, measured = limit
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
                    copies[index] = value.copy() if type(value) is np.ndarray else _copy(value)
                values = tuple(copies)
            taken.append(values)
            for index in measured:
                value = values[index]
                bytes_left -= len(value) if type(value) is str else _size(value)
            if len(taken) == most or bytes_left <= 0 or time.monotonic() > deadline:
                break
        self.count += len(taken)
        return taken

    def _learn_keys(self, example: object) -> None:
        if not isinstance(example, Mapping) or not example:
            raise self._bad_example(example, 0)
        self.keys = keys = self.keys or list(named_keys(example).values())
        getter = operator.itemgetter(*keys)
        self._values_of = getter if len(keys) > 1 else lambda each: (getter(each),)
        self._mutable = [
            index for index, key in enumerate(keys) if not isinstance(example.get(key), _IMMUTABLE)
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


def _size(value: object) -> int:
    """Return about how many bytes of text and numbers a value holds."""
    if isinstance(value, (str, bytes)):
        return len(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.nbytes
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim):
        is_flat = not len(value) or isinstance(value[0], (int, float, np.number))
        return 8 * len(value) if is_flat else sum(map(_size, value))
    return 8


def _copy(value: Any) -> object:
    if np.ma.is_masked(value):
        return np.array(value.tolist(), object) if value.ndim else None
    if hasattr(value, "__array__"):
        return np.array(value)
    if type(value) is list and (not value or isinstance(value[0], _IMMUTABLE)):
        return value.copy()
    return copy.deepcopy(value)


class GeneratorSource:
    """The first examples give the schema. The first epoch goes on from them, so none is lost."""

    name = "the generator"

    def __init__(self, function: Callable[[], object]) -> None:
        if not callable(function):
            raise ArgumentTypeError(
                f"x must be generator function, not {type(function).__name__}.",
                "Pass the function itself, without calling it, so that each epoch can start it "
                "again.",
            )
        self._function = function
        run = _GeneratorRun(function, None)
        try:
            self.sample = run.take(ChunkLimit(_SAMPLE_EXAMPLES), float("inf"))
            if not run.keys:
                raise InputError(
                    "the generator yields nothing.", "It must yield at least one dict."
                )
        except BaseException:
            run.close()
            raise
        self.keys = {str(key): key for key in run.keys}  # in the order of an example's values
        self._first_run = {os.getpid(): run}  # by process: a fork has no copy of the run's thread

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_first_run": {}}

    def epoch(
        self, limit: ChunkLimit, stop: threading.Event
    ) -> Generator[list[Example], None, None]:
        """Yield all examples, in chunks."""
        run, taken = self._first_run.pop(os.getpid(), None), self.sample
        if run is None:
            run, taken = _GeneratorRun(self._function, list(self.keys.values())), []
        try:
            while not stop.is_set() and (taken := taken or run.take(limit, _MOST_SECONDS)):
                yield taken
                taken = []
        finally:
            run.close()
        if not run.count and not stop.is_set():
            raise InputError(
                "the generator yields nothing on being started again: it is spent.",
                "x must make a new generator at each call, not return one that already exists.",
            )

    def to_batch(
        self, examples: list[Example], columns: Sequence[str], location: RowLocation, varying: bool
    ) -> pa.RecordBatch:
        """Arrays and lists keep the first example's shape, unless they are `varying`."""
        cells = dict(zip(self.keys, zip(*examples, strict=True), strict=True))
        firsts = dict(zip(self.keys, zip(*self.sample, strict=True), strict=True))
        arrays = []
        for column in columns:
            first = next((cell for cell in firsts[column] if cell is not None), None)
            if isinstance(first, (np.ndarray, list, tuple)):
                shape = None if varying else _shape(first)
                arrays.append(_from_arrays(column, cells[column], shape, location))
            else:
                arrays.append(to_arrow(column, cells[column], False))
        return pa.RecordBatch.from_arrays(arrays, list(columns))


def _shape(cell: object) -> tuple[int, ...]:
    return cell.shape if isinstance(cell, np.ndarray) else np.array(cell, object).shape


def _from_arrays(
    name: str, cells: Sequence[object], shape: tuple[int, ...] | None, location: RowLocation
) -> pa.Array:
    """Convert cells that must all have this shape, or with None may have any."""
    if shape is None:
        return to_arrow(name, [_nested(cell) for cell in cells], False, stack=False)
    try:
        stacked = np.array(cells)
    except ValueError:  # the shapes differ
        stacked = np.empty(0, object)
    if stacked.dtype.kind not in "OSU" and stacked.shape[1:] == shape:
        return to_arrow(name, stacked, False)
    for index, cell in enumerate(cells):
        if cell is not None and _shape(cell) != shape:
            raise InputError(
                f"{name!r} has the shape {_shape(cell)} at {location.at(index)}, but the first had "
                f"{shape}.",
                "Pass pad_value=0 to pad each batch, or ragged='ragged'.",
            )
    arrays = [None if cell is None else np.array(cell, object) for cell in cells]
    if all(box is None for box in arrays):
        return to_arrow(name, np.full((len(cells), *shape), None, object), False)
    return to_arrow(name, arrays, False)


def _nested(cell: object) -> object:
    """Any dimension may vary, so an array of several becomes a list of lists of vectors."""
    if isinstance(cell, np.ndarray) and cell.ndim != 1:
        return [_nested(row) for row in cell] if cell.ndim else cell[()]
    return cell
