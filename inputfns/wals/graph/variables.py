"""The variables of `WALSModel`: shards and Gramians that workers share, and a worker's caches.

The user runs the ops of a sweep, and ops in the wrong order would silently solve against old
factors. Two checks turn that into an error. An update marks its side's Gramian as stale, until the
Gramian is computed again. And a worker's caches carry a *stamp*, the diagonal of the Gramian when
they were loaded, which every solve compares with the current one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from inputfns.errors import InputError
from inputfns.wals.solving.objective import Weights, checked_weights, initial_factors

Sharding: TypeAlias = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]

# No Gramian has a negative diagonal, so this in its first cell marks one as out of date. The mark
# needs no variable of its own, which a checkpoint written by contrib would lack.
_STALE = -1.0


class SideVariables:
    """The shared variables of the rows or of the columns. `name` is "row" or "col"."""

    def __init__(
        self,
        name: str,
        size: int,
        num_shards: int,
        init: object,
        weights: object,
        dimension: int,
        scoped: bool,
    ) -> None:
        """Make the variables of a side of `size` rows: its factors, its weights and its Gramian.

        `init`, `weights` and `scoped` are the arguments of `WALSModel` such as `row_init`,
        `row_weights` and `use_scoped_vars`. The Gramian begins as stale.
        """
        self.name, self.size, self.dimension = name, size, dimension
        # The first shards take one row more: 10 rows in 3 shards start at 0, 4 and 7.
        shard_rows, longer = divmod(size, num_shards)
        self._starts = [shard * shard_rows + min(shard, longer) for shard in range(num_shards + 1)]
        start = _initial_factors(f"{name}_init", init, size, dimension)
        all_weights = 0.0 if weights is None else _weights(f"{name}_weights", weights, size)

        def factors_of(low: int, high: int) -> tf.Tensor:
            return tf.random.normal([high - low, dimension]) if start is None else start[low:high]

        def weights_of(low: int, high: int) -> tf.Tensor:
            return (
                tf.fill([high - low], all_weights)
                if isinstance(all_weights, float)
                else all_weights[low:high]
            )

        self.factors = self._shards("factors", factors_of, scoped)
        self.weights = None if weights is None else self._shards("weights", weights_of, scoped)
        self.gramian = _variable(f"{name}_gramian", lambda: _STALE * tf.eye(dimension))
        self.variables = [*self.factors, *(self.weights or ()), self.gramian]

    def _shards(self, kind: str, part: Callable, scoped: bool) -> list[tf.Variable]:
        """Return a variable for each shard, which begins as `part(first row, end row)`."""
        name = f"{self.name}_{kind}"
        with tf.name_scope(name) if scoped else contextlib.nullcontext():
            return [
                _variable(f"{name}_shard_{shard}", partial(part, low, high))
                for shard, (low, high) in enumerate(pairwise(self._starts))
            ]

    def locate(self, positions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the shard of each position, and its index there.

        If the shards start at 0, 4 and 7, position 5 is in shard 1 at index 1.
        """
        starts = tf.constant(self._starts, tf.int64)
        shards = tf.searchsorted(starts[1:], positions, side="right")
        return shards, positions - tf.gather(starts, shards)

    def gather(self, shards: Sequence[tf.Variable], positions: tf.Tensor) -> tf.Tensor:
        """Return some rows of `factors` or `weights`. Only those rows leave their devices."""
        if len(shards) == 1:
            return _gather(shards[0], positions)
        owners, indices = self.locate(positions)
        order = tf.dynamic_partition(tf.range(tf.size(positions)), owners, len(shards))
        parts = tf.dynamic_partition(indices, owners, len(shards))
        return tf.dynamic_stitch(order, list(map(_gather, shards, parts)))

    def update(self, positions: tf.Tensor, factors: tf.Tensor) -> tf.Operation:
        """Return the op that writes some factors, and marks their Gramian as out of date."""
        with tf.control_dependencies([factors]), tf.device(self.gramian.device):
            mark = tf.raw_ops.ResourceScatterNdUpdate(
                ref=self.gramian.handle, indices=[[0, 0]], updates=[_STALE]
            )
        return tf.group(mark, scatter(self.factors, positions, factors, self.locate))

    def compute_gramian(self) -> tf.Operation:
        """Return the op that renews the Gramian. Each shard's part is computed where it lies."""
        parts = []
        for shard in self.factors:
            with tf.device(shard.device):
                factors = shard.read_value()
                parts.append(tf.matmul(factors, factors, transpose_a=True))
        with tf.device(self.gramian.device):
            return self.gramian.assign(tf.reduce_sum(parts, axis=0), read_value=False)

    def diagonal(self) -> tf.Tensor:
        """Return the Gramian's diagonal, by which one state of the factors is told from another."""
        with tf.device(self.gramian.device):
            return self.gramian.gather_nd([[at, at] for at in range(self.dimension)])


