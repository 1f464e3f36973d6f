"""Measures record batches, and cuts them into pieces that stand alone.

A slice of an Arrow batch still refers to the whole batch's memory. So a slice that is to be kept or
stored goes through `compacted`.
"""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa

from inputfns.sources.schemas import holds_dictionary

PIECE_BYTES = 1 << 20
"""Small pieces let a shuffle draw on many places within its budget."""


def size_of(batch: pa.RecordBatch | pa.Array) -> int:
    """Return about how many bytes the values take."""
    try:
        return int(batch.nbytes)
    except pa.ArrowTypeError:  # Older Arrow cannot measure a slice of views.
        return int(batch.get_total_buffer_size())


def in_pieces(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Cut a batch into slices of about equally many rows, and on average at most PIECE_BYTES.

    A batch of 2.5 MiB gives three, and an empty batch none. A slice is larger than that if its rows
    are larger than the others, or if one row alone is.
    """
    if batch.num_rows:
        rows = -(-batch.num_rows // (size_of(batch) // PIECE_BYTES + 1))
        for start in range(0, batch.num_rows, rows):
            yield batch.slice(start, rows)


def compacted(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return a copy that holds only its own values, with its dictionaries cut down to those."""
    arrays = [_with_used_values(pa.concat_arrays([column])) for column in batch.columns]
    return pa.RecordBatch.from_arrays(arrays, schema=batch.schema)


def _with_used_values(array: pa.Array) -> pa.Array:
    """Return the array with each dictionary in it cut down to the values that its rows use.

    The codes `[2, 2, 0]` into `[a, b, c]` become `[0, 0, 1]` into `[c, a]`. The array and its
    children must begin at offset 0, since a nested array is rebuilt from its buffers.
    """
    kind = array.type
    if not holds_dictionary(kind):
        return array
    if pa.types.is_dictionary(kind):
        recoded = array.indices.dictionary_encode()
        codes, texts = (
            recoded.indices.cast(kind.index_type),
            array.dictionary.take(recoded.dictionary),
        )
        return pa.DictionaryArray.from_arrays(codes, texts, ordered=kind.ordered)
    parts = map(array.field, range(kind.num_fields)) if pa.types.is_struct(kind) else [array.values]
    buffers, children = array.buffers()[: kind.num_buffers], list(map(_with_used_values, parts))
    return pa.Array.from_buffers(kind, len(array), buffers, children=children)
