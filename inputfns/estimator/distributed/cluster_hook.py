"""One trainer's part in asynchronous training: when it starts and stops, and its count of steps."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from inputfns.estimator.distributed.membership import (
    DONE,
    FAILED,
    RESTART,
    STOPPING,
    WORKING,
    Membership,
    Status,
    look_up,
    pauses,
    shared_table,
)
from inputfns.estimator.distributed.record import RecordWriter
from inputfns.estimator.hooks.checkpoints import SaveCheckpointsHook, training_savers
from inputfns.estimator.hooks.steps import StepTracker
from inputfns.estimator.model import ModelGraph

TABLE = "training"
_CLOSE_SECONDS = 5
_PATIENCE = "or raise the RunConfig's cluster_timeout_secs."


def chief_status(roll: Membership, turn: int) -> Status:
    """Return the chief's status as last read, or raise if it has failed or fallen silent."""
    name, status = next(iter(roll.statuses.items()))
    if (status.turn, status.phase) == (turn, FAILED):
        raise RuntimeError(f"{name} failed, so training has ended. See its output. {RESTART}")
    if not status.has_reached(turn, DONE) and roll.silent([name]):
        raise TimeoutError(
            f"{name} has shown no life for {roll.timeout:g} s. Check that it runs, {_PATIENCE}"
        )
    return status


class ClusterHook(tf.compat.v1.train.SessionRunHook):
    """Keeps this trainer in step with the others. As a hook, it comes right after `StepTracker`.

    Attributes:
        leads: Whether this process gives the variables their values: a chief, unless it rejoins.
    """

    def __init__(self, roll: Membership, turn: int, recorder: RecordWriter | None) -> None:
        """Only the chief has a recorder."""
        self._roll, self._turn, self._recorder = roll, turn, recorder
        self._keys = [f"{name}/steps" for name in roll.statuses]
        self._own_key = f"{roll.me}/steps"
        self._created = False
        self.leads = recorder is not None and not roll.own.has_reached(turn, WORKING)

    def first_step(self, checkpoint: str | None) -> int:
        """Return how many steps this trainer has taken before."""
        if self.leads and self._recorder is not None:
            counts = self._recorder.steps_in(checkpoint, len(self._keys))
            self._roll.board.write(dict(zip(self._keys, counts, strict=True)))
        return self._roll.board.read([self._own_key])[0]

    def attach(
        self, model: ModelGraph, steps: StepTracker, saver: SaveCheckpointsHook | None
    ) -> None:
        """Count each step on the parameter server, and note the counts with each checkpoint."""
        self._model, self._steps, self._saver = model, steps, saver
        with tf.device(None), tf.device("/job:ps/task:0/cpu:0"):
            table = shared_table(TABLE)
            with tf.control_dependencies(steps.whole_step):
                count = tf.raw_ops.LookupTableInsertV2(
                    table_handle=table,
                    keys=[self._own_key],
                    values=look_up(table, [self._own_key]) + 1,
                )
        steps.also_run(count)
        if self._recorder is not None:
            for each in training_savers(model):
                each.save = self._noted(each.save, self._recorder)

    def create_session(self) -> Any:
        """Serve as the session's creator. To recover would start the input over, so it does not."""
        if self._created:
            raise ConnectionError(
                f"{self._roll.me} lost its session with the parameter servers. {RESTART} "
                "Training then goes on from the last checkpoint."
            )
        self._created = True
        config, v1 = self._model.config, tf.compat.v1
        settings = v1.ConfigProto()
        settings.CopyFrom(config.session_config)
        if not settings.device_filters:  # Otherwise a session needs every worker to be up.
            own_task = f"/job:{config.task_type}/task:{config.task_id}"
            settings.device_filters.extend(["/job:ps", own_task])
        shared = self._model.spec.scaffold, config.master, settings
        if self.leads:
            checkpoint = self._model.checkpoint
            creator = v1.train.ChiefSessionCreator(*shared, None, checkpoint)
        else:
            creator = v1.train.WorkerSessionCreator(*shared, self._roll.timeout)
        return _closing_promptly(creator.create_session())

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self.leads:
            self._uncounted = self._steps.step - sum(self._counts())
            self._first_step = self._steps.step
        else:
            self._steps.last_step = chief_status(self._roll, self._turn).last_step or None

    def start(self) -> None:
        """Let the workers begin, once all the chief's hooks have seen the session."""
        if self.leads:
            self._roll.say(phase=WORKING, last_step=self._steps.last_step or 0)

    def should_stop(self) -> bool:
        """Return whether the limit on steps is reached, or the chief has ended training."""
        self._roll.check()
        stopped = chief_status(self._roll, self._turn).has_reached(self._turn, STOPPING)
        return stopped or self._steps.is_at_limit

    def stop_workers(self) -> None:
        """Have a chief end training for all. The end of its own data is no reason to."""
        if self._recorder is not None:
            self._roll.say(phase=STOPPING)

    def end(self, session: Any) -> None:
        """The chief waits for every worker's last step, and saves on schedule meanwhile."""
        if self._recorder is None:
            return
        for _ in pauses():
            _, *workers = self._roll.read().items()
            busy = [name for name, each in workers if not each.has_reached(self._turn, DONE)]
            self._steps.refresh(session)
            if not busy:
                break
            is_hopeless = self._roll.silent(busy) == busy
            if self._saver is not None and self._saver.save_if_due(session, now=is_hopeless):
                self.stop_workers()
            if is_hopeless:
                raise TimeoutError(
                    f"Training is unfinished: {', '.join(busy)} showed no life for "
                    f"{self._roll.timeout:g} s. {RESTART} Next time, start a lost worker again "
                    f"sooner, {_PATIENCE}"
                )
        if self.leads:
            # An increment that does not wait for the batch also counts the run that finds none.
            counted = self._uncounted + sum(self._counts())
            surplus = self._steps.step - counted
            if 0 < surplus <= len(self._keys) and surplus < counted - self._first_step:
                self._steps.set_step(session, counted)

    def _counts(self) -> list[int]:
        return self._roll.board.read(self._keys)

    def _noted(self, save: Callable[..., Any], recorder: RecordWriter) -> Callable[..., Any]:
        def noted_save(*args: Any, **kwargs: Any) -> Any:
            counts = self._counts()  # Read first: a step during the save is repeated, not lost.
            checkpoint = save(*args, **kwargs)
            recorder.note_steps(checkpoint, counts)
            return checkpoint

        return noted_save


def _closing_promptly(session: Any) -> Any:
    """Closing a session waits for each parameter server, even a dead one. Leave that behind."""

    def close() -> None:
        del session.close
        closer = threading.Thread(target=session.close, name="inputfns-close", daemon=True)
        closer.start()
        closer.join(_CLOSE_SECONDS)

    session.close = close
    return session
