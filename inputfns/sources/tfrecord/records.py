"""The framing of a TFRecord file. Records count from 0.

A record is two frames: its length in eight bytes, and then its data. Each frame ends in four bytes
of checksum, a CRC-32C that is rotated and offset ("masked").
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
"""From a size and a position to those bytes, or to fewer at the end."""

HEADER_BYTES, _CRC_BYTES = 12, 4
_MASK_OFFSET = np.uint32(0xA282EAD8)
_ZERO_CRC = np.uint32(0x9BE09BAB)  # These four bytes have the CRC 0, as no bytes have.
_BLOCK_BYTES, _SKIPPED_BYTES = 4 << 20, 16 << 10
_length_at = struct.Struct("<Q").unpack_from


@storable
class Span(NamedTuple):
    """Records that follow one another, and the bytes that they take."""

    first: int
    rows: int
    position: int
    size: int


@storable
class Framing(NamedTuple):
    """Where the records of a file lie."""

    spans: list[Span]
    rest: Skipped | None
    """Why the rest of the file has no spans. Without a record's length, the next is not found."""


@dataclasses.dataclass(frozen=True)
class Records:
    """Records whose data lie in one string of bytes."""

    data: bytes
    starts: np.ndarray
    sizes: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, which: slice | np.ndarray) -> Records:
        return Records(self.data, self.starts[which], self.sizes[which])

    def __iter__(self) -> Iterator[bytes]:
        places = zip(self.starts.tolist(), self.sizes.tolist(), strict=True)
        return (self.data[start : start + size] for start, size in places)

    def without(self, indices: Sequence[int]) -> Records:
        """Return a copy of the other records, in which they follow one another again."""
        kept, framing = self[np.delete(np.arange(len(self)), indices)], HEADER_BYTES + _CRC_BYTES
        framed = Records(self.data, kept.starts - HEADER_BYTES, kept.sizes + framing)
        starts = np.cumsum(framed.sizes) - framed.sizes + HEADER_BYTES
        return Records(b"".join(framed), starts, kept.sizes)

    def framed(self) -> pa.Array:
        """Return records that follow one another as a column, with their framing and no copy."""
        ends = np.r_[self.starts[:1] - HEADER_BYTES, self.starts + self.sizes + _CRC_BYTES]
        buffers = [None, pa.py_buffer(ends), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.large_binary(), len(self), buffers)

    @classmethod
    def of_framed(cls, column: pa.Array) -> Records:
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
    return len(data) == HEADER_BYTES and _bad_header(data, np.zeros(1, np.int64)) is None


def find_spans(
    read: ReadAt, has_byte: Callable[[int], bool], span_bytes: int, name: str, seeks: bool
) -> Framing:
    """Go from header to header. A span is the records that begin in one stretch of `span_bytes`.

    `has_byte` tells whether a position lies before the end. Both functions are asked only for
    positions that do not go back. With `seeks`, the data of large records is not read.
    """
    firsts, positions = list[int](), list[int]()
    position, count, stretch, last_size = 0, 0, -1, _SKIPPED_BYTES
    rest = None
    while rest is None and has_byte(position):
        block = read(
            HEADER_BYTES if seeks and last_size >= _SKIPPED_BYTES else _BLOCK_BYTES, position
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
        stretches = (position + starts) // span_bytes
        new = np.flatnonzero(np.diff(stretches, prepend=stretch))
        firsts += (count + new).tolist()
        positions += (position + starts[new]).tolist()
        position, count, stretch = position + end, count + len(starts), stretches[-1]
        last_size = end // len(starts)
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
    """Return the records in a span's bytes, and the indices of those whose checksum is wrong."""
    starts, end = _headers(data)
    if end != len(data):
        raise damaged(name, span.first + (_bad_header(data, starts) or 0), "length")
    bodies, ends = starts + HEADER_BYTES, np.append(starts[1:], end)
    frame_ends = np.stack([bodies, ends], axis=1).reshape(-1)
    bad = _bad_frames(np.frombuffer(data, np.uint8).copy(), frame_ends)
    return Records(data, bodies, ends - _CRC_BYTES - bodies), sorted({at // 2 for at in bad})


def _headers(block: bytes) -> tuple[np.ndarray, int]:
    """Return where each whole header begins, and where the last one's record ends."""
    starts, at, last = [], 0, len(block) - HEADER_BYTES
    while at <= last:
        starts.append(at)
        at += _length_at(block, at)[0] + HEADER_BYTES + _CRC_BYTES
    return np.array(starts, np.int64), at


def _bad_header(block: bytes, starts: np.ndarray) -> int | None:
    if not len(starts):
        return None
    headers = _from_each_byte(block, f"V{HEADER_BYTES}")[starts].view(np.uint8)
    return min(_bad_frames(headers, HEADER_BYTES * np.arange(1, len(starts) + 1)), default=None)


def _bad_frames(frames: np.ndarray, ends: np.ndarray) -> list[int]:
    """Return the numbers of the frames whose checksum is wrong. The frames are overwritten.

    Bytes that are followed by their own CRC, XOR `_ZERO_CRC`, have the CRC 0, and so leave the
    computation where it began. Thus one call checks all frames, and not one call each.
    """
    words = _from_each_byte(frames, "<u4")
    rotated = words[ends - _CRC_BYTES] - _MASK_OFFSET
    words[ends - _CRC_BYTES] = (rotated << np.uint32(15) | rotated >> np.uint32(17)) ^ _ZERO_CRC
    if not google_crc32c.value(frames):
        return []
    return [at for at, each in enumerate(np.split(frames, ends[:-1])) if google_crc32c.value(each)]


def _from_each_byte(data: bytes | np.ndarray, dtype: str) -> np.ndarray:
    """Return a view whose item `i` begins at byte `i`."""
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, strides=(1,))


def damaged(name: str, record: int, part: str) -> InputError:
    return InputError(
        f"record {record:,} of {name} is damaged: its {part} does not match its checksum.",
        "Write or copy the file again.",
        path=name,
    )
