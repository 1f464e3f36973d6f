"""A model's objective: the checks of its weights and initial factors, and its value in float64.

The loss is the weighted squared error over all cells, plus the regularization. A cell without an
entry has the value 0 and the unobserved weight. A stored entry has an *extra weight* on top of
that: its row's, times its column's, times its own.

No code visits all the cells. With the factors U and V, the sum of all squared scores is
`sum((U.T @ U) * (V.T @ V))`. So these two *Gramians* stand for every cell as if it were unobserved,
and only the stored entries need a correction.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from inputfns.errors import InputError
from inputfns.support.arguments import not_negative
from inputfns.wals.kernels.dense import GRAMIAN_ROWS, TILE, add_gramian, aligned, round_up, strided
from inputfns.wals.kernels.simd import LINE
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.resources import parallel_map, spans

Weights: TypeAlias = float | np.ndarray  # One number for all rows, or one for each.
ShardedArray: TypeAlias = ArrayLike | Sequence[ArrayLike]  # An array, or a list of its shards.

DENSE_ROWS = 2560  # Rows of factors in one task.
_ENTRIES = 1 << 13  # Entries in one task.


@dataclass(frozen=True, eq=False)
class Objective:
    """What training minimises. `weights` holds the rows' and the columns'."""

    unobserved_weight: float
    regularization: float
    regularization_exponent: float
    weights: tuple[Weights, Weights]
    has_biases: bool = False

    @property
    def weighs_entries(self) -> bool:
        """False if the weights of both sides are all 0, which is how None is stored."""
        return any(np.any(each) for each in self.weights)

    def differences(self, other: Objective, numbers_only: bool = False) -> list[str]:
        """Return the names of the arguments in which two objectives differ.

        Arrays of weights can be compared only if both models have the same ids. `numbers_only`
        leaves them out.
        """
        pairs = zip(self.arguments().items(), other.arguments().values(), strict=True)
        return [
            name
            for (name, mine), theirs in pairs
            if not (numbers_only and np.ndim(mine) + np.ndim(theirs)) and np.any(mine != theirs)
        ]

    def arguments(self) -> dict[str, Weights]:
        """Return the arguments of `WALSMatrixFactorization` that give this objective."""
        return {
            "unobserved_weight": self.unobserved_weight,
            "regularization_coeff": self.regularization,
            "regularization_exponent": self.regularization_exponent,
            "row_weights": self.weights[0],
            "col_weights": self.weights[1],
            "biases": self.has_biases,
        }

    def row_regularization(self, counts: np.ndarray, num_cols: int) -> Weights:
        """Return the regularization coefficient of rows that have `counts` entries.

        With the coefficient 0.1, the exponent 1 and no unobserved weight, a row of 30 entries gets
        3. With the exponent 0, the result is one number for all rows. `num_cols` is the size of
        the other side.
        """
        if not self.regularization_exponent:
            return self.regularization
        mass = counts + self.unobserved_weight * num_cols
        return self.regularization * mass**self.regularization_exponent


class Rest(NamedTuple):
    """The rows of one side that an input lacks. Their unobserved cells still count."""

    rows: int = 0
    gramian: np.ndarray | float = 0.0


def take_weights(weights: Weights, rows: np.ndarray | slice) -> Weights:
    return weights[rows] if isinstance(weights, np.ndarray) else weights


def require_both_weights(row_weights: object, col_weights: object) -> None:
    if (row_weights is None) != (col_weights is None):
        raise InputError("row_weights and col_weights must both be None, or neither.", "Pass 1.")


def side_weights(rows: object, cols: object, shape: tuple[int, int]) -> tuple[Weights, Weights]:
    """Return both sides' weights. None for both gives stored entries no extra weight."""
    require_both_weights(rows, cols)
    if rows is None:
        return 0.0, 0.0
    row_weights = checked_weights("row_weights", rows, shape[0])
    return row_weights, checked_weights("col_weights", cols, shape[1])


def projection_weights(tensor: np.ndarray, count: int) -> Weights:
    """Return the weights of `count` rows, from the value of a scalar or a vector tensor."""
    weights = tensor if np.ndim(tensor) else float(tensor)
    return checked_weights("projection_weights", weights, count)


def initial_factors(name: str, init: object, count: int, dimension: int) -> np.ndarray | None:
    """Return the factors that `init` gives, whole or in shards, or None for "random"."""
    if isinstance(init, str):
        if init != "random":
            raise InputError(f"{name} must be 'random' or the initial factors, not {init!r}.")
        return None
    return _joined(name, init, (count, dimension))


