"""The file in which a chief tells the evaluator, and later runs, how training stands.

It holds {"format": 1, "state": "running" | "ended" | "failed", "written": a time that only has to
change, "checkpoint": a checkpoint's name, "steps": [each trainer's steps in that checkpoint]}.
"""

from __future__ import annotations

import json
import os
import threading
import time
from typing import Any

import tensorflow as tf

from inputfns.errors import InputError
from inputfns.estimator.distributed.membership import Heartbeat
from inputfns.estimator.run_config import RunConfig
from inputfns.tensors.resume import store_json

_FILE, _FORMAT = "inputfns-cluster.json", 1
_FIELDS = {"format": int, "state": str, "checkpoint": str, "steps": list}
_WRITES_IN_A_TIMEOUT = 10


def read_record(model_dir: str) -> dict[str, Any]:
    """Return the record, which is blank if no cluster has trained here."""
    path = os.path.join(model_dir, _FILE)
    if not tf.io.gfile.exists(path):
        return {"format": _FORMAT, "state": "", "checkpoint": "", "steps": []}
    try:
        with tf.io.gfile.GFile(path) as file:
            record = json.load(file)
        if record["format"] > _FORMAT:
            problem = "was written by a newer inputfns. Upgrade"
        elif all(isinstance(record[name], kind) for name, kind in _FIELDS.items()):
            return record | {"steps": [int(each) for each in record["steps"]]}
        else:
            raise TypeError
    except (ValueError, KeyError, TypeError):
        problem = "is damaged. Put it back"
    raise InputError(f"{path} {problem}, or delete it to resume each trainer at the mean step.")


def lone_step(model_dir: str, checkpoint: str | None) -> int | None:
    """Return the steps of its data that a lone trainer is to skip, if a cluster trained before it.

    The global step would not do, since it counts the steps of all that cluster's trainers.
    """
    record = read_record(model_dir)
    if not record["steps"]:
        return None
    if checkpoint is None:  # Training starts over, and the counts must not outlive their model.
        store_json(os.path.join(model_dir, _FILE), record | {"checkpoint": "", "steps": []})
    return _steps_in(record, checkpoint, 1)[0]


def _steps_in(record: dict[str, Any], checkpoint: str | None, trainers: int) -> list[int]:
    if checkpoint is None:
        return [0] * trainers
    steps, noted = record["steps"], record["checkpoint"]
    if steps and noted == os.path.basename(checkpoint):
        return steps if len(steps) == trainers else [min(steps)] * trainers
    now = int(tf.train.load_variable(checkpoint, "global_step"))
    then = noted.rpartition("-")[2]  # A checkpoint's name ends in its global step.
    if steps and then.isdecimal() and int(then) <= now:
        return [min(steps) + (now - int(then)) // trainers] * trainers
    return [now // trainers] * trainers


class Recorder:
    """Keeps the record fresh while the chief is in its `with` block."""

    def __init__(self, config: RunConfig) -> None:
        self._folder, self._lock = config.model_dir, threading.Lock()
        self._record = read_record(config.model_dir)
        self._pulse = Heartbeat(self._write, config.cluster_timeout_secs / _WRITES_IN_A_TIMEOUT)

    def __enter__(self) -> Recorder:
        self._write(state="running")
        self._pulse.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._pulse.stop()
        self._write(state="ended" if kind is None else "failed")

    def note_steps(self, checkpoint: str, steps: list[int]) -> None:
        self._write(checkpoint=os.path.basename(checkpoint), steps=steps)

    def steps_in(self, checkpoint: str | None, trainers: int) -> list[int]:
        """Return how many steps of its data each trainer is to skip."""
        return _steps_in(self._record, checkpoint, trainers)

    def _write(self, **changes: Any) -> None:
        with self._lock:
            self._record |= {**changes, "written": time.time()}
            store_json(os.path.join(self._folder, _FILE), self._record)
