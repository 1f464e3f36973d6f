"""The decoded pieces of an input, as one pass sees them: which the store holds, and which to keep.

A piece is kept only if it will be read again, since writing it costs about as much as decoding it:

- It is *needed* if this very pass comes back to it, and cannot hold it open until then.
- It is *repeated* if there are more epochs or a `cache_dir`, if an earlier pass has decoded it, or
  if the other parts of a split will want it.
- Data that is small altogether stays in memory in any case.

When scratch space is full, a needed piece pushes out this input's most recently used pieces, and a
repeated one pushes out none of this input's. So for data beyond the budget, the pieces that came
first stay for the later epochs. Evicting the oldest would drop each piece before it is read again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Sequence

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError
from inputfns.pipeline.batching import chunks
from inputfns.pipeline.batching.decoder import Decoder, whole_piece
from inputfns.pipeline.batching.tuning import Tuning
from inputfns.pipeline.batching.window import Sink, WindowMaker
from inputfns.pipeline.columns.groups import ColumnGroup
from inputfns.pipeline.options import Options
from inputfns.sources.base import BaseSource
from inputfns.storage.file import File
from inputfns.store.budget import divide
from inputfns.store.entries import Entry, EntryKey, Write
from inputfns.store.store import Placement, Store
from inputfns.support.threads import ThreadPool


@dataclasses.dataclass(frozen=True)
class Outlook:
    """What is known of the reading to come."""

    is_repeated: bool
    """Whether the pieces will be read again after this epoch."""
    is_peek: bool = False
    """Whether only the first rows are looked at."""


@dataclasses.dataclass(frozen=True)
class HeldPiece:
    """A column group of a piece, in the store."""

    key: EntryKey
    entry: Entry
    is_unsplit: bool
    """Whether it also holds the rows of the other parts of a split."""


@dataclasses.dataclass
class WantedRows:
    """Some ascending rows of one piece. They go to the sink's rows from `at` on."""

    piece: int
    rows: range | np.ndarray
    at: int
    in_unsplit: range | np.ndarray | None = None
    """Where they lie among the rows of all the parts of a split, once that has been looked up."""


