"""The command `inputfns`: looks at files of any format that a factory reads.

Each command opens the files as their factory would, so what it shows is what training would get.
TensorFlow is loaded only for TFRecords, which it parses.

`head`, `describe`, `check` and `profile` are the commands. Each takes the parsed arguments as
`given` and returns the exit status, and its docstring is its text in `--help`.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from inputfns import factories
from inputfns.errors import InputError, InputWarning
from inputfns.input_fn import InputFn, rows_pipeline
from inputfns.pipeline.feeds.table import TableFeed, counted
from inputfns.pipeline.options import Options
from inputfns.sources.base import BaseSource, require_columns, scan
from inputfns.sources.by_suffix import files_of, kind_of, source_of
from inputfns.sources.text.by_file import for_one_of_several
from inputfns.statistics import column_stats
from inputfns.storage.listing import find_files
from inputfns.support.arguments import whole_number

_FORMATS = ("parquet", "csv", "json", "arrow", "tfrecord")
_ANY_NUMBER = 1 << 30  # A `skip_errors` so high that `check` gets past all the damage.
_WIDEST_CELL = 60  # in characters


def _source(paths: Sequence[str], given: argparse.Namespace, skip_errors: int | None) -> BaseSource:
    """Open the files in the given format, with the arguments from `--option`.

    A `skip_errors` among those arguments counts only if the caller passes None.
    """
    options = dict(given.option)
    asked = options.pop("skip_errors", None)
    skip_errors = Options(skip_errors=skip_errors or asked or 0).skip_errors
    if given.format == "tfrecord":
        fn = factories.tfrecord_input_fn(paths, skip_errors=skip_errors, **options)
        return counted(rows_pipeline(fn, "this", "").inputs[0].start).source
    source = source_of(paths, given.format, skip_errors, **options)
    return source.without_damage(skip_errors) if skip_errors and not source.is_verified else source


def _typed_columns(source: BaseSource, given: argparse.Namespace) -> list[str]:
    """Return the chosen columns, less those that hold only nulls.

    Such a column has no type, so no input can read it.
    """
    names = given.columns or source.schema.names
    require_columns(source, names)
    return [name for name in names if source.schema.field(name).type != pa.null()]


def _input(source: BaseSource, given: argparse.Namespace, **options: Any) -> InputFn:
    columns = _typed_columns(source, given)
    options["skip_errors"] = len(source.skipped)
    return factories.input_of(TableFeed(source, Options().replace(columns=columns, **options)))


def _as_written(value: object) -> str:
    """Return a cell as a person would write it: null, 2024-05-31, or [1, 2]."""
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return _as_written(value.decode())
        return f"{len(value):,} bytes"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_as_written, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_as_written(each)}' for key, each in value.items())}}}"
    if isinstance(value, str):  # Quotes show what would be invisible, or pass for a null.
        is_plain = value.isprintable() and value == value.strip() and value not in ("", "null")
        return value if is_plain else json.dumps(value, ensure_ascii=not value.isprintable())
    return "null" if value is None else str(value).removesuffix(" 00:00:00")


def head(given: argparse.Namespace) -> int:
    """Show the first rows."""
    whole_number("-n", given.rows, 0)
    source = _source(given.paths, given, None)
    names = given.columns or source.schema.names
    rows: list[dict[str, Any]] = []
    require_columns(source, names)
    with contextlib.closing(scan(source, names, max(given.rows, 1))) as chunks:
        for _, batch in chunks:
            rows += batch.slice(0, given.rows - len(rows)).to_pylist()
            if len(rows) >= given.rows:
                break
    # A float32 is shown as 2.99, and not with the digits that it gains as a Python float.
    short = {name for name in names if source.schema.field(name).type == pa.float32()}
    cells = [
        [
            _as_written(np.float32(row[name]) if name in short and row[name] else row[name])
            for name in names
        ]
        for row in rows
    ]
    table = pd.DataFrame(cells, columns=names)
    print(table.to_string(index=False, max_colwidth=_WIDEST_CELL) if rows else " ".join(names))
    return 0


def describe(given: argparse.Namespace) -> int:
    """Show the schema, the counts, and each column's statistics. This reads all the rows."""
    source = _source(given.paths, given, None)
    files = len(set(source.piece_files() or ())) or 1
    print(f"{sum(source.piece_rows):,} rows in {files:,} file{'s' * (files > 1)}\n")
    stats = column_stats(_input(source, given))
    for name in given.columns or source.schema.names:
        kind, span = source.schema.field(name).type, ""
        is_moment = pa.types.is_timestamp(kind) or pa.types.is_date(kind)
        if is_moment and name in stats and stats[name].count:  # They count microseconds from 1970.
            ends = (
                np.datetime64(int(end), "us").item() for end in (stats[name].min, stats[name].max)
            )
            span = ", from {} to {}".format(*map(_as_written, ends))
        print(f"{name}: {kind}{span}")
    print(f"\n{stats}")
    return 0


