"""A worker's rows for some steps, with the step and lane that each row belongs to.

Random draws and buckets go by step and lane, and so do not depend on the number of workers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.order.permutations import Key, Permutation

BUCKET_STEPS = 64


class StepRows(NamedTuple):
    """Consecutive steps of one cycle. A short step stands alone."""

    key: Key
    """The seed, the salt and the epoch."""
    first: int
    """The first step's number within its cycle."""
    lanes: Sequence[int]
    sizes: np.ndarray
    """[step, lane]: how many rows each has."""
    columns: Columns
    """In that order. Without any row of its own, it holds a spare one for filler to repeat."""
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
    """For runs of `sizes[a, b]` rows stored by b and then a, return the rows by a and then b."""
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
    """Within each run of 64 steps, give each step of a lane rows of like length in one column.

    `worker_rows` is the size of a full step. All lanes take their short, middling and long rows in
    the same steps. Short steps take the longest rows, where they cause the least padding. In a mix,
    rows trade places only within their input, so each batch keeps its shares.
    """
    for (key, number), run in itertools.groupby(_cut_at_runs(stream), _run_of):
        parts = list(run)
        sizes = np.concatenate([part.sizes for part in parts])
        if filled := [part.columns for part in parts if part.rows]:
            columns = ops.join(filled)
            turns = np.arange(BUCKET_STEPS)
            if shuffle:
                turns = Permutation(BUCKET_STEPS, (*key, number, 0, 0)).between(0, BUCKET_STEPS)
            turns = turns[: len(sizes), None] + BUCKET_STEPS * (
                sizes < worker_rows // sizes.shape[1]
            )
            groups = np.repeat(np.indices(sizes.shape)[1], sizes.ravel())
            if inputs := [part.inputs for part in parts if part.inputs is not None]:
                groups += sizes.shape[1] * np.concatenate(inputs)
            by_length = np.lexsort([np.diff(ops.offsets_of(columns[index])), groups])
            order = np.empty_like(by_length)
            order[np.lexsort([np.repeat(turns, sizes.ravel()), groups])] = by_length
        start = 0
        for part in parts:
            own, start = slice(start, start + part.rows), start + part.rows
            yield part._replace(columns=ops.gather(columns, order[own])) if part.rows else part


def _run_of(rows: StepRows) -> tuple[Key, int]:
    return rows.key, rows.first // BUCKET_STEPS


def _cut_at_runs(stream: Iterator[StepRows]) -> Iterator[StepRows]:
    for rows in stream:
        inner = range(BUCKET_STEPS - rows.first % BUCKET_STEPS, len(rows.sizes), BUCKET_STEPS)
        for start, stop in itertools.pairwise([0, *inner, len(rows.sizes)]):
            yield rows.between(start, stop)
