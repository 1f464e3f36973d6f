"""Parquet columns that Arrow hands over as their storage, or with a loss."""

from __future__ import annotations

import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from inputfns.errors import InputError
from inputfns.sources.base import RowLocation

_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
_SIGNATURE_BYTES = 28  # follow a plain footer, if any column is encrypted
_NO_TENSOR = {"INTERVAL": "an interval of months, days and milliseconds"}


def unreadable(parquet: pq.ParquetFile, name: str) -> dict[str, InputError]:
    """Return the error for each column whose storage would pass for its value."""
    schema, paths = parquet.metadata.schema, parquet.reader.column_paths
    return {
        path[0]: InputError(
            f"column {path[0]!r} of {name} is {_NO_TENSOR[kind]}, which no tensor holds.",
            "Write it as a number of seconds, or leave it out with columns=[...].",
        )
        for index, path in enumerate(paths)
        if (kind := schema.column(index).converted_type) in _NO_TENSOR
    }


def may_be_encrypted(parquet: pq.ParquetFile, footer_bytes: int) -> bool:
    return footer_bytes - parquet.metadata.serialized_size >= _SIGNATURE_BYTES


def encrypted(parquet: pq.ParquetFile, name: str) -> dict[str, InputError]:
    """Return the error for each encrypted column. Asking for its metadata would abort."""
    problems = {}
    for index, path in enumerate(parquet.reader.column_paths if parquet.num_row_groups else ()):
        try:
            next(parquet.reader.iter_batches(1, [0], [index], use_threads=False), None)
        except (OSError, pa.ArrowException) as error:
            if "crypt" not in str(error):
                raise
            problems[path[0]] = InputError(
                f"column {path[0]!r} of {name} is encrypted, which is not supported.",
                "Write a decrypted copy, or leave it out with columns=[...].",
            )
    return problems


def spark_vectors(parquet: pq.ParquetFile) -> list[str]:
    """Return the columns that Spark's metadata marks as its ML vectors."""
    try:
        fields = json.loads((parquet.metadata.metadata or {})[_SPARK_SCHEMA])["fields"]
    except (KeyError, ValueError):
        return []
    kinds = {field["name"]: field["type"] for field in fields if isinstance(field["type"], dict)}
    return [
        name
        for name, kind in kinds.items()
        if kind.get("class", "").endswith(".linalg.VectorUDT") and _is_vector(parquet, name)
    ]


def _is_vector(parquet: pq.ParquetFile, name: str) -> bool:
    """Another writer may have changed the column, and kept Spark's metadata."""
    schema = parquet.schema_arrow
    kind = schema.field(name).type if name in schema.names else pa.null()
    names = [field.name for field in kind] if pa.types.is_struct(kind) else []
    return names == ["type", "size", "indices", "values"]


def vector_sizes(vectors: pa.Array) -> pa.Array:
    """Type 0 is sparse, with a size and indices. Type 1 is dense, with only values."""
    kind, size, _, values = vectors.flatten()
    return pc.if_else(pc.equal(kind, 0), size, pc.list_value_length(values).cast(size.type))


def dense(vectors: pa.Array, size: int, column: str, location: RowLocation) -> pa.Array:
    sizes = vector_sizes(vectors)
    if (odd := pc.index(pc.not_equal(sizes, size), True).as_py()) >= 0:
        raise InputError(
            f"column {column!r} holds a vector of {sizes[odd]} values at {location.at(odd)}, but "
            f"the first has {size}.",
            "Write it as lists, with Spark's vector_to_array.",
        )
    kind, _, indices, values = vectors.flatten()
    counts = pc.list_value_length(values).fill_null(0).to_numpy()
    rows = np.repeat(np.arange(len(vectors)), counts)
    places = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
    places[(kind.fill_null(1).to_numpy() == 0)[rows]] = indices.flatten().to_numpy()
    matrix = np.zeros((len(vectors), size))
    matrix[rows, places] = values.flatten().to_numpy()
    buffers = [vectors.is_valid().buffers()[1]]
    children = [pa.array(matrix.ravel())]
    return pa.Array.from_buffers(vector_type(size), len(vectors), buffers, children=children)


def vector_type(size: int) -> pa.DataType:
    return pa.list_(pa.float64(), size)


def require_same_times(fine: pa.Array, coarse: pa.Array, column: str, name: str) -> None:
    """Raise if INT96 times, read as nanoseconds, have overflowed. `coarse` has microseconds."""
    for nanoseconds, microseconds in zip(_times(fine), _times(coarse), strict=True):
        if nanoseconds.type != microseconds.type:
            counts = (
                each.drop_null().cast(pa.int64()).to_numpy() for each in (nanoseconds, microseconds)
            )
            if not np.array_equal(next(counts) // 1000, next(counts)):
                raise InputError(
                    f"column {column!r} of {name} holds a time outside the years 1678 to 2262, "
                    "which nanoseconds cannot count.",
                    f"Pass dtypes={{{column!r}: 'us'}}.",
                )


def _times(array: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _times(child)
    elif pa.types.is_nested(array.type):
        yield from _times(array.values)
    elif pa.types.is_timestamp(array.type):
        yield array
