"""Sweeps on a Dask cluster: the fixed side goes to the blocks, and their new factors come back."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from distributed import Client, Future, as_completed, get_worker

from inputfns.wals.cluster.blocks import BuiltBlock, RemoteSide, submit_to, workers_of
from inputfns.wals.inputs.matrix_adapter import unsolved_spans
from inputfns.wals.parallelism import limit_threads
from inputfns.wals.solving.objective import Weights
from inputfns.wals.solving.solver import Solver, SolveTotals, is_exact
from inputfns.wals.training.sweeper import SolvedRows, Sweep, Sweeper, require_finite

_Task = tuple[slice, Future, int]  # The rows to solve, their block, and the block's first row.


@dataclass(eq=False)
class ClusterSweeper(Sweeper):
    """A `Sweeper` whose blocks are on the workers. A sweep is one step.

    Each worker has one task at a time, since Dask would move the blocks of waiting tasks elsewhere.
    """

    client: Client
    sides: Sequence[RemoteSide]

    def counts(self, side: int) -> np.ndarray:
        return self.sides[side].counts

    def sweep(self, side: int, done: np.ndarray, from_zero: bool) -> Sweep:
        client, factors = self.client, self.factors[side]
        warm = not (from_zero or is_exact(self.method, factors.shape[1]))
        queues = self._queues(side, done)
        sent = submit_to(client, None, tuple, list(self._solver_arguments(side)))
        solvers = {worker: submit_to(client, worker, _make_solver, sent) for worker in queues}
        running: dict[Future, tuple[str, slice]] = {}

        def start(worker: str) -> Future:
            rows, block, first = queues[worker].popleft()
            part = slice(rows.start - first, rows.stop - first)
            init = factors[rows] if warm else factors.shape[1]
            weights = self._row_weights(side, rows, self.counts(side)[rows])
            future = submit_to(client, worker, _solve, solvers[worker], block, part, init, *weights)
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

    def _queues(self, side: int, done: np.ndarray) -> dict[str, deque[_Task]]:
        """Leave each block with a worker that holds it, up to that worker's fair share."""
        blocks, workers = self.sides[side].blocks, workers_of(self.client)
        holders = self.client.who_has([future for _, future in blocks])
        shares: dict[str, list[tuple[slice, Future]]] = {worker: [] for worker in workers}
        unplaced: list[tuple[slice, Future]] = []
        fair = -(-len(blocks) // len(workers))
        # Blocks with several copies choose last, so that they displace none from its only worker.
        for span, future in sorted(blocks, key=lambda each: len(holders.get(each[1].key, ()))):
            holding = [shares[each] for each in holders.get(future.key, ()) if each in shares]
            share = min(holding, key=len, default=unplaced)
            (share if len(share) < fair else unplaced).append((span, future))
        for block in unplaced:
            min(shares.values(), key=len).append(block)
        queues: dict[str, deque[_Task]] = {}
        for worker, share in shares.items():
            for span, future in share:
                for rows in unsolved_spans(done, span):
                    queues.setdefault(worker, deque()).append((rows, future, span.start))
        return queues


def _make_solver(arguments: tuple) -> Solver:
    with limit_threads(get_worker().state.nthreads):
        return Solver(*arguments)


def _solve(
    solver: Solver, built: BuiltBlock, rows: slice, init: np.ndarray | int, *weights: Weights
) -> tuple[np.ndarray, SolveTotals]:
    """`init` is the rows' factors, or the dimension to start from zero."""
    block = built[0].slice(rows.start, rows.stop)
    factors = np.zeros((block.shape[0], init), np.float32) if isinstance(init, int) else init.copy()
    with limit_threads(get_worker().state.nthreads):
        return factors, solver.solve(block, factors, *weights)
