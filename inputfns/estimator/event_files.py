"""Writes the event files that TensorBoard reads, and reads evaluations back from them.

Each evaluation writes a file of its own, and so does each training run of a chief or a lone
process. The early stopping hooks and `BestExporter` read the evaluations back, perhaps while
another process is still writing them. So a file that ends in the middle of a record is no error.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

FileWriter: TypeAlias = tf.compat.v1.summary.FileWriter


def event_writer(folder: str) -> FileWriter:
    """Return a writer on a new event file, for a `with` block. Call it with a default graph."""
    # TensorFlow names the file by the second, and would overwrite that of a short earlier call.
    return FileWriter(folder, filename_suffix=f".{time.time_ns()}")


def write_values(writer: FileWriter, values: Mapping[str, object], step: int) -> None:
    """Write each value under its name, as of the global step `step`.

    Numbers become scalars, arrays become tensors, and strings become text. Bytes that hold a
    serialized summary are unpacked, under the tags "NAME/0", "NAME/1" and so on. Dicts, lists and
    tuples are left out.
    """
    summary = tf.compat.v1.Summary()
    for tag, value in values.items():
        if isinstance(value, bytes) and (parts := _parsed_summary(value)):
            for index, part in enumerate(parts):
                part.tag = f"{tag}/{index}"
            summary.value.extend(parts)
        elif isinstance(value, Mapping | list | tuple):
            continue
        elif (array := np.asarray(value)).ndim == 0 and array.dtype.kind in "biuf":
            summary.value.add(tag=tag, simple_value=float(array))
        elif isinstance(value, str | bytes | np.ndarray):
            entry = summary.value.add(tag=tag, tensor=tf.make_tensor_proto(value))
            if entry.tensor.dtype == tf.string.as_datatype_enum:
                entry.metadata.plugin_data.plugin_name = "text"
    writer.add_summary(summary, step)


def _parsed_summary(value: bytes) -> Iterable[tf.compat.v1.Summary.Value] | None:
    try:
        return tf.compat.v1.Summary.FromString(value).value
    except DecodeError:
        return None


def event_files(folder: str) -> list[str]:
    """Return the event files in a folder, which need not exist yet."""
    names = tf.io.gfile.listdir(folder) if tf.io.gfile.isdir(folder) else []
    return [os.path.join(folder, name) for name in names if ".tfevents." in name]


def read_history(paths: Iterable[str]) -> dict[int, dict[str, float]]:
    """Return the scalar metrics in these event files, by rising global step and then by name.

    If a metric has several values for one step, the one that was written last counts.
    """
    records = [each for path in paths for each in _scalars(path, tf.io.gfile.stat(path).length)]
    history: dict[int, dict[str, float]] = {}
    for step, _, name, value in sorted(records):
        history.setdefault(step, {})[name] = value
    return history


@functools.lru_cache(maxsize=4096)
def _scalars(path: str, size: int) -> list[tuple[int, float, str, float]]:
    """Return `(step, wall time, name, value)` for each scalar in an event file.

    `size` serves only as a part of the cache's key. Event files only grow, so one that has the same
    size need not be read again.
    """
    records = []
    with contextlib.suppress(tf.errors.DataLossError):  # Its writer is mid-record, or was killed.
        for event in tf.compat.v1.train.summary_iterator(path):
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    records.append((event.step, event.wall_time, value.tag, value.simple_value))
    return records
