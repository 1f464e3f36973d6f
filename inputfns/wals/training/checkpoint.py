"""A model's file in model_dir.

`wals.npz` is a NumPy archive without pickles. Version 1 holds:

- `header`: UTF-8 JSON with `format`, `version`, `shards` (the two counts) and the objective's
  `unobserved_weight`, `regularization` and `regularization_exponent`; optionally `options`, the
  constructor's arguments that `load` needs besides, and `arrays`, the names of all the others;
- `row_factors_shard_0`, ..., `col_factors_shard_0`, ... and `completed_sweeps`: the variables;
- `row_weights` and `col_weights`: each a scalar or a vector;
- `row_ids` and `col_ids`: the bytes of an Arrow IPC stream with the one column `id`, ascending;
- optionally `global_step`, `history`, `penalties`, `done`, `sums` and `random_cols`: see
  `Progress`. `done` has a flag for each of the model's rows on the side under way.

Readers ignore what they do not know, so additions need no new version.
"""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inputfns.errors import InputError, StorageError, listed
from inputfns.support.arguments import not_negative, whole_number
from inputfns.support.locks import Busy, locked
from inputfns.wals.matrices.ids import IdTable
from inputfns.wals.matrices.matrix import COLS, ROWS, SIDES
from inputfns.wals.solving.objective import Objective, checked_weights
from inputfns.wals.training.state import COMPLETED_SWEEPS, ModelState, TrainingProgress, shard_name

_FILE = "wals.npz"
_FORMAT = "inputfns.wals"
_VERSION = 1
_OPTIONS = ("max_sweeps", "solver", "seed", "tolerance")

_Shape = tuple[int | None, ...]


class WALSCheckpoint(NamedTuple):
    """All that is needed to rebuild a model."""

    state: ModelState
    shards: tuple[int, int]
    objective: Objective
    options: dict[str, Any]

    def arguments(self) -> dict[str, Any]:
        """Return those of the model's constructor."""
        (rows, cols), objective = self.state.factors, self.objective
        return self.options | {
            "num_rows": len(rows),
            "num_cols": len(cols),
            "embedding_dimension": rows.shape[1],
            "unobserved_weight": objective.unobserved_weight,
            "regularization_coeff": objective.regularization,
            "regularization_exponent": objective.regularization_exponent,
            "num_row_shards": self.shards[ROWS],
            "num_col_shards": self.shards[COLS],
            "row_weights": objective.weights[ROWS],
            "col_weights": objective.weights[COLS],
        }


@contextlib.contextmanager
def claimed(model_dir: str | None) -> Iterator[None]:
    """Make sure that this fit alone can write a checkpoint, before any work is spent on one."""
    if model_dir is None:
        yield
        return
    try:
        os.makedirs(model_dir, exist_ok=True)
    except OSError as error:
        raise InputError(f"model_dir cannot be made: {error}.", "Choose another folder.") from None
    if not os.access(model_dir, os.W_OK):
        raise InputError(f"model_dir {model_dir} cannot be written.", "Choose another folder.")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(model_dir))
        except Busy:
            raise InputError(
                f"another fit is training in {model_dir}, and one would overwrite the other.",
                "Wait for it to end, or choose another model_dir.",
            ) from None
        for draft in Path(model_dir).glob(f".{_FILE}.*.tmp"):  # Left by a killed process.
            draft.unlink(missing_ok=True)
        yield


def save(model_dir: str, checkpoint: WALSCheckpoint) -> None:
    """Replace the checkpoint in one step: a reader finds the old one or the new, whole."""
    state, shards, objective, options = checkpoint
    header: dict[str, Any] = {
        "format": _FORMAT,
        "version": _VERSION,
        "shards": shards,
        "unobserved_weight": objective.unobserved_weight,
        "regularization": objective.regularization,
        "regularization_exponent": objective.regularization_exponent,
        "options": options,
    }
    arrays: dict[str, Any] = state.variables(shards)
    arrays["history"] = np.array(state.progress.history).reshape(-1, 2)
    arrays["penalties"] = state.progress.penalties
    arrays["random_cols"] = state.progress.random_cols
    if state.progress.done is not None:
        arrays |= {"done": state.progress.done, "sums": state.progress.sums}
    for side, name in enumerate(SIDES):
        arrays[f"{name}_weights"] = np.asarray(objective.weights[side])
        arrays[f"{name}_ids"] = _id_bytes(state.ids[side])
    header["arrays"] = list(arrays)  # No checksum covers a zip file's own list of its members.
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    draft = Path(model_dir, f".{_FILE}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(Path(model_dir, _FILE))
    except OSError as error:
        raise StorageError(
            f"cannot save the model in {model_dir}: {error.strerror or error}. It is kept in "
            "memory, and any earlier checkpoint is whole.",
            "Free some space, and call fit again.",
        ) from error
    finally:
        draft.unlink(missing_ok=True)


def restore(model_dir: str) -> WALSCheckpoint | None:
    """Return the checkpoint in model_dir, if there is one."""
    path = Path(model_dir, _FILE)
    if not path.exists():
        _refuse_contrib(model_dir)
        return None
    with path.open("rb") as file:
        try:
            with np.load(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].tobytes())
                if header["format"] != _FORMAT:
                    raise ValueError(f"its format is {header['format']!r}")
                if whole_number("version", header["version"]) <= _VERSION:
                    return _read(archive, header)
        except MemoryError:
            raise
        except Exception as error:  # zipfile, NumPy and Arrow each have their own, and many.
            raise InputError(
                f"{path} is damaged or is not a WALS checkpoint ({error}).",
                "Restore it from a copy, or choose another model_dir.",
            ) from error
    raise InputError(
        f"{path} has format version {header['version']}.", "Upgrade inputfns to read it."
    )


