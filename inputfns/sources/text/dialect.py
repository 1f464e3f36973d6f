"""Finds the separator, the quoting and the header of delimited text from its first lines.

`sniff` splits a sample with each likely separator, and keeps the one that gives the most regular
table. It asks `headers` where the table begins. An option that the caller gave is never guessed.
The quoting is only a first guess, which `CsvFormat.parse` gives up if a later line does not fit.

Arrow takes only a separator of one byte. So text with any other is first *normalized*: each
separator is replaced by `UNIT`.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError, UnreadableError
from inputfns.sources.schemas import MAX_COLUMNS, check_width
from inputfns.sources.text import headers
from inputfns.sources.text.headers import JUDGED_COLUMNS, HeadRecord, is_value
from inputfns.store.plain_data import storable

SPACES = r"\s+"
"""The separator that stands for any number of spaces and tabs."""
UNIT = "\x1f"  # stands in for a separator that Arrow cannot take

_SEPARATORS = ("\t", "::", ";", ",", "|")  # the earlier wins a tie
_SAMPLE_RECORDS, _SAMPLE_CELLS = 200, 100_000
_QUOTED_AND_SPACED = re.compile(r'"[^"\r\n]*"( "[^"\r\n]*")+[\r\n]')  # a header from R
_LIBSVM = re.compile(  # A label and index:value pairs, which are not all times of day.
    r"(?:#.*\n)*(?=.*[ \t]\d+:(?![0-5]\d\s)[-+.\d])"
    r"[-+.,\deE]+(?:[ \t]+(?:qid|\d+):[-+.\deE]+)+[ \t]*(?:#.*)?\r?\n"
)
_IN_APOSTROPHES = re.compile("'.*'").fullmatch
_HINT = re.compile(r'"?sep=(.)"?[ \t]*(?:\r\n?|\n)', re.IGNORECASE)  # Excel's first line


@storable
class Quoting(NamedTuple):
    """One way of quoting cells.

    Attributes:
        quote: The quote character, or "" if quotes are ordinary characters.
        escape: The character that escapes the next one, or "". A doubled quote always works.
        is_given: Whether the caller named the quote character, so that it is no guess.
        escapes_bare_cells: Whether `escape` also works outside quotes, as it does if the caller
            named it.
    """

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
    """Return the ways of quoting to try, in turn.

    With neither option there are three: quotes that are doubled inside a cell, quotes that a
    backslash escapes, as Spark writes them, and no quoting at all. An option that is given rules
    out the guesses that contradict it.
    """
    quote, is_given = '"' if quotechar is None else quotechar, quotechar is not None
    found = [Quoting(quote, escapechar or "", is_given, bool(escapechar))]
    if quote and escapechar is None:
        found.append(Quoting(quote, "\\", is_given))
    return found if is_given or escapechar else [*found, Quoting("")]


def plausible(ways: Sequence[Quoting], sep: str) -> list[Quoting]:
    """Return the ways of quoting that are worth trying with this separator.

    Writers that use commas or semicolons do quote, so for those the guess of no quoting is dropped.
    """
    return [way for way in ways if way.quote or way.is_given or sep not in ",;"]


@storable
class Dialect(NamedTuple):
    """How one file is written. `width` is its number of columns, and `header` their labels."""

    sep: str
    quoting: Quoting
    width: int = 0
    header: tuple[str, ...] | None = None
    data_line: int = 0
    """How many lines come before the first row."""
    header_may_be_row: bool = False
    """Whether the header is a guess that deserves a warning."""

    @property
    def delimiter(self) -> str:
        """The separator in normalized text: one byte, as Arrow needs."""
        return self.sep if len(self.sep.encode()) == 1 else UNIT

    def quoted_cell(self) -> str:
        """Return a pattern for a cell in quotes, closed or not, and the spaces round it."""
        q, s = re.escape(self.quoting.quote), re.escape(self.delimiter)
        pad, body = "" if self.sep == " " else " *", self.quoting.inside
        return f"(?<![^{s}\r\n]){pad}(?P<open>{q})(?P<body>{body})(?P<close>{q})?{pad}"

    def normalized(self, text: bytes) -> bytes:
        """Return the text with `delimiter` for each separator.

        With `SPACES`, the spaces at the ends of a line are dropped, and those in quotes are kept.
        """
        if self.sep == self.delimiter:
            return text
        if self.sep != SPACES:
            return text.replace(self.sep.encode(), UNIT.encode())
        q = self.quoting.quote.replace("|", r"\|")
        quoted = f"{q}{self.quoting.inside}(?:{q}[^\\s{UNIT}]*|\\z)|" if q else ""
        # Put UNIT after each cell, and then remove it after the last cell of each line.
        text = replaced(text, f"[ \t{UNIT}]*({quoted}[^\\s{UNIT}]+)[ \t{UNIT}]*", f"\\1{UNIT}")
        return replaced(text, f"{UNIT}([\r\n]|\\z)", r"\1")


def replaced(text: bytes, pattern: str, replacement: str) -> bytes:
    """Return the text with each match of the pattern replaced, by Arrow's regular expressions."""
    return pc.replace_substring_regex(pa.scalar(text, pa.binary()), pattern, replacement).as_py()


