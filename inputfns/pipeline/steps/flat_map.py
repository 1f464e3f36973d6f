"""`flat_map`: a function of the columns that may return any number of rows.

The plan needs to know how many rows there are, so the step is run once, and its result is stored.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.options import Transform
from inputfns.pipeline.steps.base import Chain
from inputfns.pipeline.steps.chunks import Chunk
from inputfns.pipeline.steps.function import FunctionStep, ReturnedColumns, untyped_columns
from inputfns.pipeline.steps.workers import Call
from inputfns.sources.base import RowLocation
from inputfns.support.nests import Nest


class FlatMap(FunctionStep):
    """Applies a function that may add or drop rows.

    The constructor calls it on the sample, and then on one chunk after another, until a result has
    rows and shows a type for every column.
    """

    is_run_once = True

    def __init__(
        self, before: Chain, function: Transform, workers: int = 0, serving: object = None
    ) -> None:
        super().__init__(before, "flat_map", function, workers)
        self.require_counted_rows()
        self.serving = serving
        self._returned = ReturnedColumns("flat_map", before.fields, keeps_rows=False)
        found = None
        with contextlib.closing(before.chunks(stores=False)) as all_rows:
            for chunk in itertools.chain([before.sample()], all_rows):
                batch, keys = self._returned.batch(*self.results_for(chunk))
                if batch.num_rows:
                    found = batch, keys
                    if not any(untyped_columns(batch)):
                        break
        if found is None:
            raise self.left_no_rows()
        self.naming = self._returned.learn(*found, before.naming)
        self.fields = self._returned.fields
        location = RowLocation(f"what {self.call} made of its first rows", range(len(found[0])))
        self._first_rows = Chunk(self._returned.decode(found[0]), location)

    def first_rows(self) -> Chunk:
        return self._first_rows

    def columns_of(self, chunk: Chunk, calls: Sequence[Call], results: Sequence[Nest]) -> Columns:
        """Return the result's columns, or none at all if it has no rows.

        An empty result is not checked against the learned types, since empty lists show none.
        """
        batch, _ = self._returned.batch(calls, results)
        return self._returned.decode(batch) if batch.num_rows else []
