"""Groups a matrix by row and by column in bounded memory: an external bucket sort.

The entries go to disk once, and are counted. The counts cut each side into shards, and this shard
into buckets of whole rows. Each entry is copied to its bucket, and each bucket becomes a block.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from inputfns.support.threads import thread_map
from inputfns.wals.kernels.sparse import add_counts
from inputfns.wals.matrices.canonical import canonical_block, duplicates_error, group
from inputfns.wals.matrices.disk import DiskArray, SpilledCSRBlock
from inputfns.wals.matrices.entries import COLS, ROWS, Entries, Ids
from inputfns.wals.matrices.matrix import Matrix, PlacedBlock, SideBlocks
from inputfns.wals.parallelism import spans, thread_count

_HELD_BYTES = 24  # An entry on both sides, with its weight.
_SORTING_BYTES = 128  # An entry while its bucket is sorted, and what the allocator keeps of that.
_MIN_BLOCK_ENTRIES, _MAX_BLOCK_ENTRIES = 16, 1 << 26


def fits(entries: int, budget: int) -> bool:
    """Return whether the blocks of so many entries stay in memory."""
    return entries * _HELD_BYTES <= budget


def block_entries(budget: int) -> int:
    """Return about how many entries are worked on at a time."""
    return min(max(budget // _SORTING_BYTES, _MIN_BLOCK_ENTRIES), _MAX_BLOCK_ENTRIES)


def bucket_sort(
    ids: Ids, chunks: Iterable[Entries], rule: str, shard: tuple[int, int], budget: int
) -> Matrix:
    """Return one shard of the matrix whose entries come in these chunks."""
    unsorted, offsets = _write_and_count(ids, chunks)
    index, count = shard
    cuts = [balanced_cuts(each, 0, len(each) - 1, count) for each in offsets]
    mine = [
        int(each[at[index + 1]] - each[at[index]]) for each, at in zip(offsets, cuts, strict=True)
    ]
    held, size = fits(sum(mine) // 2, budget), block_entries(budget)

    def build(side: int) -> SideBlocks:
        start, stop = cuts[side][index : index + 2]
        parts = (mine[side] + stop - start) // size + 1
        edges = np.unique(balanced_cuts(offsets[side], start, stop, parts))
        places = offsets[side][edges] - offsets[side][start]
        buckets, disk = _distribute(unsorted, side, edges, places, size), DiskArray(1)
        blocks: list[PlacedBlock] = []
        found = []
        for bounds, place in zip(pairwise(edges.tolist()), pairwise(places.tolist()), strict=True):
            span = slice(*bounds)
            block, repeats = canonical_block(
                buckets.read(*place), side, span, len(ids[1 - side]), rule
            )
            blocks.append((span, block if held else SpilledCSRBlock(block, disk)))
            found += [repeats] if repeats else []
            del block
        if found and rule == "error":
            raise duplicates_error(ids, side, found)
        return SideBlocks(blocks, cuts[side])

    # The order decides which duplicate an error names.
    cols, rows = thread_map(build, (COLS, ROWS), thread_count())
    return Matrix(ids, (rows, cols), shard)


def balanced_cuts(offsets: np.ndarray, start: int, stop: int, parts: int) -> list[int]:
    """Cut rows into runs, some perhaps empty, of about equal entries. A row counts as one more.

    `offsets` has the number of entries before each row.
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
            add_counts(np.require(chunk[side], np.int32, ["C", "W"]), counts[side][1:])
        items = chunk.packed()
        unsorted = unsorted or DiskArray(items.shape[1])
        unsorted.write(unsorted.length, items)
    return unsorted or DiskArray(3), [np.cumsum(each, out=each) for each in counts]


def _distribute(
    unsorted: DiskArray, side: int, edges: np.ndarray, places: np.ndarray, size: int
) -> DiskArray:
    """Copy the entries of the rows between two edges, in order, to between the same two places."""
    buckets, cursors, count = DiskArray(unsorted.width), places.tolist(), len(edges) - 1
    if not count:
        return buckets
    bucket_of = np.full(edges[-1] + 1, count, np.int32)  # `count` gathers other shards' rows.
    bucket_of[edges[0] : -1] = np.repeat(np.arange(count, dtype=np.int32), np.diff(edges))
    for span in spans(unsorted.length, size):
        items = unsorted.read(span.start, span.stop)
        keys = bucket_of.take(items[:, side], mode="clip")
        ordered = np.empty_like(items)
        ends = group(items, keys, count + 1, ordered)
        for bucket in np.flatnonzero(np.diff(ends[:-1])).tolist():
            part = ordered[ends[bucket] : ends[bucket + 1]]
            buckets.write(cursors[bucket], part)
            cursors[bucket] += len(part)
    return buckets
