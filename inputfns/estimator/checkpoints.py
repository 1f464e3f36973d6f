"""Finds and reads the checkpoints in a model_dir."""

from __future__ import annotations

import os
import warnings
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from inputfns.errors import InputError, MissingFileError, suggest


def latest_checkpoint(model_dir: str) -> str | None:
    """Return the prefix of the newest checkpoint, or None if none was ever written."""
    missing = None
    while (state := tf.train.get_checkpoint_state(model_dir)) is not None:
        path: str = state.model_checkpoint_path
        if tf.io.gfile.exists(f"{path}.index"):
            return path
        if path == missing:  # Taking this for a new model would quietly train from scratch.
            raise MissingFileError(
                f"The file 'checkpoint' in {model_dir} names {path}, which is missing.",
                "Put it back, name another checkpoint in that file, or delete that file to start "
                "afresh.",
            )
        missing = path  # Another process may have just replaced it with a newer one.
    return None


def warn_of_no_checkpoint(model_dir: str, stacklevel: int) -> None:
    warnings.warn(
        f"{model_dir} has no checkpoint, so the model is untrained. "
        "Train it first, or check model_dir.",
        stacklevel=stacklevel + 1,
    )


def find_checkpoint(path: str | bytes | os.PathLike[str], role: str) -> str:
    """Return the prefix of the checkpoint at `path`, or of the newest in that folder."""
    path = os.fsdecode(path)
    found = latest_checkpoint(path) if tf.io.gfile.isdir(path) else path
    if found is None or not tf.io.gfile.exists(f"{found}.index"):
        raise MissingFileError(
            f"{role} has no checkpoint at {path}.",
            "It must be the folder of a trained model, or a prefix such as 'run/model.ckpt-100'.",
        )
    return found


class ModelDirMixin:
    """The methods for which an estimator needs only its `model_dir`."""

    if TYPE_CHECKING:

        @property
        def model_dir(self) -> str: ...

    def eval_dir(self, name: str | None = None) -> str:
        """Return the folder for the summaries of the evaluation with this name."""
        return os.path.join(self.model_dir, f"eval_{name}" if name else "eval")

    def latest_checkpoint(self) -> str | None:
        """Return the prefix of the newest checkpoint, or None before training."""
        return latest_checkpoint(self.model_dir)

    def get_variable_names(self) -> list[str]:
        """Return the names of the variables in the latest checkpoint."""
        checkpoint = find_checkpoint(self.model_dir, "model_dir")
        return [name for name, _ in tf.train.list_variables(checkpoint)]

    def get_variable_value(self, name: str) -> Any:
        """Return a variable's value in the latest checkpoint, as NumPy data."""
        reader = tf.train.load_checkpoint(find_checkpoint(self.model_dir, "model_dir"))
        name = name.removesuffix(":0")
        if not reader.has_tensor(name):
            known = sorted(reader.get_variable_to_shape_map())
            raise InputError(f"The checkpoint has no variable {name!r}.", suggest(name, known))
        return reader.get_tensor(name)
