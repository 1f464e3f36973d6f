"""Infers each column's type from the profiles of all files, and converts cells to that type.

A column has one *kind* in all files: numbers, booleans, dates or text. Its notation is chosen for
each file, so one file may write 1.5 and another 1,5. `cells` explains the notations and lists the
traits that are consulted here.

A column that could be read in two ways gets an error, which is raised only if the column is
selected. The exception is 1.234, whose point is usually taken for a decimal mark. A column that
stays text, though it looks like values, gets a warning. Nothing changes after inference, so any
thread may convert.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError
from inputfns.sources import schemas
from inputfns.sources.text import cells, dates, numbers
from inputfns.sources.text.cells import BOOLEANS, DATES, NUMBERS, Cell, FileProfile, ValueOptions

TRIMMED = pa.large_string()
"""The type of a text column whose cells without quotes have been trimmed already."""

_KINDS: dict[tuple[str, ...], str] = {NUMBERS: "numbers", BOOLEANS: "booleans", DATES: "dates"}
_PLACEHOLDER = re.compile(r"\W+|#[A-Z/0]+[!?]")  # such as ? and -, and spreadsheets' errors
_OTHER_DIGITS = re.compile(r"(?=.*[^\W0-9])\W?\d+(?:\W\d+)*")  # full-width or Arabic ones, say


class InferredColumns:
    """What all the files together show about their columns. A format may add to it.

    Attributes:
        types: The type of every column. One that has a problem is listed as text.
        inferred: How to convert each column whose type could be inferred.
    """

    def __init__(
        self,
        names: Iterable[str],
        files: Sequence[FileProfile],
        options: ValueOptions,
        asked: Mapping[str, np.dtype],
    ) -> None:
        self.types = dict.fromkeys(names, pa.string())
        self.inferred: dict[str, InferredType] = {}
        self.problems: dict[str, InputError] = {}  # of the columns that cannot be read
        self.header_warning: str | None = None
        for name in self.types:
            try:
                self.inferred[name] = InferredType(name, files, options, asked.get(name))
                self.types[name] = self.inferred[name].type
            except InputError as error:
                self.problems[name] = error.with_traceback(None)
        self.warnings = {name: [t.warning] for name, t in self.inferred.items() if t.warning}

    def warn(self, *messages: str) -> None:
        """Add warnings that are given whichever column is read."""
        self.warnings = {name: [*self.warnings.get(name, ()), *messages] for name in self.types}

    def schema(self, name: str, partitions: pa.Schema) -> pa.Schema:
        """Return the schema, with the partition columns added. `name` names the data in errors."""
        if not self.types:
            raise InputError(f"{name} holds no data.", "Write it again, or check the path.")
        schemas.check_width(len(self.types), name)
        return schemas.with_partitions(pa.schema(self.types.items()), partitions)

    def convert(self, name: str, array: pa.Array, file: str) -> pa.Array:
        return self.inferred[name].convert(array, file) if name in self.inferred else array


class InferredType:
    """The type of one column, and its notation in each file. Raises InputError if it has none.

    Attributes:
        kind: `NUMBERS`, `BOOLEANS` or `DATES`, or `()` for text.
        type: The Arrow type that `convert` gives.
        _asked: The type that the caller has declared for the column, if any.
        _profiles: The column's profile in each file that has it, by the file's name.
        _traits: The traits of all those profiles together.
        _notations: The notation in each file that has a value in the column. Text has none.
    """

    def __init__(
        self, name: str, files: Sequence[FileProfile], options: ValueOptions, asked: np.dtype | None
    ) -> None:
        self._column, self._options, self._asked = name, options, asked
        self._profiles = {file.name: file.columns[name] for file in files if name in file.columns}
        profiles = list(self._profiles.values())
        # The files go in reverse, so that each trait keeps its cell from the earliest file.
        self._traits = {k: cell for each in reversed(profiles) for k, cell in each.traits.items()}
        self._wordy_lines = {file.name: file.wordy_lines for file in files}
        self._as_text = f"or pass {options.declaring(name)} to read the column as text."
        self.warning = ""  # for a column that is text, though it may have been meant as values
        self.kind = kind = self._choose_kind(profiles)
        if kind == DATES and options.dayfirst is None:
            self._check_year_is_last(profiles)
        filled = [file for file in files if name in file.columns and file.columns[name].count]
        self._notations = {file.name: self._notation(file) for file in filled if kind}
        if kind == DATES and "order" in self._traits:
            self._require_one_order()
        if kind == NUMBERS:
            self.type = self._number_type()
        elif kind:
            self.type = dates.TIMESTAMP if kind == DATES else pa.bool_()
        else:
            is_text = bool(filled) if asked is None else asked.kind in "SU"
            self.type = pa.string() if is_text or options.only_dates else pa.null()
            if "bare NA" in self._traits and asked is None and not options.na_values:
                raise self._error(
                    self._traits["bare NA"],
                    "without the quotes of its other cells, as R writes a missing value",
                    f"Pass na_values=['NA'] if it is missing, or {options.declaring(name)} if it "
                    "is text.",
                )

    @property
    def is_lossless(self) -> bool:
        """Whether the column can serve as ids as it is: it is text, or plain whole numbers.

        Plain numbers have no point, comma or currency sign.
        """
        is_plain = self._traits.keys().isdisjoint(["mark", *numbers.CURRENCIES])
        return not self.kind or (pa.types.is_integer(self.type) and is_plain)

    @property
    def is_trimmed(self) -> bool:
        """Whether the column is text of which every value has lost its outer spaces."""
        is_kept = self._asked is not None or self._options.only_dates
        return self.type == pa.string() and not is_kept and "quoted spaces" not in self._traits

    def accepts(self, cast: pa.DataType) -> bool:
        """Return whether values that parsing stored in the type `cast` can stand for the cells.

        If not, the cells must be loaded as text and converted.
        """
        if cast == TRIMMED:
            return self.type == pa.string() and not self.kind and self._asked is None
        return cast == self.type or (cast == pa.int64() and self.type == pa.float64())

    def convert(self, array: pa.Array, file: str) -> pa.Array:
        """Return the values of some of a file's cells, which are text unless they were cast."""
        options = self._options
        if self.type == pa.null():
            return pa.nulls(len(array))
        if array.type == pa.string() and self.kind:
            array = self._parse(cells.present(array, options), self._notations.get(file))
        elif array.type in (pa.string(), TRIMMED):
            is_kept = array.type == TRIMMED or self._asked is not None or options.only_dates
            array = array.cast(pa.string()) if is_kept else trimmed(array)
            return cells.null_if_in(array, options.na_values) if options.na_values else array
        # A number in `na_values` also matches by value, however the file spells it.
        missing = numbers.representable(numbers.named(options.na_values), array.type)
        return cells.null_if_in(array, missing) if missing else array

    def _parse(self, texts: pa.Array, notation: str | None) -> pa.Array:
        """Convert texts in their file's notation. They are trimmed, and null where missing."""
        if notation is None:  # The file has no value in this column.
            return pa.nulls(len(texts), self.type)
        if self.kind == BOOLEANS:
            return pc.equal(pc.ascii_lower(texts), "true")
        if self.kind == DATES:
            return dates.parse(texts, notation == cells.DAY_FIRST)
        if self.type == pa.string():  # whole numbers for the pipeline to cast, some written as 1.0
            return pc.replace_substring_regex(numbers.plain(texts, notation), r"\.0*$", "")
        values = numbers.try_cast(texts, self.type) if notation == cells.POINT else None
        return numbers.plain(texts, notation).cast(self.type) if values is None else values

    def _choose_kind(self, profiles: Sequence[cells.ColumnProfile]) -> tuple[str, ...]:
        """Return the column's kind, a tuple of notations, or `()` for text. Set any warning.

        A type that is asked for settles whether the column is text. Otherwise the kind that matches
        the most cells wins, if it matches at least half, and the others are few: at most
        `MANY_WORDS` distinct words, or 5% of the cells. So 1, 2, 3 and "oops" are numbers, and
        `_notation` then raises an error that names "oops". Digits that look like ids stay text.
        """
        asked, is_csv = self._asked, not self._options.only_dates
        count = sum(each.count for each in profiles)
        if not count or (asked is not None and asked.kind in "SU"):
            return ()
        if asked is not None and asked.kind == "M":
            return DATES
        totals = {kind: sum(each.most_matches(kind) for each in profiles) for kind in _KINDS}
        kind, matches = max(totals.items(), key=lambda item: item[1])
        if not is_csv and kind != DATES:
            return ()
        if asked is not None:
            return kind
        words, is_most = set().union(*(each.words for each in profiles)), 2 * matches >= count
        if kind == NUMBERS and (identifier := self._identifier_warning()) is not None:
            self.warning = identifier if is_most else ""
            return ()
        if is_most and (len(words) <= cells.MANY_WORDS or matches >= 0.95 * count):
            return kind
        if is_most or (matches and all(map(_PLACEHOLDER.fullmatch, words))):
            reason = f"and only {matches:,} of its {count:,} values are {_KINDS[kind]}"
            remedy = "Mend the others" + ", list them in na_values if they mean missing" * is_csv
        elif kind == NUMBERS and words and all(map(_OTHER_DIGITS.fullmatch, words)):
            reason, remedy = "whose digits are not 0 to 9", "Convert them"
        else:
            return ()
        outliers = (each.outlier(kind) for each in profiles if each.count and not each.viable(kind))
        if outlier := next(outliers, None):
            self.warning = self._text_warning(outlier, reason, remedy)
        return ()

    def _identifier_warning(self) -> str | None:
        """Return the warning for digits that must stay text, or None if they may become numbers.

        They stay text if they would lose something as numbers, as 007, 12345X and a number of 30
        digits would. Digits that are padded with zeros to one width are surely text, so their
        warning is "".
        """
        traits = self._traits
        is_digits = "point" not in traits and ("zero" in traits or "hex" in traits)
        is_whole = "mark" not in traits and "fraction" + cells.POINT not in traits
        if not ("code" in traits or is_digits or (is_whole and self._is_too_big())):
            return None
        if is_digits and "zero" in traits and "unpadded" not in traits:
            return ""
        if "code" in traits:
            return self._text_warning(traits["code"], "which looks like a code", "Mend the value")
        if "zero" in traits:
            cell, reason, dtype, result = traits["zero"], "with a leading zero", "int64", "numbers"
        elif "hex" in traits:
            cell, reason, dtype, result = traits["hex"], "like an id", "float64", "numbers"
        else:
            cell = traits.get("over 64") or traits["over 63"]
            reason, dtype, result = "which int64 cannot hold", "float64", "rounded numbers"
        remedy = f"Pass {self._options.declaring(self._column, dtype)} for {result}"
        return self._text_warning(cell, reason, remedy)

    def _text_warning(self, cell: Cell, reason: str, remedy: str) -> str:
        return (
            f"{self._describe(cell)}, {reason}, so the whole column is read as text. {remedy}, "
            f"or pass {self._options.declaring(self._column)} if text is right."
        )

    def _is_too_big(self) -> bool:
        """Tell whether neither int64 nor uint64 holds all the column's whole numbers."""
        return "over 64" in self._traits or {"over 63", "negative"} <= self._traits.keys()

    def _check_year_is_last(self, profiles: Sequence[cells.ColumnProfile]) -> None:
        """Raise if dates such as 24-01-31 seem to have the year first, where it is read as last.

        Data usually spans fewer years than days of the month. So it is suspect if the last number
        takes more distinct values than the first, as in 24-01-30 and 24-01-31.
        """
        ends = [each.date_ends for each in profiles if each.date_ends is not None]
        if len(ends) < len(profiles):
            return
        firsts, lasts = (set().union(*found) for found in zip(*ends, strict=True))
        if len(lasts) > len(firsts):
            raise self._error(
                self._traits["short date"],
                "which could have the year first",
                "If the year is last, pass dayfirst=True or dayfirst=False. If not, write it with "
                f"four digits, {self._as_text}",
            )

    def _notation(self, file: FileProfile) -> str:
        """Return the column's notation in one file, or raise if none or several could be meant.

        Two may fit and give different values, as for 1,234 or 01/02/2024. Then what the file's
        other columns prove decides or, if they prove nothing, this column in the other files.
        Failing that, 1.234 gets the file's `usual_mark` if it has one, and anything else is an
        error.
        """
        profile, kind = file.columns[self._column], self.kind
        if not (viable := profile.viable(kind)):
            raise self._mismatch(profile.outlier(kind))
        cell = profile.traits.get("order" if kind == DATES else "mark")
        if len(viable) == 1 or cell is None:
            return viable[0]
        elsewhere = set().union(*(other.proven() for other in self._profiles.values()))
        if len(proven := file.proven.intersection(kind) or elsewhere.intersection(kind)) == 1:
            return proven.pop()
        if kind == DATES:
            raise self._error(
                cell,
                "which could have the day or the month first",
                "Pass dayfirst=True or dayfirst=False.",
            )
        if file.usual_mark and cells.COMMA not in cell.value and cells.COMMA not in proven:
            return file.usual_mark
        raise self._error(
            cell,
            "whose mark could be a decimal mark or a thousands separator",
            "Pass decimal='.' or decimal=','.",
        )

    def _require_one_order(self) -> None:
        """Raise if files put the day in different places, and some date could be either."""
        proofs = {order: name for name, each in self._profiles.items() for order in each.proven()}
        if cells.DAY_FIRST in proofs and cells.MONTH_FIRST in proofs:
            raise self._error(
                self._traits["order"],
                f"but the column has the day first in {proofs[cells.DAY_FIRST]} and the month "
                f"first in {proofs[cells.MONTH_FIRST]}",
                "Read the files of each order as an input of their own, with dayfirst=True or "
                f"dayfirst=False, {self._as_text}",
            )

    def _number_type(self) -> pa.DataType:
        """Return the type for all the column's numbers, or raise if there is none.

        Whole numbers are int64, or uint64 if they need it, and others are float64. That would round
        a whole number above 2**53, so such a number beside fractions is an error unless a type is
        asked for. For an integer type the column then stays text, which the pipeline casts without
        rounding. Percentages and mixed currencies are always errors.
        """
        traits, asked = self._traits, self._asked
        if "%" in traits:
            reason = "a percentage, whose scale is unknown"
            raise self._error(traits["%"], reason, f"Remove the sign, {self._as_text}")
        if len(units := [unit for unit in numbers.CURRENCIES if unit in traits]) > 1:
            reason = f"but elsewhere in {units[0]}"
            raise self._error(traits[units[1]], reason, f"Use one currency, {self._as_text}")
        marks = self._notations.items()
        is_whole = all("fraction" + mark not in self._profiles[file].traits for file, mark in marks)
        if is_whole and not self._is_too_big():
            return pa.uint64() if "over 63" in traits else pa.int64()
        if "over 53" not in traits or (asked is not None and asked.kind not in "iu"):
            return pa.float64()
        if asked is not None:
            return pa.string()
        raise self._error(
            traits["over 53"],
            "which float64 would round, beside fractions",
            f"Pass {self._options.declaring(self._column, 'float64')} to round it, {self._as_text}",
        )

    def _mismatch(self, cell: Cell) -> InputError:
        """Return the error for a cell that does not fit its column's kind, with each remedy."""
        remedy = "Mend the value"
        if not self._options.only_dates:
            wordy = self._wordy_lines[cell.file]
            lines = wordy if cell.line - 1 in wordy else [cell.line - 1]
            remedy += (
                f"; pass na_values=[{cell.value!r}] if it means missing; leave out a row of units "
                f"or totals with skiprows={lines} or skipfooter=1"
            )
        if self.kind == DATES and self._options.dayfirst is not None:
            remedy += f"; check dayfirst={self._options.dayfirst}"
        reason = f"which does not fit a column of {_KINDS[self.kind]}"
        return self._error(cell, reason, f"{remedy}; {self._as_text}")

    def _error(self, cell: Cell, reason: str, remedy: str) -> InputError:
        return InputError(f"{self._describe(cell)}, {reason}.", remedy, path=cell.file)

    def _describe(self, cell: Cell) -> str:
        return f"column {self._column!r} is {cell.value!r} at line {cell.line:,} of {cell.file}"


def trimmed(texts: pa.Array) -> pa.Array:
    """Return the texts without their outer spaces.

    A cell of only spaces becomes null, like an empty one. A quoted empty text stays empty.
    """
    blank = pc.utf8_is_space(texts)
    return pc.utf8_trim_whitespace(pc.if_else(blank, None, texts) if blank.true_count else texts)
