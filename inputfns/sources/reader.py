"""The source of `reader_input_fn`: a Python function that returns one whole batch a call.

The function cannot be rewound, so a batch that it has returned must not be lost. Every call is a
future in one queue, and stays there until a pass takes its batch. A batch that was only peeked at,
or was read ahead by a pass that then stopped, goes to the next pass or into a pickled copy.

The calls are made in order on a dedicated thread, and never overlap. StopIteration or an error ends
the current pass, and the next pass calls the function again.
"""

from __future__ import annotations

import collections
import copy
import functools
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future, TimeoutError as NotDone

import numpy as np
import pandas as pd

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.sources.arrays import is_numeric
from inputfns.support.nests import KeyPath, Nest
from inputfns.support.threads import NOT_READY, POLL_SECONDS, DedicatedThread

END = object()
"""Stands in for a batch once the function has raised StopIteration."""


class Reader:
    """Calls the function on one thread. A batch that was read is kept until a pass takes it."""

    def __init__(self, function: Callable[[], Nest]) -> None:
        if not callable(function):
            remedy = (
                "For an iterator of batches, pass lambda: next(iterator)."
                if isinstance(function, Iterator)
                else "This looks like the reader's result, a single batch that would be fed for "
                "ever. Pass the reader itself: reader_input_fn(read), not reader_input_fn(read())."
            )
            raise ArgumentTypeError(
                f"reader must be a function, not {type(function).__name__}.", remedy
            )
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self._function = function
        self._calls: collections.deque[Future[Nest]] = collections.deque()
        self._ended = threading.Event()  # Once the function has raised, queued calls skip it.
        self._lock = threading.RLock()
        self._thread: DedicatedThread | None = None
        self._passes = 0  # how many are open

    def __getstate__(self) -> dict[str, Nest]:
        """Keep the batches that no pass has taken. This waits for the calls that are queued."""
        with self._lock:
            read = [future.result() for future in self._calls if future.exception() is None]
        return {"function": self._function, "read": [batch for batch in read if batch is not END]}

    def __setstate__(self, state: dict[str, Nest]) -> None:
        Reader.__init__(self, state["function"])
        for batch in state["read"]:
            self._calls.append(Future())
            self._calls[-1].set_result(batch)

    def peek(self, index: int = 0) -> Nest:
        """Return a copy of a coming batch without consuming it, or END if the data ends first.

        `index` 0 is the next batch. This waits until the batch has been read.
        """
        with self._lock:
            while (batch := self._next(index)) is NOT_READY:
                pass
            batch = batch if batch is END else self._calls[index].result()
            return batch if batch is END else copy.deepcopy(batch)

    def batches(self, ahead: int) -> Generator[Nest, None, None]:
        """Yield batches until the function raises StopIteration, with `ahead` more calls queued.

        While a call takes long, NOT_READY is yielded again and again, so that the caller can stop.
        """
        with self._lock:
            self._passes += 1
        try:
            while True:
                with self._lock:
                    batch = self._next(ahead)
                    if batch is END:
                        return
                    if batch is not NOT_READY:
                        self._calls.popleft()
                yield batch
        finally:
            self._leave()

    def _next(self, ahead: int) -> Nest:
        """Return the oldest batch without removing it, and keep `ahead` calls queued behind it.

        It returns NOT_READY if that batch does not come within a short wait. If the oldest call
        gave END or an error, that is returned or raised, and the queue is emptied. The caller holds
        the lock.
        """
        if self._thread is None:
            if self._calls and _is_pending(self._calls[-1]):  # An earlier pass left it running.
                return NOT_READY
            self._thread = DedicatedThread()
        while len(self._calls) <= ahead:
            call = functools.partial(_call, self._function, self._ended)
            self._calls.append(self._thread.submit(call))
        first = self._calls[0]
        if _is_pending(first):
            return NOT_READY
        if first.exception() is not None or first.result() is END:
            # Wait out the calls behind it, which do nothing, so that the next pass can ask anew.
            self._calls[-1].exception()
            self._calls.clear()
            self._ended.clear()
        return first.result()

    def _leave(self) -> None:
        """End a pass. The last one cancels the calls that have not begun, and closes the thread."""
        with self._lock:
            self._passes -= 1
            if not self._passes and self._thread is not None:
                while self._calls and self._calls[-1].cancel():
                    self._calls.pop()
                self._thread.close()
                self._thread = None


