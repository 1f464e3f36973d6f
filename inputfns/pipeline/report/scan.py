"""Reads every row of a chain once, in order, for statistics, vocabularies and WALS.

There is no plan, shuffle, shard or batch here. The rows come from the last stored result, or else
the source, and go through the steps that a pass would run on each block. They are yielded as Arrow
data, beside the fields that decode it, so that each caller can treat nulls in its own way.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Collection, Generator, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.pipeline.columns import nullable
from inputfns.pipeline.columns.decode import decode, find_nulls, rows_with_null
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.ops import Column
from inputfns.pipeline.one_input import OneInput
from inputfns.pipeline.steps.chunks import Chunk
from inputfns.sources.base import Chunks, RowLocation, with_progress


class ScannedRows(NamedTuple):
    """Some rows of a scan, and what it takes to decode them."""

    location: RowLocation
    batch: pa.RecordBatch
    """The rows before they are decoded."""
    fields: dict[str, FieldSpec]
    """By name, those that decode the batch."""

    def columns(self, allow_nulls: bool = False) -> dict[str, Column]:
        """Return the decoded columns by name. With `allow_nulls`, an unfilled null is a blank."""
        fields = [f.with_blank_fill() if allow_nulls else f for f in self.fields.values()]
        return dict(zip(self.fields, decode(self.batch, fields, self.location), strict=True))


def scan(
    chain: OneInput,
    task: str,
    names: Collection[str],
    left_out: collections.Counter[str] | None = None,
    keep_codes: bool = False,
) -> Generator[ScannedRows, None, None]:
    """Yield these columns as they are at the chain's end.

    If no step runs on each block, no other column is read.

    Args:
        task: The title of the progress bar.
        left_out: If given, a row with an unfilled null does not reach the steps that run on each
            block, and the nulls before those steps are counted in it, by field. Columns that one
            of those steps encodes are exempt, since a null has an id.
        keep_codes: Whether text may stay dictionary-encoded, where there are no such steps.
    """
    # With no field `nullable`, the feed adds no masks of nulls: they stay in the Arrow batches.
    feed = chain.own_feed.under(dataclasses.replace(chain.demands, nullable=()))
    if not chain.block_steps:
        fields = {field.name: field for field in feed.fields if field.name in names}
        stored = feed.stored_chunks(list(fields.values()), keep_codes)
        with contextlib.closing(with_progress(stored, feed.num_rows, task)) as batches:
            yield from (ScannedRows(location, batch, fields) for location, batch in batches)
        return
    encoded_later = chain.demands.encode_later
    strict = [
        field for field in feed.fields if field.fill is None and field.name not in encoded_later
    ]

    def chunks(batches: Chunks) -> Iterator[Chunk]:
        """Decode the batches. With `left_out`, rows with a null in a `strict` field are dropped."""
        for number, (location, batch) in enumerate(batches):
            if left_out is not None:
                counted = (field for field in feed.fields if field.name not in encoded_later)
                left_out.update({field.name: find_nulls(batch, field)[0] for field in counted})
                kept = np.flatnonzero(~rows_with_null(batch, strict))
                if len(kept) < len(batch):
                    location, batch = location[kept], batch.take(kept)
            if len(batch):
                columns = nullable.decode_with_nulls(batch, feed.fields, location)
                yield Chunk(columns, location, draws=[(len(batch), (chain.options.seed, number))])

    indices = [at for at, field in enumerate(chain.fields) if field.name in names]
    fields = {chain.fields[at].name: chain.fields[at].alone() for at in indices}
    stored = with_progress(feed.stored_chunks(feed.fields, False), feed.num_rows, task)
    work = chain.work()._replace(chunk_bytes=feed.block_bytes)
    with (
        contextlib.closing(stored),
        contextlib.closing(chain.after_block_steps(chunks(stored), work)) as made,
    ):
        for columns, location, *_ in made:
            assert location is not None
            batch = nullable.as_batch([columns[at] for at in indices], list(fields.values()))
            yield ScannedRows(location, batch, fields)
