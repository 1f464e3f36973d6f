"""Copies the rows of a lane's next window into memory: from the store, or else from the source.

A lane calls `Loader.start` on the thread that drives the pass, and the copying is done by tasks in
the pass's pool. Each task writes other rows or other columns of the sink, so they may finish in any
order. An entry that the store has lost is decoded again, which changes no row.
"""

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
    """Return the rows to load: all those of the slices, or the ascending `chosen` positions.

    Take the slices (0, 3, 5) and (2, 0, 4), each a piece, a start and a stop. The positions
    `[1, 2, 5]` are row 4 of piece 0, which goes to row 0 of the sink, and the rows 0 and 3 of piece
    2, which go to its rows 1 and 2.
    """
    firsts = [0, *slices.ends.tolist()]
    if chosen is None:
        pairs = zip(slices, firsts, strict=False)
        return [
            WantedRows(piece, range(start, stop), sink_row)
            for (piece, start, stop), sink_row in pairs
        ]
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
        # An open decoder is of use only if a slice of this window begins just where it stands.
        starts = {(each.piece, each.rows[0]) for each in wanted}
        for key in [key for key in self._open if key[:2] not in starts]:
            self._open.pop(key).close()
        groups = list(filter(sink.wants, self._pieces.groups))
        # Stored rows can be read in any order, so each slice is a task. A decoder goes only
        # forward, so one task serves all of a piece's slices in a column group.
        reads, decodes = [], []
        for piece, piece_slices in by_piece.items():
            found = {group: self._pieces.find(piece, group) for group in groups}
            if held := {group: each for group, each in found.items() if each is not None}:
                reads += [
                    functools.partial(self._read, each, held, sink, is_needed)
                    for each in piece_slices
                ]
            decodes += [
                functools.partial(self._decode, piece_slices, group, sink, is_needed)
                for group in groups
                if group not in held
            ]
        started = (
            self._pool.start(decodes, self._pieces.tuning.most_decoding),
            self._pool.start(reads),
        )

        has_decodes = bool(decodes)

        def wait() -> None:
            """Wait for the tasks that decode and for those that read, and raise if one failed."""
            for tasks in started:
                tasks.results()
            if has_decodes:  # Arrow's allocator would otherwise keep the decoders' pages for long.
                pa.default_memory_pool().release_unused()

        return wait

    def _read(
        self, wanted: WantedRows, held: dict[ColumnGroup, HeldPiece], sink: Sink, is_needed: bool
    ) -> None:
        """Copy one slice from the store, and decode any column group whose entry has been lost."""
        self._pool.check_stop()
        self._pieces.require_unchanged(wanted.piece)
        for group, held_piece in held.items():
            if not self._pieces.copy_rows(held_piece, group, wanted, sink):
                self._decode([wanted], group, sink, is_needed)

    def _decode(
        self, wanted: Sequence[WantedRows], group: ColumnGroup, sink: Sink, is_needed: bool
    ) -> None:
        """Copy the ascending slices of one piece into the sink, for one column group.

        The piece is first offered to the store, and read from there if it is kept. Any slices that
        are left are decoded directly, by a decoder that already stands at their first row if there
        is one.
        """
        if sink.is_full:
            return
        held = self._pieces.keep(wanted[0].piece, group, is_needed)
        remaining = wanted
        if held is not None:
            remaining = [
                piece_slice
                for piece_slice in wanted
                if not self._pieces.copy_rows(held, group, piece_slice, sink)
            ]
        decoder = None
        try:
            for piece_slice in remaining:
                key = piece_slice.piece, int(piece_slice.rows[0]), group
                if key in self._open:
                    self._keep_open(decoder, piece_slice.piece, group)
                    decoder = self._open.pop(key)
                decoder = decoder or self._pieces.open(piece_slice.piece, group, key[1])
                decoder.copy_rows(piece_slice.rows, sink, piece_slice.at, self._pieces.dictionaries)
                if sink.is_full:
                    return
            self._keep_open(decoder, wanted[0].piece, group)
            decoder = None
        finally:
            if decoder is not None:
                decoder.close()

    def _keep_open(self, decoder: Decoder | None, piece: int, group: ColumnGroup) -> None:
        """Hold a decoder for the next window, or close it if it is done or too many are open."""
        if decoder is not None:
            has_rows = decoder.row < self._pieces.source.piece_rows[piece]
            if has_rows and len(self._open) < self._pieces.tuning.most_open:
                self._open[piece, decoder.row, group] = decoder
            else:
                decoder.close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
