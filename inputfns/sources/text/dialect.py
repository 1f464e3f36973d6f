"""Finds the separator, the quoting and the header of delimited text from its first lines."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError
from inputfns.sources.schemas import MAX_COLUMNS, check_width
from inputfns.sources.text import dates, numbers
from inputfns.sources.text.cells import MISSING

SPACES = r"\s+"
"""The separator that stands for any run of spaces and tabs."""
UNIT = "\x1f"  # stands in for a separator that Arrow cannot take
ONE_COLUMN = " It is read as one column; if it has more, pass sep=."

_SEPARATORS = ("\t", "::", ";", ",", "|")  # the earlier wins a tie
_SAMPLE_RECORDS, _SAMPLE_CELLS, _JUDGED_COLUMNS = 200, 100_000, 64
_NUMBER = re.compile("|".join(f"(?:{numbers.pattern(mark)})" for mark in ".,"))
_VALUE = re.compile(f"{_NUMBER.pattern}|{dates.ROUGHLY}|(?i:true|false)$")
_GAPS = ("?", "-", "--", ".")  # mark a missing value, and name no column
_QUOTED_AND_SPACED = re.compile(r'"[^"\r\n]*"( "[^"\r\n]*")+[\r\n]')  # a header from R
_IN_APOSTROPHES = re.compile("'.*'").fullmatch
_YEAR = re.compile("(?:1[89]|20)[0-9]{2}|2100")
_HINT = re.compile(r'"?sep=(.)"?[ \t]*(?:\r\n?|\n)', re.IGNORECASE)  # Excel's first line


class Quoting(NamedTuple):
    """No `quote` means that quotes are ordinary characters."""

    quote: str
    escape: str = ""
    is_given: bool = False
    escapes_bare_cells: bool = False

    @property
    def inside(self) -> str:
        """A pattern, for `re` and Arrow alike, of what stands between a cell's quotes."""
        q, e = (f"\\x{ord(each):02x}" if each else "" for each in self[:2])
        return f"[^{q}{e}]*(?:(?:{q}{q}{f'|{e}(?s:.)' * bool(e)})[^{q}{e}]*)*"


def quotings(quotechar: str | None, escapechar: str | None) -> list[Quoting]:
    """Return the ways of quoting to try, in turn. Spark escapes a quote with a backslash."""
    quote, is_given = '"' if quotechar is None else quotechar, quotechar is not None
    found = [Quoting(quote, escapechar or "", is_given, bool(escapechar))]
    if quote and escapechar is None:
        found.append(Quoting(quote, "\\", is_given))
    return found if is_given or escapechar else [*found, Quoting("")]


def fitting(ways: Sequence[Quoting], sep: str) -> list[Quoting]:
    """Many writers of tabs never quote, but writers of commas do."""
    return [way for way in ways if way.quote or way.is_given or sep not in ",;"]


@dataclasses.dataclass(frozen=True)
class Dialect:
    sep: str
    quoting: Quoting
    width: int = 0
    header: tuple[str, ...] | None = None
    data_line: int = 0
    """How many lines come before the first row."""
    is_header_open: bool = False
    """Nothing tells the header from a row."""

    def quoted_cell(self, sep: str) -> str:
        """Return a pattern for a cell in quotes, closed or not, and the spaces round it."""
        q, s, pad = re.escape(self.quoting.quote), re.escape(sep), "" if sep == " " else " *"
        body = self.quoting.inside
        return f"(?<![^{s}\r\n]){pad}(?P<open>{q})(?P<body>{body})(?P<close>{q})?{pad}"

    def normalised(self, text: bytes) -> tuple[bytes, str]:
        """Return the text with a separator of one byte, which Arrow needs, and that separator."""
        if len(self.sep.encode()) == 1:
            return text, self.sep
        if self.sep != SPACES:
            return text.replace(self.sep.encode(), UNIT.encode()), UNIT
        q = self.quoting.quote.replace("|", r"\|")
        quoted = f"{q}{self.quoting.inside}(?:{q}[^\\s{UNIT}]*|\\z)|" if q else ""
        text = replaced(text, f"[ \t{UNIT}]*({quoted}[^\\s{UNIT}]+)[ \t{UNIT}]*", f"\\1{UNIT}")
        return replaced(text, f"{UNIT}([\r\n]|\\z)", r"\1"), UNIT


def replaced(text: bytes, pattern: str, replacement: str) -> bytes:
    return pc.replace_substring_regex(pa.scalar(text, pa.binary()), pattern, replacement).as_py()


