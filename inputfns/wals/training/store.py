"""Keeps a model's state in memory and, if it has a model_dir, in step with the checkpoint there.

The checkpoint is read when the state is first needed, and again at each fit, since another process
may have trained on. The state in memory is ahead of the checkpoint only after an update or a failed
save, which `is_unsaved` records. It is then saved only if the checkpoint is still the one that it
came from, so that no other model's work is overwritten.

An *update* holds the factors that a call of `update_rows` or `update_cols` has solved. It waits
beside the state until its side is needed, as `updates.py` explains.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from inputfns.errors import InputError, StorageError, listed
from inputfns.support.user_warnings import warn
from inputfns.support.versioned_json import JsonObject
from inputfns.wals.matrices.ids import COLS, ROWS
from inputfns.wals.solving.objective import Objective
from inputfns.wals.training import checkpoint
from inputfns.wals.training.checkpoint import WALSCheckpoint
from inputfns.wals.training.contrib_checkpoint import contrib_state
from inputfns.wals.training.factors import in_memory
from inputfns.wals.training.state import ModelState
from inputfns.wals.training.updates import Updates


@dataclasses.dataclass(eq=False)
class ModelStore:
    """One model's state, its waiting updates, and the arguments that are saved with it."""

    model_dir: str | None
    shapes: list[tuple[int, int]]  # Of each side's factors.
    shards: tuple[int, int]  # The arguments `num_row_shards` and `num_col_shards`.
    objective: Objective
    options: JsonObject  # The model's other arguments that a checkpoint keeps.
    lazily: bool  # Whether saved factors stay on disk until they are asked for.
    state: ModelState | None = None
    is_unsaved: bool = False
    stamp: object = None  # Identifies the checkpoint that `state` came from, or was saved as.
    updates: list[Updates] = dataclasses.field(default_factory=lambda: [Updates(), Updates()])

    def fitted(self, sides: Sequence[int] = (ROWS, COLS)) -> ModelState:
        """Return the state, once the waiting updates of these sides are merged into it.

        Merging takes time in proportion to a side, so callers name only the sides that they need:
        `fitted([])` merges nothing. An update may add ids, so merging also renews `shapes`, and
        any weights that `objective` has for each row of that side.

        If there is no state in memory, the checkpoint is read. It raises if there is none either.
        """
        if self.state is None and (saved := self._saved()) is not None:
            self.state = self.checked(saved)
        if self.state is None:
            raise InputError("the model has no factors yet.", "Call fit first.")
        for side in sides:
            if self.updates[side].parts:
                self.state, self.objective = self.updates[side].merged(
                    side, self.state, self.objective
                )
                self.updates[side], self.shapes[side] = Updates(), self.state.factors[side].shape
        return self.state

    def loaded(self) -> ModelState:
        """Return the state, all of whose factors from then on stay in memory."""
        self.state = self.fitted().loaded()
        return self.state

    def factors(self, side: int, with_updates: bool = True) -> np.ndarray:
        """Return one side's factors, which from then on stay in memory.

        Without `with_updates`, the side's waiting updates are left waiting and are not in them.
        """
        fitted = self.fitted([side] if with_updates else [])
        (rows, cols), wanted = fitted.factors, in_memory(fitted.factors[side])
        factors = (wanted, cols) if side == ROWS else (rows, wanted)
        self.state = dataclasses.replace(fitted, factors=factors)
        return wanted

    def to_train(self) -> ModelState | None:
        """Return the state from which a fit goes on, or None for a model that is new.

        The checkpoint is read again, since another process may have saved a later one. A state that
        is ahead of the checkpoint is saved first.
        """
        if self.is_unsaved:  # It has updates, or the disk was full.
            self.save(self.fitted())
        if (saved := self._saved()) is None:
            return self.state
        state = self.checked(saved)
        if changed := self.objective.differences(saved.objective):
            warn(
                f"{self.model_dir} was trained with other {listed(changed)}. This model uses its "
                "own. To keep the stored ones, open it with WALSMatrixFactorization.load."
            )
        return state

    def save(self, state: ModelState) -> ModelState:
        """Write a checkpoint if there is a `model_dir`, and return the state to go on with.

        With `lazily`, that state's factors are read from the new file. If the disk fails, the state
        is kept in memory, and the next fit saves it first.
        """
        if self.model_dir is None:
            return state
        if self.is_unsaved and checkpoint.stamp_of(self.model_dir) != self.stamp:
            raise InputError(
                f"another model has been saved in {self.model_dir} since this one read it, and "
                "this one's changes would replace it.",
                "Open it again with WALSMatrixFactorization.load, and repeat the updates. Or save "
                "this model in another folder.",
                path=self.model_dir,
            )
        try:
            checkpoint.save(self.model_dir, self.checkpoint_of(state))
        except StorageError:
            self.state, self.is_unsaved = state.loaded(), True
            raise
        self.is_unsaved, self.stamp = False, checkpoint.stamp_of(self.model_dir)
        return checkpoint.require(self.model_dir, lazily=True).state if self.lazily else state

    def checkpoint_of(self, state: ModelState) -> WALSCheckpoint:
        return WALSCheckpoint(state, self.shards, self.objective, self.options)

    def checked(self, saved: WALSCheckpoint) -> ModelState:
        """Return a checkpoint's state if it suits this model, and note the file's stamp."""
        if (shapes := [factors.shape for factors in saved.state.factors]) != self.shapes:
            raise InputError(
                f"{self.model_dir} holds factors of shapes {shapes}, but this model has "
                f"{self.shapes}.",
                "Give it the stored sizes, as WALSMatrixFactorization.load does, or choose another "
                "model_dir. To take in new ids, also pass this one as warm_start_from.",
                path=self.model_dir,
            )
        if saved.objective.has_biases != self.objective.has_biases:
            raise InputError(
                f"{self.model_dir} holds a model with biases={saved.objective.has_biases}.",
                "Pass that too, or choose another model_dir.",
                path=self.model_dir,
            )
        self.stamp = self.model_dir and checkpoint.stamp_of(self.model_dir)
        return saved.state

    def _saved(self) -> WALSCheckpoint | None:
        """Return the checkpoint in `model_dir`: ours, or else one of `tf.contrib`, or else None."""
        if self.model_dir is None:
            return None
        if (saved := checkpoint.restore(self.model_dir, self.lazily)) is not None:
            return saved
        if (state := contrib_state(self.model_dir)) is None:
            return None
        objective = dataclasses.replace(self.objective, has_biases=False)
        return WALSCheckpoint(state, self.shards, objective, self.options)
