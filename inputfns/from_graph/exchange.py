"""Averages tensors over the trainers, with TensorFlow's collective ops.

Every trainer runs the same graph, so the keys that pair its ops with the others' agree.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

_KEYS_PER_OP = 64  # A key is bound to one shape, and a gather has a shape for each power of two.


class AllReduce:
    """Weighs each trainer by `rows`, the number of real rows in its batch."""

    def __init__(self, trainers: int, rows: tf.Tensor) -> None:
        self._trainers, self._rows = trainers, rows
        self._key = 0

    def mean(self, values: Sequence[Any]) -> list[Any]:
        """Return the mean of each value. `IndexedSlices` stay sparse: only their rows travel."""
        sparse = [each for each in values if isinstance(each, tf.IndexedSlices)]
        dense = [each for each in values if not isinstance(each, tf.IndexedSlices)]
        weighted = [self._rows, *map(self._weighted, dense)]
        total, *sums = _by_dtype(self._summed, weighted)
        parts = [part for each in sparse for part in (self._weighted(each.values), each.indices)]
        joined = _by_dtype(self._joined, parts)
        means = iter(each / tf.cast(total, each.dtype) for each in sums)
        slices = iter(
            tf.IndexedSlices(rows / tf.cast(total, rows.dtype), indices, each.dense_shape)
            for each, rows, indices in zip(sparse, joined[::2], joined[1::2], strict=True)
        )
        return [next(slices if isinstance(each, tf.IndexedSlices) else means) for each in values]

    def _weighted(self, value: tf.Tensor) -> tf.Tensor:
        return tf.math.multiply_no_nan(value, tf.cast(self._rows, value.dtype))

    def _summed(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        # Sessions agree on the id of a step only if it holds a collective op of this first version.
        total = tf.raw_ops.CollectiveReduce(
            input=_flat(tensors), merge_op="Add", final_op="Id", subdiv_offsets=[0], **self._group()
        )
        parts = tf.split(total, tf.stack([tf.size(each) for each in tensors]), num=len(tensors))
        return [tf.reshape(part, tf.shape(like)) for part, like in zip(parts, tensors, strict=True)]

    def _joined(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Concatenate each tensor with the other trainers', whose lengths may differ."""
        own = tf.stack([tf.size(each) for each in tensors])
        sizes = self._gathered(own[None], 0)  # [trainer, tensor]
        used = tf.reduce_sum(sizes, axis=1, keepdims=True)
        powers = tf.constant([1 << power for power in range(31)])
        power = tf.reduce_sum(tf.cast(powers < tf.reduce_max(used), tf.int32))
        room = powers[power]
        padded = tf.pad(_flat(tensors), [[0, room - tf.reduce_sum(own)]])
        everyone = self._gathered(padded, power)
        lengths = tf.reshape(tf.concat([sizes, room - used], axis=1), [-1])
        stride = len(tensors) + 1
        pieces = tf.split(everyone, lengths, num=self._trainers * stride)
        return [
            tf.reshape(tf.concat(pieces[at::stride], 0), tf.concat([[-1], tf.shape(like)[1:]], 0))
            for at, like in enumerate(tensors)
        ]

    def _gathered(self, tensor: tf.Tensor, variant: Any) -> tf.Tensor:
        group = self._group(variant)
        return tf.raw_ops.CollectiveGatherV2(input=tensor, ordering_token=[], **group)

    def _group(self, variant: Any = 0) -> dict[str, Any]:
        self._key += _KEYS_PER_OP
        return {"group_size": self._trainers, "group_key": 1, "instance_key": self._key + variant}


def _flat(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(each, [-1]) for each in tensors], 0)


def _by_dtype(send: Callable[..., list[tf.Tensor]], tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """Send the tensors of each type in one message, since a message costs more than its bytes."""
    dtypes = dict.fromkeys(each.dtype for each in tensors)
    sent = {dtype: iter(send([t for t in tensors if t.dtype == dtype])) for dtype in dtypes}
    return [next(sent[each.dtype]) for each in tensors]
