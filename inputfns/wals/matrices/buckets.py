"""Groups a matrix by row and by column in bounded memory: an external bucket sort.

The entries go to disk once, and are counted. The counts cut each side into shards, and this shard
into buckets of whole rows. Each entry is copied to its bucket, and each bucket becomes a block.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from inputfns.wals.kernels.sparse import add_counts
from inputfns.wals.matrices.canonical import canonical_block, duplicates_error, sort_by_key
from inputfns.wals.matrices.disk import DiskArray, SpilledCSRBlock
from inputfns.wals.matrices.entries import Entries
from inputfns.wals.matrices.ids import COLS, ROWS, Ids
from inputfns.wals.matrices.matrix import MatrixOptions, SideBlocks
from inputfns.wals.parallelism import parallel_map, spans


def bucket_sort(ids: Ids, chunks: Iterable[Entries], options: MatrixOptions) -> list[SideBlocks]:
    """Return both sides of one shard of the matrix whose entries come in these chunks."""
    unsorted, offsets = _write_and_count(ids, chunks)
    rule, (index, count), size = options.duplicates, options.shard, options.block_entries
    cuts = [balanced_cuts(each, 0, len(each) - 1, count) for each in offsets]
    shard_entries = [
        int(each[at[index + 1]] - each[at[index]]) for each, at in zip(offsets, cuts, strict=True)
    ]
    in_memory = options.fits(sum(shard_entries) // 2)

    def build(side: int) -> SideBlocks:
        start, stop = cuts[side][index : index + 2]
        parts = (shard_entries[side] + stop - start) // size + 1
        edges = np.unique(balanced_cuts(offsets[side], start, stop, parts))
        starts = offsets[side][edges] - offsets[side][start]
        buckets, disk = _distribute(unsorted, side, edges, starts, size), DiskArray(1)
        blocks, found, num_cols = [], [], len(ids[1 - side])
        for rows, entries in zip(pairwise(edges.tolist()), pairwise(starts.tolist()), strict=True):
            span = slice(*rows)
            block, duplicates = canonical_block(buckets.read(*entries), side, span, num_cols, rule)
            blocks.append((span, block if in_memory else SpilledCSRBlock(block, disk)))
            found += [duplicates] if duplicates else []
            del block
        if found and rule == "error":
            raise duplicates_error(ids, side, found)
        return SideBlocks(blocks, cuts[side])

    # Columns come first, as in `both_sides`, so that an error names the same duplicate.
    return parallel_map(build, (COLS, ROWS))[::-1]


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
    unsorted: DiskArray, side: int, edges: np.ndarray, starts: np.ndarray, size: int
) -> DiskArray:
    """Copy each entry to its bucket. Bucket i has the rows from `edges[i]`, at `starts[i]`."""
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
