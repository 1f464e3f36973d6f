"""Cuts a pipeline's blocks into NumPy batches, as `tensors/blocks.py` cuts them into tensors.

This is the way out of a pipeline that needs no TensorFlow. A prefetcher's thread makes the blocks,
and the caller's thread cuts them. Closing the generator stops that thread and ends the pass.
"""

from __future__ import annotations

import atexit
import functools
import itertools
import threading
from collections.abc import Generator, Iterator

import numpy as np

from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.base import BLOCKS_AHEAD, Block, Pipeline
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.layout import Layout
from inputfns.pipeline.columns.padding import pad_to_longest
from inputfns.pipeline.columns.to_numpy import to_numpy
from inputfns.support.nests import Nest, flatten, pack_like
from inputfns.support.threads import NOT_READY, Prefetcher


def batches(
    pipeline: Pipeline, assignment: Assignment, read_ahead: bool = True, pass_number: int = 0
) -> Generator[Nest, None, None]:
    """Yield one pass. Each array is a copy, which its user may change or keep."""
    stop = threading.Event()
    blocks = Prefetcher(
        pipeline.blocks(assignment, pass_number, stop), BLOCKS_AHEAD if read_ahead else 0, stop
    )
    atexit.register(blocks.close)  # A thread that is in Arrow during shutdown aborts the process.
    unregister = atexit.unregister  # The module may be gone by the time that this pass is dropped.
    try:
        while (block := blocks.get()) is not None:
            if block is not NOT_READY:
                yield from cut(block, pipeline.layout, assignment.for_keras)
    finally:
        unregister(blocks.close)
        blocks.close()


def cut(block: Block, layout: Layout, for_keras: bool) -> Iterator[Nest]:
    """Yield the batches of one block."""
    # `element` has the structure of a batch, with a column's index in place of each array.
    fields, element = layout.fields, layout.element(for_keras)
    delivered, pads = flatten(element), layout.pads
    size = len(block.columns[0]) // block.batches
    for start in range(0, size * block.batches, size):
        arrays = [
            None
            if index is None
            else _to_array(
                block.columns[index][start : start + size], fields[index], pads.get(index)
            )
            for index in delivered
        ]
        yield pack_like(element, arrays)


class NumberedBatches:
    """Gives a batch by its number, or None after the last.

    It lets a worker process serve a pass, one call for each batch. Consecutive numbers go on with
    the open pass. Any other number opens the pass again and reads up to that batch, which is slow.
    """

    def __init__(self, pipeline: Pipeline, assignment: Assignment, pass_number: int) -> None:
        self._open = functools.partial(batches, pipeline, assignment, pass_number=pass_number)
        self._next: int | None = None

    def __call__(self, index: int) -> Nest:
        if index != self._next:
            self._batches = itertools.islice(self._open(), index, None)
        self._next = index + 1
        return next(self._batches, None)


def _to_array(column: ops.Column, field: FieldSpec, pad: object) -> np.ndarray:
    """Return one batch of a column. Lists that have a `pad` are padded to the batch's longest."""
    if pad is None or None not in field.dims:
        return to_numpy(column, field)
    return pad_to_longest(column, field, pad)
