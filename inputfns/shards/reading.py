"""The public readers: `read_csv`, `read_json` and `read_parquet`.

Each takes pandas' arguments, checks them at once, finds the files and returns lazy `Shards`. The
rows are read when they are first needed. An argument of pandas that is not supported is never
ignored if it would change the result: `_check_pandas_arguments` refuses it.
"""

from __future__ import annotations

import csv
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from inputfns.errors import ArgumentTypeError, InputError, suggest
from inputfns.pipeline.columns.filters import RowFilter
from inputfns.shards import dtypes
from inputfns.shards.csv import CsvReader, PandasCsvFormat
from inputfns.shards.json import NANOSECONDS, JsonReader, PandasJsonFormat
from inputfns.shards.parquet import ShardedParquet
from inputfns.shards.shards import SHARD_BYTES, Shards, described
from inputfns.shards.text import InputTypesReader, Key, TextReader
from inputfns.sources.text.csv import CsvFormat, SkippedFooter, SkippedRows
from inputfns.sources.text.dialect import SPACES
from inputfns.sources.text.format import Encoding
from inputfns.storage.file_systems import FileSystem, StorageOptions, filesystem_for
from inputfns.storage.listing import Paths
from inputfns.support.arguments import one_of, whole_number

# Values of pandas' other arguments that ask for what is done anyway, or only choose a way to do it.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "engine": ("c", "python", "pyarrow", "ujson", "auto"),
    "compression": ("infer", "gzip", "bz2", "xz", "zstd", "zip", None),
    "low_memory": (True, False),
    "memory_map": (True, False),
    "cache_dates": (True, False),
    "skipinitialspace": (True,),
    "float_precision": ("high", "round_trip"),
    "precise_float": (True,),
    "lines": (True,),
    "orient": ("records",),
}


