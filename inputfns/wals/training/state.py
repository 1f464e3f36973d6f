"""What a model has learnt, and how far its training has come.

`ModelState` is frozen: a fit or an update makes a new one. Its `TrainingProgress` is changed in
place by the training loop, so a fit works on a copy. Together they hold all that is needed to
resume, even in the middle of a sweep.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from inputfns.wals.matrices.ids import COLS, ROWS, SIDES, Ids
from inputfns.wals.solving.biases import Biases
from inputfns.wals.training.factors import BothFactors, Factors, in_memory, with_biases

COMPLETED_SWEEPS = "completed_sweeps"
LOSS = "WALS_loss"
RWSE = "WALS_RWSE"
METRICS = ("recall", "precision", "ndcg", "map", "hit_rate")


@dataclass(eq=False)
class TrainingProgress:
    """The counters of training.

    `history` has the loss and the root weighted squared error after each sweep. While a sweep is
    under way, `done` marks the rows that it has solved and `sums` adds up their `SolveTotals`.
    `penalties` has the regularization of each side's factors, as of the last whole sweep.
    `random_cols` says whether the columns began at random. `metrics` has the validation's METRICS
    by sweep, and under `patience`, `best_sweep` is the one that had the best. It is 0 otherwise.
    """

    completed_sweeps: int = 0
    global_step: int = 0
    history: list[tuple[float, float]] = field(default_factory=list)
    done: np.ndarray | None = None
    sums: np.ndarray = field(default_factory=lambda: np.zeros(3))
    penalties: np.ndarray = field(default_factory=lambda: np.full(2, np.nan))
    random_cols: bool = True
    metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    best_sweep: int = 0

    @property
    def side(self) -> int:
        """The side that the current sweep solves."""
        return self.completed_sweeps % 2

    @property
    def is_at_best(self) -> bool:
        """Whether the current factors are those that validated best: no row was solved since."""
        return self.best_sweep == self.completed_sweeps and self.done is None

    def begin_sweep(self) -> None:
        """Forget which rows of the current sweep are solved, and their sums."""
        self.done, self.sums = None, np.zeros(3)

    def copy(self) -> TrainingProgress:
        return copy.deepcopy(self)


@dataclass(frozen=True, eq=False)
class ModelState:
    """A model's ids, factors and progress. Each pair holds the rows' part, then the columns'."""

    ids: Ids
    factors: BothFactors
    progress: TrainingProgress
    col_counts: np.ndarray | None = None  # Each column's entries in training.
    id_names: tuple[str, str] | None = None  # The training table's columns of row and col ids.
    best: BothFactors | None = None  # The factors of `progress.best_sweep`, if not `factors`.
    biases: Biases | None = None
    damping: str | None = None  # The argument `damping` of the training input.

    def vectors(self, side: int) -> Factors:
        """Return the factors, joined with any biases, so that a product of two is a score."""
        return with_biases(self.factors[side], self.biases, side)

    def loaded(self) -> ModelState:
        """Return this state with all its factors in memory."""
        rows, cols = map(in_memory, self.factors)
        best = self.best and (in_memory(self.best[ROWS]), in_memory(self.best[COLS]))
        return replace(self, factors=(rows, cols), best=best)

    def variables(self, shards: tuple[int, int]) -> dict[str, Factors]:
        """Return views of the variables, under contrib's names."""
        variables = {
            shard_name(side, number): self.factors[side][span]
            for side in (ROWS, COLS)
            for number, span in enumerate(shard_spans(len(self.ids[side]), shards[side]))
        }
        if self.biases is not None:
            variables |= {f"{SIDES[side]}_biases": self.biases.sides[side] for side in (ROWS, COLS)}
            variables["mean"] = np.array(self.biases.mean)
        progress = self.progress
        # If the factors are those of the best sweep, the loss is that sweep's and not the last's.
        is_kept = progress.best_sweep and self.best is None
        since = progress.completed_sweeps - progress.best_sweep if is_kept else 0
        loss, rwse = progress.history[-1 - since] if progress.history else (np.nan, np.nan)
        return variables | {
            COMPLETED_SWEEPS: np.array(progress.completed_sweeps, np.int64),
            "global_step": np.array(progress.global_step, np.int64),
            "is_row_sweep": np.array(progress.side == ROWS),
            LOSS: np.array(loss),
            RWSE: np.array(rwse),
        }


def shard_name(side: int, number: int) -> str:
    return f"{SIDES[side]}_factors_shard_{number}"


def shard_spans(count: int, shards: int) -> list[slice]:
    """Return each shard's rows. The first shards get the spare ones: 10 in 3 are 4, 3 and 3."""
    size, longer = divmod(count, shards)
    edges = [number * size + min(number, longer) for number in range(shards + 1)]
    return [slice(*pair) for pair in pairwise(edges)]
