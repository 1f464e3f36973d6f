"""`Experiment` and `learn_runner.run`, whose default schedule is `train_and_evaluate`.

An estimator of `tf.estimator` goes to that module's function, and any other to ours. The export
strategies then run once, on the chief, when training has ended. The schedules `train` and
`evaluate` call the estimator directly, and export nothing.
"""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from inputfns.compat.exports import ExportStrategy
from inputfns.compat.monitors import attached
from inputfns.errors import InputError, listed
from inputfns.estimator.loops import train_and_evaluate as ours
from inputfns.estimator.loops.modes import EvalResult
from inputfns.estimator.spec import Hooks, Listeners

__all__ = ["Experiment", "run"]

_SCHEDULES = ("train_and_evaluate", "continuous_train_and_eval", "local_run", "train", "evaluate")


class Experiment:
    """An estimator of any kind, with its inputs for training and for evaluation.

    `train_and_evaluate` evaluates new checkpoints without any delay or throttle. So
    `min_eval_frequency` and the other arguments that set a pace have no effect.
    """

    def __init__(
        self,
        estimator: Any,
        train_input_fn: Callable[..., object],
        eval_input_fn: Callable[..., object],
        eval_metrics: object = None,
        train_steps: int | None = None,
        eval_steps: int | None = 100,
        train_monitors: Hooks = None,
        eval_hooks: Hooks = None,
        local_eval_frequency: int | None = None,
        eval_delay_secs: float = 120,
        continuous_eval_throttle_secs: float = 60,
        min_eval_frequency: int | None = None,
        delay_workers_by_global_step: bool = False,
        export_strategies: ExportStrategy | Sequence[ExportStrategy] | None = None,
        train_steps_per_iteration: int | None = None,
        checkpoint_and_export: bool = False,
        saving_listeners: Listeners = None,
        check_interval_secs: float = 5,
    ) -> None:
        self.estimator, self.train_steps, self.eval_steps = estimator, train_steps, eval_steps
        self.eval_metrics, self._inputs = eval_metrics, (train_input_fn, eval_input_fn)
        self._hooks, self._eval_hooks = list(train_monitors or ()), list(eval_hooks or ())
        self._listeners, strategies = saving_listeners, export_strategies or ()
        self._strategies = [strategies] if isinstance(strategies, ExportStrategy) else strategies
        if self._strategies and ours.is_wals(estimator):
            raise InputError(
                "WALS exports recommendations, and no serving_input_fn.",
                "Leave out export_strategies, and call the model's export_saved_model afterwards.",
            )

    def extend_train_hooks(self, additional_hooks: Hooks) -> None:
        self._hooks += additional_hooks or ()

    def train_and_evaluate(self) -> tuple[EvalResult, list[object]]:
        """Return the last metrics, and what each export strategy returned."""
        is_theirs = isinstance(self.estimator, tf.compat.v1.estimator.Estimator)
        module: Any = tf.compat.v1.estimator if is_theirs else ours
        train = module.TrainSpec(
            self._inputs[0],
            self.train_steps,
            attached(self._hooks, self.estimator),
            self._listeners,
        )
        # It has no name and no exporters, and the zeros are its start delay and its throttle.
        evaluation = module.EvalSpec(
            self._inputs[1], self.eval_steps, None, self._eval_hooks, None, 0, 0
        )
        found = module.train_and_evaluate(self._with_metrics(), train, evaluation)
        metrics = (found and found[0]) or {}  # In a cluster, only some processes evaluate.
        return metrics, self._exported(metrics) if self.estimator.config.is_chief else []

    continuous_train_and_eval = local_run = train_and_evaluate

    def train(self, delay_secs: float | None = None) -> Any:
        hooks = attached(self._hooks, self.estimator)
        more = {"hooks": hooks, "saving_listeners": self._listeners}
        non_empty = {name: each for name, each in more.items() if each}
        return self.estimator.train(
            input_fn=self._inputs[0], max_steps=self.train_steps, **non_empty
        )

    def evaluate(self, delay_secs: float | None = None, name: str | None = None) -> EvalResult:
        hooks = {"hooks": self._eval_hooks} if self._eval_hooks else {}
        evaluate = self._with_metrics().evaluate
        return dict(evaluate(input_fn=self._inputs[1], steps=self.eval_steps, name=name, **hooks))

    def _with_metrics(self) -> Any:
        """Return the estimator, or a copy of it whose `evaluate` also computes `eval_metrics`."""
        if not self.eval_metrics:
            return self.estimator
        estimator = copy.copy(self.estimator)
        estimator.evaluate = functools.partial(self.estimator.evaluate, metrics=self.eval_metrics)
        return estimator

    def _exported(self, metrics: EvalResult) -> list[object]:
        """Run each export strategy on the latest checkpoint, and return what each returned."""
        return [
            each.export(
                self.estimator,
                os.path.join(self.estimator.model_dir, "export", each.name),
                None,
                metrics,
            )
            for each in self._strategies
        ]


def run(
    experiment_fn: Callable[..., Experiment],
    output_dir: str | None = None,
    schedule: str | None = None,
    run_config: object = None,
    hparams: object = None,
) -> object:
    """Make an experiment, call its method named `schedule`, and return the result.

    `experiment_fn` gets either `output_dir`, or `run_config` and `hparams`.
    """
    if (output_dir is None) == (run_config is None):
        raise InputError("learn_runner.run takes output_dir or run_config.", "Pass one of them.")
    experiment = experiment_fn(output_dir) if output_dir else experiment_fn(run_config, hparams)
    if not hasattr(experiment, schedule := schedule or _SCHEDULES[0]):
        raise InputError(
            f"there is no schedule {schedule!r}.",
            f"Name one of {listed(_SCHEDULES)}. The first plays any role that TF_CONFIG gives.",
        )
    return getattr(experiment, schedule)()
