"""The hooks that report training to TensorBoard and to the log."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from inputfns.estimator.event_files import FileWriter, write_values
from inputfns.estimator.hooks.standard import (
    SessionRunArgs,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)
from inputfns.estimator.hooks.steps import StepTracker
from inputfns.estimator.model import ModelGraph


class SaveSummariesHook(SessionRunHook):
    """Writes the graph, then the loss and the model's summaries at the config's period."""

    def __init__(self, model: ModelGraph, tracker: StepTracker, writer: FileWriter) -> None:
        self._model = model
        self._tracker = tracker
        self._writer = writer
        self._period = model.config.save_summary_steps
        self._due = 0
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
