"""Exporters decide which evaluated checkpoints become SavedModels, and how many stay.

`train_and_evaluate` calls each exporter after every evaluation, in the process that evaluates. Each
exporter has a folder of its own, with a subfolder for each export. `BestExporter` exports only
improvements, so its newest export is its best. It stores that model's metrics inside the export,
where a later run finds them.
"""

from __future__ import annotations

import abc
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.estimator.calling import named_arguments
from inputfns.estimator.estimator import ModelFnEstimator
from inputfns.estimator.event_files import read_history
from inputfns.estimator.export.saved_model import checked_assets
from inputfns.estimator.export.signatures import Receiver
from inputfns.estimator.run_config import StrPath
from inputfns.support.arguments import whole_number
from inputfns.support.spill import scratch_folder
from inputfns.support.versioned_json import parse_record
from inputfns.tensors.export_folders import EXTRA_ASSETS, exports_in

Metrics = Mapping[str, Any]

_RECORD = "best_eval_result.json"
_RECORD_VERSION = 1
_COMPARED = ("best_eval_result", "current_eval_result")


class Exporter(abc.ABC):
    """Something that `train_and_evaluate` calls after each evaluation."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The name of this exporter's folder in `model_dir/export`."""

    @abc.abstractmethod
    def export(
        self,
        estimator: ModelFnEstimator,
        export_path: str,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> bytes | None:
        """Export the checkpoint into `export_path` and return the new folder, or else None.

        Args:
            estimator: The estimator that is being trained.
            export_path: The folder of this exporter, in `model_dir/export`.
            checkpoint_path: The checkpoint that was evaluated.
            eval_result: Its metrics.
            is_the_final_export: Whether training has ended.
        """


class _SavedModelExporter(Exporter):
    """The arguments and the writing that the three public exporters share."""

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: Callable[[], Receiver],
        assets_extra: Mapping[str, StrPath] | None = None,
        as_text: bool = False,
        exports_to_keep: int | None = 5,
    ) -> None:
        named_arguments(serving_input_receiver_fn, "serving_input_receiver_fn", ())
        if exports_to_keep is not None:
            exports_to_keep = whole_number("exports_to_keep", exports_to_keep)
        self._name = name
        self._receiver_fn = serving_input_receiver_fn
        self._assets_extra = assets_extra
        self._as_text = as_text
        self._exports_to_keep = exports_to_keep

    @property
    def name(self) -> str:
        """The name of this exporter's folder in `model_dir/export`."""
        return self._name

    def _save(
        self, estimator: ModelFnEstimator, base: str, checkpoint: str, **assets: str
    ) -> bytes:
        """Export the checkpoint into `base`, delete the surplus exports, and return the new folder.

        `assets` are more files for `assets.extra`, by their names there.
        """
        folder = estimator.export_saved_model(
            base,
            self._receiver_fn,
            assets_extra={**checked_assets(self._assets_extra), **assets},
            as_text=self._as_text,
            checkpoint_path=checkpoint,
        )
        if self._exports_to_keep is not None:
            for old in exports_in(os.fsdecode(base))[: -self._exports_to_keep]:
                tf.io.gfile.rmtree(old)
        return folder


