"""The rows that an `InputFn` delivers, as a source: each once, with ids in their own types.

Its epochs, shuffle, shard and batches play no part.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Generator, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError, suggest
from inputfns.pipeline.base import Feed
from inputfns.pipeline.columns.decode import decode
from inputfns.pipeline.columns.fields import Leaf
from inputfns.pipeline.counted import CountedFeed
from inputfns.sources.arrays import TEXT, to_arrow
from inputfns.sources.arrow import BatchesSource
from inputfns.sources.base import BaseSource, Chunks, Origin, scan
from inputfns.tensors.reader_input_fn import fields_of, read_in_python
from inputfns.tensors.rows_input_fn import feed_of
from inputfns.wals.matrices.entries import Names, checked_numbers

_PIECE_ROWS = 1 << 15


def delivered_source(input_fn: Any, names: Names, budget: int) -> BaseSource:
    """Return the input's own source if that has the rows as they are, and otherwise a copy.

    A copy reads the input once, so a stream or a random transform gives one set of rows.
    """
    if (feed := feed_of(input_fn)) is None:
        name, batches = read_in_python(input_fn)
        return _copy(name, _reader_chunks(name, batches, names), names, budget)
    leaves = feed.leaves if feed.transformer is None else feed.layout.leaves
    _require(feed.name, names, [leaf.name for leaf in leaves])
    wanted = [leaf for leaf in leaves if leaf.name in names.read]
    if not isinstance(feed, CountedFeed):
        return _copy(feed.name, _treated(feed, feed.scan(), wanted, names), names, budget)
    if feed.transformer is None and all(_is_untouched(feed, leaf) for leaf in wanted):
        return feed.source
    read = wanted if feed.transformer is None else feed.leaves
    rows = max(int(feed.block_rows(feed.row_bytes)), 1)
    chunks = scan(feed.source, list(dict.fromkeys(leaf.column for leaf in read)), rows)
    return _copy(feed.name, _treated(feed, chunks, wanted, names), names, None)


def _require(name: str, names: Names, known: Collection[str]) -> None:
    for column in names.read:
        if column not in known:
            raise InputError(
                f"the input of {name} gives no column {column!r}. {suggest(column, known)}"
            )


def _is_untouched(feed: Feed, leaf: Leaf) -> bool:
    return not leaf.path and leaf.fill is None and leaf.name not in feed.options.dtypes


def _treated(feed: Feed, chunks: Chunks, wanted: list[Leaf], names: Names) -> Chunks:
    """Apply `nulls`, `dtypes` and `transform`."""
    with contextlib.closing(chunks):
        for origin, batch in chunks:
            if not batch.num_rows:
                continue
            if feed.transformer is None:
                arrays = {leaf.name: _column(feed, batch, leaf, origin) for leaf in wanted}
            else:
                columns = feed.transformer(decode(batch, feed.leaves, origin))
                made = zip(feed.layout.leaves, columns, strict=False)  # Less the filler's weight.
                arrays = {
                    leaf.name: _as_arrow(column, leaf)
                    for leaf, column in made
                    if leaf.name in names.read
                }
            yield origin, pa.RecordBatch.from_pydict(arrays)


def _column(feed: Feed, batch: pa.RecordBatch, leaf: Leaf, origin: Origin) -> pa.Array:
    if _is_untouched(feed, leaf):
        return batch.column(leaf.column)
    return _as_arrow(decode(batch, [leaf], origin)[0], leaf)


def _as_arrow(column: Any, leaf: Leaf) -> pa.Array:
    if leaf.dims:
        raise InputError(f"column {leaf.name!r} holds lists. Give one id or number in each row.")
    if isinstance(column, np.ndarray):
        return pa.array(column)
    return column.view(pa.large_utf8()) if leaf.dtype == TEXT else column


def _reader_chunks(name: str, batches: Generator[Any, None, None], names: Names) -> Chunks:
    first = 0
    with contextlib.closing(batches):
        for batch in batches:
            found = {
                # The place in a pair of features and labels is no part of a name.
                ".".join(key for key in path if isinstance(key, str))
                or ".".join(map(str, path)): array
                for path, array in fields_of(batch)
            }
            _require(name, names, found)
            shapes = {column: found[column].shape for column in names.read}
            if len(set(shapes.values())) > 1 or len(shapes[names.row]) != 1:
                raise InputError(
                    f"{name} gave the shapes {shapes}. Give flat arrays of one length."
                )
            if rows := shapes[names.row][0]:
                arrays = {
                    column: to_arrow(column, found[column].copy(), False) for column in shapes
                }
                yield Origin(name, range(first, first + rows)), pa.RecordBatch.from_pydict(arrays)
                first += rows


def _copy(name: str, chunks: Chunks, names: Names, most_rows: int | None) -> BaseSource:
    with contextlib.closing(chunks):
        pieces = _pieces(name, chunks, names, most_rows)
        first = next(pieces, None)
        if first is None:
            raise InputError(f"{name} has no rows, or none left. Give at least one entry.")
        return BatchesSource(name, [(name, first.schema, itertools.chain([first], pieces))], False)


def _pieces(
    name: str, chunks: Chunks, names: Names, most_rows: int | None
) -> Iterator[pa.RecordBatch]:
    """Check the chunks while their origin is known, and join small ones."""
    waiting: list[pa.RecordBatch] = []
    schema, total, sent = None, 0, 0
    for origin, batch in chunks:
        checked_numbers(batch, origin, names)
        schema = schema or batch.schema
        if not batch.schema.equals(schema):
            raise InputError(
                f"the columns were of the types {list(map(str, schema.types))}, and from "
                f"{origin.at(0)} are {list(map(str, batch.schema.types))}. Keep to one type each."
            )
        waiting.append(batch)
        total += batch.num_rows
        if most_rows is not None and total > most_rows:
            raise InputError(
                f"{name} has given {total:,} rows and may never end, but WALS needs all of them. "
                "End the stream. If it does end, raise memory_budget: each byte allows one row."
            )
        if total - sent >= _PIECE_ROWS:
            yield from pa.Table.from_batches(waiting).combine_chunks().to_batches()
            waiting, sent = [], total
    if waiting:
        yield from pa.Table.from_batches(waiting).combine_chunks().to_batches()
