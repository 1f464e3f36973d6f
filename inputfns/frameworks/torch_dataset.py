"""An input as a PyTorch `IterableDataset` of whole batches.

A `DataLoader` copies its dataset into each of its worker processes, often anew for each epoch. Only
the first worker reads, so the batches are the same for any number of them. The number of the next
pass lies in shared memory, where all the copies see it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import multiprocessing
import threading
from collections.abc import Iterator

import torch

from inputfns.errors import ForkedError
from inputfns.pipeline import callers, numpy_batches
from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.base import Pipeline
from inputfns.pipeline.order.plan import FIRST_RANGE_STEPS
from inputfns.pipeline.positions.growth import Steps, continued, following
from inputfns.pipeline.positions.record import new_record, opened_state, state_of
from inputfns.support.arguments import whole_number
from inputfns.support.nests import Nest
from inputfns.support.processes import OrderedCalls, WorkerPool
from inputfns.support.versioned_json import JsonObject


class TorchBatches(torch.utils.data.IterableDataset):
    """What `InputFn.for_torch` returns. Each iteration over it is a pass, with an order of its own.

    A pass that is dropped within its first 8 batches does not count, so the next one repeats it.

    Attributes:
        record: The resume record of a run that starts afresh.
        restored: The record of an input that `restore` made, or None. Only pass 0 follows it.
        next_pass: The number of the next pass, in memory that the loader's workers share.
    """

    def __init__(self, pipeline: Pipeline, restored: JsonObject | None) -> None:
        assignment = callers.assignment_for(pipeline.options, None, None, None)
        ranks = torch.distributed
        if pipeline.options.shard is True and ranks.is_available() and ranks.is_initialized():
            assignment = dataclasses.replace(
                assignment, worker=ranks.get_rank(), workers=ranks.get_world_size()
            )
        self.pipeline, self.plan = pipeline, pipeline.plan(assignment)
        pipeline.check_data(assignment)
        self.assignment, self.record = assignment, new_record(pipeline, assignment)
        self.restored = restored and self.checked(restored, assignment.start_step)
        self.next_pass = torch.zeros((), dtype=torch.int64).share_memory_()

    def checked(self, record: JsonObject, step: int) -> JsonObject:
        """Return the record to go on with at `step`, or raise if the input no longer fits it."""
        way_out = "leave the state out, to begin at the start of the data"
        return continued(record, self.pipeline, self.assignment, Steps(step, step), way_out)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass, as `DistributedSampler.set_epoch` does."""
        self.next_pass.fill_(whole_number("epoch", epoch, 0))

    def __len__(self) -> int:
        if self.plan is None or self.plan.total_steps is None:
            raise TypeError("a stream, or an input with num_epochs=None, has no length.")
        return self.plan.total_steps

    def __iter__(self) -> Iterator[Nest]:
        worker = torch.utils.data.get_worker_info()
        if worker is not None:
            # The loader's workers are daemons, which Python forbids to start processes, because
            # those might outlive them. Ours end with their parent, so the ban can be lifted.
            multiprocessing.current_process().daemon = False
        return iter(()) if worker is not None and worker.id else _TorchPass(self)


def _batches(pipeline: Pipeline, assignment: Assignment, number: int) -> Iterator[Nest]:
    """Yield the batches of the pass with this number.

    A forked worker cannot parse TFRecords, and raises `ForkedError`. A new process then makes the
    rest of the pass, from the first batch that has not been yielded.
    """
    count = 0
    with contextlib.suppress(ForkedError):
        for batch in numpy_batches.batches(pipeline, assignment, pass_number=number):
            yield batch
            count += 1
        return
    pool = WorkerPool(numpy_batches.NumberedBatches(pipeline, assignment, number), 1, "the input")
    calls = OrderedCalls(pool, pipeline.options.memory_budget, threading.Event())
    with contextlib.closing(pool), contextlib.closing(calls):
        for index in itertools.count(count):
            calls.extend([index])
            if (batch := calls.take()) is None:
                return
            yield batch


class _TorchPass(Iterator[Nest]):
    """One pass over a `TorchBatches`, whose position can be saved and loaded.

    `StatefulDataLoader` asks for the state after every batch, and loads one before the first.

    Attributes:
        _number: The number of this pass, which chooses its order.
        _step: The step of the next batch, counted from the start of the pass.
        _first_step: The step at which this iterator began, or to which a loaded state moved it.
    """

    def __init__(self, dataset: TorchBatches) -> None:
        self._dataset, number = dataset, int(dataset.next_pass)
        is_first = number == 0
        record = (is_first and dataset.restored) or dataset.record
        self._begin(number, record, dataset.assignment.start_step if is_first else 0)

    def _begin(self, number: int, record: JsonObject, step: int) -> None:
        """Start the pass with this number at `step`, in the order that the record names."""
        self._number, self._step, self._first_step = number, step, step
        # The record is kept as text, since the loader would compare a dict key by key at each step.
        self._record_text = json.dumps(record)
        assignment: Assignment = following(
            record, dataclasses.replace(self._dataset.assignment, start_step=step)
        )
        self._batches = _batches(self._dataset.pipeline, assignment, number)

    def __next__(self) -> Nest:
        batch = next(self._batches, None)
        self._step += batch is not None
        # A pass counts once it has ended, or has given more than 8 batches. A mere look at the
        # first few must not change the next order, since only one rank might take that look.
        if batch is None or self._step == self._first_step + FIRST_RANGE_STEPS + 1:
            self._dataset.next_pass.fill_(self._number + 1)
        if batch is None:
            raise StopIteration
        return batch

    def state_dict(self) -> JsonObject:
        return state_of({}, self._step) | {"input": self._record_text, "pass": self._number}

    def load_state_dict(self, state: JsonObject) -> None:
        before, step = opened_state(state | {"input": json.loads(state["input"])})
        record = self._dataset.checked(before, step)
        self._begin(state["pass"], record, step)
        self._dataset.next_pass.fill_(self._number + 1)