class LatestExporter(_SavedModelExporter):
    """Exports after every evaluation, and keeps the newest exports.

    Args:
        name: The name of its folder in `model_dir/export`.
        serving_input_receiver_fn: Builds the placeholders of a request, and the features that they
            give.
        assets_extra: Files to copy into `assets.extra`, by their names there.
        as_text: Whether to write the graph as text.
        exports_to_keep: How many exports stay. None keeps all.
    """

    def export(
        self,
        estimator: ModelFnEstimator,
        export_path: str,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> bytes:
        """Export the checkpoint, and return the new folder.

        Args:
            estimator: The estimator that is being trained.
            export_path: The folder of this exporter, in `model_dir/export`.
            checkpoint_path: The checkpoint that was evaluated.
            eval_result: Its metrics, which this exporter ignores.
            is_the_final_export: Whether training has ended, which this exporter ignores.
        """
        return self._save(estimator, export_path, checkpoint_path)


class FinalExporter(_SavedModelExporter):
    """Exports once, when training has ended.

    Args:
        name: The name of its folder in `model_dir/export`.
        serving_input_receiver_fn: Builds the placeholders of a request, and the features that they
            give.
        assets_extra: Files to copy into `assets.extra`, by their names there.
        as_text: Whether to write the graph as text.
    """

    def __init__(
        self,
        name: str,
        serving_input_receiver_fn: Callable[[], Receiver],
        assets_extra: Mapping[str, StrPath] | None = None,
        as_text: bool = False,
    ) -> None:
        # `exports_to_keep` is None, so the final exports of earlier runs are never deleted.
        super().__init__(name, serving_input_receiver_fn, assets_extra, as_text, None)

    def export(
        self,
        estimator: ModelFnEstimator,
        export_path: str,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> bytes | None:
        """Export the checkpoint if training has ended, and return the new folder or else None.

        Args:
            estimator: The estimator that is being trained.
            export_path: The folder of this exporter, in `model_dir/export`.
            checkpoint_path: The checkpoint that was evaluated.
            eval_result: Its metrics, which this exporter ignores.
            is_the_final_export: Whether training has ended.
        """
        return self._save(estimator, export_path, checkpoint_path) if is_the_final_export else None


def _has_lower_loss(best_eval_result: Metrics, current_eval_result: Metrics) -> bool:
    """Return whether the current loss is lower than the best. Any number beats NaN."""
    if "loss" not in best_eval_result or "loss" not in current_eval_result:
        raise InputError("BestExporter compares 'loss', which is missing.", "Pass a compare_fn.")
    best, current = best_eval_result["loss"], current_eval_result["loss"]
    return bool(current < best) or (math.isnan(best) and not math.isnan(current))


class BestExporter(_SavedModelExporter):
    """Exports each model that beats the best one exported so far, also across restarts.

    Each export records its metrics, for a later run to compare with.

    Args:
        name: The name of its folder in `model_dir/export`.
        serving_input_receiver_fn: Builds the placeholders of a request, and the features that they
            give. It is required.
        event_file_pattern: The event files in `model_dir` from which the best metrics are taken if
            the newest export has no record of its own. With None, earlier runs are forgotten.
        compare_fn: Takes `best_eval_result` and `current_eval_result` by those names, and returns
            whether the current one is better. By default, a lower loss is better.
        assets_extra: Files to copy into `assets.extra`, by their names there.
        as_text: Whether to write the graph as text.
        exports_to_keep: How many exports stay. None keeps all.
    """

    def __init__(
        self,
        name: str = "best_exporter",
        serving_input_receiver_fn: Callable[[], Receiver] | None = None,
        event_file_pattern: str | None = "eval/*.tfevents.*",
        compare_fn: Callable[..., bool] = _has_lower_loss,
        assets_extra: Mapping[str, StrPath] | None = None,
        as_text: bool = False,
        exports_to_keep: int | None = 5,
    ) -> None:
        if serving_input_receiver_fn is None:
            raise ArgumentTypeError("BestExporter needs a serving_input_receiver_fn.")
        super().__init__(name, serving_input_receiver_fn, assets_extra, as_text, exports_to_keep)
        if set(named_arguments(compare_fn, "compare_fn", _COMPARED)) != set(_COMPARED):
            raise InputError("compare_fn must name best_eval_result and current_eval_result.")
        self._pattern = event_file_pattern
        self._compare_fn = compare_fn
        # The best metrics so far. They are kept by `export_path`, since one exporter may serve many
        # models.
        self._best: dict[str, Metrics] = {}

    def export(
        self,
        estimator: ModelFnEstimator,
        export_path: str,
        checkpoint_path: str,
        eval_result: Metrics,
        is_the_final_export: bool,
    ) -> bytes | None:
        """Export the checkpoint if it beats the best so far, or if no best export is known yet.

        Args:
            estimator: The estimator that is being trained.
            export_path: The folder of this exporter, in `model_dir/export`.
            checkpoint_path: The checkpoint that was evaluated.
            eval_result: Its metrics.
            is_the_final_export: Whether training has ended, which this exporter ignores.

        Returns:
            The new folder, or None if nothing was exported.

        Raises:
            InputError: If there is no `compare_fn`, and no "loss" to compare.
        """
        base = os.fsdecode(export_path)
        if exports := exports_in(base):
            best = self._best.get(base) or self._stored_best(estimator, exports[-1], eval_result)
            if best is not None and not self._beats(best, eval_result):
                self._best[base] = best
                return None
        with scratch_folder() as scratch:
            record = os.path.join(scratch, _RECORD)
            _write_record(record, eval_result)
            folder = self._save(estimator, base, checkpoint_path, **{_RECORD: record})
        self._best[base] = eval_result
        return folder

    def _beats(self, best: Metrics, current: Metrics) -> bool:
        return self._compare_fn(best_eval_result=best, current_eval_result=current)

    def _stored_best(
        self, estimator: ModelFnEstimator, newest: str, current: Metrics
    ) -> Metrics | None:
        """Return the best metrics of earlier runs, or None if they are unknown or to be forgotten.

        They come from the record in the export `newest`. If it has none, they are the best in the
        event files, apart from the `current` evaluation.
        """
        if not self._pattern:
            return None
        record = os.path.join(newest, EXTRA_ASSETS, _RECORD)
        if tf.io.gfile.exists(record):
            return _read_record(record)
        history = read_history(tf.io.gfile.glob(os.path.join(estimator.model_dir, self._pattern)))
        history.pop(current.get("global_step", -1), None)  # The current one is written already.
        best = None
        for step, scalars in history.items():
            metrics = {**scalars, "global_step": step}
            if best is None or self._beats(best, metrics):
                best = metrics
        return best


def _write_record(path: str, metrics: Metrics) -> None:
    """Write the metrics that are numbers, or arrays of numbers, as JSON."""
    arrays = {name: np.asarray(value) for name, value in metrics.items()}
    numbers = {name: each.tolist() for name, each in arrays.items() if each.dtype.kind in "biuf"}
    Path(path).write_text(json.dumps({"version": _RECORD_VERSION, "metrics": numbers}))


def _read_record(path: str) -> Metrics:
    remedy = "Delete it to go by the event files."
    with tf.io.gfile.GFile(path, "rb") as file:
        record = parse_record(
            file.read(), path, newest=_RECORD_VERSION, remedy=remedy, fields={"metrics": dict}
        )
    # `[()]` turns an array of no dimensions into a scalar, and leaves any other as it is.
    return {name: np.asarray(value)[()] for name, value in record["metrics"].items()}
