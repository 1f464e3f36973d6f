"""The splits and tuple filters of a generator, which act once `cache` has counted its rows.

For a table, the feed selects rows from the source. A generator has no source to select from, so
`assembly.py` adds this step, which selects from the cached rows and stores no copy of them.
"""

from __future__ import annotations

from inputfns.pipeline.columns.selection import Selection
from inputfns.pipeline.steps.base import Chain, Step
from inputfns.pipeline.steps.chunks import Chunk, ChunkStream, decoded, regular
from inputfns.pipeline.steps.stored import Result
from inputfns.sources.base import scan


class Select(Step):
    """Keeps the cached rows that the splits and filters select. It is run as it is made."""

    is_run_once = needs_all_rows = True

    def __init__(self, before: Chain, tests: object) -> None:
        """Select the rows, by the splits and filters in the chain's options.

        `tests` is not read. It repeats those options among the step's arguments, so that the step
        is made anew when they change.
        """
        super().__init__(before, "the splits and filters")
        # The digest of which rows are kept.
        self._selection = self.result().source.digest

    def first_rows(self) -> Chunk:
        return next(self.result().chunks())

    def content_key(self) -> object:
        return self._selection

    def run(self) -> Result:
        """Return a result that reads the selected rows from that of the step before."""
        cached, fields = self.before.steps[-1].result(), [field.alone() for field in self.fields]
        source = Selection(cached.source, self.before.options, [])

        def chunks() -> ChunkStream:
            return regular(decoded(scan(source, source.schema.names), fields), fields)

        counts = [*cached.row_counts, sum(source.piece_rows)]
        return Result(source, chunks, counts, cached.digest + source.digest)
