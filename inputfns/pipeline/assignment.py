"""What a caller asks of a pass: which worker it is, and at which training step it begins.

The options belong to an input, whereas an `Assignment` belongs to one use of it. `callers.py` makes
one, and the code that resumes a run adds what the record says. It is immutable, and is handed down
to the feed, so one pipeline can serve several callers at once.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from inputfns.pipeline.options import Options
from inputfns.sources.base import BaseSource
from inputfns.support.processes import IdlePools

MOST_BLOCK_BATCHES = 1024


class FileSet(NamedTuple):
    """The part of a run that reads one set of files. See `positions/growth.py`."""

    first_step: int
    first_epoch: int
    epochs: int | None
    """How many epochs the set lasts. None for the last set, which lasts to the end of the run."""
    shuffle: tuple[int, ...]
    """The set's shuffle, as in the field `mixing` of a resume record."""
    files: frozenset[int] | None
    """The files' numbers among the source's files. None stands for all of them."""
    earlier_epochs: int = 0
    """For the last set, how many of `num_epochs` lie before it."""


@dataclasses.dataclass(frozen=True)
class Assignment:
    """Which of the workers the caller is, where it begins, and in what form it wants the rows."""

    worker: int = 0
    workers: int = 1
    replicas: int = 1
    """How many replicas each worker feeds. A training step is one batch for each."""
    start_step: int = 0
    salt: int = 0
    """Mixed into the seed, so that training that goes on without `resume` gets a new order."""
    in_lanes: bool = True
    """Whether the option `lanes` applies. It would put predictions out of order."""
    in_buckets: bool = True
    """Whether the option `bucket_by` applies. It too would put predictions out of order."""
    recorded_shuffle: tuple[int, ...] | None = None
    """The shuffle that a resume record names, if the run goes on from one."""
    recorded_pattern: int | None = None
    """The version of a mix's pattern that a resume record names, if the run goes on from one."""
    file_sets: tuple[FileSet, ...] = ()
    """If the data has changed since the run began, the sets of files from `start_step` on."""
    first_epoch: int = 0
    """The number of the first pass's first epoch, which keys its shuffle and its random draws."""
    for_keras: bool = False
    """Whether the weights come third, and make up for filler in Keras's mean loss."""
    is_peek: bool = False
    """Whether only the first rows are looked at, so that nothing is worth keeping."""
    unparsed: BaseSource | None = None
    """The source's records, to be delivered in place of its columns, for the caller to parse."""
    idle_pools: IdlePools | None = dataclasses.field(default=None, compare=False)
    """Where worker processes wait for the caller's next pass, if it may make one."""

    def epoch_of(self, pass_number: int, options: Options) -> int:
        """Return the number of a pass's first epoch.

        With `num_epochs=3`, pass 0 has the epochs 0 to 2 and pass 1 begins at 3, so it is shuffled
        anew.
        """
        return self.first_epoch + pass_number * (options.num_epochs or 1)

    def lanes(self, options: Options) -> int:
        """Return the number of lanes of all workers together. By default each worker has one."""
        return (options.lanes if self.in_lanes else None) or self.workers
