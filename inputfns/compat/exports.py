"""The export helpers of `tf.contrib.learn.utils`, built on those of `tf.estimator.export`.

contrib's serving input functions return `InputFnOps`, where those of `tf.estimator` return a
receiver. `as_receiver_fn` and `_as_input_fn` convert between the two.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from inputfns.compat.columns import Column, create_feature_spec_for_parsing
from inputfns.estimator.calling import call, named_arguments
from inputfns.estimator.export.exporters import LatestExporter

__all__ = [
    "ExportStrategy",
    "InputFnOps",
    "build_default_serving_input_fn",
    "build_parsing_serving_input_fn",
    "make_export_strategy",
    "make_parsing_export_strategy",
]

core = tf.compat.v1.estimator.export


class InputFnOps(NamedTuple):
    features: Any
    labels: Any
    default_inputs: Any


def as_receiver_fn(serving_input_fn: Callable[[], Any]) -> Callable[[], Any]:
    """Wrap a serving input function so that `InputFnOps` become a receiver. Other results pass."""

    def receiver_fn() -> Any:
        if not isinstance(found := serving_input_fn(), InputFnOps):
            return found
        is_bare = not isinstance(found.features, Mapping)
        kind = core.TensorServingInputReceiver if is_bare else core.ServingInputReceiver
        return kind(found.features, found.default_inputs)

    return receiver_fn


def _as_input_fn(receiver_fn: Callable[[], Any]) -> Callable[[], InputFnOps]:
    def input_fn() -> InputFnOps:
        receiver = receiver_fn()
        return InputFnOps(receiver.features, None, receiver.receiver_tensors)

    return input_fn


def build_parsing_serving_input_fn(
    feature_spec: Mapping[str, object], default_batch_size: int | None = None
) -> Callable[[], InputFnOps]:
    return _as_input_fn(
        core.build_parsing_serving_input_receiver_fn(feature_spec, default_batch_size)
    )


def build_default_serving_input_fn(
    features: Mapping[str, tf.Tensor], default_batch_size: int | None = None
) -> Callable[[], InputFnOps]:
    return _as_input_fn(core.build_raw_serving_input_receiver_fn(features, default_batch_size))


class ExportStrategy(NamedTuple):
    """An experiment calls `export_fn(estimator, model_dir/export/name)` when training has ended."""

    name: str
    export_fn: Callable[..., object]
    strip_default_attrs: bool | None = None

    def export(
        self,
        estimator: Any,
        export_path: str,
        checkpoint_path: str | None = None,
        eval_result: object = None,
    ) -> object:
        """Call `export_fn` with whichever of these arguments it names, and return its result."""
        offered = {"estimator": estimator, "export_path": export_path}
        offered |= {"checkpoint_path": checkpoint_path, "eval_result": eval_result}
        named = named_arguments(self.export_fn, "export_fn", offered, ("estimator", "export_path"))
        return call(self.export_fn, named, offered)


def make_export_strategy(
    serving_input_fn: Callable[[], Any],
    default_output_alternative_key: str | None = None,
    assets_extra: Mapping[str, str] | None = None,
    as_text: bool = False,
    exports_to_keep: int | None = 5,
    strip_default_attrs: bool | None = None,
) -> ExportStrategy:
    """Return a strategy named "Servo" that exports a SavedModel, and keeps the newest exports.

    `default_output_alternative_key` and `strip_default_attrs` have no effect.
    """
    receiver_fn = as_receiver_fn(serving_input_fn)
    exporter = LatestExporter("Servo", receiver_fn, assets_extra, as_text, exports_to_keep)

    def export_fn(estimator: Any, export_path: str, checkpoint_path: str) -> bytes:
        # The last two arguments say that there are no metrics, and that this export is the final
        # one.
        return exporter.export(estimator, export_path, checkpoint_path, {}, True)

    return ExportStrategy(exporter.name, export_fn)


def make_parsing_export_strategy(
    feature_columns: Iterable[Column], *arguments: Any, target_core: bool = False, **options: Any
) -> ExportStrategy:
    input_fn = build_parsing_serving_input_fn(create_feature_spec_for_parsing(feature_columns))
    return make_export_strategy(input_fn, *arguments, **options)
