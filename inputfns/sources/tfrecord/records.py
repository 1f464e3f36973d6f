"""The framing of a TFRecord file. Records count from 0.

A record is two frames: its length in eight bytes, and then its data. Each frame ends in four bytes
of checksum, a CRC-32C that is rotated and offset ("masked").

The first frame is the *header*, of 12 bytes. A file has no index, so `find_spans` walks all headers
once, and groups the records into *spans*, which are the source's pieces. `sound_records` checks the
data when a span is read. A `block` here is just the bytes of one read.
"""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np
import pyarrow as pa

from inputfns.errors import InputError, UnreadableError
from inputfns.sources.skipping import Skipped
from inputfns.store.plain_data import storable

ReadAt = Callable[[int, int], bytes]
"""Takes a size and a position, and returns those bytes, or fewer at the end of the file."""

HEADER_BYTES, _CRC_BYTES = 12, 4
_MASK_OFFSET = np.uint32(0xA282EAD8)
_ZERO_CRC = np.uint32(0x9BE09BAB)  # These four bytes have the CRC 0, like the empty string.
# How much `find_spans` reads at a time, and the record size from which it reads only headers.
_BLOCK_BYTES, _SKIPPED_BYTES = 4 << 20, 16 << 10
_length_at = struct.Struct("<Q").unpack_from


@storable
class Span(NamedTuple):
    """Records that follow one another: the first one's number, and their count.

    They take `size` bytes from `position` on, with their headers and checksums.
    """

    first: int
    rows: int
    position: int
    size: int


@storable
class Framing(NamedTuple):
    """Where the records of a file lie."""

    spans: list[Span]
    rest: Skipped | None
    """Why the rest of the file has no spans, or None if the spans reach its end.

    Without a record's length, the next is not found.
    """


@dataclasses.dataclass(frozen=True)
class Records:
    """Records whose data lie in one string of bytes.

    `starts` and `sizes` locate each record's data, without its header and checksum. Indexing
    selects records and shares the bytes.
    """

    data: bytes
    starts: np.ndarray
    sizes: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, which: slice | np.ndarray) -> Records:
        return Records(self.data, self.starts[which], self.sizes[which])

    def __iter__(self) -> Iterator[bytes]:
        extents = zip(self.starts.tolist(), self.sizes.tolist(), strict=True)
        return (self.data[start : start + size] for start, size in extents)

    def without(self, indices: Sequence[int]) -> Records:
        """Return a copy without the records at these indices, and with no gaps where they were.

        `framed` needs records that follow one another.
        """
        kept, framing = self[np.delete(np.arange(len(self)), indices)], HEADER_BYTES + _CRC_BYTES
        framed = Records(self.data, kept.starts - HEADER_BYTES, kept.sizes + framing)
        starts = np.cumsum(framed.sizes) - framed.sizes + HEADER_BYTES
        return Records(b"".join(framed), starts, kept.sizes)

    def framed(self) -> pa.Array:
        """Return the records as a binary column, each with its header and checksum.

        They must follow one another. The column then shares their bytes, and nothing is copied.
        """
        ends = np.r_[self.starts[:1] - HEADER_BYTES, self.starts + self.sizes + _CRC_BYTES]
        buffers = [None, pa.py_buffer(ends), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.large_binary(), len(self), buffers)

    @classmethod
    def of_framed(cls, column: pa.Array) -> Records:
        """Return the records in a column of the kind that `framed` makes."""
        _, offsets, data = column.buffers()
        ends = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
        starts, sizes = ends[:-1] + HEADER_BYTES, np.diff(ends) - HEADER_BYTES - _CRC_BYTES
        return cls(data[ends[0] : ends[-1]].to_pybytes(), starts - ends[0], sizes)


def not_tfrecord(name: str) -> InputError:
    return UnreadableError(
        f"{name} is no TFRecord file, or its record 0 is damaged.",
        "Name only TFRecord files, with a glob if need be.",
        path=name,
    )


def is_header(data: bytes) -> bool:
    """Tell whether these bytes are a length with its correct checksum."""
    return len(data) == HEADER_BYTES and _bad_header(data, np.zeros(1, np.int64)) is None


