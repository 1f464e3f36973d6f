"""Evaluation during training, on the weights in memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from inputfns.errors import InputError, listed
from inputfns.estimator.estimator import ModelFnEstimator, model_builder_of
from inputfns.estimator.hooks.standard import SessionRunContext, SessionRunHook, SessionRunValues
from inputfns.estimator.loops import modes
from inputfns.estimator.spec import Hooks, ModeKeys, checked_hooks
from inputfns.support.arguments import whole_number


class InMemoryEvaluatorHook(SessionRunHook):
    """A training hook that evaluates at the start, every `every_n_iter` steps and at the end.

    It needs no checkpoint. The other arguments are those of `Estimator.evaluate`, and the metrics
    go to `estimator.eval_dir(name)`.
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
        self._evaluate(session)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        self._runs_since_eval += 1
        if self._runs_since_eval == self._period:
            self._evaluate(run_context.session)

    def end(self, session: tf.compat.v1.Session) -> None:
        if self._runs_since_eval:
            self._evaluate(session)

    def _evaluate(self, session: tf.compat.v1.Session) -> None:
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
    """Runs variables' initializers again, fed with other values."""

    def __init__(self, values: dict[tf.Operation, np.ndarray]) -> None:
        self._values = values

    def after_create_session(self, session: tf.compat.v1.Session, coord: object) -> None:
        for initializer, value in self._values.items():  # Two may share one initial tensor.
            session.run(initializer, {initializer.inputs[1]: value})


def _variables(graph: tf.Graph) -> dict[str, tf.Variable]:
    variables = graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
    return {variable.op.name: variable for variable in variables}
