"""What an iteration of WALS costs on a cluster. Run it for a table of large cases.

`wals_cluster.py` checks it. Each side is cut into the fewest blocks that fit a worker's memory. A
block touches a fixed row unless all of that row's entries fall into other blocks, and takes what it
touches from its peers. Every row is taken to have the mean number of entries, which overstates the
traffic of real data, where most have few.
"""

from __future__ import annotations

from typing import NamedTuple

from inputfns.wals.cluster.blocks import TASK_SHARE, block_count


class Machines(NamedTuple):
    workers: int
    threads: int
    memory: float  # Bytes, for each worker.
    bandwidth: float  # Bytes a second that a worker takes in.
    solving: float  # Seconds of one thread, for an entry in an iteration.
    joining: float  # Bytes a second at which a worker joins the rows that it has fetched.
    task: float = 0.001  # Seconds of the scheduler, for each task.


class Cost(NamedTuple):
    blocks: tuple[int, ...]  # Of the rows, and of the columns.
    received: float  # Bytes, by each worker.
    traffic: float
    tasks: float
    seconds: float


def iteration(entries: float, shape: tuple[int, int], dimension: int, on: Machines) -> Cost:
    sides, room = (shape, shape[::-1]), TASK_SHARE * on.memory
    blocks = [block_count(int(entries), *side, dimension, on.workers, room) for side in sides]
    needed = 0.0
    for count, (_, fixed) in zip(blocks, sides, strict=True):
        touched = fixed * (1 - (1 - 1 / count) ** (entries / fixed))
        needed += 4 * dimension * touched * count / on.workers
    received = needed * (1 - 1 / on.workers)
    tasks = 2 * blocks[0] * blocks[1] + 7 * sum(blocks) + 10
    seconds = on.solving * entries / (on.workers * on.threads)
    seconds += needed / on.joining + received / on.bandwidth + on.task * tasks
    return Cost(tuple(blocks), received, received * on.workers, tasks, seconds)


def main() -> None:
    print("Dimension 64. A worker has 16 threads, 256 GB and 10 Gbit/s.")
    print("entries  workers  blocks      GB received  GB in all  tasks    seconds")
    for entries, shape, counts in [
        (1e9, (10**7, 10**6), (1, 4, 16)),
        (1e11, (10**8, 10**7), (16, 64, 128)),
    ]:
        for workers in counts:
            cost = iteration(entries, shape, 64, Machines(workers, 16, 256e9, 1.25e9, 80e-9, 2e9))
            figures = f"{cost.received / 1e9:11.1f} {cost.traffic / 1e9:10.0f} {cost.tasks:6.0f}"
            print(f"{entries:<8.0e} {workers:7}  {cost.blocks!s:11} {figures} {cost.seconds:10.1f}")


if __name__ == "__main__":
    main()
