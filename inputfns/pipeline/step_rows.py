"""A worker's rows for some training steps, with the step and lane that each row belongs to.

A `StepRows` is what a feed yields and what `base.py` makes into a block. Its rows are ordered by
step, and within a step by lane. Random draws and buckets go by step and lane, and so do not depend
on the number of workers. "Step" always means a training step here.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.order.permutations import Key, Permutation

# The rows of this many steps are sorted into buckets together. They are called a bucket group.
BUCKET_STEPS = 64


class StepRows(NamedTuple):
    """Consecutive steps of one cycle. A short step stands alone."""

    key: Key
    """The seed, the salt and the epoch."""
    first: int
    """The first step's number within its cycle."""
    lanes: Sequence[int]
    sizes: np.ndarray
    """How many rows each lane has in each step, with the shape `[step, lane]`."""
    columns: Columns
    """The rows, by step and then by lane. If there are none, a spare row for filler to repeat."""
    inputs: np.ndarray | None = None
    """In a mix, the input that each row comes from."""

    @property
    def rows(self) -> int:
        return int(self.sizes.sum())

    def between(self, start: int, stop: int) -> StepRows:
        """Return some of the steps, counted from the first of these."""
        if stop - start == len(self.sizes):
            return self
        low, high = (int(self.sizes[:end].sum()) for end in (start, stop))
        columns = ops.between(self.columns, low, high)
        inputs = None if self.inputs is None else self.inputs[low:high]
        return self._replace(
            first=self.first + start, sizes=self.sizes[start:stop], columns=columns, inputs=inputs
        )

    def draws(self) -> Iterator[tuple[int, Key]]:
        """Yield the number of rows and the random key of each step and lane that has rows."""
        for (step, lane), size in np.ndenumerate(self.sizes):
            if size:
                yield int(size), (*self.key, self.first + step, self.lanes[lane])


def transposed_order(sizes: np.ndarray) -> np.ndarray:
    """Return the indices that reorder rows from lane by lane to step by step.

    `sizes` has the shape `[step, lane]`. With `[[2, 1], [2, 1]]`, lane 0 has the rows 0 to 3 and
    lane 1 has 4 and 5. The result is `[0, 1, 4, 2, 3, 5]`.
    """
    # Where the rows of each step and lane end now, listed in the new order. Less where they will
    # end, that is how far they move.
    stored_ends = np.cumsum(sizes.T).reshape(sizes.T.shape).T.ravel()
    return np.repeat(stored_ends - np.cumsum(sizes), sizes.ravel()) + np.arange(sizes.sum())


def joined_by_step(lanes: Sequence[Sequence[Callable[[], Columns]]], sizes: np.ndarray) -> Columns:
    """Gather each lane's parts, and join them in the order of `StepRows`."""
    columns = ops.join([gather() for parts in lanes for gather in parts])
    return ops.gather(columns, transposed_order(sizes)) if min(sizes.shape) > 1 else columns


def skipped(stream: Iterator[StepRows], steps: int) -> Iterator[StepRows]:
    """Leave out the first so many steps."""
    for rows in stream:
        count = len(rows.sizes)
        if steps < count:
            yield rows.between(steps, count)
        steps = max(steps - count, 0)


def bucketed(
    stream: Iterator[StepRows], index: int, worker_rows: int, shuffle: bool
) -> Iterator[StepRows]:
    """Yield the same steps, with rows exchanged so that a step's lists have like lengths.

    `index` is the column of lists, and `worker_rows` is the size of a full step. Within each group
    of 64 steps, each lane's rows are sorted by length and dealt out to the steps. Two steps with
    the lengths `[5, 1]` and `[2, 9]` become `[1, 2]` and `[5, 9]`. With `shuffle`, the steps take
    their turns in a random order.

    All lanes take their short, middling and long rows in the same steps. Short steps take the
    longest rows, where they cause the least padding. In a mix, rows are exchanged only within their
    input, so each batch keeps its shares.
    """
    for (key, number), bucket_group in itertools.groupby(
        _cut_at_bucket_groups(stream), _bucket_group_of
    ):
        parts = list(bucket_group)
        sizes = np.concatenate([part.sizes for part in parts])
        if filled := [part.columns for part in parts if part.rows]:
            columns = ops.join(filled)
            turns = np.arange(BUCKET_STEPS)
            if shuffle:
                turns = Permutation(BUCKET_STEPS, (*key, number, 0, 0)).between(0, BUCKET_STEPS)
            # [step, lane]: when each takes its rows. A short step's turn comes after all full ones.
            turns = turns[: len(sizes), None] + BUCKET_STEPS * (
                sizes < worker_rows // sizes.shape[1]
            )
            lane_and_input = np.repeat(np.indices(sizes.shape)[1], sizes.ravel())
            if inputs := [part.inputs for part in parts if part.inputs is not None]:
                lane_and_input += sizes.shape[1] * np.concatenate(inputs)
            by_length = np.lexsort([np.diff(ops.offsets_of(columns[index])), lane_and_input])
            # Within each lane and input, the n-th position by turn gets the n-th shortest row.
            order = np.empty_like(by_length)
            order[np.lexsort([np.repeat(turns, sizes.ravel()), lane_and_input])] = by_length
        start = 0
        for part in parts:
            part_rows, start = slice(start, start + part.rows), start + part.rows
            yield (
                part._replace(columns=ops.gather(columns, order[part_rows])) if part.rows else part
            )


def _bucket_group_of(rows: StepRows) -> tuple[Key, int]:
    """Return what identifies the bucket group in which these steps begin."""
    return rows.key, rows.first // BUCKET_STEPS


def _cut_at_bucket_groups(stream: Iterator[StepRows]) -> Iterator[StepRows]:
    """Yield the same rows, cut so that nothing crosses a border between bucket groups.

    The steps 60 to 69 become 60 to 63, and 64 to 69.
    """
    for rows in stream:
        inner = range(BUCKET_STEPS - rows.first % BUCKET_STEPS, len(rows.sizes), BUCKET_STEPS)
        for start, stop in itertools.pairwise([0, *inner, len(rows.sizes)]):
            yield rows.between(start, stop)
