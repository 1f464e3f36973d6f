"""Finds the records in JSON text without parsing it, and keeps them within the limits.

A record is an object at the top level, or in a top-level array. NumPy finds them by counting the
brackets outside strings. An array's own brackets and commas are blanked or cut off, so the parser
always gets bare objects one after another, and every record keeps its line number.

The limits are on a record's size and depth, and on the number of distinct keys. They are checked
here, before a parser can exhaust the memory or the stack.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from inputfns.errors import InputError, UnreadableError
from inputfns.sources.schemas import MAX_NESTING, check_width
from inputfns.sources.text.decoding import MAX_RECORD_BYTES, too_long

_MOST_CELLS = 1 << 22  # rows times distinct keys: each absent key costs a null
_IS_SPACE = np.isin(np.arange(256), list(b" \t\r\n\x1e"))


class BadRecord(UnreadableError):
    """Text that is no JSON object."""


class JsonRecords(NamedTuple):
    """Whole objects, with only white space between them.

    `starts` has the byte of `text` at which each begins, and `lines` its line in the file.
    """

    text: bytes
    starts: np.ndarray
    lines: np.ndarray
    in_array: bool


def syntax_error(text: bytes, name: str, line: int) -> InputError | None:
    """Return the fault in a record that starts at this line, unless it merely stops early.

    The text may be cut anywhere, so an open string or an error in its last few characters is no
    fault.
    """
    decoded = text.decode(errors="ignore")
    try:
        json.JSONDecoder(parse_int=str).raw_decode(decoded)
    except json.JSONDecodeError as error:
        if error.pos < len(decoded.rstrip()) - 8 and not error.msg.startswith("Unterminated"):
            return invalid(error, name, line)
    return None


def invalid(error: json.JSONDecodeError, name: str, line: int) -> InputError:
    """Return the error for a record that starts at this line and that Python's parser refused."""
    near = error.doc[max(error.pos - 30, 0) : error.pos + 30].strip()
    where = f" at line {line + error.lineno - 1:,}" if error.lineno > 1 else ""
    return BadRecord(
        f"the record at line {line:,} of {name} is not valid JSON{where}: "
        f"{error.msg.removesuffix(' at')} near {near!r}.",
        "Mend it, or remove it.",
    )


def record_blocks(blocks: Iterable[bytes], name: str, line: int = 1) -> Iterator[JsonRecords]:
    """Yield the records of JSON Lines, of objects one after another, or of an array of objects.

    `blocks` may be cut anywhere, and begin at `line`. What follows a block's last whole record is
    carried over to the next block.
    """
    # `rest` is the text after the last whole record, and `waiting` the text not yet scanned.
    rest, count = b"", 0
    is_array, waiting = None, b""
    for block in itertools.chain(blocks, [None]):
        waiting += block or b""
        if block is not None and len(waiting) < min(len(rest), MAX_RECORD_BYTES - len(rest)):
            continue  # a long record is scanned again only once its size has doubled
        text, waiting = rest + waiting, b""
        if is_array is None and (bare := text.lstrip()):
            is_array = bare.startswith(b"[")
            text = text.replace(b"[", b" ", 1) if is_array else text
        scan = _BracketScan(text, name, line)
        yield from scan.records(bool(is_array), count == 0)
        count += len(scan.starts)
        rest, line = text[scan.end :], scan.line_at(scan.end)
        if len(rest) > MAX_RECORD_BYTES:
            raise scan.unfinished() or too_long(name, line)
    # After the last record, only white space and the array's closing bracket may be left.
    scan, tail = _BracketScan(rest, name, line), rest.strip(b" \t\r\n\x1a")
    if tail != (b"]" if is_array else b""):
        tail_line = scan.line_at(len(rest) - len(rest.lstrip(b" \t\r\n,")))
        if tail.lstrip(b" \t\r\n,")[:1] not in (b"{", b""):
            raise _no_record(tail, name, tail_line)
        raise scan.unfinished() or BadRecord(
            f"{name} is cut short at line {tail_line:,}: what is open there is never closed.",
            "Write or copy the file again.",
        )


def _no_record(text: bytes, name: str, line: int) -> InputError:
    shown = text[:40].decode(errors="ignore").splitlines()[0]
    remedy = "Write one object for each row: one a line, or all in one array."
    return BadRecord(f"line {line:,} of {name} has {shown!r} where a record should be.", remedy)


