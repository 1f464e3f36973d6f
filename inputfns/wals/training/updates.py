"""Rows that were solved outside training, and wait to be merged into the model.

A model's ids are sorted and its factors are one array, so taking in a new id costs time in
proportion to the model. Updates therefore gather here, and are merged when the whole side is next
needed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from inputfns.wals.matrices.ids import COLS, ROWS, IdTable, encode
from inputfns.wals.solving.objective import Objective
from inputfns.wals.training.factors import in_memory
from inputfns.wals.training.state import ModelState


class UpdatedRows(NamedTuple):
    """The result of one call of `update_rows` or `update_cols`. Each array is by `ids`."""

    ids: IdTable
    factors: np.ndarray
    biases: np.ndarray
    weights: np.ndarray  # The row weight that each was solved with.
    counts: np.ndarray  # The entries that each was solved from.


class Updates:
    """The waiting updates of one side. A later update of an id replaces an earlier one."""

    def __init__(self) -> None:
        self.parts: list[UpdatedRows] = []
        # Each id's latest update, and its row there.
        self._places: dict[Hashable, tuple[UpdatedRows, int]] = {}

    def add(self, part: UpdatedRows) -> None:
        self.parts.append(part)
        self._places.update((each, (part, row)) for row, each in enumerate(part.ids.index))

    def find(self, ids: pd.Index) -> list[tuple[int, UpdatedRows, int]]:
        """Return `(i, update, row)` for each `ids[i]` that has an update, at that row of it."""
        places = self._places
        return (
            [(i, *places[each]) for i, each in enumerate(ids) if each in places] if places else []
        )

    def merged(
        self, side: int, state: ModelState, objective: Objective
    ) -> tuple[ModelState, Objective]:
        """Return the state and the objective with these updates in them, as new objects.

        The ids are sorted anew, so every array of this side moves. If the model has the ids a and
        c, an update of b and c gives a, b and c: a keeps its factors, and the other two take the
        update's. The objective changes only if it has a weight for each row of this side.
        """
        known = state.ids[side]
        arrays = [known.array, *(part.ids.array.cast(known.array.type) for part in self.parts)]
        ids, positions = encode(pa.chunked_array(arrays), "the ids")
        old, new = positions[: len(known)], positions[len(known) :]
        # For each updated id, its last occurrence among the rows of all the updates.
        latest = len(new) - 1 - np.unique(new[::-1], return_index=True)[1]

        def placed(before: np.ndarray, field: str | None) -> np.ndarray:
            """Return an array at the new positions, overwritten with this field of the updates."""
            after = np.zeros((len(ids), *before.shape[1:]), before.dtype)
            after[old] = before
            if field is not None:
                after[new[latest]] = np.concatenate([getattr(p, field) for p in self.parts])[latest]
            return after

        def with_side(pair: tuple, own: object) -> tuple:
            return (own, pair[COLS]) if side == ROWS else (pair[ROWS], own)

        progress, biases, counts = state.progress.copy(), state.biases, state.col_counts
        progress.best_sweep = 0  # The factors that validated best are these no longer.
        if progress.done is not None and progress.side == side:
            progress.done = placed(progress.done, None)
        if isinstance(weights := objective.weights[side], np.ndarray):
            both = with_side(objective.weights, placed(weights, "weights"))
            objective = dataclasses.replace(objective, weights=both)
        return dataclasses.replace(
            state,
            ids=with_side(state.ids, known if len(ids) == len(known) else ids),
            factors=with_side(state.factors, placed(in_memory(state.factors[side]), "factors")),
            progress=progress,
            col_counts=placed(counts, "counts") if side == COLS and counts is not None else counts,
            best=None,
            biases=biases and biases.with_side(side, placed(biases.sides[side], "biases")),
        ), objective
