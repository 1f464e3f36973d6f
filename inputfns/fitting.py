"""`fit`: Keras's `fit` on an input, with a position that survives a kill.

This module checks the arguments, and adapts the input to Keras's idea of an epoch. The training
itself is in `frameworks/keras_training.py`, which is imported only by the call, since it loads
Keras.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Literal

from inputfns.errors import ArgumentTypeError, InputError
from inputfns.input_fn import InputFn, pipeline_of, restored_record, rows_pipeline
from inputfns.pipeline.options import local_folder
from inputfns.support.arguments import whole_number

if TYPE_CHECKING:
    import keras

# Arguments of Keras's `fit` whose job the input does, each with the remedy for passing it.
_OF_THE_INPUT = {
    "x": "Pass the input as the second argument.",
    "y": "Name the label in the input, with label=.",
    "sample_weight": "Name a column of weights in the input, with weight=.",
    "validation_split": "Pass a part of fn.split(...) as validation_data.",
    "validation_batch_size": "Give the input of validation_data that batch_size.",
}


def fit(
    model: keras.Model,
    fn: InputFn,
    *,
    epochs: int = 1,
    backup_dir: str | os.PathLike[str] | None = None,
    save_freq: Literal["epoch"] | int = "epoch",
    **fit_arguments: Any,
) -> keras.callbacks.History:
    """Train a Keras model on an input, on any of Keras's back ends.

    An epoch is one pass over the rows, whatever the input's `num_epochs`, and a shuffled input has
    a new order in each. With `steps_per_epoch`, the rows repeat without end, and an epoch is the
    next so many batches. After Ctrl-C, the same call goes on where the model stopped.

    Args:
        model: A compiled Keras model.
        fn: The training data. Its `weight` becomes the sample weight.
        epochs: The number of the last epoch, as in Keras. It counts all calls on one `backup_dir`.
        backup_dir: A local folder for the model's state and its position in the data. A call that
            finds a backup there goes on from it. The backup stays when training ends.
        save_freq: A number of steps, to make backups within an epoch too.
        **fit_arguments: Those of `keras.Model.fit`, such as `callbacks` and `verbose`.
            `validation_data` may be an input. `batch_size` and `shuffle` replace the input's.

    Returns:
        Keras's `History`, with the epochs of earlier calls. Its `input_wait` is the share of the
            time that went to waiting for batches.

    Raises:
        InputError: If the backup is of another model, or the data or the options have changed in a
            way that would lose or repeat rows.
    """
    import keras

    from inputfns.frameworks.keras_training import FitOptions, Training

    if not hasattr(model, "compile"):
        raise ArgumentTypeError(
            f"fit needs a Keras model, not {type(model).__name__}.",
            "An Estimator takes the input itself: estimator.train(fn).",
        )
    rows_pipeline(fn, "fit", "Call model.fit(fn.for_keras()).")
    for name in _OF_THE_INPUT.keys() & fit_arguments.keys():
        raise ArgumentTypeError(f"fit has no argument {name!r}.", _OF_THE_INPUT[name])
    callbacks = list(fit_arguments.pop("callbacks", None) or ())
    if any(isinstance(each, keras.callbacks.BackupAndRestore) for each in callbacks):
        raise InputError(
            "BackupAndRestore does not save the position in the data.",
            "Leave it out, and pass backup_dir= and save_freq=.",
        )
    steps_per_epoch = fit_arguments.pop("steps_per_epoch", None)
    changes = {
        name: fit_arguments.pop(name) for name in ("batch_size", "shuffle") if name in fit_arguments
    }
    if pipeline_of(validation := fit_arguments.get("validation_data")) is not None:
        fit_arguments["validation_data"] = _validation_data(validation)
    options = FitOptions(
        epochs=whole_number("epochs", epochs),
        initial_epoch=whole_number("initial_epoch", fit_arguments.pop("initial_epoch", 0), 0),
        steps_per_epoch=steps_per_epoch and whole_number("steps_per_epoch", steps_per_epoch),
        backup_dir=local_folder("backup_dir", backup_dir),
        save_steps=None if save_freq == "epoch" else whole_number("save_freq", save_freq),
        callbacks=callbacks,
        verbose=fit_arguments.pop("verbose", 1),
        arguments=fit_arguments,
    )
    if steps_per_epoch is None:
        fn = _in_whole_epochs(fn, epochs, **changes)
    else:
        fn = fn.replace(num_epochs=None, resume=False, **changes)
    return Training(model, rows_pipeline(fn, "fit", ""), restored_record(fn), options).run()


def _in_whole_epochs(fn: InputFn, epochs: int, **changes: Any) -> InputFn:
    """Return an input of so many epochs, none of which carries rows over to the next.

    Counted rows give all the epochs in one pass. A generator gets `num_epochs=1`, and is passed
    over once for each epoch. With `remainder="pad"` it ends with a short batch, as it does in
    `for_keras`. `changes` are further options to replace.
    """
    pipeline = rows_pipeline(fn, "fit", "")
    is_counted, remainder = pipeline.inputs[0].is_counted, pipeline.options.remainder
    if not is_counted and pipeline.options.num_epochs is None:
        raise InputError(
            "a generator with num_epochs=None has no epochs to count.",
            "Pass steps_per_epoch, or give the input num_epochs=1 if the generator ends.",
        )
    if remainder == "carry" or (remainder == "pad" and not is_counted):
        changes["remainder"] = "keep"
    return fn.replace(num_epochs=epochs if is_counted else 1, resume=False, **changes)


def _validation_data(fn: Any) -> Any:
    """Return data for Keras that gives every row once, unshuffled and unsharded, in each epoch."""
    from inputfns.frameworks.keras_epochs import validation_data

    once = fn.replace(num_epochs=1, shuffle=False, remainder="keep", start_step=0, resume=False)
    return validation_data(rows_pipeline(once.replace(shard=False, lanes=None), "fit", ""))
