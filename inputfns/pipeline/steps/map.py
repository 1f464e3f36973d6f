"""`map`, and the option `transform`: a function of the columns that keeps every row.

As the number of rows stays the same, a map is not stored. It runs on each block in every epoch,
unless a later step is run once. A map's function with an argument `rng` gets random generators
whose keys come with the chunk, so its draws do not depend on which process makes the call.
"""

from __future__ import annotations

from collections.abc import Sequence

from inputfns.errors import InputError
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.nullable import as_arrow
from inputfns.pipeline.columns.ops import Column, Columns
from inputfns.pipeline.options import Transform
from inputfns.pipeline.order.permutations import random_generator
from inputfns.pipeline.steps.base import Chain
from inputfns.pipeline.steps.chunks import Chunk, row_sizes
from inputfns.pipeline.steps.function import FunctionStep, ReturnedColumns, names_rng
from inputfns.pipeline.steps.workers import Call, MapWorkers
from inputfns.support.nests import Nest

_CALLS_A_WORKER = 4  # A chunk is cut into about so many calls for each worker process, or more.


class Map(FunctionStep):
    """Applies a function that returns as many rows as it gets.

    The constructor calls it once on a sample. That shows the result's types, about how large its
    rows are, and which columns of single values it rewrites there. `kind` is "map", or "transform"
    for that option, whose function never gets an `rng`.
    """

    def __init__(
        self,
        before: Chain,
        function: Transform,
        workers: int = 0,
        kind: str = "map",
        serving: object = None,
    ) -> None:
        self.serving = serving
        if kind == "map" and names_rng(function):
            self.rng_number = before.random_maps
        super().__init__(before, kind, function, workers)
        for name in getattr(function, "columns_with_values", ()):  # as `standardize` has
            if name in before.id_columns:
                raise InputError(
                    f"column {name!r} holds ids here, but its figures were taken of its values.",
                    f"Take column_stats after encode, or pass exclude=[{name!r}] to standardize.",
                )
        self._returned = ReturnedColumns(kind, before.fields, keeps_rows=True)
        sample = before.sample()
        batch, keys = self._returned.batch(*self.results_for(sample))
        self.naming = self._returned.learn(batch, keys, before.naming)
        self.fields = self._returned.fields
        self._sample = sample._replace(columns=self._returned.decode(batch))
        columns_before = dict(
            zip((field.name for field in before.fields), sample.columns, strict=True)
        )
        self.rewritten = [
            field.name
            for field, column in zip(self.fields, self._sample.columns, strict=True)
            if field.name in columns_before
            and not field.dims
            and not _is_equal(column, columns_before[field.name])
        ]
        self.row_bytes = row_sizes(self._sample.columns, self.fields).sum() / max(sample.rows, 1)

    def first_rows(self) -> Chunk:
        return self._sample

    def settings(self) -> None:
        """Return None, since a map keeps every row, and so may change before a resume."""
        return None

    def calls(self, chunk: Chunk, workers: MapWorkers | None) -> list[Call]:
        """Return the calls for a chunk.

        A function with `rng` gets one call for each of the chunk's `draws`. Otherwise there is one
        call for all the rows or, with workers, several for each: 800 rows and 2 workers give 8
        calls of 100 rows. The calls are smaller if the chunk exceeds the workers' budget.
        """
        [whole], rows = super().calls(chunk, workers), chunk.rows
        if self.rng_number is not None:
            calls, start = [], 0
            for size, key in chunk.draws or [(rows, ())]:
                rng = random_generator((*key, self.rng_number))
                calls.append(whole.between(start, start + size)._replace(rng=rng))
                start += size
            return calls
        if workers is None or not rows:
            return [whole]
        row_bytes = self.row_bytes + sum(map(ops.size_of, chunk.columns)) / rows
        size = max(
            int(min(rows, workers.most_bytes / row_bytes) / _CALLS_A_WORKER / workers.count), 1
        )
        return [whole.between(start, start + size) for start in range(0, rows, size)]

    def columns_of(self, chunk: Chunk, calls: Sequence[Call], results: Sequence[Nest]) -> Columns:
        return self._returned.decode(self._returned.batch(calls, results)[0])


def _is_equal(one: Column, other: Column) -> bool:
    return as_arrow(one).to_pylist() == as_arrow(other).to_pylist()
