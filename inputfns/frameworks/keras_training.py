"""Runs Keras's `fit` over an input, counts its batches, and saves that position with the model.

Keras's `fit` is called once for each stretch of epochs, as `keras_epochs.py` explains. The user's
callbacks still see a single training, since they are behind one `CallbackList`, `Training`, which
passes on only the first beginning and the last end.

`Training` also moves the cursor, and does so before any of the user's callbacks runs. So wherever a
callback raises, the cursor fits the weights. A step here is always a training step.
"""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from inputfns.frameworks import keras_backup
from inputfns.frameworks.keras_backup import Arrays
from inputfns.frameworks.keras_epochs import Cursor, Epochs
from inputfns.pipeline import callers
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.positions.growth import CannotGoOn, Steps, continued, following
from inputfns.pipeline.positions.record import new_record, opened_state, state_of
from inputfns.pipeline.report.profile import waiting_note
from inputfns.support.keras_optimizers import optimizers_of
from inputfns.support.user_warnings import warn
from inputfns.support.versioned_json import JsonObject
from inputfns.tensors import interrupts

_interrupted: weakref.WeakKeyDictionary[Any, tuple[JsonObject, Arrays]] = (
    weakref.WeakKeyDictionary()
)
"""Where Ctrl-C left each model that has no backup_dir. Its weights are in the model itself."""


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """The checked arguments of `inputfns.fit`."""

    epochs: int
    initial_epoch: int
    steps_per_epoch: int | None
    backup_dir: str | None
    save_steps: int | None
    """The steps between backups within an epoch, or None for backups only at an epoch's end."""
    callbacks: Sequence[Any]
    verbose: Any
    arguments: dict[str, Any]
    """The other arguments, which go to Keras's `fit` as they are."""


