"""One trainer's part in a fit: its rows and the graph, handed to the Estimator's training loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from inputfns.estimator.loops.modes import train
from inputfns.estimator.model import ModelGraph, ModelInput
from inputfns.estimator.run_config import RunConfig
from inputfns.estimator.run_stats import RunSummary
from inputfns.estimator.spec import EstimatorSpec, ModeKeys
from inputfns.factories import parquet_input_fn
from inputfns.from_graph.columns import Placeholder
from inputfns.from_graph.serialization import WeightLoader, Weights
from inputfns.from_graph.train_op import TrainingStep
from inputfns.pipeline.options import WEIGHT

EpochCallback: TypeAlias = Callable[[tf.compat.v1.Session, int], None]
"""Gets the session and the global step, once an epoch's checkpoint is saved."""


@dataclasses.dataclass(frozen=True)
class Job:
    """What all the trainers of one fit are told."""

    step: TrainingStep
    weights: Weights
    placeholders: list[Placeholder]
    feed_dict: dict[str, np.ndarray]
    rows: list[int]  # How many rows each trainer has.
    batch_size: int
    epochs: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-sum(self.rows) // self.batch_size)

    @property
    def first_step(self) -> int:
        return int(self.weights.get(self.step.global_step.removesuffix(":0"), 0))


def batch_shares(rows: Sequence[int], batch_size: int, rank: int) -> np.ndarray:
    """Return how many rows this trainer adds to each batch of an epoch.

    Each takes part in proportion to its rows, and the parts add up to exactly `batch_size`.
    """
    left = sum(rows)
    # The rows taken before each step. Python's integers, since the products may pass 2**63.
    taken = np.array([*range(0, left, batch_size), left], object)
    for own in rows[:rank]:
        taken, left = taken - taken * own // left, left - own
    return np.diff(taken * rows[rank] // left).astype(np.int64)


def fit(
    job: Job,
    rank: int,
    folder: str,
    config: RunConfig,
    hooks: Sequence[tf.compat.v1.train.SessionRunHook],
    after_epoch: EpochCallback | None,
) -> RunSummary:
    """Train on the Parquet files in `folder`, as the trainer of this rank."""
    with tf.Graph().as_default() as graph:
        with tf.name_scope("inputfns_feed"):
            model_input = ModelInput(_batches(job, rank, folder))
            values = model_input.features | (model_input.labels or {})
            inputs = {each.name: values[each.key] for each in job.placeholders}
            inputs |= {name: tf.constant(value) for name, value in job.feed_dict.items()}
            inputs[job.step.rows] = tf.reduce_sum(values[WEIGHT])
        global_step = job.step.graph.build(inputs)[job.step.global_step]
        graph.add_to_collection(tf.compat.v1.GraphKeys.GLOBAL_STEP, global_step)
        loader = WeightLoader(job.weights)
        spec = EstimatorSpec(
            ModeKeys.TRAIN,
            loss=tf.reshape(graph.as_graph_element(job.step.loss), []),
            train_op=graph.as_graph_element(job.step.train_op),
            scaffold=tf.compat.v1.train.Scaffold(
                init_op=tf.no_op(), init_fn=lambda _, session: loader.load(session)
            ),
        )
    model = ModelGraph(graph, model_input, spec, global_step, config, None)
    listeners = [_EpochListener(job.first_step, after_epoch)] if after_epoch else []
    return train(model, hooks, listeners, job.epochs * job.steps_per_epoch, None)


class _EpochListener(tf.compat.v1.train.CheckpointSaverListener):
    def __init__(self, first_step: int, report: EpochCallback) -> None:
        self._first_step, self._report = first_step, report

    def after_save(self, session: tf.compat.v1.Session, step: int) -> None:
        if step != self._first_step:
            self._report(session, step)


def _batches(job: Job, rank: int, folder: str) -> tf.data.Dataset:
    labels = [each.key for each in job.placeholders if each.role == "y"]
    rows = parquet_input_fn(
        sorted(tf.io.gfile.join(folder, name) for name in tf.io.gfile.listdir(folder)),
        label=labels or None,
        batch_size=job.batch_size,
        num_epochs=job.epochs,
        shuffle=True,
        seed=job.first_step * len(job.rows) + rank,
        shard=False,
    )
    sizes = batch_shares(job.rows, job.batch_size, rank)
    dataset = rows.dataset()
    if len(job.rows) > 1:
        dataset = dataset.rebatch(sizes[sizes > 0])
    dataset = dataset.map(_with_weight(1.0))
    if not sizes.all():
        # A graph may not cope with no rows, so it gets one that counts for nothing.
        one_row = rows.replace(batch_size=1, shuffle=False).dataset().take(1)
        filler = one_row.map(_with_weight(0.0)).cache().repeat()
        choices = tf.data.Dataset.from_tensor_slices((sizes > 0).astype(np.int64))
        dataset = tf.data.Dataset.choose_from_datasets(
            [filler, dataset], choices.repeat(job.epochs)
        )
    return dataset.apply(tf.data.experimental.assert_cardinality(job.epochs * len(sizes)))


def _with_weight(weight: float) -> Callable[..., object]:
    @tf.autograph.experimental.do_not_convert
    def with_weight(features: dict[str, tf.Tensor], *labels: object) -> object:
        rows = tf.shape(next(iter(features.values())))[:1]
        features = features | {WEIGHT: tf.fill(rows, weight)}
        return (features, *labels) if labels else features

    return with_weight
