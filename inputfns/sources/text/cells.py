"""Profiles a column's cells: which notations they match, and which traits bear on the type."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.sources.skipping import Skipped
from inputfns.sources.text import dates, numbers
from inputfns.store.plain_data import storable

MISSING = frozenset(
    ["", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "Null", "None", "NaT", "\\N"]
)
"""Cells that are null among numbers, booleans and dates. Among text they are text."""

# A notation is one way to write a kind of value, and a kind is the tuple of its notations.
POINT, COMMA, BOOL, DAY_FIRST, MONTH_FIRST = ".", ",", "bool", "day first", "month first"
NUMBERS, BOOLEANS, DATES = (POINT, COMMA), (BOOL,), (DAY_FIRST, MONTH_FIRST)
MANY_WORDS = 20

Lines = range | np.ndarray
"""The line, from 1, on which each row starts."""

_CODE = "^(?:[0-9]{5,}[A-Za-z]|[A-Za-z]{1,3}[0-9]{4,})$"  # an ISBN, an invoice number
_IP_ADDRESS = r"^{0}(?:\.{0}){{3}}$".format("(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])")
_PROBE_CELLS = 1024
_search = pc.match_substring_regex


@storable
class Cell(NamedTuple):
    value: str
    line: int
    file: str


class ValueOptions(NamedTuple):
    """What the caller said about how values are written."""

    dtypes_name: str
    dayfirst: bool | None
    decimal: str | None = None
    thousands: str | None = None
    na_values: tuple[str, ...] = ()
    only_dates: bool = False
    """In JSON, a quoted number is text."""

    @property
    def notations(self) -> list[str]:
        days = [DATES[not self.dayfirst]] if self.dayfirst is not None else DATES
        marks = [m for m in NUMBERS if m != self.thousands and self.decimal in (None, m)]
        return [*days] if self.only_dates else [*marks, BOOL, *days]

    def declaring(self, column: str, dtype: str = "string") -> str:
        """Return the argument that gives the column this type, as the caller would write it."""
        return f"{self.dtypes_name}={{{column!r}: {dtype!r}}}"


@storable
class ColumnProfile:
    """What the cells of one column in one file have shown so far."""

    def __init__(self) -> None:
        self.count = 0  # of the cells that are not missing
        self.has_text = False  # in any cell, be it only NA
        self.matches = Counter[str]()  # how many cells each notation accepts
        self.mismatches: dict[str, Cell] = {}  # the first cell that each notation refuses
        self.traits: dict[str, Cell] = {}  # the first cell with each trait
        self.words: set[str] = set()  # some of the cells that no notation accepts
        # The first and the last numbers of its dates, until one cannot have the year first.
        self.date_ends: list[set[str]] | None = [set(), set()]

    def most_matches(self, kind: Sequence[str]) -> int:
        return max(self.matches[each] for each in kind)

    def viable(self, kind: Sequence[str]) -> list[str]:
        """Return the notations of this kind that all the cells match."""
        return [each for each in kind if self.matches[each] and each not in self.mismatches]

    def proven(self) -> set[str]:
        """Return the notations that are the only viable ones of their kind."""
        return {each[0] for each in map(self.viable, (NUMBERS, DATES)) if len(each) == 1}

    def outlier(self, kind: Sequence[str]) -> Cell:
        """Return the first cell that the most successful notation refuses."""
        tried = [each for each in kind if each in self.mismatches]
        return self.mismatches[max(tried, key=lambda n: (self.matches[n], self.mismatches[n].line))]


@dataclasses.dataclass
class FileProfile:
    name: str
    columns: dict[str, ColumnProfile] = dataclasses.field(default_factory=dict)
    skipped: list[Skipped] = dataclasses.field(default_factory=list)  # by `skip_errors`
    wordy_lines: list[int] = dataclasses.field(default_factory=list)
    """The lines, from 0, of the first rows if those hold no value, as more headers do."""
    usual_mark: str | None = POINT
    """The decimal mark to assume for 1.234, where nothing in the data decides it."""

    @functools.cached_property
    def proven(self) -> set[str]:
        return set().union(*(column.proven() for column in self.columns.values()))


class TypeInferrer:
    """Adds the columns of one block of rows to their file's profile."""

    def __init__(self, file: FileProfile, options: ValueOptions, lines: Lines) -> None:
        self._file, self._options, self._lines = file, options, lines

    def examine(self, name: str, cells: pa.Array) -> pa.Array | None:
        """Profile the cells. Returns their values too, if a plain cast gives them."""
        if cells.null_count == len(cells):
            return None
        self._profile, self._cells = self._file.columns[name], cells
        self._profile.has_text = True
        values = None if self._options.na_values else self._cast()
        if values is None:
            self._cells = present(cells, self._options)
            values = self._cast() if self._cells.null_count < len(cells) else None
        count = len(cells) - self._cells.null_count
        self._profile.count += count
        if values is None and count:
            self._match_patterns()
        return values

    def _note(self, key: str, where: pa.Array, into: dict[str, Cell] | None = None) -> None:
        """Keep the first cell where this holds: among the traits, unless `into` is given."""
        into = self._profile.traits if into is None else into
        if key not in into and (index := pc.index(where, True).as_py()) >= 0:
            value = self._cells[index].as_py()[:80]
            into[key] = Cell(value, int(self._lines[index]), self._file.name)

    def _all_match(self, notations: tuple[str, ...]) -> None:
        for notation in self._options.notations:
            if notation in notations:
                self._profile.matches[notation] += len(self._cells) - self._cells.null_count
            elif notation not in self._profile.mismatches:
                self._note(notation, self._cells.is_valid(), self._profile.mismatches)

    def _cast(self) -> pa.Array | None:
        """The fast path: plain numbers and ISO dates need no patterns."""
        cells, profile, notations = self._cells, self._profile, self._options.notations
        values = None if self._options.only_dates else numbers.cast_simple(cells)
        if values is None:
            if (values := dates.cast_iso(cells)) is not None:
                self._all_match(DATES)
                profile.date_ends = None
            return values
        if values.type == pa.int64():
            self._all_match(NUMBERS)
        else:
            if POINT not in notations:
                return None
            if COMMA in notations and COMMA not in profile.mismatches:
                refused = pc.invert(_search(cells[:_PROBE_CELLS], numbers.pattern(COMMA)))
                self._note(COMMA, refused, profile.mismatches)
                if COMMA not in profile.mismatches:
                    return None
            self._all_match((POINT,))
            self._note("fraction" + POINT, cells.is_valid())
            self._note_exponents(cells)
        if "negative" not in profile.traits:
            self._note("negative", pc.less(values, 0))
        return values

    def _match_patterns(self) -> None:
        cells, profile, options = self._cells, self._profile, self._options
        most = max(profile.matches.values(), default=0)
        if len(profile.words) > MANY_WORDS and 4 * most < profile.count:
            return self._all_match(())  # It is plainly text, so spare the patterns.
        encoded = cells.dictionary_encode()
        distinct, indices = encoded.dictionary, encoded.indices
        no_mark_given = options.decimal is None and options.thousands is None
        if no_mark_given and pc.all(_search(distinct, _IP_ADDRESS)).as_py():
            return self._all_match(())  # though 192.168.100.200 is spelled like a number
        if profile.date_ends is not None:
            found = dates.end_numbers(distinct)
            profile.date_ends = found and list(map(set.union, profile.date_ends, found))
            if found:
                self._note("short date", cells.is_valid())
        accepted, by_order = pa.repeat(False, len(distinct)), []
        for notation in options.notations:
            if notation in DATES:
                candidates = pc.if_else(_search(distinct, dates.PATTERN), distinct, None)
                by_order.append(dates.parse(candidates, notation == DAY_FIRST))
                matches = by_order[-1].is_valid()
            elif notation == BOOL:
                matches = _search(distinct, "(?i)^(?:true|false)$")
            else:
                matches = _search(distinct, numbers.pattern(notation, options.thousands))
            accepted, matches = pc.or_(accepted, matches), matches.take(indices)
            profile.matches[notation] += matches.true_count
            self._note(notation, pc.invert(matches), profile.mismatches)
            if notation in NUMBERS and matches.true_count:
                self._note_numbers(pc.if_else(matches, cells, None), notation)
        if len(by_order) == 2:
            self._note("order", pc.not_equal(*by_order).take(indices))
        words = distinct.filter(pc.invert(accepted))
        if len(profile.words) <= MANY_WORDS:
            profile.words.update(word[:80] for word in words[: MANY_WORDS + 1].to_pylist())
        if pc.any(_search(words, _CODE)).as_py():
            self._note("code", _search(cells, _CODE))

    def _note_exponents(self, cells: pa.Array) -> None:
        """An id such as 40112e31 is spelled like a number, but none beside it has a point."""
        for trait, pattern in (("point", "[.,nN]|[eE][-+]"), ("hex", "^[0-9]{3,}[eE][0-9]+$")):
            if "point" not in self._profile.traits:
                self._note(trait, _search(cells, pattern))

    def _note_numbers(self, cells: pa.Array, mark: str) -> None:
        self._note_exponents(cells)
        traits, zero, fraction = self._profile.traits, "^0[0-9]+$", f"[{mark}a-zA-Z]"
        patterns = {"mark": "[.,]", "zero": zero, "negative": "[-(\u2212]"}
        for trait, pattern in {**patterns, "fraction" + mark: fraction}.items():
            if trait not in traits:
                self._note(trait, _search(cells, pattern))
        if "zero" in traits and "unpadded" not in traits:
            widths = pc.binary_length(cells)
            self._note("unpadded", pc.less(widths, pc.min(widths.filter(_search(cells, zero)))))
        if pc.any(_search(cells, f"[{numbers.CURRENCIES}%]")).as_py():
            for unit in numbers.CURRENCIES + "%":
                self._note(unit, pc.match_substring(cells, unit))
        if pc.max(pc.binary_length(cells)).as_py() >= 16:
            whole = pc.if_else(_search(cells, fraction), None, cells)
            padded = pc.utf8_lpad(pc.utf8_ltrim(numbers.plain(whole, mark), "-0"), 21, "0")
            for bits, most in ((53, 2**53), (63, 2**63 - 1), (64, 2**64 - 1)):
                is_over = pc.greater(padded, f"{most:021}")
                if bits == 63:
                    is_over = pc.and_(is_over, pc.not_equal(whole, str(-(2**63))))
                self._note(f"over {bits}", is_over)


def null_if_in(cells: pa.Array, missing: Iterable[object]) -> pa.Array:
    found = pc.is_in(cells, pa.array(list(missing), cells.type))
    return pc.if_else(found, None, cells) if found.true_count else cells


def present(cells: pa.Array, options: ValueOptions) -> pa.Array:
    """Trim the cells, and turn the missing ones into nulls."""
    return null_if_in(pc.utf8_trim_whitespace(cells), (*MISSING, *options.na_values))
