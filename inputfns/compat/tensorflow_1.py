"""Answers `import tensorflow` and `import keras` with TensorFlow 1's names, in the user's code.

TensorFlow, Keras, this package and other installed ones need today's names under the same module,
so the answer depends on who imports. Only `__import__` is told that.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import pathlib
import sys
import types
from collections.abc import Mapping, Sequence

import tensorflow as tf

from inputfns.compat import moved_names
from inputfns.compat.contrib import ContribFinder

_OWN_MODULES = ("compat", "contrib", "core", "python")  # These are not taken from compat.v1.


class _TensorFlow1(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        if name in _OWN_MODULES:
            return importlib.import_module(f"tensorflow.{name}")
        if name == "__all__":
            return [each for each in dir(self) if not each.startswith("_")]
        return getattr(tf if name.startswith("__") else tf.compat.v1, name)

    def __dir__(self) -> list[str]:
        return dir(tf.compat.v1)


@functools.cache
def enable() -> None:
    tf.compat.v1.disable_v2_behavior()
    moved_names.fill()
    sys.meta_path.insert(0, ContribFinder())
    old_names = {"tensorflow": _TensorFlow1("tensorflow"), "keras": tf.compat.v1.keras}
    usual = builtins.__import__

    def import_by_caller(
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> types.ModuleType:
        top, _, rest = name.partition(".")
        if top not in old_names or level or not globals or not _is_users(globals):
            return usual(name, globals, locals, fromlist or (), level)
        module = usual(_todays_name(top, rest), globals, locals, fromlist or (), level)
        return module if rest and fromlist else old_names[top]

    builtins.__import__ = import_by_caller


def _todays_name(top: str, rest: str) -> str:
    """Return the module to import for `top.rest`."""
    first = rest.partition(".")[0]
    if top == "keras":
        top = tf.compat.v1.keras.layers.__name__.removesuffix(".layers")
    elif rest.startswith("python.estimator"):
        top = "tensorflow_estimator"
    elif first in dir(tf.compat.v1) and first not in _OWN_MODULES:
        top = "tensorflow.compat.v1"
    return f"{top}.{rest}" if rest else top


def _is_users(importer: Mapping[str, object]) -> bool:
    """Code is the user's unless it is installed. The package that was run is theirs even so."""
    package = str(importer.get("__package__") or importer.get("__name__")).partition(".")[0]
    if package == "inputfns":
        return False
    main = getattr(sys.modules["__main__"], "__package__", None) or "__main__"
    folders = pathlib.PurePath(str(importer.get("__file__"))).parts
    is_installed = "site-packages" in folders or "dist-packages" in folders
    return not is_installed or package == main.partition(".")[0]
