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
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.columns.decode import decode
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.counted import CountedPipeline
from inputfns.sources.arrays import TEXT, to_arrow
from inputfns.sources.arrow import BatchesSource
from inputfns.sources.base import BaseSource, Chunks, RowLocation, scan
from inputfns.support.nests import flatten_with_paths
from inputfns.tensors.reader_input_fn import read_in_python
from inputfns.tensors.rows_input_fn import pipeline_of
from inputfns.wals.matrices.entries import Names, checked_numbers

_PIECE_ROWS = 1 << 15


def delivered_source(input_fn: Any, names: Names, budget: int) -> BaseSource:
    """Return the input's own source if that has the rows as they are, and otherwise a copy.

    A copy reads the input once, so a stream or a random transform gives one set of rows.
    """
    if (pipeline := pipeline_of(input_fn)) is None:
        name, batches = read_in_python(input_fn)
        return _copy(name, _reader_chunks(name, batches, names), names, budget)
    fields = pipeline.fields if pipeline.transformer is None else pipeline.layout.fields
    _require(pipeline.name, names, [field.name for field in fields])
    wanted = [field for field in fields if field.name in names.read]
    if not isinstance(pipeline, CountedPipeline):
        return _copy(
            pipeline.name, _treated(pipeline, pipeline.scan(), wanted, names), names, budget
        )
    if pipeline.transformer is None and all(_is_untouched(pipeline, field) for field in wanted):
        return pipeline.source
    read = wanted if pipeline.transformer is None else pipeline.fields
    rows = max(int(pipeline.block_rows(pipeline.row_bytes)), 1)
    chunks = scan(pipeline.source, list(dict.fromkeys(field.column for field in read)), rows)
    return _copy(pipeline.name, _treated(pipeline, chunks, wanted, names), names, None)


def _require(name: str, names: Names, known: Collection[str]) -> None:
    for column in names.read:
        if column not in known:
            raise InputError(
                f"the input of {name} gives no column {column!r}.", suggest(column, known)
            )


def _is_untouched(pipeline: Pipeline, field: FieldSpec) -> bool:
    return not field.path and field.fill is None and field.name not in pipeline.options.dtypes


def _treated(pipeline: Pipeline, chunks: Chunks, wanted: list[FieldSpec], names: Names) -> Chunks:
    """Apply `nulls`, `dtypes` and `transform`."""
    with contextlib.closing(chunks):
        for location, batch in chunks:
            if not batch.num_rows:
                continue
            if pipeline.transformer is None:
                arrays = {field.name: _column(pipeline, batch, field, location) for field in wanted}
            else:
                columns = pipeline.transformer(decode(batch, pipeline.fields, location))
                made = zip(
                    pipeline.layout.fields, columns, strict=False
                )  # Less the filler's weight.
                arrays = {
                    field.name: _as_arrow(column, field)
                    for field, column in made
                    if field.name in names.read
                }
            yield location, pa.RecordBatch.from_pydict(arrays)


def _column(
    pipeline: Pipeline, batch: pa.RecordBatch, field: FieldSpec, location: RowLocation
) -> pa.Array:
    if _is_untouched(pipeline, field):
        return batch.column(field.column)
    return _as_arrow(decode(batch, [field], location)[0], field)


def _as_arrow(column: Any, field: FieldSpec) -> pa.Array:
    if field.dims:
        raise InputError(
            f"column {field.name!r} holds lists.", "Give one id or number in each row."
        )
    if isinstance(column, np.ndarray):
        return pa.array(column)
    return column.view(pa.large_utf8()) if field.dtype == TEXT else column


def _reader_chunks(name: str, batches: Generator[Any, None, None], names: Names) -> Chunks:
    first = 0
    with contextlib.closing(batches):
        for batch in batches:
            found = {
                # The place in a pair of features and labels is no part of a name.
                ".".join(key for key in path if isinstance(key, str))
                or ".".join(map(str, path)): array
                for path, array in flatten_with_paths(batch)
            }
            _require(name, names, found)
            shapes = {column: found[column].shape for column in names.read}
            if len(set(shapes.values())) > 1 or len(shapes[names.row]) != 1:
                raise InputError(
                    f"{name} gave the shapes {shapes}.", "Give flat arrays of one length."
                )
            if rows := shapes[names.row][0]:
                arrays = {
                    column: to_arrow(column, found[column].copy(), False) for column in shapes
                }
                yield (
                    RowLocation(name, range(first, first + rows)),
                    pa.RecordBatch.from_pydict(arrays),
                )
                first += rows


def _copy(name: str, chunks: Chunks, names: Names, most_rows: int | None) -> BaseSource:
    with contextlib.closing(chunks):
        pieces = _pieces(name, chunks, names, most_rows)
        first = next(pieces, None)
        if first is None:
            raise InputError(f"{name} has no rows, or none left.", "Give at least one entry.")
        return BatchesSource(name, [(name, first.schema, itertools.chain([first], pieces))], False)


def _pieces(
    name: str, chunks: Chunks, names: Names, most_rows: int | None
) -> Iterator[pa.RecordBatch]:
    """Check the chunks while their origin is known, and join small ones."""
    waiting: list[pa.RecordBatch] = []
    schema, total, sent = None, 0, 0
    for location, batch in chunks:
        checked_numbers(batch, location, names)
        schema = schema or batch.schema
        if not batch.schema.equals(schema):
            raise InputError(
                f"the columns were of the types {list(map(str, schema.types))}, and from "
                f"{location.at(0)} are {list(map(str, batch.schema.types))}.",
                "Keep to one type each.",
            )
        waiting.append(batch)
        total += batch.num_rows
        if most_rows is not None and total > most_rows:
            raise InputError(
                f"{name} has given {total:,} rows and may never end, but WALS needs all of them.",
                "End the stream. If it does end, raise memory_budget: each byte allows one row.",
            )
        if total - sent >= _PIECE_ROWS:
            yield from pa.Table.from_batches(waiting).combine_chunks().to_batches()
            waiting, sent = [], total
    if waiting:
        yield from pa.Table.from_batches(waiting).combine_chunks().to_batches()
