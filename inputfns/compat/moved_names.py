"""Puts back private names of TensorFlow, and aliases of NumPy, that old programs use.

`tensorflow_1.enable` calls `fill` once. The names are added to the real modules, for all importers.
"""

import importlib

import numpy as np
import tensorflow as tf

# Modules below `tensorflow.python`, each with its former names that `tf.compat.v1` still has.
_MOVED = {
    "framework.ops": "IndexedSlices Tensor",
    "ops.array_ops": "stack unstack",
    "ops.control_flow_ops": "Assert case cond while_loop",
}


def fill() -> None:
    v1 = tf.compat.v1
    for kind in bool, int, float, complex, object, str:
        vars(np).setdefault(kind.__name__, kind)
    for module, names in _MOVED.items():
        for name in names.split():
            _names_of(module).setdefault(name, getattr(v1, name))
    _names_of("ops.variable_scope").setdefault("variable", v1.Variable)
    for name in ("convert_variables_to_constants", "extract_sub_graph", "remove_training_nodes"):
        _names_of("framework.graph_util").setdefault(name, getattr(v1.graph_util, name))
    # This module looks for Keras's layer under a path that no longer exists.
    _names_of("layers.normalization")["BatchNormalization"] = v1.layers.BatchNormalization


def _names_of(module: str) -> dict[str, object]:
    return vars(importlib.import_module(f"tensorflow.python.{module}"))
