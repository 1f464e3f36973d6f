"""A sparse matrix with ids, grouped both by row and by column."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inputfns.wals.matrices.csr import CSRBlock, SpilledCSRBlock
from inputfns.wals.matrices.ids import COLS, ROWS, Ids

_HELD_BYTES = 24  # An entry on both sides, with its weight.
_SORTING_BYTES = 128  # An entry while its bucket is sorted, and what the allocator keeps of that.
_MIN_BLOCK_ENTRIES, _MAX_BLOCK_ENTRIES = 16, 1 << 26


class MatrixOptions(NamedTuple):
    """The checked arguments that say how entries become blocks."""

    duplicates: str
    shard: tuple[int, int]
    memory_budget: int

    @property
    def block_entries(self) -> int:
        """About how many entries are sorted at a time."""
        entries = self.memory_budget // _SORTING_BYTES
        return min(max(entries, _MIN_BLOCK_ENTRIES), _MAX_BLOCK_ENTRIES)

    def fits(self, entries: int) -> bool:
        """Return whether the blocks of so many entries stay in memory."""
        return entries * _HELD_BYTES <= self.memory_budget


class SideBlocks(NamedTuple):
    """One shard's part of one side."""

    blocks: Sequence[tuple[slice, CSRBlock | SpilledCSRBlock]]  # Each with its rows, in order.
    cuts: Sequence[int]  # Where each shard begins, and the last one ends.


class Matrix:
    """Each side's id table and blocks. A side is ROWS or COLS; the blocks of COLS are transposed.

    A shard has the ids and shape of the whole, and the blocks of its own rows and columns.
    `sides` may be a function that builds them when they are first needed.
    """

    def __init__(
        self,
        ids: Ids,
        sides: Sequence[SideBlocks] | Callable[[], Sequence[SideBlocks]],
        options: MatrixOptions,
    ) -> None:
        self.ids, self._sides, self.options = ids, sides, options
        self.shape, self.shard = (len(ids[ROWS]), len(ids[COLS])), options.shard

    def _side(self, side: int) -> SideBlocks:
        if callable(self._sides):
            self._sides = self._sides()
        return self._sides[side]

    def blocks(self, side: int, start: int = 0) -> Iterator[tuple[slice, CSRBlock]]:
        """Yield the rows and the block of each part of a side, from the one that holds `start`."""
        for span, held in self._side(side).blocks:
            if span.stop > start:
                yield span, held.load() if isinstance(held, SpilledCSRBlock) else held

    def counts(self, side: int) -> np.ndarray:
        """Return the number of entries in each row of a side."""
        return np.concatenate([np.diff(held.indptr) for _, held in self._side(side).blocks])

    def batch_edges(self, side: int, batch_size: int | None) -> np.ndarray:
        """Return where each batch begins, and the last one ends. All shards have as many."""
        cuts, (index, count) = self._side(side).cuts, self.shard
        start, stop = cuts[index : index + 2]
        if count == 1:
            return np.r_[np.arange(start, stop, batch_size or stop), stop]
        batches = -(-int(np.diff(cuts).max()) // batch_size) if batch_size else 1
        return start + np.arange(batches + 1, dtype=np.int64) * (stop - start) // batches
