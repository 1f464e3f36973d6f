"""Traces a non-finite loss or weight back to the op that began it, and to the user's line.

`diagnose` adds a finiteness test to the float tensors of a training step, and fetches the results
with each step. The search itself runs in Python, on the graph's structure. An argument named `step`
is the set of the ops that one training step runs.
"""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

Culprit: TypeAlias = "tf.Tensor | tf.Operation"

# A line in one of these packages is not the user's.
_LIBRARIES = ("tensorflow", "keras", "tf_keras", "inputfns")
# Parts of the types of the ops that change a variable.
_WRITES = re.compile("Apply|Assign|Scatter")
# The ops that route values through TensorFlow 1's conds and loops. Their outputs are not tested.
_BRANCHES = re.compile("(Ref)?(Switch|Enter|Merge|NextIteration)")
# TensorFlow names the ops of the gradient of "dense/MatMul" like "gradients/dense/MatMul_grad/...".
_GRADIENT = re.compile(r"gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?/")


def _writers(variable: tf.Variable, step: Collection[tf.Operation]) -> list[tf.Operation]:
    """Return the ops of the step that change the variable."""
    return [
        op for op in variable.op.outputs[0].consumers() if op in step and _WRITES.search(op.type)
    ]


def written(variables: Sequence[tf.Variable], step: Collection[tf.Operation]) -> list[tf.Variable]:
    """Return the floating-point variables that the step changes."""
    return [v for v in variables if v.dtype.base_dtype.is_floating and _writers(v, step)]


class Tracer:
    """Tests the float tensors of a training step, and the weights `variables` after it.

    Tensors that cannot be fetched, such as those inside a loop, are not tested.

    Attributes:
        finite: Two vectors of bools, with an entry for each tensor and for each variable. Fetching
            them takes a training step. Pass their values to `culprit`.
    """

    def __init__(
        self,
        loss: tf.Tensor,
        train_op: tf.Operation,
        step: Collection[tf.Operation],
        variables: Sequence[tf.Variable],
    ) -> None:
        graph = loss.graph
        self._loss = loss
        # For each variable, the ops of the step that change it.
        self._writers = [_writers(variable, step) for variable in variables]
        self._tensors = [
            tensor
            for op in graph.get_operations()  # Oldest first, so inputs come before their users.
            if op in step and graph.is_fetchable(op) and not _BRANCHES.fullmatch(op.type)
            for tensor in op.outputs
            if tensor.dtype.is_floating
        ]
        with tf.control_dependencies([train_op]):
            after = [tf.identity(variable.read_value()) for variable in variables]
            self.finite = [_all_finite(self._tensors), _all_finite(after)]
        self._harmless: set[str] = set()  # What was non-finite in the last good step too.

    def culprit(self, finite: list[np.ndarray], inputs: Collection[str]) -> Culprit | None:
        """Return the first tensor or update to turn non-finite, or None if the step was good.

        `finite` has the fetched values of `self.finite`, and `inputs` has the names of the tensors
        that are features or labels.

        A step is good if its loss and its weights are finite. Whatever else is non-finite in a good
        step, such as a mask of -inf, is remembered as harmless.

        Otherwise the search walks back through non-finite tensors, from the loss or else from the
        updates of the bad weights. A path ends at one of the tensors that `inputs` names, or at a
        newly non-finite tensor whose own inputs are finite or harmless. The oldest of those ends is
        the culprit. For `loss = mean(log(x))` with a 0 in x, that is the output of log. If the
        updates got only finite values, the culprit is the first such update op itself.
        """
        # The non-finite tensors by name, each with its position in the graph's order.
        bad = {self._tensors[index].name: index for index in np.flatnonzero(~finite[0])}
        updates = [op for index in np.flatnonzero(~finite[1]) for op in self._writers[index]]
        if self._loss.name in bad:
            waiting = [self._loss]
        elif updates:
            waiting = [tensor for op in updates for tensor in op.inputs if tensor.name in bad]
        else:
            self._harmless = set(bad)
            return None
        seen, origins = set(), []
        while waiting:
            if (tensor := waiting.pop()).name not in seen:
                seen.add(tensor.name)
                causes = [each for each in tensor.op.inputs if each.name in bad]
                is_new = tensor.name not in self._harmless
                if is_new and all(each.name in self._harmless for each in causes):
                    # A harmless tensor is not to blame, unless it is a column of the input.
                    causes = [each for each in causes if each.name in inputs]
                if causes and tensor.name not in inputs:
                    waiting += causes
                else:
                    origins.append(tensor)
        return min(origins, key=lambda each: bad[each.name]) if origins else updates[0]


def _all_finite(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.convert_to_tensor([tf.reduce_all(tf.math.is_finite(t)) for t in tensors], tf.bool)


def forward_op(op: tf.Operation) -> tf.Operation | None:
    """Return the op whose gradient this op is a part of, if it is."""
    match = _GRADIENT.search(op.name)
    named = (each for each in op.graph.get_operations() if match and each.name == match[1])
    return next(named, None)


def user_line(op: tf.Operation) -> tuple[str, int, str] | None:
    """Return the file, number and text of the innermost line of the user's that made the op."""
    files = [getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES]
    folders = [os.path.dirname(file) for file in files if file]
    # Keras may give the folder of its API, which lies inside its own.
    folders = [re.sub(r"(keras).(api|_tf_keras)\b.*", r"\1", each) + os.sep for each in folders]
    for frame in reversed(list(op.traceback or ())):
        if not frame.filename.startswith(tuple(folders)):
            text = linecache.getline(frame.filename, frame.lineno).strip()
            return frame.filename, frame.lineno, text
    return None
