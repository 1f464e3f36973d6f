"""Sorts entries into canonical blocks: rows in order, columns in order, each pair once.

Entries end in one order whatever order they came in, so that results do not depend on it. Every
sort is stable, so the entries of one pair are merged in the order of the data.

`both_sides` sorts a matrix that fits in memory, and `bucket_sort` a larger one, or a shard. The
latter moves *packed* entries: int32 items of a row, a column, and the bits of the value and of any
weight. So `items[:, side]` is each entry's position on that side.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from inputfns.errors import InputError
from inputfns.support.progress import pass_progress
from inputfns.wals.kernels import sparse
from inputfns.wals.matrices.csr import CSRBlock, DiskArray, SpilledCSRBlock
from inputfns.wals.matrices.entries import Entries
from inputfns.wals.matrices.ids import COLS, ROWS, Ids
from inputfns.wals.resources import parallel_map, spans

DUPLICATES = ("error", "sum", "mean", "last", "count")
_DIGIT_BITS = 11  # The most bits of a column that one round of the radix sort handles.
_HELD_BYTES = 24  # An entry on both sides, with its weight.
_SORTING_BYTES = 128  # An entry while its bucket is sorted, and what the allocator keeps of that.
_MIN_BLOCK_ENTRIES, _MAX_BLOCK_ENTRIES = 16, 1 << 26


class MatrixOptions(NamedTuple):
    """The checked arguments that say how entries become blocks."""

    duplicates: str  # The *rule* for merging the entries of a pair: one of DUPLICATES.
    shard: tuple[int, int]  # (index, count), which is (0, 1) for the whole matrix.
    memory_budget: int  # Bytes.
    has_values: bool = True  # False for a table without `value=`, whose values are all 1.
    damping: str | None = None

    @property
    def block_entries(self) -> int:
        """About how many entries are sorted at a time."""
        entries = self.memory_budget // _SORTING_BYTES
        return min(max(entries, _MIN_BLOCK_ENTRIES), _MAX_BLOCK_ENTRIES)

    def fits(self, entries: int) -> bool:
        """Return whether the blocks of this many entries stay in memory."""
        return entries * _HELD_BYTES <= self.memory_budget


class SideBlocks(NamedTuple):
    """One shard's part of one side."""

    blocks: Sequence[tuple[slice, CSRBlock | SpilledCSRBlock]]  # Each with its rows, in order.
    cuts: Sequence[int]  # The row at which each of all the shards begins, and the last ends.


class Duplicates(NamedTuple):
    """How many entries of a block repeat an earlier pair, and where the first such pair is.

    `row` is its position on the block's own side, and `col` that on the other side.
    """

    total: int
    row: int
    col: int


def both_sides(ids: Ids, entries: Entries, options: MatrixOptions) -> tuple[CSRBlock, CSRBlock]:
    """Return the canonical block of a whole matrix, and that of its transpose.

    Transposing is a stable sort by column, so it puts the entries of a pair side by side, where
    they are merged. Transposing back sorts each row, and is skipped if they are canonical already.
    """
    by_row = CSRBlock.from_entries((len(ids[ROWS]), len(ids[COLS])), *entries)
    by_col, duplicates = _merged(by_row.transpose(), 0, options.duplicates)
    if duplicates and options.duplicates == "error":
        raise duplicates_error(ids, COLS, [duplicates], options)
    if by_row.is_canonical():
        return by_row, by_col
    del by_row
    return by_col.transpose(), by_col


def canonical_block(
    items: np.ndarray, side: int, span: slice, num_cols: int, rule: str
) -> tuple[CSRBlock, Duplicates | None]:
    """Return the block of a side's rows in `span`, and its duplicates, from their packed entries.

    `items` is overwritten. `num_cols` is the size of the other side. Duplicates are merged by
    `rule`. Under "error", the caller passes those of all blocks to `duplicates_error`.

    It is a radix sort, by each digit of the column and last by the row. So time and memory grow
    with the digits of `num_cols`, not with its size: 100,000 columns have 17 bits, which take two
    rounds of 9.
    """
    spare, bits = np.empty_like(items), (num_cols - 1).bit_length()
    # The bits are shared evenly among the fewest rounds. `-(-a // b)` rounds up.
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


