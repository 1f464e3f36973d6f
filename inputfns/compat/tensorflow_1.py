"""Answers `import tensorflow` and `import keras` with TensorFlow 1's names, in the user's code.

TensorFlow, Keras, this package and other installed ones need today's names under the same module
name, so the answer must depend on who imports. Only `builtins.__import__` is told who that is, so
it is replaced, and `sys.modules` keeps the real modules. `importlib.import_module` does not go
through `__import__`, and so always gives today's names.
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
    """What the user's code gets as `tensorflow`: a view of `tf.compat.v1`, with `contrib`."""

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
    """Turn on TensorFlow 1's behaviour and names, for the rest of the process. It acts once."""
    tf.compat.v1.disable_v2_behavior()
    moved_names.fill()
    sys.meta_path.insert(0, ContribFinder())
    # What the user's code gets for each top package.
    old_packages = {"tensorflow": _TensorFlow1("tensorflow"), "keras": tf.compat.v1.keras}
    real_import = builtins.__import__

    def import_by_caller(
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> types.ModuleType:
        """Import as `__import__` does, but give the user's code TensorFlow 1's names.

        `globals` are those of the importing module. A relative import, whose `level` is above 0, is
        left alone. Otherwise `tensorflow.train`, say, is loaded from where it lives today, which is
        `tensorflow.compat.v1.train`.
        """
        top, _, rest = name.partition(".")
        if top not in old_packages or level or not globals or not _is_users(globals):
            return real_import(name, globals, locals, fromlist or (), level)
        module = real_import(_todays_name(top, rest), globals, locals, fromlist or (), level)
        # As in Python's own `__import__`, only `from a.b import c` gets the submodule. Every other
        # form gets the top package.
        return module if rest and fromlist else old_packages[top]

    builtins.__import__ = import_by_caller


def _todays_name(top: str, rest: str) -> str:
    """Return the module to import for `top.rest`.

    "tensorflow.train" gives "tensorflow.compat.v1.train", and "tensorflow.python.estimator" gives
    "tensorflow_estimator.python.estimator". "tensorflow.contrib" stays, for `ContribFinder`.
    "keras" gives the package that holds the layers of `tf.compat.v1.keras`.
    """
    first = rest.partition(".")[0]
    if top == "keras":
        top = tf.compat.v1.keras.layers.__name__.removesuffix(".layers")
    elif rest.startswith("python.estimator"):
        top = "tensorflow_estimator"
    elif first in dir(tf.compat.v1) and first not in _OWN_MODULES:
        top = "tensorflow.compat.v1"
    return f"{top}.{rest}" if rest else top


def _is_users(importer: Mapping[str, object]) -> bool:
    """Tell whether the module with these globals is the user's code.

    It is, unless it is installed or is part of inputfns. An installed package that was run with
    `-m` counts as the user's too.
    """
    package = str(importer.get("__package__") or importer.get("__name__")).partition(".")[0]
    if package == "inputfns":
        return False
    main = getattr(sys.modules["__main__"], "__package__", None) or "__main__"
    folders = pathlib.PurePath(str(importer.get("__file__"))).parts
    is_installed = "site-packages" in folders or "dist-packages" in folders
    return not is_installed or package == main.partition(".")[0]
