"""Hooks that end training when its evaluations say so."""

from __future__ import annotations

import math
import numbers
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError, suggest
from inputfns.estimator.calling import named_arguments
from inputfns.estimator.event_files import event_files, read_history
from inputfns.support.arguments import not_negative, whole_number

Folder = str | os.PathLike[str] | None
Curve = Callable[[], dict[int, float]]


def make_early_stopping_hook(
    estimator: Any,
    should_stop_fn: Callable[[], bool],
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Any:
    """Return a hook that ends training once `should_stop_fn()` is true.

    It asks after the first step, then every `run_every_secs` or else every `run_every_steps`.
    """
    _check_estimator(estimator)
    named_arguments(should_stop_fn, "should_stop_fn", ())
    if (run_every_secs is None) == (run_every_steps is None):
        raise InputError(
            "Give one of run_every_secs and run_every_steps.",
            "To go by steps, also pass run_every_secs=None.",
        )
    if run_every_steps is None:
        return _StopWhen(should_stop_fn, every_secs=not_negative("run_every_secs", run_every_secs))
    return _StopWhen(should_stop_fn, every_steps=whole_number("run_every_steps", run_every_steps))


def stop_if_no_decrease_hook(
    estimator: Any,
    metric_name: str,
    max_steps_without_decrease: int,
    eval_dir: Folder = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Any:
    """Return a hook that ends training when the metric has had no new low for so many steps.

    Like the other `stop_if` hooks, it reads the evaluations in `eval_dir` (by default the unnamed
    evaluation's) from global step `min_steps` on.
    """
    curve = _curve(estimator, metric_name, eval_dir, min_steps)
    rule = _stalled(
        curve, -1, whole_number("max_steps_without_decrease", max_steps_without_decrease, 0)
    )
    return _watching(estimator, eval_dir, rule, run_every_secs, run_every_steps)


def stop_if_no_increase_hook(
    estimator: Any,
    metric_name: str,
    max_steps_without_increase: int,
    eval_dir: Folder = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Any:
    """Return a hook that ends training when the metric has had no new high for so many steps."""
    curve = _curve(estimator, metric_name, eval_dir, min_steps)
    rule = _stalled(
        curve, 1, whole_number("max_steps_without_increase", max_steps_without_increase, 0)
    )
    return _watching(estimator, eval_dir, rule, run_every_secs, run_every_steps)


def stop_if_lower_hook(
    estimator: Any,
    metric_name: str,
    threshold: float,
    eval_dir: Folder = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Any:
    """Return a hook that ends training once the metric has been below `threshold`."""
    curve = _curve(estimator, metric_name, eval_dir, min_steps)
    rule = _passed(curve, -1, threshold)
    return _watching(estimator, eval_dir, rule, run_every_secs, run_every_steps)


def stop_if_higher_hook(
    estimator: Any,
    metric_name: str,
    threshold: float,
    eval_dir: Folder = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Any:
    """Return a hook that ends training once the metric has been above `threshold`."""
    curve = _curve(estimator, metric_name, eval_dir, min_steps)
    rule = _passed(curve, 1, threshold)
    return _watching(estimator, eval_dir, rule, run_every_secs, run_every_steps)


def make_stop_at_checkpoint_step_hook(
    estimator: Any, last_step: int, wait_after_file_check_secs: float = 30
) -> Any:
    """Return a hook that ends training at the global step `last_step`, which is then saved.

    The wait has no effect: a chief always saves after its workers' last steps.
    """
    _check_estimator(estimator)
    not_negative("wait_after_file_check_secs", wait_after_file_check_secs)
    return tf.compat.v1.train.StopAtStepHook(last_step=whole_number("last_step", last_step))


def warn_of_other_folders(hooks: Iterable[Any], eval_dir: str, name: str | None) -> None:
    """Warn of each hook that will not see the evaluations with this name, in `eval_dir`."""
    for hook in hooks:
        watched = hook.eval_dir if isinstance(hook, _StopWhen) else None
        if watched is not None and os.path.realpath(watched) != os.path.realpath(eval_dir):
            warnings.warn(
                f"An early stopping hook watches {watched}, but the EvalSpec writes to {eval_dir}, "
                "so its evaluations cannot stop training. "
                f"Pass eval_dir=estimator.eval_dir({name!r}) to the hook.",
                stacklevel=3,
            )


class _StopWhen(tf.compat.v1.train.SessionRunHook):
    eval_dir: str | None = None

    def __init__(self, should_stop: Callable[[], bool], **period: float) -> None:
        self._should_stop = should_stop
        self._timer = tf.compat.v1.train.SecondOrStepTimer(**period)

    def begin(self) -> None:
        self._timer.reset()
        self._step = tf.convert_to_tensor(tf.compat.v1.train.get_global_step())

    def before_run(self, run_context: Any) -> Any:
        return tf.compat.v1.train.SessionRunArgs(self._step)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        # The fetched step may be from before the increment, so it only says when to look.
        if not self._timer.should_trigger_for_step(run_values.results + 1):
            return
        step = run_context.session.run(self._step)
        if self._timer.should_trigger_for_step(step):
            self._timer.update_last_triggered_step(step)
            if self._should_stop():
                tf.get_logger().info("Stopping early at step %d.", step)
                run_context.request_stop()


def _watching(estimator: Any, eval_dir: Folder, rule: Callable[[], bool], *period: Any) -> Any:
    hook = make_early_stopping_hook(estimator, rule, *period)
    hook.eval_dir = _folder(estimator, eval_dir)
    return hook


def _folder(estimator: Any, eval_dir: Folder) -> str:
    return estimator.eval_dir() if eval_dir is None else os.fspath(eval_dir)


def _curve(estimator: Any, metric: str, eval_dir: Folder, min_steps: int) -> Curve:
    """Return a function that reads the metric's values so far, by step."""
    _check_estimator(estimator)
    first = whole_number("min_steps", min_steps, 0)
    folder = _folder(estimator, eval_dir)

    def read() -> dict[int, float]:
        history = read_history(event_files(folder))
        known = sorted({name for metrics in history.values() for name in metrics})
        if known and metric not in known:
            raise InputError(f"{folder} has no scalar metric {metric!r}.", suggest(metric, known))
        return {
            step: metrics[metric]
            for step, metrics in history.items()
            if step >= first and metric in metrics
        }

    return read


def _stalled(curve: Curve, direction: int, patience: int) -> Callable[[], bool]:
    def should_stop() -> bool:
        best, best_step = -math.inf, None
        for step, value in curve().items():
            if direction * value > best:  # Never so for NaN.
                best, best_step = direction * value, step
            elif best_step is None:
                best_step = step
            if step - best_step >= patience:
                return True
        return False

    return should_stop


def _passed(curve: Curve, direction: int, threshold: Any) -> Callable[[], bool]:
    if not isinstance(threshold, numbers.Real) or math.isnan(threshold):
        raise ArgumentTypeError(f"threshold must be a number, not {threshold!r}.")
    bound = direction * float(threshold)
    return lambda: any(direction * value > bound for value in curve().values())


def _check_estimator(estimator: Any) -> None:
    if not hasattr(estimator, "eval_dir"):
        raise ArgumentTypeError(f"estimator must be an Estimator, not {type(estimator).__name__}.")
