"""The training loop: sweeps, steps, checkpoints and when to stop."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from inputfns.errors import InputError
from inputfns.estimator.run_config import RunConfig
from inputfns.support.arguments import whole_number
from inputfns.support.progress import progress_bar
from inputfns.wals.inputs.batches import EndOfInput
from inputfns.wals.solving.objective import Objective
from inputfns.wals.solving.solver import SolveTotals, Weights, penalty
from inputfns.wals.training.state import COMPLETED_SWEEPS, TrainingProgress
from inputfns.wals.training.summaries import summary_writer


class SolvedRows(NamedTuple):
    """Some rows of a side have new factors."""

    rows: np.ndarray | slice
    totals: SolveTotals
    ends_step: bool


class Sweeper(Protocol):
    """Solves the sides of one matrix, here or on a cluster."""

    objective: Objective
    factors: tuple[np.ndarray, np.ndarray]

    def sweep(
        self, side: int, done: np.ndarray, from_zero: bool
    ) -> Generator[SolvedRows, None, None]:
        """Update in place the rows that `done` does not mark. The caller marks them as they come.

        `from_zero` starts conjugate gradient at zero. The other side's factors may be unusable
        until the generator ends or is closed.
        """

    def counts(self, side: int) -> np.ndarray:
        """Return the number of entries in each row of a side."""


@dataclass(frozen=True)
class StopCriteria:
    """Training ends at the first of these. `steps` is a global step."""

    sweeps: int | None
    steps: int | None
    tolerance: float | None

    def reached(self, progress: TrainingProgress) -> bool:
        return (self.sweeps is not None and progress.completed_sweeps >= self.sweeps) or (
            self.steps is not None and progress.global_step >= self.steps
        )

    def settled(self, progress: TrainingProgress) -> bool:
        """Return whether a sweep of each side has just changed the loss by too little."""
        if self.tolerance is None or progress.done is not None or len(progress.history) < 3:
            return False
        before, now = progress.history[-3][0], progress.history[-1][0]
        return abs(before - now) <= self.tolerance * before


def limits(
    progress: TrainingProgress,
    sweeps: int | None,
    steps: Any,
    max_steps: Any,
    tolerance: float | None,
) -> StopCriteria:
    """Return the limits of a fit that starts from `progress`."""
    if steps is not None and max_steps is not None:
        raise InputError("Give steps (so many more) or max_steps (so many in all), not both.")
    if steps is not None:
        max_steps = progress.global_step + whole_number("steps", steps)
    return StopCriteria(
        sweeps, None if max_steps is None else whole_number("max_steps", max_steps), tolerance
    )


class _CheckpointTimer:
    """Says when a checkpoint is due."""

    def __init__(self, config: RunConfig, progress: TrainingProgress) -> None:
        self._config, self._progress = config, progress
        self.restart()

    def restart(self) -> None:
        self._time, self._step = time.monotonic(), self._progress.global_step

    def due(self) -> bool:
        steps, seconds = self._config.save_checkpoints_steps, self._config.save_checkpoints_secs
        return self._config.model_dir is not None and bool(
            (steps and self._progress.global_step - self._step >= steps)
            or (seconds and time.monotonic() - self._time >= seconds)
        )


def train(
    sweeper: Sweeper,
    progress: TrainingProgress,
    limits: StopCriteria,
    config: RunConfig,
    save: Callable[[], None],
) -> None:
    """Sweep until a limit. `save` is called when the config says, and at the end."""
    clock = _CheckpointTimer(config, progress)
    total = None if limits.sweeps is None else limits.sweeps - progress.completed_sweeps
    with (
        summary_writer(config) as write,
        progress_bar(total, "sweep", "WALS") as bar,
        contextlib.suppress(EndOfInput),
    ):
        while True:
            # Zero is a nearer start for conjugate gradient than noise.
            from_zero = progress.random_cols and progress.completed_sweeps == 1
            if _advance(
                sweeper, progress, from_zero, lambda: limits.reached(progress) or clock.due()
            ):
                _close_sweep(sweeper, progress)
                loss, rwse = progress.history[-1]
                values = {"loss": loss, "root_weighted_squared_error": rwse}
                write(values | {COMPLETED_SWEEPS: progress.completed_sweeps}, progress.global_step)
                bar.set_postfix(loss=f"{loss:.6g}", refresh=False)
                bar.update()
            if limits.reached(progress) or limits.settled(progress):
                break
            if clock.due():
                save()
                clock.restart()
    save()


def _advance(
    sweeper: Sweeper, progress: TrainingProgress, from_zero: bool, pause: Callable[[], bool]
) -> bool:
    """Go on with the current sweep until `pause()`, and return whether it is complete."""
    side = progress.completed_sweeps % 2
    if progress.done is None:
        progress.done = np.zeros(len(sweeper.factors[side]), bool)
    with contextlib.closing(sweeper.sweep(side, progress.done, from_zero)) as solving:
        for rows, totals, ends_step in solving:
            progress.done[rows] = True
            progress.sums += totals
            progress.global_step += ends_step
            if pause() and not progress.done.all():
                return False
    return True


def _close_sweep(sweeper: Sweeper, progress: TrainingProgress) -> None:
    side = progress.completed_sweeps % 2
    objective, totals = sweeper.objective, SolveTotals(*progress.sums)
    solved, fixed = sweeper.factors[side], sweeper.factors[1 - side]
    penalties: Weights = objective.regularization
    if objective.regularization_exponent:
        penalties = objective.penalties(sweeper.counts(1 - side), len(solved))
    error = max(totals.loss - totals.penalty, 0.0)
    weights = objective.unobserved_weight * len(solved) * len(fixed) + totals.extra_weight
    progress.penalties[[side, 1 - side]] = totals.penalty, penalty(fixed, penalties)
    loss = error + progress.penalties.sum()
    progress.history.append((float(loss), math.sqrt(error / weights) if weights else 0.0))
    progress.completed_sweeps += 1
    progress.begin_sweep()
