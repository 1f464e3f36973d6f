"""Where Keras's epochs lie in an input's run, and their batches in a form that Keras takes.

Keras gives all the epochs of one `fit` the same length. So a run is cut into *stretches* of epochs
of one length. With 10 steps an epoch, a restart at step 13, and a new file from epoch 2 on:

    epoch 1, from its step 3: 7 steps  |  epochs 2 and 3: 15 steps each

In this package a stretch is always one of epochs, and a step is a training step. `Training` moves
a `Cursor` after each step, and every iterator that Keras opens begins at that cursor. So batches
that Keras has read ahead, or has only looked at, are not lost.
"""

from __future__ import annotations

import dataclasses
import itertools
import time
from collections.abc import Generator
from typing import Any, NamedTuple

import keras

from inputfns.pipeline import numpy_batches
from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.positions.growth import epoch_steps
from inputfns.support.nests import Nest
from inputfns.support.versioned_json import JsonObject
from inputfns.tensors.starts import Start


@dataclasses.dataclass
class Cursor:
    """How far training has come. Each iterator that Keras opens begins here."""

    epoch: int = 0
    """The current epoch, as Keras counts them: from 0."""
    steps_in_epoch: int = 0
    """The steps taken in the current epoch."""
    step: int = 0
    """The steps taken in the input's whole run."""


class Stretch(NamedTuple):
    """Consecutive epochs of one length, which one call of Keras's `fit` can train."""

    last_epoch: int
    steps: int | None
    """The steps in each of its epochs. None for a stream, whose end Keras finds."""


class Epochs:
    """Converts between Keras's epochs and the steps of a run, and supplies an epoch's batches.

    With counted rows or `steps_per_epoch`, the whole run is one pass, which the epochs divide.
    Otherwise the input is a stream, and each epoch is a pass of its own.

    Attributes:
        waited: The seconds that training has waited for batches.
        _sets: The records of this run's sets of files, oldest first. A new set begins when files
            are added, as `pipeline/positions/growth.py` explains. Each has its `first_epoch` and
            `first_step`, and `counted_from` is the epoch at which its run began.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        assignment: Assignment,
        record: JsonObject,
        steps_per_epoch: int | None,
    ) -> None:
        self.pipeline, self.assignment, self._steps_per_epoch = (
            pipeline,
            assignment,
            steps_per_epoch,
        )
        self.are_passes = steps_per_epoch is None and not pipeline.inputs[0].is_counted
        """Whether each epoch is a pass of its own, because its length is not known."""
        sets = [*record.get("earlier", ()), record]
        # The record may also hold sets of files from finished runs. Only this run's are kept.
        self._sets = [each for each in sets if each["counted_from"] == record["counted_from"]]
        self.waited = 0.0

    def first_step(self, epoch: int) -> int:
        """Return the step of the run at which an epoch begins, or 0 if each epoch is a pass.

        In the module's example, the second set of files begins with epoch 2 at step 20, and has 15
        steps an epoch. So epoch 3 begins at step 35.
        """
        if self._steps_per_epoch is not None or self.are_passes:
            return epoch * (self._steps_per_epoch or 0)
        # Keras counts epochs from the start of this run, and the record through all runs.
        number = epoch + self._sets[-1]["counted_from"]
        files = [self._sets[0], *(each for each in self._sets if each["first_epoch"] <= number)][-1]
        return int(files["first_step"] + (number - files["first_epoch"]) * epoch_steps(files))

    def cursor_at(self, step: int) -> Cursor:
        """Return the cursor after `step` steps. At 10 an epoch, 13 gives epoch 1, with 3 taken.

        A stream's epochs have no known length, so all the steps are put in epoch 0. When a stream
        is resumed, `Training` uses the saved cursor instead.
        """
        if self.are_passes:
            return Cursor(0, step, step)
        epoch = next(epoch for epoch in itertools.count() if self.first_step(epoch + 1) > step)
        return Cursor(epoch, step - self.first_step(epoch), step)

    def stretch(self, cursor: Cursor, epochs: int) -> Stretch:
        """Return the stretch that begins at the cursor, in a training of `epochs` epochs.

        It goes on while the next epoch has as many steps as the cursor's has left. In the module's
        example, with 4 epochs, step 13 gives `Stretch(1, 7)` and step 20 gives `Stretch(3, 15)`. A
        stream's stretch is the rest of an epoch that was begun, or else all the remaining epochs.
        """
        if self.are_passes:
            return Stretch(cursor.epoch if cursor.steps_in_epoch else epochs - 1, None)
        last, steps = cursor.epoch, self.first_step(cursor.epoch + 1) - cursor.step
        while last + 1 < epochs and self.first_step(last + 2) - self.first_step(last + 1) == steps:
            last += 1
        return Stretch(last, steps)

    def place(self, cursor: Cursor) -> tuple[int, int]:
        """Return the number of the cursor's pass, and its step within that pass."""
        return (cursor.epoch, cursor.steps_in_epoch) if self.are_passes else (0, cursor.step)

    def numpy_batches(self, cursor: Cursor) -> Generator[Nest, None, None]:
        """Yield the rest of the cursor's pass. Each batch is a tuple, even one without labels."""
        number, step = self.place(cursor)
        assignment = dataclasses.replace(self.assignment, start_step=step)
        for batch in numpy_batches.batches(self.pipeline, assignment, pass_number=number):
            yield batch if isinstance(batch, tuple) else (batch,)

    def for_keras(self, cursor: Cursor, steps: int | None) -> Any:
        """Return data for Keras, whose every iterator gives `steps` batches from the cursor on.

        It is a Dataset on the TensorFlow back end, and a `Sequence` of NumPy batches on the others.
        With `steps=None`, an iterator gives the rest of the pass.
        """
        if backend() != "tensorflow":
            return _NumpyEpoch(self, cursor, steps)
        from inputfns.tensors.datasets import epoch_dataset

        return epoch_dataset(self.pipeline, self.assignment, _CursorStart(self, cursor), steps)


