"""Profiles a column's cells: which notations they match, and which traits bear on the type.

A type cannot be chosen until every file has been seen, and the cells are not read twice. So each
block adds to a small `ColumnProfile`, from which `type_inference` later decides. A *notation* is
one way to write a kind of value, such as numbers with a decimal comma. A *trait* is something that
a cell has shown. The profile keeps the first such cell, so that a message can quote it:

- "negative": a number below 0. Outside the fast path, any minus sign counts, even an exponent's.
- "mark": a number with a point or a comma. The fast path does not note it.
- "fraction." and "fraction,": a number that may not be whole, with that decimal mark.
- "zero": digits with a leading zero. "unpadded": a number that is shorter than those.
- "hex": an id that is spelled like a number, as 40112e31 is. "point": a number that no such id
  resembles.
- "code": a word such as an invoice number.
- "over 53", "over 63" and "over 64": a whole number too big for float64, int64 and uint64.
- "%" and each currency sign: a number with that sign.
- "order": a date that differs by whether the day or the month comes first.
- "short date": a date such as 24-01-31, which could have the year first.
- "bare NA" and "quoted spaces": what `quotes` finds. The CSV format adds these two.
"""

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
MANY_WORDS = 20  # With more distinct words than this, they are no longer just a few odd cells.

Lines = range | np.ndarray
"""The line, from 1, on which each row starts."""

_CODE = "^(?:[0-9]{5,}[A-Za-z]|[A-Za-z]{1,3}[0-9]{4,})$"  # an ISBN, an invoice number
_IP_ADDRESS = r"^{0}(?:\.{0}){{3}}$".format("(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])")
_PROBE_CELLS = 1024  # how many cells of a block may rule out the decimal comma on the fast path
_search = pc.match_substring_regex


@storable
class Cell(NamedTuple):
    """A cell for a message to quote: at most 80 characters of it, its line from 1, and its file."""

    value: str
    line: int
    file: str


class ValueOptions(NamedTuple):
    """What the caller said about how values are written."""

    dtypes_name: str
    """The name of the caller's argument for types, for remedies."""
    dayfirst: bool | None
    decimal: str | None = None
    thousands: str | None = None
    na_values: tuple[str, ...] = ()
    only_dates: bool = False
    """Whether dates are the only values to look for. In JSON, a quoted number is text."""

    @property
    def notations(self) -> list[str]:
        """The notations that these options still allow."""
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
        self.has_text = False  # whether any cell is not empty, even if it says only NA
        self.matches = Counter[str]()  # how many cells each notation accepts
        self.mismatches: dict[str, Cell] = {}  # the first cell that each notation refuses
        self.traits: dict[str, Cell] = {}  # the first cell with each trait
        self.words: set[str] = set()  # some of the cells that no notation accepts
        # The distinct first numbers and last numbers of dates such as 24-01-31. It is None once
        # the slow path has seen a cell of another form, or the fast path an ISO date.
        self.date_ends: list[set[str]] | None = [set(), set()]

    def most_matches(self, kind: Sequence[str]) -> int:
        """Return how many cells the most successful notation of this kind accepts."""
        return max(self.matches[each] for each in kind)

    def viable(self, kind: Sequence[str]) -> list[str]:
        """Return the notations of this kind that all the cells match."""
        return [each for each in kind if self.matches[each] and each not in self.mismatches]

    def proven(self) -> set[str]:
        """Return the notations that are the only viable ones of their kind.

        A column with 31/01/2024 proves that the day comes first. One with only 01/02/2024 proves
        nothing.
        """
        return {each[0] for each in map(self.viable, (NUMBERS, DATES)) if len(each) == 1}

    def outlier(self, kind: Sequence[str]) -> Cell:
        """Return the first cell that the most successful notation refuses."""
        tried = [each for each in kind if each in self.mismatches]
        return self.mismatches[max(tried, key=lambda n: (self.matches[n], self.mismatches[n].line))]


@dataclasses.dataclass
class FileProfile:
    """What one file has shown: the profile of each column, and the lines that were left out."""

    name: str
    columns: dict[str, ColumnProfile] = dataclasses.field(default_factory=dict)
    skipped: list[Skipped] = dataclasses.field(default_factory=list)  # by `skip_errors`
    wordy_lines: list[int] = dataclasses.field(default_factory=list)
    """The lines, from 0, of any first rows that hold no value, and so may be further headers."""
    usual_mark: str | None = POINT
    """The decimal mark to assume for 1.234, where nothing in the data decides it."""

    @functools.cached_property
    def proven(self) -> set[str]:
        """The notations that any column proves. It is cached, so read it only after parsing."""
        return set().union(*(column.proven() for column in self.columns.values()))


