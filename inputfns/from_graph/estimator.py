"""The estimator that `Estimator.from_graph` returns.

It runs in the driver, and keeps no session. The weights come from the latest checkpoint in
`model_dir`, or else from the user's session and the initializers. `fit` hands a `Job` to a
`LocalTrainer` or to `DaskTrainers`. `evaluate` and `predict` make one task for each shard, which
runs wherever that shard is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import tensorflow as tf
from dask.delayed import Delayed

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.estimator.checkpoints import ModelDirMixin, warn_of_no_checkpoint
from inputfns.estimator.divergence.hook import DivergenceError, diverged
from inputfns.estimator.event_files import event_writer, write_values
from inputfns.estimator.run_config import RunConfig, StrPath, complete_config
from inputfns.estimator.run_stats import RunSummary
from inputfns.from_graph.columns import (
    Placeholder,
    Shard,
    row_count,
    shard_arrays,
    spool,
    with_columns,
)
from inputfns.from_graph.inference import Inference, evaluate_shard, predict_shard
from inputfns.from_graph.serialization import SerializedGraph, Weights, read_weights
from inputfns.from_graph.train_op import ClipValue, TrainOpBuilder
from inputfns.from_graph.training import Job, fit, planned
from inputfns.from_graph.user_graph import FeedDict, UserGraph
from inputfns.pipeline.order.plan import Plan
from inputfns.shards.frames import own_copy
from inputfns.shards.persisting import ShardPlan, constant
from inputfns.shards.scheduling import active_client, client_for, task
from inputfns.shards.shards import Shards, plan_of
from inputfns.support.arguments import whole_number
from inputfns.support.spill import scratch_folder

Data: TypeAlias = Shards | Shard | Sequence[Shard]


class GraphEstimator(ModelDirMixin):
    """Trains a graph on placeholders. `Estimator.from_graph` documents the arguments."""

    def __init__(
        self,
        user_graph: UserGraph,
        optimizer: tf.compat.v1.train.Optimizer | None,
        clip_norm: float | None,
        clip_value: ClipValue | None,
        sess: tf.compat.v1.Session | None,
        model_dir: StrPath | None,
    ) -> None:
        # `_builder` makes the training step. Without an optimizer it stays None, and `fit` raises.
        self._user_graph, self._builder = user_graph, None
        if optimizer is not None:
            self._builder = TrainOpBuilder(user_graph, optimizer, clip_norm, clip_value)
        self._session_weights = {} if sess is None else user_graph.weights_in(sess)
        self._graph = SerializedGraph.of(user_graph.graph)
        self._config = complete_config(None, model_dir)
        # The second value of each pair in the last fit's `feed_dict`, by the tensor's name.
        self._inference_feeds: dict[str, np.ndarray] = {}
        self.model_dir: str = self._config.model_dir
        self.last_run: RunSummary | None = None
        """The `steps`, `rows`, `seconds` and `input_wait` of the last fit to end well."""
        self.history: list[dict[str, float]] = []
        """The `global_step` and scores of each epoch of the last fit, if it had validation data."""

    def fit(
        self,
        data: Data,
        epochs: int = 1,
        batch_size: int = 32,
        feature_cols: Sequence[Hashable] | None = None,
        label_cols: Sequence[Hashable] | None = None,
        validation_data: Data | None = None,
        *,
        feed_dict: Mapping[tf.Tensor | str, tuple[object, object]] | None = None,
    ) -> GraphEstimator:
        """Train on from the latest checkpoint, and save one after each epoch.

        Args:
            data: `Shards`, a DataFrame or a list of them. A shard may be a dict of "x" and "y".
            epochs: How often to train on all the rows, each time in a new order.
            batch_size: Rows in a step, over all workers together. It is rounded up to a multiple of
                their number.
            feature_cols: A column for each of `inputs`.
            label_cols: A column for each of `labels`.
            validation_data: Evaluated after each epoch, for `history` and TensorBoard.
            feed_dict: For each other placeholder: (its value in training, its value otherwise).

        Returns:
            This estimator.

        Raises:
            InputError: If there is no optimizer, or the data does not fit the placeholders.
            DivergenceError: If the loss or a weight stops being finite.
            RuntimeError: If a Dask worker dies or its trainer fails.
            TimeoutError: If the trainers on a cluster take no step in ten minutes.
        """
        if self._builder is None:
            raise InputError("fit needs a loss and an optimizer.", "Pass them to from_graph.")
        epochs, batch_size = whole_number("epochs", epochs), whole_number("batch_size", batch_size)
        placeholders = with_columns(self._user_graph.placeholders, x=feature_cols, y=label_cols)
        feeds, self._inference_feeds = map(self._user_graph.feed_arrays, _unzip(feed_dict or {}))
        shards = _shards_of(data, "data")
        client, fed = client_for(shards.client), [*feeds, *(each.name for each in placeholders)]
        self._user_graph.check_runnable(self._builder.targets, fed, on_cluster=client is not None)
        held_out = (
            None if validation_data is None else _shards_of(validation_data, "validation_data")
        )
        weights = self._weights(warn=False)
        self.history = []

        def validate(step: int) -> None:
            if held_out is not None:
                scores = self._scores(held_out, placeholders, batch_size, None)
                self.history.append({"global_step": step, **scores})
                with tf.Graph().as_default(), event_writer(self.eval_dir()) as writer:
                    write_values(writer, scores, step)

        if client is not None:
            from inputfns.from_graph.dask_driver import DaskTrainers  # Needs `distributed`.
        trainers = LocalTrainer() if client is None else DaskTrainers(client, most=batch_size)
        with contextlib.closing(trainers):
            plan = trainers.distribute(shards, placeholders, batch_size, epochs)
            step = self._builder.step(self._graph, plan.workers)
            job = Job(step, weights, placeholders, feeds, plan)
            try:
                self.last_run = trainers.train(job, self._config, validate)
            except DivergenceError as error:
                if error.is_at_start:
                    raise
                # Its remedy suggests `diagnose`, which needs a model_fn. On a cluster it also
                # names the trainer's own checkpoint, which is about to be deleted.
                kept = self.latest_checkpoint()
                raise diverged(error.problem, error.step, error.cause, kept) from None
        return self

    def evaluate(
        self,
        data: Data,
        batch_size: int = 1024,
        feature_cols: Sequence[Hashable] | None = None,
        label_cols: Sequence[Hashable] | None = None,
        *,
        feed_dict: FeedDict | None = None,
    ) -> dict[str, float]:
        """Return the `loss` and the metrics, as means over all rows.

        Args:
            data: `Shards`, a DataFrame or a list of them. A shard may be a dict of "x" and "y".
            batch_size: The most rows of a shard that are computed at a time.
            feature_cols: A column for each of `inputs`.
            label_cols: A column for each of `labels`.
            feed_dict: One value for each other placeholder. By default, the second of the two
                values that `fit` was given.

        Raises:
            InputError: If there is no loss or metric, or the data is empty or does not fit the
                placeholders.
        """
        if not self._user_graph.scores:
            raise InputError("evaluate needs a loss or metrics.", "Pass them to from_graph.")
        placeholders = with_columns(self._user_graph.placeholders, x=feature_cols, y=label_cols)
        return self._scores(_shards_of(data, "data"), placeholders, batch_size, feed_dict)

    def predict(
        self,
        data: Data,
        batch_size: int = 1024,
        feature_cols: Sequence[Hashable] | None = None,
        *,
        feed_dict: FeedDict | None = None,
    ) -> Shards:
        """Return the same rows as lazy shards, with one more column, `prediction`.

        The weights are read now, so later training does not change the result. With several
        outputs, a DataFrame's column holds tuples.

        Args:
            data: `Shards`, a DataFrame or a list of them. A shard may be a dict with an "x".
            batch_size: The most rows of a shard that are computed at a time.
            feature_cols: A column for each of `inputs`.
            feed_dict: One value for each other placeholder. By default, the second of the two
                values that `fit` was given.

        Raises:
            InputError: If there are no `outputs`, or a placeholder that they need is not fed.
        """
        if not self._user_graph.outputs:
            raise InputError("predict needs outputs.", "Pass them to from_graph.")
        placeholders = with_columns(self._user_graph.placeholders, x=feature_cols)
        shards, outputs = _shards_of(data, "data"), self._user_graph.outputs
        parts = self._tasks(predict_shard, shards, outputs, placeholders, batch_size, feed_dict)
        return Shards(lambda: ShardPlan(parts, shards.names, shards.rows, shards.client))

    def _scores(
        self, shards: ShardPlan, inputs: list[Placeholder], batch_size: int, feeds: FeedDict | None
    ) -> dict[str, float]:
        """Return the loss and each metric as a mean over all the shards' rows, by name.

        `inputs` has the placeholders of both the features and the labels.
        """
        scores = self._user_graph.scores
        tasks = self._tasks(evaluate_shard, shards, scores.values(), inputs, batch_size, feeds)
        rows, *sums = map(sum, zip(*shards.compute(tasks), strict=True))
        if not rows:
            raise InputError("There are no rows to evaluate.", "Check the files and filters.")
        return {name: float(total / rows) for name, total in zip(scores, sums, strict=True)}

    def _tasks(
        self,
        function: Callable[[Shard, Inference, str], object],
        shards: ShardPlan,
        tensors: Collection[tf.Tensor],
        placeholders: list[Placeholder],
        batch_size: int,
        feed_dict: FeedDict | None,
    ) -> list[Delayed]:
        """Return a Dask task for each shard, in which `function` computes `tensors` on that shard.

        `function` is `evaluate_shard` or `predict_shard`. The graph and the weights are a task of
        their own, which all the others share.
        """
        batch_size = whole_number("batch_size", batch_size)
        feeds = self._inference_feeds | self._user_graph.feed_arrays(feed_dict or {})
        client, fed = client_for(shards.client), [*feeds, *(each.name for each in placeholders)]
        self._user_graph.check_runnable(tensors, fed, on_cluster=client is not None)
        graph, fetches = self._graph, [each.name for each in tensors]
        # A checkpoint may also hold the optimizer's variables, which the user's graph lacks.
        weights = {k: v for k, v in self._weights(warn=True).items() if f"{k}:0" in graph.variables}
        shared = constant(Inference(graph, weights, placeholders, feeds, fetches, batch_size))
        named = zip(shards.parts, shards.names, strict=True)
        return [task(function, part, shared, name=name) for part, name in named]

    def _weights(self, warn: bool) -> Weights:
        """Return the latest checkpoint's weights, or else the session's and the initializers'.

        With `warn`, it warns if there is neither a checkpoint nor a weight from the user's session.
        """
        if checkpoint := self.latest_checkpoint():
            weights = read_weights(checkpoint)
            self._user_graph.check_weights(weights, checkpoint)
            return weights
        if warn and not self._session_weights:
            warn_of_no_checkpoint(self.model_dir)
        return self._graph.initial_weights(self._session_weights)


class LocalTrainer:
    """The one trainer of a fit in this process. `DaskTrainers` has the same methods."""

    def __init__(self) -> None:
        self._folder = scratch_folder()
        self.close = self._folder.cleanup

    def distribute(
        self, shards: ShardPlan, placeholders: list[Placeholder], batch_size: int, epochs: int
    ) -> Plan:
        """Write the shards to the trainer's folder, and return the plan of the fit."""
        folder = self._folder.name
        tasks = [
            task(_spool_shard, part, name=name, number=at, placeholders=placeholders, folder=folder)
            for at, (part, name) in enumerate(zip(shards.parts, shards.names, strict=True))
        ]
        return planned(sum(shards.compute(tasks)), batch_size, epochs, workers=1)

    def train(self, job: Job, config: RunConfig, validate: Callable[[int], None]) -> RunSummary:
        """Run the job on this thread. After each epoch it saves, and then calls `validate`."""
        config = config.replace(
            save_checkpoints_steps=job.plan.steps_per_epoch, checkpoint_save_graph_def=False
        )
        return fit(job, 0, self._folder.name, config, [], lambda _, step: validate(step))


