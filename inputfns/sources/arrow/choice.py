"""Finds the source for whatever `arrow_input_fn` is given.

Files and tables are read where they lie. Anything that can only be streamed is read once, here,
into the store. No library is imported just to recognise its objects.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator

import pandas as pd
import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.sources.arrow.batches import BatchesSource, stream_source
from inputfns.sources.arrow.files import SUFFIXES, ArrowFilesSource
from inputfns.sources.arrow.fragments import dataset_source
from inputfns.sources.arrow.hugging_face import HuggingFaceSource
from inputfns.sources.base import BaseSource
from inputfns.sources.memory import ColumnsSource, frame_columns
from inputfns.storage.file_systems import FileSystem
from inputfns.storage.listing import find_files
from inputfns.store.store import Store

_NAME = "the Arrow data"


def arrow_source(
    data: object,
    filesystem: FileSystem | None = None,
    store: Store | None = None,
    skip_errors: int | None = None,
) -> BaseSource:
    """Return the source for paths, a DataFrame, a table, a data set or an Arrow stream.

    The order of the tests matters. A table or a DataFrame may also offer a stream, but need not be
    copied as a stream must.
    """
    store = store or Store()
    is_stream = hasattr(data, "__arrow_c_stream__")
    if isinstance(data, (str, os.PathLike, list, tuple, set, Iterator)) and not is_stream:
        return ArrowFilesSource(
            find_files(data, filesystem, SUFFIXES), store, skip_errors=skip_errors
        )
    if filesystem is not None:
        raise InputError(f"filesystem is for paths, not {type(data).__name__}.", "Leave it out.")
    if isinstance(data, pd.DataFrame):
        return ColumnsSource(frame_columns(data), "the DataFrame", nan="null")
    if isinstance(data, pa.RecordBatch):
        data = pa.Table.from_batches([data])
    if isinstance(data, pa.Table):
        return BatchesSource(_NAME, [(_NAME, data.schema, data.to_batches())], in_memory=True)
    if _is(data, "pyarrow.dataset", "Dataset", "Scanner"):
        return dataset_source(data, store, skip_errors)
    if _is(data, "datasets", "Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"):
        return HuggingFaceSource(data)
    if not is_stream and hasattr(data, "to_pyarrow_dataset"):  # a DeltaTable
        return dataset_source(data.to_pyarrow_dataset(), store, skip_errors)
    if not is_stream:
        raise ArgumentTypeError(
            "data must be paths, a data set, or have __arrow_c_stream__, as Arrow, Polars and "
            f"DuckDB tables do, and {type(data).__name__} has not.",
            "Collect a lazy query.",
        )
    try:
        stream = pa.RecordBatchReader.from_stream(data)
    except pa.ArrowInvalid as error:
        raise InputError(
            f"Arrow cannot read this {type(data).__name__} as a table: {error}.",
            "Pass a whole table, with any column of a type that Arrow lacks cast or dropped.",
        ) from error
    source = stream_source(stream, _NAME)
    if isinstance(data, pa.RecordBatchReader) and not source.piece_rows:
        raise InputError(
            "the stream has no rows left. It can be read only once.",
            "Make a new one, or use replace() on the input_fn that read it.",
        )
    return source


def _is(data: object, module: str, *classes: str) -> bool:
    """Tell whether `data` is an instance of one of a module's classes, without importing it.

    If the module has not been imported, there can be no such instance.
    """
    return isinstance(data, tuple(getattr(sys.modules.get(module), name, ()) for name in classes))
