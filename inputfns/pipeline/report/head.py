"""Shows the first rows of NumPy batches as a DataFrame.

`InputFn.head` passes real batches, so the table shows what a model would get.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator

import numpy as np
import pandas as pd

from inputfns.errors import InputError
from inputfns.pipeline.columns.layout import named_columns
from inputfns.pipeline.options import WEIGHT
from inputfns.support.nests import Nest


def first_rows(
    batches: Generator[Nest, None, None],
    specs: Nest,
    rows: int,
    label: str,
    filler_weight: float | None = None,
) -> pd.DataFrame:
    """Return the first so many rows of the batches, and close their generator.

    Args:
        specs: Name the columns if there is no batch at all.
        label: The name for a label that is in no dict.
        filler_weight: If given, the rows with exactly this weight are filler, and are left out.
    """
    frames = []
    with contextlib.closing(batches):
        while rows and (batch := next(batches, None)) is not None:
            frame = _frame({name: array for _, name, array in named_columns(batch, label)})
            if filler_weight is not None:
                # Bits are compared, since filler may weigh -0.0 where a real row weighs 0.0.
                bits = frame[WEIGHT].to_numpy().view(np.int32)
                frame = frame[bits != np.float32(filler_weight).view(np.int32)]
            frames.append(frame[:rows])
            rows -= len(frames[-1])
    if not frames:
        return pd.DataFrame(columns=[name for _, name, _ in named_columns(specs, label)])
    return pd.concat(frames, ignore_index=True)


def _frame(arrays: dict[str, np.ndarray]) -> pd.DataFrame:
    """Return one batch as a DataFrame.

    A column with more dimensions has an array in each cell. A scalar, which only a reader's batch
    may hold, is repeated in each row.
    """
    if len({len(array) for array in arrays.values() if array.ndim}) > 1:
        shapes = {name: array.shape for name, array in arrays.items()}
        raise InputError(
            f"the arrays of a batch differ in length, so they make no table: {shapes}.",
            "Look at next(fn.as_numpy_iterator()) instead.",
        )
    rows = max((len(array) for array in arrays.values() if array.ndim), default=1)
    cells = {
        name: np.fromiter(array, object, rows) if array.ndim > 1 else np.broadcast_to(array, rows)
        for name, array in arrays.items()
    }
    return pd.DataFrame(cells)
