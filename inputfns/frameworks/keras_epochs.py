"""Where Keras's epochs lie in an input's run, and their batches in a form that Keras takes.

Keras gives all the epochs of one `fit` the same length. So a run is cut into *stretches* of epochs
of one length. With 10 steps an epoch, a restart at step 13, and a new file from epoch 2 on:

    epoch 1, from its step 3: 7 steps  |  epochs 2 and 3: 15 steps each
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
    """As Keras counts them."""
    steps_in_epoch: int = 0
    step: int = 0
    """Of the input's whole run."""


class Stretch(NamedTuple):
    last_epoch: int
    steps: int | None
    """Of each of its epochs. None for a stream, whose end Keras finds."""


class Epochs:
    """The epochs of a run.

    Attributes:
        waited: The seconds that training has waited for batches.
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
        """A stream's epochs have no known length, so each is a pass of its own."""
        sets = [*record.get("earlier", ()), record]
        self._sets = [each for each in sets if each["counted_from"] == record["counted_from"]]
        self.waited = 0.0

    def first_step(self, epoch: int) -> int:
        if self._steps_per_epoch is not None or self.are_passes:
            return epoch * (self._steps_per_epoch or 0)
        number = epoch + self._sets[-1]["counted_from"]
        files = [self._sets[0], *(each for each in self._sets if each["first_epoch"] <= number)][-1]
        return int(files["first_step"] + (number - files["first_epoch"]) * epoch_steps(files))

    def cursor_at(self, step: int) -> Cursor:
        if self.are_passes:
            return Cursor(0, step, step)
        epoch = next(epoch for epoch in itertools.count() if self.first_step(epoch + 1) > step)
        return Cursor(epoch, step - self.first_step(epoch), step)

    def stretch(self, cursor: Cursor, epochs: int) -> Stretch:
        """Return the stretch that begins at the cursor, within so many epochs in all."""
        if self.are_passes:
            return Stretch(cursor.epoch if cursor.steps_in_epoch else epochs - 1, None)
        last, steps = cursor.epoch, self.first_step(cursor.epoch + 1) - cursor.step
        while last + 1 < epochs and self.first_step(last + 2) - self.first_step(last + 1) == steps:
            last += 1
        return Stretch(last, steps)

    def place(self, cursor: Cursor) -> tuple[int, int]:
        """Return the number of the pass, and the step in it."""
        return (cursor.epoch, cursor.steps_in_epoch) if self.are_passes else (0, cursor.step)

    def numpy_batches(self, cursor: Cursor) -> Generator[Nest, None, None]:
        number, step = self.place(cursor)
        assignment = dataclasses.replace(self.assignment, start_step=step)
        for batch in numpy_batches.batches(self.pipeline, assignment, pass_number=number):
            yield batch if isinstance(batch, tuple) else (batch,)

    def for_keras(self, cursor: Cursor, steps: int | None) -> Any:
        """Return data of which each iterator gives so many batches, from the cursor on."""
        if backend() != "tensorflow":
            return _NumpyEpoch(self, cursor, steps)
        from inputfns.tensors.datasets import epoch_dataset

        return epoch_dataset(self.pipeline, self.assignment, _CursorStart(self, cursor), steps)


def backend() -> str:
    return str(keras.backend.backend())


class _CursorStart(Start):
    def __init__(self, epochs: Epochs, cursor: Cursor) -> None:
        super().__init__(0, 1)
        self._epochs, self._cursor = epochs, cursor

    def open(self) -> tuple[int, int]:
        return self._epochs.place(self._cursor)

    def on_taken(self, batches: int | None, waited: float) -> None:
        self._epochs.waited += waited


class _NumpyEpoch(keras.utils.Sequence):
    """Keras asks for batch 0, 1, 2 and so on in each epoch, which one iterator serves."""

    def __init__(self, epochs: Epochs, cursor: Cursor, steps: int | None) -> None:
        super().__init__()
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
    return Epochs(pipeline, assignment, no_record, 1).for_keras(
        Cursor(), plan.total_steps if plan else None
    )
