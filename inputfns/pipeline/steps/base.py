"""The one interface of a step, and the chain that steps make.

A step wraps the chain before it. Its constructor checks its arguments against that chain's
`fields`, and sets its own. Its `apply` turns one chunk of rows into columns. That is all that most
steps define. Where it runs follows from `is_run_once`:

- A step that adds or drops rows, and a `cache`, runs once, on all the rows in their stored order.
  The steps before it run with it. Its result is stored and counted, and the rest of the chain reads
  that as it would read a table.
- The steps after the last of those run on each block of batches, after the shuffle, in every epoch.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from inputfns.errors import InputError, add_note, suggest
from inputfns.pipeline.columns.encoding import Encoder
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.layout import Naming
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.feeds.base import Feed
from inputfns.pipeline.options import Recipe
from inputfns.pipeline.steps.chunks import (
    CHUNK_BYTES,
    SAMPLE_ROWS,
    Chunk,
    ChunkStream,
    decoded,
    recut,
    regular,
)
from inputfns.pipeline.steps.stored import Result, StoredRows
from inputfns.sources.base import RowLocation
from inputfns.store import budget
from inputfns.support.processes import IdlePools
from inputfns.support.progress import pass_progress
from inputfns.support.threads import ForkSafeLock

if TYPE_CHECKING:
    from typing_extensions import Self

Tallies = Mapping[int, collections.Counter[int]]
"""By a chunk's number, and then by a number of steps: the chunk's rows after those steps."""


class Work(NamedTuple):
    """What a step needs to know of the pass or the scan that it is part of.

    Attributes:
        stop: Is set when the pass ends early.
        most_bytes: How much memory the step's calls to worker processes may hold.
        chunk_bytes: About how large a chunk is.
        idle_pools: Keeps worker processes between passes, if given.
    """

    stop: threading.Event
    most_bytes: int
    chunk_bytes: int = CHUNK_BYTES
    idle_pools: IdlePools | None = None


class _StepMemory:
    """What the copies of a step have in common: its sample and its stored result.

    A pickled copy has neither, and has to run the step again. It keeps the result's digest, to
    check that the same rows come out.
    """

    def __init__(self) -> None:
        self.lock = ForkSafeLock()
        self.sample: Chunk | None = None
        self.result: Result | None = None
        self.digest: str | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "sample": None, "result": None}


class Step:
    """One link of a chain.

    Attributes:
        before: The chain up to this step.
        recipe: The class and the arguments that made it. `assembly.py` sets it.
        call: How the user wrote it, such as "filter(is_long)". By default a resume record and a
            keyed cache know the step by this alone.
        fields: The columns that it gives.
        naming: Their keys, where those are not their names.
        vocabularies: By column, those whose ids it brings into the chain.
        takes_nulls: The columns in which it has a use for a null. Text need not be listed.
        row_bytes: About how large its rows are, if they may be larger than those before.
        workers: How many processes it uses.
        rng_number: If it draws random numbers, how many steps before it do.
        table_digest: Tells the data that it brings in from outside the chain, if any.
        looks_at_neighbours: Whether an example depends on other rows, which may be in other files.
        is_run_once: Whether its result is stored. It must be, if it adds or drops rows.
        needs_all_rows: Whether it is run whole even where only some of its chunks are wanted.
        rewritten: The columns whose values it is known to change.
        keeps_or_drops: For a step that is run once, whether all its rows are rows that it was
            given.
        serving: A function's twin on tensors, or False if a served model leaves the step out.
        only_encodes: Whether a feed can do its work, by applying its `vocabularies`.
    """

    recipe: Recipe
    fields: list[FieldSpec]
    naming: Naming
    vocabularies: Mapping[str, Encoder] = {}
    takes_nulls: Collection[str] = ()
    rewritten: Collection[str] = ()
    row_bytes = 0.0
    workers = 0
    rng_number: int | None = None
    table_digest = ""
    is_run_once = needs_all_rows = only_encodes = looks_at_neighbours = keeps_or_drops = False
    serving: Any = None

    def __init__(self, before: Chain, call: str) -> None:
        self.before, self.call, self._shared = before, call, _StepMemory()
        self.fields, self.naming = before.fields, before.naming
        if self.is_run_once and before.random_maps:
            raise InputError(
                f"{call} is run only once, so the map with rng before it would draw only once, and "
                "not anew in each epoch.",
                f"Put that map after {call}. If one draw is meant, give the function a generator "
                "of its own that it seeds from the rows.",
            )

    def apply(self, chunk: Chunk) -> Columns:
        """Return the columns of `fields` for these rows."""
        raise NotImplementedError

    def kept_rows(self, chunk: Chunk) -> np.ndarray | None:
        """Return the indices of the chunk's rows that it keeps, or None for all.

        A step that `keeps_or_drops` defines this, so that `predict` can drop the same rows from the
        columns that it shows beside the predictions.
        """
        return None

    def settings(self) -> str | None:
        """Return what a resume must not change about this step, or None if anything may."""
        return self.call

    def content_key(self) -> object:
        """Return plain data on which its values depend, beside the rows that it gets."""
        return self.settings()

    def check_test_of(self, columns: Collection[str] | None, what: str) -> None:
        """Raise if a filter or split that the user adds after this step would spoil its result.

        Tuple filters and splits act on the stored rows, before all steps, wherever they are
        written. `columns` are those that it tests, or None if it picks rows at random. `what` names
        it in the error.
        """

    @property
    def title(self) -> str:
        """The step's name within a message, with a closing comma: "step 2, filter(is_long),"."""
        return f"step {len(self.before.steps) + 1}, {self.call},"

    def field(self, name: str, argument: str) -> tuple[int, FieldSpec]:
        """Return the index and the field of a column before this step, which an argument names."""
        names = [field.name for field in self.before.fields]
        if name not in names:
            is_unread = name in self.before.unread_names
            raise InputError(
                f"{argument} names {name!r}, which is no column at {self.title.rstrip(',')}.",
                "Add it to columns." if is_unread else suggest(name, names),
            )
        return names.index(name), self.before.fields[names.index(name)]

    def key_field(self, name: str, argument: str) -> tuple[int, FieldSpec]:
        """As `field`, for a column that must have one number or text in each row."""
        index, field = self.field(name, argument)
        if field.dims or field.dtype.kind not in "biufSU":
            raise InputError(
                f"{argument} names {name!r}, which does not hold one number or text in each row.",
                "Name another column, or make one with map.",
            )
        return index, field

    def require_counted_rows(self) -> None:
        """Raise if the rows before this step are a generator's that no `cache` has counted."""
        if not self.before.is_counted:
            raise InputError(
                f"{self.call} must count its rows, and a generator's are not counted.",
                "If the generator ends, call .cache() on it first. If not, do this inside it.",
            )

    def after(self, before: Chain) -> Step:
        """Return a copy of this step that follows `before`, a chain that gives the same rows.

        The copy shares the step's sample and its stored result.
        """
        other = copy.copy(self)
        other.before = before
        return other

    def applied(self, chunks: Iterable[Chunk], work: Work) -> ChunkStream:
        """Yield the step's result for each chunk, in order.

        A chunk without columns has no rows, and is passed on as it is.
        """
        for chunk in chunks:
            try:
                made = chunk._replace(columns=self.apply(chunk)) if chunk.columns else chunk
            except Exception as error:
                self.add_place(error, chunk)
                raise
            yield made

    def add_place(self, error: Exception, chunk: Chunk) -> None:
        """Add a note to the error that names this step and, if they are known, the chunk's rows."""
        rows = f" on {chunk.location.span()}" if chunk.location and chunk.rows else ""
        add_note(error, f"It was raised in {self.title}{rows}".rstrip(",") + ".")

    def stream(self, chunks: Iterable[Chunk], work: Work) -> ChunkStream:
        """Yield the step's results as the next step gets them.

        For a step that runs on each block, this is `applied`. A step that is run once may have
        changed the number of rows. So its empty results are left out, large ones are cut to size,
        and their location becomes "what filter(f) made of rows 0 to 1,023 of ...".
        """
        with contextlib.closing(self.applied(chunks, work)) as results:
            for chunk in results:
                if not self.is_run_once:
                    yield chunk
                elif chunk.rows and chunk.location:
                    name = f"what {self.call} made of {chunk.location.span()}"
                    made = chunk._replace(location=RowLocation(name, range(chunk.rows)))
                    yield from recut([made], self.fields, CHUNK_BYTES)

    def sample(self) -> Chunk:
        """Return a few rows from which later steps learn their types. The step is not run whole."""
        if self._shared.sample is None:
            self._shared.sample = self.first_rows().between(0, SAMPLE_ROWS)
        return self._shared.sample

    def first_rows(self) -> Chunk:
        """Return some rows that the step gives, for `sample`, without storing its result.

        They are what it makes of the sample of the chain before it. Only if it leaves nothing of
        that is the data read, until a chunk gives rows.
        """
        work = Work(threading.Event(), 1 << 26)
        with contextlib.closing(self.before.chunks(stores=False)) as all_rows:
            chunks = itertools.chain([self.before.sample()], all_rows)
            with contextlib.closing(self.stream(chunks, work)) as made:
                for chunk in made:
                    return chunk
        raise self.left_no_rows()

    @property
    def has_result(self) -> bool:
        return self._shared.result is not None

    def result(self) -> Result:
        """Return the stored rows of a step that is run once. The first call runs it.

        Other threads wait for that call. `_shared` keeps the result for all copies of the step. A
        pickled copy runs the step again, and raises if it gets other rows than the original did.
        """
        shared = self._shared
        with shared.lock:
            if shared.result is None:
                result = self.run()
                if not sum(result.source.piece_rows):
                    raise self.left_no_rows()
                if shared.digest not in (None, result.digest):
                    raise self.came_out_otherwise()
                shared.result, shared.digest = result, result.digest
            return shared.result

    def run(self) -> Result:
        """Run the step on all the rows, and store what it gives."""
        stored = StoredRows(self.call, self.fields)
        chunks = self.before.chunks(task=f"Running {self.call}")
        with (
            contextlib.closing(chunks),
            contextlib.closing(self.stream(chunks, self.before.work(self.workers))) as made,
        ):
            for chunk in made:
                stored.append(chunk)
        return stored.result(self.before.row_counts())

    def left_no_rows(self) -> InputError:
        return InputError(
            f"{self.title} leaves no rows of {self.before.name}.",
            "Check its arguments, and the data that it gets. Splits and tuple filters act on the "
            "stored rows, before it.",
        )

    def came_out_otherwise(self) -> InputError:
        return InputError(
            f"{self.title} was run again and gave other rows, so rows could be lost or repeated.",
            "Make the functions up to there deterministic. For random draws, put a map with rng "
            "after it.",
        )


