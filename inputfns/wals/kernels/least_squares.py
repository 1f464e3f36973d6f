"""Solves each row's least squares problem, by conjugate gradient or by Cholesky.

Row i's factors x solve `(w0 G + reg_i I + sum_j c_j v_j v_j^T) x = sum_j t_j v_j`. The sums run
over its stored entries; v_j are the fixed factors and G is their Gramian; w0 is the unobserved
weight; c_j is the entry's extra weight, and `t_j = (w0 + c_j) * value_j`.

Both kernels return the rows' loss at their new factors, their own regularization included, and
the sum of their c_j.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from inputfns.wals.kernels.dense import TILE, add_outer_products
from inputfns.wals.kernels.jit import inlined, kernel
from inputfns.wals.kernels.simd import (
    LANES,
    LINE,
    ONE,
    Pointer,
    Size,
    Vector,
    at,
    dot,
    four_dots,
    load,
    load_four,
    pointer,
    prefetch,
    store,
    zeros,
)

GATHERED = 48  # Entries that the exact solver copies together, to stay in the L1 cache.
_GROUP_FLOATS = 2048  # So many factors stay in the L1 cache between their two uses.
SPARE = _GROUP_FLOATS // LINE + 2 * LINE
_LAST_STEP = 5  # A step leaves about a fifth of what there was to gain, or less.
_NOISE = np.float32(1e-6)  # A share of a float32 sum that rounding can account for.
_TINY = np.float32(1e-30)


class RowSystems(NamedTuple):
    """The rows to solve. An empty array of weights stands for ones."""

    indptr: np.ndarray  # [rows + 1]
    indices: np.ndarray  # [entries]
    values: np.ndarray  # [entries]
    entry_weights: np.ndarray  # [entries]
    col_weights: np.ndarray  # [columns]
    row_weights: np.ndarray  # [rows]
    regularization: np.ndarray  # [rows]
    unobserved_weight: np.float32


@inlined
def _weigh(
    c: Pointer, indices: Pointer, n: int, scale: float, cols: Pointer, entries: Pointer, has: tuple
) -> None:
    """Fill in c for a row's n entries. `has` tells whether column and entry weights exist."""
    for e in range(n):
        c[e] = scale
    if has[0]:
        for e in range(n):
            c[e] *= cols[indices[e]]
    if has[1]:
        for e in range(n):
            c[e] *= entries[e]


@inlined
def _dots(x: Vector, v: Pointer, offset: Pointer, e: int) -> Vector:
    return four_dots(
        x, at(v, offset[e]), at(v, offset[e + 1]), at(v, offset[e + 2]), at(v, offset[e + 3])
    )


@inlined
def _add_entries(
    total: Pointer,
    scales: Pointer,
    v: Pointer,
    offset: Pointer,
    n: int,
    coming: Pointer,
    size: Size,
    part: Size,
) -> None:
    """Add n scaled vectors to `total`, a part that fits the registers at a time. Meanwhile fetch
    as many of the `coming` ones."""
    for col in range(0, len(size) * LANES, len(part) * LANES):
        sums, columns = zeros(part), at(v, col)
        for e in range(n):
            prefetch(at(columns, coming[e]), part)
            sums = sums + scales[e] * load(at(columns, offset[e]), part)
        store(at(total, col), load(at(total, col), part) + sums)


