"""Checks of single arguments.

Each takes the argument's name, for the message, and returns the value as a plain Python one. A
value of the wrong kind mostly raises `ArgumentTypeError`, and one out of range `InputError`.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from inputfns.errors import ArgumentTypeError, InputError, suggest


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Return the argument as an int. A float such as 1e9 will do if it is whole."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or value % 1 != 0:
        raise ArgumentTypeError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise InputError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} cannot be {value!r}.", suggest(value, choices))
    return value


def not_negative(name: str, value: Any) -> float:
    """Return the argument as a finite float of at least 0."""
    if not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be finite and not negative, not {value}.")
    return float(value)


def step_count(name: str, value: Any) -> int | None:
    """Return a limit on steps, or None. A fraction, as from rows / batch_size, is rounded up."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) % 1 > 0:
        value = math.ceil(value)
    return None if value is None else whole_number(name, value)


def positive_numbers(name: str, values: object) -> list[float]:
    """Return the argument as a list of one or more finite floats above 0."""
    found = list(values) if isinstance(values, Iterable) and not isinstance(values, Mapping) else []
    if not found or not all(isinstance(each, numbers.Real) for each in found):
        raise ArgumentTypeError(f"{name} must be a list of numbers, not {values!r}.")
    if not all(0 < each < math.inf for each in found):
        raise InputError(
            f"{name} must be finite and above 0, not {found}.", "Leave out what should get no rows."
        )
    return [float(each) for each in found]


def fractions_of(name: str, values: object) -> list[float]:
    """Return the argument as a list of floats above 0 that sum to 1."""
    found = positive_numbers(name, values)
    if not math.isclose(sum(found), 1, abs_tol=1e-6):
        raise InputError(
            f"{name} must sum to 1, but {found} sum to {sum(found):g}.",
            "Give each part's share of the whole, such as [0.9, 0.1].",
        )
    return found
