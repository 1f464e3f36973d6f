"""Builds each column of a window from parts that come in any order, from any thread."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.ops import Column
from inputfns.sources.arrays import aligned_empty


class ArrayBuilder:
    """Columns of one dtype and shape, in one array, so that one call moves rows of them all.

    They hold numbers, or the codes of text.
    """

    def __init__(self, field: FieldSpec, indices: Sequence[int], capacity: int) -> None:
        shape, dtype = ((), ops.CODE) if field.is_string else (field.shape, field.dtype)
        self.indices = indices
        rows = capacity if len(indices) == 1 else -(-capacity // 64) * 64  # keeps each aligned
        self.stack = aligned_empty((len(indices), rows, *shape), dtype)  # [column, row, *shape]
        self.row_bytes = dtype.itemsize * math.prod(shape)

    def copy(self, start: int, stop: int) -> np.ndarray:
        out = self._empty(stop - start)
        ops.copy_into(out, self.stack[:, start:stop])
        return out

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.stack.take(rows, 1, self._empty(len(rows)), "wrap")

    def _empty(self, rows: int) -> np.ndarray:
        return aligned_empty((len(self.stack), rows, *self.stack.shape[2:]), self.stack.dtype)


def array_builders(fields: Sequence[FieldSpec], capacity: int) -> list[ArrayBuilder]:
    kinds = [
        (field.dtype, field.dims) if field.is_array else "codes" if field.is_coded else None
        for field in fields
    ]
    return [
        ArrayBuilder(fields[indices[0]], indices, capacity)
        for indices in ops.group_indices(kinds, 1)
    ]


class RaggedBuilder:
    """A column of text or lists. Parts are stored as they come, in arrays that can serve again."""

    def __init__(self, field: FieldSpec) -> None:
        self._field = field
        self._arrays = [_GrowingArray(dtype) for dtype in field.flat_dtypes]
        self._lock = threading.Lock()
        self.begin(0, 0)

    def begin(self, rows: int, most_bytes: int) -> None:
        """Start again, for so many rows. Nothing may still refer to the last `column`."""
        self.spans: list[tuple[int, int]] = []
        """The first row and the length of each part, in the order stored."""
        self._rows, self._final_rows, self._most_bytes = 0, rows, most_bytes
        for array in self._arrays:
            array.length = 0
        for offsets in self._arrays[:-1]:
            offsets.extend(1, 1, 0)[0] = 0

    def put(self, start: int, part: pa.Array) -> None:
        *levels, values = ops.flat_arrays(part)
        with self._lock:
            self.spans.append((start, len(part)))
            self._rows += len(part)
            growth_hint = self._final_rows / max(self._rows, 1), self._most_bytes
            for offsets, level in zip(self._arrays, levels, strict=False):
                shift = offsets.filled()[-1] - level[0]
                np.add(level[1:], shift, out=offsets.extend(len(level) - 1, *growth_hint))
            ops.copy_into(self._arrays[-1].extend(len(values), *growth_hint), values)

    def column(self) -> Column:
        """Return the rows in the order stored, without copying."""
        return self._field.from_flat(self._rows, [array.filled() for array in self._arrays])

    def positions(self) -> np.ndarray | None:
        """Return where each row is stored, or None if the parts came in order."""
        if self.spans == sorted(self.spans):
            return None
        positions, stored = np.empty(self._rows, np.int32 if self._rows < 1 << 31 else np.int64), 0
        for start, length in self.spans:
            positions[start : start + length] = np.arange(
                stored, stored + length, dtype=positions.dtype
            )
            stored += length
        return positions


class _GrowingArray:
    def __init__(self, dtype: np.dtype) -> None:
        self._array: np.ndarray = np.empty(0, dtype)
        self.length = 0

    def filled(self) -> np.ndarray:
        return self._array[: self.length]

    def extend(self, count: int, growth: float, most_bytes: int) -> np.ndarray:
        """Return space for `count` more. In the end there will be about `growth` times as many."""
        needed = self.length + count
        if needed > len(self._array):
            # Untouched pages cost nothing, and growing a large array would hold it twice.
            size, most = int(2 * needed * growth), most_bytes // self._array.itemsize
            size = max(most if 3 * size > most else size, needed)
            larger = aligned_empty([size], self._array.dtype)  # malloc would keep it once freed
            larger[: self.length] = self.filled()
            self._array = larger
        self.length = needed
        return self._array[needed - count : needed]
