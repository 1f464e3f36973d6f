"""`tf.contrib.learn`: our classes, with contrib's arguments where those differ.

`inputfns.Estimator` takes its positional arguments in the order of `tf.estimator`. The subclass
here takes them in contrib's, and the input functions here shuffle by default, as contrib's did.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from typing_extensions import Self, Unpack

from inputfns import factories
from inputfns.compat.exports import as_receiver_fn
from inputfns.compat.monitors import attached
from inputfns.errors import InputError
from inputfns.estimator import run_config
from inputfns.estimator.calling import call_model_fn
from inputfns.estimator.contrib.arrays import Data
from inputfns.estimator.contrib.model_fn_ops import MetricSpec, MetricSpecs, ModelFnOps
from inputfns.estimator.contrib.sk_compat import SKCompat
from inputfns.estimator.estimator import ModelFnEstimator
from inputfns.estimator.loops.modes import EvalResult
from inputfns.estimator.model import ModelGraph
from inputfns.estimator.spec import Hooks, ModeKeys
from inputfns.factories import generator_input_fn
from inputfns.support.nests import Nest
from inputfns.tensors.graph_utils import varies

__all__ = [
    "Estimator",
    "MetricSpec",
    "ModeKeys",
    "ModelFnOps",
    "PredictionKey",
    "RunConfig",
    "SKCompat",
    "generator_input_fn",
    "numpy_input_fn",
    "pandas_input_fn",
]

numpy_input_fn = functools.partial(factories.numpy_input_fn, shuffle=True)
pandas_input_fn = functools.partial(factories.pandas_input_fn, shuffle=True)


class PredictionKey:
    CLASSES, PROBABILITIES, LOGITS = "classes", "probabilities", "logits"
    LOGISTIC, SCORES = "logistic", "scores"


class ContribRunConfig(tf.compat.v1.estimator.RunConfig):
    """contrib's `RunConfig`. Both our Estimator and that of `tf.estimator` take it.

    Its arguments about cores, devices and GPU memory go into `session_config`, unless one is given.
    """

    def __init__(
        self,
        master: str | None = None,
        num_cores: int = 0,
        log_device_placement: bool = False,
        gpu_memory_fraction: float = 1,
        *,
        evaluation_master: str = "",
        **settings: Unpack[run_config.RunSettings],
    ) -> None:
        if master or evaluation_master:
            raise InputError(
                "a master's address cannot be set.", "Pass '', and describe a cluster in TF_CONFIG."
            )
        if settings.get("save_checkpoints_steps") and not settings.get("save_checkpoints_secs"):
            settings["save_checkpoints_secs"] = None
        if settings.get("session_config") is None:
            session = settings["session_config"] = run_config.default_session_config()
            session.inter_op_parallelism_threads = session.intra_op_parallelism_threads = num_cores
            session.log_device_placement = log_device_placement
            session.gpu_options.per_process_gpu_memory_fraction = gpu_memory_fraction
        super().__init__(**settings)


class _OneBatchHook(tf.compat.v1.train.SessionRunHook):
    """Ends a prediction after its first batch."""

    def after_run(self, run_context: Any, run_values: Any) -> None:
        run_context.request_stop()


class ContribEstimator(ModelFnEstimator):
    """contrib's `Estimator`. In `evaluate` and `predict`, arrays come before `input_fn`.

    A `feature_engineering_fn` changes the features and labels before the model_fn gets them.
    """

    def __init__(
        self,
        model_fn: Callable[..., object],
        model_dir: run_config.StrPath | None = None,
        config: Any = None,
        params: object = None,
        feature_engineering_fn: Callable[[Nest, Nest], tuple[Nest, Nest]] | None = None,
        **options: Any,
    ) -> None:
        def engineered(features: Nest, labels: Nest, mode: str, params: Any, config: Any) -> object:
            assert feature_engineering_fn is not None
            features_and_labels = feature_engineering_fn(features, labels)
            return call_model_fn(model_fn, *features_and_labels, mode, params, config)

        function = engineered if feature_engineering_fn else model_fn
        super().__init__(function, model_dir, config, params, **options)

    def train(
        self, input_fn: Callable[..., object], hooks: Hooks = None, *arguments: Any, **options: Any
    ) -> Self:
        return super().train(input_fn, attached(hooks, self), *arguments, **options)

    def _own_prediction_hooks(self, model: ModelGraph) -> list[Any]:
        """Return a hook that stops after one batch, if the input is only constants.

        contrib predicted such an input once, where `tf.estimator` went on for ever.
        """
        return [] if varies(model.input.tensors) else [_OneBatchHook()]

    def export_savedmodel(  # type: ignore[override]
        self,
        export_dir_base: run_config.StrPath,
        serving_input_fn: Callable[[], Any] | None = None,
        default_output_alternative_key: str | None = None,
        *arguments: Any,
        **options: Any,
    ) -> bytes:
        """Export a SavedModel. The serving function may return `InputFnOps` or a receiver.

        `default_output_alternative_key` has no effect.
        """
        receiver_fn = as_receiver_fn(serving_input_fn or options.pop("serving_input_receiver_fn"))
        return super().export_savedmodel(export_dir_base, receiver_fn, *arguments, **options)

    def evaluate(  # type: ignore[override]
        self,
        x: Data | None = None,
        y: Data | None = None,
        input_fn: Callable[..., object] | None = None,
        feed_fn: Callable[[], object] | None = None,
        batch_size: int | None = None,
        steps: int | None = None,
        metrics: MetricSpecs | None = None,
        name: str | None = None,
        checkpoint_path: run_config.StrPath | None = None,
        hooks: Hooks = None,
        log_progress: bool = True,
    ) -> EvalResult:
        """Evaluate on the arrays `x` and `y`, or on `input_fn`, and return the metrics.

        `feed_fn` returns a feed dict for each step. `log_progress` has no effect.
        """
        hooks = [*(hooks or ()), *([tf.compat.v1.train.FeedFnHook(feed_fn)] if feed_fn else ())]
        return super().evaluate(
            input_fn,
            steps,
            hooks,
            checkpoint_path,
            name,
            x=x,
            y=y,
            batch_size=batch_size,
            metrics=metrics,
        )

    def predict(  # type: ignore[override]
        self,
        x: Data | None = None,
        input_fn: Callable[..., object] | None = None,
        batch_size: int | None = None,
        outputs: Iterable[str] | None = None,
        as_iterable: bool = True,
        iterate_batches: bool = False,
        *,
        y: Data | None = None,
    ) -> Any:
        """Predict for the arrays `x`, or for `input_fn`. `outputs` names the predictions to give.

        It returns an iterator over the rows, or with `iterate_batches` over the batches. With
        `as_iterable=False` it returns arrays: of all the rows of `x`, or of the first batch of
        `input_fn`.
        """
        if input_fn is not None and not as_iterable:  # contrib then gave the first batch.
            with contextlib.closing(
                super().predict(input_fn, outputs, None, None, False)
            ) as batches:
                return next(batches)
        return super().predict(
            input_fn,
            outputs,
            yield_single_examples=not iterate_batches,
            x=x,
            y=y,
            batch_size=batch_size,
            as_iterable=as_iterable,
        )


Estimator = ContribEstimator
RunConfig = ContribRunConfig
