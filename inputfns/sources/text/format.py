"""What a text format does for any reader: parse one file, then settle the types of all files.

A format holds only the caller's settings, so files can be parsed in any order and any process.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.sources import schemas
from inputfns.sources.text.cells import Spelling
from inputfns.sources.text.decoding import COMPRESSED, check_encoding
from inputfns.sources.text.type_inference import Findings, InferredType
from inputfns.storage.file import File
from inputfns.storage.listing import Paths, find_files

F = TypeVar("F", bound=Findings)
R = TypeVar("R")
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Columns:
    """What all the files together show about their columns."""

    types: Mapping[str, pa.DataType]
    verdicts: Mapping[str, InferredType]
    problems: Mapping[str, str]
    """Columns that cannot be read, and why."""
    doubts: Mapping[str, str]
    """Columns that can be read, but perhaps not as the writer meant."""
    header_doubt: str | None = None

    def schema(self, name: str, partitions: pa.Schema) -> pa.Schema:
        if not self.types:
            raise InputError(f"{name} holds no data.", "Write it again, or check the path.")
        schemas.check_width(len(self.types), name)
        return schemas.with_partitions(pa.schema(self.types.items()), partitions)


class TextFormat(abc.ABC, Generic[F, R]):
    """`F` is what it learns from a file, and `R` a block of parsed rows."""

    suffixes: Sequence[str]

    def __init__(self, encoding: str | None, spelling: Spelling) -> None:
        check_encoding(encoding)
        if not isinstance(spelling.dayfirst, (bool, np.bool_, type(None))):
            raise ArgumentTypeError(f"dayfirst must be True or False, not {spelling.dayfirst!r}.")
        self.encoding, self.spelling = encoding, spelling

    def find(self, paths: Paths, filesystem: Any) -> list[File]:
        endings = [suffix + packed for suffix in self.suffixes for packed in COMPRESSED]
        return find_files(paths, filesystem, endings)

    def first_that_reads(self, attempt: Callable[[Any], T]) -> T:
        """Return `attempt(format)`, which parses one file, with this format or a fitter one."""
        return attempt(self)

    @abc.abstractmethod
    def parse(self, text: Iterable[bytes], file: str, keep: Callable[[R], None]) -> F:
        """Pass each block of rows in a file's UTF-8 to `keep`, and return what they showed."""

    @abc.abstractmethod
    def settle(self, files: Sequence[F], asked: Mapping[str, np.dtype]) -> Columns:
        """Give each column a type: the one that is `asked` for, or else the one its cells show."""
