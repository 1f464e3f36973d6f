"""Works out how much of the data some training steps cover, and puts it in words.

This is the text of `InputFn.describe`. The numbers come from the plan alone, so no batch is made,
though a step of the chain that is run once is run to count its rows. One table, a mix, a stream and
a reader each have their own function or class. Rows are counted over all shards.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.columns.casts import dtype_name
from inputfns.pipeline.columns.encoding import summary_of
from inputfns.pipeline.feeds.table import counted
from inputfns.pipeline.one_input import OneInput
from inputfns.pipeline.options import DROP, WEIGHT
from inputfns.pipeline.order.plan import Plan, round_robin_count
from inputfns.pipeline.order.shuffle_choice import PLACES
from inputfns.pipeline.report.description import Description, TensorInfo
from inputfns.pipeline.step_rows import BUCKET_STEPS
from inputfns.support.nests import Nest, dotted, features_and_labels, flatten_with_paths

_UNKNOWN = "Whether training uses all the data cannot be known: a stream is not counted in advance."
_ENDLESS = "no end, as num_epochs=None; pass steps= to see how far a run gets"


def _tensors(specs: Nest, label: str = "") -> list[TensorInfo]:
    """Return a line for each tensor of a batch. `label` names a label that is in no dict."""
    features, labels = features_and_labels(specs)
    parts = ("feature", features, "(feature)"), ("label", labels, label or "(label)")
    return [
        TensorInfo(dotted(path) or lone, role, f"{s.form} {dtype_name(s.dtype)}".strip(), s.shape)
        for role, part, lone in parts
        for path, s in flatten_with_paths(part)
        if s is not None
    ]


def describe_reader(specs: Nest, steps: int | None) -> Description:
    """Describe an input that makes its own batches."""
    end = "until the reader raises StopIteration"
    details = {
        "Steps": end if steps is None else f"{steps:,}, or {end} if that comes first",
        "Rows seen": "one batch a step, of as many rows as the reader returns",
        "Order": "the reader's own; nothing is shuffled, sharded, dropped or padded",
    }
    return Description(
        _UNKNOWN, details, _tensors(specs), rows_dropped=0, rows_excluded=0, filler=0
    )


def describe_pipeline(pipeline: Pipeline, assignment: Assignment, steps: int | None) -> Description:
    """Describe so many training steps from `start_step` on, or for None the rest of the run."""
    columns = _tensors(pipeline.specs, pipeline.lone_label)
    first = pipeline.inputs[0]
    if pipeline.shares is not None:
        found = _describe_mix(pipeline, pipeline.shares, assignment, columns, steps)
    elif first.is_counted:
        found = _Coverage(first, assignment, steps).description(columns)
    else:
        found = _describe_stream(first, assignment, columns, steps)
    return dataclasses.replace(found, details={**found.details, **_preparation(pipeline)})


def _preparation(pipeline: Pipeline) -> dict[str, str]:
    """Return the details on skipped parts, vocabularies, steps, processes, weight and buckets.

    In a mix, the skipped parts of all inputs are counted, but the steps and vocabularies shown are
    those of input 0.
    """
    first, options, details = pipeline.inputs[0], pipeline.options, {}
    if skipped := sum(len(each.start.skipped) for each in pipeline.inputs):
        details["Skipped"] = f"{_counted(skipped, 'unreadable part')}, which `skipped` lists"
    if first.vocabularies:
        sizes = (f"{name!r} by {summary_of(each)}" for name, each in first.vocabularies.items())
        details["Encoded"] = f"{', '.join(sizes)}"
    for number, (step, rows) in enumerate(zip(first.steps, first.row_counts()[1:], strict=True), 1):
        facts = [step.call, *([] if rows is None else [_counted(rows, "row")])]
        if step.rng_number is not None:
            facts.append(f"with an rng from seed {options.seed}")
        details[f"Step {number} of the chain"] = ", ".join(facts + ["run once"] * step.is_run_once)
    counts = {"the examples": options.workers} | {step.call: step.workers for step in first.steps}
    if any(counts.values()):
        details["Processes"] = ", ".join(f"{n} for {what}" for what, n in counts.items() if n)
    if options.weight is not None:
        details["Weight"] = f"column {options.weight!r}, as the feature {WEIGHT!r}"
    if options.bucket_by is not None:
        details["Buckets"] = f"by the length of {options.bucket_by!r}, within {BUCKET_STEPS} steps"
    return details


def _steps_within(plan: Plan, assignment: Assignment, asked: int | None) -> int | None:
    """Return the training steps that were asked for, or fewer if the data ends first.

    It is None if neither sets an end.
    """
    left = None if plan.total_steps is None else max(plan.total_steps - assignment.start_step, 0)
    return min((each for each in (asked, left) if each is not None), default=None)


def _describe_mix(
    pipeline: Pipeline,
    shares: Sequence[float],
    assignment: Assignment,
    columns: Sequence[TensorInfo],
    asked: int | None,
) -> Description:
    """Describe a mix: each input's share, and how many passes over it the training steps make.

    `asked` is the number of training steps that the user asked about, or None for the whole run.
    """
    plan, sizes = (
        pipeline.plan(assignment),
        [counted(one_input.feed).num_rows for one_input in pipeline.inputs],
    )
    assert plan is not None
    steps = _steps_within(plan, assignment, asked)
    taken = _ENDLESS if steps is None else f"{steps:,}"
    details = {"Steps": f"{taken}. An epoch, one pass over input 0, takes {plan.steps_per_epoch:,}"}
    seen = missed = None
    if steps is not None:
        first, last = (
            pipeline.rows_before(assignment, assignment.start_step + at) for at in (0, steps)
        )
        seen = (last - first).tolist()
        missed = sum(max(size - rows, 0) for size, rows in zip(sizes, seen, strict=True))
    for number, one_input in enumerate(pipeline.inputs):
        share = f"{shares[number]:.1%} of each batch"
        text = f"{share}, from the {sizes[number]:,} rows of {one_input.name}"
        if seen is not None:
            text += f": {seen[number]:,} rows, or {seen[number] / sizes[number]:,.2f} passes"
        details[f"Input {number}"] = text
    summary = f"Training takes at least one pass over each input, {sum(sizes):,} rows in all."
    if missed:
        summary = f"Training never reaches at least {missed:,} of the inputs' {sum(sizes):,} rows."
    rows, epochs = (None, None) if seen is None else (sum(seen), seen[0] / sizes[0])
    return Description(summary, details, columns, steps=steps, rows_seen=rows, epochs=epochs)


def _describe_stream(
    pipeline: OneInput, assignment: Assignment, columns: Sequence[TensorInfo], steps: int | None
) -> Description:
    """Describe an input whose rows are not counted, so that most numbers are only bounds."""
    options = pipeline.options
    size, epochs = options.batch_size * assignment.workers, options.num_epochs
    end = _ENDLESS if epochs is None else f"until the stream has ended {_counted(epochs, 'time')}"
    details = {"Steps": end, "Rows seen": f"at most {size:,} a step"}
    if steps is not None:
        details["Steps"] = f"{steps:,}" + (f", or {end} if that comes first" if epochs else "")
        details["Rows seen"] = f"at most {steps * size:,}"
    drops, pads = options.remainder == "drop", options.remainder == "pad"
    if options.nulls == "drop":
        details["Excluded"] = "every row with a null, by nulls='drop'"
    elif any(fill is DROP for fill in options.fills.values()):
        details["Excluded"] = "every row with a null in a column that has DROP in nulls"
    if drops:
        details["Dropped"] = f"up to {_counted(size - 1, 'row')} an epoch, by remainder='drop'"
    if pads:
        details["Filler"] = f"up to {_counted(size - 1, 'row')} of weight 0 an epoch"
    if assignment.start_step:
        details["Start"] = (
            f"at step {assignment.start_step:,}; earlier rows are made and thrown away"
        )
    if assignment.workers > 1:
        details["Shards"] = (
            f"each of {assignment.workers:,} runs the whole stream and keeps its share"
        )
    details["Order"] = "the stream's own"
    if options.shuffle:
        held_back = _counted(pipeline.feed.shuffle_record(assignment)[0], "row")
        details["Order"] = (
            f"shuffled only among neighbours, {held_back} being "
            "held back (queue_capacity, or what an eighth of memory_budget holds); "
            "a long sorted stream stays nearly sorted"
        )
    return Description(
        _UNKNOWN,
        details,
        columns,
        steps=None if epochs else steps,
        rows_dropped=None if drops else 0,
        rows_excluded=None if "Excluded" in details else 0,
        filler=None if pads else 0,
    )


class _Coverage:
    """The coverage of one input whose rows are counted.

    Think of the rows of all epochs as one line, without dropped rows and filler. The training steps
    take the stretch from `first` up to `last`. With 10 rows, batches of 4 and `remainder="drop"`,
    an epoch adds 8 rows to the line. Three steps from step 1 on take the rows from 4 up to 16.

    Attributes:
        asked: The training steps that the user asked about, or None for the rest of the run.
        steps: Those, or fewer if the data ends first. It is None if the run has no end.
        spare: The rows that `remainder="drop"` skips in each epoch.
        short: The filler rows that `remainder="pad"` adds to each epoch.
        epoch_rows: The rows that one epoch adds to the line.
        seen: The length of the stretch. Like `last`, it is None if the run has no end.
    """

    def __init__(self, chain: OneInput, assignment: Assignment, asked: int | None) -> None:
        self.feed, self.assignment, self.asked = counted(chain.feed), assignment, asked
        self.plan = plan = self.feed.plan(assignment)
        self.steps = _steps_within(plan, assignment, asked)
        self.spare = plan.rows % plan.global_batch if plan.remainder == "drop" else 0
        self.short = -plan.rows % plan.global_batch if plan.remainder == "pad" else 0
        self.epoch_rows = plan.rows - self.spare
        self.first = plan.rows_before(assignment.start_step)
        self.last = (
            None if self.steps is None else plan.rows_before(assignment.start_step + self.steps)
        )
        self.seen = None if self.last is None else self.last - self.first
        self.name, self.start_rows = chain.name, chain.row_counts()[0] or 0
        self.excluded = chain.start.source.excluded if chain.start.source else {}

    def _at_epoch_ends(self, rows: int) -> int | None:
        """Return `rows` times the epochs that end within the steps, or None if that has no end."""
        if not rows:
            return 0
        if self.last is None:
            return None
        return rows * (self.last // self.epoch_rows - self.first // self.epoch_rows)

    def _missed(self) -> tuple[int, bool]:
        """Return the most rows that are never reached, and whether that is the exact number.

        Say that there are 100 rows, and the steps take the last 30 of one epoch and the first 50 of
        the next. In a fixed order those are 80 different rows, so exactly 20 are missed. Under a
        shuffle the two stretches may overlap, so only the longer counts: at most 50 are missed.
        """
        plan, size = self.plan, self.epoch_rows
        if self.seen == 0:
            return plan.rows, True
        seen = 2 * size if self.seen is None else self.seen  # enough to hold a whole epoch
        # Carried tails shift the borders between lanes from one epoch to the next.
        shifts = plan.remainder == "carry" and plan.rows % plan.lanes
        if not self.feed.options.shuffle and not shifts:
            return plan.rows - min(seen, size), True
        in_first_epoch = min(size - self.first % size, seen)
        missed = plan.rows - max(in_first_epoch, min(seen - in_first_epoch, size))
        return missed, not missed or in_first_epoch == seen

    def _summary(self, missed: int, exact: bool) -> str:
        """Return the answer to "will training use all my data?", from what `_missed` gives."""
        rows, excluded = self.plan.rows, sum(self.excluded.values())
        if self.seen == 0:
            reason = "there are none" if not rows else "start_step is at or past the data's end"
            return f"Training gets no rows: {reason if self.asked != 0 else 'steps is 0'}."
        kept = f" that are left once {excluded:,} are excluded" if excluded else ""
        if not missed:
            return f"Training uses all {_counted(rows, 'row')}{kept}."
        if exact:
            return f"Training never reaches {missed:,} of the {rows:,} rows{kept}."
        return (
            f"Training reaches at least {rows - missed:,} of the {rows:,} rows{kept}. "
            "Each epoch leaves out different rows, so it probably reaches more."
        )

    def _steps(self) -> str:
        """Return the detail on how many training steps are taken, and how many make an epoch."""
        plan = self.plan
        taken = _ENDLESS if self.steps is None else f"{self.steps:,}"
        if self.asked is not None and self.steps != self.asked:
            taken += f", not {self.asked:,}: the data ends first, as num_epochs={plan.epochs}"
        epoch = f"{plan.steps_per_epoch:,}"
        if plan.remainder == "carry" and plan.rows % plan.global_batch:
            epoch = f"{plan.rows / plan.global_batch:,.2f} (its tail opens the next)"
        return f"{taken}. An epoch takes {epoch}, at {plan.global_batch:,} a step"

    def _shards(self) -> str:
        """Return the detail on shards, with this shard's number of rows if the run has an end."""
        assignment, plan = self.assignment, self.plan
        text = f"the rows above are those of all {assignment.workers:,} shards together"
        if self.last is None or not plan.rows:
            return text
        # Dealing starts anew in each cycle. An endless cycle is any length that is never reached.
        cycle = plan.rows_before(plan.cycle_steps) if plan.cycle_steps else self.last + 1

        def mine(position: int) -> int:
            """Return how many of the line's rows before this position go to this shard."""
            cycles, rest = divmod(position, cycle)
            whole, part = (
                round_robin_count(rows, assignment.worker, assignment.workers)
                for rows in (cycle, rest)
            )
            return cycles * whole + part

        return f"{text}; shard {assignment.worker} gets {mine(self.last) - mine(self.first):,}"

    def _order(self) -> str:
        """Return the detail on the shuffle, and on which budget would make it mix more."""
        if not self.feed.options.shuffle:
            return "not shuffled"
        windowing = self.feed.shuffle.windowing
        if windowing is None and self.feed.windowing(self.assignment):
            return "each shard permutes its share, which is drawn anew each epoch"
        if windowing is None:
            return "a full permutation, new each epoch"
        pieces = sum(map(bool, self.feed.source.piece_rows))
        # The most places of a shuffle window: one for each of its lane's pieces or, if that is
        # more, for each track, but never more than it has rows.
        most = min(max(pieces // self.plan.lanes, windowing.tracks), windowing.rows)
        places = max(int(min(self.feed.shuffle.places, most)), 1)
        share = "each shard's share of " if self.plan.lanes > 1 else ""
        text = (
            f"shuffled in windows of up to {windowing.rows:,} rows, each from about "
            f"{_counted(places, 'place')} in {share}the data"
        )
        if self.feed.options.disk_budget and self.feed.needs_store(self.assignment):
            text += ", whose decoded rows wait in scratch space, within disk_budget"
        is_short_of_disk = self.feed.shuffle.places < PLACES // 2
        return f"{text}; a larger {'disk' if is_short_of_disk else 'memory'}_budget mixes more"

    def description(self, columns: Sequence[TensorInfo]) -> Description:
        plan, assignment, seen = self.plan, self.assignment, self.seen
        missed, exact = self._missed()
        epochs = None if seen is None else seen / max(plan.rows, 1)
        dropped, filler = self._at_epoch_ends(self.spare), self._at_epoch_ends(self.short)
        details = {"Data": f"{_counted(self.start_rows, 'row')} from {self.name}"}
        if self.excluded:
            causes = (
                f"{_counted(rows, 'row')} by {cause}" for cause, rows in self.excluded.items()
            )
            details["Excluded"] = ", then ".join(causes)
        details["Steps"] = self._steps()
        if seen is not None:
            details["Rows seen"] = f"{seen:,}, or {epochs:,.2f} epochs"
        details["Never reached"] = ("" if exact else "at most ") + _counted(missed, "row")
        if self.spare:
            which = "other rows each time" if self.feed.options.shuffle else "always the same rows"
            details["Dropped"] = f"{_each_epoch(self.spare, dropped)}, by remainder='drop': {which}"
        if self.short:
            details["Filler"] = f"{_each_epoch(self.short, filler)}, with weight 0"
        if assignment.start_step:
            details["Start"] = (
                f"at step {assignment.start_step:,}, which skips {_counted(self.first, 'row')}"
            )
        if self.feed.options.resume:
            details["Start"] = "at the checkpoint's step; these numbers count from step 0"
        if assignment.workers > 1:
            details["Shards"] = self._shards()
        details["Order"] = self._order()
        return Description(
            self._summary(missed, exact),
            details,
            columns,
            steps=self.steps,
            rows_seen=seen,
            epochs=epochs,
            rows_never_reached=missed if exact else None,
            rows_dropped=dropped,
            rows_excluded=sum(self.excluded.values()),
            filler=filler,
        )


def _each_epoch(rows: int, total: int | None) -> str:
    in_all = "" if total is None else f" ({total:,} in these steps)"
    return f"{_counted(rows, 'row')} at the end of each epoch{in_all}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