def damped(block: CSRBlock, damping: str | None) -> CSRBlock:
    """Return a merged block with each weight w made log2(1 + w), unless `damping` is None."""
    if damping is None or block.weights is None:  # A weight of 1 stays 1.
        return block
    return dataclasses.replace(block, weights=np.log2(1 + block.weights))


def sort_by_key(items: np.ndarray, keys: np.ndarray, size: int, out: np.ndarray) -> np.ndarray:
    """Write packed entries to `out` in the stable order of their int32 keys, all below `size`.

    Returns `size + 1` offsets: where each key's entries begin, and where the last key's end.
    """
    offsets = np.zeros(size + 1, np.int64)
    sparse.count_entries(keys, offsets)
    sparse.scatter_items(keys, offsets.copy(), items, out)
    return offsets


def duplicates_error(
    ids: Ids, side: int, duplicates: Sequence[Duplicates], options: MatrixOptions
) -> InputError:
    """Return the error for the duplicates in the blocks of a side, given in order."""
    _, on_side, on_other_side = duplicates[0]
    row, col = (on_side, on_other_side) if side == ROWS else (on_other_side, on_side)
    return InputError(
        f"the pair {(ids[ROWS].at(row), ids[COLS].at(col))} is duplicated (repeats in all: "
        f"{sum(each.total for each in duplicates):,}).",
        "Pass duplicates='sum', 'mean' or 'last' to merge the entries of a pair."
        if options.has_values
        else "Pass duplicates='count' to weigh a pair by its repeats, or 'last' to take it once.",
    )


def _merged(block: CSRBlock, first_row: int, rule: str) -> tuple[CSRBlock, Duplicates | None]:
    """Return the block with the entries of each pair merged, and its duplicates if it had any.

    A pair's entries must lie side by side. They are merged in the block's own memory, values and
    weights by the same rule, except that "count" keeps the last value and sums the weights.
    `first_row` is the position of the block's first row in its side.
    """
    if block.is_canonical():
        return block, None
    if rule == "count" and block.weights is None:
        block = dataclasses.replace(block, weights=np.ones_like(block.values))
    for numbers in (block.values, block.weights):
        if numbers is not None:
            is_last = rule == "last" or (rule == "count" and numbers is block.values)
            sparse.merge_runs(block.indptr, block.indices, numbers, is_last, rule == "mean")
    row, col = sparse.drop_duplicates(block.indptr, block.indices)
    merged = block.slice(0, block.shape[0])
    return merged, Duplicates(len(block.indices) - len(merged.indices), first_row + row, col)


