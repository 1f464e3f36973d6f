"""Training starts no step without a batch, and does not wait for a step that never comes."""

import numpy as np
import pytest
import tensorflow as tf

import inputfns as ifn
from tests.estimator.models import line_data, v1

IDS = np.array([0, 1, 2, 1, 0, 2])


def sparse_adam(features, mode):
    table = v1.get_variable("table", initializer=[1.0, 2.0, 3.0])
    loss = tf.reduce_sum(tf.gather(table, tf.identity(features, "ids")) ** 2)
    train_op = v1.train.AdamOptimizer(0.1).minimize(loss, v1.train.get_global_step())
    runs = v1.get_variable("runs", initializer=0, trainable=False)
    return ifn.EstimatorSpec(mode, loss=loss, train_op=tf.group(train_op, runs.assign_add(1)))


def batches(ids):
    return ifn.numpy_input_fn(ids, batch_size=1, shuffle=False)


def state(estimator):
    names = estimator.get_variable_names()
    return {name: estimator.get_variable_value(name).tolist() for name in names}


@pytest.mark.slow
def test_two_parts_equal_one_run_exactly(tmp_path):
    whole = ifn.Estimator(sparse_adam, tmp_path / "whole").train(batches(IDS), steps=6)
    parts = ifn.Estimator(sparse_adam, tmp_path / "parts")
    assert state(parts.train(batches(IDS[:2])).train(batches(IDS[2:]))) == state(whole)


class Reads(ifn.SessionRunHook):
    def __init__(self, feed=None):
        self.feed = feed

    def before_run(self, run_context):
        run_context.session.run({"ids": ["ids:0"]}, self.feed)


@pytest.mark.slow
@pytest.mark.parametrize(("feed", "steps"), [(None, 2), ({"ids:0": [0]}, 5)])
def test_a_hook_may_take_batches_of_its_own(tmp_path, feed, steps):
    found = state(ifn.Estimator(sparse_adam, tmp_path).train(batches(IDS[:5]), [Reads(feed)]))
    assert found["runs"] == found["global_step"] == steps


def counting(period):
    """A model_fn that advances the global step once in `period` runs, or never for None."""

    def model_fn(features, labels, mode):
        runs = v1.get_variable("runs", initializer=0).assign_add(1)
        if period is not None:
            runs = v1.train.get_global_step().assign_add(
                tf.cast(tf.equal(runs % period, 0), tf.int64)
            )
        return ifn.EstimatorSpec(mode, loss=tf.reduce_sum(labels), train_op=runs)

    return model_fn


def test_a_step_that_can_never_come_raises(tmp_path):
    with (
        pytest.warns(UserWarning, match="stayed at 0"),
        pytest.raises(ifn.InputError, match=r"does not increment.*\n.*global_step="),
    ):
        ifn.Estimator(counting(None), tmp_path).train(line_data(None), steps=1)


def test_a_step_that_comes_seldom_is_waited_for(tmp_path):
    with pytest.warns(UserWarning, match="stayed at 0"):
        estimator = ifn.Estimator(counting(1100), tmp_path).train(line_data(None), steps=1)
    assert estimator.last_run.steps == 1100
