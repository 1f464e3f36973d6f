"""Fast, exact input for TensorFlow, with an Estimator and WALS matrix factorization.

Names load on first use, so that importing this package loads neither TensorFlow, Numba nor Dask.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from inputfns.errors import InputError as InputError

if TYPE_CHECKING:
    from inputfns import experimental as experimental
    from inputfns import export as export
    from inputfns import inputs as inputs
    from inputfns import shards as shards
    from inputfns.estimator.contrib.model_fn_ops import MetricSpec as MetricSpec
    from inputfns.estimator.contrib.model_fn_ops import ModelFnOps as ModelFnOps
    from inputfns.estimator.contrib.sk_compat import SKCompat as SKCompat
    from inputfns.estimator.distributed.barrier import Barrier as Barrier
    from inputfns.estimator.divergence.diagnosis import diagnose as diagnose
    from inputfns.estimator.divergence.guard import DivergenceError as DivergenceError
    from inputfns.estimator.estimator import Estimator as Estimator
    from inputfns.estimator.export.exporters import BestExporter as BestExporter
    from inputfns.estimator.export.exporters import Exporter as Exporter
    from inputfns.estimator.export.exporters import FinalExporter as FinalExporter
    from inputfns.estimator.export.exporters import LatestExporter as LatestExporter
    from inputfns.estimator.hooks.standard import CheckpointSaverHook as CheckpointSaverHook
    from inputfns.estimator.hooks.standard import CheckpointSaverListener as CheckpointSaverListener
    from inputfns.estimator.hooks.standard import FeedFnHook as FeedFnHook
    from inputfns.estimator.hooks.standard import FinalOpsHook as FinalOpsHook
    from inputfns.estimator.hooks.standard import GlobalStepWaiterHook as GlobalStepWaiterHook
    from inputfns.estimator.hooks.standard import LoggingTensorHook as LoggingTensorHook
    from inputfns.estimator.hooks.standard import (
        NanLossDuringTrainingError as NanLossDuringTrainingError,
    )
    from inputfns.estimator.hooks.standard import NanTensorHook as NanTensorHook
    from inputfns.estimator.hooks.standard import ProfilerHook as ProfilerHook
    from inputfns.estimator.hooks.standard import SecondOrStepTimer as SecondOrStepTimer
    from inputfns.estimator.hooks.standard import SessionRunArgs as SessionRunArgs
    from inputfns.estimator.hooks.standard import SessionRunContext as SessionRunContext
    from inputfns.estimator.hooks.standard import SessionRunHook as SessionRunHook
    from inputfns.estimator.hooks.standard import SessionRunValues as SessionRunValues
    from inputfns.estimator.hooks.standard import StepCounterHook as StepCounterHook
    from inputfns.estimator.hooks.standard import StopAtStepHook as StopAtStepHook
    from inputfns.estimator.hooks.standard import SummarySaverHook as SummarySaverHook
    from inputfns.estimator.hooks.standard import VocabInfo as VocabInfo
    from inputfns.estimator.orchestration import EvalSpec as EvalSpec
    from inputfns.estimator.orchestration import TrainSpec as TrainSpec
    from inputfns.estimator.orchestration import train_and_evaluate as train_and_evaluate
    from inputfns.estimator.run_config import RunConfig as RunConfig
    from inputfns.estimator.spec import EstimatorSpec as EstimatorSpec
    from inputfns.estimator.spec import ModeKeys as ModeKeys
    from inputfns.estimator.warm_start import WarmStartSettings as WarmStartSettings
    from inputfns.factories import arrow_input_fn as arrow_input_fn
    from inputfns.factories import csv_input_fn as csv_input_fn
    from inputfns.factories import generator_input_fn as generator_input_fn
    from inputfns.factories import json_input_fn as json_input_fn
    from inputfns.factories import numpy_input_fn as numpy_input_fn
    from inputfns.factories import pandas_input_fn as pandas_input_fn
    from inputfns.factories import parquet_input_fn as parquet_input_fn
    from inputfns.factories import reader_input_fn as reader_input_fn
    from inputfns.factories import shards_input_fn as shards_input_fn
    from inputfns.factories import source_input_fn as source_input_fn
    from inputfns.pipeline.options import WEIGHT as WEIGHT
    from inputfns.sources.custom import Source as Source
    from inputfns.statistics import column_stats as column_stats
    from inputfns.statistics import standardize as standardize
    from inputfns.tensors.input_fn import InputFn as InputFn
    from inputfns.wals.estimator import WALSMatrixFactorization as WALSMatrixFactorization
    from inputfns.wals.graph.model import WALSModel as WALSModel
    from inputfns.wals.inputs.input_fn import wals_input_fn as wals_input_fn

__version__ = "0.2.0.dev0"

_NAMES_BY_MODULE = {
    "errors": ["InputError"],
    "pipeline.options": ["WEIGHT"],
    "tensors.input_fn": ["InputFn"],
    "factories": [
        "arrow_input_fn",
        "csv_input_fn",
        "generator_input_fn",
        "json_input_fn",
        "numpy_input_fn",
        "pandas_input_fn",
        "parquet_input_fn",
        "reader_input_fn",
        "shards_input_fn",
        "source_input_fn",
    ],
    "sources.custom": ["Source"],
    "estimator.estimator": ["Estimator"],
    "estimator.cluster.barrier": ["Barrier"],
    "estimator.run_config": ["RunConfig"],
    "estimator.spec": ["EstimatorSpec", "ModeKeys"],
    "estimator.divergence.guard": ["DivergenceError"],
    "estimator.warm_start": ["WarmStartSettings"],
    "estimator.orchestration": ["EvalSpec", "TrainSpec", "train_and_evaluate"],
    "estimator.exporting.exporters": [
        "BestExporter",
        "Exporter",
        "FinalExporter",
        "LatestExporter",
    ],
    "estimator.divergence.diagnosis": ["diagnose"],
    "statistics": ["column_stats", "standardize"],
    "estimator.contrib": ["MetricSpec", "ModelFnOps"],
    "estimator.sk_compat": ["SKCompat"],
    "estimator.hooks": [
        "CheckpointSaverHook",
        "CheckpointSaverListener",
        "FeedFnHook",
        "FinalOpsHook",
        "GlobalStepWaiterHook",
        "LoggingTensorHook",
        "NanLossDuringTrainingError",
        "NanTensorHook",
        "ProfilerHook",
        "SecondOrStepTimer",
        "SessionRunArgs",
        "SessionRunContext",
        "SessionRunHook",
        "SessionRunValues",
        "StepCounterHook",
        "StopAtStepHook",
        "SummarySaverHook",
        "VocabInfo",
    ],
    "wals.estimator": ["WALSMatrixFactorization"],
    "wals.inputs.input_fn": ["wals_input_fn"],
    "wals.graph.model": ["WALSModel"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
_MODULES = ("experimental", "export", "inputs", "shards")

__all__ = sorted([*_MODULE_OF, *_MODULES])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"inputfns.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'inputfns' has no attribute {name!r}")
    return getattr(importlib.import_module(f"inputfns.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
