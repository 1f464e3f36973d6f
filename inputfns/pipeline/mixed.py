"""The pipeline of `mix`: several counted inputs, each with its share of every batch.

Each input keeps its own order and lanes. Every lane of the mix takes the same number of rows from
the same lane of each input, so an input gives all its rows before it gives one again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from inputfns.errors import InputError
from inputfns.pipeline.base import Pipeline, Run
from inputfns.pipeline.batching.row_queue import Gather, OpenLanes, take_steps
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.casts import dtype_name
from inputfns.pipeline.columns.encoding import summary_of
from inputfns.pipeline.counted import CountedPipeline, counted_plan, pass_threads
from inputfns.pipeline.one_source import SourcePipeline
from inputfns.pipeline.options import Options
from inputfns.pipeline.order.mix_pattern import MixPattern
from inputfns.pipeline.order.plan import Plan, StepRange
from inputfns.pipeline.step_rows import StepRows, joined_by_step
from inputfns.support.versioned_json import JsonObject

_pattern = functools.lru_cache(8)(MixPattern)


class MixedPipeline(Pipeline):
    """Its options and layout are those of the first input."""

    def __init__(self, inputs: Sequence[CountedPipeline], shares: Sequence[float]) -> None:
        self.inputs, self.shares, first = list(inputs), tuple(shares), inputs[0]
        self.options, self.layout = first.options, first.layout
        self.name = f"a mix of {len(inputs)} inputs"
        for number, each in enumerate(inputs):
            if not each.num_rows:
                raise InputError(
                    f"input {number} of the mix, {each.name}, has no rows.",
                    "Check its data and filters, or leave it out.",
                )
            _require_same_columns(first, each, number)

    def changed(self, change: Callable[[Options], Options]) -> MixedPipeline:
        return MixedPipeline([each.changed(change) for each in self.inputs], self.shares)

    def pattern(self, plan: Plan) -> MixPattern:
        return _pattern(self.shares, plan.global_batch // plan.lanes)

    def plan(self, run: Run) -> Plan:
        # Padding fits any number of rows, so this plan only checks the lanes.
        plan = counted_plan(dataclasses.replace(self.options, remainder="pad"), run, 1)
        pattern, first_rows = self.pattern(plan), self.inputs[0].num_rows
        rows = pattern.rows_for(first_rows, plan.lanes)
        carried = plan.epochs and pattern.rows_for(first_rows * plan.epochs, plan.lanes)
        remainder = self.options.remainder
        return dataclasses.replace(plan, rows=rows, remainder=remainder, carried_rows=carried)

    def rows_before(self, run: Run, step: int) -> np.ndarray:
        """Return how many rows all workers take from each input in the first so many steps."""
        plan = self.plan(run)
        pattern = self.pattern(plan)

        def in_cycle(steps: int) -> np.ndarray:
            each, extra = divmod(plan.rows_before(steps), plan.lanes)
            fewer, more = pattern.counts_before(each), pattern.counts_before(each + 1)
            return fewer * (plan.lanes - extra) + more * extra

        cycles, rest = divmod(step, plan.cycle_steps) if plan.cycle_steps else (0, step)
        return cycles * in_cycle(plan.cycle_steps or 0) + in_cycle(rest)

    def check_data(self, run: Run) -> None:
        for each in self.inputs:
            each.check_data(dataclasses.replace(run, recorded_shuffle=None))

    def order_record(self, run: Run) -> JsonObject:
        record = super().order_record(run)
        record["full_steps"] = self.plan(run).full_steps
        record["settings"]["the weights of the mix"] = list(self.shares)
        record["content"] = []
        for number, each in enumerate(self.inputs):
            own = each.data_record(run)
            record["data"] |= {f"{name} (input {number})": v for name, v in own["data"].items()}
            record["content"] += own["content"] or [""] * len(own["data"])
            record["pieces"] += f"{own['pieces']},"
            settings = each.own_settings() | {"rows": each.num_rows, "window": own["mixing"]}
            record["settings"] |= {f"{name} of input {number}": v for name, v in settings.items()}
        return record

    def step_rows(
        self, run: Run, pass_number: int, stop: threading.Event
    ) -> Generator[StepRows, None, None]:
        plan, run = self.plan(run), dataclasses.replace(run, recorded_shuffle=None)
        first_epoch = pass_number * (plan.epochs or 1)
        is_carried = plan.remainder == "carry"
        # What each lane takes from each input in a cycle: the others go on from there in the next.
        cycle_rows = plan.rows_before(plan.cycle_steps) if plan.cycle_steps else plan.rows
        per_cycle = self.pattern(plan).counts_before(cycle_rows // plan.lanes)
        most_steps = min(each.block_steps(plan) for each in self.inputs)
        with contextlib.ExitStack() as stack:
            block_bytes = max(each.block_bytes for each in self.inputs)
            pool, ahead = pass_threads(self.options, block_bytes, stop)
            stack.enter_context(pool)
            readers = []
            for number, each in enumerate(self.inputs):
                remainder = "carry" if number or is_carried else "pad"
                own = dataclasses.replace(
                    plan, rows=each.num_rows, epochs=None, remainder=remainder
                )
                order = each.pass_order(run, own, 0 if number else first_epoch, (number,))
                is_repeated = plan.epochs != 1 or per_cycle[number] * plan.lanes > each.num_rows
                readers.append(stack.enter_context(each.open_lanes(run, order, pool, is_repeated)))

            def blocks() -> Iterator[Callable[[], list[StepRows]]]:
                for steps in plan.step_ranges(run.start_step, most_steps):
                    epoch = first_epoch + steps.cycle
                    taken = per_cycle * (pass_number if is_carried else epoch)
                    taken[0] = 0
                    yield from self._rows_of(steps, plan, run, readers, taken, epoch)

            is_slow = any(each.has_workers for each in self.inputs)
            stream: Iterator[list[StepRows]] = pool.in_order(blocks(), 0 if is_slow else ahead)
            for number, each in enumerate(self.inputs):
                stream = each.transformed(stream, number, run, stop, stack)
            yield from map(self._blended, stream)

    def _rows_of(
        self,
        steps: StepRange,
        plan: Plan,
        run: Run,
        readers: Sequence[OpenLanes],
        taken: np.ndarray,
        epoch: int,
    ) -> Iterator[Callable[[], list[StepRows]]]:
        """Yield a task for each block of these steps, which gathers its rows.

        `taken` is how many rows a lane has had from each input in earlier cycles.
        """
        pattern, lanes, count = self.pattern(plan), plan.lanes_of(run.worker), len(readers)
        queues, inputs = [], []
        for lane in lanes:
            in_lane = plan.lane_range(lane, steps)
            start, stop = in_lane.start, in_lane.stop
            inputs.append(pattern.inputs_between(start, stop).reshape(steps.steps, -1))
            ends = zip(*(taken + pattern.counts_before(at) for at in (start, stop)), strict=True)
            for number, (low, high) in enumerate(ends):
                # A lane's n-th row has the position n * lanes + lane in its input.
                first, last = (int(row) * plan.lanes + lane for row in (low, high - 1))
                own = steps._replace(cycle=0 if number else steps.cycle, start=first, stop=last + 1)
                queues.append(readers[number].queue(lane, own))
        # [step, lane * input]
        sizes = np.stack([(each == n).sum(axis=1) for each in inputs for n in range(count)], axis=1)
        done = 0
        for own_sizes, parts in take_steps(queues, sizes):
            by_input = own_sizes.reshape(len(own_sizes), len(lanes), count)
            key = self.options.seed, run.salt, epoch
            of_row = np.hstack([each[done : done + len(own_sizes)] for each in inputs]).ravel()
            rows = StepRows(key, steps.first + done, lanes, by_input.sum(axis=2), [], of_row)
            done += len(own_sizes)
            yield functools.partial(self._gathered, rows, by_input, parts)
            del parts  # or its windows would stay while the next ones are loaded

    def _gathered(
        self, rows: StepRows, sizes: np.ndarray, parts: Sequence[Sequence[Gather]]
    ) -> list[StepRows]:
        """Return each input's rows, and after them the mix's, as yet without columns."""
        count = len(self.inputs)
        own_rows = [
            self._own_rows(n, rows._replace(sizes=sizes[:, :, n]), parts[n::count])
            for n in range(count)
        ]
        if not rows.rows:
            own_rows[0] = rows._replace(columns=self.inputs[0].first_rows(1))
        return [*own_rows, rows]

    def _own_rows(self, number: int, rows: StepRows, lanes: Sequence[Sequence[Gather]]) -> StepRows:
        key = self.inputs[number].options.seed, *rows.key[1:], number
        return rows._replace(
            key=key, columns=joined_by_step(lanes, rows.sizes) if rows.rows else []
        )

    def _blended(self, block: list[StepRows]) -> StepRows:
        """Join the inputs' transformed rows, with their columns in the first's order."""
        *own_rows, rows = block
        made = []
        for own, each in zip(self.inputs, own_rows, strict=True):
            if each.columns:
                names = (field.name for field in own.layout.given)
                by_name = dict(zip(names, each.columns, strict=True))
                made.append([by_name[field.name] for field in self.layout.given])
        if rows.inputs is None or not rows.rows:
            return rows._replace(columns=made[0], inputs=None)
        order = np.empty(rows.rows, np.int64)
        order[np.argsort(rows.inputs, kind="stable")] = np.arange(rows.rows)
        return rows._replace(columns=ops.gather(ops.join(made), order))


def inputs_of(pipeline: Pipeline) -> Sequence[SourcePipeline]:
    """Return the inputs of a mix, and otherwise the pipeline itself."""
    if isinstance(pipeline, MixedPipeline):
        return pipeline.inputs
    assert isinstance(pipeline, SourcePipeline)
    return [pipeline]


def _require_same_columns(first: CountedPipeline, other: CountedPipeline, number: int) -> None:
    expected, found = _schema(first), _schema(other)
    for name in expected | found:
        if expected.get(name) != found.get(name):
            raise InputError(
                f"the inputs of a mix must give the same columns, but {name} is "
                f"{expected.get(name, 'missing')} in input 0 and {found.get(name, 'missing')} in "
                f"input {number}, {other.name}.",
                "Make them alike with columns=, label=, weight=, dtypes=, encode= or map.",
            )


def _schema(pipeline: CountedPipeline) -> dict[str, str]:
    options = pipeline.options
    schema = {
        f"column {field.name!r}": f"{dtype_name(field.dtype)} of shape {(None, *field.dims)}"
        for field in pipeline.layout.given
    }
    for name, table in pipeline.vocabularies.items():
        schema[f"the vocabulary of {name!r}"] = summary_of(table)
    return schema | {"label": repr(options.label), "weight": repr(options.weight)}
