"""`tf.contrib.learn.monitors.ValidationMonitor`, as a hook.

A hook is not told which estimator runs it. So whatever starts the training first passes its hooks
through `attached`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from inputfns.errors import InputError, suggest
from inputfns.estimator.contrib.arrays import Data
from inputfns.estimator.spec import Hooks

__all__ = ["ValidationMonitor"]

v1 = tf.compat.v1


class ValidationMonitor(v1.train.SessionRunHook):  # type: ignore[name-defined]
    """Every `every_n_steps` training steps, evaluates the latest checkpoint if that is new.

    With `early_stopping_rounds`, it stops the training once the best result is that many steps old.
    """

    def __init__(
        self,
        x: Data | None = None,
        y: Data | None = None,
        input_fn: Callable[..., object] | None = None,
        batch_size: int | None = None,
        eval_steps: int | None = None,
        every_n_steps: int = 100,
        metrics: object = None,
        hooks: Hooks = None,
        early_stopping_rounds: int | None = None,
        early_stopping_metric: str = "loss",
        early_stopping_metric_minimize: bool = True,
        name: str | None = None,
        check_interval_secs: float = 5,
    ) -> None:
        data = {"x": x, "y": y, "input_fn": input_fn, "batch_size": batch_size, "metrics": metrics}
        arguments = data | {"steps": eval_steps, "hooks": hooks, "name": name}
        self._arguments = {key: each for key, each in arguments.items() if each is not None}
        self._period, self._patience = every_n_steps, early_stopping_rounds
        self._metric, self._sign = (
            early_stopping_metric,
            1 if early_stopping_metric_minimize else -1,
        )
        # The training steps that this hook has seen, and the checkpoint that it evaluated last.
        self._steps, self._evaluated, self.estimator = 0, None, None
        self.early_stopped, self.best_step, self.best_value, self.best_metrics = (
            False,
            None,
            None,
            None,
        )

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._steps += 1
        estimator: Any = self.estimator
        if estimator is None:
            raise InputError("a ValidationMonitor has no estimator.", "Pass it to fit(monitors=).")
        if self._steps % self._period or estimator.latest_checkpoint() == self._evaluated:
            return
        self._evaluated = estimator.latest_checkpoint()
        self._record(estimator.evaluate(**self._arguments))
        if self.early_stopped:
            run_context.request_stop()

    def _record(self, results: Any) -> None:
        """Under `early_stopping_rounds`, note the best result so far and whether to stop now.

        `_sign` is -1 for a metric that should rise, so that the lower product is always the better.
        """
        if self._patience is None:
            return
        if self._metric not in results:
            raise InputError(
                f"there is no metric {self._metric!r}.", suggest(self._metric, results)
            )
        best = math.inf if self.best_value is None else self._sign * self.best_value
        if self._sign * results[self._metric] < best or self.best_step is None:
            self.best_value, self.best_metrics = results[self._metric], results
            self.best_step = results["global_step"]
        self.early_stopped = bool(results["global_step"] - self.best_step >= self._patience)


def attached(hooks: Hooks, estimator: Any) -> list[Any]:
    """Tell the monitors among the hooks which estimator they watch, and return all as a list."""
    hooks = list(hooks or ())
    for each in hooks:
        if isinstance(each, ValidationMonitor):
            each.estimator = estimator
    return hooks
