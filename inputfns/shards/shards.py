"""`Shards`, a lazy list of DataFrames.

A `Shards` holds a `ShardPlan`, which has one Dask task for each shard, or a function that makes
that plan. Making a plan can be costly, since it may parse files or store earlier shards. So the
lazy methods only wrap one such function in another, and `plan_of` calls it once, when a result is
first needed.

Stored DataFrames are shared between tasks. So whatever goes to the user's code is a copy.
"""

from __future__ import annotations

import functools
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import dask
import numpy as np
import pandas as pd
from dask.delayed import Delayed

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.shards import frames, repartitioning, saving
from inputfns.shards.persisting import ShardPlan, constant, persist, shard_names, with_row_counts
from inputfns.shards.scheduling import in_tree, task
from inputfns.storage.file_systems import FileSystem, StorageOptions, filesystem_for
from inputfns.support.arguments import not_negative, whole_number

if TYPE_CHECKING:
    import dask.dataframe as dd

# About how large a shard is made, unless the caller says otherwise.
SHARD_BYTES = 32 << 20


class Shards:
    """Rows in order, cut into DataFrames. They are read and transformed only when needed.

    Get them from `read_csv`, `read_json`, `read_parquet`, `from_pandas` or `from_dask`.

    Args:
        parts: A list of `dask.delayed` values, each of which computes to one DataFrame.

    Raises:
        ArgumentTypeError: If `parts` is empty, or is no such list.
    """

    def __init__(self, parts: Sequence[Delayed] | ShardPlan | Callable[[], ShardPlan]) -> None:
        self._lock = threading.Lock()
        # These two serve only `repr`: the calls that made the shards, and the columns if known.
        self._steps, self._columns = "Shards(...)", list[Hashable]()
        self._plan: ShardPlan | Callable[[], ShardPlan]
        # The library itself passes a plan, or a function that makes one. Users pass a list.
        if isinstance(parts, ShardPlan) or (callable(parts) and not isinstance(parts, Delayed)):
            self._plan = parts
        elif isinstance(parts, (list, tuple)) and {isinstance(p, Delayed) for p in parts} == {True}:
            self._plan = ShardPlan(list(parts), shard_names(len(parts)))
        else:
            raise ArgumentTypeError(
                "Shards takes a list of one or more dask.delayed DataFrames.",
                "For DataFrames in memory, use Shards.from_pandas().",
            )

    @classmethod
    def from_pandas(
        cls, data: pd.DataFrame | Sequence[pd.DataFrame], num_partitions: int | None = None
    ) -> Shards:
        """Copy a DataFrame into shards of about 32 MiB, or a list of them into one shard each.

        Args:
            data: A DataFrame, or a list of them.
            num_partitions: How many shards to make, in place of the number above.

        Returns:
            Shards of the same rows, in the same order.

        Raises:
            ArgumentTypeError: If `data` is neither a DataFrame nor a list of one or more.
        """
        shard_frames = list(data) if isinstance(data, (list, tuple)) else [data]
        if not shard_frames or not all(isinstance(each, pd.DataFrame) for each in shard_frames):
            raise ArgumentTypeError("from_pandas takes a DataFrame, or a list of one or more.")
        if isinstance(data, pd.DataFrame):
            if num_partitions is None:
                num_partitions = int(data.memory_usage(deep=True).sum()) // SHARD_BYTES + 1
            count = whole_number("num_partitions", num_partitions)
            shard_frames = [data.iloc[a:b] for a, b in repartitioning.even_bounds(len(data), count)]
        parts = [constant(frames.own_copy(frame)) for frame in shard_frames]
        plan = ShardPlan(parts, shard_names(len(parts)), list(map(len, shard_frames)))
        shards = described(Shards(plan), "from_pandas(...)", list(shard_frames[0]))
        if num_partitions is None or num_partitions == len(parts):
            return shards
        return shards.repartition(num_partitions)

    @classmethod
    def from_dask(cls, frame: dd.DataFrame) -> Shards:
        """Take each partition of a Dask DataFrame as a shard.

        Args:
            frame: The Dask DataFrame. It is not computed yet.

        Returns:
            One shard for each partition, in order.

        Raises:
            ArgumentTypeError: If `frame` is not a Dask DataFrame.
        """
        if not (hasattr(frame, "to_delayed") and hasattr(frame, "columns")):
            raise ArgumentTypeError(
                f"from_dask takes a Dask DataFrame, not {type(frame).__name__}."
            )
        # Older versions of Dask would convert columns of objects to text in this call.
        with dask.config.set({"dataframe.convert-string": False}):
            return described(cls(frame.to_delayed()), "from_dask(...)", frame.columns)

    def to_dask(self, meta: object = None) -> dd.DataFrame:
        """Turn the shards into a Dask DataFrame.

        Args:
            meta: The columns and their dtypes, as Dask takes them, such as an empty DataFrame.
                Without it, the first shard is run now to learn them.

        Returns:
            A lazy Dask DataFrame with one partition for each shard.
        """
        from dask.dataframe import from_delayed

        plan = plan_of(self)
        parts = plan.frames()
        if meta is None:
            [meta] = plan.compute([task(_first_rows, parts[0], count=0)])
        with dask.config.set({"dataframe.convert-string": False}):  # it would turn lists into text
            return from_delayed([task(frames.own_copy, p) for p in parts], meta)

    def transform_shard(
        self, func: Callable[..., object], /, *args: object, **kwargs: object
    ) -> Shards:
        """Replace each shard with `func(shard, *args, **kwargs)`.

        The function is not called yet, and is called again each time the shards are run. An
        exception in it then becomes the cause of an `InputError` that names the shard.

        Args:
            func: Gets a copy of a shard, which it may change. It returns a DataFrame, or a list or
                tuple of them for `split`.
            *args: More arguments for `func`.
            **kwargs: Keyword arguments for `func`.

        Returns:
            The new shards.

        Raises:
            ArgumentTypeError: If `func` cannot be called.
        """
        if not callable(func):
            raise ArgumentTypeError(f"transform_shard takes a function, not {type(func).__name__}.")
        title = getattr(func, "__name__", type(func).__name__)

        def call(shard: object) -> object:
            return func(shard, *args, **kwargs)

        def make_plan() -> ShardPlan:
            plan = plan_of(self)
            parts = plan.each(frames.transformed, plan.parts, call=call, title=title)
            return plan.with_parts(parts)

        return described(Shards(make_plan), f"{self._steps}.transform_shard({title})")

    def split(self) -> list[Shards]:
        """Take apart shards that are lists or tuples. They are run now, once, and stored.

        Returns:
            A `Shards` for each position in the lists. If every shard is a pair `(train, test)`, the
                result is the shards of `train` and the shards of `test`.

        Raises:
            InputError: If a shard is not a list or tuple, or two shards differ in length.
        """
        plans = enumerate(persist(plan_of(self), several=True))
        return [described(Shards(each), f"{self._steps}.split()[{at}]") for at, each in plans]

    def random_split(self, weights: Iterable[float], seed: int = 0) -> list[Shards]:
        """Put each row in one of several parts, at random.

        A row's part depends only on the weights, the seed and the row's position among all rows.

        Args:
            weights: Each part's odds, such as `[0.8, 0.2]`. They need not sum to 1.
            seed: Another seed gives another split.

        Returns:
            A `Shards` for each weight.

        Raises:
            InputError: If there are fewer than two weights, one is negative, or all are 0.
        """
        if isinstance(weights, str) or not isinstance(weights, Iterable):
            raise ArgumentTypeError(f"weights must be a list such as [0.8, 0.2], not {weights!r}.")
        # The weights 3 and 1 give the sums 0, 3 and 4. Each row draws a number from 0 up to 1, so
        # the first part takes the draws below 3/4, and the second the others.
        sums = [0, *itertools.accumulate(not_negative("each weight", each) for each in weights)]
        if len(sums) < 3 or not sums[-1]:
            raise InputError("weights needs two or more numbers, not all 0, such as [0.8, 0.2].")
        seed = whole_number("seed", seed, 0)
        # All parts share this plan, so that they divide the very same rows among them.
        whole = Shards(lambda: with_row_counts(plan_of(self)))

        def make_plan(low: float, high: float) -> ShardPlan:
            return repartitioning.at_random(plan_of(whole), seed, low / sums[-1], high / sums[-1])

        return [
            self._rearranged(functools.partial(make_plan, *ends), f"random_split(...)[{at}]")
            for at, ends in enumerate(itertools.pairwise(sums))
        ]

    def repartition(self, num_partitions: int) -> Shards:
        """Cut the same rows, in the same order, into this many shards of equal length.

        Args:
            num_partitions: How many shards to make.

        Returns:
            The new shards, whose lengths differ by at most one row.

        Raises:
            InputError: If `num_partitions` is below 1.
        """
        count = whole_number("num_partitions", num_partitions)
        return self._rearranged(
            lambda: repartitioning.evenly(plan_of(self), count), f"repartition({count})"
        )

    def partition_by(
        self, cols: Hashable | list[Hashable], num_partitions: int | None = None
    ) -> Shards:
        """Bring rows that are equal in this column, or list of columns, into the same shard.

        Args:
            cols: A column, or a list of them.
            num_partitions: How many shards to make. By default, as many as now.

        Returns:
            The new shards, of which some may be empty. They are stored when first needed.

        Raises:
            InputError: If `cols` is an empty list, or `num_partitions` is below 1.
        """
        keys = list(cols) if isinstance(cols, (list, tuple)) else [cols]
        if not keys:
            raise InputError("cols is empty.", "Name at least one column.")
        count = None if num_partitions is None else whole_number("num_partitions", num_partitions)
        return self._rearranged(
            lambda: repartitioning.by_keys(plan_of(self), keys, count or self.num_partitions()),
            f"partition_by({cols!r})",
        )

    def _rearranged(self, make_plan: Callable[[], ShardPlan], step: str) -> Shards:
        """Return lazy shards that have the columns of these. `step` names the call, for `repr`."""
        return described(Shards(make_plan), f"{self._steps}.{step}", self._columns)

    def head(self, n: int = 5) -> pd.DataFrame:
        """Return the first rows. Shards are run in order, until they have given enough.

        Args:
            n: How many rows to return.

        Returns:
            A DataFrame of `n` rows, or of all rows if there are fewer.
        """
        n, plan = whole_number("n", n, 0), plan_of(self)
        parts, found = plan.frames(), list[pd.DataFrame]()
        # Run 1 shard, then 2 more, then 4. The first is run even for n=0, to get the columns.
        while len(found) < len(parts) and (not found or sum(map(len, found)) < n):
            more = parts[len(found) : 2 * len(found) + 1]
            found += plan.compute([task(_first_rows, part, count=n) for part in more])
        first = frames.stacked(*found, names=plan.names[: len(found)]).iloc[:n]
        self._columns = list(first.columns)
        return first

    def num_partitions(self) -> int:
        """Count the shards.

        Returns:
            The number of shards. To learn it, files may be parsed or earlier shards stored.
        """
        return len(plan_of(self).parts)

    def __len__(self) -> int:
        """Count the rows. This runs the shards, unless their lengths are already known.

        Returns:
            The number of rows in all shards.
        """
        plan = plan_of(self)
        return sum(plan.rows or plan.compute([task(len, part) for part in plan.frames()]))

    def __bool__(self) -> bool:
        """Return True. Without this, `if shards:` would run them all to count the rows."""
        return True

    def __getitem__(self, column: Hashable) -> ShardsColumn:
        """Pick one column, as in `shards["city"].unique()`.

        Args:
            column: The column's label.

        Returns:
            The column, whose only method is `unique()`.

        Raises:
            ArgumentTypeError: For a slice, a list of columns or a mask. Use `transform_shard`.
        """
        if isinstance(column, slice) or not isinstance(column, Hashable):
            raise ArgumentTypeError(
                "shards[...] takes one column's name.",
                "To pick rows or columns, use transform_shard.",
            )
        return ShardsColumn(self, column)

    def __iter__(self) -> NoReturn:
        raise ArgumentTypeError(
            "Shards cannot be looped over.", "Use transform_shard() or collect()."
        )

    def cache(self) -> Shards:
        """Run the shards now, and keep them in memory. On a cluster, that is the workers' memory.

        Returns:
            This same object, which from now on reads the stored shards.
        """
        [self._plan] = persist(plan_of(self), in_memory=True)
        return self

    def collect(self) -> list[Any]:
        """Run the shards, and bring them all to this process.

        Returns:
            A list with a copy of each shard, in order. `pd.concat` makes one DataFrame of it.
        """
        plan = plan_of(self)
        return plan.compute([task(frames.own_copy, part) for part in plan.parts])

    def to_parquet(
        self,
        path: str | os.PathLike[str],
        *,
        storage_options: StorageOptions | None = None,
        filesystem: FileSystem | None = None,
        compression: str = "zstd",
    ) -> None:
        """Write a file for each shard in this folder, in place of any shards saved there before.

        The earlier save is replaced only once all the new files are written.

        Args:
            path: The folder, which may be a URI.
            storage_options: Settings for the file system of a URI, such as its keys.
            filesystem: A pyarrow or fsspec file system. By default it follows from the path.
            compression: "zstd", "snappy", "gzip", "lz4", "brotli" or "none".

        Raises:
            InputError: If the folder holds anything but saved shards and names that begin with "."
                or "_"; if the shards differ in their columns or have types that cannot be united;
                or if a column holds maps.
            StorageError: If a file cannot be written.
        """
        filesystem = filesystem_for(path, filesystem, storage_options)
        saving.save(plan_of(self), path, filesystem, compression)

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(
            "Shards cannot be pickled, nor used inside a function that runs on a worker.",
            "Pass what collect() returns, or save them with to_parquet().",
        )

    def __repr__(self) -> str:
        """Say how the shards are made, and what is known of them without running anything."""
        facts = [self._steps]
        if isinstance(plan := self._plan, ShardPlan):
            facts.append(f"{len(plan.parts):,} partition{'s' * (len(plan.parts) > 1)}")
            facts += [f"{sum(plan.rows):,} rows"] if plan.rows else []
        facts.append(f"columns {listed(self._columns)}" if self._columns else "head() shows rows")
        return f"<Shards: {'; '.join(facts)}>"


