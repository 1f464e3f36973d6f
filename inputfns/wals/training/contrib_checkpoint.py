"""Reads the `model_dir` of `tf.contrib.factorization`. Nothing here changes its files.

`ModelStore` looks here if a folder has no `wals.npz`. Such a checkpoint has neither ids nor
arguments, so each position becomes its own id. TensorFlow is loaded only if one is found.
"""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from inputfns.errors import InputError
from inputfns.wals.matrices.ids import COLS, ROWS, IdTable
from inputfns.wals.training.state import COMPLETED_SWEEPS, ModelState, TrainingProgress, shard_name


def latest_index(model_dir: str) -> Path | None:
    """Return the index of the latest TensorFlow checkpoint of WALS factors, if there is one.

    An index lists its variables' names, so its bytes tell whether it has factors. The latest is the
    one with the highest numbers in its name: `model.ckpt-10` comes after `model.ckpt-9`.
    """
    files = [each for each in Path(model_dir).glob("*.index") if each.is_file()]
    found = [each for each in files if b"_factors_shard_0" in each.read_bytes()]
    return max(found, key=lambda each: [*map(int, re.findall(r"\d+", each.name))], default=None)


def contrib_state(model_dir: str) -> ModelState | None:
    """Return the factors and counters of contrib's latest checkpoint, or None if there is none.

    A sweep that was under way is begun again.
    """
    if (index := latest_index(model_dir)) is None:
        return None
    import tensorflow as tf

    try:
        reader = tf.train.load_checkpoint(str(index.with_suffix("")))
        names = {name.rpartition("/")[2]: name for name in reader.get_variable_to_shape_map()}

        def factors(side: int) -> np.ndarray:
            shards = (names.get(shard_name(side, number)) for number in range(len(names)))
            return np.concatenate([reader.get_tensor(name) for name in shards if name])

        rows, cols = factors(ROWS), factors(COLS)
        sweeps, step = (
            int(reader.get_tensor(names[name])) if name in names else 0
            for name in (COMPLETED_SWEEPS, "global_step")
        )
    except (tf.errors.OpError, ValueError, IndexError) as error:
        raise InputError(
            f"the TensorFlow checkpoint {index} cannot be read: {error}.",
            "Restore its files from a copy, or choose another model_dir.",
            path=str(index),
        ) from error
    ids = IdTable.of_positions(len(rows)), IdTable.of_positions(len(cols))
    # With `random_cols` false, the first sweep of the columns starts from these factors, not zero.
    return ModelState(ids, (rows, cols), TrainingProgress(sweeps, step, random_cols=False))
