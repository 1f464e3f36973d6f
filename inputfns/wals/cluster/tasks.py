"""Hands tasks to a cluster's workers.

Nothing is scattered: all that a worker holds is the result of tasks that lead back to the data or
to a checkpoint, so Dask makes it again if the worker is lost.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence

from distributed import Client, Future, Worker, get_worker

from inputfns.errors import InputError
from inputfns.shards.scheduling import in_tree
from inputfns.support.machine import memory_bytes
from inputfns.wals.cluster.stranded import StrandedTasks
from inputfns.wals.resources import limit_threads


def workers_of(client: Client) -> list[str]:
    """Return the workers' addresses, after waiting a while if there is none.

    Tasks are about to be tied to these addresses, so it also guards them against a worker's death.
    """
    if client.status != "running":
        raise InputError("the model's client is closed.", "Pass an open one, or leave it out.")
    try:
        if not client.nthreads():
            # An adaptive cluster starts a worker only when there is a task.
            client.submit(int, pure=False).result(timeout=60)
    except (TimeoutError, asyncio.TimeoutError):
        raise InputError("the Dask cluster has had no worker for a minute.", "Start one.") from None
    client.register_plugin(StrandedTasks())
    return sorted(client.nthreads())


def least_memory(client: Client) -> int:
    """Return the bytes of the worker with the least memory.

    A worker counts with its `memory_limit` or, without one, its machine's memory. 4 GiB stands in
    for what is not known.
    """
    return min(client.run(_own_memory, on_error="ignore").values(), default=4 << 30)


def _own_memory(dask_worker: Worker) -> int:
    return dask_worker.memory_manager.memory_limit or memory_bytes() or 4 << 30


@contextlib.contextmanager
def sending_arrays() -> Iterator[None]:
    """Silence Dask's warning of a large graph. Arrays travel inside their tasks on purpose."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield


def submit(
    client: Client,
    worker: str | None,
    function: Callable[..., object],
    /,
    *inputs: Future,
    **settings: object,
) -> Future:
    """Submit `function(*results of inputs, **settings)`, and return its future.

    It runs on this worker, or on any if `worker` is None or is lost.
    """
    placement = {"workers": [worker], "allow_other_workers": True} if worker else {}
    call = functools.partial(_on_own_threads, function, **settings)
    key = f"wals_{function.__name__.strip('_')}-{uuid.uuid4().hex}"
    with sending_arrays():
        return client.submit(call, *inputs, key=key, **placement)


def _on_own_threads(
    function: Callable[..., object], /, *inputs: object, **settings: object
) -> object:
    """Call the function with no more threads than this Dask worker has been given."""
    with limit_threads(get_worker().state.nthreads):
        return function(*inputs, **settings)


def held(client: Client, value: object) -> Future:
    """Return a future of the value, so that it is sent once for many tasks."""
    return submit(client, None, _itself, value=value)


def _itself(value: object) -> object:
    return value


def tree_sum(client: Client, terms: Sequence[Future]) -> Future:
    """Return a future of the sum, which the workers add up a few terms at a time."""
    return in_tree(terms, lambda some: submit(client, None, _total, *some))


def _total(*terms: float) -> float:
    return sum(terms)
