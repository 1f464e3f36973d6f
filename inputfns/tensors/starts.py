"""Where each new iterator of a Dataset begins."""

from __future__ import annotations

import itertools
from typing import Any

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.pipeline.order.plan import FIRST_RANGE_STEPS


class Start:
    """Each iterator is the next pass. `start_step` holds until a pass has been more than a peek.

    Keras peeks at a batch for its shapes, and then starts over.
    """

    def __init__(self, start_step: int, replicas: int) -> None:
        self._start_step, self._passes = start_step, itertools.count()
        self._batches_left, self._latest = FIRST_RANGE_STEPS * replicas, 0

    def open(self) -> tuple[int, int]:
        """Return the number of the pass that begins, and its first step."""
        self._latest = 0
        return next(self._passes), self._start_step if self._batches_left > 0 else 0

    def on_taken(self, batches: int | None) -> None:
        """TensorFlow takes a block, so it has used up the one before. None ends a pass."""
        self._batches_left = 0 if batches is None else self._batches_left - self._latest
        self._latest = batches or 0


class OptimizerStart(Start):
    """Each iterator begins at the step that a Keras model's optimizer has reached.

    `steps` is the length of a pass, or None if it has no end.
    """

    def __init__(self, model: Any, steps: int | None) -> None:
        if not hasattr(model, "compile"):
            raise ArgumentTypeError(
                f"resume_from must be a Keras model, not {type(model).__name__}.",
                "Pass the model that will be fitted. To begin at a known step, use start_step.",
            )
        super().__init__(0, 1)
        self._model, self._steps = model, steps
        self._histories = [getattr(model, "history", None)]
        """Each call of `fit` gives the model a new one."""
        self._first_step = self._step() if getattr(model, "optimizer", None) else 0
        self._repeats: int | None = None

    def _step(self) -> int:
        optimizer = getattr(self._model, "optimizer", None)
        if optimizer is None:
            raise InputError("the model in resume_from has no optimizer.", "Compile it first.")
        # Under gradient accumulation, `iterations` counts updates and `_iterations` batches.
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        return int(getattr(inner, "_iterations", optimizer.iterations).numpy())

    def open(self) -> tuple[int, int]:
        step = self._step()
        if not self._steps:
            return 0, step
        if self._repeats is None:
            self._repeats = self._repeated_epochs(step, self._steps)
        if self._repeats:
            self._repeats -= 1
            return 0, self._steps
        return divmod(step, self._steps)

    def _repeated_epochs(self, step: int, steps: int) -> int | None:
        """Return how many finished epochs Keras is about to run again. They get no batch.

        `BackupAndRestore` notes the old epoch when it saves after an epoch's last batch, and epoch
        0 during one that it restored. None means that nothing has been restored so far.
        """
        if (history := getattr(self._model, "history", None)) is not self._histories[-1]:
            self._histories.append(history)
        restored = getattr(self._model, "_initial_epoch", None)
        if restored is None:
            return None
        finished, rest = divmod(step - self._first_step, steps)
        is_such_a_case = restored == 0 or (finished == restored + 1 and not rest)
        is_first_fit = len(self._histories) <= 2  # or else `_first_step` is not where it began
        return max(finished - restored, 0) if is_such_a_case and is_first_fit else 0
