"""The driver's side of a fit on a Dask cluster. It sees weights and counts, and never a row."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
import pickle
import time
import uuid
import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from inputfns.estimator.run_stats import RunSummary
from inputfns.from_graph import dask_worker
from inputfns.from_graph.columns import Port
from inputfns.from_graph.serialization import Weights
from inputfns.from_graph.training import Job
from inputfns.shards.persisting import ShardPlan
from inputfns.support.progress import progress_bar

_CHECK_SECONDS = 0.5
_STALLED_SECONDS = 600
_LAST_WORDS_SECONDS = 5


class Trainers:
    """A trainer on each worker that gets rows, until `close`."""

    def __init__(self, client: Any, shards: int) -> None:
        self._client, self._fit = client, uuid.uuid4().hex
        client.wait_for_workers(1, timeout=_STALLED_SECONDS)
        self._opened = self._workers = sorted(client.nthreads())[:shards]

    def deal(self, layout: ShardPlan, ports: list[Port]) -> list[int]:
        """Deal the shards to the workers in turn, and return each trainer's row count."""
        workers = self._workers
        self._results([self._submit(each, dask_worker.open_host, self._fit) for each in workers])
        stored = [
            self._submit(
                workers[at % len(workers)], dask_worker.store, self._fit, *named, ports, at
            )
            for at, named in enumerate(
                zip(self._client.compute(layout.parts), layout.names, strict=True)
            )
        ]
        counts = self._results(stored)
        rows = {worker: sum(counts[at :: len(workers)]) for at, worker in enumerate(workers)}
        self._workers = [worker for worker in workers if rows[worker]]
        return [rows[worker] for worker in self._workers]

    def train(
        self, job: Job, model_dir: str, after_epoch: Callable[[int, Weights], None]
    ) -> RunSummary:
        """Run the job to its end, and copy the first trainer's summaries to `model_dir`."""
        self._start(job)
        steps = job.epochs * job.steps_per_epoch
        done: dict[str, RunSummary] = {}
        failures: dict[str, Any] = {}
        heard = failed = time.monotonic()
        with progress_bar(steps, "step", "Training") as bar:
            while asked := [each for each in self._workers if each not in done | failures]:
                news = self._results([self._submit(w, dask_worker.news, self._fit) for w in asked])
                for worker, (kind, value) in zip(asked, map(pickle.loads, news), strict=True):
                    if kind == "steps":
                        bar.update(max(value - bar.n, 0))
                    elif kind == "epoch":
                        after_epoch(*value)
                    elif kind == "events":
                        _write(value, model_dir)
                    elif kind == "done":
                        done[worker] = value
                    elif kind != "quiet":
                        failures[worker], failed = (kind, value), time.monotonic()
                    heard = heard if kind == "quiet" else time.monotonic()
                if failures and time.monotonic() - max(failed, heard) > _LAST_WORDS_SECONDS:
                    break
                if time.monotonic() - heard > _STALLED_SECONDS:
                    raise TimeoutError(
                        f"The trainers on {asked} took no step in {_STALLED_SECONDS} s. Check that "
                        "the workers can reach each other on any port."
                    )
            if failures:
                self._check_workers()
                raise _cause(failures)
            bar.update(steps - bar.n)
        runs = done.values()
        return RunSummary(
            steps,
            sum(run.rows or 0 for run in runs),
            max(run.seconds for run in runs),
            max(run.input_wait for run in runs),
            sum(job.rows),
        )

    def close(self) -> None:
        """End the trainers, and delete their rows."""
        with contextlib.suppress(OSError):  # Without the cluster, they end by themselves.
            if alive := [each for each in self._opened if each in self._client.nthreads()]:
                self._client.run(
                    dask_worker.close_host, self._fit, workers=alive, on_error="ignore"
                )

    def _start(self, job: Job) -> None:
        workers = self._workers
        addresses = self._results(
            [self._submit(w, dask_worker.address, self._fit) for w in workers]
        )
        if len(addresses) > 1 and all(map(_is_loopback, addresses)):
            warnings.warn(
                "The Dask workers listen on loopback alone, but TensorFlow opens each trainer's "
                "port on all interfaces, without authentication. Whoever reaches it can run code "
                "as you. Block incoming connections with a firewall, or train on one worker.",
                stacklevel=1,
            )
        [sent] = self._client.scatter([pickle.dumps(job)], hash=False)
        self._results(
            [
                self._submit(worker, dask_worker.start, self._fit, sent, addresses, rank)
                for rank, worker in enumerate(workers)
            ]
        )

    def _submit(self, worker: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._client.submit(function, *arguments, workers=[worker], pure=False, priority=10)

    def _results(self, futures: list[Any]) -> list[Any]:
        """Dask would wait for ever for a worker that is gone, also to fetch a result from it.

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


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    return host in ("localhost", "::1") or host.startswith("127.")


def _write(files: dict[str, bytes], folder: str) -> None:
    for name, content in files.items():
        with tf.io.gfile.GFile(os.path.join(folder, name), "wb") as file:
            file.write(content)


def _cause(failures: dict[str, Any]) -> Exception:
    """One trainer's failure makes the others fail or crash, and the first is hard to tell."""
    if errors := [value for _, value in failures.values() if isinstance(value, Exception)]:
        # All trainers see a loss diverge, but only the one with the bad batch can name it.
        return max(errors, key=lambda error: getattr(error, "cause", "") == "input")
    stories = [
        f"The trainer on the Dask worker {worker} {kind}: {story}"
        for worker, (kind, story) in sorted(failures.items(), key=lambda each: each[1][0] == "died")
    ]
    return RuntimeError("\n\n".join(stories))
