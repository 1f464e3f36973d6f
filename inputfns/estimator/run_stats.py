"""Measures a training run: how many rows it saw, and how long it waited for them.

The measuring is done by ops in the graph, so it works for any input_fn. `StepTracker` fetches them
with each step and adds them up. The totals become the `RunSummary` that is kept as
`estimator.last_run`. It is also printed at the end, unless `log_step_count_steps` is None.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import tensorflow as tf

from inputfns.estimator.model import ModelGraph
from inputfns.input_fn import built_in
from inputfns.pipeline.report.profile import waiting_note
from inputfns.support.user_warnings import warn
from inputfns.tensors.graph_utils import GraphTensor, ancestors, dense_parts, varies

_MANY_STEPS = 10  # From this many steps on, an input of constants is probably a mistake.


@dataclasses.dataclass(frozen=True)
class RunSummary:
    """What one call of `fit` or `train` did in this process. It prints as one line."""

    steps: int = 0
    rows: int | None = 0
    """The rows trained on, without filler. None if the model reads no input that has rows."""
    seconds: float = 0.0
    input_wait: float = 0.0
    """The share of `seconds` that was spent waiting for data."""
    data_rows: int | None = None
    """The rows of an epoch, over all shards, where the input can tell."""
    shards: int = 1

    def __str__(self) -> str:
        line = f"Trained {self.steps:,} step{'s' * (self.steps != 1)}"
        if self.rows is not None and self.data_rows:
            if self.rows <= self.data_rows:
                line += f" on {self.rows:,} of {self.data_rows:,} rows"
            else:
                line += f" on {self.rows:,} rows, {self.rows / self.data_rows:,.2f} times the"
                line += f" {self.data_rows:,} that there are,"
            line += f" as one of {self.shards} shards" if self.shards > 1 else ""
        elif self.rows is not None:
            line += f" on {self.rows:,} rows"
        return f"{line} in {self.seconds:,.2f} s; {waiting_note(self.input_wait)}"


class InputMeter:
    """Ops that measure a step's batch. They read only what the step reads anyway.

    Attributes:
        rows: The number of real rows in the batch, as a float64 tensor.
        wait: The seconds from the start of the step until the batch is there.
    """

    def __init__(self, model: ModelGraph, step: Iterable[tf.Operation]) -> None:
        """Build the measuring ops for the training step that runs the ops `step`."""
        needed = ancestors(step)
        # The features and labels that the step uses.
        self._inputs = [each for each in model.input.tensors if dense_parts(each)[0].op in needed]
        # The inputs of this package that the graph reads, each with its assignment.
        self._built = built_in(model.graph)
        # A scalar has no rows to count.
        batches = [each for each in self._inputs if each.shape.rank != 0]
        self._arrays = model.input.arrays
        self._counts_rows = bool(batches or self._arrays)
        rows = _rows(batches[0]) if batches else len(self._arrays[0]) if self._arrays else 0
        if batches and model.input.weights is not None:
            rows = tf.math.count_nonzero(model.input.is_row())
        self.rows = tf.cast(rows, tf.float64)
        # This op has no inputs, so it runs as the step starts. The second one waits for the batch.
        asked = tf.timestamp()
        with tf.control_dependencies([asked, *(dense_parts(each)[0] for each in self._inputs)]):
            self.wait = tf.timestamp() - asked

    def warn_of_constants(self, steps: int | None) -> None:
        """Warn if many steps would all get the same batch. `steps` is None without a limit."""
        constant = (self._inputs or self._arrays) and not varies(self._inputs)
        if constant and (steps is None or steps >= _MANY_STEPS):
            warn(
                "input_fn returns constants, so every step sees the same data: input_fn is called "
                "once, to build the graph. For a new batch at each step, pass "
                "inputfns.reader_input_fn(reader). To repeat one batch on purpose, return "
                "tf.data.Dataset.from_tensors(batch).repeat()."
            )

    def summary(self, steps: int, rows: int, seconds: float, waited: float) -> RunSummary:
        """Return the summary of these totals, where `waited` is the seconds spent waiting for data.

        It has the data's size only if the graph reads exactly one input of this package.
        """
        share = min(waited / seconds, 1.0) if seconds else 0.0
        summary = RunSummary(steps, rows if self._counts_rows else None, seconds, share)
        if len(self._built) != 1:
            return summary
        [(input_fn, assignment)] = self._built
        return dataclasses.replace(summary, data_rows=input_fn.num_rows, shards=assignment.workers)


def _rows(batch: GraphTensor) -> tf.Tensor:
    return batch.nrows() if isinstance(batch, tf.RaggedTensor) else tf.shape(batch)[0]
