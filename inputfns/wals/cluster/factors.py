"""Factors that lie on the workers, in one array for each block.

The user's process holds only their futures. Slicing them moves no data, and reading them fetches a
part at a time, so a side never has to fit in one process.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from distributed import Client, Future, wait

from inputfns.wals.cluster.tasks import submit
from inputfns.wals.training.archive import UnreachableError
from inputfns.wals.training.factors import Factors, LazyFactors, chunk_spans, read


@dataclasses.dataclass(eq=False)
class RemoteFactors(LazyFactors):
    """One side's factors, or a stretch of them, as futures of the workers' arrays."""

    shape: tuple[int, int]
    parts: list[tuple[Future, slice]]  # Arrays, and the rows of each that belong here.

    @classmethod
    def of(cls, futures: Sequence[Future], spans: Sequence[slice], dimension: int) -> RemoteFactors:
        """Return a whole side's factors, given each block's future and the rows that it covers."""
        wholes = [slice(0, span.stop - span.start) for span in spans]
        return cls((spans[-1].stop, dimension), list(zip(futures, wholes, strict=True)))

    @property
    def futures(self) -> list[Future]:
        return [future for future, _ in self.parts]

    def __getitem__(self, span: slice) -> Factors:
        """Return a stretch of the rows, without fetching any.

        Of two parts with 4 rows each, `3:6` keeps `3:4` of the first and `0:2` of the second.
        """
        parts, first = [], 0
        for future, rows in self.parts:
            start = rows.start + max(span.start - first, 0)
            stop = min(rows.start + span.stop - first, rows.stop)
            parts += [(future, slice(start, stop))] * (start < stop)
            first += rows.stop - rows.start
        return RemoteFactors(self._shape_of(span), parts)

    def chunks(self) -> Iterator[np.ndarray]:
        """Fetch the rows from the workers, and yield them in order, a chunk at a time."""
        for future, rows in self.parts:
            for span in chunk_spans((rows.stop - rows.start, self.shape[1])):
                wanted = slice(rows.start + span.start, rows.start + span.stop)
                yield submit(future.client, None, _rows, future, span=wanted).result()


def _rows(factors: np.ndarray, span: slice) -> np.ndarray:
    return factors[span].copy()


def on_workers(
    client: Client,
    factors: Factors,
    spans: Sequence[slice],
    homes: Sequence[str],
    may_send: bool = True,
) -> RemoteFactors | None:
    """Return the factors on the workers, with each span's rows at its home.

    Factors that are an array in this process travel inside the tasks. Of others, each worker draws
    or reads its own rows. If it cannot reach their file, this process reads them and sends them
    inside a task, of which the scheduler keeps a copy. Without `may_send`, the result is None in
    that last case.
    """
    placed = list(zip(spans, homes, strict=True))
    futures = [submit(client, home, read, factors=factors[span]) for span, home in placed]
    wait(futures)
    for number, (span, home) in enumerate(placed):
        if futures[number].status == "error" and isinstance(
            futures[number].exception(), UnreachableError
        ):
            if not may_send:
                return None
            futures[number] = submit(client, home, read, factors=read(factors[span]))
    return RemoteFactors.of(futures, spans, factors.shape[1])
