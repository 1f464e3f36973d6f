"""Reads some rows of an uncompressed record batch, and leaves the others on the disk.

A memory map would do that too, but kills the process if another program shortens the file. So
Arrow gets blank memory in place of a large read. It builds its arrays over that without looking at
their values, and `fetch` then fills in the bytes of just the rows that are wanted. Pages that are
never written take no memory.
"""

from __future__ import annotations

import io
import mmap
from typing import NamedTuple

import numpy as np
import pyarrow as pa

MESSAGE = b"\xff" * 4
"""Begins each message of Arrow's formats. The length of its description follows in four bytes.

The description is the message's metadata. The body, which holds the arrays, comes after it.
"""

_MOST_PLAIN_BYTES = 64 << 10  # A read of up to this size is never left blank.


class _Region(NamedTuple):
    """Memory that was handed to Arrow, and the position in the file that it stands for."""

    buffer: pa.Buffer
    position: int
    is_blank: bool


class SparseReader(io.RawIOBase):
    """A file for `pa.PythonFile`, whose large reads are blank while `is_sparse` is set."""

    def __init__(self, handle: pa.NativeFile) -> None:
        self._handle, self._position, self._size = handle, 0, handle.size()
        self._regions: list[_Region] = []
        self.is_sparse = False

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._exactly(max(min(size, self._size - self._position), 0), self._position)
        self._position += len(data)
        return data

    def read_buffer(self, size: int) -> pa.Buffer:
        """Return the next `size` bytes for Arrow, or blank memory that stands for them.

        Only a message's body may be left blank, since Arrow needs its description. So a large read
        that is itself a description is real, and one that begins with a description has that part
        filled in. Every buffer is noted as a region, so that `fetch` can find its position in the
        file.
        """
        size, position = max(min(size, self._size - self._position), 0), self._position
        is_blank = self.is_sparse and size > _MOST_PLAIN_BYTES
        if is_blank and position >= 8:  # In a stream, a description follows its own length.
            is_blank = self._exactly(8, position - 8) != MESSAGE + size.to_bytes(8, "little")[:4]
        if is_blank:
            memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
            head = self._exactly(8, position)
            if head.startswith(MESSAGE):
                length = min(max(int.from_bytes(head[4:], "little", signed=True), 0) + 8, size)
                memory[:length] = self._exactly(length, position)
            buffer, self._position = pa.py_buffer(memory), position + size
        else:
            buffer = pa.py_buffer(self.read(size))
        self._regions.append(_Region(buffer, position, is_blank))
        return buffer

    def _exactly(self, size: int, position: int) -> bytes:
        data = self._handle.read_at(size, position)
        if len(data) != size:
            raise OSError(f"got {len(data):,} of {size:,} bytes")
        return data

    def forget_regions(self) -> None:
        """Let go of the memory of the batches so far. Their rows can no longer be fetched."""
        self._regions.clear()

    def _region_of(self, buffer: pa.Buffer) -> _Region | None:
        """Return the region in which one of Arrow's buffers lies, or None if Arrow allocated it."""
        for region in reversed(self._regions):
            if 0 <= buffer.address - region.buffer.address < region.buffer.size:
                return region
        return None

    def holds(self, batch: pa.RecordBatch) -> bool:
        """Tell whether all the batch's buffers lie in memory that this reader handed out.

        They do not if the batch was compressed, since Arrow then unpacks it into memory of its own.
        """
        buffers = (each for column in batch.columns for each in column.buffers())
        return all(self._region_of(each) for each in buffers if each and each.size)

    def fetch(self, array: pa.Array, start: int, stop: int, with_values: bool = True) -> None:
        """Fill in the rows from `start` up to `stop` of an array that has not been sliced.

        For the rows 10 up to 20 of a string column, that is the bytes 1 and 2 of its validity
        bitmap, its offsets 10 to 20, and the text between the first and the last of those offsets.
        Without `with_values`, the text and the numbers stay blank, since the offsets alone tell how
        large the rows are. Views, unions and run-end encoding are always filled in whole.
        """
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        kind, types = array.type, pa.types
        # The array's own buffers, without its children's: validity, then any offsets, then values.
        buffers = array.buffers()[: kind.num_buffers]
        if types.is_null(kind) or start >= stop:
            return
        self._fill(buffers[0], start // 8, -(-stop // 8))
        is_large = types.is_large_list(kind) or kind in (pa.large_binary(), pa.large_string())
        if is_large or isinstance(array, (pa.ListArray, pa.BinaryArray, pa.StringArray)):
            width = 8 if is_large else 4
            self._fill(buffers[1], start * width, (stop + 1) * width)
            offsets = np.frombuffer(buffers[1], f"i{width}", buffers[1].size // width)
            if stop >= len(offsets):
                raise pa.ArrowInvalid("a column has fewer offsets than rows")
            first, last = int(offsets[start]), int(offsets[stop])
            if types.is_nested(kind):
                self.fetch(array.values, max(first, 0), min(last, len(array.values)), with_values)
            elif with_values:
                self._fill(buffers[2], first, last)
        elif types.is_fixed_size_list(kind):
            self.fetch(array.values, start * kind.list_size, stop * kind.list_size, with_values)
        elif types.is_struct(kind):
            for number in range(kind.num_fields):
                self.fetch(array.field(number), start, stop, with_values)
        elif types.is_primitive(kind) or types.is_decimal(kind) or types.is_fixed_size_binary(kind):
            if with_values:
                self._fill(buffers[1], start * kind.bit_width // 8, -(-stop * kind.bit_width // 8))
        elif types.is_dictionary(kind):
            self.fetch(array.indices, start, stop, with_values)
            self.fetch(array.dictionary, 0, len(array.dictionary), with_values)
        else:  # The rows of views, unions and run-end encoding may lie anywhere.
            for buffer in array.buffers():
                self._fill(buffer, 0, self._size)

    def _fill(self, buffer: pa.Buffer | None, start: int, stop: int) -> None:
        """Read the bytes from `start` up to `stop` of a buffer from the file, if it is blank."""
        region = self._region_of(buffer) if buffer and buffer.size else None
        if buffer is None or region is None or not region.is_blank:
            return
        start, stop = max(start, 0), min(stop, buffer.size)
        if start < stop:
            offset = buffer.address - region.buffer.address + start
            target = memoryview(region.buffer).cast("B")[offset : offset + stop - start]
            target[:] = self._exactly(stop - start, region.position + offset)
