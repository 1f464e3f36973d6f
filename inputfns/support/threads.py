"""All of the library's threads. None holds up the process's exit."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import queue
import threading
import time
import weakref
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")

JOIN_TIMEOUT = 1.0
"""Seconds to wait for a thread that may be stuck in a read or in the user's code."""

POLL_SECONDS = 0.05
"""Seconds that a call from TensorFlow waits for data, before it returns to be made again."""

NOT_READY: Any = object()
"""Stands in for data that did not come within POLL_SECONDS."""


class Stopped(BaseException):
    """Unwinds background work whose consumer has gone."""


def start_thread(name: str, target: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name=f"inputfns-{name}", daemon=True)
    thread.start()
    return thread


def thread_map(function: Callable[[T], U], items: Sequence[T], threads: int) -> list[U]:
    """Return `function(item)` for each item, in order. The caller's is one of the threads."""
    if min(threads, len(items)) <= 1:
        return [function(item) for item in items]
    tasks = [functools.partial(function, item) for item in items]
    group = TaskGroup(tasks, min(threads, len(items)) - 1)
    group.take_part()
    return group.results()


def one_ahead(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """Yield the items, none of which is None, making each while the one before it is in use."""
    tasks = [functools.partial(next, items, None)]
    coming = TaskGroup(tasks, 1)
    try:
        while (item := coming.results()[0]) is not None:
            coming = TaskGroup(tasks, 1)
            yield item
    finally:
        coming.join()
        items.close()


class TaskGroup(Generic[T]):
    """Tasks that run on threads of their own, which end with the last task."""

    def __init__(self, tasks: Sequence[Callable[[], T]], threads: int) -> None:
        self._waiting = collections.deque(enumerate(tasks))
        self._results: dict[int, T] = {}
        self._errors: dict[int, BaseException] = {}
        self._threads: list[tuple[threading.Thread, threading.Event]] = []
        with self._cancelled_by_interrupt():
            for _ in range(min(threads, len(tasks))):
                done = threading.Event()
                self._threads.append((start_thread("task", self._work, done), done))

    def take_part(self) -> None:
        """Run tasks on the calling thread too, until none is waiting."""
        with self._cancelled_by_interrupt():
            self._run_tasks(Exception)

    def _work(self, done: threading.Event) -> None:
        self._run_tasks(BaseException)
        done.set()

    def _run_tasks(self, kept: type[BaseException]) -> None:
        while not self._errors:
            try:
                index, task = self._waiting.popleft()
            except IndexError:
                break
            try:
                self._results[index] = task()
            except kept as error:
                self._errors[index] = error

    @contextlib.contextmanager
    def _cancelled_by_interrupt(self) -> Generator[None, None, None]:
        """Start no more tasks, and give those that are running a moment to end."""
        try:
            yield
        except BaseException:
            self._waiting.clear()
            deadline = time.monotonic() + JOIN_TIMEOUT
            for thread, _ in self._threads:
                thread.join(max(deadline - time.monotonic(), 0))
            raise

    def join(self) -> None:
        with self._cancelled_by_interrupt():
            for thread, done in self._threads:
                done.wait()  # An interrupted Thread.join would mark the running thread as ended.
                thread.join()

    def results(self) -> list[T]:
        """Wait for the results. Tasks start in order, so the error raised is always the same."""
        self.join()
        if self._errors:
            raise self._errors[min(self._errors)]
        return [self._results[index] for index in range(len(self._results))]


class Prefetcher(Generic[T]):
    """Runs a generator up to `depth` items ahead on a thread; with depth 0, on the caller's.

    The generator is only ever entered by one thread at a time, and is closed exactly once. An
    error takes its place in line, and is then raised by every later call.
    """

    def __init__(self, items: Generator[T, None, None], depth: int, stop: threading.Event) -> None:
        self._items, self._depth, self._stop = items, depth, stop
        self._ready: collections.deque[T] = collections.deque()
        self._ended = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._entered = threading.Lock()
        self._thread = start_thread("prefetch", self._work) if depth else None

    def _advance(self) -> None:
        try:
            self._ready.append(next(self._items))
        except (StopIteration, Stopped):
            self._ended = True
        except BaseException as error:
            self._error, self._ended = error, True

    def _work(self) -> None:
        while not self._ended and not self._stop.is_set():
            self._advance()
            with self._changed:
                self._changed.notify_all()
                self._changed.wait_for(
                    lambda: len(self._ready) < self._depth or self._ended or self._stop.is_set()
                )
        self._items.close()

    def get(self) -> T | None:
        """Return the next item, NOT_READY if it takes long, or None at the end and once closed.

        With depth 0, it is for the generator to yield NOT_READY.
        """
        if not self._depth:
            with self._entered:
                if not self._ended and not self._stop.is_set():
                    self._advance()
                with contextlib.suppress(IndexError):
                    return self._ready.popleft()
        with self._changed:
            if not self._changed.wait_for(
                lambda: self._ready or self._ended or self._stop.is_set(), POLL_SECONDS
            ):
                return NOT_READY
            self._changed.notify_all()
            if self._ready:
                return self._ready.popleft()
        if self._error is not None:
            raise self._error
        return None

    def close(self) -> None:
        self._stop.set()
        with self._changed:
            self._ready.clear()
            self._changed.notify_all()
        if self._thread is not None:
            if self._thread is not threading.current_thread():
                self._thread.join(JOIN_TIMEOUT)
        elif self._entered.acquire(timeout=JOIN_TIMEOUT):
            try:
                self._items.close()
            finally:
                self._entered.release()


class Heartbeat:
    """Calls a function periodically in the background, until it fails or is stopped."""

    def __init__(self, function: Callable[[], object], seconds: float) -> None:
        self._function, self._seconds = function, seconds
        self._thread: threading.Thread | None = None
        self.stopping = threading.Event()
        self.error: Exception | None = None

    def start(self) -> None:
        self._thread = start_thread("heartbeat", self._run)

    def _run(self) -> None:
        try:
            while not self.stopping.wait(self._seconds):
                self._function()
        except Exception as error:
            self.error = error

    def stop(self) -> None:
        self.stopping.set()
        if self._thread is not None:
            self._thread.join()


class DedicatedThread:
    """Runs calls in order, on one thread. It ends on `close`, or when this object is dropped.

    TensorFlow calls Python from whichever of its threads is free, and some things in a user's
    reader, such as an SQLite connection, may be used only on the thread that made them.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.cleanup = contextlib.ExitStack()
        """Unwound on the thread as it ends."""
        thread = start_thread("user", _serve, self._calls, self.cleanup)
        self.close = functools.partial(_end, self._calls, thread)
        weakref.finalize(self, self.close).atexit = False
        _open.add(self)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((call, future))
        return future


_open: weakref.WeakSet[DedicatedThread] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """This runs after the passes have ended, as their module is imported later."""
    for each in list(_open):
        each.close()


def _serve(calls: queue.SimpleQueue[Any], cleanup: contextlib.ExitStack) -> None:
    with cleanup:
        while _run(calls.get()):
            pass


def _run(job: tuple[Callable[[], Any], Future[Any]] | None) -> bool:
    if job is not None and job[1].set_running_or_notify_cancel():
        try:
            job[1].set_result(job[0]())
        except BaseException as error:
            job[1].set_exception(error)
    return job is not None


def _end(calls: queue.SimpleQueue[Any], thread: threading.Thread) -> None:
    calls.put(None)
    if thread is not threading.current_thread():
        thread.join(JOIN_TIMEOUT)
