"""The factories: the public functions that make an `InputFn` from some kind of data.

Most do the same three things. They check the shared options by making an `Options`, open a source,
and hand both to a feed, which `input_of` turns into the input. So a bad option or a missing file
raises in the factory, and not when training begins. `reader_input_fn` and `mix` have pipelines of
their own.

`@showing` adds the shared options to a factory's signature, and appends the sections "Shared
options", "Returns" and "Raises" to its docstring.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.input_fn import InputFn, ReaderInputFn, RowsInputFn, rows_pipeline
from inputfns.pipeline import tf1_compat
from inputfns.pipeline.assembly import assembled
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.columns.layout import Naming
from inputfns.pipeline.feeds.base import Feed
from inputfns.pipeline.feeds.examples import example_feed
from inputfns.pipeline.feeds.table import TableFeed
from inputfns.pipeline.mixed import MixedPipeline
from inputfns.pipeline.option_help import showing
from inputfns.pipeline.options import (
    AllOptions,
    CommonOptions,
    Filters,
    Names,
    Options,
    OptionsWithoutBatching,
    OptionsWithoutFilters,
    Transform,
)
from inputfns.pipeline.reader import ReaderPipeline
from inputfns.sources.arrow.batches import frames_source
from inputfns.sources.arrow.choice import arrow_source
from inputfns.sources.custom import CustomSource, Source
from inputfns.sources.examples import Indexable
from inputfns.sources.parquet.source import ParquetSource
from inputfns.sources.reader import Reader
from inputfns.sources.text.csv import CsvFormat, SkippedFooter, SkippedRows
from inputfns.sources.text.format import Encoding
from inputfns.sources.text.json import JsonFormat
from inputfns.sources.text.source import TextSource
from inputfns.sources.tfrecord.source import TFRecordSource
from inputfns.storage.listing import Paths
from inputfns.support.arguments import positive_numbers
from inputfns.support.nests import Nest

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem
    from pyarrow.fs import FileSystem
    from typing_extensions import Unpack

    from inputfns.shards import Shards


@showing(OptionsWithoutFilters)
def parquet_input_fn(
    paths: Paths,
    *,
    filters: Filters | None = None,
    filesystem: FileSystem | AbstractFileSystem | None = None,
    **options: Unpack[OptionsWithoutFilters],
) -> InputFn:
    """Read Parquet files.

    Args:
        paths: A file, folder, glob or URI, or a list of them. `key=value` folders become columns.
        filters: The rows to keep: a `pyarrow.compute` expression, or tuples such as
            `[("year", ">=", 2020)]`.
        filesystem: A pyarrow or fsspec file system. By default it follows from the path.
        **options: The options that all factories share.

    Examples:
        >>> pd.DataFrame({"x": [1, 2, 3], "y": [0, 1, 0]}).to_parquet("rows.parquet")
        >>> fn = ifn.parquet_input_fn("rows.parquet", label="y", batch_size=2)
        >>> [labels.numpy().tolist() for features, labels in fn()]
        [[0, 1], [0]]
    """
    checked = Options().replace(filters=filters, **options)
    source = ParquetSource(paths, filesystem, checked.new_store(), checked.skip_errors)
    return input_of(TableFeed(source, checked))


@showing(AllOptions)
def csv_input_fn(
    paths: Paths,
    *,
    sep: str | None = None,
    header: bool | int | Literal["infer"] | None = "infer",
    names: Sequence[str] | None = None,
    encoding: Encoding = None,
    decimal: str | None = None,
    thousands: str | None = None,
    dayfirst: bool | None = None,
    skiprows: SkippedRows = None,
    skipfooter: SkippedFooter = 0,
    na_values: object = None,
    quotechar: str | None = None,
    escapechar: str | None = None,
    empty_rows: Literal["error", "skip", "keep"] = "error",
    filesystem: FileSystem | AbstractFileSystem | None = None,
    **options: Unpack[AllOptions],
) -> InputFn:
    """Read delimited text, such as CSV, plain or compressed.

    Any part of the format that you do not give is worked out from each file.

    Args:
        paths: A file, folder, glob or URI, or a list of them. `key=value` folders become columns.
        sep: The separator, of one character or more.
        header: Whether the first row names the columns, or the number of the row that does.
        names: The columns' names.
        encoding: The text encoding, unless it is UTF-8, UTF-16 or UTF-32; or a dict by file.
        decimal: The decimal mark.
        thousands: The mark between thousands.
        dayfirst: Whether 01/02/2024 is in February.
        skiprows: How many lines to skip at the top, or a list of line numbers from 0. A dict
            gives them for single files, by name: `{"may.csv": [2]}`.
        skipfooter: Rows to skip at the end of each file, or such a dict.
        na_values: More texts that mean null.
        quotechar: The quote mark, or "" if quotes are ordinary characters.
        escapechar: The mark that makes the next character ordinary, or "" for none.
        empty_rows: What to do with a row of only empty cells above the last row of data.
        filesystem: A pyarrow or fsspec file system. By default it follows from the path.
        **options: The options that all factories share.
    """
    checked = Options().replace(**options)
    format = CsvFormat(
        sep=sep,
        header=header,
        names=names,
        encoding=encoding,
        decimal=decimal,
        thousands=thousands,
        dayfirst=dayfirst,
        skiprows=skiprows,
        skipfooter=skipfooter,
        na_values=na_values,
        quotechar=quotechar,
        escapechar=escapechar,
        empty_rows=empty_rows,
    )
    source = TextSource(
        format, paths, filesystem, checked.dtypes, checked.new_store(), checked.skip_errors
    )
    return input_of(TableFeed(source, checked))


@showing(AllOptions)
def json_input_fn(
    paths: Paths,
    *,
    encoding: Encoding = None,
    dayfirst: bool | None = None,
    filesystem: FileSystem | AbstractFileSystem | None = None,
    **options: Unpack[AllOptions],
) -> InputFn:
    """Read JSON Lines, or an array of records, plain or compressed.

    Args:
        paths: A file, folder, glob or URI, or a list of them. `key=value` folders become columns.
        encoding: The text encoding, unless it is UTF-8, UTF-16 or UTF-32; or a dict by file.
        dayfirst: Whether 01/02/2024 is in February.
        filesystem: A pyarrow or fsspec file system. By default it follows from the path.
        **options: The options that all factories share.
    """
    checked = Options().replace(**options)
    source = TextSource(
        JsonFormat(encoding, dayfirst),
        paths,
        filesystem,
        checked.dtypes,
        checked.new_store(),
        checked.skip_errors,
    )
    return input_of(TableFeed(source, checked))


@showing(AllOptions)
def tfrecord_input_fn(
    paths: Paths,
    features: Mapping[str, object] | None = None,
    *,
    filesystem: FileSystem | AbstractFileSystem | None = None,
    **options: Unpack[AllOptions],
) -> InputFn:
    """Read TFRecord files of `Example`s or `SequenceExample`s. Checksums are verified.

    Args:
        paths: A file, folder, glob or URI, or a list of them. `key=value` folders become columns.
        features: As for `tf.io.parse_example`. By default they follow from a sample of records.
        filesystem: A pyarrow or fsspec file system. By default it follows from the path.
        **options: The options that all factories share.
    """
    from inputfns.tensors import example_parser, example_types  # They load TensorFlow.

    checked = Options().replace(**options)
    declared = None if features is None else example_types.checked(features)
    parser = functools.partial(example_parser.ExampleParser, declared)
    naming = Naming(lists=example_parser.list_defaults(declared))
    source = TFRecordSource(
        paths,
        filesystem,
        parser,
        checked.new_store(),
        checked.skip_errors,
        example_types.foreign_records,
    )
    return input_of(TableFeed(source, checked, naming))


@showing(AllOptions)
def arrow_input_fn(
    data: object,
    *,
    filesystem: FileSystem | AbstractFileSystem | None = None,
    **options: Unpack[AllOptions],
) -> InputFn:
    """Read Arrow data: in memory, as a stream, in files, or in another library's data set.

    Args:
        data: Anything with `__arrow_c_stream__`, such as an Arrow table, a Polars frame or a DuckDB
            result. Or a `pyarrow.dataset.Dataset`, or a Hugging Face `Dataset`. Or Arrow IPC,
            Feather or ORC files: a file, folder, glob or URI, or a list of them.
        filesystem: For paths, a pyarrow or fsspec file system. By default it follows from them.
        **options: The options that all factories share.
    """
    checked = Options().replace(**options)
    source = arrow_source(data, filesystem, checked.new_store(), checked.skip_errors)
    return input_of(TableFeed(source, checked))


@showing(AllOptions)
def shards_input_fn(
    shards: Shards | Sequence[pd.DataFrame], **options: Unpack[AllOptions]
) -> InputFn:
    """Read pandas shards.

    Args:
        shards: `Shards`, which are run once, now, or a list of DataFrames. Columns are matched by
            name, and NaN is a null.
        **options: The options that all factories share.
    """
    checked = Options().replace(**options)
    if isinstance(shards, (list, tuple)):
        return input_of(TableFeed(frames_source(shards), checked))
    from inputfns.shards import Shards, source  # It loads Dask.

    if not isinstance(shards, Shards):
        raise ArgumentTypeError(
            f"shards must be Shards or a list of DataFrames, not {type(shards)}."
        )
    return input_of(TableFeed(source.ShardsSource(shards), checked))


@showing(AllOptions)
def source_input_fn(source: Source, **options: Unpack[AllOptions]) -> InputFn:
    """Read a source of your own, with all the guarantees of the built-in ones.

    Args:
        source: Anything with the members of `Source`.
        **options: The options that all factories share.
    """
    checked = Options().replace(**options)
    return input_of(TableFeed(CustomSource(source), checked))


@showing(AllOptions)
def indexed_input_fn(
    examples: Indexable, *, workers: int = 0, **options: Unpack[AllOptions]
) -> InputFn:
    """Read anything with `len()` and `[i]`, such as a PyTorch dataset.

    A shuffle is a full permutation of the examples.

    Args:
        examples: Its `[i]` gives one example: a dict, or `(features, label)`, each a dict or one
            value. In options, features that are no dict are named "x", and such a label "y".
        workers: How many processes read examples. With 0, a thread of this process does.
        **options: The options that all factories share.
    """
    return input_of(example_feed(examples, Options().replace(workers=workers, **options)))


@showing(OptionsWithoutBatching)
def numpy_input_fn(
    x: Nest,
    y: Nest = None,
    batch_size: int = 128,
    num_epochs: int | None = 1,
    shuffle: bool | None = None,
    queue_capacity: int = 1000,
    num_threads: int = 1,
    **options: Unpack[OptionsWithoutBatching],
) -> InputFn:
    """Read NumPy arrays, as TensorFlow 1's `numpy_input_fn` did.

    The arrays are not copied, and may be memory-mapped.

    Args:
        x: The features: an array, or a dict of arrays. In options, a lone array is named "x".
        y: The labels, likewise. In options, a lone array is named "y".
        batch_size: Rows in a batch.
        num_epochs: Passes over the data, or None for no end.
        shuffle: True or False; it must be given.
        queue_capacity: Checked, and without effect: a shuffle is a full permutation.
        num_threads: Checked, and without effect: no thread count changes the order.
        **options: The options that all factories share.
    """
    checked = tf1_compat.options(
        batch_size, num_epochs, shuffle, queue_capacity, num_threads, options
    )
    return input_of(tf1_compat.numpy_feed(x, y, checked), tensors_in_graph=True)


@showing(OptionsWithoutBatching)
def pandas_input_fn(
    x: pd.DataFrame,
    y: pd.Series | pd.DataFrame | None = None,
    batch_size: int = 128,
    num_epochs: int | None = 1,
    shuffle: bool | None = None,
    queue_capacity: int | None = 1000,
    num_threads: int = 1,
    target_column: str | tuple[str, ...] = "target",
    **options: Unpack[OptionsWithoutBatching],
) -> InputFn:
    """Read a DataFrame, as TensorFlow 1's `pandas_input_fn` did.

    Args:
        x: The features. The DataFrame's index does not become a feature.
        y: The labels, with the index of `x`: a Series for a tensor, a DataFrame for a dict.
        batch_size: Rows in a batch.
        num_epochs: Passes over the data, or None for no end.
        shuffle: True or False; it must be given.
        queue_capacity: Checked, and without effect: a shuffle is a full permutation.
        num_threads: Checked, and without effect: no thread count changes the order.
        target_column: The name under which `nulls`, `dtypes` and `transform` see a Series `y`.
        **options: The options that all factories share.
    """
    checked = tf1_compat.options(
        batch_size, num_epochs, shuffle, queue_capacity, num_threads, options
    )
    return input_of(tf1_compat.pandas_feed(x, y, target_column, checked), tensors_in_graph=True)


@showing(CommonOptions)
def generator_input_fn(
    x: Callable[[], Iterable[Mapping[Any, object]]],
    target_key: str | Sequence[str] | None = None,
    batch_size: int = 128,
    num_epochs: int | None = 1,
    shuffle: bool = True,
    queue_capacity: int = 1000,
    num_threads: int = 1,
    pad_value: object = None,
    **options: Unpack[CommonOptions],
) -> InputFn:
    """Batch a generator's examples, as TensorFlow 1's `generator_input_fn` did.

    Args:
        x: A generator function that yields one dict an example. It is called once an epoch.
        target_key: The label's key; several keys give a dict of labels.
        batch_size: Examples in a batch.
        num_epochs: Passes over the data, or None for no end.
        shuffle: Whether to shuffle the examples.
        queue_capacity: How many examples a shuffle holds back to mix with later ones.
        num_threads: Checked, and without effect: no thread count changes the order.
        pad_value: Lets arrays vary in shape, and pads them to the largest in each batch.
        **options: The options that all factories share.
    """
    others = {**options, "pad_value": pad_value}
    # Of TensorFlow 1's three factories, only this one took a `shuffle` that was no bool.
    if shuffle in (None, 0, 1):
        shuffle = bool(shuffle)
    checked = tf1_compat.options(
        batch_size, num_epochs, shuffle, queue_capacity, num_threads, others
    )
    feed = tf1_compat.generator_feed(x, target_key, queue_capacity, checked)
    return input_of(feed, tensors_in_graph=True)


def reader_input_fn(
    reader: Callable[[], Nest],
    *,
    label: Names | None = None,
    spec: Nest = None,
    prefetch: int = 0,
    transform: Transform | None = None,
) -> InputFn:
    """Feed a new batch from a Python function at every step.

    Args:
        reader: Returns one whole batch a call: an array, or dicts and tuples of arrays. It ends
            the data by raising StopIteration.
        label: A key of the batch gives `(features, tensor)`, and a list of keys `(features, dict)`.
        spec: `tf.TensorSpec`s in the form of a batch, after `transform`. By default, types and
            shapes are those of the first batch, with the leading dimension left open.
        prefetch: How many batches to read ahead. With 0, the reader is called as a step needs it.
        transform: A function from one batch of arrays to another.

    Returns:
        An `InputFn` that reads the batches once. The only step that it takes is `map`.

    Raises:
        InputError: If an argument is not valid. A bad batch raises when it is read.
    """
    return ReaderInputFn(ReaderPipeline(Reader(reader), label, spec, prefetch, transform))


def mix(inputs: Sequence[InputFn], weights: Sequence[float]) -> InputFn:
    """Blend inputs of the same columns, so that each batch holds each one's share to within a row.

    An epoch is one pass over the first input. The others go on where they were, and start over as
    needed. Each keeps its own shuffle, filters and transforms; all else is as the first input has
    it. `replace`, `filter`, `map` and `split` on the result act on every input.

    Args:
        inputs: Inputs whose rows can be counted: any but readers, and generators without `cache`.
        weights: A positive number for each. Only their ratios matter.

    Returns:
        An `InputFn` of the blended rows.

    Raises:
        InputError: If there is not one positive weight for each input, an input's rows cannot be
            counted, or the inputs' columns differ.
    """
    if not isinstance(inputs, (list, tuple)):
        raise ArgumentTypeError(f"inputs must be a list of InputFns, not {type(inputs).__name__}.")
    ratios = positive_numbers("weights", weights)
    if len(ratios) != len(inputs):
        raise InputError(
            f"mix got {len(inputs)} inputs and {len(ratios)} weights.", "Give one weight for each."
        )
    remedy = "Put its rows in a DataFrame or a file, and mix that."
    chains, shares = [], []
    for fn, weight in zip(inputs, ratios, strict=True):
        pipeline = rows_pipeline(fn, "mix", remedy)
        # A mix within a mix is flattened: its inputs divide its share among them.
        inner_shares = pipeline.shares or [1.0]
        shares += [share * weight / sum(ratios) for share in inner_shares]
        for chain in pipeline.inputs:
            if not chain.is_counted:
                raise InputError(
                    f"mix cannot count the rows of {chain.name}.",
                    f"{remedy} Or call .cache() on it.",
                )
            chains.append(chain)
    return RowsInputFn(MixedPipeline(chains, shares))


def input_of(feed: Feed, tensors_in_graph: bool = False) -> InputFn:
    """Return the input that reads a feed, through the steps that the feed's options name.

    With `tensors_in_graph`, calling it in a TensorFlow 1 graph gives tensors and not a Dataset.
    """
    return RowsInputFn(Pipeline(assembled(feed)), tensors_in_graph)
