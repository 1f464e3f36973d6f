"""Checks the arguments of `from_graph`, and what each call needs of their graph.

The checks run in the driver, before any row is read. So a placeholder that nothing feeds raises
here with a remedy, and not inside a trainer's process.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.from_graph.columns import Placeholder
from inputfns.from_graph.serialization import Weights
from inputfns.support.nests import Nest
from inputfns.tensors.graph_utils import PYTHON_OPS, ancestors

TensorList: TypeAlias = "tf.Tensor | Sequence[tf.Tensor]"
FeedDict: TypeAlias = Mapping["tf.Tensor | str", object]


class UserGraph:
    """The user's graph, and what its tensors are for.

    Attributes:
        placeholders: Descriptions of the inputs, and then of the labels.
        outputs: The tensors that `predict` computes.
        scores: The scalar tensors that `evaluate` reports, by name: the loss and the metrics.
        updates: The ops that the user wants run with each training step.
    """

    def __init__(
        self,
        inputs: TensorList,
        outputs: TensorList | None,
        labels: TensorList | None,
        loss: tf.Tensor | None,
        metrics: Mapping[str, tf.Tensor] | None,
        updates: Nest,
    ) -> None:
        by_role = {"x": _tensors("inputs", inputs), "y": _tensors("labels", labels)}
        if not by_role["x"]:
            raise InputError("inputs is empty.", "Pass the placeholders that the features go to.")
        self.graph: tf.Graph = by_role["x"][0].graph
        self.placeholders = [_placeholder(each, role) for role in by_role for each in by_role[role]]
        if len({each.name for each in self.placeholders}) < len(self.placeholders):
            raise InputError("A tensor is in inputs and labels more than once.", "Give each once.")
        self.outputs = _tensors("outputs", outputs)
        self.loss, self.scores = loss, _scores(loss, metrics)
        self.updates = tf.nest.flatten([] if updates is None else updates)  # Also dict.values().
        elements = [
            *by_role["x"],
            *by_role["y"],
            *self.outputs,
            *self.scores.values(),
            *self.updates,
        ]
        for each in elements:
            if getattr(each, "graph", None) is not self.graph:
                raise InputError(
                    f"{each!r} is not in the graph of inputs.", "Build all in one graph."
                )
        if self.graph.get_collection(tf.compat.v1.GraphKeys.SAVEABLE_OBJECTS):
            raise InputError(
                "The graph holds state outside variables, such as a mutable table, which "
                "from_graph cannot save.",
                "Use Estimator with a model_fn.",
            )

    def feed_arrays(self, feed_dict: FeedDict) -> dict[str, np.ndarray]:
        """Return each value in its tensor's type, by that tensor's name."""
        result = {}
        for key, value in feed_dict.items():
            tensor = self.graph.as_graph_element(key, allow_operation=False)
            if any(each.name == tensor.name for each in self.placeholders):
                raise InputError(
                    f"feed_dict has {tensor.name!r}, which the data feeds.", "Drop it."
                )
            array = np.asarray(value, tensor.dtype.as_numpy_dtype)
            if not tensor.shape.is_compatible_with(array.shape):
                raise InputError(
                    f"feed_dict gives {tensor.name!r} the shape {array.shape}, not {tensor.shape}."
                )
            result[tensor.name] = array
        return result

    def check_runnable(
        self, targets: Collection[tf.Tensor | tf.Operation], fed: Collection[str], on_cluster: bool
    ) -> None:
        """Raise unless the targets can run, given the tensors named `fed`.

        They cannot if they need another placeholder. With `on_cluster` they run in other processes,
        so they also cannot call Python.
        """
        ops = ancestors([getattr(each, "op", each) for each in targets], fed)
        unfed = [op.outputs[0].name for op in ops if op.type == "Placeholder"]
        if unfed := sorted(name for name in unfed if name not in fed):
            raise InputError(
                f"Nothing feeds the placeholder {listed(unfed)}.",
                "Add it to inputs, or give its value in feed_dict.",
            )
        if on_cluster and (python := sorted(op.name for op in ops if op.type in PYTHON_OPS)):
            raise InputError(
                f"{listed(python)} calls a Python function, which exists only in this process.",
                "Use TensorFlow ops, or do that work in transform_shard.",
            )

    def check_weights(self, weights: Weights, checkpoint: str) -> None:
        """Raise if the checkpoint lacks a trainable variable, or has any in another shape."""
        trainable = self.graph.get_collection(tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES)
        for variable in self.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES):
            name = variable.op.name
            if name in weights and not variable.shape.is_compatible_with(np.shape(weights[name])):
                found = f"has {name!r} in the shape {np.shape(weights[name])}, not {variable.shape}"
            elif name not in weights and any(variable is each for each in trainable):
                found = f"has no variable {name!r}"
            else:
                continue
            raise InputError(
                f"The checkpoint {checkpoint} {found}.",
                "Build the graph as it was, with the same names, or use another model_dir.",
            )

    def weights_in(self, session: object) -> Weights:
        """Return the values of the variables that the user's session has initialized."""
        if not isinstance(session, tf.compat.v1.Session | tf.compat.v1.InteractiveSession):
            raise ArgumentTypeError(f"sess must be a Session, not {type(session).__name__}.")
        if session.graph is not self.graph:
            raise InputError("sess runs another graph.", "Pass a session on the graph of inputs.")
        with self.graph.as_default():
            variables = {each.op.name: each for each in tf.compat.v1.global_variables()}
            unset = session.run(tf.compat.v1.report_uninitialized_variables([*variables.values()]))
        return session.run({k: v for k, v in variables.items() if k.encode() not in unset})


