"""Adds a training step to a copy of the user's graph.

The optimizer's variables go in the copy, so that they have the same names however many estimators
were made from the graph.

The gradients are built once, in the user's graph. Each fit then copies that graph and adds the
rest: averaging over the trainers, clipping, the optimizer's update and the constraints. Every
trainer starts from the same weights and applies the same averaged gradients, so all stay equal
without exchanging the trained weights. State such as a moving average is averaged at each step.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.estimator.divergence.tracing import written
from inputfns.estimator.keras_support import (
    constraints_of,
    frozen_weights_hidden,
    require_known_weights,
    with_layer_updates,
)
from inputfns.from_graph.serialization import SerializedGraph
from inputfns.from_graph.user_graph import UserGraph
from inputfns.support.arguments import not_negative
from inputfns.tensors.graph_utils import ancestors, dense_parts

Gradient: TypeAlias = "tf.Tensor | tf.IndexedSlices"
ClipValue: TypeAlias = float | tuple[float, float]

# The instance keys that each collective op gets. TensorFlow binds a key to one shape, and a gather
# of sparse gradients needs a shape for each power of two.
_KEYS_PER_OP = 64


@dataclasses.dataclass(frozen=True)
class TrainingStep:
    """A graph that trains, and the names of its parts."""

    graph: SerializedGraph
    train_op: str
    loss: str
    global_step: str
    rows: str  # A placeholder for the number of real rows in this trainer's batch.


class TrainOpBuilder:
    """The gradients of a loss, and the way to apply them."""

    def __init__(
        self,
        user: UserGraph,
        optimizer: object,
        clip_norm: float | None,
        clip_value: ClipValue | None,
    ) -> None:
        if (loss := user.loss) is None:
            raise InputError("optimizer has nothing to minimize.", "Pass loss as well.")
        if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
            raise ArgumentTypeError(
                "optimizer must be from tf.compat.v1.train, such as AdamOptimizer(), "
                f"not {type(optimizer).__name__}."
            )
        self._loss, self._optimizer = loss, optimizer
        self._norm = None if clip_norm is None else _above_zero("clip_norm", clip_norm)
        self._bounds = None if clip_value is None else _bounds(clip_value)
        require_known_weights(loss.graph)
        self._constraints = constraints_of(loss.graph)
        with loss.graph.as_default(), frozen_weights_hidden():
            # The variables that the optimizer has here already, if the user called `minimize`.
            self._slot_names = [variable.name for variable in optimizer.variables()]
            trainable = tf.compat.v1.trainable_variables()
            pairs = optimizer.compute_gradients(loss) if trainable else []
        # `(gradient, variable)` for each variable that is trained.
        self._pairs = [pair for pair in pairs if pair[0] is not None]
        if not self._pairs:
            raise InputError(
                "The loss has no gradient in any trainable variable.", "Check the graph."
            )
        gradients = [each for pair in self._pairs for each in dense_parts(pair[0])]
        with loss.graph.as_default():
            updates = user.updates, tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.UPDATE_OPS)
            needed = tf.group(loss, [each for each in gradients if each is not None], *updates)
            # One op that runs the loss, the gradients, the user's updates and those of Keras.
            self._updates = with_layer_updates(needed, training=True)
        self.targets = [self._updates, *filter(tf.is_symbolic_tensor, vars(optimizer).values())]
        """What a step runs of the user's graph, with the optimizer's tensors, such as its rate."""

    def step(self, original: SerializedGraph, trainers: int) -> TrainingStep:
        """Return a copy of the graph with the training step that each of `trainers` takes.

        `original` is the user's graph with the gradients in it, and `trainers` is a count. The
        step first runs the loss, the gradients and the updates. With several trainers it averages
        the loss, the gradients and the variables that the updates changed. Then it clips and
        applies the gradients, and last the constraints.
        """
        with tf.Graph().as_default() as graph:
            variables = original.build()

            def copied(value: Any) -> Any:
                """Return a tensor's, op's or variable's twin in the copy, and all else as it is."""
                if isinstance(value, tf.IndexedSlices):
                    parts = value.values, value.indices, value.dense_shape
                    return tf.IndexedSlices(*map(copied, parts))
                if isinstance(value, tf.Variable):
                    return variables[value.name]
                in_graph = tf.is_symbolic_tensor(value) or isinstance(value, tf.Operation)
                return graph.as_graph_element(value.name) if in_graph else value

            def reuse(create: Callable[..., tf.Variable], **arguments: object) -> tf.Variable:
                """Return the optimizer's variable of this name, creating it only if it is new.

                The graph has those variables already if the user called `minimize`.
                """
                name = str(arguments["name"]).rstrip("/")
                # The user's `minimize` may have made it inside a name scope.
                made = [each for each in self._slot_names if each.endswith(f"/{name}:0")]
                found = variables.get(f"{name}:0", variables[made[0]] if len(made) == 1 else None)
                return create(**arguments) if found is None else found

            global_step = copied(tf.compat.v1.train.get_global_step(self._loss.graph))
            if global_step is None:
                global_step = tf.compat.v1.train.create_global_step()
            # The optimizer may hold tensors of the user's graph, such as its learning rate.
            optimizer = copy.copy(self._optimizer)
            vars(optimizer).update({key: copied(each) for key, each in vars(optimizer).items()})
            loss, before = copied(self._loss), [copied(self._updates)]
            gradients = [copied(gradient) for gradient, _ in self._pairs]
            trained = [copied(variable) for _, variable in self._pairs]
            rows = tf.compat.v1.placeholder(tf.float32, [], "inputfns_rows")
            if trainers > 1:
                all_reduce = AllReduce(trainers, rows)
                loss, gradients, before = _averaged(all_reduce, loss, gradients, before)
            pairs = list(zip(self._clipped(gradients), trained, strict=True))
            # The loss must come from the old weights.
            with tf.control_dependencies(before), tf.variable_creator_scope(reuse):
                applied = optimizer.apply_gradients(pairs, global_step)
            with tf.control_dependencies([applied]):
                constraints = (self._constraints.get(v.name, v.constraint) for _, v in self._pairs)
                constrained = [
                    variable.assign(constraint(variable.read_value()))
                    for variable, constraint in zip(trained, constraints, strict=True)
                    if constraint is not None
                ]
                train_op = tf.group(applied, constrained)
        return TrainingStep(
            SerializedGraph.of(graph), train_op.name, loss.name, global_step.name, rows.name
        )

    def _clipped(self, gradients: list[Gradient]) -> list[Gradient]:
        """Return the gradients, each clipped by its own norm and then by value, where asked for."""
        if self._norm is not None or self._bounds is not None:
            gradients = [_deduplicated(each) for each in gradients]
        if self._norm is not None:
            gradients = [tf.clip_by_norm(each, self._norm) for each in gradients]
        if self._bounds is not None:
            gradients = [tf.clip_by_value(each, *self._bounds) for each in gradients]
        return gradients


