"""Data that is given as `x=` and `y=`, in place of an input_fn.

The Estimator's `fit`, `evaluate` and `predict` wrap such data in `numpy_input_fn` or
`pandas_input_fn`, so the rest of the package sees only input_fns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.factories import numpy_input_fn, pandas_input_fn
from inputfns.support.nests import Nest

Data: TypeAlias = ArrayLike | pd.DataFrame | Mapping[str, ArrayLike]

_PANDAS = pd.DataFrame | pd.Series
_DATA = np.ndarray | _PANDAS | Mapping | list


def resolve_input_fn(
    input_fn: Callable[..., object] | None,
    x: Any,
    y: Any,
    batch_size: int | None,
    shuffle: bool = False,
    endless: bool = False,
) -> Callable[..., object]:
    """Return `input_fn` if it is given, and otherwise an input_fn that reads `x` and `y`.

    A DataFrame of numbers or bools becomes one matrix, except that a `y` of one column becomes a
    vector. Any other DataFrame becomes a dict of columns. Without a `batch_size`, one batch holds
    all the rows. The rows repeat for ever if `endless`, and are read once otherwise.
    """
    if isinstance(input_fn, _DATA):
        raise ArgumentTypeError(
            f"input_fn must be a function, not {type(input_fn).__name__}.",
            "Pass data by name, as x= and y=.",
        )
    if input_fn is not None:
        if x is not None or y is not None or batch_size is not None:
            raise InputError("Give input_fn, or x, y and batch_size, but not both.")
        return input_fn
    if x is None or callable(x):
        raise ArgumentTypeError("Give input_fn=, by name, or data as x=.")
    if isinstance(x, pd.DataFrame) and isinstance(y, _PANDAS) and not x.index.equals(y.index):
        raise InputError(
            "The indexes of x and y are mismatched, so rows could get the wrong labels.",
            "Align them with y.loc[x.index], or pass y.to_numpy() to go by position.",
        )
    if _is_numeric_frame(x):
        x = _matrix(x)
    if _is_numeric_frame(y):
        y = y.iloc[:, 0] if y.shape[1] == 1 else _matrix(y)
    factory: Callable[..., Callable[..., object]] = pandas_input_fn
    if not (isinstance(x, pd.DataFrame) and isinstance(y, _PANDAS | None)):
        factory, x, y = numpy_input_fn, _arrays(x, "x"), _arrays(y, "y")
    size = max(_rows(x), 1) if batch_size is None else batch_size
    return factory(x, y, batch_size=size, num_epochs=None if endless else 1, shuffle=shuffle)


def concatenated(batches: Iterable[Nest]) -> Nest:
    """Return batches of predictions as one array, or one dict of arrays."""
    parts = list(batches)
    if not parts:
        raise InputError("x has no rows, so there is nothing to predict.")
    if isinstance(parts[0], dict):
        return {key: concatenated(part[key] for part in parts) for key in parts[0]}
    if not all(isinstance(part, np.ndarray) and part.ndim for part in parts):
        raise InputError(
            "Predictions must be dense and have a first dimension to be joined.",
            "Use Estimator.predict with yield_single_examples=False, or choose other outputs.",
        )
    return np.concatenate(parts)


def _is_numeric_frame(data: object) -> bool:
    kinds = {dtype.kind for dtype in data.dtypes} if isinstance(data, pd.DataFrame) else set()
    return bool(kinds) and kinds <= set("biuf")


def _matrix(frame: pd.DataFrame) -> np.ndarray:
    """Return the frame as an array of shape `[rows, columns]`, in the columns' common type.

    `frame.values` would hold objects where bools and numbers are mixed.
    """
    return np.column_stack([column.to_numpy() for _, column in frame.items()])


def _arrays(data: object, name: str) -> Data | None:
    """Return the data as `numpy_input_fn` takes it: an array, a dict of columns, or None.

    `name` is "x" or "y", for the error.
    """
    if isinstance(data, pd.DataFrame):
        return dict(data.items())
    if isinstance(data, np.ndarray | Mapping | None):
        return data
    if isinstance(data, list | tuple) or hasattr(data, "__array__"):
        return np.asarray(data)
    raise ArgumentTypeError(
        f"{name} must be an array, a dict of arrays or a DataFrame, not {type(data).__name__}.",
        "For a stream of examples, pass input_fn=inputfns.generator_input_fn(...).",
    )


def _rows(x: Data) -> int:
    """Return the length of `x`, or of its first column if it is a dict. A scalar gives 0."""
    column = next(iter(x.values()), ()) if isinstance(x, Mapping) else x
    return len(column) if isinstance(column, Sized) and getattr(column, "ndim", 1) != 0 else 0
