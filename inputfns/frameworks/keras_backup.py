"""The backup of `fit`: the position, the model's variables, and its callbacks' progress.

It is one NumPy archive that is replaced in one move, so the position and the weights always belong
together. docs/formats.md describes it. Beside a JSON header, its arrays are named "role/number",
such as "model/0" or "optimizer0/3". A role is a group of arrays: the model's variables, an
optimizer's, the learning rates, the metrics, a callback's best weights, or the random state.
`Training` decides when to save and load.
"""

from __future__ import annotations

import contextlib
import json
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from inputfns.errors import InputError, StorageError
from inputfns.support.keras_optimizers import optimizers_of
from inputfns.support.versioned_json import JsonObject, damaged, parse_record

_FILE, _VERSION = "inputfns-backup.npz", 1
_FIELDS = {"state": dict, "cursor": dict, "history": dict, "callbacks": list, "stopped": bool}
_REMEDY = "Put a copy of it back, or pass another backup_dir to train from the start."
# What ModelCheckpoint, EarlyStopping and ReduceLROnPlateau carry from one epoch to the next.
_CALLBACK_NUMBERS = "best", "best_epoch", "wait", "cooldown_counter", "stopped_epoch"

Arrays = dict[str, np.ndarray]


def variables_of(model: Any) -> dict[str, list[Any]]:
    """Return the variables by their role: "model", "optimizer0" and so on, "rates" and "metrics".

    The model's include the state of its random layers, and leave out those of the metrics.
    """
    metrics = [variable for metric in model.metrics for variable in metric.variables]
    of_metrics = set(map(id, metrics))
    by_role = {"model": [each for each in model.variables if id(each) not in of_metrics]}
    for number, optimizer in enumerate(optimizers_of(model)):
        variables = optimizer.variables  # It is a method of some optimizers of Keras 2.
        by_role[f"optimizer{number}"] = list(variables() if callable(variables) else variables)
    return by_role | {"rates": learning_rates(model), "metrics": metrics}


def learning_rates(model: Any) -> list[Any]:
    """Return the optimizers' learning rates that are variables. A schedule is left out."""
    rates = (optimizer.learning_rate for optimizer in optimizers_of(model))
    return [rate for rate in rates if hasattr(rate, "assign")]


def value_of(variable: Any) -> np.ndarray:
    """Return a copy of a variable's value. A type that NumPy lacks becomes float32."""
    value = np.array(variable.numpy())
    return value.astype(np.float32) if value.dtype.kind == "V" else value  # such as bfloat16


def arrays_of(model: Any, callbacks: Sequence[Any]) -> Arrays:
    """Return the values of all variables, and the callbacks' best weights, by "role/number"."""
    lists = {role: list(map(value_of, members)) for role, members in variables_of(model).items()}
    for number, callback in enumerate(callbacks):
        lists[f"callback{number}"] = getattr(callback, "best_weights", None) or []
    return {
        f"{role}/{index}": each
        for role, members in lists.items()
        for index, each in enumerate(members)
    }


def global_random_state() -> list[np.ndarray]:
    """Return the states of PyTorch's generators, the CPU's first, or nothing on other back ends.

    On PyTorch, dropout draws from those global generators, and not from a variable of the model.
    """
    if keras.backend.backend() != "torch":
        return []
    import torch

    return [each.numpy() for each in (torch.get_rng_state(), *torch.cuda.get_rng_state_all())]


def set_global_random_state(arrays: Sequence[np.ndarray]) -> None:
    if arrays and keras.backend.backend() == "torch":
        import torch

        of_cpu, *of_gpus = map(torch.from_numpy, arrays)
        torch.set_rng_state(of_cpu)
        torch.cuda.set_rng_state_all(of_gpus[: torch.cuda.device_count()])


def in_role(arrays: Arrays, role: str) -> list[np.ndarray]:
    return [array for name, array in arrays.items() if name.startswith(f"{role}/")]


