"""The records of TFRecord files as they are stored, so that they can be shuffled before parsing.

`tensors/late_parsing.py` has the pipeline read this source in place of the parsed one. Both have
the same pieces, so the rows come in the same order.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from inputfns.sources.base import BaseSource, Chunks
from inputfns.sources.tfrecord.source import TFRecordSource
from inputfns.storage.file import File
from inputfns.store.entries import EntryKey


class UnparsedRecords(BaseSource):
    """The pieces of the `parsed` source, in which a row is one record with its framing.

    A row also has the numbers of its file and of the record, so that an error can still name it.
    """

    schema = pa.schema({"framed": pa.large_binary(), "file": pa.int32(), "number": pa.int64()})

    def __init__(self, parsed: TFRecordSource) -> None:
        self._parsed, self.name, self.piece_rows = parsed, parsed.name, parsed.piece_rows

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        file, location, found = self._parsed.piece(piece)
        arrays = [
            found.framed(),
            np.full(len(found), file, np.int32),
            np.asarray(location.rows, np.int64),
        ]
        yield location[start:], pa.record_batch(arrays, self.schema).select(columns)[start:]

    def file_of(self, piece: int) -> File | None:
        return self._parsed.file_of(piece)

    def piece_key(self, piece: int) -> EntryKey:
        """Return a key that also has the file's number, since the rows hold it.

        That number changes once other files are listed before this one.
        """
        return self._parsed.piece_key(piece).of("unparsed", self._parsed.file_number(piece))

    def fingerprint(self) -> dict[str, str]:
        return self._parsed.fingerprint()
