"""Copies the rows of a lane's next window into memory: from the store, or else from the source."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from inputfns.pipeline.batching.decoder import Decoder
from inputfns.pipeline.batching.pieces import HeldPiece, Pieces, WantedRows
from inputfns.pipeline.batching.window import Sink
from inputfns.pipeline.columns.groups import ColumnGroup
from inputfns.pipeline.order.windows import Slices


def wanted_rows(slices: Slices, chosen: np.ndarray | None = None) -> list[WantedRows]:
    """Return all the rows of the slices, or those at the `chosen` positions, which ascend."""
    firsts = [0, *slices.ends.tolist()]
    if chosen is None:
        pairs = zip(slices, firsts, strict=False)
        return [WantedRows(piece, range(start, stop), at) for (piece, start, stop), at in pairs]
    cuts = np.searchsorted(chosen, firsts).tolist()
    return [
        WantedRows(piece, chosen[low:high] + (start - first), low)
        for (piece, start, _), first, low, high in zip(slices, firsts, cuts, cuts[1:], strict=False)
        if low < high
    ]


class Loader:
    """Serves one lane, one window at a time.

    A lane's slices of a piece follow each other from window to window. If the store does not keep
    the piece, its decoder stays open for the next slice. Where there is no memory for that either,
    the piece is decoded again from its start.
    """

    def __init__(self, pieces: Pieces) -> None:
        self._pieces, self._pool = pieces, pieces.pool
        self._open: dict[tuple[int, int, ColumnGroup], Decoder] = {}  # by piece, row and group
        self._earlier_pieces: set[int] = set()

    def start(
        self, wanted: Sequence[WantedRows], sink: Sink, is_needed: bool
    ) -> Callable[[], None]:
        """Begin to load, and return a function that waits for the end.

        `is_needed` says that the pass will come back to these pieces, so the store must keep them.
        """
        by_piece: dict[int, list[WantedRows]] = {}
        for each in sorted(wanted, key=lambda each: (each.piece, each.rows[0])):
            by_piece.setdefault(each.piece, []).append(each)
        self._pieces.set_in_use(id(self), self._earlier_pieces | by_piece.keys())
        self._earlier_pieces = set(by_piece)
        starts = {(each.piece, each.rows[0]) for each in wanted}
        for place in [place for place in self._open if place[:2] not in starts]:
            self._open.pop(place).close()
        groups = list(filter(sink.wants, self._pieces.groups))
        reads, decodes = [], []
        for piece, own in by_piece.items():
            found = {group: self._pieces.find(piece, group) for group in groups}
            if held := {group: each for group, each in found.items() if each is not None}:
                reads += [
                    functools.partial(self._read, each, held, sink, is_needed) for each in own
                ]
            decodes += [
                functools.partial(self._decode, own, group, sink, is_needed)
                for group in groups
                if group not in held
            ]
        started = (
            self._pool.start(decodes, self._pieces.tuning.most_decoding),
            self._pool.start(reads),
        )

        has_decodes = bool(decodes)

        def wait() -> None:
            for tasks in started:
                tasks.results()
            if has_decodes:  # Or the allocator would keep the decoders' pages for long.
                pa.default_memory_pool().release_unused()

        return wait

    def _read(
        self, wanted: WantedRows, held: dict[ColumnGroup, HeldPiece], sink: Sink, is_needed: bool
    ) -> None:
        self._pool.check_stop()
        self._pieces.require_unchanged(wanted.piece)
        for group, each in held.items():
            if not self._pieces.copy_rows(each, group, wanted, sink):
                self._decode([wanted], group, sink, is_needed)

    def _decode(
        self, wanted: Sequence[WantedRows], group: ColumnGroup, sink: Sink, is_needed: bool
    ) -> None:
        """Serve the slices of one piece, which ascend, in one group."""
        if sink.is_full:
            return
        held = self._pieces.keep(wanted[0].piece, group, is_needed)
        left = wanted
        if held is not None:
            left = [each for each in wanted if not self._pieces.copy_rows(held, group, each, sink)]
        decoder = None
        try:
            for each in left:
                place = each.piece, int(each.rows[0]), group
                if place in self._open:
                    self._keep_open(decoder, each.piece, group)
                    decoder = self._open.pop(place)
                decoder = decoder or self._pieces.open(each.piece, group, place[1])
                decoder.copy_rows(each.rows, sink, each.at, self._pieces.dictionaries)
                if sink.is_full:
                    return
            self._keep_open(decoder, wanted[0].piece, group)
            decoder = None
        finally:
            if decoder is not None:
                decoder.close()

    def _keep_open(self, decoder: Decoder | None, piece: int, group: ColumnGroup) -> None:
        if decoder is not None:
            has_rows = decoder.row < self._pieces.source.piece_rows[piece]
            if has_rows and len(self._open) < self._pieces.tuning.most_open:
                self._open[piece, decoder.row, group] = decoder
            else:
                decoder.close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
