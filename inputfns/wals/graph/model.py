"""`WALSModel`: weighted alternating least squares as ops in a TensorFlow graph.

An update has three stages. Python groups the batch's entries by row. The graph gathers just the
fixed factors and weights that they touch. Python then solves the rows, and the graph stores them.
The Python stages are in `numpy_ops.py`, and run in the process that built the graph.

Rows and columns share all the code. In the private methods, "rows" are the side being solved and
"columns" the fixed side, and a `WorkerView` says which is which.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.support.arguments import not_negative, whole_number
from inputfns.wals.graph import numpy_ops
from inputfns.wals.graph.variables import Sharding, SideVariables, WorkerView, scatter
from inputfns.wals.matrices.csr import MAX_POSITIONS
from inputfns.wals.matrices.ids import COLS, ROWS
from inputfns.wals.resources import require_memory_for_factors
from inputfns.wals.solving.objective import ShardedArray, require_both_weights

Update: TypeAlias = tuple[tf.Tensor, tf.Operation, tf.Tensor, tf.Tensor, tf.Tensor]


class WALSModel:
    """Factorizes a sparse matrix with ops that you run, as in `tf.contrib.factorization`.

    Run `initialize_op` once, and `worker_init` on each worker. A row sweep is then
    `row_update_prep_gramian_op` once, `initialize_row_update_op` on each worker, and the op from
    `update_row_factors` for each batch. A column sweep is the same with "col" for "row".

    Args:
        input_rows: The number of rows in the matrix.
        input_cols: The number of columns.
        n_components: The dimension of the factors.
        unobserved_weight: The weight that every cell has: a number or a scalar tensor.
        regularization: The coefficient of the factors' squares, likewise. None means 0.
        row_init: "random" for a standard normal, or an array or tensor, or a list of its shards,
            or a function that returns one of these.
        col_init: The same for columns.
        num_row_shards: How many variables hold the rows' factors, and how many their weights.
        num_col_shards: The same for columns.
        row_weights: One number, or one for each row, whole or in shards. A stored entry weighs
            `unobserved_weight + row_weight * col_weight`. None for both sides drops the product.
        col_weights: The same for columns.
        use_factors_weights_cache: Whether a worker copies the fixed factors and the weights once
            a sweep. Otherwise it fetches what each batch needs.
        use_gramian_cache: The same for the Gramian.
        use_scoped_vars: Whether to put each set of shards in a name scope, such as "row_factors/".

    Attributes:
        row_factors: The shards of the rows' factors, a list of variables.
        col_factors: The same for columns.
        row_weights: The shards of the rows' weights, or None.
        col_weights: The same for columns.
        initialize_op: Initializes the shared variables.
        worker_init: Initializes this worker's caches, which are local variables.
        row_update_prep_gramian_op: Computes the shared Gramian of the columns' factors.
        col_update_prep_gramian_op: Computes that of the rows' factors.
        initialize_row_update_op: Fills this worker's caches for a row sweep.
        initialize_col_update_op: Fills them for a column sweep.

    Raises:
        InputError: In eager mode; if initial factors or weights have the wrong shape; if only one
            side's weights are None; or if the factors cannot fit in this machine's memory.
    """

    def __init__(
        self,
        input_rows: int,
        input_cols: int,
        n_components: int,
        unobserved_weight: float | tf.Tensor = 0.1,
        regularization: float | tf.Tensor | None = None,
        row_init: ShardedArray | Callable[[], ShardedArray] = "random",
        col_init: ShardedArray | Callable[[], ShardedArray] = "random",
        num_row_shards: int = 1,
        num_col_shards: int = 1,
        row_weights: ShardedArray | None = 1,
        col_weights: ShardedArray | None = 1,
        use_factors_weights_cache: bool = True,
        use_gramian_cache: bool = True,
        use_scoped_vars: bool = False,
    ) -> None:
        _require_graph()
        shape = whole_number("input_rows", input_rows), whole_number("input_cols", input_cols)
        dimension = whole_number("n_components", n_components)
        num_row_shards = whole_number("num_row_shards", num_row_shards)
        num_col_shards = whole_number("num_col_shards", num_col_shards)
        # The unobserved weight and the regularization, as scalar tensors.
        self._coefficients = (
            _scalar("unobserved_weight", unobserved_weight),
            _scalar("regularization", 0 if regularization is None else regularization),
        )
        if max(shape) > MAX_POSITIONS:
            raise InputError(
                f"a side has at most {MAX_POSITIONS:,} positions, not {max(shape):,}.",
                "If raw ids serve as positions, pass the table to wals_input_fn and use its shape.",
            )
        require_both_weights(row_weights, col_weights)

        variables = partial(SideVariables, dimension=dimension, scoped=use_scoped_vars)
        rows = variables("row", shape[ROWS], num_row_shards, row_init, row_weights)
        cols = variables("col", shape[COLS], num_col_shards, col_init, col_weights)
        # Nothing is allocated until a session runs, so check now that the factors fit. That is
        # possible only if this machine will hold them: in its caches, or as the variables' job.
        if use_factors_weights_cache or _job(rows.factors[0]) == _job(tf.no_op()):
            require_memory_for_factors(shape, dimension)
        caching = (use_factors_weights_cache, use_gramian_cache)
        self._views = WorkerView(rows, cols, *caching), WorkerView(cols, rows, *caching)

        self.row_factors, self.col_factors = rows.factors, cols.factors
        self.row_weights, self.col_weights = rows.weights, cols.weights
        self.initialize_op = tf.compat.v1.variables_initializer(rows.variables + cols.variables)
        caches = [cache for view in self._views for cache in view.caches]
        self.worker_init = tf.compat.v1.variables_initializer(caches, "worker_init")
        self.row_update_prep_gramian_op = cols.compute_gramian()
        self.col_update_prep_gramian_op = rows.compute_gramian()
        self.initialize_row_update_op = self._views[ROWS].load
        self.initialize_col_update_op = self._views[COLS].load

    def update_row_factors(
        self, sp_input: tf.SparseTensor = None, transpose_input: bool = False
    ) -> Update:
        """Solve some rows against the columns' factors.

        Args:
            sp_input: A `tf.SparseTensor` of whole rows, under their true numbers.
            transpose_input: Whether it is given as `[columns, rows]`.

        Returns:
            The new factors, in the order in which the rows first occur; the op that stores them;
                the unregularized loss; the regularization; and the sum of all cells' weights. The
                last three are taken at the new factors, and scaled from the batch to the whole
                matrix.

        Raises:
            ArgumentTypeError: If `sp_input` is not a `tf.SparseTensor` of real numbers.
            InputError: If it is not a matrix.
        """
        return self._update(self._views[ROWS], sp_input, bool(transpose_input))

    def update_col_factors(
        self, sp_input: tf.SparseTensor = None, transpose_input: bool = False
    ) -> Update:
        """Solve some columns against the rows' factors.

        Args:
            sp_input: A `tf.SparseTensor` of whole columns under their true numbers, as
                `[rows, columns]`.
            transpose_input: Whether it is given as `[columns, rows]`.

        Returns:
            The five results of `update_row_factors`, for these columns.

        Raises:
            ArgumentTypeError: If `sp_input` is not a `tf.SparseTensor` of real numbers.
            InputError: If it is not a matrix.
        """
        return self._update(self._views[COLS], sp_input, not transpose_input)

    def project_row_factors(
        self,
        sp_input: tf.SparseTensor = None,
        transpose_input: bool = False,
        projection_weights: ShardedArray | None = None,
    ) -> tf.Tensor:
        """Return the best factors for some rows, in the order in which they first occur.

        The model is left as it is. It must be prepared as for a row sweep.

        Args:
            sp_input: A `tf.SparseTensor` of whole rows, which may have any numbers.
            transpose_input: Whether it is given as `[columns, rows]`.
            projection_weights: The rows' weights: one number, or one for each. None means 1.

        Returns:
            A float32 tensor of shape `[rows in sp_input, n_components]`.

        Raises:
            ArgumentTypeError: If `sp_input` is not a `tf.SparseTensor` of real numbers.
            InputError: If it is not a matrix.
        """
        return self._project(self._views[ROWS], sp_input, bool(transpose_input), projection_weights)

    def project_col_factors(
        self,
        sp_input: tf.SparseTensor = None,
        transpose_input: bool = False,
        projection_weights: ShardedArray | None = None,
    ) -> tf.Tensor:
        """Return the best factors for some columns, as `project_row_factors` does for rows.

        Args:
            sp_input: A `tf.SparseTensor` of whole columns, as `[rows, columns]`.
            transpose_input: Whether it is given as `[columns, rows]`.
            projection_weights: The columns' weights: one number, or one for each. None means 1.

        Returns:
            A float32 tensor of shape `[columns in sp_input, n_components]`.

        Raises:
            ArgumentTypeError: If `sp_input` is not a `tf.SparseTensor` of real numbers.
            InputError: If it is not a matrix.
        """
        return self._project(self._views[COLS], sp_input, not transpose_input, projection_weights)

    @classmethod
    def scatter_update(
        cls,
        factor: Sequence[tf.Variable],
        indices: tf.Tensor,
        values: tf.Tensor,
        sharding_func: Sharding | None,
        name: str | None = None,
    ) -> tf.Operation:
        """Build an op that writes some rows of sharded factors.

        The model does not notice this write. Before the other side's next sweep, run its Gramian op
        and its initialize op again.

        Args:
            factor: The shards, a list of variables such as `row_factors`.
            indices: The numbers of the rows to write.
            values: The new rows, one for each of `indices`.
            sharding_func: A function of `indices` that returns each row's shard, and its index
                within that shard. With one shard it is not called, and may be None.
            name: The op's name.

        Returns:
            The op that writes the rows.

        Raises:
            ArgumentTypeError: If `factor` is not a list or tuple.
            InputError: If there are several shards, and `sharding_func` is None.
        """
        if not isinstance(factor, list | tuple):
            raise ArgumentTypeError("factor must be a list of shards, such as model.row_factors.")
        return scatter(factor, indices, values, sharding_func, name)

    def _update(self, view: WorkerView, sp_input: object, transposed: bool) -> Update:
        """Return the five results of `update_row_factors`, for the side that `view` solves."""
        with tf.name_scope(f"update_{view.own.name}_factors"):
            weigh = partial(view.weights, view.own)
            rows, cols, system, factors = self._solve(view, sp_input, transposed, weigh, known=True)
            loss, regularization = _numpy_op(
                partial(numpy_ops.losses, view.shape), [factors, *system], [tf.float32] * 2, []
            )
            weights = self._sum_of_weights(view, rows, cols, *system[:2])
            return factors, view.own.update(rows, factors), loss, regularization, weights

    def _sum_of_weights(
        self, view: WorkerView, rows: tf.Tensor, cols: tf.Tensor, starts: tf.Tensor, at: tf.Tensor
    ) -> tf.Tensor:
        """Return the sum of all cells' weights, scaled from the batch to the whole matrix.

        `rows` and `cols` are the batch's distinct rows and columns. `starts` has where each row's
        entries begin, and `at` each entry's index into `cols`. Every cell has the unobserved
        weight, and a stored entry also the product of its row's and its column's weights. A batch
        of 10 of 100 rows counts those products 10 times. An empty batch gives 0.

        It reads no cache and no Gramian, so it can be fetched before those are prepared.
        """
        total = self._coefficients[0] * view.shape[0] * view.shape[1]
        if view.own.weights and view.fixed.weights:
            row_weights = tf.repeat(
                view.own.gather(view.own.weights, rows), starts[1:] - starts[:-1]
            )
            col_weights = tf.gather(view.fixed.gather(view.fixed.weights, cols), at)
            scale = view.shape[0] / tf.cast(tf.maximum(tf.size(rows), 1), tf.float64)
            total += scale * tf.reduce_sum(tf.cast(row_weights * col_weights, tf.float64))
        return tf.where(tf.size(rows) > 0, tf.cast(total, tf.float32), 0.0)

    def _project(
        self, view: WorkerView, sp_input: object, transposed: bool, weights: object
    ) -> tf.Tensor:
        """Return the best factors for a batch's rows, with these weights, and store nothing."""

        def weigh(rows: tf.Tensor) -> tf.Tensor:
            given = tf.cast(1.0 if weights is None else weights, tf.float32)
            return _numpy_op(numpy_ops.weight_for_each_row, [given, rows], [tf.float32], [None])[0]

        with tf.name_scope(f"project_{view.own.name}_factors"):
            return self._solve(view, sp_input, transposed, weigh, known=False)[-1]

    def _solve(
        self, view: WorkerView, sp_input: object, transposed: bool, weigh: Callable, known: bool
    ) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor], tf.Tensor]:
        """Return the batch's rows and columns, the tensors of its `BatchSystem`, and the solution.

        `weigh(rows)` gives the rows' weights. `transposed` says that the rows are on the second
        axis of `sp_input`, and `known` that their numbers must lie within the model, as they must
        for an update.
        """
        _require_graph()
        sparse = _matrix(sp_input)
        rows, cols, *block = _numpy_op(
            partial(numpy_ops.group_rows, view.shape, transposed, known),
            [sparse.indices, sparse.values, sparse.dense_shape],
            [tf.int64, tf.int64, tf.int64, tf.int32, tf.float32],
            [None],
        )
        with tf.control_dependencies([view.check()]):
            fixed = [view.factors(cols), view.gramian()]
            weights = [weigh(rows), view.weights(view.fixed, cols)]
        system = [*block, *fixed, *weights, *self._coefficients]
        (factors,) = _numpy_op(numpy_ops.solve, system, [tf.float32], [None, view.own.dimension])
        return rows, cols, system, factors


