"""Orca's `XShards`, which are our `Shards`, and its `SharedValue`.

`orca.py` offers these names in `zoo.orca.data` and `bigdl.orca.data`. `XShards` adds only
`partition`, which cuts arrays into shards, and any `Shards` counts as an instance of it.
`SparkXShards` is the same class. A `SharedValue` sent a value to Spark's workers, and here only
holds it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from inputfns.errors import InputError
from inputfns.shards.persisting import constant
from inputfns.shards.repartitioning import even_bounds
from inputfns.shards.shards import Shards
from inputfns.support.arguments import whole_number
from inputfns.support.nests import Nest, flatten_with_paths, map_with_paths


class SharedValue(NamedTuple):
    """A plain holder for a value. Dask sends a function's arguments to the workers by itself."""

    value: Any

    def unpersist(self) -> None:
        """Do nothing, since the workers hold no copy to release."""


class _AnyShards(type):
    """Makes `isinstance(shards, XShards)` true for any `Shards`, such as those of `read_csv`."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Shards)


class XShards(Shards, metaclass=_AnyShards):
    @staticmethod
    def partition(data: Nest, num_shards: int | None = None) -> Shards:
        """Cut an array, or a dict, list or tuple of arrays, into shards of the same form.

        Each array is cut by rows, and copied. Without `num_shards` there is one shard.
        """
        lengths = {len(each) for _, each in flatten_with_paths(data)}
        if len(lengths) != 1:
            raise InputError(f"the arrays have {sorted(lengths)} rows.", "Give all one length.")
        count = 1 if num_shards is None else whole_number("num_shards", num_shards)

        def part(start: int, stop: int) -> Nest:
            return map_with_paths(lambda _, each: np.array(each[start:stop]), data)

        return Shards([constant(part(*each)) for each in even_bounds(lengths.pop(), count)])


SparkXShards = XShards
