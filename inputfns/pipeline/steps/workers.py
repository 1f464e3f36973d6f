"""Runs the calls of one step in worker processes, and finds the row on which one fails.

The processes themselves, and the order of their results, are the business of
`support/processes.py`. This module adds what only a step knows: a call is made of rows, so a failed
one can be tried again row by row, and the error can show the row at fault.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inputfns.errors import InputError, add_note
from inputfns.support.nests import Nest, dotted, flatten, flatten_with_paths, pack_like
from inputfns.support.processes import (
    MOST_DEATHS,
    IdlePools,
    OrderedCalls,
    WorkerDied,
    WorkerPool,
    worker_pool,
)


class Call(NamedTuple):
    """The arguments of one call of a transform."""

    columns: Nest
    rows: int
    rng: np.random.Generator | None = None

    @property
    def keywords(self) -> dict[str, np.random.Generator]:
        return {} if self.rng is None else {"rng": self.rng}

    def between(self, start: int, stop: int) -> Call:
        columns = pack_like(self.columns, (each[start:stop] for each in flatten(self.columns)))
        return Call(columns, min(stop, self.rows) - start, self.rng)


class MapWorkers:
    """The worker processes of one step. Calls are submitted ahead, and collected in that order."""

    def __init__(self, pool: WorkerPool, most_bytes: int, stop: threading.Event) -> None:
        self._pool, self.most_bytes, self._stop = pool, most_bytes, stop
        self._calls = OrderedCalls(pool, most_bytes, stop)
        self.count, self.close = pool.count, self._calls.close

    @property
    def has_room(self) -> bool:
        return self._calls.has_room

    def submit(self, calls: Sequence[Call]) -> None:
        self._calls.extend((call.columns, call.keywords) for call in calls)

    def collect(self, calls: Sequence[Call]) -> Iterator[Nest]:
        """Yield the results of these calls, which must be the oldest that were submitted."""
        for call in calls:
            try:
                result = self._calls.take()
            except WorkerDied as death:
                raise InputError(
                    f"a worker process died {MOST_DEATHS} times in {self._pool.what} "
                    f"({death.problem}), on {self._at_fault(call)}.",
                    "Mend the function, or leave such rows out with filter.",
                ) from None
            except Exception as error:
                add_note(error, f"It was raised in {self._pool.what}, on {self._at_fault(call)}.")
                raise
            yield result

    def _at_fault(self, call: Call) -> str:
        """Return words for the first row of a failed call on which the function fails alone.

        The calls that are still pending are given up. If no row fails alone, the words name all the
        call's rows together.
        """
        self.close()
        rows = [call.between(row, row + 1) for row in range(call.rows)]
        with contextlib.closing(OrderedCalls(self._pool, self.most_bytes, self._stop)) as alone:
            alone.extend((row.columns, row.keywords) for row in rows)
            for row in rows:
                try:
                    alone.take()
                except Exception:
                    return f"the row {_shown(row)}"
        return f"{call.rows:,} rows together" + (f", from {_shown(rows[0])} on" if rows else "")


def _shown(row: Call) -> str:
    """Return a call of one row as a dict in text, with large arrays and long values cut short."""

    def short(cell: object) -> str:
        if isinstance(cell, np.ndarray) and cell.size > 8:
            return f"an array of shape {cell.shape}"
        return f"{cell.tolist() if isinstance(cell, (np.ndarray, np.generic)) else cell!r:.200}"

    cells = flatten_with_paths(row.columns)
    return (
        "{"
        + ", ".join(f"{dotted(path)!r}: {short(column[0])}" for path, column in cells)[:2000]
        + "}"
    )


@contextlib.contextmanager
def map_workers(
    function: Callable[..., Nest],
    what: str,
    count: int,
    most_bytes: int,
    stop: threading.Event,
    idle: IdlePools | None = None,
    key: Hashable = None,
) -> Iterator[MapWorkers]:
    """Yield `count` workers that run the function. `what` names it in errors.

    `most_bytes` limits the memory of the calls under way, and `stop` is set when the pass ends
    early. `idle` may keep the processes under `key` for the next pass.
    """

    def call(arguments: tuple[Nest, dict[str, object]]) -> Nest:
        """Call the function with a `Call`'s columns and keywords.

        A nested function is pickled by value, so a worker need not import this module.
        """
        return function(arguments[0], **arguments[1])

    with (
        worker_pool(call, count, what, idle, key) as pool,
        contextlib.closing(MapWorkers(pool, most_bytes, stop)) as workers,
    ):
        yield workers
