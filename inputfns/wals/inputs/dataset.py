"""A matrix as the sparse tensors of `tf.contrib.factorization`.

This is what `WALSInputFn.dataset` returns, for code that wants tensors, such as a `WALSModel`.
`WALSMatrixFactorization` reads the blocks directly. Each element has a batch of rows and a batch of
columns, and each side starts again by itself when it ends.
"""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator
from itertools import pairwise

import numpy as np
import tensorflow as tf

from inputfns.tensors import bridge
from inputfns.tensors.datasets import with_our_options
from inputfns.wals.inputs.features import INPUT_COLS, INPUT_ROWS
from inputfns.wals.matrices.ids import COLS, ROWS
from inputfns.wals.matrices.matrix import Matrix

_EMPTY = (np.empty((0, 2), np.int64), np.empty(0, np.float32))


def sparse_batches(matrix: Matrix, batch_size: int | None) -> tf.data.Dataset:
    """Return batches of both sides for ever, under their true row numbers."""

    def make_pass(stop: threading.Event) -> Generator[bridge.Arrays, None, None]:
        sides = (_batches(matrix, side, batch_size) for side in (ROWS, COLS))
        for rows, cols in zip(*sides, strict=True):
            yield [*rows, *cols]

    def build(tensors: Iterator[tf.Tensor]) -> dict[str, tf.SparseTensor]:
        """Make one element of the Dataset from the four arrays that `make_pass` yields at a time.

        They are the indices and values of the rows, and then of the columns. Each tensor has the
        shape of the whole matrix, transposed for the columns, but only its batch's entries.
        """
        features = {}
        for key, shape in ((INPUT_ROWS, matrix_shape), (INPUT_COLS, matrix_shape[::-1])):
            indices, values = next(tensors), next(tensors)
            indices.set_shape([None, 2])
            values.set_shape([None])
            features[key] = tf.SparseTensor(indices, values, shape)
        return features

    matrix_shape = matrix.shape  # TensorFlow keeps `build`, which must not keep the matrix.
    dataset = bridge.stream(make_pass, _EMPTY * 2, 0, build)
    endless = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
    return with_our_options(dataset.apply(endless), sharded=matrix.shard[1] > 1)


def _batches(matrix: Matrix, side: int, batch_size: int | None) -> Iterator[bridge.Arrays]:
    """Yield the indices and values of each batch, which may lie in several blocks, for ever."""
    edges = matrix.batch_edges(side, batch_size).tolist()
    while True:
        blocks, span = matrix.blocks(side), slice(0, 0)
        for start, stop in pairwise(edges):
            parts = [_EMPTY]
            while start < stop:
                if start >= span.stop:
                    span, block = next(blocks)
                part = block.slice(start - span.start, min(stop, span.stop) - span.start)
                rows = part.entry_rows().astype(np.int64) + start
                parts.append((np.stack([rows, part.indices], axis=1), part.values))
                start += part.shape[0]
            yield [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
