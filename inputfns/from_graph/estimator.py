"""The estimator that `Estimator.from_graph` returns."""

from __future__ import annotations

import contextlib
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.estimator.checkpoints import ModelDirMixin, latest_checkpoint, warn_of_no_checkpoint
from inputfns.estimator.divergence.hook import DivergenceError
from inputfns.estimator.event_files import event_writer, write_values
from inputfns.estimator.run_config import StrPath, complete_config
from inputfns.estimator.run_stats import RunSummary
from inputfns.from_graph import columns, inference, training
from inputfns.from_graph.serialization import (
    SerializedGraph,
    Weights,
    initial_weights,
    read_weights,
    save_weights,
)
from inputfns.from_graph.train_op import TrainOpBuilder
from inputfns.from_graph.user_graph import Network
from inputfns.shards.frames import own_copy
from inputfns.shards.persisting import ShardPlan, constant
from inputfns.shards.scheduling import active_client, client_for, task
from inputfns.shards.shards import Shards, plan_of
from inputfns.support.arguments import whole_number


class GraphEstimator(ModelDirMixin):
    """Trains a graph on placeholders, as Analytics Zoo Orca's estimator did.

    It works on the Dask workers while a `Client` is active, and otherwise in this process.

    Args:
        inputs: The placeholder, or list of them, for the features. The first dimension is None.
        outputs: The tensor, or list of them, that `predict` computes.
        labels: The placeholder, or list of them, for the labels.
        loss: A scalar: the mean over the batch.
        optimizer: One from `tf.compat.v1.train`.
        metrics: Scalar tensors by name, each a mean over the batch.
        clip_norm: The greatest L2 norm of each variable's gradient.
        clip_value: The greatest size of each value in a gradient, or `(low, high)`.
        updates: Ops to run at each training step, beside those in `UPDATE_OPS`.
        sess: A session whose variables give the starting weights, until there is a checkpoint.
        model_dir: The folder for checkpoints and summaries; by default a temporary one.
    """

    def __init__(
        self,
        *,
        inputs: Any,
        outputs: Any = None,
        labels: Any = None,
        loss: Any = None,
        optimizer: Any = None,
        metrics: Mapping[str, Any] | None = None,
        clip_norm: float | None = None,
        clip_value: float | tuple[float, float] | None = None,
        updates: Any = None,
        sess: Any = None,
        model_dir: StrPath | None = None,
    ) -> None:
        self._network = network = Network(inputs, outputs, labels, loss, metrics, updates)
        self._descent = None
        if optimizer is not None:
            if loss is None:
                raise InputError("optimizer has nothing to minimize.", "Pass loss as well.")
            self._descent = TrainOpBuilder(loss, optimizer, clip_norm, clip_value)
            self._updates = network.updates(self._descent)
        self._start = {} if sess is None else network.weights_in(sess)
        self._blueprint = SerializedGraph.of(network.graph)
        self._config = complete_config(None, model_dir)
        self._fed: dict[str, Any] = {}
        self.model_dir: str = self._config.model_dir
        self.last_run: RunSummary | None = None
        """The `steps`, `rows`, `seconds` and `input_wait` of the last fit to end well."""
        self.history: list[dict[str, float]] = []
        """The `global_step` and the validation scores after each epoch of the last fit."""

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        batch_size: int = 32,
        feature_cols: Sequence[Any] | None = None,
        label_cols: Sequence[Any] | None = None,
        validation_data: Any = None,
        *,
        feed_dict: Mapping[Any, tuple[Any, Any]] | None = None,
    ) -> GraphEstimator:
        """Train on from the latest checkpoint, and save one after each epoch.

        Args:
            data: `Shards`, a DataFrame or a list of them. A shard may be a dict of "x" and "y".
            epochs: Passes over the rows, each in a new order.
            batch_size: Rows in a step, over all workers together.
            feature_cols: A column for each of `inputs`.
            label_cols: A column for each of `labels`.
            validation_data: Evaluated after each epoch, for `history` and TensorBoard.
            feed_dict: For each other placeholder: (its value in training, its value otherwise).
        """
        network, descent = self._network, self._descent
        if descent is None:
            raise InputError("fit needs a loss and an optimizer.", "Pass them to from_graph.")
        epochs, batch_size = whole_number("epochs", epochs), whole_number("batch_size", batch_size)
        ports = columns.bound(network.ports, x=feature_cols, y=label_cols)
        fed, self._fed = map(network.fed, _phases(feed_dict or {}))
        layout = _layout(data, "data")
        client = client_for(layout.client)
        given = [*fed, *(port.tensor for port in ports)]
        network.check([self._updates, *descent.settings], given, on_cluster=client is not None)
        held_out = None if validation_data is None else _layout(validation_data, "validation_data")
        weights = self._weights(warn=False)
        self.history = []

        def plan(rows: list[int]) -> training.Job:
            if not sum(rows):
                raise InputError("data has no rows to train on.", "Check its files and filters.")
            step = descent.step(self._blueprint, self._updates, len(rows))
            return training.Job(step, weights, ports, fed, rows, batch_size, epochs)

        def validate(step: int) -> None:
            if held_out is not None:
                scores = self._scores(held_out, ports, batch_size, None)
                self.history.append({"global_step": step, **scores})
                with tf.Graph().as_default(), event_writer(self.eval_dir()) as writer:
                    write_values(writer, scores, step)

        if client is None:
            self.last_run = self._fit_here(layout, ports, plan, validate)
        else:
            self.last_run = self._fit_on(client, layout, ports, plan, validate)
        return self

    def evaluate(
        self,
        data: Any,
        batch_size: int = 1024,
        feature_cols: Sequence[Any] | None = None,
        label_cols: Sequence[Any] | None = None,
        *,
        feed_dict: Mapping[Any, Any] | None = None,
    ) -> dict[str, float]:
        """Return the `loss` and the metrics, as means over all rows.

        `feed_dict` has one value for each placeholder; by default the second one given to `fit`.
        """
        if not self._network.scores:
            raise InputError("evaluate needs a loss or metrics.", "Pass them to from_graph.")
        ports = columns.bound(self._network.ports, x=feature_cols, y=label_cols)
        return self._scores(_layout(data, "data"), ports, batch_size, feed_dict)

    def predict(
        self,
        data: Any,
        batch_size: int = 1024,
        feature_cols: Sequence[Any] | None = None,
        *,
        feed_dict: Mapping[Any, Any] | None = None,
    ) -> Shards:
        """Return lazy shards with one more column, `prediction`. The weights are read now."""
        if not self._network.outputs:
            raise InputError("predict needs outputs.", "Pass them to from_graph.")
        ports = columns.bound(self._network.ports, x=feature_cols)
        layout = _layout(data, "data")
        outputs = self._network.outputs
        parts = self._infer(inference.predicted, layout, outputs, ports, batch_size, feed_dict)
        return Shards(lambda: ShardPlan(parts, layout.names, layout.rows, layout.client))

    def _fit_here(
        self,
        layout: ShardPlan,
        ports: list[columns.Port],
        plan: Callable[[list[int]], training.Job],
        validate: Callable[[int], None],
    ) -> RunSummary:
        with tempfile.TemporaryDirectory(prefix="inputfns-") as folder:
            stored = [
                task(columns.spool, part, name=name, ports=ports, folder=folder, number=number)
                for number, (part, name) in enumerate(zip(layout.parts, layout.names, strict=True))
            ]
            job = plan([sum(layout.compute(stored))])
            config = self._config.replace(
                save_checkpoints_steps=job.steps_per_epoch, checkpoint_save_graph_def=False
            )
            return training.fit(job, 0, folder, config, [], lambda _, step: validate(step))

    def _fit_on(
        self,
        client: Any,
        layout: ShardPlan,
        ports: list[columns.Port],
        plan: Callable[[list[int]], training.Job],
        validate: Callable[[int], None],
    ) -> RunSummary:
        from inputfns.from_graph.dask_driver import Trainers  # Needs `distributed`.

        def after_epoch(step: int, weights: Weights) -> None:
            save_weights(weights, step, self._config)
            validate(step)

        with contextlib.closing(Trainers(client, len(layout.parts))) as trainers:
            job = plan(trainers.deal(layout, ports))
            if self.latest_checkpoint() is None:
                save_weights(initial_weights(job.step.blueprint, job.weights), 0, self._config)
            try:
                summary = trainers.train(job, self.model_dir, after_epoch)
            except DivergenceError as error:  # It names the trainer's own copy, which is deleted.
                kept = self.latest_checkpoint()
                if "Training diverged" in (story := str(error)):
                    story = story.rpartition("\n")[0]
                    error.args = (f"{story}\nThe last finite checkpoint is kept: {kept}",)
                error.checkpoint = kept
                raise
        print(summary, file=sys.stderr)
        return summary

    def _scores(
        self, layout: ShardPlan, ports: list[columns.Port], batch_size: int, feed_dict: Any
    ) -> dict[str, float]:
        scores = self._network.scores
        tasks = self._infer(inference.totals, layout, scores.values(), ports, batch_size, feed_dict)
        rows, *sums = map(sum, zip(*layout.compute(tasks), strict=True))
        if not rows:
            raise InputError(
                "There are no rows to evaluate.", "Check the data's files and filters."
            )
        return {name: float(total / rows) for name, total in zip(scores, sums, strict=True)}

    def _infer(
        self,
        function: Callable[..., Any],
        layout: ShardPlan,
        tensors: Any,
        ports: list[columns.Port],
        batch_size: int,
        feed_dict: Any,
    ) -> list[Any]:
        """Return a task for each shard. The weights are one task, so they travel once."""
        batch_size = whole_number("batch_size", batch_size)
        fed = self._fed | self._network.fed(feed_dict or {})
        given = [*fed, *(port.tensor for port in ports)]
        self._network.check(tensors, given, on_cluster=client_for(layout.client) is not None)
        own = self._blueprint.variables
        weights = {k: v for k, v in self._weights(warn=True).items() if f"{k}:0" in own}
        fetches = [each.name for each in tensors]
        shared = constant(
            inference.Inference(self._blueprint, weights, ports, fed, fetches, batch_size)
        )
        named = zip(layout.parts, layout.names, strict=True)
        return [task(function, part, shared, name=name) for part, name in named]

    def _weights(self, warn: bool) -> Weights:
        if checkpoint := latest_checkpoint(self.model_dir):
            weights = read_weights(checkpoint)
            self._network.check_weights(weights, checkpoint)
            return weights
        if warn and not self._start:
            warn_of_no_checkpoint(self.model_dir, stacklevel=4)
        return initial_weights(self._blueprint, self._start)


def _layout(data: Any, argument: str) -> ShardPlan:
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


def _phases(feed_dict: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    for key, pair in feed_dict.items():
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise ArgumentTypeError(
                f"feed_dict must give {key!r} a tuple: (value in training, value otherwise)."
            )
    return [{key: pair[phase] for key, pair in feed_dict.items()} for phase in (0, 1)]
