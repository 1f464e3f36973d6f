"""Keeps record batches in the spill file, for data that can be read only once or only slowly."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from inputfns.sources.schemas import holds_dictionary
from inputfns.support.spill import SpillFile, required_space

PIECE_BYTES = 1 << 20
"""Small pieces let a shuffle draw on many places within its budget."""


class Scratch:
    """Numbered record batches. Any thread may add and get. A pickled copy carries the data."""

    def __init__(self) -> None:
        with required_space("scratch data"):
            self._file = SpillFile()
        self._extents: list[tuple[int, int]] = []
        self._lock = threading.Lock()

    def add(self, batch: pa.RecordBatch) -> int:
        """Store a batch, and return its number."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        data = sink.getvalue()
        with required_space("scratch data"):
            start = self._file.append([memoryview(data)])
        with self._lock:
            self._extents.append((start, data.size))
            return len(self._extents) - 1

    def get(self, number: int, columns: Sequence[str] | None = None) -> pa.RecordBatch:
        """Return a stored batch, or those of `columns` that it has."""
        start, size = self._extents[number]
        data = pa.allocate_buffer(size)
        self._file.read(start, [memoryview(data)])
        batch = pa.ipc.open_stream(data).read_next_batch()
        if columns is None:
            return batch
        present = set(batch.schema.names)
        return batch.select([column for column in columns if column in present])

    def __getstate__(self) -> dict[str, list[pa.RecordBatch]]:
        return {"batches": [self.get(number) for number in range(len(self._extents))]}

    def __setstate__(self, state: dict[str, list[pa.RecordBatch]]) -> None:
        Scratch.__init__(self)
        for batch in state["batches"]:
            self.add(batch)


def size_of(batch: pa.RecordBatch | pa.Array) -> int:
    try:
        return int(batch.nbytes)
    except pa.ArrowTypeError:  # Older Arrow cannot measure a slice of views.
        return int(batch.get_total_buffer_size())


def in_pieces(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Cut a batch into equal slices of about PIECE_BYTES."""
    if batch.num_rows:
        rows = -(-batch.num_rows // (size_of(batch) // PIECE_BYTES + 1))
        for start in range(0, batch.num_rows, rows):
            yield batch.slice(start, rows)


def compacted(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return a copy that holds only its own values. A slice holds its whole dictionaries."""
    arrays = [_with_used_values(pa.concat_arrays([column])) for column in batch.columns]
    return pa.RecordBatch.from_arrays(arrays, schema=batch.schema)


def _with_used_values(array: pa.Array) -> pa.Array:
    """The array and its children must begin at offset 0."""
    kind = array.type
    if not holds_dictionary(kind):
        return array
    if pa.types.is_dictionary(kind):
        is_null = array.is_null().to_numpy(zero_copy_only=False)
        codes = array.indices.fill_null(0).to_numpy()
        used = np.unique(codes[~is_null])
        own = pa.array(np.searchsorted(used, codes), kind.index_type, mask=is_null)
        return pa.DictionaryArray.from_arrays(
            own, array.dictionary.take(used), ordered=kind.ordered
        )
    parts = map(array.field, range(kind.num_fields)) if pa.types.is_struct(kind) else [array.values]
    buffers, children = array.buffers()[: kind.num_buffers], list(map(_with_used_values, parts))
    return pa.Array.from_buffers(kind, len(array), buffers, children=children)
