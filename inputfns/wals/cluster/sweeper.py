"""Sweeps on a cluster. A block gets from its peers just the fixed rows that it touches.

`ClusterSweeper` runs in the user's process, which hands out tasks, and from a sweep gets back only
sums. It holds a future for each block's factors, and one for their Gramian. The functions below it
run on the workers. They never change their inputs, since Dask may run a task again after a worker
is lost.

"Rows" are those of the side in question, whether that is the matrix's rows or its columns.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from distributed import Client, Future, as_completed

from inputfns.wals.cluster import ranking
from inputfns.wals.cluster.blocks import RemoteSide, WorkerBlock
from inputfns.wals.cluster.factors import RemoteFactors, on_workers
from inputfns.wals.cluster.tasks import held, submit, tree_sum, workers_of
from inputfns.wals.kernels.dense import aligned
from inputfns.wals.matrices.ids import COLS, ROWS
from inputfns.wals.solving.basis import Basis
from inputfns.wals.solving.biases import Biases, bias_sums, residuals
from inputfns.wals.solving.objective import Objective, Rest, gramian, penalty, take_weights
from inputfns.wals.solving.solver import Solver, SolveTotals, basis_for, is_exact
from inputfns.wals.training.factors import BothFactors, read
from inputfns.wals.training.loop import SolvedRows, Sweep, Sweeper, is_lent, require_finite


class ClusterSweeper(Sweeper):
    """Solves the sides of one matrix on a cluster.

    A whole sweep is one training step. Each worker solves one block at a time, which bounds its
    memory.
    """

    def __init__(
        self,
        factors: BothFactors,
        objective: Objective,
        method: str,
        client: Client,
        sides: Sequence[RemoteSide],
        rest: tuple[Rest, Rest],
    ) -> None:
        """Put the `factors` on the workers that hold the blocks of `sides`.

        `rest` stands for each side's rows that the model has and the matrix lacks. `_futures` and
        `_gramians` then have, for each side, a future for each block, and `_spans` has the blocks'
        rows. `_objective` is a future of `objective`, for the tasks.
        """
        self.rest = rest
        self._client, self._sides, self._dimension = client, sides, factors[ROWS].shape[1]
        self._spans = [[each.span for each in side.blocks] for side in sides]
        self._is_exact, self._objective = is_exact(method, self._dimension), held(client, objective)
        self.objective, self._method = objective, method
        self._start_from(self.snapshot(factors))

    @property
    def factors(self) -> tuple[RemoteFactors, RemoteFactors]:
        rows, cols = map(RemoteFactors.of, self._futures, self._spans, [self._dimension] * 2)
        return rows, cols

    def counts(self, side: int) -> np.ndarray:
        return self._sides[side].counts

    def bias_sums(self, side: int, expected: np.ndarray) -> np.ndarray:
        """Return the `bias_sums` of a side's rows. `expected` has a value for each fixed row."""
        shared, blocks = (
            held(self._client, expected),
            [each.block for each in self._sides[side].blocks],
        )
        return np.hstack(
            self._client.gather(self._each(_bias_sums, blocks, self._homes(side), shared))
        )

    def with_biases(self, factors: BothFactors) -> BothFactors:
        """Return the factors with two more columns that carry the biases, if there are any."""
        if (biases := self.biases) is None:
            return factors

        def joined(side: int) -> RemoteFactors:
            side_factors, spans = factors[side], self._spans[side]
            assert isinstance(side_factors, RemoteFactors)
            more = biases.added_columns(side, biases.sides[side])
            futures = [
                submit(self._client, home, _joined, future, more=more[span])
                for future, span, home in zip(
                    side_factors.futures, spans, self._homes(side), strict=True
                )
            ]
            return RemoteFactors.of(futures, spans, self._dimension + 2)

        return joined(ROWS), joined(COLS)

    def snapshot(self, factors: BothFactors | None = None) -> tuple[RemoteFactors, RemoteFactors]:
        """Return these factors, put on the workers, or else the current ones.

        Nothing needs to be copied, since a sweep makes new arrays and leaves the old ones alone.
        """
        placed = self.factors if factors is None else self._placed(factors, may_send=True)
        assert placed is not None
        return placed

    def go_on_from(self, saved: BothFactors) -> bool:
        """Have the workers read their factors from a checkpoint, and return whether they could.

        Dask makes lost factors again by repeating the tasks that led to them. After this call, a
        lost worker costs only the sweeps since the checkpoint, and not all.
        """
        placed = self._placed(saved, may_send=False)
        if placed is not None:
            self._start_from(placed)
        return placed is not None

    def top(self, factors: BothFactors, rows: np.ndarray, k: int) -> np.ndarray:
        """Return the `k` best columns for each of `rows`, leaving out the row's own entries.

        The rows are sorted, so that each block ranks those that it holds. The answers are then put
        back in the order of `rows`.
        """
        row_factors, cols = factors
        assert isinstance(row_factors, RemoteFactors) and isinstance(cols, RemoteFactors)
        order, answers = np.argsort(rows), []
        for block, queries, home in zip(
            self._sides[ROWS].blocks, row_factors.futures, self._homes(ROWS), strict=True
        ):
            start, stop = np.searchsorted(rows[order], [block.span.start, block.span.stop])
            block_rows = rows[order[start:stop]] - block.span.start
            seen = submit(self._client, home, ranking.own_entries, block.block, rows=block_rows)
            answers.append(ranking.top_of_block(home, queries, block_rows, cols, k, seen))
        best = np.concatenate([each for each, _ in self._client.gather(answers)])
        return best[np.argsort(order)]

    def sweep(self, side: int, done: np.ndarray, from_zero: bool) -> Sweep:
        """Solve the rows of a side that `done` does not mark, and yield once, at the end.

        The fixed side's Gramian is summed from those of its blocks. For conjugate gradient, each
        fixed block is then turned into the basis once, at its home. Each worker solves its blocks
        one after another, and gets the next when the totals of the last are ready. `from_zero`
        starts conjugate gradient at zero, and not at the current factors.
        """
        client, homes = self._client, [self._homes(each) for each in (ROWS, COLS)]
        solving, fixed = self._futures[side], self._futures[1 - side]
        rest, biases = self.rest[1 - side], held(client, self.biases)
        rest_gramians = [held(client, rest.gramian)] if rest.rows else []
        products = tree_sum(client, [*self._gramians[1 - side], *rest_gramians])
        basis = submit(
            client, None, _basis, products, self._objective, side=1 - side, method=self._method
        )
        # The Gramian's trace is the sum of the fixed factors' squares, which `fixed_penalty` needs.
        self._fixed_squares = submit(client, None, np.trace, products)
        # Large fixed factors are kept only in turned form during the sweep, and turned back after.
        comes_back = not self._is_exact and is_lent(self.factors[1 - side].shape)
        if not self._is_exact:
            fixed = self._each(_turned, fixed, homes[1 - side], basis)
        if comes_back:  # A local sweep does the same, so the factors are rounded alike.
            self._futures[1 - side] = fixed
        # For each worker, the numbers of its blocks that still have rows to solve.
        queues = {home: deque[int]() for home in homes[side]}
        for number, span in enumerate(self._spans[side]):
            queues[homes[side][number]].extend([number] * (not done[span].all()))
        running: dict[Future, str] = {}  # The home of each block under way, by its totals.

        def start(home: str) -> Future:
            """Submit this worker's next block, and return the future of its totals."""
            block = self._sides[side].blocks[number := queues[home].popleft()]
            fixed_parts = self._pieces(1 - side, fixed, homes[1 - side], number)
            rows = np.flatnonzero(~done[block.span]) if done[block.span].any() else None
            inputs = (
                block.block,
                solving[number],
                self._objective,
                products,
                basis,
                biases,
                *fixed_parts,
            )
            settings = {"side": side, "span": block.span, "rows": rows, "from_zero": from_zero}
            solution = submit(
                client, home, _solve, *inputs, num_cols=self.size_of(1 - side), **settings
            )
            solving[number], totals = (
                submit(client, home, _part, solution, which=at) for at in (0, 1)
            )
            self._gramians[side][number] = submit(client, home, gramian, solving[number])
            running[totals] = home
            return totals

        finished, sums = as_completed([start(home) for home in queues if queues[home]]), []
        for future in finished:
            if future.status != "finished":
                future.result()  # It raises the task's error.
            sums.append(future)
            if queues[home := running.pop(future)]:
                finished.add(start(home))
        if comes_back:
            self._futures[1 - side] = self._each(_turned_back, fixed, homes[1 - side], basis)
        require_finite(totals := SolveTotals(*tree_sum(client, sums).result()), side)
        yield SolvedRows(slice(None), totals, True)

    def fixed_penalty(self, side: int) -> float:
        """Return the regularization of `side`, which the last sweep held fixed.

        If all rows have the same coefficient, the sum of squares that the sweep kept is enough.
        Otherwise each block adds up its own rows.
        """
        if not self.objective.regularization_exponent:
            return self.objective.regularization * float(self._fixed_squares.result())
        size, terms = self.size_of(1 - side), []
        for block, factors in zip(self._sides[side].blocks, self._futures[side], strict=True):
            inputs = factors, block.block, self._objective
            terms.append(submit(self._client, None, _penalty, *inputs, num_cols=size))
        return float(tree_sum(self._client, terms).result())

    def _start_from(self, factors: tuple[RemoteFactors, RemoteFactors]) -> None:
        """Take these factors as the current ones, and begin on the Gramian of each block."""
        self._futures = [each.futures for each in factors]
        self._gramians = [
            self._each(gramian, self._futures[side], self._homes(side)) for side in (ROWS, COLS)
        ]

    def _pieces(
        self, side: int, factors: Sequence[Future], homes: Sequence[str], number: int
    ) -> list[Future]:
        """Return the factors of `side` that block `number` of the other side needs.

        `factors` and `homes` have an entry for each block of `side`. The result has a future for
        each of those blocks that has any rows to send. The rows are picked at the sender's home, so
        only they travel. Joined in order, they are the rows that the receiving block lists in
        `touched`.
        """
        parts = []
        for block, whole, home in zip(self._sides[side].blocks, factors, homes, strict=True):
            if block.route_sizes[number] == block.span.stop - block.span.start:
                parts.append(whole)
            elif block.route_sizes[number]:
                parts.append(submit(self._client, home, _routed, whole, block.routes, to=number))
        return parts

    def _each(
        self,
        function: Callable[..., object],
        futures: Sequence[Future],
        homes: Sequence[str],
        *more: Future,
    ) -> list[Future]:
        """Submit `function(future, *more)` at each future's home, and return the new futures."""
        pairs = zip(homes, futures, strict=True)
        return [submit(self._client, home, function, each, *more) for home, each in pairs]

    def _placed(
        self, factors: BothFactors, may_send: bool
    ) -> tuple[RemoteFactors, RemoteFactors] | None:
        """Return both sides' factors at their blocks' homes, or None as `on_workers` does."""
        rows, cols = (
            on_workers(self._client, factors[side], self._spans[side], self._homes(side), may_send)
            for side in (ROWS, COLS)
        )
        return None if rows is None or cols is None else (rows, cols)

    def _homes(self, side: int) -> list[str]:
        """Return the address of the worker that should solve each block of a side.

        A block stays with a worker that holds it, up to that worker's fair share. The blocks that
        are left then go to the workers with the fewest. If worker A holds blocks 0, 1 and 2, and B
        holds block 3, the fair share is two, so block 2 moves to B.
        """
        blocks = [each.block for each in self._sides[side].blocks]
        holders, loads = self._client.who_has(blocks), dict.fromkeys(workers_of(self._client), 0)
        homes, fair = [""] * len(blocks), -(-len(blocks) // len(loads))
        choices = [holders.get(each.key, ()) for each in blocks]
        # Blocks with several copies choose last, so that they displace none from its only worker.
        for is_moved in (False, True):
            for at in sorted(range(len(blocks)), key=lambda at: len(choices[at])):
                free = [
                    each
                    for each in loads
                    if loads[each] < fair and (is_moved or each in choices[at])
                ]
                if free and not homes[at]:
                    homes[at] = min(free, key=loads.__getitem__)
                    loads[homes[at]] += 1
        return homes


def _basis(products: np.ndarray, objective: Objective, side: int, method: str) -> Basis | None:
    """Return the sweep's basis, or None if it is solved exactly.

    `products` is the Gramian of the fixed side, `side`. It is an error if that is not finite.
    """
    require_finite(products, side)
    return basis_for(products, objective, method)


def _turned(factors: np.ndarray, basis: Basis) -> np.ndarray:
    basis.turn_fixed(factors, out := np.empty(factors.shape, np.float32))
    return out


def _turned_back(factors: np.ndarray, basis: Basis) -> np.ndarray:
    basis.turn_fixed_back(factors, out := np.empty(factors.shape, np.float32))
    return out


def _bias_sums(block: WorkerBlock, expected: np.ndarray) -> np.ndarray:
    return bias_sums(block.entries, expected[block.touched])


def _joined(factors: np.ndarray, more: np.ndarray) -> np.ndarray:
    return np.hstack([factors, more])


def _routed(factors: np.ndarray, routes: list[np.ndarray], to: int) -> np.ndarray:
    """Return the rows of a block's factors that block `to` of the other side needs."""
    return factors.take(routes[to], axis=0)


def _part(both: tuple[np.ndarray, np.ndarray], which: int) -> np.ndarray:
    return both[which]


def _penalty(factors: np.ndarray, block: WorkerBlock, objective: Objective, num_cols: int) -> float:
    return penalty(factors, objective.row_regularization(block.entries.counts(), num_cols))


def _solve(
    block: WorkerBlock,
    before: np.ndarray,
    objective: Objective,
    products: np.ndarray,
    basis: Basis | None,
    biases: Biases | None,
    *pieces: np.ndarray,
    side: int,
    span: slice,
    rows: np.ndarray | None,
    from_zero: bool,
    num_cols: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a block's new factors, and its `SolveTotals` as an array.

    `before` has the block's current factors, and `rows` are those to solve, if not all. `pieces`
    join into the fixed factors of `block.touched`, and are already turned if there is a `basis`.
    `products` is the Gramian of the whole fixed side, and `num_cols` that side's size. `span` is
    the block's rows within `side`, whereas `rows` count from the block's first.
    """
    count, dimension = len(block.touched), before.shape[1]
    storage = aligned(max(count, 1), dimension)
    if pieces:
        np.concatenate(pieces, out=storage[:count, :dimension])
    col_weights = take_weights(objective.weights[1 - side], block.touched)
    fixed = storage[:count, :dimension], products, objective.unobserved_weight, col_weights
    method = "exact" if basis is None else "cg"
    solver = Solver(
        *fixed, method, storage=storage, basis=basis, is_turned=True, whole_side=num_cols
    )
    which = slice(None) if rows is None else rows
    entries, factors = block.entries if rows is None else block.entries.take(rows), read(before)
    if biases is not None:
        row_biases = biases.mean + biases.sides[side][span][which]
        entries = residuals(entries, row_biases, biases.sides[1 - side][block.touched])
    solved = factors[which]
    if from_zero:
        solved[:] = 0
    weights = take_weights(take_weights(objective.weights[side], span), which)
    totals = solver.solve(
        entries, solved, weights, objective.row_regularization(entries.counts(), num_cols)
    )
    if rows is not None:
        factors[rows] = solved
    return factors, np.array(totals)
