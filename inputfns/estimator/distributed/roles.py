"""Runs this process's role in the training of a TF_CONFIG cluster."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
import warnings
from collections.abc import Callable

import tensorflow as tf

from inputfns.errors import InputError
from inputfns.estimator.checkpoints import latest_checkpoint
from inputfns.estimator.distributed.cluster_hook import TABLE, ClusterHook
from inputfns.estimator.distributed.membership import Membership, Phase, backoff
from inputfns.estimator.distributed.record import RecordWriter
from inputfns.estimator.model import ModelBuilder, ModelGraph
from inputfns.estimator.run_config import RunConfig, with_attributes
from inputfns.estimator.run_stats import RunSummary
from inputfns.estimator.spec import ModeKeys

TrainingLoop = Callable[[ModelGraph, ClusterHook], RunSummary]

# By address. TensorFlow cannot stop a server, so one serves all the calls of a process.
_servers: dict[str, tf.distribute.Server] = {}
_calls: collections.Counter[str] = collections.Counter()


def check_role(config: RunConfig) -> None:
    """Raise unless this process can take part in training."""
    if config.task_type == "evaluator":
        raise InputError(
            "TF_CONFIG makes this process an evaluator, which does not train.",
            "Call train_and_evaluate, which gives each process its role.",
        )
    if config.task_type not in ("chief", "master", "worker", "ps"):
        raise InputError(
            f"TF_CONFIG makes this process a {config.task_type!r}, which does not train.",
            'List it under "worker", or give it work of its own.',
        )
    if config.num_worker_replicas > 1 and not config.num_ps_replicas:
        raise InputError(
            f"TF_CONFIG has {config.num_worker_replicas} trainers and no parameter server, so "
            "each would train a model of its own.",
            'Add a "ps" job.',
        )


def train(builder: ModelBuilder, input_fn: Callable[..., object], loop: TrainingLoop) -> RunSummary:
    """Serve variables until training ends, or run the loop on this trainer's model."""
    config = builder.config
    call = _start_server(config)
    members = Membership(config, TABLE, config.cluster_timeout_secs)
    final_phase = None
    try:
        if config.task_type == "ps":
            for _ in backoff():
                members.read()
                if members.chief(call).has_reached(call, Phase.DONE):
                    return RunSummary()
        if members.own.has_reached(call, Phase.DONE):
            members.chief(call)  # Raises if that training failed.
            warnings.warn(
                f"The parameter servers say that {members.name} has finished this training before, "
                "so it takes no step. To train anew, restart them too.",
                stacklevel=3,
            )
            return RunSummary()
        if members.own.call < call:
            members.publish(call=call, phase=Phase.STARTING, last_step=0)
        # A worker that fails publishes nothing, so that it can be started again.
        final_phase = Phase.FAILED if config.is_chief else None
        with RecordWriter(config) if config.is_chief else contextlib.nullcontext() as recorder:
            summary = RunSummary()
            if config.is_chief or _await_chief(members, call, config):
                summary = _train(builder, input_fn, loop, ClusterHook(members, call, recorder))
        final_phase = Phase.DONE
        return summary
    finally:
        members.close(final_phase)


def _train(
    builder: ModelBuilder, input_fn: Callable[..., object], loop: TrainingLoop, hook: ClusterHook
) -> RunSummary:
    config = builder.config
    checkpoint = latest_checkpoint(config.model_dir)
    setter = tf.compat.v1.train.replica_device_setter(
        ps_tasks=config.num_ps_replicas,
        worker_device=f"/job:{config.task_type}/task:{config.task_id}",
    )
    config = with_attributes(
        config, device_fn=config.device_fn or setter, trainer_step=hook.first_step(checkpoint)
    )
    warm_start = builder.warm_start if hook.initializes else None
    builder = dataclasses.replace(builder, config=config, warm_start=warm_start)
    return loop(builder.build(input_fn, ModeKeys.TRAIN, checkpoint), hook)


def _await_chief(members: Membership, call: int, config: RunConfig) -> bool:
    """Wait until the variables are ready, and return whether training is still on."""
    started, limit = time.monotonic(), config.session_creation_timeout_secs
    for _ in backoff():
        members.read()
        if (chief := members.chief(call)).has_reached(call, Phase.WORKING):
            break
        if limit is not None and time.monotonic() - started > limit:
            raise TimeoutError(
                f"The chief has not begun to train within {limit:g} s. See its output, or raise "
                "the RunConfig's session_creation_timeout_secs."
            )
    return not chief.has_reached(call, Phase.STOPPING)


def _start_server(config: RunConfig) -> int:
    """Start this task's server unless it runs, and return which call this is, from 1."""
    cluster, job, index = config.cluster_spec, config.task_type, config.task_id
    address = cluster.task_address(job, index)
    if address not in _servers:
        try:
            _servers[address] = tf.distribute.Server(
                cluster, job, index, protocol="grpc", config=config.session_config
            )
        except tf.errors.OpError as error:
            raise InputError(
                f"{job} {index} cannot start its server at {address}: {error.message}.",
                "Free that port, and start no tf.distribute.Server yourself.",
            ) from error
    _calls[address] += 1
    return _calls[address]
