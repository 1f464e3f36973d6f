"""Finds the records in JSON text without parsing it, and keeps them within the limits."""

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
    """Whole objects, with only white space between them."""

    text: bytes
    starts: np.ndarray
    lines: np.ndarray
    in_array: bool


def syntax_error(text: bytes, name: str, line: int) -> InputError | None:
    """Return the fault in a record that starts at this line, unless it merely stops early."""
    decoded = text.decode(errors="ignore")
    try:
        json.JSONDecoder(parse_int=str).raw_decode(decoded)
    except json.JSONDecodeError as error:
        if error.pos < len(decoded.rstrip()) - 8 and not error.msg.startswith("Unterminated"):
            return invalid(error, name, line)
    return None


def invalid(error: json.JSONDecodeError, name: str, line: int) -> InputError:
    near = error.doc[max(error.pos - 30, 0) : error.pos + 30].strip()
    where = f" at line {line + error.lineno - 1:,}" if error.lineno > 1 else ""
    return BadRecord(
        f"the record at line {line:,} of {name} is not valid JSON{where}: "
        f"{error.msg.removesuffix(' at')} near {near!r}.",
        "Mend it, or remove it.",
    )


def record_blocks(blocks: Iterable[bytes], name: str, line: int = 1) -> Iterator[JsonRecords]:
    """Yield the records of JSON Lines, of objects one after another, or of an array of objects."""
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
    scan, tail = _BracketScan(rest, name, line), rest.strip(b" \t\r\n\x1a")
    if tail != (b"]" if is_array else b""):
        at = scan.line_at(len(rest) - len(rest.lstrip(b" \t\r\n,")))
        if tail.lstrip(b" \t\r\n,")[:1] not in (b"{", b""):
            raise _no_record(tail, name, at)
        raise scan.unfinished() or BadRecord(
            f"{name} is cut short at line {at:,}: what is open there is never closed.",
            "Write or copy the file again.",
        )


def _no_record(text: bytes, name: str, line: int) -> InputError:
    shown = text[:40].decode(errors="ignore").splitlines()[0]
    remedy = "Write one object for each row: one a line, or all in one array."
    return BadRecord(f"line {line:,} of {name} has {shown!r} where a record should be.", remedy)


class _BracketScan:
    """The brackets of a text that starts between records."""

    def __init__(self, text: bytes, name: str, line: int) -> None:
        self._text, self._name, self._line = text, name, line
        masked = text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text
        self._data = data = np.frombuffer(masked, np.uint8)
        self._breaks = np.flatnonzero(data == ord("\n" if b"\n" in text else "\r"))
        self._quotes = np.flatnonzero(data == ord('"'))
        folded = data | 0x20  # [ and ] become { and }
        places = np.flatnonzero((folded == ord("{")) | (folded == ord("}")))
        places = places[np.searchsorted(self._quotes, places) % 2 == 0]
        opens = folded[places] == ord("{")
        depth = np.cumsum(np.where(opens, 1, -1))
        if len(closed := np.flatnonzero(depth < 0)):  # the end of the array
            places, opens, depth = (each[: closed[0]] for each in (places, opens, depth))
        self._ends = places[depth == 0] + 1
        self._opened = places[opens & (depth == 1)]
        self.starts = self._opened[: len(self._ends)]
        self.end = int(self._ends[-1]) if len(self._ends) else 0
        for place in places[depth > MAX_NESTING + 1][:1]:
            start = self._opened[self._opened <= place][-1]
            raise syntax_error(text[start:place], name, self.line_at(start)) or BadRecord(
                f"the record at line {self.line_at(start):,} of {name} is nested more than "
                f"{MAX_NESTING} deep, which is the limit.",
                "Store it flatter, or as a string.",
            )

    def line_at(self, place: int) -> int:
        return self._line + int(np.searchsorted(self._breaks, place))

    def unfinished(self) -> InputError | None:
        """Return the fault that keeps the last record open, if it has one."""
        for start in self._opened[len(self._ends) :]:
            return syntax_error(self._text[start:], self._name, self.line_at(start))
        return None

    def records(self, is_array: bool, is_first: bool) -> Iterator[JsonRecords]:
        starts, ends = self.starts, self._ends
        if not len(starts):
            return
        for start in starts[ends - starts > MAX_RECORD_BYTES][:1]:
            raise too_long(self._name, self.line_at(start))
        text = self._without_commas(is_array, is_first)
        lines = self._line + np.searchsorted(self._breaks, starts)
        step = max(_MOST_CELLS // max(self._distinct_keys(), 1), 1)
        for first, last in itertools.pairwise([*range(0, len(starts), step), len(starts)]):
            at, some = int(starts[first]), slice(first, last)
            part = text[at : ends[last - 1]]
            yield JsonRecords(part, starts[some] - at, lines[some], is_array)

    def _without_commas(self, is_array: bool, is_first: bool) -> bytes:
        """Check what lies between the records, and blank the commas of an array."""
        starts, data = self.starts, self._data
        sizes = starts - np.concatenate([[0], self._ends[:-1]])
        between = np.arange(sizes.sum()) + np.repeat(starts - np.cumsum(sizes), sizes)
        marks = between[~_IS_SPACE[data[between]]]
        expected = np.arange(is_first, len(starts)) if is_array else marks[:0]
        shared = min(len(marks), len(expected))
        is_wrong = np.ones(len(marks), bool)
        is_wrong[:shared] = np.searchsorted(starts, marks[:shared]) != expected[:shared]
        faults = [
            *marks[is_wrong | (data[marks] != ord(","))][:1],
            *starts[data[starts] != ord("{")][:1],
            *starts[expected[shared:]][:1],
        ]
        if faults:
            place = min(faults)
            for start, end in zip(starts[starts < place], self._ends, strict=False):
                if error := syntax_error(self._text[start:end], self._name, self.line_at(start)):
                    raise error
            raise _no_record(self._text[place:], self._name, self.line_at(place))
        if not is_array:
            return self._text
        blanked = np.frombuffer(self._text, np.uint8).copy()
        blanked[marks] = ord(" ")
        return blanked.tobytes()

    def _distinct_keys(self) -> int:
        """Count keys by their first and last eight bytes, before Arrow makes a column of each."""
        data, quotes = self._data, self._quotes[self._quotes < self.end]
        padded = np.concatenate([data, np.zeros(8, np.uint8)])
        first, last = quotes[::2] + 1, quotes[1::2]
        is_key = padded[last + 1 + (padded[last + 1] == ord(" "))] == ord(":")
        first, last = first[is_key], last[is_key]
        words = np.ndarray(len(data), "<u8", padded.data, strides=(1,))
        unused = (8 * (8 - np.clip(last - first, 1, 8))).astype(np.uint64)
        hashes = (words[first] << unused) * np.uint64(0x9E3779B97F4A7C16)
        hashes += words[np.maximum(last - 8, first)] << unused
        count = np.count_nonzero(np.diff(np.sort(hashes))) + 1
        check_width(int(count), self._name)
        return int(count)
