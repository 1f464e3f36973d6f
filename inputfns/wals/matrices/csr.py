"""Compressed sparse rows: the one form in which the solver and the ranking see a matrix.

Row i's entries are those from `indptr[i]` up to `indptr[i + 1]`. So the matrix
`[[0, 7, 0], [0, 0, 0], [8, 0, 9]]` has the `indptr` `[0, 1, 1, 3]`, the `indices` `[1, 0, 2]` and
the `values` `[7, 8, 9]`.

A block may wait in a scratch file. That is read, not mapped, so no entry stays in memory.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from inputfns.support.spill import SpillFile, required_space
from inputfns.wals.kernels.sparse import ascends, count_entries, scatter
from inputfns.wals.resources import parallel_map

MAX_POSITIONS = 2**31 - 1  # Indices are int32.

_required_space = partial(required_space, "the matrix's blocks", ", or raise memory_budget")


@dataclass(frozen=True, eq=False)
class CSRBlock:
    """Consecutive rows of a sparse matrix. Kernels trust that its indices are within bounds."""

    indptr: np.ndarray  # int64 [rows + 1], from 0
    indices: np.ndarray  # int32 [entries]
    values: np.ndarray  # float32 [entries]
    weights: np.ndarray | None  # float32 [entries]
    num_cols: int

    @classmethod
    def from_entries(
        cls,
        shape: tuple[int, int],
        rows: np.ndarray,
        cols: np.ndarray,
        values: np.ndarray,
        weights: np.ndarray | None = None,
    ) -> CSRBlock:
        """Group entries by row, keeping their order within each."""
        rows = np.require(rows, np.int32, ["C", "W"])
        indptr = np.zeros(shape[0] + 1, np.int64)
        count_entries(rows, indptr)

        def group(items: np.ndarray) -> np.ndarray:
            # Items that are all equal, such as the values of clicks, need no sorting.
            if items[:1].size and items[0] == items[-1] and (items == items[0]).all():
                return items.copy()
            out = np.empty_like(items)
            # Floats are moved as int32 too, so that one compiled kernel serves for all.
            scatter(rows, indptr.copy(), items.view(np.int32), out.view(np.int32))
            return out

        typed = ((cols, np.int32), (values, np.float32), (weights, np.float32))
        columns = [np.require(x, dtype, ["C", "W"]) for x, dtype in typed if x is not None]
        indices, values, *rest = parallel_map(group, columns)
        return cls(indptr, indices, values, rest[0] if rest else None, shape[1])

    @classmethod
    def empty(cls, num_rows: int, num_cols: int) -> CSRBlock:
        """Return rows without entries."""
        indptr = np.zeros(num_rows + 1, np.int64)
        return cls(indptr, np.empty(0, np.int32), np.empty(0, np.float32), None, num_cols)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indptr) - 1, self.num_cols

    def counts(self) -> np.ndarray:
        """Return the number of entries in each row."""
        return np.diff(self.indptr)

    def entry_rows(self) -> np.ndarray:
        """Return the row of each entry."""
        return np.repeat(np.arange(self.shape[0], dtype=np.int32), self.counts())

    def is_canonical(self) -> bool:
        """Return whether each row's entries are in column order, with no column twice."""
        return ascends(self.indptr, self.indices)

    def transpose(self) -> CSRBlock:
        """Return the transpose, with each row's entries in column order."""
        entries = self.indices, self.entry_rows(), self.values, self.weights
        return CSRBlock.from_entries(self.shape[::-1], *entries)

    def take(self, rows: np.ndarray) -> CSRBlock:
        """Return these rows. Unless they are consecutive, they are a copy."""
        if len(rows) and (np.diff(rows) == 1).all():
            return self.slice(rows[0], rows[-1] + 1)
        counts = self.indptr[rows + 1] - self.indptr[rows]
        indptr = np.r_[0, np.cumsum(counts)]
        # An entry's old number is its new number plus how far its row has moved.
        entries = np.repeat(self.indptr[rows] - indptr[:-1], counts)
        entries += np.arange(len(entries))
        return self.with_entries(indptr, entries)

    def with_entries(self, indptr: np.ndarray, kept: np.ndarray | slice) -> CSRBlock:
        """Return the block of the `kept` entries, in the rows that `indptr` marks off."""
        weights = None if self.weights is None else self.weights[kept]
        return CSRBlock(indptr, self.indices[kept], self.values[kept], weights, self.num_cols)

    def renumbered(self, places: np.ndarray, num_cols: int) -> CSRBlock:
        """Return the block with column j renamed `places[j]`, an int32 below `num_cols`.

        Entries whose column becomes -1 are dropped. With `places` of `[0, -1, 1]`, a row with
        entries in the columns 1 and 2 keeps only the second, now in column 1.
        """
        cols = places[self.indices]
        kept = np.flatnonzero(cols >= 0)
        moved = CSRBlock(self.indptr, cols, self.values, self.weights, num_cols)
        return moved.with_entries(np.searchsorted(kept, self.indptr), kept)

    def slice(self, start: int, stop: int) -> CSRBlock:
        """Return a view of the rows from `start` up to `stop`."""
        indptr = self.indptr[start : stop + 1]
        return self.with_entries(indptr - indptr[0], slice(indptr[0], indptr[-1]))


class DiskArray:
    """Items of `width` int32s in a spill file, written and read at any offset.

    Any thread may read. A pickled copy carries the data with it.
    """

    def __init__(self, width: int) -> None:
        self.width = width
        with _required_space():
            self._file = SpillFile()

    @property
    def length(self) -> int:
        return self._file.size // (4 * self.width)

    def write(self, start: int, items: np.ndarray) -> None:
        with _required_space():
            self._file.write(start * self.width * 4, [items.reshape(-1).view(np.uint8).data])

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a new array, [items, width]."""
        items = np.empty((stop - start, self.width), np.int32)
        self._file.read(start * self.width * 4, [items.reshape(-1).view(np.uint8).data])
        return items

    def __reduce__(self) -> tuple[object, ...]:
        return DiskArray, (self.width,), self.read(0, self.length)

    def __setstate__(self, items: np.ndarray) -> None:
        self.write(0, items)


class SpilledCSRBlock:
    """A block whose entries are kept at the end of a DiskArray of width 1. Each `load` reads them.

    The indices come first, then the values, then any weights. `indptr` stays in memory, so that the
    rows' entries can be counted without reading.
    """

    def __init__(self, block: CSRBlock, disk: DiskArray) -> None:
        self.indptr, self._num_cols = block.indptr, block.num_cols
        self._disk, self._start = disk, disk.length
        self._weighted = block.weights is not None
        for array in (block.indices, block.values, block.weights):
            if array is not None:
                disk.write(disk.length, array)

    def load(self) -> CSRBlock:
        arrays, count = 2 + self._weighted, int(self.indptr[-1])
        data = self._disk.read(self._start, self._start + arrays * count).reshape(arrays, count)
        weights = data[2].view(np.float32) if self._weighted else None
        return CSRBlock(self.indptr, data[0], data[1].view(np.float32), weights, self._num_cols)
