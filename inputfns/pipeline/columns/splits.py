"""Tells which rows belong to a part of a split."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError
from inputfns.pipeline.columns import casts, ops
from inputfns.pipeline.columns.decode import decode
from inputfns.pipeline.columns.fields import fields_of
from inputfns.pipeline.columns.hashing import hash_values
from inputfns.pipeline.options import SplitPart
from inputfns.pipeline.order.permutations import Permutation
from inputfns.sources.arrays import TEXT
from inputfns.sources.base import BaseSource, RowLocation, require_columns
from inputfns.sources.schemas import select

_HASH_BITS = 53


class RandomSplit:
    """Each row has a rank in a permutation of all the source's rows, whatever filters leave out."""

    def __init__(self, part: SplitPart, source: BaseSource) -> None:
        rows = int(sum(source.piece_rows))
        self._ranks = Permutation(rows, (part.seed,))
        self._low, self._high = round(part.low * rows), round(part.high * rows)

    def holds(self, first_row: int, count: int) -> np.ndarray:
        ranks = self._ranks.between(first_row, first_row + count)
        return (self._low <= ranks) & (ranks < self._high)


class ColumnSplit:
    """Each row goes by a hash of its value as text, so 7, 7.0 and "7" stay together.

    A column's type may change as data is added. A null goes with zero or empty text.
    """

    def __init__(self, part: SplitPart, source: BaseSource) -> None:
        assert part.by is not None
        require_columns(source, [part.by])
        field, *others = fields_of(select(source.schema, [part.by]), {}, {})
        if others or field.dims:
            raise InputError(
                f"by={part.by!r} names a column with several values in a row.",
                "Name a column of ids, text or dates.",
            )
        self.column, self._field, self._part = part.by, field.with_blank_fill(), part

    def holds(self, batch: pa.RecordBatch, location: RowLocation) -> np.ndarray:
        [column] = decode(batch, [self._field], location, keep_codes=True)
        if ops.is_coded(column) and len(column.dictionary) <= len(column):
            codes, texts = ops.codes_of(column)
            return self._holds_texts(texts)[codes]
        if isinstance(column, np.ndarray):
            column = casts.convert(pa.array(column), TEXT, self._field.unit)
        return self._holds_texts(ops.plain(column))

    def _holds_texts(self, texts: pa.Array) -> np.ndarray:
        hashes = hash_values(texts, self._part.seed) >> np.uint64(64 - _HASH_BITS)
        points = hashes / (1 << _HASH_BITS)
        return (self._part.low <= points) & (points < self._part.high)
