"""The source behind each kind of table that `wals_input_fn` takes."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

import pandas as pd

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.input_fn import pipeline_of
from inputfns.sources.arrow import arrow_source, frames_source
from inputfns.sources.base import BaseSource
from inputfns.sources.parquet.source import ParquetSource
from inputfns.sources.text.csv import CsvFormat
from inputfns.sources.text.json import JsonFormat
from inputfns.sources.text.source import TextSource
from inputfns.storage.decompression import COMPRESSED
from inputfns.storage.file import File
from inputfns.storage.listing import Paths, find_files
from inputfns.wals.inputs.from_input_fn import delivered_source
from inputfns.wals.matrices.entries import ColumnNames, EntryTable

# Each text format, or None for Parquet, with its suffixes. The first that any file has is read.
# Its source leaves out a folder's documents.
_KINDS: list[tuple[type[CsvFormat | JsonFormat] | None, tuple[str, ...]]] = [
    (kind, tuple(suffix + packed for suffix in suffixes for packed in COMPRESSED))
    for kind, suffixes in (
        (None, (".parquet", ".parq", ".pq")),
        (CsvFormat, CsvFormat.suffixes),
        (JsonFormat, JsonFormat.suffixes),
        (CsvFormat, (".txt",)),
    )
]


def table_of(data: object, given: Mapping[str, str | None], budget: int) -> EntryTable:
    """Return the table in `data`. `given` has the arguments `row`, `col`, `value` and `weight`."""
    pipeline = pipeline_of(data)
    source = None if pipeline else _source_of(data)
    row, col, value, weight = (None if name is None else str(name) for name in given.values())
    if row is None or col is None or row == col:
        among = "" if source is None else f", from {listed(source.schema.names)}"
        raise InputError(f"pass row= and col= to name two columns of ids{among}.")
    names = ColumnNames(row, col, value, weight)
    if pipeline:
        source = delivered_source(pipeline, names, budget)
    assert source is not None
    return EntryTable(source, names)


def _source_of(data: object) -> BaseSource:
    if isinstance(data, BaseSource):
        return data
    module = sys.modules.get("inputfns.shards")  # It loads Dask.
    if module and isinstance(data, module.Shards):
        from inputfns.shards.source import ShardsSource

        return ShardsSource(data)
    if isinstance(data, list | tuple) and any(isinstance(each, pd.DataFrame) for each in data):
        return frames_source(data)
    if isinstance(data, str | os.PathLike | list | tuple):
        return _files_source(data)
    if isinstance(data, pd.DataFrame) or hasattr(data, "__arrow_c_stream__"):
        return arrow_source(data)
    raise ArgumentTypeError(
        f"data is a {type(data).__name__}.",
        "Give paths, a DataFrame or a list of them, Arrow data, Shards, a SciPy sparse matrix, or "
        "an InputFn such as source_input_fn(...).",
    )


def _files_source(paths: Paths) -> BaseSource:
    """Tell the kind of the files by their names. Without a known suffix, they are Parquet."""
    files = find_files(paths)
    for kind, endings in _KINDS:
        if found := _ending_in(files, endings):
            others = tuple(end for other, ends in _KINDS if other is not kind for end in ends)
            if mixed := _ending_in(find_files(paths, None, endings), others):
                raise InputError(
                    f"{found[0].name} and {mixed[0].name} are files of different kinds.",
                    "Choose one kind with a glob, such as 'folder/*.csv'.",
                )
            return ParquetSource(paths) if kind is None else TextSource(kind(), paths)
    return ParquetSource(paths)


def _ending_in(files: list[File], endings: tuple[str, ...]) -> list[File]:
    return [file for file in files if file.path.lower().endswith(endings)]