class Chain:
    """A start and the steps over it. It gives all its rows in their stored order.

    Attributes:
        start: The feed of the source itself.
        fields: The columns at the chain's end.
        vocabularies: By column, all that its steps use.
        id_columns: The columns that hold ids at its end.
    """

    def __init__(self, start: Feed, steps: Sequence[Step] = ()) -> None:
        self.start, self.steps, self.options, self.name = start, steps, start.options, start.name
        self.fields: list[FieldSpec] = steps[-1].fields if steps else start.own_fields
        self.naming = steps[-1].naming if steps else start.naming
        self.vocabularies: dict[str, Encoder] = {}
        self.id_columns: set[str] = set()
        if steps:
            if len({field.name for field in self.fields}) < len(self.fields):
                raise InputError(f"{steps[-1].title} gives two columns one name.", "Rename one.")
            before, added = steps[-1].before, steps[-1].vocabularies
            self.vocabularies = {**before.vocabularies, **added}
            integers = {field.name for field in self.fields if field.dtype.kind in "iu"}
            self.id_columns = before.id_columns.union(added) & integers

    def up_to(self, count: int) -> Self:
        """Return the chain of the first so many steps."""
        return self if count == len(self.steps) else type(self)(self.start, self.steps[:count])

    @property
    def is_counted(self) -> bool:
        return self.start.num_rows is not None or any(step.is_run_once for step in self.steps)

    @property
    def has_been_run(self) -> bool:
        """Whether its rows can be counted without running a step."""
        count = self.stored_steps()
        return not count or self.steps[count - 1].has_result

    @property
    def random_maps(self) -> int:
        return sum(step.rng_number is not None for step in self.steps)

    @functools.cached_property
    def all_names(self) -> set[str]:
        """The names of all columns and struct fields, at any point of the chain."""
        earlier = self.steps[-1].before.all_names if self.steps else set()
        return earlier | {name for field in self.fields for name in field.names}

    @functools.cached_property
    def unread_names(self) -> set[str]:
        """The stored columns that the option `columns` leaves out."""
        return set(self.start.stored_names) - self.all_names

    def sample(self) -> Chunk:
        return self.steps[-1].sample() if self.steps else self.start.sample()

    def stored_steps(self, stores: bool = True) -> int:
        """Return how many steps there are up to and including the last whose result is stored.

        For map, filter, map it is 2, and without a step that is run once it is 0. If `stores` is
        False, such a step counts only if it has been run already or `needs_all_rows`.
        """
        for count, step in reversed(list(enumerate(self.steps, 1))):
            if step.is_run_once and (stores or step.has_result or step.needs_all_rows):
                return count
        return 0

    def work(self, more_workers: int = 0) -> Work:
        """Return a `Work` with an even share of the budget for each step that has workers.

        If `more_workers` is not 0, one more such step is counted, which is not in this chain.
        """
        pools = max(sum(bool(step.workers) for step in self.steps) + bool(more_workers), 1)
        size = budget.divide(self.options.memory_budget).map_calls // pools
        return Work(threading.Event(), max(size, budget.LEAST_BYTES), CHUNK_BYTES)

    def chunks(
        self,
        task: str | None = None,
        stores: bool = True,
        is_wanted: Callable[[int], bool] = lambda number: True,
        tallies: Tallies | None = None,
    ) -> ChunkStream:
        """Yield every row once, in chunks whose borders follow from the data alone.

        It reads the last stored result, or else the start, and passes that through the later steps.

        Args:
            task: The title of a progress bar, if there is to be one.
            stores: If False, a step such as `filter` that has not been run is applied chunk by
                chunk, and its result is not kept. The chunks are the same.
            is_wanted: Tells by its number whether a chunk is to go through the steps. One that is
                not wanted is still read, but is left out.
            tallies: If given, it is filled with each chunk's number of rows after each step.
        """
        stored_count, start = self.stored_steps(stores), self.start
        if stored_count:
            result = self.steps[stored_count - 1].result()
            inputs, rows = result.chunks(), result.row_counts[-1]
        else:
            stored = start.stored_chunks(start.own_fields, keep_codes=True)
            inputs, rows = (
                regular(decoded(stored, start.own_fields), start.own_fields),
                start.num_rows,
            )

        def wanted() -> ChunkStream:
            """Yield the wanted chunks of `inputs`. The progress bar counts the others too."""
            with pass_progress(rows, "row", task) if task else contextlib.nullcontext() as bar:
                for chunk in inputs:
                    if is_wanted(chunk.number):
                        yield chunk
                    if bar is not None:
                        bar.update(chunk.rows)

        def tallied(chunks: Iterable[Chunk], steps: int) -> Iterator[Chunk]:
            """Pass on chunks that have been through so many steps, and tally their rows."""
            for chunk in chunks:
                if tallies is not None:
                    tallies[chunk.number][steps] += chunk.rows
                yield chunk

        with contextlib.closing(inputs), contextlib.ExitStack() as stack:
            stream = tallied(stack.enter_context(contextlib.closing(wanted())), stored_count)
            for steps, step in enumerate(self.steps[stored_count:], stored_count + 1):
                made = stack.enter_context(contextlib.closing(step.stream(stream, self.work())))
                stream = tallied(made, steps)
            yield from stream

    def row_counts(self) -> list[int | None]:
        """Return the number of rows at the start, and then after each step. This may run steps.

        With 100 rows, and map, filter, map where the filter keeps 40, it is `[100, 100, 40, 40]`. A
        generator's counts are all None, unless a `cache` has counted its rows.
        """
        count = self.stored_steps()
        counts = self.steps[count - 1].result().row_counts if count else [self.start.num_rows]
        known = next((each for each in counts if each is not None), None)
        counts = [known if each is None else each for each in counts]
        return counts + counts[-1:] * (len(self.steps) - count)
