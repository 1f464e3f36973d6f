"""Factors that are not in memory, and are read a chunk at a time.

Any part of them can be cut out without reading it. So a cluster's driver can hand them to its
workers, or save them, and never hold a whole side.

`Factors` is either a plain array or a `LazyFactors`, and the functions here take both. A chunk here
is up to 8 MiB of whole rows.
"""

from __future__ import annotations

import abc
import copy
import dataclasses
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from inputfns.wals.kernels.dense import aligned
from inputfns.wals.resources import spans
from inputfns.wals.solving.biases import Biases

_CHUNK_BYTES = 8 << 20


class LazyFactors(abc.ABC):
    """A float32 matrix, `[rows, dimension]`, whose numbers are made or read only by `chunks`."""

    shape: tuple[int, int]

    def __len__(self) -> int:
        return self.shape[0]

    @abc.abstractmethod
    def __getitem__(self, span: slice) -> Factors:
        """Return some rows, still unread. The span has a start and a stop."""

    @abc.abstractmethod
    def chunks(self) -> Iterator[np.ndarray]:
        """Yield all the rows in order."""

    def _shape_of(self, span: slice) -> tuple[int, int]:
        return span.stop - span.start, self.shape[1]


Factors: TypeAlias = np.ndarray | LazyFactors
BothFactors: TypeAlias = tuple[Factors, Factors]


def chunk_spans(shape: tuple[int, ...]) -> list[slice]:
    return spans(shape[0], max(1, _CHUNK_BYTES // (4 * shape[1])))


def chunks_of(factors: Factors) -> Iterator[np.ndarray]:
    if isinstance(factors, LazyFactors):
        return factors.chunks()
    return (factors[span] for span in chunk_spans(factors.shape))


def read(factors: Factors) -> np.ndarray:
    """Return a copy, which is the corner of an `aligned` array."""
    (count, dimension), start = factors.shape, 0
    result = aligned(count, dimension)[:count, :dimension]
    for chunk in chunks_of(factors):
        result[start : start + len(chunk)] = chunk
        start += len(chunk)
    return result


def in_memory(factors: Factors) -> np.ndarray:
    return factors if isinstance(factors, np.ndarray) else read(factors)


@dataclasses.dataclass(eq=False)
class FilledFactors(LazyFactors):
    """Factors that all have one value."""

    shape: tuple[int, int]
    value: float = 0.0

    def __getitem__(self, span: slice) -> Factors:
        return FilledFactors(self._shape_of(span), self.value)

    def chunks(self) -> Iterator[np.ndarray]:
        return chunks_of(np.broadcast_to(np.float32(self.value), self.shape))


class RandomFactors(LazyFactors):
    """Standard normal numbers, drawn in order, so a part has the numbers it has in the whole.

    To cut out a part, all the rows before it must be drawn and thrown away. `_reached` keeps the
    last part's first row and the generator as it was there, so parts are cheap to cut in ascending
    order.
    """

    def __init__(self, shape: tuple[int, int], random: np.random.Generator) -> None:
        self.shape, self._random = shape, random
        self._reached = 0, random

    def __getitem__(self, span: slice) -> Factors:
        row, random = self._reached if self._reached[0] <= span.start else (0, self._random)
        random = copy.deepcopy(random)
        for _ in self._draw(span.start - row, random):
            pass
        self._reached = span.start, random
        return RandomFactors(self._shape_of(span), random)

    def chunks(self) -> Iterator[np.ndarray]:
        return self._draw(len(self), copy.deepcopy(self._random))

    def _draw(self, count: int, random: np.random.Generator) -> Iterator[np.ndarray]:
        for span in chunk_spans((count, self.shape[1])):
            yield random.standard_normal(self._shape_of(span), np.float32)


class MatchedFactors(LazyFactors):
    """Factors picked by position: row i is `source[positions[i]]`, or `rest[i]` if that is below 0.

    The positions `[0, -1, 3]` give `source[0]`, `rest[1]` and `source[3]`. `rest` may be one number
    for all. The positions from 0 up must ascend, so that a stretch of these rows needs only one
    stretch of the source.
    """

    def __init__(self, source: Factors, positions: np.ndarray, rest: Factors | float = 0.0) -> None:
        self.shape = len(positions), source.shape[1]
        self._source, self._positions = source, positions
        self._rest = FilledFactors(self.shape, rest) if isinstance(rest, float) else rest

    def __getitem__(self, span: slice) -> Factors:
        positions = self._positions[span]
        if not len(found := positions[positions >= 0]):
            return self._rest[span]
        source_span = slice(int(found[0]), int(found[-1]) + 1)
        return MatchedFactors(
            self._source[source_span], positions - source_span.start, self._rest[span]
        )

    def chunks(self) -> Iterator[np.ndarray]:
        for span in chunk_spans(self.shape):
            part = self[span]
            yield part._whole() if isinstance(part, MatchedFactors) else read(part)

    def _whole(self) -> np.ndarray:
        """Return a copy of `rest`, with the source's rows written in a chunk at a time."""
        result, positions, start = read(self._rest), self._positions, 0
        for chunk in chunks_of(self._source):
            inside = (start <= positions) & (positions < start + len(chunk))
            result[inside] = chunk[positions[inside] - start]
            start += len(chunk)
        return result


class _WiderFactors(LazyFactors):
    """Factors with some more columns joined on."""

    def __init__(self, factors: Factors, more: np.ndarray) -> None:
        self.shape = len(factors), factors.shape[1] + more.shape[1]
        self._factors, self._more = factors, more

    def __getitem__(self, span: slice) -> Factors:
        return _WiderFactors(self._factors[span], self._more[span])

    def chunks(self) -> Iterator[np.ndarray]:
        start = 0
        for chunk in chunks_of(self._factors):
            yield np.hstack([chunk, self._more[start : start + len(chunk)]])
            start += len(chunk)


def with_biases(factors: Factors, biases: Biases | None, side: int) -> Factors:
    """Return a side's factors with the two columns for its biases joined on, if there are any."""
    if biases is None:
        return factors
    return _WiderFactors(factors, biases.added_columns(side, biases.sides[side]))
