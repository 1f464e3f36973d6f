"""What a Parquet footer tells about a row group's columns, and reading them in bounded steps."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

_CAUTIOUS_ROWS = 128
_USUAL_DICTIONARY = 5 << 18  # writers give up on a dictionary soon after 1 MiB
_WIDTHS = {"BOOLEAN": 0, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}
_NARROW_WIDTHS = {"INT_8": 1, "UINT_8": 1, "INT_16": 2, "UINT_16": 2}


@dataclasses.dataclass(frozen=True, eq=False)
class ColumnChunk:
    """One of Parquet's leaf columns, in one row group."""

    column: str
    """The top-level column that it belongs to."""
    index: int
    schema: pq.ColumnSchema
    metadata: pq.ColumnChunkMetaData

    @property
    def decoded_bytes(self) -> int:
        """About its size in Arrow. Text that a dictionary repeats counts only once."""
        values, kind = self.metadata.num_values, self.schema.physical_type
        if kind == "BYTE_ARRAY":
            return max(self.metadata.total_uncompressed_size, 4 * values)
        width = _WIDTHS.get(kind, self.schema.length)
        return values * _NARROW_WIDTHS.get(self.schema.converted_type, width)

    @property
    def is_coded(self) -> bool:
        """Whether all of it seems to be codes into a dictionary whose values repeat.

        pyarrow does not show the pages' encodings, so this goes by sizes. Values that are all
        distinct take log2(count) bits each, and more once the writer has given up on a dictionary.
        A wrong answer costs only time.
        """
        chunk, values = self.metadata, self.metadata.num_values
        if self.schema.physical_type != "BYTE_ARRAY" or not (chunk.has_dictionary_page and values):
            return False
        dictionary = chunk.data_page_offset - chunk.dictionary_page_offset
        bits = 8 * (chunk.total_compressed_size - dictionary) / values
        beyond_codes = chunk.total_uncompressed_size - 3 * values
        return bits < math.log2(values) - 1.2 and beyond_codes <= max(
            _USUAL_DICTIONARY, 8 * dictionary
        )


class Footer:
    """Finds columns by top-level name: pyarrow's own selection takes a dot in one for nesting."""

    def __init__(self, parquet: pq.ParquetFile) -> None:
        self.metadata = parquet.metadata
        self._indices: dict[str, list[int]] = {}
        for index, path in enumerate(parquet.reader.column_paths):
            self._indices.setdefault(path[0], []).append(index)

    def chunks(self, group: int, columns: Sequence[str]) -> list[ColumnChunk]:
        """Return the chunks of those columns that the file has, in the file's order."""
        row_group, schema = self.metadata.row_group(group), self.metadata.schema
        found = sorted((at, name) for name in columns for at in self._indices.get(name, ()))
        return [
            ColumnChunk(name, at, schema.column(at), row_group.column(at)) for at, name in found
        ]


def paced(
    batches: Iterator[pa.RecordBatch],
    set_batch_size: Callable[[int], None],
    varying: Sequence[ColumnChunk],
    rows: int,
    chunk_rows: int,
    chunk_bytes: int,
) -> Iterator[pa.RecordBatch]:
    """Yield a row group's rows in chunks of about `chunk_bytes` at most.

    Arrow reads by rows, and nothing shows where the large ones lie. But the footer gives their sum.
    While rows like the last ones would not account for the bytes that are left, large ones are
    still to come, and so only a few are read at a time.
    """
    names = list(dict.fromkeys(each.column for each in varying))
    bytes_left, step = sum(each.decoded_bytes for each in varying), _CAUTIOUS_ROWS
    held: list[pa.RecordBatch] = []
    held_rows = held_bytes = 0
    while True:
        set_batch_size(max(min(step, chunk_rows, int(chunk_bytes * rows / max(bytes_left, 1))), 1))
        if (batch := next(batches, None)) is None:
            break
        size = sum(batch.column(name).get_total_buffer_size() for name in names)
        rows, bytes_left, row_bytes = rows - len(batch), bytes_left - size, size / len(batch) + 1
        step = int(chunk_bytes / row_bytes)
        if bytes_left - 1.25 * rows * row_bytes > chunk_bytes:
            step = min(step, _CAUTIOUS_ROWS)
        held.append(batch)
        held_rows, held_bytes = held_rows + len(batch), held_bytes + size
        if held_rows + step > chunk_rows or held_bytes > chunk_bytes / 4:
            yield from _joined(held)
            held_rows = held_bytes = 0
    yield from _joined(held)


def _joined(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Empty the list, and return its rows in as few batches as Arrow can."""
    joined = pa.Table.from_batches(batches).combine_chunks().to_batches() if batches else []
    batches.clear()
    return joined
