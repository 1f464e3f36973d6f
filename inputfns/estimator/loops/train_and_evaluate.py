"""Trains a model while evaluating and exporting its checkpoints.

A lone process, or a cluster's "master", trains in one session. It evaluates from a listener after a
save, so training waits meanwhile and its input is not restarted. In any other cluster the trainers
only train, and the evaluator process follows the checkpoints in `model_dir`. In both cases the last
checkpoint is evaluated, whatever the throttle says.
"""

from __future__ import annotations

import math
import os
import time
from collections import namedtuple
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError, MissingFileError
from inputfns.estimator.calling import INPUT_FN_ARGUMENTS, named_arguments
from inputfns.estimator.distributed.record import checkpoints_to_evaluate
from inputfns.estimator.estimator import ModelFnEstimator
from inputfns.estimator.export.exporters import BestExporter, Exporter, LatestExporter
from inputfns.estimator.hooks.evaluation import warn_of_other_folders
from inputfns.estimator.hooks.standard import (
    CheckpointSaverListener,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)
from inputfns.estimator.loops.modes import DefaultSteps, EvalResult
from inputfns.estimator.spec import Hooks, Listeners, checked_hooks, checked_listeners
from inputfns.support.arguments import not_negative, step_count
from inputfns.support.user_warnings import warn

_START_DELAY_SECS, _STEPS = 120, DefaultSteps(100)

_TrainFields = namedtuple("_TrainFields", "input_fn max_steps hooks saving_listeners")
_EvalFields = namedtuple(
    "_EvalFields", "input_fn steps name hooks exporters start_delay_secs throttle_secs"
)


class TrainSpec(_TrainFields):
    """The arguments that `train_and_evaluate` gives to `Estimator.train`.

    Args:
        input_fn: The training input.
        max_steps: The global step at which to stop. By default, training goes on until the data
            ends or a hook stops it.
        hooks: `SessionRunHook`s to run during training.
        saving_listeners: `CheckpointSaverListener`s, which are called around each save.
    """

    __slots__ = ()

    def __new__(
        cls,
        input_fn: Callable[..., object],
        max_steps: int | None = None,
        hooks: Hooks = None,
        saving_listeners: Listeners = None,
    ) -> TrainSpec:
        named_arguments(input_fn, "input_fn", INPUT_FN_ARGUMENTS)
        max_steps, hooks = step_count("max_steps", max_steps), checked_hooks(hooks)
        return super().__new__(cls, input_fn, max_steps, hooks, checked_listeners(saving_listeners))


class EvalSpec(_EvalFields):
    """The arguments that `train_and_evaluate` gives to `Estimator.evaluate`, and when it does.

    Args:
        input_fn: The input to evaluate on.
        steps: How many batches. By default all, if the input's length is known, and else 100. None
            reads until the input ends.
        name: Tells this evaluation's folder from others.
        hooks: `SessionRunHook`s to run during each evaluation.
        exporters: One `Exporter` or several, called after each evaluation.
        start_delay_secs: How long a cluster's evaluator waits at first. A lone process does not.
        throttle_secs: The least time from the start of one evaluation to the start of the next. The
            last evaluation does not wait for it.
    """

    __slots__ = ()

    def __new__(
        cls,
        input_fn: Callable[..., object],
        steps: int | None = _STEPS,
        name: str | None = None,
        hooks: Hooks = None,
        exporters: Exporter | Iterable[Exporter] | None = None,
        start_delay_secs: float = _START_DELAY_SECS,
        throttle_secs: float = 600,
    ) -> EvalSpec:
        named_arguments(input_fn, "input_fn", INPUT_FN_ARGUMENTS)
        if not isinstance(name, str | None):
            raise ArgumentTypeError(f"name must be a str or None, not {name!r}.")
        return super().__new__(
            cls,
            input_fn,
            steps if steps is _STEPS else step_count("steps", steps),
            name,
            checked_hooks(hooks),
            _checked_exporters(exporters),
            not_negative("start_delay_secs", start_delay_secs),
            not_negative("throttle_secs", throttle_secs),
        )


def train_and_evaluate(
    estimator: ModelFnEstimator, train_spec: TrainSpec, eval_spec: EvalSpec
) -> tuple[EvalResult, list[bytes | None]]:
    """Train, and evaluate and export after checkpoints: as often as allowed, and after the last.

    In a TF_CONFIG cluster each process plays its role, and returns when that is done. A
    `WALSMatrixFactorization` is evaluated once, when it has been trained.

    Args:
        estimator: An `Estimator`, or a `WALSMatrixFactorization`.
        train_spec: The training input, and when to stop.
        eval_spec: The evaluation's input, its pace and its exporters.

    Returns:
        The last evaluation's metrics, and what each exporter returned for it. In a cluster only an
            evaluator or a master evaluates, and the others return `({}, [])`.

    Raises:
        InputError: If the config saves no checkpoints.
    """
    if not isinstance(train_spec, TrainSpec) or not isinstance(eval_spec, EvalSpec):
        raise ArgumentTypeError(
            "train_and_evaluate takes an estimator, a TrainSpec and an EvalSpec, in that order.",
            "Make the two with inputfns.TrainSpec and inputfns.EvalSpec.",
        )
    if is_wals(estimator):
        return _with_wals(estimator, train_spec, eval_spec), []
    config = estimator.config
    if not (config.save_checkpoints_steps or config.save_checkpoints_secs):
        raise InputError(
            "train_and_evaluate evaluates checkpoints, but they are off.",
            "Set save_checkpoints_steps or save_checkpoints_secs in the RunConfig.",
        )
    if not config.in_cluster and eval_spec.start_delay_secs not in (0, _START_DELAY_SECS):
        warn(
            "start_delay_secs has no effect in one process, where the first checkpoint is "
            "evaluated at once. Set the pace with throttle_secs and the RunConfig."
        )
    warn_of_other_folders(train_spec.hooks, estimator.eval_dir(eval_spec.name), eval_spec.name)
    evaluator = _Evaluator(estimator, eval_spec)
    if config.task_type == "evaluator":
        delays = eval_spec.start_delay_secs, eval_spec.throttle_secs
        for checkpoint, is_final in checkpoints_to_evaluate(config, train_spec.max_steps, *delays):
            try:
                results = evaluator.run(checkpoint, is_final)
            except (MissingFileError, tf.errors.NotFoundError, ValueError):
                if is_final or tf.io.gfile.exists(f"{checkpoint}.index"):
                    raise
                warn(
                    f"{checkpoint} was deleted while the evaluator used it. "
                    "Raise keep_checkpoint_max, or save less often."
                )
        return results
    if config.in_cluster and config.task_type != "master":
        estimator.train(**train_spec._asdict())
        return {}, []
    estimator.train(
        train_spec.input_fn,
        hooks=[*train_spec.hooks, evaluator.training],
        max_steps=train_spec.max_steps,
        saving_listeners=[*train_spec.saving_listeners, evaluator],
    )
    return evaluator.run(estimator.latest_checkpoint(), is_final=True)


