"""What a model has learnt, and how far its training has come."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field

import numpy as np

from inputfns.wals.kernels.dense import aligned_copy
from inputfns.wals.matrices.ids import COLS, ROWS, SIDES, Ids

COMPLETED_SWEEPS = "completed_sweeps"
LOSS = "WALS_loss"
RWSE = "WALS_RWSE"


@dataclass(eq=False)
class TrainingProgress:
    """The counters of training.

    `history` has the loss and the root weighted squared error after each sweep. While a sweep is
    under way, `done` marks the rows that it has solved and `sums` adds up their `SolveTotals`.
    `penalties` has the regularization of each side's factors, as of the last whole sweep.
    `random_cols` says whether the columns began at random.
    """

    completed_sweeps: int = 0
    global_step: int = 0
    history: list[tuple[float, float]] = field(default_factory=list)
    done: np.ndarray | None = None
    sums: np.ndarray = field(default_factory=lambda: np.zeros(3))
    penalties: np.ndarray = field(default_factory=lambda: np.full(2, np.nan))
    random_cols: bool = True

    @property
    def side(self) -> int:
        """The side that the current sweep solves."""
        return self.completed_sweeps % 2

    def begin_sweep(self) -> None:
        """Forget the rows solved so far."""
        self.done, self.sums = None, np.zeros(3)

    def copy(self) -> TrainingProgress:
        return copy.deepcopy(self)


@dataclass(frozen=True, eq=False)
class ModelState:
    """Each pair holds the rows' part and the columns'."""

    ids: Ids
    factors: tuple[np.ndarray, np.ndarray]
    progress: TrainingProgress

    def copy(self) -> ModelState:
        """Return a state that training may change."""
        rows, cols = map(aligned_copy, self.factors)
        return ModelState(self.ids, (rows, cols), self.progress.copy())

    def variables(self, shards: tuple[int, int]) -> dict[str, np.ndarray]:
        """Return views of the variables, under contrib's names."""
        variables = {
            shard_name(side, number): shard
            for side in (ROWS, COLS)
            for number, shard in enumerate(np.array_split(self.factors[side], shards[side]))
        }
        progress = self.progress
        loss, rwse = progress.history[-1] if progress.history else (np.nan, np.nan)
        return variables | {
            COMPLETED_SWEEPS: np.array(progress.completed_sweeps, np.int64),
            "global_step": np.array(progress.global_step, np.int64),
            "is_row_sweep": np.array(progress.side == ROWS),
            LOSS: np.array(loss),
            RWSE: np.array(rwse),
        }


def shard_name(side: int, number: int) -> str:
    return f"{SIDES[side]}_factors_shard_{number}"
