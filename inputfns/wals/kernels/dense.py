"""Dense products. Unlike a BLAS's, their sums run in one order whatever the thread count.

That order is what makes the factors the same for any number of threads. A product is computed a
*tile* at a time: TILE rows of the result, whose sums stay in registers. Its right-hand matrix is
stored in *panels*: strips that are one cache line (LINE floats) wide, so that each is read in
order. The kernels read and write whole tiles and lines, and `aligned` makes arrays with the padding
for that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from inputfns.wals.kernels.jit import inlined, kernel
from inputfns.wals.kernels.simd import (
    LANES,
    LINE,
    ONE,
    Pointer,
    Size,
    at,
    half_of,
    load,
    load_apart,
    pointer,
    row_pointer,
    store,
    zeros,
)

TILE = 8  # Rows of a product that are summed at once.
BATCH = 64  # Rows that meet each panel in turn, while it is in the cache.
GRAMIAN_ROWS = 128  # Rows that `add_gramian` sums in float32, before it adds them to float64.
_LINE = (0,) * (LINE // LANES)  # The size of a vector of one LINE.
_TOGETHER = 2 if LANES == LINE else 1  # Panels whose sums fit the registers at once.
_TWO = (0, 0)  # The size of a vector of two registers.


def round_up(count: int, step: int) -> int:
    """Return the least multiple of `step` that holds `count`."""
    return -(-count // step) * step


def aligned(rows: int, cols: int, *, make: Callable[..., np.ndarray] = np.zeros) -> np.ndarray:
    """Return float32 zeros, rounded up to whole tiles, with each row on its own cache lines.

    So `aligned(10, 20)` has the shape (16, 32). With `make=np.empty` it is left unfilled.
    """
    rows, cols = round_up(rows, TILE), round_up(cols, LINE)
    memory = make(rows * cols + LINE, np.float32)
    # The number of floats before the first cache line begins.
    skip = -(memory.ctypes.data // 4) % LINE
    return memory[skip : skip + rows * cols].reshape(rows, cols)


def storage_of(corner: np.ndarray) -> np.ndarray:
    """Return the whole of an `aligned` array, given a view of its top left corner."""
    shape = (round_up(corner.shape[0], TILE), round_up(corner.shape[1], LINE))
    skip = (corner.ctypes.data - corner.base.ctypes.data) // 4  # type: ignore[union-attr]
    return np.asarray(corner.base)[skip : skip + shape[0] * shape[1]].reshape(shape)


def strided(rows: np.ndarray) -> np.ndarray:
    """Return the rows as writable float32, each row contiguous. They are copied only if need be."""
    if rows.dtype != np.float32 or rows.strides[1] != 4 or not rows.flags.writeable:
        return np.array(rows, np.float32, order="C")
    return rows


def padded(matrix: np.ndarray) -> np.ndarray:
    """Return a copy of the matrix in the corner of an `aligned` array."""
    result = aligned(*matrix.shape)
    result[: matrix.shape[0], : matrix.shape[1]] = matrix
    return result


@inlined
def _tile(
    a: Pointer, a_row: int, a_step: int, b: Pointer, b_step: int, count: int, gap: int, size: Size
) -> tuple:
    """Return TILE rows of a matrix product, each as a vector of `size`.

    Row i is the sum, over k below `count`, of the number `a[i * a_row + k * a_step]` times the
    vector at `b[k * b_step]`. Swapping `a_row` and `a_step` therefore transposes `a`. The registers
    of a vector of `b` lie `gap` floats apart, so they may come from two panels.
    """
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zeros(size)
    for _ in range(count):
        register = load_apart(b, gap, size)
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
        for register in _tile(at(a, top), 1, stride, at(b, col), stride, count, 0, ONE):
            store(target, load(target, ONE) + sign * register)
            target = at(target, stride)


@inlined
def _line_tile(a: Pointer, a_row: int, a_step: int, b: Pointer, b_step: int, count: int) -> tuple:
    """Return four rows of a product as `_tile` does, each a whole LINE wide.

    Where a LINE is two registers, this takes fewer loads than `_tile`.
    """
    s0 = s1 = s2 = s3 = zeros(_LINE)
    for _ in range(count):
        line = load(b, _LINE)
        s0 = s0 + a[0] * line
        s1 = s1 + a[a_row] * line
        s2 = s2 + a[2 * a_row] * line
        s3 = s3 + a[3 * a_row] * line
        a, b = at(a, a_step), at(b, b_step)
    return s0, s1, s2, s3


@inlined
def store_products(
    out: Pointer,
    out_row: int,
    a: Pointer,
    a_row: int,
    a_step: int,
    b: Pointer,
    count: int,
    gap: int,
    lines: int,
) -> None:
    """Write a part of the product of `a` and `b` to `out`: TILE rows, each `lines` LINEs wide.

    `b` has a panel of `count` rows for each of those LINEs, and the panels begin `gap` floats
    apart. Item (i, k) of `a` is `a[i * a_row + k * a_step]`. The rows of `out` are `out_row` floats
    apart.
    """
    for line in range(0, lines, _TOGETHER):
        target, panel = at(out, line * LINE), at(b, line * gap)
        if LANES < LINE:
            for top in range(0, TILE, 4):
                for sums in _line_tile(at(a, top * a_row), a_row, a_step, panel, LINE, count):
                    store(target, sums)
                    target = at(target, out_row)
        elif line + 1 < lines:
            for pair in _tile(a, a_row, a_step, panel, LINE, count, gap, _TWO):
                store(target, pair)
                target = at(target, out_row)
        else:
            for register in _tile(a, a_row, a_step, panel, LINE, count, gap, ONE):
                store(target, register)
                target = at(target, out_row)


class Panels(NamedTuple):
    """A matrix, cut into columns that are a LINE wide, which `multiply` reads in order."""

    values: np.ndarray  # [panels, rows, LINE]
    bounds: np.ndarray  # [panels, 2]: the start and stop of the rows that are not all zero.


def panels_of(matrix: np.ndarray) -> Panels:
    """Return the matrix as panels. Their bounds let a product skip the zeros of a triangle."""
    count, lines = len(matrix), round_up(matrix.shape[1], LINE) // LINE
    values = aligned(lines * count, LINE)[: lines * count].reshape(lines, count, LINE)
    values[:] = padded(matrix)[:count].reshape(count, lines, LINE).swapaxes(0, 1)
    is_used = np.asarray(values.any(axis=2))
    return Panels(values, np.stack([is_used.argmax(1), count - is_used[:, ::-1].argmax(1)], 1))


@inlined
def multiply_batch(a: Pointer, panels: Panels, out: Pointer, count: int, stride: int) -> None:
    """Set `out` to `count` rows of `a` times the matrix in `panels`.

    The rows of `a` and of `out` are `stride` floats apart, and both have room for whole tiles.
    """
    lines, inner, _ = panels.values.shape
    for line in range(0, lines, _TOGETHER):
        last = min(line + _TOGETHER, lines) - 1
        # These panels are zero outside the `depth` rows from `start` on.
        start = min(panels.bounds[line, 0], panels.bounds[last, 0])
        depth = max(panels.bounds[line, 1], panels.bounds[last, 1]) - start
        panel, gap = at(pointer(panels.values), (line * inner + start) * LINE), inner * LINE
        for top in range(0, count, TILE):
            target, a_tile = at(out, top * stride + line * LINE), at(a, top * stride + start)
            store_products(target, stride, a_tile, stride, 1, panel, depth, gap, last + 1 - line)


def batch_scratch(dimension: int) -> np.ndarray:
    """Return room for two batches. A spare LINE keeps their rows out of each other's cache sets."""
    return aligned(2 * BATCH, dimension + LINE)


