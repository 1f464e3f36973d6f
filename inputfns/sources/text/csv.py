"""Delimited text. A piece is about a mebibyte of it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.sources.text import numbers, records, totals
from inputfns.sources.text.cells import POINT, ColumnProfile, Spelling, TypeInferrer
from inputfns.sources.text.dialect import Dialect, fitting, quotings, sniff
from inputfns.sources.text.format import Columns, TextFormat
from inputfns.sources.text.headers import ONE_COLUMN
from inputfns.sources.text.source import Piece, TextSource
from inputfns.sources.text.type_inference import Findings, settle
from inputfns.support.arguments import whole_number

T = TypeVar("T")

SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".dat", ".data")
_HEAD_LINES, _HEAD_BYTES = 3, 1 << 16

Naming = Callable[[Dialect, str], tuple[list[str], set[str]]]
"""From a file's dialect and name to its columns' names, and those to drop if they are empty."""


class CsvRows(NamedTuple):
    lines: records.Lines
    cells: pa.RecordBatch
    """Every column, as text."""
    simple: pa.RecordBatch
    """The values of the columns that needed no more than a cast."""


@dataclasses.dataclass
class CsvFindings(Findings):
    dialect: Dialect | None = None
    """None for a blank file."""
    unnamed: set[str] = dataclasses.field(default_factory=set)
    repeats: dict[str, str] = dataclasses.field(default_factory=dict)
    """The error for each name that several columns have."""
    total: totals.Total | None = None


class CsvFormat(TextFormat[CsvFindings, CsvRows]):
    suffixes = SUFFIXES

    def __init__(
        self,
        *,
        sep: str | None = None,
        header: Any = "infer",
        names: Sequence[str] | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        thousands: str | None = None,
        dayfirst: bool | None = None,
        skiprows: int | Iterable[int] | None = None,
        skipfooter: int = 0,
        na_values: Any = None,
        quotechar: str | None = None,
        escapechar: str | None = None,
    ) -> None:
        _check_marks(sep, decimal, thousands, quotechar, escapechar)
        if not isinstance(header, (bool, type(None))) and header != "infer":
            header = whole_number("header, unless it is 'infer', True or False,", header, 0)
        self._sep = "\t" if sep == r"\t" else sep
        self._header, self._names = header, _names(names)
        self._quotings = quotings(quotechar, escapechar)
        self._skiprows = _skipped(skiprows)
        self._skipfooter = whole_number("skipfooter", skipfooter, 0)
        super().__init__(encoding, Spelling(decimal, thousands, dayfirst, _na_values(na_values)))

    def first_that_reads(self, attempt: Callable[[CsvFormat], T]) -> T:
        """A guess about quotes holds for the whole file, so a late misfit starts it again."""
        try:
            return attempt(self)
        except records.QuotingError as error:
            other = copy.copy(self)
            other._sep, other._quotings = error.sep, fitting(self._quotings[1:], error.sep)
            if other._quotings:
                with contextlib.suppress(InputError):
                    return other.first_that_reads(attempt)
            raise

    def parse(
        self, text: Iterable[bytes], file: str, keep: Callable[[CsvRows], None]
    ) -> CsvFindings:
        return self.parse_lines(records.whole_lines(text, file), file, keep, self._named)

    def parse_lines(
        self, blocks: Iterable[bytes], file: str, keep: Callable[[CsvRows], None], naming: Naming
    ) -> CsvFindings:
        """As `parse`, for blocks of whole lines, with the caller's way to name columns."""
        head, blocks = _head(records.without_lines(blocks, self._skiprows, self._skipfooter))
        settings = self._sep, self._header, self._names, self._quotings, self.spelling.na_values
        dialect = sniff(head, file, *settings)
        if dialect is None:
            return CsvFindings(file)
        findings = CsvFindings(file, dialect=dialect)
        names, findings.unnamed = naming(dialect, file)
        findings.usual_mark = None if dialect.sep == ";" else POINT
        findings.columns = {name: ColumnProfile() for name in names}
        findings.repeats = {
            name: f"{file} has {count} columns named {name!r}. Rename them with names=[...], "
            "leave them out with columns=[...], or pass header=False if that line is a row."
            for name, count in Counter(names).items()
            if count > 1
        }
        rows = None
        for columns, lines in records.cell_blocks(blocks, dialect, file):
            if len(lines):
                rows = self._examined(dict(zip(names, columns, strict=True)), lines, findings)
                keep(rows)
        if rows is not None:
            findings.total = totals.find(rows.cells, rows.lines, findings, self._skipfooter)
        return findings

    def cells_from(
        self, text: Iterable[bytes], file: str, dialect: Dialect, text_line: int, row_line: int
    ) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
        """Parse again from the row at `row_line`, given a file's text from `text_line` on.

        Yields the columns as text, and each row's line. All lines count from 1.
        """
        before = text_line - 1
        skipped = {line - before for line in self._skiprows if line >= row_line - 1}
        blocks = records.without_lines(records.whole_lines(text, file), skipped, self._skipfooter)
        quoting = dialect.quoting._replace(is_given=True)  # The first pass has given any warning.
        dialect = dataclasses.replace(dialect, quoting=quoting, data_line=row_line - text_line)
        for cells, lines in records.cell_blocks(blocks, dialect, file):
            yield cells, np.asarray(lines, np.int64) + before

    def _named(self, dialect: Dialect, file: str) -> tuple[list[str], set[str]]:
        labels = self._names or dialect.header or [""] * dialect.width
        if len(labels) != dialect.width:
            raise InputError(
                f"names has {len(labels):,} entries, but {file} has {dialect.width:,} when split "
                f"at {dialect.sep!r}.",
                "Name each column, or pass sep=.",
            )
        names = [label or f"column_{place}" for place, label in enumerate(labels)]
        return names, set(names) - set(labels)

    def _examined(
        self, cells: Mapping[str, pa.Array], lines: records.Lines, findings: Findings
    ) -> CsvRows:
        simple = {}
        for name, evidence in findings.columns.items():
            values = TypeInferrer(evidence, self.spelling, lines).examine(cells[name])
            if values is not None:
                simple[name] = values
        return CsvRows(lines, pa.record_batch(cells), pa.record_batch(simple))

    def settle(self, files: Sequence[CsvFindings], asked: Mapping[str, np.dtype]) -> Columns:
        self._check_headers(files)
        unnamed = set().union(*(file.unnamed for file in files))
        filled = {name for file in files for name, e in file.columns.items() if e.has_text}
        every = dict.fromkeys(name for file in files for name in file.columns)
        used = [at for at, name in enumerate(every) if name in filled or name not in unnamed]
        names = list(every)[used[0] : used[-1] + 1] if used else []  # Margins are no columns.
        shared = set(names).intersection(*(file.columns for file in files if file.dialect))
        names = [name for name in names if name in filled or name in shared or name not in unnamed]
        verdicts, problems = settle(names, files, self.spelling, asked)
        doubts = {name: verdict.doubt for name, verdict in verdicts.items() if verdict.doubt}
        for total in (file.total for file in reversed(files) if file.total):
            if total.column in asked and asked[total.column].kind in "SU":
                continue
            (problems if total.is_certain else doubts).update(dict.fromkeys(names, total.message))
        for file in files:
            problems.update(file.repeats)
        types = {name: verdicts[name].type if name in verdicts else pa.string() for name in names}
        return Columns(types, verdicts, problems, doubts, _header_doubt(files))

    def _check_headers(self, files: Sequence[CsvFindings]) -> None:
        headed = {f.dialect.header is not None: f.name for f in reversed(files) if f.dialect}
        if len(headed) == 2 and self._names is None:
            raise InputError(
                f"{headed[True]} seems to have a header and {headed[False]} none.",
                "Pass names=[...], or header=True if both have one.",
            )


