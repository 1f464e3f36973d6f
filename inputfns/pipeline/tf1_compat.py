"""The arguments of TensorFlow 1's input functions: their defaults, and the forms of x and y.

`numpy_input_fn`, `pandas_input_fn` and `generator_input_fn` keep their old signatures. The
factories call this module to turn those arguments into ordinary options and a feed. The labels `y`
become further columns of the source, which the option `label` then names.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Hashable, Mapping

import numpy as np
import pandas as pd

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.pipeline.columns.layout import Naming
from inputfns.pipeline.feeds.stream import StreamFeed
from inputfns.pipeline.feeds.table import TableFeed
from inputfns.pipeline.options import Options
from inputfns.sources.arrays import named_keys
from inputfns.sources.generator import GeneratorSource
from inputfns.sources.memory import ColumnsSource, frame_columns
from inputfns.support.arguments import whole_number
from inputfns.support.nests import Nest


def options(
    batch_size: int,
    num_epochs: int | None,
    shuffle: bool | None,
    queue_capacity: int | None,
    num_threads: int,
    others: Mapping[str, object],
) -> Options:
    """Return the options for TensorFlow 1's arguments.

    `queue_capacity` and `num_threads` are only checked here. As in TensorFlow 1, batches run on
    across the end of an epoch, and the data is not sharded unless the caller asks for it.
    """
    if shuffle is None:
        raise ArgumentTypeError(
            "shuffle must be provided and explicitly set as boolean.",
            "Pass shuffle=True for training, and shuffle=False to keep the order.",
        )
    if queue_capacity is not None:
        whole_number("queue_capacity", queue_capacity, 1)
    whole_number("num_threads", num_threads, 1)
    defaults = Options(remainder="carry", shard=False)  # old code splits its own data
    return defaults.replace(batch_size=batch_size, num_epochs=num_epochs, shuffle=shuffle, **others)


def pandas_feed(x: Nest, y: Nest, target_column: object, options: Options) -> TableFeed:
    """Return the feed of a DataFrame `x`. A Series `y` becomes the column `target_column`."""
    if not isinstance(x, pd.DataFrame):
        raise ArgumentTypeError(
            f"x must be a DataFrame, not {type(x).__name__}.", "Use numpy_input_fn for arrays."
        )
    if not isinstance(target_column, (str, tuple)):
        raise ArgumentTypeError(
            f"target_column must be a string or a tuple, not {target_column!r}."
        )
    columns: dict[str, Nest] = dict(frame_columns(x, "x"))
    keys: dict[str, Hashable] = dict(zip(columns, x.columns, strict=True))
    if y is not None:
        if not isinstance(y, (pd.Series, pd.DataFrame)):
            raise ArgumentTypeError(
                f"y must be a Series or a DataFrame, not {type(y).__name__}.",
                "Wrap it as pd.Series(y, index=x.index), or name a column of x with label=.",
            )
        if not x.index.equals(y.index):
            raise InputError(
                f"the index of x and the index of y differ.\nx: {x.index}\ny: {y.index}",
                "Line them up, for example with y.loc[x.index].",
            )
        if isinstance(y, pd.DataFrame):
            labels = dict(zip(y.columns, frame_columns(y, "y").values(), strict=True))
            options = _with_label(options, _add_labels(labels, columns, keys))
        elif str(target_column) in columns:
            raise InputError(
                f"x already has a column {target_column!r}, the name for y; its columns are "
                f"{listed(x.columns)}.",
                "Pass another target_column.",
            )
        else:
            columns[str(target_column)] = y
            options = _with_label(options, str(target_column))
    source = ColumnsSource(columns, "the DataFrame", nan="null if asked")
    return TableFeed(source, options, Naming(keys))


def numpy_feed(x: Nest, y: Nest, options: Options) -> TableFeed:
    """Return the feed of arrays. If `x` is one plain array, the features are one array too."""
    if isinstance(x, np.ndarray) and x.dtype.names:
        x = {name: x[name] for name in x.dtype.names}
    if not isinstance(x, (Mapping, np.ndarray)):
        hint = " Use pandas_input_fn for a DataFrame." if isinstance(x, pd.DataFrame) else ""
        raise ArgumentTypeError(f"x must be a dict or array, not {type(x).__name__}.", hint)
    for name, value in (("x", x), ("y", y)):
        if isinstance(value, Mapping) and not value:
            raise InputError(f"{name} cannot be empty.", "Give it an array for each key.")
    features = x if isinstance(x, Mapping) else {"x": x}
    keys = named_keys(features)
    columns = {name: _as_array(features[key]) for name, key in keys.items()}
    if isinstance(y, Mapping):
        if isinstance(x, Mapping) and (both := [key for key in y if key in x]):
            raise InputError(
                f"{len(both)} duplicate keys are found in both x and y: {listed(both)}.",
                "Rename one.",
            )
        labels = {key: _as_array(y[key]) for key in named_keys(y).values()}
        options = _with_label(options, _add_labels(labels, columns, keys))
    elif y is not None:
        options = _with_label(options, _add_labels({"y": _as_array(y)}, columns, keys)[0])
    shapes = {name: v.shape if hasattr(v, "shape") else (len(v),) for name, v in columns.items()}
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) > 1 or () in lengths:
        raise InputError(
            "Length of tensors in x and y is mismatched. Each needs one value per row, but the "
            f"shapes are {shapes}."
        )
    naming = Naming(keys, bare=isinstance(x, np.ndarray))
    return TableFeed(ColumnsSource(columns, "the arrays"), options, naming)


def _as_array(values: Nest) -> Nest:
    """Return the values as an array, or as they are if they are lists of different lengths.

    Text becomes an array of objects, because NumPy's own string types would mangle it.
    """
    if isinstance(values, (np.ndarray, pd.Series)):
        return values
    with contextlib.suppress(ValueError):
        array = np.asarray(values)
        return np.array(values, object) if array.dtype.kind in "SU" else array
    return values


def generator_feed(x: Nest, target_key: object, capacity: int, options: Options) -> StreamFeed:
    if target_key is not None:
        keys = [target_key] if isinstance(target_key, str) else target_key
        if not isinstance(keys, Collection) or not all(isinstance(key, str) for key in keys):
            raise ArgumentTypeError(f"target_key must be str or Container of str, not {keys!r}.")
        # As in TensorFlow 1, a list of one key gives a tensor, not a dict.
        options = _with_label(options, next(iter(keys)) if len(keys) == 1 else list(keys))
    return StreamFeed(GeneratorSource(x), options, whole_number("queue_capacity", capacity, 1))


def _add_labels(
    labels: Mapping[Hashable, Nest], columns: dict[str, Nest], keys: dict[str, Hashable]
) -> list[str]:
    """Add the labels to the columns, under names that are free, and return those names.

    If the features already have a column "y", the label "y" is stored as "y_label". `keys` maps
    that name back to the user's key.
    """
    names = []
    for key, values in labels.items():
        name = str(key)
        while name in columns:
            name += "_label"
        columns[name], keys[name] = values, key
        names.append(name)
    return names


def _with_label(options: Options, label: str | list[str]) -> Options:
    if options.label is not None:
        raise InputError(
            "the labels are given twice, as label= and as an argument.", "Pass only one."
        )
    return options.replace(label=label)
