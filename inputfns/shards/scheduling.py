"""Where tasks run: on the threads of this process, or on a Dask cluster.

The shards build their graphs with `task` and run them with `compute`, so one code path serves both
cases. A `client` of None means this process. This module never imports `distributed`: a program
that has not imported it cannot have a Client.
"""

from __future__ import annotations

import functools
import sys
import uuid
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import dask
from dask.delayed import Delayed

from inputfns.errors import InputError
from inputfns.support.progress import pass_progress

if TYPE_CHECKING:
    from distributed import Client, Future

T = TypeVar("T")
_BRANCHES = 8  # how many results one task of `in_tree` combines


def active_client() -> Client | None:
    """Return the Dask Client in use, or None."""
    if "distributed" not in sys.modules:
        return None
    try:
        client = sys.modules["distributed"].Client.current()
    except ValueError:
        return None
    return client if client.status == "running" else None


def client_for(client: Client | None) -> Client | None:
    """Return `client`, whose workers hold some stored rows, or for None the active one, if any.

    It raises if `client` has been closed, since those rows are then gone.
    """
    if client is None:
        return active_client()
    if client.status != "running":
        raise InputError(
            "these shards were stored on a cluster whose Client is now closed.",
            "Make them again, or next time save them with to_parquet() before closing it.",
        )
    return client


class OpaqueCall:
    """Hides a partial's arguments from Dask, which would search them for keys and hash them."""

    def __init__(self, call: Callable[..., object]) -> None:
        self._call = call

    def __call__(self, *inputs: object) -> object:
        return self._call(*inputs)


def task(function: Callable[..., object], /, *inputs: Delayed, **settings: object) -> Delayed:
    """Return a task that computes `function(*results of inputs, **settings)`.

    Only `inputs` are dependencies. `settings` reach the function as they are, unseen by Dask. Every
    task gets a key of its own, so Dask never takes two tasks for the same one.
    """
    name = function.__name__.strip("_")
    call = dask.delayed(OpaqueCall(functools.partial(function, **settings)), name=name, pure=False)
    return call(*inputs, dask_key_name=f"{name}-{uuid.uuid4().hex}")


def in_tree(items: Sequence[T], combine: Callable[[Sequence[T]], T]) -> T:
    """Combine tasks a few at a time, in order, and return the one that is left.

    `combine` makes one task of several. 20 items are combined in groups of 8, 8 and 4, and then
    those three results are. A single item is returned as it is.
    """
    while len(items) > 1:
        items = [combine(items[at : at + _BRANCHES]) for at in range(0, len(items), _BRANCHES)]
    return items[0]


def compute(
    tasks: Sequence[Delayed], client: Client | None, description: str = "Running shards"
) -> list[Any]:
    """Run the tasks as one graph, so that what they share is run once, and return their results.

    `description` is the label of the progress bar.
    """
    if client is not None:
        return gather(client.compute(list(tasks)), client, description)
    with pass_progress(len(tasks), "task", description) as bar:
        counted = [task(_counted, each, count=bar.update) for each in tasks]
        return list(dask.compute(*counted, scheduler="threads"))


def gather(futures: Sequence[Future], client: Client, description: str) -> list[Any]:
    """Wait under a progress bar and return the results, or raise as soon as one task fails."""
    with pass_progress(len(futures), "task", description) as bar:
        waiting = sys.modules["distributed"].as_completed(futures, raise_errors=False)
        for future in waiting:
            if future.status != "finished":
                break
            bar.update()
        return client.gather(futures)


def _counted(result: object, count: Callable[[], object]) -> object:
    count()
    return result
