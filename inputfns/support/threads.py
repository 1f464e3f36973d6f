"""All of the library's threads. None holds up the process's exit.

Every thread is a daemon that `start_thread` starts. A thread may be stuck in a read or in the
user's code, so closing mostly waits for it only briefly. Background work is ended by an event: a
long task checks it, and unwinds by raising `Stopped`.

`ThreadPool` runs tasks in parallel, `Prefetcher` runs one generator ahead of its consumer,
`Heartbeat` repeats a call, and `DedicatedThread` keeps calls on one thread. `mend_after_fork` and
`ForkSafeLock` serve objects that a forked child may go on using.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from inputfns.errors import InputError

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
    with ThreadPool(min(threads, len(items)) - 1) as pool:
        return pool.start([functools.partial(function, item) for item in items]).results()


def one_ahead(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """Yield the items, none of which is None, making each while the one before it is in use."""
    tasks = [functools.partial(next, items, None)]
    with contextlib.closing(items), ThreadPool(1, patience=None) as pool:
        next_item = pool.start(tasks)
        while (item := next_item.results()[0]) is not None:
            next_item = pool.start(tasks)
            yield item


class ThreadPool:
    """Threads that run groups of tasks. They start when there is work, and end on `close`.

    A thread that waits for a group runs that group's tasks too. So work goes on even when all the
    pool's threads are busy with long tasks, and a pool of no threads is a plain loop.

    One condition guards the pool and all its groups. No task runs while it is held.
    """

    def __init__(
        self,
        threads: int,
        stop: threading.Event | None = None,
        patience: float | None = JOIN_TIMEOUT,
    ) -> None:
        """`threads` is the most that the pool starts. Once `stop` is set, `check_stop` raises.

        `close` waits `patience` seconds for running tasks, or with None until they end.
        """
        self.size, self.stop, self._patience = threads, stop or threading.Event(), patience
        self.changed = threading.Condition()
        self._groups: collections.deque[TaskGroup] = collections.deque()
        self._threads: list[threading.Thread] = []
        self._is_closed = False

    def start(
        self, tasks: Sequence[Callable[[], T]], most_at_once: float = math.inf, urgent: bool = False
    ) -> TaskGroup[T]:
        """Begin on the tasks, in their order, and return their group without waiting.

        At most `most_at_once` of them run at a time. A free thread takes an urgent group's tasks
        before any other's.
        """
        group = TaskGroup(self, tasks, most_at_once, urgent)
        with self.changed:
            if self.size and tasks:
                self._groups.append(group)
            for _ in range(min(len(tasks), self.size - len(self._threads))):
                self._threads.append(start_thread("task", self._work))
            self.changed.notify_all()
        return group

    def in_order(self, tasks: Iterator[Callable[[], T]], ahead: int) -> Generator[T, None, None]:
        """Yield each task's result, while up to `ahead` later tasks are under way.

        If the iterator itself raises, the results of the tasks before that still come first.
        """
        started: collections.deque[TaskGroup[T]] = collections.deque()
        while True:
            try:
                started.append(self.start([next(tasks)], urgent=True))
            except StopIteration:
                break
            except Exception:
                while started:
                    yield started.popleft().results()[0]
                raise
            while started and (len(started) > ahead or started[0].is_done):
                yield started.popleft().results()[0]
        while started:
            yield started.popleft().results()[0]

    def consume(self, items: Iterable[T], use: Callable[[T], object]) -> None:
        """Call `use` on each item, in order and one at a time.

        An idle thread of the pool may use one item while the caller makes the next.
        """
        using: TaskGroup[object] = self.start([])
        try:
            for item in items:
                using.results()
                using = self.start([functools.partial(use, item)])
        finally:
            using.results()

    def check_stop(self) -> None:
        """Raise Stopped if nobody wants the results any more. A long task calls this often."""
        if self._is_closed or self.stop.is_set():
            raise Stopped

    def _work(self) -> None:
        while self._run_one():
            pass

    def _run_one(self) -> bool:
        """Wait for a task that may begin, and run it. Return False once the pool is closed."""
        with self.changed:
            while not self._is_closed:
                self._groups = collections.deque(each for each in self._groups if each.waiting)
                ready = [each for each in self._groups if each.may_begin_one]
                if ready:
                    group = max(ready, key=lambda each: each.urgent)  # the first, among equals
                    task = group.claim()
                    break
                self.changed.wait()
            else:
                return False
        group.run(*task)
        return True

    def close(self) -> None:
        """Have the pool's threads begin no more tasks, and wait for them as `patience` allows.

        A thread that asks for a group's results still runs that group's remaining tasks itself.
        """
        with self.changed:
            self._is_closed = True
            self._groups.clear()
            self.changed.notify_all()
        began = time.monotonic()
        for thread in self._threads:
            if thread is threading.current_thread():  # The collector may close a pool anywhere.
                continue
            waited = time.monotonic() - began
            thread.join(None if self._patience is None else max(self._patience - waited, 0))

    def __enter__(self) -> ThreadPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class TaskGroup(Generic[T]):
    """Tasks of a ThreadPool whose results are wanted together. After an error no more begin."""

    def __init__(
        self, pool: ThreadPool, tasks: Sequence[Callable[[], T]], most_at_once: float, urgent: bool
    ) -> None:
        self._changed, self._most_at_once, self.urgent = pool.changed, most_at_once, urgent
        self.waiting = collections.deque(enumerate(tasks))  # The tasks not yet begun, numbered.
        self._running = 0
        self._results: dict[int, T] = {}
        self._errors: dict[int, BaseException] = {}

    @property
    def may_begin_one(self) -> bool:
        return bool(self.waiting) and self._running < self._most_at_once

    @property
    def is_done(self) -> bool:
        return not self.waiting and not self._running

    def claim(self) -> tuple[int, Callable[[], T]]:
        """Take the next task and its number. The caller holds the pool's condition."""
        self._running += 1
        return self.waiting.popleft()

    def run(self, number: int, task: Callable[[], T]) -> None:
        """Run a claimed task, and keep its result or error. The condition must not be held."""
        try:
            self._results[number] = task()
        except BaseException as error:
            self._errors[number] = error
        with self._changed:
            self._running -= 1
            if self._errors:
                self.waiting.clear()
            if self.is_done:
                self._changed.notify_all()

    def results(self) -> list[T]:
        """Return the results in the tasks' order, helping to run the tasks until all are done.

        If several fail, the error of the earliest task is raised. Tasks start in order, so that is
        the same error whatever the timing. Ctrl-C is raised at once, without waiting for others.
        """
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.may_begin_one or self.is_done)
                if self.is_done:
                    break
                number, task = self.claim()
            self.run(number, task)
            if isinstance(self._errors.get(number), KeyboardInterrupt):
                raise self._errors[number]
        if self._errors:
            raise self._errors[min(self._errors)]
        return [self._results[number] for number in range(len(self._results))]


