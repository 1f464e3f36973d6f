"""Keeps the step that finds the end of the data from changing anything.

A session learns that the data has ended only by running a step. That step fails at the read, but by
then it may have run the ops that need no batch, such as Adam's decay of a sparse gradient's
moments, or the increment of the global step. So every op that writes is made to wait for the read.
The training and evaluation loops do this to the graph before they open its session.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import tensorflow as tf
from tensorflow.core.framework.node_def_pb2 import NodeDef

from inputfns.tensors.graph_utils import PYTHON_OPS, GraphTensor, ancestors, ops_behind

# Both lists hold the beginnings of op types. A read is an op that can signal the end of the data.
# A call to Python can too, so `write_only_after_reading` adds those.
_READS = ("IteratorGetNext", "QueueDequeue", "ReaderRead", "CountUpTo", "ResourceCountUpTo")
_WRITES = (
    *("Assign", "Apply", "SparseApply", "ResourceApply", "ResourceSparseApply"),
    *("ScatterAdd", "ScatterSub", "ScatterMul", "ScatterDiv", "ScatterM", "ScatterUpdate"),
    *("ScatterNdAdd", "ScatterNdSub", "ScatterNdUpdate", "ResourceScatter"),
    *("StridedSliceAssign", "ResourceStridedSliceAssign", "RngReadAndSkip"),
    *("LookupTableInsert", "LookupTableRemove"),
)


def write_only_after_reading(step: Iterable[tf.Operation], batch: Iterable[GraphTensor]) -> None:
    """Change the graph so that no write of the step runs before the batch has been read.

    `step` is the ops that the loop runs, and `batch` is the input's tensors. Each write gets the
    reads as control inputs. A write that the reads themselves depend on is left alone, since it
    would make a cycle. An input without reads, such as constants, never ends and needs nothing.
    """
    ops = ancestors(step)
    reads = [op for op in ops_behind(batch) & ops if op.type.startswith((*_READS, *PYTHON_OPS))]
    reads = sorted((op for op in reads if not _is_in_loop(op)), key=lambda op: op.name)
    if not reads:
        return
    writes, before_reads = _writing(reads[0].graph), ancestors(reads)
    # Only an op that may call a function needs its attributes. For the others, the type tells.
    write_ops = {op for op in ops if writes(op.node_def if _may_call(op) else NodeDef(op=op.type))}
    # An op in one of TensorFlow 1's loops can wait only for others in it, so its entrances wait.
    entrances = {op for op in ancestors(filter(_is_in_loop, write_ops)) if op.type == "Enter"}
    outermost_entrances = {op for op in entrances if not _is_in_loop(op.inputs[0].op)}
    for op in (
        {op for op in write_ops if not _is_in_loop(op)} | outermost_entrances
    ) - before_reads:
        op._add_control_inputs(reads)  # There is no public way to change an op once it is made.


def _may_call(op: tf.Operation) -> bool:
    """Return whether the op can call a function of the graph, as If and While do."""
    return any("func" in attribute.type for attribute in op.op_def.attr)


def _is_in_loop(op: tf.Operation) -> bool:
    """Return whether the op is inside one of TensorFlow 1's while loops."""
    context = op._get_control_flow_context()
    return context is not None and context.GetWhileContext() is not None


def _writing(graph: tf.Graph) -> Callable[[NodeDef], bool]:
    """Return a test of whether a node writes, itself or in a function that it calls."""

    @functools.cache
    def functions() -> dict[str, Iterable[NodeDef]]:
        library = graph.as_graph_def().library
        return {each.signature.name: each.node_def for each in library.function}

    def writes(node: NodeDef) -> bool:
        called = (each for value in node.attr.values() for each in [value.func, *value.list.func])
        nodes = (inner for each in called if each.name for inner in functions()[each.name])
        return node.op.startswith(_WRITES) or any(map(writes, nodes))

    return writes
