"""Gives warnings that point at the user's line, however deep in the library they arise.

No fixed `stacklevel` would do, since Keras, TensorFlow or Dask may stand between the user and us.
So the stack is searched for the nearest frame that belongs to none of them. A background thread has
no such frame, and uses the line that `note_call` last remembered.
"""

from __future__ import annotations

import sys
import traceback
import warnings
from typing import Any, NamedTuple

from inputfns.errors import InputWarning

_NOT_THE_USERS = {
    *sys.stdlib_module_names,
    *("inputfns", "dask", "distributed", "keras", "tenacity", "tf_keras"),
    *("tensorflow", "tensorflow_estimator"),
}


class _Line(NamedTuple):
    """A line of the user's. `already_given` is its module's registry, which stops repeats."""

    file: str
    number: int
    module: str
    already_given: dict[Any, Any]


_latest_call = _Line("inputfns", 0, "inputfns", {})


def warn(message: str) -> None:
    """Give an InputWarning. On a background thread, it points at the user's latest call."""
    file, number, module, already_given = _users_line() or _latest_call
    warnings.warn_explicit(message, InputWarning, file, number, module, already_given)


def note_call() -> None:
    """Remember the user's line, before work goes to threads that have none on their stack."""
    global _latest_call
    _latest_call = _users_line() or _latest_call


def _users_line() -> _Line | None:
    """Return the innermost line on this thread's stack that is the user's, or None."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "<string>")
        if module.partition(".")[0] not in _NOT_THE_USERS:
            already_given = frame.f_globals.setdefault("__warningregistry__", {})
            return _Line(frame.f_code.co_filename, number, module, already_given)
    return None
