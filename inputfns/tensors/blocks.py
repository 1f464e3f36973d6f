"""Hands a block of many batches to TensorFlow as a few flat arrays, and slices it there."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np
import pyarrow as pa
import tensorflow as tf

from inputfns.pipeline.assignment import Assignment
from inputfns.pipeline.base import BLOCKS_AHEAD, Block, Blocks, Pipeline
from inputfns.pipeline.columns import ops
from inputfns.pipeline.columns.fields import FieldSpec
from inputfns.sources.arrays import aligned_empty
from inputfns.support.nests import Nest, flatten, map_with_paths, pack_like
from inputfns.tensors import bridge
from inputfns.tensors.bridge import in_batches, shaped
from inputfns.tensors.late_parsing import LateParsing
from inputfns.tensors.starts import Start

_LEAST_STACKED = 4


def batches_of(pipeline: Pipeline, assignment: Assignment, start: Start) -> tf.data.Dataset:
    """Return the pipeline's batches."""
    element = pipeline.layout.element(assignment.for_keras)
    layout, options, late = pipeline.layout, pipeline.options, LateParsing.of(pipeline)
    feed, packing = late or pipeline, late or _Packing(layout.fields, options.batch_size)
    batch_size = options.batch_size if options.full_batches else None

    if tf.executing_eagerly():  # A graph makes one pass, and is freed only by the collector.
        assignment = dataclasses.replace(assignment, idle_pools={})

    def flattened(blocks: Blocks) -> Generator[bridge.Arrays, None, None]:
        with contextlib.closing(blocks):
            yield from map(packing.flatten, blocks)

    def make_pass(stop: threading.Event) -> Generator[bridge.Arrays, None, None]:
        number, step = start.open()
        return flattened(
            feed.blocks(dataclasses.replace(assignment, start_step=step), number, stop)
        )

    def on_taken(item: bridge.Arrays | None, waited: float) -> None:
        start.on_taken(None if item is None else int(item[0][0]), waited)

    def build(tensors: Iterator[tf.Tensor]) -> Nest:
        built = packing.build(tensors, batch_size)
        return map_with_paths(lambda _, at: None if at is None else built[at], element)

    dataset = bridge.stream(
        make_pass,
        packing.blank(),
        BLOCKS_AHEAD,
        build,
        unbatch=True,
        on_taken=on_taken,
        has_tensors=late is not None,
    )
    forms = [(layout.forms.get(at), layout.pads.get(at)) for at in flatten(element)]
    if any(form in ("padded", "sparse") for form, _ in forms):
        dataset = dataset.map(_without_ragged(batch_size, forms))
    return dataset


class _Packing:
    """How fields become the arrays that go to TensorFlow. Each costs time, so some are shared.

    The arrays are: the block's shape; each stack of scalar columns; the dictionary and the codes of
    all coded text; and then those of each other field.
    """

    def __init__(self, fields: Sequence[FieldSpec], batch_size: int) -> None:
        self._fields, self._batch_size = fields, batch_size
        scalars = [field.dtype if field.is_array and not field.dims else None for field in fields]
        self._stacks = ops.group_indices(scalars, _LEAST_STACKED)
        self._coded = [index for index, field in enumerate(fields) if field.is_coded]
        self._others = sorted(set(range(len(fields))).difference(self._coded, *self._stacks))

    def blank(self) -> list[np.ndarray]:
        return self.flatten(Block(0, [field.empty() for field in self._fields]))

    def flatten(self, block: Block) -> list[np.ndarray]:
        batches, columns = block
        shape = batches, len(columns[0]) // batches if batches else self._batch_size
        arrays = [np.array(shape, np.int64)]
        for indices in self._stacks:
            arrays.append(
                ops.stacked([columns[at] for at in indices]).reshape(len(indices), *shape)
            )
        if self._coded:
            texts, codes = _one_dictionary([columns[at] for at in self._coded])
            arrays += [*_strings(texts), codes.reshape(len(codes), *shape, 1)]
        for index in self._others:
            field, column = self._fields[index], columns[index]
            if field.is_array:
                arrays.append(column.reshape(*shape, *field.dims))
                continue
            values, levels = ops.unwrap(ops.plain(column))
            is_text = field.is_string
            arrays += _strings(values) if is_text else [ops.numbers_of(values)]
            arrays += [level for level in reversed(levels) if isinstance(level, np.ndarray)]
        return arrays

    def build(self, tensors: Iterator[tf.Tensor], batch_size: int | None) -> dict[int, tf.Tensor]:
        """Return each field as [batches, batch_size, *dims], by its index."""
        shape = shaped(next(tensors), [2])
        built: dict[int, tf.Tensor] = {}
        for indices in self._stacks:
            stack = shaped(next(tensors), [len(indices), None, batch_size])
            built.update(zip(indices, tf.unstack(stack), strict=True))
        if self._coded:
            texts = _build_strings(tensors)
            codes = shaped(next(tensors), [len(self._coded), None, batch_size, 1])
            stack = tf.gather_nd(texts, codes)  # on strings, twice as fast as gather
            built.update(zip(self._coded, tf.unstack(stack), strict=True))
        for index in self._others:
            built[index] = _build(tensors, self._fields[index], shape, batch_size)
        return built