def read_csv(
    paths: Paths,
    *,
    sep: str | None = None,
    delimiter: str | None = None,
    header: int | str | None = "infer",
    names: Iterable[Key] | None = None,
    index_col: Key | Sequence[Key] | None = None,
    usecols: Iterable[Key] | Callable[[Key], bool] | None = None,
    dtype: object = None,
    skiprows: SkippedRows = None,
    skipfooter: SkippedFooter = 0,
    nrows: int | None = None,
    na_values: object = None,
    keep_default_na: bool = True,
    na_filter: bool = True,
    parse_dates: bool | Iterable[Key] | None = None,
    dayfirst: bool | None = None,
    thousands: str | None = None,
    decimal: str | None = None,
    quotechar: str | None = None,
    escapechar: str | None = None,
    empty_rows: Literal["error", "skip", "keep"] = "error",
    quoting: int = csv.QUOTE_MINIMAL,
    encoding: Encoding = None,
    storage_options: StorageOptions | None = None,
    filesystem: FileSystem | None = None,
    shard_bytes: int = SHARD_BYTES,
    types: Literal["pandas", "input_fn"] = "pandas",
    **others: object,
) -> Shards:
    """Read delimited text, plain or compressed. What is not given is worked out from each file.

    Arguments that `pandas.read_csv` also has mean the same here.

    Args:
        paths: A file, folder, glob or URI, or a list of them. `key=value` folders become columns.
        sep: The separator, of one character or more. Of patterns, only the one for any whitespace
            is supported.
        delimiter: Another name for `sep`.
        header: The number of the row that names the columns, or None if there is no such row.
        names: The columns' labels: one for each column, or for each one in `usecols`.
        index_col: The column that becomes the index, or a list of them, by label or position. By
            default the index counts the rows over all files.
        usecols: The columns to read: all names or all positions, or a function that tells from a
            label whether to read it.
        dtype: One type for all columns, or a dict of types by column.
        skiprows: How many lines to skip at the top of each file, or a list of line numbers from 0.
            A dict gives them for single files, by name.
        skipfooter: How many rows to skip at the end of each file, or such a dict.
        nrows: The most rows to return, over all files. The files are still parsed whole.
        na_values: More texts that mean a missing value.
        keep_default_na: Whether empty cells, "NA" and the like are missing values.
        na_filter: With False, `na_values` and `keep_default_na` are both turned off.
        parse_dates: The columns to parse as dates, or True for those of `index_col`. Other dates
            stay text.
        dayfirst: Whether 01/02/2024 is in February.
        thousands: The mark between thousands.
        decimal: The decimal mark.
        quotechar: The quote mark.
        escapechar: The mark that makes the next character ordinary.
        empty_rows: What to do with a row of only empty cells above the last row of data, as in
            `csv_input_fn`.
        quoting: `csv.QUOTE_MINIMAL` or `csv.QUOTE_ALL`, which read alike, or `csv.QUOTE_NONE` if
            quotes are ordinary characters.
        encoding: The text encoding, unless it is UTF-8, UTF-16 or UTF-32; or a dict by file.
        storage_options: Settings for the file system of a URI, such as its keys.
        filesystem: A pyarrow or fsspec file system. By default it follows from the path.
        shard_bytes: About how much text makes a shard. Text is cut only about once a mebibyte.
        types: With "input_fn", columns have the names, types and nulls that `csv_input_fn` gives.
            That rules out `usecols`, `parse_dates`, `keep_default_na` and `na_filter`.
        **others: Other arguments of `pandas.read_csv`. One is accepted only if it would not change
            the result, as with `engine`.

    Returns:
        Lazy shards of the files' rows, in order. All shards have the same dtypes.

    Raises:
        InputError: If no file is found, or an argument has a value that is not supported. Errors in
            the rows are raised later, when the shards are first needed.
        ArgumentTypeError: For an argument that pandas does not have either.
    """
    _check_pandas_arguments(pd.read_csv, others)
    if sep is not None and delimiter is not None:
        raise InputError("sep and delimiter are the same argument.", "Pass only one of them.")
    if quoting not in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE):
        raise InputError(
            f"quoting={quoting!r} is not supported.",
            "Leave it out, and give the types with dtype=.",
        )
    labels = None if names is None else _keys("names", names)
    if labels and len(set(map(str, labels))) < len(labels):
        raise InputError(f"names has a name twice: {labels}.", "Give each column its own.")
    if usecols is not None and not callable(usecols):
        usecols = list(dict.fromkeys(_keys("usecols", usecols)))
        if {type(key) for key in usecols} not in ({int}, {str}):
            raise InputError(f"usecols must be all names or all positions, not {usecols}.")
    if index_col is None or index_col is False:
        index_col = []
    index = _keys("index_col", index_col if isinstance(index_col, (list, tuple)) else [index_col])
    dates = index if parse_dates is True else _date_keys("parse_dates", parse_dates)
    is_like_input = _is_like_input(
        types,
        usecols=usecols,
        parse_dates=dates,
        keep_default_na=not (keep_default_na and na_filter),
    )
    format = (_InputCsvFormat if is_like_input else PandasCsvFormat)(
        names=None if labels is None else list(map(str, labels)),
        sep=_literal_separator(delimiter if sep is None else sep),
        header=header,
        encoding=encoding,
        decimal=decimal,
        thousands=thousands,
        dayfirst=dayfirst,
        skiprows=skiprows,
        skipfooter=skipfooter,
        na_values=na_values if na_filter else None,
        quotechar="" if quoting == csv.QUOTE_NONE else quotechar,
        escapechar=escapechar,
        empty_rows=empty_rows,
    )
    filesystem = filesystem_for(paths, filesystem, storage_options)
    if isinstance(format, PandasCsvFormat):
        format.given_labels, format.usecols = labels, usecols
        reader: TextReader = CsvReader(
            format, paths, filesystem, dates, keep_default_na and na_filter
        )
    else:
        reader = InputTypesReader(format, paths, filesystem)
    return _text_shards("read_csv", reader, dtype, nrows, shard_bytes, index)


