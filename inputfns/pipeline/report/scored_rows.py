"""Every row of a chain once, in stored order, beside some of its columns as they were at first.

A prediction should stand next to a user's id, not next to what `encode` has made of it. So those
columns travel with each chunk, and lose the rows that it loses. They start where the rows do: at
the source, or after the last step that makes new rows, such as `windows`.

`serving/predicting.py` is the caller.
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
    """A chunk for the model, and the same rows of the columns that are kept beside it."""

    chunk: Chunk
    kept: dict[str, pa.Array]

    def gathered(self, rows: np.ndarray) -> ScoredRows:
        """Return only these rows, of both the chunk and the kept columns."""
        columns, location, *_ = self.chunk
        chunk = Chunk(columns and ops.gather(columns, rows), location and location[rows])
        return ScoredRows(
            chunk, {name: takeable(each).take(rows) for name, each in self.kept.items()}
        )


def steps_before_rows(chain: Chain) -> int:
    """Return how many steps there are up to and including the last that makes new rows.

    Its rows are the ones that get a prediction. For map, windows, filter it is 2, and for a chain
    that only keeps or drops the source's rows it is 0.
    """
    makers = (
        at for at, step in enumerate(chain.steps, 1) if step.is_run_once and not step.keeps_or_drops
    )
    return max(makers, default=0)


def scored_rows(
    chain: Chain, keep: Sequence[str], is_raw: bool = False, piece: int | None = None
) -> Generator[ScoredRows, None, None]:
    """Yield the rows at the chain's end.

    Args:
        keep: The columns to keep. Each is taken from where the rows start or, if it is not there,
            from the first step that makes it.
        is_raw: Whether only the kept columns matter, so that a step runs only to drop rows.
        piece: Limits it to one piece of the source. It is ignored if a step makes new rows.
    """
    # The rows start after `first` steps, or at the source if that is 0. `steps` are the later ones.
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
    made_later = [name for name in keep if name not in at_start]
    # Steps after the last that drops rows cannot matter, unless a kept column is made by a step.
    while is_raw and steps and not _drops_rows(steps[-1]) and not made_later:
        steps.pop()
    kept_from_start = [name for name in keep if name in at_start]
    with contextlib.ExitStack() as stack:
        rows = (
            _of_steps(start, kept_from_start)
            if first
            else _of_source(chain, kept_from_start, bool(steps) or not is_raw, piece)
        )
        stream: Iterator[ScoredRows] = stack.enter_context(contextlib.closing(rows))
        for step in steps:
            stream = stack.enter_context(contextlib.closing(_through(step, stream, made_later)))
        yield from stream


def _drops_rows(step: Step) -> bool:
    """Tell whether a step after `steps_before_rows` may drop rows. A `cache` does not."""
    return step.is_run_once and not step.needs_all_rows


def _of_source(
    chain: Chain, keep: Sequence[str], decodes: bool, piece: int | None
) -> Generator[ScoredRows, None, None]:
    """Yield the source's rows, with the kept columns as they are stored.

    If `decodes` is False, only the kept columns are read, and the chunks have no columns. A dotted
    name in `keep` keeps its whole struct. With a `piece`, only that piece is read.
    """
    feed, fields = chain.start, chain.start.own_fields if decodes else []
    schema = pa.schema([]) if feed.source is None else feed.source.schema
    columns = {name: column_of(name, schema) for name in keep}
    # The added fields only name the columns to read. They are never decoded.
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
    """Yield the rows at this chain's end, with the kept columns as they are there."""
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

    chosen = [
        (f, c) for f, c in zip(fields, chunk.columns, strict=True) if set(f.names) & set(names)
    ]
    arrays = [nullable.as_arrow(column) for _, column in chosen]
    arrays = [
        array.cast(map_type(array.type, lambda _: pa.large_utf8()))
        if field.dtype == TEXT
        else array
        for (field, _), array in zip(chosen, arrays, strict=True)
    ]
    return {
        name: as_array(each) for name, each in by_column([f for f, _ in chosen], arrays).items()
    }


def _through(
    step: Step, stream: Iterable[ScoredRows], keep: Collection[str]
) -> Generator[ScoredRows, None, None]:
    """Yield the rows after one more step, with the kept columns still beside them.

    Rows that the step drops are first taken out of both, so the step returns as many as it gets. It
    may read ahead, so the kept columns wait in a queue for its results. A column of `keep` that the
    step is the first to make joins them.
    """
    waiting: collections.deque[ScoredRows] = collections.deque()

    def chunks() -> Iterator[Chunk]:
        for rows in stream:
            if (kept := step.kept_rows(rows.chunk)) is not None:
                rows = rows.gathered(kept)
            if rows.chunk.rows:
                waiting.append(rows)
                draws = [(rows.chunk.rows, (step.before.options.seed, rows.chunk.number))]
                yield rows.chunk._replace(draws=draws)

    # A filter or a cache has nothing left to do once the rows are dropped.
    is_unchanged = step.is_run_once and step.fields is step.before.fields
    made = chunks() if is_unchanged else step.applied(chunks(), step.before.work(step.workers))
    with contextlib.closing(made):  # type: ignore[type-var]
        for chunk in made:
            before, kept = waiting.popleft()
            if step.serving is False:
                chunk = _without_changes(step, before, chunk)
            yield ScoredRows(chunk, _taken(chunk, step.fields, set(keep) - set(kept)) | kept)


def _without_changes(step: Step, before: Chunk, after: Chunk) -> Chunk:
    """Return `after` with the old values of each column that kept its name, dtype and shape.

    This is for a map that only training needs. It may add columns, but the others must stay as a
    request to the served model has them.
    """
    pairs = zip(step.before.fields, before.columns, strict=True)
    old_columns = {(field.name, field.dtype, field.dims): column for field, column in pairs}
    pairs = zip(step.fields, after.columns, strict=True)
    return after._replace(columns=[old_columns.get((f.name, f.dtype, f.dims), c) for f, c in pairs])
