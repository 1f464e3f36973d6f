"""Finds the parts of the data that are damaged, for the option `skip_errors`.

Every worker must leave out the same rows. So only what follows from a file's bytes counts as
damage. A failed transfer, a missing file and a lack of memory are raised, whatever the option says.
Arrow gives the same exception for a bad page as for a lost connection. So a piece or a remote file
that fails is left out only after a second read, through a `CarefulFile`, which knows whether all
its bytes arrived.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from inputfns.errors import SKIP_REMEDY, InputError, UnreadableError
from inputfns.storage.file import CarefulFile, File, for_each_file
from inputfns.store.plain_data import storable

T = TypeVar("T")

WHOLE_FILE = "the whole file"


@storable
class Skipped(NamedTuple):
    """A file, row group, line or record that cannot be read.

    `place` says which in words, such as "row group 3". `problem` and `remedy` are those of the
    error that it would have raised.
    """

    path: str
    place: str
    problem: str
    remedy: str

    @classmethod
    def of(cls, error: InputError, path: str, place: str = WHOLE_FILE) -> Skipped:
        return cls(path, place, error.problem, error.remedy)


class SkipList:
    """Collects what is left out, and raises as soon as that is more than the limit."""

    def __init__(self, limit: int | None, entries: Iterable[Skipped] = ()) -> None:
        """A limit of None allows nothing, like 0, but its errors do not advise `skip_errors`.

        It is for a caller that has no such option.
        """
        self.limit, self.entries = limit, list[Skipped]()
        self.extend(entries)

    def extend(self, entries: Iterable[Skipped]) -> None:
        for entry in entries:
            self.add(entry)

    def add(self, entry: Skipped) -> None:
        """Note one more damaged part, or raise its error if the limit has been reached."""
        if len(self.entries) < (self.limit or 0):
            self.entries.append(entry)
        elif self.limit:
            raise InputError(
                f"{entry.problem} That is one more than the {self.limit:,} that skip_errors "
                f"allows. The first was: {self.entries[0].problem}",
                f"{entry.remedy} Or raise skip_errors.",
                path=entry.path,
            )
        else:
            or_skip = "" if self.limit is None else SKIP_REMEDY
            raise InputError(entry.problem, f"{entry.remedy} {or_skip}", path=entry.path)

    def readable(
        self,
        work: Callable[[File], T],
        files: Sequence[File],
        for_each: Callable[..., Iterator[Any]] = for_each_file,
    ) -> Iterator[tuple[File, T]]:
        """Yield each file with `work(file)`, apart from those that it finds unreadable.

        A file is unreadable if `work` raises UnreadableError, and it is then added to this list. A
        lone file is never skipped, nor is any if the limit is None, and it is an error if all files
        are. `for_each` applies a function to the files in order. By default it retries, and visits
        remote files in parallel.
        """

        def attempt(file: File) -> T | Skipped:
            try:
                # A lost connection may look like damage. So after a failure, the file is read
                # through a CarefulFile, which raises the failed transfer if there is one.
                if self.limit and not file.is_local:
                    with contextlib.suppress(UnreadableError, OSError):
                        return work(file)
                    with CarefulFile.of(file) as careful:
                        work(careful)
                return work(file)
            except UnreadableError as error:
                file.require_unchanged()
                if len(files) == 1 or self.limit is None:
                    raise
                return Skipped.of(error, file.name)

        skipped = 0
        for file, result in zip(files, for_each(attempt, files), strict=True):
            if not isinstance(result, Skipped):
                yield file, result
                continue
            self.add(result)
            if (skipped := skipped + 1) == len(files):
                raise InputError(
                    f"none of the {len(files):,} files can be read. {result.problem}",
                    result.remedy,
                    path=file.name,
                )


def damage_in(file: File, place: str, read: Callable[[File], object]) -> Skipped | None:
    """Return why Arrow fails in `read(file)`, or None if it does not.

    `place` names the part of the file that `read` reads. Only a second failure, through a
    `CarefulFile`, counts as damage. A failed transfer or a lack of memory is raised instead.
    """
    with contextlib.suppress(pa.ArrowException, OSError):
        read(file)
        file.check()
        return None
    try:
        with CarefulFile.of(file) as careful:
            read(careful)
    except (InputError, MemoryError, NotImplementedError):
        raise
    except (pa.ArrowException, OSError) as error:
        problem = f"cannot read {place} of {file.name}: {str(error).strip().rstrip('.')}."
        return Skipped(file.name, place, problem, "Write or copy the file again.")
    return None
