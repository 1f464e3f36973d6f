"""What training and evaluation need from an input. `adapter_for` chooses the implementation."""

from __future__ import annotations

import abc
from collections.abc import Generator
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from inputfns.errors import InputError
from inputfns.wals.matrices.csr import CSRBlock
from inputfns.wals.matrices.entries import EntryTable
from inputfns.wals.matrices.ids import Ids
from inputfns.wals.matrices.matrix import Matrix

Positions: TypeAlias = np.ndarray | slice


class RowBatch(NamedTuple):
    """Whole rows of one side: row i of `block` is row `rows[i]`."""

    side: int
    rows: Positions
    block: CSRBlock
    ends_step: bool = True  # A step may take several of these.
    projection_weights: np.ndarray | None = None


RowBatches: TypeAlias = Generator[RowBatch, None, None]


class EndOfInput(Exception):
    """The input ran out in mid-sweep, and is not to be read again."""


class SweepReader(Protocol):
    is_endless: bool  # Whether it is certain that the input never runs out.

    def sweep(self, side: int, done: np.ndarray) -> RowBatches:
        """Yield the rows of a side that `done` does not mark. The caller marks each batch's."""

    def counts(self, side: int) -> np.ndarray:
        """Return the number of entries in each row of a side, after a sweep of the other."""


class InputAdapter(abc.ABC):
    """An input_fn, as one model reads it."""

    @abc.abstractmethod
    def initial_ids(self) -> Ids:
        """Return the ids that the model stores at its first fit."""

    @abc.abstractmethod
    def positions(self, model_ids: Ids, side: int) -> Positions:
        """Return where the input's rows on one side lie in the model."""

    @abc.abstractmethod
    def open_sweeps(self, repeat: bool) -> AbstractContextManager[SweepReader]:
        """Start to read for training. `repeat` begins the input again whenever it ends."""

    @abc.abstractmethod
    def eval_batches(self, model_ids: Ids, one_pass: bool, skip_unknown: bool) -> RowBatches:
        """Yield batches whose rows and columns are the model's positions."""

    @abc.abstractmethod
    def projection_batches(self, model_ids: Ids) -> RowBatches:
        """Yield batches whose columns are the model's positions. Their rows may be new."""

    def for_cluster(self) -> tuple[Matrix, EntryTable | None]:
        """Return what Dask workers build their blocks from."""
        raise InputError(
            "with a client, workers read the input and a step is a whole sweep.",
            "Pass a wals_input_fn without batch_size.",
        )
