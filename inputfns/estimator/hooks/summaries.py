"""Writes the event files that TensorBoard reads."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from inputfns.estimator.event_files import write_values
from inputfns.estimator.hooks.steps import StepTracker
from inputfns.estimator.model import ModelGraph


class SaveSummariesHook(tf.compat.v1.train.SessionRunHook):
    """Writes the graph, then the loss and the model's summaries at the config's period."""

    def __init__(self, model: ModelGraph, steps: StepTracker, writer: Any) -> None:
        self._model = model
        self._steps = steps
        self._writer = writer
        self._period = model.config.save_summary_steps
        self._due = 0
        summaries = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SUMMARIES)
        if not any(_tag(summary) == "loss" for summary in summaries):
            # summary.scalar would say 'loss_1' if the model has an op named 'loss'.
            summary = tf.raw_ops.ScalarSummary(tags="loss", values=model.spec.loss)
            tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.SUMMARIES, summary)

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._writer.add_graph(self._model.graph)
        # This makes TensorBoard forget the steps that an earlier run lost after its last save.
        start = tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START)
        self._writer.add_session_log(start, self._steps.step + 1)

    def before_run(self, run_context: Any) -> Any:
        if self._period and self._steps.step + 1 >= self._due:
            return tf.compat.v1.train.SessionRunArgs(self._model.spec.scaffold.summary_op)
        return None

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._period and run_values.results is not None:
            self._writer.add_summary(run_values.results, self._steps.step)
            self._due = self._steps.step + self._period


def _tag(summary: tf.Tensor) -> str | None:
    if summary.op.type != "ScalarSummary":
        return None
    tag = np.asarray(tf.get_static_value(summary.op.inputs[0]), object).ravel()[0]
    return tag.decode() if isinstance(tag, bytes) else None


class LogStepsHook(tf.compat.v1.train.SessionRunHook):
    """Logs the loss and the pace every so many steps, and gives the pace to the writer, if any."""

    def __init__(self, steps: StepTracker, period: int, writer: Any) -> None:
        self._steps = steps
        self._writer = writer
        self._timer = tf.compat.v1.train.SecondOrStepTimer(every_steps=period)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        step = self._steps.step
        if not self._timer.should_trigger_for_step(step):
            return
        seconds, steps = self._timer.update_last_triggered_step(step)
        tf.get_logger().info("loss = %g, step = %d", self._steps.loss, step)
        if seconds:
            tf.get_logger().info("global_step/sec: %g", steps / seconds)
            if self._writer is not None:
                write_values(self._writer, {"global_step/sec": steps / seconds}, step)
