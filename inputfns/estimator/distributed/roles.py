"""Plays this process's role in a TF_CONFIG cluster: it serves variables, or it trains.

Every process but the evaluator must call `train` equally often, and the calls are numbered from 1.
Within one call, the chief goes through these phases of `membership.py`. A worker publishes only the
first and the last.

1. STARTING. The chief initializes or restores the variables, while the workers wait.
2. WORKING, which the chief publishes with its limit on steps. All train at their own pace.
3. STOPPING, which the chief publishes to end training for all.
4. DONE. The chief waits until every worker is done, and then saves the last checkpoint. The
   parameter servers return once the chief is done.

The statuses and each trainer's count of steps live on the parameter servers. So a trainer that is
killed and started again finds them, and rejoins the same call.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable

import tensorflow as tf

from inputfns.errors import InputError
from inputfns.estimator.checkpoints import latest_checkpoint
from inputfns.estimator.distributed.membership import (
    RESTART,
    Membership,
    Phase,
    SharedTable,
    backoff,
)
from inputfns.estimator.distributed.orders import shared_orders
from inputfns.estimator.distributed.record import RecordWriter, steps_in
from inputfns.estimator.distributed.servers import new_server
from inputfns.estimator.hooks.checkpoints import SaveCheckpointsHook, training_savers
from inputfns.estimator.hooks.steps import StepTracker
from inputfns.estimator.model import ModelBuilder, ModelGraph
from inputfns.estimator.run_config import RunConfig, with_attributes
from inputfns.estimator.run_stats import RunSummary
from inputfns.estimator.spec import ModeKeys
from inputfns.support.threads import start_thread
from inputfns.support.user_warnings import warn

TrainingLoop = Callable[[ModelGraph, "ClusterHook"], RunSummary]

_TABLE = "training"
_CLOSE_TIMEOUT = 5  # In seconds.

# This process's servers, and how often each has been used by `train`, both by address.
# TensorFlow cannot stop a server, so one serves all the calls of a process.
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
    """Take part in one call of `train` on the cluster, and return what this process did.

    A parameter server only waits until the chief is done. A trainer builds its model and runs
    `loop` on it, unless the call turns out to be over already. A process that does not run `loop`
    returns an empty summary.
    """
    config = builder.config
    address = _start_server(config)
    members = Membership(config, _TABLE, config.cluster_timeout_secs)
    # The call counts only now: one that reached no parameter server is unknown to the others.
    _calls[address] += 1
    # `final_phase` is what this process publishes as it leaves. None publishes nothing.
    call, final_phase = _calls[address], None
    try:
        if config.task_type == "ps":
            for _ in backoff():
                members.read()
                if members.chief(call).has_reached(call, Phase.DONE):
                    return RunSummary()
        if members.own.has_reached(call, Phase.DONE):
            members.chief(call)  # Raises if that training failed.
            warn(
                f"The parameter servers say that {members.name} has finished this training before, "
                "so it takes no step. To train anew, restart them too."
            )
            return RunSummary()
        # A trainer that rejoins this call keeps the status that it had.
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
    """Build this trainer's model, with its variables on the parameter servers, and run `loop`.

    The config that the input_fn sees carries the trainers' counts of steps, to resume from.
    """
    config = builder.config
    checkpoint = latest_checkpoint(config.model_dir)
    setter = tf.compat.v1.train.replica_device_setter(
        ps_tasks=config.num_ps_replicas,
        worker_device=f"/job:{config.task_type}/task:{config.task_id}",
    )
    own_step, all_steps = hook.first_steps(checkpoint)
    config = with_attributes(
        config, device_fn=config.device_fn or setter, trainer_step=own_step, trainer_steps=all_steps
    )
    warm_start = builder.warm_start if hook.initializes else None
    builder = dataclasses.replace(builder, config=config, warm_start=warm_start)
    model = builder.build(input_fn, ModeKeys.TRAIN, checkpoint)
    hook.require_the_chiefs_data(model)
    return loop(model, hook)


def _await_chief(members: Membership, call: int, config: RunConfig) -> bool:
    """Wait until the chief has set the variables, and return whether training is still on.

    `call` is the number of this call of `train`.
    """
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


def _start_server(config: RunConfig) -> str:
    """Start this task's server unless it runs, and return its address."""
    cluster, job, index = config.cluster_spec, config.task_type, config.task_id
    address = cluster.task_address(job, index)
    if address not in _servers:
        try:
            _servers[address] = new_server(cluster, job, index, config=config.session_config)
        except tf.errors.OpError as error:
            raise InputError(
                f"{job} {index} cannot start its server at {address}: {error.message}.",
                "Free that port, and start no tf.distribute.Server yourself.",
            ) from error
    return address


