"""`column_stats` and `standardize`: measure the scale of an input's columns, and even it out.

These are the public calls, and `pipeline/report/` does the arithmetic. `column_stats` chooses how
to read: a factory's input is scanned whole, without batches, unless `steps` is given. Anything
else, `reader_input_fn` included, is read batch by batch.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from inputfns.errors import InputError
from inputfns.input_fn import InputFn, pipeline_of, reader_of
from inputfns.pipeline.columns.layout import ArraySpec
from inputfns.pipeline.report.standardize import Standardize
from inputfns.pipeline.report.statistics import ColumnStats, batch_stats, pipeline_stats
from inputfns.support.arguments import whole_number
from inputfns.support.nests import map_with_paths


def column_stats(input_fn: Callable[..., object], steps: int | None = None) -> ColumnStats:
    """Return each column's count, nulls, non_finite, min, max, mean and std, in one pass.

    Without `steps`, a factory's data is read once and whole, whatever its epochs, shuffle, shard
    and batches. Nulls are then counted, and raise no error. The figures are of what the input
    delivers: after filters, fills and its transform.

    Args:
        input_fn: Any input_fn. A reader, or a function of your own, is read until it ends.
        steps: Read only so many batches, as training would get them: for an endless input.

    Returns:
        A `ColumnStats`, which holds each column's figures under its name, and prints as a table.

    Raises:
        InputError: If the data cannot be read, or a Dataset repeats for ever and `steps` is None.
    """
    steps = None if steps is None else whole_number("steps, a number of batches,", steps)
    # `label` will name a label that is in no dict, and `ids` the columns that `encode` made.
    pipeline, label, ids = pipeline_of(input_fn), "", set()
    described = pipeline or reader_of(input_fn)
    if described is None or not isinstance(input_fn, InputFn):
        return _dataset_stats(input_fn, steps)
    if pipeline is not None:
        if steps is None:
            return pipeline_stats(pipeline)
        input_fn, label = input_fn.replace(resume=False, lanes=None), pipeline.lone_label
        ids = pipeline.inputs[0].id_columns
    specs = described.specs
    with contextlib.closing(input_fn.as_numpy_iterator()) as batches:
        return batch_stats(itertools.islice(batches, steps), specs, label, ids)


def _dataset_stats(input_fn: Callable[..., object], steps: int | None) -> ColumnStats:
    """Return the statistics of a user's own input_fn, by running the Dataset that it makes.

    Such a function gives tensors, so this is the only case that loads TensorFlow. Tensors that it
    returns in place of a Dataset count as one batch.
    """
    import tensorflow as tf

    from inputfns.estimator.calling import call_input_fn
    from inputfns.tensors.failures import original_errors
    from inputfns.tensors.graph_utils import values_of

    def array_spec(_: object, spec: tf.TypeSpec | None) -> ArraySpec | None:
        if not hasattr(spec, "dtype") or spec is None:
            return None
        is_dense = isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None
        # A ragged or sparse tensor, or one of unknown rank, is described as a column of lists.
        shape = tuple(spec.shape) if is_dense else (None, None)
        return ArraySpec(np.dtype(spec.dtype.as_numpy_dtype), shape)

    def array(_: object, tensor: tf.Tensor | None) -> np.ndarray | None:
        if tensor is None:
            return None
        return np.asarray(values_of(tensor), object if tensor.dtype == tf.string else None)

    data = call_input_fn(input_fn, mode="eval", params={}, config=None)
    if not isinstance(data, tf.data.Dataset):
        data = tf.data.Dataset.from_tensors(tuple(data) if isinstance(data, list) else data)
    if steps is None and data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise InputError("input_fn repeats for ever.", "Say how many batches to read, with steps=.")
    with original_errors():
        batches = (map_with_paths(array, batch) for batch in data.take(steps or -1))
        return batch_stats(batches, map_with_paths(array_spec, data.element_spec), "")


def standardize(
    stats: ColumnStats,
    columns: Iterable[Hashable] | None = None,
    exclude: Iterable[Hashable] = (),
) -> Standardize:
    """Return a function for `fn.map` that subtracts each column's mean and divides by its std.

    Floats keep their type, and integers become float32. A constant column is only centred. Called
    on a dict of tensors, it gives the same values from plain TensorFlow ops, for serving.
    Its method `inverse({name: predictions})` brings values back to their own units.

    Args:
        stats: From `column_stats` of the training data. Use the same ones to evaluate and predict.
        columns: Which to scale. By default all float and integer features, but not the ids of
            `encode`. A label is scaled only if named here, so that predictions keep their units.
        exclude: Columns to leave as they are, such as ids and row weights.

    Returns:
        A function from a dict of columns to another. It pickles.

    Raises:
        InputError: If there is no column to scale, a name is not in `stats`, or a chosen column has
            no finite mean and std.
    """
    return Standardize(stats, columns, exclude)
