"""Tells the format of some files, for callers that take paths of any kind."""

from __future__ import annotations

import inspect
from typing import Any, Literal

from inputfns.errors import InputError, listed, suggest
from inputfns.sources.arrow.files import SUFFIXES, ArrowFilesSource
from inputfns.sources.base import BaseSource
from inputfns.sources.parquet.source import ParquetSource
from inputfns.sources.text.csv import CsvFormat
from inputfns.sources.text.json import JsonFormat
from inputfns.sources.text.source import TextSource
from inputfns.storage.decompression import COMPRESSED
from inputfns.storage.file import File
from inputfns.storage.listing import Paths, find_files
from inputfns.store.store import Store

Kind = Literal["parquet", "csv", "json", "arrow"]

# The first kind that any file has is read. Its source leaves out a folder's documents.
_KINDS: list[tuple[Kind, tuple[str, ...]]] = [
    ("parquet", (".parquet", ".parq", ".pq")),
    ("csv", CsvFormat.suffixes),
    ("arrow", SUFFIXES),
    ("json", JsonFormat.suffixes),
    ("csv", (".txt",)),
]


def kind_of(paths: Paths) -> Kind:
    """Go by the files' names, or else by the first bytes."""
    files = find_files(paths)
    for kind, suffixes in _KINDS:
        if found := _ending_in(files, suffixes):
            others = tuple(end for other, ends in _KINDS if other != kind for end in ends)
            if mixed := _ending_in(find_files(paths, None, _with_packed(suffixes)), others):
                raise InputError(
                    f"{found[0].name} and {mixed[0].name} are files of different kinds.",
                    "Choose one kind with a glob, such as 'folder/*.csv'.",
                )
            return kind
    return "parquet" if files[0].read_at(3, 0) in (b"PAR", b"") else "csv"


def files_of(paths: Paths, kind: Kind) -> list[File]:
    """Return the files that a source of this kind would read."""
    return find_files(paths, None, [end for other, ends in _KINDS if other == kind for end in ends])


def source_of(paths: Paths, kind: Kind, skip_errors: int | None = None, **text: Any) -> BaseSource:
    """Open the files. `text` has arguments for a text format, such as `sep`."""
    if kind in ("csv", "json"):
        make = CsvFormat if kind == "csv" else JsonFormat
        known = list(inspect.signature(make).parameters)
        for name in set(text) - set(known):
            raise InputError(f"{kind} files have no option {name!r}.", suggest(name, known))
        return TextSource(make(**text), paths, skip_errors=skip_errors)
    if text:
        raise InputError(f"{kind} files have no option {listed(text)}.", "Leave that out.")
    if kind == "parquet":
        return ParquetSource(paths, skip_errors=skip_errors)
    return ArrowFilesSource(files_of(paths, kind), Store(), skip_errors=skip_errors)


def _with_packed(suffixes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(suffix + packed for suffix in suffixes for packed in COMPRESSED)


def _ending_in(files: list[File], suffixes: tuple[str, ...]) -> list[File]:
    return [file for file in files if file.path.lower().endswith(_with_packed(suffixes))]
