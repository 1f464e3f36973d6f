"""Background work that can be stopped at any moment and never holds up the process's exit."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Generator, Sequence
from typing import Generic, TypeVar

from inputfns.sources.confined import GLANCE, LATE, PATIENCE

T = TypeVar("T")


class Stopped(BaseException):
    """Unwinds background work whose consumer has gone."""


class Job(Generic[T]):
    """Tasks that run on threads of their own, which end with the last task."""

    def __init__(self, tasks: Sequence[Callable[[], T]], threads: int) -> None:
        self._waiting = collections.deque(enumerate(tasks))
        self._results: dict[int, T] = {}
        self._errors: dict[int, BaseException] = {}
        self._threads: list[tuple[threading.Thread, threading.Event]] = []
        with self._cancelled_by_interrupt():
            for _ in range(min(threads, len(tasks))):
                done = threading.Event()
                thread = threading.Thread(
                    target=self._work, args=(done,), name="inputfns-read", daemon=True
                )
                thread.start()
                self._threads.append((thread, done))

    def _work(self, done: threading.Event) -> None:
        while not self._errors:
            try:
                index, task = self._waiting.popleft()
            except IndexError:
                break
            try:
                self._results[index] = task()
            except BaseException as error:
                self._errors[index] = error
        done.set()

    @contextlib.contextmanager
    def _cancelled_by_interrupt(self) -> Generator[None, None, None]:
        """Start no more tasks, and give those that are running a moment to end."""
        try:
            yield
        except BaseException:
            self._waiting.clear()
            deadline = time.monotonic() + PATIENCE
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


class ReadAhead(Generic[T]):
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
        self._thread = threading.Thread(target=self._work, name="inputfns-ahead", daemon=True)
        if depth:
            self._thread.start()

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
        """Return the next item, LATE if it takes long, or None at the end and once closed.

        With depth 0, it is for the generator to yield LATE.
        """
        if not self._depth:
            with self._entered:
                if not self._ended and not self._stop.is_set():
                    self._advance()
        with self._changed:
            if not self._changed.wait_for(
                lambda: self._ready or self._ended or self._stop.is_set(), GLANCE
            ):
                return LATE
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
        if self._depth:
            if self._thread is not threading.current_thread():
                self._thread.join(PATIENCE)
        elif self._entered.acquire(timeout=PATIENCE):
            try:
                self._items.close()
            finally:
                self._entered.release()
