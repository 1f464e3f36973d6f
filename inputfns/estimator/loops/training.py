"""The training loop, and the order of its hooks."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence

import tensorflow as tf

from inputfns.errors import InputError
from inputfns.estimator.distributed.cluster_hook import ClusterHook
from inputfns.estimator.divergence.hook import DivergenceHook
from inputfns.estimator.event_files import event_writer
from inputfns.estimator.hooks.checkpoints import RecoverCheckpointsHook, SaveCheckpointsHook
from inputfns.estimator.hooks.end_of_data import EndOfDataHook
from inputfns.estimator.hooks.standard import CheckpointSaverListener, SessionRunHook
from inputfns.estimator.hooks.steps import ProgressBarHook, StepTracker
from inputfns.estimator.hooks.summaries import LogStepsHook, SaveSummariesHook
from inputfns.estimator.loops.session import open_session
from inputfns.estimator.model import ModelGraph
from inputfns.estimator.run_stats import RunSummary

_WRITING_HOOKS = tf.compat.v1.train.CheckpointSaverHook, tf.compat.v1.train.SummarySaverHook


def train(
    model: ModelGraph,
    hooks: Sequence[SessionRunHook],
    listeners: Sequence[CheckpointSaverListener],
    steps: int | None,
    max_steps: int | None,
    cluster: ClusterHook | None = None,
) -> RunSummary:
    """Run train_op `steps` more steps, up to step `max_steps`, or to the end of the data."""
    spec, config = model.spec, model.config
    user_hooks = [*hooks, *spec.training_hooks]
    if config.is_chief:
        user_hooks = [*spec.training_chief_hooks, *user_hooks]
    else:
        user_hooks = [hook for hook in user_hooks if not isinstance(hook, _WRITING_HOOKS)]
    saves = config.is_chief and _should_save(model, user_hooks, listeners)
    with model.scope(), contextlib.ExitStack() as stack:
        writer = stack.enter_context(event_writer(config.model_dir)) if config.is_chief else None
        tracker = StepTracker(model, steps, max_steps)
        progress = ProgressBarHook(tracker)
        saver = SaveCheckpointsHook(model, tracker, listeners, writer) if saves else None
        # The check for divergence comes before anything that saves or reports.
        ordered = [EndOfDataHook(model), tracker, cluster, DivergenceHook(model, tracker), progress]
        if config.is_chief:
            ordered += [RecoverCheckpointsHook(model), SaveSummariesHook(model, tracker, writer)]
        if config.log_step_count_steps:
            ordered.append(LogStepsHook(tracker, config.log_step_count_steps, writer))
        ordered = [hook for hook in (*ordered, *user_hooks, saver) if hook is not None]
        if cluster is not None:
            cluster.attach(model, tracker, saver)
        with contextlib.closing(progress), open_session(model, ordered, cluster) as session:
            if cluster is None:
                while not session.should_stop():
                    session.run(tracker.train_op)
            else:
                cluster.start()
                while not session.should_stop() and not cluster.should_stop():
                    session.run(tracker.train_op)
                cluster.stop_workers()
    summary = tracker.summary()
    if config.log_step_count_steps:
        print(summary, file=sys.stderr)
    return summary


def _should_save(
    model: ModelGraph, hooks: Sequence[SessionRunHook], listeners: Sequence[CheckpointSaverListener]
) -> bool:
    """Return whether to save as the config says. A user's saver hook takes the place of ours."""
    if any(isinstance(hook, tf.compat.v1.train.CheckpointSaverHook) for hook in hooks):
        if listeners:
            raise InputError(
                "saving_listeners cannot listen to a CheckpointSaverHook of your own.",
                "Pass them to that hook as listeners=.",
            )
        return False
    periodic = bool(model.config.save_checkpoints_steps or model.config.save_checkpoints_secs)
    if listeners and not periodic:
        raise InputError(
            "saving_listeners were given, but checkpoints are off.",
            "Set save_checkpoints_steps or save_checkpoints_secs in the RunConfig.",
        )
    return periodic
