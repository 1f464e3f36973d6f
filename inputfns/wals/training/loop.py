"""The training loop: sweeps, each of which solves one side against the other, and when to stop.

`train` owns the counters, and a `Sweeper` owns the factors and does the solving, in this process or
on a cluster. A sweep is a generator that yields after each batch of rows. The loop marks those in
`progress.done`, so it can stop or save in the middle of a sweep, and go on later with the other
rows. It closes the generator before it saves, since the fixed factors may be turned into another
basis while that is open.

Between batches it saves a checkpoint if one is due, and after each sweep it writes TensorBoard's
summaries.
"""

from __future__ import annotations

import abc
import contextlib
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from inputfns.errors import InputError
from inputfns.estimator.run_config import RunConfig
from inputfns.support.arguments import whole_number
from inputfns.support.progress import progress_bar
from inputfns.support.user_warnings import warn
from inputfns.wals.inputs.adapter import EndOfInput, Positions, SweepReader
from inputfns.wals.kernels.dense import storage_of
from inputfns.wals.matrices.ids import COLS, ROWS, SIDES
from inputfns.wals.solving.biases import Biases, bias_sums, residuals
from inputfns.wals.solving.objective import Objective, Rest, gramian, penalty, take_weights
from inputfns.wals.solving.solver import Solver, SolveTotals, basis_for
from inputfns.wals.training.factors import BothFactors, read, with_biases
from inputfns.wals.training.state import COMPLETED_SWEEPS, TrainingProgress

_MAX_COPIED_BYTES = 32 << 20  # Larger fixed factors are lent to the solver, and not copied.
_DEFAULT_SWEEPS, _DEFAULT_TOLERANCE = 40, 1e-3

Write = Callable[[Mapping[str, float], int], None]


class SolvedRows(NamedTuple):
    """The rows that a sweep has just solved, and whether they complete a training step."""

    rows: Positions
    totals: SolveTotals
    ends_step: bool


Sweep: TypeAlias = Generator[SolvedRows, None, None]


class Sweeper(abc.ABC):
    """Solves the sides of one matrix, here or on a cluster."""

    objective: Objective
    rest: tuple[Rest, Rest]  # For each side, the model's rows that the input lacks.
    biases: Biases | None = None
    """If they are set, the factors are solved for what these leave of each value."""

    @abc.abstractmethod
    def bias_sums(self, side: int, expected: np.ndarray) -> np.ndarray:
        """Return `bias_sums` of all the rows of a side."""

    def with_biases(self, factors: BothFactors) -> BothFactors:
        rows, cols = (with_biases(factors[side], self.biases, side) for side in (ROWS, COLS))
        return rows, cols

    def size_of(self, side: int) -> int:
        """Return the number of a side's rows in the whole model."""
        return len(self.factors[side]) + self.rest[side].rows

    @property
    @abc.abstractmethod
    def factors(self) -> BothFactors:
        """The factors as they now are."""

    @abc.abstractmethod
    def sweep(self, side: int, done: np.ndarray, from_zero: bool) -> Sweep:
        """Update the rows that `done` does not mark. The caller marks them as they come.

        `from_zero` starts conjugate gradient at zero. The other side's factors may be unusable
        until the generator ends or is closed.
        """

    @abc.abstractmethod
    def counts(self, side: int) -> np.ndarray:
        """Return the number of entries in each row of a side."""

    @abc.abstractmethod
    def fixed_penalty(self, side: int) -> float:
        """Return the regularization of `side`, which must be the one the last sweep held fixed."""

    @abc.abstractmethod
    def snapshot(self, factors: BothFactors | None = None) -> BothFactors:
        """Return these factors, or else the current ones, in a form that sweeps leave alone."""

    def go_on_from(self, saved: BothFactors) -> bool:
        """Offer the sweeper a saved copy of its factors. Return whether it now draws on that."""
        return False


