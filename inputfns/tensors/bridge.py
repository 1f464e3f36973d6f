"""The one place where TensorFlow calls Python: a stateful py_func inside a Dataset.

Two things must end when TensorFlow lets go of them, and tf.data has no public way to say so (the
one in `from_generator` complains at exit). One is a pass, with its threads and files, which ends
with its iterator. The other is the data, which must not be owned by the callback, since TensorFlow
keeps callbacks for ever. So each is owned by a *handle*: a scalar tensor whose memory we lend
through DLPack, and get back the moment its last user is gone.

TensorFlow can neither cancel a py_func nor return to Python while one runs. So a call never waits
long: without data it returns a blank item, and the graph asks again unless it has been cancelled.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np
import tensorflow as tf

from inputfns.sources.arrays import aligned_empty
from inputfns.support.nests import Nest
from inputfns.support.threads import NOT_READY, Prefetcher
from inputfns.tensors import failures, interrupts

Arrays = Sequence[np.ndarray]
MakePass = Callable[[threading.Event], Generator[Arrays, None, None]]

OnTaken = Callable[[Arrays | None], None]

no_autograph = tf.autograph.experimental.do_not_convert

_QUIET_SECONDS, _MOST_EXIT_SECONDS = 0.05, 2.0

# A status is three flags: not interrupted, ready, not ended.
_ITEM = np.ones(3, bool)
_INTERRUPTED, _NOT_READY, _END = (np.arange(3) != flag for flag in range(3))


class _Producer:
    """Opens one pass after another."""

    def __init__(self, make_pass: MakePass, blank: Arrays, depth: int, on_taken: OnTaken) -> None:
        self.make_pass, self.blank, self.depth, self.on_taken = make_pass, blank, depth, on_taken
        interrupts.listen_for(self)


class _Pass:
    """What one iterator reads."""

    def __init__(self, producer: _Producer) -> None:
        stop = threading.Event()
        if _exiting.is_set():
            stop.set()
        items = producer.make_pass(stop)
        self._items = Prefetcher(items, 0 if stop.is_set() else producer.depth, stop)
        self._producer = producer
        self._watch: interrupts.InterruptWatch | None = None
        self.close = self._items.close

    def fetch(self) -> Arrays:
        """Return a status, and an item or the blank."""
        item = self._items.get()
        if item is not NOT_READY:
            self._watch = None
            self._producer.on_taken(item)
            return [_END, *self._producer.blank] if item is None else [_ITEM, *item]
        if self._watch is None:
            self._watch = interrupts.InterruptWatch()
        elif self._watch.interrupted():
            self._watch = None
            return [_INTERRUPTED, *self._producer.blank]
        return [_NOT_READY, *self._producer.blank]


_numbers = itertools.count(1)
_producers: weakref.WeakValueDictionary[int, _Producer] = weakref.WeakValueDictionary()
_passes: dict[int, _Pass] = {}
_calls: set[int] = set()  # threads that TensorFlow has sent into Python
_exiting = threading.Event()


def stream(
    make_pass: MakePass,
    blank: Arrays,
    depth: int,
    build: Callable[[Iterator[tf.Tensor]], Nest],
    unbatch: bool = False,
    on_taken: OnTaken = lambda _: None,
    inline: bool = False,
    has_tensors: bool = False,
) -> tf.data.Dataset:
    """Return a Dataset that runs `make_pass(stop)` each time it is iterated.

    `blank` has the items' dtypes. `build(tensors)` makes an element of an item, or with `unbatch`
    a stack of elements. `on_taken` is told each item that TensorFlow takes, and None for the end.
    `inline` is for items so small that a change of threads would take longer than they do.
    With `has_tensors`, an item may hold eager tensors in place of arrays.
    """
    producer, number = _Producer(make_pass, blank, depth, on_taken), next(_numbers)
    _producers[number] = producer
    dtypes = [
        tf.string if array.dtype == object else tf.as_dtype(array.dtype)
        for array in (_ITEM, *blank)
    ]

    @no_autograph
    def open_pass(producer_handle: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.py_function(_open_pass, [producer_handle], tf.int64, "inputfns"), [])

    @no_autograph
    def fetch(pass_handle: tf.Tensor) -> tuple[tf.Tensor, ...]:
        call = tf.py_function if has_tensors else tf.numpy_function
        status, *item = call(_fetch, [pass_handle], dtypes, name="inputfns")
        status.set_shape([3])
        not_interrupted, ready, not_ended = tf.unstack(status)
        # Unlike an exception in Python, a failed Assert is not logged with a traceback.
        check = tf.raw_ops.Assert(condition=not_interrupted, data=[interrupts.INTERRUPTED])
        with tf.control_dependencies([check]):
            return tf.raw_ops.LoopCond(input=ready), not_ended, *item  # It fails once cancelled.

    @no_autograph
    def slices(ready: tf.Tensor, not_ended: tf.Tensor, *item: tf.Tensor) -> tf.data.Dataset:
        """Unlike `unbatch`, this copies nothing where a slice is aligned."""
        return tf.data.Dataset.from_tensor_slices(build(iter(item)))

    @no_autograph
    def run_pass(pass_handle: tf.Tensor) -> tf.data.Dataset:
        handles = tf.data.Dataset.from_tensors(pass_handle).repeat()
        is_inline = inline and not interrupts.has_other_handlers()
        items = _map_inline(handles, fetch) if is_inline else handles.map(fetch)
        items = items.filter(no_autograph(lambda ready, *_: ready))
        items = items.take_while(no_autograph(lambda _, not_ended, *item: not_ended))
        if unbatch:
            return items.flat_map(slices)
        return items.map(no_autograph(lambda _, not_ended, *item: build(iter(item))))

    if tf.executing_eagerly():
        handle = _handle(number, lambda: producer)
    else:
        handle = tf.constant(number, tf.int64)
        with tf.init_scope():
            graph = tf.compat.v1.get_default_graph()
        _keep_alive(graph, producer)
    dataset = tf.data.Dataset.from_tensors(handle).map(open_pass).flat_map(run_pass)
    # tf.distribute copies a Dataset, and a copied handle owns nothing.
    _keep_alive(dataset, producer)
    return dataset


def _map_inline(
    dataset: tf.data.Dataset, function: Callable[[tf.Tensor], tuple[tf.Tensor, ...]]
) -> tf.data.Dataset:
    """As `map`, but on the thread that asks for an element.

    That may be the main thread, where signal handlers run. One that raises would end the pass.
    """
    traced = tf.function(function, autograph=False).get_concrete_function(dataset.element_spec)
    traced.add_to_graph()
    specs = tuple(map(tf.TensorSpec.from_tensor, traced.outputs))
    variant = tf.raw_ops.MapDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        other_arguments=[],
        f=traced,
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
        use_inter_op_parallelism=False,
        preserve_cardinality=True,
    )
    return tf.data.experimental.from_variant(variant, specs)


def shaped(tensor: tf.Tensor, shape: Sequence[int | None]) -> tf.Tensor:
    """Give a py_func's result its static shape."""
    tensor.set_shape(shape)
    return tensor


