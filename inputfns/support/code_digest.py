"""A digest of a function's code, which is the same in every process that runs that code."""

from __future__ import annotations

import dis
import functools
import hashlib
import inspect
import types
from collections.abc import Iterator

_PLAIN = (bool, int, float, str, bytes, type(None))


def code_digest(function: object) -> str:
    """Cover the code, the plain constants that it uses, and what it calls in its own module.

    Other objects, such as a tokenizer or a list, count only by their type.
    """
    module = getattr(getattr(function, "func", function), "__module__", None)
    return hashlib.sha256(repr(_description(function, module, set())).encode()).hexdigest()[:32]


def _description(value: object, module: str | None, seen: set[int]) -> object:
    def of(*parts: object) -> list[object]:
        return [_description(part, module, seen) for part in parts]

    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, tuple):
        return of(*value)
    if isinstance(value, frozenset):
        return sorted(of(*value), key=repr)
    if isinstance(value, types.CodeType):
        return of(value.co_code, value.co_names, value.co_consts)
    if isinstance(value, functools.partial):
        return of(value.func, value.args, *sorted(value.keywords.items()))
    if isinstance(value, types.MethodType):
        return of(value.__func__, value.__self__)
    if getattr(value, "__module__", None) != module or id(value) in seen:
        return getattr(value, "__qualname__", type(value).__qualname__)
    seen.add(id(value))
    if isinstance(value, types.FunctionType):
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        return of(value.__code__, defaults, *_outer_values(value))
    kind = value if isinstance(value, type) else type(value)
    return of(*filter(inspect.isfunction, vars(kind).values()))


def _outer_values(function: types.FunctionType) -> Iterator[object]:
    """Yield the globals and the closure's values that it reads. A counter that it sets is none."""
    instructions = list(_instructions(function.__code__))
    written = {
        each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_DEREF")
    }
    for name in dict.fromkeys(each.argval for each in instructions if each.opname == "LOAD_GLOBAL"):
        if name in function.__globals__ and name not in written:
            yield function.__globals__[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name not in written and cell != types.CellType():  # An empty cell has no contents.
            yield cell.cell_contents


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
