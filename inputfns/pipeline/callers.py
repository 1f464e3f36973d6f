"""Works out from the caller which shard to read.

An input function may be called with a `tf.distribute.InputContext`, with an Estimator's `mode` and
`config`, or with nothing. This module turns each of those into an `Assignment`. It reads the
objects by their attributes, so it need not import TensorFlow.
"""

from __future__ import annotations

from collections.abc import Sized
from typing import Any, Protocol

from inputfns.errors import InputError
from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.options import Options
from inputfns.support.user_warnings import warn

HAND_ON = (
    "Pass the input_fn itself to the Estimator, or hand both on: "
    "lambda mode, config: fn(mode=mode, config=config)."
)


class Config(Protocol):
    """Our `RunConfig`, or `tf.estimator`'s. Its cluster and task are read too, if it has them."""

    @property
    def model_dir(self) -> str | None: ...


def is_training(mode: str | None) -> bool:
    return mode in (None, "train")


def assignment_for(
    options: Options, input_context: Any, mode: str | None, config: Config | None
) -> Assignment:
    """Return the caller's assignment.

    The option `shard` decides if it is given, then the input context, and then the config's
    cluster. The cluster counts only in training, so that an evaluation sees all the rows.
    """
    worker, workers, replicas = 0, 1, 1
    if input_context is not None:
        if not hasattr(input_context, "num_input_pipelines"):
            raise InputError(
                "the first argument of an input_fn is a tf.distribute.InputContext, not "
                f"{type(input_context).__name__}.",
                "To change options, use fn.replace(...).",
            )
        worker, workers = input_context.input_pipeline_id, input_context.num_input_pipelines
        replicas = max(input_context.num_replicas_in_sync // workers, 1)
    elif config is not None and is_training(mode):
        worker, workers = _place_in_cluster(config)
    if options.shard is not True:
        worker, workers = options.shard or (0, 1)
    return Assignment(
        worker,
        workers,
        replicas,
        options.start_step,
        in_lanes=is_training(mode),
        in_buckets=mode != "infer",
    )


def check_batch_size(options: Options, config: Config | None, params: object) -> None:
    """Warn if a `TPUEstimator` tells its model_fn another batch size than the input has."""
    if hasattr(config, "tpu_config") and isinstance(params, dict):
        size = params.get("batch_size", options.batch_size)
        if size != options.batch_size:
            warn(
                f"TPUEstimator expects batches of {size} rows, but the input has "
                f"{options.batch_size}. Pass fn.replace(batch_size={size})."
            )


def steps_at_a_time(config: Config | None) -> int:
    """Return how far the global step moves when every trainer takes one step.

    With parameter servers, each trainer advances it alone.
    """
    return _place_in_cluster(config)[1] if "ps" in _jobs_of(config) else 1


def _jobs_of(config: Config | None) -> dict[str, Sized]:
    cluster: Any = getattr(config, "cluster_spec", None)
    return cluster.as_dict() if hasattr(cluster, "as_dict") else dict(cluster or {})


def _place_in_cluster(config: Config | None) -> tuple[int, int]:
    """Return this task's index among the trainers, and their count. Any other task gets (0, 1).

    The task index will not do, because the chief trains too and shares its index with worker 0.
    With a chief and two workers, the chief gets (0, 3) and worker 0 gets (1, 3).
    """
    jobs = _jobs_of(config)
    trainers = [
        (job, index)
        for job in ("chief", "master", "worker")
        for index in range(len(jobs.get(job, ())))
    ]
    me = getattr(config, "task_type", None), getattr(config, "task_id", None)
    return (trainers.index(me), len(trainers)) if me in trainers else (0, 1)
