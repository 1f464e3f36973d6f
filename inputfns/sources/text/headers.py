"""Tells titles, the header and rows apart among the first records of delimited text."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from inputfns.errors import InputError
from inputfns.sources.text import dates, numbers
from inputfns.sources.text.cells import MISSING

ONE_COLUMN = " It is read as one column; if it has more, pass sep=."
JUDGED_COLUMNS = 64
NUMBER = re.compile("|".join(f"(?:{numbers.pattern(mark)})" for mark in ".,"))
_VALUE = re.compile(f"{NUMBER.pattern}|{dates.ROUGHLY}|(?i:true|false)$")
GAPS = ("?", "-", "--", ".")  # mark a missing value, and name no column
_YEAR = re.compile("(?:1[89]|20)[0-9]{2}|2100")


class Record(NamedTuple):
    cells: list[str]
    line: int
    end: int

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def usual_width(records: Sequence[Record]) -> tuple[int, int]:
    """Return the commonest number of cells, and how many records have it."""
    counts = Counter(len(record.cells) for record in records)
    return max(counts.items(), key=lambda item: item[::-1])


def is_value(cell: str) -> bool:
    return len(cell) < 64 and bool(_VALUE.match(cell))


def _above_values(records: Sequence[Record]) -> Iterator[tuple[int, str]]:
    """Yield the first record's cells, and their places, that are no values but stand above some."""
    first, *below = records[:20]
    for index, cell in enumerate(first.cells[: 16 * JUDGED_COLUMNS]):
        if not is_value(cell):
            column = [row.cells[index] for row in below if index < len(row.cells)]
            column = [each for each in column if each not in MISSING]
            if column and 2 * sum(map(is_value, column)) >= len(column):
                yield index, cell


def heads_values(records: Sequence[Record]) -> bool:
    """Tell whether some word of the first record stands above numbers, dates or booleans."""
    return any(cell not in MISSING for _, cell in _above_values(records))


def heads_years(records: Sequence[Record]) -> bool:
    """Tell whether the first record's only values are years that look like column names."""
    first, *below = records[:20]
    years = {index: cell for index, cell in enumerate(first.cells) if is_value(cell)}
    if not below or not years or not all(map(_YEAR.fullmatch, years.values())):
        return False
    under = [cell for row in below for index, cell in enumerate(row.cells) if index in years]
    if not any(map(is_value, under)):
        return False
    steps = {int(b) - int(a) for a, b in itertools.pairwise(years.values())}
    others = [cell for cell in under if cell not in MISSING and not _YEAR.fullmatch(cell)]
    return steps in ({1}, {-1}) or 2 * len(others) >= sum(cell not in MISSING for cell in under)


def _table_size(records: Sequence[Record]) -> tuple[int, int]:
    """Return the usual number of cells, and the most that such a record fills."""
    width, _ = usual_width([each for each in records if len(each.cells) > 1] or records)
    return width, max(record.filled for record in records if len(record.cells) == width)


def check_title(records: Sequence[Record], start: int, name: str) -> None:
    """Raise if a partly empty row above a full row of words could be a title or the header."""
    width, used = _table_size(records)
    full = next(i for i, row in enumerate(records) if i >= start and row.filled >= used)
    if not 0 < full < min(len(records) - 1, 20):
        return
    row, doubted = records[full], min(start, full - 1)
    if any(map(is_value, row.cells)) and not (start < full and heads_years(records[full:])):
        return
    above = records[doubted]
    if len(above.cells) != width or any(above.cells[used - 1 :]):
        return
    if start == full and (above.end < row.line or heads_values(records[full:])):
        return
    raise InputError(
        f"line {above.line + 1:,} of {name} is partly empty, so it could be a title or the header.",
        f"Pass header={full} if the header is line {row.line + 1:,}, or header={doubted} if it is "
        f"line {above.line + 1:,}.",
    )


def title_rows(records: Sequence[Record]) -> int:
    """Count the records above the table: comments, and a title that has a header below it."""
    width, used = _table_size(records)
    comments = 0
    for index, record in enumerate(records):
        cells = record.cells
        following = records[index + 1 : index + 2]
        is_comment = bool(re.match(r"#(\s|$)|#.*\s", cells[0])) and bool(following)
        if is_comment and (len(cells) != width or heads_values(records[index + 1 :])):
            comments += comments == index
            continue
        is_padded = used > 1 and not any(cells[max(used // 2, 1) :])
        if not is_padded and (len(cells) == width or _is_ragged_header(record, records[-1])):
            break
    else:
        return comments
    if index == comments or heads_values(records[index:]):
        return index
    if heads_years(records[index:]):
        return index
    above = records[comments:index]
    is_apart = above[-1].end < record.line or (width > 2 and max(r.filled for r in above) == 1)
    is_wordy = record.filled == used and not any(map(is_value, cells))
    return index if is_apart and is_wordy and following else comments


def _is_ragged_header(record: Record, row: Record) -> bool:
    """Tell a header from rows that differ from it only by a separator at the end."""
    shorter, longer = sorted((record.cells, row.cells), key=len)
    return len(shorter) > 1 and longer[len(shorter) :] == [""]


def with_gaps(records: Sequence[Record], marks: set[str]) -> list[Record]:
    """Return the top records, with these marks written as NA."""
    return [
        record._replace(cells=["NA" if cell in marks else cell for cell in record.cells])
        for record in records[:20]
    ]


def has_header(records: Sequence[Record], names: Sequence[str] | None, name: str) -> bool:
    cells = records[0].cells
    if heads_values(records):
        return True
    if names is not None:
        return {cell.casefold() for cell in cells} == {each.casefold() for each in names}
    labels = cells[not cells[0] :]
    if len(labels) > 1 and all(re.fullmatch("[0-9]{1,5}", label) for label in labels):
        counted = [int(label) - int(labels[0]) for label in labels] == list(range(len(labels)))
        if counted and (labels[0] == "0" or 1900 <= int(labels[0]) <= 2100):
            raise InputError(
                f"line {records[0].line + 1:,} of {name} counts up from {labels[0]}, so it could "
                "be a header or a row.",
                "Pass header=True or header=False.",
            )
    values = sum(map(is_value, cells))
    if not values and any(gap != (0, "") for gap in _above_values(records)):  # but pandas' index
        raise InputError(
            f"line {records[0].line + 1:,} of {name} has nothing above the values below it, so it "
            "could be a header or a row with gaps.",
            "Pass header=True or header=False.",
        )
    if values and len(records) == 1:
        return False
    # A name such as 2020 is no sign of data if words stand below it.
    below = [row.cells for row in records[1:20] if len(row.cells) == len(cells)]
    if any(
        is_value(cell) and any(is_value(row[index]) or not row[index] for row in below or [cells])
        for index, cell in enumerate(cells)
    ):
        return False
    for cell in (a for row in below for a, b in zip(cells, row, strict=True) if a and a == b):
        raise InputError(
            f"{cell!r} stands in line {records[0].line + 1:,} of {name} and again below it, so "
            "that line could be a header or a row. Pass header=True or header=False."
            + ONE_COLUMN
            * (len(cells) == 1)
        )
    return True
