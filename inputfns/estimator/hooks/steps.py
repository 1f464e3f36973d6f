"""The hooks that count and report training steps.

Each tensor fetched costs Python time at every step. So `StepTracker` fetches the loss, the global
step and the input's measurements as one vector, and the hooks after it read its attributes.
"""

from __future__ import annotations

import time

import numpy as np
import tensorflow as tf
import tqdm

from inputfns.errors import InputError
from inputfns.estimator.event_files import FileWriter, write_values
from inputfns.estimator.hooks.standard import (
    SessionRunArgs,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)
from inputfns.estimator.keras_support import with_layer_updates
from inputfns.estimator.model import ModelGraph
from inputfns.estimator.run_stats import InputMeter, RunSummary
from inputfns.support.progress import progress_bar
from inputfns.support.user_warnings import warn
from inputfns.tensors.graph_utils import ancestors

# How often train_op may run without moving the global step, before a warning and before an error.
# The error is only for a run with a limit on steps, whose global step nothing can move.
_WARN_AFTER, _FAIL_AFTER = 100, 1000
_GLOBAL_STEP_REMEDY = (
    "Pass global_step=tf.compat.v1.train.get_global_step() to the optimizer's minimize."
)
_REFRESH_SECONDS = 0.2


class StepTracker(SessionRunHook):
    """Keeps count of training, and asks it to stop at the last step.

    Attributes:
        step: The global step after the latest training step. On a cluster it counts all trainers.
        runs: How often this process has run train_op in this call.
        rows: How many rows those steps had, without filler.
        last_step: The global step at which to stop, or None for no limit.
        loss: The loss of the latest step.
        train_op: The op for the loop to run: the user's, followed by Keras's updates.
    """

    def __init__(self, model: ModelGraph, steps: int | None, max_steps: int | None) -> None:
        """Training stops after `steps` more steps, or at the global step `max_steps`, if given."""
        self.step = self.runs = self.rows = 0
        self.last_step = max_steps
        self.loss = float("nan")
        self._steps_wanted, self._input = steps, model.input
        self._stalled_runs = 0  # How many runs in a row have left the global step as it was.
        # When the first step began and the latest ended, and the seconds spent waiting for data.
        self._started = self._finished = self._waited = 0.0
        self._global_step = model.global_step
        self.train_op = with_layer_updates(tf.group(model.spec.train_op), training=True)
        with tf.control_dependencies([self.train_op]):
            step_after = model.global_step.read_value()
        self._may_advance = _may_advance(model, self.train_op)
        self._meter = InputMeter(model, [self.train_op, model.spec.loss.op])
        self.whole_step = [self.train_op, self._meter.wait]
        """Once these have run, a step has both read its batch and made its update."""
        self._fetched = [step_after, model.spec.loss, self._meter.rows, self._meter.wait]

    def also_run(self, op: tf.Operation) -> None:
        """Run one more op in each step, without the cost of one more fetch.

        The fetched vector gets one more element, a zero that waits for the op. Call this before
        `begin`, which packs that vector.
        """
        with tf.control_dependencies([op]):
            self._fetched.append(tf.zeros([], tf.float64))

    def expected_steps(self) -> int | None:
        """Return how many steps are to come, as far as the limit and the input tell."""
        # The steps left to the limit, and the input's batches. Either may be None.
        limits = self.last_step and self.last_step - self.step, self._input.length
        return min((limit for limit in limits if limit is not None), default=None)

    @property
    def is_at_limit(self) -> bool:
        return self.last_step is not None and self.step >= self.last_step

    def refresh(self, session: tf.compat.v1.Session) -> None:
        """Read the global step, which other trainers may have moved."""
        self.step = int(session.run(self._global_step))

    def summary(self) -> RunSummary:
        seconds = self._finished - self._started
        return self._meter.summary(self.runs, self.rows, seconds, self._waited)

    def begin(self) -> None:
        packed = tf.stack([tf.cast(each, tf.float64) for each in self._fetched])
        self._request = SessionRunArgs(packed)

    def after_create_session(self, session: tf.compat.v1.Session, coord: object) -> None:
        self.refresh(session)
        if self.last_step is None and self._steps_wanted is not None:
            self.last_step = self.step + self._steps_wanted
        self._meter.warn_of_constants(self.last_step and self.last_step - self.step)

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        if not self.runs:
            self._started = self._finished = time.perf_counter()
        return self._request

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        # Any further elements are the zeros of `also_run`.
        step, self.loss, rows, waited = run_values.results.tolist()[:4]
        self._finished = time.perf_counter()
        self.runs += 1
        self.rows += int(rows)
        self._waited += waited
        self._stalled_runs = self._stalled_runs + 1 if step == self.step else 0
        self.step = int(step)
        if self._stalled_runs == _WARN_AFTER:
            warn(
                f"The global step has stayed at {self.step} for {_WARN_AFTER} runs of train_op, "
                f"so a limit on steps may never be reached. {_GLOBAL_STEP_REMEDY}"
            )
        # A global step that has moved once, or that something may yet move, gets only the warning.
        is_stuck = self._stalled_runs == self.runs == _FAIL_AFTER and not self._may_advance
        if is_stuck and self.last_step:
            raise InputError(
                f"train_op does not increment the global step, which is still {self.step:,} after "
                f"{_FAIL_AFTER:,} runs, so step {self.last_step:,} would never come.",
                _GLOBAL_STEP_REMEDY,
            )
        if self.is_at_limit:
            run_context.request_stop()