class Pieces:
    """Finds, keeps and opens the pieces for all the lanes of a pass. Any thread may call it."""

    def __init__(
        self,
        source: BaseSource,
        maker: WindowMaker,
        store: Store,
        options: Options,
        tuning: Tuning,
        outlook: Outlook,
        pool: ThreadPool,
    ) -> None:
        self.source, self.tuning, self.pool = source, tuning, pool
        self.groups, self.dictionaries = maker.groups, maker.dictionaries
        self._store, self._disk_budget, self._outlook = store, options.disk_budget, outlook
        # The parts of a split share the pieces as they are before it, and each picks its rows.
        self._split = source if source.unsplit else None
        self._unsplit = source if self._split is None else self._split.unsplit or source
        size = sum(self._unsplit.piece_rows) * sum(tuning.row_bytes.values())
        memory_bytes = divide(options.memory_budget).held_pieces
        self._memory_bytes = memory_bytes if size <= memory_bytes else 0
        self._digests = {group.digest for group in self.groups}
        self._in_use: dict[Hashable, Collection[int]] = {}
        self._keys: dict[tuple[int, bool], EntryKey] = {}
        # Pieces that are stored for this part of a split alone, since the whole has a bad value.
        self._not_shared: set[int] = set()
        # Entries for which the store had no room. They are offered again only if they are needed.
        self._refused: set[EntryKey] = set()
        self._decoded: set[EntryKey] = set()
        self._checked_files: set[File] = set()

    def _is_unsplit(self, piece: int) -> bool:
        """Tell whether the piece is stored with the rows of the other parts of a split."""
        return self._split is not None and piece not in self._not_shared

    def _piece_key(self, piece: int, is_unsplit: bool) -> EntryKey:
        if (piece, is_unsplit) not in self._keys:
            source = self._unsplit if is_unsplit else self.source
            self._keys[piece, is_unsplit] = source.piece_key(piece)
        return self._keys[piece, is_unsplit]

    def _key(self, piece: int, group: ColumnGroup) -> tuple[EntryKey, bool]:
        """Return the store's key for a column group of a piece, and whether it is unsplit."""
        is_unsplit = self._is_unsplit(piece)
        return self._piece_key(piece, is_unsplit).of(group.digest), is_unsplit

    def set_in_use(self, lane: Hashable, pieces: Collection[int]) -> None:
        """Name the pieces of a lane's latest windows, which are not to be evicted."""
        self._in_use[lane] = pieces

    def _pieces_in_use(self) -> set[int]:
        return set().union(*list(self._in_use.values()))

    def find(self, piece: int, group: ColumnGroup) -> HeldPiece | None:
        key, is_unsplit = self._key(piece, group)
        entry = self._store.find(key)
        return None if entry is None else HeldPiece(key, entry, is_unsplit)

    def keep(self, piece: int, group: ColumnGroup, is_needed: bool) -> HeldPiece | None:
        """Decode a column group of a piece into the store, and return it.

        It returns None if there is no room, or if keeping it is not worth while by the rules at the
        top of this module. The user's own arrays are never kept, and a peek keeps only what it
        needs.
        """
        key, is_unsplit = self._key(piece, group)
        if self.source.is_live or (
            not is_needed and (self._outlook.is_peek or key in self._refused)
        ):
            return None
        is_repeated = self._outlook.is_repeated or is_unsplit or self._store.was_read(key)
        if not (is_needed or is_repeated or self._memory_bytes or self._store.outlives(key)):
            return None
        source = self._unsplit if is_unsplit else self.source
        placement = Placement(
            size=source.piece_rows[piece] * self.tuning.row_bytes[group],
            memory_bytes=self._memory_bytes,
            disk_budget=self._disk_budget if is_needed or is_repeated else 0,
            cache_budget=self._disk_budget,
            is_needed=is_needed,
            eviction_order=functools.partial(self._eviction_order, is_needed),
            check_stop=self.pool.check_stop,
        )

        def fill(write: Write) -> chunks.PieceIndex:
            size = self.tuning.chunk_size(group, stays_open=False)
            decoded = whole_piece(source, piece, group, size, self.pool.check_stop)
            writer = chunks.PieceWriter(write, group)
            with contextlib.closing(decoded):
                self.pool.consume(decoded, writer.add)
            return writer.index

        try:
            entry = self._store.keep(key, fill, placement)
        except InputError:
            if not is_unsplit:
                raise
            # The bad value may be in another part of the split, so try this part's rows alone.
            self._not_shared.add(piece)
            return self.keep(piece, group, is_needed)
        if entry is None:
            self._refused.add(key)
        return None if entry is None else HeldPiece(key, entry, is_unsplit)

    def _eviction_order(self, is_needed: bool, keys: Sequence[EntryKey]) -> list[EntryKey]:
        """Return the keys that may be evicted from scratch space, first to go first.

        `keys` has the least recently used first. Other inputs' columns go first, in that order.
        They are told by the group's digest, in which a key ends. Only a needed piece also evicts
        this input's own pieces, the most recently used first, and never those of the lanes' latest
        windows.
        """
        others = [key for key in keys if key.parts[-1] not in self._digests]
        if not is_needed:
            return others
        pieces = self._pieces_in_use()
        in_use = {self._piece_key(piece, self._is_unsplit(piece)).parts for piece in pieces}
        newest_first = (key for key in reversed(keys) if key.parts[-1] in self._digests)
        return [*others, *(key for key in newest_first if key.parts[:-1] not in in_use)]

    def copy_rows(
        self, held: HeldPiece, group: ColumnGroup, wanted: WantedRows, sink: Sink
    ) -> bool:
        """Copy rows from the store. Returns False if the entry turns out to be lost or damaged."""
        piece, rows = wanted.piece, wanted.rows
        if held.is_unsplit and self._split is not None:
            if wanted.in_unsplit is None:
                wanted.in_unsplit = self._split.rows_in_unsplit(piece, rows)
            rows = wanted.in_unsplit

        def translate(
            index: int, stored: chunks.StoredDictionary, texts: Callable[[], pa.Array]
        ) -> np.ndarray | None:
            piece_rows = self._unsplit.piece_rows[piece]
            return self.dictionaries.held_translation(
                (piece, (held.entry.number, stored.segment)),
                stored.size,
                lambda: self.dictionaries.translation(index, texts(), piece_rows),
                self._pieces_in_use,
            )

        try:
            chunks.read_rows(held.entry, group, rows, sink, wanted.at, translate)
        except OSError:
            self._store.forget(held.key)
            return False
        return True

    def require_unchanged(self, piece: int) -> None:
        """Raise if the piece's file has changed, so that no pass begins on rows that are stale."""
        file = self.source.file_of(piece)
        if file is not None and file not in self._checked_files:
            file.require_unchanged()
            self._checked_files.add(file)

    def open(self, piece: int, group: ColumnGroup, start: int) -> Decoder:
        """Return a decoder of rows that are not kept."""
        self._decoded.add(self._key(piece, group)[0])
        size = self.tuning.chunk_size(group, stays_open=True)
        return Decoder(self.source, piece, group, start, size, self.pool.check_stop)

    def close(self) -> None:
        """Tell the store what was decoded, so that a later pass knows that it repeats this one."""
        for key in () if self._outlook.is_peek else list(self._decoded):
            self._store.note_read(key)
