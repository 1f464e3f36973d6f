"""Measures record batches, and cuts them into pieces that stand alone."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa

from inputfns.sources.schemas import holds_dictionary

PIECE_BYTES = 1 << 20
"""Small pieces let a shuffle draw on many places within its budget."""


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
        used = array.indices.dictionary_encode()
        codes, texts = used.indices.cast(kind.index_type), array.dictionary.take(used.dictionary)
        return pa.DictionaryArray.from_arrays(codes, texts, ordered=kind.ordered)
    parts = map(array.field, range(kind.num_fields)) if pa.types.is_struct(kind) else [array.values]
    buffers, children = array.buffers()[: kind.num_buffers], list(map(_with_used_values, parts))
    return pa.Array.from_buffers(kind, len(array), buffers, children=children)
