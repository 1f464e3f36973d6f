"""Reads past evaluations back from their event files."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable

import tensorflow as tf


def event_files(folder: str) -> list[str]:
    """Return the event files in a folder, which need not exist yet."""
    names = tf.io.gfile.listdir(folder) if tf.io.gfile.isdir(folder) else []
    return [os.path.join(folder, name) for name in names if ".tfevents." in name]


def read_history(paths: Iterable[str]) -> dict[int, dict[str, float]]:
    """Return the scalar metrics by rising global step. A later value replaces an earlier one."""
    records = [each for path in paths for each in _scalars(path, tf.io.gfile.stat(path).length)]
    history: dict[int, dict[str, float]] = {}
    for step, _, name, value in sorted(records):
        history.setdefault(step, {})[name] = value
    return history


@functools.lru_cache(maxsize=4096)
def _scalars(path: str, size: int) -> list[tuple[int, float, str, float]]:
    """Event files only grow, so one of the same `size` need not be read again."""
    records = []
    with contextlib.suppress(tf.errors.DataLossError):  # Its writer is mid-record, or was killed.
        for event in tf.compat.v1.train.summary_iterator(path):
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    records.append((event.step, event.wall_time, value.tag, value.simple_value))
    return records