def read_json(
    paths: Paths,
    *,
    usecols: Iterable[str] | None = None,
    dtype: object = None,
    convert_dates: bool | Iterable[str] = True,
    keep_default_dates: bool = True,
    date_unit: str | None = None,
    dayfirst: bool | None = None,
    encoding: Encoding = None,
    nrows: int | None = None,
    storage_options: StorageOptions | None = None,
    filesystem: FileSystem | None = None,
    shard_bytes: int = SHARD_BYTES,
    types: Literal["pandas", "input_fn"] = "pandas",
    **others: object,
) -> Shards:
    """Read JSON Lines, or an array of records, plain or compressed.

    Arguments that `pandas.read_json` also has mean the same here.

    Args:
        paths: A file, folder, glob or URI, or a list of them. `key=value` folders become columns.
        usecols: The names of the columns to read. By default, all.
        dtype: One type for all columns, or a dict of types by column. True and False both leave the
            types to be inferred.
        convert_dates: The columns to parse as dates, besides those of `keep_default_dates`. With
            False, none is parsed.
        keep_default_dates: Whether a column's name marks it as dates. Such a name ends in "_at" or
            "_time", begins with "timestamp", or is "modified", "date" or "datetime".
        date_unit: The unit of dates that are written as numbers: "s", "ms", "us" or "ns". By
            default it follows from the size of the whole column's numbers.
        dayfirst: Whether 01/02/2024 is in February.
        encoding: The text encoding, unless it is UTF-8, UTF-16 or UTF-32; or a dict by file.
        nrows: The most rows to return, over all files. The files are still parsed whole.
        storage_options: Settings for the file system of a URI, such as its keys.
        filesystem: A pyarrow or fsspec file system. By default it follows from the path.
        shard_bytes: About how much text makes a shard, as in `read_csv`.
        types: With "input_fn", columns have the names, types and nulls that `json_input_fn` gives.
            That rules out `usecols`, `convert_dates` and `date_unit`.
        **others: Other arguments of `pandas.read_json`. One is accepted only if it would not change
            the result, as with `lines=True` or `orient="records"`.

    Returns:
        Lazy shards of the files' rows, in order. All shards have the same dtypes.

    Raises:
        InputError: If no file is found, or an argument has a value that is not supported. Errors in
            the rows are raised later, when the shards are first needed.
        ArgumentTypeError: For an argument that pandas does not have either.
    """
    _check_pandas_arguments(pd.read_json, others)
    format, dtype = PandasJsonFormat(encoding, dayfirst), None if isinstance(dtype, bool) else dtype
    filesystem = filesystem_for(paths, filesystem, storage_options)
    if _is_like_input(
        types, usecols=usecols, convert_dates=convert_dates is not True, date_unit=date_unit
    ):
        plain = InputTypesReader(format, paths, filesystem)
        return _text_shards("read_json", plain, dtype, nrows, shard_bytes, [])
    reader = JsonReader(
        format,
        paths,
        filesystem,
        None if usecols is None else list(map(str, _keys("usecols", usecols))),
        _date_keys("convert_dates", convert_dates),
        convert_dates is not False and keep_default_dates,
        date_unit and one_of("date_unit", date_unit, list(NANOSECONDS)),
    )
    return _text_shards("read_json", reader, dtype, nrows, shard_bytes, [])


def read_parquet(
    paths: Paths,
    *,
    columns: Iterable[str | int] | None = None,
    filters: Any = None,
    storage_options: StorageOptions | None = None,
    filesystem: FileSystem | None = None,
    shard_bytes: int | None = None,
    **others: object,
) -> Shards:
    """Read Parquet files, in order.

    Args:
        paths: A file, folder, glob or URI, or a list of them. `key=value` folders become columns.
        columns: The labels of the columns to read. By default, all.
        filters: Which rows to keep, as in `pandas.read_parquet`: tuples such as
            `[("year", ">", 2020)]`, or a pyarrow expression.
        storage_options: Settings for the file system of a URI, such as its keys.
        filesystem: A pyarrow or fsspec file system. By default it follows from the path.
        shard_bytes: About how much uncompressed data makes a shard. Without it, saved shards come
            back as they were, and other files in shards of 32 MiB.
        **others: Other arguments of `pandas.read_parquet`. One is accepted only if it would not
            change the result, as with `engine`.

    Returns:
        Lazy shards of the files' rows. All shards have the same dtypes. A named index is restored.
            Without one, the index counts the rows over all files.

    Raises:
        InputError: If no file is found, `columns` is empty, `filters` do not fit the columns, or
            another argument has a value that is not supported.
        ArgumentTypeError: For an argument that pandas does not have either.
    """
    _check_pandas_arguments(pd.read_parquet, others)
    wanted = None if columns is None else list(map(str, _keys("columns", columns)))
    if wanted == []:
        raise InputError("columns is empty.", "Name at least one, or pass None for all.")
    size = None if shard_bytes is None else whole_number("shard_bytes", shard_bytes)
    source = ShardedParquet(paths, filesystem_for(paths, filesystem, storage_options))
    row_filter = None if filters is None else RowFilter(filters, source)
    shards = Shards(lambda: source.plan(wanted, row_filter, size))
    return described(shards, f"read_parquet({source.name})")


