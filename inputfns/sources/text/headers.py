"""Tells the rows of delimited text from what surrounds them: titles, a header and totals.

The evidence is mostly where the *values* are: cells that are spelled like a number, a date or a
boolean. Any other text is a *word*, and a word above a column of values marks a header. Where a
line could be either of two things, these functions raise and name the option that settles it, since
a wrong guess would lose a row or invent one.

`dialect.sniff` calls `infer_header` on a file's first records. `CsvFormat` calls `wordy_lines` on
its first block, and `totals_row` on its last.
"""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError
from inputfns.sources.text import dates, numbers
from inputfns.sources.text.cells import MISSING, NUMBERS, FileProfile, Lines
from inputfns.store.plain_data import storable

JUDGED_COLUMNS = 64  # Most guesses look at only so many columns of a wide table.
NUMBER = re.compile("|".join(f"(?:{numbers.pattern(mark)})" for mark in ".,"))
_VALUE = re.compile(f"{NUMBER.pattern}|{dates.PATTERN}|(?i:true|false)$")
_ACCOUNTING = re.compile(rf"[{numbers.CURRENCIES}](\s*(\(|-$)|\s\s)|^-\s*[{numbers.CURRENCIES}]$")
_PLACEHOLDERS = ("?", "-", "--", ".")  # mark a missing value, and name no column
_YEAR = re.compile("(?:1[89]|20)[0-9]{2}|2100")
_TOTAL = re.compile(r"(?i)((grand |sub-?)?totals?|sum|summe|gesamt|totale|totaal)\b\s*:?")
_MOST_FOOTNOTES = _MOST_HEADERS = 5  # how many rows to look through, at the end and at the start
_LEAST_TERMS = 3  # Two numbers often add up to a third by chance.


class HeadRecord(NamedTuple):
    """One of a file's first records. It spans the lines, from 0, in `range(line, end)`."""

    cells: list[str]
    line: int
    end: int

    @property
    def filled(self) -> int:
        """How many of its cells are not empty."""
        return len(self.cells) - self.cells.count("")


def usual_width(records: Sequence[HeadRecord]) -> int:
    """Return the most common number of cells. The larger wins a tie."""
    return max(statistics.multimode(len(record.cells) for record in records))


def is_value(cell: str) -> bool:
    """Tell whether a cell is spelled like a number, a date or a boolean.

    Accounting amounts such as $(5) must not count, though they are read as numbers. Counting them
    would change which line is the first row of some files, and so shift the rows that saved
    training steps rely on.
    """
    return len(cell) < 64 and bool(_VALUE.match(cell)) and not _ACCOUNTING.search(cell)


def _above_values(records: Sequence[HeadRecord]) -> Iterator[tuple[int, str]]:
    """Yield the index and text of each cell of the first record that is no value but heads some.

    A cell heads values if they are at least half of the cells below it that are not missing.
    """
    first, *below = records[:20]
    for index, cell in enumerate(first.cells[: 16 * JUDGED_COLUMNS]):
        if not is_value(cell):
            column = [row.cells[index] for row in below if index < len(row.cells)]
            column = [each for each in column if each not in MISSING]
            if column and 2 * sum(map(is_value, column)) >= len(column):
                yield index, cell


def _heads_values(records: Sequence[HeadRecord]) -> bool:
    """Return whether some word of the first record stands above numbers, dates or booleans."""
    return any(cell not in MISSING for _, cell in _above_values(records))


def _heads_years(records: Sequence[HeadRecord]) -> bool:
    """Return whether the first record's only values are years that look like column names.

    They do in `country,2019,2020` above `Chad,5,7`. There must be values below the years. Then
    either the years count up or down by one, or at least half of the cells below them are not
    years.
    """
    first, *below = records[:20]
    years = {index: cell for index, cell in enumerate(first.cells) if is_value(cell)}
    under = [cell for row in below for index, cell in enumerate(row.cells) if index in years]
    if not all(map(_YEAR.fullmatch, years.values())) or not any(map(is_value, under)):
        return False
    steps = {int(b) - int(a) for a, b in itertools.pairwise(years.values())}
    others = [cell for cell in under if cell not in MISSING and not _YEAR.fullmatch(cell)]
    return steps in ({1}, {-1}) or 2 * len(others) >= sum(cell not in MISSING for cell in under)


def _table_size(records: Sequence[HeadRecord]) -> tuple[int, int]:
    """Return the table's usual number of cells, and the most that a record of that width fills.

    Records of a single cell, such as titles, count only if there are no others.
    """
    width = usual_width([each for each in records if len(each.cells) > 1] or records)
    return width, max(record.filled for record in records if len(record.cells) == width)