def _averaged(
    all_reduce: AllReduce, loss: tf.Tensor, gradients: list[Gradient], updates: list[tf.Operation]
) -> tuple[tf.Tensor, list[Gradient], list[tf.Operation]]:
    """Return the mean loss, the mean gradients, and the ops that must run before they are applied.

    Those ops are the `updates`, and writes that set each floating-point variable that they changed,
    such as a moving average, to its mean over the trainers. That keeps the trainers equal.
    """
    moving = written(tf.compat.v1.global_variables(), ancestors(updates))
    # The all-reduce waits too: a trainer whose own step fails must report that, not an abort.
    with tf.control_dependencies(updates):
        values = [variable.read_value() for variable in moving]
        loss, *means = all_reduce.mean([loss, *values, *gradients])
    writes = [variable.assign(mean) for variable, mean in zip(moving, means, strict=False)]
    return loss, means[len(moving) :], [*updates, *writes]


def _deduplicated(gradient: Gradient) -> Gradient:
    """Return the gradient with the slices of each repeated id summed into one.

    A batch may hold an id twice, and a clip must apply to the sum of its slices. The ids
    `[7, 2, 7]` with the values `[1, 5, 3]` become the ids `[7, 2]` with the values `[4, 5]`.
    """
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    ids, positions = tf.unique(gradient.indices)
    values = tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(ids))
    return tf.IndexedSlices(values, ids, gradient.dense_shape)


def _above_zero(name: str, value: float) -> float:
    if not not_negative(name, value):
        raise InputError(f"{name} must be above 0.", "Pass None for no clipping.")
    return float(value)


def _bounds(clip_value: ClipValue) -> tuple[float, float]:
    """Return `clip_value` as `(low, high)`. A number n means `(-n, n)`."""
    if not isinstance(clip_value, tuple | list):
        most = _above_zero("clip_value", clip_value)
        return -most, most
    if len(clip_value) != 2 or not clip_value[0] < clip_value[1]:
        raise InputError(f"clip_value must be a number or (low, high), not {clip_value!r}.")
    return float(clip_value[0]), float(clip_value[1])


