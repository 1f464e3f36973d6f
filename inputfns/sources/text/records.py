"""Cuts delimited text into blocks of whole records, and those into cells.

A *record* is the text of one row. It is one line, unless a quoted cell holds line breaks. Arrow's
parser splits the cells, and all stay text. This module does what Arrow does not: it knows the line
on which each row begins, and notices quotes that do not fit the dialect.

The scans work on NumPy arrays of byte positions. A position lies inside a quoted cell if an odd
number of quotes come before it. A line ends with LF, CRLF or a lone CR.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as pacsv

from inputfns.errors import InputError
from inputfns.sources.skipping import SkipList, Skipped
from inputfns.sources.text.cells import Lines
from inputfns.sources.text.decoding import MAX_RECORD_BYTES, arrow_reader, too_long
from inputfns.sources.text.dialect import UNIT, Dialect, replaced

_LF, _CR = b"\n\r"


class QuotingError(InputError):
    """An error that another way of quoting may avoid.

    Attributes:
        line: Where the record at fault begins, counted from 1.
    """

    line = 0

    @classmethod
    def at(cls, line: int, problem: str, remedy: str) -> QuotingError:
        error = cls(problem, remedy)
        error.line = int(line)
        return error


def whole_lines(blocks: Iterable[bytes], name: str) -> Iterator[bytes]:
    """Yield the text in blocks of whole lines. A last line without an end is given one."""
    rest, line = b"", 1
    for block in blocks:
        text = rest + block
        if len(text) > MAX_RECORD_BYTES and not re.search(rb"[\r\n]", text[:MAX_RECORD_BYTES]):
            raise too_long(name, line)
        # A CR in the last byte may be the first half of a CRLF, so it does not end the block.
        end = text.rfind(b"\n") + 1 or text.rfind(b"\r", 0, -1) + 1
        text, rest = text[:end], text[end:]
        if text:
            line += _count_lines(text)
            yield text
    if rest := rest.removesuffix(b"\x1a"):  # the end-of-file mark of DOS
        yield rest + b"\n"


def without_lines(
    blocks: Iterable[bytes], skipped: Collection[int], footer: int
) -> Iterator[bytes]:
    """Blank the `skipped` lines (from 0), and drop the last `footer` lines that hold anything.

    A skipped line stays as an empty one, so the others keep their numbers. Any block may be the
    last, so its last `footer` lines are held back until another comes. A line of only spaces,
    commas and semicolons holds nothing.
    """
    last = skipped.stop if isinstance(skipped, range) else max(skipped, default=-1) + 1
    line, held = 0, b""
    for block in blocks:
        if line < last:
            lines = block.splitlines(keepends=True)
            block = b"".join(b"\r\n" if n in skipped else s for n, s in enumerate(lines, line))
            line += len(lines)
        text = held + block
        end = len(text)
        for _ in range(footer):
            end = len(text[:end].rstrip(b" \t\r\n,;"))
            end = max(text.rfind(b"\n", 0, end), text.rfind(b"\r", 0, end)) + 1
        held = text[end:]
        if end:
            yield text[:end]


def cell_blocks(
    blocks: Iterable[bytes], dialect: Dialect, name: str, empty: list[int] | None, skips: SkipList
) -> Iterator[tuple[list[pa.Array], Lines, bytes]]:
    """Yield the columns of the rows below the header, as text, with their lines and their bytes.

    An unquoted empty cell is null. A row of only separators and spaces is kept if `empty` is None.
    Otherwise it is dropped, and its line is added to `empty`. A row with too few or too many cells
    goes to `skips`, but is a QuotingError if a backslash precedes any quote in its block.

    `blocks` must be whole lines. If one ends inside a quoted cell, that record is carried over to
    the next block.
    """
    rest, line = b"", 1 + dialect.data_line
    for block in _from_line(blocks, dialect.data_line):
        text = dialect.normalized(rest + block)
        quotes, end = _quotes(text, dialect, name, line), len(text)
        if len(quotes) % 2:
            ends = _outside(_line_ends(text), quotes)
            end = int(ends[-1]) + 1 if len(ends) else 0
        text, rest, quotes = text[:end], text[end:], quotes[quotes < end]
        lines = range(line, line + _count_lines(text))
        if text.strip(b"\r\n") and (
            rows := _cells(text, quotes, dialect, name, lines, empty, skips)
        ):
            yield rows
        line = lines.stop
        if len(rest) > MAX_RECORD_BYTES:
            error = too_long(name, line)
            raise QuotingError.at(line, error.problem, error.remedy)
    if rest:
        raise QuotingError.at(
            line,
            f"a quote in the record at line {line:,} of {name} is never closed.",
            "The file may be cut short; if its quotes are ordinary characters, pass quotechar=''.",
        )


def _from_line(blocks: Iterable[bytes], line: int) -> Iterator[bytes]:
    """Yield the blocks without the first `line` lines."""
    for block in blocks:
        if line:
            ends = _line_ends(block)[:line]
            block, line = block[ends[-1] + 1 :], line - len(ends)
        if block:
            yield block


def _count_lines(text: bytes) -> int:
    """Count line ends: LF, CRLF or a lone CR."""
    data = np.frombuffer(text, np.uint8)
    is_end = data == _LF
    if b"\r" in text:
        # For booleans, `a > b` is "a and not b": a CR that no LF follows.
        is_end |= (data == _CR) > np.append(is_end[1:], False)
    return int(np.count_nonzero(is_end))


def _line_ends(text: bytes) -> np.ndarray:
    """Return the position of each line's last byte: its LF, or a CR that no LF follows."""
    data = np.frombuffer(text, np.uint8)
    lone = data == _CR
    lone[:-1] &= data[1:] != _LF
    return np.flatnonzero(lone | (data == _LF))


