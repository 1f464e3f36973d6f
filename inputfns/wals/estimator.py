"""`WALSMatrixFactorization`: its arguments, training, evaluation and variables.

The methods that answer in ids, such as `recommend`, are inherited from `Recommender`. The model
keeps all that it has learnt in a `ModelStore`, which also keeps that in step with `model_dir`.
`fit` locks that folder, chooses where to start, and leaves the training to `fitting.Submodel`.
TensorFlow is loaded only for a hand-written input_fn, summaries, an export or a checkpoint of
`tf.contrib`.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import pandas as pd

from inputfns.errors import ArgumentTypeError, InputError, suggest
from inputfns.estimator.run_config import RunConfig, with_model_dir
from inputfns.support.arguments import not_negative, one_of, whole_number
from inputfns.wals.fitting import Submodel
from inputfns.wals.inputs import features
from inputfns.wals.inputs.adapter import InputAdapter
from inputfns.wals.inputs.input_fn import WALSInputFn, adapter_for
from inputfns.wals.matrices.ids import COLS, ROWS
from inputfns.wals.matrices.matrix import Matrix
from inputfns.wals.resources import require_memory_for_factors
from inputfns.wals.serving.evaluation import WALSEvaluator
from inputfns.wals.serving.recommender import Recommender
from inputfns.wals.solving.objective import (
    Objective,
    ShardedArray,
    Weights,
    initial_factors,
    side_weights,
)
from inputfns.wals.solving.solver import METHODS
from inputfns.wals.training import checkpoint, loop, starts, state
from inputfns.wals.training.factors import in_memory
from inputfns.wals.training.state import ModelState
from inputfns.wals.training.store import ModelStore
from inputfns.wals.validation import Callback, Watching

if TYPE_CHECKING:
    from distributed import Client
    from typing_extensions import Unpack

    from inputfns.shards import Shards


class LoadChanges(TypedDict, total=False):
    """The arguments of a saved model that a caller of `load` may want to replace."""

    unobserved_weight: float
    regularization_coeff: float | None
    regularization_exponent: float
    row_weights: ShardedArray | None
    col_weights: ShardedArray | None
    num_row_shards: int
    num_col_shards: int
    max_sweeps: int | None
    tolerance: float | None
    solver: str
    seed: int | None
    config: RunConfig | None
    client: Client | None


class WALSMatrixFactorization(Recommender):
    """Factors a sparse matrix A into U V^T by weighted alternating least squares.

    It minimises `sum(W * (A - U V^T)^2) + regularization_coeff * (|U|^2 + |V|^2)`. A stored entry
    weighs `unobserved_weight + row_weight * col_weight * entry_weight`. Any other cell has the
    value 0 and weighs `unobserved_weight`.

    Args:
        num_rows: The matrix's rows.
        num_cols: Its columns.
        embedding_dimension: Factors for each row and column.
        unobserved_weight: The weight that every cell has.
        regularization_coeff: The weight of the factors' squares. None means 0.
        row_init: "random", an array, or a list of its shards. The first sweep solves the rows, so
            "random" rows are simply zeros until then.
        col_init: The same for columns, where "random" gives standard normal factors.
        num_row_shards: The parts in which row factors are stored and returned.
        num_col_shards: The same for columns.
        row_weights: A number, one for each row in the order of its ids, or a list of shards of
            those. None for both sides leaves stored entries at `unobserved_weight`.
        col_weights: The same for columns.
        use_factors_weights_cache_for_training: Has no effect.
        use_gramian_cache_for_training: Has no effect: a sweep computes its Gramian once.
        max_sweeps: Training ends at this many sweeps in all. Each updates one side, rows first.
            With no other limit, `patience` or `callback`, a fit on a `wals_input_fn` ends when it
            has converged, or after 40 more sweeps.
        model_dir: A local folder from which `fit` resumes and to which it saves.
        config: A `RunConfig`, which may supply `model_dir` and the seed.
        solver: "exact", "cg" (conjugate gradient), or "auto": exact up to the dimension 16.
        seed: For the random start. None means the config's `tf_random_seed`, or else 0.
        client: A Dask `Client`, whose workers then hold the matrix and the factors, and solve.
        regularization_exponent: Multiplies a row's regularization by
            `(its entries + unobserved_weight * size of the other side) ** exponent`.
        tolerance: Training ends once a sweep of each side changes the loss by at most this share.
        warm_start_from: Another model, or its folder, which is only read. The first fit starts each
            id from its factors there, and solves new ids from their entries.
        biases: For ratings. A value is then the mean, plus a bias for its row and one for its
            column, plus the product of their factors. An unobserved cell pulls that product to 0.

    Raises:
        InputError: If an argument is out of range or contradicts another, or if the factors cannot
            fit in memory.
    """

    INPUT_ROWS = features.INPUT_ROWS
    INPUT_COLS = features.INPUT_COLS
    PROJECT_ROW = features.PROJECT_ROW
    PROJECTION_WEIGHTS = features.PROJECTION_WEIGHTS
    PROJECTION_RESULT = features.PROJECTION_RESULT
    COMPLETED_SWEEPS = state.COMPLETED_SWEEPS
    LOSS = state.LOSS
    RWSE = state.RWSE

    def __init__(
        self,
        num_rows: int,
        num_cols: int,
        embedding_dimension: int,
        unobserved_weight: float = 0.1,
        regularization_coeff: float | None = None,
        row_init: ShardedArray = "random",
        col_init: ShardedArray = "random",
        num_row_shards: int = 1,
        num_col_shards: int = 1,
        row_weights: ShardedArray | None = 1,
        col_weights: ShardedArray | None = 1,
        use_factors_weights_cache_for_training: bool = True,
        use_gramian_cache_for_training: bool = True,
        max_sweeps: int | None = None,
        model_dir: str | os.PathLike[str] | None = None,
        config: RunConfig | None = None,
        *,
        solver: str = "auto",
        seed: int | None = None,
        client: Client | None = None,
        regularization_exponent: float = 0,
        tolerance: float | None = None,
        warm_start_from: WALSMatrixFactorization | str | os.PathLike[str] | None = None,
        biases: bool = False,
    ) -> None:
        shape = (whole_number("num_rows", num_rows), whole_number("num_cols", num_cols))
        self._dimension = whole_number("embedding_dimension", embedding_dimension)
        if client is None:
            require_memory_for_factors(shape, self._dimension)
        self._shards = (
            whole_number("num_row_shards", num_row_shards),
            whole_number("num_col_shards", num_col_shards),
        )
        coefficient = 0 if regularization_coeff is None else regularization_coeff
        objective = Objective(
            not_negative("unobserved_weight", unobserved_weight),
            not_negative("regularization_coeff", coefficient),
            not_negative("regularization_exponent", regularization_exponent),
            side_weights(row_weights, col_weights, shape),
            bool(biases),
        )
        if row_weights is None and not unobserved_weight:
            raise InputError(
                "with weights of None, unobserved_weight=0 weighs nothing.", "Raise it."
            )
        self._init = (
            initial_factors("row_init", row_init, num_rows, self._dimension),
            initial_factors("col_init", col_init, num_cols, self._dimension),
        )
        self._max_sweeps = None if max_sweeps is None else whole_number("max_sweeps", max_sweeps)
        self._tolerance = None if tolerance is None else not_negative("tolerance", tolerance)
        self._method = one_of("solver", solver, METHODS)
        if client is not None and not hasattr(client, "who_has"):
            raise ArgumentTypeError(
                f"client is a {type(client).__name__}.",
                "Pass distributed.Client(cluster or address).",
            )
        self._client = client
        self._config = with_model_dir(config, model_dir)
        _local_folder(self.model_dir or "")
        if seed is None:
            seed = (self._config.tf_random_seed or 0) % 2**64
        self._seed = whole_number("seed", seed, 0)
        self._warm_start = self._checked_warm_start(warm_start_from)
        limits = {"max_sweeps": self._max_sweeps, "tolerance": self._tolerance}
        options = limits | {"solver": self._method, "seed": self._seed}
        shapes = [(count, self._dimension) for count in shape]
        self._store = ModelStore(
            self.model_dir, shapes, self._shards, objective, options, client is not None
        )
        self._clear_caches()

    @property
    def _shape(self) -> tuple[int, int]:
        """The numbers of rows and columns, including any ids that updates have added."""
        if self._store.state is not None:
            self._fitted()  # This merges the waiting updates, which renews `shapes`.
        return self._store.shapes[ROWS][0], self._store.shapes[COLS][0]

    @property
    def model_dir(self) -> str | None:
        """The folder of the checkpoint, or None where the model lives in memory alone."""
        return self._config.model_dir

    @property
    def config(self) -> RunConfig:
        """The `RunConfig`."""
        return self._config

    @property
    def history(self) -> pd.DataFrame:
        """The `loss` and `rwse` (root weighted squared error) after each `sweep`, from 1.

        With `validation`, every second sweep also has the five figures of `ranking_metrics`. With
        `patience`, it includes the sweeps after the one whose factors are kept.
        """
        progress = self._fitted().progress
        last = progress.completed_sweeps
        sweeps = pd.RangeIndex(last - len(progress.history) + 1, last + 1, name="sweep")
        losses = pd.DataFrame(progress.history, sweeps, ["loss", "rwse"])
        return losses.assign(**pd.DataFrame.from_dict(progress.metrics, "index"))

    @classmethod
    def load(
        cls, model_dir: str | os.PathLike[str], **changes: Unpack[LoadChanges]
    ) -> WALSMatrixFactorization:
        """Open a saved model.

        Args:
            model_dir: The folder of a fit, or one that `save` wrote.
            **changes: Arguments of the constructor that replace the saved ones, such as
                `max_sweeps`.

        Returns:
            The model, with that folder as its `model_dir`.

        Raises:
            InputError: If it holds no model, or a damaged one.
        """
        saved = checkpoint.require(os.fspath(model_dir), lazily=changes.get("client") is not None)
        arguments: dict[str, Any] = {**saved.arguments(), **changes}
        model = cls(**arguments, model_dir=model_dir)
        model._store.state = model._store.checked(saved)
        return model

    def save(self, model_dir: str | os.PathLike[str]) -> None:
        """Write the model to a folder that `load` opens, in place of any model there.

        Args:
            model_dir: A local folder. It is made if it does not exist.

        Raises:
            InputError: If this is the model's own folder, and another model has saved there since
                this one was updated.
        """
        saved = self._store.checkpoint_of(self._fitted())
        folder = _local_folder(os.fspath(model_dir))
        with checkpoint.lock_model_dir(folder):
            if self.model_dir and os.path.realpath(folder) == os.path.realpath(self.model_dir):
                self._store.save(saved.state)
            else:
                checkpoint.save(folder, saved)

    def fit(
        self,
        input_fn: Callable[..., object],
        steps: int | None = None,
        max_steps: int | None = None,
        *,
        monitors: Sequence[object] | None = None,
        validation: WALSInputFn | None = None,
        validation_rows: int | None = None,
        patience: int | None = None,
        callback: Callback | None = None,
    ) -> WALSMatrixFactorization:
        """Train, going on from the checkpoint if there is one, and save the model.

        Training ends at `max_sweeps`, at the `tolerance`, after `steps` more batches, or at
        `max_steps` in all. The first fit stores the ids of a `wals_input_fn`. A later one is
        matched to them by id, and ids that it lacks keep their factors. Any other input_fn gives
        INPUT_ROWS and INPUT_COLS by position. A fit that fails leaves the last checkpoint.

        Args:
            input_fn: All the entries, also those that the model has been trained on.
            steps: How many more batches to train on.
            max_steps: The number of batches at which training ends, counting earlier fits.
            monitors: Must be empty, since training runs in no TensorFlow session.
            validation: Held-out entries. After each iteration, which is a sweep of each side,
                `history` gets `ranking_metrics(validation, 10, exclude=input_fn)`.
            validation_rows: How many rows of `validation` to use. They are drawn by the seed.
            patience: Training also ends after this many iterations without a better `ndcg`. However
                it ends, the model keeps the factors that had the best.
            callback: Gets a dict of `sweep` and its row of `history` after each iteration. It may
                return True to end training. With a callback, training has no default end.

        Returns:
            This model.

        Raises:
            InputError: If the input does not match the model's shape or ids, another fit is using
                `model_dir`, or the factors overflow.
            StorageError: If the checkpoint cannot be written. The model then stays in memory.
        """
        adapter = adapter_for(input_fn, self._shape, config := self._config)
        if monitors:
            raise InputError("WALS has no session for monitors to hook.", "Read `history` instead.")
        if config.num_worker_replicas != 1 or config.num_ps_replicas or not config.is_chief:
            raise InputError(
                "TF_CONFIG describes a cluster, each of whose processes would train a copy.",
                "Unset it and pass a Dask client=, or use WALSModel on parameter servers.",
            )
        watching = Watching.checked(
            input_fn, validation, patience, callback, (validation_rows, self._seed)
        )
        if self._objective.has_biases and adapter.matrix is None:
            raise InputError("biases need all the entries at once.", "Pass a wals_input_fn.")
        folder = self.model_dir
        lock = contextlib.nullcontext() if folder is None else checkpoint.lock_model_dir(folder)
        with lock, self._on_its_client():
            try:
                self._store.state = self._fit(adapter, steps, max_steps, watching)
            finally:
                self._clear_caches()
        return self

    train = fit

    def partial_fit(
        self, input_fn: Callable[..., object], steps: int = 1
    ) -> WALSMatrixFactorization:
        """Train for `steps` more batches.

        Args:
            input_fn: A `wals_input_fn`, or a function that gives INPUT_ROWS and INPUT_COLS.
            steps: How many batches.

        Returns:
            This model.
        """
        return self.fit(input_fn, steps)

    def evaluate(
        self,
        input_fn: Callable[..., object],
        steps: int | None = None,
        name: str | None = None,
        *,
        unknown: str = "error",
    ) -> dict[str, float]:
        """Return `loss`, RWSE, `rmse` and `global_step`, over `steps` batches or one pass.

        `rmse` compares the stored entries with the model's scores: use it on held-out data. For
        `loss` and RWSE each batch's rows are solved anew and stand for the whole matrix. An id
        that the model lacks is an "error", unless `unknown` is "skip".

        Args:
            input_fn: A `wals_input_fn`, or a function that gives INPUT_ROWS and INPUT_COLS.
            steps: How many batches. By default, each row once.
            name: Tells this evaluation's folder from others.
            unknown: "error" or "skip".

        Returns:
            A dict of those four figures.

        Raises:
            InputError: If the model is not fitted, or the input has no entry or an unknown id.
        """
        adapter = adapter_for(input_fn, self._shape, self._config)
        steps = None if steps is None else whole_number("steps", steps)
        if adapter.matrix is not None:
            self._require_values(adapter.matrix, "input_fn")
        fitted, skip = self._fitted(), one_of("unknown", unknown, ("error", "skip")) == "skip"
        batches = adapter.eval_batches(fitted.ids, one_pass=steps is None, skip_unknown=skip)
        results = WALSEvaluator(self._store.loaded(), self._objective).evaluate(batches, steps)
        with loop.summary_writer(self._config, f"eval_{name}" if name else "eval") as write:
            write(results, fitted.progress.global_step)
        return results | {"global_step": fitted.progress.global_step}

    def get_projections(self, input_fn: Callable[..., object]) -> Iterator[np.ndarray]:
        """Yield the best factors for each row of the input, which may be new to the model.

        A hand-written input_fn may choose columns with PROJECT_ROW, and give PROJECTION_WEIGHTS.
        The rows of a `wals_input_fn` have the model's weights.

        Args:
            input_fn: A `wals_input_fn`, or a function that gives INPUT_ROWS and INPUT_COLS.

        Returns:
            An iterator with one vector of `embedding_dimension` factors for each row.

        Raises:
            InputError: If the model is not fitted, or lacks one of the input's columns.
        """
        adapter, fitted = adapter_for(input_fn, self._shape, self._config), self._fitted()
        batches = adapter.projection_batches(fitted.ids)
        weights: Weights = 1.0
        if adapter.matrix is not None:
            asked = adapter.matrix.ids[ROWS].index
            weights = self._history_weights(asked, None, ROWS, None)
        return WALSEvaluator(self._store.loaded(), self._objective).projections(batches, weights)

    def predict(
        self, input_fn: Callable[..., object], *, outputs: Sequence[str] | None = None
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yield `{PROJECTION_RESULT: factors}` for each of `get_projections`.

        That is the only key that `outputs` can name.

        Args:
            input_fn: A `wals_input_fn`, or a function that gives INPUT_ROWS and INPUT_COLS.
            outputs: None, or `[PROJECTION_RESULT]`.

        Returns:
            An iterator with one dict for each row.
        """
        for name in outputs or ():
            one_of("outputs", name, (self.PROJECTION_RESULT,))
        return ({self.PROJECTION_RESULT: each} for each in self.get_projections(input_fn))

    def get_row_factors(self) -> list[np.ndarray]:
        """Return the row factors, in the order of the row ids, as a list of shards.

        Returns:
            Copies of the `num_row_shards` shards, each `[its rows, embedding_dimension]`.
        """
        return self._factor_shards(ROWS)

    def get_col_factors(self) -> list[np.ndarray]:
        """Return the column factors, in the order of the column ids, as a list of shards.

        Returns:
            Copies of the `num_col_shards` shards, each `[its columns, embedding_dimension]`.
        """
        return self._factor_shards(COLS)

    def get_variable_names(self) -> list[str]:
        """Return the names of the factor shards, any biases, the counters, LOSS and RWSE.

        Returns:
            The names that `get_variable_value` takes, sorted.
        """
        return sorted(self._fitted().variables(self._shards))

    def get_variable_value(self, name: str) -> np.ndarray:
        """Return a copy of one variable.

        Args:
            name: One of `get_variable_names()`.

        Returns:
            Its value as an array, which has no dimensions for a single number.

        Raises:
            InputError: If the model has no such variable.
        """
        variables, name = self._fitted().variables(self._shards), name.removesuffix(":0")
        if name not in variables:
            raise InputError(f"the model has no variable {name!r}.", suggest(name, variables))
        return in_memory(variables[name]).copy()

    def _checked_warm_start(self, given: object) -> ModelStore | str | None:
        """Check `warm_start_from`, and return the other model's store, its folder, or None."""
        if given is None:
            return None
        if not isinstance(given, WALSMatrixFactorization | str | os.PathLike):
            raise ArgumentTypeError(
                f"warm_start_from must be a WALS model or its folder, not {type(given).__name__}."
            )
        if any(each is not None for each in self._init):
            raise InputError("warm_start_from and an init both give the start.", "Pass only one.")
        source = given._store if isinstance(given, WALSMatrixFactorization) else os.fspath(given)
        starts.require_apart(source, self.model_dir)
        return source

    def _fit(
        self, adapter: InputAdapter, steps: int | None, max_steps: int | None, watching: Watching
    ) -> ModelState:
        """Choose where to start, train, and return the new state.

        The model's own state comes first, then `warm_start_from`, and then the initial factors.
        The result is saved if there is a `model_dir`. Its factors are returned in memory, unless
        the model has both a client and a `model_dir`: then they are read from there on demand.
        """
        current, save = self._store.to_train(), self._store.save
        last_step = loop.last_step(current.progress.global_step if current else 0, steps, max_steps)
        is_watched = bool(watching.patience or watching.callback)
        stop = loop.StopCriteria(self._max_sweeps, last_step, self._tolerance, is_watched)
        if current is not None:
            start = starts.resumed(current)
        elif self._warm_start is not None:
            start = starts.refreshed(adapter.initial_ids(), self._store, self._warm_start)
        else:
            start = starts.fresh(adapter.initial_ids(), self._dimension, self._init, self._seed)
        part = Submodel(adapter, start, self._objective)
        if current is not None and stop.reached(current.progress):
            return part.without_training(save)
        trained = part.train(self._method, self._client, stop, watching, self._config, save)
        self._warm_start = None  # Or each day's model would keep all earlier ones alive.
        return trained if self._client and self.model_dir else trained.loaded()

    def _recommend_on_workers(
        self, k: int, excluded: list[Matrix], columns: np.ndarray | None
    ) -> Shards | None:
        if self._client is None or self._client.status != "running":
            return None
        from inputfns.wals.cluster.ranking import recommend_all

        with self._on_its_client():
            return recommend_all(self._client, self._fitted(), k, excluded, columns)

    def _on_its_client(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which the model's Dask client, if it has one, is the current one.

        Some of Dask's functions look for the current client, and ours need not be the default.
        """
        return contextlib.nullcontext() if self._client is None else self._client.as_current()

    def _factor_shards(self, side: int) -> list[np.ndarray]:
        return [shard.copy() for shard in np.array_split(self._factors(side), self._shards[side])]


def _local_folder(model_dir: str) -> str:
    if "://" in model_dir:
        raise InputError(f"model_dir is the URI {model_dir}.", "Give a local folder.")
    return model_dir
