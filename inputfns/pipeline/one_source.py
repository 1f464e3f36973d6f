"""What the pipelines of one source share: the transforms, the layout, and a scan of all rows."""

from __future__ import annotations

import abc
import collections
import contextlib
import dataclasses
import posixpath
import threading
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from inputfns.errors import InputError
from inputfns.pipeline.base import Pipeline, Run
from inputfns.pipeline.columns.decode import decode, rows_with_null
from inputfns.pipeline.columns.encoding import Encoder, summary_of
from inputfns.pipeline.columns.fields import FieldSpec, require_named
from inputfns.pipeline.columns.layout import Layout, Naming, feature_names, with_weight
from inputfns.pipeline.columns.ops import Column, Columns
from inputfns.pipeline.columns.transform import Transformer, names_rng
from inputfns.pipeline.map_workers import Call, MapWorkers
from inputfns.pipeline.step_rows import StepRows
from inputfns.sources.base import Chunks, RowLocation, with_progress
from inputfns.sources.skipping import Skipped
from inputfns.storage.file import short_digest
from inputfns.store import budget
from inputfns.support.processes import IdlePools
from inputfns.support.versioned_json import JsonObject

Stage = tuple[Transformer, MapWorkers | None]

_MOST_SLOW_ROWS = 4096  # of a block, if a function is slow enough to need workers


class ScannedRows(NamedTuple):
    location: RowLocation
    stored: pa.RecordBatch
    """The rows as the source holds them."""
    columns: dict[str, Column]
    """The rows as they are delivered, by field name."""


