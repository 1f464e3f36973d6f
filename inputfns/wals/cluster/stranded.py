"""Frees the tasks that Dask's scheduler would leave waiting for a dead worker.

A task of ours prefers one worker, and allows any other. If it becomes ready while no worker can
run, because all are paused or restarting, the scheduler sets it aside. It then offers it only to
the preferred worker. If that one has died, training would wait for ever. The plugin here offers
such tasks to the running workers, and touches no task that is bound to a worker.
"""

from __future__ import annotations

import uuid

from distributed import Scheduler, SchedulerPlugin
from tornado.ioloop import PeriodicCallback


class StrandedTasks(SchedulerPlugin):
    """Looks for such tasks once a second, for as long as the scheduler lives."""

    name, idempotent = "inputfns-stranded-tasks", True

    async def start(self, scheduler: Scheduler) -> None:
        def free() -> None:
            keys = [task.key for task in scheduler.unrunnable if task.loose_restrictions]
            if keys and scheduler.running:
                scheduler.transitions(dict.fromkeys(keys, "processing"), uuid.uuid4().hex)

        # The scheduler stops its periodic callbacks when it closes.
        scheduler.periodic_callbacks[self.name] = callback = PeriodicCallback(free, 1000)
        callback.start()
