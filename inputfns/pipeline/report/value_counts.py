"""Counts each distinct value of some columns: exactly, in one pass, and in bounded memory.

Vocabularies are built from these counts. The columns share a part of `memory_budget` evenly, and
counts that outgrow their share go to scratch space. Values with equal counts are sorted by value,
so the result depends neither on the budget nor on the order of the rows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError, suggest
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.decode import present_values
from inputfns.pipeline.columns.encoding import Encoder, places_of
from inputfns.pipeline.columns.fields import FieldSpec, require_encodable
from inputfns.pipeline.columns.hashing import hash_values
from inputfns.pipeline.one_input import OneInput
from inputfns.pipeline.report.scan import scan
from inputfns.store import budget
from inputfns.support.spill import SpillFile, required_space
from inputfns.support.threads import one_ahead

_PARTITION_BITS = 8  # The top bits of a value's hash choose one of 256 partitions.
_COMMONEST_FIRST = [("count", "descending"), ("value", "ascending")]


class Limits(NamedTuple):
    """Which of a column's values are wanted."""

    min_count: int
    max_size: int | None
    """The most values to find, beside those that are `known`."""
    known: Encoder | None = None
    """Its values are counted whatever the limits."""


def count_values(
    pipeline: Pipeline, limits: Mapping[str, Limits]
) -> dict[str, tuple[FieldSpec, pa.Table]]:
    """Return each column's field, and its `value`s and their `count`s.

    Those of the known values that occur come first, in no set order. The others that are within the
    limits follow, commonest first.
    """
    share = budget.divide(pipeline.options.memory_budget).value_counts
    most_bytes = max(share // len(limits), budget.LEAST_BYTES)
    with contextlib.ExitStack() as stack:
        counters = {name: stack.enter_context(_Counter(most_bytes)) for name in limits}
        for chain in pipeline.inputs:
            points = {name: _where_to_count(chain, name) for name in limits}
            for point in dict.fromkeys(points.values()):
                names = [name for name in limits if points[name] is point]
                chunks = one_ahead(scan(point, "Counting values", names, keep_codes=True))
                for location, batch, fields in stack.enter_context(contextlib.closing(chunks)):
                    for name, field in fields.items():
                        counters[name].add(present_values(batch, field, location))
        found = {name: next(f for f in points[name].fields if f.name == name) for name in limits}
        return {name: (f, counters[name].top(f, limits[name])) for name, f in found.items()}


def _where_to_count(chain: OneInput, name: str) -> OneInput:
    """Return the part of the chain at whose end the column's values are counted.

    That is the whole chain or, if the column is encoded, the steps before the one that encodes it.
    Any `encode` steps at the end of that part are left off too.
    """
    count = len(chain.steps)
    if name in chain.id_columns:
        count = max(at for at, step in enumerate(chain.steps) if name in step.vocabularies)
    while count and chain.steps[count - 1].only_encodes:  # So all columns share one pass.
        count -= 1
    point = chain.up_to(count)
    fields = {field.name: field for field in point.fields}
    if name not in fields:
        raise InputError(
            f"the input of {chain.name} gives no column {name!r}.", suggest(name, fields)
        )
    require_encodable(fields[name])
    return point


class _Counter(contextlib.AbstractContextManager):
    """Counts in memory while the distinct values fit.

    Beyond that, partial counts go to scratch space in partitions by hash. All the counts of one
    value are then in one partition, and each partition is summed alone.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._tables: list[pa.Table] = []
        self._bytes = 0
        self._texts: pa.Array | None = None
        self._text_counts = np.zeros(0, np.int64)
        """The counts for the latest dictionary, which the chunks of a row group share."""
        self._file: SpillFile | None = None
        # For each partition: the position and size of each of its batches in the file.
        self._partitions: list[list[tuple[int, int]]] = [[] for _ in range(1 << _PARTITION_BITS)]

    def __exit__(self, *error: object) -> None:
        if self._file is not None:
            self._file.close()

    def add(self, values: pa.Array) -> None:
        """Count some values. Coded text is counted by code, until its dictionary changes.

        `_texts` is the latest dictionary, and `_text_counts` has a count for each of its codes.
        """
        if not ops.is_coded(values):
            distinct_values, counts = pc.value_counts(values).flatten()
            self._keep(pa.table({"value": distinct_values, "count": counts}))
            return
        codes, texts = ops.codes_of(values)
        if self._texts is None or not texts.equals(self._texts):
            self._end_dictionary()
            self._texts, self._text_counts = texts, np.zeros(len(texts), np.int64)
        self._text_counts += np.bincount(codes, minlength=len(texts))

    def _end_dictionary(self) -> None:
        """Turn the counts by code into a table of partial counts, and forget the dictionary."""
        if self._texts is not None:
            table = pa.table({"value": self._texts, "count": self._text_counts})
            self._keep(table.filter(pa.array(self._text_counts > 0)))
            self._texts = None

    def _keep(self, table: pa.Table) -> None:
        """Hold a table of partial counts.

        Once the tables outgrow the budget, they are summed into one. If that still takes more than
        half of the budget, it goes to scratch space.
        """
        self._tables.append(table)
        self._bytes += table.nbytes
        if self._bytes > self._most_bytes:
            self._tables = [_summed(self._tables)]
            self._bytes = self._tables[0].nbytes
            if self._bytes > self._most_bytes // 2:
                self._spill()

    def _spill(self) -> None:
        """Move the counts in memory to scratch space, as one batch for each partition."""
        table = pa.concat_tables(self._tables).combine_chunks()
        self._tables, self._bytes = [], 0
        hashes = hash_values(table["value"].chunk(0)) >> np.uint64(64 - _PARTITION_BITS)
        numbers = hashes.astype(np.uint8)
        [batch] = table.take(np.argsort(numbers, kind="stable")).to_batches()
        self._schema, start = batch.schema, 0
        with required_space("the counts of a vocabulary", ", or raise memory_budget"):
            self._file = self._file or SpillFile()
            for extents, rows in zip(self._partitions, np.bincount(numbers).tolist(), strict=False):
                data = memoryview(batch.slice(start, rows).serialize()).cast("B")
                extents.append((self._file.append([data]), len(data)))
                start += rows

    def _sums(self) -> Iterator[pa.Table]:
        """Yield tables of final counts, which have no value in common."""
        self._end_dictionary()
        if self._file is None:
            yield from [_summed(self._tables)] if self._tables else []
            return
        if any(map(len, self._tables)):
            self._spill()
        for extents in filter(None, self._partitions):
            buffers = [np.empty(size, np.uint8) for _, size in extents]
            for (position, _), buffer in zip(extents, buffers, strict=True):
                self._file.read(position, [buffer.data])
            batches = [pa.ipc.read_record_batch(pa.py_buffer(b), self._schema) for b in buffers]
            yield _summed([pa.Table.from_batches(batches)])

    def top(self, field: FieldSpec, limits: Limits) -> pa.Table:
        """Return the counts of the known values, then of the commonest others within the limits.

        The candidates are cut back to `max_size` whenever there are more than twice as many.
        """
        kind, most = pa.large_binary() if field.is_string else pa.int64(), limits.max_size
        kept, known = [pa.schema({"value": kind, "count": pa.int64()}).empty_table()], []
        for table in self._sums():
            if limits.known is not None:
                is_known = places_of(limits.known, table["value"].combine_chunks()) > 0
                known.append(table.filter(is_known))
                table = table.filter(~is_known)
            kept.append(table.filter(pc.greater_equal(table["count"], limits.min_count)))
            if most is not None and sum(map(len, kept)) > 2 * most:
                kept = [_commonest(kept, most)]
        return pa.concat_tables([*known, _commonest(kept, most)])


def _summed(tables: Sequence[pa.Table]) -> pa.Table:
    """Return one table with each value once, and the sum of its counts.

    Arrow's `group_by` would do the same, but is several times slower on large text.
    """
    table = pa.concat_tables(tables).combine_chunks()
    values = table["value"].combine_chunks().dictionary_encode()
    sums = np.zeros(len(values.dictionary), np.int64)
    np.add.at(sums, values.indices.to_numpy(), table["count"].to_numpy())
    return pa.table({"value": values.dictionary, "count": sums})


def _commonest(tables: list[pa.Table], most: int | None) -> pa.Table:
    """Return the `most` commonest values of the tables, or for None all, commonest first.

    The list is emptied, so that the rows are not held three times.
    """
    table = pa.concat_tables(tables).combine_chunks()
    tables.clear()
    return table.take(pc.sort_indices(table, _COMMONEST_FIRST)[:most])