def in_batches(
    rows: tf.Tensor | tf.RaggedTensor,
    shape: tf.Tensor,
    batch_size: int | None,
    dims: Sequence[int | None] = (),
) -> tf.Tensor | tf.RaggedTensor:
    """Return a block's ragged rows, or its dense values, as [batches, batch_size, *dims]."""
    if isinstance(rows, tf.RaggedTensor):
        length = batch_size or shape[1]
        return tf.RaggedTensor.from_uniform_row_length(rows, length, shape[0], validate=False)
    whole = tf.concat([shape, tf.constant(dims, shape.dtype)], 0) if dims else shape
    return shaped(tf.reshape(rows, whole), [None, batch_size, *dims])


def _keep_alive(owner: object, producer: _Producer) -> None:
    """Keep the producer alive for as long as the owner."""
    weakref.finalize(owner, lambda: producer).atexit = False


def _handle(number: int, when_released: Callable[[], object]) -> tf.Tensor:
    memory = aligned_empty((), np.int64)
    memory[...] = number
    weakref.finalize(memory, when_released).atexit = False
    return tf.experimental.dlpack.from_dlpack(memory.__dlpack__())


@contextlib.contextmanager
def _called_by_tensorflow() -> Generator[None, None, None]:
    _calls.add(threading.get_ident())
    try:
        yield
    except BaseException as error:
        raise failures.wrap(error) from None
    finally:
        _calls.discard(threading.get_ident())


@no_autograph
def _open_pass(producer_handle: tf.Tensor) -> tf.Tensor:
    with _called_by_tensorflow():
        number = next(_numbers)
        _passes[number] = _Pass(_producers[int(producer_handle)])
        return _handle(number, lambda: _passes.pop(number).close())


@no_autograph
def _fetch(pass_handle: np.ndarray) -> Arrays:
    with _called_by_tensorflow():
        interrupts.stand_in()  # A notebook puts the default handler back for each cell.
        return _passes[int(pass_handle)].fetch()


@atexit.register
def _end_all_passes() -> None:
    """A TensorFlow thread that enters Python during shutdown aborts the process, so drain them."""
    _exiting.set()
    open_passes = list(_passes.values())
    for each in open_passes:
        each.close()
    deadline = time.monotonic() + _MOST_EXIT_SECONDS
    while open_passes and time.monotonic() < deadline:
        time.sleep(_QUIET_SECONDS)
        if not _calls:
            break
