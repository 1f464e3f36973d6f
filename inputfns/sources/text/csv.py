"""The format of delimited text: checks its options, and joins the steps that parse it.

For each file, `dialect.sniff` guesses the separator, the quoting and the header from the first
lines. `records.cell_blocks` cuts the rest into cells, and a `TypeInferrer` adds them to the file's
profile. Each block is stored as two batches. The first has the columns that a plain cast could
convert, and any text that `quotes` has trimmed. The second has all the cells as text, in case the
final type turns out to be another.

Where the text could mean two things, such as a last row that may hold totals, the result is an
error or a warning that names the option which settles it.
"""

from __future__ import annotations

import bisect
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.sources.skipping import SkipList, Skipped
from inputfns.sources.text import headers, numbers, records
from inputfns.sources.text.by_file import ByFile, for_one_of_several
from inputfns.sources.text.cells import Cell, ColumnProfile, FileProfile, TypeInferrer, ValueOptions
from inputfns.sources.text.dialect import Dialect, Quoting, plausible, quotings, sniff
from inputfns.sources.text.format import (
    Encoding,
    ParsedBlock,
    StoredBatches,
    T,
    TextFormat,
    stray_error,
)
from inputfns.sources.text.quotes import BlockQuotes
from inputfns.sources.text.type_inference import InferredColumns
from inputfns.storage.file import File
from inputfns.storage.file_systems import FileSystem
from inputfns.storage.listing import Paths
from inputfns.store.plain_data import storable
from inputfns.support.arguments import one_of, whole_number

SkippedRows: TypeAlias = int | Iterable[int] | Mapping[str, int | Iterable[int]] | None
SkippedFooter: TypeAlias = int | Mapping[str, int]

_HEAD_LINES, _HEAD_BYTES = 3, 1 << 16  # how much text the dialect is guessed from; see `_head`


@storable
class CsvProfile(FileProfile):
    """A file's profile, with what only delimited text has: a dialect, a header and totals."""

    dialect: Dialect | None = None  # None for a blank file
    names: Sequence[str] = ()
    unnamed: Collection[str] = ()  # the names that were made up, such as column_0
    total: headers.TotalsRow | None = None


