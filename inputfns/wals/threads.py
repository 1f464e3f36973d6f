"""Python threads over kernels that release the GIL.

Work is cut by the data alone, never by the thread count, so results do not depend on it. Each
call has threads of its own, which makes it safe from several threads at once and after a fork.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numba

from inputfns.support.machine import cpu_quota

Task = TypeVar("Task")
Result = TypeVar("Result")

_MOST = contextvars.ContextVar("most_threads", default=1 << 30)


def in_threads(work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """Return `work(task)` for each task, in order, using up to NUMBA_NUM_THREADS threads."""
    count = min(_allowed(), len(tasks))
    if count <= 1:
        return [work(task) for task in tasks]
    with ThreadPoolExecutor(count, "inputfns-wals") as pool:
        return list(pool.map(work, tasks))


def one_ahead(items: Generator[Result, None, None]) -> Generator[Result, None, None]:
    """Yield the items, none of which is None, making each while the one before it is in use."""
    with contextlib.closing(items):
        if _allowed() == 1:
            yield from items
            return
        with ThreadPoolExecutor(1, "inputfns-wals") as pool:
            coming = pool.submit(next, items, None)
            while (item := coming.result()) is not None:
                coming = pool.submit(next, items, None)
                yield item


def _allowed() -> int:
    quota = None if "NUMBA_NUM_THREADS" in os.environ else cpu_quota()
    return min(numba.config.NUMBA_NUM_THREADS, _MOST.get(), quota or _MOST.get())


@contextlib.contextmanager
def at_most(threads: int) -> Iterator[None]:
    """Limit the calls of `in_threads` that this thread makes."""
    token = _MOST.set(threads)
    try:
        yield
    finally:
        _MOST.reset(token)


def spans(count: int, step: int) -> list[slice]:
    """Cut `range(count)` into slices of `step`."""
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
