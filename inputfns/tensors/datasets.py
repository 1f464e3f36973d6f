"""Builds the Dataset of a pipeline, with its length and our options."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator

import numpy as np
import tensorflow as tf

from inputfns.errors import InputError
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.reader import ReaderPipeline
from inputfns.pipeline.run import Run
from inputfns.support.nests import Nest, flatten
from inputfns.support.user_warnings import warn
from inputfns.tensors import bridge
from inputfns.tensors.blocks import batches_of
from inputfns.tensors.starts import OptimizerStart, Start


def rows_dataset(pipeline: Pipeline, run: Run | None, for_keras: bool) -> tf.data.Dataset:
    """Return the batches of a run, or for None a Dataset that only shows their types."""
    own = run or Run()
    start = Start(own.start_step, own.replicas)
    dataset = batches_of(pipeline, own, pipeline.layout.element(for_keras), start)
    if run is None:
        return dataset
    length, plan = None, pipeline.plan(run)
    if pipeline.options.num_epochs is None:
        length = tf.data.INFINITE_CARDINALITY
    elif not run.start_step:  # or else the first pass is shorter, and no one length is true
        length = plan and plan.total_steps and plan.total_steps * run.replicas
    elif for_keras:
        warn(
            "Keras takes the length of the first pass, which start_step shortens, for that of "
            "every epoch. For more than one, use for_keras(resume_from=model) in its place, or "
            "num_epochs=None and fit(steps_per_epoch=...)."
        )
    if length is not None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(length))
    return with_our_options(dataset, sharded=run.workers > 1)


def resuming_dataset(pipeline: Pipeline, run: Run, model: object) -> tf.data.Dataset:
    """Return batches for Keras, whose every iterator begins where the model's optimizer stands."""
    plan = pipeline.plan(run)
    if run.start_step:
        raise InputError("resume_from and start_step both say where to begin.", "Pass only one.")
    if plan is None and pipeline.options.num_epochs is not None:
        raise InputError(
            "a generator's epochs have no known length, so a step does not tell the epoch.",
            "Pass num_epochs=None, and fit(steps_per_epoch=...).",
        )
    steps = None if plan is None else plan.total_steps
    start = OptimizerStart(model, steps)
    dataset = batches_of(pipeline, run, pipeline.layout.element(for_keras=True), start)
    # Keras must take a whole pass for the length of an epoch, though a resumed one is shorter.
    # assert_cardinality would fail then. But a repeat counts as endless, even if it is of nothing.
    nothing = dataset.take(0).filter(bridge.no_autograph(lambda *_: False)).repeat()
    dataset = dataset.concatenate(nothing).take(-1 if steps is None else steps * run.replicas)
    return with_our_options(dataset, sharded=run.workers > 1)


def reader_dataset(pipeline: ReaderPipeline) -> tf.data.Dataset:
    specs = flatten(pipeline.read_specs)
    pack = pipeline.packer()  # TensorFlow keeps `build`, which must not keep the reader.

    def make_pass(stop: threading.Event) -> Generator[bridge.Arrays, None, None]:
        return pipeline.flat_batches()

    def build(tensors: Iterator[tf.Tensor]) -> Nest:
        return pack(bridge.shaped(next(tensors), spec.shape) for spec in specs)

    blank = [np.empty(0, spec.dtype) for spec in specs]
    in_step = tf.data.Options()
    in_step.experimental_optimization.map_parallelization = False  # it would read ahead
    dataset = bridge.stream(make_pass, blank, 0, build).with_options(in_step)
    return with_our_options(dataset, sharded=True)


def with_our_options(dataset: tf.data.Dataset, sharded: bool) -> tf.data.Dataset:
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False  # reading ahead is up to us
    if sharded:
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)