class LocalSweeper(Sweeper):
    """Sweeps in this process, on its own copy of the factors, which it changes in place."""

    def __init__(
        self,
        factors: BothFactors,
        objective: Objective,
        method: str,
        reader: SweepReader,
        rest: tuple[Rest, Rest],
    ) -> None:
        self.rest = rest
        self.objective, self._method, self._reader = objective, method, reader
        self._factors = self.snapshot(factors)

    @property
    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        return self._factors

    def snapshot(self, factors: BothFactors | None = None) -> tuple[np.ndarray, np.ndarray]:
        rows, cols = map(read, factors or self._factors)
        return rows, cols

    def counts(self, side: int) -> np.ndarray:
        return self._reader.counts(side)

    def bias_sums(self, side: int, expected: np.ndarray) -> np.ndarray:
        batches = self._reader.sweep(side, np.zeros(len(self.factors[side]), bool))
        return np.hstack([bias_sums(batch.block, expected) for batch in batches])

    def sweep(self, side: int, done: np.ndarray, from_zero: bool) -> Sweep:
        factors, fixed, objective = self.factors[side], self.factors[1 - side], self.objective
        require_finite(products := gramian(fixed) + self.rest[1 - side].gramian, 1 - side)
        self._fixed_squares = float(np.trace(products))
        storage = storage_of(fixed) if is_lent(fixed.shape) else None
        weights = objective.unobserved_weight, objective.weights[1 - side]
        basis, num_cols = basis_for(products, objective, self._method), self.size_of(1 - side)
        solver = Solver(
            fixed,
            products,
            *weights,
            self._method,
            storage=storage,
            basis=basis,
            whole_side=num_cols,
        )
        with contextlib.closing(solver):
            for _, rows, block, ends_step, _ in self._reader.sweep(side, done):
                part = factors[rows]
                if from_zero:
                    part[:] = 0
                if (biases := self.biases) is not None:
                    block = residuals(
                        block, biases.mean + biases.sides[side][rows], biases.sides[1 - side]
                    )
                regularization = objective.row_regularization(block.counts(), num_cols)
                totals = solver.solve(
                    block, part, take_weights(objective.weights[side], rows), regularization
                )
                require_finite(totals, side)
                # Indexing by an array made a copy, where a slice gives a view.
                if not isinstance(rows, slice):
                    factors[rows] = part
                yield SolvedRows(rows, totals, ends_step)

    def fixed_penalty(self, side: int) -> float:
        if not self.objective.regularization_exponent:
            # `sweep` kept the trace of the Gramian, which is the sum of the factors' squares.
            return self.objective.regularization * self._fixed_squares
        coefficients = self.objective.row_regularization(self.counts(side), self.size_of(1 - side))
        return penalty(self.factors[side], coefficients)


def is_lent(shape: tuple[int, ...]) -> bool:
    """Return whether fixed factors are turned into their `Basis` in place, which saves a copy."""
    return 4 * math.prod(shape) > _MAX_COPIED_BYTES


class IterationWatcher(Protocol):
    """What the loop calls after each sweep of the columns. `validation.Watcher` is one."""

    @property
    def should_stop(self) -> bool: ...

    def after_iteration(self) -> Mapping[str, float]:
        """Return more values for the summaries."""


def solve_some(sweeper: Sweeper, side: int, is_wanted: np.ndarray) -> None:
    """Solve these rows of a side, outside any sweep."""
    if not (done := ~is_wanted).all():
        for solved in sweeper.sweep(side, done, from_zero=True):
            done[solved.rows] = True


def require_finite(sums: np.ndarray | SolveTotals, side: int) -> None:
    """Raise unless these sums over a side's factors are finite."""
    if not np.isfinite(sums).all():
        raise InputError(
            f"the {SIDES[side]} factors overflowed float32.",
            "Scale down the values and weights.",
        )


@dataclass(frozen=True)
class StopCriteria:
    """Training ends at the first of these. `sweeps` and `steps` count earlier fits too."""

    sweeps: int | None
    steps: int | None
    tolerance: float | None
    is_watched: bool = False  # Whether `patience` or a callback may end it.

    def with_an_end(self, progress: TrainingProgress) -> StopCriteria:
        """Return these criteria or, if nothing would end training, the default ones.

        By default, training ends once it has converged, or after 40 more sweeps.
        """
        if self != StopCriteria(None, None, None):
            return self
        return StopCriteria(progress.completed_sweeps + _DEFAULT_SWEEPS, None, _DEFAULT_TOLERANCE)

    def reached(self, progress: TrainingProgress) -> bool:
        """Return whether the limit of sweeps or of steps is reached. `converged` is apart."""
        return (self.sweeps is not None and progress.completed_sweeps >= self.sweeps) or (
            self.steps is not None and progress.global_step >= self.steps
        )

    def converged(self, progress: TrainingProgress) -> bool:
        """Return whether the last two sweeps together changed the loss by at most `tolerance`.

        The tolerance is a share of the loss before them. In mid-sweep the answer is False.
        """
        if self.tolerance is None or progress.done is not None or len(progress.history) < 3:
            return False
        before, now = progress.history[-3][0], progress.history[-1][0]
        return abs(before - now) <= self.tolerance * before


def last_step(global_step: int, steps: int | None, max_steps: int | None) -> int | None:
    """Return the global step at which a fit with these arguments ends."""
    if steps is None:
        return None if max_steps is None else whole_number("max_steps", max_steps)
    if max_steps is not None:
        raise InputError("Give steps (so many more) or max_steps (so many in all), not both.")
    return global_step + whole_number("steps", steps)


