"""The hooks that write checkpoints during training.

Only the chief runs them. `SaveCheckpointsHook` is last among the training hooks, so a step is saved
only after every other hook has accepted it. It takes the global step from `StepTracker`, and
fetches nothing itself.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Sequence

import tensorflow as tf

from inputfns.estimator.event_files import FileWriter
from inputfns.estimator.hooks.standard import (
    CheckpointSaverListener,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)
from inputfns.estimator.hooks.steps import StepTracker
from inputfns.estimator.model import ModelGraph

# The temporary folders and files that TensorFlow leaves behind if it is killed while saving.
_PARTIAL_SAVE = re.compile(
    r"model\.ckpt-\d+_temp(_[0-9a-f]+)?"
    r"|(checkpoint|graph\.pbtxt|model\.ckpt-\d+\.meta)\.tmp[0-9a-f]{32}"
)


def training_savers(model: ModelGraph) -> list[tf.compat.v1.train.Saver]:
    """Return the scaffold's saver, if it has one, and those in the graph's SAVERS collection.

    If there are none, it adds one to that collection, which keeps as many checkpoints as the config
    says. Call it in `model.scope()`.
    """
    savers = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SAVERS)
    if (scaffold_saver := model.spec.scaffold.saver) is not None:
        return savers if scaffold_saver in savers else [scaffold_saver, *savers]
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


class RecoverCheckpointsHook(SessionRunHook):
    """Deletes what a killed save left, and counts earlier checkpoints towards the saver's limit."""

    def __init__(self, model: ModelGraph) -> None:
        self._folder, self._scaffold = model.config.model_dir, model.spec.scaffold

    def after_create_session(self, session: tf.compat.v1.Session, coord: object) -> None:
        for name in tf.io.gfile.listdir(self._folder) if tf.io.gfile.isdir(self._folder) else ():
            if _PARTIAL_SAVE.fullmatch(name.rstrip("/")):
                path = os.path.join(self._folder, name)
                with contextlib.suppress(tf.errors.OpError):
                    (tf.io.gfile.rmtree if tf.io.gfile.isdir(path) else tf.io.gfile.remove)(path)
        if (state := tf.train.get_checkpoint_state(self._folder)) is not None:
            self._scaffold.saver.recover_last_checkpoints(state.all_model_checkpoint_paths)


class SaveCheckpointsHook(SessionRunHook):
    """Saves as training starts, at the config's period, and as training ends without an error."""

    def __init__(
        self,
        model: ModelGraph,
        tracker: StepTracker,
        listeners: Sequence[CheckpointSaverListener],
        writer: FileWriter,
    ) -> None:
        """`writer` is the event file, in which each save is noted."""
        self._model = model
        self._tracker = tracker
        self._listeners = listeners
        self._writer = writer
        # At the last save: how often this process had run train_op, and the global step. Both are
        # needed, as train_op may leave the global step alone, and other trainers may move it.
        self._saved = 0, 0
        self._timer = tf.compat.v1.train.SecondOrStepTimer(
            every_secs=model.config.save_checkpoints_secs or None,
            every_steps=model.config.save_checkpoints_steps or None,
        )

    def begin(self) -> None:
        for listener in self._listeners:
            listener.begin()

    def after_create_session(self, session: tf.compat.v1.Session, coord: object) -> None:
        config = self._model.config
        if config.checkpoint_save_graph_def:
            graph_def = self._model.graph.as_graph_def(add_shapes=True)
            tf.io.write_graph(graph_def, config.model_dir, "graph.pbtxt")
        self._save(session)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        due = self._timer.should_trigger_for_step(self._tracker.step)
        if due and self._save(run_context.session):
            run_context.request_stop()

    def end(self, session: tf.compat.v1.Session) -> None:
        if self._has_unsaved_steps():
            self._save(session)
        for listener in self._listeners:
            listener.end(session, self._tracker.step)

    def save_if_due(self, session: tf.compat.v1.Session, now: bool) -> bool:
        """Save any unsaved steps if a save is due or `now`. Return whether a listener says stop.

        The chief calls this after its own last step, while the workers are still training.
        """
        due = now or self._timer.should_trigger_for_step(self._tracker.step)
        return due and self._has_unsaved_steps() and self._save(session)

    def _has_unsaved_steps(self) -> bool:
        return self._saved != (self._tracker.runs, self._tracker.step)

    def _save(self, session: tf.compat.v1.Session) -> bool:
        """Write a checkpoint, and return whether a listener asked to stop."""
        config, step = self._model.config, self._tracker.step
        self._timer.update_last_triggered_step(step)
        self._saved = self._tracker.runs, step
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