class CsvFormat(TextFormat[CsvProfile]):
    suffixes = (".csv", ".tsv", ".tab", ".psv", ".dat", ".data")
    # Whether "NA" in a column of text is a value unless na_values lists it. Only then is a bare NA
    # among quoted cells in doubt. The format of shards sets it to False.
    na_is_text = True

    def __init__(
        self,
        *,
        sep: str | None = None,
        header: int | str | None = "infer",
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
        empty_rows: str = "error",
    ) -> None:
        for name, value, form, wanted in (
            ("sep", sep, '[^\r\n"]+', "some characters such as ',' or '::'"),
            ("decimal", decimal, "[.,]", "'.' or ','"),
            ("thousands", thousands, "[.,' _\u00a0\u202f\u2019]?", "a mark such as ',' or ' '"),
            ("quotechar", quotechar, "[\"'`|~]?", "a mark such as '\"', or '' for none"),
            ("escapechar", escapechar, r"[\\/^!#$%&*@~]?", "a mark such as '\\\\', or '' for none"),
        ):
            if value is not None and not (isinstance(value, str) and re.fullmatch(form, value)):
                raise InputError(f"{name} must be {wanted}, not {value!r}.")
        if decimal is not None and decimal == thousands:
            raise InputError(f"decimal and thousands are both {decimal!r}.", "They must differ.")
        if not isinstance(header, (bool, type(None))) and header != "infer":
            header = whole_number("header, unless it is 'infer', True or False,", header, 0)
        self._sep = "\t" if sep == r"\t" else sep
        self._header, self._names = header, None if names is None else _checked_names(names)
        self._empty_rows = one_of("empty_rows", empty_rows, ("error", "skip", "keep"))
        self._quotings = quotings(quotechar, escapechar)
        self._skiprows = ByFile[Collection[int]]("skiprows", skiprows, (), _skipped_lines)
        self._skipfooter = ByFile("skipfooter", skipfooter, 0, _footer_rows)
        values = ValueOptions(self.dtypes_name, dayfirst, decimal, thousands, _na_texts(na_values))
        super().__init__(encoding, values)

    def find(self, paths: Paths, filesystem: FileSystem | None) -> list[File]:
        files = super().find(paths, filesystem)
        for option in self._skiprows, self._skipfooter:
            option.match([file.name for file in files])
        return files

    def parse(
        self,
        read: Callable[[], Iterator[bytes]],
        file: str,
        keep: Callable[[ParsedBlock], T],
        skip_errors: int | None,
    ) -> tuple[CsvProfile, list[T]]:
        """Parse one file, trying each way of quoting in turn. See `TextFormat.parse`.

        A guess about quotes holds for the whole file, so a late mismatch starts the file again with
        the next way, and the same separator.

        If no way fits, the line at which the best one failed is damaged. With `skip_errors` that is
        the way that got furthest, and otherwise the first. Its quote has swallowed the lines after
        it, so leaving the line out takes a new start too.
        """
        damaged: dict[int, Skipped] = {}  # by line, from 0
        while True:
            sep, ways, errors = self._sep, self._quotings, list[records.QuotingError]()
            while ways:
                # This raises once more lines are damaged than `skip_errors` allows.
                profile, skips = CsvProfile(file), SkipList(skip_errors, damaged.values())
                profile.skipped = skips.entries
                try:
                    blocks = self._blocks(read(), profile, sep, ways, damaged, skips)
                    return profile, list(map(keep, blocks))
                except records.QuotingError as error:
                    errors.append(error)
                except InputError:
                    # After a quoting error, this one may only follow from the next guess.
                    if not errors:
                        raise
                    break
                assert profile.dialect is not None
                sep, ways = profile.dialect.sep, plausible(ways[1:], profile.dialect.sep)
            worst = max(errors, key=lambda each: each.line) if skip_errors else errors[0]
            if worst.line - 1 in damaged:
                raise worst
            damaged[worst.line - 1] = Skipped.of(worst, file, f"line {worst.line:,}")

    def _blocks(
        self,
        text: Iterator[bytes],
        profile: CsvProfile,
        sep: str | None,
        ways: Sequence[Quoting],
        damaged: Collection[int],
        skips: SkipList,
    ) -> Iterator[ParsedBlock]:
        """Yield the blocks of one attempt at a file, and fill in its `profile` on the way.

        The `damaged` lines, counted from 0, are left out like those of `skiprows`. A QuotingError
        means that another of the `ways` of quoting may fit. `sep` is None if it is to be guessed.
        Rows of a wrong width go to `skips`. Totals and empty rows are judged after the last block.
        """
        file, blocks = profile.name, records.whole_lines(text, profile.name)
        skipped, footer = self._skiprows.of(file), self._skipfooter.of(file)
        skipped = {*skipped, *damaged} if damaged else skipped
        head, blocks = _head(records.without_lines(blocks, skipped, footer))
        if not head.strip():
            if any(block.strip() for block in blocks):
                problem = f"{file} begins with over {64 * _HEAD_BYTES >> 20} MiB of blank lines."
                raise InputError(problem, "Remove them.")
            return
        dialect = sniff(head, file, sep, self._header, self._names, ways, self.options.na_values)
        if dialect is None:
            return
        # Semicolons are usual where the comma is the decimal mark, so there 1.234 may mean 1234.
        profile.dialect, profile.usual_mark = dialect, None if dialect.sep == ";" else "."
        profile.names, profile.unnamed = self.column_names(dialect, file)
        profile.columns = {name: ColumnProfile() for name in profile.names}
        batch, empty_lines = None, list[int]()
        # Rows of only empty cells are dropped, and their lines noted, unless they are to be kept.
        left_out = None if self._empty_rows == "keep" else empty_lines
        for columns, lines, data in records.cell_blocks(blocks, dialect, file, left_out, skips):
            cells, is_first = dict(zip(profile.names, columns, strict=True)), batch is None
            inferrer, batch = TypeInferrer(profile, self.options, lines), pa.record_batch(cells)
            # A column's entry is None unless a plain cast has converted it.
            values = {name: inferrer.examine(name, each) for name, each in cells.items()}
            if joined := records.joined_rows(data, len(lines), dialect):
                raise InputError(
                    f"a quote at line {lines[joined[0]]:,} of {file} joins lines that each look "
                    "like a whole row.",
                    "Pass quotechar='' if quotes are ordinary characters, or quotechar='\"' if the "
                    "cell does hold line breaks.",
                )
            if is_first:
                profile.wordy_lines = headers.wordy_lines(batch, lines)
            texts = [name for name, each in values.items() if each is None]
            quotes = BlockQuotes(profile.names, columns, data, dialect)
            for name in texts if self.na_is_text else ():
                if (row := quotes.bare_na_row(name)) is not None:
                    cell = Cell("NA", int(lines[row]), file)
                    profile.columns[name].traits.setdefault("bare NA", cell)
            values |= (spaced := quotes.trimmed_outside(texts))
            for name in spaced:
                cell = Cell("", int(lines[0]), file)
                profile.columns[name].traits.setdefault("quoted spaces", cell)
            cast = pa.record_batch({k: each for k, each in values.items() if each is not None})
            size = sum(len(lines) + (pc.sum(pc.binary_length(c)).as_py() or 0) for c in columns)
            yield ParsedBlock(lines, size, batch, [cast, batch])
        if batch is not None:
            profile.total = headers.totals_row(batch, lines, profile, footer)
            # Only the empty rows above the last row count, since spreadsheets leave some below it.
            count = bisect.bisect(empty_lines, lines[-1])
            if count and self._empty_rows == "error":
                raise InputError(
                    f"{file} has {count:,} row{'s' * (count > 1)} of only empty cells, from line "
                    f"{empty_lines[0]:,} on.",
                    "Pass empty_rows='keep' for rows of missing values, as pandas writes them, or "
                    "empty_rows='skip' for the gaps of a spreadsheet.",
                )

    def column_names(self, dialect: Dialect, file: str) -> tuple[list[str], set[str]]:
        """Return a name for each column, and those of the names that are made up."""
        labels = self._names or dialect.header or [""] * dialect.width
        if len(labels) != dialect.width:
            raise InputError(
                f"names has {len(labels):,} entries, but {file} has {dialect.width:,} when split "
                f"at {dialect.sep!r}.",
                "Name each column, or pass sep=.",
            )
        names = [label or f"column_{index}" for index, label in enumerate(labels)]
        return names, set(names) - set(labels)

    def load(
        self,
        parsed: StoredBatches,
        stored: Sequence[int],
        names: Sequence[str],
        types: InferredColumns,
    ) -> dict[str, pa.Array]:
        """Return each column from the block's cast values if their type fits, and else as cells."""
        cast = parsed.batch(stored[0], [name for name in names if name in types.inferred])
        fitting = (field for field in cast.schema if types.inferred[field.name].accepts(field.type))
        values = {field.name: cast[field.name] for field in fitting}
        if rest := [name for name in names if name in types.inferred and name not in values]:
            cells = parsed.batch(stored[1], rest)
            values.update(zip(cells.schema.names, cells.columns, strict=True))
        return values

    def infer(self, files: Sequence[CsvProfile], asked: Mapping[str, np.dtype]) -> InferredColumns:
        """Return the columns' types, and the problems that only a view of all the files shows.

        A row of totals is a problem of every column, unless its label's column is declared as text.
        A name that a header has twice is a problem of that column alone.
        """
        # The first file with a header, under True, and the first without one, under False.
        headed = {f.dialect.header is not None: f.name for f in reversed(files) if f.dialect}
        if len(headed) == 2 and self._names is None:
            raise InputError(
                f"{headed[True]} seems to have a header and {headed[False]} none.",
                "Pass names=[...], or header=True if both have one.",
            )
        columns = InferredColumns(_without_margins(files), files, self.options, asked)
        columns.header_warning = _header_warning(files)
        for name, total in ((file.name, file.total) for file in reversed(files) if file.total):
            if total.column in asked and asked[total.column].kind in "SU":
                continue
            remedy = (
                f"Pass skipfooter={total.skipfooter} to leave it out, or "
                f"{self.options.declaring(total.column)} to keep it as data."
            )
            error = InputError(total.problem, remedy, path=name)
            columns.problems |= dict.fromkeys(columns.types, error)
        for file in files:
            for name, count in Counter(file.names).items():
                if count > 1:
                    columns.problems[name] = InputError(
                        f"{file.name} has {count} columns named {name!r}.",
                        "Rename them with names=[...], leave them out with columns=[...], or pass "
                        "header=False if that line is a row.",
                        path=file.name,
                    )
        if len(files) > 1:
            problems = columns.problems.items()
            columns.problems = {name: for_one_of_several(each) for name, each in problems}
        return columns

    def strays(self, files: Sequence[CsvProfile]) -> list[InputError]:
        """Return an error for each file that is a server's complaint, or was cut off in its header.

        The *tables* are the files with rows and several columns or, failing those, all files with
        rows. A complaint has none of their columns. A file that was cut off has no rows, and its
        header is the start of a table's.
        """
        filled = [file for file in files if any(each.has_text for each in file.columns.values())]
        tables = [file for file in filled if len(file.names) > 1] or filled
        known = {name for file in tables for name in file.names}
        headers = {"\n".join(file.names) for file in tables}

        def is_stray(file: CsvProfile) -> bool:
            header_text = "\n".join(file.dialect.header or ()).strip() if file.dialect else ""
            is_cut = header_text not in headers and any(
                each.startswith(header_text) for each in headers
            )
            has_rows = any(each.has_text for each in file.columns.values())
            return bool(header_text) and (known.isdisjoint(file.names) or (is_cut and not has_rows))

        strays = filter(is_stray, files if tables else ())
        return [stray_error(file.name, tables[0].name, file.names) for file in strays]


