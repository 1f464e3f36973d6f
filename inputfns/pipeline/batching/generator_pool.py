"""Shuffles a stream through a pool, in which only neighbours meet.

A generator cannot be counted or read out of order, so it gets this local shuffle in place of
windows. The pool's size is a number of rows, and the order depends only on that and on the key. It
does not depend on how the rows are cut into chunks, or on their sizes: if the pool takes too much
memory, its text and lists wait in scratch space.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inputfns.errors import InputError
from inputfns.pipeline.batching.chunks import read_varying, varying_buffers
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.options import Options
from inputfns.pipeline.order.permutations import Key, Permutation
from inputfns.store import budget
from inputfns.support.spill import Extent, SpillCache, scratch_name
from inputfns.support.user_warnings import warn


def shuffled(
    chunks: Generator[Columns, None, None],
    fields: Sequence[FieldSpec],
    half: int,
    key: Key,
    options: Options,
) -> Generator[Columns, None, None]:
    """Yield the same rows, shuffled through a pool of `2 * half` rows.

    Each time the pool is full, it is shuffled and its first half leaves. With `half=2`, two of the
    rows 0 to 3 leave, and the other two are shuffled with the rows 4 and 5. At the end, all that
    are left are shuffled and leave.
    """
    pool: list[Columns] = []
    rounds, count = itertools.count(), 0
    with contextlib.closing(chunks), contextlib.closing(_Overflow(fields, options)) as overflow:
        for chunk in chunks:
            pool.append(overflow.admit(chunk))
            count += len(chunk[0])
            if count >= 2 * half:
                # A large chunk fills the pool several times. Those rounds move only indices, and
                # the rows before `cut` have left.
                rows, row_order, cut = ops.join(pool), np.arange(count), 0
                while cut + 2 * half <= count:
                    order = Permutation(2 * half, (*key, next(rounds))).between(0, 2 * half)
                    row_order[cut : cut + 2 * half] = row_order[cut + order]
                    cut += half
                pool, count = [ops.gather(rows, row_order[cut:])], count - cut
                yield from overflow.release(rows, row_order[:cut])
        if count:
            order = Permutation(count, (*key, next(rounds))).between(0, count)
            yield from overflow.release(ops.join(pool), order)


class _SpilledRow(NamedTuple):
    """Where a row's text and lists lie in scratch space: their chunk, and the row within it."""

    extent: Extent
    positions: Sequence[Sequence[int]]
    row: int


class _Overflow:
    """Moves text and lists to scratch space while the pool holds too many bytes of them.

    Rows in the pool get two more columns: their size, and their number in scratch space or -1.
    """

    def __init__(self, fields: Sequence[FieldSpec], options: Options) -> None:
        self._indices = [index for index, field in enumerate(fields) if not field.is_array]
        self._fields = [fields[index] for index in self._indices]
        self._bytes_left = budget.divide(options.memory_budget).generator_pool
        self._part_bytes = max(
            2 * budget.block_bytes(options.memory_budget, True), budget.LEAST_BYTES
        )
        self._scratch, self._disk_budget, self._has_warned = (
            SpillCache(),
            options.disk_budget,
            False,
        )
        self._spilled: dict[int, _SpilledRow] = {}
        self._count = 0
        self.close = self._scratch.close

    def _spill(self, columns: Columns) -> list[_SpilledRow] | None:
        """Write the columns to scratch space, which is free again once all these rows are gone."""
        buffers, positions = varying_buffers(columns, 0)
        try:
            extent = self._scratch.put(buffers, self._disk_budget)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warn(
                    f"cannot hold decoded rows in {scratch_name()}: {error.strerror or error}. The "
                    "order stays the same, but large rows wait in memory, beyond the budget. Point "
                    "TMPDIR at a folder that has room for disk_budget."
                )
            return None
        return [_SpilledRow(extent, positions, row) for row in range(len(columns[0]))]

    def admit(self, chunk: Columns) -> Columns:
        """Return a chunk as the pool holds it, with the two extra columns.

        If it does not fit in memory, its text and lists go to scratch space, and blanks stand in
        for them. If there are no such columns, the chunk stays as it is.
        """
        if not self._indices:
            return chunk
        rows, sizes, stored = len(chunk[0]), ops.total_row_sizes(chunk), None
        if sizes.sum() > self._bytes_left and rows and self._disk_budget:
            stored = self._spill([chunk[index] for index in self._indices])
        if stored is None:
            self._bytes_left -= int(sizes.sum())
            return [*chunk, sizes, np.full(rows, -1)]
        self._spilled.update(enumerate(stored, self._count))
        self._count += rows
        columns = [*chunk, sizes, np.arange(self._count - rows, self._count)]
        for index, field in zip(self._indices, self._fields, strict=True):
            columns[index] = field.empty(rows)
        return columns

    def release(self, pool: Columns, rows: np.ndarray) -> Iterator[Columns]:
        """Yield these rows of the pool as they came, with their text and no extra columns."""
        if not self._indices:
            yield ops.gather(pool, rows)
            return
        for start, stop, _ in ops.split_by_size(pool[-2][rows], self._part_bytes):
            *columns, sizes, numbers = ops.gather(pool, rows[start:stop])
            self._bytes_left += int(sizes[numbers < 0].sum())
            if len(spilled := np.flatnonzero(numbers >= 0)):
                # The rows that are read back are appended, and then gathered in place of their
                # blanks.
                parts = [[columns[index] for index in self._indices]]
                parts += map(self._read, numbers[spilled].tolist())
                order = np.arange(len(numbers))
                order[spilled] = len(numbers) + np.arange(len(spilled))
                whole = ops.gather(ops.join(parts), order)
                for index, column in zip(self._indices, whole, strict=True):
                    columns[index] = column
            yield columns

    def _read(self, number: int) -> Columns:
        """Return the text and lists of one spilled row, and let go of its scratch space."""
        extent, positions, row = self._spilled.pop(number)
        try:
            pairs = zip(positions, self._fields, strict=True)
            return [
                read_varying(extent, field_positions, field, row, row + 1)
                for field_positions, field in pairs
            ]
        except OSError as error:
            raise InputError(
                f"cannot read rows of the generator back from scratch space: {error}.",
                "Point TMPDIR at another disk, or pass disk_budget=0.",
            ) from error
