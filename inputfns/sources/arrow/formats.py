"""Arrow's file and stream formats, and ORC. Each stores rows in units that can be read alone.

`format_of` looks at a file once, when the source is opened, and returns a `Format`: the file's
schema, and the row count and address of each unit. A format holds no open file. Each read is given
a handle, so any thread can use the format, and `cache_dir` can remember a remote file's format.

Counting avoids decoding where it can. An uncompressed local file is walked through a
`SparseReader`, which leaves the values on the disk.
"""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from inputfns.errors import UnreadableError
from inputfns.sources import schemas
from inputfns.sources.arrow.sparse_reads import MESSAGE, SparseReader
from inputfns.sources.base import fetched_once, file_key
from inputfns.sources.slices import compacted, in_pieces, size_of
from inputfns.storage.file import CarefulFile, File
from inputfns.store.entries import Write
from inputfns.store.pinned import Pinned, write_batch
from inputfns.store.plain_data import storable
from inputfns.store.store import Store


@storable
class Unit(NamedTuple):
    """A record batch of an Arrow file, or a stripe of an ORC file."""

    address: int
    """Its number in the file or in the store. In an `IpcStream`, the byte at which it begins."""
    rows: int
    size: int
    """About how many bytes it holds."""
    is_plain: bool = False
    """Whether any of its rows can be read alone, since a local file holds it uncompressed."""


