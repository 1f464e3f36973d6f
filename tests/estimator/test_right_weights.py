"""Weights that follow from the data and the model alone."""

import gc
import time

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import inputfns as ifn

v1 = tf.compat.v1
with_keras_3 = pytest.mark.skipif(keras.__version__ < "3", reason="it is about Keras 3's layers")


def sparse_adam(features, mode):
    table = v1.get_variable("table", initializer=np.ones((10, 2), np.float32))
    loss = tf.reduce_sum(tf.gather(table, features["id"]) ** 2)
    step = v1.train.AdamOptimizer(0.1).minimize(loss, v1.train.get_global_step())
    return ifn.EstimatorSpec(mode, loss=loss, train_op=step)


def state(estimator):
    return {name: estimator.get_variable_value(name) for name in estimator.get_variable_names()}


def test_raising_num_epochs_gives_the_state_of_one_run(tmp_path):
    fn = ifn.numpy_input_fn({"id": np.arange(10)}, batch_size=5, shuffle=False, resume=True)
    whole, stepwise = (ifn.Estimator(sparse_adam, tmp_path / name) for name in "ab")
    whole.train(fn.replace(num_epochs=3))
    for epochs in 1, 2, 3:
        stepwise.train(fn.replace(num_epochs=epochs))
    np.testing.assert_equal(state(stepwise), state(whole))


@pytest.mark.parametrize("form", ["op", "function", "loop"])
def test_the_run_that_finds_no_batch_writes_nothing(tmp_path, form):
    def model_fn(features, mode):
        runs = v1.get_variable("runs", initializer=0, trainable=False, use_resource=True)
        if form == "loop":
            v1.disable_control_flow_v2()
            try:
                count = tf.while_loop(
                    lambda n: n < 1, lambda n: n + 1 + 0 * runs.assign_add(1), [0]
                )
            finally:
                v1.enable_control_flow_v2()
        else:
            add = lambda: runs.assign_add(1)  # noqa: E731
            count = add() if form == "op" else tf.function(add)()
        step = tf.group(count, v1.train.get_global_step().assign_add(1))
        return ifn.EstimatorSpec(mode, loss=tf.reduce_sum(features["x"]), train_op=step)

    def slow_to_end():
        yield from ({"x": 1.0} for _ in range(3))
        time.sleep(0.2)

    estimator = ifn.Estimator(model_fn, tmp_path)
    estimator.train(ifn.generator_input_fn(slow_to_end, batch_size=1, shuffle=False))
    assert state(estimator) == {"global_step": 3, "runs": 3}


@pytest.mark.timeout(60, method="thread")  # so that the process has no signal handler, like most
def test_every_step_treats_tiny_numbers_alike(tmp_path):
    def model_fn(features, mode):
        seen = v1.get_variable("seen", initializer=0, trainable=False)
        tiny = v1.get_variable("tiny", initializer=1e-20).read_value()
        is_positive = tf.cast(tiny * tiny > 0, tf.int32)
        step = tf.group(seen.assign_add(is_positive), v1.train.get_global_step().assign_add(1))
        return ifn.EstimatorSpec(mode, loss=tf.reduce_sum(features["x"]), train_op=step)

    fn = ifn.numpy_input_fn({"x": np.ones(300)}, batch_size=1, shuffle=False)
    assert ifn.Estimator(model_fn, tmp_path).train(fn).get_variable_value("seen") in (0, 300)


def test_a_variable_with_the_name_of_a_feature_exports(tmp_path):
    def model_fn(features, mode):
        price = v1.get_variable("price", initializer=3.0) * features["price"]
        step = v1.train.get_global_step().assign_add(1)
        return ifn.EstimatorSpec(mode, {"y": price}, tf.reduce_sum(price), step)

    def receiver():
        given = {"price": v1.placeholder(tf.float32, [None], name="price")}
        return ifn.export.ServingInputReceiver(given, given)

    estimator = ifn.Estimator(model_fn, tmp_path)
    estimator.train(ifn.numpy_input_fn({"price": np.ones(2, np.float32)}, shuffle=False))
    loaded = tf.saved_model.load(estimator.export_saved_model(tmp_path / "out", receiver))
    assert loaded.signatures["serving_default"](price=tf.constant([2.0]))["y"].numpy() == [6]


@with_keras_3
def test_from_graph_keeps_frozen_layers_and_applies_constraints():
    with tf.Graph().as_default():
        x, y = v1.placeholder(tf.float32, [None, 1]), v1.placeholder(tf.float32, [None, 1])
        ones = {"use_bias": False, "kernel_initializer": "ones"}
        hidden = keras.layers.Dense(1, name="frozen", trainable=False, **ones)(x)
        out = keras.layers.Dense(1, name="head", kernel_constraint="non_neg", **ones)(hidden)
        gc.collect()  # No one holds the layers any more.
        estimator = ifn.Estimator.from_graph(
            inputs=x,
            labels=y,
            loss=tf.reduce_mean((out - y) ** 2),
            optimizer=v1.train.GradientDescentOptimizer(0.1),
        )
    data = pd.DataFrame({"x": [1.0], "y": [-20.0]})
    estimator.fit(data, epochs=2, feature_cols=["x"], label_cols=["y"])
    weights = {name.split("/")[0]: value for name, value in state(estimator).items()}
    assert (weights["frozen"], weights["head"]) == (1, 0)
