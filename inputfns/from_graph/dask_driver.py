"""The driver's side of a fit on a Dask cluster. It sees weights and counts, and never a row.

A fit calls `distribute`, `train` and `close`, in that order. The driver reaches a trainer only
through functions that run on its Dask worker, and polls it for the messages that `trainer_main.py`
lists. All trainers hold the same weights, so only the first sends them. The driver alone writes to
`model_dir`, so the machines need no shared files.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
import pickle
import sys
import time
import uuid
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from distributed import Client, Future

from inputfns.estimator.checkpoints import latest_checkpoint
from inputfns.estimator.run_config import RunConfig
from inputfns.estimator.run_stats import RunSummary
from inputfns.from_graph.columns import Placeholder, row_count, rows_between, shard_arrays
from inputfns.from_graph.dask_worker import (
    TrainerProcess,
    call_trainer,
    close_trainer,
    open_trainer,
)
from inputfns.from_graph.serialization import save_weights
from inputfns.from_graph.training import Job, planned
from inputfns.pipeline.order.plan import Plan
from inputfns.pipeline.order.windows import Slices
from inputfns.shards.persisting import ShardPlan
from inputfns.support.progress import progress_bar

_CHECK_SECONDS = 0.5  # How often a wait for tasks checks that the workers are still there.
_STALL_TIMEOUT = 600  # The longest wait for a first worker, or for any trainer's message.
_GRACE_SECONDS = 5  # How long the other trainers have to report, once one has failed.


class DaskTrainers:
    """A trainer on each worker that gets rows, until `close`.

    It uses at most `most` workers. `distribute` may drop some again if there are few rows, but
    `close` ends the trainers of them all.
    """

    def __init__(self, client: Client, most: int) -> None:
        self._client, self._fit_id = client, uuid.uuid4().hex
        client.wait_for_workers(1, timeout=_STALL_TIMEOUT)
        # Both hold addresses of Dask workers. `_opened` has all on which a trainer is started, and
        # `_workers` has those that train, in the order of their ranks.
        self._opened = self._workers = sorted(client.nthreads())[:most]

    def distribute(
        self, shards: ShardPlan, placeholders: list[Placeholder], batch_size: int, epochs: int
    ) -> Plan:
        """Count the rows, send each trainer its share of them, and return the plan of the fit.

        Shares are cut by rows. With shards of 37 and 3 rows, the first of two trainers gets the
        first 20 rows, and the second gets the other 17 and the second shard.
        """
        client = self._client
        addresses = self._gather([self._submit(each, open_trainer) for each in self._workers])
        # The "host:port" of each trainer's TensorFlow server, by its Dask worker.
        self._addresses = dict(zip(self._workers, addresses, strict=True))
        arrays = [
            client.submit(shard_arrays, shard, name, placeholders, pure=False)
            for shard, name in zip(client.compute(shards.parts), shards.names, strict=True)
        ]
        # The shards end to end, so that a share of all the rows can be cut into stretches of
        # shards.
        all_rows = Slices.whole(self._gather(client.map(row_count, arrays)))
        plan = planned(all_rows.rows, batch_size, epochs, len(self._workers))
        self._workers = self._workers[: plan.workers]
        stored = []
        for rank, worker in enumerate(self._workers):
            share = plan.share(rank, epoch=0)
            for number, start, stop in all_rows.between(share.start, share.stop):
                rows = client.submit(rows_between, arrays[number], start, stop)
                stored.append(self._call(worker, TrainerProcess.store, rows, number, placeholders))
        self._gather(stored)
        return plan

    def train(self, job: Job, config: RunConfig, validate: Callable[[int], None]) -> RunSummary:
        """Run the job, and write the first trainer's weights and summaries to `model_dir`.

        `validate` is called with the global step after each epoch's checkpoint. Once a trainer has
        failed, the others get a few seconds to report, so that the error can name the real cause.
        The result has the rows of all the trainers, and the longest time and wait of any.
        """
        if latest_checkpoint(config.model_dir) is None:
            save_weights(job.step.graph.initial_weights(job.weights), 0, config)
        self._start(job)
        steps = job.plan.total_steps or 0
        done: dict[str, RunSummary] = {}
        failures: dict[str, tuple[str, object]] = {}
        last_message = time.monotonic()
        with progress_bar(steps, "step", "Training") as bar:
            while busy := [each for each in self._workers if each not in done | failures]:
                messages = self._gather([self._call(each, TrainerProcess.poll) for each in busy])
                for worker, (kind, value) in zip(busy, map(pickle.loads, messages), strict=True):
                    if kind == "quiet":
                        continue
                    if kind == "steps":
                        bar.update(max(value - bar.n, 0))
                    elif kind == "epoch":
                        step, weights = value
                        save_weights(weights, step, config)
                        validate(step)
                    elif kind == "events":
                        _write(value, config.model_dir)
                    elif kind == "done":
                        done[worker] = value
                    else:
                        failures[worker] = kind, value
                    last_message = time.monotonic()
                if failures and time.monotonic() - last_message > _GRACE_SECONDS:
                    break
                if time.monotonic() - last_message > _STALL_TIMEOUT:
                    raise TimeoutError(
                        f"The trainers on {busy} took no step in {_STALL_TIMEOUT} s. Check that "
                        "the workers can reach each other on any port."
                    )
            if failures:
                self._check_workers()
                raise _cause(failures)
            bar.update(steps - bar.n)
        summaries = done.values()
        summary = RunSummary(
            steps,
            sum(part.rows or 0 for part in summaries),
            max(part.seconds for part in summaries),
            max(part.input_wait for part in summaries),
            job.plan.rows,
        )
        print(summary, file=sys.stderr)
        return summary

    def close(self) -> None:
        """End the trainers, and delete their rows."""
        with contextlib.suppress(OSError):  # Without the cluster, they end by themselves.
            if alive := [each for each in self._opened if each in self._client.nthreads()]:
                self._client.run(close_trainer, self._fit_id, workers=alive, on_error="ignore")

    def _start(self, job: Job) -> None:
        """Send each trainer the job, the addresses of all the trainers, and its own rank."""
        addresses = [self._addresses[worker] for worker in self._workers]
        [sent] = self._client.scatter([pickle.dumps(job)], hash=False)
        ranks = enumerate(self._workers)
        self._gather(
            [self._call(w, TrainerProcess.train, sent, addresses, rank) for rank, w in ranks]
        )

    def _call(self, worker: str, method: Callable[..., object], *args: object) -> Future:
        """Return the future of a `TrainerProcess` method, called on this worker's trainer."""
        return self._submit(worker, call_trainer, method, *args)

    def _submit(self, worker: str, task: Callable[..., object], *args: object) -> Future:
        """Return the future of `task`, run on this worker with the fit's id and then `args`."""
        options = {"workers": [worker], "pure": False, "priority": 10}
        return self._client.submit(task, self._fit_id, *args, **options)

    def _gather(self, futures: list[Future]) -> list[Any]:
        """Return the results, or raise if a worker is gone, for which Dask would wait for ever.

        Dask's own `timeout=` cancels a fetch midway, which can break the client's next one.
        """
        gathering = self._client.gather(futures, asynchronous=True)
        results = asyncio.run_coroutine_threadsafe(gathering, self._client.loop.asyncio_loop)
        try:
            while not concurrent.futures.wait([results], _CHECK_SECONDS).done:
                self._check_workers()
        except BaseException:
            self._client.cancel(futures)
            raise
        return results.result()

    def _check_workers(self) -> None:
        if gone := sorted(set(self._workers) - set(self._client.nthreads())):
            raise RuntimeError(
                f"The Dask worker {gone[0]} died or left in the middle of fit. "
                "Call fit again to go on from the last checkpoint."
            )


def _write(files: dict[str, bytes], folder: str) -> None:
    for name, content in files.items():
        with tf.io.gfile.GFile(os.path.join(folder, name), "wb") as file:
            file.write(content)


def _cause(failures: dict[str, tuple[str, object]]) -> Exception:
    """Return the error that best explains the failures, which are `(kind, detail)` by worker.

    One trainer's failure makes the others fail or crash, and it is hard to tell which came first.
    An exception of this package is preferred. Otherwise all the reports are joined, with those of
    crashed trainers last.
    """
    if errors := [value for _, value in failures.values() if isinstance(value, Exception)]:
        # All trainers see a loss diverge, but only the one with the bad batch can name it.
        return max(errors, key=lambda error: getattr(error, "cause", "") == "input")
    reports = [
        f"The trainer on the Dask worker {worker} {kind}: {detail}"
        for worker, (kind, detail) in sorted(
            failures.items(), key=lambda each: each[1][0] == "died"
        )
    ]
    return RuntimeError("\n\n".join(reports))
