"""What `tf.contrib.data` has beyond `tf.data.experimental`."""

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