def is_wals(estimator: object) -> bool:
    return hasattr(estimator, "get_row_factors")


def _with_wals(model: Any, train_spec: TrainSpec, eval_spec: EvalSpec) -> EvalResult:
    """Fit a WALS model, evaluate it once, and return its metrics."""
    if train_spec.hooks or train_spec.saving_listeners or eval_spec.hooks or eval_spec.exporters:
        raise InputError(
            "WALS runs in no session, so it takes no hooks, listeners or exporters.",
            "Leave them out. Afterwards, read the model's history and call its export_saved_model.",
        )
    model.fit(train_spec.input_fn, max_steps=train_spec.max_steps)
    steps = None if eval_spec.steps is _STEPS else eval_spec.steps
    return dict(model.evaluate(eval_spec.input_fn, steps, eval_spec.name))


class _Evaluator(CheckpointSaverListener):
    """Evaluates checkpoints and hands them to the exporters, when called or after a save."""

    def __init__(self, estimator: ModelFnEstimator, spec: EvalSpec) -> None:
        self._estimator = estimator
        self._spec = spec
        # The checkpoint that was evaluated last, its metrics, and each exporter's result by name.
        self._checkpoint: str | None = None
        self._metrics: EvalResult = {}
        self._exports: dict[str, bytes | None] = {}
        self._due = -math.inf  # The time from which a save is next evaluated.
        self.training = _MidTrainingHook()  # Training must run this hook, for `after_save`.

    def after_save(self, session: tf.compat.v1.Session, global_step_value: int) -> None:
        if self.training.is_under_way and time.monotonic() >= self._due:
            self._due = time.monotonic() + self._spec.throttle_secs
            self.run(self._estimator.latest_checkpoint(), is_final=False)

    def run(self, checkpoint: str | None, is_final: bool) -> tuple[EvalResult, list[bytes | None]]:
        """Evaluate and export the checkpoint, and return the metrics and each exporter's result.

        A checkpoint may turn out to be the last only after its evaluation. Given again, it is
        not evaluated twice, and goes only to the exporters that may care that it is final. Those
        are all but `LatestExporter` and `BestExporter`.
        """
        spec, is_new = self._spec, checkpoint != self._checkpoint
        if is_new:
            self._metrics = self._estimator.evaluate(
                input_fn=spec.input_fn,
                steps=spec.steps,
                hooks=spec.hooks,
                checkpoint_path=checkpoint,
                name=spec.name,
            )
            self._checkpoint = checkpoint
        for exporter in spec.exporters:
            if is_new or (is_final and not isinstance(exporter, LatestExporter | BestExporter)):
                self._exports[exporter.name] = exporter.export(
                    estimator=self._estimator,
                    export_path=os.path.join(self._estimator.model_dir, "export", exporter.name),
                    checkpoint_path=checkpoint,
                    eval_result=self._metrics,
                    is_the_final_export=is_final,
                )
        return self._metrics, list(self._exports.values())


class _MidTrainingHook(SessionRunHook):
    """Tells the saves during training from those at its start and its end.

    `_Evaluator.after_save` skips those two. The first has no new step in it, and
    `train_and_evaluate` evaluates the last itself, as the final one.
    """

    is_under_way = False

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        self.is_under_way = not run_context.stop_requested

    def end(self, session: tf.compat.v1.Session) -> None:
        self.is_under_way = False


def _checked_exporters(exporters: object) -> tuple[Exporter, ...]:
    """Return None, one exporter or several as a tuple, and check that their names differ."""
    if exporters is None:
        return ()
    checked = tuple(exporters) if isinstance(exporters, Iterable) else (exporters,)
    names = set()
    for exporter in checked:
        if not isinstance(exporter, Exporter):
            raise ArgumentTypeError(f"exporters must each be an Exporter, not {exporter!r}.")
        if not isinstance(exporter.name, str) or not exporter.name:
            raise InputError(f"An exporter's name must be a folder name, not {exporter.name!r}.")
        if exporter.name in names:
            raise InputError(f"Two exporters are named {exporter.name!r}.", "Rename one.")
        names.add(exporter.name)
    return checked