class CsvSource(TextSource):
    """The `settings` are those of `CsvFormat`."""

    _format_class = CsvFormat

    def _keep(self, file: int, rows: CsvRows) -> None:
        self._store(file, len(rows.lines), rows.simple, rows.cells)

    def _batch(self, piece: Piece, columns: Sequence[str]) -> pa.RecordBatch:
        findings, verdicts = self._findings[piece.file], self._columns.verdicts
        spelling = self._format.spelling
        held = [name for name in columns if name in findings.columns and name in verdicts]
        simple = self._scratch.get(piece.stored[0], held)
        values = {
            name: array
            for name, array in zip(simple.schema.names, simple.columns, strict=True)
            if verdicts[name].accepts(array.type)
        }
        if rest := [name for name in held if name not in values]:
            cells = self._scratch.get(piece.stored[1], rest)
            for name, array in zip(rest, cells.columns, strict=True):
                values[name] = verdicts[name].conversion(findings.name).apply(array, spelling)
        return pa.record_batch(
            {name: numbers.without(values[name], spelling.na_values) for name in held}
        )


def _header_doubt(files: Sequence[CsvFindings]) -> str | None:
    """A line that opens two files is a header."""
    counts = Counter(file.dialect.header for file in files if file.dialect)
    for file in files:
        if file.dialect and file.dialect.is_header_open and counts[file.dialect.header] == 1:
            return (
                f"the first row of {file.name} is taken for its header, though it could be data: "
                f"{listed(file.dialect.header or (), 5)}. Pass header=True, or header=False."
                + ONE_COLUMN
                * (file.dialect.width == 1)
            )
    return None


