"""One trainer's part in a fit: its rows and the graph, handed to the Estimator's training loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from inputfns.estimator.divergence.hook import DivergenceError
from inputfns.estimator.loops.training import train
from inputfns.estimator.model import ModelGraph, ModelInput
from inputfns.estimator.run_config import RunConfig
from inputfns.estimator.run_stats import RunSummary
from inputfns.estimator.spec import EstimatorSpec, ModeKeys
from inputfns.factories import parquet_input_fn
from inputfns.from_graph.columns import Port
from inputfns.from_graph.serialization import WeightLoader, Weights
from inputfns.from_graph.train_op import Step
from inputfns.pipeline.options import WEIGHT


@dataclasses.dataclass(frozen=True)
class Job:
    """What all the trainers of one fit are told."""

    step: Step
    weights: Weights
    ports: list[Port]
    fed: dict[str, np.ndarray]
    rows: list[int]
    """How many rows each trainer has."""
    batch_size: int
    epochs: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-sum(self.rows) // self.batch_size)

    @property
    def first_step(self) -> int:
        return int(self.weights.get(self.step.global_step.removesuffix(":0"), 0))


def shares(rows: Sequence[int], batch_size: int, rank: int) -> np.ndarray:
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
    hooks: Sequence[Any],
    after_epoch: Callable[[Any, int], None] | None,
) -> RunSummary:
    """Train on the rows in `folder`. Each checkpoint is told to `after_epoch(session, step)`."""
    with tf.Graph().as_default() as graph:
        with tf.name_scope("inputfns_feed"):
            feed = ModelInput(_batches(job, rank, folder))
            values = feed.features | (feed.labels or {})
            inputs = {port.tensor: values[port.key] for port in job.ports}
            inputs |= {name: tf.constant(value) for name, value in job.fed.items()}
            inputs[job.step.rows] = tf.reduce_sum(values[WEIGHT])
        global_step = job.step.blueprint.build(inputs)[job.step.global_step]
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
    model = ModelGraph(graph, feed, spec, global_step, config, None)
    listeners = [_Epochs(job.first_step, after_epoch)] if after_epoch else []
    try:
        return train(model, hooks, listeners, job.epochs * job.steps_per_epoch, None)
    except DivergenceError as error:
        error.args = (str(error).partition("\ninputfns.diagnose")[0],)  # That takes a model_fn.
        raise


class _Epochs(tf.compat.v1.train.CheckpointSaverListener):
    def __init__(self, first_step: int, report: Callable[[Any, int], None]) -> None:
        self._first_step, self._report = first_step, report

    def after_save(self, session: Any, step: int) -> None:
        if step != self._first_step:
            self._report(session, step)


def _batches(job: Job, rank: int, folder: str) -> tf.data.Dataset:
    labels = [port.key for port in job.ports if port.role == "y"]
    rows = parquet_input_fn(
        sorted(tf.io.gfile.join(folder, name) for name in tf.io.gfile.listdir(folder)),
        label=labels or None,
        batch_size=job.batch_size,
        num_epochs=job.epochs,
        shuffle=True,
        seed=job.first_step * len(job.rows) + rank,
        shard=False,
    )
    sizes = shares(job.rows, job.batch_size, rank)
    dataset = rows.dataset()
    if len(job.rows) > 1:
        dataset = dataset.rebatch(sizes[sizes > 0])
    dataset = dataset.map(_weighing(1.0))
    if not sizes.all():
        # A graph may not cope with no rows, so it gets one that counts for nothing.
        one_row = rows.replace(batch_size=1, shuffle=False).dataset().take(1)
        filler = one_row.map(_weighing(0.0)).cache().repeat()
        choices = tf.data.Dataset.from_tensor_slices((sizes > 0).astype(np.int64))
        dataset = tf.data.Dataset.choose_from_datasets(
            [filler, dataset], choices.repeat(job.epochs)
        )
    return dataset.apply(tf.data.experimental.assert_cardinality(job.epochs * len(sizes)))


def _weighing(weight: float) -> Callable[..., Any]:
    @tf.autograph.experimental.do_not_convert
    def weighed(features: dict[str, tf.Tensor], *labels: Any) -> Any:
        rows = tf.shape(next(iter(features.values())))[:1]
        features = features | {WEIGHT: tf.fill(rows, weight)}
        return (features, *labels) if labels else features

    return weighed
