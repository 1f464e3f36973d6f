"""Turns decoded columns into the NumPy arrays that users get.

The arrays are always copies, so a user's function may change them.
"""

from __future__ import annotations

import itertools

import numpy as np
import pyarrow as pa

from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.ops import Column, codes_of, is_coded, plain, unwrap
from inputfns.sources.arrays import TEXT


def to_numpy(column: Column, field: FieldSpec) -> np.ndarray:
    """Return a copy of a column as a NumPy array.

    Strings are objects, and each ragged level is an object array of arrays. Null text, and a null
    list of it, are None.
    """
    if isinstance(column, np.ndarray):
        return column.copy()
    # Make each distinct string once, unless there are more of those than rows.
    if is_coded(column) and len(column.dictionary) <= len(column):
        codes, texts = codes_of(column)
        return to_numpy(texts, field)[codes]
    flat, levels = unwrap(plain(column))
    flat = flat.view(pa.large_utf8()) if field.dtype == TEXT else flat
    values = flat.to_numpy(zero_copy_only=False, writable=True)
    for level in reversed(levels):
        if isinstance(level, tuple):
            values = values.reshape(*level, *values.shape[1:])
        else:
            cells = (values[start:stop] for start, stop in itertools.pairwise(level.tolist()))
            values = np.fromiter(cells, object, len(level) - 1)
    if levels and column.null_count:
        values[column.is_null().to_numpy(zero_copy_only=False)] = None
    return values