def _tensors(argument: str, value: object) -> list[tf.Tensor]:
    """Return None, one tensor or several as a list. `argument` is what an error calls them."""
    values = [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
    for each in values:
        if not tf.is_symbolic_tensor(each):
            raise ArgumentTypeError(
                f"{argument} takes dense tensors of a tf.Graph, not {type(each).__name__}.",
                "Build the model on tf.compat.v1.placeholder, inside `with "
                "tf.Graph().as_default():`.",
            )
    return values


def _placeholder(tensor: tf.Tensor, role: str) -> Placeholder:
    """Return the description of a tensor whose `role` is "x" for an input or "y" for a label."""
    shape = None if tensor.shape.rank is None else tensor.shape.as_list()
    if shape is not None and shape[:1] != [None]:
        raise InputError(
            f"{tensor.name!r} has the shape {tensor.shape}, but batches vary in size.",
            "Make its first dimension None. A value that is not for each row goes in feed_dict.",
        )
    row_shape = None if shape is None else tuple(shape[1:])
    return Placeholder(tensor.name, tensor.dtype.name, row_shape, role)


def _scores(loss: tf.Tensor | None, metrics: object) -> dict[str, tf.Tensor]:
    """Check that the loss and the metrics are scalars, and return them by name, the loss first."""
    if not isinstance(metrics, Mapping | None):
        raise ArgumentTypeError("metrics must be a dict from a name to a tensor.")
    scores = dict(metrics or {})
    for name, metric in scores.items():
        if name == "loss" and loss is not None and metric is not loss:
            raise InputError("evaluate reports 'loss' itself.", "Give that metric another name.")
        if not tf.is_symbolic_tensor(metric) or metric.shape.rank not in (0, None):
            raise ArgumentTypeError(
                f"The metric {name!r} must be a scalar tensor: a mean over the batch, such as "
                "tf.reduce_mean(...).",
                "For streaming metrics, use Estimator with a model_fn.",
            )
    if loss is None:
        return scores
    if not tf.is_symbolic_tensor(loss) or loss.shape.rank not in (0, None):
        raise ArgumentTypeError(
            f"loss must be a scalar tensor of a tf.Graph, not {loss!r}.",
            "Take tf.reduce_mean of it.",
        )
    return {"loss": loss, **scores}
