"""Builds the graph of one mode from an input_fn and a model_fn.

A `ModelBuilder` holds what stays the same between an Estimator's calls. Each call has it build a
`ModelGraph`, which is a new `tf.Graph` with its input and its checked spec. Nothing here opens a
session: the loops and the export do that.

Variables are restored by name. So the ops that this package adds must never change the name that a
variable of the model gets.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.estimator.calling import call_input_fn, call_model_fn
from inputfns.estimator.checkpoints import WarmStartSettings, warm_start
from inputfns.estimator.contrib.model_fn_ops import MetricSpecs, ModelFnOps, metric_ops
from inputfns.estimator.hooks.standard import SessionRunHook
from inputfns.estimator.keras_support import fresh_keras_state, metric_pair
from inputfns.estimator.run_config import RunConfig
from inputfns.estimator.spec import EstimatorSpec, ModeKeys
from inputfns.input_fn import RowsInputFn, built_in, pipeline_of
from inputfns.pipeline.options import WEIGHT
from inputfns.support.nests import Nest
from inputfns.tensors.graph_utils import GraphTensor


class ModelInput(SessionRunHook):
    """The input of one graph, made from what the input_fn returned.

    As a hook, it starts a Dataset's iterator when the session opens. `close` stops it.

    Attributes:
        tensors: All the tensors among the features and the labels.
        arrays: The NumPy arrays among the features and the labels, without scalars. An input_fn may
            return those in place of tensors.
        weights: The feature that holds the rows' weights and marks filler, or None.
    """

    def __init__(self, result: Nest) -> None:
        # The session in which the iterator is running, and the op that destroys the iterator.
        self._session = self._stop = None
        self._iterator: tf.compat.v1.data.Iterator | None = None
        self.scopes: set[str] = set()
        """The top-level op names and scopes that were taken before the model_fn, in lower case."""
        self.length: int | None = None
        """The number of batches, if the Dataset knows it. It is set as the session opens."""
        if isinstance(result, tf.data.Dataset):
            self._dataset = result
            self._iterator = tf.compat.v1.data.make_initializable_iterator(result)
            result = self._iterator.get_next()
        if result is None:
            raise InputError("input_fn returned None.", "Return a Dataset, or (features, labels).")
        if not isinstance(result, tuple | list):
            result = (result, None)
        if len(result) != 2:
            raise InputError(
                f"input_fn must give features or (features, labels), but gives {len(result)} "
                "parts.",
                "Put the other parts in a dict of features.",
            )
        self._features, self._labels = result
        values = tf.nest.flatten(result)
        self.tensors = [each for each in values if isinstance(each, GraphTensor)]
        self.arrays = [each for each in values if isinstance(each, np.ndarray) and each.ndim]
        self.weights = self.features.get(WEIGHT) if isinstance(self.features, dict) else None

    def is_row(self) -> tf.Tensor:
        """Return a tensor of bools, which is true for the batch's real rows and false for filler.

        Filler has the weight zero. With the input's option `weight`, a real row may weigh 0.0 too.
        There filler weighs -0.0, and the sign bit tells the two apart.
        """
        weights = tf.convert_to_tensor(self.weights)
        pipelines = [pipeline_of(fn) for fn, _ in built_in(weights.graph)]
        if any(each is not None and each.options.weight for each in pipelines):
            return tf.bitcast(tf.cast(weights, tf.float32), tf.int32) >= 0
        return tf.cast(weights, tf.bool)

    @property
    def features(self) -> Nest:
        """The features. A dict is copied each time, since a model_fn may pop from it."""
        return copy.copy(self._features) if isinstance(self._features, dict) else self._features

    @property
    def labels(self) -> Nest:
        return copy.copy(self._labels) if isinstance(self._labels, dict) else self._labels

    def begin(self) -> None:
        """Build the ops that give the Dataset's length and that destroy its iterator."""
        # Starting over on no rows destroys the running iterator, with its threads and files, even
        # while a traceback or a hook keeps the session alive. These ops are made after the model,
        # or they could take the names of its variables.
        if self._iterator is not None:
            self._cardinality = self._dataset.cardinality()
            self._stop = tf.raw_ops.MakeIterator(  # make_initializer logs deprecation warnings.
                dataset=tf.data.experimental.to_variant(self._dataset.take(0)),
                iterator=self._iterator.initializer.inputs[1],
            )

    def after_create_session(self, session: tf.compat.v1.Session, coord: object) -> None:
        if self._iterator is not None:
            self._session = session
            _, length = session.run([self._iterator.initializer, self._cardinality])
            self.length = int(length) if length >= 0 else None

    def close(self) -> None:
        """Destroy the iterator, if it is running."""
        session, self._session = self._session, None
        if session is not None:
            # A session that is closed or out of reach has no iterator left to destroy.
            with contextlib.suppress(tf.errors.OpError, RuntimeError):
                session.run(self._stop)


