"""The interface of a text format, and the source that parses files once into scratch space."""

from __future__ import annotations

import abc
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.sources import schemas
from inputfns.sources.arrays import dtype_of
from inputfns.sources.base import BaseSource, Chunks, with_locations
from inputfns.sources.scratch import Scratch
from inputfns.sources.text.cells import FileProfile, ValueOptions
from inputfns.sources.text.decoding import DecoderState, decode
from inputfns.sources.text.type_inference import InferredColumns
from inputfns.storage.decompression import COMPRESSED, read_blocks
from inputfns.storage.file import File, name_of
from inputfns.storage.file_systems import FileSystem
from inputfns.storage.listing import Paths, find_files
from inputfns.support.progress import pass_progress

P = TypeVar("P", bound=FileProfile)
T = TypeVar("T")


class BlockPosition(NamedTuple):
    """Where about a mebibyte of whole rows lies in a file's UTF-8. Lines count from 1."""

    offset: int
    """A byte at or before the first row, from which the format can parse."""
    offset_line: int
    line: int
    rows: int
    size: int


class ParsedBlock(NamedTuple):
    position: BlockPosition
    batch: pa.RecordBatch
    """The values as written: types are known only once all files are parsed."""
    to_store: Sequence[pa.RecordBatch]
    """The form of it that `TextFormat.load` reads from scratch space."""


class TextFormat(abc.ABC, Generic[P]):
    """Parses files, and infers types from their profiles. TextSource and shards both drive it.

    It holds only the caller's options, so files can be parsed in any order and any process.
    """

    suffixes: Sequence[str]
    dtypes_name, columns_name = "dtypes", "columns"  # the caller's arguments, for remedies

    def __init__(self, encoding: str | None, options: ValueOptions) -> None:
        try:
            "".encode("utf-8" if encoding is None else encoding)
        except (LookupError, TypeError) as error:
            remedy = "Give a name such as 'utf-8' or 'cp1252'."
            raise InputError(f"encoding cannot be {encoding!r}.", remedy) from error
        if not isinstance(options.dayfirst, (bool, np.bool_, type(None))):
            raise ArgumentTypeError(f"dayfirst must be True or False, not {options.dayfirst!r}.")
        self.encoding, self.options = encoding, options

    def find(self, paths: Paths, filesystem: FileSystem | None) -> list[File]:
        endings = [suffix + packed for suffix in self.suffixes for packed in COMPRESSED]
        return find_files(paths, filesystem, endings)

    @abc.abstractmethod
    def parse(
        self, read: Callable[[], Iterator[bytes]], file: str, keep: Callable[[ParsedBlock], T]
    ) -> tuple[P, list[T]]:
        """Return the profile of the UTF-8 that `read()` yields, and `keep(block)` of each block."""

    @abc.abstractmethod
    def reparse(
        self, text: Iterator[bytes], profile: P, blocks: Sequence[BlockPosition]
    ) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Yield at least these blocks' rows, with their lines, from text at the first's offset."""

    @abc.abstractmethod
    def load(
        self, scratch: Scratch, stored: Sequence[int], names: Sequence[str], types: InferredColumns
    ) -> dict[str, pa.Array]:
        """Return those of the named columns that a stored block has, for `types` to convert."""

    @abc.abstractmethod
    def infer(self, files: Sequence[P], asked: Mapping[str, np.dtype]) -> InferredColumns:
        """Give each column a type: the one that is `asked` for, or else the one its cells show."""


class TextSource(BaseSource):
    """A piece is a block. Scratch space keeps it as written, so other `dtypes` need no parse."""

    def __init__(
        self,
        format: TextFormat,
        paths: Paths,
        filesystem: FileSystem | None = None,
        dtypes: Mapping[str, object] | None = None,
    ) -> None:
        self._format, self._files = format, format.find(paths, filesystem)
        self._asked = _resolved(dtypes or {})
        self._parse()

    def _parse(self) -> None:
        self.name, self._scratch = name_of(self._files), Scratch()
        self._partitions, self._constants = schemas.partition_values(self._files)
        self._digests: dict[str, str] = {}
        self._pieces: list[tuple[int, int, list[int]]] = []  # file, first row, stored batches
        self._profiles, self.piece_rows = [], list[int]()
        with pass_progress(None, "row", f"Parsing {self.name}") as bar:
            for number, file in enumerate(self._files):
                read, put = (
                    functools.partial(self._text, file),
                    functools.partial(self._put, bar.update),
                )
                profile, blocks = self._format.parse(read, file.name, put)
                self._profiles.append(profile)
                first_row = 0
                for rows, batches in blocks:
                    self._pieces.append((number, first_row, batches))
                    self.piece_rows.append(rows)
                    first_row += rows
        self._infer()

    def _text(self, file: File) -> Iterator[bytes]:
        digest = hashlib.sha256()
        for _, block in decode(file, read_blocks(file), DecoderState(self._format.encoding)):
            digest.update(block)
            yield block
        self._digests[file.key] = digest.hexdigest()[:16]

    def _put(self, count: Callable[[int], object], block: ParsedBlock) -> tuple[int, list[int]]:
        count(block.position.rows)
        return block.position.rows, [self._scratch.add(batch) for batch in block.to_store]

    def _infer(self) -> None:
        self._columns = columns = self._format.infer(self._profiles, self._asked)
        self.schema = columns.schema(self.name, self._partitions)
        self.problems, self.column_warnings = columns.problems, columns.warnings
        self.header_warning = columns.header_warning
        if not self.piece_rows:
            remedy = "If that is a row, pass header=False."
            empty = InputError(f"{self.name} has a header and no rows.", remedy)
            columns.problems.update({f.name: empty for f in self.schema if f.type == pa.null()})

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        (file, first_row, stored), rows = self._pieces[piece], self.piece_rows[piece]
        name = self._files[file].name
        loaded = self._format.load(self._scratch, stored, columns, self._columns)
        values = {key: self._columns.convert(key, cells, name) for key, cells in loaded.items()}
        batch = pa.record_batch(values) if values else schemas.only_rows(rows)
        wanted = schemas.select(self.schema, columns)
        batch = schemas.conform(batch, wanted, name, self._constants[file])
        chunks = (batch.slice(at, chunk_rows) for at in range(0, rows, chunk_rows))
        yield from with_locations(chunks, name, first_row, start)

    def fingerprint(self) -> dict[str, str]:
        return self._digests

    def with_options(self, dtypes: Mapping[str, object], nulls_given: bool) -> TextSource:
        asked = _resolved(dtypes)
        if asked == self._asked:
            return self
        other = object.__new__(TextSource)  # copy.copy would parse again, as unpickling does
        other.__dict__.update(self.__dict__, _asked=asked)
        other._infer()
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {key: self.__dict__[key] for key in ("_format", "_files", "_asked", "_digests")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._parse()
        for file in self._files:
            if self._digests[file.key] != state["_digests"][file.key]:
                raise file.changed()


def _resolved(dtypes: Mapping[str, object]) -> dict[str, np.dtype]:
    return {column: dtype_of(column, asked) for column, asked in dtypes.items()}