def _check_pandas_arguments(reader: Callable[..., object], others: Mapping[str, object]) -> None:
    """Raise unless each of `others` is an argument of `reader` with a default or harmless value."""
    known = inspect.signature(reader).parameters
    for name, value in others.items():
        if name == "skip_errors":
            raise ArgumentTypeError(
                "shards cannot leave out damaged data.",
                "An input_fn with skip_errors lists it in `skipped`. Mend or remove those parts.",
            )
        if name not in known:
            raise ArgumentTypeError(
                f"{reader.__name__} has no argument {name!r}.", suggest(name, known)
            )
        allowed = (known[name].default, *_HARMLESS.get(name, ()))
        # The types must match too, since 0 == False and 1 == True.
        if not any(type(value) is type(each) and value == each for each in allowed):
            raise InputError(
                f"{reader.__name__} cannot honour {name}={value!r} across shards.",
                "Leave it out and do that work in transform_shard, or call "
                f"pandas.{reader.__name__} on each file with Shards([dask.delayed(...), ...]).",
            )


class _InputCsvFormat(CsvFormat):
    """The format of `csv_input_fn`, whose messages name the argument `dtype` and not `dtypes`."""

    dtypes_name = "dtype"


def _is_like_input(types: str, **pandas_rules: object) -> bool:
    """Return whether `types` asks for the types of an input_fn.

    `pandas_rules` tells, for each argument that this rules out, whether the caller gave it. If one
    was given together with such `types`, that is an error.
    """
    if one_of("types", types, ("pandas", "input_fn")) == "pandas":
        return False
    for name in (name for name, is_given in pandas_rules.items() if is_given):
        raise InputError(
            f"{name} is one of pandas' rules, which types='input_fn' turns off.", "Leave it out."
        )
    return True


def _keys(argument: str, given: object) -> list[Key]:
    """Return a list of names or positions as plain Python values."""
    if isinstance(given, Iterable) and not isinstance(given, (str, Mapping)):
        keys = [key.item() if isinstance(key, np.generic) else key for key in given]
        if all(type(key) in (str, int) for key in keys):
            return keys
    raise ArgumentTypeError(f"{argument} must be a list of names or positions, not {given!r}.")


def _date_keys(argument: str, given: object) -> list[Key]:
    """Return the columns that an argument for dates lists. None, True and False list none."""
    return [] if given is None or isinstance(given, bool) else _keys(argument, given)


def _literal_separator(sep: str | None) -> str | None:
    """Return the separator as plain text, without the escapes that pandas needs.

    pandas takes a separator of two or more characters for a regular expression, so its users write
    `||` with a backslash before each bar. Those are removed. The patterns for whitespace and for a
    tab pass as they are, and a separator with any other backslash, or with an unescaped `*`, `+`,
    `?`, `[` or `(`, is refused. So is a choice between separators, such as `;|,`. All else is plain
    text, also `||` and `~|~`, which would make no sense as choices.
    """
    if not isinstance(sep, str) or len(sep) < 2 or sep in (SPACES, r"\t"):
        return sep
    choices = re.split(r"(?<!\\)\|", sep)
    is_choice = all(choices) and len(set(choices)) > 1
    if is_choice or re.search(r"[\\*+?\[(]", re.sub(r"\\\W", "", sep)):
        raise InputError(
            rf"sep={sep!r} is a pattern, and the only one supported is '\s+'.",
            "Give the separator as it is written, with a backslash before any of | * + ? [ (. "
            "Spaces round cells are dropped anyway.",
        )
    return re.sub(r"\\(\W)", r"\1", sep)


def _text_shards(
    call: str,
    reader: TextReader,
    dtype: object,
    nrows: int | None,
    shard_bytes: int,
    index: list[Key],
) -> Shards:
    """Check the arguments that the text formats share, and return the reader's lazy shards.

    `call` is the public function's name, for `repr`. `index` has the columns of `index_col`.
    """
    nrows = None if nrows is None else whole_number("nrows", nrows, 0)
    column_dtypes, size = dtypes.checked(dtype), whole_number("shard_bytes", shard_bytes)
    shards = Shards(lambda: reader.plan(column_dtypes, nrows, size, index))
    return described(shards, f"{call}({reader.name})")
