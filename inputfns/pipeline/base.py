"""A pipeline turns a source's rows into blocks of batches, one pass after another."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Collection, Generator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.pipeline.columns import casts, ops
from inputfns.pipeline.columns.decode import decode, rows_with_null
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.pipeline.columns.layout import ArraySpec, Layout, Naming
from inputfns.pipeline.columns.ops import Column, Columns
from inputfns.pipeline.columns.transform import Transformer
from inputfns.pipeline.options import Options
from inputfns.pipeline.order.plan import Plan
from inputfns.pipeline.shuffle.sizing import block_bytes
from inputfns.sources.base import Chunks, RowLocation
from inputfns.support.nests import Nest, map_with_paths
from inputfns.support.versioned_json import JsonObject

MOST_BLOCK_BATCHES = 1024
BLOCKS_AHEAD = 2


class Block(NamedTuple):
    """Batches of one size, back to back."""

    batches: int
    columns: Columns


Blocks = Generator[Block, None, None]


class ScannedRows(NamedTuple):
    location: RowLocation
    stored: pa.RecordBatch
    """The rows as the source holds them."""
    columns: dict[str, Column]
    """The rows as they are delivered, by field name."""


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
    recorded_shuffle: tuple[int, ...] | None = None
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
        """Return a pipeline of the same data."""

    def check(self, run: Run) -> None:
        """Raise now what is already known to spoil this run."""
        self.plan(run)

    @abc.abstractmethod
    def blocks(self, run: Run, pass_number: int, stop: threading.Event) -> Blocks:
        """Yield one pass. Once `stop` is set, it may end early by raising Stopped."""

    @abc.abstractmethod
    def _stored_chunks(self, fields: list[FieldSpec]) -> Chunks:
        """Yield every row once and in order, with at least these fields' columns."""

    def scan(
        self, names: Collection[str] | None = None, allow_nulls: bool = False
    ) -> Generator[ScannedRows, None, None]:
        """Yield every row once and in order, decoded and transformed as `blocks` would.

        Without a transform, only the fields that `names` lists are read. With `allow_nulls`, a null
        that has no fill becomes a blank, or under a transform its row is left out of `columns`.
        """
        fields, strict = self.fields, [each for each in self.fields if each.fill is None]
        if self.transformer is None:
            fields = [each for each in fields if names is None or each.name in names]
            fields = [each.with_blank_fill() if allow_nulls else each for each in fields]
        delivered = [each.name for each in (self.layout.fields if self.transformer else fields)]
        with contextlib.closing(self._stored_chunks(fields)) as chunks:
            for location, stored in chunks:
                batch, columns = stored, []
                if self.transformer and allow_nulls:
                    kept = np.flatnonzero(~rows_with_null(stored, strict))
                    if len(kept) < len(stored):
                        location, batch = location[kept], stored.take(kept)
                if len(batch):
                    columns = self._transformed(decode(batch, fields, location))
                # The layout may end with the filler's weight, which a scan lacks.
                yield ScannedRows(location, stored, dict(zip(delivered, columns, strict=False)))

    @property
    def lone_label(self) -> str:
        """The name of a label that is not in a dict, whose tensor does not carry it; or ""."""
        label = self.options.label
        return "" if label is None or isinstance(label, tuple) else str(label)

    @property
    def specs(self) -> Nest:
        """The `ArraySpec`s of a batch."""
        rows = self.options.batch_size if self.options.full_batches else None
        list_form = "" if self.options.list_form == "padded" else self.options.list_form
        specs = [
            ArraySpec(field.dtype, (rows, *field.dims), list_form if None in field.dims else "")
            for field in self.layout.fields
        ]
        return map_with_paths(lambda _, index: specs[index], self.layout.element(for_keras=False))

    def pad_values(self) -> dict[int, object]:
        """Return what each field's lists are padded with, by its index in the layout, if they are.

        Text is padded only with text, and numbers only with a number.
        """
        pads: dict[int, object] = {}
        for index, field in enumerate(self.layout.fields):
            if None not in field.dims or self.options.list_form != "padded":
                continue
            pad = self.options.pad_value
            if pad is None or isinstance(pad, (str, bytes)) != field.is_string:
                pad = "" if field.is_string else 0
            pads[index] = casts.fill_value(field.name, pad, field.dtype, field.unit, pa.null())
        return pads

    def plan(self, run: Run) -> Plan | None:
        """Return the plan, or None for a stream, which cannot be counted."""
        return None

    def order_record(self, run: Run) -> JsonObject:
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

    def _transformed(self, columns: Columns) -> Columns:
        return columns if self.transformer is None else self.transformer(columns)

    def _deliver(self, columns: Columns, rows: int, steps: int | None, replicas: int) -> Blocks:
        """Make the blocks of so many full `steps`, or for None of one short step of `rows` rows.

        Filler repeats the first row of `columns`, which has one even when `rows` is 0.
        """
        columns, padded = self._transformed(columns), self.layout.weight is not None
        if steps is not None:
            weights = [np.ones(rows, np.float32)] if padded else []
            yield Block(steps * replicas, [*columns, *weights])
            return
        for mine in np.array_split(np.arange(rows), replicas):
            chosen = np.pad(mine, (0, self.options.batch_size - len(mine))) if padded else mine
            weights = [(np.arange(len(chosen)) < len(mine)).astype(np.float32)] if padded else []
            yield Block(1, [*ops.gather(columns, chosen), *weights])
