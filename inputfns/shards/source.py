"""Shards as a source of rows, for `shards_input_fn` and `wals_input_fn`.

A source must know its pieces' row counts, and give the same rows at every read. A user's function
may be random, so the shards are run once, when the source is made. Each is converted to Arrow, cut
into pieces and stored. The driver gets a summary of each shard, from which it works out the common
schema.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
from dask.delayed import Delayed

from inputfns.errors import InputError
from inputfns.shards import frames
from inputfns.shards.persisting import load, run_once
from inputfns.shards.scheduling import client_for, compute
from inputfns.shards.shards import Shards, plan_of
from inputfns.sources import base, schemas
from inputfns.sources.arrow.batches import frame_batch, require_some_columns
from inputfns.sources.base import BaseSource, Chunks, RowLocation
from inputfns.sources.memory import digest_of
from inputfns.sources.slices import compacted, in_pieces
from inputfns.storage.file import short_digest


class _ShardSummary(NamedTuple):
    """What the driver learns of a shard.

    `problems` has an error for each unusable column. `sample_digest` is a digest of the shard's
    length and a few of its rows. `index_names` are the named levels of the frame's index, kept to
    tell a user who asks for one that it is no column.
    """

    schema: pa.Schema
    problems: dict[str, InputError]
    piece_rows: list[int]
    sample_digest: str
    index_names: list[str]


class ShardsSource(BaseSource):
    """Stored shards, whose rows stay on a cluster's workers, or else in a spill file.

    A pickled copy carries all the rows, and so needs neither.
    """

    name = "the sharded data"

    def __init__(self, shards: Shards) -> None:
        plan = plan_of(shards)
        self._client = client_for(plan.client)
        self._shards = run_once(plan, _to_pieces, self._client)
        self.schema, problems = schemas.unify((s.name, s.summary.schema) for s in self._shards)
        require_some_columns(self.schema)
        self.piece_rows: list[int] = []
        self._pieces: list[tuple[int, int, int]] = []
        """For each piece: its shard's number, its index in that shard, and its first row there."""
        for number, summary in enumerate(shard.summary for shard in self._shards):
            problems |= summary.problems
            for level in set(summary.index_names).difference(self.schema.names):
                problems[level] = frames.only_an_index(level, "the shards")
            starts = [0, *itertools.accumulate(summary.piece_rows)][:-1]
            self._pieces += [(number, index, start) for index, start in enumerate(starts)]
            self.piece_rows += summary.piece_rows
        self.problems = problems
        columns = ((s.name, s.summary.schema.names) for s in self._shards if s.summary.piece_rows)
        self.lacking = schemas.lacking_columns(columns, self.schema)

    def _batch(self, number: int, index: int, columns: Sequence[str]) -> pa.RecordBatch:
        """Return piece `index` of shard `number`. From a cluster, only `columns` are fetched."""
        shard = self._shards[number]
        if self._client is None:
            return load(shard.values[index])
        fetch = shard.apply(_piece, index=index, columns=columns)
        return compute([fetch], client_for(self._client))[0]

    def read(self, piece: int, columns: Sequence[str], start: int, chunk_rows: int) -> Chunks:
        number, index, first_row = self._pieces[piece]
        name, wanted = self._shards[number].name, schemas.select(self.schema, columns)
        batch = schemas.conform(self._batch(number, index, columns), wanted, name)
        yield from base.with_locations([batch], name, first_row, start)

    def worker_batches(self, columns: Sequence[str]) -> list[Delayed]:
        """Return a task for each shard, which computes to its RowLocation and all its rows."""
        base.require_columns(self, columns)
        schema = schemas.select(self.schema, columns)
        return [shard.apply(_whole, schema=schema, name=shard.name) for shard in self._shards]

    def fingerprint(self) -> dict[str, str]:
        digests = "".join(shard.summary.sample_digest for shard in self._shards)
        return {"the shards": short_digest(digests)}

    def __getstate__(self) -> dict[str, object]:
        """Return the state to pickle. Pieces on a cluster are fetched, and go into the pickle."""
        if self._client is None:
            return self.__dict__
        shards = [dataclasses.replace(shard, values=[]) for shard in self._shards]
        for number, index, _ in self._pieces:
            shards[number].values.append(self._batch(number, index, self.schema.names))
        return {**self.__dict__, "_client": None, "_shards": shards}


def _to_pieces(shard: object, name: str) -> tuple[list[pa.RecordBatch], _ShardSummary]:
    """Return a shard's pieces, to be stored, and its summary. This runs in a task."""
    frame = frames.as_frame(shard, name)
    schema, batch, problems = frame_batch(frame, name)
    # A slice would take all of the shard's memory with it when it is pickled.
    pieces = [compacted(piece) for piece in in_pieces(batch)]
    # The source's fingerprint goes by the shard's length and a sample of 16 rows.
    sample = batch.take(pa.array(base.evenly_spaced(len(batch), 16), pa.int64()))
    index = [str(level) for level in frame.index.names if level is not None]
    rows = list(map(len, pieces))
    return pieces, _ShardSummary(schema, problems, rows, digest_of(sample, len(batch)), index)


def _piece(*pieces: pa.RecordBatch, index: int, columns: Sequence[str]) -> pa.RecordBatch:
    """Return those of `columns` that piece `index` of a shard's `pieces` has.

    If it has none of them, its first column is returned, since a batch without any would lose its
    length.
    """
    names = pieces[index].schema.names
    return pieces[index].select([name for name in names if name in columns] or names[:1])


def _whole(
    *pieces: pa.RecordBatch, schema: pa.Schema, name: str
) -> tuple[RowLocation, pa.RecordBatch]:
    """Return the location of a shard's rows, and all its pieces as one batch of this schema."""
    table = pa.Table.from_batches([schemas.conform(each, schema, name) for each in pieces], schema)
    batch = pa.RecordBatch.from_arrays([c.combine_chunks() for c in table.columns], schema=schema)
    return RowLocation(name, range(len(batch))), batch
