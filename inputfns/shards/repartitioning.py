"""Moves rows between shards, for `repartition`, `partition_by` and `random_split`.

`evenly`, `by_keys` and `at_random` each turn one `ShardPlan` into another, on the driver. Several
new shards draw on the same old one, and must all see the same rows in it, or a row could be
repeated or lost. So shards that could come out differently when run again are stored first.
"""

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

_MAX_FAN_OUT = 16  # the most buckets that `by_keys` cuts a shard into, except in its last round


def even_bounds(rows: int, count: int) -> list[tuple[int, int]]:
    """Return the start and stop of `count` stretches of rows whose lengths differ by at most 1.

    10 rows in 3 stretches give `[(0, 3), (3, 6), (6, 10)]`.
    """
    return list(itertools.pairwise(rows * number // count for number in range(count + 1)))


def grouped(items: Sequence[T], sizes: Sequence[float], most: int) -> Iterator[Sequence[T]]:
    """Yield groups of neighbouring items. A group ends as soon as its size reaches `most`.

    So a group may exceed `most`. With `most=5`, items of the sizes 3, 3, 5 and 1 are grouped as (3,
    3), (5) and (1).
    """
    start, size = 0, 0.0
    for end, item_size in enumerate(sizes, 1):
        size += item_size
        if size >= most or end == len(items):
            yield items[start:end]
            start, size = end, 0.0


def _cut(frame: pd.DataFrame, start: int, stop: int) -> pd.DataFrame:
    return frame.iloc[start:stop]


def evenly(plan: ShardPlan, count: int) -> ShardPlan:
    """Return a plan of the same rows, in order, in `count` shards of about equal length.

    Old shards of 4 and 6 rows become three of 3, 3 and 4. The second of these is the last row of
    old shard 0, followed by the first two rows of old shard 1.
    """
    plan = with_row_counts(plan)
    starts = plan.starts()
    bounds = even_bounds(starts[-1], count)
    parts = []
    for start, stop in bounds:
        # The old shards from `first` up to `end` overlap this one. An empty new shard still takes a
        # cut of one of them, to get the columns.
        first = min(int(np.searchsorted(starts, start, "right")), len(plan.parts)) - 1
        end = max(int(np.searchsorted(starts, stop)), first + 1)
        cuts = [
            task(_cut, plan.parts[old], start=max(start - starts[old], 0), stop=stop - starts[old])
            for old in range(first, end)
        ]
        parts.append(task(frames.stacked, *cuts, names=plan.names[first:end]))
    rows = [stop - start for start, stop in bounds]
    return ShardPlan(parts, shard_names(count), rows, plan.client)


def by_keys(plan: ShardPlan, keys: Sequence[Hashable], count: int) -> ShardPlan:
    """Return a plan of `count` shards, in which rows with equal keys share a shard.

    The hash of a row's keys gives the number of its new shard. To cut every old shard into a bucket
    for every new one would be quadratic, so rows move in rounds. A *group* is a range of new
    shards, with the shards that now hold their rows. A round cuts each group's range into a few,
    splits its shards to match, stores the buckets, and joins those of neighbouring shards.

    Take 100 old and 100 new shards. The first round cuts each old shard into 10 buckets, for the
    new shards 0 to 9, 10 to 19 and so on. Joining 10 neighbours at a time leaves 10 groups of 10
    shards. The second round cuts each of those shards into 10 buckets, and joins all that are for
    the same new shard. That makes 2,000 buckets in place of 10,000.
    """
    rounds = 1
    while _MAX_FAN_OUT**rounds < min(count, len(plan.parts)):
        rounds += 1
    fan_out = math.ceil(min(count, len(plan.parts)) ** (1 / rounds))
    # Each group is the numbers of its new shards, and a plan of the shards that hold their rows.
    groups = [(range(count), plan.with_parts(plan.frames()))]
    for rounds_left in reversed(range(rounds)):
        cut_groups: list[tuple[range, ShardPlan]] = []
        for numbers, group in groups:
            cuts = min(fan_out, len(numbers)) if rounds_left else len(numbers)
            ranges = [numbers[start:stop] for start, stop in even_bounds(len(numbers), cuts)]
            edges = [each.start for each in ranges]
            split = group.each(_buckets, group.parts, keys=keys, count=count, edges=edges)
            buckets = persist(group.with_parts(split), several=True)
            # The last round joins all the buckets of a new shard, so each group ends as one shard.
            join_count = fan_out if rounds_left else len(group.parts)
            cut_groups += zip(ranges, (_joined(each, join_count) for each in buckets), strict=True)
        groups = cut_groups
    parts, rows = [each.parts[0] for _, each in groups], [each.starts()[-1] for _, each in groups]
    return ShardPlan(parts, shard_names(count), rows, groups[0][1].client)


def _buckets(
    frame: pd.DataFrame, keys: Sequence[Hashable], count: int, edges: Sequence[int], name: str
) -> list[pd.DataFrame]:
    """Return the frame's rows in one bucket for each of `edges`, in their old order.

    A row's keys are hashed to the number of a new shard, below `count`. Each edge is the first
    number of a bucket. With `count=6` and the edges `[0, 2, 4]`, a row that hashes to 3 goes into
    the second bucket. `name` is the shard's, for messages.
    """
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
    """Return a uint64 for each cell, and 0 for a null.

    Equal values hash alike whatever their dtype, since 1 in one shard may be 1.0 in the next. So
    numbers are hashed as float64, and all else by its text.
    """
    codes, values = pd.factorize(column)
    if values.dtype.kind in "biuf":
        value_hashes = _number_hashes(values.to_numpy(np.float64))
    else:
        cells = np.asarray(values.astype(object))
        value_hashes = pd.util.hash_array(
            np.array(list(map(_text, cells)), object), categorize=False
        )
        numeric = np.array([isinstance(v, (int, float, np.number, np.bool_)) for v in cells], bool)
        value_hashes[numeric] = _number_hashes(cells[numeric].astype(np.float64))
    return np.append(value_hashes, np.uint64(0))[codes]  # a null has the code -1


def _number_hashes(values: np.ndarray) -> np.ndarray:
    return pd.util.hash_array(values + 0.0)  # -0.0 becomes 0.0


def _text(value: Any) -> str:
    """Return the text to hash. One instant has the same text in every time zone."""
    is_zoned = isinstance(value, pd.Timestamp) and value.tz is not None
    return str(value.tz_convert("UTC") if is_zoned else value)


def _joined(plan: ShardPlan, step: int) -> ShardPlan:
    """Return a plan in which every `step` neighbouring shards are joined into one.

    The row counts of `plan` must be known. Each joined shard takes the name of its first.
    """
    starts, count = plan.starts(), len(plan.parts)
    groups = [slice(at, min(at + step, count)) for at in range(0, count, step)]
    parts = [task(frames.stacked, *plan.parts[group], names=plan.names[group]) for group in groups]
    rows = [starts[group.stop] - starts[group.start] for group in groups]
    return ShardPlan(parts, [plan.names[group.start] for group in groups], rows, plan.client)


def _draw(frame: pd.DataFrame, first: int, seed: int, low: float, high: float) -> pd.DataFrame:
    """Return the rows whose draw is at least `low` and below `high`.

    `first` is the number of the frame's first row among all rows. Row n draws the generator's nth
    raw number, which NumPy keeps the same in all releases. So the draws do not depend on how the
    rows are cut into shards.
    """
    generator = np.random.PCG64(seed)
    generator.advance(first)
    # The top 53 of the 64 bits fit a float64 exactly, and give a number from 0 up to 1.
    draws = (generator.random_raw(len(frame)) >> np.uint64(11)) / 2**53
    return frame[(low <= draws) & (draws < high)]


def at_random(plan: ShardPlan, seed: int, low: float, high: float) -> ShardPlan:
    """Return a plan of the rows whose draw, from 0 up to 1, is in this range.

    The row counts of `plan` must be known.
    """
    parts = [
        task(_draw, part, first=first, seed=seed, low=low, high=high)
        for part, first in zip(plan.parts, plan.starts(), strict=False)
    ]
    return plan.with_parts(parts)
