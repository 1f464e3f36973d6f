"""Parquet columns that Arrow hands over as their storage, or with a loss.

There are three cases:

- Intervals and encrypted columns cannot be read. Each gets an error, which is raised if the column
  is selected.
- Spark's ML vectors arrive as structs, sparse or dense. They become lists of one fixed size.
- Spark's INT96 times overflow unnoticed as nanoseconds. They are read as microseconds, and as
  nanoseconds only on request and with a check.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from inputfns.errors import InputError
from inputfns.sources.arrays import dtype_of
from inputfns.sources.base import RowLocation

_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"


def unreadable(parquet: pq.ParquetFile, name: str) -> dict[str, InputError]:
    """Return an error for each column of intervals, whose raw bytes would pass for its values."""
    schema, paths = parquet.metadata.schema, parquet.reader.column_paths
    return {
        path[0]: InputError(
            f"column {path[0]!r} of {name} is an interval of months, days and milliseconds, "
            "which no tensor holds.",
            "Write it as a number of seconds, or leave it out with columns=[...].",
            path=name,
        )
        for index, path in enumerate(paths)
        if schema.column(index).converted_type == "INTERVAL"
    }


def encrypted(parquet: pq.ParquetFile, name: str) -> dict[str, InputError]:
    """Return an error for each encrypted column.

    They are found by trying to read a row, since asking for their metadata would abort the process.
    """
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
                path=name,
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
    """Tell whether the column really has the fields of Spark's vectors.

    Another writer may have changed the column, and kept Spark's metadata.
    """
    schema = parquet.schema_arrow
    kind = schema.field(name).type if name in schema.names else pa.null()
    names = [field.name for field in kind] if pa.types.is_struct(kind) else []
    return names == ["type", "size", "indices", "values"]


def vector_sizes(vectors: pa.Array) -> pa.Array:
    """Return the size of each of Spark's vectors.

    One of type 0 is sparse, and states its size. One of type 1 is dense, and has only its values.
    """
    kind, size, _, values = vectors.flatten()
    return pc.if_else(pc.equal(kind, 0), size, pc.list_value_length(values).cast(size.type))


def with_dense_vectors(
    batches: Iterator[pa.RecordBatch], sizes: Mapping[str, int], name: str, row: int
) -> Iterator[pa.RecordBatch]:
    """Turn Spark's vectors into lists of a fixed size, which `sizes` gives for each such column.

    `name` is the file's, and `row` the number of the first row in it. Both are for errors.
    """
    for batch in batches:
        location = RowLocation(name, range(row, row := row + len(batch)), is_file=True)
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        for column, array in columns.items():
            if column in sizes and array.null_count == len(array):
                columns[column] = pa.nulls(len(array))
            elif column in sizes and pa.types.is_struct(array.type):
                columns[column] = _dense(array, sizes[column], column, location)
        yield pa.record_batch(columns)


def _dense(vectors: pa.Array, size: int, column: str, location: RowLocation) -> pa.Array:
    """Return Spark's vectors as lists of `size` numbers, or raise if one has another size.

    A sparse vector of size 4 with the indices `[1, 3]` and the values `[5, 7]` becomes
    `[0, 5, 0, 7]`. A null vector stays null.
    """
    sizes = vector_sizes(vectors)
    if (odd := pc.index(pc.not_equal(sizes, size), True).as_py()) >= 0:
        raise InputError(
            f"column {column!r} holds a vector of {sizes[odd]} values at {location.at(odd)}, but "
            f"the first has {size}.",
            "Write it as lists, with Spark's vector_to_array.",
            path=location.path,
        )
    kind, _, indices, values = vectors.flatten()
    counts = pc.list_value_length(values).fill_null(0).to_numpy()
    # Each stored value gets a row and a position in it. In a dense vector the positions count up
    # from 0, and in a sparse one they are its indices.
    rows = np.repeat(np.arange(len(vectors)), counts)
    positions = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
    positions[(kind.fill_null(1).to_numpy() == 0)[rows]] = indices.flatten().to_numpy()
    matrix = np.zeros((len(vectors), size))
    matrix[rows, positions] = values.flatten().to_numpy()
    buffers = [vectors.is_valid().buffers()[1]]
    children = [pa.array(matrix.ravel())]
    return pa.Array.from_buffers(vector_type(size), len(vectors), buffers, children=children)


def vector_type(size: int) -> pa.DataType:
    return pa.list_(pa.float64(), size)


def with_nanoseconds(
    batches: Iterator[pa.RecordBatch],
    reader: pq.ParquetReader,
    group: int,
    leaves: list[int],
    name: str,
) -> Iterator[pa.RecordBatch]:
    """Yield the batches with their INT96 columns read again, as nanoseconds.

    `batches` has those columns in microseconds, and `reader` reads the same rows of their `leaves`
    in nanoseconds. Arrow does not report an overflow, so the two are compared to find one.
    """
    exact = None  # the batches in nanoseconds, each read in the length of the other's
    for batch in batches:
        exact = exact or reader.iter_batches(len(batch), [group], leaves, use_threads=False)
        reader.set_batch_size(len(batch))
        fine, columns = next(exact), dict(zip(batch.schema.names, batch.columns, strict=True))
        for column, times in zip(fine.schema.names, fine.columns, strict=True):
            if any(map(_has_overflowed, _times(times), _times(columns[column]))):
                raise beyond_nanoseconds(column, name, f"Pass dtypes={{{column!r}: 'us'}}.")
            columns[column] = times
        yield pa.record_batch(columns)


def asked_in_nanoseconds(dtypes: Mapping[str, object], schema: pa.Schema) -> set[str]:
    """Return the columns for which `dtypes` asks for nanoseconds.

    Callers read the INT96 columns among these as nanoseconds, instead of as microseconds.
    A key for a field of a struct, such as "event.time", counts for its whole column "event".
    """
    return {
        key.partition(".")[0] if key not in schema.names else key
        for key, asked in dtypes.items()
        if dtype_of(key, asked) in (np.dtype("M8[ns]"), np.dtype("m8[ns]"))
    }


def exceeds_nanoseconds(microseconds: pa.Array) -> bool:
    """Tell whether any of these times would overflow int64 as nanoseconds."""
    counts = (each.drop_null().cast(pa.int64()).to_numpy() for each in _times(microseconds))
    return any(np.abs(each).max(initial=0) > np.iinfo(np.int64).max // 1000 for each in counts)


def beyond_nanoseconds(column: str, path: str, remedy: str) -> InputError:
    return InputError(
        f"column {column!r} of {path} holds a time outside the years 1678 to 2262, which "
        "nanoseconds cannot count.",
        remedy,
        path=path,
    )


def _has_overflowed(fine: pa.Array, coarse: pa.Array) -> bool:
    """Tell whether times in nanoseconds disagree with the same times in microseconds."""
    nanos, micros = (each.drop_null().cast(pa.int64()).to_numpy() for each in (fine, coarse))
    return fine.type != coarse.type and not np.array_equal(nanos // 1000, micros)


def _times(array: pa.Array) -> Iterator[pa.Array]:
    """Yield each array of timestamps in this one, at any depth."""
    if pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _times(child)
    elif pa.types.is_nested(array.type):
        yield from _times(array.values)
    elif pa.types.is_timestamp(array.type):
        yield array