@dataclasses.dataclass(frozen=True)
class ModelGraph:
    """A built graph. Its spec's metrics are all `(value, update_op)` pairs."""

    graph: tf.Graph
    input: ModelInput
    spec: EstimatorSpec
    global_step: tf.Variable
    config: RunConfig
    checkpoint: str | None  # Where the variables come from; None runs their initializers.

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which new ops go to this graph, on the config's devices.

        Never hold it across a `yield` to the user, whose own ops would then go there too.
        """
        return _scope(self.graph, self.config)

    def with_metrics(self, metrics: MetricSpecs) -> ModelGraph:
        """Return this model with the `metrics=` of `evaluate` added to its own."""
        with self.scope():
            added = metric_ops(
                metrics, self.input.features, self.input.labels, self.spec.predictions
            )
            spec = self.spec._replace(eval_metric_ops=self.spec.eval_metric_ops | added)
            return dataclasses.replace(self, spec=checked_spec(spec.mode, spec))


@dataclasses.dataclass(frozen=True)
class ModelBuilder:
    """Everything but the input that it takes to build a model."""

    model_fn: Callable[..., object]
    params: object
    config: RunConfig
    warm_start: WarmStartSettings | None
    predicts_with_labels: bool = False  # Whether `predict` was given `y=`.
    # A contrib model_fn may build its loss in every mode. To predict, it gets placeholders in the
    # form of the labels that it had last, whose specs this list holds as its one item. The list is
    # changed in place, so the copies that `dataclasses.replace` makes of this builder share it.
    _contrib_labels: list[Nest] = dataclasses.field(default_factory=list)

    def build(
        self, input_fn: Callable[..., object], mode: str, checkpoint: str | None
    ) -> ModelGraph:
        """Call the input_fn and the model_fn in a new graph, and return the model.

        The model is to be restored from `checkpoint`. If that is None, any warm start applies.

        An op of the input may take the name of a variable. After a placeholder named "w", the
        model's variable "w" is named "w_1", which the checkpoint lacks. The graph is then built a
        second time, with the input's ops in a name scope of their own.
        """
        model = self._build(input_fn, mode, checkpoint, "")
        if checkpoint is not None and _has_lost_a_name(model, checkpoint):
            return self._build(input_fn, mode, checkpoint, "inputfns_input")
        return model

    def _build(
        self, input_fn: Callable[..., object], mode: str, checkpoint: str | None, input_scope: str
    ) -> ModelGraph:
        """Build the model once. The input's ops go in the name scope `input_scope`, if any."""
        if mode != ModeKeys.PREDICT and isinstance(input_fn, RowsInputFn):
            input_fn = input_fn.dataset  # A call may give tensors, which hide the data's length.
        graph = tf.Graph()
        with _scope(graph, self.config):
            tf.compat.v1.set_random_seed(self.config.tf_random_seed)
            global_step = tf.compat.v1.train.create_global_step()
            if mode == ModeKeys.TRAIN:
                # An op's random seed is its position in the graph. This adds the ops that
                # tf.estimator added here, so that tf_random_seed gives the same weights.
                tf.compat.v1.train.StopAtStepHook(last_step=0).begin()
            with tf.device("/cpu:0"), graph.name_scope(input_scope):
                data = call_input_fn(input_fn, mode, copy.deepcopy(self.params), self.config)
                inputs = ModelInput(data)
            inputs.scopes = {op.name.split("/")[0].lower() for op in graph.get_operations()}
            labels, params = self._labels(inputs, mode), copy.deepcopy(self.params)
            with fresh_keras_state(self.config.tf_random_seed):
                result = call_model_fn(
                    self.model_fn, inputs.features, labels, mode, params, self.config
                )
            if (isinstance(result, ModelFnOps) or _is_triple(result)) and labels is not None:
                self._contrib_labels[:] = [tf.nest.map_structure(tf.type_spec_from_value, labels)]
            spec = checked_spec(mode, result)
            if checkpoint is None and self.warm_start is not None:
                warm_start(self.warm_start, training=mode == ModeKeys.TRAIN)
        return ModelGraph(graph, inputs, spec, global_step, self.config, checkpoint)

    def _labels(self, inputs: ModelInput, mode: str) -> Nest:
        """Return the labels for the model_fn. To predict, they are None or placeholders as a rule.

        The input's own labels are used in prediction only if the caller gave `y=`.
        """
        if mode != ModeKeys.PREDICT or self.predicts_with_labels:
            return inputs.labels
        if not self._contrib_labels:
            return None
        return tf.nest.map_structure(_placeholder, self._contrib_labels[0], expand_composites=True)


def _has_lost_a_name(model: ModelGraph, checkpoint: str) -> bool:
    """Return whether the checkpoint lacks a variable that was numbered to avoid an input's op.

    Such a variable has a name like "dense_1/kernel", where the input has taken the name "dense".
    """
    variables = model.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
    numbered = (re.match(r"([^/]+)_\d+(/|$)", variable.op.name) for variable in variables)
    names = [each.string for each in numbered if each and each[1].lower() in model.input.scopes]
    return bool(names) and not all(map(tf.train.load_checkpoint(checkpoint).has_tensor, names))


def _placeholder(spec: tf.TensorSpec) -> tf.Tensor:
    return tf.compat.v1.placeholder(spec.dtype, spec.shape, name="labels_in_prediction")


@contextlib.contextmanager
def _scope(graph: tf.Graph, config: RunConfig) -> Iterator[None]:
    with graph.as_default(), graph.device(config.device_fn):
        yield


def _is_triple(result: object) -> bool:
    """Return whether a model_fn's result has contrib's form `(predictions, loss, train_op)`."""
    return isinstance(result, tuple | list) and len(result) == 3


def checked_spec(mode: str, result: Any) -> EstimatorSpec:
    """Return a model_fn's result as an `EstimatorSpec`, with every metric as a pair of ops."""
    if _is_triple(result):
        result = ModelFnOps(mode, *result)
    # Comparing the fields also admits tf.estimator's own EstimatorSpec, where that exists.
    if getattr(result, "_fields", None) != EstimatorSpec._fields:
        raise ArgumentTypeError(
            "model_fn must return an EstimatorSpec, a ModelFnOps or (predictions, loss, train_op), "
            f"not {type(result).__name__}."
        )
    spec = EstimatorSpec(mode, *result[1:])
    metrics = {
        name: metric if isinstance(metric, tuple) else metric_pair(name, metric, spec.loss)
        for name, metric in spec.eval_metric_ops.items()
    }
    return spec._replace(eval_metric_ops=metrics)
