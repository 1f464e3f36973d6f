"""Tells the format of some files, for callers that take paths of any kind.

Those are the command line, WALS and `InputFn`'s methods that take a table's path. They call
`kind_of`, and then open the files with `source_of`. The factories of one format do not come here.
"""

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

# The first kind that any file has is read. JSON and .txt come late, since a folder of other data
# may hold such documents beside it. The chosen kind's source leaves those out.
_KINDS: list[tuple[Kind, tuple[str, ...]]] = [
    ("parquet", (".parquet", ".parq", ".pq")),
    ("csv", CsvFormat.suffixes),
    ("arrow", SUFFIXES),
    ("json", JsonFormat.suffixes),
    ("csv", (".txt",)),
]


def kind_of(paths: Paths) -> Kind:
    """Return the format of the files, going by their names.

    The first kind in `_KINDS` that any file has is chosen. Files of another kind beside it are an
    error, as CSV files among Parquet files are. The exception is a folder's documents, such as
    `notes.json` or `notes.txt`, which the chosen kind's source leaves out.

    If no name has a known suffix, the first file decides: Parquet if it begins as Parquet does or
    is empty, and else CSV.
    """
    files = find_files(paths)
    for kind, suffixes in _KINDS:
        if found := _ending_in(files, suffixes):
            others = tuple(end for other, ends in _KINDS if other != kind for end in ends)
            # This lists what the source would read: all the files but a folder's documents.
            if mixed := _ending_in(find_files(paths, None, _with_packed(suffixes)), others):
                raise InputError(
                    f"{found[0].name} and {mixed[0].name} are files of different kinds.",
                    "Choose one kind with a glob, such as 'folder/*.csv'.",
                )
            return kind
    return "parquet" if files[0].read_at(3, 0) in (b"PAR", b"") else "csv"


def files_of(paths: Paths, kind: Kind) -> list[File]:
    """Return the files that a source of this kind would read."""
    suffixes = next(ends for other, ends in _KINDS if other == kind)
    return find_files(paths, None, _with_packed(suffixes) if kind in ("csv", "json") else suffixes)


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
    """Return each suffix alone and with each ending of a compressed file, as in ".csv.gz"."""
    return tuple(suffix + packed for suffix in suffixes for packed in COMPRESSED)


def _ending_in(files: list[File], suffixes: tuple[str, ...]) -> list[File]:
    return [file for file in files if file.path.lower().endswith(_with_packed(suffixes))]
