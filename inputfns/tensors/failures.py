"""Carries an exception across TensorFlow, which keeps only its text.

The bridge calls `wrap`, which keeps the exception here and puts a key to it in the text. Code that
runs a Dataset does so within `original_errors`, which finds the key and raises the exception
itself. A user's own loop never claims it, so only the latest few are kept, and the text alone tells
all.
"""

from __future__ import annotations

import contextlib
import re
import traceback
import uuid
from collections import OrderedDict
from collections.abc import Iterator

import tensorflow as tf

_MOST_KEPT = 16
_KEY = re.compile(r"\[inputfns failure (\w+)\]")
_kept: OrderedDict[str, BaseException] = OrderedDict()


class InputFailure(ValueError):
    """What a py_func raises in place of the real exception.

    TensorFlow takes StopIteration and OutOfRangeError for the end of the data, and retries some
    other errors. It does neither for a ValueError.
    """


def wrap(error: BaseException) -> InputFailure:
    """Return an exception whose text holds all of `error`, and a key to get `error` back."""
    key = uuid.uuid4().hex[:12]
    trace = "".join(traceback.format_exception(error))
    traceback.clear_frames(error.__traceback__)  # or their locals would keep the data alive
    _kept[key] = error
    while len(_kept) > _MOST_KEPT:
        _kept.popitem(last=False)
    return InputFailure(f"{type(error).__name__}: {error}\n\n{trace}[inputfns failure {key}]")


@contextlib.contextmanager
def original_errors() -> Iterator[None]:
    """Raise an input's own exception, with its traceback, in place of TensorFlow's wrapper."""
    try:
        yield
    except tf.errors.OpError as wrapper:
        key = _KEY.search(wrapper.message)
        error = _kept.pop(key[1], None) if key else None
        if error is None:
            raise
        context = error.__context__
        try:
            raise error
        finally:
            error.__context__ = context  # Raising it here put the wrapper in its place.
