"""`InputFn`: what every factory returns."""

from __future__ import annotations

import abc
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from inputfns.pipeline.base import Run
from inputfns.pipeline.report.coverage import describe_reader
from inputfns.pipeline.report.description import Column, Description
from inputfns.support.arguments import whole_number

_built: weakref.WeakKeyDictionary[tf.Graph, list[tuple[InputFn, Run]]] = weakref.WeakKeyDictionary()


def built_in(graph: tf.Graph) -> list[tuple[InputFn, Run]]:
    """Return the inputs that a graph holds, also those that a user's input_fn wrapped."""
    return _built.setdefault(graph, [])


class InputFn(abc.ABC):
    """A recipe for batches. Call it for a `tf.data.Dataset`, or pass it as an `input_fn`.

    It is made by the factories, such as `parquet_input_fn`, and pickles if its data does.
    """

    _tensors_in_graph = False

    def __call__(
        self, input_context: Any = None, mode: str | None = None, config: Any = None
    ) -> Any:
        """Build a fresh Dataset, as `dataset` does.

        In a TensorFlow 1 graph, the input_fns of `numpy_input_fn`, `pandas_input_fn` and
        `generator_input_fn` return the next batch's tensors instead, as the originals did.
        """
        dataset = self.dataset(input_context, mode, config)
        if self._tensors_in_graph and not tf.executing_eagerly() and not tf.inside_function():
            return tf.compat.v1.data.make_one_shot_iterator(dataset).get_next()
        return dataset

    def dataset(
        self, input_context: Any = None, mode: str | None = None, config: Any = None
    ) -> tf.data.Dataset:
        """Build a fresh Dataset. Each time it is iterated, it goes on to the next epoch's order.

        Args:
            input_context: A `tf.distribute.InputContext`, which names the shard.
            mode: An Estimator's mode. Only training is sharded by `config`.
            config: An Estimator's `RunConfig`, which names the shard and the checkpoint.
        """
        built = [] if tf.executing_eagerly() else built_in(tf.compat.v1.get_default_graph())
        run = self._run(input_context, mode, config, len(built))
        built.append((self, run))
        return self._build(run, for_keras=False)

    def for_keras(self, input_context: Any = None) -> tf.data.Dataset:
        """Build a Dataset for Keras: with `remainder="pad"`, of (features, labels, weights)."""
        return self._build(self._run(input_context, None, None, 0), for_keras=True)

    @abc.abstractmethod
    def replace(self, **options: Any) -> InputFn:
        """Return an input_fn of the same data with these options changed."""

    @property
    def num_rows(self) -> int | None:
        """The rows in one epoch, over all shards. None for a stream."""
        return None

    @property
    def steps_per_epoch(self) -> int | None:
        """The steps that this shard takes in one epoch. None for a stream."""
        return None

    @functools.cached_property
    def element_spec(self) -> Any:
        """The type and static shape of each tensor in a batch."""
        with tf.Graph().as_default():
            return self._elements(Run(), for_keras=False).element_spec

    def describe(self, steps: int | None = None) -> Description:
        """Return the tensors' types and shapes, and how much of the data training would use.

        Args:
            steps: How many steps to take, from `start_step` on. By default, the whole run.
        """
        spec = self.element_spec
        is_pair = type(spec) is tuple and len(spec) == 2
        parts = zip(("feature", "label"), spec if is_pair else [spec], strict=False)
        columns = [column for role, part in parts for column in _columns(part, role, ())]
        return self._describe(columns, None if steps is None else whole_number("steps", steps, 0))

    def _describe(self, columns: list[Column], steps: int | None) -> Description:
        return describe_reader(columns, steps)

    def _run(self, input_context: Any, mode: str | None, config: Any, position: int) -> Run:
        """Return the caller's run. `position` counts the inputs built before in this graph."""
        return Run()

    def _build(self, run: Run, for_keras: bool) -> tf.data.Dataset:
        return self._elements(run, for_keras)

    @abc.abstractmethod
    def _elements(self, run: Run, for_keras: bool) -> tf.data.Dataset:
        """Return the batches, without looking at the data."""


def _columns(spec: Any, role: str, path: tuple[Any, ...]) -> Iterator[Column]:
    if isinstance(spec, (Mapping, tuple)):
        for key, each in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            yield from _columns(each, role, (*path, key))
        return
    form = {tf.RaggedTensorSpec: "ragged ", tf.SparseTensorSpec: "sparse "}.get(type(spec), "")
    name = ".".join(map(str, path)) or f"({role})"
    yield Column(name, role, form + spec.dtype.name, tuple(spec.shape.as_list()))


def with_our_options(dataset: tf.data.Dataset, sharded: bool) -> tf.data.Dataset:
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False  # reading ahead is up to us
    if sharded:
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)
