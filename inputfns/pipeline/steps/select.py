"""The splits and tuple filters of a generator, which act once `cache` has counted its rows."""

from __future__ import annotations

from inputfns.pipeline.columns.selection import Selection
from inputfns.pipeline.steps.base import Chain, Step
from inputfns.pipeline.steps.chunks import Chunk, ChunkStream, decoded, regular
from inputfns.pipeline.steps.stored import Result
from inputfns.sources.base import scan


class Select(Step):
    is_run_once = needs_all_rows = True

    def __init__(self, before: Chain, tests: object) -> None:
        """`tests` are those of the chain's options. With others, the step is made anew."""
        super().__init__(before, "the splits and filters")
        self._selection = self.result().source.digest

    def first_rows(self) -> Chunk:
        return next(self.result().chunks())

    def content_key(self) -> object:
        return self._selection

    def run(self) -> Result:
        cached, fields = self.before.steps[-1].result(), [field.alone() for field in self.fields]
        source = Selection(cached.source, self.before.options, [])

        def chunks() -> ChunkStream:
            return regular(decoded(scan(source, source.schema.names), fields), fields)

        counts = [*cached.row_counts, sum(source.piece_rows)]
        return Result(source, chunks, counts, cached.digest + source.digest)
