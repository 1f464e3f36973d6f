"""The rule for casting numbers, which files, inputs and shards all go by.

Floats may round. Nothing may overflow, and a type of whole numbers takes only whole numbers. NumPy
checks none of this, and Arrow only a part. The functions here know only a value's index, so their
callers turn a `BadValue` into an error that names the row.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa


class BadValue(ValueError):
    """The value at `index` cannot be converted. The caller knows which row that is."""

    def __init__(self, index: int, value: object) -> None:
        self.index, self.value = index, value


def cast_numbers(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the values in this dtype, or raise BadValue for the first that the rule forbids.

    0.1 may become float32, and 3.0 int8. But 1e40 may not become float32, nor 3.5 or 300 int8.
    """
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
            # For 64 bits, `high` has no exact float, but `high + 1` has. NaN fails every test.
            refuse(~((wide >= low) & (wide < float(high + 1)) & (wide == np.floor(wide))), values)
        elif not np.can_cast(values.dtype, dtype):
            # A cast there and back misses a change of sign, as from int8 -1 to uint8 255.
            changed = result.astype(values.dtype) != values
            refuse(changed | ((result < 0) != (values < 0)), values)
    return result


def refuse(bad: np.ndarray, values: np.ndarray, unit: str = "") -> None:
    """Raise BadValue for the first value that `bad` marks, shown with `unit` after it."""
    if bad.any():
        index = int(bad.argmax())
        raise BadValue(index, f"{values[index]}{unit}" if unit else values[index].item())


def check_cast(values: pa.Array, kind: pa.DataType) -> None:
    """Raise BadValue if the rule forbids this cast. Arrow itself lets some such casts pass.

    Only casts among numbers and booleans are checked. The error's index counts only the values that
    are not null.
    """
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    if all(any(test(each) for test in tests) for each in (values.type, kind)):
        present = values.drop_null().to_numpy(zero_copy_only=False)
        cast_numbers(present, np.dtype(kind.to_pandas_dtype()))


def first_failure(
    convert: Callable[[pa.Array], object], values: pa.Array, failures: tuple[type[Exception], ...]
) -> int:
    """Return the index of the first value that `convert` fails on, which Arrow does not tell.

    The caller knows that some value fails, with one of the exceptions in `failures`. Each try
    converts half of the stretch that must hold the first such value, so all the tries together cost
    about one conversion of the whole.
    """
    good, bad = 0, len(values)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            convert(values[good:middle])
            good = middle
        except failures:
            bad = middle
    return good
