"""Gathers what a column's cells could mean, and converts them once that is settled."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.sources.text import dates, numbers

MISSING = frozenset(
    ["", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "Null", "None", "NaT", "\\N"]
)
"""Cells that are null among numbers, booleans and dates. Among text they are text."""

POINT, COMMA, BOOL, DAY_FIRST, MONTH_FIRST = ".", ",", "bool", "day first", "month first"
NUMBERS, DATES = (POINT, COMMA), (DAY_FIRST, MONTH_FIRST)
MANY_WORDS = 20

_CODE = "^(?:[0-9]{5,}[A-Za-z]|[A-Za-z]{1,3}[0-9]{4,})$"  # an ISBN, an invoice number
_IP_ADDRESS = r"^{0}(?:\.{0}){{3}}$".format("(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])")
_PROBE = 1024


class Cell(NamedTuple):
    value: str
    line: int


@dataclasses.dataclass(frozen=True)
class Spelling:
    """What the caller said about how values are written."""

    decimal: str | None = None
    thousands: str | None = None
    dayfirst: bool | None = None
    na_values: tuple[str, ...] = ()
    only_dates: bool = False
    """In JSON, a quoted number is text."""

    @property
    def readings(self) -> list[str]:
        days = [DATES[not self.dayfirst]] if self.dayfirst is not None else DATES
        marks = [m for m in NUMBERS if m != self.thousands and self.decimal in (None, m)]
        return [*days] if self.only_dates else [*marks, BOOL, *days]


@dataclasses.dataclass
class ColumnProfile:
    """What the cells of one column in one file have shown so far."""

    count: int = 0
    """Cells that are not missing."""
    has_text: bool = False
    """Whether any cell holds anything, be it only NA."""
    fits: Counter[str] = dataclasses.field(default_factory=Counter)
    """For each reading, how many cells it accepts."""
    misfits: dict[str, Cell] = dataclasses.field(default_factory=dict)
    """For each reading, the first cell that it refuses."""
    signs: dict[str, Cell] = dataclasses.field(default_factory=dict)
    """The first cell with each trait that bears on the type."""
    words: set[str] = dataclasses.field(default_factory=set)
    """Some of the cells that no reading accepts."""
    outer: list[set[str]] | None = dataclasses.field(
        default_factory=lambda: [set[str](), set[str]()]
    )
    """The first and the last numbers of its dates, until one cannot have the year first."""


class TypeInferrer:
    """Adds one block of a column to its evidence."""

    def __init__(
        self, evidence: ColumnProfile, spelling: Spelling, lines: range | np.ndarray
    ) -> None:
        self._evidence, self._spelling, self._lines = evidence, spelling, lines

    def examine(self, cells: pa.Array) -> pa.Array | None:
        """Return the values too, if the cells are in a simple form."""
        if cells.null_count == len(cells):
            return None
        self._evidence.has_text = True
        self._cells = cells
        values = None if self._spelling.na_values else self._simple()
        if values is None:
            self._cells = present(cells, self._spelling)
            values = self._simple() if self._cells.null_count < len(cells) else None
        count = len(cells) - self._cells.null_count
        self._evidence.count += count
        if values is None and count:
            self._varied()
        return values

    def _first(self, where: pa.Array, into: dict[str, Cell], key: str) -> None:
        if key not in into and (index := pc.index(where, True).as_py()) >= 0:
            into[key] = Cell(self._cells[index].as_py()[:80], int(self._lines[index]))

    def _all_fit(self, fitting: tuple[str, ...]) -> None:
        for reading in self._spelling.readings:
            if reading in fitting:
                self._evidence.fits[reading] += len(self._cells) - self._cells.null_count
            elif reading not in self._evidence.misfits:
                self._first(self._cells.is_valid(), self._evidence.misfits, reading)

    def _simple(self) -> pa.Array | None:
        cells, evidence, readings = self._cells, self._evidence, self._spelling.readings
        values = None if self._spelling.only_dates else numbers.cast_simple(cells)
        if values is None:
            if (values := dates.cast_iso(cells)) is not None:
                self._all_fit(DATES)
                evidence.outer = None
            return values
        if values.type == pa.int64():
            self._all_fit(NUMBERS)
        else:
            if POINT not in readings:
                return None
            if COMMA in readings and COMMA not in evidence.misfits:
                refused = pc.invert(self._matches(numbers.pattern(COMMA), cells[:_PROBE]))
                self._first(refused, evidence.misfits, COMMA)
                if COMMA not in evidence.misfits:
                    return None
            self._all_fit((POINT,))
            self._first(cells.is_valid(), evidence.signs, "fraction" + POINT)
        if values.type != pa.int64():
            self._exponent_signs(cells)
        if "negative" not in evidence.signs:
            self._first(pc.less(values, 0), evidence.signs, "negative")
        return values

    def _matches(self, pattern: str, cells: pa.Array | None = None) -> pa.Array:
        return pc.match_substring_regex(self._cells if cells is None else cells, pattern)

    def _varied(self) -> None:
        cells, evidence = self._cells, self._evidence
        if (
            len(evidence.words) > MANY_WORDS
            and 4 * max(evidence.fits.values(), default=0) < evidence.count
        ):
            self._all_fit(())  # plainly text, so spare the patterns
            return
        distinct = cells.dictionary_encode()
        is_open = self._spelling.decimal is None and self._spelling.thousands is None
        if is_open and pc.all(self._matches(_IP_ADDRESS, distinct.dictionary)).as_py():
            self._all_fit(())  # though 192.168.100.200 is spelled like a number
            return
        if evidence.outer is not None:
            found = dates.outer_numbers(distinct.dictionary)
            evidence.outer = found and list(map(set.union, evidence.outer, found))
            if found:
                self._first(cells.is_valid(), evidence.signs, "short date")
        accepted = pa.repeat(False, len(distinct.dictionary))
        by_order = []
        for reading in self._spelling.readings:
            if reading in DATES:
                spelled = self._matches(dates.ROUGHLY, distinct.dictionary)
                candidates = pc.if_else(spelled, distinct.dictionary, None)
                by_order.append(dates.parse(candidates, reading == DAY_FIRST))
                fits = by_order[-1].is_valid()
            elif reading == BOOL:
                fits = self._matches("(?i)^(?:true|false)$", distinct.dictionary)
            else:
                pattern = numbers.pattern(reading, self._spelling.thousands)
                fits = self._matches(pattern, distinct.dictionary)
            accepted = pc.or_(accepted, fits)
            fits = fits.take(distinct.indices)
            evidence.fits[reading] += fits.true_count
            self._first(pc.invert(fits), evidence.misfits, reading)
            if reading in NUMBERS and fits.true_count:
                self._number_signs(pc.if_else(fits, cells, None), reading)
        if len(by_order) == 2:
            self._first(pc.not_equal(*by_order).take(distinct.indices), evidence.signs, "order")
        words = distinct.dictionary.filter(pc.invert(accepted))
        if len(evidence.words) <= MANY_WORDS:
            evidence.words.update(word[:80] for word in words[: MANY_WORDS + 1].to_pylist())
        if pc.any(self._matches(_CODE, words)).as_py():
            self._first(self._matches(_CODE), evidence.signs, "code")

    def _exponent_signs(self, cells: pa.Array) -> None:
        """An id such as 40112e31 is spelled like a number, but none beside it has a point."""
        signs = self._evidence.signs
        for trait, pattern in (("point", "[.,nN]|[eE][-+]"), ("hex", "^[0-9]{3,}[eE][0-9]+$")):
            if "point" not in signs:
                self._first(self._matches(pattern, cells), signs, trait)

    def _number_signs(self, cells: pa.Array, mark: str) -> None:
        self._exponent_signs(cells)
        signs = self._evidence.signs
        traits = {"mark": "[.,]", "zero": "^0[0-9]+$", "fraction" + mark: f"[{mark}a-zA-Z]"}
        traits["negative"] = "[-(\u2212]"
        for trait, pattern in traits.items():
            if trait not in signs:
                self._first(self._matches(pattern, cells), signs, trait)
        if "zero" in signs and "unpadded" not in signs:
            widths = pc.binary_length(cells)
            padded = pc.min(widths.filter(self._matches(traits["zero"], cells)))
            self._first(pc.less(widths, padded), signs, "unpadded")
        if pc.any(self._matches(f"[{numbers.CURRENCIES}%]", cells)).as_py():
            for unit in numbers.CURRENCIES + "%":
                self._first(pc.match_substring(cells, unit), signs, unit)
        if pc.max(pc.binary_length(cells)).as_py() >= 16:
            whole = pc.if_else(self._matches(f"[{mark}a-zA-Z]", cells), None, cells)
            digits = pc.utf8_ltrim(numbers.plain(whole, mark), "-0")
            padded = pc.utf8_lpad(digits, 21, "0")
            for bits, most in ((53, 2**53), (63, 2**63 - 1), (64, 2**64 - 1)):
                is_over = pc.greater(padded, f"{most:021}")
                if bits == 63:
                    is_over = pc.and_(is_over, pc.not_equal(whole, str(-(2**63))))
                self._first(is_over, signs, f"over {bits}")


def _without(cells: pa.Array, missing: frozenset[str] | tuple[str, ...]) -> pa.Array:
    found = pc.is_in(cells, pa.array(list(missing), pa.string()))
    return pc.if_else(found, None, cells) if found.true_count else cells


def _trimmed(cells: pa.Array) -> pa.Array:
    """A cell of spaces is null, like an empty one. A quoted empty text stays."""
    blank = pc.utf8_is_space(cells)
    return pc.utf8_trim_whitespace(pc.if_else(blank, None, cells) if blank.true_count else cells)


def present(cells: pa.Array, spelling: Spelling) -> pa.Array:
    """Trim the cells, and turn the missing ones into nulls."""
    return _without(pc.utf8_trim_whitespace(cells), (*MISSING, *spelling.na_values))


@dataclasses.dataclass(frozen=True)
class Conversion:
    """How the cells of one column in one file become values."""

    type: pa.DataType
    reading: str | None = None
    trim: bool = False

    def apply(self, cells: pa.Array, spelling: Spelling) -> pa.Array:
        if self.type == pa.null():
            return pa.nulls(len(cells))
        if self.reading is None:
            cells = _trimmed(cells) if self.trim else cells
            return _without(cells, spelling.na_values) if spelling.na_values else cells
        cells = present(cells, spelling)
        if self.reading == BOOL:
            return pc.equal(pc.ascii_lower(cells), "true")
        if self.reading in DATES:
            return dates.parse(cells, self.reading == DAY_FIRST)
        if self.type == pa.string():  # whole numbers for the pipeline to cast, some written as 1.0
            return pc.replace_substring_regex(numbers.plain(cells, self.reading), r"\.0*$", "")
        values = numbers.try_cast(cells, self.type) if self.reading == POINT else None
        return numbers.plain(cells, self.reading).cast(self.type) if values is None else values
