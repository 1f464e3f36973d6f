"""Solves each row's least squares problem, by conjugate gradient or by Cholesky.

Row i's factors x solve `(w0 G + reg_i I + sum_j c_j v_j v_j^T) x = sum_j t_j v_j`. The sums run
over its stored entries; v_j are the fixed factors and G is their Gramian; w0 is the unobserved
weight; c_j is the entry's extra weight, and `t_j = (w0 + c_j) * value_j`.

Both kernels return three sums: the rows' loss at their new factors, the part of it that is their
own regularization, and their c_j.

`Solver` calls them from several threads, each with its own rows and scratch arrays. In the code,
`v` points to the fixed factors, whose rows are padded with zeros to whole cache lines.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from inputfns.wals.kernels.dense import (
    BATCH,
    TILE,
    Panels,
    add_outer_products,
    copy,
    multiply_batch,
)
from inputfns.wals.kernels.jit import inlined, kernel
from inputfns.wals.kernels.simd import (
    LANES,
    LINE,
    ONE,
    Four,
    Pointer,
    Size,
    Vector,
    add_four,
    at,
    dot,
    four_dots,
    load,
    load_first,
    load_four,
    pointer,
    prefetch,
    row_pointer,
    store,
    zeros,
)

GATHERED = 48  # Entries that the exact solver copies together, to stay in the L1 cache.
_GROUP = 128  # Entries that get a subtotal of their own, so that a long row keeps its digits.
_AHEAD_FLOATS, _MOST_AHEAD = 2048, 16  # How far ahead factors are fetched: in floats and entries.
SPARE = _MOST_AHEAD + LINE  # Entries past a row's last that may be read.
_LAST_STEP = 5  # A step leaves about a fifth of what there was to gain, or less.
_NOISE = np.float32(1e-6)  # A share of a float32 sum that rounding can account for.
_TINY = np.float32(1e-30)  # Keeps the preconditioner's zeros from being divided by.


class RowSystems(NamedTuple):
    """The rows to solve. An empty `entry_weights` or `col_weights` stands for ones.

    `indptr` may be a stretch of a block's, so it need not begin at 0.
    """

    indptr: np.ndarray  # [rows + 1]
    indices: np.ndarray  # [entries]
    values: np.ndarray  # [entries]
    entry_weights: np.ndarray  # [entries]
    col_weights: np.ndarray  # [columns]
    row_weights: np.ndarray  # [rows]
    regularization: np.ndarray  # [rows]
    unobserved_weight: np.float32


class Turns(NamedTuple):
    """A `Basis`, as the kernel takes it: the matrices that turn solved factors into it and back."""

    into: Panels
    back: Panels
    diagonal: np.ndarray  # Of G in that basis, `padded`.
    regularization: np.float32  # The part of each row's reg_i that the diagonal includes.


class _Row(NamedTuple):
    """One row's entries. They go four at a time, so zeros follow the last of c and of t."""

    length: int  # The number of entries.
    cols: Pointer
    c: Pointer  # Each entry's c_j.
    t: Pointer  # Each entry's t_j.


@inlined
def _weigh(c: Pointer, rows: RowSystems, i: int, start: int, count: int) -> None:
    """Write the extra weights of `count` of row i's entries to `c`.

    `start` is the first one's index in `rows.indices`. Each is the product of the row's, the
    column's and the entry's weight. `c` must have room for whole registers.
    """
    for e in range(0, count, LANES):
        store(at(c, e), zeros(ONE) + rows.row_weights[i])
    if len(rows.col_weights):
        weights, cols = pointer(rows.col_weights), at(pointer(rows.indices), start)
        for e in range(count):
            c[e] *= weights[cols[e]]
    if len(rows.entry_weights):
        weights = at(pointer(rows.entry_weights), start)
        for e in range(count):
            c[e] *= weights[e]


