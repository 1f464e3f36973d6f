"""Works out how a pass decodes within its shares of memory. Nothing here changes the order.

The shuffle has already fixed the windows and the tracks. What is left to choose is whether the
tracks' pieces stay open or go to the store, how many are decoded at once, and in what chunks. A
`TableFeed` calls `tune` for each pass. These choices affect only speed and memory.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from inputfns.pipeline.batching.decoder import ChunkSize
from inputfns.pipeline.columns.groups import ColumnGroup
from inputfns.pipeline.columns.ops import CODE
from inputfns.pipeline.order.shuffle_choice import DataSize, reader_allowance
from inputfns.pipeline.order.windows import Windowing
from inputfns.sources.base import SizeEstimate
from inputfns.store.budget import divide

_LEAST_CHUNK_BYTES = 64 << 10
_UNSHUFFLED_WINDOW_BYTES = 32 << 20


class Tuning(NamedTuple):
    """How one pass decodes."""

    needs_store: bool
    """Whether the pass draws on more half-read pieces at a time than memory can hold open."""
    is_crowded: bool
    """Whether half-read pieces take so much memory that blocks must be smaller."""
    most_open: float
    """How many decoders a lane may keep open from one window to the next."""
    most_decoding: int
    """How many of a lane's decoders may run at once."""
    row_bytes: Mapping[ColumnGroup, float]
    """About how large a decoded row of each group is."""
    chunk_bytes: float
    open_chunk_bytes: float
    """The size of a chunk for a decoder that stays open, and so holds on to its latest one."""
    largest_chunk: int

    def chunk_size(self, group: ColumnGroup, stays_open: bool) -> ChunkSize:
        """Return the size of a group's chunks, which depends on whether its decoder stays open."""
        size = max(self.open_chunk_bytes if stays_open else self.chunk_bytes, _LEAST_CHUNK_BYTES)
        return ChunkSize(max(int(size / self.row_bytes[group]), 1), self.largest_chunk)


def unshuffled_windowing(data: DataSize, budget: int) -> Windowing | None:
    """Return the windows of a pass without a shuffle, or None if all the data fits in one.

    Such windows do not show in the order, so they can be small.
    """
    window = min(0.35 * budget, _UNSHUFFLED_WINDOW_BYTES)
    return None if data.total_bytes <= window else Windowing(data.rows_in(window), 1)


def tune(
    groups: Sequence[ColumnGroup],
    data: DataSize,
    estimate: SizeEstimate,
    windowing: Windowing | None,
    budget: int,
) -> Tuning:
    """Return the tuning for a pass with these windows.

    The main question is whether an open reader for each track, with a small chunk, fits in memory.
    If not, the pass needs the store. So does a shuffle that was planned for scratch space, which is
    the only kind that names `least_tracks`.
    """
    shares, tracks = divide(budget), windowing.tracks if windowing else 1
    reader_bytes = data.open_bytes + estimate.buffer_bytes
    least_chunk = min(budget / 256, data.piece_bytes)
    readers_fit = tracks * (reader_bytes + least_chunk) <= reader_allowance(budget)
    if windowing is None:
        needs_store = False
    elif tracks == 1:  # A piece that is not columnar is decoded whole anyway.
        needs_store = estimate.is_columnar and not readers_fit
    else:
        needs_store = windowing.least_tracks is not None or not readers_fit
    open_chunk: float = shares.chunk
    if windowing is not None and tracks > 1:
        # An open decoder holds on to its chunk, so that should not exceed a window's slice of it.
        slice_bytes = max(least_chunk, windowing.rows * data.row_bytes / tracks)
        open_chunk = min(open_chunk, slice_bytes) / len(groups)
    else:
        open_chunk = min(open_chunk, shares.section / len(groups))
    columns = [len(group.columns) for group in groups]
    # One decoder holds its group's part of a reader. This is for the group with the most columns.
    decoder_bytes = reader_bytes * max(columns) / sum(columns) + 2 * shares.chunk
    return Tuning(
        needs_store=needs_store,
        is_crowded=bool(windowing) and not needs_store and tracks * reader_bytes > budget / 4,
        most_open=shares.decoders // decoder_bytes if needs_store and not readers_fit else math.inf,
        most_decoding=max(int(shares.decoders // decoder_bytes), 1),
        row_bytes=_row_bytes(groups, data.row_bytes),
        chunk_bytes=shares.chunk,
        open_chunk_bytes=open_chunk,
        largest_chunk=shares.largest_chunk,
    )


def _row_bytes(groups: Sequence[ColumnGroup], total: float) -> dict[ColumnGroup, float]:
    """Return about how many bytes of a row belong to each group.

    Fields of a fixed size are known, and the rest of `total` is split evenly among the text and
    lists. A row of 100 bytes, with 20 in fixed fields and two columns of text, gives each of those
    40. A coded column counts only as its code.
    """
    varying = sum(len(group.varying) for group in groups)
    varying_bytes = max(total - sum(group.record_bytes for group in groups), 0) / max(varying, 1)

    def row_bytes(group: ColumnGroup) -> float:
        sizes = (
            CODE.itemsize if group.fields[member].is_coded else varying_bytes
            for member in group.varying
        )
        return max(group.record_bytes + sum(sizes), 1)

    return {group: row_bytes(group) for group in groups}