def _may_advance(model: ModelGraph, train_op: tf.Operation) -> bool:
    """Return whether a global step that has stood still so far may yet move.

    It may if train_op holds an op that could write to it, as when gradients are applied only now
    and then. On a worker it also may, since the chief can move it.
    """
    users = ancestors([train_op]).intersection(model.global_step.op.outputs[0].consumers())
    writes = any(op.type not in ("ReadVariableOp", "Identity") for op in users)
    return writes or not model.config.is_chief


class ProgressBarHook(SessionRunHook):
    """Shows a progress bar with the loss and the throughput."""

    def __init__(self, tracker: StepTracker) -> None:
        self._tracker = tracker
        self._bar: tqdm.tqdm | None = None
        self._shown_step = 0  # The global step that the bar stands at.
        self._due = 0.0  # The time from which the bar is next drawn.

    def after_create_session(self, session: tf.compat.v1.Session, coord: object) -> None:
        self._shown_step = self._tracker.step
        self._bar = progress_bar(self._tracker.expected_steps(), "step", "Training")

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if time.monotonic() >= self._due:
            self._show()

    def close(self) -> None:
        """Draw the bar for the last time."""
        if self._bar is not None:
            self._show()
            self._bar.close()

    def _show(self) -> None:
        if self._bar is not None and self._tracker.step != self._shown_step:
            summary = self._tracker.summary()
            speed = (
                f", {summary.rows / summary.seconds:,.0f} rows/s"
                if summary.rows and summary.seconds
                else ""
            )
            self._bar.set_postfix_str(f"loss={self._tracker.loss:.4g}{speed}", refresh=False)
            self._bar.update(self._tracker.step - self._shown_step)
        self._shown_step = self._tracker.step
        self._due = time.monotonic() + _REFRESH_SECONDS


class SaveSummariesHook(SessionRunHook):
    """Writes the graph, then the loss and the model's summaries at the config's period."""

    def __init__(self, model: ModelGraph, tracker: StepTracker, writer: FileWriter) -> None:
        self._model = model
        self._tracker = tracker
        self._writer = writer
        self._period = model.config.save_summary_steps
        self._due = 0  # The global step for which summaries are next written.
        summaries = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SUMMARIES)
        if not any(_tag(summary) == "loss" for summary in summaries):
            # summary.scalar would say 'loss_1' if the model has an op named 'loss'.
            summary = tf.raw_ops.ScalarSummary(tags="loss", values=model.spec.loss)
            tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.SUMMARIES, summary)

    def after_create_session(self, session: tf.compat.v1.Session, coord: object) -> None:
        self._writer.add_graph(self._model.graph)
        # This makes TensorBoard forget the steps that an earlier run lost after its last save.
        start = tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START)
        self._writer.add_session_log(start, self._tracker.step + 1)

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        if self._period and self._tracker.step + 1 >= self._due:
            return SessionRunArgs(self._model.spec.scaffold.summary_op)
        return None

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        if self._period and run_values.results is not None:
            self._writer.add_summary(run_values.results, self._tracker.step)
            self._due = self._tracker.step + self._period


def _tag(summary: tf.Tensor) -> str | None:
    """Return the tag of a scalar summary, or None for another kind or a tag that may vary."""
    if summary.op.type != "ScalarSummary":
        return None
    tag = np.asarray(tf.get_static_value(summary.op.inputs[0]), object).ravel()[0]
    return tag.decode() if isinstance(tag, bytes) else None


class LogStepsHook(SessionRunHook):
    """Logs the loss and the step rate every `period` steps. The rate also goes to the writer."""

    def __init__(self, tracker: StepTracker, period: int, writer: FileWriter | None) -> None:
        self._tracker = tracker
        self._writer = writer
        self._timer = tf.compat.v1.train.SecondOrStepTimer(every_steps=period)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        step = self._tracker.step
        if not self._timer.should_trigger_for_step(step):
            return
        seconds, steps = self._timer.update_last_triggered_step(step)
        tf.get_logger().info("loss = %g, step = %d", self._tracker.loss, step)
        if seconds:
            tf.get_logger().info("global_step/sec: %g", steps / seconds)
            if self._writer is not None:
                write_values(self._writer, {"global_step/sec": steps / seconds}, step)
