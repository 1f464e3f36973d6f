"""Arrow's file and stream formats, and ORC. Each stores rows in units that can be read alone."""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from inputfns.errors import InputError
from inputfns.sources import schemas
from inputfns.sources.base import fetched_once, file_key
from inputfns.sources.slices import compacted, in_pieces, size_of
from inputfns.storage.file import File
from inputfns.store.entries import Write
from inputfns.store.pinned import Pinned, write_batch
from inputfns.store.plain_data import storable
from inputfns.store.store import Store

_MESSAGE = b"\xff" * 4  # Its length follows, which is 0 at the end of a stream.


@storable
class Unit(NamedTuple):
    """A record batch, or a stripe."""

    address: int
    """Its number, or where it begins."""
    rows: int
    size: int
    """About how many bytes it holds."""
    is_mapped: bool = False
    """Whether any of its rows can be had for free, since they lie in memory as on the disk."""


class Format(abc.ABC):
    schema: pa.Schema
    units: list[Unit]

    @abc.abstractmethod
    def read(
        self, handle: pa.NativeFile, units: Sequence[Unit], columns: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        """Yield each unit, with these columns at least. There is one or more, and all exist."""

    def _narrowest(self) -> int:
        """Return the column that is the cheapest to count rows by."""
        widths = [
            kind.bit_width if pa.types.is_primitive(kind) and kind != pa.null() else 1 << 10
            for kind in self.schema.types
        ]
        return widths.index(min(widths)) if widths else 0


@storable
class IpcFile(Format):
    """Arrow's file format, which is also Feather. Its footer has no row counts."""

    def __init__(self, handle: pa.NativeFile) -> None:
        reader = open_ipc(handle, [])
        self.schema, count = reader.schema, reader.num_record_batches
        is_local = isinstance(handle, pa.MemoryMappedFile)
        is_plain = not count or (is_local and _is_mapped(reader.get_batch(0), handle))
        if not is_plain:
            reader = open_ipc(handle, [self._narrowest()])
        batches = map(reader.get_batch, range(count))
        found = [(len(batch), _is_mapped(batch, handle)) for batch in batches]
        row_bytes = handle.size() / max(sum(rows for rows, _ in found), 1)
        self.units = [
            Unit(number, rows, int(rows * row_bytes), is_mapped and is_plain)
            for number, (rows, is_mapped) in enumerate(found)
        ]

    def read(
        self, handle: pa.NativeFile, units: Sequence[Unit], columns: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        fields = sorted(map(self.schema.get_field_index, columns))
        reader = open_ipc(handle, [] if units[0].is_mapped else fields)  # A choice would copy.
        return (reader.get_batch(unit.address) for unit in units)


def open_ipc(handle: pa.NativeFile, fields: list[int]) -> pa.RecordBatchFileReader:
    """No fields means all."""
    options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
    return pa.ipc.open_file(handle, options=options)


def _is_mapped(batch: pa.RecordBatch, handle: pa.NativeFile) -> bool:
    if not isinstance(handle, pa.MemoryMappedFile):
        return False
    position = handle.tell()
    handle.seek(0)
    start = handle.read_buffer(1).address
    handle.seek(position)
    buffers = (each for column in batch.columns for each in column.buffers() if each and each.size)
    return all(0 <= each.address - start < handle.size() for each in buffers)


@storable
class IpcStream(Format):
    """Arrow's stream format. A batch is found by where it begins."""

    def __init__(self, handle: pa.NativeFile) -> None:
        reader = pa.ipc.open_stream(handle)
        self.schema, self.units, start = reader.schema, [], handle.tell()
        for batch in reader:
            self.units.append(Unit(start, len(batch), size_of(batch), _is_mapped(batch, handle)))
            start = handle.tell()

    def read(
        self, handle: pa.NativeFile, units: Sequence[Unit], columns: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        for unit in units:
            handle.seek(unit.address)
            yield pa.ipc.read_record_batch(pa.ipc.read_message(handle), self.schema)


class CopiedStream(Format):
    """A stream with dictionaries. A batch depends on those before it, so all go to the store."""

    def __init__(self, file: File, store: Store) -> None:
        copy, key = functools.partial(_copy_stream, file), file_key(file).of("stream")
        self._stored = Pinned(store, f"the rows of {file.name}", copy, key)
        self.schema, self.units = self._stored.contents

    def read(
        self, handle: pa.NativeFile, units: Sequence[Unit], columns: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        return (self._stored.batch(unit.address) for unit in units)


def _copy_stream(file: File, write: Write) -> tuple[pa.Schema, list[Unit]]:
    with opened(file) as handle, _damage_explained(file):
        reader, units = pa.ipc.open_stream(handle), []
        for batch in reader:
            batch.validate(full=True)
            for piece in in_pieces(schemas.takeable_batch(batch)):
                units.append(Unit(write_batch(write, compacted(piece)), len(piece), size_of(piece)))
        _require_end_mark(handle, file)
    file.check()
    return reader.schema, units


@storable
class Orc(Format):
    def __init__(self, handle: pa.NativeFile) -> None:
        from pyarrow.orc import ORCFile  # Not every build of Arrow has it.

        file = ORCFile(handle)
        self.schema, counts = file.schema, [file.nrows] * bool(file.nrows)
        if file.nstripes > 1:
            column = [self.schema.names[self._narrowest()]]
            counts = [len(file.read_stripe(number, column)) for number in range(file.nstripes)]
        row_bytes = handle.size() / max(file.nrows, 1)
        self.units = [Unit(at, rows, int(rows * row_bytes)) for at, rows in enumerate(counts)]

    def read(
        self, handle: pa.NativeFile, units: Sequence[Unit], columns: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        from pyarrow.orc import ORCFile

        file = ORCFile(handle)
        return (file.read_stripe(unit.address, columns) for unit in units)


def opened(file: File) -> pa.NativeFile:
    """Map a local file, so that only the rows that are used are fetched."""
    handle = file.open()
    if not file.is_local or not file.size:
        return handle
    handle.close()
    return pa.memory_map(file.path)


def format_of(file: File, store: Store) -> Format:
    """Tell the format by the file's first bytes, and find its units."""
    found = fetched_once(file, store, "format", lambda: _format_in_place(file))
    return found or CopiedStream(file, store)


@contextlib.contextmanager
def _damage_explained(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, OSError) as error:
        if isinstance(error, OSError) and not file.is_local:  # It may pass, and is tried again.
            raise
        raise InputError(
            f"cannot read {file.name}: {error}.",
            "It may be cut short or damaged: write or copy it again.",
            path=file.name,
        ) from error


def _format_in_place(file: File) -> Format | None:
    """Return None for a stream with dictionaries, which cannot be read in place."""
    with opened(file) as handle:
        start = handle.read_at(min(8, file.size), 0)
        handle.seek(0)
        with _damage_explained(file):
            if start.startswith(b"ARROW1"):
                return IpcFile(handle)
            if start.startswith(b"ORC"):
                return Orc(handle)
            if start.startswith(_MESSAGE):
                return _stream_in_place(handle, file)
    if start.startswith(b"PAR1"):
        raise InputError(f"{file.name} is a Parquet file.", "Use parquet_input_fn.", path=file.name)
    if start.startswith(b"FEA1"):
        raise InputError(
            f"{file.name} is in version 1 of Feather, which Arrow is dropping.",
            "Pass pyarrow.feather.read_table(path).",
            path=file.name,
        )
    raise InputError(
        f"{file.name} is no Arrow, Feather or ORC file.",
        "Name only such files, with a glob if need be.",
        path=file.name,
    )


def _stream_in_place(handle: pa.NativeFile, file: File) -> IpcStream | None:
    if any(map(schemas.holds_dictionary, pa.ipc.open_stream(handle).schema.types)):
        return None
    handle.seek(0)
    found = IpcStream(handle)
    _require_end_mark(handle, file)
    return found


def _require_end_mark(handle: pa.NativeFile, file: File) -> None:
    if handle.read_at(8, handle.tell() - 8) != _MESSAGE + bytes(4):
        raise InputError(
            f"{file.name} has no end mark, so it may be cut short or still being written.",
            "Close its writer. To read it as it stands, pass pyarrow.ipc.open_stream(path).",
            path=file.name,
        )
    if handle.tell() < file.size:
        raise InputError(
            f"{file.name} goes on after its end mark, as when streams are appended.",
            "Write each stream to a file of its own.",
            path=file.name,
        )