def train(
    sweeper: Sweeper,
    progress: TrainingProgress,
    stop: StopCriteria,
    watcher: IterationWatcher,
    config: RunConfig,
    save: Callable[[], None],
    held_cols: np.ndarray | None = None,
) -> None:
    """Sweep until `stop` or the watcher says so, or the input runs out.

    `progress` is updated in place. `save` is called whenever the config asks for a checkpoint, but
    not at the end. The columns that `held_cols` marks keep their factors.
    """
    saved_time, saved_step = time.monotonic(), progress.global_step

    def save_is_due() -> bool:
        steps, seconds = config.save_checkpoints_steps, config.save_checkpoints_secs
        return config.model_dir is not None and bool(
            (steps and progress.global_step - saved_step >= steps)
            or (seconds and time.monotonic() - saved_time >= seconds)
        )

    def must_pause() -> bool:
        return stop.reached(progress) or save_is_due()

    total = None if stop.sweeps is None else stop.sweeps - progress.completed_sweeps
    with (
        summary_writer(config) as write,
        progress_bar(total, "sweep", "WALS") as bar,
        contextlib.suppress(EndOfInput),
    ):
        while True:
            is_skipped = progress.side == COLS and _hold(progress, held_cols)
            if is_skipped or _advance(sweeper, progress, must_pause):
                if is_skipped:  # Nothing is solved, so the loss stays.
                    progress.history += progress.history[-1:]
                    progress.completed_sweeps += 1
                    progress.begin_sweep()
                else:
                    _record_sweep(sweeper, progress)
                loss, rwse = progress.history[-1]
                values = {"loss": loss, "root_weighted_squared_error": rwse}
                # The rows are next, so an iteration has just ended.
                if progress.side == ROWS:
                    values |= watcher.after_iteration()
                write(values | {COMPLETED_SWEEPS: progress.completed_sweeps}, progress.global_step)
                bar.set_postfix(loss=f"{loss:.6g}", refresh=False)
                bar.update()
            if stop.reached(progress) or stop.converged(progress) or watcher.should_stop:
                break
            if save_is_due():
                save()
                saved_time, saved_step = time.monotonic(), progress.global_step


def _hold(progress: TrainingProgress, held_cols: np.ndarray | None) -> bool:
    """Mark the held columns as done in this sweep, and return whether that leaves none to solve."""
    if held_cols is None:
        return False
    progress.done = held_cols.copy() if progress.done is None else progress.done | held_cols
    return bool(progress.done.all())


def _advance(sweeper: Sweeper, progress: TrainingProgress, pause: Callable[[], bool]) -> bool:
    """Go on with the current sweep until `pause()`, and return whether it is complete."""
    side = progress.side
    # In the first sweep of the columns, zero is a nearer start for conjugate gradient than their
    # random factors.
    from_zero = progress.random_cols and progress.completed_sweeps == 1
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


def _record_sweep(sweeper: Sweeper, progress: TrainingProgress) -> None:
    """Add the loss and the RWSE of the sweep that has just ended to `history`, and count it.

    The solver's totals cover every cell of the solved rows and their own regularization. So the
    loss needs only the fixed side's regularization on top, and the entries are not read again.
    """
    side = progress.side
    objective, totals = sweeper.objective, SolveTotals(*progress.sums)
    solved = sweeper.factors[side]
    error = max(totals.loss - totals.penalty, 0.0)
    weights = (
        objective.unobserved_weight * len(solved) * sweeper.size_of(1 - side) + totals.extra_weight
    )
    progress.penalties[[side, 1 - side]] = totals.penalty, sweeper.fixed_penalty(1 - side)
    loss = error + progress.penalties.sum()
    progress.history.append((float(loss), math.sqrt(error / weights) if weights else 0.0))
    progress.completed_sweeps += 1
    progress.begin_sweep()


@contextlib.contextmanager
def summary_writer(config: RunConfig, folder: str = "") -> Iterator[Write]:
    """Yield a function that writes numbers at a global step to a folder of model_dir.

    It does nothing if there is no model_dir, or the config turns summaries off.
    """
    if config.model_dir is None or not config.save_summary_steps:
        yield lambda values, step: None
        return

    import tensorflow as tf  # It is loaded only if there is something to write.

    from inputfns.estimator.event_files import event_writer, write_values

    def attempt(work: Callable[[], object]) -> None:
        """Do the work, and on an error such as a full disk end the summaries but not training."""
        try:
            work()
        except tf.errors.OpError as error:
            message = f"cannot write summaries in {config.model_dir}: {error.message}"
            warn(message)
            writers.clear()

    def start() -> None:
        with tf.Graph().as_default():
            path = tf.io.gfile.join(config.model_dir, folder)
            writers.append(stack.enter_context(event_writer(path)))

    def write(values: Mapping[str, float], step: int) -> None:
        for writer in writers:
            write_values(writer, values, step)
            attempt(writer.flush)

    stack = contextlib.ExitStack()
    writers: list[tf.compat.v1.summary.FileWriter] = []  # One writer, or none after an error.
    attempt(start)
    try:
        yield write
    finally:
        attempt(stack.close)
