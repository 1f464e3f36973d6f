"""Makes Keras objects behave in a graph.

Keras 3 assumes eager execution. It numbers layers across the whole process, so each graph would
name its variables differently, and it drops the ops that write to variables, so they never run.
It also keeps constraints and `trainable` to itself, where TensorFlow's optimizers do not see them.

So `model.py` calls each model_fn inside `fresh_keras_state`, and the loops run each step through
`with_layer_updates`. A dropped write is still in the graph, but nothing depends on it. It is
recognized by the Keras file in its traceback, and a copy of it is made to run after the step.
"""

from __future__ import annotations

import contextlib
import os
import random
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from inputfns.errors import InputError
from inputfns.support.keras_weights import weights_of
from inputfns.tensors.graph_utils import ancestors

_KEYS = tf.compat.v1.GraphKeys
_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_OPTIMIZER_OPS = ("ResourceApply", "ResourceSparseApply", "ResourceScatter")
_KERAS_3_BACKEND = os.path.join("keras", "src", "backend", "")
# Parts of the messages with which TensorFlow fails when it needs Keras 2 and has none.
_NO_LEGACY_KERAS = ("is not available with Keras 3", "Keras cannot be imported", "tf_keras")
# The entries of Keras's global state that hold its counts of names and its seed generator.
_PER_GRAPH_STATE = ("object_name_uids", "global_seed_generator")


@contextlib.contextmanager
def fresh_keras_state(seed: int | None) -> Iterator[None]:
    """Let a model_fn build its layers as if it were the first in the process.

    Inside the block, layers are numbered from the start, their default seeds follow `seed`, and
    frozen weights are hidden from optimizers. Afterwards, Keras's state is as it was. A `seed`
    seeds Python's random generator, which is then put back too.
    """
    before = _swap_state(dict.fromkeys(_PER_GRAPH_STATE))
    random_state = random.getstate()
    if seed is not None:
        random.seed(int(seed))  # Keras 3 draws its default seeds from Python's generator.
    try:
        with frozen_weights_hidden():
            yield
    finally:
        _swap_state(before)
        if seed is not None:
            random.setstate(random_state)


def constraints_of(graph: tf.Graph) -> dict[str, Callable[[tf.Tensor], tf.Tensor]]:
    """Return the constraints of the graph's Keras 3 weights, by the names of their variables."""
    pairs = weights_of(graph)
    return {variable.name: weight.constraint for weight, variable in pairs if weight.constraint}


def require_known_weights(graph: tf.Graph) -> None:
    """Raise for Keras 3 weights that were made before this package could note them."""
    known = {variable.name for _, variable in weights_of(graph)}
    for variable in graph.get_collection(_KEYS.TRAINABLE_VARIABLES):
        frames = variable.op.traceback or ()
        if variable.name not in known and any(_KERAS_3_BACKEND in f.filename for f in frames):
            raise InputError(
                f"Keras made {variable.op.name!r} before inputfns was imported, so there is no "
                "telling whether it is frozen or has a constraint.",
                "Import inputfns before you build the graph.",
            )


@contextlib.contextmanager
def frozen_weights_hidden() -> Iterator[None]:
    """Keep frozen weights out of `trainable_variables()`, from which `minimize` takes its list.

    A layer may be frozen and thawed at any time, so they are filtered out as the list is read.
    """
    graph = tf.compat.v1.get_default_graph()
    read = graph.get_collection

    def get_collection(name: object, scope: str | None = None) -> list[Any]:
        if name != _KEYS.TRAINABLE_VARIABLES:
            return read(name, scope)
        frozen = {id(variable) for weight, variable in weights_of(graph) if not weight.trainable}
        return [variable for variable in read(name, scope) if id(variable) not in frozen]

    graph.get_collection = get_collection
    try:
        yield
    finally:
        del graph.get_collection


def _swap_state(values: dict[str, object]) -> dict[str, object]:
    """Set these entries of Keras 3's global state, and return the values that they had.

    If Keras 3 has not been imported, there is no state to set, and `values` is returned.
    """
    # The public way, clear_session(), would also wipe the user's settings.
    state = sys.modules.get("keras.src.backend.common.global_state")
    if state is None:
        return values
    before = {name: state.get_global_attribute(name) for name in values}
    for name, value in values.items():
        state.set_global_attribute(name, value)
    return before


@contextlib.contextmanager
def legacy_layers_explained() -> Iterator[None]:
    """Add the remedy to TensorFlow's errors about `tf.compat.v1.layers` and the RNN cells."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        if not any(sign in str(error) for sign in _NO_LEGACY_KERAS):
            raise
        raise InputError(
            f"model_fn failed: {error}",
            "tf.compat.v1.layers and the RNN cells need the package tf-keras (pip install "
            "tf-keras), and TF_USE_LEGACY_KERAS=1 in the environment before TensorFlow is "
            "imported.",
        ) from error


@contextlib.contextmanager
def old_layer_names_explained() -> Iterator[None]:
    """Add the remedy where a checkpoint lacks a variable of the default graph's Keras 3 layers."""
    try:
        yield
    except tf.errors.NotFoundError as error:
        if not weights_of(tf.compat.v1.get_default_graph()) or "in checkpoint" not in error.message:
            raise
        missing = re.search(r"Key \S+ not found in checkpoint", error.message)
        raise tf.errors.NotFoundError(
            None,
            None,
            f"{missing[0] if missing else error.message}. If the checkpoint is from TensorFlow "
            "2.15 or earlier, its layers have Keras 2's names. Run pip install tf-keras, "
            "and set TF_USE_LEGACY_KERAS=1 before TensorFlow is imported.",
        ) from error


