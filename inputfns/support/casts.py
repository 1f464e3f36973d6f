"""The rule for casting numbers, which files, inputs and shards all go by."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa


class BadValue(ValueError):
    """The value at `index` cannot be converted. The caller knows which row that is."""

    def __init__(self, index: int, value: object) -> None:
        self.index, self.value = index, value


def cast_numbers(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats may round. Nothing may overflow, and a whole number type takes only whole numbers."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if dtype.kind not in "iub":
            if np.isinf(result).any():
                refuse(np.isinf(result) & ~np.isinf(values), values)
        elif values.dtype.kind == "f":
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            wide = values.astype(np.float64, copy=False)
            refuse(~((wide >= low) & (wide < float(high + 1)) & (wide == np.floor(wide))), values)
        elif not np.can_cast(values.dtype, dtype):
            changed = result.astype(values.dtype) != values
            refuse(changed | ((result < 0) != (values < 0)), values)
    return result


def refuse(bad: np.ndarray, values: np.ndarray, unit: str = "") -> None:
    if bad.any():
        index = int(bad.argmax())
        raise BadValue(index, f"{values[index]}{unit}" if unit else values[index].item())


def check_cast(values: pa.Array, kind: pa.DataType) -> None:
    """Raise BadValue if the rule forbids this cast. Arrow itself lets some such casts pass."""
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    if all(any(test(each) for test in tests) for each in (values.type, kind)):
        present = values.drop_null().to_numpy(zero_copy_only=False)
        cast_numbers(present, np.dtype(kind.to_pandas_dtype()))


def first_failure(
    convert: Callable[[pa.Array], object], values: pa.Array, failures: tuple[type[Exception], ...]
) -> int:
    """Return the index of the first value that `convert` fails on, which Arrow does not tell."""
    good, bad = 0, len(values)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            convert(values[good:middle])
            good = middle
        except failures:
            bad = middle
    return good
