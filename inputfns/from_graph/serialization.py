"""A graph and its weights as plain data, which any process can load around its own input.

Everything is known by name, since a tensor or a variable belongs to one graph. A `GraphDef` holds
only ops, so the variables and the collections that training needs travel beside it. Weights are
NumPy arrays, and are loaded through placeholders so that they do not become a part of the graph.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.variable_pb2 import VariableDef

from inputfns.estimator.loops.modes import without_saver_notices
from inputfns.estimator.run_config import RunConfig, default_session_config

_KEYS = tf.compat.v1.GraphKeys
# The collections that travel with a graph: those of variables, and those of ops or tensors.
_VARIABLES = (_KEYS.GLOBAL_VARIABLES, _KEYS.TRAINABLE_VARIABLES, _KEYS.LOCAL_VARIABLES)
_ELEMENTS = (_KEYS.TABLE_INITIALIZERS, _KEYS.SUMMARIES)

Weights = dict[str, np.ndarray]
"""Values by the variable's name in a checkpoint."""


@dataclasses.dataclass(frozen=True)
class SerializedGraph:
    """A graph that can be pickled.

    Attributes:
        graph_def: Its ops, as a serialized `GraphDef`.
        variables: What it takes to rebuild each variable around its ops, by a name such as "w:0".
        collections: The names of the members of each collection that is kept.
    """

    graph_def: bytes
    variables: dict[str, VariableDef]
    collections: dict[str, list[str]]

    @classmethod
    def of(cls, graph: tf.Graph) -> SerializedGraph:
        held = {key: graph.get_collection(key) for key in (*_VARIABLES, *_ELEMENTS)}
        with graph.as_default():
            variables = {each.name: each.to_proto() for key in _VARIABLES for each in held[key]}
        names = {key: [each.name for each in values] for key, values in held.items()}
        return cls(graph.as_graph_def().SerializeToString(), variables, names)

    def build(self, inputs: Mapping[str, tf.Tensor] | None = None) -> dict[str, tf.Variable]:
        """Add the ops to the default graph, and return the copies of the variables by name.

        `inputs` replaces tensors by name. With `{"x:0": batch}`, the ops that read the placeholder
        "x" read `batch` instead.
        """
        graph = tf.compat.v1.get_default_graph()
        graph_def = tf.compat.v1.GraphDef.FromString(self.graph_def)
        tf.graph_util.import_graph_def(graph_def, dict(inputs or {}), name="")
        variables = {
            name: tf.compat.v1.Variable(variable_def=proto, use_resource=proto.is_resource)
            for name, proto in self.variables.items()
        }
        for key, names in self.collections.items():
            for name in names:
                found = variables[name] if key in _VARIABLES else graph.as_graph_element(name)
                graph.add_to_collection(key, found)
        return variables

    @contextlib.contextmanager
    def session(self, weights: Weights) -> Iterator[tf.compat.v1.Session]:
        """Yield a session on a new copy of the graph, with these weights loaded."""
        with tf.Graph().as_default():
            self.build()
            loader = WeightLoader(weights)
            with tf.compat.v1.Session(config=default_session_config()) as session:
                loader.load(session)
                yield session

    def initial_weights(self, given: Weights) -> Weights:
        """Return the given weights, and what the initializers make of the others."""
        with self.session(given) as session:
            return weights_in(session)


class WeightLoader:
    """Gives the default graph's variables these values, and initializes those that have none."""

    def __init__(self, weights: Weights) -> None:
        # `_values` is the feed of the assignments: each weight by its placeholder.
        self._initializers, self._assignments, self._values = [], [], {}
        for variable in tf.compat.v1.global_variables():
            if variable.op.name in weights:
                value = tf.compat.v1.placeholder(variable.dtype.base_dtype, variable.shape)
                self._values[value] = weights[variable.op.name]
                self._assignments.append(variable.assign(value, read_value=False))
            else:
                self._initializers.append(variable.initializer)

    def load(self, session: tf.compat.v1.Session) -> None:
        session.run(self._assignments, self._values)
        session.run(self._initializers)


def weights_in(session: tf.compat.v1.Session) -> Weights:
    variables = session.graph.get_collection(_KEYS.GLOBAL_VARIABLES)
    return session.run({variable.op.name: variable for variable in variables})


def read_weights(checkpoint: str) -> Weights:
    reader = tf.train.load_checkpoint(checkpoint)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def save_weights(weights: Weights, step: int, config: RunConfig) -> None:
    """Add a checkpoint to `model_dir`, as training in this process would.

    The driver has only the arrays. So this makes a throwaway graph with a variable for each, and
    saves those under the arrays' names.
    """
    with tf.Graph().as_default(), without_saver_notices():
        variables = {}
        for name, value in weights.items():
            dtype = tf.string if isinstance(value, bytes) else tf.as_dtype(value.dtype)
            variables[name] = tf.Variable(tf.compat.v1.placeholder(dtype, np.shape(value)))
        loader = WeightLoader({each.op.name: weights[name] for name, each in variables.items()})
        saver = tf.compat.v1.train.Saver(
            variables,
            sharded=True,
            max_to_keep=config.keep_checkpoint_max,
            save_relative_paths=True,
        )
        if state := tf.train.get_checkpoint_state(config.model_dir):
            saver.recover_last_checkpoints(state.all_model_checkpoint_paths)
        tf.io.gfile.makedirs(config.model_dir)
        with tf.compat.v1.Session() as session:
            loader.load(session)
            prefix = os.path.join(config.model_dir, "model.ckpt")
            saver.save(session, prefix, global_step=step, write_meta_graph=False)
