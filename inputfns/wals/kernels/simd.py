"""Vectors of float32 as Numba values, written as portable LLVM vector instructions.

A vector is a fixed number of pieces, each one register wide. Its size is part of its type, so a
whole row of factors can stay in registers. Kernels name a size with a tuple of that many zeros,
since a tuple's length is part of its type too. Memory is reached through raw pointers, which
carry neither reference counts nor checks for negative indices.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model


def _register_lanes() -> int:
    """Return the floats in a register of the processor that Numba compiles, and caches, for."""
    features = numba.config.CPU_FEATURES
    if features is None:
        try:
            features = binding.get_host_cpu_features().flatten()
        except RuntimeError:
            features = ""
    return 16 if "+avx512f" in features else 8


LANES = _register_lanes()
LINE = 16  # Floats in a cache line.
ONE = (0,)  # The size of a vector of one piece.

_INT = ir.IntType(32)
_REGISTER = ir.VectorType(ir.FloatType(), LANES)
_FUSE = ("contract",)


class Vector(types.Type):
    """The Numba type of `pieces * LANES` floats."""

    def __init__(self, registers: int) -> None:
        self.registers = registers
        super().__init__(f"Vector({registers})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.ArrayType(_REGISTER, vector.registers))


def _shuffle(builder: Any, a: Any, b: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT, len(lanes)), list(lanes)))


def _split(context: Any, builder: Any, value: Any, kind: Any, count: int) -> list[Any]:
    """Return a vector's pieces, or as many pieces filled with a number."""
    if isinstance(kind, Vector):
        return [builder.extract_value(value, i) for i in range(count)]
    number = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(_REGISTER(ir.Undefined), number, _INT(0))
    return [_shuffle(builder, first, first, [0] * LANES)] * count


def _address(builder: Any, base: Any, register: int) -> Any:
    return builder.bitcast(builder.gep(base, [_INT(register * LANES)]), _REGISTER.as_pointer())


def _products(context: Any, builder: Any, a: Any, b: Any, kind: Vector) -> Any:
    """Return one piece whose lanes add up to the dot product of two vectors."""
    pairs = zip(*(_split(context, builder, v, kind, kind.registers) for v in (a, b)), strict=True)
    total, *terms = (builder.fmul(x, y, flags=_FUSE) for x, y in pairs)
    for term in terms:
        total = builder.fadd(term, total, flags=_FUSE)
    return total


def _fold(builder: Any, register: Any, lanes: int, combine: Callable[[Any, Any], Any]) -> Any:
    """Combine a piece's halves until so many lanes are left."""
    while (count := register.type.count) > lanes:
        low = _shuffle(builder, register, register, range(count // 2))
        register = combine(low, _shuffle(builder, register, register, range(count // 2, count)))
    return register


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    """Return the address of a contiguous array, which the caller must keep alive."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return (types.CPointer(array.dtype)(array), emit) if array.layout == "C" else None


@intrinsic
def at(_: Any, base: Any, offset: Any) -> Any:
    """Return the address `offset` items past `base`."""
    return base(base, types.int64), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


@intrinsic
def load(_: Any, base: Any, size: Any) -> Any:
    """Read a vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        registers = [builder.load(_address(builder, args[0], i), align=4) for i in range(len(size))]
        return cgutils.pack_array(builder, registers)

    return Vector(len(size))(base, size), emit


@intrinsic
def store(_: Any, base: Any, vector: Any) -> Any:
    """Write a vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for i, register in enumerate(_split(context, builder, args[1], vector, vector.registers)):
            builder.store(register, _address(builder, args[0], i), align=4)

    return types.void(base, vector), emit


@intrinsic
def zeros(_: Any, size: Any) -> Any:
    """Return a vector of zeros."""
    return Vector(len(size))(size), lambda *_: ir.ArrayType(_REGISTER, len(size))(None)


@intrinsic
def dot(_: Any, a: Any, b: Any) -> Any:
    """Return the dot product of two vectors."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = _fold(builder, _products(context, builder, args[0], args[1], a), 1, builder.fadd)
        return builder.extract_element(total, _INT(0))

    return types.float32(a, a), emit


@intrinsic
def four_dots(_: Any, x: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return a piece that repeats (x.a, x.b, x.c, x.d). The four sums share their shuffles."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def merge(p: Any, q: Any, pattern: list[int], step: int) -> Any:
            lanes = [group + lane for group in range(0, LANES, 4) for lane in pattern]
            others = [lane + step for lane in lanes]
            return builder.fadd(_shuffle(builder, p, q, lanes), _shuffle(builder, p, q, others))

        sums = [_products(context, builder, args[0], each, x) for each in args[1:]]
        ab, cd = (merge(sums[i], sums[i + 1], [0, LANES, 1, LANES + 1], 2) for i in (0, 2))
        total = merge(ab, cd, [0, 1, LANES, LANES + 1], 2)
        for step in range(4, LANES // 2 + 1, 4):
            swapped = _shuffle(builder, total, total, [lane ^ step for lane in range(LANES)])
            total = builder.fadd(total, swapped)
        return cgutils.pack_array(builder, [total])

    return Vector(1)(x, x, x, x, x), emit


@intrinsic
def load_four(_: Any, base: Any) -> Any:
    """Read four floats into a piece that repeats them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(args[0], ir.VectorType(ir.FloatType(), 4).as_pointer())
        four = builder.load(address, align=4)
        register = _shuffle(builder, four, four, [lane % 4 for lane in range(LANES)])
        return cgutils.pack_array(builder, [register])

    return Vector(1)(base), emit


@intrinsic
def lane(_: Any, register: Any, index: Any) -> Any:
    """Return one float of a piece."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(builder.extract_value(args[0], 0), args[1])

    return types.float32(register, types.int32), emit


@intrinsic
def any_above(_: Any, register: Any, bound: Any) -> Any:
    """Return whether any float of a piece exceeds `bound`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bounds = _split(context, builder, args[1], bound, 1)[0]
        above = builder.fcmp_ordered(">", builder.extract_value(args[0], 0), bounds)
        mask = ir.IntType(LANES)
        return builder.icmp_unsigned("!=", builder.bitcast(above, mask), mask(0))

    return types.boolean(register, bound), emit


@intrinsic
def prefetch(_: Any, base: Any, size: Any) -> Any:
    """Start to bring a vector into the cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for register in range(0, len(size), LINE // LANES):
            address = builder.bitcast(_address(builder, args[0], register), cgutils.voidptr_t)
            builder.call(function, [address, _INT(0), _INT(3), _INT(1)])

    return types.void(base, size), emit


@intrinsic
def forget_loads(_: Any) -> Any:
    """Make the compiler read memory again, where keeping what it read would spill registers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    return types.void(), emit


def _define(operation: Any, instruction: str) -> None:
    """Give vectors an arithmetic operator. Either side may be a number."""

    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        result = a if isinstance(a, Vector) else b

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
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
