"""Sweeps on a Dask cluster: the fixed side goes to the blocks, and their new factors come back."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
from distributed import as_completed, get_worker

from inputfns.wals.cluster.blocks import BuiltBlock, remote_sides, sending_arrays, workers_of
from inputfns.wals.inputs.batches import unsolved_spans
from inputfns.wals.inputs.input_fn import WALSInputFn
from inputfns.wals.parallelism import limit_threads
from inputfns.wals.solving.objective import Objective
from inputfns.wals.solving.solver import Solver, SolveTotals, Weights, is_exact, take_weights
from inputfns.wals.training.loop import SolvedRows
from inputfns.wals.training.sweeper import finite_gramian, require_finite


class _SolveTask(NamedTuple):
    rows: slice
    block: Any
    first: int  # The block's first row.


class ClusterSweeper:
    """A `Sweeper` whose blocks are on the workers. A sweep is one step.

    Each worker has one job at a time, since Dask would move the blocks of waiting jobs elsewhere.
    """

    def __init__(
        self,
        input_fn: WALSInputFn,
        client: Any,
        factors: tuple[np.ndarray, np.ndarray],
        objective: Objective,
        method: str,
    ) -> None:
        self.factors, self.objective = factors, objective
        self._client, self._method = client, method
        self._sides = remote_sides(input_fn, client)

    def counts(self, side: int) -> np.ndarray:
        return self._sides[side].counts

    def sweep(
        self, side: int, done: np.ndarray, from_zero: bool
    ) -> Generator[SolvedRows, None, None]:
        client, objective = self._client, self.objective
        factors, fixed = self.factors[side], self.factors[1 - side]
        warm = not (from_zero or is_exact(self._method, fixed.shape[1]))
        queues = self._queues(side, done)
        shared = (fixed, finite_gramian(fixed, 1 - side), objective.unobserved_weight)
        with sending_arrays():
            sent = client.submit(
                tuple, [*shared, objective.weights[1 - side], self._method], pure=False
            )
        solvers = {worker: self._submit(worker, _prepare, sent) for worker in queues}
        running: dict[Any, tuple[str, slice]] = {}

        def start(worker: str) -> Any:
            rows, block, first = queues[worker].popleft()
            future = self._submit(
                worker,
                _solve,
                solvers[worker],
                block,
                slice(rows.start - first, rows.stop - first),
                factors[rows] if warm else fixed.shape[1],
                take_weights(objective.weights[side], rows),
                objective.penalties(self.counts(side)[rows], len(fixed)),
            )
            running[future] = worker, rows
            return future

        finished = as_completed([start(worker) for worker in queues])
        for future in finished:
            worker, rows = running.pop(future)
            if queues[worker]:
                finished.add(start(worker))
            solved, totals = future.result()
            require_finite(totals, side)
            factors[rows] = solved
            yield SolvedRows(rows, totals, not running)

    def _submit(self, worker: str, *call: Any) -> Any:
        with sending_arrays():
            return self._client.submit(
                *call, workers=[worker], allow_other_workers=True, pure=False
            )

    def _queues(self, side: int, done: np.ndarray) -> dict[str, deque[_SolveTask]]:
        """Leave each block with a worker that holds it, up to that worker's fair share."""
        blocks, workers = self._sides[side].blocks, workers_of(self._client)
        holders = self._client.who_has([future for _, future in blocks])
        shares: dict[str, list[tuple[slice, Any]]] = {worker: [] for worker in workers}
        strays: list[tuple[slice, Any]] = []
        fair = -(-len(blocks) // len(workers))
        # Blocks with several copies choose last, so that they push no other from its only home.
        for span, future in sorted(blocks, key=lambda each: len(holders.get(each[1].key, ()))):
            homes = [shares[each] for each in holders.get(future.key, ()) if each in shares]
            home = min(homes, key=len, default=strays)
            (home if len(home) < fair else strays).append((span, future))
        for stray in strays:
            min(shares.values(), key=len).append(stray)
        queues = {
            worker: deque(
                _SolveTask(rows, block, span.start)
                for span, block in share
                for rows in unsolved_spans(done, span)
            )
            for worker, share in shares.items()
        }
        return {worker: queue for worker, queue in queues.items() if queue}


def _prepare(arguments: tuple[Any, ...]) -> Solver:
    with limit_threads(get_worker().state.nthreads):
        return Solver(*arguments)


def _solve(
    solver: Solver, built: BuiltBlock, rows: slice, start: Any, weights: Weights, penalties: Weights
) -> tuple[np.ndarray, SolveTotals]:
    """`start` is the rows' factors, or the dimension to start from zero."""
    block = built[0].slice(rows.start, rows.stop)
    factors = (
        np.zeros((block.shape[0], start), np.float32) if isinstance(start, int) else start.copy()
    )
    with limit_threads(get_worker().state.nthreads):
        return factors, solver.solve(block, factors, weights, penalties)
