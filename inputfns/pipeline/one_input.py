"""One input: a chain whose rows are read in the order of a pass.

Take `parquet_input_fn(...).map(f).filter(g).encode(words).map(h)`. `filter` is run once, with `f`
before it, and its result is stored. From then on a pass reads that result: a feed shuffles it and
applies `encode` as it decodes, and `h` runs on each block. So a chain has three parts:

    start -> the steps up to the last that is run once -> feed -> the block steps -> batches
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import posixpath
import threading
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence

from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.columns import nullable
from inputfns.pipeline.columns.decode import NullError, check_weights
from inputfns.pipeline.columns.encoding import summary_of
from inputfns.pipeline.columns.fields import columns_of, require_named
from inputfns.pipeline.columns.layout import Layout, feature_names, with_weight
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.feeds.base import Demands, Feed
from inputfns.pipeline.feeds.table import TableFeed
from inputfns.pipeline.step_rows import StepRows
from inputfns.pipeline.steps.base import Chain, Step, Work
from inputfns.pipeline.steps.chunks import Chunk, ChunkStream
from inputfns.storage.file import short_digest
from inputfns.support.versioned_json import JsonObject

_MOST_SLOW_ROWS = 4096  # of a block, if a function is slow enough to need workers


class OneInput(Chain):
    """A chain that can be read in passes. `assembly.py` builds one from the options.

    Its parts are worked out when they are first needed, since asking for the feed runs the steps
    that are run once.
    """

    @functools.cached_property
    def layout(self) -> Layout:
        """Which columns a batch has, and in what form. Working it out runs no step."""
        options, fields = self.options, self.fields
        if self.stored_steps():
            fields = [dataclasses.replace(field, is_coded=False) for field in fields]
        naming = dataclasses.replace(self.naming, lists=self.start.naming.lists)
        features = feature_names(columns_of(fields), options)
        layout = Layout(with_weight(fields, options.weight), features, options, naming)
        if isinstance(options.ragged, Mapping):
            require_named("ragged", options.ragged, self.all_names, self.unread_names, fields)
        return layout

    @functools.cached_property
    def block_steps(self) -> Sequence[Step]:
        """The steps that run on each block. An `encode` that comes first is left to the feed."""
        steps = self.steps[self.stored_steps() :]
        return steps[1:] if steps and steps[0].only_encodes else steps

    @functools.cached_property
    def own_feed(self) -> Feed:
        """The feed of the last stored result, or else the start, without any `demands`.

        Asking for it runs the steps that are run once.
        """
        count = self.stored_steps()
        if not count:
            return self.start
        last = self.steps[count - 1]
        return TableFeed.of_result(last.result().source, last.fields, self.options)

    @functools.cached_property
    def demands(self) -> Demands:
        """What the block steps ask of the feed."""
        rest, steps = self.steps[self.stored_steps() :], self.block_steps
        # `rest` is longer than `steps` if it begins with an `encode` that is left to the feed.
        texts = (
            field.name for step in steps[:1] for field in step.before.fields if field.is_string
        )
        return Demands(
            encode=rest[0].vocabularies if len(rest) > len(steps) else {},
            encode_later={k: v for s in steps if s.only_encodes for k, v in s.vocabularies.items()},
            nullable={*texts, *(name for step in steps for name in step.takes_nulls)},
            has_lanes=bool(self.random_maps),
            has_text=any(field.is_string and not field.is_coded for field in self.fields),
            largest_row_bytes=max((step.row_bytes for step in steps), default=0),
            most_block_rows=_MOST_SLOW_ROWS if any(s.workers for s in steps) else float("inf"),
        )

    @functools.cached_property
    def feed(self) -> Feed:
        """The feed that a pass reads. It meets the demands of the block steps and the batches."""
        padded = sum(self.layout.fields[index].row_bytes for index in self.layout.pads)
        # A block step may change the weights, so in that case `finished` checks them instead.
        weight = None if self.block_steps else self.options.weight
        demands = dataclasses.replace(self.demands, padded_row_bytes=padded, weight=weight)
        return self.own_feed.under(demands)

    def __getstate__(self) -> dict[str, object]:
        """Leave out the feeds that read a step's stored result, since that is not pickled."""
        dropped = ("feed", "own_feed") if self.stored_steps() else ()
        return {name: value for name, value in vars(self).items() if name not in dropped}

    def step_rows(
        self, assignment: Assignment, pass_number: int, stop: threading.Event
    ) -> Generator[StepRows, None, None]:
        with contextlib.closing(self.feed.step_rows(assignment, pass_number, stop)) as feed_rows:
            blocks = self.through_steps(([rows] for rows in feed_rows), 0, assignment, stop)
            with contextlib.closing(blocks):
                yield from (rows for (rows,) in blocks)

    def through_steps(
        self,
        blocks: Iterator[list[StepRows]],
        own: int,
        assignment: Assignment,
        stop: threading.Event,
    ) -> Generator[list[StepRows], None, None]:
        """Yield the blocks, after running the block steps on the entry `own` of each.

        A block is a list because a mix has an entry for each input. The steps see only chunks, and
        may read several ahead, but they give one chunk for each and keep the order. So the rest of
        each block waits in a queue until its chunk comes out.
        """
        if not self.block_steps:
            yield from blocks
            return
        waiting: collections.deque[list[StepRows]] = collections.deque()

        def chunk_of(block: list[StepRows]) -> Chunk:
            # The waiting block gives up its columns, so that they can be freed once they are used.
            rows, block[own] = block[own], block[own]._replace(columns=[])
            waiting.append(block)
            columns = rows.columns and self.feed.masked.with_nulls(rows.columns)
            return Chunk(columns, draws=list(rows.draws()) if self.random_maps else ())

        work = Work(stop, self.work().most_bytes, self.feed.block_bytes, assignment.idle_pools)
        try:
            with contextlib.closing(self.after_block_steps(map(chunk_of, blocks), work)) as chunks:
                for chunk in chunks:
                    block = waiting.popleft()
                    block[own] = block[own]._replace(columns=self.finished(chunk))
                    del chunk
                    yield block
        except NullError as error:
            raise self._located(error, stop) from None

    def after_block_steps(self, chunks: Iterable[Chunk], work: Work) -> ChunkStream:
        with contextlib.ExitStack() as stack:
            for step in self.block_steps:
                chunks = stack.enter_context(contextlib.closing(step.stream(chunks, work)))
            yield from chunks

    def finished(self, chunk: Chunk) -> Columns:
        """Return a chunk's columns for the batches. Raise if a null or a bad weight is left."""
        columns = list(chunk.columns)
        for index, field in enumerate(self.layout.given if columns else ()):
            columns[index] = nullable.without_nulls(columns[index], field, chunk.location)
            if field.is_weight:
                check_weights(columns[index], field, chunk.location)
        return columns

    def _located(self, error: NullError, stop: threading.Event) -> NullError:
        """Return an error that names the null's row, or the given error if none is found.

        A shuffled block does not know where its rows came from. So the chain is read again in
        stored order, until the null turns up. A generator is not read again.
        """
        try:
            with contextlib.closing(self.chunks()) as chunks:
                for chunk in chunks if self.is_counted else ():
                    self.finished(chunk)
                    if stop.is_set():
                        break
        except NullError as located:
            return located
        return error

    # The resume record

    def own_settings(self) -> JsonObject:
        """Return the settings that each input of a mix has for itself."""
        options, is_random = self.options, self.options.shuffle or self.random_maps
        settings: JsonObject = {
            "seed": options.seed if is_random else None,
            "shuffle": options.shuffle,
        }
        if self.random_maps:
            settings["the number of maps with rng"] = self.random_maps
        if places := [(posixpath.basename(each.path), each.place) for each in self.start.skipped]:
            summary = f"{len(places):,} (digest {short_digest(repr(places))})"
            settings["what skip_errors leaves out"] = summary
        for name, table in self.vocabularies.items():
            settings[f"the vocabulary of {name!r}"] = summary_of(table)
        steps = [
            f"{words} with {rows:,} rows" if step.is_run_once else words
            for step, rows in zip(self.steps, self.row_counts()[1:], strict=True)
            if (words := step.settings())
        ]
        if steps:
            settings["the chain of steps"] = ", then ".join(steps)
        return settings

    def data_record(self, assignment: Assignment) -> JsonObject:
        """Return the part of a resume record that identifies the data and its shuffle."""
        record: JsonObject = {"data": {}, "pieces": ""} | self.start.data_record()
        if self.stored_steps() and self.feed.source is not None:
            record["pieces"] += self.feed.source.digest
        return record | {"mixing": self.feed.shuffle_record(assignment)}

    def is_as_stored(self, names: Collection[str]) -> bool:
        """Tell whether these columns have all the start's rows, with the values that are stored."""
        fields = (field for field in self.fields if field.name in names)
        return all(step.only_encodes for step in self.steps) and all(f.is_as_stored for f in fields)
