"""Saves a model in its model_dir, and restores it.

`wals.npz` is a NumPy archive without pickles. Version 1 holds:

- `header`: UTF-8 JSON with `format`, `version`, `shards` (the two counts) and the objective's
  `unobserved_weight`, `regularization` and `regularization_exponent`; optionally `options`, the
  constructor's arguments that `load` needs besides, and `arrays`, the names of all the others;
- `row_factors_shard_0`, ..., `col_factors_shard_0`, ... and `completed_sweeps`: the variables;
- `row_weights` and `col_weights`: each a scalar or a vector;
- `row_ids` and `col_ids`: the bytes of an Arrow IPC stream with the one column `id`, ascending;
- optionally `global_step`, `history`, `penalties`, `done`, `sums` and `random_cols`: see
  `TrainingProgress`. `done` has a flag for each of the model's rows on the side under way;
- optionally `col_counts`, `metrics` (rows of a sweep and its METRICS), `best_sweep`,
  `best_row_factors`, `best_col_factors`, and `id_names` and `damping` in the header: see
  `ModelState`.

Readers ignore what they do not know, so an addition needs no new version unless it changes the
scores. Version 2 adds `mean`, `row_biases` and `col_biases`. A model without biases is saved as
version 1.
"""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib.npyio import NpzFile

from inputfns.errors import InputError, MissingFileError, StorageError, listed
from inputfns.support.arguments import not_negative, whole_number
from inputfns.support.locks import Busy, locked_file
from inputfns.support.versioned_json import JsonObject, parse_record
from inputfns.wals.matrices.ids import COLS, ROWS, SIDES, IdTable
from inputfns.wals.solving.biases import Biases
from inputfns.wals.solving.objective import Objective, side_weights
from inputfns.wals.training.archive import stored_factors, write_archive
from inputfns.wals.training.contrib_checkpoint import latest_index
from inputfns.wals.training.factors import Factors
from inputfns.wals.training.state import (
    COMPLETED_SWEEPS,
    METRICS,
    ModelState,
    TrainingProgress,
    shard_name,
)

_FILE = "wals.npz"
_FORMAT = "inputfns.wals"
_VERSION = 2
_LOCK = ".wals.lock"
_OPTIONS = ("max_sweeps", "solver", "seed", "tolerance")
_REMEDY = "Restore it from a copy, or choose another model_dir."

_Shape = tuple[int | None, ...]


class WALSCheckpoint(NamedTuple):
    """All that is needed to rebuild a model."""

    state: ModelState
    shards: tuple[int, int]
    objective: Objective
    options: JsonObject

    def arguments(self) -> JsonObject:
        """Return the arguments of the model's constructor."""
        rows, cols = self.state.factors
        sizes = {"num_rows": len(rows), "num_cols": len(cols), "embedding_dimension": rows.shape[1]}
        shards = {"num_row_shards": self.shards[ROWS], "num_col_shards": self.shards[COLS]}
        return self.options | sizes | shards | self.objective.arguments()


@contextlib.contextmanager
def lock_model_dir(model_dir: str) -> Iterator[None]:
    """Make sure that this fit alone can write a checkpoint, before any work is spent on one.

    It makes the folder if need be, and raises at once if another fit holds the lock.
    """
    try:
        os.makedirs(model_dir, exist_ok=True)
    except OSError as error:
        raise InputError(f"model_dir cannot be made: {error}.", "Choose another folder.") from None
    if not os.access(model_dir, os.W_OK):
        raise InputError(
            f"model_dir {model_dir} cannot be written.", "Choose another folder.", path=model_dir
        )
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked_file(os.path.join(model_dir, _LOCK)))
        except Busy:
            raise InputError(
                f"another fit is training in {model_dir}, and one would overwrite the other.",
                "Wait for it to end, or choose another model_dir.",
                path=model_dir,
            ) from None
        for temporary in Path(model_dir).glob(f".{_FILE}.*.tmp"):  # Left by a killed process.
            temporary.unlink(missing_ok=True)
        yield


