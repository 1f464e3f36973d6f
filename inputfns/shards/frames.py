"""Operations on the DataFrames of shards, most of which run inside tasks.

None of them changes the frame that it gets, since other tasks may share it. They refuse what pandas
would do silently when frames are joined, such as padding absent columns or rounding large integers.
A `name` argument is what the shard is called in messages.
"""

from __future__ import annotations

import copy
import hashlib
import itertools
import pickle
import traceback
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import pandas as pd

from inputfns.errors import ArgumentTypeError, InputError, suggest

T = TypeVar("T")
FrameOrSeries = TypeVar("FrameOrSeries", pd.DataFrame, pd.Series)


def as_frame(value: object, name: str) -> pd.DataFrame:
    if isinstance(value, pd.DataFrame):
        return value
    several = isinstance(value, (list, tuple))
    remedy = "Call split() to take it apart." if several else "Return one from transform_shard."
    raise ArgumentTypeError(f"{name} is {type(value).__name__}, not a DataFrame.", remedy)


def holds_objects(column: pd.Series) -> bool:
    """Return whether the cells are Python objects other than plain text, such as lists."""
    return column.dtype == object and pd.api.types.infer_dtype(column) not in ("string", "empty")


def own_copy(value: T) -> T:
    """Return a copy that shares nothing mutable with the value.

    The lists and arrays in cells are copied too, which pandas' own deep copy would share.
    """
    if not isinstance(value, pd.DataFrame):
        return copy.deepcopy(value)
    frame = value.copy()
    frame.index, frame.columns = value.index.copy(deep=True), value.columns.copy(deep=True)
    for position in np.flatnonzero(value.dtypes == np.dtype(object)).tolist():
        if holds_objects(column := value.iloc[:, position]):
            cells = copy.deepcopy(column.to_numpy())
            frame.isetitem(position, pd.Series(cells, frame.index, dtype=object))
    return frame


def transformed(value: T, call: Callable[[T], object], title: str, name: str) -> object:
    """Return what the user's function makes of a copy of the shard.

    An exception becomes the cause of an `InputError` that names the function, by its `title`, and
    the shard. If the exception cannot be pickled, its traceback goes into the message instead.
    """
    copied = own_copy(value)
    try:
        result = call(copied)
    except Exception as error:
        trace = "".join(traceback.format_exception(error)).rstrip()
        message = f"{title} failed on {name} with {type(error).__name__}: {error}"
        if _survives_pickling(error):
            raise InputError(message) from error
        raise InputError(f"{message}\n{trace}") from None
    if result is None:
        raise InputError(f"{title} returned None for {name}.", "End it with `return frame`.")
    return result