def _scalar(name: str, given: float | tf.Tensor) -> tf.Tensor:
    """Return a number or a tensor as a float64 scalar.

    A number is checked now, and a tensor's value by each op that reads it.
    """
    if not tf.is_tensor(given):
        return tf.constant(not_negative(name, given), tf.float64)
    scalar = tf.cast(given, tf.float64)
    if not scalar.shape.is_compatible_with([]):
        raise InputError(f"{name} has shape {scalar.shape}.", "Give a scalar.")
    return scalar


def _numpy_op(
    function: Callable, inputs: list[tf.Tensor], dtypes: list[tf.DType], shape: list[int | None]
) -> list[tf.Tensor]:
    """Return the results of a Python function, each of which has this shape."""
    with tf.device("/device:CPU:0"):
        outputs = tf.nest.flatten(tf.numpy_function(function, inputs, dtypes))
    for output in outputs:
        output.set_shape(shape)
    return outputs


def _matrix(sp_input: object) -> tf.SparseTensor:
    """Return `sp_input`, or raise unless it is a sparse matrix of real numbers."""
    if not isinstance(sp_input, tf.SparseTensor):
        raise ArgumentTypeError(
            f"sp_input must be a tf.SparseTensor, not a {type(sp_input).__name__}.",
            "tf.sparse.from_dense and wals_input_fn make them.",
        )
    if sp_input.shape.rank not in (None, 2):
        raise InputError(f"sp_input has shape {sp_input.shape}.", "Give a matrix.")
    if not (sp_input.dtype.is_floating or sp_input.dtype.is_integer):
        raise ArgumentTypeError(f"sp_input holds {sp_input.dtype.name}.", "Give real numbers.")
    return sp_input


def _job(placed: tf.Variable | tf.Operation) -> str | None:
    return tf.DeviceSpec.from_string(placed.device).job


def _require_graph() -> None:
    if tf.executing_eagerly():
        raise InputError(
            "WALSModel builds ops for a session.",
            "Use it inside `with tf.Graph().as_default():`, or use WALSMatrixFactorization, which "
            "needs no graph.",
        )