def bucket_sort(ids: Ids, chunks: Iterable[Entries], options: MatrixOptions) -> list[SideBlocks]:
    """Return both sides of one shard of the matrix whose entries come in these chunks.

    This external sort works on about `options.block_entries` entries of a side at a time. All the
    entries go to disk, and are counted. The counts cut each side into shards, and this shard into
    buckets of whole rows. Each entry is copied to its bucket, and each bucket becomes a block. The
    blocks stay in memory if they fit the budget.
    """
    unsorted, offsets = _write_and_count(ids, chunks)
    rule, (shard, shards), bucket_size = options.duplicates, options.shard, options.block_entries
    # For each side, `offsets` has the number of entries before each row, and `cuts` has the row at
    # which each shard begins.
    cuts = [
        balanced_cuts(side_offsets, 0, len(side_offsets) - 1, shards) for side_offsets in offsets
    ]
    shard_entries = [
        int(side_offsets[side_cuts[shard + 1]] - side_offsets[side_cuts[shard]])
        for side_offsets, side_cuts in zip(offsets, cuts, strict=True)
    ]
    in_memory = options.fits(sum(shard_entries) // 2)

    def build(side: int) -> SideBlocks:
        """Return this shard's blocks of one side, `ROWS` or `COLS`, one for each bucket.

        For `COLS`, the blocks are of the transpose, so their rows are the matrix's columns. Unless
        the blocks stay in memory, they share the spill file `disk`.
        """
        start, stop = cuts[side][shard : shard + 2]
        # As in `balanced_cuts`, each row counts as one more entry.
        parts = (shard_entries[side] + stop - start) // bucket_size + 1
        # Bucket i has the rows from `edges[i]`, and this shard's entries from `starts[i]`.
        edges = np.unique(balanced_cuts(offsets[side], start, stop, parts))
        starts = offsets[side][edges] - offsets[side][start]
        buckets, disk = _distribute(unsorted, side, edges, starts, bucket_size), DiskArray(1)
        blocks, found, num_cols = [], [], len(ids[1 - side])
        for rows, entries in zip(pairwise(edges.tolist()), pairwise(starts.tolist()), strict=True):
            span = slice(*rows)
            block, duplicates = canonical_block(buckets.read(*entries), side, span, num_cols, rule)
            block = damped(block, options.damping)
            blocks.append((span, block if in_memory else SpilledCSRBlock(block, disk)))
            found += [duplicates] if duplicates else []
            del block
            bar.update(entries[1] - entries[0])
        if found and rule == "error":
            raise duplicates_error(ids, side, found, options)
        return SideBlocks(blocks, cuts[side])

    # Columns come first, as in `both_sides`, so that an error names the same duplicate.
    with pass_progress(sum(shard_entries), "entry", "Building blocks") as bar:
        return parallel_map(build, (COLS, ROWS))[::-1]


def balanced_cuts(offsets: np.ndarray, start: int, stop: int, parts: int) -> list[int]:
    """Return `parts + 1` edges that cut the rows from `start` to `stop` into equal work.

    `offsets` has the number of entries before each row. A row costs its entries plus one. Rows of
    5, 1, 1 and 1 entries cost 6, 2, 2 and 2, so two parts have the edges `[0, 1, 4]`. A row is
    never cut, so some stretches may be empty.
    """
    cost = offsets[start : stop + 1] - offsets[start] + np.arange(stop - start + 1)
    goals = [int(cost[-1]) * part // parts for part in range(parts + 1)]
    return (start + np.searchsorted(cost, goals)).tolist()


def _write_and_count(ids: Ids, chunks: Iterable[Entries]) -> tuple[DiskArray, list[np.ndarray]]:
    """Return the entries on disk, and for each side the number of entries before each row."""
    counts = [np.zeros(len(table) + 1, np.int64) for table in ids]
    unsorted = None
    for chunk in chunks:
        for side in (ROWS, COLS):
            sparse.add_counts(np.require(chunk[side], np.int32, ["C", "W"]), counts[side][1:])
        items = chunk.packed()
        unsorted = unsorted or DiskArray(items.shape[1])
        unsorted.write(unsorted.length, items)
    return unsorted or DiskArray(3), [np.cumsum(each, out=each) for each in counts]


def _distribute(
    unsorted: DiskArray, side: int, edges: np.ndarray, starts: np.ndarray, size: int
) -> DiskArray:
    """Return a file of the entries grouped by bucket, reading `size` of them at a time.

    Bucket i has the rows from `edges[i]` up to `edges[i + 1]`, and begins at item `starts[i]` of
    the file. Entries of other rows, which belong to other shards, are dropped.
    """
    buckets, cursors, count = DiskArray(unsorted.width), starts.tolist(), len(edges) - 1
    if not count:
        return buckets
    bucket_of = np.full(edges[-1] + 1, count, np.int32)  # `count` gathers other shards' rows.
    bucket_of[edges[0] : -1] = np.repeat(np.arange(count, dtype=np.int32), np.diff(edges))
    for span in spans(unsorted.length, size):
        items = unsorted.read(span.start, span.stop)
        keys = bucket_of.take(items[:, side], mode="clip")
        ordered = np.empty_like(items)
        ends = sort_by_key(items, keys, count + 1, ordered)
        for bucket in np.flatnonzero(np.diff(ends[:-1])).tolist():
            part = ordered[ends[bucket] : ends[bucket + 1]]
            buckets.write(cursors[bucket], part)
            cursors[bucket] += len(part)
    return buckets
