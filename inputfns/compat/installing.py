"""`install`, which checks what is installed and loaded, and then puts the old names back.

The order matters. `tf.estimator` needs Keras 2, and TensorFlow chooses its Keras when it is first
imported. So this module does not import TensorFlow, and imports those that do only after the choice
is made.
"""

from __future__ import annotations

import importlib.util
import os
import sys

from inputfns.compat import orca
from inputfns.errors import InputError

_LEGACY_KERAS = "TF_USE_LEGACY_KERAS"


def install(v1: bool = False) -> None:
    """Give TensorFlow its `tf.estimator` back. Call this before TensorFlow or Keras is imported.

    It needs the extra `tf-estimator`, and makes `tf.keras` Keras 2. Orca's imports then give
    our shards and estimator. A second call does no harm.

    Args:
        v1: Also give your own code TensorFlow 1's names, with `tf.contrib`, when it next imports
            `tensorflow`. TensorFlow 1's behaviour, without eager mode, is then on for good.

    Raises:
        InputError: If a package that it needs is missing, Keras 3 is already loaded, or
            `tf.estimator` cannot be restored on this TensorFlow.
    """
    has_estimator = _has_own_estimator()
    needed = ["tf_slim"] * v1 + ([] if has_estimator else ["tensorflow_estimator", "tf_keras"])
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise InputError(
            f"inputfns.compat needs {' and '.join(missing)}.",
            "Run pip install 'tensorflow-estimator==2.15.*' tf-keras tf-slim.",
        )
    if not has_estimator:
        _choose_keras_2()
        from inputfns.compat import estimator_wheel

        estimator_wheel.attach()
    orca.enable()
    if v1:
        from inputfns.compat import tensorflow_1

        tensorflow_1.enable()


def _has_own_estimator() -> bool:
    """Tell whether the installed TensorFlow still has `tf.estimator`, without importing it.

    It looks for a file that the last release with an Estimator still has.
    """
    spec = importlib.util.find_spec("tensorflow")
    folders = (spec and spec.submodule_search_locations) or []
    return any(os.path.exists(f"{each}/python/estimator/estimator.py") for each in folders)


def _choose_keras_2() -> None:
    """Have TensorFlow take Keras 2 as `tf.keras`, or raise if it is too late for that."""
    is_chosen = os.environ.get(_LEGACY_KERAS) in ("1", "true", "True") and "tf_keras" in sys.modules
    if not is_chosen and ("tensorflow" in sys.modules or "keras" in sys.modules):
        raise InputError(
            "Keras 3 is already loaded, as it is by importing TensorFlow, and tf.estimator needs "
            "Keras 2.",
            "Call inputfns.compat.install() before those imports, or run the program with "
            "python -m inputfns.compat. In a notebook, restart the kernel first.",
        )
    os.environ[_LEGACY_KERAS] = "1"
