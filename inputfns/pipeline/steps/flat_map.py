"""`flat_map`: a function of the columns that may return any number of rows."""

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
    """It learns the result's types from the first rows that show them."""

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
        """Columns without rows may be of any type, as empty lists are."""
        batch, _ = self._returned.batch(calls, results)
        return self._returned.decode(batch) if batch.num_rows else []