def check(given: argparse.Namespace) -> int:
    """Read everything, and list every damaged file. The exit status is then 1."""
    is_records = given.format == "tfrecord"
    files = (
        find_files(given.paths, None, None) if is_records else files_of(given.paths, given.format)
    )
    errors = [error for file in files for error in _errors([file.name], given)]
    if len(files) > 1:
        # An option such as skiprows would act on every file, unless it names the one at fault.
        errors = [for_one_of_several(error) for error in errors]
        errors = errors or _errors(given.paths, given)  # Sound files may still not fit together.
    problems = [" ".join(f"{each.path}: {each.problem} {each.remedy}".split()) for each in errors]
    print(*problems or [f"All is well in {len(files):,} file{'s' * (len(files) > 1)}."], sep="\n")
    return int(bool(problems))


def _errors(paths: Sequence[str], given: argparse.Namespace) -> list[InputError]:
    """Read these files as one source, and return an error for each fault in them.

    Damage is skipped, so that all of it is listed. An error that cannot be skipped ends the
    reading, and is then the only one.
    """
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "skip_errors leaves out", InputWarning)
            source = _source(paths, given, _ANY_NUMBER)
        for _ in scan(source, _typed_columns(source, given)):
            pass
    except InputError as error:
        return [InputError(error.problem, error.remedy, path=error.path or ", ".join(paths))]
    return [InputError(each.problem, each.remedy, path=each.path) for each in source.skipped]


def profile(given: argparse.Namespace) -> int:
    """Show where the time goes in reading shuffled batches. Rows with a null are left out."""
    source = _source(given.paths, given, None)
    fn = _input(source, given, batch_size=given.batch_size, shuffle=True, nulls="drop")
    print(fn.profile())
    return 0


def _option(text: str) -> tuple[str, object]:
    """Read NAME=VALUE. The value is a literal of JSON or Python, or else text."""
    name, is_pair, value = text.partition("=")
    if not is_pair:
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, such as sep=';', and not {text!r}")
    with contextlib.suppress(ValueError):
        return name, json.loads(value)
    with contextlib.suppress(
        ValueError, TypeError, SyntaxError
    ):  # Remedies are written as Python is.
        return name, ast.literal_eval(value)
    return name, value


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "inputfns", description="Look at data as training would read it."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for run in head, describe, check, profile:
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        command.add_argument("paths", nargs="+", help="files, folders, globs or URIs")
        command.add_argument("--format", choices=_FORMATS, help="by default, the names tell")
        command.add_argument("--columns", nargs="+", metavar="NAME", help="read only these")
        command.add_argument(
            "--option",
            type=_option,
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="skip_errors, or an argument of csv_input_fn or json_input_fn as an error's "
            "remedy gives it, such as header=False or \"skiprows={'may.csv': 2}\"",
        )
        if run is head:
            command.add_argument("-n", "--rows", type=int, default=10, help="how many (default 10)")
        if run is profile:
            command.add_argument("--batch-size", type=int, default=128, help="(default 128)")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Bad data gives its message, and the status 1."""
    parsed = _parser().parse_args(arguments)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Its notes would bury the output.
    try:
        if parsed.format is None:
            is_records = any(".tfrec" in file.name.lower() for file in find_files(parsed.paths))
            parsed.format = "tfrecord" if is_records else kind_of(parsed.paths)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"Warning: {message}", file=sys.stderr
            )
            status = int(parsed.run(parsed))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # The reader, such as `head -1`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        return 0
    except InputError as error:
        print(error, file=sys.stderr)
        return 1
