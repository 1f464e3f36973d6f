"""Dense products. Unlike a BLAS's, their sums run in one order whatever the thread count."""

from __future__ import annotations

import numpy as np

from inputfns.wals.kernels.jit import inlined, kernel
from inputfns.wals.kernels.simd import LANES, LINE, ONE, Pointer, at, load, pointer, store, zeros

TILE = 8  # Rows of a product that are summed at once.


def round_up(count: int, step: int) -> int:
    """Return the least multiple of `step` that holds `count`."""
    return -(-count // step) * step


def aligned(rows: int, cols: int) -> np.ndarray:
    """Return float32 zeros, rounded up to whole tiles, with each row on its own cache lines."""
    rows, cols = round_up(rows, TILE), round_up(cols, LINE)
    memory = np.zeros(rows * cols + LINE, np.float32)
    skip = -(memory.ctypes.data // 4) % LINE
    return memory[skip : skip + rows * cols].reshape(rows, cols)


def aligned_copy(matrix: np.ndarray) -> np.ndarray:
    """Return a copy of the same shape, which is a view of the corner of an `aligned` array."""
    return padded(matrix)[: matrix.shape[0], : matrix.shape[1]]


def storage_of(corner: np.ndarray) -> np.ndarray:
    """Return the whole of an `aligned` array, given a view of its corner."""
    shape = (round_up(corner.shape[0], TILE), round_up(corner.shape[1], LINE))
    skip = (corner.ctypes.data - corner.base.ctypes.data) // 4  # type: ignore[union-attr]
    return np.asarray(corner.base)[skip : skip + shape[0] * shape[1]].reshape(shape)


def padded(matrix: np.ndarray) -> np.ndarray:
    """Return a copy of the matrix in the corner of an `aligned` array."""
    result = aligned(*matrix.shape)
    result[: matrix.shape[0], : matrix.shape[1]] = matrix
    return result


@inlined
def tile(a: Pointer, a_row: int, a_step: int, b: Pointer, b_step: int, count: int) -> tuple:
    """Return TILE registers. The i-th sums `a[i * a_row + k * a_step] * b[k * b_step:]` over k."""
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zeros(ONE)
    for _ in range(count):
        register = load(b, ONE)
        s0 = s0 + a[0] * register
        s1 = s1 + a[a_row] * register
        s2 = s2 + a[2 * a_row] * register
        s3 = s3 + a[3 * a_row] * register
        s4 = s4 + a[4 * a_row] * register
        s5 = s5 + a[5 * a_row] * register
        s6 = s6 + a[6 * a_row] * register
        s7 = s7 + a[7 * a_row] * register
        a, b = at(a, a_step), at(b, b_step)
    return s0, s1, s2, s3, s4, s5, s6, s7


@inlined
def add_outer_products(
    out: Pointer, a: Pointer, b: Pointer, stride: int, count: int, top: int, end: int, sign: float
) -> None:
    """Add `sign * a[:count].T @ b[:count]` to rows [top, top + TILE) of `out`.

    Only the registers from the diagonal to column `end` are touched. All three share `stride`.
    """
    for col in range(top // LANES * LANES, end, LANES):
        target = at(out, top * stride + col)
        for register in tile(at(a, top), 1, stride, at(b, col), stride, count):
            store(target, load(target, ONE) + sign * register)
            target = at(target, stride)


@kernel
def multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """Set `out` to `a[:, :len(b)] @ b`. It must hold whole tiles and whole registers."""
    inner, width = b.shape
    for top in range(0, len(out), TILE):
        rows = at(pointer(a), top * a.shape[1])
        for col in range(0, width, LANES):
            target = at(pointer(out), top * width + col)
            for register in tile(rows, a.shape[1], 1, at(pointer(b), col), width, inner):
                store(target, register)
                target = at(target, width)


@kernel
def add_gramian(a: np.ndarray, out: np.ndarray) -> None:
    """Add `a.T @ a` to the upper triangle of `out`. Both are `aligned`."""
    count, width = a.shape
    for start in range(0, count, 64):
        rows, num_rows = at(pointer(a), start * width), min(64, count - start)
        for top in range(0, width, TILE):
            add_outer_products(pointer(out), rows, rows, width, num_rows, top, width, 1)
