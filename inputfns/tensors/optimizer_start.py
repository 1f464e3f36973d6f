"""Where an iterator of `for_keras(resume_from=model)` begins.

Mostly the model's optimizer has taken one step for each batch, and its count is the position. That
fails under loss scaling, which skips steps, and for a model that steps optimizers of its own. Then
each iterator that follows some training is the next pass, and a restored model is an error.
"""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.support.keras_optimizers import optimizers_of
from inputfns.support.user_warnings import warn
from inputfns.tensors.starts import Start


@dataclasses.dataclass
class _Seen:
    """A model as it was when its latest iterator began."""

    first_step: int
    """Its optimizer's step before the `fit` that `BackupAndRestore` may take up again."""
    epochs: int = 0
    """How many epochs its current `fit` had ended."""
    position: int = 0
    """The step at which the iterator began, counted over all passes."""
    counters: list[float] | None = None
    """Its optimizers' steps and loss scales, or None before the first iterator."""
    counts_batches: bool = True
    """False once an epoch has shown that its optimizer does not step once for each batch."""
    empty_epochs: int = 0
    """How many of the first epochs of its current `fit` were already finished, and get no batch."""


# This is kept by model, so that it outlasts any one Dataset.
_seen: weakref.WeakKeyDictionary[Any, _Seen] = weakref.WeakKeyDictionary()


class OptimizerStart(Start):
    """Begins each iterator where a Keras model stands in the data."""

    def __init__(self, model: Any, steps: int | None) -> None:
        """`steps` is the length of a pass, or None if it has no end."""
        if not hasattr(model, "compile"):
            raise ArgumentTypeError(
                f"resume_from must be a Keras model, not {type(model).__name__}.",
                "Pass the model that will be fitted. To begin at a known step, use start_step.",
            )
        super().__init__(0, 1)
        self._model, self._steps = model, steps
        # The History of the latest `fit` that we have seen. Another one shows that a new `fit`
        # began.
        self._history: Any = getattr(model, "history", None)
        step = self._step() if getattr(model, "optimizer", None) else 0
        self._seen = _seen.setdefault(model, _Seen(step))
        self._seen.epochs = len(getattr(self._history, "epoch", ()))

    def _step(self) -> int:
        """Return how many batches the model's optimizer has been given."""
        optimizer = getattr(self._model, "optimizer", None)
        if optimizer is None:
            raise InputError("the model in resume_from has no optimizer.", "Compile it first.")
        # Under gradient accumulation, `iterations` counts updates and `_iterations` batches.
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        return int(getattr(inner, "_iterations", optimizer.iterations).numpy())

    def open(self) -> tuple[int, int]:
        """Return the number of the pass that begins, and its first step.

        With passes of 100 steps, an optimizer at step 250 gives pass 2 and step 50. If the
        optimizer does not count the batches, the position instead moves to the start of the next
        pass whenever the model has trained since the last iterator began. A pass without an end has
        no next, so there it moves to the optimizer's step.
        """
        seen, step, history = self._seen, self._step(), getattr(self._model, "history", None)
        # Keras gives the model a new History for each `fit`.
        if history is not self._history:
            self._begin_a_fit(step)
            self._history, seen.epochs = history, 0
        epochs = len(getattr(history, "epoch", ()))
        has_ended_an_epoch, seen.epochs = epochs > seen.epochs, epochs
        if seen.empty_epochs > epochs:
            # To begin at the end of a pass gives this epoch no batch.
            return 0, self._steps or 0
        if has_ended_an_epoch and epochs > seen.empty_epochs and self._has_miscounted(step):
            seen.counts_batches = False
        optimizers = optimizers_of(self._model)
        is_scaled = any(hasattr(each, "inner_optimizer") for each in optimizers)
        # Any training moves one of these: a skipped step lowers the loss scale.
        counters = [float(each.iterations.numpy()) for each in optimizers]
        counters += [float(v.numpy()) for o in optimizers if (v := _loss_scale(o)) is not None]
        if seen.counts_batches and len(optimizers) == 1 and not is_scaled:
            seen.position = step
        else:
            self._refuse_a_restored_model(any(counters[: len(optimizers)]))
            has_trained = counters != seen.counters or (has_ended_an_epoch and not any(counters))
            if seen.counters is not None and has_trained:
                seen.position = (
                    (seen.position // self._steps + 1) * self._steps if self._steps else step
                )
        seen.counters = counters
        return divmod(seen.position, self._steps) if self._steps else (0, seen.position)

    def _has_miscounted(self, step: int) -> bool:
        """Return whether the epoch that has just ended shows that `step` does not count batches.

        After a whole epoch, the optimizer should stand at the end of a pass: with passes of 100
        steps, at 100 or 200, but not at 0 or 150. An epoch that was cut short shows nothing.
        """
        if not self._steps or self._model.stop_training:
            return False
        is_whole = self._history.params.get("steps") == self._steps
        return is_whole and bool(step % self._steps or not step)

    def _restored_epoch(self) -> int | None:
        """Return the epoch that `BackupAndRestore` has restored, or None.

        It tells Keras the epoch in this private attribute, and nowhere else.
        """
        return getattr(self._model, "_initial_epoch", None)

    def _refuse_a_restored_model(self, has_stepped: bool) -> None:
        """Raise if the model was restored from a backup, or had trained before its first iterator.

        This is called only if the optimizer does not count the batches. `has_stepped` says whether
        any of the model's optimizers has taken a step.
        """
        if self._restored_epoch() is not None or (has_stepped and self._seen.counters is None):
            raise InputError(
                "resume_from cannot tell where this model stands in the data: under loss scaling, "
                "or with optimizers of its own, its optimizer does not count the batches.",
                "Train it with ifn.fit(model, fn, backup_dir=...), which counts them itself.",
            )

    def _begin_a_fit(self, step: int) -> None:
        """Note how many finished epochs Keras is about to run again. They get no batch.

        `BackupAndRestore` notes too early an epoch in two cases. When it saves after an epoch's
        last batch, it notes that epoch and not the next. During an epoch that it restored, it notes
        epoch 0. So with passes of 100 steps, a model at step 300 may be restored to epoch 2. It has
        finished three epochs, and the first that Keras now runs must be empty.
        """
        seen, restored, last_history = self._seen, self._restored_epoch(), self._history
        seen.empty_epochs = 0
        epochs = getattr(last_history, "epoch", [])
        has_finished = bool(epochs) and epochs[-1] + 1 == last_history.params.get("epochs")
        if restored is None or has_finished or not self._steps:
            seen.first_step = step
            return
        finished, rest = divmod(step - seen.first_step, self._steps)
        if finished > restored and (restored == 0 or (finished == restored + 1 and not rest)):
            seen.empty_epochs = finished - restored
            warn(
                "BackupAndRestore has Keras run a finished epoch again. It gets no batch, "
                "so callbacks get no logs for it. ifn.fit(model, fn, backup_dir=...) avoids that."
            )


def _loss_scale(optimizer: Any) -> Any:
    """Return the variable of an optimizer's loss scale, or None if it has none."""
    return getattr(optimizer, "dynamic_scale", None)