class AllReduce:
    """Averages over the trainers, weighing each by `rows`, the real rows in its batch.

    A trainer with 3 rows and the value 1.0, and one with 1 row and the value 5.0, both get (3 * 1.0
    + 1 * 5.0) / 4 = 2.0. That is the mean over the whole global batch.

    Collective ops find their peers by key. All trainers load the same graph, so their keys agree.
    """

    def __init__(self, trainers: int, rows: tf.Tensor) -> None:
        self._trainers, self._rows = trainers, rows
        self._key = 0  # The first instance key of the latest collective op.

    def mean(self, values: Sequence[Gradient]) -> list[Gradient]:
        """Return the mean of each value. `IndexedSlices` stay sparse: only their slices travel.

        Dense values are weighted and summed. Sparse ones are weighted and concatenated, which
        amounts to a sum, since slices with the same index add up. Both are then divided by the
        trainers' total of `rows`, which travels with the dense values.
        """
        sparse = [each for each in values if isinstance(each, tf.IndexedSlices)]
        dense = [each for each in values if not isinstance(each, tf.IndexedSlices)]
        weighted = [self._rows, *map(self._weighted, dense)]
        total, *sums = _by_dtype(self._summed, weighted)
        parts = [part for each in sparse for part in (self._weighted(each.values), each.indices)]
        joined = _by_dtype(self._concatenated, parts)
        means = iter(each / tf.cast(total, each.dtype) for each in sums)
        slices = iter(
            tf.IndexedSlices(stacked / tf.cast(total, stacked.dtype), indices, each.dense_shape)
            for each, stacked, indices in zip(sparse, joined[::2], joined[1::2], strict=True)
        )
        return [next(slices if isinstance(each, tf.IndexedSlices) else means) for each in values]

    def _weighted(self, value: tf.Tensor) -> tf.Tensor:
        """Return the value times this trainer's rows. With no rows that is 0, even for a NaN."""
        return tf.math.multiply_no_nan(value, tf.cast(self._rows, value.dtype))

    def _summed(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Return each tensor's sum over the trainers. They have one type, and travel as one."""
        # This is not CollectiveReduceV2, because the trainers' sessions agree on the id of a step
        # only if it holds a collective op of the first version.
        total = tf.raw_ops.CollectiveReduce(
            input=_flat(tensors), merge_op="Add", final_op="Id", subdiv_offsets=[0], **self._group()
        )
        parts = tf.split(total, tf.stack([tf.size(each) for each in tensors]), num=len(tensors))
        return [tf.reshape(part, tf.shape(like)) for part, like in zip(parts, tensors, strict=True)]

    def _concatenated(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Return each tensor concatenated with the other trainers', whose lengths may differ.

        A gather needs the same shape from every trainer. So they first exchange their sizes. Then
        each flattens its tensors into one message, and pads that to the smallest power of two that
        holds the longest message. Powers of two keep the shapes, and so the keys, few.

        Say that two trainers have two tensors each, of the sizes `[2, 1]` and `[4, 2]`. Both pad to
        8. The 16 gathered values are split into the lengths `[2, 1, 5, 4, 2, 2]`, where every third
        part is padding. The results have 2 + 4 and 1 + 2 values.
        """
        own_sizes = tf.stack([tf.size(each) for each in tensors])
        sizes = self._gathered(own_sizes[None], 0)  # [trainer, tensor]
        message_sizes = tf.reduce_sum(sizes, axis=1, keepdims=True)  # [trainer, 1]
        powers = tf.constant([1 << power for power in range(31)])
        power = tf.reduce_sum(tf.cast(powers < tf.reduce_max(message_sizes), tf.int32))
        capacity = powers[power]
        padded = tf.pad(_flat(tensors), [[0, capacity - tf.reduce_sum(own_sizes)]])
        gathered = self._gathered(padded, power)
        lengths = tf.reshape(tf.concat([sizes, capacity - message_sizes], axis=1), [-1])
        stride = len(tensors) + 1
        parts = tf.split(gathered, lengths, num=self._trainers * stride)
        return [
            tf.reshape(tf.concat(parts[index::stride], 0), tf.concat([[-1], tf.shape(like)[1:]], 0))
            for index, like in enumerate(tensors)
        ]

    def _gathered(self, tensor: tf.Tensor, offset: int | tf.Tensor) -> tf.Tensor:
        """Return all the trainers' tensors, concatenated. Each shape needs its own `offset`."""
        return tf.raw_ops.CollectiveGatherV2(input=tensor, ordering_token=[], **self._group(offset))

    def _group(self, offset: int | tf.Tensor = 0) -> dict[str, object]:
        """Return the arguments of one more collective op. `offset` picks one of that op's keys."""
        self._key += _KEYS_PER_OP
        return {"group_size": self._trainers, "group_key": 1, "instance_key": self._key + offset}


def _flat(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(each, [-1]) for each in tensors], 0)


def _by_dtype(send: Callable[..., list[tf.Tensor]], tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """Call `send` once for the tensors of each type, and return the results in the given order.

    Tensors travel together because a message costs more than its bytes.
    """
    dtypes = dict.fromkeys(each.dtype for each in tensors)
    sent = {dtype: iter(send([t for t in tensors if t.dtype == dtype])) for dtype in dtypes}
    return [next(sent[each.dtype]) for each in tensors]
