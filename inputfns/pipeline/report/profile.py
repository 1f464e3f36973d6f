"""Measures where an input's time goes, and says which one change would help most.

In training the stages overlap, on several threads, so their times cannot be told apart there. Here
the first rows go through them on one thread, with a stopwatch after each stage. A stopwatch also
counts the stages before it, so a stage's own time is the difference to the one before:

    stopwatch after    reading 0.2 s    decoding 0.3 s    map 1.0 s
    own time           0.2 s            0.1 s             0.7 s

Then a real pass is timed, with all its threads. What it takes beyond the stages is the cost of
shuffling and batching. Last, one block of that pass is sent to TensorFlow again and again, which
gives the cost of making tensors. All times are scaled from the measured rows to a whole epoch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import html
import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import pandas as pd

from inputfns.pipeline import numpy_batches
from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.base import Block, Pipeline
from inputfns.pipeline.steps.base import Chain, Step
from inputfns.pipeline.steps.cache import Cache
from inputfns.pipeline.steps.chunks import decoded, regular
from inputfns.pipeline.steps.function import FunctionStep
from inputfns.pipeline.steps.map import Map

T = TypeVar("T")

_STREAM_ROWS = 1_000_000
"""A generator's rows are not counted, so its times are scaled to this many."""
_MOST_TIMED_BATCHES = 2000
_LONG_WAIT = 0.2  # From this share of a run's time on, the note points to `profile`.
_EVERY_EPOCH, _FIRST_EPOCH, _ONCE = "in every epoch", "in the first epoch", "once"


class Stage(NamedTuple):
    """One line of a profile. `runs` says when: in every epoch, in the first epoch, or once."""

    name: str
    seconds: float
    """For all the rows."""
    runs: str
    advice: str
    """What would make it faster."""


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """Where an input's time goes. It prints as a table, and a notebook shows it as one.

    Attributes:
        table: For each `stage`, its `seconds` for all rows, its `share` of the time, and when it
            `runs`: "in every epoch", "in the first epoch" or "once".
        rows_per_second: How fast the input delivered its batches, with all its threads.
        advice: The one change that would help most.
        scope: Which rows the seconds are for.
    """

    table: pd.DataFrame
    rows_per_second: float
    advice: str
    scope: str

    def _shown(self) -> tuple[str, pd.DataFrame]:
        seconds, share = (
            self.table[name].map(form.format)
            for name, form in [("seconds", "{:,.3f}"), ("share", "{:.0%}")]
        )
        summary = f"The input delivers {self.rows_per_second:,.0f} rows a second. {self.scope}"
        return summary, self.table.assign(seconds=seconds, share=share)

    def __repr__(self) -> str:
        summary, table = self._shown()
        return "\n".join([summary, table.to_string(index=False), self.advice])

    def _repr_html_(self) -> str:
        summary, table = self._shown()
        return f"<p>{summary}</p>{table.to_html(index=False)}<p>{html.escape(self.advice)}</p>"


class _Stopwatch(Generic[T]):
    """Passes items on, and adds up their rows and the time that it waited for them."""

    def __init__(self, items: Iterable[T], rows_of: Callable[[T], int]) -> None:
        self._items, self._rows_of = iter(items), rows_of
        self.seconds, self.rows = 0.0, 0

    def __iter__(self) -> Iterator[T]:
        while True:
            began = time.perf_counter()
            item = next(self._items, None)
            self.seconds += time.perf_counter() - began
            if item is None:
                return
            self.rows += self._rows_of(item)
            yield item

    def close(self) -> None:
        """The generator of the items belongs to whoever made it."""


def _run_for(seconds: float, items: Iterable[object]) -> None:
    """Take items until they end, or until so many seconds have passed."""
    deadline = time.perf_counter() + seconds
    for _ in items:
        if time.perf_counter() > deadline:
            return


