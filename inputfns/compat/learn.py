"""`tf.contrib.learn`: our classes, with contrib's arguments where those differ."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from typing_extensions import Unpack

from inputfns import factories
from inputfns.estimator import run_config
from inputfns.estimator.contrib.arrays import Data
from inputfns.estimator.contrib.model_fn_ops import MetricSpec, MetricSpecs, ModelFnOps
from inputfns.estimator.contrib.sk_compat import SKCompat
from inputfns.estimator.estimator import ModelFnEstimator
from inputfns.estimator.loops.modes import EvalResult
from inputfns.estimator.spec import Hooks, ModeKeys
from inputfns.factories import generator_input_fn

__all__ = [
    "Estimator",
    "MetricSpec",
    "ModeKeys",
    "ModelFnOps",
    "RunConfig",
    "SKCompat",
    "generator_input_fn",
    "numpy_input_fn",
    "pandas_input_fn",
]

numpy_input_fn = functools.partial(factories.numpy_input_fn, shuffle=True)
pandas_input_fn = functools.partial(factories.pandas_input_fn, shuffle=True)


class ContribRunConfig(tf.compat.v1.estimator.RunConfig):
    """Both kinds of Estimator take it."""

    def __init__(
        self,
        *,
        num_cores: int = 0,
        log_device_placement: bool = False,
        gpu_memory_fraction: float = 1,
        **settings: Unpack[run_config.RunSettings],
    ) -> None:
        if settings.get("session_config") is None:
            session = settings["session_config"] = run_config.default_session_config()
            session.inter_op_parallelism_threads = session.intra_op_parallelism_threads = num_cores
            session.log_device_placement = log_device_placement
            session.gpu_options.per_process_gpu_memory_fraction = gpu_memory_fraction
        super().__init__(**settings)


class ContribEstimator(ModelFnEstimator):
    """Data comes first in `evaluate` and `predict`."""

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
