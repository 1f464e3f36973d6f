"""Moves rows between shards. Shards that another run could change are persisted first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from inputfns.errors import InputError
from inputfns.shards import frames
from inputfns.shards.persisting import ShardPlan, persist, shard_names, with_row_counts
from inputfns.shards.scheduling import task

T = TypeVar("T")

_MAX_FAN_OUT = 16


def even_bounds(rows: int, count: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise(rows * number // count for number in range(count + 1)))


def grouped(items: Sequence[T], sizes: Sequence[float], most: int) -> Iterator[Sequence[T]]:
    """Yield runs of items, each of which ends once it reaches the size `most`."""
    start, size = 0, 0.0
    for end, each in enumerate(sizes, 1):
        size += each
        if size >= most or end == len(items):
            yield items[start:end]
            start, size = end, 0.0


def _cut(frame: pd.DataFrame, start: int, stop: int) -> pd.DataFrame:
    return frame.iloc[start:stop]


def evenly(plan: ShardPlan, count: int) -> ShardPlan:
    plan = with_row_counts(plan)
    starts = plan.starts()
    bounds = even_bounds(starts[-1], count)
    parts = []
    for start, stop in bounds:
        first = min(int(np.searchsorted(starts, start, "right")), len(plan.parts)) - 1
        end = max(int(np.searchsorted(starts, stop)), first + 1)
        cuts = [
            task(_cut, plan.parts[at], start=max(start - starts[at], 0), stop=stop - starts[at])
            for at in range(first, end)
        ]
        parts.append(task(frames.stacked, *cuts, names=plan.names[first:end]))
    rows = [stop - start for start, stop in bounds]
    return ShardPlan(parts, shard_names(count), rows, plan.client)


def by_keys(plan: ShardPlan, keys: Sequence[Hashable], count: int) -> ShardPlan:
    """Hash-partition in rounds, as a piece of every shard for every new one would be quadratic.

    A round cuts each range of new shards into a few, and joins as many neighbouring old shards.
    """
    rounds = 1
    while _MAX_FAN_OUT**rounds < min(count, len(plan.parts)):
        rounds += 1
    fan_out = math.ceil(min(count, len(plan.parts)) ** (1 / rounds))
    groups = [(range(count), plan.with_parts(plan.frames()))]
    for rounds_left in reversed(range(rounds)):
        cut_groups: list[tuple[range, ShardPlan]] = []
        for numbers, group in groups:
            cuts = min(fan_out, len(numbers)) if rounds_left else len(numbers)
            ranges = [numbers[start:stop] for start, stop in even_bounds(len(numbers), cuts)]
            edges = [each.start for each in ranges]
            split = group.each(_buckets, group.parts, keys=keys, count=count, edges=edges)
            buckets = persist(group.with_parts(split), several=True)
            step = fan_out if rounds_left else len(group.parts)
            cut_groups += zip(ranges, (_joined(each, step) for each in buckets), strict=True)
        groups = cut_groups
    parts, rows = [each.parts[0] for _, each in groups], [each.starts()[-1] for _, each in groups]
    return ShardPlan(parts, shard_names(count), rows, groups[0][1].client)


def _buckets(
    frame: pd.DataFrame, keys: Sequence[Hashable], count: int, edges: Sequence[int], name: str
) -> list[pd.DataFrame]:
    """Hash each row's keys to a number below `count`, and split the rows at those `edges`."""
    hashes = np.zeros(len(frame), np.uint64)
    for key in keys:
        column = frames.column_of(frame, key, name)
        try:
            hashes = pd.util.hash_array(hashes ^ _hashes(column))
        except TypeError as error:
            raise InputError(
                f"column {key!r} of {name} cannot be a key: {error}.", "Use numbers, text or dates."
            ) from error
    bucket = (hashes % np.uint64(count)).astype(np.int64)
    bucket = np.searchsorted(edges, bucket, side="right") - 1
    ends = np.cumsum(np.bincount(bucket, minlength=len(edges)))
    return [frame.take(rows) for rows in np.split(np.argsort(bucket, kind="stable"), ends[:-1])]


def _hashes(column: pd.Series) -> np.ndarray:
    """Equal values hash alike whatever their dtype: 1 in one shard may be 1.0 in the next."""
    codes, values = pd.factorize(column)
    if values.dtype.kind in "biuf":
        found = _number_hashes(values.to_numpy(np.float64))
    else:
        cells = np.asarray(values.astype(object))
        found = pd.util.hash_array(np.array(list(map(_text, cells)), object), categorize=False)
        numeric = np.array([isinstance(v, (int, float, np.number, np.bool_)) for v in cells], bool)
        found[numeric] = _number_hashes(cells[numeric].astype(np.float64))
    return np.append(found, np.uint64(0))[codes]  # a null has the code -1


def _number_hashes(values: np.ndarray) -> np.ndarray:
    return pd.util.hash_array(values + 0.0)  # -0.0 becomes 0.0


def _text(value: Any) -> str:
    is_zoned = isinstance(value, pd.Timestamp) and value.tz is not None
    return str(value.tz_convert("UTC") if is_zoned else value)


def _joined(plan: ShardPlan, step: int) -> ShardPlan:
    """Join each run of so many shards."""
    starts, count = plan.starts(), len(plan.parts)
    runs = [slice(at, min(at + step, count)) for at in range(0, count, step)]
    parts = [task(frames.stacked, *plan.parts[run], names=plan.names[run]) for run in runs]
    rows = [starts[run.stop] - starts[run.start] for run in runs]
    return ShardPlan(parts, [plan.names[run.start] for run in runs], rows, plan.client)


def _draw(frame: pd.DataFrame, first: int, seed: int, low: float, high: float) -> pd.DataFrame:
    """Row n gets the generator's nth raw number, which NumPy keeps the same in all releases."""
    generator = np.random.PCG64(seed)
    generator.advance(first)
    draws = (generator.random_raw(len(frame)) >> np.uint64(11)) / 2**53
    return frame[(low <= draws) & (draws < high)]


def at_random(plan: ShardPlan, seed: int, low: float, high: float) -> ShardPlan:
    """Keep the rows whose draw, from 0 up to 1, is in this range. Row counts must be known."""
    parts = [
        task(_draw, part, first=first, seed=seed, low=low, high=high)
        for part, first in zip(plan.parts, plan.starts(), strict=False)
    ]
    return plan.with_parts(parts)
