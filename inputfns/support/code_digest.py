"""A digest of a function's code, which is the same in every process that runs that code.

A keyed cache stores it, to notice that the user's function has been edited since. It goes by
bytecode and constants, so file names, line numbers and comments do not count. A docstring is a
constant, and does.
"""

from __future__ import annotations

import dis
import functools
import hashlib
import inspect
import types
from collections.abc import Iterator

_PLAIN = (bool, int, float, str, bytes, type(None))


def code_digest(function: object) -> str:
    """Return a digest of the code, the plain constants that it uses, and what it calls.

    Calls are followed only within the function's own module. A function or class from elsewhere
    counts only by its name, and an object such as a tokenizer or a list only by its type.
    """
    module = getattr(getattr(function, "func", function), "__module__", None)
    return hashlib.sha256(repr(_description(function, module, set())).encode()).hexdigest()[:32]


def _description(value: object, module: str | None, seen: set[int]) -> object:
    """Return nested lists of plain values that describe `value`, and whose `repr` is stable.

    A function of `module` is described by its code, its defaults and the outer values that it
    reads. A class of `module`, or an instance, is described by its methods. What comes from another
    module counts only by its name or its type's. So does what was `seen` before, which ends
    recursion.
    """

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
    """Yield the values of the globals and the closure's variables that the function reads.

    One that it also assigns, such as a counter, is state rather than code, and is left out.
    """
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
    """Yield the instructions of the code, and of all functions that are defined inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
