"""`filter` with a function: keeps the rows for which it gives True.

The plan needs to know how many rows there are, so the step is run once, and its result is stored.
Filters that are tuples or expressions are applied by `columns/selection.py` instead.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from inputfns.errors import InputError
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.options import Transform
from inputfns.pipeline.steps.base import Chain
from inputfns.pipeline.steps.chunks import Chunk
from inputfns.pipeline.steps.function import FunctionStep
from inputfns.pipeline.steps.workers import Call
from inputfns.support.nests import Nest


class Filter(FunctionStep):
    """Keeps the rows for which a function gives True. The constructor tries it on the sample."""

    is_run_once = keeps_or_drops = True

    def __init__(self, before: Chain, function: Transform) -> None:
        super().__init__(before, "filter", function)
        self.require_counted_rows()
        if (sample := before.sample()).rows:  # A mistake should show now, not at the first batch.
            self.columns_of(sample, *self.results_for(sample))

    def columns_of(self, chunk: Chunk, calls: Sequence[Call], results: Sequence[Nest]) -> Columns:
        return ops.gather(chunk.columns, self._rows(chunk, results))

    def kept_rows(self, chunk: Chunk) -> np.ndarray:
        return self._rows(chunk, self.results_for(chunk)[1])

    def _rows(self, chunk: Chunk, results: Sequence[Nest]) -> np.ndarray:
        """Return the indices of the rows to keep. The function must have given one bool a row."""
        is_kept = np.asarray(results[0])
        if is_kept.dtype == object and all(isinstance(x, (bool, np.bool_)) for x in is_kept.flat):
            is_kept = is_kept.astype(bool)
        if is_kept.dtype != bool or is_kept.shape != (chunk.rows,):
            raise InputError(
                f"{self.title} was given {chunk.rows:,} rows, and returned {is_kept.dtype} of the "
                f"shape {is_kept.shape}.",
                "Return True or False for each row, as in lambda c: c['price'] > 0.",
            )
        return np.flatnonzero(is_kept)
