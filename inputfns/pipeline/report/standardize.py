"""The transform that brings columns to a mean of 0 and a standard deviation of 1.

The public `standardize` returns it. One object serves as a `map` on NumPy columns, and on
TensorFlow's and Keras's tensors, so a served model can scale as training did. The arithmetic is in
float64. Floats keep their dtype, and integers become float32.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.pipeline.columns.layout import LONE_FEATURE, LONE_LABEL
from inputfns.pipeline.options import WEIGHT, Names
from inputfns.pipeline.report.statistics import ColumnStats
from inputfns.support.keras_symbols import apply_as_layer, is_symbolic
from inputfns.support.nests import KeyPath, Nest, dotted, features_and_labels, map_with_paths


class Standardize:
    """A function of a batch that scales the chosen columns, and leaves the others as they are.

    It holds only their means and spreads, so it pickles. A constant column is divided by 1.
    """

    def __init__(self, stats: ColumnStats, columns: Names | None, exclude: Names) -> None:
        if not isinstance(stats, ColumnStats):
            raise ArgumentTypeError(
                f"standardize needs what column_stats returns, not {type(stats).__name__}.",
                "Call input_fn.map(standardize(column_stats(input_fn))).",
            )
        if columns is None:
            columns = [
                name
                for name, figures in stats.items()
                if figures.role == "feature"
                and figures.mean is not None
                and figures.dtype != "bool"
                if name != WEIGHT
            ]
        excluded = _names(exclude, stats)
        chosen = {name: stats[name] for name in _names(columns, stats) if name not in excluded}
        if not chosen:
            raise InputError(
                "there is no numeric feature to standardize.", "Name one with columns=."
            )
        for name, figures in chosen.items():
            if figures.mean is None or not np.isfinite([figures.mean, figures.std]).all():
                raise InputError(
                    f"column {name!r} has no finite mean and spread to standardize by.",
                    f"Leave it out with exclude=[{name!r}].",
                )
        self._scales = {
            name: (figures.mean, np.where(figures.std > 0, figures.std, 1.0))
            for name, figures in chosen.items()
        }
        self.columns_with_values = [
            name for name, figures in chosen.items() if figures.role != "id"
        ]
        """The columns whose figures are of values. `map` raises if one of them holds ids."""
        # The columns that every batch must have. A label, for one, is absent when serving.
        self._required = {name for name, figures in chosen.items() if figures.role == "feature"}

    def __call__(self, batch: Nest) -> Nest:
        """Return the batch with the chosen columns standardized.

        Args:
            batch: The features, or a pair of features and labels, as arrays or tensors.

        Returns:
            A batch of the same structure.

        Raises:
            InputError: If a chosen feature is absent, or a NumPy column's rows do not have the
                shape of its figures. A chosen label may be absent.
        """
        seen: set[str] = set()

        def scaled(part: Nest, lone_name: str) -> Nest:
            def scale(path: KeyPath, values: Nest) -> Nest:
                seen.add(name := dotted(path) or lone_name)
                return self._scale(name, values) if name in self._scales else values

            return map_with_paths(scale, part, sequences=(tuple,))

        features, labels = features_and_labels(batch)  # A reader's batch may be a pair.
        result = scaled(features, LONE_FEATURE)
        if features is not batch:
            result = result, scaled(labels, LONE_LABEL)
        if missing := sorted(self._required - seen):
            raise InputError(
                f"standardize has figures for {listed(missing)}, but the data has only "
                f"{listed(sorted(seen))}.",
                "Choose among them with standardize(stats, columns=[...]).",
            )
        return result

    def inverse(self, columns: Mapping[Any, Nest]) -> dict[Any, Nest]:
        """Return these columns in their own units again. Others stay as they are.

        Args:
            columns: Arrays or tensors by name, such as `{"sales": predictions}`.

        Returns:
            A dict with the same keys.

        Raises:
            InputError: If `columns` is no dict, or has no column that was standardized.
        """
        if not isinstance(columns, Mapping) or not self._scales.keys() & set(map(str, columns)):
            raise InputError(
                "inverse needs a dict with a column that was standardized.",
                f"Pass for example {{{next(iter(self._scales))!r}: predictions}}.",
            )
        return {
            key: self._scale(str(key), values, is_inverse=True)
            if str(key) in self._scales
            else values
            for key, values in columns.items()
        }

    def _scale(self, name: str, values: Nest, is_inverse: bool = False) -> Nest:
        """Return `(values - mean) / std`, or its inverse, as the same kind of array or tensor."""
        mean, std = self._scales[name]
        if is_inverse:
            # With these, the same formula gives values * std + mean.
            mean, std = -mean / std, np.asarray(1 / std)
        if is_symbolic(values):
            dtype = getattr(values.dtype, "name", values.dtype)
            scale = functools.partial(self._scale, name, is_inverse=is_inverse)
            return apply_as_layer(scale, values, dtype if "float" in dtype else "float32")
        tf = sys.modules.get("tensorflow")  # Whoever has a tensor has imported it.
        if tf and isinstance(values, (tf.RaggedTensor, tf.SparseTensor)):
            return values.with_values(self._scale(name, values.values, is_inverse))
        if tf and tf.is_tensor(values):
            scaled = (tf.cast(values, tf.float64) - np.float64(mean)) / std
            return tf.cast(scaled, values.dtype if values.dtype.is_floating else tf.float32)
        values = np.asarray(values)
        if std.ndim and values.shape[-std.ndim :] != std.shape:
            raise InputError(
                f"column {name!r} has rows of shape {values.shape[1:]}, but its figures are for "
                f"{std.shape}.",
                "Take column_stats of data of the same shape.",
            )
        return _scaled(values, mean, std)

    def __repr__(self) -> str:
        return f"<standardize: {listed(self._scales)}>"


def _scaled(values: np.ndarray, mean: float | np.ndarray, std: np.ndarray) -> np.ndarray:
    """Return `(values - mean) / std`. Floats keep their dtype, and other numbers become float32."""
    if values.dtype == object:  # rows of varying length
        cells = (_scaled(cell, mean, std) for cell in values.flat)
        return np.fromiter(cells, object, values.size).reshape(values.shape)
    dtype = np.float32 if values.dtype.kind in "biu" else values.dtype
    return ((values.astype(np.float64) - mean) / std).astype(dtype)


def _names(names: Names, stats: ColumnStats) -> list[str]:
    """Return one name or several as a list of text. Raises for a name that `stats` lacks."""
    many = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    found = [str(name) for name in many]
    for name in found:
        stats[name]  # raises if it is unknown
    return found
