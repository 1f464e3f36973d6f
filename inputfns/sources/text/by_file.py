"""Options of a text format that may differ from file to file.

`skiprows`, `skipfooter` and `encoding` each take one value or a dict, such as
`skiprows={"b.csv": 2}`. A key is a file's whole name, or its last parts. A file that the dict does
not name gets the option's default.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from inputfns.errors import InputError, listed, suggest

T = TypeVar("T")

# Such an option with its value, as a remedy advises it.
_ADVISED = re.compile(r"(skiprows|skipfooter|encoding)=(\[[\d, ]+\]|\d+|'[\w-]+')")


class ByFile(Generic[T]):
    """One value for all files, or a dict of values by the ends of their paths.

    `option` is the option's name, for errors, and `check` validates and converts each given value.
    `_own` has the values of the files that are named, and `_others` the value of the rest.
    """

    def __init__(self, option: str, given: object, default: T, check: Callable[[Any], T]) -> None:
        self._option, self._others, self._own = option, default, dict[str, T]()
        if isinstance(given, Mapping):
            self._own = {str(key): check(value) for key, value in given.items()}
        else:
            self._others = check(given)

    def match(self, names: Sequence[str]) -> None:
        """Replace each key by the whole name of the one file that it fits, or raise.

        It must be called before `of`, which looks up whole names only.
        """
        for key in [key for key in self._own if key not in names]:
            found = [name for name in names if name.endswith(f"/{key}")]
            if not found:
                problem = f"{self._option} names the file {key!r}, which is not read."
                raise InputError(problem, suggest(key, names))
            if len(found) > 1:
                problem = f"{self._option} names {key!r}, which fits several files."
                raise InputError(problem, f"Name one of {listed(found, 5)}.")
            self._own[found[0]] = self._own.pop(key)

    def of(self, name: str) -> T:
        return self._own.get(name, self._others)

    def __repr__(self) -> str:
        """Show all the values, since this text is part of the keys in `cache_dir`."""
        return repr((self._others, self._own))


def for_one_of_several(error: InputError) -> InputError:
    """Return the error with a remedy that leaves the other files as they are.

    For an error about b.csv, the advice `skiprows=2` becomes `skiprows={'b.csv': 2}`.
    """
    remedy = _ADVISED.sub(lambda each: f"{each[1]}={{{error.path!r}: {each[2]}}}", error.remedy)
    if error.path is None or remedy == error.remedy:
        return error
    remedy += (
        " Add that to any entries that you have already. Without a dict it holds for all files."
    )
    return type(error)(error.problem, remedy, path=error.path)
