"""Shards as a source of rows. They are run once, so a random function cannot repeat a row."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
from dask.delayed import Delayed

from inputfns.errors import InputError
from inputfns.shards import frames
from inputfns.shards.persisting import Persisted, Spilled, constant, pin, pinned
from inputfns.shards.scheduling import client_for, compute, task
from inputfns.shards.shards import Shards, plan_of
from inputfns.sources import schemas
from inputfns.sources.arrow import frame_batch, require_some_columns
from inputfns.sources.base import (
    BaseSource,
    Chunks,
    RowLocation,
    evenly_spaced,
    require_columns,
    with_locations,
)
from inputfns.sources.memory import digest_of
from inputfns.sources.scratch import Scratch, compacted, in_pieces


@dataclasses.dataclass(frozen=True)
class _Summary:
    schema: pa.Schema
    problems: dict[str, InputError]
    piece_rows: list[int]
    sample_digest: str
    index: list[str]


class ShardsSource(BaseSource):
    """The rows stay on the workers of a cluster, or else in scratch space.

    A pickled copy carries the rows with it.
    """

    name = "the sharded data"

    def __init__(self, shards: Shards) -> None:
        layout = plan_of(shards)
        self._names, self._client = layout.names, client_for(layout.client)
        if self._client is None:
            kept = compute(layout.each(_spill, scratch=Scratch()), None)
            self._kept, summaries = [each[0] for each in kept], [each[1] for each in kept]
        else:
            self._runs, self._digests, summaries = pin(layout.each(_hold), self._client)
        self._summaries: list[_Summary] = summaries
        self.schema, problems = schemas.unify(
            (name, each.schema) for name, each in zip(self._names, summaries, strict=True)
        )
        require_some_columns(self.schema)
        self.problems = problems | {k: v for each in summaries for k, v in each.problems.items()}
        for level in {level for each in summaries for level in each.index} - {*self.schema.names}:
            self.problems[level] = frames.only_an_index(level, "the shards")
        self.piece_rows = [rows for each in summaries for rows in each.piece_rows]
        self._pieces: list[tuple[int, int, int]] = []
        """The shard, the number within it, and the first row of each piece."""
        for shard, summary in enumerate(summaries):
            first_row = 0
            for index, rows in enumerate(summary.piece_rows):
                self._pieces.append((shard, index, first_row))
                first_row += rows

    def _batch(self, shard: int, index: int, columns: Sequence[str]) -> pa.RecordBatch:
        if self._client is None:
            held = self._kept[shard][index]
            return held.load() if isinstance(held, Spilled) else held
        name, digest = self._names[shard], self._digests[shard]
        fetch = task(
            _piece, self._runs[shard], digest=digest, name=name, index=index, columns=columns
        )
        return compute([fetch], client_for(self._client))[0]

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        shard, index, first_row = self._pieces[piece]
        name, wanted = self._names[shard], schemas.select(self.schema, columns)
        batch = schemas.conform(self._batch(shard, index, columns), wanted, name)
        yield from with_locations([batch], name, first_row, start)

    def batches(self, columns: Sequence[str]) -> list[Delayed]:
        """Return a task for each shard, which computes to its Origin and all its rows."""
        require_columns(self, columns)
        schema, tasks = schemas.select(self.schema, columns), []
        for shard, name in enumerate(self._names):
            if self._client is None:
                whole = task(_whole, *map(constant, self._kept[shard]), schema=schema, name=name)
            else:
                run, digest = self._runs[shard], self._digests[shard]
                whole = task(_whole_run, run, digest=digest, schema=schema, name=name)
            tasks.append(whole)
        return tasks

    def fingerprint(self) -> dict[str, str]:
        digests = "".join(each.sample_digest for each in self._summaries)
        return {"the shards": hashlib.sha256(digests.encode()).hexdigest()[:16]}

    def __getstate__(self) -> dict[str, Any]:
        if self._client is None:
            return self.__dict__
        kept = [
            [self._batch(shard, at, each.schema.names) for at in range(len(each.piece_rows))]
            for shard, each in enumerate(self._summaries)
        ]
        return {**self.__dict__, "_client": None, "_runs": [], "_kept": kept}


def _convert(frame: pd.DataFrame, name: str) -> tuple[list[pa.RecordBatch], _Summary]:
    schema, batch, problems = frame_batch(frame, name)
    # A slice would take all of the shard's memory with it when it is pickled.
    pieces = [compacted(piece) for piece in in_pieces(batch)]
    sample = batch.take(pa.array(evenly_spaced(len(batch), 16), pa.int64()))
    index = [str(level) for level in frame.index.names if level is not None]
    rows = list(map(len, pieces))
    return pieces, _Summary(schema, problems, rows, digest_of(sample, len(batch)), index)


def _spill(frame: pd.DataFrame, name: str, scratch: Scratch) -> tuple[list[Spilled], _Summary]:
    pieces, summary = _convert(frame, name)
    return [Spilled(piece, scratch) for piece in pieces], summary


def _hold(frame: pd.DataFrame, name: str) -> Persisted:
    pieces, summary = _convert(frame, name)
    return Persisted(pieces, frames.digest(frame) + str(summary.piece_rows), summary)


def _piece(
    run: Persisted, digest: str, name: str, index: int, columns: Sequence[str]
) -> pa.RecordBatch:
    batch = pinned(run, digest, name)[index]
    names = batch.schema.names
    return batch.select([name for name in names if name in columns] or names[:1])


def _whole(
    *pieces: pa.RecordBatch, schema: pa.Schema, name: str
) -> tuple[RowLocation, pa.RecordBatch]:
    table = pa.Table.from_batches([schemas.conform(each, schema, name) for each in pieces], schema)
    batch = pa.RecordBatch.from_arrays([c.combine_chunks() for c in table.columns], schema=schema)
    return RowLocation(name, range(len(batch))), batch


def _whole_run(
    run: Persisted, digest: str, schema: pa.Schema, name: str
) -> tuple[RowLocation, Any]:
    return _whole(*pinned(run, digest, name), schema=schema, name=name)
