"""Every kind of source, made from the same Arrow data. A new source needs one entry in SOURCES.

The data is a list of files, and a file is a list of tables, which are its row groups. All the
tables have one schema, and any of them may be empty. A source keeps as much of that shape as it
can: Parquet keeps the files and the row groups, CSV only the files, and arrays neither.

    files = [[table[:3], table[3:7]], [table[7:]]]
    for name in sources_with(is_counted=True, holds_lists=True):
        fn = SOURCES[name](files, tmp_path / name, batch_size=4)

Every source takes columns of int64, float64 and text, and gives them these types. Most also take
lists of those. None shuffles unless the options say so. Other defaults are the factory's own.

The formats differ in a few ways that a test's data has to allow for:

- TFRecord stores floats in 32 bits, so use values such as 0.5 that survive that. Its text has no
  encoding, so `as_numpy_iterator` gives `bytes` where other sources give `str`.
- CSV cannot tell empty text from a null, and reads text that looks like a number as a number.
- Sources of NumPy arrays and DataFrames make a dense column of lists that all have one length.
- Some sources need `dtypes` for some columns, and indexed examples and generators need `ragged`
  for lists. They get them here, merged with those among the options. So pass these two options in
  the call, because `replace` would put yours in their place.
"""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import tensorflow as tf
from pyarrow import orc

import inputfns as ifn
from tests.helpers import write_examples

SAMPLED_ROWS = 16
"""A source of single examples takes the types of its columns from this many of the first rows."""


@dataclasses.dataclass(frozen=True)
class SourceKind:
    """One way to make an input_fn, and what that input_fn can do."""

    make: Callable[..., ifn.InputFn]
    is_counted: bool = True
    """It knows its number of rows, and so can be filtered, split and mixed."""
    holds_lists: bool = True
    """A column may hold a list of any length in each row."""
    holds_nulls: bool = True
    """A column of single values may have nulls."""
    is_files: bool = False
    """It writes the data to the folder, and reads it from there."""

    def __call__(self, files, folder, **options):
        """Return an input_fn of these files. The folder must be empty, or not exist yet."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        return self.make(files, folder, **{"shuffle": False, **options})


def sources_with(**abilities):
    """Return the names of the sources that match, as in `sources_with(holds_lists=True)`."""
    return [
        name
        for name, source in SOURCES.items()
        if all(getattr(source, ability) == wanted for ability, wanted in abilities.items())
    ]


def row_groups(table, rows):
    """Cut a table into the row groups of one file. An empty table gives one empty row group."""
    return [table.slice(start, rows) for start in range(0, max(len(table), 1), rows)]


# The same data in other shapes.


def groups_of(files):
    return [group for groups in files for group in groups]


def table_of(files):
    return pa.concat_tables(groups_of(files))


def frame_of(table):
    """Integers with nulls get pandas's nullable type, since they would turn into floats."""
    frame = table.to_pandas()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_integer(column.type) and column.null_count:
            frame[name] = pd.array(column.to_pylist(), "Int64")
    return frame


def frames_of(files):
    """Return a DataFrame for each file."""
    frame = frame_of(table_of(files))
    borders = np.cumsum([0, *(sum(map(len, groups)) for groups in files)])
    return [frame.iloc[start:stop] for start, stop in itertools.pairwise(borders)]


def array_of(column):
    """Return a column as a NumPy array. Numbers with nulls give a masked array."""
    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    if is_number and column.null_count:
        return np.ma.array(column.fill_null(0).to_numpy(), mask=column.is_null().to_numpy())
    return column.to_numpy()


def value_type(field):
    """Return the type of a column's values, or of the items of its lists."""
    return field.type.value_type if pa.types.is_list(field.type) else field.type


def with_dtypes(fields, options):
    """Return the options with `dtypes` for these columns, unless the options give their own."""
    dtypes = {field.name: str(value_type(field)) for field in fields}
    return options | {"dtypes": dtypes | options.get("dtypes", {})}


def with_dtypes_of_blank_columns(files, options):
    """Name the types that a source cannot infer, because the first rows show no value of them."""
    head = table_of(files)[:SAMPLED_ROWS]
    blank = [
        field
        for field in head.schema
        if all(value in (None, []) for value in head[field.name].to_pylist())
    ]
    return with_dtypes(blank, options)


def options_for_examples(files, options):
    """Single examples may only differ in the length of a list if `ragged` allows it."""
    ragged = options.get("ragged") or {}
    if isinstance(ragged, dict) and options.get("pad_value") is None:
        lists = [field.name for field in table_of(files).schema if pa.types.is_list(field.type)]
        options = options | {"ragged": dict.fromkeys(lists, "ragged") | ragged}
    return with_dtypes_of_blank_columns(files, options)


# Files.


def paths_in(folder, files, suffix):
    return [folder / f"part-{number:03}.{suffix}" for number in range(len(files))]


def write_row_groups(open_writer, files, paths):
    for groups, path in zip(files, paths, strict=True):
        with open_writer(str(path), groups[0].schema) as writer:
            for group in groups:
                writer.write_table(group)


def from_parquet(files, folder, **options):
    write_row_groups(pq.ParquetWriter, files, paths_in(folder, files, "parquet"))
    return ifn.parquet_input_fn(folder, **options)


def from_dataset(files, folder, **options):
    write_row_groups(pq.ParquetWriter, files, paths_in(folder, files, "parquet"))
    return ifn.arrow_input_fn(ds.dataset(folder), **options)


