"""A sparse matrix with ids, grouped both by row and by column."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.disk import SpilledCSRBlock
from inputfns.wals.matrices.entries import COLS as COLS, ROWS as ROWS, SIDES as SIDES, Ids

PlacedBlock = tuple[slice, CSRBlock | SpilledCSRBlock]


class SideBlocks(NamedTuple):
    """One shard's canonical blocks, in order, each after the positions that it holds."""

    blocks: Sequence[PlacedBlock]
    cuts: Sequence[int]
    """Where each shard begins, and the last one ends."""


class Matrix:
    """Each side's id table and blocks. A side is ROWS or COLS; the blocks of COLS are transposed.

    A shard has the ids and shape of the whole, and the blocks of its own rows and columns.
    """

    def __init__(
        self,
        ids: Ids,
        sides: Sequence[SideBlocks] | Callable[[], Sequence[SideBlocks]],
        shard: tuple[int, int] = (0, 1),
    ) -> None:
        """`sides` may be a function that builds them when they are first needed."""
        self.ids, self.shard, self._made = ids, shard, sides
        self.shape = (len(ids[ROWS]), len(ids[COLS]))

    @property
    def sides(self) -> Sequence[SideBlocks]:
        if callable(self._made):
            self._made = self._made()
        return self._made

    def blocks(self, side: int, start: int = 0) -> Iterator[tuple[slice, CSRBlock]]:
        """Yield blocks that cover the side in order, each after the positions that it holds.

        Blocks that end before the position `start` are left out.
        """
        for span, held in self.sides[side].blocks:
            if span.stop > start:
                yield span, held.load() if isinstance(held, SpilledCSRBlock) else held

    def counts(self, side: int) -> np.ndarray:
        """Return the number of entries in each row of a side."""
        return np.concatenate([np.diff(held.indptr) for _, held in self.sides[side].blocks])

    def batch_edges(self, side: int, batch_size: int | None) -> np.ndarray:
        """Return where each batch begins, and the last one ends. All shards have as many."""
        cuts, (index, count) = self.sides[side].cuts, self.shard
        start, stop = cuts[index : index + 2]
        if count == 1:
            return np.r_[np.arange(start, stop, batch_size or stop), stop]
        batches = -(-int(np.diff(cuts).max()) // batch_size) if batch_size else 1
        return start + np.arange(batches + 1, dtype=np.int64) * (stop - start) // batches