def _head(blocks: Iterator[bytes]) -> tuple[str, Iterator[bytes]]:
    """Return the first lines that hold anything, and all the blocks again."""
    head = b""
    for block in blocks:
        head += block
        if (
            len(head.strip().split(b"\n", _HEAD_LINES)) > _HEAD_LINES
            or len(head) > 64 * _HEAD_BYTES
        ):
            break
    end = len(head) - len(head.lstrip()) + _HEAD_BYTES
    for _ in range(_HEAD_LINES):
        end = head.find(b"\n", end) + 1 or len(head)
    return head[:end].decode(), itertools.chain([head], blocks)


def _check_marks(sep: Any, decimal: Any, thousands: Any, quotechar: Any, escapechar: Any) -> None:
    for name, value, form, wanted in (
        ("sep", sep, '[^\r\n"]+', "some characters such as ',' or '::'"),
        ("decimal", decimal, "[.,]", "'.' or ','"),
        ("thousands", thousands, "[.,' _\u00a0\u202f\u2019]?", "a mark such as ',', '.' or ' '"),
        ("quotechar", quotechar, "[\"'`|~]?", "a mark such as '\"', or '' for none"),
        ("escapechar", escapechar, r"[\\/^!#$%&*@~]?", "a mark such as '\\\\', or '' for none"),
    ):
        if value is not None and not (isinstance(value, str) and re.fullmatch(form, value)):
            raise InputError(f"{name} must be {wanted}, not {value!r}.")
    if decimal is not None and decimal == thousands:
        raise InputError(f"decimal and thousands are both {decimal!r}. They must differ.")


def _names(names: Any) -> list[str] | None:
    if names is None:
        return None
    found = [] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not found or not all(isinstance(name, str) for name in found):
        raise ArgumentTypeError(f"names must be a list of column names, not {names!r}.")
    return found


def _skipped(skiprows: Any) -> Collection[int]:
    if isinstance(skiprows, Iterable) and not isinstance(skiprows, str):
        return frozenset(whole_number("each line in skiprows", line, 0) for line in skiprows)
    return range(0 if skiprows is None else whole_number("skiprows", skiprows, 0))


def _na_values(given: Any) -> tuple[str, ...]:
    if isinstance(given, Mapping):
        raise ArgumentTypeError(
            "na_values applies to all columns.", "Pass a list such as ['?', '-']."
        )
    if given is None:
        return ()
    is_single = isinstance(given, str) or not isinstance(given, Iterable)
    texts = list(map(str, [given] if is_single else given))
    wholes = [number for number in numbers.named(texts) if isinstance(number, int)]
    return (*texts, *(f"{whole}{ending}" for whole in wholes for ending in ("", ".0")))
