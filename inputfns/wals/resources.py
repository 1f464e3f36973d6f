"""The threads and the memory that WALS may use, and how its work is cut into tasks.

Work is cut by the data alone, never by the thread count, so results do not depend on it. The
kernels release the GIL. Each `parallel_map` has threads of its own, so it is safe from several
threads at once and after a fork. `require_memory` refuses the largest arrays, such as the
factors, before they are allocated.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
from collections.abc import Callable, Generator, Iterator, Sequence

import numba

from inputfns.errors import InputError
from inputfns.support.machine import cpu_quota, memory_bytes
from inputfns.support.threads import T, U, one_ahead, thread_map

_LIMIT = contextvars.ContextVar("thread_limit", default=1 << 30)


def thread_count() -> int:
    """Return how many threads to use: NUMBA_NUM_THREADS, capped by any `limit_threads`.

    Unless the user has set that variable, a container's CPU quota caps it too.
    """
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
    """Return `function` of each item, in order, computed on up to `thread_count()` threads."""
    return thread_map(function, items, thread_count())


def read_ahead(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """Prefetch one item, if a second thread is allowed."""
    return one_ahead(items) if thread_count() > 1 else items


def spans(stop: int, step: int, start: int = 0) -> list[slice]:
    """Cut `range(start, stop)` into slices of `step`: `spans(5, 2)` is 0:2, 2:4 and 4:5."""
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def require_memory(size: int, what: str) -> None:
    """Raise if `size` bytes, which `what` would take, are more than all the memory there is."""
    memory = memory_bytes()
    if memory is not None and size > memory:
        raise InputError(
            f"{what} would take {size / 2**30:,.1f} GiB, and this machine has "
            f"{memory / 2**30:,.1f} GiB.",
            "If raw ids serve as positions, pass the table to wals_input_fn, which numbers them, "
            "and use its shape. Otherwise lower the dimension.",
        )


def require_memory_for_factors(shape: tuple[int, int], dimension: int) -> None:
    """Raise if the float32 factors of a matrix cannot fit."""
    what = f"the factors of {shape[0]:,} rows and {shape[1]:,} columns at dimension {dimension}"
    require_memory(sum(shape) * dimension * 4, what)