class Training(keras.callbacks.CallbackList):
    """One call of `inputfns.fit`. `run` drives Keras, which calls back the `on_...` methods.

    Attributes:
        _saved: The header and arrays to go on from: a backup's, or those that Ctrl-C left. It is
            None for a fresh start.
        _is_same_run: Whether this call continues the saved run. It is False for a fresh start,
            and if that run had finished and the data has changed, so that the epochs begin anew.
        _was_stopped: Whether a callback ended the saved run, and this call asks for no more of it.
        _is_in_a_step: Whether the weights may be ahead of the cursor, so that nothing may be saved.
        _wants_to_stop: Whether a Ctrl-C is waiting for the step to end.
        _metrics: The saved values of the metrics, until an unfinished epoch gets them back.
        _steps_before: The steps that the current epoch had taken before this stretch. Keras counts
            from 0 again, so they are added to the batch numbers that callbacks get.
        _log: The `History` to return. It is the last of the callbacks that are passed in.
        _record: The input's resume record, which is saved with the cursor's step.
        _saved_step: The cursor's step at the last save, or else at the start of this call.
        _has_begun: Whether the callbacks have had their `on_train_begin`.
        _steps_at_a_time: The model's `steps_per_execution`.
        _random_state: The state of PyTorch's generators after the latest step. It is empty on the
            other back ends.
        _step_counts: The optimizers' counters and their values before the current step. They are
            noted only for a stream on Keras 2, which also counts the step that finds no batch.
        _unaveraged: The trained weights, while Keras replaces them with their moving averages.
    """

    def __init__(
        self, model: Any, pipeline: Pipeline, restored: JsonObject | None, options: FitOptions
    ) -> None:
        self._options, self._log = options, keras.callbacks.History()
        super().__init__(
            [*options.callbacks, self._log],
            add_progbar=options.verbose != 0,
            model=model,
            verbose=options.verbose,
            epochs=options.epochs,
            steps=None,
        )
        self._saved = _interrupted.pop(model, None)
        if options.backup_dir is not None:
            self._saved = keras_backup.load(options.backup_dir)
        self._find_position(pipeline, restored)
        self._has_begun = self._is_in_a_step = self._wants_to_stop = False
        self._metrics: Sequence[Any] = (
            keras_backup.in_role(self._saved[1], "metrics") if self._saved else ()
        )
        self._random_state = keras_backup.in_role(self._saved[1], "random") if self._saved else []
        self._unaveraged: list[Any] = []
        self._step_counts: list[tuple[Any, np.ndarray]] = []
        self._saved_step = self._cursor.step
        self._steps_at_a_time = int(getattr(model, "steps_per_execution", None) or 1)

    @property
    def _synced_model(self) -> Any:
        """The model, with its current variables in it.

        On JAX the variables are held outside the model during an epoch. Reading a callback's
        `model` puts them back.
        """
        return self._log.model

    # Where to begin

    def _find_position(self, pipeline: Pipeline, restored: JsonObject | None) -> None:
        """Set the record, the epochs and the cursor with which this call begins.

        A backup, or the position that Ctrl-C left, overrides the input's own `start_step` and
        restored state. If a backup does not fit the input, that is an error. If the position from
        Ctrl-C does not, it is dropped. `initial_epoch` can only move the cursor forward, and is
        ignored when a stream is resumed. `restored` is the record of an input that `restore` made.
        """
        options, assignment = (
            self._options,
            callers.assignment_for(pipeline.options, None, None, None),
        )
        assignment = dataclasses.replace(assignment, for_keras=True)
        pipeline.check_data(assignment)
        self._record, step = restored or new_record(pipeline, assignment), assignment.start_step
        self._is_same_run = self._was_stopped = False
        if self._saved is not None:
            saved_record, step = opened_state(self._saved[0]["state"])
            planned_end, is_stopped = saved_record.get("last_step"), self._saved[0]["stopped"]
            if is_stopped:  # A callback has ended the run, so it counts as finished.
                saved_record["last_step"] = step
            try:
                way_out = "pass another backup_dir, to train from the start"
                self._record = continued(
                    saved_record, pipeline, assignment, Steps(step, step), way_out
                )
                self._is_same_run = self._record["counted_from"] == saved_record["counted_from"]
                has_same_end = self._record["last_step"] == planned_end
                self._was_stopped = is_stopped and self._is_same_run and has_same_end
            except CannotGoOn:
                if options.backup_dir is not None:
                    raise
                # The model is now being trained on something else.
                self._saved, step = None, assignment.start_step
        assignment = following(self._record, dataclasses.replace(assignment, start_step=step))
        self._epochs = Epochs(pipeline, assignment, self._record, options.steps_per_epoch)
        self._cursor = self._epochs.cursor_at(step)
        if self._saved is not None and self._epochs.are_passes:
            # A stream's epoch cannot be worked out from the step.
            self._cursor = Cursor(**self._saved[0]["cursor"])
        elif self._cursor.epoch < options.initial_epoch:
            first_epoch = options.initial_epoch
            self._cursor = Cursor(first_epoch, 0, self._epochs.first_step(first_epoch))

    def _restore_model(self) -> None:
        """Load the backup's values into the model, if there is a backup.

        If the epochs begin anew on changed data, the model keeps its compiled learning rates.
        """

        def take_a_step() -> None:
            """Train on one batch, only so that the model and its optimizer make their variables."""
            first = self._epochs.cursor_at(self._epochs.assignment.start_step - 1)
            data = self._epochs.for_keras(Cursor() if self._epochs.are_passes else first, 1)
            arguments = {k: v for k, v in self._options.arguments.items() if k == "class_weight"}
            self._synced_model.fit(data, shuffle=False, verbose=0, **arguments)

        if self._saved is not None and (folder := self._options.backup_dir) is not None:
            rates = keras_backup.learning_rates(self._synced_model)
            compiled_rates = list(map(keras_backup.value_of, rates))
            keras_backup.restore_model(self._synced_model, self._saved[1], take_a_step, folder)
            if not self._is_same_run:  # The last run may have lowered them.
                keras_backup.assign(rates, compiled_rates)

    # The whole training

    def run(self) -> Any:
        """Train to the last epoch, and return the History."""
        options, cursor, model = self._options, self._cursor, self._synced_model
        self._restore_model()
        self.set_model(model)
        model.stop_training = self._was_stopped
        if (
            self._saved
            and options.backup_dir
            and (model.stop_training or cursor.epoch >= options.epochs)
        ):
            warn(
                f"there is nothing left to train: the backup in {options.backup_dir} is of a run "
                "that has finished, and the model now has its weights. To go on, raise epochs. To "
                "train anew, pass another backup_dir."
            )
        self._skip_an_epoch_without_batches()
        started, first_step = time.perf_counter(), cursor.step
        with self._stopping_between_steps():
            while cursor.epoch < options.epochs and not model.stop_training:
                self._fit_a_stretch()
        has_stopped = bool(model.stop_training)
        # If there was nothing to train, Keras has not called this. Otherwise it does nothing.
        self.on_train_begin()
        if self._has_averages and model.optimizer.built:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        last_logs = {name: values[-1] for name, values in self._log.history.items()}
        super().on_train_end(last_logs)
        if cursor.step > first_step:
            self._save(has_stopped)
        seconds = time.perf_counter() - started
        self._log.input_wait = min(self._epochs.waited / seconds, 1.0)
        if options.verbose != 0:
            print(
                f"Trained {cursor.step - first_step:,} steps in {seconds:,.2f} s; "
                f"{waiting_note(self._log.input_wait)}"
            )
        model.history = self._log
        return self._log

    def _skip_an_epoch_without_batches(self) -> None:
        """Move the cursor to the next epoch if a stream has no batch left in the current one.

        A stream's end shows only after its last batch, so a backup may be of that very step. To
        find out, the epoch is read from its start until one batch beyond the cursor.
        """
        cursor = self._cursor
        if self._epochs.are_passes and cursor.steps_in_epoch:
            epoch_start = dataclasses.replace(cursor, steps_in_epoch=0)
            with contextlib.closing(self._epochs.numpy_batches(epoch_start)) as batches:
                if not any(count > cursor.steps_in_epoch for count, _ in enumerate(batches, 1)):
                    cursor.epoch, cursor.steps_in_epoch, self._metrics = cursor.epoch + 1, 0, ()

    def _fit_a_stretch(self) -> None:
        """Call Keras's `fit` once, for the stretch of epochs that begins at the cursor."""
        cursor, options = self._cursor, self._options
        self._stretch = self._epochs.stretch(cursor, options.epochs)
        self._steps_before = cursor.steps_in_epoch
        steps = self._stretch.steps
        self.set_params(self.params | {"steps": steps and steps + self._steps_before})
        try:
            self._synced_model.fit(
                self._epochs.for_keras(cursor, steps),
                initial_epoch=cursor.epoch,
                epochs=self._stretch.last_epoch + 1,
                callbacks=self,
                shuffle=False,
                verbose=options.verbose,
                **options.arguments,
            )
        finally:
            if self._unaveraged:
                keras_backup.assign(self._synced_model.trainable_weights, self._unaveraged)
            self._unaveraged = []

    @property
    def _has_averages(self) -> bool:
        return bool(getattr(self._synced_model.optimizer, "use_ema", False))

    def _keep_unaveraged_weights(self) -> None:
        """Note the trained weights, for `_fit_a_stretch` to put back.

        With `use_ema`, each call of Keras's `fit` ends by giving the model its moving averages.
        That should happen only at the end of the whole training, where `run` does it.
        """
        if self._has_averages:
            self._unaveraged = list(
                map(keras_backup.value_of, self._synced_model.trainable_weights)
            )

    @contextlib.contextmanager
    def _stopping_between_steps(self) -> Iterator[None]:
        """Let a first Ctrl-C wait for the end of the step, and then save the position.

        A second Ctrl-C raises at once. If that is within a step, nothing is saved.
        """

        def on_ctrl_c(*_: object) -> None:
            if self._wants_to_stop:
                raise KeyboardInterrupt
            self._wants_to_stop = True

        with contextlib.ExitStack() as stack:
            if interrupts.will_raise() and threading.current_thread() is threading.main_thread():
                stack.callback(
                    signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, on_ctrl_c)
                )
            try:
                yield
                self._stop_if_asked()
            except KeyboardInterrupt:
                if self._has_begun and not self._is_in_a_step:
                    self._save(is_interrupted=True)
                raise

    def _stop_if_asked(self) -> None:
        if self._wants_to_stop:
            self._keep_unaveraged_weights()
            raise KeyboardInterrupt

    def _save(self, has_stopped: bool = False, is_interrupted: bool = False) -> None:
        """Write the backup or, without `backup_dir`, keep the position in memory after a Ctrl-C.

        `has_stopped` tells that a callback has ended the run.
        """
        options, cursor, model = self._options, self._cursor, self._synced_model
        if options.backup_dir is None and not is_interrupted:
            return
        logs = self._log.history
        header = {
            "state": state_of(self._record, cursor.step),
            "cursor": dataclasses.asdict(cursor),
            "history": {name: np.asarray(values).tolist() for name, values in logs.items()},
            "callbacks": list(map(keras_backup.facts_of, options.callbacks)),
            "stopped": has_stopped,
        }
        arrays = keras_backup.arrays_of(model, options.callbacks)
        arrays |= {f"random/{index}": each for index, each in enumerate(self._random_state)}
        if options.backup_dir is None:
            without_weights = {
                k: v for k, v in arrays.items() if not k.startswith(("model", "optimizer"))
            }
            _interrupted[model] = header, without_weights
        elif cursor.step:
            keras_backup.save(options.backup_dir, header, arrays)
        self._saved_step = cursor.step

    # What Keras calls

    def on_train_begin(self, logs: Any = None) -> None:
        """Begin the callbacks and restore their state and the history, the first time only."""
        if self._has_begun:
            return
        header, arrays = self._saved or ({"callbacks": []}, {})
        callbacks = self._options.callbacks
        with keras_backup.going_on(callbacks, header["callbacks"], arrays, self._is_same_run):
            super().on_train_begin(logs)
        if self._is_same_run:
            self._log.history = header["history"]
            done = max(map(len, header["history"].values()), default=0)
            self._log.epoch = list(range(self._cursor.epoch - done, self._cursor.epoch))
        self._has_begun = True

    def on_train_end(self, logs: Any = None) -> None:
        """Do nothing, since only a stretch has ended. `run` tells the callbacks of the real end."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Give a resumed epoch its saved metrics back, and call the callbacks."""
        if self._cursor.steps_in_epoch and self._metrics:  # Keras has just reset them.
            variables = keras_backup.variables_of(self._synced_model)["metrics"]
            keras_backup.assign(variables, self._metrics)
        self._metrics = ()
        super().on_epoch_begin(epoch, logs)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Call the callbacks, and stop here if a Ctrl-C is waiting. Otherwise a step begins."""
        super().on_train_batch_begin(batch + self._steps_before, logs)
        self._stop_if_asked()
        if batch == 0:  # Keras has opened an iterator, which draws from the global generator.
            keras_backup.set_global_random_state(self._random_state)
        if self._epochs.are_passes and keras.__version__.startswith("2."):
            counters = [optimizer.iterations for optimizer in optimizers_of(self.model)]
            self._step_counts = [(each, keras_backup.value_of(each)) for each in counters]
        self._is_in_a_step = True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Move the cursor, call the callbacks, and make a backup if one is due.

        Under `steps_per_execution`, one call stands for several steps. So a backup is due when the
        cursor has passed a multiple of `save_steps`: with 10, and 4 steps a call, at 12, 20 and 32.
        """
        # `length` is the number of steps in the whole epoch, or None for a stream.
        cursor, length = self._cursor, self.params["steps"]
        steps = self._steps_at_a_time
        steps = steps if length is None else min(steps, length - cursor.steps_in_epoch)
        cursor.step, cursor.steps_in_epoch = cursor.step + steps, cursor.steps_in_epoch + steps
        self._is_in_a_step, self._random_state = False, keras_backup.global_random_state()
        try:
            super().on_train_batch_end(batch + self._steps_before, logs)
        except KeyboardInterrupt:
            if cursor.steps_in_epoch != length or self._wants_to_stop:
                raise
            self._wants_to_stop = True  # The epoch is complete, so it is still to be logged.
        save_steps = self._options.save_steps
        is_due = save_steps and cursor.step // save_steps > self._saved_step // save_steps
        # After an epoch's last step, the backup waits until the epoch has been validated and
        # logged.
        if is_due and cursor.steps_in_epoch != length:
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Move the cursor to the next epoch, call the callbacks, and make any backup."""
        if self._is_in_a_step:  # The last step found no batch, so it must not count.
            for counter, before in self._step_counts:
                counter.assign(before)
        cursor, self._is_in_a_step = self._cursor, False
        cursor.epoch, cursor.steps_in_epoch, self._steps_before = epoch + 1, 0, 0
        super().on_epoch_end(epoch, logs)
        self._save(bool(self.model.stop_training))
        if epoch == self._stretch.last_epoch:
            self._keep_unaveraged_weights()
