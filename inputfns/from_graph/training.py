"""One trainer's part in a fit: its rows and the graph, handed to the Estimator's training loop.

Trainers are the shards of one ordinary input with `remainder="pad"`. That input's plan says which
rows each trainer holds, and gives them all the same number of steps. Trainers share no files, so
each keeps its own share for the whole fit, and shuffles it anew in each epoch.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from inputfns.errors import InputError
from inputfns.estimator.loops.modes import train
from inputfns.estimator.model import ModelGraph, ModelInput
from inputfns.estimator.run_config import RunConfig
from inputfns.estimator.run_stats import RunSummary
from inputfns.estimator.spec import EstimatorSpec, ModeKeys
from inputfns.factories import parquet_input_fn
from inputfns.from_graph.columns import Placeholder
from inputfns.from_graph.serialization import WeightLoader, Weights
from inputfns.from_graph.train_op import TrainingStep
from inputfns.input_fn import as_one_share
from inputfns.pipeline.options import WEIGHT
from inputfns.pipeline.order.plan import Plan

EpochCallback: TypeAlias = Callable[[tf.compat.v1.Session, int], None]
"""Gets the session and the global step, once an epoch's checkpoint is saved."""


@dataclasses.dataclass(frozen=True)
class Job:
    """What all the trainers of one fit are told."""

    step: TrainingStep
    weights: Weights
    placeholders: list[Placeholder]
    feed_dict: dict[str, np.ndarray]  # The training values of the other placeholders, by name.
    plan: Plan

    @property
    def first_step(self) -> int:
        """The global step at which this fit begins."""
        return int(self.weights.get(self.step.global_step.removesuffix(":0"), 0))


def planned(rows: int, batch_size: int, epochs: int, workers: int) -> Plan:
    """Return the plan of a fit on at most `workers` trainers. The plan's `workers` counts them.

    There are fewer trainers if the data or a batch lacks a row for each. `batch_size` counts
    the rows of all trainers, and is rounded up so that they have equal parts of it: 32 rows for 3
    trainers become 33, and the plan's own `batch_size` is 11.
    """
    if not rows:
        raise InputError("data has no rows to train on.", "Check its files and filters.")
    trainers = min(workers, batch_size, rows)
    own_batch = -(-batch_size // trainers)
    return Plan(rows, own_batch, "pad", epochs, workers=trainers, replicas=1, lanes=trainers)


def fit(
    job: Job,
    rank: int,
    folder: str,
    config: RunConfig,
    hooks: Sequence[tf.compat.v1.train.SessionRunHook],
    after_epoch: EpochCallback | None,
) -> RunSummary:
    """Train on the Parquet files in `folder`, as the trainer of this rank.

    It builds a graph in which the batches take the place of the user's placeholders, and returns
    the summary of this trainer's steps. The weights come from the job, and not from a checkpoint.
    `after_epoch` is called after each save but the first, so `config` must save once an epoch.
    """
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
    return train(model, hooks, listeners, job.plan.total_steps, None)


class _EpochListener(tf.compat.v1.train.CheckpointSaverListener):
    """Calls `report` after each epoch's checkpoint, but not after the save as training starts."""

    def __init__(self, first_step: int, report: EpochCallback) -> None:
        self._first_step, self._report = first_step, report

    def after_save(self, session: tf.compat.v1.Session, step: int) -> None:
        if step != self._first_step:
            self._report(session, step)


def _batches(job: Job, rank: int, folder: str) -> tf.data.Dataset:
    """Return this trainer's batches for all the epochs of the fit.

    The folder holds only its own share. The input is told how many rows the others have, so that it
    plans the same number of steps as they do. The seed differs for each trainer, and for each fit
    that goes on from a later step.
    """
    plan, labels = job.plan, [each.key for each in job.placeholders if each.role == "y"]
    own_rows = parquet_input_fn(
        sorted(tf.io.gfile.join(folder, name) for name in tf.io.gfile.listdir(folder)),
        label=labels or None,
        batch_size=plan.batch_size,
        num_epochs=plan.epochs,
        shuffle=True,
        seed=job.first_step * plan.workers + rank,
        shard=(rank, plan.workers),
        remainder="pad",
    )
    rows_elsewhere = plan.rows - len(plan.share(rank, epoch=0))
    return as_one_share(own_rows, rows_elsewhere).dataset().map(_without_filler)


@tf.autograph.experimental.do_not_convert
def _without_filler(features: dict[str, tf.Tensor], *labels: dict[str, tf.Tensor]) -> object:
    """Cut the filler off the end of a batch, since the user's graph averages over all its rows.

    A graph may not cope with no rows. So a batch of nothing but filler keeps one row, whose weight
    of 0 leaves it out of the trainers' average.
    """
    rows = tf.maximum(tf.math.count_nonzero(features[WEIGHT]), 1)
    batch = (features, *labels) if labels else features
    return tf.nest.map_structure(lambda column: column[:rows], batch)
