"""The options that the factories of rows share, and their checks.

An `Options` is immutable. It checks and normalizes its values whenever one is made, so the rest of
the library can trust them. Only what needs no data is checked here: whether a column exists is up
to the feed. The options also list what methods such as `map` and `split` have added, so a source
and its options are enough for `assembly.py` to build an input again.
"""

from __future__ import annotations

import dataclasses
import enum
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

import numpy as np
import pyarrow.compute as pc

from inputfns.errors import ArgumentTypeError, InputError, listed, suggest
from inputfns.pipeline.columns.encoding import Encoder
from inputfns.store.store import DEFAULT_DISK_BUDGET, Store
from inputfns.support.arguments import one_of, whole_number
from inputfns.support.nests import Nest

WEIGHT = "_weight"
"""The feature that `weight` and `remainder="pad"` add: a row's weight or 1, and 0 for filler."""


class _Drop(enum.Enum):
    DROP = enum.auto()

    def __repr__(self) -> str:
        return "inputfns.DROP"


DROP = _Drop.DROP
"""As a column's entry in `nulls`, it skips the rows in which that column is null."""

DEFAULT_BUDGET = 256 << 20

_MOST_WORKERS, _MOST_LANES = 256, 1 << 16
_LIST_FORMS = ("ragged", "padded", "sparse")

# Hints for names that users may try as options, where the nearest spelling would not help.
_ELSEWHERE = {
    "filesystem": "Only the factories of files take it, and replace cannot change it.",
    "delimiter": "csv_input_fn calls it sep.",
    "compression_type": "Leave it out: compression is detected.",
    "usecols": "Use columns.",
    "label_name": "Use label.",
    "num_workers": "indexed_input_fn and map call it workers.",
}

Names: TypeAlias = Hashable | Iterable[Hashable]
"""One column's name, or several."""
Condition: TypeAlias = tuple[str, str, object]
Filters: TypeAlias = "pc.Expression | Sequence[Condition] | Sequence[Sequence[Condition]]"
Transform: TypeAlias = Callable[..., Nest]


@dataclasses.dataclass(frozen=True)
class Padded:
    """A form for the option `ragged`: each list is cut, or padded at its end, to one length.

    Args:
        length: The static length.
        value: The padding. By default `pad_value`, or else 0 or empty text.
        keep: Which end of a longer list stays: "first" or "last".

    Raises:
        InputError: If `length` is not a positive whole number, or `keep` is neither of those.
    """

    length: int
    value: object = None
    keep: Literal["first", "last"] = "first"

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", whole_number("length", self.length))
        one_of("keep", self.keep, ("first", "last"))


ListForm: TypeAlias = Literal["ragged", "padded", "sparse"] | Padded


@dataclasses.dataclass(frozen=True)
class SplitPart:
    """One part of a split.

    Each row gets a point from 0 up to 1, from its value in the column `by` or else at random. The
    part has the rows whose points lie from `low` up to `high`. `compare` is that of
    `InputFn.split`.
    """

    by: str | None
    seed: int
    low: float = 0.0
    high: float = 1.0
    compare: str | None = None


class Recipe(NamedTuple):
    """A step as the user asked for it: `make(chain, **arguments)` adds it to a chain."""

    make: Callable[..., Any]
    arguments: Mapping[str, Any]
    waits: bool = False
    """For the option `encode`: a column that a later step makes is encoded once it exists."""


