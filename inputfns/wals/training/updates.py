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
    """Rows of either side."""

    ids: IdTable
    factors: np.ndarray
    biases: np.ndarray
    weights: np.ndarray
    counts: np.ndarray


class Updates:
    """Those of one side. A later update of an id replaces an earlier one."""

    def __init__(self) -> None:
        self.parts: list[UpdatedRows] = []
        self._places: dict[Hashable, tuple[UpdatedRows, int]] = {}

    def add(self, part: UpdatedRows) -> None:
        self.parts.append(part)
        self._places.update((each, (part, at)) for at, each in enumerate(part.ids.index))

    def find(self, ids: pd.Index) -> list[tuple[int, UpdatedRows, int]]:
        """Return the number of each id that has an update, with that update and its row there."""
        places = self._places
        return (
            [(at, *places[each]) for at, each in enumerate(ids) if each in places] if places else []
        )

    def merged(
        self, side: int, state: ModelState, objective: Objective
    ) -> tuple[ModelState, Objective]:
        known = state.ids[side]
        arrays = [known.array, *(part.ids.array.cast(known.array.type) for part in self.parts)]
        ids, positions = encode(pa.chunked_array(arrays), "the ids")
        old, new = positions[: len(known)], positions[len(known) :]
        latest = len(new) - 1 - np.unique(new[::-1], return_index=True)[1]

        def placed(before: np.ndarray, field: str | None) -> np.ndarray:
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