class Prefetcher(Generic[T]):
    """Runs a generator up to `depth` items ahead on a thread; with depth 0, on the caller's.

    The generator is only ever entered by one thread at a time. Its error takes its place in line,
    and is then raised by every later `get`. Once `stop` is set, no more items are made, and `close`
    sets it.
    """

    def __init__(self, items: Generator[T, None, None], depth: int, stop: threading.Event) -> None:
        self._items, self._depth, self._stop = items, depth, stop
        self._ready: collections.deque[T] = collections.deque()
        self._ended = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._entered = threading.Lock()  # With depth 0, it is held while the generator runs.
        self._process = os.getpid()
        self._thread = start_thread("prefetch", self._work) if depth else None

    def _advance(self) -> None:
        """Run the generator for one item, and queue that, or note its end or its error."""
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

        With depth 0, the call waits for as long as the generator runs. So it is for the generator
        to yield NOT_READY.
        """
        if os.getpid() != self._process:
            raise InputError(
                "this iterator was begun before the process forked, and a fork has no copy of its "
                "threads.",
                "Begin a new iterator in the child process.",
            )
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
        """Drop the waiting items and end the generator, waiting only briefly if it is running.

        With a thread, it is that thread which closes the generator.
        """
        if os.getpid() != self._process:  # Its locks may be held by threads that the fork lacks.
            return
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
    """Calls a function every `seconds` in the background, until it fails or is stopped.

    Its exception is not raised, but kept in `error`.
    """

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
    """End the dedicated threads at exit.

    Exit handlers run in reverse order, and the bridge is imported after this module. So the passes
    that use these threads have ended by now.
    """
    for each in list(_open):
        each.close()


def _serve(calls: queue.SimpleQueue[Any], cleanup: contextlib.ExitStack) -> None:
    with cleanup:
        while _run(calls.get()):
            pass


def _run(job: tuple[Callable[[], Any], Future[Any]] | None) -> bool:
    """Run a job unless it was cancelled, and set its future. Return False for None, the end."""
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


_to_mend_in_fork: weakref.WeakSet[Any] = weakref.WeakSet()


def mend_after_fork(owner: object) -> None:
    """Have `owner.after_fork()` called in each forked child, for as long as the owner lives.

    A child has only the thread that forked, so a lock that another thread held stays held for ever.
    """
    _to_mend_in_fork.add(owner)


def _after_fork() -> None:
    for owner in list(_to_mend_in_fork):
        owner.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class ForkSafeLock:
    """A reentrant lock that is free in a forked child, and in a pickled copy."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        mend_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ForkSafeLock, ()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(RuntimeError):  # This very thread forked while it held the lock.
            self._lock.release()
