"""Turns a shard's columns into the arrays that placeholders take. It needs no TensorFlow."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from inputfns.errors import ArgumentTypeError, InputError, listed
from inputfns.pipeline.columns.decode import decode
from inputfns.pipeline.columns.fields import fields_of
from inputfns.sources.base import RowLocation, require_columns
from inputfns.sources.memory import ColumnsSource, frame_columns

_ROW_GROUP = 1 << 16
_ROLES = {"x": ("feature_cols", "inputs"), "y": ("label_cols", "labels")}


@dataclasses.dataclass(frozen=True)
class Port:
    """A placeholder that takes one value for each row."""

    tensor: str
    dtype: str
    cell: tuple[int | None, ...] | None
    """The shape of one row. None takes any."""
    role: str
    """"x" for an input, and "y" for a label."""
    column: str | None = None
    """None where the shards are dicts."""
    key: str = ""
    """Its name in a batch: the column's, if no other port has that column."""


def bound(ports: Sequence[Port], **columns: Any) -> list[Port]:
    """Return the ports of each role that is given, with that role's columns."""
    result: list[Port] = []
    for role, names in columns.items():
        own = [port for port in ports if port.role == role]
        if names is None:
            names = [None] * len(own)
        names = [names] if isinstance(names, str | int) else list(names)
        if len(names) != len(own):
            argument, tensors = _ROLES[role]
            raise InputError(
                f"{argument} names {len(names)} of the columns, but {tensors} has {len(own)}: "
                f"{listed(port.tensor for port in own)}.",
                "Name one column for each, in order.",
            )
        for index, (port, name) in enumerate(zip(own, names, strict=True)):
            column = None if name is None else str(name)
            key = column or f"{role}[{index}]"
            while any(key == other.key for other in result):
                key += " again"
            result.append(dataclasses.replace(port, column=column, key=key))
    return result


def arrays_of(shard: Any, name: str, ports: Sequence[Port]) -> list[np.ndarray]:
    """Return each port's values, in its type and shape."""
    columns = _columns(shard, name, ports)
    wanted = [port.key if isinstance(shard, Mapping) else str(port.column) for port in ports]
    source = ColumnsSource({key: columns[key] for key in columns if key in wanted}, name, "null")
    if missing := [key for key in wanted if key not in columns]:
        require_columns(ColumnsSource(columns, name), missing)
    require_columns(source, wanted)
    rows = range(sum(source.piece_rows))
    if not rows:
        return [np.empty(0) for _ in ports]
    return [
        _shaped(_decoded(source.take(rows, [key]), port, RowLocation(name, rows)), port, name)
        for key, port in zip(wanted, ports, strict=True)
    ]


def spool(shard: Any, name: str, ports: Sequence[Port], folder: str, number: int) -> int:
    """Write the ports' values to a Parquet file in the folder, and return the row count."""
    arrays = arrays_of(shard, name, ports)
    if len(arrays[0]):
        table = pa.table({port.key: _nested(a) for port, a in zip(ports, arrays, strict=True)})
        pq.write_table(table, os.path.join(folder, f"{number:08}.parquet"), _ROW_GROUP)
    return len(arrays[0])


def _columns(shard: Any, name: str, ports: Sequence[Port]) -> dict[str, Any]:
    if isinstance(shard, pd.DataFrame):
        if unnamed := [_ROLES[port.role][0] for port in ports if port.column is None]:
            raise InputError(f"{name} is a DataFrame, so pass {unnamed[0]} to name its columns.")
        return frame_columns(shard, name)
    if not isinstance(shard, Mapping):
        raise ArgumentTypeError(
            f"{name} is {type(shard).__name__}, not a DataFrame or a dict of 'x' and 'y'."
        )
    columns: dict[str, Any] = {}
    for role, (argument, tensors) in _ROLES.items():
        own = [port for port in ports if port.role == role]
        if any(port.column is not None for port in own):
            raise InputError(f"{name} is a dict, which has no columns.", f"Leave out {argument}.")
        arrays = shard.get(role, ()) if own else ()
        arrays = arrays if isinstance(arrays, list | tuple) else [arrays]
        if len(arrays) != len(own):
            raise InputError(
                f"{name} must have an array under {role!r} for each of the {tensors}: "
                f"{len(own)}, not {len(arrays)}."
            )
        columns |= {port.key: np.asarray(each) for port, each in zip(own, arrays, strict=True)}
    return columns


def _decoded(batch: pa.RecordBatch, port: Port, location: RowLocation) -> np.ndarray:
    [column] = batch.schema.names
    remedy = f"The placeholder {port.tensor!r} takes {port.dtype}. Mend the column first."
    try:
        leaves = fields_of(batch.schema, {column: port.dtype}, {})
        decoded = decode(batch, leaves, location)
    except InputError as error:  # Its own remedy is an option of the input_fn factories.
        cause = re.split(r"\.\s", str(error), maxsplit=1)[0]
        raise InputError(f"{cause}.", remedy) from None
    if len(leaves) == 1 and not leaves[0].path:
        [values] = decoded
        if isinstance(values, np.ndarray):
            return values
        cells = values.to_pylist()
        if not leaves[0].dims or len({np.shape(np.array(cell, object)) for cell in cells}) == 1:
            return np.array(cells, object if port.dtype == "string" else port.dtype)
    raise InputError(
        f"column {column!r} of {location.name} holds dicts, or lists of varying length. The "
        f"placeholder {port.tensor!r} needs one shape in all rows.",
        "Pad the lists.",
    )


def _shaped(values: np.ndarray, port: Port, name: str) -> np.ndarray:
    """Dimensions of 1 may come and go. No other change of shape is safe."""
    have, want = values.shape[1:], port.cell
    if want is None or (
        len(have) == len(want) and all(b in (a, None) for a, b in zip(have, want, strict=True))
    ):
        return values
    if [size for size in have if size != 1] == [size for size in want if size != 1]:
        return values.reshape([len(values), *(size or 0 for size in want)])
    raise InputError(
        f"column {port.column or port.key!r} of {name} has the shape {(None, *have)}, but the "
        f"placeholder {port.tensor!r} has {(None, *want)}.",
        "Change one of them.",
    )


def _nested(values: np.ndarray) -> pa.Array:
    array = pa.array(values.ravel())
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array
