"""Runs tasks once and keeps their results, so that every later reader sees the same rows.

A user's function may be random, so a shard that is run twice may differ. `run_once` stores what
each shard gave: on a cluster's workers, or else in a spill file or the memory of this process.
`persist` wraps the stored shards in a new `ShardPlan`, the form in which all shards are planned.

If a worker dies, Dask silently computes its results again. So the driver keeps a digest of each
shard that a worker holds, and every task that reads the shard checks it first.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import cloudpickle
import pandas as pd
import pyarrow as pa
from dask.delayed import Delayed
from dask.sizeof import sizeof

from inputfns.errors import InputError
from inputfns.shards import frames
from inputfns.shards.scheduling import client_for, compute, task
from inputfns.support.spill import SpillFile, required_space

if TYPE_CHECKING:
    from distributed import Client

S = TypeVar("S")
Splitter = Callable[[object, str], tuple[Sequence[object], S]]
"""Turns a shard and its name into the values to keep, and a summary of them for the driver."""


@dataclasses.dataclass(frozen=True)
class ShardPlan:
    """The tasks of some shards, and what is known without running them."""

    parts: list[Delayed]
    """A task for each shard. It gives a DataFrame, or whatever a user's function has returned."""
    names: list[str]
    """What each shard is called in messages."""
    rows: list[int] | None = None
    """Each shard's length. It is set only if the parts are DataFrames that never differ."""
    client: Client | None = None
    """The client whose workers hold rows that the parts need."""

    def frames(self) -> list[Delayed]:
        """Return a task for each shard, which fails when it is run unless it gives a DataFrame."""
        return self.parts if self.rows is not None else self.each(frames.as_frame, self.parts)

    def each(
        self,
        function: Callable[..., object],
        parts: Sequence[Delayed] | None = None,
        **settings: object,
    ) -> list[Delayed]:
        """Return a task `function(frame, name=..., **settings)` for each shard.

        The frames are this plan's own, checked to be DataFrames, unless `parts` are given.
        """
        named = zip(self.frames() if parts is None else parts, self.names, strict=True)
        return [task(function, part, name=name, **settings) for part, name in named]

    def with_parts(self, parts: list[Delayed]) -> ShardPlan:
        """Return a plan of as many other tasks, under the same names, without row counts."""
        return ShardPlan(parts, self.names, None, self.client)

    def starts(self) -> list[int]:
        """Return the number of each shard's first row, and then the total."""
        assert self.rows is not None
        return [0, *itertools.accumulate(self.rows)]

    def compute(self, tasks: Sequence[Delayed], description: str = "Running shards") -> list[Any]:
        return compute(tasks, client_for(self.client), description)


def shard_names(count: int) -> list[str]:
    return [f"shard {number}" for number in range(count)]


class Spilled:
    """A value in a spill file.

    A pickled copy is loaded as the value itself, so it takes nothing else of the file along.
    """

    def __init__(self, value: object, file: SpillFile) -> None:
        data = memoryview(cloudpickle.dumps(value))
        with required_space("scratch data"):
            self._file, self._position, self._size = file, file.append([data]), len(data)

    def read(self) -> bytearray:
        self._file.read(self._position, [memoryview(data := bytearray(self._size))])
        return data

    def __reduce__(self) -> tuple[object, ...]:
        return pickle.loads, (self.read(),)


def load(value: object) -> object:
    """Return the value that a `Spilled` stands for, and anything else as it is."""
    return pickle.loads(value.read()) if isinstance(value, Spilled) else value


def constant(value: object) -> Delayed:
    """Return a task that computes to this value, which is read back if it is `Spilled`."""
    return task(load, value=value)


@dataclasses.dataclass(frozen=True)
class _WorkerResult:
    """What a worker holds for one stored shard.

    `values` and `summary` are what the `Splitter` returned, and `digest` is that of the shard's
    rows.
    """

    values: Sequence[object]
    digest: str
    summary: object

    def __sizeof__(self) -> int:
        """Dask goes by this to spill results to disk, and to move tasks rather than data."""
        return sum(v.nbytes if isinstance(v, pa.RecordBatch) else sizeof(v) for v in self.values)


