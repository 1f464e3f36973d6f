"""The ways in which `tf.contrib.learn` read local data.

CSV files are read whole into NumPy arrays. TFRecords are read through `tf.data`, in place of
contrib's queues, so the arguments about threads have no effect.
"""

from __future__ import annotations

import csv
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import DTypeLike

from inputfns.compat.columns import Column, real_valued_column
from inputfns.errors import InputError

__all__ = [
    "Dataset",
    "Datasets",
    "infer_real_valued_columns_from_input",
    "load_csv_with_header",
    "load_csv_without_header",
    "read_batch_features",
    "read_batch_record_features",
]


class Dataset(NamedTuple):
    data: np.ndarray
    target: np.ndarray


class Datasets(NamedTuple):
    train: Any
    validation: Any
    test: Any


def load_csv_with_header(
    filename: str, target_dtype: DTypeLike, features_dtype: DTypeLike, target_column: int = -1
) -> Dataset:
    """Return the features and the targets of a CSV file that has contrib's kind of header.

    That header names no columns. It begins with the numbers of rows and of features, as in "120,4".
    """
    header, *rows = _rows(filename)
    found = _split(rows, target_dtype, features_dtype, target_column)
    if [each.strip() for each in header[:2]] != list(map(str, found.data.shape)):
        raise InputError(
            f"{filename} has {len(rows)} rows of {found.data.shape[1]} features, but its header "
            f"begins {','.join(header[:2])}.",
            "Begin it with those two numbers, or delete it and call load_csv_without_header.",
            path=filename,
        )
    return found


def load_csv_without_header(
    filename: str, target_dtype: DTypeLike, features_dtype: DTypeLike, target_column: int = -1
) -> Dataset:
    return _split(_rows(filename), target_dtype, features_dtype, target_column)


def _rows(filename: str) -> list[list[str]]:
    with open(filename, encoding="utf-8-sig", newline="") as file:
        return list(filter(None, csv.reader(file)))


def _split(rows: list[list[str]], target: DTypeLike, features: DTypeLike, column: int) -> Dataset:
    """Split text cells into the target in `column` and the features, each of its given type."""
    cells = np.array(rows)
    return Dataset(np.delete(cells, column, 1).astype(features), cells[:, column].astype(target))


def infer_real_valued_columns_from_input(x: Any) -> list[Column]:
    """Return a column for a matrix or a DataFrame, or one for each array of a dict."""
    arrays = x if isinstance(x, Mapping) else {"": x}
    return [
        real_valued_column(name, int(np.prod(np.shape(each)[1:]))) for name, each in arrays.items()
    ]


def read_batch_record_features(
    file_pattern: str | Sequence[str],
    batch_size: int,
    features: Mapping[str, object],
    randomize_input: bool = True,
    num_epochs: int | None = None,
    queue_capacity: int = 10000,
    reader_num_threads: int = 1,
    name: str | None = None,
) -> dict[str, Any]:
    """Return tensors that give the next batch of parsed Examples each time that they are run."""
    batches = tf.data.experimental.make_batched_features_dataset(
        file_pattern,
        batch_size,
        features,
        num_epochs=num_epochs,
        shuffle=randomize_input,
        shuffle_buffer_size=queue_capacity,
    )
    return dict(tf.compat.v1.data.make_one_shot_iterator(batches).get_next())


def read_batch_features(
    file_pattern: str | Sequence[str],
    batch_size: int,
    features: Mapping[str, object],
    reader: object,
    randomize_input: bool = True,
    num_epochs: int | None = None,
    queue_capacity: int = 10000,
    feature_queue_capacity: int = 100,
    reader_num_threads: int = 1,
    num_enqueue_threads: int = 2,
    name: str | None = None,
) -> dict[str, Any]:
    """Do as `read_batch_record_features` does. `reader` must be the class `tf.TFRecordReader`."""
    if reader is not tf.compat.v1.TFRecordReader:
        raise InputError(
            "read_batch_features takes only tf.TFRecordReader.",
            "For compressed records, use inputfns.tfrecord_input_fn.",
        )
    order = randomize_input, num_epochs, queue_capacity
    return read_batch_record_features(file_pattern, batch_size, features, *order)
