"""Solves in float64 the rows that are too long for float32 sums, or have a very large weight."""

from __future__ import annotations

import numpy as np

from inputfns.wals.kernels.least_squares import RowSystems
from inputfns.wals.parallelism import spans

LONG_ROW = 1 << 14
"""Entries beyond which a kernel's running sums lose the fourth digit of a row's loss."""

_HEAVY = 1e4  # Beside an entry of so many times the usual weight, the others are lost in rounding.
_SAMPLE, _CHUNK = 1024, 4096


def heavy_rows(rows: RowSystems) -> np.ndarray:
    """Return the numbers of the rows that hold an entry of far more than the usual weight."""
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


def solve_row(rows: RowSystems, fixed: np.ndarray, gramian: np.ndarray) -> np.ndarray:
    """Return the factors of the one row, from its system in float64."""
    dimension, w0 = len(gramian), float(rows.unobserved_weight)
    system = w0 * gramian + float(rows.regularization[0]) * np.eye(dimension)
    right = np.zeros(dimension)
    for span in _entry_spans(rows):
        vectors = fixed[rows.indices[span], :dimension].astype(np.float64)
        extra = _extra_weights(rows, span, rows.row_weights[0])
        system += vectors.T @ (vectors * extra[:, None])
        right += ((w0 + extra) * rows.values[span]) @ vectors
    if not np.isfinite(system).all():
        return np.full(dimension, np.nan)
    return np.linalg.lstsq(system, right, rcond=1e-15)[0]


def row_sums(
    rows: RowSystems, fixed: np.ndarray, gramian: np.ndarray, factors: np.ndarray
) -> tuple[float, float]:
    """Return what a kernel does for the one row: its loss, and the sum of its extra weights."""
    x, w0 = factors[: len(gramian)].astype(np.float64), float(rows.unobserved_weight)
    loss, weight = w0 * x @ gramian @ x + float(rows.regularization[0]) * x @ x, 0.0
    for span in _entry_spans(rows):
        scores = np.einsum("ij,j->i", fixed.take(rows.indices[span], 0), factors).astype(np.float64)
        extra = _extra_weights(rows, span, rows.row_weights[0])
        loss += np.sum((w0 + extra) * (rows.values[span] - scores) ** 2 - w0 * scores**2)
        weight += extra.sum()
    return float(loss), float(weight)


def _entry_spans(rows: RowSystems) -> list[slice]:
    start, stop = rows.indptr.tolist()
    return [slice(at, min(at + _CHUNK, stop)) for at in range(start, stop, _CHUNK)]


def _extra_weights(rows: RowSystems, span: slice, row_weights: np.ndarray) -> np.ndarray:
    weights = np.ones(span.stop - span.start) * row_weights
    if len(rows.col_weights):
        weights *= rows.col_weights[rows.indices[span]]
    return weights * rows.entry_weights[span] if len(rows.entry_weights) else weights