def save(model_dir: str, checkpoint: WALSCheckpoint) -> None:
    """Replace the checkpoint in one step: a reader finds the old one or the new, whole."""
    state, shards, objective, options = checkpoint
    header: JsonObject = {
        "format": _FORMAT,
        "version": 1 if state.biases is None else _VERSION,
        "shards": shards,
        "unobserved_weight": objective.unobserved_weight,
        "regularization": objective.regularization,
        "regularization_exponent": objective.regularization_exponent,
        "options": options,
        "id_names": state.id_names,
        "damping": state.damping,
    }
    arrays, progress = state.variables(shards), state.progress
    arrays["history"] = np.array(progress.history).reshape(-1, 2)
    arrays |= {"penalties": progress.penalties, "random_cols": np.array(progress.random_cols)}
    if progress.done is not None:
        arrays |= {"done": progress.done, "sums": progress.sums}
    if state.col_counts is not None:
        arrays["col_counts"] = state.col_counts
    if progress.metrics:
        rows = [[sweep, *each.values()] for sweep, each in progress.metrics.items()]
        arrays |= {"metrics": np.array(rows), "best_sweep": np.array(progress.best_sweep, np.int64)}
    for side, name in enumerate(SIDES):
        if state.best is not None:
            arrays[f"best_{name}_factors"] = state.best[side]
        arrays[f"{name}_weights"] = np.asarray(objective.weights[side])
        arrays[f"{name}_ids"] = _id_bytes(state.ids[side])
    header["arrays"] = list(arrays)  # No checksum covers a zip file's own list of its members.
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    temporary = Path(model_dir, f".{_FILE}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            write_archive(file, arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(Path(model_dir, _FILE))
    except OSError as error:
        raise StorageError(
            f"cannot save the model in {model_dir}: {error.strerror or error}. It is kept in "
            "memory, and any earlier checkpoint is whole.",
            "Free some space, and call fit again, or save.",
            path=model_dir,
        ) from error
    finally:
        temporary.unlink(missing_ok=True)


def stamp_of(model_dir: str) -> object:
    """Return a value that changes whenever the checkpoint is replaced."""
    with contextlib.suppress(FileNotFoundError):
        status = Path(model_dir, _FILE).stat()
        return status.st_ino, status.st_mtime_ns
    return None


def restore(model_dir: str, lazily: bool = False) -> WALSCheckpoint | None:
    """Return the checkpoint in model_dir, if there is one. `lazily` leaves its factors on disk."""
    path = Path(model_dir, _FILE)
    if not path.exists():
        return None
    with path.open("rb") as file:
        with _as_damage(path):
            archive = np.load(file, allow_pickle=False)
            text = archive["header"].tobytes()
        header = parse_record(text, str(path), newest=_VERSION, remedy=_REMEDY)

        def factors(names: Sequence[str], shape: _Shape) -> Factors:
            stored = stored_factors(str(path), file, names) if lazily else None
            if stored is not None and _fits(stored.shape, shape):
                return stored
            return _read_factors(archive, names, shape)

        with _as_damage(path):
            return _read(archive, header, factors)


def require(model_dir: str, lazily: bool) -> WALSCheckpoint:
    """Return the checkpoint in model_dir, or raise an error that says why there is none."""
    saved = restore(model_dir, lazily)
    if saved is None and latest_index(model_dir):
        raise InputError(
            f"{model_dir} holds a model of tf.contrib, which did not store its arguments.",
            "Make a WALSMatrixFactorization with those and this model_dir, and use that model.",
            path=model_dir,
        )
    if saved is None:
        raise MissingFileError(
            f"{model_dir} holds no WALS model.",
            f"Give the model_dir of a fit, which is the folder with {_FILE}.",
            path=model_dir,
        )
    return saved


@contextlib.contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    """Turn any error in reading `path`, except a lack of memory, into one that calls it damaged."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # zipfile, NumPy and Arrow each raise many kinds.
        cause = error.problem if isinstance(error, InputError) else error
        problem = f"{path} is damaged or is not a WALS checkpoint ({cause})."
        raise InputError(problem, _REMEDY) from error


def _id_bytes(ids: IdTable) -> np.ndarray:
    table, sink = pa.table({"id": ids.array}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _read(
    archive: NpzFile, header: JsonObject, factors: Callable[[Sequence[str], _Shape], Factors]
) -> WALSCheckpoint:
    """Return the checkpoint in an open archive, with the type and shape of each array checked.

    `factors(names, shape)` gives the side whose shards have these names, read or left on disk. The
    caller reports any error as damage.
    """
    if header["format"] != _FORMAT:
        raise ValueError(f"its format is {header['format']!r}")
    if lost := [name for name in header.get("arrays", ()) if name not in archive.files]:
        raise ValueError(f"it lacks {listed(lost)}")
    row_shards, col_shards = (whole_number("shards", each) for each in header["shards"])
    ids = (_read_ids(archive, ROWS), _read_ids(archive, COLS))
    shape = (len(ids[ROWS]), len(ids[COLS]))
    rows = factors([shard_name(ROWS, shard) for shard in range(row_shards)], (shape[ROWS], None))
    cols = factors(
        [shard_name(COLS, shard) for shard in range(col_shards)], (shape[COLS], rows.shape[1])
    )
    best = counts = None
    if "best_row_factors" in archive.files:
        best = factors(["best_row_factors"], rows.shape), factors(["best_col_factors"], cols.shape)
    if "col_counts" in archive.files:
        counts = _require("col_counts", archive["col_counts"], np.int64, shape[COLS:])
    names = header.get("id_names")
    objective = Objective(
        not_negative("unobserved_weight", header["unobserved_weight"]),
        not_negative("regularization", header["regularization"]),
        not_negative("regularization_exponent", header["regularization_exponent"]),
        side_weights(archive["row_weights"][()], archive["col_weights"][()], shape),
        has_biases=header["version"] > 1,
    )
    biases = None
    if objective.has_biases:
        row_biases, col_biases = (
            _require(name, archive[name], np.float32, (size,))
            for name, size in zip(("row_biases", "col_biases"), shape, strict=True)
        )
        biases = Biases(float(archive["mean"]), (row_biases, col_biases))
    options = {name: each for name, each in header.get("options", {}).items() if name in _OPTIONS}
    state = ModelState(
        ids,
        (rows, cols),
        _read_progress(archive, shape),
        counts,
        names and tuple(names),
        best,
        biases,
        header.get("damping"),
    )
    return WALSCheckpoint(state, (row_shards, col_shards), objective, options)


def _read_ids(archive: NpzFile, side: int) -> IdTable:
    name = f"{SIDES[side]}_ids"
    ids = pa.concat_arrays(pa.ipc.open_stream(archive[name].tobytes()).read_all()["id"].chunks)
    ids.validate(full=True)
    plain = ids.storage if isinstance(ids, pa.ExtensionArray) else ids
    # Arrow can sort some types that it cannot compare, and those go unchecked.
    with contextlib.suppress(pa.ArrowNotImplementedError):
        if ids.null_count or pc.less(plain[:-1], plain[1:]).false_count:
            raise ValueError(f"{name} do not ascend")
    return IdTable(ids)


def _read_factors(archive: NpzFile, names: Sequence[str], shape: _Shape) -> np.ndarray:
    parts, name = [archive[name] for name in names], names[0].removesuffix("_shard_0")
    factors = parts[0] if len(parts) == 1 else np.concatenate(parts)
    _require(name, factors, np.float32, shape)
    if not np.isfinite([factors.min(), factors.max()]).all():
        raise ValueError(f"{name} are not finite")
    return factors


def _read_progress(archive: NpzFile, shape: tuple[int, int]) -> TrainingProgress:
    """Return the counters of training. Only the number of sweeps must be in the archive.

    `shape` is the model's numbers of rows and columns.
    """

    def array(name: str, dtype: type, *shape: int | None) -> np.ndarray:
        return _require(name, archive[name], dtype, shape)

    def count(name: str) -> int:
        return whole_number(name, int(array(name, np.int64)), 0)

    sweeps, present = count(COMPLETED_SWEEPS), archive.files
    progress = TrainingProgress(sweeps, global_step=sweeps)
    if "global_step" in present:
        progress.global_step = count("global_step")
    if "history" in present:
        progress.history = list(map(tuple, array("history", np.float64, None, 2).tolist()))
    if "penalties" in present:
        progress.penalties = array("penalties", np.float64, 2)
    if "done" in present:
        progress.done = array("done", np.bool_, shape[progress.side])
        progress.sums = array("sums", np.float64, 3)
    if "random_cols" in present:
        progress.random_cols = bool(array("random_cols", np.bool_))
    if "metrics" in present:
        progress.best_sweep = count("best_sweep")
        for sweep, *values in array("metrics", np.float64, None, 1 + len(METRICS)).tolist():
            progress.metrics[int(sweep)] = dict(zip(METRICS, values, strict=True))
    return progress


def _require(name: str, array: np.ndarray, dtype: type, shape: _Shape) -> np.ndarray:
    """Return the array if it has this dtype and shape, in which None is any size."""
    if array.dtype != dtype or not _fits(array.shape, shape):
        raise ValueError(f"{name} is {array.dtype} {array.shape}, not {np.dtype(dtype)} {shape}")
    return array


def _fits(sizes: tuple[int, ...], shape: _Shape) -> bool:
    pairs = zip(shape, sizes, strict=False)
    return len(sizes) == len(shape) and all(wanted in (None, size) for wanted, size in pairs)
