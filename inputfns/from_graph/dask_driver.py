"""The driver's side of a fit on a Dask cluster. It sees weights and counts, and never a row."""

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
from inputfns.from_graph.columns import Placeholder
from inputfns.from_graph.dask_worker import (
    TrainerProcess,
    call_trainer,
    close_trainer,
    open_trainer,
)
from inputfns.from_graph.serialization import save_weights
from inputfns.from_graph.training import Job
from inputfns.shards.persisting import ShardPlan
from inputfns.support.progress import progress_bar

_CHECK_SECONDS = 0.5
_STALL_TIMEOUT = 600
_GRACE_SECONDS = 5  # How long the other trainers have to report, once one has failed.


class DaskTrainers:
    """A trainer on each worker that gets rows, until `close`."""

    def __init__(self, client: Client, shards: int) -> None:
        self._client, self._fit_id = client, uuid.uuid4().hex
        client.wait_for_workers(1, timeout=_STALL_TIMEOUT)
        self._opened = self._workers = sorted(client.nthreads())[:shards]

    def distribute(self, shards: ShardPlan, placeholders: list[Placeholder]) -> list[int]:
        """Give the shards to the workers in turn, and return each trainer's row count."""
        workers = self._workers
        addresses = self._gather([self._submit(each, open_trainer) for each in workers])
        self._addresses = dict(zip(workers, addresses, strict=True))
        named = zip(self._client.compute(shards.parts), shards.names, strict=True)
        stored = [
            self._call(workers[at % len(workers)], TrainerProcess.store, *each, at, placeholders)
            for at, each in enumerate(named)
        ]
        counts = self._gather(stored)
        rows = {worker: sum(counts[at :: len(workers)]) for at, worker in enumerate(workers)}
        self._workers = [worker for worker in workers if rows[worker]]
        return [rows[worker] for worker in self._workers]

    def train(self, job: Job, config: RunConfig, validate: Callable[[int], None]) -> RunSummary:
        """Run the job, and write the first trainer's weights and summaries to `model_dir`."""
        if latest_checkpoint(config.model_dir) is None:
            save_weights(job.step.graph.initial_weights(job.weights), 0, config)
        self._start(job)
        steps = job.epochs * job.steps_per_epoch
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
        runs = done.values()
        summary = RunSummary(
            steps,
            sum(run.rows or 0 for run in runs),
            max(run.seconds for run in runs),
            max(run.input_wait for run in runs),
            sum(job.rows),
        )
        print(summary, file=sys.stderr)
        return summary

    def close(self) -> None:
        """End the trainers, and delete their rows."""
        with contextlib.suppress(OSError):  # Without the cluster, they end by themselves.
            if alive := [each for each in self._opened if each in self._client.nthreads()]:
                self._client.run(close_trainer, self._fit_id, workers=alive, on_error="ignore")

    def _start(self, job: Job) -> None:
        addresses = [self._addresses[worker] for worker in self._workers]
        [sent] = self._client.scatter([pickle.dumps(job)], hash=False)
        ranks = enumerate(self._workers)
        self._gather([self._call(w, TrainerProcess.train, sent, addresses, at) for at, w in ranks])

    def _call(self, worker: str, method: Callable[..., object], *args: object) -> Future:
        return self._submit(worker, call_trainer, method, *args)

    def _submit(self, worker: str, task: Callable[..., object], *args: object) -> Future:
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
    """One trainer's failure makes the others fail or crash, and the first is hard to tell."""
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
