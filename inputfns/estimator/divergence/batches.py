"""Names the columns of a batch, and keeps the last two batches for when training fails."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import tensorflow as tf

from inputfns.estimator.model import ModelGraph
from inputfns.input_fn import built_in, pipeline_of
from inputfns.support.nests import dotted, flatten_with_paths

Batch = dict[str, np.ndarray]


def numeric_inputs(model: ModelGraph, step: Collection[tf.Operation]) -> dict[str, tf.Tensor]:
    """Return the inputs that the step computes with. Integers that stay integers are ids."""
    found = {}
    for role, nest in (("feature", model.input.features), ("label", model.input.labels)):
        for path, part in flatten_with_paths(nest):
            tensor = values_of(part)
            if not tf.is_symbolic_tensor(tensor):
                continue
            users = [op for op in tensor.consumers() if op in step]
            cast = any(op.type == "Cast" and op.outputs[0].dtype.is_floating for op in users)
            if users and (tensor.dtype.is_floating or (tensor.dtype.is_integer and cast)):
                name = dotted(path) or (_label_name(model) if role == "label" else "")
                found[f"{role} {name!r}" if name else f"the {role}s"] = tensor
    return found


def values_of(part: tf.Tensor | tf.SparseTensor | tf.RaggedTensor) -> tf.Tensor:
    """Return the values of a sparse or ragged tensor, and anything else as it is."""
    if isinstance(part, tf.RaggedTensor):
        return part.flat_values
    return part.values if isinstance(part, tf.SparseTensor) else part


def _label_name(model: ModelGraph) -> str:
    pipelines = [pipeline_of(input_fn) for input_fn, _ in built_in(model.graph)]
    return pipelines[0].lone_label if len(pipelines) == 1 and pipelines[0] else ""


class RecentBatches:
    """Holds on to two batches inside the session, since an input cannot always be read again.

    Two, because an input may make the weights non-finite while its step's loss is finite. They
    are held by reference, in the same few ops for any number of columns.
    """

    def __init__(self, columns: dict[str, tf.Tensor]) -> None:
        ops, self._names = tf.raw_ops, list(columns)
        dtypes = [tensor.dtype for tensor in columns.values()]
        worker = tf.no_op().device  # A device setter would send the slots to a parameter server.
        with (
            tf.name_scope("recent_batches"),
            tf.device(None),
            tf.device(worker),
            tf.device("/cpu:0"),
        ):
            latest, previous = slots = [
                ops.VarHandleOp(dtype=tf.variant, shape=[], shared_name=f"inputfns/{name}_batch")
                for name in ("latest", "previous")
            ]
            blank = ops.OptionalFromValue(components=[tf.zeros([0], dtype) for dtype in dtypes])
            self.clear = [ops.AssignVariableOp(resource=slot, value=blank) for slot in slots]
            self._held = [
                ops.OptionalGetValue(
                    optional=ops.ReadVariableOp(resource=slot, dtype=tf.variant),
                    output_types=dtypes,
                    output_shapes=[tf.TensorShape(None)] * len(dtypes),
                )
                for slot in slots
            ]
            batch = ops.OptionalFromValue(components=list(columns.values()))
            with tf.control_dependencies([batch]):  # The end of the data must push nothing out.
                old = ops.ReadVariableOp(resource=latest, dtype=tf.variant)
            with tf.control_dependencies([ops.AssignVariableOp(resource=previous, value=old)]):
                self.keep = ops.AssignVariableOp(resource=latest, value=batch)

    def read(self, session: tf.compat.v1.Session) -> list[Batch]:
        """Return the latest batch and the one before. Columns are empty before there is one."""
        return [
            {name: np.asarray(each, float) for name, each in zip(self._names, held, strict=True)}
            for held in session.run(self._held)
        ]
