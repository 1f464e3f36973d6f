"""Collects the lanes' rows until they make whole steps.

Only numbers are moved here. The rows themselves are gathered later, by whichever thread is free.

A lane yields parts that end wherever a window does, whereas a block needs the same whole steps from
every lane. So the thread that drives the pass queues each lane's parts, and cuts them at the ends
of steps. Sizes and timing decide how many steps make a block, but never which rows a step has.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.order.plan import LaneRows, Plan, StepRange

Gather = Callable[[], Columns]
"""Returns some rows. It may be called on any thread."""


class Part(NamedTuple):
    """Rows on their way to a block. `take(start, stop)` gives them, or any stretch of them."""

    take: Callable[[int, int], Columns]
    start: int
    stop: int
    varying_bytes: int
    """An upper bound on the bytes of their text and lists."""


def ready_part(columns: Columns, varying_bytes: int) -> Part:
    """Return a part of rows that are gathered already."""
    return Part(functools.partial(ops.between, columns), 0, len(columns[0]), varying_bytes)


class Lane(Protocol):
    """Gives one lane's rows as parts, in their planned order."""

    def parts(self, wanted: LaneRows) -> Iterator[Part]: ...

    def close(self) -> None: ...


class RowQueue:
    """One lane's next rows. It holds fewer if they are larger than planned, or slow to come."""

    def __init__(self, parts: Iterator[Part], most_bytes: int, most_seconds: float) -> None:
        self._coming, self._most_bytes, self._most_seconds = parts, most_bytes, most_seconds
        self._parts: collections.deque[Part] = collections.deque()
        self._rows = self._bytes = 0

    def fill(self, least_rows: int) -> int:
        """Fetch `least_rows` rows, and more while bytes and time allow. Return the rows held."""
        deadline = time.monotonic() + self._most_seconds
        while self._rows < least_rows or (
            self._bytes < self._most_bytes and time.monotonic() < deadline
        ):
            if (part := next(self._coming, None)) is None:
                break
            self._parts.append(part)
            self._rows += part.stop - part.start
            self._bytes += part.varying_bytes
        return self._rows

    def take(self, rows: int) -> Iterator[Gather]:
        """Remove the first `rows` rows, and yield the functions that gather them.

        A part that reaches further is cut, and its bytes are divided in proportion.
        """
        self._rows -= rows
        while rows:
            take, start, stop, size = self._parts.popleft()
            if stop - start > rows:
                rest = size * (stop - start - rows) // (stop - start)
                self._parts.appendleft(Part(take, start + rows, stop, rest))
                stop, size = start + rows, size - rest
            self._bytes -= size
            rows -= stop - start
            yield functools.partial(take, start, stop)


class OpenLanes:
    """The lanes that one worker reads of one input."""

    def __init__(
        self, plan: Plan, lanes: Mapping[int, Lane], part_bytes: int, seconds: float = math.inf
    ) -> None:
        """After so many `seconds`, the steps that are complete go on without waiting for more."""
        self._plan, self._lanes, self._part_bytes, self._seconds = plan, lanes, part_bytes, seconds

    def queue(self, lane: int, steps: StepRange) -> RowQueue:
        """Return a lane's rows at these positions. Ranges must be asked for in order."""
        parts = map(self._lanes[lane].parts, self._plan.lane_rows(lane, steps))
        return RowQueue(itertools.chain.from_iterable(parts), self._part_bytes // 2, self._seconds)

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.close()


def take_steps(
    queues: Sequence[RowQueue], sizes: np.ndarray
) -> Iterator[tuple[np.ndarray, list[list[Gather]]]]:
    """Take `sizes[step, queue]` rows from the queues, as many steps at a time as they all hold.

    It yields the sizes of those steps, and for each queue the functions that gather its rows. If
    two queues each give 2 rows a step, and hold 7 and 4 rows, the next yield has 2 steps.
    """
    while len(sizes):
        ends = np.cumsum(sizes, axis=0)
        held = [queue.fill(rows) for queue, rows in zip(queues, sizes[0].tolist(), strict=True)]
        steps = max(int((ends <= held).all(axis=1).sum()), 1)
        totals = zip(queues, ends[steps - 1].tolist(), strict=True)
        yield sizes[:steps], [list(queue.take(rows)) for queue, rows in totals]
        sizes = sizes[steps:]