def _without_margins(files: Sequence[CsvProfile]) -> list[str]:
    """Return the names of all the files' columns, without the blank margins of a spreadsheet.

    A column is blank if it has no name and no text in any file. It is dropped if it lies at either
    end, or if some file lacks it. So the header `,a,,b,` with nothing under its gaps gives "a",
    "column_2" and "b".
    """
    unnamed = set[str]().union(*(file.unnamed for file in files))
    empty = unnamed - {name for f in files for name, each in f.columns.items() if each.has_text}
    names = list(dict.fromkeys(name for file in files for name in file.columns))
    filled = [index for index, name in enumerate(names) if name not in empty]
    dropped = empty - empty.intersection(*(file.columns for file in files if file.dialect))
    return (
        [name for name in names[filled[0] : filled[-1] + 1] if name not in dropped]
        if filled
        else []
    )


def _header_warning(files: Sequence[CsvProfile]) -> str | None:
    """Return a warning for the first header that could be a row of data, or None.

    A line that opens two files is surely a header.
    """
    counts = Counter(file.dialect.header for file in files if file.dialect)
    for file in files:
        if (dialect := file.dialect) and dialect.header_may_be_row and counts[dialect.header] == 1:
            return (
                f"the first row of {file.name} is taken for its header, though it could be data: "
                f"{listed(dialect.header or (), 5)}. {headers.header_remedy(dialect.width)}"
            )
    return None


