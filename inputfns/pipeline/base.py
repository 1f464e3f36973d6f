"""What TensorFlow is fed from: something that makes blocks of batches, one pass after another."""

from __future__ import annotations

import abc
import dataclasses
import threading
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np

from inputfns.pipeline.columns import ops as ops
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.layout import Layout, Naming
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.columns.transform import Transformer
from inputfns.pipeline.options import Options
from inputfns.pipeline.order.plan import Plan
from inputfns.pipeline.shuffle.sizing import block_bytes
from inputfns.sources.base import Chunks

MOST_BLOCK_BATCHES = 1024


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
    mixing: tuple[int, ...] | None = None
    """The shuffle that a resume record names, if the run goes on from one."""


class Pipeline(abc.ABC):
    options: Options
    fields: list[FieldSpec]
    """What is read, before any transform."""
    layout: Layout
    name: str
    num_rows: int | None = None

    @abc.abstractmethod
    def with_options(self, options: Options) -> Pipeline:
        """Return a feed of the same data."""

    def check(self, run: Run) -> None:
        """Raise now what is already known to spoil this run."""
        self.plan(run)

    @abc.abstractmethod
    def blocks(self, run: Run, pass_number: int, stop: threading.Event) -> Blocks:
        """Yield one pass. Once `stop` is set, it may end early by raising Stopped."""

    @abc.abstractmethod
    def scan(self) -> Chunks:
        """Yield every row once, in order, not yet decoded."""

    def plan(self, run: Run) -> Plan | None:
        """Return the plan, or None for a stream, which cannot be counted."""
        return None

    def order_record(self, run: Run) -> dict[str, Any]:
        """Return all that the rows of each step depend on, as JSON data."""
        options = self.options
        settings = {
            "seed": options.seed if options.shuffle else None,
            "shuffle": options.shuffle,
            "remainder": options.remainder,
            "the global batch": options.batch_size * run.workers * run.replicas,
            "lanes (by default the shard count)": options.lanes or run.workers,
        }
        return {"settings": settings, "data": {}, "pieces": "", "mixing": [], "full_steps": None}

    def _lay_out(self, features: list[str], naming: Naming, sample: Callable[[], Columns]) -> None:
        """Settle the layout. Only a transform needs a sample."""
        self.transformer = None
        if self.options.transform is None:
            self.layout = Layout.of(self.fields, features, self.options, naming)
        else:
            self.transformer = Transformer(self.fields, sample(), self.options, naming)
            self.layout = self.transformer.layout

    def block_rows(self, row_bytes: float) -> float:
        """Return how many rows fit in a block, before and after the transform."""
        row_bytes = max(row_bytes, self.transformer.row_bytes if self.transformer else 0)
        return self.block_bytes / row_bytes

    @property
    def block_bytes(self) -> int:
        return block_bytes(self.options.memory_budget, [*self.fields, *self.layout.fields])

    def _deliver(self, columns: Columns, rows: int, steps: int | None, replicas: int) -> Blocks:
        """Make the blocks of so many full `steps`, or for None of one short step of `rows` rows.

        Filler repeats the first row of `columns`, which has one even when `rows` is 0.
        """
        if self.transformer is not None:
            columns = self.transformer(columns)
        padded = self.layout.weight is not None
        if steps is not None:
            weights = [np.ones(rows, np.float32)] if padded else []
            yield Block(steps * replicas, [*columns, *weights])
            return
        for mine in np.array_split(np.arange(rows), replicas):
            chosen = np.pad(mine, (0, self.options.batch_size - len(mine))) if padded else mine
            weights = [(np.arange(len(chosen)) < len(mine)).astype(np.float32)] if padded else []
            yield Block(1, [*ops.gather(columns, chosen), *weights])