@inlined
def _four(v: Pointer, cols: Pointer, e: int, size: Size) -> Four:
    """Return the addresses of the fixed factors of the four entries from `e` on."""
    width = len(size) * LANES
    return (
        at(v, cols[e] * width),
        at(v, cols[e + 1] * width),
        at(v, cols[e + 2] * width),
        at(v, cols[e + 3] * width),
    )


@inlined
def _add_entries(
    total: Pointer, x: Vector, v: Pointer, row: _Row, share: np.float32, size: Size
) -> float:
    """Add each entry's `(share t_j - c_j v_j.x) v_j` to `total`. Return the sum of `t_j v_j.x`.

    With `share` 1, that is the entries' part of the residual at x. With 0, it is minus their part
    of the system's matrix times x. The memory after `total` is scratch: a vector for a group's
    subtotal, and a register for the scales of four entries.

    The module's docstring defines t_j, c_j and v_j. Entries go four at a time. Those past the row's
    end add nothing, because `row.c` and `row.t` are padded with zeros.
    """
    width = len(size) * LANES
    sums, scales = at(total, width), at(total, 2 * width)
    fit, prefetch_distance = zeros(ONE), min(max(_AHEAD_FLOATS // width, 4), _MOST_AHEAD)
    for first in range(0, row.length, _GROUP):
        group_fit = zeros(ONE)
        store(sums, zeros(size))
        for e in range(first, min(first + _GROUP, row.length), 4):
            four = _four(v, row.cols, e, size)
            dots, t4 = four_dots(x, four), load_four(at(row.t, e))
            store(scales, share * t4 - load_four(at(row.c, e)) * dots)
            add_four(sums, scales, four, _four(v, row.cols, e + prefetch_distance, size), size)
            group_fit = group_fit + t4 * dots
        store(total, load(total, size) + load(sums, size))
        fit = fit + group_fit
    # The register holds each of its four sums LANES / 4 times.
    return dot(fit, zeros(ONE) + 4 / LANES)


@inlined
def _sum_squares(x: Vector, v: Pointer, row: _Row, size: Size) -> float:
    """Return the sum of `c_j (v_j.x)^2`."""
    squares = zeros(ONE)
    for e in range(0, row.length, 4):
        dots = four_dots(x, _four(v, row.cols, e, size))
        squares = squares + load_four(at(row.c, e)) * dots * dots
    return dot(squares, zeros(ONE) + 4 / LANES)


@inlined
def _improve(
    out: Pointer,
    v: Pointer,
    row: _Row,
    diagonal: Vector,
    preconditioner: Vector,
    loss_at_zero: float,
    tolerance: float,
    total: Pointer,
    size: Size,
) -> float:
    """Run conjugate gradient from the factors at `out`, and return the loss that it ends at.

    The row's system is `A x = b`, where A is `diagonal` plus the entries' `c_j v_j v_j^T`. A is
    never formed: each product with it reads the row's entries once. With the residual
    `r = b - A x`, the loss is `loss_at_zero - b.x - x.r`, and `p` is the direction of the next
    step.

    `preconditioner` is the diagonal of a matrix M that resembles A, and `gain = r^T M^-1 r`
    estimates how far the loss can still fall. The steps end once that is at most `tolerance` of the
    loss, or after a step that is likely to make it so. They number at most twice the vector's
    floats. `out` gets the new factors, and `total` is scratch for `_add_entries`.
    """
    x = load(out, size)
    store(total, zeros(size) - diagonal * x)
    fit = _add_entries(total, x, v, row, np.float32(1), size)
    r, inverse = load(total, size), 1 / (preconditioner + _TINY)
    loss, p = loss_at_zero - fit - dot(x, r), inverse * r
    gain = dot(r, p)
    for _ in range(2 * len(size) * LANES):
        # If this step is likely to reach the tolerance, it needs no new residual. The curvature
        # `p.A p` alone is cheaper than the vector `A p`.
        is_last = gain < _LAST_STEP * tolerance * loss
        if is_last:
            curvature = dot(p, diagonal * p) + _sum_squares(p, v, row, size)
        else:
            store(total, zeros(size) - diagonal * p)
            _add_entries(total, p, v, row, np.float32(0), size)
            curvature = -dot(p, load(total, size))
        if curvature <= 0:
            break
        step = gain / curvature
        store(out, load(out, size) + step * p)
        loss -= step * gain
        if is_last:
            break
        r = r + step * load(total, size)
        z = inverse * r
        previous, gain = gain, dot(r, z)
        if not gain > max(tolerance * loss, _NOISE * _NOISE * loss_at_zero):
            break
        p = z + gain / previous * p
    return loss


@inlined
def _read_row(
    rows: RowSystems, i: int, c: Pointer, t: Pointer, ending: Pointer
) -> tuple[_Row, float, float]:
    """Fill `c` and `t` for row i. Return the row, its loss at zero factors, and the sum of its c_j.

    The solver reads up to SPARE entries past a row's end. For a row near the end of the arrays, the
    columns are therefore copied to `ending`, and the values to `t`.
    """
    start, length = rows.indptr[i], rows.indptr[i + 1] - rows.indptr[i]
    cols, values = at(pointer(rows.indices), start), at(pointer(rows.values), start)
    if start + length + SPARE > len(rows.indices):  # Too little follows, so a copy is read.
        for e in range(length):
            ending[e], t[e] = cols[e], values[e]
        cols, values = ending, t
    _weigh(c, rows, i, start, length)
    weight = loss = zeros(ONE)
    for e in range(0, length, LANES):
        extra, value = load_first(at(c, e), length - e), load_first(at(values, e), length - e)
        target = (extra + rows.unobserved_weight) * value
        store(at(c, e), extra)
        store(at(t, e), target)
        weight, loss = weight + extra, loss + target * value
    return _Row(length, cols, c, t), dot(loss, zeros(ONE) + 1), dot(weight, zeros(ONE) + 1)


@kernel
def conjugate_gradient(
    rows: RowSystems,
    fixed: np.ndarray,
    num_cols: int,
    turns: Turns,
    factors: np.ndarray,
    tolerance: float,
    batches: np.ndarray,
    scratch: np.ndarray,
    ending: np.ndarray,
    size: Size,
) -> tuple[float, float, float]:
    """Improve `factors` in place, until each row has about `tolerance` of its loss left to gain.

    `fixed` is in a basis where G is diagonal. A batch of rows is turned into it, solved and turned
    back while it is in the cache. `batches` is a `batch_scratch`, where the last batch's turned
    factors remain, from row BATCH on. `scratch` is [5, n] and `ending` holds n zeros, where n is
    SPARE more than a row's entries or factors.

    `fixed` is float32, or float16 seen as uint16, and `size` is that of one of its padded rows.
    `num_cols` counts the whole fixed side, and serves only for the preconditioner.
    """
    v, dimension, stride = pointer(fixed), factors.shape[1], batches.shape[1]
    plain, turned = pointer(batches), at(pointer(batches), BATCH * stride)
    c, t, total = row_pointer(scratch, 0), row_pointer(scratch, 1), row_pointer(scratch, 2)
    losses = penalties = weights = 0.0

    for first in range(0, len(factors), BATCH):
        count = min(BATCH, len(factors) - first)
        for k in range(count):
            copy(at(plain, k * stride), row_pointer(factors, first + k), dimension)
        multiply_batch(plain, turns.into, turned, count, stride)
        for k in range(count):
            prefetch(row_pointer(factors, min(first + k + BATCH, len(factors) - 1)), size)
            row, loss_at_zero, extra = _read_row(rows, first + k, c, t, pointer(ending))
            weights, out = weights + extra, at(turned, k * stride)
            # With no target to fit, as in a row without entries, zeros are the solution.
            if loss_at_zero == 0:
                store(out, zeros(size))
                continue
            eigenvalues = load(pointer(turns.diagonal), size)
            unshared_regularization = rows.regularization[first + k] - turns.regularization
            diagonal = rows.unobserved_weight * eigenvalues + unshared_regularization
            # The stored entries add about their share of G to the diagonal.
            guess = diagonal + extra / num_cols * eigenvalues
            losses += _improve(out, v, row, diagonal, guess, loss_at_zero, tolerance, total, size)
        multiply_batch(turned, turns.back, plain, count, stride)
        for k in range(count):
            x = load(at(plain, k * stride), size)
            penalties += rows.regularization[first + k] * dot(x, x)
            copy(row_pointer(factors, first + k), at(plain, k * stride), dimension)
    return losses, penalties, weights


@inlined
def _add_scaled(target: Pointer, source: Pointer, scale: float, start: int, end: int) -> None:
    """Add `scale * source` to `target`, over the registers that hold [start, end)."""
    for col in range(start // LANES * LANES, end, LANES):
        store(at(target, col), load(at(target, col), ONE) + scale * load(at(source, col), ONE))


@inlined
def _solve_system(
    a: Pointer, stride: int, dimension: int, width: int, floor: Pointer, x: Pointer
) -> None:
    """Write to `x` the solution of one system, by Cholesky and back substitution.

    `a` holds the system's upper triangle, with the right side as column `width`. It becomes R of
    `R^T R`, a tile of rows at a time. The right side is transformed along with it, so no forward
    substitution is needed. The rows of `a` are `stride` floats apart. There are `dimension`
    unknowns, and `width` is that number rounded up to whole LINEs.

    An unknown whose pivot is lost in rounding depends on the earlier ones and is set to zero, so a
    singular system gets a finite answer. `floor[k]` is scratch. It first holds the size at which
    pivot k counts as lost, and then `1 / R[k, k]`, or 0 if it was lost.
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
) -> tuple[float, float, float]:
    """Set `factors` to the exact solutions. Return the loss, regularization and extra weight.

    `gramian` is `[dimension, width]`, where `width` is the padded length of the rows of `fixed` and
    `factors` too. `scratch` holds zeros, in `width + 2 * GATHERED + 3` rows that are more than
    `width` and at least GATHERED long.
    """
    dimension, width = gramian.shape
    stride = scratch.shape[1]
    v, indices, values = pointer(fixed), pointer(rows.indices), pointer(rows.values)
    w0, last = rows.unobserved_weight, rows.indptr[-1] - 1
    # The scratch rows hold the system, GATHERED fixed factors, the same times their c_j, and then
    # one row each for c, the right side and `floor`.
    a = pointer(scratch)
    plain = at(a, width * stride)
    weighted = at(plain, GATHERED * stride)
    c = at(weighted, GATHERED * stride)
    right, floor = at(c, stride), at(c, 2 * stride)
    partial = floor  # They are never in use together.
    losses = penalties = weights = 0.0

    for i in range(len(rows.indptr) - 1):
        for k in range(dimension):
            for col in range(k // LANES * LANES, width, LANES):
                register = load(at(pointer(gramian), k * width + col), ONE)
                store(at(a, k * stride + col), w0 * register)
            a[k * stride + k] += rows.regularization[i]
            right[k] = 0
        for start in range(rows.indptr[i], rows.indptr[i + 1], GATHERED):
            count, cols = min(GATHERED, rows.indptr[i + 1] - start), at(indices, start)
            _weigh(c, rows, i, start, count)
            for col in range(0, width, LANES):  # Summing in two stages keeps a long row's digits.
                store(at(partial, col), zeros(ONE))
            for e in range(count):
                source = at(v, np.int64(cols[e]) * width)
                coming = at(v, np.int64(indices[min(start + e + GATHERED, last)]) * width)
                t = (w0 + c[e]) * values[start + e]
                losses += t * values[start + e]
                weights += c[e]
                for col in range(0, width, LANES):
                    prefetch(at(coming, col), ONE)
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
            # At the solution, the loss is that at zero minus `right . x`.
            losses -= np.float64(right[k]) * x[k]
            penalties += np.float64(rows.regularization[i]) * x[k] * x[k]
    return losses, penalties, weights