class TypeInferrer:
    """Adds the columns of one block of rows to their file's profile."""

    def __init__(self, file: FileProfile, options: ValueOptions, lines: Lines) -> None:
        self._file, self._options, self._lines = file, options, lines

    def examine(self, name: str, cells: pa.Array) -> pa.Array | None:
        """Add a column's cells to its profile. Return their values if a plain cast gives them.

        The cast is tried on the cells as they are, unless there are `na_values`, and then once they
        are trimmed and missing values such as NA are null. Only if it fails are the cells matched
        against each notation's pattern. The other methods work on the column that this one has set
        in `_profile` and `_cells`.
        """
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
        """Record under `key` the first cell for which `where` is true, unless one is recorded.

        It goes among the traits, unless `into` is given.
        """
        into = self._profile.traits if into is None else into
        if key not in into and (index := pc.index(where, True).as_py()) >= 0:
            value = self._cells[index].as_py()[:80]
            into[key] = Cell(value, int(self._lines[index]), self._file.name)

    def _all_match(self, notations: tuple[str, ...]) -> None:
        """Record that these notations accept all the cells, and the others refuse the first."""
        for notation in self._options.notations:
            if notation in notations:
                self._profile.matches[notation] += len(self._cells) - self._cells.null_count
            elif notation not in self._profile.mismatches:
                self._note(notation, self._cells.is_valid(), self._profile.mismatches)

    def _cast(self) -> pa.Array | None:
        """Profile and return the values if all are plain numbers or ISO dates. Else return None.

        This is the fast path, which spares most columns the patterns.
        """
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
            # With a decimal comma, 1.234 is a whole number. So the cast stands only once some cell,
            # such as 1.5, has ruled that notation out.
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
        """Profile the cells by matching each notation's pattern. This is the slow path.

        Those patterns see only the distinct cells, and `indices` spreads their answers over the
        rows. All the notations refuse a column that is plainly text, or of IP addresses.
        """
        cells, profile, options = self._cells, self._profile, self._options
        most = max(profile.matches.values(), default=0)
        if len(profile.words) > MANY_WORDS and 4 * most < profile.count:
            # It has many words, and no notation fits a quarter of its cells, so spare the patterns.
            return self._all_match(())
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
        # Which distinct cells any notation accepts, and their dates in each order of day and month.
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
        """Note the traits "point" and "hex", which tell real exponents from ids.

        An id such as 40112e31 is spelled like a number. But no cell in a column of those has a
        decimal mark, a signed exponent, nan or inf.
        """
        for trait, pattern in (("point", "[.,nN]|[eE][-+]"), ("hex", "^[0-9]{3,}[eE][0-9]+$")):
            if "point" not in self._profile.traits:
                self._note(trait, _search(cells, pattern))

    def _note_numbers(self, cells: pa.Array, mark: str) -> None:
        """Note the traits of cells that are numbers with this decimal mark. The others are null."""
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
        # 2**53 has 16 digits. The numbers may fit no type, so they are compared as text, without
        # their signs and padded with zeros to one width.
        if pc.max(pc.binary_length(cells)).as_py() >= 16:
            whole = pc.if_else(_search(cells, fraction), None, cells)
            padded = pc.utf8_lpad(pc.utf8_ltrim(numbers.plain(whole, mark), "-0"), 21, "0")
            for bits, most in ((53, 2**53), (63, 2**63 - 1), (64, 2**64 - 1)):
                is_over = pc.greater(padded, f"{most:021}")
                if bits == 63:  # int64 reaches one further below zero than above it.
                    is_over = pc.and_(is_over, pc.not_equal(whole, str(-(2**63))))
                self._note(f"over {bits}", is_over)


def null_if_in(cells: pa.Array, missing: Iterable[object]) -> pa.Array:
    found = pc.is_in(cells, pa.array(list(missing), cells.type))
    return pc.if_else(found, None, cells) if found.true_count else cells


def present(cells: pa.Array, options: ValueOptions) -> pa.Array:
    """Trim the cells, and turn the missing ones into nulls."""
    return null_if_in(pc.utf8_trim_whitespace(cells), (*MISSING, *options.na_values))
