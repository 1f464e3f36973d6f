"""Starting weights taken from another model's checkpoint."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.estimator.checkpoints import find_checkpoint
from inputfns.support import nests


class WarmStartSettings(NamedTuple):
    """The arguments of `tf.compat.v1.train.warm_start`. By default: all trainable variables."""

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
    """Make the default graph's variables initialize from the checkpoint or SavedModel."""
    _check_patterns(settings.vars_to_warm_start, training)
    path = os.fsdecode(settings.ckpt_to_initialize_from)
    if tf.saved_model.contains_saved_model(path):
        path = os.path.join(path, tf.saved_model.VARIABLES_DIRECTORY, "variables")
    tf.compat.v1.train.warm_start(find_checkpoint(path, "warm_start_from"), *settings[1:])


def _check_patterns(chosen: object, training: bool) -> None:
    """A single pattern chooses from the trainable variables, and a list of them from all."""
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
