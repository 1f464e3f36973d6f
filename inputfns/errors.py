"""The exceptions, and the wording that their messages share.

Bad data or a bad argument raises an `InputError`, which names the problem and a remedy. Several
subclasses also derive from the built-in exception that a caller would expect, so that
`except FileNotFoundError`, for example, catches a `MissingFileError`. This module imports nothing
else of the package, so every layer can use it.
"""

from __future__ import annotations

import contextlib
import difflib
import os
import sys
from collections.abc import Iterable, Iterator

SKIP_REMEDY = "An input_fn leaves it out if you pass skip_errors=1."


class InputError(ValueError):
    """Bad data or a bad argument. Its message is the problem, and the remedy on the next line.

    Attributes:
        problem: What is wrong, and where.
        remedy: What to do about it. It is empty where the problem says so itself.
        path: The file or folder at fault, without a URI's login. It is None if there is none.
    """

    def __init__(
        self,
        problem: object = "",
        remedy: object = "",
        *more: object,
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        self.problem, self.remedy = str(problem), str(remedy).strip()
        self.path = None if path is None else os.fspath(path)
        super().__init__("\n".join(filter(None, [self.problem, self.remedy])), *more)


class InputWarning(UserWarning):
    """The category of all this library's warnings. Each points at the line of your call."""


class ArgumentTypeError(InputError, TypeError):
    """An argument of the wrong kind."""


class MissingFileError(InputError, FileNotFoundError):
    """A path that names no file."""


class StorageError(InputError, OSError):
    """A file that cannot be written."""


class UnreadableError(InputError):
    """Stored bytes that are damaged, cut short or of another format. `skip_errors` skips them."""


class MissingKeyError(InputError, KeyError):
    """A key that an example lacks."""

    __str__ = InputError.__str__  # KeyError would put the message in quotes


class _Note(Exception):
    """Carries a note as an exception's cause, since Python 3.10 shows causes but has no notes."""


@contextlib.contextmanager
def about(path: str | None) -> Iterator[None]:
    """Set this `path` on an InputError that is raised within the block, unless it has one."""
    try:
        yield
    except InputError as error:
        error.path = error.path or path
        raise


def add_note(error: BaseException, note: str) -> None:
    """Add a line to an exception's traceback, and leave its type and message as they are."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        cause = _Note(note)
        cause.__cause__, error.__cause__ = error.__cause__ or error.__context__, cause


def suggest(name: object, known: Iterable[object]) -> str:
    """Return a sentence that offers the nearest of the `known` names, or else lists them."""
    names = [str(each) for each in known]
    folded = {each.casefold(): each for each in names}
    nearest = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    if nearest:
        return f"Did you mean {folded[nearest[0]]!r}?"
    return f"Choose from {listed(names)}."


def listed(names: Iterable[object], most: int = 20) -> str:
    """Return the names as quoted text, cut short after `most` of them."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


class ForkedError(InputError):
    """Work that needs a new process, since a forked one lacks its parent's threads."""
