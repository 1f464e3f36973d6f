"""The rows that an `InputFn` delivers, as a source: each once, with ids in their own types.

Its epochs, shuffle, shard and batches play no part. WALS may read a table twice, for its ids and
for its entries, and both readings must give the same rows. So unless the input passes on its
source's rows unchanged, they are read once and copied.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError, suggest
from inputfns.input_fn import reader_of, rows_pipeline
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.ops import Column
from inputfns.pipeline.reader import ReaderPipeline
from inputfns.pipeline.report.scan import scan
from inputfns.sources.arrays import TEXT, to_arrow
from inputfns.sources.arrow.batches import BatchesSource
from inputfns.sources.base import BaseSource, Chunks, RowLocation
from inputfns.support.nests import dotted, flatten_with_paths
from inputfns.support.threads import NOT_READY
from inputfns.wals.matrices.entries import ColumnNames, checked_numbers

_PIECE_ROWS = 1 << 15


def delivered_source(fn: object, names: ColumnNames, budget: int) -> BaseSource:
    """Return the input's own source if that has the rows as they are, and otherwise a copy.

    A copy reads the input once, so a stream or a random transform gives one set of rows.

    An input whose rows are not counted may be endless, and is refused after `budget` rows. That is
    the argument `memory_budget`, so each of its bytes allows one row.
    """
    if (reader := reader_of(fn)) is not None:
        return _copy(reader.name, _reader_chunks(reader, names), names, budget)
    pipeline = rows_pipeline(fn, "wals_input_fn", "")
    fields = {field.name: field for field in pipeline.layout.given}
    _require(pipeline.name, names, fields)
    wanted = [field for field in fields.values() if field.name in names.used]
    first = pipeline.inputs[0]
    is_as_stored = pipeline.shares is None and first.is_as_stored(names.used)
    if is_as_stored and first.start.source is not None and not first.start.has_workers:
        return first.start.source
    most_rows = None if first.is_counted else budget
    return _copy(pipeline.name, _chunks(pipeline, wanted), names, most_rows)


def _require(name: str, names: ColumnNames, known: Collection[str]) -> None:
    for column in names.used:
        if column not in known:
            raise InputError(
                f"the input of {name} gives no column {column!r}.", suggest(column, known)
            )


def _chunks(pipeline: Pipeline, wanted: list[FieldSpec]) -> Chunks:
    """Yield the wanted columns of every row of a pipeline, as Arrow batches.

    A column that no option changes keeps its stored type, so a date stays a date.
    """
    inputs, names = pipeline.inputs, [field.name for field in wanted]
    as_stored = [
        name for name in names if all(one_input.is_as_stored([name]) for one_input in inputs)
    ]
    for one_input in inputs:
        with contextlib.closing(scan(one_input, "Reading entries", names)) as scanned:
            for rows in (rows for rows in scanned if len(rows.batch)):
                columns = rows.columns()
                arrays = {
                    field.name: rows.batch.column(field.column)
                    if field.name in as_stored
                    else _as_arrow(columns[field.name], field)
                    for field in wanted
                }
                yield rows.location, pa.RecordBatch.from_pydict(arrays)


def _as_arrow(column: Column, field: FieldSpec) -> pa.Array:
    if field.dims:
        raise InputError(
            f"column {field.name!r} holds lists.", "Give one id or number in each row."
        )
    if isinstance(column, np.ndarray):
        return pa.array(column)
    return column.view(pa.large_utf8()) if field.dtype == TEXT else column


def _reader_chunks(pipeline: ReaderPipeline, names: ColumnNames) -> Chunks:
    """Yield the named arrays of each of a reader's batches, as an Arrow batch."""
    name, first = pipeline.name, 0
    with contextlib.closing(pipeline.unchecked_batches()) as batches:
        for batch in batches:
            if batch is NOT_READY:
                continue
            found = {
                # Whether it is among the features or the labels is no part of a column's name.
                dotted(tuple(key for key in path if isinstance(key, str)) or path): array
                for path, array in flatten_with_paths(batch)
            }
            _require(name, names, found)
            shapes = {column: found[column].shape for column in names.used}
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


def _copy(name: str, chunks: Chunks, names: ColumnNames, most_rows: int | None) -> BaseSource:
    """Return a source that holds a copy of the chunks. It raises after `most_rows`, if given."""
    with contextlib.closing(chunks):
        pieces = _pieces(name, chunks, names, most_rows)
        first = next(pieces, None)
        if first is None:
            raise InputError(f"{name} has no rows, or none left.", "Give at least one entry.")
        return BatchesSource(name, [(name, first.schema, itertools.chain([first], pieces))], False)


def _pieces(
    name: str, chunks: Chunks, names: ColumnNames, most_rows: int | None
) -> Iterator[pa.RecordBatch]:
    """Yield the chunks joined into pieces of at least _PIECE_ROWS rows, apart from the last.

    Each chunk is checked first, while an error can still name where its rows came from.
    """
    waiting: list[pa.RecordBatch] = []
    schema, total, sent = None, 0, 0  # The rows that have been read, and those yielded.
    for location, batch in chunks:
        checked_numbers(batch, location, names)
        schema = schema or batch.schema
        if not batch.schema.equals(schema):
            raise InputError(
                f"the columns were of the types {list(map(str, schema.types))}, and from "
                f"{location.at(0)} are {list(map(str, batch.schema.types))}.",
                "Keep to one type each.",
                path=location.path,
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
