"""What `tf.contrib.data` has beyond `tf.data.experimental`.

Each function returns a transformation for `Dataset.apply`, which makes batches and drops a last one
that is short. Today that is the argument `drop_remainder` of `batch` and `padded_batch`.
`contrib_names.py` adds these names to those of `tf.data.experimental`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

__all__ = ["batch_and_drop_remainder", "padded_batch_and_drop_remainder"]


def batch_and_drop_remainder(batch_size: int) -> Callable[[Any], Any]:
    return lambda dataset: dataset.batch(batch_size, drop_remainder=True)


def padded_batch_and_drop_remainder(
    batch_size: int, padded_shapes: object, padding_values: object = None
) -> Callable[[Any], Any]:
    return lambda dataset: dataset.padded_batch(batch_size, padded_shapes, padding_values, True)
