"""Users' own sources: the `Source` protocol, and the checks that keep the guarantees over it."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Protocol

import pandas as pd
import pyarrow as pa

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.sources import schemas
from inputfns.sources.arrays import to_arrow
from inputfns.sources.base import BaseSource, Chunks, with_locations
from inputfns.storage.file import short_digest
from inputfns.support.arguments import whole_number
from inputfns.support.threads import ForkSafeLock


class Source(Protocol):
    """Rows in numbered pieces, for `source_input_fn`. It is enough to have these members.

    Attributes:
        schema: A `pyarrow.Schema`: the columns and their types.
        piece_rows: The number of rows in each piece.

    A source may also set `thread_safe = True`, to have several pieces read at once, and
    `version`, any text that changes with the data, for `resume=True` to check.
    """

    schema: pa.Schema
    piece_rows: Sequence[int]

    def read(self, piece: int, columns: list[str]) -> object:
        """Return these columns of one piece, the same rows in the same order each time.

        The result is an Arrow table or record batch, a DataFrame or a dict of columns; or, for a
        piece too big to hold, an iterator of those. It is called from background threads.
        """


class CustomSource(BaseSource):
    """Checks what a user's source returns, and locks it unless it is thread-safe."""

    def __init__(self, source: Source) -> None:
        self.name = type(source).__name__
        missing = [name for name in ("schema", "piece_rows", "read") if not hasattr(source, name)]
        if missing or not isinstance(source.schema, pa.Schema) or callable(source.piece_rows):
            raise ArgumentTypeError(
                "a Source has `schema` (a pyarrow.Schema), `piece_rows` (a list of row counts) "
                f"and `read(piece, columns)`. In {self.name}, "
                + (f"{listed(missing)} is missing." if missing else "one is of another kind.")
            )
        self._source = source
        self._lock = _lock_for(source)
        self.schema, self.problems = schemas.unify([(self.name, source.schema)])
        self.piece_rows = [whole_number("a row count", rows, 0) for rows in source.piece_rows]

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        name = f"piece {piece} of {self.name}"
        with contextlib.closing(self._counted(piece, list(columns), name)) as batches:
            yield from with_locations(batches, name, 0, start)

    def _counted(
        self, piece: int, columns: list[str], name: str
    ) -> Generator[pa.RecordBatch, None, None]:
        """Hold the last batch back until the count is checked, as readers stop at the last row."""
        wanted, expected = schemas.select(self.schema, columns), self.piece_rows[piece]
        with self._lock:
            result = self._source.read(piece, list(columns))
            parts = result if isinstance(result, Iterator) else iter([result])
        rows, last = 0, []
        try:
            while rows <= expected and (batch := self._next(parts, wanted, name)) is not None:
                rows += batch.num_rows
                if rows < expected:
                    yield batch
                else:
                    last.append(batch)
        finally:
            if close := getattr(parts, "close", None):
                with self._lock:
                    close()
        if rows != expected:
            raise InputError(
                f"{name} has {'at least ' * (rows > expected)}{rows:,} rows, but piece_rows says "
                f"{expected:,}.",
                "Count the rows exactly, on data that no longer changes.",
            )
        yield from last

    def _next(self, parts: Iterator[object], wanted: pa.Schema, name: str) -> pa.RecordBatch | None:
        with self._lock:
            for part in parts:
                return _to_batch(part, wanted, name)
        return None

    def fingerprint(self) -> dict[str, str]:
        version = str(getattr(self._source, "version", ""))
        return {self.name: short_digest(repr([self.piece_rows, version]))}


def _lock_for(source: Source) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if getattr(source, "thread_safe", False) else ForkSafeLock()


def _to_batch(part: object, wanted: pa.Schema, name: str) -> pa.RecordBatch:
    if isinstance(part, (pa.Table, pa.RecordBatch)):
        part = dict(zip(part.schema.names, part.columns, strict=True))
    if not isinstance(part, (Mapping, pd.DataFrame)):
        raise ArgumentTypeError(
            f"read returned {type(part).__name__} for {name}.",
            "Return an Arrow table, a DataFrame or a dict of columns, or yield several.",
        )
    if missing := [column for column in wanted.names if column not in part]:
        raise InputError(f"read left {listed(missing)} out of {name}.", "Return all that is asked.")
    is_pandas = isinstance(part, pd.DataFrame)
    arrays = {column: to_arrow(column, part[column], is_pandas) for column in wanted.names}
    if len(set(map(len, arrays.values()))) > 1:
        lengths = {column: len(array) for column, array in arrays.items()}
        raise InputError(
            f"the columns of {name} differ in length: {lengths}.", "Give each a value per row."
        )
    return schemas.conform(pa.RecordBatch.from_pydict(arrays), wanted, name)
