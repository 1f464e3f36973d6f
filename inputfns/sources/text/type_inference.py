"""Settles each column's type from the evidence of all files, or says why it cannot be settled."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError
from inputfns.sources.text.cells import (
    BOOL,
    COMMA,
    DATES,
    DAY_FIRST,
    MANY_WORDS,
    NUMBERS,
    POINT,
    Cell,
    ColumnProfile,
    Conversion,
    Spelling,
)
from inputfns.sources.text.dates import TIMESTAMP
from inputfns.sources.text.numbers import CURRENCIES

_FAMILIES: dict[tuple[str, ...], str] = {NUMBERS: "numbers", (BOOL,): "booleans", DATES: "dates"}
_DIFFERENCE: dict[tuple[str, ...], str] = {NUMBERS: "mark", DATES: "order"}
_PLACEHOLDER = re.compile(r"\W+|#[A-Z/0]+[!?]")  # such as ? and -, and spreadsheets' errors
_OTHER_DIGITS = re.compile(r"(?=.*[^\W0-9])\W?\d+(?:\W\d+)*")  # full-width or Arabic ones, say


@dataclasses.dataclass
class Findings:
    """The evidence of one file."""

    name: str
    columns: dict[str, ColumnProfile] = dataclasses.field(default_factory=dict)
    usual_mark: str | None = POINT
    """The decimal mark to assume for 1.234, where nothing in the data settles it."""

    def __post_init__(self) -> None:
        self._shown: dict[tuple[str, ...], set[str]] = {}

    def shown(self, family: tuple[str, ...]) -> set[str]:
        """Return the readings that some column proves, by fitting no other."""
        if family not in self._shown:
            self._shown[family] = {r for e in self.columns.values() for r in _proven(e, family)}
        return self._shown[family]


def _viable(evidence: ColumnProfile, family: Sequence[str]) -> list[str]:
    return [each for each in family if evidence.fits[each] and each not in evidence.misfits]


def _proven(evidence: ColumnProfile, family: Sequence[str]) -> list[str]:
    viable = _viable(evidence, family)
    return viable if len(viable) == 1 else []


def _stray_of(evidence: ColumnProfile, family: Sequence[str]) -> Cell:
    """Return the first cell that the most successful reading refuses."""
    tried = [each for each in family if each in evidence.misfits]
    return evidence.misfits[max(tried, key=lambda r: (evidence.fits[r], evidence.misfits[r].line))]


class InferredType:
    """The type of one column, and its conversion in each file. Raises InputError if it has none."""

    def __init__(
        self, column: str, files: Sequence[Findings], spelling: Spelling, asked: np.dtype | None
    ) -> None:
        self._column, self._spelling = column, spelling
        self._held = [(file, file.columns[column]) for file in files if column in file.columns]
        self._signs = {
            trait: (file, cell)
            for file, evidence in reversed(self._held)
            for trait, cell in evidence.signs.items()
        }
        self.doubt: str | None = None
        """A warning for a column that is text, though it may have been meant as values."""
        self._readings: dict[str, str] = {}
        self._trim = asked is None and not spelling.only_dates
        self._family = family = self._choose_family(asked)
        if family == DATES and spelling.dayfirst is None:
            self._check_year_is_last()
        if family:
            self._readings = {
                file.name: self._reading(file, evidence, family)
                for file, evidence in self._held
                if evidence.count
            }
        if family == NUMBERS:
            self.type = self._number_type(asked)
        elif family:
            self.type = TIMESTAMP if family == DATES else pa.bool_()
        else:
            is_text = any(e.count for _, e in self._held) if asked is None else asked.kind in "SU"
            self.type = pa.string() if is_text or spelling.only_dates else pa.null()

    def conversion(self, file: str) -> Conversion:
        usual = self._family[0] if self._family else None
        return Conversion(self.type, self._readings.get(file, usual), self._trim)

    def accepts(self, simple: pa.DataType) -> bool:
        """Tell whether values that were cast while parsing can stand for the converted cells."""
        return simple == self.type or (simple == pa.int64() and self.type == pa.float64())

    def _choose_family(self, asked: np.dtype | None) -> tuple[str, ...] | None:
        """Return the readings that the column may have, or None for text. Notes any doubt."""
        count = sum(evidence.count for _, evidence in self._held)
        if not count or (asked is not None and asked.kind in "SU"):
            return None
        fits = {
            family: sum(max(evidence.fits[r] for r in family) for _, evidence in self._held)
            for family in _FAMILIES
        }
        if asked is not None and asked.kind == "M":
            return DATES
        family = max(fits, key=fits.__getitem__)
        words = set().union(*(evidence.words for _, evidence in self._held))
        if self._spelling.only_dates and family != DATES:
            return None
        if asked is not None:
            return family
        is_most, is_csv = 2 * fits[family] >= count, not self._spelling.only_dates
        if family == NUMBERS and self._is_identifier():
            self.doubt = self._identifier_doubt() if is_most else None
            return None
        if is_most and (len(words) <= MANY_WORDS or fits[family] >= 0.95 * count):
            return family
        if is_most or (fits[family] and all(map(_PLACEHOLDER.fullmatch, words))):
            self.doubt = self._stray_doubt(
                family,
                f"and only {fits[family]:,} of its {count:,} values are {_FAMILIES[family]}",
                "Mend the others" + ", list them in na_values if they mean missing" * is_csv,
            )
        elif is_csv and family == NUMBERS and words and all(map(_OTHER_DIGITS.fullmatch, words)):
            self.doubt = self._stray_doubt(family, "whose digits are not 0 to 9", "Convert them")
        return None

    def _check_year_is_last(self) -> None:
        """Raise for dates such as 24-01-31 that would come from more years than days."""
        outer = [evidence.outer for _, evidence in self._held if evidence.outer is not None]
        if len(outer) < len(self._held):
            return
        firsts, lasts = (set().union(*numbers) for numbers in zip(*outer, strict=True))
        if len(lasts) > len(firsts):
            file, cell = self._signs["short date"]
            raise self._error(
                file, cell, "which could have the year first. "
                "If the year is last, pass dayfirst=True or dayfirst=False. If not, write it with "
                f"four digits, {self._as_text}",
            )  # fmt: skip

    def _is_identifier(self) -> bool:
        """Tell digits that would lose something as a number: 007, 12345X, or 30 of them."""
        signs = self._signs
        is_digits = "point" not in signs and ("zero" in signs or "hex" in signs)
        return "code" in signs or is_digits or (self._is_whole() and self._is_too_big())

    def _is_whole(self) -> bool:
        return "mark" not in self._signs and "fraction" + POINT not in self._signs

    def _identifier_doubt(self) -> str | None:
        """Only digits that are padded with zeros to one width are beyond doubt."""
        signs = self._signs
        if "point" not in signs and "zero" in signs and "unpadded" not in signs:
            return None
        if "code" in signs:
            return self._doubt(*signs["code"], "which looks like a code", "Mend the value")
        if "zero" in signs:
            trait, reason, kind, numbers = "zero", "with a leading zero", "int64", "numbers"
        elif "hex" in signs:
            trait, reason, kind, numbers = "hex", "which looks like an id", "float64", "numbers"
        else:
            trait = "over 64" if "over 64" in signs else "over 63"
            reason, kind, numbers = "which int64 cannot hold", "float64", "rounded numbers"
        remedy = f"Pass dtypes={{{self._column!r}: {kind!r}}} for {numbers}"
        return self._doubt(*signs[trait], reason, remedy)

    def _stray_doubt(self, family: tuple[str, ...], reason: str, remedy: str) -> str | None:
        for file, evidence in self._held:
            if evidence.count and not _viable(evidence, family):
                return self._doubt(file, _stray_of(evidence, family), reason, remedy)
        return None

    def _doubt(self, file: Findings, cell: Cell, reason: str, remedy: str) -> str:
        return (
            f"{self._place(file, cell)}, {reason}, so the whole column is read as text. {remedy}, "
            f"or pass dtypes={{{self._column!r}: 'string'}} if text is right."
        )

    def _is_too_big(self) -> bool:
        return "over 64" in self._signs or {"over 63", "negative"} <= self._signs.keys()

    def _reading(self, file: Findings, evidence: ColumnProfile, family: tuple[str, ...]) -> str:
        viable = _viable(evidence, family)
        if not viable:
            raise self._stray(file, _stray_of(evidence, family), family)
        cell = evidence.signs.get(_DIFFERENCE.get(family, ""))
        if len(viable) == 1 or cell is None:
            return viable[0]
        elsewhere = {each for _, other in self._held for each in _proven(other, family)}
        if len(shown := file.shown(family) or elsewhere) == 1:
            return next(iter(shown))
        if family == DATES:
            raise self._error(
                file, cell, "which could have the day or the month first. "
                "Pass dayfirst=True or dayfirst=False",
            )  # fmt: skip
        if file.usual_mark and COMMA not in cell.value and COMMA not in shown:
            return file.usual_mark
        raise self._error(
            file, cell, "whose mark could be a decimal mark or a thousands separator. "
            "Pass decimal='.' or decimal=','",
        )  # fmt: skip

    def _number_type(self, asked: np.dtype | None) -> pa.DataType:
        signs = self._signs
        if "%" in signs:
            raise self._error(
                *signs["%"], f"a percentage, whose scale is open. Remove the sign, {self._as_text}"
            )
        if len(units := [unit for unit in CURRENCIES if unit in signs]) > 1:
            raise self._error(
                *signs[units[1]], f"but elsewhere in {units[0]}. Use one currency, {self._as_text}"
            )
        has_fractions = any(
            "fraction" + self._readings.get(file.name, "") in evidence.signs
            for file, evidence in self._held
        )
        if not has_fractions and not self._is_too_big():
            return pa.uint64() if "over 63" in signs else pa.int64()
        if "over 53" not in signs or (asked is not None and asked.kind not in "iu"):
            return pa.float64()
        if asked is not None:
            return pa.string()
        raise self._error(
            *signs["over 53"],
            "which float64 would round, and it also holds fractions. "
            f"Pass dtypes={{{self._column!r}: 'float64'}} to round it, {self._as_text}",
        )

    @property
    def _as_text(self) -> str:
        return f"or pass dtypes={{{self._column!r}: 'string'}} to read the column as text"

    def _stray(self, file: Findings, cell: Cell, family: tuple[str, ...]) -> InputError:
        remedy = "Mend the value"
        if not self._spelling.only_dates:
            remedy += (
                f"; pass na_values=[{cell.value!r}] if it means missing; leave out a row of units "
                f"or totals with skiprows=[{cell.line - 1}] or skipfooter=1"
            )
        if family == DATES and self._spelling.dayfirst is not None:
            remedy += f"; check dayfirst={DAY_FIRST in self._spelling.readings}"
        reason = f"which does not fit a column of {_FAMILIES[family]}"
        return self._error(file, cell, f"{reason}. {remedy}; {self._as_text}")

    def _error(self, file: Findings, cell: Cell, rest: str) -> InputError:
        return InputError(f"{self._place(file, cell)}, {rest}.")

    def _place(self, file: Findings, cell: Cell) -> str:
        return f"column {self._column!r} is {cell.value!r} at line {cell.line:,} of {file.name}"


def settle(
    columns: Sequence[str],
    files: Sequence[Findings],
    spelling: Spelling,
    asked: Mapping[str, np.dtype],
) -> tuple[dict[str, InferredType], dict[str, str]]:
    """Return the verdict on each column that has one, and the reason for each that has none."""
    verdicts, problems = {}, {}
    for column in columns:
        try:
            verdicts[column] = InferredType(column, files, spelling, asked.get(column))
        except InputError as error:
            problems[column] = str(error)
    return verdicts, problems
