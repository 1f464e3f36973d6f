"""A Python function that returns one whole batch a call."""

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
        self._ended = threading.Event()
        self._lock = threading.RLock()
        self._thread: DedicatedThread | None = None
        self._passes = 0

    def __getstate__(self) -> dict[str, Nest]:
        with self._lock:
            read = [future.result() for future in self._calls if future.exception() is None]
        return {"function": self._function, "read": [batch for batch in read if batch is not END]}

    def __setstate__(self, state: dict[str, Nest]) -> None:
        Reader.__init__(self, state["function"])
        for batch in state["read"]:
            self._calls.append(Future())
            self._calls[-1].set_result(batch)

    def peek(self, index: int = 0) -> Nest:
        """Return a copy of the batch so far ahead, or END, and leave all to be delivered."""
        with self._lock:
            while (batch := self._next(index)) is NOT_READY:
                pass
            batch = batch if batch is END else self._calls[index].result()
            return batch if batch is END else copy.deepcopy(batch)

    def batches(self, ahead: int) -> Generator[Nest, None, None]:
        """Yield batches up to the reader's StopIteration, reading so many `ahead`.

        While the reader takes long, NOT_READY is yielded again and again.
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
            self._calls[-1].exception()  # The calls behind it do nothing; the next pass asks anew.
            self._calls.clear()
            self._ended.clear()
        return first.result()

    def _leave(self) -> None:
        with self._lock:
            self._passes -= 1
            if not self._passes and self._thread is not None:
                while self._calls and self._calls[-1].cancel():
                    self._calls.pop()
                self._thread.close()
                self._thread = None


def _is_pending(future: Future[Nest]) -> bool:
    try:
        future.exception(POLL_SECONDS)
    except NotDone:
        return True
    return False


def _call(function: Callable[[], Nest], ended: threading.Event) -> Nest:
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
    """Copy a batch into dicts and tuples of arrays. The reader may refill its own."""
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
    return isinstance(value, Mapping) or getattr(value, "ndim", 0) > 0


def _as_array(value: Nest, name: str) -> np.ndarray:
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
