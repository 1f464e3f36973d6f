"""Worker processes that call one function on many items. The results come in order.

loky starts them: as new interpreters, which are not forks and do not run the main script. Each has
a socket and a thread of its own here, and no queue is shared as in an executor. So a worker that
is killed, even while it writes, holds up no other, and its task is known.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import itertools
import multiprocessing.connection
import os
import pickle
import queue
import signal
import socket
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Generic, NamedTuple

from loky.backend import get_context

from inputfns.errors import InputError, add_note
from inputfns.support import worker
from inputfns.support.machine import cores
from inputfns.support.sending import pickled_for_workers
from inputfns.support.threads import JOIN_TIMEOUT, POLL_SECONDS, Stopped, T, U, start_thread
from inputfns.support.user_warnings import warn
from inputfns.support.worker import Pickle

MOST_DEATHS = 3
"""How often a worker may die on one item, or on starting."""

_TASK_SECONDS, _MOST_TASK_ITEMS, _TASKS_A_WORKER = 0.04, 256, 4
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# In a small heap, glibc would hand each image's pages back, and then fault them in again.
_KEPT_PAGES = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}

_children = threading.Lock()  # Starting one child polls the others, which would race with a join.


class WorkerDied(InputError):
    """A worker died each time on one item. Its `problem` says how, for the caller to say where."""


class Reply(NamedTuple):
    """The results of a task's first items: all, unless one failed or they grew too large."""

    results: Sequence[Pickle]
    error: BaseException | None = None
    seconds: float = 0.0


class _Task(NamedTuple):
    items: Sequence[Pickle]
    most_bytes: int
    reply: Future[Reply]


