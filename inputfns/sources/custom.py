"""Users' own sources: the `Source` protocol, and the checks that keep the guarantees over it.

The pipeline plans from `piece_rows` alone, so a piece with another number of rows would make rows
repeat or go missing. `CustomSource` therefore counts what `read` returns, and casts it to the
declared schema. The user's code is called from background threads, but by only one at a time unless
it sets `thread_safe`.
"""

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

        It is called from background threads.

        Args:
            piece: The piece's index in `piece_rows`.
            columns: The names of the columns that are needed.

        Returns:
            An Arrow table or record batch, a DataFrame or a dict of columns. For a piece that is
            too big to hold, it may be an iterator of those. It is cast to `schema`, and must have
            exactly `piece_rows[piece]` rows in all.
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
        """Yield a piece's batches, and raise if their rows do not add up to its declared count.

        The batch that reaches the count is held back until the user's iterator has ended. A reader
        stops at the last row that it expects, so it would never see an error that came after it.
        """
        wanted, expected = schemas.select(self.schema, columns), self.piece_rows[piece]
        with self._lock:
            result = self._source.read(piece, list(columns))
            parts = result if isinstance(result, Iterator) else iter([result])
        rows, held_back = 0, []
        try:
            while rows <= expected and (batch := self._next(parts, wanted, name)) is not None:
                rows += batch.num_rows
                if rows < expected:
                    yield batch
                else:
                    held_back.append(batch)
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
        yield from held_back

    def _next(self, parts: Iterator[object], wanted: pa.Schema, name: str) -> pa.RecordBatch | None:
        """Return the user's next part as a batch in the wanted schema, or None at the end."""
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
    """Convert what a user's `read` gave to the wanted schema.

    NaN among plain floats is a null only in a DataFrame. `name` names the piece in errors.
    """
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
