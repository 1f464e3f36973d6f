"""Measures where an input's time goes, and says which one change would help most.

In training the stages overlap, on several threads, so their times cannot be told apart there. Here
the first rows go through them on one thread, with a stopwatch after each stage. A stopwatch also
counts the stages before it, so a stage's own time is the difference to the one before:

    stopwatch after    reading 0.2 s    decoding 0.3 s    map 1.0 s
    own time           0.2 s            0.1 s             0.7 s

Then the real batches are timed. What they take beyond the stages is the cost of batching. All times
are scaled from the rows that were measured to a whole epoch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import html
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import pandas as pd

from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.steps.base import Chain, Step
from inputfns.pipeline.steps.chunks import decoded, regular
from inputfns.pipeline.steps.map import Map

T = TypeVar("T")

STREAM_ROWS = 1_000_000
"""A generator's rows are not counted, so its times are scaled to this many."""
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
            `runs`.
        rows_per_second: How fast the input delivered its batches, with all its threads.
        advice: The one change that would help most.
    """

    table: pd.DataFrame
    rows_per_second: float
    advice: str

    @classmethod
    def of(cls, stages: Sequence[Stage], rows_per_second: float) -> Profile:
        table = pd.DataFrame([stage[:3] for stage in stages], columns=["stage", "seconds", "runs"])
        table.insert(2, "share", table["seconds"] / (table["seconds"].sum() or 1))
        slowest = max(stages, key=lambda stage: stage.seconds)
        return cls(table, rows_per_second, f"Most time goes to {slowest.name}. {slowest.advice}")

    def _shown(self) -> tuple[str, pd.DataFrame]:
        seconds, share = (
            self.table[name].map(form.format)
            for name, form in [("seconds", "{:,.3f}"), ("share", "{:.0%}")]
        )
        summary = f"The input delivers {self.rows_per_second:,.0f} rows a second."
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


def seconds_a_row(batches: Iterable[T], rows_of: Callable[[T], int], seconds: float) -> float:
    """Return the seconds that a row takes, from timing the batches for about `seconds`.

    The first batch also pays for the start, so it counts only if there is no other.
    """
    watch = _Stopwatch(batches, rows_of)
    timed = iter(watch)
    next(timed, None)
    start_seconds, start_rows = watch.seconds, watch.rows
    _run_for(seconds, timed)
    if watch.rows == start_rows:
        return start_seconds / max(start_rows, 1)
    return (watch.seconds - start_seconds) / (watch.rows - start_rows)


def chain_stages(chain: Chain, seconds: float) -> list[Stage]:
    """Return the stages of the source and of each step, measured for about so many seconds."""
    # A step that needs all rows hands on nothing until it has had them. So the chain is cut at
    # each such step, and the sections between them are timed apart.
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
    labels: list[tuple[str, str, str]] = []
    watches: list[_Stopwatch] = []
    with contextlib.ExitStack() as stack:

        def watched(stream: Iterator, *label: str) -> _Stopwatch:
            """Put a stopwatch on a stream. `label` is the stage's name, `runs` and advice."""
            stack.callback(stream.close)  # type: ignore[attr-defined]
            # The source yields pairs of a location and a batch, and every other stage chunks.
            is_stored = not watches and not first
            watches.append(
                _Stopwatch(stream, lambda item: len(item[1]) if is_stored else item.rows)
            )
            labels.append(label)  # type: ignore[arg-type]
            return watches[-1]

        if first:
            maker = chain.steps[first - 1]
            rows = maker.result().row_counts[-1]  # This runs the step, outside the stopwatch.
            runs = _EVERY_EPOCH if first == stored_steps else _ONCE
            chunks = watched(
                chain.up_to(first).chunks(), f"reading the result of {maker.call}", runs, _FEWER
            )
        else:
            rows, fields = chain.row_counts()[0], feed.own_fields
            is_kept = feed.source is not None and not feed.source.is_live
            runs = _ONCE if stored_steps else _FIRST_EPOCH if is_kept else _EVERY_EPOCH
            stored = watched(feed.stored_chunks(fields, True), "reading", runs, _for_reading(chain))
            chunks = watched(regular(decoded(stored, fields), fields), "decoding", runs, _FEWER)  # type: ignore[arg-type]
        for number, step in enumerate(steps, first + 1):
            runs = _ONCE if number <= stored_steps else _EVERY_EPOCH
            chunks = watched(
                step.stream(chunks, chain.work()),
                step.title.rstrip(","),
                runs,
                _for_step(step, runs),
            )
        _run_for(seconds, chunks)
    # The source may be some rows ahead of the stages after it, so each time has its own scale.
    measured = watches[0 if first else 1]
    scale = (rows or STREAM_ROWS) / max(measured.rows, 1)
    own_seconds = [now.seconds - before.seconds for before, now in itertools.pairwise(watches)]
    times = [
        watches[0].seconds * (rows or STREAM_ROWS) / max(watches[0].rows, 1),
        *(each * scale for each in own_seconds),
    ]
    return [
        Stage(name, max(each, 0), runs, advice)
        for (name, runs, advice), each in zip(labels, times, strict=True)
    ]


_FEWER = "Read only the columns that the model uses, with columns=[...]."


def _for_reading(chain: Chain) -> str:
    """Return the advice for an input whose slowest stage is reading."""
    feed = chain.start
    if feed.has_workers:
        return "Read the examples in more processes, with workers=."
    if feed.source is None:
        return (
            "If the generator ends, call .cache() on it. Or read by index, with indexed_input_fn."
        )
    return f"{_FEWER} To keep them between runs, pass cache_dir=."


def _for_step(step: Step, runs: str) -> str:
    """Return the advice for an input whose slowest stage is this step.

    A `cache` is no remedy after a map with `rng`, which must draw anew in each epoch.
    """
    in_processes = "Run it in more processes, with workers=."
    if not hasattr(step, "function"):
        return "Call .cache() after it, so that it runs once." if runs == _EVERY_EPOCH else _FEWER
    if runs == _ONCE:
        return "Keep its result between runs: call .cache(key=...) after it, and pass cache_dir=."
    if not isinstance(step, Map) or step.rng_number is not None or step.before.random_maps:
        return in_processes
    return "Call .cache() after it, so that it runs once. Or give it processes, with workers=."


def batch_stages(
    pipeline: Pipeline, before: Sequence[Stage], as_numpy: float, as_tensors: float | None
) -> list[Stage]:
    """Return the stages after the chain: shuffling and batching, and making tensors.

    `as_numpy` and `as_tensors` are the seconds that a whole epoch takes in each form. Batching is
    what `as_numpy` takes beyond the stages `before`, apart from those that run only once.
    """
    larger = f"Raise batch_size from {pipeline.options.batch_size:,}, if the model allows."
    rest = as_numpy - sum(stage.seconds for stage in before if stage.runs != _ONCE)
    stages = [Stage("shuffling and batching", max(rest, 0), _EVERY_EPOCH, larger)]
    if as_tensors is not None:
        texts = [field.name for field in pipeline.inputs[0].fields if field.is_string]
        advice = f"Turn text such as {texts[0]!r} into ids, with encode." if texts else larger
        stages.append(Stage("making tensors", max(as_tensors - as_numpy, 0), _EVERY_EPOCH, advice))
    return stages


def waiting_note(share: float) -> str:
    """Say how much of a training run went to waiting for batches."""
    note = f"{share:.0%} went to waiting for input."
    return f"{note} The input's profile() tells why." if share >= _LONG_WAIT else note
