"""A program that ends inputs in every way, for test_endings.py. It sends itself real signals."""

import contextlib
import gc
import itertools
import os
import signal
import sys
import tempfile
import threading
import traceback
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import open_names, open_scratch, our_threads
from tests.tensors.troubled import CONSUMERS, KINDS, ROWS, Pieces, rows_of, troubled


def _place(frame):
    """Return the frame that waits for a batch."""
    stack = [each for each, _ in traceback.walk_stack(frame)]
    waiting = [each for each in stack if each.f_code.co_name == "iterator_get_next"]
    return id(waiting[-1] if waiting else frame)


class Stall:
    """Blocks whoever calls it until `over` is set. A call may set off a Ctrl-C."""

    def __init__(self, interrupt=True):
        self.begun, self.over = threading.Event(), threading.Event()
        self._timer = threading.Timer(0.3, self._interrupt) if interrupt else None

    def __call__(self):
        if not self.begun.is_set():
            self.begun.set()
            if self._timer:
                self._timer.start()
        self.over.wait()

    def _interrupt(self):
        """The consumer may still be busy with the batches before the stall."""
        main, before = threading.main_thread().ident, None
        while before != (before := _place(sys._current_frames()[main])):
            self.over.wait(0.2)
        os.kill(os.getpid(), signal.SIGINT)


@contextlib.contextmanager
def nothing_left(name):
    print(name, flush=True)
    yield
    for thread in our_threads():
        thread.join(0.5)
    for _ in range(2):  # A graph's functions become garbage only once the graph is gone.
        gc.collect()
    assert not our_threads()
    assert not [name for name in open_names() if "rows." in name]
    assert not open_scratch(tempfile.gettempdir())
    assert not list(Path(tempfile.gettempdir()).glob("inputfns*"))


def going_on_after_ctrl_c_raises(kind, folder):
    stall, seen = Stall(), []
    iterator = iter(troubled(kind, stall, folder)())
    with pytest.raises(KeyboardInterrupt):
        for batch in iterator:
            seen += rows_of(batch)
    stall.over.set()
    assert seen == list(range(len(seen)))
    for _ in range(2):
        with pytest.raises(tf.errors.CancelledError, match="Ctrl-C"):
            next(iterator)


def ctrl_c_ends_the_call(consume, kind, folder):
    stall = Stall()
    with pytest.raises(KeyboardInterrupt):
        consume(troubled(kind, stall, folder), folder)
    stall.over.set()


def a_stalled_iterator_can_be_dropped(kind, folder):
    stall = Stall(interrupt=False)
    iterator = iter(troubled(kind, stall, folder)().prefetch(ROWS))
    next(iterator)
    stall.begun.wait()
    del iterator
    stall.over.set()


def a_handler_of_the_users_own_lets_the_step_finish(folder):
    stall, calls = Stall(), []
    signal.signal(signal.SIGINT, lambda *_: calls.append(1))
    dataset = troubled("reader", stall, folder)()
    threading.Timer(1.5, stall.over.set).start()
    assert [row for batch in dataset for row in rows_of(batch)] == list(range(ROWS))
    assert calls == [1]
    signal.signal(signal.SIGINT, signal.default_int_handler)


def ctrl_c_never_costs_a_batch_without_a_word():
    """The interrupt may come just as TensorFlow returns a batch, which no one then gets."""
    fn = ifn.reader_input_fn(lambda: np.array([0]))
    for attempt in range(20):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # as a notebook does
        next(iterator := iter(fn()))
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.02 + attempt / 9000, os.kill, [os.getpid(), signal.SIGINT]).start()
            for _ in range(20_000):
                next(iterator)
        with pytest.raises(tf.errors.CancelledError):
            next(iterator)


def ctrl_c_ends_a_stall_under_ignore_errors(folder):
    stall = Stall()
    with pytest.raises(KeyboardInterrupt):
        list(troubled("reader", stall, folder)().ignore_errors())
    stall.over.set()


def a_handler_that_raises_is_not_caught_in_a_reader(folder):
    stall = Stall(interrupt=False)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    dataset = troubled("reader", stall, folder)()
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGTERM]).start()
    threading.Timer(1.2, stall.over.set).start()
    with pytest.raises(SystemExit):
        list(dataset)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def ctrl_c_ends_a_counting_pass():
    reads = itertools.count()

    def slow(_):
        if next(reads) == 2:
            os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait(0.05)

    with pytest.raises(KeyboardInterrupt):
        ifn.source_input_fn(Pieces(slow, 1000), filters=[("x", ">", 0)])
    assert not our_threads()
    assert next(reads) < 100


def ctrl_c_ends_a_parsing_pass(folder):
    path = folder / "long.csv"
    path.write_text("x,y\n" + "1,2\n" * 10_000_000)

    def interrupt():
        while not open_scratch(tempfile.gettempdir()):
            threading.Event().wait(0.005)
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        ifn.csv_input_fn(path)


def eager(folder):
    for kind in KINDS:
        with nothing_left(kind):
            going_on_after_ctrl_c_raises(kind, folder)
            a_stalled_iterator_can_be_dropped(kind, folder)
    with nothing_left("handler"):
        a_handler_of_the_users_own_lets_the_step_finish(folder)
        a_handler_that_raises_is_not_caught_in_a_reader(folder)
        ctrl_c_never_costs_a_batch_without_a_word()
        ctrl_c_ends_a_stall_under_ignore_errors(folder)
    with nothing_left("factories"):
        ctrl_c_ends_a_counting_pass()
        ctrl_c_ends_a_parsing_pass(folder)


def training(name, folder):
    for kind in KINDS:
        with nothing_left(kind):
            ctrl_c_ends_the_call(CONSUMERS[name], kind, folder)


def leaving(folder):
    """Exit by an uncaught Ctrl-C, with inputs of all kinds busy or stalled."""
    busy = ifn.numpy_input_fn({"x": np.arange(9)}, shuffle=True, num_epochs=None)
    iterators = [iter(busy().prefetch(tf.data.AUTOTUNE))]
    iterators += [
        iter(troubled(kind, Stall(interrupt=False), folder)().prefetch(ROWS)) for kind in KINDS
    ]
    for iterator in iterators:
        next(iterator)
    list(troubled("reader", Stall(), folder)())


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    print("begin", file=sys.stderr, flush=True)
    scenario, place = sys.argv[1], Path(sys.argv[2])
    if scenario in ("eager", "leaving"):
        globals()[scenario](place)
    else:
        training(scenario, place)