def _outside(positions: np.ndarray, quotes: np.ndarray) -> np.ndarray:
    """Return the positions that lie outside quoted cells, given the result of `_quotes`."""
    return positions[np.searchsorted(quotes, positions) % 2 == 0] if len(quotes) else positions


def _quotes(text: bytes, dialect: Dialect, name: str = "", line: int = 0) -> np.ndarray:
    """Return the positions of the quotes that open and close cells, in ascending order.

    A quote inside a bare cell is an ordinary character. So the line `"a,b",5" disk` gives 0 and 4.
    An odd count means that the last cell is still open. Text that goes on after a closing quote is
    a QuotingError, which `name` and `line`, the text's first line, help to locate.
    """
    quote, escape = (each.encode() for each in dialect.quoting[:2])
    if not quote or quote not in text:
        return np.empty(0, np.intp)
    data = np.frombuffer(text, np.uint8)
    positions = np.flatnonzero(data == quote[0])
    borders = np.zeros(256, bool)
    borders[[_LF, _CR, ord(dialect.delimiter), quote[0]]] = True
    # The fast path: every quote counts if each opening one follows a border, and each closing one
    # precedes one. A doubled quote then closes and reopens its cell, which does no harm. The text
    # ends with a line end, which index -1 finds for a quote at its start.
    is_plain = not escape or escape not in text
    if (
        is_plain
        and borders[data[positions[::2] - 1]].all()
        and borders[data[positions[1::2] + 1]].all()
    ):
        return positions
    found: list[int] = []
    for match in re.finditer(dialect.quoted_cell().encode(), text):
        found.append(match.start("open"))
        if match["close"]:
            found.append(match.start("close"))
            if text[match.end()] not in (_LF, _CR, ord(dialect.delimiter)):
                line += _count_lines(text[: match.start()])
                raise QuotingError.at(
                    line,
                    f"the quoted cell that starts at line {line:,} of {name} goes on after its "
                    "closing quote.",
                    "Write a quote inside a cell twice, name its mark with escapechar=, or pass "
                    "quotechar='' if quotes are ordinary characters.",
                )
    return np.array(found, np.intp)


def joined_rows(text: bytes, rows: int, dialect: Dialect) -> list[int]:
    """Return the indices of the records that span several lines, each of which would do as a row.

    Two stray quotes would otherwise merge rows unnoticed. With two columns, the lines `1,"a` and
    `2,b"` are one valid record, but more likely two rows. `rows` is the number of records in the
    text. Nothing is reported if the caller has named the quote character.
    """
    if dialect.quoting.is_given or dialect.width == 1 or _count_lines(text) == rows:
        return []
    ends = _line_ends(text)
    # For each line: whether it ends inside quotes, and its cells if quotes are ignored.
    is_joined = np.searchsorted(_quotes(text, dialect), ends) % 2 == 1
    separators = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(dialect.delimiter))
    widths = np.diff(np.searchsorted(separators, ends), prepend=0) + 1
    is_blank = (widths == 1) & np.array([not each.strip() for each in text.splitlines()])
    # The first line of each record.
    firsts = np.flatnonzero(np.concatenate([[True], ~is_joined[:-1]]))
    is_row = (widths == dialect.width) | is_blank
    is_row[firsts] = widths[firsts] >= dialect.width  # An earlier cell may quote a separator.
    return np.flatnonzero(is_joined[firsts] & np.logical_and.reduceat(is_row, firsts)).tolist()