class _Record(NamedTuple):
    cells: list[str]
    line: int
    end: int

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def sniff(
    head: str,
    name: str,
    sep: str | None,
    header: Any,
    names: Sequence[str] | None,
    ways: Sequence[Quoting],
    na_values: Sequence[str],
) -> Dialect | None:
    """Return the dialect of text that starts with these whole lines, or None if they are blank."""
    if hint := _HINT.match(head):
        sep, head = sep or hint[1], "\n" + head[hint.end() :]
    if re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', head) and sep is None:
        raise InputError(f"{name} holds JSON. Read it with json_input_fn, or else pass sep=.")
    dialect, records = _sample(head, sep, ways) if sep else _choose(head, name, ways)
    if not records:
        return None
    check_width(max(len(record.cells) for record in records), name)
    if not ways[0].is_given and all(any(map(_IN_APOSTROPHES, row.cells)) for row in records):
        raise InputError(
            f'every row of {name} has cells in single quotes. Pass quotechar="\'", or '
            "quotechar='\"' if they are part of the text."
        )
    if header == "infer":
        start = _title_rows(records)
        _check_title(records, start, name)
        if names is None and _heads_years(records[start:]) and not _heads_values(records[start:]):
            line = records[start].line
            raise InputError(
                f"line {line + 1:,} of {name} holds years, so it could be a header or a row. "
                f"Pass header={start or True} if it is the header, or else header=False"
                + f" with skiprows={line}" * bool(start)
                + "."
            )
        records = records[start:]
        top = _with_gaps(records, {*_GAPS, *na_values})
        header = _has_header(top, names, name)
        is_open = header and names is None and not _heads_values(top)
        dialect = dataclasses.replace(dialect, is_header_open=is_open)
    elif not isinstance(header, bool) and header is not None:
        if header >= len(records):
            raise InputError(f"header={header} is past the top rows of {name}. Use skiprows=.")
        records, header = records[header:], True
    first, *below = records
    width = len(first.cells)
    widths = {len(row.cells) for row in below}
    labels = [row.cells[0] for row in below]
    is_printed = dialect.sep in (" ", SPACES) and labels[:2] == ["1", "2"]
    is_from_r = dialect.sep == "\t" or head.startswith('"') or is_printed
    has_row_names = is_from_r and widths == {width + 1} and len(set(labels)) == len(labels)
    if header and width > 1 and has_row_names and any(row.cells[-1] for row in below):
        first, width = first._replace(cells=["", *first.cells]), width + 1
    elif (
        len(below) > 1
        and len(widths) == 1
        and 2 * width <= min(widths)
        and any(row.cells[-1] for row in below)
    ):
        raise InputError(
            f"line {first.line + 1:,} of {name} has fewer cells than the {min(widths):,} of the "
            f"rows below it. Leave it out with skiprows=[{first.line}], or pass sep= if "
            f"{dialect.sep!r} is not the separator."
        )
    if not header:
        return dataclasses.replace(dialect, width=width, data_line=first.line)
    if below and all(row.cells[width:] == [""] for row in below):  # rows end with a separator
        width += 1
    elif below and not first.cells[-1] and all(len(row.cells) == width - 1 for row in below):
        width -= 1
    found = (*first.cells, "")[:width]
    return dataclasses.replace(dialect, width=width, header=found, data_line=first.end)


def _sample(head: str, sep: str, ways: Sequence[Quoting]) -> tuple[Dialect, list[_Record]]:
    """Split with the first way of quoting that is well formed here, or else the first of all."""
    is_long = len(sep.encode()) > 1 and sep != SPACES
    tried = []
    for way in [Quoting("")] if is_long else fitting(ways, sep) or ways:
        records, is_clean = _split(head, dialect := Dialect(sep, way))
        tried.append((dialect, records))
        if is_clean:
            return dialect, records
    return tried[0]


def _split(head: str, dialect: Dialect) -> tuple[list[_Record], bool]:
    """Return the first records that hold anything, and whether their quotes are well formed."""
    data, sep = dialect.normalised(head.encode())
    head, quote = data.decode(), dialect.quoting.quote
    if dialect.quoting.escapes_bare_cells:
        head = head.replace(dialect.quoting.escape + sep, "_")
    quoted = re.compile(dialect.quoted_cell(sep)) if quote else None
    bare, whole = re.compile(f"[^{re.escape(sep)}\r\n]*"), re.compile("([^\r\n]*)(?:\r\n?|\n|$)")
    records: list[_Record] = []
    at, line, seen, is_clean = 0, 0, 0, True
    while at < len(head) and len(records) < _SAMPLE_RECORDS and seen < _SAMPLE_CELLS:
        start, rest = at, _match(whole, head, at)
        cells = rest[1].split(sep)
        if quoted and quote in rest[1] and len(cells) <= 4 * MAX_COLUMNS:
            cells = []
            while not cells or head[at - 1 : at] == sep:
                inner = quoted.match(head, at)
                tail = _match(bare, head, inner.end() if inner else at)
                is_clean = is_clean and not (inner and (tail[0] or not inner["close"]))
                is_clean = is_clean and not (quote in tail[0] and "\\" + quote in head[start:at])
                body = inner["body"].replace(quote * 2, quote) if inner else ""
                cells.append(body + tail[0])
                at = tail.end() + 1
            rest = _match(whole, head, min(at - 1, len(head)))
        at = rest.end()
        text = head[start:at]
        end = line + text.count("\n") + text.count("\r") - text.count("\r\n")
        if "".join(cells).strip():
            check = cells if len(cells) > MAX_COLUMNS else [cell.strip() for cell in cells]
            records.append(_Record(check, line, end))
            seen += len(cells)
        line = end
    return records, is_clean


