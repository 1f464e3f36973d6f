"""Parses TFRecords of many short strings after the shuffle, straight into tensors.

Parsed before it, each string would be made twice, which takes longer than all the rest. The order
and the values are the same either way. A block that TensorFlow's fixed shapes refuse goes through
the usual parser, which has the last word and names the record.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import tensorflow as tf

from inputfns.pipeline.base import Block, Blocks, Pipeline, Run
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.decode import decode
from inputfns.pipeline.columns.fields import columns_of
from inputfns.pipeline.columns.ops import Columns
from inputfns.pipeline.counted import CountedPipeline
from inputfns.sources.base import RowLocation
from inputfns.sources.tfrecord.records import Records
from inputfns.sources.tfrecord.source import TFRecordSource
from inputfns.sources.tfrecord.unparsed import UnparsedRecords
from inputfns.tensors.bridge import in_batches, shaped
from inputfns.tensors.example_parser import FAILURES, ExampleParser


class LateParsing:
    """An item is a block's shape, and then each field's values and, for lists, its row splits."""

    def __init__(self, pipeline: CountedPipeline, source: TFRecordSource) -> None:
        assert isinstance(source.parser, ExampleParser)
        self._pipeline, self._source = pipeline, source
        self._fields = pipeline.fields
        self._features = {
            each.name: source.parser.plain_feature(each.name) for each in self._fields
        }
        options = dataclasses.replace(
            pipeline.options,
            columns=None,
            label=None,
            dtypes={},
            nulls=None,
            ragged=None,
            encode={},
        )
        self._unparsed = CountedPipeline(UnparsedRecords(source), options)

    @classmethod
    def of(cls, pipeline: Pipeline) -> LateParsing | None:
        """Return None unless it pays, and nothing needs the features' values before TensorFlow."""
        if not isinstance(pipeline, CountedPipeline):
            return None
        source, layout, fields = pipeline.source, pipeline.layout, pipeline.fields
        if not isinstance(source, TFRecordSource) or not source.may_parse_late(columns_of(fields)):
            return None
        is_plain = (
            not pipeline.transformers
            and layout.bucket is None
            and layout.weight_source is None
            and layout.fields[: len(fields)] == fields
            and all(f.is_as_stored and (None not in f.dims or len(f.dims) == 1) for f in fields)
        )
        return cls(pipeline, source) if is_plain else None

    def blocks(self, run: Run, pass_number: int, stop: threading.Event) -> Blocks:
        windowing = self._pipeline.sizes(run).windowing or ()
        run = dataclasses.replace(
            run, recorded_shuffle=tuple(each for each in windowing if each is not None)
        )
        return self._unparsed.blocks(run, pass_number, stop)

    def blank(self) -> list[np.ndarray]:
        empty = [field.empty() for field in self._pipeline.layout.fields]
        return [np.zeros(2, np.int64), *_arrays(empty)]

    def flatten(self, block: Block) -> list[np.ndarray | tf.Tensor]:
        framed, files, numbers, *weights = block.columns
        found = Records.of_framed(framed)
        try:
            values = self._tensors(found)
        except FAILURES:
            values = _arrays(self._columns(found, files, numbers))
        return [np.array([block.batches, len(found) // block.batches]), *values, *weights]

    def _tensors(self, found: Records) -> list[tf.Tensor]:
        with tf.__internal__.eager_context.eager_mode():
            # Bytes that are not in a list take TensorFlow 30 times as long to convert.
            parts = map(tf.constant, ([found.data], found.starts, found.sizes))
            serialized = tf.strings.substr(*parts)
            parsed = tf.io.parse_example(serialized, self._features)
        return tf.nest.flatten([parsed[each.name] for each in self._fields], expand_composites=True)

    def _columns(self, found: Records, files: np.ndarray, numbers: np.ndarray) -> Columns:
        parts, names = [], columns_of(self._fields)
        for file in np.unique(files):
            own = np.flatnonzero(files == file)
            location = RowLocation(self._source.files[file].name, numbers[own], "record")
            batch = self._source.parser.parse(found[own], names, location)
            parts.append(decode(batch, self._fields, location))
        return ops.gather(ops.join(parts), np.argsort(np.argsort(files, kind="stable")))

    def build(self, tensors: Iterator[tf.Tensor], batch_size: int | None) -> dict[int, tf.Tensor]:
        """Return each field as [batches, batch_size, *dims], by its index."""
        shape, built = shaped(next(tensors), [2]), []
        for field in self._pipeline.layout.fields:
            if None in field.dims:
                values, splits = (shaped(next(tensors), [None]) for _ in range(2))
                lists = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
                built.append(in_batches(lists, shape, batch_size))
            else:
                built.append(in_batches(next(tensors), shape, batch_size, field.dims))
        return dict(enumerate(built))


def _arrays(columns: Columns) -> list[np.ndarray]:
    arrays = []
    for column in columns:
        values, levels = ops.unwrap(column) if isinstance(column, pa.Array) else (column, [])
        arrays += [np.asarray(values), *(each for each in levels if isinstance(each, np.ndarray))]
    return arrays