def assign(variables: Sequence[Any], values: Sequence[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def restore_model(
    model: Any, arrays: Arrays, take_a_step: Callable[[], object], folder: str
) -> None:
    """Give the model's variables their saved values, or raise if the backup is of another model.

    A new model makes some variables, such as the optimizer's, only in its first training step. So
    if the variables do not fit, it takes one step, whose effect the saved values then overwrite.
    That is not tried if the model already has as many weights as the backup, but in other shapes.

    The roles of the callbacks and of the random state are no variables, and are left to `going_on`
    and `set_global_random_state`. `folder` only names the backup in the error.
    """

    def misfit() -> str | None:
        """Describe the first role whose shapes differ from the backup's, or return None."""
        by_role = variables_of(model)
        for role in dict.fromkeys([*by_role, *(name.partition("/")[0] for name in arrays)]):
            now = [tuple(variable.shape) for variable in by_role.get(role, ())]
            saved = [array.shape for array in in_role(arrays, role)]
            if now != saved and not role.startswith(("callback", "random")):
                return f"the variables of the {role} had the shapes {saved}, and now have {now}"
        return None

    has_all_weights = len(variables_of(model)["model"]) == len(in_role(arrays, "model"))
    # The text of the problem tells whether the role that misfits is "model", which comes first.
    if (problem := misfit()) and not (has_all_weights and " of the model had" in problem):
        take_a_step()
    if problem := misfit():
        raise InputError(
            f"the backup in {folder} is of another model: {problem:.600}.",
            "Build and compile the model as before, or pass another backup_dir.",
            path=folder,
        )
    for role, variables in variables_of(model).items():
        assign(variables, in_role(arrays, role))


def facts_of(callback: Any) -> JsonObject:
    """Return a callback's type, its `_CALLBACK_NUMBERS`, and the size of a CSVLogger's file."""
    values = {name: getattr(callback, name, None) for name in _CALLBACK_NUMBERS}
    facts = {
        name: np.asarray(value).item()
        for name, value in values.items()
        if isinstance(value, (int, float, np.number))
    }
    if isinstance(callback, keras.callbacks.CSVLogger) and os.path.isfile(callback.filename):
        facts["bytes"] = os.path.getsize(callback.filename)
    return {"type": type(callback).__name__, **facts}


@contextlib.contextmanager
def going_on(
    callbacks: Sequence[Any], facts: Sequence[JsonObject], arrays: Arrays, is_same_run: bool
) -> Iterator[None]:
    """Wrap the callbacks' `on_train_begin`, in which they would forget the training so far.

    Before it, a `CSVLogger`'s file is cut back to its size at the backup, and the logger is told to
    append. After it, the callbacks get back their best values, counters and best weights, unless a
    new run has begun on changed data. A callback is matched with its saved facts by its position in
    the list and its type.

    `facts` holds what `facts_of` gave for each callback at the backup, and `arrays` holds the
    backup's arrays, among them the best weights.
    """
    matched = [
        (number, callback, saved)
        for number, (callback, saved) in enumerate(zip(callbacks, facts, strict=False))
        if saved["type"] == type(callback).__name__
    ]
    with contextlib.ExitStack() as stack:
        for _, logger, saved in matched:
            if "bytes" in saved and os.path.isfile(logger.filename):
                os.truncate(logger.filename, min(saved["bytes"], os.path.getsize(logger.filename)))
                stack.callback(setattr, logger, "append", logger.append)
                logger.append = True
        yield
    for number, callback, saved in matched if is_same_run else ():
        for name in saved.keys() & _CALLBACK_NUMBERS:
            setattr(callback, name, saved[name])
        if best_weights := in_role(arrays, f"callback{number}"):
            callback.best_weights = best_weights


def save(folder: str, header: JsonObject, arrays: Arrays) -> None:
    """Write the backup. It replaces the old one only when all of it is on the disk."""
    path, text = os.path.join(folder, _FILE), json.dumps({"version": _VERSION, **header})
    try:
        os.makedirs(folder, exist_ok=True)
        with open(f"{path}.part", "wb") as file:
            contents: Any = {"header": np.frombuffer(text.encode(), np.uint8), **arrays}
            np.savez(file, **contents)
            file.flush()
            os.fsync(file.fileno())
        os.replace(f"{path}.part", path)
    except OSError as error:
        raise StorageError(
            f"cannot write the backup in {folder}: {error}.",
            "Point backup_dir at a folder that can be written and has space.",
            path=folder,
        ) from error


def load(folder: str) -> tuple[JsonObject, Arrays] | None:
    """Return the backup's header and arrays, or None if the folder has no backup."""
    path = os.path.join(folder, _FILE)
    if not os.path.exists(path):
        return None
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        text = arrays.pop("header").tobytes()
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise damaged(path, _REMEDY) from error
    return parse_record(text, path, newest=_VERSION, remedy=_REMEDY, fields=_FIELDS), arrays
