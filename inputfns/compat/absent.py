"""Makes stand-ins for old modules, in which a missing name raises an error with a remedy.

The errors are also an `AttributeError` or an `ImportError`, so a program that tests for a name
still finds it absent.
"""

from __future__ import annotations

import importlib
import types
from collections.abc import Callable, Collection, Mapping

from inputfns.errors import InputError


class AbsentNameError(InputError, AttributeError):
    """A name that cannot be restored. `hasattr` takes it for absent."""


class AbsentModuleError(InputError, ImportError):
    """A module that cannot be restored.

    It is no `ModuleNotFoundError`, since `from ... import` would replace the message of one.
    """


def module_of(
    name: str,
    members: Mapping[str, object],
    remedy_for: Callable[[str], str],
    children: Collection[str] = (),
) -> types.ModuleType:
    """Return a new module that has these members.

    `children` names its submodules, which are imported on first use. Any other name raises an
    `AbsentNameError`, with the remedy that `remedy_for` gives for its whole dotted name.
    """

    def look_up(member: str) -> types.ModuleType:
        if member in children:
            return importlib.import_module(f"{name}.{member}")
        whole = f"{name}.{member}"
        raise AbsentNameError(f"inputfns.compat cannot restore {whole}.", remedy_for(whole))

    module = types.ModuleType(name)
    vars(module).update(members, __getattr__=look_up)
    return module
