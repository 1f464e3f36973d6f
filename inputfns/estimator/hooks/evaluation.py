"""Hooks that evaluate during training, and that end it when its evaluations say so.

The `stop_if` hooks evaluate nothing themselves. At each check they read the event files that
evaluations have written, so they also see those of another process or an earlier run.
`InMemoryEvaluatorHook` does evaluate: it copies the weights from the training session into a graph
of its own.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError, listed, suggest
from inputfns.estimator.calling import named_arguments
from inputfns.estimator.checkpoints import ModelDirMixin
from inputfns.estimator.estimator import ModelFnEstimator, model_builder_of
from inputfns.estimator.event_files import event_files, read_history
from inputfns.estimator.hooks.standard import (
    SessionRunArgs,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)
from inputfns.estimator.loops import modes
from inputfns.estimator.run_config import StrPath
from inputfns.estimator.spec import Hooks, ModeKeys, checked_hooks
from inputfns.support.arguments import not_negative, whole_number
from inputfns.support.user_warnings import warn


def make_early_stopping_hook(
    estimator: ModelDirMixin,
    should_stop_fn: Callable[[], bool],
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> SessionRunHook:
    """Return a hook that ends training once `should_stop_fn()` is true.

    It asks after the first step, then every `run_every_secs` or else every `run_every_steps`.

    Args:
        estimator: The estimator that is being trained.
        should_stop_fn: Takes no argument, and returns True to stop.
        run_every_secs: How often to check, in seconds.
        run_every_steps: How often to check, in steps. Then pass None for `run_every_secs`.

    Returns:
        A hook for `train` or a `TrainSpec`.
    """
    _check_estimator(estimator)
    named_arguments(should_stop_fn, "should_stop_fn", ())
    return _EarlyStoppingHook(should_stop_fn, run_every_secs, run_every_steps)


def stop_if_no_decrease_hook(
    estimator: ModelDirMixin,
    metric_name: str,
    max_steps_without_decrease: int,
    eval_dir: StrPath | None = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> SessionRunHook:
    """Return a hook that ends training when the metric has had no new low for so many steps.

    Like the other `stop_if` hooks, it reads the evaluations in `eval_dir` (by default the unnamed
    evaluation's) from global step `min_steps` on.

    Args:
        estimator: The estimator that is being trained.
        metric_name: A key of what `evaluate` returns.
        max_steps_without_decrease: Training ends once an evaluation without a new low has come this
            many steps or more after the best one before it.
        eval_dir: The folder of the evaluations. By default, `estimator.eval_dir()`.
        min_steps: Evaluations before this global step are ignored.
        run_every_secs: How often to check, in seconds.
        run_every_steps: How often to check, in steps. Then pass None for `run_every_secs`.

    Returns:
        A hook for `train` or a `TrainSpec`.
    """
    metric = _WatchedMetric(estimator, metric_name, eval_dir, min_steps)
    patience = whole_number("max_steps_without_decrease", max_steps_without_decrease, 0)
    return metric.hook(lambda: metric.has_stalled(-1, patience), run_every_secs, run_every_steps)


def stop_if_no_increase_hook(
    estimator: ModelDirMixin,
    metric_name: str,
    max_steps_without_increase: int,
    eval_dir: StrPath | None = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> SessionRunHook:
    """Return a hook that ends training when the metric has had no new high for so many steps.

    Args:
        estimator: The estimator that is being trained.
        metric_name: A key of what `evaluate` returns.
        max_steps_without_increase: Training ends once an evaluation without a new high has come
            this many steps or more after the best one before it.
        eval_dir: The folder of the evaluations. By default, `estimator.eval_dir()`.
        min_steps: Evaluations before this global step are ignored.
        run_every_secs: How often to check, in seconds.
        run_every_steps: How often to check, in steps. Then pass None for `run_every_secs`.

    Returns:
        A hook for `train` or a `TrainSpec`.
    """
    metric = _WatchedMetric(estimator, metric_name, eval_dir, min_steps)
    patience = whole_number("max_steps_without_increase", max_steps_without_increase, 0)
    return metric.hook(lambda: metric.has_stalled(1, patience), run_every_secs, run_every_steps)


def stop_if_lower_hook(
    estimator: ModelDirMixin,
    metric_name: str,
    threshold: float,
    eval_dir: StrPath | None = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> SessionRunHook:
    """Return a hook that ends training once the metric has been below `threshold`.

    Args:
        estimator: The estimator that is being trained.
        metric_name: A key of what `evaluate` returns.
        threshold: The value that the metric must pass.
        eval_dir: The folder of the evaluations. By default, `estimator.eval_dir()`.
        min_steps: Evaluations before this global step are ignored.
        run_every_secs: How often to check, in seconds.
        run_every_steps: How often to check, in steps. Then pass None for `run_every_secs`.

    Returns:
        A hook for `train` or a `TrainSpec`.
    """
    metric = _WatchedMetric(estimator, metric_name, eval_dir, min_steps)
    return metric.hook(metric.threshold_rule(-1, threshold), run_every_secs, run_every_steps)


def stop_if_higher_hook(
    estimator: ModelDirMixin,
    metric_name: str,
    threshold: float,
    eval_dir: StrPath | None = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> SessionRunHook:
    """Return a hook that ends training once the metric has been above `threshold`.

    Args:
        estimator: The estimator that is being trained.
        metric_name: A key of what `evaluate` returns.
        threshold: The value that the metric must pass.
        eval_dir: The folder of the evaluations. By default, `estimator.eval_dir()`.
        min_steps: Evaluations before this global step are ignored.
        run_every_secs: How often to check, in seconds.
        run_every_steps: How often to check, in steps. Then pass None for `run_every_secs`.

    Returns:
        A hook for `train` or a `TrainSpec`.
    """
    metric = _WatchedMetric(estimator, metric_name, eval_dir, min_steps)
    return metric.hook(metric.threshold_rule(1, threshold), run_every_secs, run_every_steps)


def make_stop_at_checkpoint_step_hook(
    estimator: ModelDirMixin, last_step: int, wait_after_file_check_secs: float = 30
) -> SessionRunHook:
    """Return a hook that ends training at the global step `last_step`, which is then saved.

    No worker needs to wait for that checkpoint: a chief always saves after its workers' last steps.

    Args:
        estimator: The estimator that is being trained.
        last_step: The global step to reach.
        wait_after_file_check_secs: Accepted because `tf.estimator` had it. It has no effect.

    Returns:
        A hook for `train` or a `TrainSpec`.
    """
    _check_estimator(estimator)
    not_negative("wait_after_file_check_secs", wait_after_file_check_secs)
    return tf.compat.v1.train.StopAtStepHook(last_step=whole_number("last_step", last_step))


def warn_of_other_folders(hooks: Iterable[SessionRunHook], eval_dir: str, name: str | None) -> None:
    """Warn of each `stop_if` hook that watches a folder other than `eval_dir`.

    The evaluations are written there, and `name` is their name in the `EvalSpec`.
    """
    for hook in hooks:
        watched = hook.eval_dir if isinstance(hook, _EarlyStoppingHook) else None
        if watched is not None and os.path.realpath(watched) != os.path.realpath(eval_dir):
            warn(
                f"An early stopping hook watches {watched}, but the EvalSpec writes to {eval_dir}, "
                "so its evaluations cannot stop training. "
                f"Pass eval_dir=estimator.eval_dir({name!r}) to the hook."
            )


class _EarlyStoppingHook(SessionRunHook):
    """Asks `rule` after the first step and then periodically, and stops training if it says so.

    The period is `secs` seconds or `steps` steps. Exactly one of the two must be given.

    Attributes:
        eval_dir: The folder that the rule reads, if that is known, for `warn_of_other_folders`.
    """

    eval_dir: str | None = None

    def __init__(self, rule: Callable[[], bool], secs: float | None, steps: int | None) -> None:
        if (secs is None) == (steps is None):
            raise InputError(
                "Give one of run_every_secs and run_every_steps.",
                "To go by steps, also pass run_every_secs=None.",
            )
        self._should_stop = rule
        self._timer = tf.compat.v1.train.SecondOrStepTimer(
            every_secs=None if secs is None else not_negative("run_every_secs", secs),
            every_steps=None if steps is None else whole_number("run_every_steps", steps),
        )

    def begin(self) -> None:
        self._timer.reset()
        self._step = tf.convert_to_tensor(tf.compat.v1.train.get_global_step())

    def before_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        return SessionRunArgs(self._step)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        # The fetched step may be from before the increment, so it only says when to look.
        if not self._timer.should_trigger_for_step(run_values.results + 1):
            return
        step = run_context.session.run(self._step)
        if self._timer.should_trigger_for_step(step):
            self._timer.update_last_triggered_step(step)
            if self._should_stop():
                tf.get_logger().info("Stopping early at step %d.", step)
                run_context.request_stop()


class _WatchedMetric:
    """A metric in a folder of evaluations. A `direction` is 1 for upwards and -1 for downwards."""

    def __init__(
        self, estimator: ModelDirMixin, name: str, eval_dir: StrPath | None, min_steps: int
    ) -> None:
        _check_estimator(estimator)
        self._name = name
        self._first_step = whole_number("min_steps", min_steps, 0)
        self._folder = estimator.eval_dir() if eval_dir is None else os.fspath(eval_dir)

    def hook(
        self, rule: Callable[[], bool], secs: float | None, steps: int | None
    ) -> SessionRunHook:
        """Return a hook that asks `rule` every `secs` seconds or `steps` steps whether to stop."""
        hook = _EarlyStoppingHook(rule, secs, steps)
        hook.eval_dir = self._folder
        return hook

    def has_stalled(self, direction: int, patience: int) -> bool:
        """Return whether an evaluation came `patience` or more steps after the best one before it.

        An evaluation that is a new best starts the count again. Say that a loss is 5, 3, 4 and 3 at
        the steps 100, 200, 300 and 400. The best is at step 200, since a tie is no improvement. So
        the loss has stalled for a patience of 200, and not for one of 201.
        """
        best, best_step = -math.inf, None
        for step, value in self._values():
            if direction * value > best:  # This is false for NaN.
                best, best_step = direction * value, step
            elif best_step is None:
                # The first value is NaN or as bad as can be. The count starts from it even so.
                best_step = step
            if step - best_step >= patience:
                return True
        return False

    def threshold_rule(self, direction: int, threshold: object) -> Callable[[], bool]:
        """Return a test of whether any evaluation so far is past the threshold in `direction`."""
        if not isinstance(threshold, numbers.Real) or math.isnan(threshold):
            raise ArgumentTypeError(f"threshold must be a number, not {threshold!r}.")
        limit = direction * float(threshold)
        return lambda: any(direction * value > limit for _, value in self._values())

    def _values(self) -> Iterator[tuple[int, float]]:
        """Yield the global step and the metric's value of each evaluation from `min_steps` on."""
        name, history = self._name, read_history(event_files(self._folder))
        known = sorted({each for metrics in history.values() for each in metrics})
        if known and name not in known:
            raise InputError(f"{self._folder} has no scalar metric {name!r}.", suggest(name, known))
        for step, metrics in history.items():
            if step >= self._first_step and name in metrics:
                yield step, metrics[name]


def _check_estimator(estimator: object) -> None:
    if not hasattr(estimator, "eval_dir"):
        raise ArgumentTypeError(f"estimator must be an Estimator, not {type(estimator).__name__}.")


class InMemoryEvaluatorHook(SessionRunHook):
    """A training hook that evaluates at the start, every `every_n_iter` steps and at the end.

    It needs no checkpoint, since it copies the weights from the training session. The metrics go to
    `estimator.eval_dir(name)`.

    Args:
        estimator: The estimator whose model is evaluated.
        input_fn: The input to evaluate on.
        steps: How many batches each evaluation reads. By default, all.
        hooks: `SessionRunHook`s to run during each evaluation.
        name: Tells this evaluation's folder from others.
        every_n_iter: How many training steps lie between two evaluations.
    """

    def __init__(
        self,
        estimator: ModelFnEstimator,
        input_fn: Callable[..., object],
        steps: int | None = None,
        hooks: Hooks = None,
        name: str | None = None,
        every_n_iter: int = 100,
    ) -> None:
        builder = model_builder_of(estimator, "InMemoryEvaluatorHook")
        self._builder = dataclasses.replace(builder, warm_start=None)
        self._input_fn = input_fn
        self._steps = None if steps is None else whole_number("steps", steps)
        self._hooks = checked_hooks(hooks)
        self._folder = estimator.eval_dir(name)
        self._period = whole_number("every_n_iter", every_n_iter)
        self._runs_since_eval = 0

    def after_create_session(self, session: tf.compat.v1.Session, coord: object) -> None:
        """Evaluate the weights that training starts from. The training session calls this."""
        self._evaluate(session)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        """Count a training step, and evaluate if it is time to. The training session calls this."""
        self._runs_since_eval += 1
        if self._runs_since_eval == self._period:
            self._evaluate(run_context.session)

    def end(self, session: tf.compat.v1.Session) -> None:
        """Evaluate the final weights, unless that is done. The training session calls this."""
        if self._runs_since_eval:
            self._evaluate(session)

    def _evaluate(self, session: tf.compat.v1.Session) -> None:
        """Build an evaluation graph, give it the session's weights by name, and evaluate it."""
        self._runs_since_eval = 0
        model = self._builder.build(self._input_fn, ModeKeys.EVAL, None)
        if model.spec.scaffold.saver is not None:
            raise InputError(
                "InMemoryEvaluatorHook copies variables by name, and cannot go through the "
                "evaluation scaffold's saver.",
                "Use train_and_evaluate.",
            )
        trained, wanted = _variables(session.graph), _variables(model.graph)
        if missing := sorted(wanted.keys() - trained.keys()):
            raise InputError(
                f"Evaluation has the variables {listed(missing)}, which training lacks.",
                "Create them in both modes.",
            )
        values = session.run({name: trained[name] for name in wanted})
        load = _LoadWeightsHook({wanted[name].initializer: value for name, value in values.items()})
        modes.evaluate(model, [load, *self._hooks], self._steps, self._folder)


class _LoadWeightsHook(SessionRunHook):
    """Sets variables by running their initializers again. `values` has the array for each one."""

    def __init__(self, values: dict[tf.Operation, np.ndarray]) -> None:
        self._values = values

    def after_create_session(self, session: tf.compat.v1.Session, coord: object) -> None:
        # An initializer's second input is the initial value. Each runs alone, since two variables
        # may share that tensor.
        for initializer, value in self._values.items():
            session.run(initializer, {initializer.inputs[1]: value})


def _variables(graph: tf.Graph) -> dict[str, tf.Variable]:
    variables = graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
    return {variable.op.name: variable for variable in variables}
