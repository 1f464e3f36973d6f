"""Tries a failed read again, a bounded number of times.

The waits between the attempts block the calling thread. An error that waiting cannot mend, such as
a missing file or invalid data, is not tried again. Whatever fails in the end becomes an
`InputError` that names the file, and shows no credentials.
"""

from __future__ import annotations

from collections.abc import Callable, Generator

import pyarrow as pa
import tenacity

from inputfns.errors import SKIP_REMEDY, InputError, MissingFileError, about
from inputfns.storage.file_systems import reason_of, redacted
from inputfns.support.threads import T

RETRY_WAITS = (0.1, 0.4, 1.6)
"""The seconds to wait before each further attempt."""

_PERMANENT = (InputError, FileNotFoundError, PermissionError, NotImplementedError, MemoryError)


def with_retries(path: str, work: Callable[[], T], part: str = "") -> T:
    """Return `work()`, which reads a file. If it fails for good, raise InputError.

    `path` and `part` serve only the error. `part` names what is read of the file, such as a row
    group, and makes the error suggest skipping it.
    """
    what = f"{part} of {path}" if part else path
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_be_transient),
        stop=tenacity.stop_after_attempt(len(RETRY_WAITS) + 1),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_WAITS)),
        reraise=True,
    )
    try:
        with about(path):
            return retrying(work)
    except InputError:
        raise
    except Exception as error:
        # A chained error that holds credentials would show them in the traceback.
        cause = error if redacted(str(error)) == str(error) else None
        if isinstance(error, FileNotFoundError):
            raise MissingFileError(
                f"cannot find {what}: it was moved or deleted.", path=path
            ) from cause
        attempts = retrying.statistics["attempt_number"]
        tries = f" after {attempts} tries" if attempts > 1 else ""
        or_skip = f" It may be damaged. {SKIP_REMEDY}" if part else ""
        raise InputError(
            f"cannot read {what}{tries}: {reason_of(error) or repr(error)}.",
            f"Check that it is whole and that its store can be reached.{or_skip}",
            path=path,
        ) from cause


def resumed_on_failure(
    path: str, part: str, remaining: Callable[[], Generator[T, None, None]]
) -> Generator[T, None, None]:
    """Yield the items of `remaining()`, and after a failure go on with a new call of it.

    A generator is finished once it has raised, so it cannot be tried again itself. `remaining()`
    must therefore go on after the last item that it gave. Each item gets the full number of
    attempts. No item may be None.
    """
    items = remaining()

    def advance() -> T | None:
        nonlocal items
        try:
            return next(items, None)
        except Exception:
            items = remaining()
            raise

    try:
        while (item := with_retries(path, advance, part)) is not None:
            yield item
    finally:
        items.close()


def _may_be_transient(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, (*_PERMANENT, pa.ArrowInvalid))