def _check_title(records: Sequence[HeadRecord], start: int, name: str) -> None:
    """Raise if a partly empty row above a full row of words could be a title or the header.

    In `a,,` above `b,c,d` above more words, the first line may be a title that a spreadsheet has
    padded, or a header with unnamed columns. `start` is the record at which `title_rows` lets the
    table begin.
    """
    width, most_filled = _table_size(records)
    # The first record of the table that fills all its columns.
    full = next(i for i, row in enumerate(records) if i >= start and row.filled >= most_filled)
    if not 0 < full < min(len(records) - 1, 20):
        return
    # `doubtful` is the index of the partly empty record above the full one.
    row, doubtful = records[full], min(start, full - 1)
    if any(map(is_value, row.cells)) and not (start < full and _heads_years(records[full:])):
        return
    above = records[doubtful]
    if len(above.cells) != width or any(above.cells[most_filled - 1 :]):
        return
    if start == full and (above.end < row.line or _heads_values(records[full:])):
        return
    raise InputError(
        f"line {above.line + 1:,} of {name} is partly empty, so it could be a title or the header.",
        f"Pass header={full} if the header is line {row.line + 1:,}, or header={doubtful} if it is "
        f"line {above.line + 1:,}.",
    )


def title_rows(records: Sequence[HeadRecord]) -> int:
    """Return how many records lie above the table: comments, and a title with a header below it.

    For the lines `Sales report`, `name,price` and `tea,3` it is 1. The table begins at the first
    record that has the usual width and is not mostly empty. The records above it are dropped only
    if it looks like a header: it heads values or years, or it is all words and set apart from them.
    Otherwise they could be rows, and only the opening comments are counted.
    """
    width, most_filled = _table_size(records)
    comments = 0
    for index, record in enumerate(records):
        cells = record.cells
        following = records[index + 1 : index + 2]
        is_comment = bool(re.match(r"#(\s|$)|#.*\s", cells[0])) and bool(following)
        if is_comment and (len(cells) != width or _heads_values(records[index + 1 :])):
            comments += comments == index  # Only those at the very top count.
            continue
        # A spreadsheet pads a title to the table's width, so its second half is empty.
        is_padded = most_filled > 1 and not any(cells[max(most_filled // 2, 1) :])
        if not is_padded and (len(cells) == width or _is_ragged_header(record, records[-1])):
            break
    else:
        return comments
    if index == comments or _heads_values(records[index:]) or _heads_years(records[index:]):
        return index
    above = records[comments:index]
    is_apart = above[-1].end < record.line or (width > 2 and max(r.filled for r in above) == 1)
    is_wordy = record.filled == most_filled and not any(map(is_value, cells))
    return index if is_apart and is_wordy and following else comments


def _is_ragged_header(record: HeadRecord, row: HeadRecord) -> bool:
    """Return whether the two differ in width only by a separator at the end."""
    shorter, longer = sorted((record.cells, row.cells), key=len)
    return len(shorter) > 1 and longer[len(shorter) :] == [""]


def header_remedy(width: int) -> str:
    one_column = " It is read as one column; if it has more, pass sep=."
    return "Pass header=True or header=False." + one_column * (width == 1)


def infer_header(
    records: list[HeadRecord], names: Sequence[str] | None, na_values: Sequence[str], name: str
) -> tuple[list[HeadRecord], bool, bool]:
    """Return the records below any title, whether the first is a header, and if that is a guess.

    The first record is a header if it repeats the caller's `names`, or has a word above values.
    Without `names`, a record with no such sign is left to `_has_header`. A header is a guess, and
    may get a warning, unless it repeats `names` or heads values. `name` is the file's.
    """
    start = title_rows(records)
    _check_title(records, start, name)
    table = records[start:]
    if names is None and _heads_years(table) and not _heads_values(table):
        raise InputError(
            f"line {table[0].line + 1:,} of {name} holds years, so it could be a header or a row.",
            f"Pass header={start or True} if it is the header, or else header=False"
            + (f" with skiprows={table[0].line}." if start else "."),
        )
    # `top` is the table's first records, with each mark of a missing value written as NA.
    gaps = dict.fromkeys([*_PLACEHOLDERS, *na_values], "NA")
    top = [row._replace(cells=[gaps.get(cell, cell) for cell in row.cells]) for row in table[:20]]
    if names is not None and set(map(str.casefold, top[0].cells)) == set(map(str.casefold, names)):
        return table, True, False
    is_header = _heads_values(top) or (names is None and _has_header(top, name))
    # With every number written as 0, accounting amounts too tell whether the header is a guess.
    plain = [row._replace(cells=[NUMBER.sub("0", cell) for cell in row.cells]) for row in top]
    return table, is_header, is_header and not _heads_values(plain)


def _has_header(records: Sequence[HeadRecord], name: str) -> bool:
    """Tell whether a first record with no word above values is a header all the same.

    It is a row if one of its values has a value or an empty cell below it. It raises if the record
    could be either: it counts up as in `0,1,2`, has only gaps above the values, or has a cell that
    comes again in its column. Any other record is taken for a header.
    """
    cells, line = records[0].cells, records[0].line + 1

    def ambiguous(sign: str) -> InputError:
        problem = f"line {line:,} of {name} {sign}, so it could be a header or a row."
        return InputError(problem, header_remedy(len(cells)))

    labels = cells[not cells[0] :]  # without an empty first cell
    if len(labels) > 1 and all(re.fullmatch("[0-9]{1,5}", label) for label in labels):
        counted = [int(label) - int(labels[0]) for label in labels] == list(range(len(labels)))
        if counted and (labels[0] == "0" or 1900 <= int(labels[0]) <= 2100):
            raise ambiguous(f"counts up from {labels[0]}")
    gaps = set(_above_values(records)) - {(0, "")}  # pandas leaves its index unnamed.
    if gaps and not any(map(is_value, cells)):
        raise ambiguous("has nothing above the values below it")
    # A name such as 2020 is no sign of data if words stand below it.
    below = [row.cells for row in records[1:20] if len(row.cells) == len(cells)]
    if any(
        is_value(cell) and any(is_value(row[index]) or not row[index] for row in below or [cells])
        for index, cell in enumerate(cells)
    ):
        return False
    for cell in (a for row in below for a, b in zip(cells, row, strict=True) if a and a == b):
        raise ambiguous(f"has {cell!r}, which stands again below it")
    return True


def wordy_lines(cells: pa.RecordBatch, lines: Lines) -> list[int]:
    """Return the lines, from 0, of the few rows without a value above the first that has one.

    They may be further headers, such as a row of units, and an error's remedy offers to skip them
    all. The result is empty if none of the first `_MOST_HEADERS` rows has a value.
    """
    columns = (column[:_MOST_HEADERS].to_pylist() for column in cells.columns[:JUDGED_COLUMNS])
    for count, row in enumerate(zip(*columns, strict=True)):
        if any(is_value((cell or "").strip()) for cell in row):
            return [int(line) - 1 for line in lines[:count]]
    return []


@storable
class TotalsRow(NamedTuple):
    """A last row that looks like totals, with the `skipfooter` that would leave it out."""

    column: str
    """The column of its label. Declaring that as text keeps the row."""
    problem: str
    skipfooter: int


def totals_row(
    cells: pa.RecordBatch, lines: Lines, file: FileProfile, skipfooter: int
) -> TotalsRow | None:
    """Return the row of totals at the end of a file's last block, or None if there is none.

    A few footnotes, which fill only the first column, may follow it. A row looks like totals if its
    first text is a word such as "Total" that its column has only once. It also does if it holds the
    sum of a column, and its first cell is empty or begins with such a word. `skipfooter` is the
    number of lines that the caller already leaves out. A file without numbers has no totals.
    """
    if not any(column.most_matches(NUMBERS) for column in file.columns.values()):
        return None
    for notes in range(min(_MOST_FOOTNOTES + 1, len(cells))):
        row, first = len(cells) - 1 - notes, cells.schema.names[0]
        [written] = cells.slice(row, 1).to_pylist()
        texts = {name: (text or "").strip() for name, text in written.items()}
        column, label = next(((k, v) for k, v in texts.items() if v), ("", ""))
        if _TOTAL.fullmatch(label) and pc.equal(cells[column], cells[column][row]).true_count == 1:
            sign = f"starts with {label!r}"
        elif column == first and sum(map(bool, texts.values())) == 1:
            continue  # a footnote, such as the table's source
        elif (column != first or _TOTAL.match(label)) and (summed := _summed(cells[: row + 1])):
            column = first
            sign = f"has {texts[summed]!r} in column {summed!r}, the sum of the rows above"
        else:
            return None
        problem = f"line {lines[row]:,} of {file.name} {sign}, so it looks like a row of totals."
        return TotalsRow(column, problem, skipfooter + notes + 1)
    return None


def _summed(cells: pa.RecordBatch) -> str | None:
    """Return a column that ends with its own sum. Only a file of one block can show that."""
    for name, column in zip(cells.schema.names, cells.columns, strict=True):
        values = numbers.try_cast(column, pa.float64())
        if values is not None and (last := values[-1].as_py()):
            is_enough = pc.not_equal(values[:-1], 0).true_count >= _LEAST_TERMS
            if is_enough and math.isclose(pc.sum(values[:-1]).as_py(), last):
                return name
    return None