class SourcePipeline(Pipeline):
    fields: list[FieldSpec]
    """What is read, before any transform."""
    transformers: list[Transformer]
    num_rows: int | None = None
    skipped: Sequence[Skipped] = ()
    has_workers = False
    """Whether the option `workers` applies."""

    @abc.abstractmethod
    def _given_rows(
        self, run: Run, pass_number: int, stop: threading.Event
    ) -> Generator[StepRows, None, None]:
        """Yield one pass, before the transforms."""

    @abc.abstractmethod
    def _stored_chunks(self, fields: list[FieldSpec], keep_codes: bool) -> Chunks:
        """Yield every row once and in order, with at least these fields' columns."""

    def _lay_out(
        self,
        features: list[str],
        naming: Naming,
        sample: Callable[[], Columns],
        stored_names: Collection[str],
    ) -> None:
        """Settle the transforms and the layout. Only a transform needs a sample."""
        options, lists, self.transformers = self.options, naming.lists, []
        if options.workers and not self.has_workers:
            raise InputError(
                f"workers is for indexed_input_fn; {self.name} is read by threads.",
                f"To run a function in processes, call .map(function, workers={options.workers}).",
            )
        maps = [(*each, names_rng(each.function)) for each in options.added_maps]
        functions = maps if options.transform is None else [(options.transform, 0, False), *maps]
        fields, known = self.fields, {name for field in self.fields for name in field.names}
        columns = sample() if functions else []
        for function, workers, takes_rng in functions:
            encode = {name: each for name, each in options.encode.items() if name not in known}
            number = self.random_transforms if takes_rng else None
            last = Transformer(function, fields, naming, columns, encode, number, workers)
            self.transformers.append(last)
            fields, naming, columns = last.fields, last.naming, last.sample
            features = feature_names(list(naming.keys), options)
            known.update(name for field in fields for name in field.names)
        fields[:] = with_weight(fields, options.weight)
        self.layout = Layout(fields, features, options, dataclasses.replace(naming, lists=lists))
        unread, made = set(stored_names) - known, [*self.fields, *fields]
        require_named("encode", options.encode, self.vocabularies, unread, made)
        if isinstance(options.ragged, Mapping):
            require_named("ragged", options.ragged, known, unread, made)

    @property
    def random_transforms(self) -> int:
        return sum(each.rng_number is not None for each in self.transformers)

    @property
    def vocabularies(self) -> dict[str, Encoder]:
        """Those that are in use, by field name."""
        fields = [*self.fields, *(field for each in self.transformers for field in each.fields)]
        return {field.name: field.vocabulary for field in fields if field.vocabulary is not None}

    def own_settings(self) -> JsonObject:
        """Return the settings of a resume record that each input of a mix has for itself."""
        options, is_random = self.options, self.options.shuffle or self.random_transforms
        settings: JsonObject = {
            "seed": options.seed if is_random else None,
            "shuffle": options.shuffle,
        }
        if self.random_transforms:
            settings["the number of maps with rng"] = self.random_transforms
        if places := [(posixpath.basename(each.path), each.place) for each in self.skipped]:
            summary = f"{len(places):,} (digest {short_digest(repr(places))})"
            settings["what skip_errors leaves out"] = summary
        for name, table in self.vocabularies.items():
            settings[f"the vocabulary of {name!r}"] = summary_of(table)
        return settings

    def order_record(self, run: Run) -> JsonObject:
        record = super().order_record(run)
        return record | {"settings": self.own_settings() | record["settings"]}

    def step_rows(
        self, run: Run, pass_number: int, stop: threading.Event
    ) -> Generator[StepRows, None, None]:
        with contextlib.ExitStack() as stack:
            given = stack.enter_context(
                contextlib.closing(self._given_rows(run, pass_number, stop))
            )
            stream = self.transformed(([rows] for rows in given), 0, run, stop, stack)
            yield from (rows for (rows,) in stream)

    def transformed(
        self,
        stream: Iterator[list[StepRows]],
        own: int,
        run: Run,
        stop: threading.Event,
        stack: contextlib.ExitStack,
    ) -> Iterator[list[StepRows]]:
        """Transform one entry of each list, if it has columns. The stack ends the workers."""
        for each, workers in self._started(stack, stop, run.idle_pools):
            most_blocks = workers.most_bytes // max(self.block_bytes, 1) if workers else 0
            stream = _transformed(stream, own, each, workers, most_blocks)
        return stream

    def _started(
        self,
        stack: contextlib.ExitStack,
        stop: threading.Event,
        idle: IdlePools | None = None,
        stages: int | None = None,
    ) -> list[Stage]:
        pools = max(sum(bool(each.workers) for each in self.transformers), 1)
        most_bytes = max(
            budget.divide(self.options.memory_budget).map_calls // pools, budget.LEAST_BYTES
        )
        return [
            (each, stack.enter_context(each.started(each.workers, most_bytes, stop, idle)))
            for each in self.transformers[:stages]
        ]

    def block_rows(self, row_bytes: float) -> float:
        """Return how many rows fit in a block, at every stage."""
        padded = sum(self.layout.fields[at].row_bytes for at in self.layout.pads)
        sizes = [row_bytes, *(each.row_bytes for each in self.transformers)]
        rows = self.block_bytes / (max(sizes) + 2 * padded)
        is_slow = any(each.workers for each in self.transformers)
        return min(rows, _MOST_SLOW_ROWS) if is_slow else rows

    @property
    def block_bytes(self) -> int:
        fields = [*self.fields, *self.layout.fields]
        has_text = any(field.is_string and not field.is_coded for field in fields)
        return budget.block_bytes(self.options.memory_budget, has_text)

    def _results(self, columns: Columns, chunk: int, stages: list[Stage]) -> list[pa.RecordBatch]:
        """Return what each of the first transforms makes of a chunk of a scan."""
        results: list[pa.RecordBatch] = []
        for number, (each, workers) in enumerate(stages):
            columns = self.transformers[number - 1].decode(results[-1]) if number else columns
            calls = each.submit(columns, [(len(columns[0]), (self.options.seed, chunk))], workers)
            results.append(each.collect(calls, workers))
        return results

    def scan(
        self, task: str, names: Collection[str] | None = None, allow_nulls: bool = False
    ) -> Generator[ScannedRows, None, None]:
        """Yield every row once and in order, decoded and transformed as `blocks` would.

        Without a transform, only the fields that `names` lists are read. With `allow_nulls`, a null
        that has no fill becomes a blank, or under a transform its row is left out of `columns`.
        """
        fields, strict = self.fields, [each for each in self.fields if each.fill is None]
        made, transformers = self.layout.given, self.transformers
        if not transformers:
            made = [each for each in fields if names is None or each.name in names]
            fields = [each.with_blank_fill() if allow_nulls else each for each in made]
        chunks = with_progress(self._stored_chunks(fields, False), self.num_rows, task)
        with contextlib.closing(chunks), contextlib.ExitStack() as stack:
            started = self._started(stack, threading.Event())
            for number, (location, stored) in enumerate(chunks):
                batch, found = stored, {}
                if transformers and allow_nulls:
                    kept = np.flatnonzero(~rows_with_null(stored, strict))
                    if len(kept) < len(stored):
                        location, batch = location[kept], stored.take(kept)
                if len(batch):
                    columns = decode(batch, fields, location)
                    if results := self._results(columns, number, started):
                        columns = transformers[-1].decode(results[-1])
                    found = dict(zip((each.name for each in made), columns, strict=True))
                yield ScannedRows(location, stored, found)

    def scan_stages(
        self, stages: Mapping[FieldSpec, int], task: str
    ) -> Generator[tuple[RowLocation, list[pa.RecordBatch]], None, None]:
        """Yield every row once, undecoded: as stored, and after each transform that is needed.

        `stages` has each wanted field, and how many transforms lie before it.
        """
        last = max(stages.values())
        fields = self.fields if last else list(stages)
        chunks = with_progress(self._stored_chunks(fields, True), self.num_rows, task)
        with contextlib.closing(chunks), contextlib.ExitStack() as stack:
            started = self._started(stack, threading.Event(), stages=last)
            for number, (location, batch) in enumerate(chunks):
                if len(batch):
                    columns = decode(batch, fields, location) if last else []
                    yield location, [batch, *self._results(columns, number, started)]


def _transformed(
    stream: Iterator[list[StepRows]],
    own: int,
    transformer: Transformer,
    workers: MapWorkers | None,
    most_blocks: int,
) -> Iterator[list[StepRows]]:
    """Workers get the next blocks while the first is collected. An error keeps its place."""
    waiting: collections.deque[tuple[list[StepRows], list[Call]]] = collections.deque()

    def finished() -> list[StepRows]:
        block, calls = waiting.popleft()
        if calls:
            columns = transformer.decode(transformer.collect(calls, workers))
            block[own] = block[own]._replace(columns=columns)
        return block

    def is_first_due() -> bool:
        if workers is None or not waiting:
            return bool(waiting)
        return len(waiting) > 1 and (len(waiting) >= most_blocks or not workers.has_room)

    while True:
        try:
            block = next(stream, None)
        except Exception:
            while waiting:
                yield finished()
            raise
        if block is None:
            break
        rows, block[own] = block[own], block[own]._replace(columns=[])
        calls = transformer.submit(rows.columns, rows.draws(), workers) if rows.columns else []
        waiting.append((block, calls))
        del block, rows, calls
        while is_first_due():
            yield finished()
    while waiting:
        yield finished()
