"""An exception in the user's code reaches the user, and is never taken for the end of the data."""

import traceback

import pytest
import tensorflow as tf

from tests.estimator.models import line_data
from tests.helpers import batches, our_threads
from tests.tensors.troubled import CONSUMERS, KINDS, estimator, train, troubled

MESSAGE = "a long story " * 100 + "and its end"


def raising(error):
    def my_own_code():
        raise error

    return my_own_code


def out_of_range():
    return tf.errors.OutOfRangeError(None, None, MESSAGE)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_estimator_raises_the_error_itself_with_its_traceback(tmp_path, kind):
    error = out_of_range()  # the hardest: to TensorFlow it means the end of the data
    with pytest.raises(type(error)) as raised:
        train(troubled(kind, raising(error), tmp_path), tmp_path)
    assert raised.value is error
    assert traceback.extract_tb(error.__traceback__)[-1].name == "my_own_code"
    assert not our_threads()


@pytest.mark.parametrize("error", [out_of_range(), tf.errors.AbortedError(None, None, "retried")])
def test_evaluate_and_predict_raise_it_too(tmp_path, error):
    trained = estimator(tmp_path).train(line_data(1))
    with pytest.raises(type(error)):
        trained.evaluate(troubled("source", raising(error), tmp_path))
    with pytest.raises(type(error)):
        list(trained.predict(troubled("reader", raising(error), tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize("consumer", ["eager", "keras"])
@pytest.mark.parametrize("kind", KINDS)
def test_tf_data_and_keras_give_the_whole_message(tmp_path, kind, consumer):
    with pytest.raises(tf.errors.InvalidArgumentError) as raised:
        CONSUMERS[consumer](troubled(kind, raising(out_of_range()), tmp_path), tmp_path)
    assert MESSAGE in raised.value.message
    assert "OutOfRangeError" in raised.value.message
    assert "my_own_code" in raised.value.message


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "reader"])
def test_only_a_reader_may_end_the_data_with_stop_iteration(tmp_path, kind):
    with pytest.raises((RuntimeError, ValueError), match="raised StopIteration"):
        batches(troubled(kind, raising(StopIteration()), tmp_path)())


def test_an_error_keeps_the_one_that_led_to_it(tmp_path):
    def trouble():
        try:
            {}["first"]
        except KeyError:
            raise OSError("second")  # noqa: B904

    with pytest.raises(OSError) as raised:
        batches(troubled("source", trouble, tmp_path)())
    story = "".join(traceback.format_exception(raised.value))
    assert "KeyError: 'first'" in story
    assert "InvalidArgumentError" not in story
