"""The contents of a sparse tensor, checked and grouped for the solver."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from inputfns.errors import InputError
from inputfns.wals.matrices.csr import CSRBlock


class Batch(NamedTuple):
    """Some whole rows of a matrix: row i of `block` is row `rows[i]`."""

    rows: np.ndarray | slice
    block: CSRBlock


def batch_of(
    rows: np.ndarray, cols: np.ndarray, values: np.ndarray, shape: tuple[int | None, int], name: str
) -> Batch:
    """Group the entries of the tensor called `name`. Rows keep the order in which they come.

    A `shape[0]` of None allows any row number, as a projection does.
    """
    outside = (cols < 0) | (cols >= shape[1]) | (rows < 0)
    if shape[0] is not None:
        outside |= rows >= shape[0]
    if outside.any():
        at = int(np.argmax(outside))
        raise InputError(
            f"{name} has an entry at ({rows[at]}, {cols[at]}), outside the shape {shape}.",
            "Number rows and columns from 0, and check whether it should be transposed.",
        )
    with np.errstate(over="ignore"):
        finite = np.isfinite(values.astype(np.float32, copy=False))
    if not finite.all():
        at = int(np.argmin(finite))
        raise InputError(
            f"{name} is {values[at]} at ({rows[at]}, {cols[at]}), which is not a finite float32.",
            "Drop the entry or scale it down.",
        )
    codes, distinct = pd.factorize(rows)
    block = CSRBlock.from_entries((len(distinct), shape[1]), codes, cols, values)
    if not block.is_canonical():
        order = np.lexsort((cols, codes))
        codes, cols, values = codes[order], cols[order], values[order]
        starts = np.flatnonzero(np.r_[True, (codes[1:] != codes[:-1]) | (cols[1:] != cols[:-1])])
        codes, cols = codes[starts], cols[starts]
        # A batch that runs from one epoch into the next may hold a whole row again.
        copies = np.diff(starts, append=len(values))
        least = np.minimum.reduceat(copies, np.searchsorted(codes, np.arange(len(distinct))))
        differs = np.minimum.reduceat(values, starts) != np.maximum.reduceat(values, starts)
        if (duplicated := differs | (copies > least[codes])).any():
            at = int(np.argmax(duplicated))
            raise InputError(
                f"the pair ({distinct[codes[at]]}, {cols[at]}) is duplicated in {name}. "
                "Merge its entries, as wals_input_fn(duplicates='sum') does."
            )
        block = CSRBlock.from_entries(block.shape, codes, cols, values[starts])
    return Batch(distinct, block)
