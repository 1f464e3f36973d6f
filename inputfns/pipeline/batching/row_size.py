"""Estimates the decoded size of a row.

The size decides how many rows a window has, and so the order of a shuffle. Both estimates must
therefore be the same on every machine, and neither may change. They sample fixed pieces and draw no
random numbers. `order/shuffle_choice.py` says which of the two counts.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from inputfns.errors import InputError
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.decode import decode_head
from inputfns.pipeline.columns.fields import FieldSpec, columns_of
from inputfns.sources.base import BaseSource, SizeEstimate, evenly_spaced

_SAMPLED_PIECES, _SAMPLED_ROWS = 8, 256


class RowSize:
    """The bytes of a decoded row.

    Fields of a fixed size are counted exactly. Text and lists are sampled from the first rows of
    some pieces.
    """

    def __init__(
        self, source: BaseSource, fields: Sequence[FieldSpec], estimate: SizeEstimate
    ) -> None:
        self._source, self._names = source, columns_of(fields)
        self._varying = [field for field in fields if not field.is_array]
        self._fixed_bytes = sum(field.row_bytes for field in fields if field.is_array)
        self._footer_bytes = estimate.row_bytes
        if estimate.is_final:
            self._varying, self._fixed_bytes = [], int(estimate.row_bytes)
        self._rows = np.asarray(source.piece_rows, np.int64)
        self._samples: dict[int, float | None] = {}

    def rough(self) -> float:
        """Return the estimate of version 1 of the order, which weighs all pieces alike."""
        if not self._varying:
            return max(self._fixed_bytes, 1)
        filled = np.flatnonzero(self._rows)
        samples = [
            self._sample(int(filled[index]))
            for index in evenly_spaced(len(filled), _SAMPLED_PIECES)
        ]
        sizes = [size for size in samples if size is not None]
        return max(float(np.mean(sizes or [1])), self._footer_bytes, 1)

    def mean(self) -> float:
        """Return the mean size over all rows.

        The pieces are put into classes, within which row counts differ by less than a factor of 4.
        Each class is sampled apart and counts by its rows. So many tiny pieces cannot hide a few
        large ones.
        """
        if not self._varying:
            return max(self._fixed_bytes, 1)
        total, classes = 0.0, np.frexp(self._rows)[1] // 2
        for size_class in np.unique(classes[self._rows > 0]):
            pieces = np.flatnonzero((classes == size_class) & (self._rows > 0))
            count = min(len(pieces), _SAMPLED_PIECES)
            chosen = pieces[(2 * np.arange(count) + 1) * len(pieces) // (2 * count)].tolist()
            sizes = [
                max(self._sample(piece) or 0, self._source.stored_row_bytes(piece, self._names))
                for piece in chosen
            ]
            total += np.average(sizes, weights=self._rows[chosen]) * self._rows[pieces].sum()
        return max(float(total / max(self._rows.sum(), 1)), 1)

    def _sample(self, piece: int) -> float | None:
        """Return the mean size of a piece's first rows, or None if they cannot be decoded."""
        if piece not in self._samples:
            self._samples[piece] = None
            with contextlib.suppress(InputError):  # The pass raises it when it gets there.
                head = decode_head(self._source, piece, self._varying, _SAMPLED_ROWS)
                rows = len(head[0])
                self._samples[piece] = (
                    self._fixed_bytes * rows + sum(map(ops.size_of, head))
                ) / rows
        return self._samples[piece]
