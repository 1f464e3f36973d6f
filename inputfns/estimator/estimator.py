"""The Estimator's methods. Each checks its arguments, builds a graph and hands it to a loop.

An estimator keeps no graph, session or weights between calls. It holds a `ModelBuilder`, and the
weights are in the checkpoints of `model_dir`. So a call starts from the latest checkpoint,
whichever process wrote it, unless it is given another. The public class in
`inputfns/public_estimator.py` adds `from_graph`.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from typing_extensions import Self

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.estimator.calling import call_model_fn, check_model_fn
from inputfns.estimator.checkpoints import (
    ModelDirMixin,
    WarmStartSettings,
    find_checkpoint,
    warm_start_settings,
    warn_of_no_checkpoint,
)
from inputfns.estimator.contrib.arrays import Data, concatenated, resolve_input_fn
from inputfns.estimator.contrib.model_fn_ops import MetricSpecs
from inputfns.estimator.distributed import roles
from inputfns.estimator.distributed.record import RecordWriter, steps_to_skip
from inputfns.estimator.export.saved_model import AnyReceiver, ReceiverFns, export_saved_model
from inputfns.estimator.loops import modes
from inputfns.estimator.loops.modes import EvalResult
from inputfns.estimator.model import ModelBuilder, ModelGraph
from inputfns.estimator.run_config import RunConfig, StrPath, complete_config, with_attributes
from inputfns.estimator.run_stats import RunSummary
from inputfns.estimator.spec import Hooks, Listeners, ModeKeys, checked_hooks, checked_listeners
from inputfns.support.arguments import step_count
from inputfns.support.nests import Nest


def _part_of_builder(name: str, kind: type = object) -> Any:
    """Return a property that reads and replaces the field `name` of the estimator's builder.

    A subclass that sets `self._params` thus changes the models that are built afterwards. But a
    subclass may also use such a name for a purpose of its own. So a value that is not a `kind`, or
    that is set before `__init__`, is stored on the instance, as are all later values of that name.
    The builder is then left alone.
    """

    def get(self: ModelFnEstimator) -> object:
        attributes = vars(self)
        return attributes[f"_{name}"] if f"_{name}" in attributes else getattr(self._builder, name)

    def put(self: ModelFnEstimator, value: object) -> None:
        if hasattr(self, "_builder") and isinstance(value, kind) and f"_{name}" not in vars(self):
            changes: dict[str, Any] = {name: value}
            self._builder = dataclasses.replace(self._builder, **changes)
        else:
            vars(self)[f"_{name}"] = value

    return property(get, put)


class ModelFnEstimator(ModelDirMixin):
    """All of `inputfns.Estimator` except `from_graph`. That class documents the arguments."""

    # Subclasses that were written for tf.estimator read and set these.
    _config = _part_of_builder("config", RunConfig)
    _model_fn = _part_of_builder("model_fn")
    _params = _part_of_builder("params")

    def __init__(
        self,
        model_fn: Callable[..., object],
        model_dir: StrPath | None = None,
        config: RunConfig | None = None,
        params: object = None,
        warm_start_from: StrPath | WarmStartSettings | None = None,
    ) -> None:
        check_model_fn(model_fn, params)
        self._builder = ModelBuilder(
            model_fn=model_fn,
            params=copy.deepcopy({} if params is None else params),
            warm_start=warm_start_settings(warm_start_from),
            config=complete_config(config, model_dir),
        )
        self.last_run: RunSummary | None = None
        """The `steps`, `rows`, `seconds` and `input_wait` of the last successful training."""

    @property
    def model_dir(self) -> str:
        """The folder for checkpoints and summaries."""
        return self.config.model_dir

    @property
    def config(self) -> RunConfig:
        """The settings, with `model_dir` and `session_config` filled in."""
        return self._builder.config

    @property
    def params(self) -> Any:
        """A copy of the params."""
        return copy.deepcopy(self._builder.params)

    @property
    def model_fn(self) -> Callable[[Nest, Nest, str, RunConfig], Any]:
        """The model_fn with its params bound, as a function of features, labels, mode, config."""

        def model_fn(features: Nest, labels: Nest, mode: str, config: RunConfig) -> object:
            function = self._builder.model_fn
            return call_model_fn(function, features, labels, mode, self.params, config)

        return model_fn

    def fit(
        self,
        x: Data | None = None,
        y: Data | None = None,
        input_fn: Callable[..., object] | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        monitors: Hooks = None,
        max_steps: int | None = None,
    ) -> Self:
        """Train on `input_fn`, or on the data `x` and its labels `y`, as `train` does.

        Each of `x` and `y` is an array, a dict of arrays or pandas data; a DataFrame of numbers
        becomes a matrix. The rows are shuffled and cut into batches of `batch_size`, by default all
        of them. They repeat if `steps` or `max_steps` is given, and are read once otherwise.
        `monitors` is a list of hooks.

        Args:
            x: The features, in place of `input_fn`: an array, a dict of arrays or pandas data.
            y: The labels of `x`.
            input_fn: An input from a factory, or a function that returns a Dataset or `(features,
                labels)`.
            steps: How many more steps to take.
            batch_size: The rows of `x` in one batch. By default, all.
            monitors: `SessionRunHook`s, which are called around each step.
            max_steps: The global step at which to stop.

        Returns:
            This estimator.

        Raises:
            DivergenceError: If the loss or a weight stops being finite.
        """
        hooks = checked_hooks(monitors, "monitors")
        endless = bool(steps or max_steps)
        input_fn = resolve_input_fn(input_fn, x, y, batch_size, shuffle=True, endless=endless)
        return self.train(input_fn, hooks=hooks, steps=steps, max_steps=max_steps)

    def partial_fit(
        self,
        x: Data | None = None,
        y: Data | None = None,
        input_fn: Callable[..., object] | None = None,
        steps: int | None = 1,
        batch_size: int | None = None,
        monitors: Hooks = None,
    ) -> Self:
        """Train as `fit` does, but for one step by default.

        Args:
            x: The features, in place of `input_fn`: an array, a dict of arrays or pandas data.
            y: The labels of `x`.
            input_fn: An input from a factory, or a function that returns a Dataset or `(features,
                labels)`.
            steps: How many more steps to take.
            batch_size: The rows of `x` in one batch. By default, all.
            monitors: `SessionRunHook`s, which are called around each step.

        Returns:
            This estimator.

        Raises:
            DivergenceError: If the loss or a weight stops being finite.
        """
        return self.fit(x, y, input_fn, steps, batch_size, monitors)

    def train(
        self,
        input_fn: Callable[..., object],
        hooks: Hooks = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Listeners = None,
    ) -> Self:
        """Continue training from the latest checkpoint, and return this estimator.

        Training ends after `steps` more steps, when the global step reaches `max_steps`, at the
        end of the data, or when a hook asks. A non-finite loss raises `DivergenceError`.
        In a TF_CONFIG cluster every process but the evaluator makes the same call.

        Args:
            input_fn: An input from a factory, or a function that returns a Dataset or `(features,
                labels)`.
            hooks: `SessionRunHook`s, which are called around each step.
            steps: How many more steps to take.
            max_steps: The global step at which to stop.
            saving_listeners: `CheckpointSaverListener`s, which are called around each save.

        Returns:
            This estimator.

        Raises:
            DivergenceError: If the loss or a weight stops being finite.
        """
        steps, max_steps = step_count("steps", steps), step_count("max_steps", max_steps)
        if steps is not None and max_steps is not None:
            raise InputError("Give steps (so many more) or max_steps (so many in all), not both.")
        hooks, listeners = checked_hooks(hooks), checked_listeners(saving_listeners)
        roles.check_role(self.config)

        def loop(model: ModelGraph, cluster: roles.ClusterHook | None = None) -> RunSummary:
            return modes.train(model, hooks, listeners, steps, max_steps, cluster)

        if self.config.num_ps_replicas:
            self.last_run = roles.train(self._builder, input_fn, loop)
            return self
        checkpoint = self.latest_checkpoint()
        # If a cluster trained here before, this tells the input from which step to go on.
        config = with_attributes(
            self.config, trainer_step=steps_to_skip(self.model_dir, checkpoint)
        )
        builder = dataclasses.replace(self._builder, config=config)
        # A chief that trains alone may still have an evaluator.
        with RecordWriter(config) if config.in_cluster else contextlib.nullcontext():
            if checkpoint and max_steps and self.get_variable_value("global_step") >= max_steps:
                self.last_run = RunSummary()
            else:
                self.last_run = loop(builder.build(input_fn, ModeKeys.TRAIN, checkpoint))
        return self

    def evaluate(
        self,
        input_fn: Callable[..., object] | None = None,
        steps: int | None = None,
        hooks: Hooks = None,
        checkpoint_path: StrPath | None = None,
        name: str | None = None,
        *,
        x: Data | None = None,
        y: Data | None = None,
        batch_size: int | None = None,
        metrics: MetricSpecs | None = None,
    ) -> EvalResult:
        """Return the model's metrics, its `loss` (the mean over batches) and its `global_step`.

        They cover `steps` batches or else all the data, and are written to `eval_dir(name)`.
        `x` and `y` are read once, in order. `metrics` maps more names to `MetricSpec`s, or to
        functions of predictions and labels.

        Args:
            input_fn: An input from a factory, or a function that returns a Dataset or `(features,
                labels)`.
            steps: How many batches. By default, all.
            hooks: `SessionRunHook`s, which are called around each step.
            checkpoint_path: The checkpoint to use. By default, the latest.
            name: Tells this evaluation's folder from others.
            x: The features, in place of `input_fn`: an array, a dict of arrays or pandas data.
            y: The labels of `x`.
            batch_size: The rows of `x` in one batch. By default, all.
            metrics: More metrics by name: `MetricSpec`s, or functions of predictions and labels.

        Raises:
            InputError: If the input gives no batch.
        """
        input_fn = resolve_input_fn(input_fn, x, y, batch_size)
        if not isinstance(steps, modes.DefaultSteps):
            steps = step_count("steps", steps)
        hooks = checked_hooks(hooks)
        model = self._builder.build(input_fn, ModeKeys.EVAL, self._checkpoint(checkpoint_path))
        if metrics is not None:
            model = model.with_metrics(metrics)
        return modes.evaluate(model, hooks, steps, self.eval_dir(name))

    def predict(
        self,
        input_fn: Callable[..., object] | None = None,
        predict_keys: Iterable[str] | None = None,
        hooks: Hooks = None,
        checkpoint_path: StrPath | None = None,
        yield_single_examples: bool = True,
        *,
        x: Data | None = None,
        y: Data | None = None,
        batch_size: int | None = None,
        outputs: Iterable[str] | None = None,
        as_iterable: bool = True,
    ) -> Any:
        """Yield the predictions in input order, by example or else by batch.

        `outputs` is the older name of `predict_keys`. `as_iterable=False` returns all those for
        `x` as an array, or a dict of arrays. `y` is for a model_fn that needs labels to predict.

        Args:
            input_fn: An input from a factory, or a function that returns a Dataset or `(features,
                labels)`.
            predict_keys: Which of a dict of predictions to give. By default, all.
            hooks: `SessionRunHook`s, which are called around each step.
            checkpoint_path: The checkpoint to use. By default, the latest.
            yield_single_examples: False yields whole batches.
            x: The features, in place of `input_fn`: an array, a dict of arrays or pandas data.
            y: The labels of `x`.
            batch_size: The rows of `x` in one batch. By default, all.
            outputs: The older name of `predict_keys`.
            as_iterable: False returns all at once, which needs `x`.

        Raises:
            InputError: If a key names no prediction.
        """
        input_fn = resolve_input_fn(input_fn, x, y, batch_size)
        if outputs is not None and predict_keys is not None:
            raise InputError("outputs is another name for predict_keys.", "Give one of them.")
        if not as_iterable and x is None:
            raise InputError(
                "as_iterable=False needs x=, as an input_fn may never end.",
                "Leave it out, and iterate over the predictions.",
            )
        keys = predict_keys if outputs is None else outputs
        hooks = checked_hooks(hooks)
        builder = dataclasses.replace(self._builder, predicts_with_labels=y is not None)
        model = builder.build(input_fn, ModeKeys.PREDICT, self._checkpoint(checkpoint_path))
        hooks = [*hooks, *self._own_prediction_hooks(model)]
        results = modes.predict(model, hooks, keys, as_iterable and yield_single_examples)
        return results if as_iterable else concatenated(results)

    def export_saved_model(
        self,
        export_dir_base: StrPath,
        serving_input_receiver_fn: Callable[[], AnyReceiver],
        assets_extra: Mapping[str, StrPath] | None = None,
        as_text: bool = False,
        checkpoint_path: StrPath | None = None,
        experimental_mode: str = ModeKeys.PREDICT,
    ) -> bytes:
        """Write a SavedModel to a new folder in `export_dir_base`, and return that folder.

        Args:
            export_dir_base: The folder that gets a new subfolder, named by the time.
            serving_input_receiver_fn: Builds the placeholders of a request, and the features that
                they give.
            assets_extra: Files to copy into `assets.extra`, by their names there.
            as_text: Whether to write the graph as text.
            checkpoint_path: The checkpoint to use. By default, the latest.
            experimental_mode: The mode of the graph that is exported.

        Raises:
            InputError: If there is no checkpoint and no warm start, or the graph cannot be served.
        """
        return export_saved_model(
            self._builder,
            export_dir_base,
            {experimental_mode: serving_input_receiver_fn},
            self._checkpoint(checkpoint_path, warn=False),
            assets_extra,
            as_text,
        )

    def export_savedmodel(
        self,
        export_dir_base: StrPath,
        serving_input_receiver_fn: Callable[[], AnyReceiver],
        assets_extra: Mapping[str, StrPath] | None = None,
        as_text: bool = False,
        checkpoint_path: StrPath | None = None,
        experimental_mode: str | bool = ModeKeys.PREDICT,
        *,
        strip_default_attrs: bool = True,
    ) -> bytes:
        """Write a SavedModel, under the older name of `export_saved_model`.

        A bool as the sixth argument is taken for `strip_default_attrs`.

        Args:
            export_dir_base: The folder that gets a new subfolder, named by the time.
            serving_input_receiver_fn: Builds the placeholders of a request, and the features that
                they give.
            assets_extra: Files to copy into `assets.extra`, by their names there.
            as_text: Whether to write the graph as text.
            checkpoint_path: The checkpoint to use. By default, the latest.
            experimental_mode: The mode of the graph that is exported.
            strip_default_attrs: Whether to leave out the attributes of ops that have their
                defaults.

        Returns:
            The new folder.

        Raises:
            InputError: If there is no checkpoint and no warm start, or the graph cannot be served.
        """
        if isinstance(experimental_mode, bool):
            strip_default_attrs, experimental_mode = experimental_mode, ModeKeys.PREDICT
        return export_saved_model(
            self._builder,
            export_dir_base,
            {experimental_mode: serving_input_receiver_fn},
            self._checkpoint(checkpoint_path, warn=False),
            assets_extra,
            as_text,
            strip_default_attrs,
        )

    def experimental_export_all_saved_models(
        self,
        export_dir_base: StrPath,
        input_receiver_fn_map: ReceiverFns,
        assets_extra: Mapping[str, StrPath] | None = None,
        as_text: bool = False,
        checkpoint_path: StrPath | None = None,
    ) -> bytes:
        """Write one SavedModel with a graph for each mode, tagged "train", "eval" or "serve".

        `input_receiver_fn_map` has a receiver function for each of the `ModeKeys` to export.

        Args:
            export_dir_base: The folder that gets a new subfolder, named by the time.
            input_receiver_fn_map: A receiver function for each mode to export.
            assets_extra: Files to copy into `assets.extra`, by their names there.
            as_text: Whether to write the graph as text.
            checkpoint_path: The checkpoint to use. By default, the latest.

        Returns:
            The new folder.

        Raises:
            InputError: If there is no checkpoint and no warm start, or the graph cannot be served.
        """
        checkpoint = self._checkpoint(checkpoint_path, warn=False)
        return export_saved_model(
            self._builder, export_dir_base, input_receiver_fn_map, checkpoint, assets_extra, as_text
        )

    def _own_prediction_hooks(self, model: ModelGraph) -> list[Any]:
        """Return the hooks that a subclass adds to each `predict`."""
        return []

    def _checkpoint(self, path: StrPath | None, warn: bool = True) -> str | None:
        """Return the checkpoint at `path`, or else the latest one, or None if there is none.

        With `warn`, it warns if the model would be untrained, having no warm start either.
        """
        if path:
            return find_checkpoint(path, "checkpoint_path")
        latest = self.latest_checkpoint()
        if warn and latest is None and self._builder.warm_start is None:
            warn_of_no_checkpoint(self.model_dir)
        return latest


def model_builder_of(estimator: object, caller: str) -> ModelBuilder:
    """Return what an estimator builds its models from. `caller` is named in the error."""
    if not isinstance(estimator, ModelFnEstimator):
        raise ArgumentTypeError(
            f"{caller} needs an inputfns.Estimator, not {type(estimator).__name__}."
        )
    return estimator._builder