def find_spans(
    read: ReadAt, has_byte: Callable[[int], bool], span_bytes: int, name: str, seeks: bool
) -> Framing:
    """Walk from header to header, and return a file's records grouped into spans.

    A span is the records that begin between two multiples of `span_bytes`. With records of 40 bytes
    and `span_bytes` 100, those at 0, 40 and 80 are one span, and those at 120 and 160 the next. The
    walk ends at a damaged length or a cut record, which the result's `rest` then describes.

    `has_byte` tells whether a position lies before the end. Both functions are asked only for
    positions that do not go back. With `seeks`, the data of large records is not read.
    """
    firsts, positions = list[int](), list[int]()  # each span's first record and first byte
    position, count, last_interval, mean_record_bytes = 0, 0, -1, _SKIPPED_BYTES
    rest = None
    while rest is None and has_byte(position):
        block = read(
            HEADER_BYTES if seeks and mean_record_bytes >= _SKIPPED_BYTES else _BLOCK_BYTES,
            position,
        )
        starts, end = _headers(block)
        if (bad := _bad_header(block, starts)) is not None:
            rest = Skipped.of(damaged(name, count + bad, "length"), name)
        elif not end or not has_byte(position + end - 1):
            bad = max(len(starts) - 1, 0)
            problem = f"{name} ends in the middle of record {count + bad:,}."
            remedy = "It is cut short, or still being written: write or copy it again."
            rest = Skipped(name, "", problem, remedy)
        if rest is not None and bad is not None:
            rest = rest._replace(place=f"record {count + bad:,} and all after it")
            if not bad:
                break
            starts, end = starts[:bad], int(starts[bad])
        # A record opens a span if it begins in a later interval than the record before it.
        intervals = (position + starts) // span_bytes
        span_starts = np.flatnonzero(np.diff(intervals, prepend=last_interval))
        firsts += (count + span_starts).tolist()
        positions += (position + starts[span_starts]).tolist()
        position, count, last_interval = position + end, count + len(starts), intervals[-1]
        mean_record_bytes = end // len(starts)
    counts, sizes = np.diff([*firsts, count]).tolist(), np.diff([*positions, position]).tolist()
    return Framing(list(map(Span, firsts, counts, positions, sizes)), rest)


def count_sound(read: ReadAt) -> int:
    """Return how many records come before the first that is cut or damaged."""
    position = count = 0
    while is_header(header := read(HEADER_BYTES, position)):
        size = _length_at(header)[0] + _CRC_BYTES
        frame = np.frombuffer(read(size, position + HEADER_BYTES), np.uint8).copy()
        if len(frame) < size or _bad_frames(frame, np.array([size])):
            break
        position, count = position + HEADER_BYTES + size, count + 1
    return count


def sound_records(data: bytes, span: Span, name: str) -> tuple[Records, list[int]]:
    """Return all the records in a span's bytes, and the indices of those with a wrong checksum.

    It raises if their lengths do not add up to the span's size.
    """
    starts, end = _headers(data)
    if end != len(data):
        raise damaged(name, span.first + (_bad_header(data, starts) or 0), "length")
    bodies, ends = starts + HEADER_BYTES, np.append(starts[1:], end)
    frame_ends = np.stack([bodies, ends], axis=1).reshape(-1)
    bad = _bad_frames(np.frombuffer(data, np.uint8).copy(), frame_ends)
    # Record n has the frames 2n and 2n + 1.
    return Records(data, bodies, ends - _CRC_BYTES - bodies), sorted({frame // 2 for frame in bad})


def _headers(block: bytes) -> tuple[np.ndarray, int]:
    """Return where each whole header begins, and where the last one's record ends.

    The block must begin with a header. The end may lie beyond the block, and no length is verified.
    """
    starts, position, last = [], 0, len(block) - HEADER_BYTES
    while position <= last:
        starts.append(position)
        position += _length_at(block, position)[0] + HEADER_BYTES + _CRC_BYTES
    return np.array(starts, np.int64), position


def _bad_header(block: bytes, starts: np.ndarray) -> int | None:
    """Return the index in `starts` of the first header with a wrong checksum, or None."""
    if not len(starts):
        return None
    headers = _from_each_byte(block, f"V{HEADER_BYTES}")[starts].view(np.uint8)
    return min(_bad_frames(headers, HEADER_BYTES * np.arange(1, len(starts) + 1)), default=None)


def _bad_frames(frames: np.ndarray, ends: np.ndarray) -> list[int]:
    """Return the numbers of the frames whose checksum is wrong. The frames are overwritten.

    Bytes that are followed by their own CRC, XOR `_ZERO_CRC`, have the CRC 0, and so leave the
    computation where it began. Thus one call checks all frames, and not one call each.

    The frames lie back to back in `frames`, and `ends` has the end of each. They are checked one by
    one only if that call finds a fault.
    """
    words = _from_each_byte(frames, "<u4")
    # Undo the mask: subtract the offset, and rotate back.
    rotated = words[ends - _CRC_BYTES] - _MASK_OFFSET
    words[ends - _CRC_BYTES] = (rotated << np.uint32(15) | rotated >> np.uint32(17)) ^ _ZERO_CRC
    if not google_crc32c.value(frames):
        return []
    return [
        number
        for number, frame in enumerate(np.split(frames, ends[:-1]))
        if google_crc32c.value(frame)
    ]


def _from_each_byte(data: bytes | np.ndarray, dtype: str) -> np.ndarray:
    """Return a view of overlapping items, in which item `i` begins at byte `i`.

    It lets NumPy gather and set words at unaligned positions.
    """
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, strides=(1,))


def damaged(name: str, record: int, part: str) -> InputError:
    return InputError(
        f"record {record:,} of {name} is damaged: its {part} does not match its checksum.",
        "Write or copy the file again.",
        path=name,
    )