def _head(blocks: Iterator[bytes]) -> tuple[str, Iterator[bytes]]:
    """Return the start of the text, for guessing the dialect, and all the blocks again.

    The start is whole lines: any blank ones, then `_HEAD_BYTES`, and on to the third line end after
    that. So even a table with very long lines shows a few of them.
    """
    head = b""
    for block in blocks:
        head += block
        if head.strip().count(b"\n") >= _HEAD_LINES or len(head) > 64 * _HEAD_BYTES:
            break
    end = len(head) - len(head.lstrip()) + _HEAD_BYTES
    for _ in range(_HEAD_LINES):
        end = head.find(b"\n", end) + 1 or len(head)
    return head[:end].decode(), itertools.chain([head], blocks)


def _checked_names(names: object) -> list[str]:
    found = [] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not found or not all(isinstance(name, str) for name in found):
        raise ArgumentTypeError(f"names must be a list of column names, not {names!r}.")
    return found


def _footer_rows(skipfooter: object) -> int:
    return whole_number("skipfooter", skipfooter, 0)


def _skipped_lines(skiprows: object) -> Collection[int]:
    """Return the lines, from 0, that `skiprows` names. A number stands for so many first lines."""
    if isinstance(skiprows, Iterable) and not isinstance(skiprows, str):
        return frozenset(whole_number("each line in skiprows", line, 0) for line in skiprows)
    return range(0 if skiprows is None else whole_number("skiprows", skiprows, 0))


def _na_texts(given: object) -> tuple[str, ...]:
    """Return the texts that `na_values` marks as missing.

    A whole number is matched in both its spellings, so -999 gives "-999" and "-999.0".
    """
    if isinstance(given, Mapping):
        raise ArgumentTypeError("na_values applies to all columns.", "Pass a list such as ['?'].")
    if isinstance(given, str) or not isinstance(given, Iterable):
        given = [] if given is None else [given]
    texts = list(map(str, given))
    wholes = [number for number in numbers.named(texts) if isinstance(number, int)]
    return (*texts, *(f"{whole}{ending}" for whole in wholes for ending in ("", ".0")))