def profile_of(
    pipeline: Pipeline, seconds: float, as_tensors: Callable[[Block], Iterable[object]] | None
) -> Profile:
    """Measure a pipeline of one epoch for about so many seconds.

    `as_tensors` gives a block's batches as tensors, without end. Without it, that stage is left
    out. The time is divided among three measurements: the chain, a real pass, and tensors.
    """
    plan = pipeline.plan(Assignment())
    rows = _STREAM_ROWS if plan is None else plan.rows
    if plan is None or len(pipeline.inputs) == 1:
        stages = _chain_stages(pipeline.inputs[0], seconds / 3)
    else:
        stages = _mix_stages(pipeline, plan.steps_per_epoch, seconds / 3)
    row_seconds, block = _timed_pass(pipeline, seconds / 3)
    epoch_seconds = rows * row_seconds
    larger = f"Raise batch_size from {pipeline.options.batch_size:,}, if the model allows."
    rest = epoch_seconds - sum(stage.seconds for stage in stages if stage.runs != _ONCE)
    stages.append(Stage("shuffling and batching", max(rest, 0), _EVERY_EPOCH, larger))
    if as_tensors is not None and block is not None:
        batch_rows = len(block.columns[0]) / block.batches
        tensor_seconds = rows / batch_rows * _seconds_each(as_tensors(block), seconds / 3)
        texts = [field.name for field in pipeline.layout.fields if field.is_string]
        advice = f"Turn text such as {texts[0]!r} into ids, with encode." if texts else larger
        stages.append(Stage("making tensors", tensor_seconds, _EVERY_EPOCH, advice))
        epoch_seconds = max(epoch_seconds, tensor_seconds)  # In training the two overlap.

    table = pd.DataFrame(stages)[["name", "seconds", "runs"]].rename(columns={"name": "stage"})
    table.insert(2, "share", table["seconds"] / (table["seconds"].sum() or 1))
    slowest = max(stages, key=lambda stage: stage.seconds)
    scope = f"The seconds are for {rows:,} rows"
    scope += ", since a generator's are not counted." if plan is None else "."
    advice = f"Most time goes to {slowest.name}. {slowest.advice}"
    return Profile(table, rows / (epoch_seconds or 1), advice, scope)


def _mix_stages(mix: Pipeline, steps_per_epoch: int, seconds: float) -> list[Stage]:
    """Return the stages of all a mix's inputs, with their times in one epoch of the mix.

    If that epoch takes an input's rows twice, a step that runs in every epoch costs twice as much.
    """
    stages, rows_taken = [], mix.rows_before(Assignment(), steps_per_epoch)
    for number, chain in enumerate(mix.inputs):
        passes = rows_taken[number] / (chain.feed.num_rows or 1)
        for stage in _chain_stages(chain, seconds / len(mix.inputs)):
            own = stage.seconds * (passes if stage.runs == _EVERY_EPOCH else 1)
            stages.append(stage._replace(name=f"{stage.name} of input {number}", seconds=own))
    return stages


def _timed_pass(pipeline: Pipeline, seconds: float) -> tuple[float, Block | None]:
    """Return the seconds that a row takes to come out in a NumPy batch, and the largest block.

    Whole blocks are timed, because the wait for a block is paid by its first batch alone. A pass
    that ends in time counts whole. Of a longer one, the first block is left out, since it also pays
    for the start.
    """

    def cut_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
        for block in blocks:
            for _ in numpy_batches.cut(block, pipeline.layout, for_keras=False):
                pass
            yield block

    with contextlib.closing(pipeline.blocks(Assignment(), 0, threading.Event())) as blocks:
        watch = _Stopwatch(cut_blocks(blocks), lambda block: len(block.columns[0]))
        timed = iter(watch)
        largest = next(timed, None)
        start_seconds, start_rows = watch.seconds, watch.rows
        for block in timed:
            largest = block if largest is None or block.batches > largest.batches else largest
            if watch.seconds - start_seconds > seconds:
                return (watch.seconds - start_seconds) / (watch.rows - start_rows), largest
    return watch.seconds / max(watch.rows, 1), largest


def _seconds_each(items: Iterable[object], seconds: float) -> float:
    """Return the seconds that one of these endless items takes, apart from the first."""
    watch = _Stopwatch(items, lambda _: 1)
    timed = iter(watch)
    next(timed)
    start_seconds = watch.seconds
    _run_for(seconds, itertools.islice(timed, _MOST_TIMED_BATCHES))
    return (watch.seconds - start_seconds) / (watch.rows - 1)


def _chain_stages(chain: Chain, seconds: float) -> list[Stage]:
    """Return the stages of the source and of each step, measured for about so many seconds."""
    # A step that needs all rows hands on nothing until it has had them. So the chain is cut at
    # each such step, and the sections between them are timed apart. The step itself is not timed:
    # the next section begins by reading its stored result. Steps count from 1, and 0 is the source.
    borders = [at for at, step in enumerate(chain.steps, 1) if step.needs_all_rows]
    stages = []
    for first, stop in zip([0, *borders], [*borders, len(chain.steps) + 1], strict=True):
        stages += _timed_steps(
            chain, first, chain.steps[first : stop - 1], seconds / (len(borders) + 1)
        )
    return stages


