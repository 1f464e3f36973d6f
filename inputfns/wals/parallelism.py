"""How many threads run the kernels, which release the GIL, and how work is cut into tasks.

Work is cut by the data alone, never by the thread count, so results do not depend on it. Each
`parallel_map` has threads of its own, so it is safe from several threads at once and after a fork.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Callable, Generator, Iterator, Sequence

import numba

from inputfns.support.machine import cpu_quota
from inputfns.support.threads import T, U, one_ahead, thread_map

_LIMIT = contextvars.ContextVar("thread_limit", default=1 << 30)


def thread_count() -> int:
    """Return NUMBA_NUM_THREADS. Unless the user set it, a container's CPU quota lowers it."""
    quota = None if "NUMBA_NUM_THREADS" in os.environ else cpu_quota()
    return min(numba.config.NUMBA_NUM_THREADS, _LIMIT.get(), quota or _LIMIT.get())


@contextlib.contextmanager
def limit_threads(threads: int) -> Iterator[None]:
    """Cap `thread_count` for the calling thread."""
    token = _LIMIT.set(threads)
    try:
        yield
    finally:
        _LIMIT.reset(token)


def parallel_map(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    return thread_map(function, items, thread_count())


def read_ahead(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """Prefetch one item, if a second thread is allowed."""
    return one_ahead(items) if thread_count() > 1 else items


def spans(count: int, step: int) -> list[slice]:
    """Cut `range(count)` into slices of `step`."""
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
