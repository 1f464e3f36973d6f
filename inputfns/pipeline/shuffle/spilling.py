"""Holds decoded rows in scratch space. It is only a cache: a failure costs time, not rows."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.ops import Columns
from inputfns.support.spill import Extent, SpillCache


class SpilledRows(NamedTuple):
    """Some rows of some columns, which one call reads back."""

    extent: Extent
    position: int
    rows: int
    lengths: Sequence[Sequence[int] | None] | None
    """For each Arrow column, the lengths of its flat arrays. None if all are NumPy arrays."""

    def read_into(self, targets: Sequence[memoryview]) -> None:
        self.extent.file.read(self.position, targets)

    def read(self, fields: Sequence[FieldSpec]) -> Columns:
        parts = []
        for field, lengths in zip(fields, self.lengths or [None] * len(fields), strict=True):
            if lengths is not None:
                parts.append(list(map(np.empty, lengths, field.flat_dtypes)))
            elif field.is_array:
                parts.append([np.empty((self.rows, *field.shape), field.dtype)])
            else:
                parts.append([np.empty(self.rows, ops.CODE)])
        self.read_into([ops.byte_view(array) for arrays in parts for array in arrays])
        return [
            arrays[0] if len(arrays) == 1 else field.from_flat(self.rows, arrays)
            for field, arrays in zip(fields, parts, strict=True)
        ]


class RowCache:
    """`consequence` says what follows from a lack of space, for the one warning."""

    def __init__(self, disk_budget: int, consequence: str) -> None:
        self._space = SpillCache(disk_budget)
        self._consequence = consequence
        self._is_on, self._has_warned = disk_budget > 0, False
        self.close = self._space.close

    def put(self, columns: Columns, cuts: Sequence[tuple[int, int]]) -> list[SpilledRows] | None:
        """Store these ranges of rows, each so that it can be read alone. None if that fails."""
        if not self._is_on:
            return None
        views = [ops.byte_view(each) if isinstance(each, np.ndarray) else None for each in columns]
        widths = [len(view or b"") // len(columns[0]) for view in views]
        only_arrays = all(view is not None for view in views)
        buffers: list[memoryview] = []
        places, size = [], 0
        for start, stop in cuts:
            own: list[memoryview] = []
            lengths: list[Sequence[int] | None] = []
            for column, view, width in zip(columns, views, widths, strict=True):
                if view is not None:
                    own.append(view[start * width : stop * width])
                    lengths.append(None)
                else:
                    arrays = ops.flat_arrays(column[start:stop])
                    own += map(ops.byte_view, arrays)
                    lengths.append(tuple(map(len, arrays)))
            places.append((size, stop - start, None if only_arrays else lengths))
            buffers += own
            size += sum(map(len, own))
        try:
            extent = self._space.put(buffers)
        except OSError as error:
            self.report(error)
            return None
        return [SpilledRows(extent, extent.position + at, rows, own) for at, rows, own in places]

    def report(self, error: OSError) -> None:
        has_warned, self._has_warned = self._has_warned, True
        if not has_warned:
            warnings.warn(
                f"cannot hold decoded rows in {tempfile.tempdir or 'scratch space'}: "
                f"{error.strerror or error}. The order stays the same, but {self._consequence}. "
                "Point TMPDIR at a folder that has room for disk_budget.",
                stacklevel=1,
            )
