"""The hooks that write checkpoints during training."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from inputfns.estimator.checkpoints import remove_drafts
from inputfns.estimator.hooks.steps import StepTracker
from inputfns.estimator.model import ModelGraph


def training_savers(model: ModelGraph) -> list[Any]:
    """Return the graph's savers, after adding one that obeys the config if there is none."""
    savers = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SAVERS)
    own = model.spec.scaffold.saver
    if own is not None:
        return savers if own in savers else [own, *savers]
    if not savers:
        saver = tf.compat.v1.train.Saver(
            sharded=True,  # Writes to a temporary folder and renames, so a checkpoint is whole.
            max_to_keep=model.config.keep_checkpoint_max,
            keep_checkpoint_every_n_hours=model.config.keep_checkpoint_every_n_hours or 1e9,
            defer_build=True,  # Hooks may still add variables.
            save_relative_paths=True,
        )
        tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.SAVERS, saver)
        savers = [saver]
    return savers


class RecoverCheckpointsHook(tf.compat.v1.train.SessionRunHook):
    """Tells the saver of earlier runs' checkpoints, so that they count towards its limit."""

    def __init__(self, model: ModelGraph) -> None:
        self._model = model

    def after_create_session(self, session: Any, coord: Any) -> None:
        remove_drafts(self._model.config.model_dir)
        state = tf.train.get_checkpoint_state(self._model.config.model_dir)
        if state is not None:
            self._model.spec.scaffold.saver.recover_last_checkpoints(
                state.all_model_checkpoint_paths
            )


class SaveCheckpointsHook(tf.compat.v1.train.SessionRunHook):
    """Saves as training starts, at the config's period, and as training ends well."""

    def __init__(
        self, model: ModelGraph, steps: StepTracker, listeners: Sequence[Any], writer: Any
    ) -> None:
        self._model = model
        self._steps = steps
        self._listeners = listeners
        self._writer = writer
        self._saved = 0, 0  # This process's runs and the global step, at the last save.
        self._timer = tf.compat.v1.train.SecondOrStepTimer(
            every_secs=model.config.save_checkpoints_secs or None,
            every_steps=model.config.save_checkpoints_steps or None,
        )

    def begin(self) -> None:
        for listener in self._listeners:
            listener.begin()

    def after_create_session(self, session: Any, coord: Any) -> None:
        config = self._model.config
        if config.checkpoint_save_graph_def:
            graph_def = self._model.graph.as_graph_def(add_shapes=True)
            tf.io.write_graph(graph_def, config.model_dir, "graph.pbtxt")
        self._save(session)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        due = self._timer.should_trigger_for_step(self._steps.step)
        if due and self._save(run_context.session):
            run_context.request_stop()

    def end(self, session: Any) -> None:
        if self._has_news():
            self._save(session)
        for listener in self._listeners:
            listener.end(session, self._steps.step)

    def save_if_due(self, session: Any, now: bool) -> bool:
        """Save other trainers' steps, if due or `now`. Return whether a listener asked to stop."""
        due = now or self._timer.should_trigger_for_step(self._steps.step)
        return due and self._has_news() and self._save(session)

    def _has_news(self) -> bool:
        return self._saved != (self._steps.runs, self._steps.step)

    def _save(self, session: Any) -> bool:
        """Write a checkpoint, and return whether a listener asked to stop."""
        config, step = self._model.config, self._steps.step
        self._timer.update_last_triggered_step(step)
        self._saved = self._steps.runs, step
        for listener in self._listeners:
            listener.before_save(session, step)
        prefix = os.path.join(config.model_dir, "model.ckpt")
        self._model.spec.scaffold.saver.save(
            session, prefix, global_step=step, write_meta_graph=config.checkpoint_save_graph_def
        )
        log = tf.compat.v1.SessionLog
        self._writer.add_session_log(log(status=log.CHECKPOINT, checkpoint_path=prefix), step)
        answers = [listener.after_save(session, step) for listener in self._listeners]
        return any(answers)