class _Worker:
    """One process, which is started anew after it dies. Only `interrupt` is for other threads."""

    def __init__(self, function: bytes, environment: dict[str, str]) -> None:
        self._function, self._environment = function, environment
        self._channel: socket.socket | None = None
        self._is_interrupted = False

    def serve(self, tasks: queue.SimpleQueue[_Task | None]) -> None:
        with contextlib.suppress(Stopped), contextlib.ExitStack() as stack:
            stack.callback(self._end)
            with contextlib.suppress(Exception):  # The first task tries again, and reports it.
                self._start()
            while task := tasks.get():
                if task.reply.set_running_or_notify_cancel():
                    try:
                        task.reply.set_result(self._run(task))
                    except Exception as error:
                        task.reply.set_result(Reply([], error))
                del task

    def _run(self, task: _Task) -> Reply:
        """After a death the items are sent one by one, to find out whether one is to blame."""
        with contextlib.suppress(WorkerDied):
            return self._call(task.items, task.most_bytes)
        results, deaths = list[Pickle](), 0
        while len(results) < len(task.items) and sum(map(len, results)) < task.most_bytes:
            try:
                reply = self._call([task.items[len(results)]], task.most_bytes)
            except WorkerDied as error:
                if (deaths := deaths + 1) == MOST_DEATHS:
                    return Reply(results, error)
                continue
            results, deaths = [*results, *reply.results], 0
            if reply.error is not None:
                return Reply(results, reply.error)
        return Reply(results)

    def _call(self, items: Sequence[Pickle], most_bytes: int) -> Reply:
        if self._channel is None:
            self._start()
        return self._exchange((most_bytes,), items)

    def _exchange(self, header: tuple[int, ...], parts: Sequence[Pickle]) -> Reply:
        assert self._channel is not None
        try:
            if not self._is_interrupted:
                worker.send(self._channel, header, parts)
                (failure, seconds), results = worker.receive(self._channel)
                if failure is not None:
                    add_note(failure[0], f"In the worker process:\n{failure[1]}")
                return Reply(results, failure and failure[0], seconds)
        except OSError:
            pass
        if self._is_interrupted:
            raise Stopped
        code = self._end()
        how = f"exit status {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"
        raise WorkerDied(how)

    def _start(self) -> None:
        for _ in range(MOST_DEATHS):
            ours, theirs = socket.socketpair()
            ours.settimeout(None)  # whatever default the program has set
            with theirs, _children:
                self._process = get_context("loky").Process(
                    target=worker.serve, args=(theirs,), daemon=True, env=self._environment
                )
                self._process.start()
            self._channel = ours
            try:
                error = self._exchange((), [self._function]).error
            except WorkerDied as death:
                error = InputError(
                    f"a worker process dies while it starts ({death.problem}).",
                    "Pass workers=0, which runs your code in this process.",
                )
                continue
            if error is None:
                return
            self._end()
            add_note(error, "A worker process could not load your code. workers=0 needs none.")
            break
        assert error is not None
        raise error

    def _end(self) -> int:
        """End the process, which leaves when its socket closes, and return its exit code."""
        if (channel := self._channel) is None:
            return 0
        self._channel = None
        channel.close()
        process = self._process
        if not multiprocessing.connection.wait([process.sentinel], JOIN_TIMEOUT / 4):
            os.kill(process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        with _children:
            process.join()
        return process.exitcode or 0

    def interrupt(self) -> None:
        self._is_interrupted = True
        if (channel := self._channel) is not None:
            with contextlib.suppress(OSError):
                channel.shutdown(socket.SHUT_RDWR)


class WorkerPool(Generic[T, U]):
    """The processes end on `close`, when this object is dropped, and with their parent."""

    def __init__(self, function: Callable[[T], U], count: int, what: str) -> None:
        """`what` names the user's part of the function, for messages."""
        if multiprocessing.current_process().daemon:
            raise InputError(
                "this is a daemonic process, such as a pool's worker, which cannot start others.",
                "Pass workers=0.",
            )
        try:
            pickled = pickled_for_workers(function, count)
        except Exception as error:
            raise InputError(
                f"{what} cannot be sent to a worker process: {error}.",
                "Open files, connections and models on first use, so that each worker has its "
                "own, or pass workers=0.",
            ) from error
        defaults = dict.fromkeys(_THREAD_LIMITS, str(max(cores() // count, 1))) | _KEPT_PAGES
        environment = {name: os.environ.get(name, value) for name, value in defaults.items()}
        self.count, self.what = count, what
        self.tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        workers = [_Worker(pickled, environment) for _ in range(count)]
        serving = [start_thread("worker", each.serve, self.tasks) for each in workers]
        self.close = weakref.finalize(self, _close, os.getpid(), workers, serving, self.tasks)
        _open.add(self)


_open: weakref.WeakSet[WorkerPool] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """This runs before multiprocessing kills its children, whom we would then replace."""
    for pool in list(_open):
        pool.close()


def _close(
    parent: int,
    workers: Sequence[_Worker],
    threads: Sequence[threading.Thread],
    tasks: queue.SimpleQueue[_Task | None],
) -> None:
    if os.getpid() == parent:  # A fork shares the sockets, and must leave them alone.
        for each in workers:
            each.interrupt()
            tasks.put(None)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(JOIN_TIMEOUT)


IdlePools = dict[Hashable, WorkerPool]
"""Pools that wait for the next pass over a Dataset. They end when this is dropped."""


@contextlib.contextmanager
def worker_pool(
    function: Callable[[T], U],
    count: int,
    what: str,
    idle: IdlePools | None = None,
    key: Hashable = None,
) -> Iterator[WorkerPool[T, U]]:
    """Lend a pool. If the work comes to its end, the pool waits in `idle` under this key."""
    pool = (idle or {}).pop(key, None) or WorkerPool(function, count, what)
    with contextlib.ExitStack() as stack:
        stack.callback(pool.close)
        yield pool
        if idle is not None:
            idle[key] = pool
            stack.pop_all()


class OrderedCalls(Generic[T, U]):
    """Sends items to a pool ahead of need, in tasks whose size follows from the earlier ones.

    Items and results that are under way take at most `most_bytes`, or else there is only one.
    """

    def __init__(self, pool: WorkerPool[T, U], most_bytes: int, stop: threading.Event) -> None:
        self._pool, self._most_bytes, self._stop = pool, most_bytes, stop
        self._task_bytes = max(most_bytes // (_TASKS_A_WORKER * pool.count), 1)
        self._unsent: collections.deque[Iterator[T]] = collections.deque()
        self._tasks: collections.deque[_Task] = collections.deque()
        self._ready: collections.deque[Pickle] = collections.deque()
        self._error: BaseException | None = None
        self._task_items, self._item_bytes = 1, 0.0
        self._has_warned = False

    def extend(self, items: Iterable[T]) -> None:
        """Add items. They are taken from the iterable only as there is room."""
        self._unsent.append(iter(items))
        self._send()

    @property
    def has_room(self) -> bool:
        return not self._unsent

    def _send(self) -> None:
        most = _TASKS_A_WORKER * self._pool.count if self._item_bytes else self._pool.count
        most = min(most, max(int(self._most_bytes // max(self._item_bytes, 1)), 1))
        while self._unsent and len(self._tasks) < most:
            count = min(self._task_items, int(self._task_bytes // max(self._item_bytes, 1)) or 1)
            items, size = [], 0
            for item in itertools.islice(self._unsent[0], count):
                items.append(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
                if (size := size + len(items[-1])) >= self._task_bytes:
                    break
            if items:
                self._tasks.append(self._submit(items))
            else:
                self._unsent.popleft()
        if most < self._pool.count and self._unsent and not self._has_warned:
            self._has_warned = True
            factor = int(self._pool.count * self._item_bytes / self._most_bytes) + 1
            warn(
                f"one call of {self._pool.what} takes {self._item_bytes / 2**20:,.1f} MiB, so "
                f"memory_budget keeps only {most} of {self._pool.count} workers busy. Pass a "
                f"memory_budget {factor:,} times as large."
            )

    def _submit(self, items: Sequence[Pickle]) -> _Task:
        self._pool.tasks.put(task := _Task(items, self._task_bytes, Future()))
        return task

    def take(self) -> U:
        """Return the next item's result, or raise its exception."""
        while not self._ready:
            if self._error is not None:
                raise self._error
            self._send()
            self._collect()
        return pickle.loads(self._ready.popleft())

    def _collect(self) -> None:
        task = self._tasks[0]
        while not task.reply.done():
            if self._stop.is_set() or not self._pool.close.alive:
                raise Stopped
            wait([task.reply], POLL_SECONDS)
        self._tasks.popleft()
        results, self._error, seconds = task.reply.result()
        self._ready.extend(results)
        if self._error is None:
            if rest := task.items[len(results) :]:
                self._tasks.appendleft(self._submit(rest))
            size = sum(map(len, [*results, *task.items[: len(results)]])) / len(results)
            self._item_bytes = max(size, 0.75 * self._item_bytes)
            in_time = int(_TASK_SECONDS * len(results) / seconds) if seconds else 1
            self._task_items = max(min(in_time, 2 * self._task_items, _MOST_TASK_ITEMS), 1)

    def close(self) -> None:
        for task in self._tasks:
            task.reply.cancel()
