"""Pads lists: to a static length, or to the longest in a batch.

A static length gives every row one shape, so `pad_to_length` works on a whole block. The longest
list differs from batch to batch, so `pad_to_longest` works on one batch.
"""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.to_numpy import to_numpy
from inputfns.pipeline.options import Padded
from inputfns.sources.arrays import TEXT, aligned_empty


def pad_to_length(column: ops.Column, field: FieldSpec, form: Padded, pad: object) -> ops.Column:
    """Return the column with each row's list cut or padded to `form.length`.

    With the length 2 and the pad 0, the rows `[1, 2, 3]` and `[4]` become `[1, 2]` and `[4, 0]`. If
    `form.keep` is "last", the first becomes `[2, 3]`. Padding always goes at the end. Only the
    outermost list may vary in length.
    """
    # `inner` is the shape of one item of a list, and a cell is one number or text of a padded row.
    rows, inner = len(column), field.shape[1:]
    if isinstance(column, np.ndarray):
        values, offsets = column.reshape(-1), np.arange(rows + 1) * field.shape[0]
    else:
        values, [outer, *_] = ops.unwrap(column)
        offsets = np.arange(rows + 1) * outer[1] if isinstance(outer, tuple) else outer
    lengths = np.minimum(np.diff(offsets), form.length)
    starts = offsets[:-1] if form.keep == "first" else offsets[1:] - lengths
    size = math.prod(inner)
    cells = np.arange(form.length * size)
    # [row, cell]: where in the values each cell comes from. The pad stands behind them.
    index = np.where(cells < lengths[:, None] * size, starts[:, None] * size + cells, len(values))
    if field.is_string:
        taken = pa.concat_arrays([values, pa.array([pad], pa.large_binary())]).take(index.ravel())
        dims = rows, form.length, *inner
        return ops.wrap(taken, [(math.prod(dims[:at]), dims[at]) for at in range(1, len(dims))])
    numbers = values if isinstance(values, np.ndarray) else ops.numbers_of(values)
    out = aligned_empty(index.shape, field.dtype)
    np.append(numbers, np.array(pad, field.dtype)).take(index, out=out, mode="wrap")
    return out.reshape(rows, form.length, *inner)


def pad_to_longest(column: pa.Array, field: FieldSpec, pad: object) -> np.ndarray:
    """Return one batch as a dense array, as TensorFlow pads a ragged tensor.

    Each ragged dimension gets the length of its longest list. With the pad 0, the rows `[1, 2]` and
    `[3]` give `[[1, 2], [3, 0]]`.
    """
    values, levels = ops.unwrap(column)
    # `index` is [axis][item]: the coordinates of each item of the current level in the result.
    shape, index = [len(column)], [np.arange(len(column))]
    for level in levels:
        if isinstance(level, tuple):
            lengths, longest = np.full(*level), level[1]
        else:
            lengths, longest = np.diff(level), np.diff(level).max(initial=0)
        within = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        index = [*(np.repeat(each, lengths) for each in index), within]
        shape.append(longest)
    padded = np.empty(shape, object if field.is_string else field.dtype)
    padded.fill(pad.decode() if isinstance(pad, bytes) and field.dtype == TEXT else pad)
    padded[tuple(index)] = to_numpy(values, field)
    return padded