def _spool_shard(
    shard: Shard, name: str, number: int, placeholders: list[Placeholder], folder: str
) -> int:
    """Write a whole shard to the folder, and return its row count."""
    arrays = shard_arrays(shard, name, placeholders)
    spool(arrays, number, placeholders, folder)
    return row_count(arrays)


def _shards_of(data: Data, argument: str) -> ShardPlan:
    """Return the plan of the data's shards. `argument` is what an error calls the data.

    With a Dask client, a lone DataFrame is cut into a shard for each worker. In a list, each
    DataFrame or dict is one shard.
    """
    if isinstance(data, pd.DataFrame):
        client = active_client()
        data = Shards.from_pandas(data, (client and len(client.nthreads())) or None)
    if not isinstance(data, Shards):
        shards = data if isinstance(data, list | tuple) else [data]
        if not shards or not all(isinstance(each, pd.DataFrame | Mapping) for each in shards):
            raise ArgumentTypeError(
                f"{argument} must be Shards, a DataFrame, a dict of 'x' and 'y', or a list of "
                f"DataFrames or of dicts, not {type(data).__name__}."
            )
        data = Shards([constant(own_copy(each)) for each in shards])
    return plan_of(data)


def _unzip(feed_dict: Mapping[tf.Tensor | str, tuple[object, object]]) -> list[FeedDict]:
    """Return the values for training, and those for evaluation and prediction."""
    for key, pair in feed_dict.items():
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise ArgumentTypeError(
                f"feed_dict must give {key!r} a tuple: (value in training, value otherwise)."
            )
    return [{key: pair[phase] for key, pair in feed_dict.items()} for phase in (0, 1)]