def _refuse_contrib(model_dir: str) -> None:
    """Or an old program would start afresh beside its trained factors, without a word."""
    for index in Path(model_dir).glob("*.index"):
        if index.is_file() and b"_factors_shard_0" in index.read_bytes():
            raise InputError(
                f"{model_dir} holds a TensorFlow checkpoint of WALS factors, which this estimator "
                "does not resume.",
                "Read them with tf.train.load_checkpoint, pass them as row_init and col_init, and "
                "choose a new model_dir.",
            )


def _id_bytes(ids: IdTable) -> np.ndarray:
    table, sink = pa.table({"id": ids.array}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _read(archive: Any, header: dict[str, Any]) -> WALSCheckpoint:
    if lost := [name for name in header.get("arrays", ()) if name not in archive.files]:
        raise ValueError(f"it lacks {listed(lost)}")
    row_shards, col_shards = (whole_number("shards", each) for each in header["shards"])
    ids = (_read_ids(archive, ROWS), _read_ids(archive, COLS))
    shape = (len(ids[ROWS]), len(ids[COLS]))
    rows = _read_factors(archive, ROWS, row_shards, (shape[ROWS], None))
    cols = _read_factors(archive, COLS, col_shards, (shape[COLS], rows.shape[1]))
    row_weights, col_weights = (
        checked_weights(name, archive[name][()], count)
        for name, count in zip(("row_weights", "col_weights"), shape, strict=True)
    )
    objective = Objective(
        not_negative("unobserved_weight", header["unobserved_weight"]),
        not_negative("regularization", header["regularization"]),
        not_negative("regularization_exponent", header["regularization_exponent"]),
        (row_weights, col_weights),
    )
    options = {name: each for name, each in header.get("options", {}).items() if name in _OPTIONS}
    state = ModelState(ids, (rows, cols), _read_progress(archive, shape))
    return WALSCheckpoint(state, (row_shards, col_shards), objective, options)


def _read_ids(archive: Any, side: int) -> IdTable:
    name = f"{SIDES[side]}_ids"
    ids = pa.concat_arrays(pa.ipc.open_stream(archive[name].tobytes()).read_all()["id"].chunks)
    ids.validate(full=True)
    plain = ids.storage if isinstance(ids, pa.ExtensionArray) else ids
    with contextlib.suppress(pa.ArrowNotImplementedError):  # It may sort what it cannot compare.
        if ids.null_count or pc.less(plain[:-1], plain[1:]).false_count:
            raise ValueError(f"{name} do not ascend")
    return IdTable(ids)


def _read_factors(archive: Any, side: int, shards: int, shape: _Shape) -> np.ndarray:
    parts = [archive[shard_name(side, number)] for number in range(shards)]
    name, factors = f"{SIDES[side]}_factors", parts[0] if shards == 1 else np.concatenate(parts)
    _require(name, factors, np.float32, shape)
    if not np.isfinite([factors.min(), factors.max()]).all():
        raise ValueError(f"{name} are not finite")
    return factors


def _read_progress(archive: Any, shape: tuple[int, int]) -> TrainingProgress:
    def array(name: str, dtype: type, *shape: int | None) -> np.ndarray:
        return _require(name, archive[name], dtype, shape)

    def count(name: str) -> int:
        return whole_number(name, int(array(name, np.int64)), 0)

    sweeps, present = count(COMPLETED_SWEEPS), archive.files
    progress = TrainingProgress(
        sweeps, count("global_step") if "global_step" in present else sweeps
    )
    if "history" in present:
        progress.history = list(map(tuple, array("history", np.float64, None, 2).tolist()))
    if "penalties" in present:
        progress.penalties = array("penalties", np.float64, 2)
    if "done" in present:
        progress.done = array("done", np.bool_, shape[sweeps % 2])
        progress.sums = array("sums", np.float64, 3)
    if "random_cols" in present:
        progress.random_cols = bool(array("random_cols", np.bool_))
    return progress


def _require(name: str, array: np.ndarray, dtype: type, shape: _Shape) -> np.ndarray:
    """Return the array if it has this dtype and shape, in which None is any size."""
    sizes_fit = (wanted in (None, size) for wanted, size in zip(shape, array.shape, strict=True))
    if array.dtype != dtype or array.ndim != len(shape) or not all(sizes_fit):
        raise ValueError(f"{name} is {array.dtype} {array.shape}, not {np.dtype(dtype)} {shape}")
    return array
