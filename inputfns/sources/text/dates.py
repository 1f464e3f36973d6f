"""Reads dates, with or without a time of day, in their common spellings.

Each spelling is a pattern with named groups. Arrow extracts the groups, and NumPy works out the
times, so no cell goes through Python. The result is microseconds in UTC, and a time without a zone
is taken as it stands. Only all-numeric dates with the year last depend on `dayfirst`.
"""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.sources.text.numbers import try_cast

TIMESTAMP = pa.timestamp("us")

_MONTHS = "january february march april may june july august september october november december"
_NUMBER_OF = {
    spelling: number
    for number, month in enumerate(_MONTHS.split(), 1)
    for spelling in (month, month[:3], str(number), f"{number:02}")
} | {"sept": 9}
_NAMED = "(?P<month>{})\\.?".format("|".join(each for each in _NUMBER_OF if each.isalpha()))
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"(?P<year>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_TIME = (
    r"(?:(?:T|,? +| at )(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)"
    "(?:[.,](?P<fraction>\\d+))?)?(?:[ \u202f]?(?P<half>[ap])\\.?m\\.?)?"
    r" ?(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?"
)
_UNAMBIGUOUS = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    rf"{_DAY}\.?[- /]{_NAMED},?[- /]{_YEAR}",
    rf"{_NAMED}[- /]+{_DAY},?[- /]{_YEAR}",
    rf"(?P<year>\d{{4}})[- /]{_NAMED}[- /]{_DAY}",
)
# `_forms` puts the day and the month into {0} and {1}, in either order.
_AMBIGUOUS = (  # 1.2.10 is a version, not a date
    r"(?P<{0}>\d\d?)[-/](?P<{1}>\d\d?)[-/](?P<year>\d{{4}}|\d\d)",
    r"(?P<{0}>\d\d?)\. ?(?P<{1}>\d\d?)\. ?(?P<year>\d{{4}})",
    r"(?P<{0}>\d\d)\.(?P<{1}>\d\d)\.(?P<year>\d\d)",
)


def _forms(dayfirst: bool) -> list[str]:
    order = ("day", "month") if dayfirst else ("month", "day")
    return [*_UNAMBIGUOUS, *(form.format(*order) for form in _AMBIGUOUS)]


PATTERN = re.sub(r"\?P<\w+>", "?:", f"(?i:^{_WEEKDAY}(?:{'|'.join(_forms(True))}){_TIME}$)")
"""A pattern, for `re` and Arrow alike, of what is spelled like a date."""


def end_numbers(cells: pa.Array) -> list[set[str]] | None:
    """Return the distinct first and last numbers, if all cells could be dates of the form yy-mm-dd.

    For 24-01-30 and 24-01-31 they are `{"24"}` and `{"30", "31"}`. If any cell has another form, it
    returns None.
    """
    form = r"^(?P<first>\d\d)[-/.](?:0[1-9]|1[0-2])[-/.](?P<last>0[1-9]|[12]\d|3[01])(?:\D|$)"
    parts = pc.extract_regex(cells, form)
    return None if parts.null_count else [set(end.unique().to_pylist()) for end in parts.flatten()]


def cast_iso(cells: pa.Array) -> pa.Array | None:
    """Return timestamps if all cells are ISO 8601, either all with a zone or all without."""
    values = try_cast(cells, TIMESTAMP, pa.timestamp("us", "UTC"))
    return None if values is None else values.cast(TIMESTAMP)


def parse(cells: pa.Array, dayfirst: bool) -> pa.Array:
    """Return timestamps in UTC, with null for each cell that is no date.

    With `dayfirst`, 03/04/2024 is the 3rd of April, and 31/02/2024 is null. Each distinct cell is
    parsed once, by the first form that gives a valid date.
    """
    encoded = cells.dictionary_encode()
    distinct = encoded.dictionary
    micros, valid = np.zeros(len(distinct), np.int64), np.zeros(len(distinct), bool)
    for form in _forms(dayfirst):
        left = np.flatnonzero(~valid)
        parts = pc.extract_regex(distinct.take(left), f"(?i)^{_WEEKDAY}{form}{_TIME}$")
        found = left[parts.is_valid().to_numpy(zero_copy_only=False)]
        if len(found):
            micros[found], valid[found] = _assemble(parts.drop_null())
    return pa.array(micros, TIMESTAMP, mask=~valid).take(encoded.indices)


def _assemble(parts: pa.StructArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the microseconds since 1970 for the groups of matched dates, and which are valid.

    A group that did not take part in the match is "", and counts as 0. `hour` and `minute` are the
    time of day, and `hours` and `minutes` the zone's offset. `half` is the "a" or "p" of am and pm.
    """

    def number(text: pa.Array) -> np.ndarray:
        return pc.utf8_lpad(text, 1, "0").cast(pa.int64()).to_numpy()

    def equals(field: str, text: str) -> np.ndarray:
        return pc.equal(pc.ascii_lower(parts.field(field)), text).to_numpy(zero_copy_only=False)

    fields = ("year", "day", "hour", "minute", "second", "hours", "minutes")
    year, day, hour, minute, second, hours, minutes = (number(parts.field(f)) for f in fields)
    index = pc.index_in(pc.ascii_lower(parts.field("month")), pa.array(list(_NUMBER_OF)))
    # An unknown month gets the index -1, and so the number 0.
    month = np.array([*_NUMBER_OF.values(), 0])[index.fill_null(-1).to_numpy()]
    is_short = pc.binary_length(parts.field("year")).to_numpy() == 2
    year = year + is_short * np.where(year < 69, 2000, 1900)  # as POSIX has it
    first = ((year - 1970) * 12 + month - 1).astype("M8[M]")
    date = first.astype("M8[D]") + (day - 1).astype("m8[D]")
    is_24 = equals("half", "")
    # A day that its month does not have, such as the 31st of April, has spilled into another month.
    valid = (month > 0) & (date.astype("M8[M]") == first)
    valid &= (hour < np.where(is_24, 24, 13)) & (minute < 60) & (second <= 60)
    hour = np.where(is_24, hour, hour % 12 + 12 * equals("half", "p"))
    zone = np.where(equals("sign", "-"), -1, 1) * (hours * 60 + minutes)
    seconds = ((date.astype(np.int64) * 24 + hour) * 60 + minute - zone) * 60 + second
    fraction = pc.utf8_slice_codeunits(pc.utf8_rpad(parts.field("fraction"), 6, "0"), 0, 6)
    return seconds * 10**6 + number(fraction), valid
