"""Hands a block of many batches to TensorFlow as a few flat arrays, and slices it there.

A call across the bridge costs time, and so does each array in it. So `_Packing.flatten` packs a
whole block into few arrays, in Python. `_Packing.build` makes the ops that unpack them into one
tensor for each field, whose first axis tf.data then cuts into batches. The arrays have no names, so
the two methods must go through them in the same order.
"""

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

_LEAST_STACKED = 4  # Scalar columns of one dtype share an array if there are at least so many.


def batches_of(pipeline: Pipeline, assignment: Assignment, start: Start) -> tf.data.Dataset:
    """Return a Dataset of the pipeline's batches, whose iterators begin where `start` says."""
    # A nest of the form of one batch, with a field's index at each leaf.
    element = pipeline.layout.element(assignment.for_keras)
    layout, options, late = pipeline.layout, pipeline.options, LateParsing.of(pipeline)
    # `feed` gives the blocks and `packing` makes arrays of them. Late parsing does both itself.
    feed, packing = late or pipeline, late or _Packing(layout.fields, options.batch_size)
    # The static size of a batch, or None if a batch may be short.
    batch_size = options.batch_size if options.full_batches else None

    # Keep worker processes from one pass for the next. In a graph they are not kept, since a graph
    # makes one pass, and only the garbage collector would free it and them.
    if tf.executing_eagerly():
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
        # An item's first array is the block's shape, which begins with the number of batches.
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


def replayed(pipeline: Pipeline, block: Block) -> tf.data.Dataset:
    """Return a Dataset of one block's batches, again and again, to time the bridge alone."""
    packing = _Packing(pipeline.layout.fields, pipeline.options.batch_size)

    def make_pass(stop: threading.Event) -> Generator[bridge.Arrays, None, None]:
        while True:
            yield packing.flatten(block)

    def build(tensors: Iterator[tf.Tensor]) -> Nest:
        return packing.build(tensors, None)

    return bridge.stream(make_pass, packing.blank(), BLOCKS_AHEAD, build, unbatch=True)


class _Packing:
    """How fields become the arrays that go to TensorFlow. Each costs time, so some are shared.

    The arrays are: the block's shape, which is its number of batches and the rows in each; each
    stack of scalar columns; the dictionary and the codes of all coded text; and then those of each
    other field.
    """

    def __init__(self, fields: Sequence[FieldSpec], batch_size: int) -> None:
        self._fields, self._batch_size = fields, batch_size
        scalars = [field.dtype if field.is_array and not field.dims else None for field in fields]
        # These three hold indices of fields: a list for each stack of scalars of one dtype, the
        # fields of text that crosses as codes into a dictionary, and all the rest.
        self._stacks = ops.group_indices(scalars, _LEAST_STACKED)
        self._coded = [index for index, field in enumerate(fields) if field.is_coded]
        self._others = sorted(set(range(len(fields))).difference(self._coded, *self._stacks))

    def blank(self) -> list[np.ndarray]:
        """Return the arrays of an empty block, which show the bridge their number and dtypes."""
        return self.flatten(Block(0, [field.empty() for field in self._fields]))

    def flatten(self, block: Block) -> list[np.ndarray]:
        """Return a block's arrays, in the order that the class describes."""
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
            # Text and lists cross as flat values, and then their row splits, innermost first.
            values, levels = ops.unwrap(ops.plain(column))
            is_text = field.is_string
            arrays += _strings(values) if is_text else [ops.numbers_of(values)]
            arrays += [level for level in reversed(levels) if isinstance(level, np.ndarray)]
        return arrays

    def build(self, tensors: Iterator[tf.Tensor], batch_size: int | None) -> dict[int, tf.Tensor]:
        """Undo `flatten`: return each field as `[batches, batch_size, *dims]`, by its index.

        `batch_size` is None if a batch may be short.
        """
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
    """Return one dictionary of texts for these columns, and their codes as `[column, row]`.

    The columns' dictionaries are put end to end, and a plain column serves as its own. A coded
    column a, b, a and a plain one x, y, x give the texts a, b, x, y, x and the codes
    `[[0, 1, 0], [2, 3, 4]]`.
    """
    stack, parts, count = aligned_empty((len(columns), len(columns[0])), ops.CODE), [], 0
    for column, out in zip(columns, stack, strict=True):
        if not ops.is_coded(column):
            texts, out[:] = column, np.arange(count, count + len(column))
        else:
            codes, texts = ops.codes_of(column)
            # The dictionary crosses with every block, so one that is large beside the block is
            # first cut down to the texts in use.
            if 4 * len(texts) > len(codes) or len(ops.bytes_of(texts)) > codes.nbytes:
                codes, texts = ops.codes_of(ops.without_unused_texts(column))
            np.add(codes, count, out=out)
        parts.append(texts)
        count += len(texts)
    return pa.concat_arrays(parts), stack


def _strings(values: pa.Array) -> list[np.ndarray]:
    """Return the strings as three arrays: all their bytes as one string, starts and lengths.

    "ab" and "c" give `[b"abc"]`, `[0, 2]` and `[2, 1]`. So Python makes no object for each string.
    """
    offsets = ops.offsets_of(values)
    first, size = int(offsets[0]), int(offsets[-1] - offsets[0])
    joined = np.empty(1, object)
    joined[0] = values.buffers()[2].slice(first, size).to_pybytes() if size else b""
    return [joined, offsets[:-1] - first, np.diff(offsets)]


def _build_strings(tensors: Iterator[tf.Tensor]) -> tf.Tensor:
    """Undo `_strings`: take its three tensors, and return the vector of strings."""
    return tf.strings.substr(*(shaped(next(tensors), [None]) for _ in range(3)))


def _build(
    tensors: Iterator[tf.Tensor], field: FieldSpec, shape: tf.Tensor, batch_size: int | None
) -> tf.Tensor | tf.RaggedTensor:
    """Take one field's arrays from `tensors`, and return it as `[batches, batch_size, *dims]`.

    `shape` holds the block's number of batches and the rows in each.
    """
    if field.is_array:
        return shaped(next(tensors), [None, batch_size, *field.dims])
    values = _build_strings(tensors) if field.is_string else shaped(next(tensors), [None])
    dims = list(field.dims)
    if None not in dims:
        return in_batches(values, shape, batch_size, dims)
    # The dimensions after the last ragged one stay dense: [3] of [None, 3]. The others are wrapped
    # round the values, from the inside out.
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
    """Return a function that turns a batch's ragged tensors into padded or sparse ones.

    `forms` has the form and the pad value of each leaf of a batch, in order. Tensors of any other
    form stay as they are.
    """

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
