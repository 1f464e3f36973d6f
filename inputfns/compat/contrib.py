"""Makes the modules of `tf.contrib` as they are imported.

No such files exist. `tensorflow_1.enable` puts `ContribFinder` first among Python's importers, and
it fills each module from the table in `contrib_names.py`. `tf.contrib.slim` mirrors `tf_slim`.
"""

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
    """Finds and makes `tensorflow.contrib` and every module below it.

    It also refuses `tensorflow.examples`, with a remedy.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "tensorflow.examples":
            raise AbsentModuleError(f"inputfns.compat cannot restore {name}.", REMEDIES["datasets"])
        is_ours = name == _ROOT or name.startswith(f"{_ROOT}.")
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec: ModuleSpec) -> types.ModuleType:
        """Return a module with all the names of its package, however deep its own path is.

        So `contrib.learn.python.learn.estimators` has the same names as `contrib.learn`. Each word
        of such a path must be listed for the package.
        """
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
        """Do nothing, since `create_module` has filled the module."""


def _slim(name: str, path: list[str]) -> types.ModuleType:
    """Return a module called `name`, with the members of the one at `path` below `tf_slim`."""
    source = ".".join(["tf_slim", *path])
    try:
        module = importlib.import_module(source)
    except ModuleNotFoundError as error:
        raise _absent(name) from error
    children = [each.name for each in pkgutil.iter_modules(getattr(module, "__path__", []))]
    members = {key: each for key, each in vars(module).items() if not key.startswith("__")}
    return module_of(name, members, _remedy_for, [*children, "python", "slim"])


def _public(source: str) -> dict[str, object]:
    """Return the members that a source in `PACKAGES` supplies, by name.

    "tensorflow:compat.v1.train: Checkpoint" gives only that class. Without ": " and names, a source
    gives all its public names.
    """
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