class WorkerView:
    """What a worker reads while it solves one side: from its caches, or from the shared variables.

    Attributes:
        own: The side that is solved.
        fixed: The other side.
        shape: The sizes of those two.
        caches: The local variables, which hold nothing of use until they are filled.
        load: The op that fills them.
    """

    def __init__(
        self, own: SideVariables, fixed: SideVariables, cache_factors: bool, cache_gramian: bool
    ) -> None:
        self.own, self.fixed, self.shape = own, fixed, (own.size, fixed.size)
        sources = {}  # For each cache, the shared variables that it is a copy of.
        if cache_factors:
            sources["factors"] = fixed.factors
            if own.weights and fixed.weights:
                sources |= {"own_weights": own.weights, "fixed_weights": fixed.weights}
        if cache_gramian:
            sources["gramian"] = [fixed.gramian]

        # A device setter sends variables to the parameter servers, but a plain op to the worker.
        worker = tf.no_op()
        with worker.graph.colocate_with(worker):
            self._caches = {kind: self._cache(kind, shards) for kind, shards in sources.items()}
            if sources:
                self._caches["stamp"] = _local(
                    f"{own.name}_update_cache_stamp", lambda: tf.fill([fixed.dimension], _STALE)
                )
        self.caches = list(self._caches.values())

        diagonal = self._prepared_diagonal()
        with tf.control_dependencies([diagonal]):
            loads = [
                self._caches[kind].assign(
                    tf.concat([shard.read_value() for shard in shards], axis=0), read_value=False
                )
                for kind, shards in sources.items()
            ]
        if sources:
            with tf.control_dependencies(loads):
                # The stamp comes last, so that it vouches only for caches that are filled.
                loads = [self._caches["stamp"].assign(diagonal, read_value=False)]
        self.load = tf.group(diagonal, *loads, name=f"initialize_{own.name}_update")

    def _cache(self, kind: str, shards: list[tf.Variable]) -> tf.Variable:
        """Return an empty local variable that can take all the rows of these shards."""
        name, row_shape = f"{self.own.name}_update_cache_{kind}", shards[0].shape[1:]
        return _local(name, lambda: tf.zeros([0, *row_shape]), shape=[None, *row_shape])

    def _prepared_diagonal(self) -> tf.Tensor:
        """Return the diagonal of the fixed side's Gramian. The tensor fails if that is stale."""
        own, fixed, diagonal = self.own.name, self.fixed.name, self.fixed.diagonal()
        check = _fail_if(
            tf.equal(diagonal[0], _STALE),
            f"the Gramian of the {fixed} factors is missing, or older than they are. Run "
            f"{own}_update_prep_gramian_op, then initialize_{own}_update_op, in separate calls, "
            f"once every worker has finished its {fixed} updates.",
        )
        with tf.control_dependencies([check]):
            return tf.identity(diagonal)

    def check(self) -> tf.Operation:
        """Return an op that fails unless the Gramian and the caches are up to date."""
        diagonal = self._prepared_diagonal()
        if not self._caches:
            return diagonal.op
        return _fail_if(
            tf.reduce_any(tf.abs(self._caches["stamp"].read_value() - diagonal) > 1e-6 * diagonal),
            f"this worker's caches are empty, or older than the {self.fixed.name} factors. Run "
            f"initialize_{self.own.name}_update_op on every worker before the sweep.",
        )

    def gramian(self) -> tf.Tensor:
        """Return the fixed side's Gramian."""
        return self._caches.get("gramian", self.fixed.gramian).read_value()

    def factors(self, positions: tf.Tensor) -> tf.Tensor:
        """Return some of the fixed side's factors."""
        return self.fixed.gather(self._cached("factors") or self.fixed.factors, positions)

    def weights(self, side: SideVariables, positions: tf.Tensor) -> tf.Tensor:
        """Return some of either side's weights, which are 0 in a model that has none."""
        if side.weights is None:
            return tf.zeros_like(positions, tf.float32)
        kind = "own_weights" if side is self.own else "fixed_weights"
        return side.gather(self._cached(kind) or side.weights, positions)

    def _cached(self, kind: str) -> list[tf.Variable]:
        """Return a cache as a list of one shard, or an empty list if it is not kept."""
        return [self._caches[kind]] if kind in self._caches else []