def _match(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    match = pattern.match(text, at)
    assert match is not None  # the patterns accept an empty text
    return match


def _usual_width(records: Sequence[_Record]) -> tuple[int, int]:
    """Return the commonest number of cells, and how many records have it."""
    counts = Counter(len(record.cells) for record in records)
    return max(counts.items(), key=lambda item: item[::-1])


def _choose(head: str, name: str, ways: Sequence[Quoting]) -> tuple[Dialect, list[_Record]]:
    best, best_score = None, (0.0, 0.0)
    for sep in (each for each in _SEPARATORS if each in head):
        dialect, records = _sample(head, sep, ways)
        split = [record for record in records if len(record.cells) > 1]
        if not split:
            continue
        width, count = _usual_width(split)
        if width > MAX_COLUMNS:
            return dialect, records
        table = records[_title_rows(records) :]
        if len(table[0].cells) == 1 or (len(split) == 1 and len(records) > 2 and width == 2):
            continue
        count = sum(0 <= width - len(row.cells) <= (row is table[0]) for row in split)
        judged = [cell for row in split[-5:] for cell in row.cells[:_JUDGED_COLUMNS]]
        score = (count / len(records), sum(map(_is_value, judged)) / len(judged))
        if score > best_score:
            best, best_score = (dialect, records), score
    if best and (best_score[1] or (best[0].sep != "\t" and ' "' not in best[1][0].cells[0])):
        return best
    spaced, single = _sample(head, SPACES, ways), _sample(head, UNIT, ways)
    rows = list(itertools.dropwhile(lambda row: row[0] == "#", (each.cells for each in spaced[1])))
    is_grid = len(rows) > 1 and len(set(map(len, rows))) == 1
    cells = [record.cells[0] for record in single[1][1:]]
    if not best and cells and rows and all(map(_is_value, cells)):
        widths = {len(row) for row in rows[1:]}
        is_split = len(rows[0]) > 1 and widths in ({len(rows[0])}, {len(rows[0]) + 1})
        if is_split and all(map(_NUMBER.match, cells)):
            raise InputError(
                f"{cells[0]!r} in {name} could be one number or several. "
                r"Pass sep=r'\s+' for several, or sep=';' for one."
            )
        return single  # one column, whose commas belong to its numbers
    if not best and _QUOTED_AND_SPACED.match(head):
        return _sample(head, " ", ways)
    for column in itertools.islice(zip(*rows[1:], strict=True), _JUDGED_COLUMNS * is_grid):
        if 2 * sum(map(_is_value, column)) >= len(column):
            return spaced
    return best or _sample(head, ",", ways)


def _is_value(cell: str) -> bool:
    return len(cell) < 64 and bool(_VALUE.match(cell))


def _above_values(records: Sequence[_Record]) -> Iterator[tuple[int, str]]:
    """Yield the first record's cells, and their places, that are no values but stand above some."""
    first, *below = records[:20]
    for index, cell in enumerate(first.cells[: 16 * _JUDGED_COLUMNS]):
        if not _is_value(cell):
            column = [row.cells[index] for row in below if index < len(row.cells)]
            column = [each for each in column if each not in MISSING]
            if column and 2 * sum(map(_is_value, column)) >= len(column):
                yield index, cell


def _heads_values(records: Sequence[_Record]) -> bool:
    """Tell whether some word of the first record stands above numbers, dates or booleans."""
    return any(cell not in MISSING for _, cell in _above_values(records))


def _heads_years(records: Sequence[_Record]) -> bool:
    """Tell whether the first record's only values are years that look like column names."""
    first, *below = records[:20]
    years = {index: cell for index, cell in enumerate(first.cells) if _is_value(cell)}
    if not below or not years or not all(map(_YEAR.fullmatch, years.values())):
        return False
    under = [cell for row in below for index, cell in enumerate(row.cells) if index in years]
    if not any(map(_is_value, under)):
        return False
    steps = {int(b) - int(a) for a, b in itertools.pairwise(years.values())}
    others = [cell for cell in under if cell not in MISSING and not _YEAR.fullmatch(cell)]
    return steps in ({1}, {-1}) or 2 * len(others) >= sum(cell not in MISSING for cell in under)


def _table_size(records: Sequence[_Record]) -> tuple[int, int]:
    """Return the usual number of cells, and the most that such a record fills."""
    width, _ = _usual_width([each for each in records if len(each.cells) > 1] or records)
    return width, max(record.filled for record in records if len(record.cells) == width)


def _check_title(records: Sequence[_Record], start: int, name: str) -> None:
    """Raise if a partly empty row above a full row of words could be a title or the header."""
    width, used = _table_size(records)
    full = next(i for i, row in enumerate(records) if i >= start and row.filled >= used)
    if not 0 < full < min(len(records) - 1, 20):
        return
    row, doubted = records[full], min(start, full - 1)
    if any(map(_is_value, row.cells)) and not (start < full and _heads_years(records[full:])):
        return
    above = records[doubted]
    if len(above.cells) != width or any(above.cells[used - 1 :]):
        return
    if start == full and (above.end < row.line or _heads_values(records[full:])):
        return
    raise InputError(
        f"line {above.line + 1:,} of {name} is partly empty, so it could be a title or the header. "
        f"Pass header={full} if the header is line {row.line + 1:,}, or header={doubted} if it is "
        f"line {above.line + 1:,}."
    )


def _title_rows(records: Sequence[_Record]) -> int:
    """Count the records above the table: comments, and a title that has a header below it."""
    width, used = _table_size(records)
    comments = 0
    for index, record in enumerate(records):
        cells = record.cells
        following = records[index + 1 : index + 2]
        is_comment = bool(re.match(r"#(\s|$)|#.*\s", cells[0])) and bool(following)
        if is_comment and (len(cells) != width or _heads_values(records[index + 1 :])):
            comments += comments == index
            continue
        is_padded = used > 1 and not any(cells[max(used // 2, 1) :])
        if not is_padded and (len(cells) == width or _is_ragged_header(record, records[-1])):
            break
    else:
        return comments
    if index == comments or _heads_values(records[index:]):
        return index
    if _heads_years(records[index:]):
        return index
    above = records[comments:index]
    is_apart = above[-1].end < record.line or (width > 2 and max(r.filled for r in above) == 1)
    is_wordy = record.filled == used and not any(map(_is_value, cells))
    return index if is_apart and is_wordy and following else comments


def _is_ragged_header(record: _Record, row: _Record) -> bool:
    """Tell a header from rows that differ from it only by a separator at the end."""
    shorter, longer = sorted((record.cells, row.cells), key=len)
    return len(shorter) > 1 and longer[len(shorter) :] == [""]


def _with_gaps(records: Sequence[_Record], marks: set[str]) -> list[_Record]:
    """Return the top records, with these marks written as NA."""
    return [
        record._replace(cells=["NA" if cell in marks else cell for cell in record.cells])
        for record in records[:20]
    ]


def _has_header(records: Sequence[_Record], names: Sequence[str] | None, name: str) -> bool:
    cells = records[0].cells
    if _heads_values(records):
        return True
    if names is not None:
        return {cell.casefold() for cell in cells} == {each.casefold() for each in names}
    labels = cells[not cells[0] :]
    if len(labels) > 1 and all(re.fullmatch("[0-9]{1,5}", label) for label in labels):
        counted = [int(label) - int(labels[0]) for label in labels] == list(range(len(labels)))
        if counted and (labels[0] == "0" or 1900 <= int(labels[0]) <= 2100):
            raise InputError(
                f"line {records[0].line + 1:,} of {name} counts up from {labels[0]}, so it could "
                "be a header or a row. Pass header=True or header=False."
            )
    values = sum(map(_is_value, cells))
    if not values and any(gap != (0, "") for gap in _above_values(records)):  # but pandas' index
        raise InputError(
            f"line {records[0].line + 1:,} of {name} has nothing above the values below it, so it "
            "could be a header or a row with gaps. Pass header=True or header=False."
        )
    if values and len(records) == 1:
        return False
    # A name such as 2020 is no sign of data if words stand below it.
    below = [row.cells for row in records[1:20] if len(row.cells) == len(cells)]
    if any(
        _is_value(cell) and any(_is_value(row[index]) or not row[index] for row in below or [cells])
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
