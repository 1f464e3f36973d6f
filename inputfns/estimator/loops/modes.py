"""The loop of each mode (training, evaluation and prediction), and the session that it runs in.

Each loop takes a built `ModelGraph`, adds the ops and hooks that it needs, and opens one session
for the whole call. The data has ended when a step raises `OutOfRangeError`, which `open_session`
takes for a normal end. However a loop ends, its input is closed, so that no threads or files
outlive the call.
"""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from inputfns.errors import InputError, suggest
from inputfns.estimator.distributed.roles import ClusterHook
from inputfns.estimator.divergence.hook import DivergenceHook
from inputfns.estimator.event_files import event_writer, write_values
from inputfns.estimator.hooks.checkpoints import RecoverCheckpointsHook, SaveCheckpointsHook
from inputfns.estimator.hooks.standard import CheckpointSaverListener, SessionRunHook
from inputfns.estimator.hooks.steps import (
    LogStepsHook,
    ProgressBarHook,
    SaveSummariesHook,
    StepTracker,
)
from inputfns.estimator.keras_support import old_layer_names_explained, with_layer_updates
from inputfns.estimator.loops.end_of_data import write_only_after_reading
from inputfns.estimator.loops.quick_session import QuickSession
from inputfns.estimator.model import ModelGraph, ModelInput
from inputfns.estimator.run_stats import RunSummary
from inputfns.estimator.spec import Predictions
from inputfns.support.nests import Nest
from inputfns.tensors.failures import original_errors
from inputfns.tensors.graph_utils import dense_parts

MonitoredSession: TypeAlias = tf.compat.v1.train.MonitoredSession
EvalResult: TypeAlias = dict[str, Any]
"""Each metric's value as NumPy data, by its name."""

# Hooks that write files. Only the chief runs them.
_WRITING_HOOKS = tf.compat.v1.train.CheckpointSaverHook, tf.compat.v1.train.SummarySaverHook


class DefaultSteps(int):
    """A limit on an evaluation's batches that holds only if the input's length is not known.

    It marks the default of `EvalSpec.steps`, so that `evaluate` can tell it from a user's number.
    """


def train(
    model: ModelGraph,
    hooks: Sequence[SessionRunHook],
    listeners: Sequence[CheckpointSaverListener],
    steps: int | None,
    max_steps: int | None,
    cluster: ClusterHook | None = None,
) -> RunSummary:
    """Run train_op for `steps` more steps, up to the global step `max_steps`, or to the data's end.

    It returns a summary of what this process did. A hook may also end training. The order of the
    hooks matters: the tracker is first because the others read its attributes, and the saver is
    last so that any hook can raise before a step is saved. `cluster` is None in a lone process.
    """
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
        write_only_after_reading([tracker.train_op, spec.loss.op], model.input.tensors)
        progress = ProgressBarHook(tracker)
        saver = SaveCheckpointsHook(model, tracker, listeners, writer) if saves else None
        # The check for divergence comes before anything that saves or reports.
        ordered = [tracker, cluster, DivergenceHook(model, tracker, user_hooks), progress]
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
    """Return whether training needs a `SaveCheckpointsHook`.

    It needs none if the config turns checkpoints off, or if the user's `hooks` include one that
    saves. Then nothing would call the `listeners`, so it raises if there are any.
    """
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


def evaluate(
    model: ModelGraph, hooks: Sequence[SessionRunHook], steps: int | None, folder: str
) -> EvalResult:
    """Return the metrics over `steps` batches or all the data, and write them to `folder`."""
    metrics = dict(model.spec.eval_metric_ops)
    for name in ("loss", "global_step"):
        if name in metrics:
            raise InputError(f"evaluate reports {name!r} itself.", "Give that metric another name.")
    with model.scope():
        metrics["loss"] = tf.compat.v1.metrics.mean(model.spec.loss)
        updates = tf.group([update for _, update in metrics.values()])
        update = with_layer_updates(updates, training=False)
        write_only_after_reading([update], model.input.tensors)
        values = {name: value for name, (value, _) in sorted(metrics.items())}
        final = tf.compat.v1.train.FinalOpsHook(values | {"global_step": model.global_step})
        batches = 0
        with open_session(model, [*hooks, *model.spec.evaluation_hooks, final]) as session:
            # The input's length is known only now that the session is open.
            if isinstance(steps, DefaultSteps) and model.input.length is not None:
                steps = None
            while batches != steps and not session.should_stop():
                session.run(update)
                batches += 1
        if not batches:
            raise InputError("input_fn gave no batch to evaluate.", "Check its data and filters.")
        results: EvalResult = final.final_ops_values
        shown = ", ".join(
            f"{k} = {v}" for k, v in sorted(results.items()) if not isinstance(v, bytes)
        )
        tf.get_logger().info("Evaluated global step %d: %s", results["global_step"], shown)
        reported = {name: results[name] for name in values}
        if model.checkpoint is not None:
            reported["checkpoint_path"] = model.checkpoint
        with event_writer(folder) as writer:
            write_values(writer, reported, int(results["global_step"]))
    return results


def predict(
    model: ModelGraph,
    hooks: Sequence[SessionRunHook],
    keys: Iterable[str] | None,
    single_examples: bool,
) -> Iterator[Nest]:
    """Yield the predictions named by `keys`, by example or else by batch.

    The model's graph is the default graph only while a batch is computed. So the caller's code
    between two predictions runs outside it, and stays eager if it was.
    """
    batches = _batches(model, hooks, _selected(model.spec.predictions, keys))
    try:
        with model.scope():
            batch = next(batches, None)
        while batch is not None:
            yield from _examples(batch) if single_examples else [batch]
            with model.graph.as_default():  # The graph is final, so devices no longer matter.
                batch = next(batches, None)
    finally:
        with model.scope():
            batches.close()


