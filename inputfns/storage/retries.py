"""Tries a failed read again, a bounded number of times."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

import pyarrow as pa

from inputfns.errors import InputError, MissingFileError
from inputfns.storage.file_systems import redacted

T = TypeVar("T")

RETRY_WAITS = (0.1, 0.4, 1.6)
_LASTING = (InputError, pa.ArrowInvalid, NotImplementedError, MemoryError)


def wait_or_raise(error: Exception, attempt: int, what: str) -> None:
    """After a failed attempt (from 0) to read `what`, wait before the next, or give up."""
    if isinstance(error, InputError):
        raise error
    reason = redacted(str(error))
    cause = error if reason == str(error) else None  # a traceback would show the credentials
    if isinstance(error, FileNotFoundError):
        raise MissingFileError(f"cannot find {what}: it was moved or deleted.") from cause
    if isinstance(error, (*_LASTING, PermissionError)) or attempt >= len(RETRY_WAITS):
        tries = f" after {attempt + 1} tries" if attempt else ""
        raise InputError(
            f"cannot read {what}{tries}: {reason.strip().rstrip('.') or repr(error)}.",
            "Check that it is whole and that its store can be reached.",
        ) from cause
    time.sleep(RETRY_WAITS[attempt])


def with_retries(what: str, work: Callable[[], T]) -> T:
    """Return `work()`, which reads `what`, trying a bounded number of times."""
    attempt = 0
    while True:
        try:
            return work()
        except Exception as error:
            wait_or_raise(error, attempt, what)
            attempt += 1