class ShardsColumn:
    """One column of some shards. It offers `unique()`, and its operators raise with a remedy."""

    def __init__(self, shards: Shards, column: Hashable) -> None:
        self._shards, self._column = shards, column

    def __repr__(self) -> str:
        return f"<column {self._column!r} of {self._shards!r}; unique() gives its values>"

    def _refuse(self, other: object) -> NoReturn:
        raise ArgumentTypeError(
            f"shards[{self._column!r}] offers only unique().",
            "Filter or compute in transform_shard, as in shards.transform_shard(lambda frame: "
            f"frame[frame[{self._column!r}] > 3]).",
        )

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __and__ = __or__ = _refuse

    def unique(self) -> np.ndarray | pd.api.extensions.ExtensionArray:
        """Return the distinct values in order of first appearance, as pandas does."""
        plan = plan_of(self._shards)
        found = plan.each(_distinct, column=self._column)
        merged = in_tree(found, lambda neighbours: task(_merged, *neighbours))
        return plan.compute([merged])[0].unique()


def _distinct(frame: pd.DataFrame, column: Hashable, name: str) -> pd.Series:
    return frames.column_of(frame, column, name).drop_duplicates()


def _merged(*columns: pd.Series) -> pd.Series:
    return frames.joined(*columns).drop_duplicates()


def _first_rows(frame: pd.DataFrame, count: int) -> pd.DataFrame:
    return frames.own_copy(frame.iloc[:count])


def described(shards: Shards, steps: str, columns: Iterable[Hashable] = ()) -> Shards:
    """Note in new shards how they are made and any known columns, for `repr`. Return them."""
    shards._steps, shards._columns = steps, list(columns)
    return shards


def plan_of(shards: Shards) -> ShardPlan:
    """Return the shards' plan. The first call makes it, which may read files or store shards."""
    with shards._lock:
        if not isinstance(shards._plan, ShardPlan):
            shards._plan = shards._plan()
        return shards._plan
