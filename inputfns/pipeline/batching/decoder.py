"""Decodes one column group of one piece from its source, a chunk at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import numpy as np

from inputfns.errors import InputError
from inputfns.pipeline.batching.window import Sink
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.decode import DictionaryIds, decode
from inputfns.pipeline.columns.groups import ColumnGroup
from inputfns.pipeline.columns.ops import Columns
from inputfns.sources.base import BaseSource

# Every read of some rows also reads their dictionary, so a larger one is replaced by its texts.
_MOST_DICTIONARY_BYTES = 64 << 10


class ChunkSize(NamedTuple):
    rows: int
    most_bytes: int
    """A chunk has fewer rows where they would take more than about this."""


class Decoder:
    """An open piece, which goes only forward.

    Attributes:
        row: The number of the next row that it can give.
    """

    def __init__(
        self,
        source: BaseSource,
        piece: int,
        group: ColumnGroup,
        start: int,
        size: ChunkSize,
        check_stop: Callable[[], None],
    ) -> None:
        self._source, self._group, self._size, self._check_stop = source, group, size, check_stop
        self._chunks = source.read_compact(piece, group.columns, start, *size)
        self._known_ids: DictionaryIds = {}
        self._rest: tuple | None = None  # what is left of the latest chunk, and its location
        self.row, self.close = start, self._chunks.close

    def decoded(self, rows: range | np.ndarray) -> Iterator[Columns]:
        """Yield these rows, which ascend."""
        while len(rows):
            self._check_stop()
            chunk = self._rest or next(self._chunks, None)
            if chunk is None:
                raise InputError(
                    f"{self._source.name} has fewer rows than when they were counted.",
                    "Make the input_fn again once the data has stopped changing.",
                )
            location, batch = chunk
            first, end = self.row, min(int(rows[-1]) + 1 - self.row, len(batch))
            self._rest = (location[end:], batch.slice(end)) if end < len(batch) else None
            self.row += end
            if rows[0] >= self.row:
                continue
            span = slice(int(rows[0]) - first, end)
            columns = decode(batch[span], self._group.fields, location[span], True, self._known_ids)
            if isinstance(rows, range):
                rows = range(self.row, rows.stop)
            else:
                own, rows = np.split(rows, [rows.searchsorted(self.row)])
                columns = ops.gather(columns, own - own[0])
            yield from self._with_small_dictionaries(columns)

    def _with_small_dictionaries(self, columns: Columns) -> Iterator[Columns]:
        """Spell out the other coded columns, a few rows at a time if their texts are long."""
        large = [
            at
            for at in self._group.varying
            if ops.is_coded(columns[at])
            and ops.size_of(columns[at].dictionary) > _MOST_DICTIONARY_BYTES
        ]
        if not large:
            yield columns
            return
        sizes = ops.total_row_sizes([columns[at] for at in large])
        for start, stop, _ in ops.split_by_size(sizes, self._size.most_bytes):
            part = ops.between(columns, start, stop)
            yield [ops.plain(column) if at in large else column for at, column in enumerate(part)]

    def copy_rows(self, rows: range | np.ndarray, sink: Sink, at: int) -> None:
        """Decode these rows into the sink, from its row `at` on."""
        group = self._group
        for columns in self.decoded(rows):
            if sink.is_full:
                return
            group.pack(columns, sink.tables(group, at, len(columns[0])))
            for member in group.varying:
                sink.put_varying(group.indices[member], at, columns[member])
            at += len(columns[0])


def whole_piece(
    source: BaseSource,
    piece: int,
    group: ColumnGroup,
    size: ChunkSize,
    check_stop: Callable[[], None],
) -> Generator[Columns, None, None]:
    with contextlib.closing(Decoder(source, piece, group, 0, size, check_stop)) as decoder:
        yield from decoder.decoded(range(source.piece_rows[piece]))
