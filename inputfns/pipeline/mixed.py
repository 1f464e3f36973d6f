"""The pipeline of `mix`: several counted inputs, each with its share of every batch.

Each input keeps its own order and lanes. Every lane of the mix takes the same number of rows from
the same lane of each input, so an input gives all its rows before it gives one again.

The first input sets the length of an epoch. The others are read as endless streams, which go on in
each epoch from where they were. `order/mix_pattern.py` says which input each row comes from. Each
input's rows go through its own chain of steps, and only then are they interleaved.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from inputfns.errors import InputError
from inputfns.pipeline.assembly import reassembled
from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.batching.row_queue import Gather, OpenLanes, take_steps
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.casts import dtype_name
from inputfns.pipeline.columns.encoding import summary_of
from inputfns.pipeline.feeds.table import TableFeed, counted, counted_plan, pass_threads
from inputfns.pipeline.one_input import OneInput
from inputfns.pipeline.options import Options
from inputfns.pipeline.order.mix_pattern import EpochPatterns, MixPattern
from inputfns.pipeline.order.plan import Plan, StepRange
from inputfns.pipeline.step_rows import StepRows, joined_by_step
from inputfns.support.versioned_json import JsonObject

# Patterns are costly to set up, and every plan and pass asks for them again.
_pattern = functools.lru_cache(8)(MixPattern)
_epoch_patterns = functools.lru_cache(8)(EpochPatterns)


class MixedPipeline(Pipeline):
    """A pipeline of several inputs. Its options and its layout are those of the first input."""

    shares: tuple[float, ...]

    def __init__(self, inputs: Sequence[OneInput], shares: Sequence[float]) -> None:
        super().__init__(inputs[0])
        self.inputs, self.shares = list(inputs), tuple(shares)
        self.name = f"a mix of {len(inputs)} inputs"
        for number, chain in enumerate(inputs):
            if chain.start.num_rows == 0:
                raise InputError(
                    f"input {number} of the mix, {chain.name}, has no rows.",
                    "Check its data and filters, or leave it out.",
                )
            _require_same_columns(inputs[0], chain, number)

    @property
    def _feeds(self) -> list[TableFeed]:
        return [counted(each.feed) for each in self.inputs]

    def changed(self, change: Callable[[Options], Options]) -> MixedPipeline:
        inputs = [reassembled(each, change(each.options)) for each in self.inputs]
        return MixedPipeline(inputs, self.shares)

    def pattern(self, plan: Plan) -> MixPattern:
        return _pattern(self.shares, plan.global_batch // plan.lanes)

    def plan(self, assignment: Assignment) -> Plan:
        """Return the plan of the mix, whose epoch has enough rows to hold all the first input's.

        If the first input has 600 rows and a share of 0.75, an epoch has about 800 rows.
        """
        # Padding fits any number of rows, so this plan only checks the lanes.
        plan = counted_plan(dataclasses.replace(self.options, remainder="pad"), assignment, 1)
        pattern, first_rows = self.pattern(plan), self._feeds[0].num_rows
        rows = pattern.rows_for(first_rows, plan.lanes)
        carried = plan.epochs and pattern.rows_for(first_rows * plan.epochs, plan.lanes)
        remainder = self.options.remainder
        return dataclasses.replace(plan, rows=rows, remainder=remainder, carried_rows=carried)

    def _patterns(self, plan: Plan, assignment: Assignment) -> EpochPatterns:
        """Return the pattern of each epoch. A run recorded with version 1 has the same in all."""
        cycle_rows = plan.rows_before(plan.cycle_steps) if plan.cycle_steps else plan.rows
        step_rows, may_vary = plan.global_batch // plan.lanes, assignment.recorded_pattern != 1
        is_carried = plan.remainder == "carry"  # Its one cycle never starts the pattern again.
        return _epoch_patterns(
            self.shares, step_rows, cycle_rows // plan.lanes, may_vary and not is_carried
        )

    def rows_before(self, assignment: Assignment, step: int) -> np.ndarray:
        """Return, for each input, how many rows all workers take before this training step."""
        plan = self.plan(assignment)
        patterns = self._patterns(plan, assignment)

        def in_cycle(cycle: int, steps: int) -> np.ndarray:
            """Count each input's rows in a cycle's first steps. `extra` lanes have one more."""
            pattern, (lane_rows, extra) = (
                patterns.of(cycle),
                divmod(plan.rows_before(steps), plan.lanes),
            )
            fewer, more = pattern.counts_before(lane_rows), pattern.counts_before(lane_rows + 1)
            return fewer * (plan.lanes - extra) + more * extra

        cycles, rest = divmod(step, plan.cycle_steps) if plan.cycle_steps else (0, step)
        # `patterns` counts the rows that every lane has. A cycle's last rows, which only some lanes
        # get, are added here.
        uneven = in_cycle(0, plan.cycle_steps or 0) - plan.lanes * patterns.counts_before(1)
        return (
            plan.lanes * patterns.counts_before(cycles) + cycles * uneven + in_cycle(cycles, rest)
        )

    def check_data(self, assignment: Assignment) -> None:
        for each in self.inputs:
            each.feed.check_data(dataclasses.replace(assignment, recorded_shuffle=None))

    def order_record(self, assignment: Assignment) -> JsonObject:
        """Return the record of the mix, in which each input's entries carry its number."""
        record = self.record_of_batches(assignment)
        record["full_steps"] = self.plan(assignment).full_steps
        record["settings"]["the weights of the mix"] = list(self.shares)
        record["content"], record["pattern"] = [], 2
        for number, chain in enumerate(self.inputs):
            input_record = chain.data_record(assignment)
            record["data"] |= {
                f"{name} (input {number})": v for name, v in input_record["data"].items()
            }
            record["content"] += input_record.get("content") or [""] * len(input_record["data"])
            record["pieces"] += f"{input_record['pieces']},"
            settings = chain.own_settings() | {
                "rows": chain.feed.num_rows,
                "window": input_record["mixing"],
            }
            record["settings"] |= {f"{name} of input {number}": v for name, v in settings.items()}
        return record

    def step_rows(
        self, assignment: Assignment, pass_number: int, stop: threading.Event
    ) -> Generator[StepRows, None, None]:
        """Yield the rows of one pass, with the inputs interleaved.

        All inputs share one pool of threads. A block travels as a list, with a `StepRows` for each
        input and a last one for the mix. Each chain of steps works on its own entry, and `_blended`
        joins them.
        """
        plan, assignment = (
            self.plan(assignment),
            dataclasses.replace(assignment, recorded_shuffle=None),
        )
        first_epoch = assignment.epoch_of(pass_number, self.options)
        is_carried = plan.remainder == "carry"
        patterns, feeds = self._patterns(plan, assignment), self._feeds
        # How many rows a lane takes from each input in the first cycle.
        per_cycle = patterns.counts_before(1)
        most_steps = min(feed.steps_in_a_block(plan) for feed in feeds)
        with contextlib.ExitStack() as stack:
            block_bytes = max(feed.block_bytes for feed in feeds)
            pool, blocks_ahead = pass_threads(self.options, block_bytes, stop)
            stack.enter_context(pool)
            readers = []
            for number, feed in enumerate(feeds):
                # The later inputs carry their tails, so each is one endless cycle. Unless the mix
                # carries too, the first begins anew in each epoch, and "pad" fits any number of
                # rows.
                remainder = "carry" if number or is_carried else "pad"
                input_plan = dataclasses.replace(
                    plan, rows=feed.num_rows, epochs=None, remainder=remainder
                )
                order = feed.pass_order(
                    assignment, input_plan, 0 if number else first_epoch, (number,)
                )
                is_repeated = plan.epochs != 1 or per_cycle[number] * plan.lanes > feed.num_rows
                readers.append(
                    stack.enter_context(feed.open_lanes(assignment, order, pool, is_repeated))
                )

            def blocks() -> Iterator[Callable[[], list[StepRows]]]:
                for steps in plan.step_ranges(assignment.start_step, most_steps):
                    epoch = first_epoch + steps.cycle
                    taken = patterns.counts_before(pass_number if is_carried else epoch)
                    taken[0] = 0  # The first input begins anew in each cycle.
                    yield from self._rows_of(
                        steps, plan, assignment, readers, taken, epoch, patterns.of(epoch)
                    )

            has_workers = any(feed.has_workers for feed in feeds)
            stream: Iterator[list[StepRows]] = pool.in_order(
                blocks(), 0 if has_workers else blocks_ahead
            )
            for number, chain in enumerate(self.inputs):
                made = chain.through_steps(stream, number, assignment, stop)
                stream = stack.enter_context(contextlib.closing(made))
            yield from map(self._blended, stream)

    def _rows_of(
        self,
        steps: StepRange,
        plan: Plan,
        assignment: Assignment,
        readers: Sequence[OpenLanes],
        taken: np.ndarray,
        epoch: int,
        pattern: MixPattern,
    ) -> Iterator[Callable[[], list[StepRows]]]:
        """Yield a task for each block of these training steps, which gathers its rows.

        `taken` is how many rows a lane has had from each input in earlier cycles. There is a queue
        for each lane and input, in that order. Say a lane's rows in these steps come from the
        inputs `[0, 0, 1, 0]`, and `taken` is `[0, 5]`. Its queues then hold its rows 0 to 2 of
        input 0, and its row 5 of input 1.
        """
        lanes, count = plan.lanes_of(assignment.worker), len(readers)
        queues, inputs = [], []
        for lane in lanes:
            in_lane = plan.lane_range(lane, steps)
            start, stop = in_lane.start, in_lane.stop
            inputs.append(pattern.inputs_between(start, stop).reshape(steps.steps, -1))
            ends = zip(
                *(taken + pattern.counts_before(edge) for edge in (start, stop)), strict=True
            )
            for number, (low, high) in enumerate(ends):
                # A lane's n-th row has the position n * lanes + lane in its input.
                first, last = (int(row) * plan.lanes + lane for row in (low, high - 1))
                input_range = steps._replace(
                    cycle=0 if number else steps.cycle, start=first, stop=last + 1
                )
                queues.append(readers[number].queue(lane, input_range))
        # [step, lane * input]
        sizes = np.stack([(each == n).sum(axis=1) for each in inputs for n in range(count)], axis=1)
        done = 0
        for block_sizes, parts in take_steps(queues, sizes):
            by_input = block_sizes.reshape(len(block_sizes), len(lanes), count)
            key = self.options.seed, assignment.salt, epoch
            input_of_row = np.hstack(
                [each[done : done + len(block_sizes)] for each in inputs]
            ).ravel()
            rows = StepRows(key, steps.first + done, lanes, by_input.sum(axis=2), [], input_of_row)
            done += len(block_sizes)
            yield functools.partial(self._gathered, rows, by_input, parts)
            del parts  # Otherwise its shuffle windows would stay while the next ones are loaded.

    def _gathered(
        self, rows: StepRows, sizes: np.ndarray, parts: Sequence[Sequence[Gather]]
    ) -> list[StepRows]:
        """Return a `StepRows` for each input, and then the mix's, which has no columns yet.

        `sizes` has the shape `[step, lane, input]`. If this worker has no row in the step, the
        first input supplies a spare one for filler to repeat.
        """
        count = len(self.inputs)
        own_rows = [
            self._own_rows(n, rows._replace(sizes=sizes[:, :, n]), parts[n::count])
            for n in range(count)
        ]
        if not rows.rows:
            own_rows[0] = rows._replace(columns=self._feeds[0].spare_row())
        return [*own_rows, rows]

    def _own_rows(self, number: int, rows: StepRows, lanes: Sequence[Sequence[Gather]]) -> StepRows:
        """Gather one input's rows, and give them a random key with that input's seed and number."""
        key = self.inputs[number].options.seed, *rows.key[1:], number
        return rows._replace(
            key=key, columns=joined_by_step(lanes, rows.sizes) if rows.rows else []
        )

    def _blended(self, block: list[StepRows]) -> StepRows:
        """Join the inputs' transformed rows, with their columns in the first's order.

        The rows are first joined input by input, and then moved to where the pattern wants them. If
        the pattern is `[0, 1, 0]`, the joined rows `[a0, a1, b0]` are gathered in the order
        `[0, 2, 1]`.
        """
        *by_input, rows = block
        columns_by_input = []
        for chain, input_rows in zip(self.inputs, by_input, strict=True):
            if input_rows.columns:
                names = (field.name for field in chain.layout.given)
                by_name = dict(zip(names, input_rows.columns, strict=True))
                columns_by_input.append([by_name[field.name] for field in self.layout.given])
        if rows.inputs is None or not rows.rows:
            return rows._replace(columns=columns_by_input[0], inputs=None)
        order = np.empty(rows.rows, np.int64)
        order[np.argsort(rows.inputs, kind="stable")] = np.arange(rows.rows)
        return rows._replace(columns=ops.gather(ops.join(columns_by_input), order))


def _require_same_columns(first: OneInput, other: OneInput, number: int) -> None:
    expected, found = _schema(first), _schema(other)
    for name in expected | found:
        if expected.get(name) != found.get(name):
            raise InputError(
                f"the inputs of a mix must give the same columns, but {name} is "
                f"{expected.get(name, 'missing')} in input 0 and {found.get(name, 'missing')} in "
                f"input {number}, {other.name}.",
                "Make them alike with columns=, label=, weight=, dtypes=, encode= or map.",
            )


def _schema(pipeline: OneInput) -> dict[str, str]:
    """Return all that the inputs of a mix must agree on, in words that an error can quote."""
    options = pipeline.options
    schema = {
        f"column {field.name!r}": f"{dtype_name(field.dtype)} of shape {(None, *field.dims)}"
        for field in pipeline.layout.given
    }
    for name, table in pipeline.vocabularies.items():
        schema[f"the vocabulary of {name!r}"] = summary_of(table)
    return schema | {"label": repr(options.label), "weight": repr(options.weight)}
