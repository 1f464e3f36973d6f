"""Every row of a chain once, in stored order, beside some of its columns as they were at first.

A prediction should stand next to a user's id, not next to what `encode` has made of it. So those
columns travel with each chunk, and lose the rows that it loses. They start where the rows do: at
the source, or after the last step that makes new rows, such as `windows`.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError, suggest
from inputfns.pipeline.columns import nullable, ops
from inputfns.pipeline.columns.fields import FieldSpec, column_of, columns_of
from inputfns.pipeline.columns.layout import by_column
from inputfns.pipeline.feeds.table import counted
from inputfns.pipeline.steps.base import Chain, Step
from inputfns.pipeline.steps.chunks import Chunk
from inputfns.sources.arrays import TEXT
from inputfns.sources.base import Chunks
from inputfns.sources.schemas import map_type, takeable


class ScoredRows(NamedTuple):
    chunk: Chunk
    kept: dict[str, pa.Array]

    def gathered(self, rows: np.ndarray) -> ScoredRows:
        columns, location, *_ = self.chunk
        chunk = Chunk(columns and ops.gather(columns, rows), location and location[rows])
        return ScoredRows(
            chunk, {name: takeable(each).take(rows) for name, each in self.kept.items()}
        )


def steps_before_rows(chain: Chain) -> int:
    """Return how many steps lie before the rows that get a prediction."""
    makers = (
        at for at, step in enumerate(chain.steps, 1) if step.is_run_once and not step.keeps_or_drops
    )
    return max(makers, default=0)


def scored_rows(
    chain: Chain, keep: Sequence[str], is_raw: bool = False, piece: int | None = None
) -> Generator[ScoredRows, None, None]:
    """Yield the rows at the chain's end.

    Args:
        keep: Each is taken from the first place that has it.
        is_raw: Whether only the kept columns matter, so that a step runs only to drop rows.
        piece: Limits it to one piece of the source.
    """
    first = steps_before_rows(chain)
    start, steps = chain.up_to(first), list(chain.steps[first:])
    at_start = {name for field in start.fields for name in field.names}
    at_start |= set() if first else set(chain.start.stored_names)
    made = {field.column for step in steps for field in step.fields}
    for name in keep:
        if name not in at_start | made:
            raise InputError(
                f"{chain.name} has no column {name!r}.", suggest(name, at_start | made)
            )
        if first and name in start.id_columns:
            raise InputError(
                f"column {name!r} is encoded before {start.steps[-1].call}, so it holds ids.",
                "Encode it after that step.",
            )
        if first and start.steps[-1].looks_at_neighbours and not is_raw:
            for step in (each for each in start.steps if name in each.rewritten):
                raise InputError(
                    f"{step.title} changes column {name!r} before {start.steps[-1].call}.",
                    "To keep its stored values, have that map copy them to a new column.",
                )
    later = [name for name in keep if name not in at_start]
    while is_raw and steps and not _drops_rows(steps[-1]) and not later:
        steps.pop()
    stored = [name for name in keep if name in at_start]
    with contextlib.ExitStack() as stack:
        rows = (
            _of_steps(start, stored)
            if first
            else _of_source(chain, stored, bool(steps) or not is_raw, piece)
        )
        stream: Iterator[ScoredRows] = stack.enter_context(contextlib.closing(rows))
        for step in steps:
            stream = stack.enter_context(contextlib.closing(_through(step, stream, later)))
        yield from stream


def _drops_rows(step: Step) -> bool:
    return step.is_run_once and not step.needs_all_rows


def _of_source(
    chain: Chain, keep: Sequence[str], decodes: bool, piece: int | None
) -> Generator[ScoredRows, None, None]:
    feed, fields = chain.start, chain.start.own_fields if decodes else []
    schema = pa.schema([]) if feed.source is None else feed.source.schema
    columns = {name: column_of(name, schema) for name in keep}
    wanted = [*fields, *(FieldSpec(column, (), (), TEXT) for column in columns.values())]
    batches: Chunks = (
        feed.stored_chunks(wanted, False)
        if piece is None
        else counted(feed).piece_chunks(piece, wanted)
    )
    with contextlib.closing(batches):
        for number, (location, batch) in enumerate(batches):
            if unread := set(columns_of(wanted)) - set(batch.schema.names):
                raise InputError(
                    f"{sorted(unread)} is not read of {chain.name}.", "Add it to columns."
                )
            if len(batch):
                decoded = nullable.decode_with_nulls(batch, fields, location)
                chunk = Chunk(decoded, location, number)
                yield ScoredRows(chunk, {name: batch.column(name) for name in columns.values()})


def _of_steps(chain: Chain, keep: Sequence[str]) -> Generator[ScoredRows, None, None]:
    with contextlib.closing(chain.chunks()) as chunks:
        for chunk in chunks:
            yield ScoredRows(chunk, _taken(chunk, chain.fields, keep))


def _taken(
    chunk: Chunk, fields: Sequence[FieldSpec], names: Collection[str]
) -> dict[str, pa.Array]:
    """Return these of a chunk's columns as plain Arrow data. A struct is put together again."""

    def as_array(nest: object) -> pa.Array:
        if not isinstance(nest, dict):
            return nest
        return pa.StructArray.from_arrays(list(map(as_array, nest.values())), list(nest))

    own = [(f, c) for f, c in zip(fields, chunk.columns, strict=True) if set(f.names) & set(names)]
    arrays = [nullable.as_arrow(column) for _, column in own]
    arrays = [
        array.cast(map_type(array.type, lambda _: pa.large_utf8()))
        if field.dtype == TEXT
        else array
        for (field, _), array in zip(own, arrays, strict=True)
    ]
    return {name: as_array(each) for name, each in by_column([f for f, _ in own], arrays).items()}


def _through(
    step: Step, stream: Iterable[ScoredRows], keep: Collection[str]
) -> Generator[ScoredRows, None, None]:
    waiting: collections.deque[ScoredRows] = collections.deque()

    def chunks() -> Iterator[Chunk]:
        for rows in stream:
            if (kept := step.kept_rows(rows.chunk)) is not None:
                rows = rows.gathered(kept)
            if rows.chunk.rows:
                waiting.append(rows)
                draws = [(rows.chunk.rows, (step.before.options.seed, rows.chunk.number))]
                yield rows.chunk._replace(draws=draws)

    is_unchanged = step.is_run_once and step.fields is step.before.fields
    made = chunks() if is_unchanged else step.applied(chunks(), step.before.work(step.workers))
    with contextlib.closing(made):  # type: ignore[type-var]
        for chunk in made:
            before, kept = waiting.popleft()
            if step.serving is False:
                chunk = _without_changes(step, before, chunk)
            yield ScoredRows(chunk, _taken(chunk, step.fields, set(keep) - set(kept)) | kept)


def _without_changes(step: Step, before: Chunk, after: Chunk) -> Chunk:
    """A map that only training needs may add columns, but the others stay as a request has them."""
    pairs = zip(step.before.fields, before.columns, strict=True)
    given = {(field.name, field.dtype, field.dims): column for field, column in pairs}
    pairs = zip(step.fields, after.columns, strict=True)
    return after._replace(columns=[given.get((f.name, f.dtype, f.dims), c) for f, c in pairs])
