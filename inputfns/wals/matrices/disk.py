"""Entries and blocks in scratch files. They are read, not mapped, so none stays in memory."""

from __future__ import annotations

import contextlib

import numpy as np

from inputfns.support.spill import SpillFile, required_space
from inputfns.wals.matrices.csr import CSRBlock


def _required_space() -> contextlib.AbstractContextManager[None]:
    return required_space("the matrix's blocks", ", or raise memory_budget")


class DiskArray:
    """Items of `width` int32s in a spill file, written and read at any place.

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
    """A block whose entries are at the end of a DiskArray of width 1."""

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
