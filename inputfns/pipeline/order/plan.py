"""Who reads which rows when, in integers only.

A *cycle* is an epoch or, when tails are carried, the whole run. Its rows take the positions
0, 1, 2, ... and each step covers the next global batch of positions. They are assigned round
robin: position p goes to lane p % lanes, and lane l to worker l % workers. So any stretch of
positions is shared evenly among any number of workers that divides the lanes, and every worker can
work out its part alone. Which row stands at a lane's n-th position is up to the shuffle.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from inputfns.errors import InputError

FIRST_RANGE_STEPS = 8  # ranges of steps grow from this size, so that the first batch comes soon


class StepRange(NamedTuple):
    """Consecutive steps of one size: the positions from `start` up to `stop` of a cycle."""

    cycle: int
    first: int
    """The first step's number within the cycle."""
    steps: int
    start: int
    stop: int


class LaneRows(NamedTuple):
    """The rows from `start` up to `stop` among those that one lane has in an epoch."""

    epoch: int
    start: int
    stop: int


def round_robin_count(items: int, taker: int, takers: int) -> int:
    """Return how many of the first `items` go to `taker` when all take one in turn."""
    return (items - taker + takers - 1) // takers


@dataclasses.dataclass(frozen=True)
class Plan:
    """The steps of a run over a known number of rows. Making one raises if they cannot be dealt."""

    rows: int
    batch_size: int
    remainder: str
    epochs: int | None
    workers: int
    replicas: int
    """Replicas that each worker feeds. A step is one batch for each."""
    lanes: int
    carried_rows: int | None = None
    """The rows of all epochs when tails are carried, if that is not `rows` times `epochs`."""

    def __post_init__(self) -> None:
        if self.lanes % self.workers or self.global_batch % self.lanes:
            raise InputError(
                f"lanes={self.lanes} must be a multiple of the shard count, {self.workers}, and "
                f"divide the global batch, {self.global_batch}.",
                "Change lanes or batch_size.",
            )
        if self.rows == 0:
            if self.epochs is None:
                raise InputError(
                    "there are no rows, so num_epochs=None would wait for ever.",
                    "Check the data, the filters and nulls='drop'.",
                )
        elif self.cycle_steps == 0:
            raise InputError(
                f"remainder='drop' would drop all {self.rows:,} rows: a step takes "
                f"{self.global_batch:,}.",
                "Lower batch_size, or pass remainder='pad'.",
            )
        elif self.remainder in ("keep", "carry") and self._last_step_rows < self._batches:
            raise InputError(
                f"{self._cycle_rows:,} rows in batches of {self.batch_size:,} cannot give each of "
                f"{self._batches} replicas the same number of batches, none of them empty.",
                "Pass remainder='pad', which fills up with rows of weight 0.",
            )

    @property
    def _batches(self) -> int:
        """How many batches make one step, over all workers."""
        return self.workers * self.replicas

    @property
    def global_batch(self) -> int:
        return self.batch_size * self._batches

    @property
    def steps_per_epoch(self) -> int:
        if self.remainder == "drop":
            return self.rows // self.global_batch
        return -(-self.rows // self.global_batch)

    @functools.cached_property
    def _cycle_rows(self) -> int | None:
        """The rows that one cycle delivers, or None if it never ends."""
        if self.remainder == "carry":
            return None if self.epochs is None else self.carried_rows or self.rows * self.epochs
        return self.steps_per_epoch * self.global_batch if self.remainder == "drop" else self.rows

    @functools.cached_property
    def cycle_steps(self) -> int | None:
        return None if self._cycle_rows is None else -(-self._cycle_rows // self.global_batch)

    @property
    def total_steps(self) -> int | None:
        if self.epochs is None:
            return None
        return self.cycle_steps if self.remainder == "carry" else self.steps_per_epoch * self.epochs

    @property
    def full_steps(self) -> int | None:
        """When tails are carried up to an end: the steps before the short last one."""
        if self.remainder != "carry" or self._cycle_rows is None:
            return None
        return self._cycle_rows // self.global_batch

    @functools.cached_property
    def _last_step_rows(self) -> int:
        """The number of rows in a cycle's last step.

        A last step with too few rows for every lane and replica borrows from the step before it,
        though never more than would make the two equal. With 9 rows, 4 workers and batches of 2,
        the steps have 5 and 4 rows instead of 8 and 1. Under `remainder="pad"`, filler makes
        borrowing needless.
        """
        if self._cycle_rows is None:
            return self.global_batch
        rest = (self._cycle_rows - 1) % self.global_batch + 1
        if self.remainder == "pad" or self.cycle_steps == 1:
            return rest
        return max(rest, min(max(self.lanes, self._batches), (self.global_batch + rest) // 2))

    def _position(self, step: int) -> int:
        """Return the first position of a step, counted within its cycle."""
        if self._cycle_rows is None or self.cycle_steps is None or step < self.cycle_steps - 1:
            return step * self.global_batch
        return self._cycle_rows - (self._last_step_rows if step < self.cycle_steps else 0)

    def rows_before(self, step: int) -> int:
        """Return how many rows all workers together get in the first `step` steps."""
        if self.total_steps is not None:
            step = min(step, self.total_steps)
        cycle, step = divmod(step, self.cycle_steps) if self.cycle_steps else (0, step)
        return cycle * (self._cycle_rows or 0) + self._position(step)

    def step_ranges(self, step: int, most_steps: int) -> Iterator[StepRange]:
        """Yield ranges that cover the run from `step` on.

        They have 8 steps, then 32, and so on up to `most_steps`. None crosses the end of a cycle,
        and a short step is a range of its own.
        """
        limit = FIRST_RANGE_STEPS
        while self.total_steps is None or step < self.total_steps:
            cycle, first = divmod(step, self.cycle_steps) if self.cycle_steps else (0, step)
            steps = min(limit, most_steps)
            if self.cycle_steps is not None:
                steps = min(steps, self.cycle_steps - first)
            start = self._position(first)
            while steps > 1 and self._position(first + steps) - start < steps * self.global_batch:
                steps -= 1
            yield StepRange(cycle, first, steps, start, self._position(first + steps))
            step += steps
            limit = min(limit * 4, most_steps)

    def lanes_of(self, worker: int) -> range:
        return range(worker, self.lanes, self.workers)

    def lane_sizes(self, worker: int, steps: StepRange) -> list[int]:
        """Return how many rows each of a worker's lanes has in one of these steps."""
        return [len(self.lane_range(lane, steps)) // steps.steps for lane in self.lanes_of(worker)]

    def lane_range(self, lane: int, steps: StepRange) -> range:
        """Return which of a lane's rows of the cycle these steps take.

        With 4 lanes, the positions 8 up to 16 hold each lane's rows 2 and 3.
        """
        return range(
            *(round_robin_count(edge, lane, self.lanes) for edge in (steps.start, steps.stop))
        )

    def share(self, lane: int, epoch: int) -> range:
        """Return the part of an epoch's order that a lane owns.

        The lanes own consecutive stretches, each as long as the lane has positions in that epoch.
        With 10 rows and 4 lanes, those have 3, 3, 2 and 2 rows. If tails are carried, the next
        epoch begins at position 10, which is lane 2's, and so they have 2, 2, 3 and 3.
        """
        first = epoch * self.rows if self.remainder == "carry" else 0

        def below(lanes: int) -> int:
            """Count the epoch's positions that fall to the first so many lanes."""
            ends = [divmod(position, self.lanes) for position in (first, first + self.rows)]
            before, after = (rounds * lanes + min(rest, lanes) for rounds, rest in ends)
            return after - before

        return range(below(lane), below(lane + 1))

    def lane_rows(self, lane: int, step_range: StepRange) -> Iterator[LaneRows]:
        """Yield the lane's rows in these steps, epoch by epoch.

        Take 10 rows, 4 lanes and carried tails. Of the positions 8 up to 16, lane 0 has 8 and 12.
        Those are its row 2 of epoch 0, and its row 0 of epoch 1.
        """
        for epoch in range(step_range.start // self.rows, (step_range.stop - 1) // self.rows + 1):
            first = epoch * self.rows  # more than one epoch only when tails are carried
            edges = first, max(step_range.start, first), min(step_range.stop, first + self.rows)
            zero, start, stop = (round_robin_count(edge, lane, self.lanes) for edge in edges)
            if start < stop:
                yield LaneRows(step_range.cycle + epoch, start - zero, stop - zero)