def checked_weights(name: str, weights: object, count: int) -> Weights:
    """Return one number, or `count` of them from an array or a list of its shards."""
    if np.isscalar(weights):
        return not_negative(name, weights)
    joined = _joined(name, weights, (count,))
    if joined.min(initial=0) < 0:
        raise InputError(f"{name} has a negative weight at {joined.argmin()}.", "Give 0 or more.")
    return joined


def _joined(name: str, given: object, shape: tuple[int, ...]) -> np.ndarray:
    """Return a float32 copy of an array, or of a list of its shards.

    A list counts as shards if its first item has as many dimensions as `shape`. So for the shape
    (3,), both `[1, 2, 3]` and `[[1, 2], [3]]` give the same array.
    """
    if isinstance(given, pd.Series | pd.DataFrame) and not given.index.is_monotonic_increasing:
        raise InputError(
            f"{name} is read in the sorted order of the ids, but its index is not sorted.",
            f"If that holds the ids, pass {name}.sort_index(). Otherwise pass {name}.to_numpy().",
        )
    try:
        parts = [given]
        if isinstance(given, list | tuple) and given and np.ndim(given[0]) == len(shape):
            parts = [part for part in given if len(part)]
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


def gramian(factors: np.ndarray) -> np.ndarray:
    """Return `factors.T @ factors` as float64. Sums of up to GRAMIAN_ROWS rows are float32."""
    dimension = factors.shape[1]

    width = round_up(dimension, LINE)

    def add_up(span: slice) -> np.ndarray:
        total = np.zeros((width, width))
        add_gramian(strided(factors[span]), total, aligned(GRAMIAN_ROWS + TILE, width))
        return total[:dimension, :dimension]

    # About 64 tasks at most, since each returns a whole matrix. Only its upper triangle is valid.
    step = max(DENSE_ROWS, round_up(len(factors) // 64, GRAMIAN_ROWS))
    upper = np.triu(
        sum(parallel_map(add_up, spans(len(factors), step)), np.zeros((dimension,) * 2))
    )
    return upper + np.triu(upper, 1).T


def penalty(factors: np.ndarray, regularization: Weights) -> float:
    """Return the sum of each row's squares times its regularization."""
    squares = np.einsum("ij,ij->i", factors, factors)
    return float(np.sum(squares * regularization, dtype=np.float64))


class SquaredErrors(NamedTuple):
    """Sums over the cells of some rows."""

    weighted: float  # Weight times squared error, over all cells: the unregularized loss.
    weights: float  # The weights of all cells.
    stored: float  # Squared error, over the stored entries alone.
    entries: int


def squared_errors(
    block: CSRBlock,
    factors: np.ndarray,
    fixed: np.ndarray,
    fixed_gramian: np.ndarray,
    num_cols: int,
    unobserved_weight: float,
    row_weights: Weights,
    col_weights: Weights,
) -> SquaredErrors:
    """Return the errors of `factors @ fixed.T` against a block's rows, summed in float64.

    `fixed` and `col_weights` may be the part of a side that the block's columns index;
    `fixed_gramian` and `num_cols` are those of the whole side.
    """

    def add_up(span: slice) -> tuple[float, float, float]:
        cols, values = block.indices[span], block.values[span].astype(np.float64)
        rows = np.searchsorted(block.indptr, np.arange(span.start, span.stop), "right") - 1
        scores = np.einsum("ij,ij->i", factors[rows], fixed[cols], dtype=np.float64)
        extra = np.full(len(cols), take_weights(row_weights, rows), np.float64)
        extra *= take_weights(col_weights, cols)
        if block.weights is not None:
            extra *= block.weights[span]
        squares = (values - scores) ** 2
        # The Gramians count every cell as an unobserved zero; this corrects the stored ones.
        correction = (unobserved_weight + extra) * squares - unobserved_weight * scores**2
        return correction.sum(), extra.sum(), squares.sum()

    parts = parallel_map(add_up, spans(len(block.indices), _ENTRIES))
    correction, extra, stored = np.sum([(0.0, 0.0, 0.0), *parts], axis=0)
    everywhere = np.sum(gramian(factors) * fixed_gramian) if len(factors) else 0.0
    return SquaredErrors(
        max(0.0, float(correction + unobserved_weight * everywhere)),
        float(extra + unobserved_weight * len(factors) * num_cols),
        float(stored),
        len(block.indices),
    )
