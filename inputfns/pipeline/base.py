"""A pipeline turns a source's rows into blocks of batches, one pass after another."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import numpy as np

from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.layout import Layout
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.columns.padding import pad_to_length
from inputfns.pipeline.options import Options, Padded
from inputfns.pipeline.order.plan import Plan
from inputfns.pipeline.step_rows import BUCKET_STEPS, StepRows, bucketed, skipped
from inputfns.sources.base import BaseSource
from inputfns.support.nests import Nest
from inputfns.support.processes import IdlePools
from inputfns.support.versioned_json import JsonObject

MOST_BLOCK_BATCHES = 1024
BLOCKS_AHEAD = 2


class Block(NamedTuple):
    """Batches of one size, back to back."""

    batches: int
    columns: Columns


Blocks = Generator[Block, None, None]


@dataclasses.dataclass(frozen=True)
class Run:
    """The caller's place among the workers, and where it begins."""

    worker: int = 0
    workers: int = 1
    replicas: int = 1
    start_step: int = 0
    salt: int = 0
    """Mixed into the seed."""
    in_lanes: bool = True
    """Whether the option `lanes` applies. It would put predictions out of order."""
    in_buckets: bool = True
    """Whether the option `bucket_by` applies, likewise."""
    recorded_shuffle: tuple[int, ...] | None = None
    """The shuffle that a resume record names, if the run goes on from one."""
    is_peek: bool = False
    """Whether only the first rows are looked at, so that nothing is worth keeping."""
    unparsed: BaseSource | None = None
    """The source's records, to be delivered in place of its columns, for the caller to parse."""
    idle_pools: IdlePools | None = dataclasses.field(default=None, compare=False)
    """Where worker processes wait for the caller's next pass, if it may make one."""

    def lanes(self, options: Options) -> int:
        return (options.lanes if self.in_lanes else None) or self.workers


class Pipeline(abc.ABC):
    """The order of work: select, decode and encode, shuffle, transform, bucket, pad and weigh."""

    options: Options
    layout: Layout
    name: str

    @abc.abstractmethod
    def changed(self, change: Callable[[Options], Options]) -> Pipeline:
        """Return a pipeline of the same data, with the options of each input changed."""

    @abc.abstractmethod
    def step_rows(
        self, run: Run, pass_number: int, stop: threading.Event
    ) -> Generator[StepRows, None, None]:
        """Yield one pass, after the transforms."""

    def plan(self, run: Run) -> Plan | None:
        """Return the plan, or None for a stream, which cannot be counted."""
        return None

    def check_data(self, run: Run) -> None:  # noqa: B027
        """Raise now what is already known to spoil this run."""

    @property
    def lone_label(self) -> str:
        """The name of a label that is not in a dict, whose tensor does not carry it; or ""."""
        label = self.options.label
        return "" if label is None or isinstance(label, tuple) else str(label)

    @property
    def specs(self) -> Nest:
        return self.layout.specs

    def order_record(self, run: Run) -> JsonObject:
        """Return all that the rows of each step depend on, as JSON data."""
        options = self.options
        settings = {
            "remainder": options.remainder,
            "the global batch": options.batch_size * run.workers * run.replicas,
            "lanes (by default the shard count)": options.lanes or run.workers,
        }
        if options.bucket_by is not None:
            settings["bucket_by"] = options.bucket_by
        return {"settings": settings, "data": {}, "pieces": "", "mixing": [], "full_steps": None}

    def blocks(self, run: Run, pass_number: int, stop: threading.Event) -> Blocks:
        """Yield one pass. Once `stop` is set, it may end early by raising Stopped."""
        bucket, first = self.layout.bucket if run.in_buckets else None, run.start_step
        if bucket is not None:  # A run of buckets is made whole, wherever in it the pass begins.
            plan = self.plan(run)
            in_cycle = first % plan.cycle_steps if plan and plan.cycle_steps else first
            first = 0 if plan is None else first - in_cycle % BUCKET_STEPS
        full_rows = self.options.batch_size * run.replicas
        own = dataclasses.replace(run, start_step=first)
        with contextlib.closing(self.step_rows(own, pass_number, stop)) as made:
            stream: Iterator[StepRows] = made
            if bucket is not None:
                stream = bucketed(stream, bucket, full_rows, self.options.shuffle)
            for rows in skipped(stream, run.start_step - first):
                if rows.rows == len(rows.sizes) * full_rows:
                    yield Block(len(rows.sizes) * run.replicas, self._finished(rows.columns))
                    continue
                for own_rows in np.array_split(np.arange(rows.rows), run.replicas):
                    yield Block(1, self._short_batch(rows.columns, own_rows))

    def _finished(self, columns: Columns) -> Columns:
        """Pad the `Padded` lists, and add the weight."""
        layout, columns = self.layout, list(columns)
        for index, form in layout.forms.items():
            if isinstance(form, Padded):
                field, pad = layout.given[index], layout.pads[index]
                columns[index] = pad_to_length(columns[index], field, form, pad)
        if layout.weight_source is not None:
            columns.append(np.abs(columns[layout.weight_source], dtype=np.float32))
        elif layout.weight is not None:
            columns.append(np.ones(len(columns[0]), np.float32))
        return columns

    def _short_batch(self, columns: Columns, rows: np.ndarray) -> Columns:
        """Filler repeats the first row."""
        if self.options.remainder != "pad":
            return self._finished(ops.gather(columns, rows))
        filled = np.pad(rows, (0, self.options.batch_size - len(rows)))
        columns = self._finished(ops.gather(columns, filled))
        columns[-1][len(rows) :] = self.options.filler_weight
        return columns