@dataclasses.dataclass(frozen=True)
class PersistedShard(Generic[S]):
    """The driver's handle on the values that one shard gave."""

    name: str
    values: list[object] | Delayed
    """In this process, a list of the values, perhaps `Spilled`. Else a worker's `_WorkerResult`."""
    summary: S
    """What the `Splitter` returned beside the values."""
    digest: str = ""
    """The digest that the worker's result had when it was first computed."""

    def apply(self, function: Callable[..., object], **settings: object) -> Delayed:
        """Return a task `function(*values, **settings)`."""
        if isinstance(self.values, list):
            return task(function, *map(constant, self.values), **settings)
        call = functools.partial(function, **settings)
        return task(_checked_call, self.values, call=call, digest=self.digest, name=self.name)

    def pick(self, index: int) -> Delayed:
        """Return a task that computes to one of the values."""
        if isinstance(self.values, list):
            return constant(self.values[index])
        return self.apply(_nth, index=index)


def _nth(*values: object, index: int) -> object:
    return values[index]


def _checked_call(result: _WorkerResult, call: Callable[..., S], digest: str, name: str) -> S:
    """Return `call(*values)`, unless the worker's result has changed since it was first stored.

    Dask computes a lost result again, which is right only if it comes out the same.
    """
    if result.digest != digest:
        raise InputError(
            f"{name} was lost with its worker, and making it again gave other rows, so rows could "
            "repeat or leak from one part of a split into another.",
            "Start again, and give random functions a seed, or save their result with to_parquet() "
            "and read that.",
        )
    return call(*result.values)


def run_once(
    plan: ShardPlan, split: Splitter[S], client: Client | None, in_memory: bool = False
) -> list[PersistedShard[S]]:
    """Run the shards now, store what `split` makes of each, and return a handle on each.

    With a client, the values stay on the workers. Otherwise they go to one spill file, or with
    `in_memory` stay in this process's memory.
    """
    if client is None:
        with required_space("scratch data"):
            file = None if in_memory else SpillFile()
        return compute(plan.each(_keep_here, plan.parts, split=split, file=file), None)
    results = client.persist(plan.each(_keep_on_worker, plan.parts, split=split))
    reports = compute([task(_report, result) for result in results], client)
    return [
        PersistedShard(name, result, *report)
        for name, result, report in zip(plan.names, results, reports, strict=True)
    ]


def _keep_here(shard: object, name: str, split: Splitter[S], file: SpillFile | None) -> object:
    """Split one shard and return its `PersistedShard`. Without a `file`, it stays in memory."""
    values, summary = split(shard, name)
    return PersistedShard(name, [Spilled(each, file) if file else each for each in values], summary)


def _keep_on_worker(shard: object, name: str, split: Splitter[S]) -> _WorkerResult:
    values, summary = split(shard, name)
    return _WorkerResult(values, f"{frames.digest(shard)} in {len(values)}", summary)


def _report(result: _WorkerResult) -> tuple[object, str]:
    return result.summary, result.digest


def _parts(shard: object, name: str, several: bool) -> tuple[Sequence[object], list[int | None]]:
    """Return the values to store for a shard, and the length of each, or None if it is no frame.

    This is the `Splitter` of `persist`. With `several`, the shard is a list or tuple of the values.
    Otherwise it is itself the only value.
    """
    parts = shard if several else [shard]
    if not (isinstance(parts, (list, tuple)) and parts):
        raise InputError(
            f"{name} is {type(shard).__name__}, and split() needs a list or tuple of parts.",
            "Return one from transform_shard, or use random_split().",
        )
    return parts, [len(part) if isinstance(part, pd.DataFrame) else None for part in parts]


def persist(plan: ShardPlan, several: bool = False, in_memory: bool = False) -> list[ShardPlan]:
    """Run and store the shards now, and return a list of one plan that reads them back.

    With `several`, each shard is a list, and each position in the lists gets a plan. The shards
    `[a0, b0]` and `[a1, b1]` give one plan of `a0` and `a1`, and another of `b0` and `b1`.
    """
    client = client_for(plan.client)
    shards = run_once(plan, functools.partial(_parts, several=several), client, in_memory)
    # A shard's summary has a length for each of its values, so it also tells how many there are.
    first = shards[0]
    for shard in shards:
        if len(shard.summary) != len(first.summary):
            raise InputError(
                f"{first.name} has {len(first.summary)} parts but {shard.name} has "
                f"{len(shard.summary)}.",
                "Return as many for every shard, with empty frames where need be.",
            )
    plans = []
    for index, rows in enumerate(zip(*(shard.summary for shard in shards), strict=True)):
        parts = [shard.pick(index) for shard in shards]
        plans.append(ShardPlan(parts, plan.names, None if None in rows else list(rows), client))
    return plans


def with_row_counts(plan: ShardPlan) -> ShardPlan:
    """Return a plan whose row counts are known. If they are not yet, the shards are stored."""
    return plan if plan.rows is not None else persist(plan.with_parts(plan.frames()))[0]
