"""Reads numbers as people write them.

That includes thousands separators, either decimal mark, a currency sign, and negatives such as (5)
and 5-. `pattern` recognises those spellings, and `plain` rewrites them for Arrow's cast.
`cast_simple` is the fast path, for the usual column that needs neither.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

CURRENCIES = "$€£¥₹"
_SPACES = " \u00a0\u202f\u2009"
_MINUS = "\u2212"
_NEVER_DECIMAL = _SPACES + "'\u2019"  # marks that can only separate thousands
_PROBE_CELLS = 32


def pattern(decimal: str, thousands: str | None = None) -> str:
    """Return a pattern, for `re` and Arrow alike, of the numbers with this decimal mark.

    If `thousands` is None, the thousands may be separated by spaces, apostrophes, or whichever of
    the point and the comma is not the decimal mark. If it is "", they may not be separated.
    """
    marks = _NEVER_DECIMAL + ",.".replace(decimal, "") if thousands is None else thousands
    point, whole = re.escape(decimal), "[0-9]+"
    if marks:
        whole += f"|[1-9][0-9]{{0,2}}(?:[{marks}][0-9]{{3}})+"
    if "," in marks:
        whole += "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}"  # lakhs and crores
    digits = f"(?:(?:{whole})(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?"
    sign, money = f"[-+{_MINUS}]?", f"[{CURRENCIES}]"
    amount = f"(?:{money}[{_SPACES}]*{sign}{digits}|{digits}(?:[{_SPACES}]?[{CURRENCIES}%])?)"
    accounting = rf"{money}[{_SPACES}]*(?:\({digits}\)|-)|-[{_SPACES}]*{money}"  # A dash is zero.
    return rf"^(?:{sign}(?:{amount}|(?i:inf|infinity|nan))|\({amount}\)|{digits}-|{accounting})$"


def plain(cells: pa.Array, decimal: str) -> pa.Array:
    """Rewrite cells that match `pattern` in the form that Arrow casts.

    With a decimal point, `$1,234.50` becomes `1234.50`, both `(5)` and `5-` become `-5`, and the
    accountant's `$-` becomes `0`. With a decimal comma, `1.234,5` becomes `1234.5`.
    """
    cells = pc.replace_substring_regex(cells, f"[({_MINUS}]", "-")
    if pc.ends_with(cells, "-").true_count:
        cells = pc.replace_substring_regex(cells, "^(.*)-$", r"-\1")
    cells = pc.replace_substring_regex(cells, f"^--|[^-0-9a-zA-Z{decimal}]", "")
    cells = pc.if_else(pc.equal(cells, "-"), "0", cells)
    return cells if decimal == "." else pc.replace_substring(cells, decimal, ".")


def named(texts: Iterable[str]) -> list[int | float]:
    """Return the numbers among these texts, if they are written as Python prints them.

    "-999" and "1.5" count, but "007" does not. A whole number such as "2.0" is returned as an int.
    It lets `na_values` match a number however the file spells it.
    """
    found: list[int | float] = []
    for text in texts:
        with contextlib.suppress(ValueError):
            number = int(text) if re.fullmatch("-?[0-9]{1,20}", text) else float(text)
            if str(number) == text:
                found.append(int(number) if number % 1 == 0 else number)
    return found


def representable(found: list[int | float], kind: pa.DataType) -> list[int | float]:
    """Return those of the numbers that a column of this type can hold."""
    if pa.types.is_integer(kind):
        span = np.iinfo(str(kind))
        return [n for n in found if isinstance(n, int) and span.min <= n <= span.max]
    return [float(number) for number in found] if pa.types.is_floating(kind) else []


def try_cast(cells: pa.Array, *kinds: pa.DataType) -> pa.Array | None:
    """Return the cells cast to the first of the types that fits them all, or None.

    Arrow is slow to fail on a long array, so a few cells are tried first.
    """
    for kind in kinds:
        with contextlib.suppress(pa.ArrowInvalid):
            cells[:_PROBE_CELLS].cast(kind)
            return cells.cast(kind)
    return None


def cast_simple(cells: pa.Array) -> pa.Array | None:
    """Return int64 or float64 values if all cells are simple and small numbers, else None.

    Simple means that Arrow casts them, and none has a leading zero. Small means below 2**53, up to
    which float64 holds every whole number, so the column can still become float64 without loss.
    """
    values = try_cast(cells, pa.int64(), pa.float64())
    if values is None or _has_leading_zero(cells):
        return None
    low, high = (each.as_py() for each in pc.min_max(values).values())
    return values if low is not None and -(2**53) < low <= high < 2**53 else None


def _has_leading_zero(cells: pa.Array) -> bool:
    """Tell whether any cell begins with a 0 that is followed by anything but a point.

    Arrow would take cells such as 007 and 0x1F for numbers. The string array's buffers are read
    directly: `bounds` has the offset at which each cell begins, and then the end of the last.
    """
    _, offsets, data = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset)
    if bounds[0] == bounds[-1]:
        return False
    text = np.frombuffer(data, np.uint8)
    zeros = np.flatnonzero(text.take(bounds[:-1], mode="clip") == ord("0"))
    starts = bounds[zeros][bounds[zeros + 1] - bounds[zeros] > 1]
    return bool((text[starts + 1] != ord(".")).any())