def _parse(text: bytes, dialect: Dialect) -> list[pa.Array]:
    """Return the columns of whole records as text. Arrow raises if one has another width.

    An empty cell is null unless it is quoted. Spaces around a quoted cell are dropped.
    """
    names = [str(index) for index in range(dialect.width)]
    quote, escape = (each.encode() for each in dialect.quoting[:2])
    if escape and escape in text and not dialect.quoting.escapes_bare_cells:
        # Arrow obeys the escape character in bare cells too, so there it is doubled.
        data = np.frombuffer(text, np.uint8)
        bare = _outside(np.flatnonzero(data == escape[0]), _quotes(text, dialect))
        text = np.insert(data, bare, escape[0]).tobytes()
    is_padded = quote and quote in text and (b" " + quote in text or quote + b" " in text)
    if is_padded and dialect.sep != " ":  # Arrow would take the spaces for part of a bare cell.
        q, s = (f"\\x{ord(each):02x}" for each in (quote, dialect.delimiter))
        text = replaced(text, f"(?m)(^|{s}) *({q}{dialect.quoting.inside}{q}) *", r"\1\2")
    table = pacsv.read_csv(
        arrow_reader(text),
        pacsv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
        pacsv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char=quote.decode() or False,
            escape_char=escape.decode() or False,
            newlines_in_values=True,
        ),
        pacsv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    return [each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in table]


def quoted_cells(text: bytes, dialect: Dialect) -> list[pa.Array] | None:
    """Return, for each column, which cells are in quotes. None means that no cell is."""
    if not len(opened := _quotes(text, dialect)[::2] + 1):
        return None
    # Arrow drops the quotes, so the byte 1 is put after each opening quote as a marker. It is not
    # the byte 0, after which Arrow may miss a separator.
    marked = np.insert(np.frombuffer(text, np.uint8), opened, 1)
    columns = _parse(marked.tobytes(), dialect)
    return [pc.starts_with(cells, "\x01").fill_null(False) for cells in columns]


def _cells(
    text: bytes,
    quotes: np.ndarray,
    dialect: Dialect,
    name: str,
    lines: range,
    empty: list[int] | None,
    skips: SkipList,
) -> tuple[list[pa.Array], Lines, bytes] | None:
    """Parse whole records. Return their columns, lines and text, or None if no row is left.

    Usually every line is one sound row, and Arrow's parse is the answer. Otherwise the records are
    found here, the blank ones and those of a wrong width are removed, and the rest is parsed again.
    `quotes` is the result of `_quotes`, and `lines` has the number of each line of the text.
    `empty` and `skips` are as in `cell_blocks`.
    """
    with contextlib.suppress(pa.ArrowInvalid):
        first, *others = _parse(text, dialect)
        # A blank row's first cell is null, or starts with white space and so sorts before "!".
        if len(first) == len(lines) == pc.greater_equal(first, "!").true_count:
            return [first, *others], lines, text
    data, breaks = np.frombuffer(text, np.uint8), _line_ends(text)
    # From here on, the arrays have an entry for each record. `numbers` has its first line, and
    # `filled` tells whether it holds more than separators and white space.
    ends = _outside(breaks, quotes) + 1
    starts = np.concatenate([[0], ends[:-1]])
    numbers = lines.start + np.searchsorted(breaks, starts)
    content = np.ones(256, bool)
    content[[_LF, _CR, ord(dialect.delimiter), *b" \t"]] = False
    filled = np.logical_or.reduceat(content[data], starts)
    separators = _outside(np.flatnonzero(data == ord(dialect.delimiter)), quotes)
    widths = np.diff(np.searchsorted(separators, ends), prepend=0) + 1
    is_empty = ~filled & (widths >= max(dialect.width, 2))
    if empty is None:
        filled |= is_empty
    else:
        empty += numbers[is_empty].tolist()
    for row in np.flatnonzero(filled & (widths != dialect.width)):
        shown = text[starts[row] : ends[row]].decode().strip().replace(UNIT, dialect.sep)[:80]
        hint = " If a backslash escapes it, pass escapechar='\\\\'." * ("\\" + dialect.sep in shown)
        error = QuotingError.at(
            numbers[row],
            f"line {numbers[row]:,} of {name} has {widths[row]:,} cell{'s' * int(widths[row] > 1)} "
            f"where {dialect.width:,} are expected: {shown!r}.",
            f"Mend the line (a cell that holds {dialect.sep!r} needs quotes), leave it out with "
            f"skiprows=[{numbers[row] - 1}] (beside any lines that you skip already) or, if it is "
            f"the last, skipfooter=1, or pass sep= if that is not the separator.{hint}",
        )
        # The width may be wrong only because a backslash escapes quotes, so try that way first.
        if b'\\"' in text:
            raise error
        skips.add(Skipped.of(error, name, f"line {numbers[row]:,}"))
        filled[row] = False
    text = data[np.repeat(filled, ends - starts)].tobytes()
    return (_parse(text, dialect), numbers[filled], text) if text else None