class ClusterHook(tf.compat.v1.train.SessionRunHook):
    """Coordinates this trainer with the others during one call of `train`.

    It is both a hook, which comes right after `StepTracker`, and the creator of the session. The
    training loop calls `attach` while it builds the graph, `start` once the session is open,
    `should_stop` before each step, and `stop_workers` after the last, unless its data ran out.

    Attributes:
        initializes: Whether this process sets the variables. That is true of a chief, unless it is
            rejoining a call in which it has set them already.
    """

    def __init__(self, members: Membership, call: int, recorder: RecordWriter | None) -> None:
        """`recorder` is None on a worker, which is how the methods tell it from the chief."""
        self._members, self._call, self._recorder = members, call, recorder
        # The keys of the trainers' counts of steps in the shared table, the chief's first.
        self._keys = [f"{name}/steps" for name in members.statuses]
        self._own_key = f"{members.name}/steps"
        self._created = False  # Whether `create_session` has been called.
        self.initializes = recorder is not None and not members.own.has_reached(call, Phase.WORKING)

    def first_steps(self, checkpoint: str | None) -> tuple[int, tuple[int, ...]]:
        """Return how many steps this trainer has taken before, and how many each one has.

        If this is the chief and it initializes the variables, it writes the counts that belong to
        the checkpoint. Every trainer reads the counts from the first parameter server.
        """
        if self.initializes and self._recorder is not None:
            counts = steps_in(self._recorder.record, checkpoint, len(self._keys))
            self._members.table.write(dict(zip(self._keys, counts, strict=True)))
        own_steps, *all_steps = self._members.table.read([self._own_key, *self._keys])
        return own_steps, tuple(all_steps)

    def require_the_chiefs_data(self, model: ModelGraph) -> None:
        """Raise if a sharded input differs from the chief's in its rows or their order.

        Trainers take their shards of one order, so all must agree on it. The chief writes its
        digests to the shared table. A digest of 0 means that it wrote none, and is not compared.
        """
        for position, (name, digests) in enumerate(shared_orders(model.graph)):
            keys = {aspect: f"input/{self._call}/{position}/{aspect}" for aspect in digests}
            if self.initializes:
                self._members.table.write({keys[aspect]: digests[aspect] for aspect in keys})
            chief_digests = self._members.table.read(list(keys.values()))
            for aspect, digest in zip(keys, chief_digests, strict=True):
                if digest and digest != digests[aspect]:
                    raise InputError(
                        f"{self._members.name} and the chief differ in {aspect} of {name}, so "
                        "their shards would lose some rows and repeat others.",
                        "Give every trainer the same files and options, and sort a query by a "
                        "unique column. If each has data of its own, pass shard=False.",
                    )

    def attach(
        self, model: ModelGraph, steps: StepTracker, saver: SaveCheckpointsHook | None
    ) -> None:
        """Count each step on the parameter server, and record the counts with each checkpoint.

        `steps` is the loop's tracker. `saver` is its hook that saves, or None if it has none, as on
        a worker.
        """
        self._model, self._steps, self._saver = model, steps, saver
        with tf.device(None), tf.device("/job:ps/task:0/cpu:0"):
            table, keys = SharedTable(_TABLE), [self._own_key]
            with tf.control_dependencies(steps.whole_step):
                count = table.insert(keys, table.look_up(keys) + 1)
        steps.also_run(count)
        if self._recorder is not None:
            for graph_saver in training_savers(model):
                graph_saver.save = self._with_record(graph_saver.save, self._recorder)

    def create_session(self) -> tf.compat.v1.Session:
        """Return a session on the cluster, as a `SessionCreator` does, but only once.

        A `MonitoredSession` asks again when it has lost its session. That is refused, because a new
        session would restart the input.
        """
        if self._created:
            raise ConnectionError(
                f"{self._members.name} lost its session with the parameter servers. {RESTART} "
                "Training then goes on from the last checkpoint."
            )
        self._created = True
        config, v1 = self._model.config, tf.compat.v1
        settings = v1.ConfigProto()
        settings.CopyFrom(config.session_config)
        if not settings.device_filters:  # Otherwise a session needs every worker to be up.
            own_task = f"/job:{config.task_type}/task:{config.task_id}"
            settings.device_filters.extend(["/job:ps", own_task])
        creator_arguments = self._model.spec.scaffold, config.master, settings
        if self.initializes:
            creator = v1.train.ChiefSessionCreator(*creator_arguments, None, self._model.checkpoint)
        else:
            creator = v1.train.WorkerSessionCreator(*creator_arguments, self._members.timeout)
        return _with_close_timeout(creator.create_session())

    def after_create_session(self, session: tf.compat.v1.Session, coord: object) -> None:
        """Adopt the limit on steps that the chief published, so that all stop at the same one."""
        if not self.initializes:
            self._steps.last_step = self._members.chief(self._call).last_step or None

    def start(self) -> None:
        """Let the workers begin, once all the chief's hooks have seen the session."""
        if self.initializes:
            self._members.publish(phase=Phase.WORKING, last_step=self._steps.last_step or 0)

    def should_stop(self) -> bool:
        """Return whether the limit on steps is reached, or the chief has ended training."""
        self._members.check()
        stopped = self._members.chief(self._call).has_reached(self._call, Phase.STOPPING)
        return stopped or self._steps.is_at_limit

    def stop_workers(self) -> None:
        """On the chief, tell all workers to stop. On a worker, do nothing.

        The loop skips this when the chief's own data runs out, since the workers may have more.
        """
        if self._recorder is not None:
            self._members.publish(phase=Phase.STOPPING)

    def end(self, session: tf.compat.v1.Session) -> None:
        """On the chief, wait for every worker's last step, and save on schedule meanwhile.

        If all the workers that are still busy have timed out, it saves what they did and raises.
        """
        if self._recorder is None:
            return
        for _ in backoff():
            _, *workers = self._members.read().items()
            busy = [name for name, each in workers if not each.has_reached(self._call, Phase.DONE)]
            self._steps.refresh(session)
            if not busy:
                break
            all_timed_out = self._members.timed_out(busy) == busy
            if self._saver is not None and self._saver.save_if_due(session, now=all_timed_out):
                self.stop_workers()
            if all_timed_out:
                raise TimeoutError(
                    f"Training is unfinished: {', '.join(busy)} showed no life for "
                    f"{self._members.timeout:g} s. {RESTART} Next time, start a lost worker again "
                    "sooner, or raise the RunConfig's cluster_timeout_secs."
                )

    def _counts(self) -> list[int]:
        return self._members.table.read(self._keys)

    def _with_record(self, save: Callable[..., str], recorder: RecordWriter) -> Callable[..., str]:
        """Return a saver's `save`, wrapped so that it also records each trainer's steps."""

        def save_and_record(*args: object, **kwargs: object) -> str:
            counts = self._counts()  # Read first: a step during the save is repeated, not lost.
            checkpoint = save(*args, **kwargs)
            recorder.record_steps(checkpoint, counts)
            return checkpoint

        return save_and_record


def _with_close_timeout(session: tf.compat.v1.Session) -> tf.compat.v1.Session:
    """Return the session, changed so that its `close` waits a few seconds at most.

    Closing a session waits for each parameter server, even a dead one.
    """

    def close() -> None:
        del session.close  # This uncovers the class's own method.
        start_thread("close", session.close).join(_CLOSE_TIMEOUT)

    session.close = close
    return session
