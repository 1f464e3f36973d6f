"""Finds and writes the checkpoints in a model_dir."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from inputfns.errors import MissingFileError

if TYPE_CHECKING:
    from inputfns.estimator.hooks.steps import Steps
    from inputfns.estimator.model import Model

_DRAFT = re.compile(
    r"model\.ckpt-\d+_temp(_[0-9a-f]+)?"
    r"|(checkpoint|graph\.pbtxt|model\.ckpt-\d+\.meta)\.tmp[0-9a-f]{32}"
)


def latest_checkpoint(model_dir: str) -> str | None:
    """Return the prefix of the newest checkpoint, or None if none was ever written."""
    missing = None
    while (state := tf.train.get_checkpoint_state(model_dir)) is not None:
        path: str = state.model_checkpoint_path
        if tf.io.gfile.exists(f"{path}.index"):
            return path
        if path == missing:  # Taking this for a new model would quietly train from scratch.
            raise MissingFileError(
                f"The file 'checkpoint' in {model_dir} names {path}, which is missing.",
                "Put it back, name another checkpoint in that file, or delete that file to start "
                "afresh.",
            )
        missing = path  # Another process may have just replaced it with a newer one.
    return None


def warn_of_no_checkpoint(model_dir: str, stacklevel: int) -> None:
    warnings.warn(
        f"{model_dir} has no checkpoint, so the model is untrained. "
        "Train it first, or check model_dir.",
        stacklevel=stacklevel + 1,
    )


def remove_drafts(model_dir: str) -> None:
    """Delete what a process left when it was killed while it saved. Only the chief may call it."""
    for name in tf.io.gfile.listdir(model_dir) if tf.io.gfile.isdir(model_dir) else ():
        if _DRAFT.fullmatch(name.rstrip("/")):
            path = os.path.join(model_dir, name)
            with contextlib.suppress(tf.errors.OpError):
                (tf.io.gfile.rmtree if tf.io.gfile.isdir(path) else tf.io.gfile.remove)(path)


def find_checkpoint(path: str | bytes | os.PathLike[str], role: str) -> str:
    """Return the prefix of the checkpoint at `path`, or of the newest in that folder."""
    path = os.fsdecode(path)
    found = latest_checkpoint(path) if tf.io.gfile.isdir(path) else path
    if found is None or not tf.io.gfile.exists(f"{found}.index"):
        raise MissingFileError(
            f"{role} has no checkpoint at {path}. It must be the folder of a trained model, "
            "or a prefix such as 'run/model.ckpt-100'."
        )
    return found


def training_savers(model: Model) -> list[Any]:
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


class AdoptCheckpoints(tf.compat.v1.train.SessionRunHook):
    """Tells the saver of earlier runs' checkpoints, so that they count towards its limit."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def after_create_session(self, session: Any, coord: Any) -> None:
        remove_drafts(self._model.config.model_dir)
        state = tf.train.get_checkpoint_state(self._model.config.model_dir)
        if state is not None:
            self._model.spec.scaffold.saver.recover_last_checkpoints(
                state.all_model_checkpoint_paths
            )


class SaveCheckpoints(tf.compat.v1.train.SessionRunHook):
    """Saves as training starts, at the config's period, and as training ends well."""

    def __init__(self, model: Model, steps: Steps, listeners: Sequence[Any], writer: Any) -> None:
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

    def catch_up(self, session: Any, now: bool) -> bool:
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
