"""Spends the memory budget on windows, readers and threads. Nothing here changes the order."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Sequence

from inputfns.pipeline.columns.fields import FieldSpec, columns_of
from inputfns.pipeline.order.shuffle_choice import DataSize, reader_allowance
from inputfns.pipeline.order.windows import Windowing
from inputfns.sources.base import SizeEstimate
from inputfns.support.machine import cores

LEAST_LIMIT = 1 << 20
"""No limit in bytes is lower than this, however small the budget."""

_MOST_CHUNK = 4 << 20
_MOST_BLOCK = 8 << 20  # a block costs TensorFlow 1 to 2 ms, whatever its size
_MOST_COPIED_BLOCK = 4 << 20  # TensorFlow copies text and lists, some of them twice
_MOST_UNSHUFFLED_WINDOW = 32 << 20
_MOST_GROUP_READER = 32 << 20


@dataclasses.dataclass(frozen=True)
class ColumnGroup:
    """Columns that are decoded together, apart from the others."""

    indices: Sequence[int]
    """The indices of its fields among all the fields."""
    fields: Sequence[FieldSpec]
    chunk_rows: int


@dataclasses.dataclass(frozen=True)
class Sizes:
    windowing: Windowing | None
    """None if all the data is held, or can be picked from where it lies."""
    groups: Sequence[ColumnGroup]
    threads: int
    spills: bool
    """Whether a piece is decoded at once, and its later rows wait in scratch space."""
    most_cursors: float
    """How many half-read pieces, of one column group each, may stay open."""
    budget: int
    disk_budget: int

    def share(self, fraction: float) -> int:
        return max(int(fraction * self.budget), LEAST_LIMIT)


class Allowance:
    """Bytes that several threads spend."""

    def __init__(self, size: int) -> None:
        self._left, self._lock = size, threading.Lock()

    def spend(self, size: int) -> bool:
        """Take so many bytes, unless fewer are left."""
        with self._lock:
            if is_enough := size <= self._left:
                self._left -= size
            return is_enough


def block_bytes(budget: int, fields: Sequence[FieldSpec]) -> int:
    """Return the size of a block. Up to five are under way at a time."""
    if all(field.is_array for field in fields):
        return min(budget // 32, _MOST_BLOCK)
    if all(field.is_array or field.is_coded for field in fields):  # only one is ever text
        return min(budget // 16, 2 * _MOST_BLOCK)
    return min(budget // 32, _MOST_COPIED_BLOCK)


def unshuffled_windowing(data: DataSize, budget: int) -> Windowing | None:
    window = min(0.35 * budget, _MOST_UNSHUFFLED_WINDOW)
    return None if data.total_bytes <= window else Windowing(data.rows_in(window), 1)


def choose_sizes(
    fields: Sequence[FieldSpec],
    data: DataSize,
    estimate: SizeEstimate,
    windowing: Windowing | None,
    budget: int,
    disk_budget: int,
) -> Sizes:
    tracks = windowing.tracks if windowing else 1
    reader, least_chunk = (
        data.open_bytes + estimate.buffer_bytes,
        min(budget / 256, data.piece_bytes),
    )
    readers_fit = tracks * (reader + least_chunk) <= reader_allowance(budget)
    if windowing is None:
        spills = False
    elif tracks == 1:
        spills = estimate.is_columnar and not readers_fit
    else:
        spills = windowing.least_tracks is not None or not readers_fit
    spills = spills and disk_budget > 0
    holds_many = tracks > 1 and readers_fit and not spills
    chunk = min(budget / 32, _MOST_CHUNK)
    if windowing and holds_many:  # each open piece holds up to a chunk
        chunk = min(chunk, max(least_chunk, windowing.rows * data.row_bytes / tracks))
    chunk = max(chunk, 1 << 16)
    count = 1 if holds_many else group_count(estimate, budget)
    varying_apart = estimate.is_columnar and not holds_many and data.piece_bytes > _MOST_CHUNK
    groups = column_groups(fields, count, varying_apart, data.row_bytes, chunk)
    reader /= min(count, len(groups))
    threads = max(2 if reader <= budget / 4 else 1, int(0.25 * budget / (reader + chunk)))
    holds_all = not spills and (readers_fit or tracks == 1)
    return Sizes(
        windowing=windowing,
        groups=groups,
        threads=min(threads, cores(), 8),
        spills=spills,
        most_cursors=math.inf if holds_all else 0.35 * budget // (reader + chunk),
        budget=budget,
        disk_budget=disk_budget,
    )


def group_count(estimate: SizeEstimate, budget: int) -> int:
    """Return into how many groups to split the columns, since a reader holds pages of each."""
    if not estimate.is_columnar:
        return 1
    most = min(max(budget / 8, _MOST_CHUNK), _MOST_GROUP_READER)
    return max(math.ceil(((estimate.reader_bytes or 0) + estimate.buffer_bytes) / most), 1)


def column_groups(
    fields: Sequence[FieldSpec],
    count: int,
    varying_apart: bool,
    row_bytes: float,
    chunk_bytes: float,
) -> list[ColumnGroup]:
    """Split the columns about evenly. Those of varying size may get groups of their own."""
    names = columns_of(fields)
    varying = {field.column for field in fields if not field.is_array and not field.is_coded}
    kinds = [names]
    if varying_apart:
        kinds = [[name for name in names if (name in varying) == which] for which in (True, False)]
    size = math.ceil(len(names) / count)
    parts = [kind[at : at + size] for kind in kinds for at in range(0, len(kind), size)]
    group_of = {name: number for number, part in enumerate(parts) for name in part}
    members: list[list[int]] = [[] for _ in parts]
    for index, field in enumerate(fields):
        members[group_of[field.column]].append(index)
    varying_bytes = max(row_bytes - sum(field.row_bytes for field in fields if field.is_array), 0)
    groups = []
    for part, indices in zip(parts, members, strict=True):
        own = [fields[index] for index in indices]
        size = sum(field.row_bytes if field.is_array else 4 for field in own)
        guess = size + varying_bytes * len(varying.intersection(part)) / max(len(varying), 1)
        groups.append(ColumnGroup(indices, own, max(int(chunk_bytes / max(guess, 1)), 1)))
    return groups
