"""A compressed TFRecord file. It cannot seek, so it is unpacked once, into the store.

The spans are found while the bytes stream by. Their positions count in the unpacked bytes, which
any thread can then read by position, as it would read an uncompressed file.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from inputfns.errors import InputError, UnreadableError
from inputfns.sources.base import file_key
from inputfns.sources.tfrecord import records
from inputfns.sources.tfrecord.records import HEADER_BYTES, Framing
from inputfns.storage.decompression import BLOCK_BYTES, read_blocks
from inputfns.storage.file import File
from inputfns.store.entries import Write
from inputfns.store.pinned import Pinned
from inputfns.store.store import Store


class UnpackedFile:
    """The unpacked bytes of a file, and their `framing`.

    Each stored segment but the last holds BLOCK_BYTES, so a division finds a position's segment.
    """

    def __init__(self, file: File, span_bytes: int, store: Store) -> None:
        unpack, key = (
            functools.partial(_unpack, file, span_bytes),
            file_key(file).of(file.name, span_bytes),
        )
        self._stored = Pinned(store, f"the records of {file.name}", unpack, key)
        self.framing = self._stored.contents

    def read_at(self, size: int, position: int) -> bytes:
        """Return `size` unpacked bytes from `position` on. They must all lie within the file."""
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            number, offset = divmod(position, BLOCK_BYTES)
            count = min(len(rest), BLOCK_BYTES - offset)
            self._stored.read(number, offset, rest[:count])
            rest, position = rest[count:], position + count
        return bytes(data)


def _unpack(file: File, span_bytes: int, write: Write) -> Framing:
    """Write the unpacked bytes to the store, and return their spans.

    The headers are checked as the bytes come, so that a file of anything else is refused at once.
    """

    def stored_blocks() -> Iterator[bytes]:
        try:
            for block in read_blocks(file, may_be_zlib=True):
                write([memoryview(block)])
                yield block
        except UnreadableError as error:
            # Unpack it once more, only to tell the user how many records are sound.
            sound = records.count_sound(_ForwardReader(_blocks_up_to_damage(file)).read)
            raise UnreadableError(
                f"{error.problem} From record {sound:,} on, it could not be verified.",
                error.remedy,
                path=file.name,
            ) from error

    stream = _ForwardReader(stored_blocks())
    if stream.has_byte(0) and not records.is_header(stream.read(HEADER_BYTES, 0)):
        raise records.not_tfrecord(file.name)
    return records.find_spans(stream.read, stream.has_byte, span_bytes, file.name, seeks=True)


def _blocks_up_to_damage(file: File) -> Iterator[bytes]:
    with contextlib.suppress(InputError):
        yield from read_blocks(file, may_be_zlib=True)


class _ForwardReader:
    """Reads a stream of blocks by position, as long as the positions do not go back."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        # `_held` has the bytes that have come and are not yet dropped, from position `_start` on.
        self._blocks, self._held, self._start = blocks, bytearray(), 0

    def read(self, size: int, position: int) -> bytes:
        """Return `size` bytes from `position` on, or fewer at the end. Drop all earlier bytes."""
        while True:
            passed = min(position - self._start, len(self._held))
            del self._held[:passed]
            self._start += passed
            if len(self._held) >= size or not (block := next(self._blocks, b"")):
                return bytes(self._held[:size])
            self._held += block

    def has_byte(self, position: int) -> bool:
        return bool(self.read(1, position))