def sniff(
    head: str,
    name: str,
    sep: str | None,
    header: int | str | None,
    names: Sequence[str] | None,
    ways: Sequence[Quoting],
    na_values: Sequence[str],
) -> Dialect | None:
    """Return the dialect of text that starts with these whole lines, or None if they are blank.

    `name` is the file's, and `ways` are the quotings to try. The other arguments are the caller's
    options, so `header` is "infer", a bool, None for no header, or the index of the header's
    record. It raises for text that is in another format, or whose first lines could mean two
    things.
    """
    if hint := _HINT.match(head):  # Its line is blanked, so that the others keep their numbers.
        sep, head = sep or hint[1], "\n" + head[hint.end() :]
    if re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', head) and sep is None:
        remedy = "Read it with json_input_fn or shards.read_json, or else pass sep=."
        raise UnreadableError(f"{name} holds JSON.", remedy)
    if sep is None and _LIBSVM.match(head):
        raise InputError(
            f"{name} is in the LibSVM format.",
            "Read it with sklearn.datasets.load_svmlight_file, and pass the arrays to "
            "numpy_input_fn. If it is a table, pass sep=.",
        )
    dialect, records = _sample(head, sep, ways) if sep else _choose(head, name, ways)
    if not records:
        return None
    check_width(max(len(record.cells) for record in records), name)
    if not ways[0].is_given and all(any(map(_IN_APOSTROPHES, row.cells)) for row in records):
        raise InputError(
            f"every row of {name} has cells in single quotes.",
            "Pass quotechar=\"'\", or quotechar='\"' if they are part of the text.",
        )
    if isinstance(header, str):
        records, header, may_be_row = headers.infer_header(records, names, na_values, name)
        dialect = dialect._replace(header_may_be_row=may_be_row)
    elif not isinstance(header, bool) and header is not None:
        if header >= len(records):
            raise InputError(f"header={header} is too far down {name}.", "Use skiprows= instead.")
        records, header = records[header:], True
    # The records now begin with the table, and `header` is true if the first of them is a header.
    first, *below = records
    width, widths = len(first.cells), {len(row.cells) for row in below}
    # R writes row names in a first column, and leaves that one out of the header.
    labels, fills_last = [row.cells[0] for row in below], any(row.cells[-1] for row in below)
    is_printed = dialect.sep in (" ", SPACES) and labels[:2] == ["1", "2"]
    is_from_r = dialect.sep == "\t" or head.startswith('"') or is_printed
    has_row_names = is_from_r and widths == {width + 1} and len(set(labels)) == len(labels)
    if header and width > 1 and has_row_names and fills_last:
        first, width = first._replace(cells=["", *first.cells]), width + 1
    elif len(below) > 1 and len(widths) == 1 and 2 * width <= min(widths) and fills_last:
        raise InputError(
            f"line {first.line + 1:,} of {name} has fewer cells than the {min(widths):,} of the "
            "rows below it.",
            f"Leave it out with skiprows=[{first.line}], or pass sep= if {dialect.sep!r} is not "
            "the separator.",
        )
    if not header:
        return dialect._replace(width=width, data_line=first.line)
    if below and all(row.cells[width:] == [""] for row in below):  # rows end with a separator
        width += 1
    # In the opposite case, only the header ends with a separator.
    elif below and not first.cells[-1] and all(len(row.cells) == width - 1 for row in below):
        width -= 1
    found = (*first.cells, "")[:width]
    return dialect._replace(width=width, header=found, data_line=first.end)


def _sample(head: str, sep: str, ways: Sequence[Quoting]) -> tuple[Dialect, list[HeadRecord]]:
    """Return a dialect with this separator, and the first records as it splits them.

    It has the first way of quoting that is well formed here, or else the first that was tried. A
    separator of several bytes, other than `SPACES`, allows no quoting.
    """
    is_long = len(sep.encode()) > 1 and sep != SPACES
    tried = []
    for way in [Quoting("")] if is_long else plausible(ways, sep) or ways:
        records, is_clean = _split(head, dialect := Dialect(sep, way))
        tried.append((dialect, records))
        if is_clean:
            return dialect, records
    return tried[0]


