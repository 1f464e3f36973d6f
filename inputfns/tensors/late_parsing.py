"""Parses TFRecords of many short strings after the shuffle, straight into tensors.

Parsed before it, each string would be made twice, which takes longer than all the rest. The order
and the values are the same either way. A block that TensorFlow's fixed shapes refuse goes through
the usual parser, which has the last word and names the record.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import pyarrow as pa
import tensorflow as tf

from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.base import Block, Blocks, Pipeline
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.decode import decode
from inputfns.pipeline.columns.fields import FieldSpec, columns_of
from inputfns.pipeline.columns.ops import Columns
from inputfns.sources.base import RowLocation
from inputfns.sources.tfrecord.records import Records
from inputfns.sources.tfrecord.source import TFRecordSource
from inputfns.sources.tfrecord.unparsed import UnparsedRecords
from inputfns.tensors.bridge import in_batches, shaped
from inputfns.tensors.example_parser import FAILURES, ExampleParser, require_tensorflows_threads


class LateParsing:
    """Stands in for both the pipeline and the `_Packing` in `blocks.batches_of`.

    An *item* is the arrays in which one block crosses the bridge. They are the block's shape, which
    is its number of batches and the rows in each, and then each field's values and, for lists, its
    row splits.
    """

    def __init__(self, pipeline: Pipeline, source: TFRecordSource) -> None:
        assert isinstance(source.parser, ExampleParser)
        self._pipeline, self._source = pipeline, source
        # The fields that the records hold. The layout may add weights after them.
        self._fields = pipeline.inputs[0].fields
        self._parse = _TensorParser(source.parser, self._fields)

    @classmethod
    def of(cls, pipeline: Pipeline) -> LateParsing | None:
        """Return the late parsing of a pipeline, or None if it must be parsed as usual.

        The source says whether it pays. It is possible only if nothing needs the features' values
        before TensorFlow does, as a step of the chain, a bucket or a cast would.
        """
        chain, layout = pipeline.inputs[0], pipeline.layout
        fields, stored = chain.fields, chain.start.source
        source = stored and stored.to_parse_late(columns_of(fields))
        if source is None or pipeline.shares is not None:  # Only a mix of inputs has shares.
            return None
        is_plain = (
            not chain.steps
            and layout.bucket is None
            and layout.weight_source is None
            and layout.fields[: len(fields)] == fields
            and all(f.is_as_stored and (None not in f.dims or len(f.dims) == 1) for f in fields)
        )
        return cls(pipeline, cast("TFRecordSource", source)) if is_plain else None

    def blocks(self, assignment: Assignment, pass_number: int, stop: threading.Event) -> Blocks:
        """Return the blocks of one pass, in the usual order, with their records still unparsed."""
        unparsed = dataclasses.replace(assignment, unparsed=UnparsedRecords(self._source))
        return self._pipeline.blocks(unparsed, pass_number, stop)

    def blank(self) -> list[np.ndarray]:
        """Return an item without rows, which shows the bridge the arrays' number and dtypes."""
        empty = [field.empty() for field in self._pipeline.layout.fields]
        return [np.zeros(2, np.int64), *_arrays(empty)]

    def flatten(self, block: Block) -> list[np.ndarray | tf.Tensor]:
        """Parse a block's records, and return the item that crosses the bridge."""
        # For each row: the record with its framing, its file's number, and its number in there.
        framed, files, numbers, *weights = block.columns
        found = Records.of_framed(framed)
        try:
            values = self._parse(found)
        except FAILURES:
            values = _arrays(self._columns(found, files, numbers))
        return [np.array([block.batches, len(found) // block.batches]), *values, *weights]

    def _columns(self, found: Records, files: np.ndarray, numbers: np.ndarray) -> Columns:
        """Return the records' columns from the usual parser, which names a record at fault.

        `files` and `numbers` have each record's file, and its number in there. A location covers
        one file, so the records are parsed file by file. The rows are then put back in the block's
        order.
        """
        parts, names = [], columns_of(self._fields)
        for file in np.unique(files):
            file_rows = np.flatnonzero(files == file)
            location = RowLocation(
                self._source.files[file].name, numbers[file_rows], "record", True
            )
            batch = self._source.parser.parse(found[file_rows], names, location)
            parts.append(decode(batch, self._fields, location))
        return ops.gather(ops.join(parts), np.argsort(np.argsort(files, kind="stable")))

    def build(self, tensors: Iterator[tf.Tensor], batch_size: int | None) -> dict[int, tf.Tensor]:
        """Return each field of an item as `[batches, batch_size, *dims]`, by the field's index.

        `batch_size` is None if a batch may be short.
        """
        shape, built = shaped(next(tensors), [2]), []
        for field in self._pipeline.layout.fields:
            if None in field.dims:
                values, splits = (shaped(next(tensors), [None]) for _ in range(2))
                lists = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
                built.append(in_batches(lists, shape, batch_size))
            else:
                built.append(in_batches(next(tensors), shape, batch_size, field.dims))
        return dict(enumerate(built))


class _TensorParser:
    """Parses records into eager tensors: each field's values and, for a list, its row splits.

    It calls the op itself, since `tf.io.parse_example` would make its arguments anew each time.
    """

    def __init__(self, parser: ExampleParser, fields: Sequence[FieldSpec]) -> None:
        self._parser, self._fields = parser, fields

    @functools.cached_property
    def _arguments(self) -> dict[str, object]:
        """The arguments of the op `ParseExampleV2`, all but the records."""
        dense, lists, defaults = [], [], []
        for field in self._fields:
            key, default = self._parser.stored_as(field.name)
            dtype = tf.string if field.is_string else tf.as_dtype(field.dtype)
            if None in field.dims:
                lists.append((key, dtype))
                continue
            dense.append((key, field.dims))
            # To the op, an empty default means that every record must have the feature.
            values = np.empty(0) if default is None else _arrays([default])[0].reshape(field.shape)
            defaults.append(tf.constant(values.tolist(), dtype))
        return {
            "names": tf.constant([], tf.string),
            "sparse_keys": tf.constant([], tf.string),
            "num_sparse": 0,
            "sparse_types": [],
            "dense_keys": tf.constant([key for key, _ in dense], tf.string),
            "dense_shapes": [list(dims) for _, dims in dense],
            "dense_defaults": defaults,
            "ragged_keys": tf.constant([key for key, _ in lists], tf.string),
            "ragged_value_types": [dtype for _, dtype in lists],
            "ragged_split_types": [tf.int64] * len(lists),
        }

    def __call__(self, found: Records) -> list[tf.Tensor]:
        require_tensorflows_threads()
        with tf.__internal__.eager_context.eager_mode():
            # Bytes that are not in a list take TensorFlow 30 times as long to convert.
            records = tf.strings.substr(
                *map(tf.constant, ([found.data], found.starts, found.sizes))
            )
            parsed = tf.raw_ops.ParseExampleV2(serialized=records, **self._arguments)
        dense = zip(parsed.dense_values)
        lists = zip(parsed.ragged_values, parsed.ragged_row_splits, strict=True)
        return [each for f in self._fields for each in next(lists if None in f.dims else dense)]


def _arrays(columns: Columns) -> list[np.ndarray]:
    """Return the columns as NumPy arrays, laid out as `_TensorParser` lays out its tensors."""
    arrays = []
    for column in columns:
        values, levels = ops.unwrap(column) if isinstance(column, pa.Array) else (column, [])
        arrays += [np.asarray(values), *(each for each in levels if isinstance(each, np.ndarray))]
    return arrays
