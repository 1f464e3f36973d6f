"""Sorts entries into canonical blocks: rows in order, columns in order, each pair once.

Entries end in one order whatever order they came in, so that results do not depend on it. Every
sort is stable, so the entries of one pair are merged in the order of the data.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inputfns.errors import InputError
from inputfns.wals.kernels.sparse import count_entries, drop_duplicates, merge_runs, scatter_items
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.entries import Entries
from inputfns.wals.matrices.ids import COLS, ROWS, Ids

DUPLICATES = ("error", "sum", "mean", "last")
_DIGIT_BITS = 11


class Duplicates(NamedTuple):
    """How many entries of a block repeat an earlier pair, and where the first such pair is."""

    total: int
    row: int
    col: int


def both_sides(ids: Ids, entries: Entries, rule: str) -> tuple[CSRBlock, CSRBlock]:
    """Return the canonical block of a whole matrix, and that of its transpose."""
    by_row = CSRBlock.from_entries((len(ids[ROWS]), len(ids[COLS])), *entries)
    by_col, duplicates = _merged(by_row.transpose(), 0, rule)
    if duplicates and rule == "error":
        raise duplicates_error(ids, COLS, [duplicates])
    if by_row.is_canonical():
        return by_row, by_col
    del by_row
    return by_col.transpose(), by_col


def canonical_block(
    items: np.ndarray, side: int, span: slice, num_cols: int, rule: str
) -> tuple[CSRBlock, Duplicates | None]:
    """Return the block of a side's rows in `span`, from their packed entries, which it reorders.

    Under the rule "error", the caller passes the duplicates of all blocks to `duplicates_error`.
    It is a radix sort, so time and memory grow with the digits of `num_cols`, not with its size.
    """
    spare, bits = np.empty_like(items), (num_cols - 1).bit_length()
    step = -(-bits // -(-bits // _DIGIT_BITS)) if bits else 1
    for shift in range(0, bits, step):
        digits = items[:, 1 - side] >> shift
        digits &= (1 << step) - 1
        sort_by_key(items, digits, 1 << step, spare)
        items, spare = spare, items
    indptr = sort_by_key(items, items[:, side] - span.start, span.stop - span.start, spare)
    values, *rest = (each.copy().view(np.float32) for each in spare.T[2:])
    block = CSRBlock(indptr, spare[:, 1 - side].copy(), values, rest[0] if rest else None, num_cols)
    return _merged(block, span.start, rule)


def sort_by_key(items: np.ndarray, keys: np.ndarray, size: int, out: np.ndarray) -> np.ndarray:
    """Put packed entries in the stable order of their int32 keys, and return each key's offset."""
    offsets = np.zeros(size + 1, np.int64)
    count_entries(keys, offsets)
    scatter_items(keys, offsets.copy(), items, out)
    return offsets


def duplicates_error(ids: Ids, side: int, duplicates: Sequence[Duplicates]) -> InputError:
    """Return the error for the duplicates in the blocks of a side, given in order."""
    _, own, other = duplicates[0]
    row, col = (own, other) if side == ROWS else (other, own)
    return InputError(
        f"the pair {(ids[ROWS].at(row), ids[COLS].at(col))} is duplicated (repeats in all: "
        f"{sum(each.total for each in duplicates):,}).",
        "Pass duplicates='sum', 'mean' or 'last' to merge the entries of a pair.",
    )


def _merged(block: CSRBlock, first_row: int, rule: str) -> tuple[CSRBlock, Duplicates | None]:
    """Merge the entries of each pair, which lie side by side, in the block's own memory."""
    if block.is_canonical():
        return block, None
    for numbers in (block.values, block.weights):
        if numbers is not None:
            merge_runs(block.indptr, block.indices, numbers, rule == "last", rule == "mean")
    row, col = drop_duplicates(block.indptr, block.indices)
    merged = block.slice(0, block.shape[0])
    return merged, Duplicates(len(block.indices) - len(merged.indices), first_row + row, col)
