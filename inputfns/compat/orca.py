"""Makes the modules of `zoo.orca` and `bigdl.orca` as they are imported, unless real ones exist.

`install` calls `enable`, which only adds an importer. The modules that hold Orca's names are loaded
when a program first imports them.
"""

from __future__ import annotations

import importlib
import importlib.abc
import sys
import types
from collections.abc import Sequence
from importlib.machinery import ModuleSpec

from inputfns.compat.absent import AbsentModuleError, module_of

_CONTEXT, _READERS = "inputfns.compat.orca_context", "read_csv read_json read_parquet"
# For each path below `zoo` or `bigdl`: the module of ours to take names from, and which names.
_MODULES = {
    "": ("", ""),
    "orca": (_CONTEXT, "OrcaContext init_orca_context stop_orca_context"),
    "orca.common": (_CONTEXT, "OrcaContext init_orca_context stop_orca_context"),
    "orca.data": ("inputfns.compat.orca_data", "SharedValue SparkXShards XShards"),
    "orca.data.shard": ("inputfns.compat.orca_data", "SharedValue SparkXShards XShards"),
    "orca.data.pandas": ("inputfns.shards", _READERS),
    "orca.data.pandas.preprocessing": ("inputfns.shards", _READERS),
    "orca.learn": ("", ""),
    "orca.learn.tf": ("inputfns.compat.orca_estimator", "Estimator"),
    "orca.learn.tf.estimator": ("inputfns.compat.orca_estimator", "Estimator"),
    "orca.learn.trigger": ("inputfns.compat.orca_estimator", "EveryEpoch SeveralIteration"),
}
_REMEDY = (
    "Of Orca, only its context, its pandas shards and Estimator.from_graph remain. For the rest, "
    "install the real package, which is then left alone."
)


class OrcaFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Finds and makes Orca's modules.

    It is the last of Python's importers, so a real package called `zoo` or `bigdl` is found first.
    It then leaves that package's submodules alone too.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> ModuleSpec | None:
        top, _, below = name.partition(".")
        if top not in ("zoo", "bigdl"):
            return None
        if below and getattr(sys.modules[top].__spec__, "loader", None) is not self:
            return None
        if below not in _MODULES:
            raise AbsentModuleError(f"inputfns.compat cannot restore {name}.", _REMEDY)
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: ModuleSpec) -> types.ModuleType:
        below = spec.name.partition(".")[2]
        source, names = _MODULES[below]
        members = {name: getattr(importlib.import_module(source), name) for name in names.split()}
        paths = [each.rpartition(".") for each in _MODULES if each]
        children = [child for parent, _, child in paths if parent == below]
        return module_of(spec.name, members, lambda _: _REMEDY, children)

    def exec_module(self, module: types.ModuleType) -> None:
        """Do nothing, since `create_module` has filled the module."""


def enable() -> None:
    if not any(isinstance(each, OrcaFinder) for each in sys.meta_path):
        sys.meta_path.append(OrcaFinder())