def from_feather(files, folder, **options):
    # This is the format and the compression of `pyarrow.feather.write_feather`.
    compressed = pa.ipc.IpcWriteOptions(compression="lz4")
    open_writer = functools.partial(pa.ipc.new_file, options=compressed)
    write_row_groups(open_writer, files, paths_in(folder, files, "feather"))
    return ifn.arrow_input_fn(folder, **options)


def from_orc(files, folder, **options):
    for groups, path in zip(files, paths_in(folder, files, "orc"), strict=True):
        orc.write_table(pa.concat_tables(groups), path)
    return ifn.arrow_input_fn(folder, **options)


def from_csv(files, folder, **options):
    for frame, path in zip(frames_of(files), paths_in(folder, files, "csv"), strict=True):
        frame.to_csv(path, index=False)
    return ifn.csv_input_fn(folder, **with_dtypes_of_blank_columns(files, options))


def from_json(files, folder, **options):
    for groups, path in zip(files, paths_in(folder, files, "jsonl"), strict=True):
        path.write_text("\n".join(map(json.dumps, pa.concat_tables(groups).to_pylist())) + "\n")
    return ifn.json_input_fn(folder, **with_dtypes_of_blank_columns(files, options))


def tfrecord_features(table):
    """Return `features` for this table, or None if they can be inferred from the records."""
    if not any(column.null_count or pa.types.is_list(column.type) for column in table.columns):
        return None
    features = {}
    for field in table.schema:
        dtype = {"int64": tf.int64, "double": tf.float32}.get(str(value_type(field)), tf.string)
        is_list = pa.types.is_list(field.type)
        features[field.name] = (
            tf.io.RaggedFeature(dtype) if is_list else tf.io.FixedLenFeature([], dtype)
        )
    return features


def from_tfrecord(files, folder, compression="", **options):
    suffix = "tfrecord.gz" if compression else "tfrecord"
    for groups, path in zip(files, paths_in(folder, files, suffix), strict=True):
        # A record leaves out the features that are null, or whose list is empty.
        examples = [
            {name: value for name, value in row.items() if value not in (None, [])}
            for row in pa.concat_tables(groups).to_pylist()
        ]
        write_examples(path, examples, compression)
    if not all(sum(map(len, groups)) for groups in files):
        (folder / "_SUCCESS").touch()  # It says that a file of 0 bytes is meant.
    table = table_of(files)
    floats = [field for field in table.schema if value_type(field) == pa.float64()]
    return ifn.tfrecord_input_fn(folder, tfrecord_features(table), **with_dtypes(floats, options))


def from_gzip_tfrecord(files, folder, **options):
    return from_tfrecord(files, folder, "GZIP", **options)


# Data in memory.


class Pieces:
    """A user's own source, with one piece for each table."""

    def __init__(self, tables):
        self.tables = tables
        self.schema = tables[0].schema
        self.piece_rows = [len(table) for table in tables]

    def read(self, piece, columns):
        return self.tables[piece].select(columns)


class PiecesAsFrames(Pieces):
    def read(self, piece, columns):
        return frame_of(super().read(piece, columns))


def from_arrow_table(files, folder, **options):
    return ifn.arrow_input_fn(table_of(files), **options)


def from_arrow_stream(files, folder, **options):
    return ifn.arrow_input_fn(table_of(files).to_reader(), **options)


def from_frames(files, folder, **options):
    return ifn.shards_input_fn(frames_of(files), **options)


def from_shards(files, folder, **options):
    return ifn.shards_input_fn(ifn.shards.Shards.from_pandas(frames_of(files)), **options)


def from_custom_source(files, folder, **options):
    return ifn.source_input_fn(Pieces(groups_of(files)), **options)


def from_custom_source_of_frames(files, folder, **options):
    return ifn.source_input_fn(PiecesAsFrames(groups_of(files)), **options)


def from_indexed(files, folder, **options):
    examples = table_of(files).to_pylist()
    return ifn.indexed_input_fn(examples, **options_for_examples(files, options))


def from_numpy(files, folder, **options):
    table = table_of(files)
    arrays = {name: array_of(table[name]) for name in table.column_names}
    return ifn.numpy_input_fn(arrays, **options)


def from_pandas(files, folder, **options):
    return ifn.pandas_input_fn(frame_of(table_of(files)), **options)


def yield_each(examples):
    yield from examples


def from_generator(files, folder, **options):
    # A partial can be pickled, and a function that is defined in here could not.
    examples = functools.partial(yield_each, table_of(files).to_pylist())
    return ifn.generator_input_fn(examples, **options_for_examples(files, options))


SOURCES = {
    "parquet": SourceKind(from_parquet, is_files=True),
    "csv": SourceKind(from_csv, is_files=True, holds_lists=False),
    "json": SourceKind(from_json, is_files=True),
    "feather": SourceKind(from_feather, is_files=True),
    "orc": SourceKind(from_orc, is_files=True),
    "dataset": SourceKind(from_dataset, is_files=True),
    "tfrecord": SourceKind(from_tfrecord, is_files=True),
    "tfrecord_gzip": SourceKind(from_gzip_tfrecord, is_files=True),
    "arrow_table": SourceKind(from_arrow_table),
    "arrow_stream": SourceKind(from_arrow_stream),
    "frames": SourceKind(from_frames),
    "shards": SourceKind(from_shards),
    "custom": SourceKind(from_custom_source),
    "custom_frames": SourceKind(from_custom_source_of_frames),
    "indexed": SourceKind(from_indexed),
    "numpy": SourceKind(from_numpy),
    "pandas": SourceKind(from_pandas),
    "generator": SourceKind(from_generator, is_counted=False),
}
