"""Stops a run that turns non-finite, before that reaches a checkpoint.

The training loop always adds `DivergenceHook`, ahead of the hooks that save or report. It also
wraps `save` of the scaffold's saver, of those in the graph's SAVERS collection, and of any that a
user's hook has as an attribute. So the check holds whoever asks those for a checkpoint, and
training can go on from the latest one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from inputfns.errors import listed
from inputfns.estimator.divergence.causes import (
    LossHistory,
    RecentBatches,
    find_cause,
    numeric_inputs,
)
from inputfns.estimator.hooks.checkpoints import training_savers
from inputfns.estimator.hooks.standard import SessionRunContext, SessionRunHook
from inputfns.estimator.hooks.steps import StepTracker
from inputfns.estimator.model import ModelGraph
from inputfns.tensors.graph_utils import ancestors


class DivergenceError(tf.compat.v1.train.NanLossDuringTrainingError):
    """The loss or a variable became NaN or infinite in training.

    Attributes:
        problem: What happened, and its cause.
        remedy: How to go on. It follows the problem in the message.
        step: The global step at which that was found.
        cause: "input" (non-finite, or an outlier), "step" (too large), or "unknown".
        checkpoint: The prefix of the last finite checkpoint, or None if there is none.
    """

    step = 0
    cause = "unknown"
    checkpoint: str | None = None
    is_at_start = False  # Whether the weights were non-finite before the first step.

    def __init__(self, problem: str = "", remedy: str = "") -> None:
        self.problem, self.remedy = problem, remedy
        super().__init__("\n".join(filter(None, [problem, remedy])))

    def __str__(self) -> str:
        return RuntimeError.__str__(self)  # The base class has one fixed message.


def diverged(
    problem: str, step: int, cause: str, checkpoint: str | None, advice: str = ""
) -> DivergenceError:
    """Return the error for a run that turned non-finite. Its remedy names the checkpoint.

    `step`, `cause` and `checkpoint` become the error's attributes, and `advice` ends its remedy.
    """
    kept = f"The last finite checkpoint is kept: {checkpoint}"
    kept = kept if checkpoint else "No checkpoint was saved."
    error = DivergenceError(problem, f"{kept}\n{advice}".strip())
    error.step, error.cause, error.checkpoint = step, cause, checkpoint
    return error


class DivergenceHook(SessionRunHook):
    """Checks the loss after each step, and the variables before each save.

    Both checks are needed. A step's loss comes from the weights before the step, so it may be
    finite while the weights after the step are not.
    """

    def __init__(
        self, model: ModelGraph, steps: StepTracker, user_hooks: Sequence[SessionRunHook]
    ) -> None:
        self._steps = steps
        # By name, a test of whether each floating-point variable is finite. `begin` builds them.
        self._is_finite: dict[str, tf.Tensor] = {}
        # The variables that are not trainable and start non-finite. They may be saved like that.
        self._exempt: set[str] = set()
        self._losses = LossHistory()
        self._checkpoint = model.checkpoint  # The last one that was restored or saved.
        self._non_finite_at_start: set[str] = set()  # Only trainable variables.
        columns = numeric_inputs(model, ancestors([steps.train_op, model.spec.loss.op]))
        self._batches = RecentBatches(columns) if columns else None
        if self._batches is not None:
            steps.also_run(self._batches.keep)
        held = [value for hook in user_hooks for value in vars(hook).values()]
        own_savers = [value for value in held if isinstance(value, tf.compat.v1.train.Saver)]
        for saver in {*training_savers(model), *own_savers}:
            saver.save = self._checked(saver.save)

    def begin(self) -> None:
        self._trainable = {variable.op.name for variable in tf.compat.v1.trainable_variables()}
        with tf.name_scope("check_finite"):
            for variable in tf.compat.v1.global_variables():
                if variable.dtype.base_dtype.is_floating:
                    with tf.device(variable.device):
                        finite = tf.reduce_all(tf.math.is_finite(variable))
                    self._is_finite[variable.op.name] = finite

    def after_create_session(self, session: tf.compat.v1.Session, coord: object) -> None:
        names = self._non_finite(session)
        # State such as a best loss so far may rightly start at infinity.
        self._exempt, self._non_finite_at_start = names - self._trainable, names & self._trainable
        if self._batches is not None:
            session.run(self._batches.clear)

    def after_run(self, run_context: SessionRunContext, run_values: object) -> None:
        loss = self._steps.loss
        if not math.isfinite(loss):
            raise self._error(run_context.session, f"the loss is {loss}")
        self._losses.add(self._steps.step, loss)

    def _checked(self, save: Callable[..., str]) -> Callable[..., str]:
        """Return a saver's `save`, wrapped so that it raises if a variable turned non-finite."""

        def checked_save(sess: tf.compat.v1.Session, *args: object, **kwargs: object) -> str:
            if names := self._non_finite(sess) - self._exempt:
                raise self._error(sess, f"there are non-finite values in {listed(sorted(names))}")
            self._checkpoint = save(sess, *args, **kwargs)
            return self._checkpoint

        return checked_save

    def _non_finite(self, session: tf.compat.v1.Session) -> set[str]:
        """Return the names of the variables that now hold a NaN or an infinity."""
        return {name for name, finite in session.run(self._is_finite).items() if not finite}

    def _error(self, session: tf.compat.v1.Session, finding: str) -> DivergenceError:
        """Return the error for this finding, with its likely cause.

        `finding` is a clause such as "the loss is nan". If trainable variables were non-finite
        before the first step, it blames those instead.
        """
        step = self._steps.step
        if self._non_finite_at_start:
            error = DivergenceError(
                f"Training cannot start at step {step:,}: there are already non-finite values in "
                f"{listed(sorted(self._non_finite_at_start))}, from "
                f"{self._checkpoint or 'the initializers or the warm start'}.",
                "Start from finite weights.",
            )
            error.step, error.is_at_start = step, True
            return error
        batches = self._batches.read(session) if self._batches else [{}, {}]
        cause, explanation = find_cause(self._losses, self._steps.loss, step, batches)
        problem = f"Training diverged at step {step:,}: {finding}.\n{self._losses}\n{explanation}"
        advice = (
            "inputfns.diagnose(estimator, input_fn) finds the op that fails first, and the largest "
            "stable learning rate."
        )
        return diverged(problem, step, cause, self._checkpoint, advice)