@kernel
def multiply(a: np.ndarray, panels: Panels, out: np.ndarray, scratch: np.ndarray) -> None:
    """Set `out` to `a` times the matrix in `panels`.

    `a` and `out` may be one array, and have any strides between rows. `scratch` is a
    `batch_scratch`: each batch is copied to its first half, and multiplied into the second.
    """
    stride, batch = scratch.shape[1], pointer(scratch)
    product = at(batch, BATCH * stride)
    for first in range(0, len(a), BATCH):
        count = min(BATCH, len(a) - first)
        for row in range(count):
            copy(at(batch, row * stride), row_pointer(a, first + row), panels.values.shape[1])
        multiply_batch(batch, panels, product, count, stride)
        for row in range(count):
            copy(row_pointer(out, first + row), at(product, row * stride), out.shape[1])


@inlined
def copy(target: Pointer, source: Pointer, count: int) -> None:
    """Copy exactly `count` floats: whole LINEs as vectors, and the rest one by one."""
    whole = count // LINE * LINE
    for col in range(0, whole, LINE):
        store(at(target, col), load(at(source, col), _LINE))
    for col in range(whole, count):
        target[col] = source[col]


@kernel
def add_gramian(a: np.ndarray, out: np.ndarray, scratch: np.ndarray) -> None:
    """Add `a.T @ a` to the upper triangle of `out`, which is float64, square and of whole LINEs.

    Only the sums over GRAMIAN_ROWS rows are float32. So cutting `a` at multiples of that changes no
    digit that float32 has. `scratch` is `aligned` zeros, with GRAMIAN_ROWS + TILE rows as wide as
    `out`. Its first part takes those rows of `a` as panels, and the rest a tile of their product.
    """
    width, dimension, panels = len(out), a.shape[1], pointer(scratch)
    sums = at(panels, GRAMIAN_ROWS * width)
    for first in range(0, len(a), GRAMIAN_ROWS):
        count = min(GRAMIAN_ROWS, len(a) - first)
        for row in range(count):
            source = row_pointer(a, first + row)
            for col in range(0, dimension, LINE):
                target = at(panels, col * GRAMIAN_ROWS + row * LINE)
                copy(target, at(source, col), min(LINE, dimension - col))
        # The tile of the rows from `top` on is computed from `left`, the LINE of its diagonal.
        for top in range(0, width, TILE):
            left = top // LINE * LINE
            tile_columns = at(panels, left * GRAMIAN_ROWS + top - left)
            others, gap = at(panels, left * GRAMIAN_ROWS), LINE * GRAMIAN_ROWS
            lines = (width - left) // LINE
            store_products(at(sums, left), width, tile_columns, 1, LINE, others, count, gap, lines)
            for row in range(TILE):
                target, source = at(pointer(out), (top + row) * width), at(sums, row * width)
                for col in range(left, width):
                    target[col] += source[col]


@kernel
def round_to_halves(matrix: np.ndarray, out: np.ndarray) -> None:
    """Write `matrix` to `out` as float16, seen as uint16, by the processor's own instruction."""
    for row in range(len(matrix)):
        for col in range(matrix.shape[1]):
            out[row, col] = half_of(matrix[row, col])
