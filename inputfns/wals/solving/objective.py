"""A model's objective and starting point, checked and free of contrib's sharded forms."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from inputfns.errors import InputError
from inputfns.support.arguments import not_negative
from inputfns.wals.solving.solver import Weights


@dataclass(frozen=True, eq=False)
class Objective:
    """What training minimises. `weights` holds the rows' and the columns'."""

    unobserved_weight: float
    regularization: float
    regularization_exponent: float
    weights: tuple[Weights, Weights]

    @property
    def weighs_entries(self) -> bool:
        """False where weights of None leave stored entries at the unobserved weight."""
        return any(np.any(each) for each in self.weights)

    def differences(self, other: Objective) -> list[str]:
        """Return the names of the arguments in which two objectives of one shape differ."""
        pairs = {
            "unobserved_weight": (self.unobserved_weight, other.unobserved_weight),
            "regularization_coeff": (self.regularization, other.regularization),
            "regularization_exponent": (
                self.regularization_exponent,
                other.regularization_exponent,
            ),
            "row_weights": (self.weights[0], other.weights[0]),
            "col_weights": (self.weights[1], other.weights[1]),
        }
        return [name for name, (mine, theirs) in pairs.items() if np.any(mine != theirs)]

    def penalties(self, counts: np.ndarray, others: int) -> Weights:
        """Return the regularization of rows with these entry counts, against so many columns."""
        if not self.regularization_exponent:
            return self.regularization
        mass = counts + self.unobserved_weight * others
        return self.regularization * mass**self.regularization_exponent


def side_weights(
    row_weights: Any, col_weights: Any, shape: tuple[int, int]
) -> tuple[Weights, Weights]:
    """Return both sides' weights. `None` for both gives stored entries no further weight."""
    if row_weights is None and col_weights is None:
        return 0.0, 0.0
    if row_weights is None or col_weights is None:
        raise InputError("row_weights and col_weights must both be None, or neither.", "Pass 1.")
    rows = checked_weights("row_weights", row_weights, shape[0])
    return rows, checked_weights("col_weights", col_weights, shape[1])


def initial_factors(name: str, init: Any, count: int, dimension: int) -> np.ndarray | None:
    """Return the factors that `init` gives, whole or in shards, or None for "random"."""
    if isinstance(init, str):
        if init != "random":
            raise InputError(f"{name} must be 'random' or the initial factors, not {init!r}.")
        return None
    return _joined(name, init, (count, dimension))


def checked_weights(name: str, weights: Any, count: int) -> Weights:
    """Return one number, or `count` of them from an array or a list of its shards."""
    if np.isscalar(weights):
        return not_negative(name, weights)
    joined = _joined(name, weights, (count,))
    if joined.min(initial=0) < 0:
        raise InputError(f"{name} has a negative weight at {joined.argmin()}.", "Give 0 or more.")
    return joined


def _joined(name: str, given: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return a float32 copy of an array, or of a list of its shards."""
    if isinstance(given, pd.Series | pd.DataFrame) and not given.index.is_monotonic_increasing:
        raise InputError(
            f"{name} is read in the sorted order of the ids, but its index is not sorted.",
            f"If that holds the ids, pass {name}.sort_index(). Otherwise pass {name}.to_numpy().",
        )
    try:
        sharded = isinstance(given, list | tuple) and given and np.ndim(given[0]) == len(shape)
        parts = [part for part in given if len(part)] if sharded else [given]
        with np.errstate(over="ignore"):
            array = np.concatenate([np.asarray(part, np.float32) for part in parts])
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InputError(
            f"{name} must be an array of numbers, or a list of its shards: {error}"
        ) from None
    if array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}, but the model needs {shape}.")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity.", "Give finite numbers.")
    return np.ascontiguousarray(array)