def _one_dictionary(columns: Sequence[pa.Array]) -> tuple[pa.Array, np.ndarray]:
    """Return the texts that these columns use, and their codes as [column, row]."""
    stack, parts, count = aligned_empty((len(columns), len(columns[0])), ops.CODE), [], 0
    for column, out in zip(columns, stack, strict=True):
        if not ops.is_coded(column):
            texts, out[:] = column, np.arange(count, count + len(column))
        else:
            codes, texts = ops.codes_of(column)
            if 4 * len(texts) > len(codes) or len(ops.bytes_of(texts)) > codes.nbytes:
                codes, texts = ops.codes_of(ops.without_unused_texts(column))
            np.add(codes, count, out=out)
        parts.append(texts)
        count += len(texts)
    return pa.concat_arrays(parts), stack


def _strings(values: pa.Array) -> list[np.ndarray]:
    """Many strings cross as one, with starts and lengths, so Python makes no object for each."""
    offsets = ops.offsets_of(values)
    first, size = int(offsets[0]), int(offsets[-1] - offsets[0])
    joined = np.empty(1, object)
    joined[0] = values.buffers()[2].slice(first, size).to_pybytes() if size else b""
    return [joined, offsets[:-1] - first, np.diff(offsets)]


def _build_strings(tensors: Iterator[tf.Tensor]) -> tf.Tensor:
    return tf.strings.substr(*(shaped(next(tensors), [None]) for _ in range(3)))


def _build(
    tensors: Iterator[tf.Tensor], field: FieldSpec, shape: tf.Tensor, batch_size: int | None
) -> tf.Tensor | tf.RaggedTensor:
    """Return one field as [batches, batch_size, *dims]."""
    if field.is_array:
        return shaped(next(tensors), [None, batch_size, *field.dims])
    values = _build_strings(tensors) if field.is_string else shaped(next(tensors), [None])
    dims = list(field.dims)
    if None not in dims:
        return in_batches(values, shape, batch_size, dims)
    dense = dims[len(dims) - dims[::-1].index(None) :]
    values = tf.reshape(values, [-1, *dense])
    for size in reversed(dims[: len(dims) - len(dense)]):
        if size is None:
            splits = shaped(next(tensors), [None])
            values = tf.RaggedTensor.from_row_splits(values, splits, validate=False)
        else:
            values = tf.RaggedTensor.from_uniform_row_length(values, size, validate=False)
    return in_batches(values, shape, batch_size)


def _without_ragged(
    batch_size: int | None, forms: Sequence[tuple[object, object]]
) -> Callable[..., Nest]:
    """Return a function that gives each tensor its form and pad: padded, sparse or as it is."""

    def convert(tensor: tf.Tensor, form: object, pad: object) -> tf.Tensor | tf.SparseTensor:
        if form not in ("padded", "sparse"):
            return tensor
        # A fixed dimension under empty lists holds no value, and TensorFlow would make it 0.
        shape = [batch_size, *tensor.shape[1:]]
        if form == "padded":
            return shaped(tensor.to_tensor(pad, shape=shape), shape)
        sparse = tensor.to_sparse()
        sizes = [size or sparse.dense_shape[axis] for axis, size in enumerate(shape)]
        dense_shape = tf.stack([tf.cast(size, tf.int64) for size in sizes])
        return shaped(tf.SparseTensor(sparse.indices, sparse.values, dense_shape), shape)

    @bridge.no_autograph
    def convert_all(*element: Nest) -> Nest:
        batch = element if len(element) > 1 else element[0]
        return pack_like(
            batch, (convert(t, *f) for t, f in zip(flatten(batch), forms, strict=True))
        )

    return convert_all
