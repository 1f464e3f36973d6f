"""Walks a graph back from its ops, to find what they depend on.

The Estimator uses this to learn, for example, whether an export would need Python. Nothing here
adds to a graph or runs it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TypeAlias

import tensorflow as tf

GraphTensor: TypeAlias = tf.Tensor | tf.SparseTensor | tf.RaggedTensor
PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


def ancestors(ops: Iterable[tf.Operation], fed: Collection[str] = ()) -> set[tf.Operation]:
    """Return the ops, and all that must run before them if the tensors named `fed` are given."""
    found, waiting = set(), list(ops)
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [each.op for each in op.inputs if not (fed and each.name in fed)]
            waiting += op.control_inputs
    return found


def ops_behind(tensors: Iterable[GraphTensor]) -> set[tf.Operation]:
    """Return the ops that run to make the tensors."""
    return ancestors(part.op for each in tensors for part in dense_parts(each))


def varies(tensors: Iterable[GraphTensor]) -> bool:
    """Return whether any of the tensors can differ from one `Session.run` to the next."""
    ops = ops_behind(tensors)
    return any(op.op_def.is_stateful or "Placeholder" in op.type for op in ops)


def dense_parts(tensor: GraphTensor) -> list[tf.Tensor]:
    """Return a tensor itself, or the dense tensors that a sparse or ragged one consists of."""
    return tf.nest.flatten(tensor, expand_composites=True)


def values_of(part: GraphTensor) -> tf.Tensor:
    """Return the values of a sparse or ragged tensor, and anything else as it is."""
    if isinstance(part, tf.RaggedTensor):
        return part.flat_values
    return part.values if isinstance(part, tf.SparseTensor) else part
