"""Modules that we make, in which every name that is not given is an error with a remedy."""

from __future__ import annotations

import importlib
import types
from collections.abc import Callable, Collection, Mapping

from inputfns.errors import InputError


class AbsentNameError(InputError, AttributeError):
    """A name that cannot be restored. `hasattr` takes it for absent."""


class AbsentModuleError(InputError, ImportError):
    """It is no `ModuleNotFoundError`, whose message `from ... import` would replace."""


def module_of(
    name: str,
    members: Mapping[str, object],
    remedy_for: Callable[[str], str],
    children: Collection[str] = (),
) -> types.ModuleType:
    """`children` are its submodules, which are imported on first use."""

    def look_up(member: str) -> types.ModuleType:
        if member in children:
            return importlib.import_module(f"{name}.{member}")
        whole = f"{name}.{member}"
        raise AbsentNameError(f"inputfns.compat cannot restore {whole}.", remedy_for(whole))

    module = types.ModuleType(name)
    vars(module).update(members, __getattr__=look_up)
    return module
