"""The interface of a text format, and the source that parses files once, into the store."""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError, about
from inputfns.sources import schemas
from inputfns.sources.arrays import dtype_of
from inputfns.sources.base import BaseSource, Chunks, ReadOptions, file_key, with_locations
from inputfns.sources.text.by_file import ByFile, for_one_of_several
from inputfns.sources.text.cells import FileProfile, ValueOptions
from inputfns.sources.text.decoding import DecoderState, decode
from inputfns.sources.text.type_inference import InferredColumns
from inputfns.storage.decompression import COMPRESSED, read_blocks
from inputfns.storage.file import File, name_of
from inputfns.storage.file_sets import refuse_empty_files
from inputfns.storage.file_systems import FileSystem
from inputfns.storage.listing import Paths, find_files
from inputfns.store.entries import EntryKey, Write, digest_of_parts
from inputfns.store.pinned import Pinned, write_batch
from inputfns.store.plain_data import storable
from inputfns.store.store import Store
from inputfns.support.progress import pass_progress

P = TypeVar("P", bound=FileProfile)
T = TypeVar("T")
Encoding: TypeAlias = str | Mapping[str, str] | None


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
    """The form of it that `TextFormat.load` reads from the store."""


class TextFormat(abc.ABC, Generic[P]):
    """Parses files, and infers types from their profiles. TextSource and shards both drive it.

    It holds only the caller's options, so files can be parsed in any order and any process.
    """

    suffixes: Sequence[str]
    dtypes_name, columns_name = "dtypes", "columns"  # the caller's arguments, for remedies

    def __init__(self, encoding: Encoding, options: ValueOptions) -> None:
        if not isinstance(options.dayfirst, (bool, np.bool_, type(None))):
            raise ArgumentTypeError(f"dayfirst must be True or False, not {options.dayfirst!r}.")
        self.encoding, self.options = ByFile("encoding", encoding, None, _known_encoding), options

    def find(self, paths: Paths, filesystem: FileSystem | None) -> list[File]:
        endings = [suffix + packed for suffix in self.suffixes for packed in COMPRESSED]
        files = find_files(paths, filesystem, endings)
        refuse_empty_files(files)
        self.encoding.match([file.name for file in files])
        return files

    @contextlib.contextmanager
    def parsing(self, file: File, files: Sequence[File]) -> Iterator[None]:
        """Make an error from within name this one of the files."""
        try:
            with about(file.name):
                yield
        except InputError as error:
            if len(files) == 1:
                raise
            raise for_one_of_several(error) from error.__cause__

    @abc.abstractmethod
    def parse(
        self, read: Callable[[], Iterator[bytes]], file: str, keep: Callable[[ParsedBlock], T]
    ) -> tuple[P, list[T]]:
        """Return the profile of the UTF-8 that `read()` yields, and `keep(block)` of each block."""

    @abc.abstractmethod
    def reparse(
        self,
        text: Iterator[bytes],
        profile: P,
        blocks: Sequence[BlockPosition],
        types: InferredColumns,
    ) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Yield at least these blocks' rows, with their lines, from text at the first's offset."""

    @abc.abstractmethod
    def load(
        self, parsed: Pinned, stored: Sequence[int], names: Sequence[str], types: InferredColumns
    ) -> dict[str, pa.Array]:
        """Return those of the named columns that a stored block has, for `types` to convert."""

    @abc.abstractmethod
    def infer(self, files: Sequence[P], asked: Mapping[str, np.dtype]) -> InferredColumns:
        """Give each column a type: the one that is `asked` for, or else the one its cells show."""


def _known_encoding(encoding: str | None) -> str | None:
    try:
        "".encode("utf-8" if encoding is None else encoding)
    except (LookupError, TypeError) as error:
        remedy = "Give a name such as 'utf-8' or 'cp1252'."
        raise InputError(f"encoding cannot be {encoding!r}.", remedy) from error
    return encoding


@storable
class _ParsedFile(NamedTuple):
    profile: FileProfile
    blocks: list[tuple[int, list[int]]]
    """For each block, its number of rows and the segments that hold it."""
    digest: str
    """Of the text, for the resume record."""


def _parse_file(
    format: TextFormat, file: File, write: Write, count_rows: Callable[[int], object] = int
) -> _ParsedFile:
    digest = hashlib.sha256()

    def text() -> Iterator[bytes]:
        nonlocal digest
        digest = hashlib.sha256()  # A format may start again.
        for _, block in decode(
            file, read_blocks(file), DecoderState(format.encoding.of(file.name))
        ):
            digest.update(block)
            yield block

    def keep(block: ParsedBlock) -> tuple[int, list[int]]:
        count_rows(block.position.rows)
        return block.position.rows, [write_batch(write, batch) for batch in block.to_store]

    profile, blocks = format.parse(text, file.name, keep)
    return _ParsedFile(profile, blocks, digest.hexdigest()[:16])


class TextSource(BaseSource):
    """A piece is a block. The store keeps it as written, so other `dtypes` need no parse."""

    def __init__(
        self,
        format: TextFormat,
        paths: Paths,
        filesystem: FileSystem | None = None,
        dtypes: Mapping[str, object] | None = None,
        store: Store | None = None,
    ) -> None:
        self._format, self._files = format, format.find(paths, filesystem)
        self._asked = _resolved(dtypes or {})
        self.name, self.store = name_of(self._files), store or Store()
        self._partitions, self._constants = schemas.partition_values(self._files)
        # The name counts too, since a profile holds it for messages.
        options = digest_of_parts(type(format).__name__, vars(format))
        keys = [file_key(file).of(file.name, options) for file in self._files]
        with pass_progress(None, "row", f"Parsing {self.name}") as bar:
            self._parsed = [
                self._parsed_file(file, key, bar.update)
                for file, key in zip(self._files, keys, strict=True)
            ]
        # A column's type and notation follow from all the files, so each piece depends on them all.
        everything = digest_of_parts(keys, self._constants)
        self._key = EntryKey((everything,), all(key.is_lasting for key in keys))
        self._pieces: list[tuple[int, int, list[int]]] = []  # file, first row, segments
        self.piece_rows: list[int] = []
        for number, parsed in enumerate(self._parsed):
            first_row = 0
            for rows, segments in parsed.contents.blocks:
                self._pieces.append((number, first_row, segments))
                self.piece_rows.append(rows)
                first_row += rows
        self._infer()

    def _parsed_file(
        self, file: File, key: EntryKey, count_rows: Callable[[int], object]
    ) -> Pinned[_ParsedFile]:
        parse = functools.partial(_parse_file, self._format, file)
        with_progress = functools.partial(parse, count_rows=count_rows)
        with self._format.parsing(file, self._files):
            return Pinned(self.store, f"the rows of {file.name}", with_progress, key, parse)

    def _infer(self) -> None:
        profiles = [parsed.contents.profile for parsed in self._parsed]
        self._columns = columns = self._format.infer(profiles, self._asked)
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
        loaded = self._format.load(self._parsed[file], stored, columns, self._columns)
        values = {key: self._columns.convert(key, cells, name) for key, cells in loaded.items()}
        batch = pa.record_batch(values) if values else schemas.only_rows(rows)
        wanted = schemas.select(self.schema, columns)
        batch = schemas.conform(batch, wanted, name, self._constants[file])
        chunks = (batch.slice(at, chunk_rows) for at in range(0, rows, chunk_rows))
        yield from with_locations(chunks, self._files[file], first_row, start)

    def piece_key(self, piece: int) -> EntryKey:
        return self._key.of(piece, repr(self._asked))

    def fingerprint(self) -> dict[str, str]:
        pairs = zip(self._files, self._parsed, strict=True)
        return {file.key: parsed.contents.digest for file, parsed in pairs}

    def with_ids_as_written(self, columns: Sequence[str]) -> TextSource:
        """Return a source in which these columns are text, unless they hold plain whole numbers."""
        types, problems = self._columns.inferred, self._columns.problems
        unplain = [name for name in columns if name in types and not types[name].is_lossless]
        unclear = [name for name in columns if name in problems and name not in types]
        return self.with_options(ReadOptions(dict.fromkeys([*unplain, *unclear], "string")))

    def with_options(self, options: ReadOptions) -> TextSource:
        asked = _resolved(options.dtypes)
        if asked == self._asked:
            return self
        other = copy.copy(self)
        other._asked = asked
        other._infer()
        return other


def _resolved(dtypes: Mapping[str, object]) -> dict[str, np.dtype]:
    return {column: dtype_of(column, asked) for column, asked in dtypes.items()}
