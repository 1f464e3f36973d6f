"""Moves rows between shards. Each function first stores shards that another run could change."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from inputfns.shards import frames
from inputfns.shards.persisting import ShardPlan, settled, shard_names, store
from inputfns.shards.scheduling import task

_MOST_WAYS = 16


def even_bounds(rows: int, count: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise(rows * number // count for number in range(count + 1)))


def grouped(items: Sequence[Any], sizes: Sequence[float], most: int) -> Iterator[Sequence[Any]]:
    """Yield runs of items, each of which ends once it reaches the size `most`."""
    start, size = 0, 0.0
    for end, each in enumerate(sizes, 1):
        size += each
        if size >= most or end == len(items):
            yield items[start:end]
            start, size = end, 0.0


def starts_of(layout: ShardPlan) -> list[int]:
    """Return the number of each shard's first row, and then the total."""
    assert layout.rows is not None
    return [0, *itertools.accumulate(layout.rows)]


def _cut(frame: pd.DataFrame, start: int, stop: int) -> pd.DataFrame:
    return frame.iloc[start:stop]


def evenly(layout: ShardPlan, count: int) -> ShardPlan:
    layout = settled(layout)
    starts = starts_of(layout)
    bounds = even_bounds(starts[-1], count)
    parts = []
    for start, stop in bounds:
        first = min(int(np.searchsorted(starts, start, "right")), len(layout.parts)) - 1
        end = max(int(np.searchsorted(starts, stop)), first + 1)
        cuts = [
            task(_cut, layout.parts[at], start=max(start - starts[at], 0), stop=stop - starts[at])
            for at in range(first, end)
        ]
        parts.append(task(frames.stacked, *cuts, names=layout.names[first:end]))
    rows = [stop - start for start, stop in bounds]
    return ShardPlan(parts, shard_names(count), rows, layout.client)


def by_keys(layout: ShardPlan, keys: Sequence[Any], count: int) -> ShardPlan:
    """Deal in rounds, as a piece from every shard for every new shard would be quadratic.

    A round cuts each range of new shards into a few, and joins as many neighbouring old shards.
    """
    rounds = 1
    while _MOST_WAYS**rounds < min(count, len(layout.parts)):
        rounds += 1
    ways = math.ceil(min(count, len(layout.parts)) ** (1 / rounds))
    groups = [(range(count), dataclasses.replace(layout, parts=layout.frames(), rows=None))]
    for left in reversed(range(rounds)):
        cut_groups: list[tuple[range, ShardPlan]] = []
        for numbers, group in groups:
            bounds = even_bounds(len(numbers), min(ways, len(numbers)) if left else len(numbers))
            ranges = [numbers[start:stop] for start, stop in bounds]
            edges = [each.start for each in ranges]
            dealt = group.each(frames.buckets, group.parts, keys=keys, count=count, edges=edges)
            buckets = store(dataclasses.replace(group, parts=dealt, rows=None), several=True)
            step = ways if left else len(group.parts)
            cut_groups += zip(ranges, (_joined(each, step) for each in buckets), strict=True)
        groups = cut_groups
    parts, rows = [each.parts[0] for _, each in groups], [starts_of(each)[-1] for _, each in groups]
    return ShardPlan(parts, shard_names(count), rows, groups[0][1].client)


def _joined(layout: ShardPlan, step: int) -> ShardPlan:
    """Join each run of so many shards."""
    starts, count = starts_of(layout), len(layout.parts)
    runs = [slice(at, min(at + step, count)) for at in range(0, count, step)]
    parts = [task(frames.stacked, *layout.parts[run], names=layout.names[run]) for run in runs]
    rows = [starts[run.stop] - starts[run.start] for run in runs]
    return ShardPlan(parts, [layout.names[run.start] for run in runs], rows, layout.client)


def _draw(frame: pd.DataFrame, first: int, seed: int, low: float, high: float) -> pd.DataFrame:
    """Row n gets the generator's nth raw number, which NumPy keeps the same in all releases."""
    generator = np.random.PCG64(seed)
    generator.advance(first)
    draws = (generator.random_raw(len(frame)) >> np.uint64(11)) / 2**53
    return frame[(low <= draws) & (draws < high)]


def at_random(layout: ShardPlan, seed: int, low: float, high: float) -> ShardPlan:
    """Keep the rows of settled shards whose draw, from 0 up to 1, is in this range."""
    parts = [
        task(_draw, part, first=first, seed=seed, low=low, high=high)
        for part, first in zip(layout.parts, starts_of(layout), strict=False)
    ]
    return dataclasses.replace(layout, parts=parts, rows=None)
