"""The options that all factories share. They check themselves."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

import numpy as np
import pyarrow.compute as pc

from inputfns.errors import ArgumentTypeError, InputError, listed, suggest
from inputfns.support.arguments import one_of, whole_number
from inputfns.support.nests import Nest

WEIGHT = "_weight"
"""The feature that `remainder="pad"` adds: 1.0 for a row and 0.0 for filler."""

DEFAULT_BUDGET = 256 << 20
DEFAULT_DISK_BUDGET = 16 << 30

_ELSEWHERE = {
    "delimiter": "csv_input_fn calls it sep.",
    "usecols": "Use columns.",
    "label_name": "Use label.",
}

Names: TypeAlias = Hashable | Iterable[Hashable]
"""One column's name, or several."""
Condition: TypeAlias = tuple[str, str, object]
Filters: TypeAlias = "pc.Expression | Sequence[Condition] | Sequence[Sequence[Condition]]"
Transform: TypeAlias = Callable[[Nest], Nest]


class GeneratorOptions(TypedDict, total=False):
    """The `**options` of every factory, for editors and type checkers. `Options` has the defaults.

    A type checker lets no key stand here that a factory also names as an argument. So those are
    added below, for the factories that do not.
    """

    columns: Names | None
    label: Names | None
    seed: int
    shard: tuple[int, int] | bool | None
    lanes: int | None
    remainder: Literal["keep", "drop", "pad", "carry"]
    start_step: int
    resume: bool
    nulls: Literal["error", "drop"] | Mapping[Any, object] | None
    dtypes: Mapping[Any, object] | None
    ragged: Literal["ragged", "padded", "sparse"] | None
    transform: Transform | None
    memory_budget: float
    disk_budget: float


class _PadOptions(GeneratorOptions, total=False):
    pad_value: object


class ArrayOptions(_PadOptions, total=False):
    filters: Filters | None


class ParquetOptions(_PadOptions, total=False):
    batch_size: int
    num_epochs: int | None
    shuffle: bool


class SharedOptions(ArrayOptions, ParquetOptions, total=False):
    pass


class ReplaceOptions(SharedOptions, total=False):
    """Also those that only a reader has."""

    spec: Nest
    prefetch: int