def scatter(
    shards: Sequence[tf.Variable],
    positions: tf.Tensor,
    values: tf.Tensor,
    locate: Sharding | None,
    name: str | None = None,
) -> tf.Operation:
    """Return the op that writes rows into shards, at the indices that `locate` gives."""
    indices, parts = [positions], [values]
    if len(shards) > 1:
        if locate is None:
            raise InputError(f"factor has {len(shards)} shards.", "Pass a sharding_func.")
        owners, within = locate(tf.convert_to_tensor(positions))
        owners = tf.cast(owners, tf.int32)
        indices, parts = (tf.dynamic_partition(x, owners, len(shards)) for x in (within, values))
    writes = []
    for shard, shard_indices, part in zip(shards, indices, parts, strict=True):
        with tf.device(shard.device):
            # The bare op: reading the variable's new value would copy the whole shard.
            rows = tf.convert_to_tensor(part, shard.dtype)
            writes.append(
                tf.raw_ops.ResourceScatterUpdate(
                    resource=shard.handle, indices=shard_indices, updates=rows
                )
            )
    return tf.group(*writes, name=name)


def _initial_factors(
    name: str, init: object, size: int, dimension: int
) -> np.ndarray | tf.Tensor | None:
    """Return the whole side's initial factors as an array or a tensor, or None for "random"."""
    init = init() if callable(init) else init
    whole = _joined_tensors(name, init, (size, dimension))
    return initial_factors(name, init, size, dimension) if whole is None else whole


def _weights(name: str, given: object, size: int) -> Weights | tf.Tensor:
    """Return the whole side's weights as a float, an array or a tensor."""
    whole = _joined_tensors(name, given, (size,))
    if whole is None:
        return checked_weights(name, given, size)
    check = _fail_if(
        ~tf.reduce_all(tf.math.is_finite(whole) & (whole >= 0)),
        f"{name} holds a negative weight, NaN or infinity. Give finite numbers of 0 or more.",
    )
    with tf.control_dependencies([check]):
        return tf.identity(whole)


def _joined_tensors(name: str, given: object, shape: tuple[int, ...]) -> tf.Tensor | None:
    """Return a tensor, or a list of its shards, as one float32 tensor of this shape.

    The result is None if `given` holds no tensor, as with a number or arrays. `name` is the
    argument's, for the message.
    """
    parts = list(given) if isinstance(given, list | tuple) else [given]
    if not any(map(tf.is_tensor, parts)):
        return None
    whole = tf.concat([tf.cast(part, tf.float32) for part in parts], axis=0)
    if not whole.shape.is_compatible_with(shape):
        raise InputError(f"{name} has shape {whole.shape}, but the model needs {shape}.")
    return tf.ensure_shape(whole, shape)


def _variable(name: str, initial: Callable[[], tf.Tensor], **options: object) -> tf.Variable:
    return tf.compat.v1.Variable(initial, name=name, dtype=tf.float32, use_resource=True, **options)


def _local(name: str, initial: Callable[[], tf.Tensor], **options: object) -> tf.Variable:
    local = [tf.compat.v1.GraphKeys.LOCAL_VARIABLES]
    return _variable(name, initial, trainable=False, collections=local, **options)


def _gather(variable: tf.Variable, positions: tf.Tensor) -> tf.Tensor:
    with tf.device(variable.device):
        return variable.sparse_read(positions)


def _fail_if(wrong: tf.Tensor, message: str) -> tf.Operation:
    return tf.raw_ops.Assert(condition=tf.logical_not(wrong), data=[message])
