"""Parses text files where the tasks run, and lets any task read their blocks afterwards.

On a cluster, each file is parsed by one worker, into that worker's scratch space. A Dask *actor*
holds it there: unlike a task's result, an actor is never moved or pickled. The shards' tasks may
run on any worker, and fetch their own blocks from it. If it is lost, they parse the file again.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from inputfns.shards.scheduling import OpaqueCall, active_client, compute, gather, task
from inputfns.sources.text.parsed import ParsedFile
from inputfns.storage.file import File
from inputfns.store.pinned import Pinned

if TYPE_CHECKING:
    from distributed import Client, Future

_PATIENCE_SECONDS = 1  # How long to wait for an actor before checking that its worker is there.

Parse = Callable[[File], Pinned[ParsedFile]]


class _Holder:
    """The actor. Its methods run on the worker that has parsed the file."""

    def __init__(self, parse: Callable[[], Pinned[ParsedFile]]) -> None:
        self._parsed, self._address = parse(), sys.modules["distributed"].get_worker().address

    def describe(self) -> tuple[Pinned[ParsedFile], str]:
        """Return the parsed file and this worker's address.

        The caller gets a pickled copy of the file, which has its profile and its list of blocks,
        but not the rows.
        """
        return self._parsed, self._address

    def batch(self, number: int, columns: Sequence[str] | None) -> pa.RecordBatch:
        return self._parsed.batch(number, columns)


class _Remote(NamedTuple):
    """A handle on a `_Holder`, and the address of its worker."""

    actor: Any
    address: str

    def batch(self, number: int, columns: Sequence[str] | None) -> pa.RecordBatch | None:
        """Fetch a stored batch from the actor, or return None if the actor is lost.

        Dask would wait for a lost actor for ever. So this waits a second at a time, and in between
        checks that the worker is still in the cluster.
        """
        with contextlib.suppress(OSError, RuntimeError, KeyError):
            answer = self.actor.batch(number, columns)
            while True:
                with contextlib.suppress(asyncio.TimeoutError):
                    return answer.result(timeout=_PATIENCE_SECONDS)
                if self.address not in sys.modules["distributed"].get_client().nthreads():
                    break
        return None


class ParsedText:
    """One file's blocks, wherever they lie."""

    def __init__(
        self, own: Pinned[ParsedFile], holder: _Remote | None = None, future: Future | None = None
    ) -> None:
        """`own` has the rows if this process parsed the file, and else can parse it again.

        `holder` is the actor that has the rows, if a worker parsed the file. `future` is kept
        because the actor lives only for as long as the driver has its future.
        """
        self.contents, self._own, self._holder, self._future = own.contents, own, holder, future

    def batch(self, number: int, columns: Sequence[str] | None = None) -> pa.RecordBatch:
        """Return the stored batch of this number: from the actor, or else from `own`."""
        if (holder := self._reachable_holder()) is not None:
            if (batch := holder.batch(number, columns)) is not None:
                return batch
            self._holder = None
        return self._own.batch(number, columns)

    def _reachable_holder(self) -> _Remote | None:
        """Return the actor, unless there is none or its Client is no longer the active one."""
        is_over = self._future is not None and self._future.client is not active_client()
        return None if is_over else self._holder

    def __reduce__(self) -> tuple[object, ...]:
        return ParsedText, (self._own, self._reachable_holder())


def _parse(parse: Parse, file: File) -> Pinned[ParsedFile]:
    return parse(file)


def parse_files(parse: Parse, files: Sequence[File], client: Client | None) -> list[ParsedText]:
    """Parse the files in parallel, here or on the client's workers, and return each result."""
    if client is None:
        parsed = compute(
            [task(_parse, parse=parse, file=file) for file in files], None, "Parsing text"
        )
        return list(map(ParsedText, parsed))
    calls = (OpaqueCall(functools.partial(parse, file)) for file in files)
    futures = [client.submit(_Holder, call, actor=True, pure=False) for call in calls]
    actors = gather(futures, client, "Parsing text")
    answers = [actor.describe() for actor in actors]
    files_parsed = []
    for actor, answer, future in zip(actors, answers, futures, strict=True):
        copy, address = answer.result()
        files_parsed.append(ParsedText(copy, _Remote(actor, address), future))
    return files_parsed
