"""Runs tasks once and keeps their results, so that every later reader sees the same rows."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import pandas as pd
import pyarrow as pa
from dask.delayed import Delayed
from dask.sizeof import sizeof

from inputfns.errors import InputError
from inputfns.shards import frames
from inputfns.shards.scheduling import client_for, compute, task
from inputfns.sources.scratch import Scratch


@dataclasses.dataclass(frozen=True)
class ShardPlan:
    """The tasks of some shards, and what is known without running them."""

    parts: list[Delayed]
    names: list[str]
    rows: list[int] | None = None
    """Known only if the parts are DataFrames that are the same on every run."""
    client: Any = None
    """The client whose workers hold rows that the parts need."""

    def frames(self) -> list[Delayed]:
        return self.parts if self.rows is not None else self.each(frames.as_frame, self.parts)

    def each(
        self, function: Callable[..., Any], parts: Sequence[Delayed] | None = None, **settings: Any
    ) -> list[Delayed]:
        """Return a task `function(frame, name=..., **settings)` for each shard."""
        named = zip(self.frames() if parts is None else parts, self.names, strict=True)
        return [task(function, part, name=name, **settings) for part, name in named]

    def compute(self, tasks: Sequence[Delayed]) -> list[Any]:
        return compute(tasks, client_for(self.client))


def shard_names(count: int) -> list[str]:
    return [f"shard {number}" for number in range(count)]


@dataclasses.dataclass(frozen=True)
class Persisted:
    """A result that stays on a worker, and the little that the driver learns of it."""

    values: Sequence[Any]
    digest: str
    summary: Any

    def __sizeof__(self) -> int:
        """Dask goes by this to spill results to disk, and to move tasks rather than data."""
        return sum(v.nbytes if isinstance(v, pa.RecordBatch) else sizeof(v) for v in self.values)


def _receipt(run: Persisted) -> tuple[str, Any]:
    return run.digest, run.summary


def pin(runs: Sequence[Delayed], client: Any) -> tuple[list[Delayed], list[str], list[Any]]:
    """Keep each Run on the cluster. Returns them, their digests and their summaries."""
    held = client.persist(list(runs))
    receipts = compute([task(_receipt, run) for run in held], client)
    return held, [each[0] for each in receipts], [each[1] for each in receipts]


def pinned(run: Persisted, digest: str, name: str) -> Sequence[Any]:
    """Return the values. Dask makes a lost Run again, which is right only if it is equal."""
    if run.digest != digest:
        raise InputError(
            f"{name} was lost with its worker, and making it again gave other rows, so rows could "
            "repeat or leak from one part of a split into another.",
            "Start again, and give random functions a seed, or save their result with to_parquet() "
            "and read that.",
        )
    return run.values


def _pick(run: Persisted, digest: str, name: str, index: int) -> Any:
    return pinned(run, digest, name)[index]


class Spilled:
    """A value in the scratch file. It travels to a worker alone, without the rest of the file."""

    def __init__(self, value: Any, scratch: Scratch) -> None:
        data = pa.array([cloudpickle.dumps(value)], pa.large_binary())
        self._scratch, self._number = scratch, scratch.add(pa.record_batch([data], ["value"]))

    def _bytes(self) -> bytes:
        return self._scratch.get(self._number)[0][0].as_py()

    def load(self) -> Any:
        return pickle.loads(self._bytes())

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._bytes(),)


def _load(value: Any) -> Any:
    return value.load() if isinstance(value, Spilled) else value


def constant(value: Any) -> Delayed:
    return task(_load, value=value)


def _run(value: Any, name: str, several: bool) -> Persisted:
    values = _values(value, name, several)
    return Persisted(values, frames.digest(values), _lengths(values))


def _keep(value: Any, name: str, several: bool, scratch: Scratch | None) -> tuple[Any, Any]:
    values = _values(value, name, several)
    return [Spilled(each, scratch) if scratch else each for each in values], _lengths(values)


def _values(value: Any, name: str, several: bool) -> Sequence[Any]:
    if several and not (isinstance(value, (list, tuple)) and value):
        raise InputError(
            f"{name} is {type(value).__name__}, and split() needs a list or tuple of parts.",
            "Return one from transform_shard, or use random_split().",
        )
    return value if several else [value]


def _lengths(values: Sequence[Any]) -> list[int | None]:
    return [len(value) if isinstance(value, pd.DataFrame) else None for value in values]


def store(layout: ShardPlan, several: bool = False, in_memory: bool = False) -> list[ShardPlan]:
    """Run the shards now. With `several`, each is a list, and each place in it gets a Layout."""
    client, names = client_for(layout.client), layout.names
    if client is None:
        scratch = None if in_memory else Scratch()
        kept = compute(layout.each(_keep, layout.parts, several=several, scratch=scratch), None)
        lengths = [each[1] for each in kept]
        parts = [[constant(value) for value in each[0]] for each in kept]
    else:
        runs, digests, lengths = pin(layout.each(_run, layout.parts, several=several), client)
        parts = [
            [task(_pick, run, digest=digest, name=name, index=at) for at in range(len(rows))]
            for run, digest, name, rows in zip(runs, digests, names, lengths, strict=True)
        ]
    for name, each in zip(names, parts, strict=True):
        if len(each) != len(parts[0]):
            raise InputError(
                f"{names[0]} has {len(parts[0])} parts but {name} has {len(each)}.",
                "Return as many for every shard, with empty frames where need be.",
            )
    return [
        ShardPlan(list(tasks), names, None if None in rows else list(rows), client)
        for tasks, rows in zip(zip(*parts, strict=True), zip(*lengths, strict=True), strict=True)
    ]


def settled(layout: ShardPlan) -> ShardPlan:
    """Return the shards with known row counts, storing them if another run could differ."""
    if layout.rows is not None:
        return layout
    return store(dataclasses.replace(layout, parts=layout.frames()))[0]
