"""How an input's Dataset gets its data from Python: through a stateful py_func.

Two things must end when TensorFlow lets go of them, and tf.data has no public way to say so (the
one in `from_generator` complains at exit). One is a pass, with its threads and files, which ends
with its iterator. The other is the data, which must not be owned by the callback, since TensorFlow
keeps callbacks for ever. So each is owned by a *handle*: a scalar tensor whose memory we lend
through DLPack, and get back the moment its last user is gone. A Dataset that is built in a graph
has a plain constant as the data's handle, and the graph owns the data.

TensorFlow can neither cancel a py_func nor return to Python while one runs. So a call never waits
long: without data it returns a blank item, and the graph asks again unless it has been cancelled.

A pass is over once it has raised, and after a Ctrl-C, which may have cost its caller a batch. Every
later call then fails as *cancelled*, the one kind of error that `Dataset.ignore_errors` passes on.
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
from inputfns.support.user_warnings import warn
from inputfns.tensors import failures, interrupts

Arrays = Sequence[np.ndarray]
MakePass = Callable[[threading.Event], Generator[Arrays, None, None]]

OnTaken = Callable[[Arrays | None, float], None]
"""Is told each item that TensorFlow takes, or None for the end, and the seconds that it waited."""

no_autograph = tf.autograph.experimental.do_not_convert

# At exit: how often to look for calls from TensorFlow, and how long to wait for them in all.
_QUIET_SECONDS, _MOST_EXIT_SECONDS = 0.05, 2.0

# A status is three flags: is sound, is ready, has more. `_END` is the regular end of a pass, and
# `_OVER` is its end after an error or Ctrl-C.
_ITEM, _NOT_READY = np.array([True, True, True]), np.array([True, False, True])
_END, _OVER = np.array([True, True, False]), np.array([False, True, False])
_WHY_OVER = "An inputfns iterator cannot go on after an error or Ctrl-C. Make a new one."


class _Producer:
    """Holds what one Dataset needs to open a pass. It owns the data, through `make_pass`.

    The attributes are the arguments of `stream`, which describes them.
    """

    def __init__(self, make_pass: MakePass, blank: Arrays, depth: int, on_taken: OnTaken) -> None:
        self.make_pass, self.blank, self.depth, self.on_taken = make_pass, blank, depth, on_taken
        interrupts.listen_for(self)


class _Pass:
    """What one iterator reads: the items of one pass, prefetched up to the producer's depth."""

    def __init__(self, producer: _Producer) -> None:
        stop = threading.Event()
        if _exiting.is_set():
            stop.set()
        items = producer.make_pass(stop)
        self._items = Prefetcher(items, 0 if stop.is_set() else producer.depth, stop)
        self._producer = producer
        self._interrupts = interrupts.count()  # The count of Ctrl-Cs as of the latest fetch.
        # None while the pass is sound. After that it is the error to warn of once, or "" if there
        # is nothing to say.
        self._failure: str | None = None
        self._waited = 0.0  # The seconds spent waiting since the last item was taken.
        self.close = self._items.close

    def fetch(self) -> Arrays:
        """Return a status, followed by the arrays of the next item or, without one, of the blank.

        An error of the pass is raised once. Every later call returns the status `_OVER`, as does
        every call after a Ctrl-C that raises KeyboardInterrupt.
        """
        interrupts_before, self._interrupts = self._interrupts, interrupts.count()
        if self._interrupts > interrupts_before and interrupts.will_raise():
            self._failure = ""
        if self._failure is not None:
            if self._failure:
                warn(f"this iterator has ended, since it could not go on after {self._failure}")
            self._failure = ""
            return [_OVER, *self._producer.blank]
        asked_at = time.perf_counter()
        try:
            item = self._items.get()
        except BaseException as error:
            self._failure = f"{type(error).__name__}: {error}"
            raise
        self._waited += time.perf_counter() - asked_at
        if item is NOT_READY:
            return [_NOT_READY, *self._producer.blank]
        self._producer.on_taken(item, self._waited)
        self._waited = 0.0
        return [_END, *self._producer.blank] if item is None else [_ITEM, *item]


