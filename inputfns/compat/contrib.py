"""Makes the modules of `tf.contrib` as they are imported."""

from __future__ import annotations

import importlib
import importlib.abc
import pkgutil
import re
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec

from inputfns.compat.absent import AbsentModuleError, module_of
from inputfns.compat.contrib_names import PACKAGES, REMEDIES

_ROOT = "tensorflow.contrib"


class ContribFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "tensorflow.examples":
            raise AbsentModuleError(f"inputfns.compat cannot restore {name}.", REMEDIES["datasets"])
        is_ours = name == _ROOT or name.startswith(f"{_ROOT}.")
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec: ModuleSpec) -> types.ModuleType:
        if spec.name == _ROOT:
            return module_of(_ROOT, {}, _remedy_for, [*PACKAGES, "slim"])
        package, *below = spec.name.split(".")[2:]
        if package == "slim":
            return _slim(spec.name, [each for each in below if each not in ("python", "slim")])
        sources, words = PACKAGES.get(package, ([], ""))
        if not sources or not set(below) <= set(words.split()):
            raise _absent(spec.name)
        members = {name: each for source in sources for name, each in _public(source).items()}
        return module_of(spec.name, members, _remedy_for, words.split())

    def exec_module(self, module: types.ModuleType) -> None:
        """`create_module` has filled it."""


def _slim(name: str, path: list[str]) -> types.ModuleType:
    source = ".".join(["tf_slim", *path])
    try:
        module = importlib.import_module(source)
    except ModuleNotFoundError as error:
        raise _absent(name) from error
    children = [each.name for each in pkgutil.iter_modules(getattr(module, "__path__", []))]
    members = {key: each for key, each in vars(module).items() if not key.startswith("__")}
    return module_of(name, members, _remedy_for, [*children, "python", "slim"])


def _public(source: str) -> dict[str, object]:
    path, _, chosen = source.partition(": ")
    module = pkgutil.resolve_name(path)
    if chosen:  # Some names are not in every release of TensorFlow.
        return {name: getattr(module, name) for name in chosen.split() if hasattr(module, name)}
    names = getattr(module, "__all__", None) or [
        name
        for name, each in vars(module).items()
        if not name.startswith("_") and not isinstance(each, types.ModuleType)
    ]
    return {name: getattr(module, name) for name in names}


def _absent(name: str) -> AbsentModuleError:
    return AbsentModuleError(f"inputfns.compat cannot restore {name}.", _remedy_for(name))


def _remedy_for(name: str) -> str:
    return next(remedy for pattern, remedy in REMEDIES.items() if re.search(pattern, name))
