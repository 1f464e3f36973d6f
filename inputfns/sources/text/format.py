"""The interface of a text format, such as CSV or JSON.

A format works in three phases. `parse` reads one file, and gives its blocks and its profile.
`infer` chooses the types, once the profiles of all files are known. `load` fetches a stored block's
columns, each time a piece is read. Parsing never depends on the types, so its result can be kept in
`cache_dir` and used with other `dtypes`.
"""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError, about, listed
from inputfns.sources.text.by_file import ByFile, for_one_of_several
from inputfns.sources.text.cells import FileProfile, Lines, ValueOptions
from inputfns.sources.text.type_inference import InferredColumns
from inputfns.storage.decompression import COMPRESSED
from inputfns.storage.file import File
from inputfns.storage.file_systems import FileSystem
from inputfns.storage.listing import Paths, find_files

P = TypeVar("P", bound=FileProfile)
T = TypeVar("T")
Encoding: TypeAlias = str | Mapping[str, str] | None


class ParsedBlock(NamedTuple):
    """About a mebibyte of whole rows."""

    lines: Lines
    """The line at which each row begins, counted from 1."""
    size: int
    """About how many bytes of text it was."""
    batch: pa.RecordBatch
    """The values as written: types are known only once all files are parsed."""
    to_store: Sequence[pa.RecordBatch]
    """The form of it that `TextFormat.load` reads from the store."""


class StoredBatches(Protocol):
    """The batches that were stored for one file, by the numbers of their segments."""

    def batch(self, number: int, columns: Sequence[str] | None = None) -> pa.RecordBatch:
        """Return a stored batch, or those of `columns` that it has."""


class TextFormat(abc.ABC, Generic[P]):
    """Parses files, and infers types from their profiles.

    It holds only the caller's options, so files can be parsed in any order and any process.
    """

    suffixes: Sequence[str]
    dtypes_name, columns_name = "dtypes", "columns"  # the caller's arguments, for remedies

    def __init__(self, encoding: Encoding, options: ValueOptions) -> None:
        if not isinstance(options.dayfirst, (bool, np.bool_, type(None))):
            raise ArgumentTypeError(f"dayfirst must be True or False, not {options.dayfirst!r}.")
        self.encoding, self.options = ByFile("encoding", encoding, None, _known_encoding), options

    def find(self, paths: Paths, filesystem: FileSystem | None) -> list[File]:
        """Return the files to read, and match the options that are given by file to them."""
        endings = [suffix + packed for suffix in self.suffixes for packed in COMPRESSED]
        files = find_files(paths, filesystem, endings)
        self.encoding.match([file.name for file in files])
        return files

    @contextlib.contextmanager
    def parsing(self, file: File, files: Sequence[File]) -> Iterator[None]:
        """Make an error from within name this file.

        If it is one of several `files`, the remedy is reworded so that it applies to this file
        alone.
        """
        try:
            with about(file.name):
                yield
        except InputError as error:
            if len(files) == 1:
                raise
            raise for_one_of_several(error) from error.__cause__

    @abc.abstractmethod
    def parse(
        self,
        read: Callable[[], Iterator[bytes]],
        file: str,
        keep: Callable[[ParsedBlock], T],
        skip_errors: int | None,
    ) -> tuple[P, list[T]]:
        """Parse one file. Return its profile, and the result of `keep(block)` for each block.

        `read()` yields the file's text as UTF-8, and `file` is its name. A format may start again
        by calling `read` again, and only the last attempt's blocks are then returned. Up to
        `skip_errors` lines that cannot be read are left out, and listed in the profile.
        """

    @abc.abstractmethod
    def load(
        self,
        parsed: StoredBatches,
        stored: Sequence[int],
        names: Sequence[str],
        types: InferredColumns,
    ) -> dict[str, pa.Array]:
        """Return those of the named columns that a stored block has, for `types` to convert.

        `stored` has the segment in `parsed` of each batch of the block's `to_store`.
        """

    @abc.abstractmethod
    def infer(self, files: Sequence[P], asked: Mapping[str, np.dtype]) -> InferredColumns:
        """Give each column a type: the one that is `asked` for, or else the one its cells show."""

    def strays(self, files: Sequence[P]) -> list[InputError]:
        """Return an error for each file that parses, but has nothing to do with the others."""
        return []


def stray_error(file: str, table: str, names: Sequence[str]) -> InputError:
    """Return the error for a file with only these columns, which is unlike the file `table`."""
    return InputError(
        f"{file} is no table like {table}: it has only {listed(names, 5)}.",
        "Write or download it again, or delete it.",
        path=file,
    )


def _known_encoding(encoding: str | None) -> str | None:
    try:
        "".encode("utf-8" if encoding is None else encoding)
    except (LookupError, TypeError) as error:
        remedy = "Give a name such as 'utf-8' or 'cp1252'."
        raise InputError(f"encoding cannot be {encoding!r}.", remedy) from error
    return encoding
