"""Writes the event files that TensorBoard reads."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

if TYPE_CHECKING:
    from inputfns.estimator.hooks.steps import Steps
    from inputfns.estimator.model import Model


@contextlib.contextmanager
def event_writer(folder: str) -> Iterator[Any]:
    """Yield a writer on a new event file, and close it. Needs a default graph."""
    # TensorFlow names the file by the second, and would overwrite that of a short earlier call.
    writer = tf.compat.v1.summary.FileWriter(folder, filename_suffix=f".{time.time_ns()}")
    try:
        yield writer
    finally:
        writer.close()


class SaveSummaries(tf.compat.v1.train.SessionRunHook):
    """Writes the graph, then the loss and the model's summaries at the config's period."""

    def __init__(self, model: Model, steps: Steps, writer: Any) -> None:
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


class LogSteps(tf.compat.v1.train.SessionRunHook):
    """Logs the loss and the pace every so many steps, and gives the pace to the writer, if any."""

    def __init__(self, steps: Steps, period: int, writer: Any) -> None:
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


def write_values(writer: Any, values: Mapping[str, Any], step: int) -> None:
    """Write numbers as scalars, arrays as tensors, text as text, and summaries as they are."""
    summary = tf.compat.v1.Summary()
    for tag, value in values.items():
        if isinstance(value, bytes) and (parts := _parsed_summary(value)):
            for index, part in enumerate(parts):
                part.tag = f"{tag}/{index}"
            summary.value.extend(parts)
        elif isinstance(value, Mapping | list | tuple):
            continue
        elif np.ndim(value) == 0 and np.asarray(value).dtype.kind in "biuf":
            summary.value.add(tag=tag, simple_value=float(value))
        elif isinstance(value, str | bytes | np.ndarray):
            entry = summary.value.add(tag=tag, tensor=tf.make_tensor_proto(value))
            if entry.tensor.dtype == tf.string.as_datatype_enum:
                entry.metadata.plugin_data.plugin_name = "text"
    writer.add_summary(summary, step)


def _parsed_summary(value: bytes) -> Any:
    try:
        return tf.compat.v1.Summary.FromString(value).value
    except DecodeError:
        return None
