"""`column_stats` and `standardize`: what scale an input has, and how to even it out."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from inputfns.errors import InputError
from inputfns.estimator.calling import call_input_fn
from inputfns.estimator.divergence.batches import values_of
from inputfns.pipeline.report.standardize import LONE_FEATURE, LONE_LABEL, Standardize
from inputfns.pipeline.report.statistics import (
    ColumnStats,
    RunningStats,
    named_parts,
    pipeline_stats,
)
from inputfns.support.arguments import whole_number
from inputfns.tensors.failures import original_errors
from inputfns.tensors.rows_input_fn import pipeline_of


def column_stats(input_fn: Callable[..., Any], steps: int | None = None) -> ColumnStats:
    """Return each column's count, nulls, non_finite, min, max, mean and std, in one pass.

    A factory's data is read once and whole, whatever its epochs, shuffle, shard and batches. The
    figures are of what it delivers: after filters, fills and its transform. Nulls raise nothing.

    Args:
        input_fn: Any input_fn. A reader, or a function of your own, is read until it ends.
        steps: Read only so many batches, as training would get them: for an endless input.
    """
    pipeline = pipeline_of(input_fn)
    if steps is not None:
        steps = whole_number("steps", steps)
    elif pipeline is not None:
        with contextlib.closing(pipeline.scan()) as chunks:
            return pipeline_stats(pipeline, chunks)
    data = call_input_fn(input_fn, mode="eval", params={}, config=None)
    if not isinstance(data, tf.data.Dataset):
        data = tf.data.Dataset.from_tensors(tuple(data) if isinstance(data, list) else data)
    if steps is None and data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise InputError("input_fn repeats for ever.", "Say how many batches to read, with steps=.")
    label = (pipeline and pipeline.options.lone_label) or LONE_LABEL
    specs = {name: spec for _, name, spec in _columns(data.element_spec, label)}
    tallies: dict[str, RunningStats] = {}
    with original_errors():
        for batch in data.take(steps or -1):
            for role, name, part in _columns(batch, label):
                values = np.asarray(values_of(part), object if part.dtype == tf.string else None)
                if name not in tallies:
                    tallies[name] = RunningStats(role, values.dtype, _row_shape(specs[name]))
                tallies[name].add(values)
    if not tallies:
        raise InputError("input_fn gave no batch to take figures from.", "Check its data.")
    return ColumnStats({name: tally.stats() for name, tally in tallies.items()})


def standardize(
    stats: ColumnStats,
    columns: Iterable[Hashable] | None = None,
    exclude: Iterable[Hashable] = (),
) -> Callable[[Any], Any]:
    """Return a `transform` that subtracts each column's mean and divides by its std.

    Floats keep their type, and integers become float32. A constant column is only centred.

    Args:
        stats: From `column_stats` of the training data. Use the same ones to evaluate and predict.
        columns: Which to scale. By default all float and integer features. A label is scaled
            only if named here, so that predictions keep their units.
        exclude: Columns to leave as they are, such as ids and row weights.
    """
    return Standardize(stats, columns, exclude)


def _columns(element: Any, label: str) -> Iterator[tuple[str, str, Any]]:
    """Yield each tensor's role and name. A label gives way to a feature of its name."""
    features, labels = element if type(element) is tuple and len(element) == 2 else (element, None)
    names = set()
    for name, part in named_parts(features):
        names.add(name or LONE_FEATURE)
        yield "feature", name or LONE_FEATURE, part
    for name, part in named_parts(labels):
        name = name or label
        yield "label", f"{name}_label" if name in names else name, part


def _row_shape(spec: Any) -> tuple[int, ...]:
    fixed = isinstance(spec, tf.TensorSpec) and spec.shape[1:].is_fully_defined()
    return tuple(spec.shape[1:]) if fixed else ()
