"""Tells which rows belong to a part of a split.

A part is an interval within 0 to 1. Each row gets a point there, from the seed and either its
number or its value in one column. So parts whose intervals do not overlap share no row, and every
process finds the same parts. `selection.py` calls `holds`, from several threads.
"""

from __future__ import annotations

import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError, suggest
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.decode import decode
from inputfns.pipeline.columns.fields import column_of, fields_of
from inputfns.pipeline.columns.hashing import hash_values
from inputfns.pipeline.options import SplitPart
from inputfns.pipeline.order.permutations import Permutation
from inputfns.sources.base import BaseSource, RowLocation, require_columns
from inputfns.sources.schemas import select
from inputfns.sources.text import dates

_HASH_BITS = 53  # A float64 holds so many bits exactly.
_SAMPLED_TEXTS = 64  # So many of a chunk's texts are looked at, to notice dates.
_ISO_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d:[\d:.+Z-]+)?$"


class RandomSplit:
    """A part that is drawn at random, and has an exact size.

    Each row has a rank in a permutation of all the source's rows, including those that filters
    leave out. Of 10 rows, the part from 0.8 to 1 has the two with the ranks 8 and 9.
    """

    def __init__(self, part: SplitPart, source: BaseSource) -> None:
        rows = int(sum(source.piece_rows))
        self._ranks = Permutation(rows, (part.seed,))
        self._low, self._high = round(part.low * rows), round(part.high * rows)

    def holds(self, first_row: int, count: int) -> np.ndarray:
        """Return a mask of the part's rows among `count` rows of the source from `first_row` on."""
        ranks = self._ranks.between(first_row, first_row + count)
        return (self._low <= ranks) & (ranks < self._high)


class ColumnSplit:
    """A part that is chosen by a hash of one column, so that equal values stay together.

    The value is hashed as text, because a column's type may change as data is added: 7, 7.0 and "7"
    all fall into one part. A null goes with zero or empty text.
    """

    def __init__(self, part: SplitPart, source: BaseSource) -> None:
        assert part.by is not None
        self.column, self._part = column_of(part.by, source.schema), part
        require_columns(source, [self.column])
        schema = select(source.schema, [self.column])
        is_whole_decimal = getattr(schema.types[0], "scale", None) == 0  # float64 would round it
        fields = fields_of(schema, {part.by: "string"} if is_whole_decimal else {}, {})
        found = [field for field in fields if field.name == part.by and not field.dims]
        if not found:
            choices = [field.name for field in fields if not field.dims]
            raise InputError(
                f"by={part.by!r} names no column with one value in each row.",
                suggest(part.by, choices) if choices else "Name a column of ids, text or dates.",
            )
        self._field, self._name = found[0].with_blank_fill(), source.name
        kind = schema.types[0]
        self._is_uuid = getattr(kind, "storage_type", kind) == pa.binary(16)
        # A UUID's 16 bytes and its text hash differently, so the user must say which form counts.
        if self._is_uuid and part.compare is None:
            raise self._two_forms("UUIDs as 16 bytes", "as text")

    def _two_forms(self, form: str, other: str) -> InputError:
        """Return the error for values that can be stored in two forms, which hash differently."""
        return InputError(
            f"column {self._part.by!r} of {self._name} holds {form}. In a table that has the same "
            f"values {other}, they could fall into other parts of the split.",
            "Pass compare='values', so that both forms agree. To keep the parts of a split that "
            "you made without that argument, pass compare='stored'.",
        )

    def holds(self, batch: pa.RecordBatch, location: RowLocation) -> np.ndarray:
        """Return a mask of the batch's rows that are in the part.

        `_field` decodes the column `by`, with a blank for each null. `location` is for errors.
        """
        [column] = decode(batch, [self._field], location, keep_codes=True)
        # Hash each distinct text once, unless there are more of those than rows.
        if ops.is_coded(column) and len(column.dictionary) <= len(column):
            codes, texts = ops.codes_of(column)
            return self._holds_texts(self._by_value(texts))[codes]
        if isinstance(column, np.ndarray):
            return self._holds_texts(_as_text(column))
        return self._holds_texts(self._by_value(ops.plain(column)))

    def _by_value(self, texts: pa.Array) -> pa.Array:
        """Return the texts to hash, as the argument `compare` asks.

        With "stored", they stay as they are. With "values", a UUID of 16 bytes is written as its
        usual text, and a date in text as the number that a stored date decodes to. So both forms of
        a value fall into one part. Without `compare`, a date among the first 64 texts is an error.
        """
        if self._part.compare == "stored":
            return texts
        if self._is_uuid:
            written = (each and str(uuid.UUID(bytes=each)) for each in texts.to_pylist())
            return pa.array(written, pa.large_binary())
        if self._part.compare is None:
            if pc.match_substring_regex(texts[:_SAMPLED_TEXTS], _ISO_DATE).true_count:
                raise self._two_forms("dates as text", "as dates")
            return texts
        maybe_dates = pc.if_else(pc.match_substring_regex(texts, _ISO_DATE), texts, None)
        times = dates.parse(maybe_dates.cast(pa.string()), False).cast(pa.int64())
        return pc.coalesce(times.cast(pa.large_utf8()).view(pa.large_binary()), texts)

    def _holds_texts(self, texts: pa.Array) -> np.ndarray:
        """Return a mask of the texts whose hash, as a point from 0 to 1, lies in the part."""
        hashes = hash_values(texts, self._part.seed) >> np.uint64(64 - _HASH_BITS)
        points = hashes / (1 << _HASH_BITS)
        return (self._part.low <= points) & (points < self._part.high)


def _as_text(numbers: np.ndarray) -> pa.Array:
    """Return numbers as large_binary text. A whole float is written as an integer: 7.0 as "7".

    Arrow alone would write a large one with an exponent, unlike the integer of the same value.
    """
    if numbers.dtype.kind != "f":
        return pa.array(numbers).cast(pa.large_utf8()).view(pa.large_binary())
    floats = numbers.astype(np.float64)
    is_whole = (np.trunc(floats) == floats) & (np.abs(floats) < 2.0**63)
    others = pa.array(floats, mask=is_whole).cast(pa.large_utf8()).view(pa.large_binary())
    return pc.coalesce(others, _as_text(np.where(is_whole, floats, 0).astype(np.int64)))
