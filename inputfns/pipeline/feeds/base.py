"""The interface of a feed. One stands at a chain's start, and after a step that is run once.

A feed gives its rows in two ways. `step_rows` yields one worker's rows in the order of a pass, for
batches. `stored_chunks` yields all rows in their stored order, for steps that are run once.

A feed holds no position, so it can serve several passes at once. Other options or demands make a
new feed, through `changed` or `under`, which shares the work that has been done.
"""

from __future__ import annotations

import abc
import contextlib
import copy
import dataclasses
import functools
import math
import threading
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import TYPE_CHECKING

from inputfns.errors import InputError
from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.columns.encoding import Encoder
from inputfns.pipeline.columns.fields import FieldSpec, encoded
from inputfns.pipeline.columns.layout import Naming
from inputfns.pipeline.columns.nullable import Masked
from inputfns.pipeline.options import Options
from inputfns.pipeline.order.plan import Plan
from inputfns.pipeline.step_rows import StepRows
from inputfns.pipeline.steps.chunks import Chunk
from inputfns.sources.base import BaseSource, Chunks
from inputfns.sources.skipping import Skipped
from inputfns.store import budget
from inputfns.support.versioned_json import JsonObject

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclasses.dataclass(frozen=True)
class Demands:
    """What the rest of a chain asks of its feed."""

    encode: Mapping[str, Encoder] = dataclasses.field(default_factory=dict)
    """The vocabularies of the very next step. The feed applies them, so the store holds ids."""
    encode_later: Mapping[str, Encoder] = dataclasses.field(default_factory=dict)
    """The vocabularies of later steps. A shuffle counts such a column at the size of its ids."""
    nullable: Collection[str] = ()
    """The columns whose nulls a step may have a use for."""
    weight: str | None = None
    """The column of weights, if the feed is to check it."""
    has_lanes: bool = False
    """Whether a step draws random numbers, which go by lane."""
    has_text: bool = False
    """Whether the batches have text that is not coded, which calls for smaller blocks."""
    largest_row_bytes: float = 0
    """The largest size that a step expects its rows to have."""
    padded_row_bytes: float = 0
    """The size of a row's padded lists."""
    most_block_rows: float = math.inf


class Feed(abc.ABC):
    """Reads a source under the factory's options.

    Attributes:
        own_fields: The columns as those options leave them.
        stored_names: All the source's columns, read or not.
        num_rows: None for a stream.
        source: The counted pieces, if there are any.
        has_workers: Whether the option `workers` applies.
    """

    name: str
    options: Options
    naming: Naming
    own_fields: list[FieldSpec]
    trimmed: Collection[str] = ()
    """The columns of text whose values have all lost their outer spaces."""
    stored_names: Collection[str]
    num_rows: int | None = None
    source: BaseSource | None = None
    skipped: Sequence[Skipped] = ()
    has_workers = False
    demands = Demands()

    @abc.abstractmethod
    def changed(self, options: Options) -> Feed:
        """Return a feed of the same source, which shares all the work that it can."""

    @abc.abstractmethod
    def step_rows(
        self, assignment: Assignment, pass_number: int, stop: threading.Event
    ) -> Generator[StepRows, None, None]:
        """Yield one pass, with the columns of `fields`."""

    @abc.abstractmethod
    def stored_chunks(self, fields: Sequence[FieldSpec], keep_codes: bool) -> Chunks:
        """Yield every row once and in order, not yet decoded, with these fields' columns."""

    @abc.abstractmethod
    def sample(self) -> Chunk:
        """Return the first few rows, with the columns of `own_fields`."""

    @abc.abstractmethod
    def check_data(self, assignment: Assignment) -> None:
        """Raise now what is already known to spoil this run."""

    @abc.abstractmethod
    def shuffle_record(self, assignment: Assignment) -> list[int]:
        """Return the numbers by which a resume record keeps this run's shuffle."""

    @abc.abstractmethod
    def content_key(self) -> object:
        """Return plain data that identifies these rows in any process, as far as is known."""

    def plan(self, assignment: Assignment) -> Plan | None:
        """Return the plan of a run, or None if the rows cannot be counted."""
        return None

    def data_record(self) -> JsonObject:
        """Return the part of a resume record that identifies the data."""
        return {}

    def rows_key(self) -> object:
        """Return a value that is equal for two feeds of one source if they give the same rows.

        `assembly.py` compares these to decide whether a chain's steps can be reused.
        """
        options = self.options
        return sorted(map(repr, self.own_fields)), repr(options.nulls), options.cache_dir

    def under(self, demands: Demands) -> Self:
        """Return a copy that meets these demands. Its cached properties are worked out anew."""
        other = copy.copy(self)
        other.demands = demands
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), functools.cached_property):
                del vars(other)[name]
        return other

    @functools.cached_property
    def encoded_fields(self) -> list[FieldSpec]:
        """The fields with the next step's vocabularies applied, and the weight marked."""
        encode, weight = self.demands.encode, self.demands.weight
        fields = (encoded(field, encode.get(field.name)) for field in self.own_fields)
        return [dataclasses.replace(f, is_weight=True) if f.name == weight else f for f in fields]

    @functools.cached_property
    def masked(self) -> Masked:
        return Masked(self.encoded_fields, self.demands.nullable)

    @property
    def fields(self) -> list[FieldSpec]:
        """What a pass reads: the encoded fields, and after them the masks of any nulls."""
        return self.masked.fields

    @functools.cached_property
    def sized_fields(self) -> list[FieldSpec]:
        """The fields by whose size a shuffle is planned."""
        fields = self.masked.fields[: len(self.own_fields)]
        for index, field in enumerate(fields):
            with contextlib.suppress(InputError):  # A step has changed the column's type.
                fields[index] = encoded(field, self.demands.encode_later.get(field.name))
        return fields

    @property
    def block_bytes(self) -> int:
        has_text = any(field.is_string and not field.is_coded for field in self.fields)
        return budget.block_bytes(self.options.memory_budget, has_text or self.demands.has_text)

    def block_rows(self, row_bytes: float) -> float:
        """Return how many rows fit in a block, at whichever step of the chain they are largest."""
        demands = self.demands
        size = max(row_bytes, demands.largest_row_bytes) + 2 * demands.padded_row_bytes
        return min(self.block_bytes / size, demands.most_block_rows)