class Format(abc.ABC):
    """The schema and the units of one file, and the way to read them."""

    schema: pa.Schema
    units: list[Unit]

    @abc.abstractmethod
    def read(
        self, handle: pa.NativeFile, units: Sequence[Unit], columns: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        """Yield each unit as a batch that has at least these columns.

        The caller names one column or more, and only columns that the file has.
        """

    def blank_batches(
        self, sparse: SparseReader, units: Sequence[Unit]
    ) -> Iterator[pa.RecordBatch]:
        """Yield each of these plain units with blank values, for `sparse.fetch` to fill in."""
        raise NotImplementedError

    def _narrowest(self) -> int:
        """Return the index of the column that is the cheapest to read just for counting rows."""
        widths = [
            kind.bit_width if pa.types.is_primitive(kind) and kind != pa.null() else 1 << 10
            for kind in self.schema.types
        ]
        return widths.index(min(widths)) if widths else 0


@storable
class IpcFile(Format):
    """Arrow's file format, which is also Feather.

    Its footer has no row counts, so every batch is visited: without its values if it is plain, and
    else by its narrowest column.
    """

    def __init__(self, handle: pa.NativeFile, is_local: bool) -> None:
        reader = open_ipc(handle, [])
        self.schema, count = reader.schema, reader.num_record_batches
        rows = _plain_batch_rows(handle) if is_local else None
        is_plain = rows is not None
        if rows is None:
            reader = open_ipc(handle, [self._narrowest()] if count else [])
            rows = [len(reader.get_batch(number)) for number in range(count)]
        row_bytes = handle.size() / max(sum(rows), 1)
        self.units = [
            Unit(index, length, int(length * row_bytes), is_plain)
            for index, length in enumerate(rows)
        ]

    def read(
        self, handle: pa.NativeFile, units: Sequence[Unit], columns: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        reader = open_ipc(handle, sorted(map(self.schema.get_field_index, columns)))
        return (reader.get_batch(unit.address) for unit in units)

    def blank_batches(
        self, sparse: SparseReader, units: Sequence[Unit]
    ) -> Iterator[pa.RecordBatch]:
        reader = open_ipc(pa.PythonFile(sparse, "r"), [])
        sparse.is_sparse = True
        return (reader.get_batch(unit.address) for unit in units)


def open_ipc(handle: pa.NativeFile, fields: list[int]) -> pa.RecordBatchFileReader:
    """Return a reader of the columns at these indices. An empty list means all columns."""
    options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
    return pa.ipc.open_file(handle, options=options)


def _plain_batch_rows(handle: pa.NativeFile) -> list[int] | None:
    """Return the row count of each batch of an IPC file, if all its batches are plain.

    It returns None if a batch is compressed, or if a dictionary grows from batch to batch.
    """
    sparse = SparseReader(handle)
    reader, rows = open_ipc(pa.PythonFile(sparse, "r"), []), []
    sparse.is_sparse = True
    try:
        for number in range(reader.num_record_batches):
            if not sparse.holds(batch := reader.get_batch(number)):
                return None
            rows.append(len(batch))
            sparse.forget_regions()
    except (pa.ArrowException, OSError):  # Blank memory does not decompress.
        return None
    return None if reader.stats.num_dictionary_deltas else rows


@storable
class IpcStream(Format):
    """Arrow's stream format. A batch is found by the byte at which it begins.

    This serves only streams without dictionaries. One that has them becomes a `CopiedStream`.
    """

    def __init__(self, handle: pa.NativeFile, is_local: bool) -> None:
        self.schema, self.units = pa.ipc.open_stream(handle).schema, []
        first = handle.tell()  # where the schema ends and the first batch begins
        if not (is_local and self._find_plain_units(handle, first)):
            handle.seek(0)
            self.units, start = [], first
            for batch in pa.ipc.open_stream(handle):
                self.units.append(Unit(start, len(batch), size_of(batch)))
                start = handle.tell()

    def _find_plain_units(self, handle: pa.NativeFile, start: int) -> bool:
        """Add a unit for each batch, without reading its values. Return False if any is compressed.

        The first batch begins at the byte `start`. On success the handle is left at the stream's
        end.
        """
        sparse = SparseReader(handle)
        try:
            reader = pa.ipc.open_stream(pa.PythonFile(sparse, "r"))
            sparse.is_sparse = True
            for batch in reader:
                if not sparse.holds(batch):
                    return False
                for column in batch.columns:
                    sparse.fetch(column, 0, len(batch), with_values=False)
                self.units.append(Unit(start, len(batch), size_of(batch), is_plain=True))
                start = sparse.tell()
                sparse.forget_regions()
        except (pa.ArrowException, OSError):  # Blank memory does not decompress.
            return False
        handle.seek(sparse.tell())
        return True

    def read(
        self, handle: pa.NativeFile, units: Sequence[Unit], columns: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        """Yield each unit with all its columns. The caller picks out the `columns` it wants."""
        for unit in units:
            handle.seek(unit.address)
            yield pa.ipc.read_record_batch(pa.ipc.read_message(handle), self.schema)

    def blank_batches(
        self, sparse: SparseReader, units: Sequence[Unit]
    ) -> Iterator[pa.RecordBatch]:
        sparse.is_sparse = True
        return self.read(pa.PythonFile(sparse, "r"), units, ())


class CopiedStream(Format):
    """A stream with dictionaries, whose batches are copied into the store.

    A batch needs the dictionaries that came before it, so it cannot be read alone from the file.
    """

    def __init__(self, file: File, store: Store) -> None:
        copy, key = functools.partial(_copy_stream, file), file_key(file).of("stream")
        self._stored = Pinned(store, f"the rows of {file.name}", copy, key)
        self.schema, self.units = self._stored.contents

    def read(
        self, handle: pa.NativeFile, units: Sequence[Unit], columns: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        """Yield each unit from the store, with all its columns. The file is not read again."""
        return (self._stored.batch(unit.address) for unit in units)


def _copy_stream(file: File, write: Write) -> tuple[pa.Schema, list[Unit]]:
    """Write a stream's rows to the store as pieces. Return its schema and a unit for each piece."""
    with file.open() as handle, _damage_explained(file):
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
    """An ORC file. The rows of its stripes are counted by reading the narrowest column."""

    def __init__(self, handle: pa.NativeFile) -> None:
        from pyarrow.orc import ORCFile  # Not every build of Arrow has it.

        file = ORCFile(handle)
        self.schema, counts = file.schema, [file.nrows] * bool(file.nrows)
        if file.nstripes > 1:
            column = [self.schema.names[self._narrowest()]]
            counts = [len(file.read_stripe(number, column)) for number in range(file.nstripes)]
        row_bytes = handle.size() / max(file.nrows, 1)
        self.units = [
            Unit(stripe, rows, int(rows * row_bytes)) for stripe, rows in enumerate(counts)
        ]

    def read(
        self, handle: pa.NativeFile, units: Sequence[Unit], columns: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        from pyarrow.orc import ORCFile

        file = ORCFile(handle)
        return (file.read_stripe(unit.address, columns) for unit in units)


def format_of(file: File, store: Store) -> Format:
    """Tell the format by the file's first bytes, and find its units."""
    found = fetched_once(file, store, "format", lambda: _format_in_place(file))
    return found or CopiedStream(file, store)


@contextlib.contextmanager
def _damage_explained(file: File) -> Iterator[None]:
    """Turn Arrow's errors about a file's content into an UnreadableError that names the file.

    An OSError that may come from the system or from a failed transfer is raised as it is, so that
    the caller tries again.
    """
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
        may_be_transfer = not (file.is_local or isinstance(file, CarefulFile))
        if isinstance(error, OSError) and (error.errno or may_be_transfer):  # It is tried again.
            raise
        raise UnreadableError(
            f"cannot read {file.name}: {error}.",
            "It may be cut short or damaged: write or copy it again.",
            path=file.name,
        ) from error


def _format_in_place(file: File) -> Format | None:
    """Return the file's format, or None for a stream with dictionaries, which must be copied."""
    with file.open() as handle:
        start = handle.read_at(min(8, file.size), 0)
        handle.seek(0)
        with _damage_explained(file):
            if start.startswith(b"ARROW1"):
                return IpcFile(handle, file.is_local)
            if start.startswith(b"ORC"):
                return Orc(handle)
            if start.startswith(MESSAGE):
                return _stream_in_place(handle, file)
    if start.startswith(b"PAR1"):
        raise UnreadableError(
            f"{file.name} is a Parquet file.", "Use parquet_input_fn.", path=file.name
        )
    if start.startswith(b"FEA1"):
        raise UnreadableError(
            f"{file.name} is in version 1 of Feather, which Arrow is dropping.",
            "Pass pyarrow.feather.read_table(path).",
            path=file.name,
        )
    raise UnreadableError(
        f"{file.name} is no Arrow, Feather or ORC file.",
        "Name only such files, with a glob if need be.",
        path=file.name,
    )


def _stream_in_place(handle: pa.NativeFile, file: File) -> IpcStream | None:
    """Return the format of a stream that is complete, or None if its schema has dictionaries."""
    if any(map(schemas.holds_dictionary, pa.ipc.open_stream(handle).schema.types)):
        return None
    handle.seek(0)
    found = IpcStream(handle, file.is_local)
    _require_end_mark(handle, file)
    return found


def _require_end_mark(handle: pa.NativeFile, file: File) -> None:
    """Raise unless `handle`, which has just read a stream, is just after its end mark.

    The file must end there too. Arrow would accept a stream that is cut between two batches, and
    ignore what follows the mark.
    """
    if handle.read_at(8, handle.tell() - 8) != MESSAGE + bytes(4):
        raise UnreadableError(
            f"{file.name} has no end mark, so it may be cut short or still being written.",
            "Close its writer. To read it as it stands, pass pyarrow.ipc.open_stream(path).",
            path=file.name,
        )
    if handle.tell() < file.size:
        raise UnreadableError(
            f"{file.name} goes on after its end mark, as when streams are appended.",
            "Write each stream to a file of its own.",
            path=file.name,
        )