class _BracketScan:
    """Finds the whole records in a text that starts between records.

    In `{"a":[1]} {"b":`, records open at 0 and 10, and only the first is closed. So `starts` is
    `[0]`, and `end` is 9. An enclosing array's opening bracket must have been blanked.

    Attributes:
        starts: The position at which each whole record begins.
        end: The position after the last whole record, or 0 if there is none.
        _ends: The position after each whole record.
        _opened: `starts`, and then the start of any record that is still open.
        _breaks: The positions of the line ends.
        _quotes: The positions of the quotes that open and close strings.
        _line: The file's line at which the text begins.
    """

    def __init__(self, text: bytes, name: str, line: int) -> None:
        self._text, self._name, self._line = text, name, line
        # Hide escaped backslashes and quotes, so that each remaining quote opens or closes a
        # string.
        masked = text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text
        self._data = data = np.frombuffer(masked, np.uint8)
        self._breaks = np.flatnonzero(data == ord("\n" if b"\n" in text else "\r"))
        self._quotes = np.flatnonzero(data == ord('"'))
        folded = data | 0x20  # [ and ] become { and }
        brackets = np.flatnonzero((folded == ord("{")) | (folded == ord("}")))
        # A bracket after an odd number of quotes is inside a string.
        brackets = brackets[np.searchsorted(self._quotes, brackets) % 2 == 0]
        opens = folded[brackets] == ord("{")
        depth = np.cumsum(np.where(opens, 1, -1))  # just after each bracket
        if len(closed := np.flatnonzero(depth < 0)):  # the end of the array
            brackets, opens, depth = (each[: closed[0]] for each in (brackets, opens, depth))
        self._ends = brackets[depth == 0] + 1
        self._opened = brackets[opens & (depth == 1)]
        self.starts = self._opened[: len(self._ends)]
        self.end = int(self._ends[-1]) if len(self._ends) else 0
        for too_deep in brackets[depth > MAX_NESTING + 1][:1]:
            start = self._opened[self._opened <= too_deep][-1]
            raise syntax_error(text[start:too_deep], name, self.line_at(start)) or BadRecord(
                f"the record at line {self.line_at(start):,} of {name} is nested more than "
                f"{MAX_NESTING} deep, which is the limit.",
                "Store it flatter, or as a string.",
            )

    def line_at(self, place: int) -> int:
        """Return the file's line for this position in the text."""
        return self._line + int(np.searchsorted(self._breaks, place))

    def unfinished(self) -> InputError | None:
        """Return the fault that keeps the last record open, if it has one."""
        for start in self._opened[len(self._ends) :]:
            return syntax_error(self._text[start:], self._name, self.line_at(start))
        return None

    def records(self, is_array: bool, is_first: bool) -> Iterator[JsonRecords]:
        """Yield the whole records, in groups whose rows times keys stay within `_MOST_CELLS`.

        `is_first` tells that no record of the file came before these, so no comma precedes them.
        """
        starts, ends = self.starts, self._ends
        if not len(starts):
            return
        for start in starts[ends - starts > MAX_RECORD_BYTES][:1]:
            raise too_long(self._name, self.line_at(start))
        text = self._without_commas(is_array, is_first)
        lines = self._line + np.searchsorted(self._breaks, starts)
        group_rows = max(_MOST_CELLS // max(self._distinct_keys(), 1), 1)
        for first, last in itertools.pairwise([*range(0, len(starts), group_rows), len(starts)]):
            offset, group = int(starts[first]), slice(first, last)
            part = text[offset : ends[last - 1]]
            yield JsonRecords(part, starts[group] - offset, lines[group], is_array)

    def _without_commas(self, is_array: bool, is_first: bool) -> bytes:
        """Return the text with an array's commas blanked, after checking what lies between records.

        In an array, exactly one comma must precede each record but the file's first. Otherwise only
        white space may. Every record must be an object. A syntax error in an earlier record is
        reported in preference, since it may have thrown off the count of brackets.
        """
        starts, data = self.starts, self._data
        gap_sizes = starts - np.concatenate([[0], self._ends[:-1]])
        # The positions of all bytes in the gaps before the records, and of those that are not
        # spaces.
        between = np.arange(gap_sizes.sum()) + np.repeat(starts - np.cumsum(gap_sizes), gap_sizes)
        marks = between[~_IS_SPACE[data[between]]]
        # The records that need a comma. The n-th mark must lie just before the n-th of them.
        expected = np.arange(is_first, len(starts)) if is_array else marks[:0]
        shared = min(len(marks), len(expected))
        is_wrong = np.ones(len(marks), bool)
        is_wrong[:shared] = np.searchsorted(starts, marks[:shared]) != expected[:shared]
        # The first of each: a misplaced mark, a record that is no object, and a missing comma.
        faults = [
            *marks[is_wrong | (data[marks] != ord(","))][:1],
            *starts[data[starts] != ord("{")][:1],
            *starts[expected[shared:]][:1],
        ]
        if faults:
            first_fault = min(faults)
            for start, end in zip(starts[starts < first_fault], self._ends, strict=False):
                if error := syntax_error(self._text[start:end], self._name, self.line_at(start)):
                    raise error
            raise _no_record(self._text[first_fault:], self._name, self.line_at(first_fault))
        if not is_array:
            return self._text
        blanked = np.frombuffer(self._text, np.uint8).copy()
        blanked[marks] = ord(" ")
        return blanked.tobytes()

    def _distinct_keys(self) -> int:
        """Return about how many distinct keys the records have, and raise if that is too many.

        Arrow would make a column of each, so they are counted first. A key is a string that a colon
        follows, at any depth. Keys are told apart by a hash of their first and last eight bytes.
        """
        data, quotes = self._data, self._quotes[self._quotes < self.end]
        padded = np.concatenate([data, np.zeros(8, np.uint8)])
        first, last = quotes[::2] + 1, quotes[1::2]
        is_key = padded[last + 1 + (padded[last + 1] == ord(" "))] == ord(":")
        first, last = first[is_key], last[is_key]
        # Word i is the eight bytes from position i on. For a shorter key, shifting by `unused` bits
        # drops the bytes that follow it.
        words = np.ndarray(len(data), "<u8", padded.data, strides=(1,))
        unused = (8 * (8 - np.clip(last - first, 1, 8))).astype(np.uint64)
        hashes = (words[first] << unused) * np.uint64(0x9E3779B97F4A7C16)
        hashes += words[np.maximum(last - 8, first)] << unused
        count = np.count_nonzero(np.diff(np.sort(hashes))) + 1
        check_width(int(count), self._name)
        return int(count)
