"""Reads the batches of Arrow IPC files that have dictionaries, such as pandas' categories.

Such a file holds each dictionary once, but a reader loads all of it before its first batch. With a
new reader for each piece, the time would grow with the square of the data. So the latest readers
stay, each on a file object that holds nothing open between its reads.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

import pyarrow as pa

from inputfns.sources import schemas
from inputfns.sources.arrow.formats import IpcFile, Unit, open_ipc
from inputfns.sources.slices import compacted
from inputfns.storage.file import File, RetryingReader
from inputfns.support.threads import ForkSafeLock

_MOST_READERS = 8  # Each holds its columns' whole dictionaries.


class DictionaryReaders:
    """The most recently used readers, one for each file and choice of columns.

    Any thread may read through it. A pickled copy starts empty.
    """

    def __init__(self) -> None:
        self._readers = collections.OrderedDict[tuple[File, tuple[str, ...]], _Reader]()
        self._lock = ForkSafeLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return DictionaryReaders, ()

    def read(
        self, file: File, found: IpcFile, units: Sequence[Unit], columns: Sequence[str], rows: range
    ) -> list[pa.RecordBatch]:
        """Return a batch for each unit, whose dictionaries have only the values that it uses.

        `found` is the file's format. `rows` is applied to each unit alone, and may reach past its
        end.
        """
        key = file, tuple(columns)
        with self._lock:
            reader = self._readers.setdefault(key, _Reader(file, found, columns))
            self._readers.move_to_end(key)
            if len(self._readers) > _MOST_READERS:
                self._readers.popitem(last=False)
        return [reader.read(unit.address, rows) for unit in units]


class _Reader:
    """Arrow's reader of some columns of one file. It is opened on first use, under a lock."""

    def __init__(self, file: File, found: IpcFile, columns: Sequence[str]) -> None:
        self._file, self._columns, self._lock = file, columns, ForkSafeLock()
        self._fields = sorted(map(found.schema.get_field_index, columns))
        self._reader: pa.RecordBatchFileReader | None = None

    def read(self, number: int, rows: range) -> pa.RecordBatch:
        """Return these rows of the file's batch `number`, with only the texts that they use.

        The format has no checksums, so the data is validated. The first read does that for the
        whole batch with its dictionaries, and later reads only for their own rows.
        """
        with self._lock:
            reader = self._reader or open_ipc(
                pa.PythonFile(RetryingReader(self._file)), self._fields
            )
            batch = reader.get_batch(number)
            batch.validate(full=self._reader is None)
            self._reader = reader
        batch = batch.select(self._columns)[rows.start : rows.stop]
        for column in batch.columns:
            (column.indices if pa.types.is_dictionary(column.type) else column).validate(full=True)
        return compacted(schemas.takeable_batch(batch))
