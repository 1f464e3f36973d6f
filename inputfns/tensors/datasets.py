"""Builds the Dataset of a pipeline, with its length and our options.

There is one function for each caller: `rows_dataset` for an input_fn, `epoch_dataset` for
`inputfns.fit`, `resuming_dataset` for `for_keras(resume_from=...)`, and `reader_dataset` for
`reader_input_fn`. tf.data cannot see the length of what comes over the bridge, and Keras needs it
to size an epoch. So the length is declared here, from the plan. A generator or a reader has no
plan, and a pass that `start_step` shortens is not always given a length.
"""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterator

import numpy as np
import tensorflow as tf

from inputfns.errors import InputError
from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.reader import ReaderPipeline
from inputfns.support.nests import Nest, flatten
from inputfns.support.user_warnings import warn
from inputfns.tensors import bridge
from inputfns.tensors.blocks import batches_of
from inputfns.tensors.optimizer_start import OptimizerStart
from inputfns.tensors.starts import Start


def rows_dataset(pipeline: Pipeline, assignment: Assignment | None) -> tf.data.Dataset:
    """Return one worker's batches.

    Without an assignment, the Dataset is meant only to show their types. It then has the batches of
    a lone worker, with no declared length and none of our options.
    """
    assigned = assignment or Assignment()
    dataset = batches_of(pipeline, assigned, Start(assigned.start_step, assigned.replicas))
    if assignment is None:
        return dataset
    plan = pipeline.plan(assignment)
    # The batches in a whole pass, or None if that is not known.
    length = plan and plan.total_steps and plan.total_steps * assignment.replicas
    if pipeline.options.num_epochs is None:
        dataset = dataset.apply(
            tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
        )
    elif length is not None and not assignment.start_step:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(length))
    elif length and tf.executing_eagerly() and not assignment.file_sets:
        dataset = _of_at_most(dataset, length)
    elif assignment.start_step and assignment.for_keras:
        warn(
            "Keras takes the length of the first pass, which start_step shortens, for that of "
            "every epoch. For more than one, use inputfns.fit."
        )
    return with_our_options(dataset, sharded=assignment.workers > 1)


def _of_at_most(dataset: tf.data.Dataset, length: int) -> tf.data.Dataset:
    """Return a Dataset that declares `length` batches, but may end sooner. -1 means endless.

    A resumed first pass is shorter than a whole one. Keras would give every epoch the length of
    that first pass, and `assert_cardinality` would fail on it. But tf.data counts a repeat as
    endless, even a repeat of nothing. So with one appended, `take(length)` has that very length.
    """
    nothing = dataset.take(0).filter(bridge.no_autograph(lambda *_: False)).repeat()
    return dataset.concatenate(nothing).take(length)


def epoch_dataset(
    pipeline: Pipeline, assignment: Assignment, start: Start, steps: int | None
) -> tf.data.Dataset:
    """Return a Dataset whose every iterator gives `steps` batches, from where `start` says.

    With `steps=None`, an iterator goes on to the end of its pass, and no length is declared.
    """
    dataset = batches_of(pipeline, assignment, start)
    if steps is not None:
        dataset = dataset.take(steps).apply(tf.data.experimental.assert_cardinality(steps))
    return with_our_options(dataset, sharded=assignment.workers > 1)


def resuming_dataset(pipeline: Pipeline, assignment: Assignment, model: object) -> tf.data.Dataset:
    """Return batches for Keras, whose every iterator begins where the model stands."""
    plan = pipeline.plan(assignment)
    if assignment.start_step:
        raise InputError("resume_from and start_step both say where to begin.", "Pass only one.")
    if plan is None and pipeline.options.num_epochs is not None:
        raise InputError(
            "a generator's epochs have no known length, so a step does not tell the epoch.",
            "Use inputfns.fit. Or pass num_epochs=None, and fit(steps_per_epoch=...).",
        )
    steps = None if plan is None else plan.total_steps
    dataset = batches_of(pipeline, assignment, OptimizerStart(model, steps))
    dataset = _of_at_most(dataset, -1 if steps is None else steps * assignment.replicas)
    return with_our_options(dataset, sharded=assignment.workers > 1)


def reader_dataset(pipeline: ReaderPipeline) -> tf.data.Dataset:
    """Return the batches of a reader, which is the user's function that makes one batch a call.

    Neither the bridge nor tf.data reads ahead here, so only the reader's own `prefetch` does. With
    `prefetch=0`, each batch is read when it is asked for. tf.data does not shard the batches
    either, so every worker keeps all that its own reader gives.
    """
    specs = flatten(pipeline.read_specs)
    pack = pipeline.packer()  # TensorFlow keeps `build`, which must not keep the reader.

    def make_pass(stop: threading.Event) -> Generator[bridge.Arrays, None, None]:
        return pipeline.flat_batches()

    def build(tensors: Iterator[tf.Tensor]) -> Nest:
        return pack(bridge.shaped(next(tensors), spec.shape) for spec in specs)

    blank = [np.empty(0, spec.dtype) for spec in specs]
    serial_maps = tf.data.Options()
    serial_maps.experimental_optimization.map_parallelization = False  # It would read ahead.
    # The bridge reads 0 items ahead.
    dataset = bridge.stream(make_pass, blank, 0, build).with_options(serial_maps)
    return with_our_options(dataset, sharded=True)


def with_our_options(dataset: tf.data.Dataset, sharded: bool) -> tf.data.Dataset:
    """Turn off tf.data's own prefetching and, if the rows are already `sharded`, its sharding."""
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False  # reading ahead is up to us
    if sharded:
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)
