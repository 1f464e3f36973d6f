"""The batches of a sweep, and how a `wals_input_fn` gives them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.matrix import Matrix


class Piece(NamedTuple):
    """Whole rows to solve. A batch may come in several pieces, of which the last ends its step."""

    rows: np.ndarray | slice
    block: CSRBlock
    ends_step: bool


class EndOfInput(Exception):
    """The input ran out in mid-sweep, and is not to be read again."""


class SweepReader(Protocol):
    """A source of sweeps."""

    def pieces(self, side: int, done: np.ndarray) -> Iterator[Piece]:
        """Yield the rows of a side that `done` does not mark. The caller marks each piece's."""

    def counts(self, side: int) -> np.ndarray:
        """Return the entries in each row of a side, after a sweep of the other."""


class MatrixSweepReader:
    """Cuts a matrix into batches of `batch_size` rows. None makes each side one batch."""

    def __init__(self, matrix: Matrix, batch_size: int | None) -> None:
        self._matrix, self._batch_size = matrix, batch_size
        self.counts = functools.cache(matrix.counts)

    def pieces(self, side: int, done: np.ndarray) -> Iterator[Piece]:
        size = len(done)
        step = self._batch_size or size
        for span, block in self._matrix.blocks(side, int(np.argmin(done))):
            for run in unsolved_spans(done, span):
                start = run.start
                while start < run.stop:
                    batch_end = min(start - start % step + step, size)
                    stop = min(batch_end, run.stop)
                    part = block.slice(start - span.start, stop - span.start)
                    yield Piece(slice(start, stop), part, bool(done[stop:batch_end].all()))
                    start = stop


def unsolved_spans(done: np.ndarray, span: slice) -> list[slice]:
    """Return the runs of rows in a span that are not done."""
    changes = span.start + np.flatnonzero(np.diff(done[span], prepend=True, append=True))
    return [slice(*pair) for pair in changes.reshape(-1, 2).tolist()]