@kernel
def conjugate_gradient(
    rows: RowSystems,
    fixed: np.ndarray,
    num_cols: int,
    eigenvalues: np.ndarray,
    factors: np.ndarray,
    tolerance: float,
    scratch: np.ndarray,
    offsets: np.ndarray,
    size: Size,
    part: Size,
) -> tuple[float, float]:
    """Improve `factors` in place. They and `fixed` are in a `Basis`, where G is diagonal.

    That diagonal serves as the preconditioner M. The residual r then estimates what a row has
    left to gain, as `r^T M^-1 r`; the row stops when that is `tolerance` of its loss.
    `scratch` is [4, n] and `offsets` [n], where n is SPARE more than a row's entries or factors.
    `part` divides `size`.
    """
    width = len(size) * LANES
    group = max(_GROUP_FLOATS // width // 4 * 4, 4)
    v, indices, values = pointer(fixed), pointer(rows.indices), pointer(rows.values)
    c, offset, room = pointer(scratch), pointer(offsets), scratch.shape[1]
    t, scales, total = at(c, room), at(c, 2 * room), at(c, 3 * room)
    col_weights, entry_weights = pointer(rows.col_weights), pointer(rows.entry_weights)
    has = (len(rows.col_weights) > 0, len(rows.entry_weights) > 0)
    w0, last = rows.unobserved_weight, rows.indptr[-1]
    losses = weights = 0.0

    for i in range(len(rows.indptr) - 1):
        start, out = rows.indptr[i], at(pointer(factors), i * width)
        count = rows.indptr[i + 1] - start
        cols = at(indices, start)
        _weigh(c, cols, count, rows.row_weights[i], col_weights, at(entry_weights, start), has)
        for e in range(min(count + group + 4, last - start)):  # Those beyond are only fetched.
            offset[e] = np.int64(cols[e]) * width
        for e in range(count):
            t[e] = (w0 + c[e]) * values[start + e]
        for e in range(count, count + 4):  # Entries go four at a time.
            c[e] = t[e] = 0

        x = load(out, size)
        diagonal = w0 * load(pointer(eigenvalues), size) + rows.regularization[i]
        store(total, zeros(size) - diagonal * x)
        fit = weight = energy = zeros(ONE)  # Summing by groups keeps a long row's digits.
        for first in range(0, count, group):
            n = min(group, count - first)
            its_fit = its_energy = zeros(ONE)
            for e in range(first, first + n, 4):
                dots, c4, t4 = _dots(x, v, offset, e), load_four(at(c, e)), load_four(at(t, e))
                store(at(scales, e - first), t4 - c4 * dots)
                its_fit, weight = its_fit + t4 * dots, weight + c4
                its_energy = its_energy + t4 * (t4 / (c4 + (w0 + _TINY)))
            fit, energy = fit + its_fit, energy + its_energy
            own = at(offset, first)
            _add_entries(total, scales, v, own, n, at(own, group), size, part)
        r = load(total, size)

        quarter = zeros(ONE) + 4 / LANES
        loss_at_zero = dot(energy, quarter)
        weights += dot(weight, quarter)
        if loss_at_zero == 0:
            store(out, zeros(size))
            continue
        loss = loss_at_zero - dot(fit, quarter) - dot(x, r)
        # The stored entries add about their share of G to the diagonal.
        share = dot(weight, quarter) / num_cols
        inverse = 1 / (diagonal + share * load(pointer(eigenvalues), size) + _TINY)
        p = inverse * r
        gain = dot(r, p)

        for _ in range(2 * width):
            is_last = gain < _LAST_STEP * tolerance * loss  # Then no residual is needed.
            store(total, diagonal * p)
            curvature, squares = dot(p, load(total, size)), zeros(ONE)
            for first in range(0, count, group):
                n = min(group, count - first)
                for e in range(first, first + n, 4):
                    dots = _dots(p, v, offset, e)
                    scaled = load_four(at(c, e)) * dots
                    store(at(scales, e - first), scaled)
                    squares = squares + scaled * dots
                if not is_last:
                    own = at(offset, first)
                    _add_entries(total, scales, v, own, n, at(own, group), size, part)
            curvature += dot(squares, quarter)
            if curvature <= 0:
                break
            step = gain / curvature
            store(out, load(out, size) + step * p)
            loss -= step * gain
            if is_last:
                break
            r = r - step * load(total, size)
            z = inverse * r
            previous, gain = gain, dot(r, z)
            if not gain > max(tolerance * loss, _NOISE * _NOISE * loss_at_zero):
                break
            p = z + gain / previous * p
        losses += loss
    return losses, weights


@inlined
def _add_scaled(target: Pointer, source: Pointer, scale: float, start: int, end: int) -> None:
    """Add `scale * source` to `target`, over the registers that hold [start, end)."""
    for col in range(start // LANES * LANES, end, LANES):
        store(at(target, col), load(at(target, col), ONE) + scale * load(at(source, col), ONE))


@inlined
def _solve_system(
    a: Pointer, stride: int, dimension: int, width: int, floor: Pointer, x: Pointer
) -> None:
    """Solve the system whose upper triangle is in `a` and whose right side is column `width`.

    `a` becomes R of `R^T R`, a tile of rows at a time. An unknown whose pivot is lost in rounding
    depends on the earlier ones and is set to zero, so a singular system gets a finite answer.
    """
    for k in range(dimension):
        floor[k] = _NOISE * a[k * stride + k]
    for top in range(0, dimension, TILE):
        add_outer_products(a, a, a, stride, top, top, width + 1, -1)
        bottom = min(top + TILE, dimension)
        for k in range(top, bottom):
            row = at(a, k * stride)
            is_noise = row[k] <= floor[k] < np.inf
            scale = np.float32(0) if is_noise else np.float32(1) / np.sqrt(row[k])
            for col in range(k // LANES * LANES, width + 1, LANES):
                store(at(row, col), scale * load(at(row, col), ONE))
            floor[k] = scale
            for below in range(k + 1, bottom):
                _add_scaled(at(a, below * stride), row, -row[below], below, width + 1)
    for k in range(width):
        x[k] = 0
    for k in range(dimension - 1, -1, -1):
        row, known = at(a, k * stride), zeros(ONE)
        for col in range(k // LANES * LANES, width, LANES):
            known = known + load(at(row, col), ONE) * load(at(x, col), ONE)
        x[k] = (row[width] - dot(known, zeros(ONE) + 1)) * floor[k]


@kernel
def cholesky(
    rows: RowSystems,
    fixed: np.ndarray,
    gramian: np.ndarray,
    factors: np.ndarray,
    scratch: np.ndarray,
) -> tuple[float, float]:
    """Set `factors` to the exact solutions.

    `gramian` is [dimension, width]. `scratch` holds zeros, in `width + 2 * GATHERED + 3` rows
    that are more than `width` and at least GATHERED long.
    """
    dimension, width = gramian.shape
    stride = scratch.shape[1]
    v, indices, values = pointer(fixed), pointer(rows.indices), pointer(rows.values)
    col_weights, entry_weights = pointer(rows.col_weights), pointer(rows.entry_weights)
    has = (len(rows.col_weights) > 0, len(rows.entry_weights) > 0)
    w0, last = rows.unobserved_weight, rows.indptr[-1] - 1
    a = pointer(scratch)
    plain = at(a, width * stride)
    weighted = at(plain, GATHERED * stride)
    c = at(weighted, GATHERED * stride)
    right, floor = at(c, stride), at(c, 2 * stride)
    partial = floor  # They are never in use together.
    losses = weights = 0.0

    for i in range(len(rows.indptr) - 1):
        for k in range(dimension):
            for col in range(k // LANES * LANES, width, LANES):
                register = load(at(pointer(gramian), k * width + col), ONE)
                store(at(a, k * stride + col), w0 * register)
            a[k * stride + k] += rows.regularization[i]
            right[k] = 0
        for start in range(rows.indptr[i], rows.indptr[i + 1], GATHERED):
            count, cols = min(GATHERED, rows.indptr[i + 1] - start), at(indices, start)
            _weigh(c, cols, count, rows.row_weights[i], col_weights, at(entry_weights, start), has)
            for col in range(0, width, LANES):  # Summing in two stages keeps a long row's digits.
                store(at(partial, col), zeros(ONE))
            for e in range(count):
                source = at(v, np.int64(cols[e]) * width)
                later = at(v, np.int64(indices[min(start + e + GATHERED, last)]) * width)
                t = (w0 + c[e]) * values[start + e]
                losses += t * values[start + e]
                weights += c[e]
                for col in range(0, width, LANES):
                    prefetch(at(later, col), ONE)
                    register = load(at(source, col), ONE)
                    store(at(plain, e * stride + col), register)
                    store(at(weighted, e * stride + col), c[e] * register)
                    store(at(partial, col), load(at(partial, col), ONE) + t * register)
            _add_scaled(right, partial, np.float32(1), 0, width)
            for top in range(0, dimension, TILE):
                add_outer_products(a, weighted, plain, stride, count, top, width, 1)
        for k in range(dimension):
            a[k * stride + width] = right[k]
        x = at(pointer(factors), i * width)
        _solve_system(a, stride, dimension, width, floor, x)
        for k in range(dimension):
            losses -= np.float64(right[k]) * x[k]
    return losses, weights
