"""The values of one example, as a generator or an indexed object gives them.

An example is held as a flat tuple of values. They are copies, since the user's code may refill the
same array for the next example. Worker processes import this module, so it loads neither pandas nor
Arrow.
"""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from inputfns.errors import ArgumentTypeError, InputError, MissingKeyError, add_note, listed

Example = tuple[object, ...]
"""An example's values, in an order that its source knows."""

SAMPLE_EXAMPLES = 16
"""At most so many of the first examples decide the types."""

MOST_SECONDS = 0.1
"""Slow examples are passed on after so long, without waiting for a full chunk."""

IMMUTABLE = (str, bytes, int, float, np.generic)
"""The types of the values that need no copy."""


class Indexable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


Place = tuple[bool, Hashable]
"""Where a value lies in an example: whether it is a label, and its key (None outside a dict).

The pair `({"a": 1}, 0)` has its values at `(False, "a")` and `(True, None)`.
"""


@dataclasses.dataclass(frozen=True)
class ExampleReader:
    """Reads the example at an index, and returns copies of its values in the order of `places`."""

    examples: Indexable
    places: Sequence[Place] = ()
    """Where every example must have its values. `by_place` does not need them."""

    def by_place(self, index: int) -> dict[Place, object]:
        """Return a copy of each value of one example, under its `Place`."""
        try:
            return {place: copy_of(value) for place, value in self._items(index)}
        except StopIteration as error:
            raise InputError(
                f"example {index:,} raised StopIteration. It cannot end the data.",
                "Have len() count only the examples that exist.",
            ) from error
        except Exception as error:
            if not isinstance(error, InputError):
                add_note(error, f"It was raised on reading example {index}.")
            raise

    def __call__(self, index: int) -> Example:
        return self.in_order(index, self.by_place(index))

    def in_order(self, index: int, values: Mapping[Place, object]) -> Example:
        """Return the values in the order of `places`. Raise if the example has other keys."""
        if len(values) != len(self.places) or not all(map(values.__contains__, self.places)):
            raise MissingKeyError(
                f"example {index:,} has {_keys(values)}, but the first has {_keys(self.places)}.",
                "Return the same keys each time; None marks a missing value.",
            )
        return tuple(map(values.__getitem__, self.places))

    def _items(self, index: int) -> list[tuple[Place, object]]:
        """Read one example, and return each of its values with its `Place`.

        A plain tuple is `(features,)` or `(features, label)`. Anything else, a named tuple too, is
        the features alone.
        """
        example = self.examples[index]
        is_tuple = isinstance(example, tuple) and not hasattr(example, "_asdict")
        parts: Any = example if is_tuple else (example,)
        if example is None or len(parts) not in (1, 2):
            raise ArgumentTypeError(
                f"example {index:,} is {f'a tuple of {len(parts)}' if is_tuple else None}.",
                "Return a dict, or a pair (features, label).",
            )
        return [
            ((is_label, key), value)
            for is_label, part in zip((False, True), parts, strict=False)
            for key, value in _as_dict(part).items()
        ]


def _as_dict(part: Any) -> Mapping[Hashable, object]:
    """Return a dict's or a named tuple's values by key. A lone value gets the key None."""
    if isinstance(part, Mapping):
        return part
    return part._asdict() if hasattr(part, "_asdict") else {None: part}


def _keys(places: Sequence[Place] | Mapping[Place, object]) -> str:
    lone = "(features)", "(label)"
    return "the keys " + listed(lone[is_label] if key is None else key for is_label, key in places)


def size_of(value: object) -> int:
    """Return about how many bytes of text and numbers a value holds."""
    if isinstance(value, (str, bytes)):
        return len(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.nbytes
    if isinstance(value, dict):
        return sum(map(size_of, value.values()))
    if isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.ndim):
        is_flat = not len(value) or isinstance(value[0], (int, float, np.number))
        return 8 * len(value) if is_flat else sum(map(size_of, value))
    return 8


def copy_of(value: Any) -> object:
    """Return a copy that the user's code cannot refill. Tensors and images become arrays.

    Masked values become None, and paths become text. Only the first item of a list is looked at to
    tell whether its items need copies of their own.
    """
    if value is None or isinstance(value, IMMUTABLE):
        return value
    if type(value) is np.ndarray:
        return value.copy()
    if np.ma.is_masked(value):
        return np.array(value.tolist(), object) if value.ndim else None
    if hasattr(value, "__array__") or hasattr(type(value), "__array_interface__"):
        return np.asarray(value).copy()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) is list and (not value or isinstance(value[0], IMMUTABLE)):
        return value.copy()
    if type(value) is list:
        return list(map(copy_of, value))
    if type(value) is dict:
        return {key: copy_of(each) for key, each in value.items()}
    return copy.deepcopy(value)