class CommonOptions(TypedDict, total=False):
    """The options that those factories take as `**options`, for editors and type checkers.

    The classes below add the rest. They differ because a type checker forbids a key that is also
    a named argument, and some factories name `batch_size`, `pad_value` or `filters` themselves.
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
    ragged: ListForm | Mapping[Any, ListForm] | None
    weight: Hashable | None
    encode: Mapping[Any, Encoder] | None
    bucket_by: Hashable | None
    transform: Transform | None
    memory_budget: float
    disk_budget: float
    cache_dir: str | os.PathLike[str] | None
    skip_errors: int


class _CommonAndPad(CommonOptions, total=False):
    pad_value: object


class OptionsWithoutBatching(_CommonAndPad, total=False):
    filters: Filters | None


class OptionsWithoutFilters(_CommonAndPad, total=False):
    batch_size: int
    num_epochs: int | None
    shuffle: bool


class AllOptions(OptionsWithoutBatching, OptionsWithoutFilters, total=False):
    pass


class ReplaceOptions(AllOptions, total=False):
    """The options of `replace`, which include those that only a reader or indexed examples have."""

    workers: int
    spec: Nest
    prefetch: int


@dataclasses.dataclass(frozen=True)
class Options:
    """The options' values, checked. A new one also needs its key in `CommonOptions`."""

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
    ragged: ListForm | Mapping[str, ListForm] | None = None
    weight: str | None = None
    encode: Mapping[str, Encoder] = dataclasses.field(default_factory=dict)
    bucket_by: str | None = None
    pad_value: object = None
    filters: Filters | None = None
    transform: Transform | None = None
    memory_budget: int = DEFAULT_BUDGET
    disk_budget: int = DEFAULT_DISK_BUDGET
    cache_dir: str | None = None
    skip_errors: int = 0
    workers: int = 0
    """How many processes read indexed examples. Other sources refuse this option."""
    # What methods such as `split` and `map` have added. `replace` cannot change these.
    added_filters: tuple[Filters, ...] = ()
    added_splits: tuple[SplitPart, ...] = ()
    added_steps: tuple[Recipe, ...] = ()
    added_files: frozenset[int] | None = None
    """To finish an epoch that began before the data grew: the numbers of the files that it has."""
    added_rows_elsewhere: int = 0
    """If the source holds only this worker's share of the rows: how many the others hold."""

    def __post_init__(self) -> None:
        many_labels = isinstance(self.label, Iterable) and not isinstance(self.label, str)
        checked = {
            "columns": None if self.columns is None else column_names("columns", self.columns),
            "label": column_names("label", self.label) if many_labels else self.label,
            "batch_size": whole_number("batch_size", self.batch_size, 1),
            "num_epochs": _or_none("num_epochs", self.num_epochs, 1),
            "shuffle": _flag("shuffle", self.shuffle),
            "seed": whole_number("seed", self.seed, 0),
            "shard": check_shard(self.shard),
            "lanes": _lane_count(self.lanes),
            "remainder": one_of("remainder", self.remainder, ("keep", "drop", "pad", "carry")),
            "start_step": whole_number("start_step", self.start_step, 0),
            "resume": _flag("resume", self.resume),
            "nulls": _nulls(self.nulls),
            "dtypes": _by_column("dtypes", {} if self.dtypes is None else self.dtypes),
            "ragged": _list_forms(self.ragged),
            "weight": one_name("weight", self.weight),
            "encode": checked_vocabularies(self.encode),
            "bucket_by": one_name("bucket_by", self.bucket_by),
            "memory_budget": whole_number("memory_budget (in bytes)", self.memory_budget, 1),
            "disk_budget": whole_number("disk_budget (in bytes)", self.disk_budget, 0),
            "cache_dir": local_folder("cache_dir", self.cache_dir),
            "skip_errors": _error_count(self.skip_errors),
            "workers": worker_count(self.workers),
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
        if self.pad_value is not None and self.ragged in ("ragged", "sparse"):
            raise InputError(f"pad_value pads, so it cannot go with ragged={self.ragged!r}.")
        if self.label == ():
            raise InputError("label is an empty list.", "Name a column, or pass label=None.")

    def replace(self, **changes: Any) -> Options:
        """Return a copy with the user's changes. A name that is no option raises, with a hint."""
        names = (field.name for field in dataclasses.fields(self))
        known = [name for name in names if not name.startswith("added_")]
        for name in changes:
            if name not in known:
                hint = _ELSEWHERE.get(name) or suggest(name, known)
                raise ArgumentTypeError(f"there is no option {name!r}.", hint)
        return dataclasses.replace(self, **changes)

    def new_store(self) -> Store:
        return Store(self.cache_dir, self.disk_budget)

    def with_filter(self, filters: Filters) -> Options:
        return dataclasses.replace(self, added_filters=(*self.added_filters, filters))

    def with_step(self, recipe: Recipe) -> Options:
        return dataclasses.replace(self, added_steps=(*self.added_steps, recipe))

    def with_split(self, part: SplitPart) -> Options:
        """Return a copy that keeps only this part of a split.

        A split with the same `by` and `seed` as an earlier one gives each row the same point, so it
        subdivides the earlier part. The first half of the part from 0 to 0.8 is the part from 0 to
        0.4.
        """
        parts = {(each.by, each.seed): each for each in self.added_splits}
        if old := parts.get((part.by, part.seed)):
            low, high = (
                old.low * (1 - fraction) + old.high * fraction for fraction in (part.low, part.high)
            )
            part = dataclasses.replace(part, low=low, high=high)
        parts[part.by, part.seed] = part
        return dataclasses.replace(self, added_splits=tuple(parts.values()))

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
    def all_filters(self) -> tuple[Filters, ...]:
        return self.added_filters if self.filters is None else (self.filters, *self.added_filters)

    @property
    def filler_weight(self) -> float | None:
        """The weight of filler rows, or None if the batches have no weight.

        With the option `weight` it is -0.0. A real row may then have the weight 0.0, and the sign
        bit tells the two apart. Otherwise real rows are never 0, and it is plain 0.0.
        """
        return -0.0 if self.weight is not None else 0.0 if self.remainder == "pad" else None

    @property
    def has_steps(self) -> bool:
        return self.transform is not None or bool(self.added_steps)

    @property
    def fills(self) -> Mapping[str, object]:
        """The entries of `nulls` by column, each a fill or `DROP`. Empty unless it is a dict."""
        return self.nulls if isinstance(self.nulls, Mapping) else {}


def check_shard(shard: object) -> tuple[int, int] | bool:
    """Return `(index, count)`, True to take the shard from the caller, or False for all rows.

    None means the same as True.
    """
    if shard is None or isinstance(shard, bool):
        return shard is not False
    if not isinstance(shard, (tuple, list)) or len(shard) != 2:
        raise ArgumentTypeError(f"shard must be (index, count), True or False, not {shard!r}.")
    index = whole_number("the shard index", shard[0], 0)
    count = whole_number("the shard count", shard[1], 1)
    if index >= count:
        raise InputError(f"shard is (index, count), with index from 0 to count - 1; got {shard!r}.")
    return index, count


def worker_count(value: object) -> int:
    if (count := whole_number("workers", value, 0)) > _MOST_WORKERS:
        raise InputError(
            f"workers is a number of processes, at most {_MOST_WORKERS}, not {count:,}.",
            "Pass one for each core, or a few for each if they mostly wait.",
        )
    return count


def _error_count(value: object) -> int:
    if isinstance(value, bool):
        raise ArgumentTypeError(
            "skip_errors is how many files, row groups, lines or records may be left out.",
            "Pass a number, such as skip_errors=10.",
        )
    return whole_number("skip_errors", value, 0)


def _lane_count(value: object) -> int | None:
    count = _or_none("lanes", value, 1)
    if count is not None and count > _MOST_LANES:
        raise InputError(
            f"lanes is a number of virtual workers, at most {_MOST_LANES:,}, not {count:,}.",
            "Pass the most workers that the job will ever have.",
        )
    return count


def local_folder(name: str, value: object) -> str | None:
    """Return an absolute path, which stays right if the program changes its working folder."""
    if value is None:
        return None
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise ArgumentTypeError(
            f"{name} must be the path of a folder, not {value!r}.", "Pass None for no folder."
        )
    if "://" in os.fspath(value):
        raise InputError(f"{name} must be a local folder, not a URI.", "Pass one on a fast disk.")
    return os.path.abspath(os.path.expanduser(value))


def _or_none(name: str, value: object, least: int) -> int | None:
    return None if value is None else whole_number(f"{name}, unless None,", value, least)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def column_names(option: str, value: object) -> tuple[Hashable, ...]:
    """Return one name or several as a tuple. A set is sorted, so that all processes agree."""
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


def one_name(option: str, value: object) -> str | None:
    if isinstance(value, Iterable) and not isinstance(value, str):
        raise ArgumentTypeError(f"{option} must name one column, not {value!r:.80}.")
    return None if value is None else str(value)


def _list_forms(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _list_form(form) for name, form in _by_column("ragged", value).items()}
    return _list_form(value) if value else None


def _list_form(form: object) -> object:
    return form if isinstance(form, Padded) else one_of("ragged", form, _LIST_FORMS)


def checked_vocabularies(value: object) -> dict[str, object]:
    by_column = _by_column("encode", {} if value is None else value)
    for column, vocabulary in by_column.items():
        if not isinstance(vocabulary, Encoder):
            raise ArgumentTypeError(
                f"encode gives a {type(vocabulary).__name__} for column {column!r}.",
                "Give inputfns.Vocabulary(values), or what inputfns.vocabularies returns.",
            )
    return by_column


def _nulls(value: object) -> str | dict[str, object] | None:
    if isinstance(value, Mapping):
        for column, fill in value.items():
            if isinstance(fill, str) and fill in ("drop", "error"):
                raise InputError(
                    f"nulls would fill the nulls of {column!r} with the word {fill!r}.",
                    f"To skip such rows, pass nulls='drop', or nulls={{{column!r}: inputfns.DROP}} "
                    f"for this column alone. If the word is meant, give it as {fill.encode()!r}.",
                )
        return _by_column("nulls", value)
    if value is DROP:
        return "drop"
    if value is None or (isinstance(value, str) and value in ("error", "drop")):
        return value
    raise InputError(f"nulls must be 'error', 'drop' or {{column: fill value}}, not {value!r}.")
