"""What CSV and JSON sources share: one parse into scratch space, and types settled afterwards."""

from __future__ import annotations

import abc
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from inputfns.sources import schemas
from inputfns.sources.arrays import dtype_of
from inputfns.sources.base import BaseSource, Chunks, with_locations
from inputfns.sources.scratch import Scratch
from inputfns.sources.text.decoding import utf8_blocks
from inputfns.sources.text.format import TextFormat
from inputfns.sources.text.type_inference import Findings
from inputfns.storage.file import File, name_of
from inputfns.storage.listing import Paths

_PICKLED = ("name", "_format", "_files", "_asked", "_digests")


@dataclasses.dataclass(frozen=True)
class Piece:
    file: int
    first_row: int
    stored: tuple[int, ...]
    """Its batches in the scratch file."""


class TextSource(BaseSource):
    """Scratch space keeps text as written, so other `dtypes` need no second parse."""

    _format_class: Callable[..., TextFormat]

    def __init__(
        self,
        paths: Paths,
        *,
        filesystem: Any = None,
        dtypes: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        self._format = self._format_class(**settings)
        self._files = self._format.find(paths, filesystem)
        self.name = name_of(self._files)
        self._asked = _resolved(dtypes or {})
        self._load()

    def _load(self) -> None:
        self._scratch = Scratch()
        self._pieces: list[Piece] = []
        self.piece_rows: list[int] = []
        self._digests: dict[str, str] = {}
        self._partitions, self._constants = schemas.partition_values(self._files)
        self._findings = [
            self._format.first_that_reads(functools.partial(self._parse, number))
            for number in range(len(self._files))
        ]
        self._settle()

    def _parse(self, number: int, format: TextFormat) -> Findings:
        while self._pieces and self._pieces[-1].file == number:  # of an attempt that failed
            del self._pieces[-1], self.piece_rows[-1]
        file = self._files[number]
        return format.parse(self._text(file), file.name, functools.partial(self._keep, number))

    def _settle(self) -> None:
        self._columns = self._format.settle(self._findings, self._asked)
        self.schema = self._columns.schema(self.name, self._partitions)
        self.problems, self.column_warnings = self._columns.problems, self._columns.doubts
        if not self.piece_rows:
            empty = f"{self.name} has a header and no rows. If that is a row, pass header=False."
            untyped = (field.name for field in self.schema if pa.types.is_null(field.type))
            self.problems = {**self.problems, **dict.fromkeys(untyped, empty)}
        self.header_warning = self._columns.header_doubt

    @abc.abstractmethod
    def _keep(self, file: int, rows: Any) -> None:
        """Store a block of the format's rows as a piece."""

    @abc.abstractmethod
    def _batch(self, piece: Piece, columns: Sequence[str]) -> pa.RecordBatch:
        """Return those of the columns that the piece holds, converted."""

    def _text(self, file: File) -> Iterator[bytes]:
        digest = hashlib.sha256()
        for block in utf8_blocks(file, self._format.encoding):
            digest.update(block)
            yield block
        self._digests[file.key] = digest.hexdigest()[:16]

    def _store(self, file: int, rows: int, *batches: pa.RecordBatch) -> None:
        follows = self._pieces and self._pieces[-1].file == file
        first_row = self._pieces[-1].first_row + self.piece_rows[-1] if follows else 0
        self._pieces.append(Piece(file, first_row, tuple(map(self._scratch.add, batches))))
        self.piece_rows.append(rows)

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        place, rows = self._pieces[piece], self.piece_rows[piece]
        name = self._files[place.file].name
        batch = self._batch(place, columns)
        if not batch.num_columns:
            batch = schemas.only_rows(rows)
        wanted = schemas.select(self.schema, columns)
        batch = schemas.conform(batch, wanted, name, self._constants[place.file])
        chunks = (batch.slice(at, chunk_rows) for at in range(0, rows, chunk_rows))
        yield from with_locations(chunks, name, place.first_row, start)

    def fingerprint(self) -> dict[str, str]:
        return self._digests

    def with_options(self, dtypes: Mapping[str, Any], nulls_given: bool) -> TextSource:
        asked = _resolved(dtypes)
        if asked == self._asked:
            return self
        other = object.__new__(type(self))  # copy.copy would parse again, as unpickling does
        other.__dict__.update(self.__dict__, _asked=asked)
        other._settle()
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {key: self.__dict__[key] for key in _PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._load()
        for file in self._files:
            if self._digests[file.key] != state["_digests"][file.key]:
                raise file.changed()


def _resolved(dtypes: Mapping[str, Any]) -> dict[str, np.dtype]:
    return {column: dtype_of(column, asked) for column, asked in dtypes.items()}