# A handle's value is one of these numbers, under which Python finds its producer or its pass.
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
    on_taken: OnTaken = lambda item, waited: None,
    has_tensors: bool = False,
) -> tf.data.Dataset:
    """Return a Dataset that runs `make_pass(stop)` each time it is iterated.

    The event `stop` is set when the pass is to end early. An item is a list of arrays that the pass
    yields. `blank` is an item that gives their dtypes, and is sent in place of one that is not
    ready. A thread reads up to `depth` items ahead, and with 0 there is no such thread.

    `build(tensors)` makes an element of an item, or with `unbatch` a stack of elements. `on_taken`
    is told each item that TensorFlow takes, or None for the end, and the seconds that it waited.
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
        is_sound, is_ready, has_more = tf.unstack(status)
        is_ready = tf.raw_ops.LoopCond(input=is_ready)  # It fails once cancelled.
        return is_ready, has_more, is_sound, *item

    @no_autograph
    def fetch_the_end(pass_handle: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Ask once more, to tell an end from a failure. Asking at every item would be slow."""
        results = fetch(pass_handle)
        with tf.control_dependencies([_cancel_unless(results[2])]):
            return results[0], tf.identity(results[1]), *results[2:]

    @no_autograph
    def slices(*flags_and_item: tf.Tensor) -> tf.data.Dataset:
        """Unlike `unbatch`, this copies nothing where a slice is aligned."""
        return tf.data.Dataset.from_tensor_slices(build(iter(flags_and_item[3:])))

    @no_autograph
    def run_pass(pass_handle: tf.Tensor) -> tf.data.Dataset:
        # Fetch again and again, drop the blanks, and stop at the first status without more.
        handles = tf.data.Dataset.from_tensors(pass_handle).repeat()
        items = handles.map(fetch).filter(no_autograph(lambda ready, *_: ready))
        has_more = no_autograph(lambda _, has_more, *others: has_more)
        end = handles.map(fetch_the_end).take_while(has_more)
        items = items.take_while(has_more).concatenate(end)
        if unbatch:
            return items.flat_map(slices)
        return items.map(no_autograph(lambda *flags_and_item: build(iter(flags_and_item[3:]))))

    if tf.executing_eagerly():
        # The callback does nothing, but it refers to the producer until the handle is released.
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


def _cancel_unless(is_sound: tf.Tensor) -> tf.Operation:
    """Return an op that fails as *cancelled* unless `is_sound` is true.

    A py_func cannot raise that kind of error, but a closed queue does if it is given any item. So
    the op gives a closed queue one item on failure, and none otherwise. The queue's name is the
    explanation, so that it shows in the error's message.
    """
    queue = tf.raw_ops.FIFOQueueV2(component_types=[tf.bool], shapes=[[]], shared_name=_WHY_OVER)
    items = tf.fill([1 - tf.cast(is_sound, tf.int32)], True)
    with tf.control_dependencies(
        [tf.raw_ops.QueueCloseV2(handle=queue, cancel_pending_enqueues=True)]
    ):
        return tf.raw_ops.QueueEnqueueManyV2(handle=queue, components=[items])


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
    """Return a block's ragged rows, or its dense values, as `[batches, batch_size, *dims]`.

    `shape` holds the number of batches and the rows in each, as known when the graph runs.
    `batch_size` is the latter if it is known statically, and otherwise None.
    """
    if isinstance(rows, tf.RaggedTensor):
        length = batch_size or shape[1]
        return tf.RaggedTensor.from_uniform_row_length(rows, length, shape[0], validate=False)
    whole = tf.concat([shape, tf.constant(dims, shape.dtype)], 0) if dims else shape
    return shaped(tf.reshape(rows, whole), [None, batch_size, *dims])


def _keep_alive(owner: object, producer: _Producer) -> None:
    """Keep the producer alive for as long as the owner."""
    weakref.finalize(owner, lambda: producer).atexit = False


def _handle(number: int, when_released: Callable[[], object]) -> tf.Tensor:
    """Return a scalar tensor of `number`. `when_released` is called once its last user is gone."""
    memory = aligned_empty((), np.int64)
    memory[...] = number
    weakref.finalize(memory, when_released).atexit = False
    return tf.experimental.dlpack.from_dlpack(memory.__dlpack__())


@contextlib.contextmanager
def _called_by_tensorflow() -> Generator[None, None, None]:
    """Note this thread as inside a py_func, and wrap any error so that it survives TensorFlow."""
    _calls.add(threading.get_ident())
    try:
        yield
    except BaseException as error:
        raise failures.wrap(error) from None
    finally:
        _calls.discard(threading.get_ident())


@no_autograph
def _open_pass(producer_handle: tf.Tensor) -> tf.Tensor:
    """Begin a pass, and return its handle. The pass is closed when the handle is released."""
    with _called_by_tensorflow():
        number = next(_numbers)
        _passes[number] = _Pass(_producers[int(producer_handle)])
        return _handle(number, lambda: _passes.pop(number).close())


@no_autograph
def _fetch(pass_handle: np.ndarray) -> Arrays:
    with _called_by_tensorflow():
        return _passes[int(pass_handle)].fetch()


@atexit.register
def _end_all_passes() -> None:
    """Close every open pass at exit, and wait briefly until TensorFlow has stopped calling.

    A TensorFlow thread that enters Python during shutdown aborts the process.
    """
    _exiting.set()
    open_passes = list(_passes.values())
    for open_pass in open_passes:
        open_pass.close()
    deadline = time.monotonic() + _MOST_EXIT_SECONDS
    while open_passes and time.monotonic() < deadline:
        time.sleep(_QUIET_SECONDS)
        if not _calls:
            break