def _is_pending(future: Future[Nest]) -> bool:
    """Wait briefly for the call, and tell whether it is still unfinished."""
    try:
        future.exception(POLL_SECONDS)
    except NotDone:
        return True
    return False


def _call(function: Callable[[], Nest], ended: threading.Event) -> Nest:
    """Return the function's next batch, or END. While `ended` is set, it is not called."""
    if ended.is_set():
        return END
    try:
        return as_arrays(function())
    except BaseException as error:
        ended.set()
        if isinstance(error, StopIteration):
            return END
        raise


def as_arrays(batch: Nest, path: KeyPath = ()) -> Nest:
    """Return a copy of a batch, as dicts and tuples of arrays.

    It must be a copy, since the function may refill its own arrays. `path` is the keys that lead to
    this part of the batch, for messages. A list is one array, unless it is the whole batch and
    holds only dicts and arrays. So `[features, labels]` is taken for a tuple, and `[1, 2]` for an
    array.
    """
    if is_numeric(batch):
        return np.array(batch, batch.dtype.newbyteorder("="), order="C")
    if isinstance(batch, (Mapping, pd.DataFrame)):
        return {key: as_arrays(value, (*path, key)) for key, value in batch.items()}
    is_pair = isinstance(batch, list) and not path and batch
    if isinstance(batch, tuple) or (is_pair and all(_is_part(part) for part in batch)):
        parts = [as_arrays(value, (*path, index)) for index, value in enumerate(batch)]
        return batch._make(parts) if hasattr(batch, "_make") else tuple(parts)
    return _as_array(batch, field_name(path))


def _is_part(value: Nest) -> bool:
    """Tell whether an item of a list is a dict or an array, and so could be features or labels."""
    return isinstance(value, Mapping) or getattr(value, "ndim", 0) > 0


def _as_array(value: Nest, name: str) -> np.ndarray:
    """Return one value of a batch as a new array of numbers, or of str and bytes objects.

    Times become int64 microseconds. Missing values, uneven rows and other objects are errors.
    """
    if isinstance(value, Iterator):
        raise ArgumentTypeError(
            f"{name} is a {type(value).__name__}. A reader returns one batch a call.",
            "Pass lambda: next(batches), or use generator_input_fn for single examples.",
        )
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise InputError(f"{name} has rows of different lengths.", "Pad them to one.") from error
    if array.dtype.kind in "SU":  # NumPy would drop trailing zero bytes, and spell out numbers
        array = np.array(value, object)
    if np.ma.is_masked(array) or (array.dtype.kind in "OMm" and pd.isna(array).any()):
        remedy = " End the data by raising StopIteration." if value is None else ""
        raise InputError(f"{name} holds None or a missing value.", f"Fill or drop it.{remedy}")
    if array.dtype.kind in "Mm":
        return array.astype(f"{array.dtype.kind}8[us]").astype(np.int64)
    if is_numeric(array := np.asarray(array)):
        return as_arrays(array)
    array = array.astype(object)
    if not all(isinstance(cell, (str, bytes)) for cell in array.flat):
        kinds = sorted({type(cell).__name__ for cell in array.flat})
        raise InputError(f"{name} holds {', '.join(kinds)} objects.", "Return numbers or text.")
    return array


def field_name(path: KeyPath) -> str:
    return "the reader's batch" + "".join(f"[{key!r}]" for key in path)
