"""Where a fit starts: from nothing, from the model's own state, or from another model's.

`fresh`, `resumed` and `refreshed` give those three. None of them draws or copies a whole side: they
describe the factors lazily, so that a cluster's driver never has to hold them.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from inputfns.errors import InputError, listed
from inputfns.support.user_warnings import warn
from inputfns.wals.matrices.ids import COLS, ROWS, SIDES, Ids
from inputfns.wals.training import checkpoint
from inputfns.wals.training.factors import FilledFactors, MatchedFactors, RandomFactors
from inputfns.wals.training.state import ModelState, TrainingProgress
from inputfns.wals.training.store import ModelStore

# New rows start here and not at zero, where those that have only new columns would stay for ever.
_NEW_ROW = 1e-3


class StartingPoint(NamedTuple):
    """A state to train from, and the size of the data that its factors were trained on.

    `fit` warns if its input is much smaller than that.
    """

    state: ModelState
    rows: int = 0  # The rows of that data.
    entries: int | None = 0  # Its entries, or None if the model was saved without counts.
    is_new_col: np.ndarray | None = None  # These are solved before the first sweep.


def fresh(ids: Ids, dimension: int, init: Sequence[np.ndarray | None], seed: int) -> StartingPoint:
    """Return the start of a new model. `init` has each side's factors, or None for random."""
    # Random rows are zeros. The first sweep solves them from the columns, and zero is a nearer
    # start for conjugate gradient than random numbers.
    zeros = FilledFactors((len(ids[ROWS]), dimension))
    random = RandomFactors((len(ids[COLS]), dimension), np.random.default_rng(seed))
    rows, cols = init
    factors = zeros if rows is None else rows, random if cols is None else cols
    return StartingPoint(ModelState(ids, factors, TrainingProgress(random_cols=cols is None)))


def resumed(state: ModelState) -> StartingPoint:
    entries = None if state.col_counts is None else int(state.col_counts.sum())
    return StartingPoint(state, len(state.ids[ROWS]), entries)


def require_apart(source: ModelStore | str, model_dir: str | None) -> None:
    """Raise if the model that a warm start reads lives in the new model's own `model_dir`."""
    folder = source if isinstance(source, str) else source.model_dir
    if folder and model_dir and os.path.realpath(folder) == os.path.realpath(model_dir):
        raise InputError(
            f"{folder} is both warm_start_from and model_dir, so its model would be replaced.",
            "Choose a new model_dir.",
        )


def refreshed(ids: Ids, own: ModelStore, source: ModelStore | str) -> StartingPoint:
    """Return a warm start, in which each id has its factors from another model or its folder.

    `ids` are the input's, so ids that only the other model has are dropped. New rows begin at
    _NEW_ROW. New columns begin at zero, and are marked to be solved before the first sweep. `own`
    is the store of the model that is being trained.
    """
    if isinstance(source, str):
        old, _, objective, _ = checkpoint.require(source, lazily=True)
    else:
        old, objective = source.fitted(), source.objective
    if changed := own.objective.differences(objective, numbers_only=True):
        warn(f"warm_start_from was trained with other {listed(changed)}. This model uses its own.")
    if (old_dimension := old.factors[ROWS].shape[1]) != (dimension := own.shapes[ROWS][1]):
        raise InputError(
            f"warm_start_from has the dimension {old_dimension}, and this model {dimension}.",
            f"Pass embedding_dimension={old_dimension}, or leave out warm_start_from.",
        )
    found = []
    for side, name in enumerate(SIDES):
        old.ids[side].require_same_kind(ids[side], f"the {name} ids of input_fn")
        found.append(old.ids[side].find(ids[side].index))
    if (found[COLS] < 0).all():
        raise InputError(
            "warm_start_from has none of the input's col ids, so there is nothing to start from.",
            "Check row= and col=, or leave out warm_start_from.",
        )
    rows = MatchedFactors(old.factors[ROWS], found[ROWS], _NEW_ROW)
    cols = MatchedFactors(old.factors[COLS], found[COLS])
    state = ModelState(ids, (rows, cols), TrainingProgress(random_cols=False))
    return resumed(old)._replace(state=state, is_new_col=found[COLS] < 0)
