"""Vectors of float32 as Numba values, written as portable LLVM vector instructions.

A vector is a fixed number of registers. That number is part of its type, so a whole row of factors
can stay in registers. Memory is reached through raw pointers, which carry neither reference counts
nor checks for negative indices.

An intrinsic runs at compile time. It gets the Numba types of its arguments, and returns its
signature and the function that emits its instructions.

In this package a *lane* is one float of a register, and has nothing to do with the lanes of an
input pipeline. A *size* is a tuple with a zero for each register: with 8 lanes, `load(p, (0, 0))`
reads 16 floats. Numba compiles a function again for each length of tuple, so the loops over
registers here are unrolled at compile time.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, overload, register_model

Pointer: TypeAlias = types.CPointer
Four: TypeAlias = tuple[Pointer, Pointer, Pointer, Pointer]
Size: TypeAlias = tuple[int, ...]  # A zero for each register: a tuple's length is part of its type.
Builder: TypeAlias = ir.IRBuilder
Values: TypeAlias = Sequence[ir.Value]
Intrinsic: TypeAlias = tuple[Signature, Callable[..., ir.Value | None]]


def _processor_features() -> str:
    """Return the features, such as "+f16c", of the processor that Numba compiles for."""
    if numba.config.CPU_FEATURES is not None:
        return str(numba.config.CPU_FEATURES)
    try:
        return str(binding.get_host_cpu_features().flatten())
    except RuntimeError:
        return ""


LANES = 16 if "+avx512f" in _processor_features() else 8  # Floats in a register.
HAS_HALVES = "+f16c" in _processor_features()
"""Whether the processor converts float16. Numba lacks that type, so it is passed as uint16."""
LINE = 16  # Floats in a cache line.
AHEAD = 32  # How many lookups before its use a scattered address is fetched.
ONE = (0,)  # The size of a vector of one register.

_INT, _LONG = ir.IntType(32), ir.IntType(64)
_REGISTER = ir.VectorType(ir.FloatType(), LANES)
_FUSE = ("contract",)  # Lets LLVM fuse a multiplication and an addition into one instruction.


class Vector(types.Type):
    """The Numba type of `registers * LANES` floats."""

    def __init__(self, registers: int) -> None:
        self.registers = registers
        super().__init__(f"Vector({registers})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: numba.core.datamodel.DataModelManager, vector: Vector) -> None:
        super().__init__(manager, vector, ir.ArrayType(_REGISTER, vector.registers))


def _shuffle(builder: Builder, a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """Return the floats at these lanes of `a` and `b`, where those of `b` are numbered after."""
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT, len(lanes)), list(lanes)))


def _split(
    context: BaseContext, builder: Builder, value: ir.Value, kind: types.Type, count: int
) -> Values:
    """Return a vector's registers or, for a plain number, `count` registers filled with it."""
    if isinstance(kind, Vector):
        return [builder.extract_value(value, i) for i in range(count)]
    number = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(_REGISTER(ir.Undefined), number, _INT(0))
    return [_shuffle(builder, first, first, [0] * LANES)] * count


def _address(builder: Builder, base: ir.Value, register: int) -> ir.Value:
    """Return the address of the vector's register of this number, counting from `base`."""
    return builder.bitcast(builder.gep(base, [_INT(register * LANES)]), _REGISTER.as_pointer())


def _holds_halves(base: ir.Value) -> bool:
    return bool(base.type.pointee == ir.IntType(16))


def _read(builder: Builder, base: ir.Value, register: int) -> ir.Value:
    """Load the register of this number from the vector at `base`, of float32 or float16."""
    if not _holds_halves(base):
        return builder.load(_address(builder, base, register), align=4)
    halves = ir.VectorType(ir.HalfType(), LANES).as_pointer()
    address = builder.bitcast(_address(builder, base, register), halves)
    return builder.fpext(builder.load(address, align=2), _REGISTER)