def _split(head: str, dialect: Dialect) -> tuple[list[HeadRecord], bool]:
    """Return the first records that hold anything, and whether their quotes are well formed.

    The records may have any widths, which Arrow's parser would refuse. Their cells are stripped.
    Quotes are ill formed if a cell is not closed or goes on after its closing quote, or if a bare
    quote follows what looks like an escaped one.
    """
    sep, quote = dialect.delimiter, dialect.quoting.quote
    head = dialect.normalized(head.encode()).decode()
    if dialect.quoting.escapes_bare_cells:
        head = head.replace(dialect.quoting.escape + sep, "_")  # so that it splits no cell
    quoted = re.compile(dialect.quoted_cell()) if quote else None
    bare, whole = re.compile(f"[^{re.escape(sep)}\r\n]*"), re.compile("([^\r\n]*)(?:\r\n?|\n|$)")
    records: list[HeadRecord] = []
    position, line, cells_seen, is_clean = 0, 0, 0, True
    while position < len(head) and len(records) < _SAMPLE_RECORDS and cells_seen < _SAMPLE_CELLS:
        start, rest = position, next(whole.finditer(head, position))
        cells = rest[1].split(sep)
        # A line with quotes is walked cell by cell, since a cell may hold separators and line ends.
        if quoted and quote in rest[1] and len(cells) <= 4 * MAX_COLUMNS:
            cells = []
            while not cells or head[position - 1 : position] == sep:
                inner = quoted.match(head, position)
                tail = next(bare.finditer(head, inner.end() if inner else position))
                is_clean = is_clean and not (inner and (tail[0] or not inner["close"]))
                is_clean = is_clean and not (
                    quote in tail[0] and "\\" + quote in head[start:position]
                )
                body = inner["body"].replace(quote * 2, quote) if inner else ""
                cells.append(body + tail[0])
                position = tail.end() + 1
            rest = next(whole.finditer(head, min(position - 1, len(head))))
        position = rest.end()
        end = line + len(head[start:position].encode().splitlines())
        if "".join(cells).strip():
            stripped = cells if len(cells) > MAX_COLUMNS else [cell.strip() for cell in cells]
            records.append(HeadRecord(stripped, line, end))
            cells_seen += len(cells)
        line = end
    return records, is_clean


def _choose(head: str, name: str, ways: Sequence[Quoting]) -> tuple[Dialect, list[HeadRecord]]:
    """Guess the separator. Return its dialect, and the first records as it splits them.

    Each usual separator is scored by the share of the records that it gives one width, and then by
    the share of the cells that are values: numbers, dates or booleans. Under the header `a;b`, the
    row `1,5;2,5` splits at commas too, but only the semicolon gives both lines one width.

    The best is convincing if it gives some values, or else if it is not the tab and leaves no space
    and quote in the first cell. If none is, the text is tried as a single column and as columns
    between spaces. The last resort is the best separator or, without one, the comma.
    """
    best, best_score = None, (0.0, 0.0)
    for sep in (each for each in _SEPARATORS if each in head):
        dialect, records = _sample(head, sep, ways)
        split = [record for record in records if len(record.cells) > 1]
        if not split:
            continue
        width = headers.usual_width(split)
        if width > MAX_COLUMNS:
            return dialect, records
        table = records[headers.title_rows(records) :]
        if len(table[0].cells) == 1 or (len(split) == 1 and len(records) > 2 and width == 2):
            continue
        # The table's first record may be one cell short, as R's headers are.
        count = sum(0 <= width - len(row.cells) <= (row is table[0]) for row in split)
        judged = [cell for row in split[-5:] for cell in row.cells[:JUDGED_COLUMNS]]
        score = (count / len(records), sum(map(is_value, judged)) / len(judged))
        if score > best_score:
            best, best_score = (dialect, records), score
    if best and (best_score[1] or (best[0].sep != "\t" and ' "' not in best[1][0].cells[0])):
        return best
    # No usual separator is convincing, so it may be one column, or columns between spaces.
    spaced, single = _sample(head, SPACES, ways), _sample(head, UNIT, ways)
    # `rows` has the cells between spaces, below any comments. `cells` has each line but the first.
    rows = list(itertools.dropwhile(lambda row: row[0] == "#", (each.cells for each in spaced[1])))
    is_grid = len(rows) > 1 and len(set(map(len, rows))) == 1
    cells = [record.cells[0] for record in single[1][1:]]
    if not best and cells and rows and all(map(is_value, cells)):
        widths = {len(row) for row in rows[1:]}
        is_split = len(rows[0]) > 1 and widths in ({len(rows[0])}, {len(rows[0]) + 1})
        if is_split and all(map(headers.NUMBER.match, cells)):
            raise InputError(
                f"{cells[0]!r} in {name} could be one number or several.",
                r"Pass sep=r'\s+' for several, or sep=';' for one.",
            )
        return single  # one column, whose commas belong to its numbers
    if not best and _QUOTED_AND_SPACED.match(head):
        return _sample(head, " ", ways)
    # Spaces separate columns only if all rows have one width, and half of some column is values.
    for column in itertools.islice(zip(*rows[1:], strict=True), JUDGED_COLUMNS * is_grid):
        if 2 * sum(map(is_value, column)) >= len(column):
            return spaced
    return best or _sample(head, ",", ways)
