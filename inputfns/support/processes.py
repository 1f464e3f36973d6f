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

# How long a task should take, the most items in one, and the most tasks under way for each worker.
_TASK_SECONDS, _MOST_TASK_ITEMS, _TASKS_A_WORKER = 0.04, 256, 4
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# In a small heap, glibc would hand each image's pages back, and then fault them in again.
_KEPT_PAGES = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}

_children = threading.Lock()  # Starting one child polls the others, which would race with a join.


class WorkerDied(InputError):
    """A worker process has died. Its `problem` says how, and the caller adds on which item.

    It leaves this module only after `MOST_DEATHS` deaths in a row on one item.
    """


class Reply(NamedTuple):
    """The results of a task's first items: all, unless one failed or they grew too large.

    `error` is that of the item after the last result. `seconds` is the time that the worker took,
    or 0 if it is not known.
    """

    results: Sequence[Pickle]
    error: BaseException | None = None
    seconds: float = 0.0


class _Task(NamedTuple):
    """Pickled items for one worker, which stops early once its results reach `most_bytes`."""

    items: Sequence[Pickle]
    most_bytes: int
    reply: Future[Reply]


class _Worker:
    """One process, which is started anew after it dies. Only `interrupt` is for other threads."""

    def __init__(self, function: bytes, environment: dict[str, str]) -> None:
        """`function` is the pickle to load. `environment` has variables to set in the process."""
        self._function, self._environment = function, environment
        self._channel: socket.socket | None = None  # It is None while there is no process.
        self._is_interrupted = False

    def serve(self, tasks: queue.SimpleQueue[_Task | None]) -> None:
        """Take tasks from the pool's queue until None comes. This is the body of a thread."""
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
                # Otherwise its items and results would stay in memory during the wait for the next.
                del task

    def _run(self, task: _Task) -> Reply:
        """Return the reply to a task, starting the process anew if it dies.

        After a death the items are sent one by one, to find out whether one is to blame. If one
        kills the process `MOST_DEATHS` times, the reply has the results before it, and that error.
        """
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
        """Send one message and return its reply.

        The message is a task, with the header `(most_bytes,)` and its items as `parts`, or else the
        function, with an empty header. If the socket fails, this raises Stopped after `interrupt`,
        and otherwise WorkerDied.
        """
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
        """Start the process and have it load the function.

        A process that dies is tried again, up to `MOST_DEATHS` times in all. An exception from
        loading the function is raised at once.
        """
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
        """End the process, which leaves when its socket closes, and return its exit code.

        If it has not left after a moment, it is killed.
        """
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
        """Wake the serving thread if it waits for a reply, and make it stop."""
        self._is_interrupted = True
        if (channel := self._channel) is not None:
            with contextlib.suppress(OSError):
                channel.shutdown(socket.SHUT_RDWR)


class WorkerPool(Generic[T, U]):
    """`count` processes that take tasks from `tasks`, each through its own thread here.

    The processes end on `close`, when this object is dropped, and with their parent.
    """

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
        # The workers share the cores out, unless the user has set these variables.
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
    """Close the pools at exit, before multiprocessing kills their processes.

    We would take that for a death, and start new ones.
    """
    for pool in list(_open):
        pool.close()


def _close(
    parent: int,
    workers: Sequence[_Worker],
    threads: Sequence[threading.Thread],
    tasks: queue.SimpleQueue[_Task | None],
) -> None:
    """End a pool's threads, each of which ends its process. `parent` is the pid that made it."""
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
    """Lend the pool that waits in `idle` under this key, or else a new one.

    If the block ends without an exception, the pool goes into `idle` for the next pass. After an
    exception, or without `idle`, it is closed.
    """
    pool = (idle or {}).pop(key, None) or WorkerPool(function, count, what)
    with contextlib.ExitStack() as stack:
        stack.callback(pool.close)
        yield pool
        if idle is not None:
            idle[key] = pool
            stack.pop_all()


class OrderedCalls(Generic[T, U]):
    """Sends items to a pool ahead of need, and returns their results in order.

    Items travel in tasks. The first tasks have one item each, and later ones are sized from the
    time and the bytes that the earlier items took. The items and results that are under way are
    kept to about `most_bytes`, going by those sizes. If a single item needs more, it is the only
    one. Once `stop` is set, a wait for a result raises Stopped.
    """

    def __init__(self, pool: WorkerPool[T, U], most_bytes: int, stop: threading.Event) -> None:
        self._pool, self._most_bytes, self._stop = pool, most_bytes, stop
        # One task's share of `most_bytes`.
        self._task_bytes = max(most_bytes // (_TASKS_A_WORKER * pool.count), 1)
        # An item passes through these three: not yet sent, in a task that is under way, and then as
        # a result that waits to be taken.
        self._unsent: collections.deque[Iterator[T]] = collections.deque()
        self._tasks: collections.deque[_Task] = collections.deque()
        self._ready: collections.deque[Pickle] = collections.deque()
        self._error: BaseException | None = None
        # How many items the next task should have, and about how many bytes an item and its result
        # take. That is 0 until the first reply.
        self._task_items, self._item_bytes = 1, 0.0
        self._has_warned = False

    def extend(self, items: Iterable[T]) -> None:
        """Add items. They are taken from the iterable only as there is room."""
        self._unsent.append(iter(items))
        self._send()

    @property
    def has_room(self) -> bool:
        """Whether all the items that were added have been sent."""
        return not self._unsent

    def _send(self) -> None:
        """Submit tasks of unsent items, until as many are under way as the workers and bytes allow.

        It warns once if the bytes allow fewer tasks than there are workers.
        """
        most_tasks = _TASKS_A_WORKER * self._pool.count if self._item_bytes else self._pool.count
        most_tasks = min(most_tasks, max(int(self._most_bytes // max(self._item_bytes, 1)), 1))
        while self._unsent and len(self._tasks) < most_tasks:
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
        if most_tasks < self._pool.count and self._unsent and not self._has_warned:
            self._has_warned = True
            factor = int(self._pool.count * self._item_bytes / self._most_bytes) + 1
            warn(
                f"one call of {self._pool.what} takes {self._item_bytes / 2**20:,.1f} MiB, so "
                f"memory_budget keeps only {most_tasks} of {self._pool.count} workers busy. Pass a "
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
        """Wait for the oldest task, queue its results, and size the next tasks by it.

        If 8 items took 0.01 seconds, then 32 would fit in `_TASK_SECONDS`. But a task at most
        doubles, so after tasks of 8 items the next has 16.
        """
        task = self._tasks[0]
        while not task.reply.done():
            if self._stop.is_set() or not self._pool.close.alive:
                raise Stopped
            wait([task.reply], POLL_SECONDS)
        self._tasks.popleft()
        results, self._error, seconds = task.reply.result()
        self._ready.extend(results)
        if self._error is None:
            # The worker stopped early, as its results grew too large. The rest stays first in line.
            if rest := task.items[len(results) :]:
                self._tasks.appendleft(self._submit(rest))
            size = sum(map(len, [*results, *task.items[: len(results)]])) / len(results)
            # The estimate rises at once and falls slowly, which errs on the side of less memory.
            self._item_bytes = max(size, 0.75 * self._item_bytes)
            in_time = int(_TASK_SECONDS * len(results) / seconds) if seconds else 1
            self._task_items = max(min(in_time, 2 * self._task_items, _MOST_TASK_ITEMS), 1)

    def close(self) -> None:
        """Cancel the tasks that no worker has begun. The pool stays open."""
        for task in self._tasks:
            task.reply.cancel()