def metric_pair(name: str, metric: Any, loss: tf.Tensor | None) -> tuple[tf.Tensor, tf.Operation]:
    """Return a Keras metric as `(value, update_op)`, and keep its totals out of checkpoints.

    The model_fn has called `update_state`, which left writes in the graph that nothing runs. The
    update op runs copies of them. The totals become local variables, which start afresh in each
    evaluation. The copies wait for `loss`, if there is one. `name` is for errors.
    """
    graph = tf.compat.v1.get_default_graph()
    variables = [v if isinstance(v, tf.Variable) else v.value for v in metric.variables]
    updates = [op for op, _ in _writes(variables)]
    if not updates:
        raise InputError(f"The metric {name!r} has no data.", "Call its update_state in model_fn.")
    # A write's inputs are the variable's handle and the value.
    replaced = [op.inputs[0].op for op in updates if op.type == "AssignVariableOp"]
    if len(set(replaced)) < len(replaced):
        raise InputError(
            f"The metric {name!r} is updated twice, and a graph would keep only one update.",
            "Call its update_state once, on the values joined with tf.concat.",
        )
    saved = graph.get_collection_ref(_KEYS.GLOBAL_VARIABLES)
    saved[:] = [each for each in saved if not any(each is total for total in variables)]
    for variable in variables:
        graph.add_to_collection(_KEYS.LOCAL_VARIABLES, variable)
    # No update may run before the batch is in: a row count would grow at the end of the data too.
    batch = [op.inputs[1] for op in updates] + ([] if loss is None else [loss])
    return metric.result(), tf.group([_copy_after(batch, op) for op in updates])


def with_layer_updates(step: tf.Operation, training: bool) -> tf.Operation:
    """Return an op that runs `step`, and then the writes that Keras 3 made and dropped.

    A dropped write is run if it derives a non-trainable variable's new value from its old one, as
    for a moving average or a dropout seed. Any other comes from something like a Keras optimizer or
    `set_weights`. That raises in training, and is ignored otherwise.

    In training, the op also applies the weights' constraints.
    """
    dropped = [
        (op, variable)
        for op, variable in _writes(tf.compat.v1.global_variables())
        if any(_KERAS_3_BACKEND in frame.filename for frame in op.traceback or ())
    ]
    already_run = ancestors([step]) if dropped else set()
    for op, variable in dropped:
        if op in already_run:
            continue
        if not variable.trainable and _reads_old_value(op):
            step = _copy_after([step], op)  # The step must read the old value.
        elif training:
            raise InputError(
                f"Keras writes to the variable {variable.op.name!r} in a way that a graph never "
                "runs.",
                "Train with an optimizer from tf.compat.v1.train, and give starting weights "
                "through an initializer or warm_start_from.",
            )
    return _with_constraints(step) if training else step


def _with_constraints(step: tf.Operation) -> tf.Operation:
    """Return an op that runs `step`, and then the Keras 3 constraints of the weights it trained."""
    constraints = constraints_of(step.graph)
    ops = ancestors([step]) if constraints else set()
    trained = {op.inputs[0].op for op in ops if op.type.startswith(_OPTIMIZER_OPS)}
    with tf.control_dependencies([step]):
        writes = [
            variable.assign(constraints[variable.name](variable.read_value()))
            for variable in tf.compat.v1.trainable_variables()
            if variable.name in constraints and variable.op in trained
        ]
    return tf.group(writes) if writes else step


def _writes(variables: Iterable[tf.Variable]) -> Iterator[tuple[tf.Operation, tf.Variable]]:
    """Yield each op that assigns to, adds to or subtracts from a variable, with that variable.

    They come oldest first. Initializers and an optimizer's own kinds of op are left out.
    """
    owners = {variable.op: variable for variable in variables}
    for op in tf.compat.v1.get_default_graph().get_operations():
        variable = owners.get(op.inputs[0].op) if op.type in _WRITES else None
        if variable is not None and op is not variable.initializer:
            yield op, variable


def _copy_after(earlier: list[tf.Tensor | tf.Operation], write: tf.Operation) -> tf.Operation:
    """Return a new op that makes the same write as `write`, once all of `earlier` have run."""
    with tf.control_dependencies(earlier):
        return getattr(tf.raw_ops, write.type)(resource=write.inputs[0], value=write.inputs[1])


def _reads_old_value(write: tf.Operation) -> bool:
    """Return whether the write adds, subtracts, or assigns a value computed from the variable."""
    handle, value = write.inputs
    return write.type != "AssignVariableOp" or handle.op in ancestors([value.op])
