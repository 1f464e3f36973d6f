"""Collects parts until they make whole steps."""

from __future__ import annotations

import collections
import time
from collections.abc import Iterator, Sequence

import numpy as np

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.shuffle.window import Part


class RowQueue:
    """One lane's next rows. Where they are larger than planned or slow, fewer are held."""

    def __init__(self, parts: Iterator[Part], most_bytes: int, most_seconds: float) -> None:
        self._coming, self._most_bytes, self._most_seconds = parts, most_bytes, most_seconds
        self._parts: collections.deque[Part] = collections.deque()
        self._rows = self._bytes = 0

    def fill(self, least_rows: int) -> int:
        """Fetch at least so many rows, and more while they are small. Returns the rows held."""
        deadline = time.monotonic() + self._most_seconds
        while self._rows < least_rows or (
            self._bytes < self._most_bytes and time.monotonic() < deadline
        ):
            if (part := next(self._coming, None)) is None:
                break
            self._parts.append(part)
            self._rows += len(part.columns[0])
            self._bytes += part.varying_bytes
        return self._rows

    def take(self, rows: int) -> Iterator[Columns]:
        self._rows -= rows
        while rows:
            columns, size = self._parts.popleft()
            held = len(columns[0])
            if held > rows:
                rest = Part(ops.between(columns, rows, held), size * (held - rows) // held)
                self._parts.appendleft(rest)
                columns, size = ops.between(columns, 0, rows), size - rest.varying_bytes
            self._bytes -= size
            rows -= min(held, rows)
            yield columns


def take_steps(
    queues: Sequence[RowQueue], sizes: np.ndarray
) -> Iterator[tuple[np.ndarray, list[list[Columns]]]]:
    """Take `sizes[step, queue]` rows, as many steps at a time as all the queues hold.

    Yields the sizes of those steps, and each queue's parts.
    """
    while len(sizes):
        ends = np.cumsum(sizes, axis=0)
        held = [queue.fill(rows) for queue, rows in zip(queues, sizes[0].tolist(), strict=True)]
        steps = max(int((ends <= held).all(axis=1).sum()), 1)
        totals = zip(queues, ends[steps - 1].tolist(), strict=True)
        yield sizes[:steps], [list(queue.take(rows)) for queue, rows in totals]
        sizes = sizes[steps:]