def backend() -> str:
    return str(keras.backend.backend())


class _CursorStart(Start):
    """Begins each iterator of a Dataset where the cursor then stands, and adds up the waiting."""

    def __init__(self, epochs: Epochs, cursor: Cursor) -> None:
        super().__init__(0, 1)
        self._epochs, self._cursor = epochs, cursor

    def open(self) -> tuple[int, int]:
        return self._epochs.place(self._cursor)

    def on_taken(self, batches: int | None, waited: float) -> None:
        self._epochs.waited += waited


class _NumpyEpoch(keras.utils.Sequence):
    """An epoch's batches for the JAX and PyTorch back ends, which ask for them by index.

    Keras asks for batch 0, 1, 2 and so on in each epoch, so one iterator can serve them all. Any
    index but the expected one opens a new iterator at the cursor, and skips to that batch.
    """

    def __init__(self, epochs: Epochs, cursor: Cursor, steps: int | None) -> None:
        super().__init__()
        # `_next` is the index that the open iterator would give next, or -1 if none is open.
        self._epochs, self._cursor, self._next = epochs, cursor, -1
        # These back ends need a length, so a stream is counted.
        self._steps = sum(1 for _ in epochs.numpy_batches(cursor)) if steps is None else steps

    def __len__(self) -> int:
        return self._steps

    def __getitem__(self, index: int) -> Nest:
        asked = time.perf_counter()
        if index != self._next:
            self._batches = itertools.islice(self._epochs.numpy_batches(self._cursor), index, None)
        batch, self._next = next(self._batches), index + 1
        if self._next == self._steps:
            del self._batches  # This ends its threads.
            self._next = -1
        self._epochs.waited += time.perf_counter() - asked
        return batch


def validation_data(pipeline: Pipeline) -> Any:
    """Return data of which each iterator gives the pipeline's first pass."""
    assignment = Assignment(for_keras=True)
    plan, no_record = pipeline.plan(assignment), {"counted_from": 0}
    # This cursor never moves. A `steps_per_epoch` of 1 only keeps the epochs from being passes.
    return Epochs(pipeline, assignment, no_record, 1).for_keras(
        Cursor(), plan.total_steps if plan else None
    )
