"""Finds and reads checkpoints: those in a model_dir, and those that a warm start begins from.

A checkpoint is known by its prefix, such as "run/model.ckpt-100", and counts as present if its
".index" file is. The text file "checkpoint" in a model_dir names the newest one. Another process
may be saving while this one reads. Checkpoints are written by `hooks/checkpoints.py`.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError, MissingFileError, listed, suggest
from inputfns.support import nests
from inputfns.support.user_warnings import warn


def latest_checkpoint(model_dir: str) -> str | None:
    """Return the prefix of the newest checkpoint, or None if there is no file "checkpoint".

    If the file "checkpoint" names one that is missing, that file is read again, since a trainer may
    just have replaced it. The same missing name twice in a row is an error.
    """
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
                path=path,
            )
        missing = path
    return None


def warn_of_no_checkpoint(model_dir: str) -> None:
    warn(
        f"{model_dir} has no checkpoint, so the model is untrained. "
        "Train it first, or check model_dir."
    )


def find_checkpoint(path: str | bytes | os.PathLike[str], role: str) -> str:
    """Return the prefix of the checkpoint at `path`, or of the newest in that folder.

    It raises if there is none. `role` is the argument that gave the path, for that error to name.
    """
    path = os.fsdecode(path)
    found = latest_checkpoint(path) if tf.io.gfile.isdir(path) else path
    if found is None or not tf.io.gfile.exists(f"{found}.index"):
        raise MissingFileError(
            f"{role} has no checkpoint at {path}.",
            "It must be the folder of a trained model, or a prefix such as 'run/model.ckpt-100'.",
            path=path,
        )
    return found


class ModelDirMixin:
    """The methods for which an estimator needs only its `model_dir`."""

    if TYPE_CHECKING:

        @property
        def model_dir(self) -> str: ...

    def eval_dir(self, name: str | None = None) -> str:
        """Return the folder for the summaries of the evaluation with this name.

        Args:
            name: The `name` that was given to `evaluate`, if any.

        Returns:
            "eval_NAME" inside `model_dir`, or "eval" without a name.
        """
        return os.path.join(self.model_dir, f"eval_{name}" if name else "eval")

    def latest_checkpoint(self) -> str | None:
        """Return the prefix of the newest checkpoint, or None before training."""
        return latest_checkpoint(self.model_dir)

    def get_variable_names(self) -> list[str]:
        """Return the names of the variables in the latest checkpoint.

        Raises:
            InputError: If there is no checkpoint.
        """
        checkpoint = find_checkpoint(self.model_dir, "model_dir")
        return [name for name, _ in tf.train.list_variables(checkpoint)]

    def get_variable_value(self, name: str) -> Any:
        """Return a variable's value in the latest checkpoint, as NumPy data.

        Args:
            name: One of `get_variable_names()`.

        Raises:
            InputError: If there is no checkpoint, or it lacks that variable.
        """
        reader = tf.train.load_checkpoint(find_checkpoint(self.model_dir, "model_dir"))
        name = name.removesuffix(":0")
        if not reader.has_tensor(name):
            known = sorted(reader.get_variable_to_shape_map())
            raise InputError(f"The checkpoint has no variable {name!r}.", suggest(name, known))
        return reader.get_tensor(name)


class WarmStartSettings(NamedTuple):
    """Which variables start from another model's weights, as in `tf.compat.v1.train.warm_start`.

    The settings apply only while `model_dir` has no checkpoint of its own.

    Attributes:
        ckpt_to_initialize_from: A checkpoint's prefix, or the folder of a trained model or of a
            SavedModel.
        vars_to_warm_start: A regular expression for the names of trainable variables, which by
            default matches them all. A list of expressions or of variables may also choose
            variables that are not trainable. None chooses only those in `var_name_to_vocab_info`.
        var_name_to_vocab_info: A `VocabInfo` for each variable whose vocabulary has changed.
        var_name_to_prev_var_name: The name in the checkpoint of each variable that was renamed.
    """

    ckpt_to_initialize_from: str | os.PathLike[str]
    vars_to_warm_start: str | Sequence[str | tf.Variable] | None = ".*"
    var_name_to_vocab_info: Mapping[str, tf.compat.v1.train.VocabInfo] | None = None
    var_name_to_prev_var_name: Mapping[str, str] | None = None


def warm_start_settings(source: object) -> WarmStartSettings | None:
    """Return the settings that the argument `warm_start_from` stands for."""
    if source is None or isinstance(source, WarmStartSettings):
        return source
    if isinstance(source, str | bytes | os.PathLike):
        return WarmStartSettings(os.fsdecode(source))
    raise ArgumentTypeError(f"warm_start_from must be a path or WarmStartSettings, not {source!r}.")


def warm_start(settings: WarmStartSettings, training: bool) -> None:
    """Make the default graph's variables initialize from the checkpoint or SavedModel.

    `training` says whether that graph is for training, where every pattern must match a variable.
    """
    _check_patterns(settings.vars_to_warm_start, training)
    path = os.fsdecode(settings.ckpt_to_initialize_from)
    if tf.saved_model.contains_saved_model(path):
        path = os.path.join(path, tf.saved_model.VARIABLES_DIRECTORY, "variables")
    tf.compat.v1.train.warm_start(find_checkpoint(path, "warm_start_from"), *settings[1:])


def _check_patterns(chosen: object, training: bool) -> None:
    """Raise if a pattern in `chosen`, which is `vars_to_warm_start`, matches no variable.

    A single pattern chooses from the trainable variables, and a list of them from all variables. In
    training every pattern must match. In the other modes one match is enough.
    """
    keys, single = tf.compat.v1.GraphKeys, isinstance(chosen, str)
    key, kind = (keys.TRAINABLE_VARIABLES, "trainable ") if single else (keys.GLOBAL_VARIABLES, "")
    patterns = [each for each in nests.flatten(chosen) if isinstance(each, str)]
    unused = [each for each in patterns if not tf.compat.v1.get_collection(key, each)]
    # Some variables, such as an optimizer's, exist only in training.
    if unused and (training or unused == patterns):
        names = listed(each.op.name for each in tf.compat.v1.get_collection(key)) or "none"
        hint = " A list of patterns also matches variables that are not trainable."
        raise InputError(
            f"vars_to_warm_start has the pattern {unused[0]!r}, which matches no {kind}variable.",
            f"Give a regular expression for the start of a name; the model has {names}."
            + (hint if single else ""),
        )