def _fetch(builder: Builder, base: ir.Value, register: int) -> None:
    """Start to bring a register's cache line into the cache, if it is the first of that line."""
    if register * LANES % (2 * LINE if _holds_halves(base) else LINE) == 0:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        address = builder.bitcast(_address(builder, base, register), cgutils.voidptr_t)
        # The three numbers mean: for reading, into every level of the cache, as data.
        builder.call(function, [address, _INT(0), _INT(3), _INT(1)])


def _products(
    context: BaseContext, builder: Builder, a: ir.Value, b: ir.Value, kind: Vector
) -> ir.Value:
    """Return one register whose lanes add up to the dot product of two vectors."""
    pairs = zip(*(_split(context, builder, v, kind, kind.registers) for v in (a, b)), strict=True)
    total, *terms = (builder.fmul(x, y, flags=_FUSE) for x, y in pairs)
    for term in terms:
        total = builder.fadd(term, total, flags=_FUSE)
    return total


def _sum_lanes(builder: Builder, register: ir.Value) -> ir.Value:
    """Return the sum of a register's floats, by adding its halves until one lane is left."""
    while (count := register.type.count) > 1:
        low = _shuffle(builder, register, register, range(count // 2))
        high = _shuffle(builder, register, register, range(count // 2, count))
        register = builder.fadd(low, high)
    return builder.extract_element(register, _INT(0))


@intrinsic
def pointer(_: Context, array: types.Array) -> Intrinsic | None:
    """Return the address of a contiguous array, which the caller must keep alive."""

    def emit(context: BaseContext, builder: Builder, _: Signature, args: Values) -> ir.Value:
        return context.make_array(array)(context, builder, args[0]).data

    return (types.CPointer(array.dtype)(array), emit) if array.layout == "C" else None


@intrinsic
def row_pointer(_: Context, array: types.Array, row: types.Integer) -> Intrinsic:
    """Return the address of a row of a matrix, whose items must be contiguous."""

    def emit(context: BaseContext, builder: Builder, _: Signature, args: Values) -> ir.Value:
        matrix = context.make_array(array)(context, builder, args[0])
        step = builder.mul(builder.extract_value(matrix.strides, 0), args[1])
        return cgutils.pointer_add(builder, matrix.data, step)

    return types.CPointer(array.dtype)(array, types.int64), emit


@intrinsic
def at(_: Context, base: Pointer, offset: types.Integer) -> Intrinsic:
    """Return the address `offset` items past `base`."""
    return base(base, types.int64), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


@intrinsic
def load(_: Context, base: Pointer, size: types.UniTuple) -> Intrinsic:
    """Read a vector of `size` from float32, or from float16 if `base` points to uint16."""

    def emit(context: BaseContext, builder: Builder, _: Signature, args: Values) -> ir.Value:
        registers = [_read(builder, args[0], i) for i in range(len(size))]
        return cgutils.pack_array(builder, registers)

    return Vector(len(size))(base, size), emit


@intrinsic
def load_first(_: Context, base: Pointer, count: types.Integer) -> Intrinsic:
    """Read a whole register, and put zeros in place of all but its first `count` floats."""

    def emit(context: BaseContext, builder: Builder, _: Signature, args: Values) -> ir.Value:
        counts = ir.VectorType(_INT, LANES)
        first = builder.insert_element(counts(ir.Undefined), args[1], _INT(0))
        limits = _shuffle(builder, first, first, [0] * LANES)
        is_kept = builder.icmp_signed("<", counts(list(range(LANES))), limits)
        register = builder.load(_address(builder, args[0], 0), align=4)
        return cgutils.pack_array(builder, [builder.select(is_kept, register, _REGISTER(None))])

    return Vector(1)(base, types.int32), emit


@intrinsic
def load_apart(_: Context, base: Pointer, gap: types.Integer, size: types.UniTuple) -> Intrinsic:
    """Read a vector whose registers begin `gap` floats apart.

    `dense.py` stores a matrix in panels of columns, and uses this to read one row of two panels as
    a single vector.
    """

    def emit(context: BaseContext, builder: Builder, _: Signature, args: Values) -> ir.Value:
        starts = (builder.gep(args[0], [builder.mul(args[1], _LONG(i))]) for i in range(len(size)))
        registers = [builder.load(_address(builder, each, 0), align=4) for each in starts]
        return cgutils.pack_array(builder, registers)

    return Vector(len(size))(base, types.int64, size), emit


@intrinsic
def store(_: Context, base: Pointer, vector: Vector) -> Intrinsic:
    """Write a vector."""

    def emit(context: BaseContext, builder: Builder, _: Signature, args: Values) -> None:
        for i, register in enumerate(_split(context, builder, args[1], vector, vector.registers)):
            builder.store(register, _address(builder, args[0], i), align=4)

    return types.void(base, vector), emit


@intrinsic
def half_of(_: Context, number: types.Float) -> Intrinsic:
    """Return the bits of the nearest float16."""

    def emit(context: BaseContext, builder: Builder, _: Signature, args: Values) -> ir.Value:
        return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), ir.IntType(16))

    return types.uint16(types.float32), emit


@intrinsic
def zeros(_: Context, size: types.UniTuple) -> Intrinsic:
    """Return a vector of zeros."""
    return Vector(len(size))(size), lambda *_: ir.ArrayType(_REGISTER, len(size))(None)


@intrinsic
def dot(_: Context, a: Vector, b: Vector) -> Intrinsic:
    """Return the dot product of two vectors."""

    def emit(context: BaseContext, builder: Builder, _: Signature, args: Values) -> ir.Value:
        return _sum_lanes(builder, _products(context, builder, args[0], args[1], a))

    return types.float32(a, a), emit


@intrinsic
def four_dots(_: Context, x: Vector, four: Four) -> Intrinsic:
    """Return the dot products of `x` with the vectors at four addresses, in one register.

    If the products are a, b, c and d, a register of 8 lanes holds `[a, b, c, d, a, b, c, d]`. That
    is also the layout of `load_four`. Adding up the lanes of all four products together takes fewer
    shuffles than four calls of `dot`.
    """

    def emit(context: BaseContext, builder: Builder, _: Signature, args: Values) -> ir.Value:
        # A long sum is split in two, so that an addition need not wait for the one before it.
        chains = 2 if x.registers > 8 else 1
        bases = cgutils.unpack_tuple(builder, args[1])
        partial: dict[tuple[int, int], ir.Value] = {}
        for i, x_register in enumerate(_split(context, builder, args[0], x, x.registers)):
            for which, base in enumerate(bases):
                term = builder.fmul(x_register, _read(builder, base, i), flags=_FUSE)
                before = partial.get(key := (which, i % chains))
                partial[key] = term if before is None else builder.fadd(term, before, flags=_FUSE)
        sums = [partial[which, 0] for which in range(4)]
        if chains == 2:
            sums = [builder.fadd(each, partial[which, 1]) for which, each in enumerate(sums)]

        def merge(p: ir.Value, q: ir.Value, pattern: list[int], step: int) -> ir.Value:
            """Return the lanes of p and q that `pattern` picks, plus those `step` further on."""
            lanes = [group + lane for group in range(0, LANES, 4) for lane in pattern]
            others = [lane + step for lane in lanes]
            return builder.fadd(_shuffle(builder, p, q, lanes), _shuffle(builder, p, q, others))

        # Each group of four lanes gets its share of [a, b, a, b] and of [c, d, c, d], and then of
        # [a, b, c, d]. The loop adds the groups together.
        ab, cd = (merge(sums[i], sums[i + 1], [0, LANES, 1, LANES + 1], 2) for i in (0, 2))
        total = merge(ab, cd, [0, 1, LANES, LANES + 1], 2)
        for step in range(4, LANES // 2 + 1, 4):
            swapped = _shuffle(builder, total, total, [lane ^ step for lane in range(LANES)])
            total = builder.fadd(total, swapped)
        return cgutils.pack_array(builder, [total])

    return Vector(1)(x, four), emit


@intrinsic
def add_four(
    _: Context, total: Pointer, scales: Pointer, four: Four, coming: Four, size: types.UniTuple
) -> Intrinsic:
    """Add the vectors at four addresses, each times its scale, to `total`.

    `coming` has the addresses of four vectors that a later call will read. They are prefetched
    between the additions, since a burst of fetches would stall.
    """

    def emit(context: BaseContext, builder: Builder, _: Signature, args: Values) -> None:
        numbers = [builder.load(builder.gep(args[1], [_INT(i)])) for i in range(4)]
        factors = [_split(context, builder, each, types.float32, 1)[0] for each in numbers]
        bases, coming_bases = (cgutils.unpack_tuple(builder, each) for each in args[2:4])
        for i in range(len(size)):
            sums = builder.load(target := _address(builder, args[0], i), align=4)
            for factor, base, coming_base in zip(factors, bases, coming_bases, strict=True):
                _fetch(builder, coming_base, i)
                register = _read(builder, base, i)
                sums = builder.fadd(builder.fmul(factor, register, flags=_FUSE), sums, flags=_FUSE)
            builder.store(sums, target, align=4)

    return types.void(total, scales, four, coming, size), emit


@intrinsic
def load_four(_: Context, base: Pointer) -> Intrinsic:
    """Read four floats into a register that repeats them."""

    def emit(context: BaseContext, builder: Builder, _: Signature, args: Values) -> ir.Value:
        address = builder.bitcast(args[0], ir.VectorType(ir.FloatType(), 4).as_pointer())
        four = builder.load(address, align=4)
        register = _shuffle(builder, four, four, [lane % 4 for lane in range(LANES)])
        return cgutils.pack_array(builder, [register])

    return Vector(1)(base), emit


@intrinsic
def any_from(_: Context, register: Vector, bound: types.Float) -> Intrinsic:
    """Return whether any float of a register reaches `bound`."""

    def emit(context: BaseContext, builder: Builder, _: Signature, args: Values) -> ir.Value:
        bounds = _split(context, builder, args[1], bound, 1)[0]
        above = builder.fcmp_ordered(">=", builder.extract_value(args[0], 0), bounds)
        mask = ir.IntType(LANES)
        return builder.icmp_unsigned("!=", builder.bitcast(above, mask), mask(0))

    return types.boolean(register, bound), emit


@intrinsic
def prefetch(_: Context, base: Pointer, size: types.UniTuple) -> Intrinsic:
    """Start to bring a vector into the cache."""

    def emit(context: BaseContext, builder: Builder, _: Signature, args: Values) -> None:
        for register in range(len(size)):
            _fetch(builder, args[0], register)

    return types.void(base, size), emit


def _define(operation: Callable[..., object], instruction: str) -> None:
    """Give vectors an arithmetic operator. Either side may be a number.

    `instruction` is the LLVM instruction that does `operation` for one register.
    """

    @intrinsic
    def apply(_: Context, a: types.Type, b: types.Type) -> Intrinsic:
        result = a if isinstance(a, Vector) else b

        def emit(context: BaseContext, builder: Builder, _: Signature, args: Values) -> ir.Value:
            left = _split(context, builder, args[0], a, result.registers)
            right = _split(context, builder, args[1], b, result.registers)
            pairs = zip(left, right, strict=True)
            registers = [getattr(builder, instruction)(x, y, flags=_FUSE) for x, y in pairs]
            return cgutils.pack_array(builder, registers)

        return result(a, b), emit

    def choose(a, b):  # type: ignore[no-untyped-def]  # Numba wants the lambda's very signature.
        if isinstance(a, Vector) or isinstance(b, Vector):
            return lambda a, b: apply(a, b)
        return None

    overload(operation, jit_options={"forceinline": True})(choose)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
