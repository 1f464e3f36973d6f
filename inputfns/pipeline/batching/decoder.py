"""Decodes one column group of one piece from its source, a chunk at a time.

A `Decoder` turns the source's Arrow batches into columns, with fills, casts and vocabularies
applied. It can stop in the middle of a chunk and go on later, so that a track takes slice after
slice without reading its piece again. Only one thread uses it at a time, though not always the same
one. A chunk here is the rows that the source gives at once.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError
from inputfns.pipeline.batching.dictionaries import PieceDictionary, SharedDictionaries
from inputfns.pipeline.batching.window import Sink
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.decode import DictionaryIds, decode
from inputfns.pipeline.columns.groups import ColumnGroup
from inputfns.pipeline.columns.ops import Columns
from inputfns.sources.base import BaseSource


class ChunkSize(NamedTuple):
    """How many rows to ask the source for at a time."""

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
        self._source, self._group, self._check_stop = source, group, check_stop
        self._chunks = source.read_compact(piece, group.columns, start, *size)
        self._piece_rows = source.piece_rows[piece]
        self._known_ids: DictionaryIds = {}
        self._latest: dict[int, PieceDictionary] = {}
        self._rest: tuple | None = None  # what is left of the latest chunk, and its location
        self.row, self.close = start, self._chunks.close

    def decoded(self, rows: range | np.ndarray) -> Iterator[Columns]:
        """Yield the columns of these rows of the piece, which ascend, a chunk at a time.

        Chunks without a wanted row are read and passed over. Say the first chunk has 100 rows, and
        `[3, 5]` are wanted. The rows 3 to 5 are decoded and two of them picked. The rows from 6 on
        wait for the next call.
        """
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
                in_chunk, rows = np.split(rows, [rows.searchsorted(self.row)])
                columns = ops.gather(columns, in_chunk - in_chunk[0])
            yield columns

    def copy_rows(
        self, rows: range | np.ndarray, sink: Sink, at: int, dictionaries: SharedDictionaries
    ) -> None:
        """Decode these rows into the sink, from its row `at` on."""
        group = self._group
        for columns in self.decoded(rows):
            if sink.is_full:
                return
            group.pack(columns, sink.tables(group, at, len(columns[0])))
            for member in group.varying:
                index, column = group.indices[member], columns[member]
                if ops.is_coded(column):
                    codes, texts = ops.codes_of(column)
                    sink.put_coded(index, at, codes, self._translated(index, texts, dictionaries))
                else:
                    sink.put_varying(index, at, column)
            at += len(columns[0])

    def _translated(
        self, index: int, texts: pa.Array, dictionaries: SharedDictionaries
    ) -> PieceDictionary:
        """Return a chunk's dictionary, with its translation into the shared codes.

        The chunks of a piece mostly have equal dictionaries, so the latest one is remembered.
        """
        latest = self._latest.get(index)
        if latest is None or not latest.texts().equals(texts):
            translation = dictionaries.translation(index, texts, self._piece_rows)
            latest = self._latest[index] = PieceDictionary(lambda: texts, translation)
        return latest


def whole_piece(
    source: BaseSource,
    piece: int,
    group: ColumnGroup,
    size: ChunkSize,
    check_stop: Callable[[], None],
) -> Generator[Columns, None, None]:
    """Yield all the rows of a piece in one column group, a chunk at a time."""
    with contextlib.closing(Decoder(source, piece, group, 0, size, check_stop)) as decoder:
        yield from decoder.decoded(range(source.piece_rows[piece]))