def _timed_steps(chain: Chain, first: int, steps: Sequence[Step], seconds: float) -> list[Stage]:
    """Return the stages of one section of the chain: reading its rows, then each of `steps`.

    If `first` is 0, the rows come from the source, and reading and decoding are two stages.
    Otherwise they come from the stored result of the step with that number, counted from 1.
    """
    feed, stored_steps = chain.start, chain.stored_steps()
    stages: list[Stage] = []  # Their seconds are filled in at the end.
    watches: list[_Stopwatch] = []
    with contextlib.ExitStack() as stack:

        def watched(stream: Generator[Any, None, None], name: str, runs: str, advice: str) -> Any:
            """Put a stopwatch on a stream, as a new stage, and return the stream's items."""
            stack.callback(stream.close)
            # The source yields pairs of a location and a batch, and every other stage chunks.
            is_source = not watches and not first
            watches.append(
                _Stopwatch(stream, lambda item: len(item[1]) if is_source else item.rows)
            )
            stages.append(Stage(name, 0.0, runs, advice))
            return watches[-1]

        if first:
            maker = chain.steps[first - 1]
            rows = maker.result().row_counts[-1]  # This runs the step, outside the stopwatch.
            runs = _EVERY_EPOCH if first == stored_steps else _ONCE
            chunks = watched(
                chain.up_to(first).chunks(),
                f"reading the result of {maker.call}",
                runs,
                _for_columns(chain),
            )
        else:
            rows, fields = chain.row_counts()[0], feed.own_fields
            is_kept = feed.source is not None and not feed.source.is_live
            runs = _ONCE if stored_steps else _FIRST_EPOCH if is_kept else _EVERY_EPOCH
            stored = watched(feed.stored_chunks(fields, True), "reading", runs, _for_reading(chain))
            chunks = watched(
                regular(decoded(stored, fields), fields), "decoding", runs, _for_columns(chain)
            )
        for number, step in enumerate(steps, first + 1):
            runs = _ONCE if number <= stored_steps else _EVERY_EPOCH
            chunks = watched(
                step.stream(chunks, chain.work()),
                step.title.rstrip(","),
                runs,
                _for_step(chain, step, runs),
            )
        _run_for(seconds, chunks)
    # The source may be some rows ahead of the stages after it, so each time has its own scale.
    measured = watches[0 if first else 1]
    scale = (rows or _STREAM_ROWS) / max(measured.rows, 1)
    own_seconds = [now.seconds - before.seconds for before, now in itertools.pairwise(watches)]
    times = [
        watches[0].seconds * (rows or _STREAM_ROWS) / max(watches[0].rows, 1),
        *(each * scale for each in own_seconds),
    ]
    return [stage._replace(seconds=max(own, 0)) for stage, own in zip(stages, times, strict=True)]


def _for_columns(chain: Chain) -> str:
    """Return the advice for a stage whose time follows the amount of data."""
    if chain.start.options.columns is None:
        return "Read only the columns that the model uses, with columns=[...]."
    return "Its time follows the size of the columns, so only fewer or smaller ones would help."


def _for_reading(chain: Chain) -> str:
    """Return the advice for an input whose slowest stage is reading."""
    feed = chain.start
    if feed.has_workers:
        return "Read the examples in more processes, with workers=."
    if feed.source is None and chain.stored_steps():
        return "Read by index, with indexed_input_fn, which can use several processes."
    if feed.source is None:
        return (
            "If the generator ends, call .cache() on it. Or read by index, with indexed_input_fn."
        )
    if feed.options.cache_dir is None:
        return f"{_for_columns(chain)} To keep them between runs, pass cache_dir=."
    return "Only the first run pays for that, since cache_dir keeps the rows."


def _for_step(chain: Chain, step: Step, runs: str) -> str:
    """Return the advice for an input whose slowest stage is this step.

    A `cache` is no remedy after a map with `rng`, which must draw anew in each epoch.
    """
    run_once = "Call .cache() after it, so that it runs once."
    if not isinstance(step, FunctionStep):
        return run_once if runs == _EVERY_EPOCH else _for_columns(chain)
    if runs == _ONCE:
        later_steps = chain.steps[chain.steps.index(step) :]
        has_key = any(isinstance(later, Cache) and later.key for later in later_steps)
        if has_key and chain.start.options.cache_dir is not None:
            return "Only the first run pays for that, since cache_dir keeps its result."
        return "Keep its result between runs: call .cache(key=...) after it, and pass cache_dir=."
    how = f"by raising workers from {step.workers}" if step.workers else "with workers="
    if not isinstance(step, Map) or step.rng_number is not None or step.before.random_maps:
        return f"Run it in more processes, {how}."
    return f"{run_once} Or run it in more processes, {how}."


def waiting_note(share: float) -> str:
    """Say how much of a training run went to waiting for batches."""
    note = f"{share:.0%} went to waiting for input."
    return f"{note} The input's profile() tells why." if share >= _LONG_WAIT else note