@dataclasses.dataclass(frozen=True)
class Options:
    """The options' values, checked. A new one also needs its key in `GeneratorOptions`."""

    columns: tuple[Hashable, ...] | None = None
    label: Names | None = None
    batch_size: int = 128
    num_epochs: int | None = 1
    shuffle: bool = False
    seed: int = 0
    shard: tuple[int, int] | bool = True
    lanes: int | None = None
    remainder: str = "keep"
    start_step: int = 0
    resume: bool = False
    nulls: str | Mapping[str, object] | None = None
    dtypes: Mapping[str, object] = dataclasses.field(default_factory=dict)
    ragged: str | None = None
    pad_value: object = None
    filters: Filters | None = None
    transform: Transform | None = None
    memory_budget: int = DEFAULT_BUDGET
    disk_budget: int = DEFAULT_DISK_BUDGET

    def __post_init__(self) -> None:
        many_labels = isinstance(self.label, Iterable) and not isinstance(self.label, str)
        checked = {
            "columns": None if self.columns is None else _names("columns", self.columns),
            "label": _names("label", self.label) if many_labels else self.label,
            "batch_size": whole_number("batch_size", self.batch_size, 1),
            "num_epochs": _or_none("num_epochs", self.num_epochs, 1),
            "shuffle": _flag("shuffle", self.shuffle),
            "seed": whole_number("seed", self.seed, 0),
            "shard": check_shard(self.shard),
            "lanes": _or_none("lanes", self.lanes, 1),
            "remainder": one_of("remainder", self.remainder, ("keep", "drop", "pad", "carry")),
            "start_step": whole_number("start_step", self.start_step, 0),
            "resume": _flag("resume", self.resume),
            "nulls": _nulls(self.nulls),
            "dtypes": _by_column("dtypes", {} if self.dtypes is None else self.dtypes),
            "ragged": self.ragged and one_of("ragged", self.ragged, ("ragged", "padded", "sparse")),
            "memory_budget": whole_number("memory_budget (in bytes)", self.memory_budget, 1),
            "disk_budget": whole_number("disk_budget (in bytes)", self.disk_budget, 0),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.transform is not None and not callable(self.transform):
            raise ArgumentTypeError(
                "transform must be a function from a dict of columns to another, "
                f"not {type(self.transform).__name__}."
            )
        if self.resume and self.start_step:
            raise InputError(
                "resume=True and start_step both say where to begin.", "Pass only one."
            )
        if self.pad_value is not None and self.ragged not in (None, "padded"):
            raise InputError(f"pad_value pads, so it cannot go with ragged={self.ragged!r}.")
        if self.label == ():
            raise InputError("label is an empty list.", "Name a column, or pass label=None.")

    def replace(self, **changes: Any) -> Options:
        known = [field.name for field in dataclasses.fields(self)]
        for name in changes:
            if name not in known:
                hint = _ELSEWHERE.get(name) or suggest(name, known)
                raise ArgumentTypeError(f"there is no option {name!r}.", hint)
        return dataclasses.replace(self, **changes)

    @property
    def labels(self) -> tuple[Hashable, ...]:
        if self.label is None:
            return ()
        return self.label if isinstance(self.label, tuple) else (self.label,)

    @property
    def full_batches(self) -> bool:
        """Whether every batch has `batch_size` rows."""
        return self.remainder in ("drop", "pad") or (
            self.remainder == "carry" and self.num_epochs is None
        )

    @property
    def list_form(self) -> str:
        """The kind of tensor that lists of varying length become."""
        return self.ragged or ("ragged" if self.pad_value is None else "padded")

    @property
    def fills(self) -> Mapping[str, object]:
        return self.nulls if isinstance(self.nulls, Mapping) else {}


def check_shard(shard: object) -> tuple[int, int] | bool:
    if shard is None or isinstance(shard, bool):
        return shard is not False
    if not isinstance(shard, (tuple, list)) or len(shard) != 2:
        raise ArgumentTypeError(f"shard must be (index, count), True or False, not {shard!r}.")
    index = whole_number("the shard index", shard[0], 0)
    count = whole_number("the shard count", shard[1], 1)
    if index >= count:
        raise InputError(f"shard is (index, count), with index from 0 to count - 1; got {shard!r}.")
    return index, count


def _or_none(name: str, value: object, least: int) -> int | None:
    return None if value is None else whole_number(f"{name}, unless None,", value, least)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _names(option: str, value: object) -> tuple[Hashable, ...]:
    if isinstance(value, (set, frozenset)):
        value = sorted(value, key=str)
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if len({str(name) for name in names}) < len(names):
        raise InputError(f"{option} names a column twice: {listed(names)}.")
    return names


def _by_column(option: str, value: object) -> dict[str, object]:
    if not isinstance(value, Mapping):
        raise ArgumentTypeError(f"{option} must be a dict by column name, not {value!r}.")
    return {str(column): each for column, each in value.items()}


def _nulls(value: object) -> str | dict[str, object] | None:
    if isinstance(value, Mapping):
        for column, fill in value.items():
            if isinstance(fill, str) and fill in ("drop", "error"):
                warnings.warn(
                    f"nulls fills the nulls of {column!r} with the word {fill!r}. To skip such "
                    f"rows, pass nulls='drop', or filters=pc.field({column!r}).is_valid() for this "
                    f"column alone. If the word is meant, give it as {fill.encode()!r}.",
                    stacklevel=1,
                )
        return _by_column("nulls", value)
    if value is None or (isinstance(value, str) and value in ("error", "drop")):
        return value
    raise InputError(f"nulls must be 'error', 'drop' or {{column: fill value}}, not {value!r}.")
