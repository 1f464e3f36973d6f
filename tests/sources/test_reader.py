import gc
import itertools
import threading
import time
import traceback
import weakref

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.helpers import batches, our_threads


def reading(*results):
    return iter(results).__next__


def test_a_nest_keeps_its_form_and_the_first_batch_is_delivered():
    def batch(rows):
        return {"a": {"image": np.ones((rows, 3, 2), np.uint8)}, "t": ["x\0"] * rows}, 1.5

    fn = ifn.reader_input_fn(reading(batch(1), batch(2)))
    assert fn.element_spec == (
        {
            "a": {"image": tf.TensorSpec([None, 3, 2], tf.uint8)},
            "t": tf.TensorSpec([None], tf.string),
        },
        tf.TensorSpec([], tf.float64),
    )
    assert [features["t"] for features, _ in batches(fn())] == [[b"x\0"], [b"x\0"] * 2]


def test_it_is_called_once_a_step_on_one_thread_and_never_ahead():
    threads = []

    def reader():
        threads.append(threading.get_ident())
        return np.array([len(threads)])

    iterator = iter(ifn.reader_input_fn(reader)().map(lambda x: x + 0))
    for step in range(1, 6):
        assert next(iterator) == step
        time.sleep(0.02)
        assert len(threads) == step
    assert len(set(threads)) == 1
    del iterator
    assert not our_threads()


def test_batches_read_ahead_are_kept_for_the_next_pass():
    fn = ifn.reader_input_fn(reading(*np.arange(9).reshape(9, 1)), prefetch=3)
    assert batches(fn().take(2)) + batches(fn()) == [[i] for i in range(9)]
    with pytest.warns(UserWarning, match="no batches left"):
        assert batches(fn()) == []


def test_a_refilled_array_gives_each_batch_its_own_values():
    buffer, numbers = np.zeros(4096), iter(range(20))

    def reader():
        buffer[:] = next(numbers)
        return {"x": buffer}

    held = list(ifn.reader_input_fn(reader, prefetch=2)())
    assert [set(batch["x"].numpy()) for batch in held] == [{i} for i in range(20)]


@pytest.mark.parametrize(
    ("third", "message"),
    [
        ({"x": np.zeros((2, 4))}, r"\['x'\] has shape \(2, 4\) in batch 3, where \(None, 3\)"),
        ({"x": np.zeros((2, 3), "i4")}, r"\['x'\] has dtype int32 in batch 3, where float64"),
        ({"y": np.zeros((2, 3))}, "batch 3 has the fields 'y', where 'x' are expected"),
        (None, "holds None.*\n.*StopIteration"),
    ],
)
def test_a_batch_that_differs_is_named(third, message):
    good = {"x": np.zeros((2, 3))}
    with pytest.raises(ifn.InputError, match=message):
        batches(ifn.reader_input_fn(reading(good, good, third))())


def test_a_spec_needs_no_first_batch_and_casts_what_fits():
    calls = itertools.count()
    spec = {"x": tf.TensorSpec([1, None], tf.int8)}
    fn = ifn.reader_input_fn(lambda: {"x": [[100 * next(calls)]]}, spec=spec)
    assert fn().element_spec == spec
    assert batches(fn().take(2)) == [{"x": [[0]]}, {"x": [[100]]}]
    with pytest.raises(ifn.InputError, match="the value 200"):
        batches(fn())


@pytest.mark.parametrize(
    "error", [ZeroDivisionError("mine"), tf.errors.OutOfRangeError(None, None, "mine")]
)
def test_the_readers_own_exception_and_traceback_reach_the_user(error):
    def failing_reader():
        raise error

    fn = ifn.reader_input_fn(failing_reader, spec=tf.TensorSpec([], tf.int32))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)mine.*failing_reader"):
        list(fn())
    with pytest.raises(type(error)) as raised:
        batches(fn())
    assert "failing_reader" in "".join(traceback.format_exception(raised.value))


def test_common_mistakes_are_explained():
    with pytest.raises(TypeError, match="the reader's result"):
        ifn.reader_input_fn({"x": np.zeros(3)})
    with pytest.raises(TypeError, match=r"lambda: next\(iterator\)"):
        ifn.reader_input_fn(iter([]))
    with pytest.raises(ifn.InputError, match="before its first batch"):
        ifn.reader_input_fn(reading())()
    with pytest.raises(ifn.InputError, match="Did you mean 'labels'"):
        ifn.reader_input_fn(reading({"labels": [1]}), label="label")()


def over_array(data):
    return ifn.numpy_input_fn({"x": data}, shuffle=False)


def over_reader(data):
    return ifn.reader_input_fn(lambda: data[:2])


def over_generator(data):
    return ifn.generator_input_fn(lambda: ({"x": x} for x in data), shuffle=False)


@pytest.mark.slow
@pytest.mark.parametrize("make", [over_array, over_reader, over_generator])
def test_memory_is_returned_when_an_input_is_deleted(make):
    alive = []
    for round in range(50 if make is over_array else 4):
        data = np.zeros(10_000_000, np.uint8)
        alive.append(weakref.ref(data))
        if round % 2:
            with tf.Graph().as_default(), tf.compat.v1.Session() as session:
                session.run(
                    tf.compat.v1.data.make_one_shot_iterator(make(data).dataset()).get_next()
                )
            del session
        else:
            next(iter(make(data)()))
    del data
    next(iter(make(np.zeros(2))()))  # TensorFlow returns borrowed arrays on its next callback
    gc.collect()
    assert not [ref for ref in alive if ref() is not None]
