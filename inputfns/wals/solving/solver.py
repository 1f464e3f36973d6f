"""The solver of both sides: the best factors for a block of rows, given the other side's.

Each row is a small least squares problem of its own, which `kernels/least_squares.py` states.
`Solver` cuts a block into stretches of rows, by the data alone, and solves them on several threads.
Training makes one for each sweep. `Projector` wraps an exact one for rows that are solved outside
training.

The kernels work in float32. A row with a very large weight is solved in float64 instead, and so is
a row that is too long for the exact kernel's sums. Conjugate gradient solves a long row itself, and
only its loss is computed again in float64.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from inputfns.wals.kernels import least_squares
from inputfns.wals.kernels.dense import BATCH, aligned, batch_scratch, padded
from inputfns.wals.kernels.least_squares import GATHERED, SPARE, RowSystems
from inputfns.wals.kernels.simd import HAS_HALVES, LANES
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.resources import parallel_map, spans
from inputfns.wals.solving.basis import Basis
from inputfns.wals.solving.biases import Biases, bias_sums, biases_from, residuals
from inputfns.wals.solving.objective import (
    Objective,
    Weights,
    gramian,
    penalty,
    take_weights,
)

METHODS = ("auto", "exact", "cg")
TOLERANCE = 1e-3
_MAX_EXACT_DIMENSION = 16
# Fixed factors that are wider than this are read as float16, if that copy takes at most 256 MiB.
_MOST_PLAIN_DIMENSION, _MOST_HALF_BYTES = 64, 1 << 28
_TASK_COST = 1 << 18  # The work in one task of solving, counted in entries.
_ROW_COST = 32  # The work for a row apart from its entries.
_ONES = np.empty(0, np.float32)  # The kernels read an empty array of weights as ones.

_LONG_ROW = 1 << 14  # Beyond so many entries, a kernel's sums lose the fourth digit of a loss.
_LONG_CG_ROW = 1 << 16  # Conjugate gradient sums larger groups.
_HEAVY = 1e4  # Beside an entry of so many times the usual weight, the others are lost in rounding.
# The weights that are sampled to find the usual one, and the entries summed at a time in float64.
_SAMPLE, _CHUNK = 1024, 4096


class SolveTotals(NamedTuple):
    """Sums over the rows just solved, good to about five digits."""

    loss: float  # Of all their cells, plus `penalty`.
    penalty: float  # Their own regularization.
    extra_weight: float  # What their stored entries weigh beyond the unobserved weight.


def is_exact(method: str, dimension: int) -> bool:
    return method == "exact" or (method == "auto" and dimension <= _MAX_EXACT_DIMENSION)


def basis_for(gramian: np.ndarray, objective: Objective, method: str) -> Basis | None:
    """Return the basis for a sweep, or None if it is solved exactly."""
    if is_exact(method, len(gramian)):
        return None
    shared = None if objective.regularization_exponent else objective.regularization
    return Basis(gramian, objective.unobserved_weight, shared)


def _gains_by_halves(fixed: np.ndarray, basis: Basis) -> bool:
    """Return whether to read the fixed factors from a copy in float16. The sums stay in float32.

    With wide factors the kernel mostly waits for memory, so half the bytes save a tenth to a
    quarter of a sweep. The basis must be bounded, so that no factor overflows float16.
    """
    is_wide = fixed.shape[1] > _MOST_PLAIN_DIMENSION
    return HAS_HALVES and is_wide and basis.is_bounded and 2 * fixed.size <= _MOST_HALF_BYTES


class Solver:
    """Solves blocks against one state of the fixed side. Several threads may share it.

    "Rows" are the side being solved and "columns" the fixed side, whichever they are in the model.

    Args:
        fixed: The columns' factors, [columns, dimension].
        gramian: `fixed.T @ fixed`, or that of the whole side where `fixed` is a part of it.
        unobserved_weight: The weight that every cell has.
        col_weights: One number, or one for each column.
        method: One of METHODS.
        tolerance: Conjugate gradient leaves a row once its residual promises to gain less than
            this share of the row's loss.
        storage: The `aligned` array in whose corner `fixed` lies, which saves a float32 copy.
            Conjugate gradient may turn it in place. `fixed` is then unusable until `close`
            restores it, to within rounding.
        basis: For conjugate gradient. By default, one that suits any regularization.
        is_turned: Whether `storage` is in that basis already, and is to stay so.
        whole_side: The number of columns, where `fixed` is a part of them.
    """

    def __init__(
        self,
        fixed: np.ndarray,
        gramian: np.ndarray,
        unobserved_weight: float,
        col_weights: Weights = 1.0,
        method: str = "auto",
        tolerance: float = TOLERANCE,
        storage: np.ndarray | None = None,
        basis: Basis | None = None,
        is_turned: bool = False,
        whole_side: int | None = None,
    ) -> None:
        self._num_cols, self._dimension = fixed.shape
        self._unobserved_weight = np.float32(unobserved_weight)
        self._tolerance = float(tolerance)
        per_column = np.ndim(col_weights) > 0
        # One weight for all the columns is folded into the rows' weights.
        self._scale = 1.0 if per_column else col_weights
        self._col_weights = np.full(len(fixed), col_weights, np.float32) if per_column else _ONES
        self._exact = is_exact(method, self._dimension)
        self._whole_side = whole_side or self._num_cols
        # `_fixed` will hold the padded factors that the kernels read, in the basis if there is one,
        # and `_gramian64` their Gramian for the rows that are solved in float64. `_borrowed` says
        # that `_fixed` is the caller's `storage`, which `close` must turn back.
        self._borrowed = storage is not None and not self._exact and not is_turned
        if self._exact:
            self._fixed = padded(fixed) if storage is None else storage
            self._gramian, self._gramian64 = padded(gramian)[: self._dimension], gramian
            return

        self._basis = basis or Basis(gramian, unobserved_weight, None)
        self._gramian64 = np.diag(self._basis.diagonal)
        if not is_turned and _gains_by_halves(fixed, self._basis):
            self._fixed, self._borrowed = self._basis.turned_halves(fixed), False
            return
        self._fixed = aligned(*fixed.shape, make=np.empty) if storage is None else storage
        if not is_turned:
            self._basis.turn_fixed(fixed, self._fixed[: len(fixed)])

    def close(self) -> None:
        """Turn a borrowed `storage` back."""
        if self._borrowed:
            self._borrowed = False
            self._basis.turn_fixed_back(self._fixed, self._fixed)

    def solve(
        self,
        block: CSRBlock,
        factors: np.ndarray,
        row_weights: Weights = 1.0,
        regularization: Weights = 0.0,
    ) -> SolveTotals:
        """Overwrite `factors`, [block rows, dimension], from which conjugate gradient starts.

        `row_weights` and `regularization` are one number, or one for each row of the block.

        Returns the sums over all the block's rows.
        """
        if (block.shape[1], factors.shape) != (self._num_cols, (block.shape[0], self._dimension)):
            raise ValueError(
                f"a block of shape {block.shape} and factors of shape {factors.shape} do not fit "
                f"fixed factors of shape {(self._num_cols, self._dimension)}"
            )
        weights = np.full(len(factors), row_weights * self._scale, np.float32)
        penalties = np.full(len(factors), regularization, np.float32)
        entry_weights = _ONES if block.weights is None else block.weights
        entries = block.indices, block.values, entry_weights, self._col_weights
        whole = RowSystems(block.indptr, *entries, weights, penalties, self._unobserved_weight)
        counts, heavy = block.counts(), set(_heavy_rows(whole).tolist())
        long = set(np.flatnonzero(counts > (_LONG_ROW if self._exact else _LONG_CG_ROW)).tolist())

        def work(span: slice) -> SolveTotals:
            rows = whole._replace(
                indptr=block.indptr[span.start : span.stop + 1],
                row_weights=weights[span],
                regularization=penalties[span],
            )
            # A heavy or long row is always alone in its span.
            if span.start in heavy or (span.start in long and self._exact):
                return self._solve_precisely(rows, factors[span])
            if self._exact:
                return self._solve_exactly(rows, factors[span])
            return self._solve_by_cg(rows, factors[span], int(counts[span].max()))

        parts = parallel_map(work, _balanced_spans(block.indptr, heavy | long))
        return SolveTotals(*np.sum([(0.0, 0.0, 0.0), *parts], axis=0))

    def _solve_precisely(self, rows: RowSystems, out: np.ndarray) -> SolveTotals:
        """Solve one row in float64, write its factors to `out`, and return its totals.

        Under conjugate gradient `_fixed` is in the basis, so the solution is turned back.
        """
        found = padded(_precise_factors(self._own(rows), self._fixed, self._gramian64)[None])[:1]
        out[:] = found[:, : self._dimension]
        if not self._exact:
            self._basis.turn_back(found, out)
        return self._precise_totals(rows, found[0], out)

    def _own(self, rows: RowSystems) -> RowSystems:
        """Return the rows without the regularization that the basis has added to the Gramian."""
        shared = 0 if self._exact else self._basis.turns.regularization
        return rows._replace(regularization=rows.regularization - shared)

    def _precise_totals(self, rows: RowSystems, turned: np.ndarray, out: np.ndarray) -> SolveTotals:
        """Return one row's totals in float64, from its factors in the basis and outside it."""
        loss, weight = _precise_sums(self._own(rows), self._fixed, self._gramian64, turned)
        return SolveTotals(loss, penalty(out, rows.regularization), weight)

    def _solve_exactly(self, rows: RowSystems, out: np.ndarray) -> SolveTotals:
        """Write the rows' factors to `out` by the Cholesky kernel, and return their totals."""
        solved = aligned(*out.shape)
        width = solved.shape[1]
        scratch = aligned(width + 2 * GATHERED + 3, max(width + 1, GATHERED))
        sums = least_squares.cholesky(rows, self._fixed, self._gramian, solved, scratch)
        out[:] = solved[: len(out), : self._dimension]
        return SolveTotals(*sums)

    def _solve_by_cg(self, rows: RowSystems, out: np.ndarray, longest: int) -> SolveTotals:
        """Improve the factors in `out` by conjugate gradient, and return the rows' totals.

        `longest` is the most entries of any row, which sizes the scratch arrays. A row beyond
        _LONG_CG_ROW comes alone. Its loss is computed again in float64, from the turned factors
        that the kernel leaves in `batches`.
        """
        width, batches = self._fixed.shape[1], batch_scratch(self._dimension)
        length, solved = max(longest, width) + SPARE, np.ascontiguousarray(out)
        sums = least_squares.conjugate_gradient(
            rows,
            self._fixed.view(np.uint16) if self._fixed.dtype == np.float16 else self._fixed,
            self._whole_side,
            self._basis.turns,
            solved,
            self._tolerance,
            batches,
            aligned(5, length, make=np.empty),
            np.zeros(length, np.int32),
            (0,) * (width // LANES),
        )
        if solved is not out:
            out[:] = solved
        if longest > _LONG_CG_ROW:
            return self._precise_totals(rows, batches[BATCH, :width], out)
        return SolveTotals(*sums)


class Projector:
    """Solves rows of `side`, which may be new, exactly against `fixed`, the other's factors."""

    def __init__(
        self, fixed: np.ndarray, objective: Objective, side: int, biases: Biases | None = None
    ) -> None:
        # [columns]: the mean plus each column's bias, or None for a model without biases.
        self._expected = biases and biases.mean + biases.sides[1 - side]
        self._fixed, self._objective, self._gramian = fixed, objective, gramian(fixed)
        self._col_weights = objective.weights[1 - side]
        self._solver = Solver(
            fixed, self._gramian, objective.unobserved_weight, self._col_weights, "exact"
        )

    def without_biases(self, block: CSRBlock) -> tuple[CSRBlock, np.ndarray]:
        """Return what is left of a block for the factors to explain, and its rows' own biases."""
        if self._expected is None:
            return block, np.zeros(block.shape[0], np.float32)
        row_biases = biases_from(bias_sums(block, self._expected))
        return residuals(block, row_biases, self._expected), row_biases

    def project(self, block: CSRBlock, weights: Weights) -> np.ndarray:
        """Return the best factors for each row of a block, `[rows, dimension]`.

        The block comes from `without_biases`, and its columns are the model's positions. `weights`
        are its rows' weights.
        """
        factors = np.zeros((block.shape[0], self._fixed.shape[1]), np.float32)
        regularization = self._objective.row_regularization(block.counts(), len(self._fixed))
        self._solver.solve(block, factors, weights, regularization)
        return factors

    def contributions(self, row: CSRBlock, weight: Weights, col: int) -> np.ndarray:
        """Return how much each entry of one row adds to that row's score at the column `col`.

        The row's projected factors are `system^-1 sum(t_j v_j)`, over its entries j. The system is
        symmetric, so their product with `v_col` is the sum of `t_j v_j . (system^-1 v_col)`, which
        has a term for each entry.

        `row` is a block of one row from `without_biases`, and `weight` is that row's weight.
        """
        objective, vectors = self._objective, self._fixed[row.indices].astype(np.float64)
        extra = np.ones(len(vectors)) * weight * take_weights(self._col_weights, row.indices)
        extra *= 1 if row.weights is None else row.weights
        system = objective.unobserved_weight * self._gramian + vectors.T @ (
            extra[:, None] * vectors
        )
        system += np.eye(len(system)) * objective.row_regularization(row.counts(), len(self._fixed))
        direction = np.linalg.lstsq(system, self._fixed[col], rcond=1e-12)[0]
        return (objective.unobserved_weight + extra) * row.values * (vectors @ direction)


def _balanced_spans(indptr: np.ndarray, alone: set[int]) -> list[slice]:
    """Cut rows into stretches of about equal work, the largest first so that threads end together.

    A row costs its entries plus _ROW_COST, and a stretch about _TASK_COST. If there are several,
    the last _TASK_COST of work is cut into eighths, for the threads that finish early. Each of the
    rows `alone` is a stretch of its own.
    """
    cost = indptr - indptr[0] + _ROW_COST * np.arange(len(indptr))
    cuts = np.searchsorted(cost, np.arange(0, cost[-1], _TASK_COST))
    finer = np.searchsorted(cost, np.arange(cost[-1], cost[-1] - _TASK_COST, -_TASK_COST // 8))
    cuts = np.r_[cuts, finer] if len(cuts) > 1 else cuts
    edges = {*cuts.tolist(), len(indptr) - 1, *alone, *(row + 1 for row in alone)}
    stretches = [slice(*pair) for pair in pairwise(sorted(edges))]
    return sorted(stretches, key=lambda run: cost[run.start] - cost[run.stop])


def _heavy_rows(rows: RowSystems) -> np.ndarray:
    """Return the numbers of the rows that hold an entry of far more than the usual weight.

    The usual weight is the product of the medians of the rows', the columns' and the entries'
    weights, or the unobserved weight if that is larger. The entries are searched only if the
    product of the three maxima is over _HEAVY times that.
    """
    weights = list(filter(len, (rows.row_weights, rows.col_weights, rows.entry_weights)))
    usual = np.prod([np.median(each[:: len(each) // _SAMPLE + 1]) for each in weights], dtype=float)
    limit = _HEAVY * max(usual, rows.unobserved_weight)
    if not limit or np.prod([each.max() for each in weights], dtype=float) <= limit:
        return np.empty(0, np.int64)
    found = [np.empty(0, np.int64)]
    for span in spans(int(rows.indptr[-1]), 1 << 18):
        owners = np.searchsorted(rows.indptr, np.arange(span.start, span.stop), "right") - 1
        is_heavy = _extra_weights(rows, span, rows.row_weights[owners]) > limit
        found.append(np.unique(owners[is_heavy]))
    return np.unique(np.concatenate(found))


def _precise_factors(rows: RowSystems, fixed: np.ndarray, gramian: np.ndarray) -> np.ndarray:
    """Return the factors of the one row, from its system in float64."""
    dimension, w0 = len(gramian), float(rows.unobserved_weight)
    system = w0 * gramian + float(rows.regularization[0]) * np.eye(dimension)
    right = np.zeros(dimension)
    for span in spans(rows.indptr[1], _CHUNK, start=rows.indptr[0]):
        vectors = fixed[rows.indices[span], :dimension].astype(np.float64)
        extra = _extra_weights(rows, span, rows.row_weights[0])
        system += vectors.T @ (vectors * extra[:, None])
        right += ((w0 + extra) * rows.values[span]) @ vectors
    if not np.isfinite(system).all():
        return np.full(dimension, np.nan)
    return np.linalg.lstsq(system, right, rcond=1e-15)[0]


def _precise_sums(
    rows: RowSystems, fixed: np.ndarray, gramian: np.ndarray, factors: np.ndarray
) -> tuple[float, float]:
    """Return the one row's loss at these factors, and the sum of its extra weights, in float64.

    The Gramian counts every cell as an unobserved zero. Each stored entry then replaces its cell's
    term, `w0 * score**2`, with its own weighted squared error.
    """
    x, w0 = factors[: len(gramian)].astype(np.float64), float(rows.unobserved_weight)
    loss, weight = w0 * x @ gramian @ x + float(rows.regularization[0]) * x @ x, 0.0
    for span in spans(rows.indptr[1], _CHUNK, start=rows.indptr[0]):
        scores = np.einsum("ij,j->i", fixed.take(rows.indices[span], 0), factors).astype(np.float64)
        extra = _extra_weights(rows, span, rows.row_weights[0])
        loss += np.sum((w0 + extra) * (rows.values[span] - scores) ** 2 - w0 * scores**2)
        weight += extra.sum()
    return float(loss), float(weight)


def _extra_weights(rows: RowSystems, span: slice, row_weights: np.ndarray) -> np.ndarray:
    """Return c_j for the entries in `span`. `row_weights` is one number, or one for each entry."""
    weights = np.ones(span.stop - span.start) * row_weights
    if len(rows.col_weights):
        weights *= rows.col_weights[rows.indices[span]]
    return weights * rows.entry_weights[span] if len(rows.entry_weights) else weights