def _batches(
    model: ModelGraph, hooks: Sequence[SessionRunHook], predictions: Predictions
) -> Generator[Nest, None, None]:
    """Yield each batch of predictions without its filler rows, from a session that stays open."""
    step = with_layer_updates(tf.group(dense_parts(predictions)), training=False)
    fetches = [predictions, step, *([] if model.input.weights is None else [model.input.is_row()])]
    with open_session(model, [*hooks, *model.spec.prediction_hooks]) as session:
        while not session.should_stop():
            # `is_row` is a list of one mask, or is empty if the input has no weights.
            batch, _, *is_row = session.run(fetches)
            yield _without_filler(batch, is_row[0]) if is_row and not is_row[0].all() else batch


def _without_filler(batch: Nest, is_row: np.ndarray) -> Nest:
    """Return the rows that `is_row` marks. A value without an entry for each row stays whole."""
    if isinstance(batch, dict):
        return {key: _without_filler(column, is_row) for key, column in batch.items()}
    if isinstance(batch, tf.compat.v1.SparseTensorValue):
        if batch.dense_shape[0] != len(is_row):
            return batch
        is_kept = is_row[batch.indices[:, 0]]
        indices = batch.indices[is_kept]
        place_among_real_rows = np.cumsum(is_row) - 1
        indices[:, 0] = place_among_real_rows[indices[:, 0]]
        shape = np.array([is_row.sum(), *batch.dense_shape[1:]])
        return tf.compat.v1.SparseTensorValue(indices, batch.values[is_kept], shape)
    if isinstance(batch, tf.compat.v1.ragged.RaggedTensorValue):
        lengths = np.diff(batch.row_splits)
        if len(lengths) != len(is_row):
            return batch
        values = _without_filler(batch.values, np.repeat(is_row, lengths))
        splits = np.append(0, np.cumsum(lengths[is_row])).astype(batch.row_splits.dtype)
        return tf.compat.v1.ragged.RaggedTensorValue(values, splits)
    return batch[is_row] if getattr(batch, "shape", ())[:1] == is_row.shape else batch


def _selected(predictions: Predictions, keys: Iterable[str] | None) -> Predictions:
    """Return the predictions that `keys` names, or all of them if it is None."""
    if keys is None:
        return predictions
    if not isinstance(predictions, dict):
        raise InputError("predict_keys needs predictions that are a dict, but they are a tensor.")
    keys = [keys] if isinstance(keys, str) else list(keys)
    if not keys:
        raise InputError("predict_keys is empty.", "Name a prediction, or pass None for all.")
    for key in keys:
        if key not in predictions:
            raise InputError(f"There is no prediction {key!r}.", suggest(key, predictions))
    return {key: predictions[key] for key in keys}


def _examples(batch: Nest) -> Iterable[Nest]:
    """Return a batch's rows: `{"a": [1, 2]}` gives `{"a": 1}` and then `{"a": 2}`."""
    columns = batch if isinstance(batch, dict) else {"predictions": batch}
    lengths = {
        len(column) if isinstance(column, np.ndarray) and column.ndim else None
        for column in columns.values()
    }
    if len(lengths) != 1 or None in lengths:
        shapes = {key: getattr(column, "shape", "not dense") for key, column in columns.items()}
        raise InputError(
            "Predictions must be dense and share their first dimension to be split into examples, "
            f"but their shapes are {shapes}.",
            "Pass yield_single_examples=False.",
        )
    if columns is not batch:
        return batch
    return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


@contextlib.contextmanager
def open_session(
    model: ModelGraph,
    hooks: Sequence[SessionRunHook],
    creator: tf.compat.v1.train.SessionCreator | None = None,
) -> Iterator[MonitoredSession]:
    """Yield a `MonitoredSession` with the variables set. Enter and leave in `model.scope()`.

    The variables are restored from the model's checkpoint, or initialized if it has none.

    The end of the data leaves the block quietly. Any other exception skips the hooks' `end`, so
    that nothing is saved after a failure. Only training on a cluster needs a `creator`.
    """
    hooks = [model.input, *hooks, _CloseInputHook(model.input)]
    with (
        without_saver_notices(),
        contextlib.closing(model.input),
        original_errors(),  # Not inside, or a source's own OutOfRangeError would end the data.
        MonitoredSession(creator, hooks) if creator else _local_session(model, hooks) as session,
    ):
        try:
            yield session
        except tf.errors.OutOfRangeError:
            pass
        except BaseException:
            model.input.close()  # While the session is still open.
            raise


def _local_session(model: ModelGraph, hooks: Sequence[SessionRunHook]) -> MonitoredSession:
    """Return the session for all but training with parameter servers.

    It runs in this process, unless the config's `evaluation_master` names a server.
    """
    config = model.config
    with old_layer_names_explained():
        return QuickSession(
            hooks,
            model.spec.scaffold,
            config.evaluation_master,
            config.session_config,
            model.checkpoint,
        )


@contextlib.contextmanager
def without_saver_notices() -> Iterator[None]:
    """Hide the Saver's notices of its own deprecated calls, which no user can act on."""

    def is_useful(record: logging.LogRecord) -> bool:
        return "(from tensorflow.python.checkpoint." not in record.getMessage()

    tf.get_logger().addFilter(is_useful)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_useful)


class _CloseInputHook(SessionRunHook):
    """Closes the input. It goes last, since other hooks may read the input as they end."""

    def __init__(self, model_input: ModelInput) -> None:
        self._input = model_input

    def end(self, session: tf.compat.v1.Session) -> None:
        self._input.close()