def _survives_pickling(error: Exception) -> bool:
    """Return whether the exception can be pickled and loaded, as it must to leave a worker."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return False
    return True


def digest(value: object) -> str:
    """Return a digest of the rows and their order, the same in every process.

    A frame's index counts only if it has a name, which makes it data. A list or tuple goes by its
    items, and anything else by its pickle.
    """
    if isinstance(value, (list, tuple)):
        return hashlib.sha256("".join(map(digest, value)).encode()).hexdigest()
    if not isinstance(value, pd.DataFrame):
        return hashlib.sha256(pickle.dumps(value)).hexdigest()
    hasher = hashlib.sha256(repr([*value.columns, len(value)]).encode())
    if any(level is not None for level in value.index.names):
        hasher.update(pd.util.hash_pandas_object(value.index).to_numpy().tobytes())
    for _, column in value.items():
        try:
            hasher.update(pd.util.hash_pandas_object(column, index=False).to_numpy().tobytes())
        except (TypeError, ValueError, NotImplementedError):  # cells that are lists or arrays
            for cell in column:
                hasher.update(pickle.dumps(cell))
    return hasher.hexdigest()


def only_an_index(column: Hashable, name: str) -> InputError:
    return InputError(
        f"{column!r} is the index of {name}, not a column.",
        "Make it one with transform_shard(lambda frame: frame.reset_index()).",
    )


def column_of(frame: pd.DataFrame, column: Hashable, name: str) -> pd.Series:
    if column not in frame.columns:
        if column is not None and column in frame.index.names:
            raise only_an_index(column, name)
        raise InputError(f"{name} has no column {column!r}.", suggest(column, frame.columns))
    if isinstance(found := frame[column], pd.DataFrame):
        raise InputError(f"{name} has more than one column named {column!r}.", "Rename them.")
    return found


def relabelled(frame: pd.DataFrame, labels: Mapping[T, Hashable]) -> pd.DataFrame:
    """Return the frame with its columns and index levels renamed. `labels` maps old to new."""
    levels = [labels.get(level, level) for level in frame.index.names]
    columns = [labels.get(column, column) for column in frame.columns]
    return frame.set_axis(columns, axis=1).set_axis(frame.index.set_names(levels))


def joined(*frames: FrameOrSeries) -> FrameOrSeries:
    """Concatenate frames or Series, or raise if that would round a large integer.

    Empty ones are left out, so that their types do not widen the others'. If only one is left, it
    is returned itself and not copied.
    """
    filled = [frame for frame in frames if len(frame)] or frames[:1]
    if len(filled) == 1:
        return filled[0]
    whole = pd.concat(filled)
    floats = {name for name, kind in pd.DataFrame(whole).dtypes.items() if kind.kind == "f"}
    for frame in filled if floats else ():
        _refuse_rounding(pd.DataFrame(frame), floats)
    return whole


def _refuse_rounding(frame: pd.DataFrame, floats: set[Hashable]) -> None:
    """Raise if an integer column among `floats` holds a number that float64 may round.

    `floats` are the columns that the join has made floats. float64 holds every whole number only up
    to 2**53.
    """
    for position, (name, kind) in enumerate(frame.dtypes.items()):
        if name in floats and kind.kind in "iu":
            column = frame.iloc[:, position].dropna()
            if len(large := column[~column.between(-(2**53), 2**53)]):
                raise InputError(
                    f"column {name!r} holds {large.iloc[0]}, which would be rounded to join a "
                    "shard in which it has another type.",
                    "Give it one type in every shard.",
                )


def column_mismatch(named: Iterable[tuple[str, Sequence[Hashable]]]) -> str | None:
    """Describe the first two neighbours whose columns differ in more than order, or return None.

    `named` has each shard's or file's name, and its columns.
    """
    for one, other in itertools.pairwise(named):
        for (name, columns), (other_name, other_columns) in ((one, other), (other, one)):
            known = set(other_columns)
            if extra := [column for column in columns if column not in known]:
                more = f" and {len(extra) - 5:,} more" if len(extra) > 5 else ""
                return f"{other_name} lacks the columns {extra[:5]}{more}, which {name} has"
    return None


def require_same_columns(named: Iterable[tuple[str, Sequence[Hashable]]]) -> None:
    if mismatch := column_mismatch(named):
        raise InputError(
            f"{mismatch}.",
            "Give every shard the same columns in transform_shard, as with "
            "frame.reindex(columns=[...], fill_value=0), or list the categories before "
            "get_dummies.",
        )


def stacked(*frames: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Return the rows of several shards as one frame. `names` has each shard's name.

    pandas would pad columns that some frames lack, which is an error here. It would also drop the
    categorical dtype where the categories differ. Here they are united, so `["a", "b"]` and `["b",
    "c"]` give `["a", "b", "c"]`. Ordered categories must be equal. Empty frames have no say.
    """
    filled = {name: frame for name, frame in zip(names, frames, strict=True) if len(frame)}
    if len(filled) < 2:
        return joined(*frames)
    require_same_columns((name, frame.columns) for name, frame in filled.items())
    kinds = {name: dict(frame.dtypes.items()) for name, frame in filled.items()}
    first, united = next(iter(kinds)), {}
    for column, first_kind in kinds[first].items():
        column_kinds = {name: each[column] for name, each in kinds.items()}
        if not all(isinstance(kind, pd.CategoricalDtype) for kind in column_kinds.values()):
            continue
        if others := {name: kind for name, kind in column_kinds.items() if kind != first_kind}:
            if any(kind.ordered for kind in column_kinds.values()):
                raise InputError(
                    f"column {column!r} has other ordered categories in {first} than in "
                    f"{next(iter(others))}.",
                    "Give all shards one pd.CategoricalDtype([...], True).",
                )
            values = first_kind.categories.append([kind.categories for kind in others.values()])
            united[column] = pd.CategoricalDtype(values.unique())
    return joined(*(frame.astype(united) if united else frame for frame in filled.values()))
